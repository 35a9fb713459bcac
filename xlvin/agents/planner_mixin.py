"""`PlannerMixin`, which builds, runs and saves the planner inside an SB3 network.

A planner has an encoder, a search (`planner.search`: the world model, the value head and the executor) and a decoder.
The search computes a *plan*, which holds the action values, and the decoder maps the plan to the network's outputs. The
*executor* is a frozen graph neural network that performs value iteration.

A planner has one of two training modes, given by `settings.fitted`:

- In *end-to-end mode*, the algorithm's loss trains every planner parameter except the frozen executor's.
- In *fitted mode*, a `Learner` trains the encoder and the search on stored transitions.
  Gradients from the algorithm's loss stop at the decoder. `XLVIN` and `WorldModelCallback` use this mode.
"""

import json
from abc import abstractmethod
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from xlvin.agents.extractors import ExtractorEncoder, is_custom_extractor
from xlvin.agents.spaces import check_spaces
from xlvin.errors import InputError
from xlvin.executor.processor import Processor
from xlvin.migrations.legacy.planners import get_legacy_name, get_planner_class
from xlvin.migrations.state_dicts import upgrade_model, upgrade_world_model
from xlvin.planning.data.actions import make_action_codec
from xlvin.planning.executors import describe_executor, make_empty_executor, make_executor
from xlvin.planning.graphs.search import Plan
from xlvin.planning.plan_cache import PlanCache
from xlvin.planning.planner import Planner
from xlvin.planning.settings import PlannerSettings
from xlvin.planning.world_model_files import load_world_model_weights, read_world_model
from xlvin.validation import validate_format_version

FORMAT_VERSION = 4  # of the JSON metadata (the *header*) that `get_extra_state` adds to the state dict
# The settings whose defaults differ between end-to-end mode and fitted mode, or have changed since format 2.
MODE_DEPENDENT_SETTINGS = ("depth", "latent", "latent_size", "hidden_size", "proposal", "candidates")


def pop_planner_kwargs(
    observation_space: spaces.Space, action_space: spaces.Space, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Remove the planner keywords from a policy's `kwargs`, which leaves SB3's keywords, and return them validated.

    :raises InputError: If a space is unsupported or a keyword is invalid.
    """
    check_spaces(observation_space, action_space)
    planner_kwargs = {field.name: kwargs.pop(field.name) for field in fields(PlannerSettings) if field.name in kwargs}
    for name in ("optimizer_kwargs", "features_extractor_kwargs"):  # copied, because SB3 mutates them
        if kwargs.get(name) is not None:
            kwargs[name] = dict(kwargs[name])
    extractor_class = kwargs.get("features_extractor_class", FlattenExtractor)
    if kwargs.get("features_extractor_kwargs") and not is_custom_extractor(extractor_class):
        raise InputError(
            "features_extractor_kwargs is set, but the default features extractors take no keyword arguments. Also set "
            "features_extractor_class, for example to SB3's NatureCNN or CombinedExtractor."
        )
    settings = PlannerSettings(**planner_kwargs)
    return {name: getattr(settings, name) for name in planner_kwargs}


class PlannerMixin(BaseModel):
    """The base class of the SB3 modules that contain a planner: `XLVINPolicy`, DQN's Q-network and SAC's actor.

    A subclass provides the *skip connection*, SB3's usual network, whose features reach the planner's decoder without
    passing through the search. Call `add_planner` after constructing the subclass.
    """

    planner: Planner
    _planner_kwargs: dict[str, Any]  # only the settings that the user passed explicitly
    _is_exploring: bool  # whether the current rollout uses the exploration policy
    _plan_cache: PlanCache | None  # plans by observation; None except while `WorldModelCallback` has enabled it
    requires_constraint = False  # whether the module was given a constraint function, which it cannot save
    _fitted_mode_defaults: ClassVar[dict[str, Any]] = {}  # a subclass's default settings in fitted mode

    @abstractmethod
    def _configure_skip_connection(self, settings: PlannerSettings) -> tuple[int, int | None]:
        """Adapt the skip connection to `settings`.

        :return: Its output sizes for the action head and for the state-value head. The second is None if this module
            has no state-value head.
        """

    def _has_same_skip_features(self, previous_settings: PlannerSettings) -> bool:
        """Return whether the decoder receives the same skip features as it did with `previous_settings`."""
        return True

    @property
    def settings(self) -> PlannerSettings:
        """The planner's settings, with every automatic default resolved to a concrete value."""
        return self.planner.settings

    def _resolve_settings(self, settings: PlannerSettings) -> PlannerSettings:
        """Return `settings` with the automatic defaults replaced by the values for this module's spaces."""
        has_custom_extractor = is_custom_extractor(self.features_extractor_class)
        return settings.resolve_defaults(self.observation_space, self.action_space, has_custom_extractor)

    def add_planner(self, planner_kwargs: dict[str, Any], policy: BaseModel) -> None:
        """Build the planner. An unreadable executor or world model file is reported by `raise_deferred_file_error`.

        SB3's `load` calls the constructor before it loads the state dict, and the original files may no longer exist.
        An unreadable file is therefore an error only if no state dict is loaded before the planner's first use.

        :param planner_kwargs: The settings that the user passed explicitly.
        :param policy: The policy that contains this module, or this module itself. It defines the features extractor.
        :raises InputError: If a setting is invalid for this module's spaces.
        """
        self.features_extractor_class = policy.features_extractor_class
        self.features_extractor_kwargs = policy.features_extractor_kwargs
        self._planner_kwargs = planner_kwargs
        self.register_load_state_dict_pre_hook(_upgrade_state_dict)
        settings = PlannerSettings(**planner_kwargs)
        self._resolve_settings(settings)  # validates outside the `try`, so that these errors are not deferred
        self._deferred_file_error: str | None = None
        try:
            self._build_planner_and_load_world_model(settings, make_executor(settings.executor))
        except InputError as error:
            self._build_planner(settings, make_executor("random"))
            self._deferred_file_error = str(error)

    def _build_planner_and_load_world_model(self, settings: PlannerSettings, executor: Processor | None) -> None:
        """Build the planner. In fitted mode, also load the file `settings.world_model` into it, if that is set."""
        if settings.uses_frozen_world_model:  # in fitted mode, with `world_model` set
            world_model = read_world_model(settings, make_action_codec(self.action_space))
            header = upgrade_world_model(world_model.header, world_model.weights)
            self._build_planner(world_model.settings, executor, get_planner_class(header.get("legacy_planner")))
            load_world_model_weights(self.planner.search, world_model)
        else:
            self._build_planner(settings, executor)

    def _build_planner(
        self, settings: PlannerSettings, executor: Processor | None, planner_class: type[Planner] = Planner
    ) -> None:
        """Create a new planner. If it replaces one, keep the device and the dtype, and reset the optimizer."""
        settings = self._resolve_settings(settings)
        encoder = None
        if settings.latent == "extractor":
            encoder = ExtractorEncoder(self.make_features_extractor(), self.observation_space, self.normalize_images)
        # Any parameter of the previous planner gives its device and dtype.
        previous_parameter = self.planner.decoder.scale if hasattr(self, "planner") else None
        skip_sizes = self._configure_skip_connection(settings)
        self.planner = planner_class(self.observation_space, self.action_space, skip_sizes, executor, settings, encoder)
        if previous_parameter is not None:
            self.to(previous_parameter).train(self.training)
        if hasattr(self, "optimizer"):  # updated in place, because the algorithm may hold a reference to it
            self.optimizer.param_groups[0]["params"] = list(self.parameters())
            self.optimizer.state.clear()
        self.disable_plan_cache()

    def raise_deferred_file_error(self) -> None:
        """Raise `InputError` if `add_planner` could not read the executor file or the world model file."""
        if self._deferred_file_error is not None:
            raise InputError(self._deferred_file_error)

    def switch_to_fitted_mode(self) -> Planner:
        """Switch to fitted mode, and return the planner.

        An end-to-end planner is replaced by a new, untrained one. The decoder's residual and critic layers keep their
        weights if their skip features are unchanged.

        A legacy planner, which has no training code, is replaced by an untrained one that has the same transitions. The
        exception is a planner on a frozen world model, whose encoder is trained further.

        :raises InputError: If the executor file or the world model file cannot be read.
        """
        self.raise_deferred_file_error()
        if not self.settings.fitted:
            previous_planner = self.planner
            self._build_planner_and_load_world_model(self._get_fitted_mode_settings(), previous_planner.executor)
            for name, layer in previous_planner.decoder.named_children():
                if name in ("residual", "critic") and self._has_same_skip_features(previous_planner.settings):
                    self.planner.decoder.get_submodule(name).load_state_dict(layer.state_dict())
        elif get_legacy_name(self.planner) is not None and not self.settings.uses_frozen_world_model:
            self.restart_planner(self._get_fitted_mode_settings())
        return self.planner

    def _get_fitted_mode_settings(self) -> PlannerSettings:
        """Return the settings for a new fitted planner, with defaults for those that the user did not pass."""
        defaults = {name: getattr(PlannerSettings, name) for name in MODE_DEPENDENT_SETTINGS}
        defaults |= self._fitted_mode_defaults
        overrides = {name: self._planner_kwargs.get(name, default) for name, default in defaults.items()}
        return replace(self.settings, fitted=True, **overrides)

    def restart_planner(self, settings: PlannerSettings) -> Planner:
        """Replace the planner by an untrained one that has the same transitions, and return it."""
        transitions, logged_count = self.planner.transitions, self.planner.logged_transition_count
        self._build_planner(settings, self.planner.executor)
        self.planner.transitions, self.planner.logged_transition_count = transitions, logged_count
        self.planner.fitted_transition_count = transitions.added_count - len(transitions)
        return self.planner

    def copy_planner_from(self, source: PlannerMixin) -> None:
        """Copy the state that the `Learner` trains from the planner of `source`, to update DQN's target network."""
        if self.settings != source.settings or type(self.planner) is not type(source.planner):
            self._build_planner(source.settings, self.planner.executor, type(source.planner))
            self.planner.decoder.load_state_dict(source.planner.decoder.state_dict())
        for name, submodule in source.planner.named_children():
            if name not in ("decoder", "transitions"):  # DQN updates the decoder; the target needs no buffer
                self.planner.get_submodule(name).load_state_dict(submodule.state_dict())
        # `advantage_units` holds the scales by which the decoder divides advantages. The `Learner` sets it, not DQN.
        self.planner.decoder.advantage_units.copy_(source.planner.decoder.advantage_units)

    def enable_plan_cache(self, is_exploring: bool) -> None:
        """Start a new plan cache, and select the policy. The encoder and search must not change while caching.

        :param is_exploring: Whether the algorithm samples from the exploration policy instead of the greedy policy.
        """
        self._is_exploring = is_exploring
        self._plan_cache = PlanCache()

    def disable_plan_cache(self) -> None:
        """Clear and disable the plan cache, and switch back to the greedy policy."""
        self._is_exploring = False
        self._plan_cache = None

    def compute_plan(self, observations: PyTorchObs, use_plan_cache: bool = True) -> tuple[Plan, bool]:
        """Run the planner's encoder and search on a batch of observations.

        :param observations: The observations, as SB3 passes them to a policy.
        :param use_plan_cache: Whether to use the cache and the policy that `enable_plan_cache` selected. If False, or
            if the cache is disabled, the greedy policy's plan is computed anew.
        :return: The plan, which holds the action values, and whether it belongs to the exploration policy.
        :raises InputError: If a file could not be read, or `world_model` is set in end-to-end mode.
        """
        self.raise_deferred_file_error()
        planner = self.planner
        if planner.settings.world_model is not None and not planner.settings.fitted:
            raise InputError(
                "world_model is set, but end-to-end training cannot train an encoder for a frozen world model. Use "
                "XLVIN, or pass callback=WorldModelCallback() to learn()."
            )
        if self._plan_cache is None or not use_plan_cache:
            return planner.plan(observations), False
        plan = self._plan_cache(
            planner.concatenate_observations(observations), partial(planner.plan, optimistic=self._is_exploring)
        )
        return plan, self._is_exploring

    def get_extra_state(self) -> Tensor:
        """Return the header: the metadata for rebuilding the planner, which PyTorch adds to the state dict.

        It includes the resolved settings, because SB3 does not save defaults. It is JSON in a uint8 tensor, so that the
        state dict contains only tensors.
        """
        header = {
            "format": FORMAT_VERSION,
            "settings": asdict(self.settings),
            "executor": describe_executor(self.planner.executor),
            "error": self._deferred_file_error,
            "fitted_transition_count": self.planner.fitted_transition_count,
            "logged_transition_count": self.planner.logged_transition_count,
            "requires_constraint": self.requires_constraint,
            "legacy_planner": get_legacy_name(self.planner),
        }
        return _encode_header(header)

    def set_extra_state(self, state: Tensor) -> None:
        """Rebuild the planner to match a saved header. PyTorch calls this before it loads the planner's weights.

        Explicit settings override the saved ones, except `fitted` and settings whose value is "auto" or None.

        :param state: The return value of `get_extra_state`.
        :raises InputError: If the header has a newer format, or this module is loaded without its policy.
        """
        if not hasattr(self, "planner"):
            raise InputError(
                f"A {type(self).__name__} cannot be loaded on its own. Save and load the whole policy or model."
            )
        header = _decode_header(state)
        validate_format_version("The saved model", header["format"], FORMAT_VERSION)
        saved_settings = PlannerSettings(**header["settings"])
        overrides = {
            name: value
            for name, value in self._planner_kwargs.items()
            if value not in ("auto", None) and name != "fitted"
        }
        settings = replace(saved_settings, **overrides)
        planner_class = get_planner_class(header.get("legacy_planner"))
        if (
            settings != self.settings
            or header["executor"] != describe_executor(self.planner.executor)
            or planner_class is not type(self.planner)
        ):
            self._build_planner(settings, make_empty_executor(header["executor"]), planner_class)
        self.disable_plan_cache()
        self._deferred_file_error = header.get("error")
        self.planner.fitted_transition_count = header.get("fitted_transition_count", 0)
        self.planner.logged_transition_count = header.get("logged_transition_count", 0)
        self.requires_constraint |= header.get("requires_constraint", False)


def _encode_header(header: dict[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)


def _decode_header(state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(state.tolist()))


def _upgrade_state_dict(module: PlannerMixin, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Convert the header and the planner's tensors to the current format, in PyTorch's copy of a loaded state dict."""
    if (key := f"{prefix}_extra_state") in state_dict:
        header = _decode_header(state_dict[key])
        header = upgrade_model(header, state_dict, f"{prefix}planner.", module.observation_space)
        state_dict[key] = _encode_header(header)


def find_planner_modules(policy: torch.nn.Module) -> list[PlannerMixin]:
    """Return the modules of `policy` that contain a planner: first the one that acts, then any target network."""
    return [module for module in policy.modules() if isinstance(module, PlannerMixin)]
