"""The planner's settings, which users pass as `policy_kwargs`."""

import math
import os
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from gymnasium import spaces

from xlvin.errors import InputError
from xlvin.planning.data.actions import ActionCodec, ContinuousActionCodec, get_category_counts, make_action_codec
from xlvin.planning.data.observations import count_features, get_subspaces, is_image
from xlvin.validation import validate_bool, validate_choice, validate_int

NAMED_EXECUTORS = ("pretrained", "random", "exact", "none")
TASK_LATENTS = ("task", "extractor")  # the latents that are also trained on values
MAX_UNEMBEDDED_FEATURES = 128  # latent="auto" learns a latent for larger observations
MAX_ENUMERATED_ACTIONS = 1024
MAX_ENUMERATED_ACTIONS_BY_DEFAULT = 64
MAX_FACTORED_TABLE_PAIRS = 4096  # state-action pairs; a larger product of categories needs generalization
MAX_HISTORY_LENGTH = 32
FITTED_DEPTH = 4  # the default tree depth of a fitted planner that enumerates its actions
FITTED_PROPOSAL_DEPTH = 2  # with proposed candidates, further levels gain little for their time


@dataclass(frozen=True)
class PlannerSettings:
    """The planner's keywords, validated and converted to built-in types so that they can be stored as JSON.

    `XLVINPolicy` documents each one. `resolve_defaults` replaces "auto" and None with concrete values.

    :raises InputError: If a field has an invalid type or value.
    """

    graph: str = "auto"  # "grid" for maps, and otherwise "tree"
    cell_size: int | None = None  # the side of a grid cell in pixels; by default it is inferred from the transitions
    executor: str = "pretrained"  # one of `NAMED_EXECUTORS`, or the path of an executor file
    depth: int | None = None  # the number of tree levels
    memory: bool = True  # whether a fitted planner has a landmark graph or a tabular model
    skip: bool = True  # whether the logits have a skip connection
    latent: str = "auto"  # the state representation: "observation", "learned", "task" or "extractor"
    latent_size: int | None = None  # the number of features of a learned latent
    hidden_size: int | None = None  # the width of the networks' hidden layers
    proposal: str = "auto"  # the source of the tree's actions: "all", "fixed", "gaussian", "policy" or "sampler"
    candidates: int | None = None  # the number of proposed actions per state
    world_model: str | None = None  # the path of a frozen world model, for which only an encoder is trained
    history_length: int = 0  # the earlier observations and actions that the encoder receives
    fitted: bool = False  # set by `XLVIN` and the callback: a learner trains the planner, not the policy gradient

    def __post_init__(self) -> None:
        if not isinstance(self.executor, str | os.PathLike):
            raise InputError(
                f"executor must be the path of an executor file or one of {', '.join(NAMED_EXECUTORS)}, "
                f"got a value of type {type(self.executor).__name__}."
            )
        if not isinstance(self.world_model, str | os.PathLike | None):
            raise InputError(f"world_model must be a path, got a value of type {type(self.world_model).__name__}.")
        integer_bounds = {
            "cell_size": (1, 64),
            "depth": (1, 64),
            "history_length": (0, MAX_HISTORY_LENGTH),
            "latent_size": (1, 1024),
            "hidden_size": (1, 1024),
            "candidates": (2, MAX_ENUMERATED_ACTIONS),
        }
        validated_fields = {
            "graph": validate_choice("graph", self.graph, ("auto", "tree", "grid")),
            "executor": os.fspath(self.executor),
            "latent": validate_choice("latent", self.latent, ("auto", "observation", "learned", *TASK_LATENTS)),
            "proposal": validate_choice(
                "proposal", self.proposal, ("auto", "all", "fixed", "gaussian", "policy", "sampler")
            ),
            "world_model": None if self.world_model is None else os.fspath(self.world_model),
            **{
                name: validate_int(name, getattr(self, name), *bounds)
                for name, bounds in integer_bounds.items()
                if getattr(self, name) is not None
            },
            **{name: validate_bool(name, getattr(self, name)) for name in ("memory", "skip", "fitted")},
        }
        for name, value in validated_fields.items():
            object.__setattr__(self, name, value)

    @property
    def resolved_hidden_size(self) -> int:
        """`hidden_size`, typed as the integer that it is after `resolve_defaults`."""
        return cast(int, self.hidden_size)

    @property
    def uses_frozen_world_model(self) -> bool:
        """Whether the planner is built on a frozen world model."""
        return self.fitted and self.world_model is not None

    def resolve_defaults(
        self, observation_space: spaces.Space, action_space: spaces.Space, has_custom_extractor: bool = False
    ) -> PlannerSettings:
        """Return a copy in which the defaults that apply to the selected graph have concrete values.

        :param observation_space: The observation space.
        :param action_space: The action space.
        :param has_custom_extractor: Whether `policy_kwargs` has a `features_extractor_class`.
        :raises InputError: If the settings conflict with each other or with a space.
        """
        actions = make_action_codec(action_space)
        if self.world_model is not None and (self.executor == "none" or self.latent == "observation"):
            raise InputError(
                f"world_model needs an executor and a learned latent, got executor={self.executor!r} and "
                f'latent={self.latent!r}. Omit executor="none" and latent="observation".'
            )
        if self.history_length and (not self.fitted or self.world_model or self.graph == "grid" or self.cell_size):
            raise InputError(
                f"history_length={self.history_length} requires the XLVIN algorithm, and cannot be combined with "
                "world_model or the grid planner. With other algorithms, use SB3's VecFrameStack."
            )
        allows_enumeration = self.proposal == "all" or (self.proposal == "auto" and self.candidates is None)
        can_enumerate = allows_enumeration and actions.count <= MAX_ENUMERATED_ACTIONS and self.world_model is None
        if self.graph == "grid" or (
            self.graph == "auto"
            and (self.cell_size or (can_enumerate and _is_map(observation_space) and not self.history_length))
        ):
            _validate_map_space(observation_space, self.cell_size or 1)
            if not can_enumerate:
                raise InputError(
                    f"The grid planner accepts at most {MAX_ENUMERATED_ACTIONS:,} actions, and no "
                    f'proposal, candidates or world_model. The action space is {action_space}. Pass graph="tree".'
                )
            return replace(self, graph="grid", proposal="all")
        if self.cell_size is not None:
            raise InputError(
                f'cell_size={self.cell_size} requires the grid planner, got graph="tree". Omit one of them.'
            )

        can_use_table = can_enumerate and self._can_use_table(observation_space, actions)
        latent = self._resolve_latent(observation_space, can_use_table, has_custom_extractor)
        uses_table = can_use_table and latent == "observation"
        proposal = self._resolve_proposal(
            actions, allows_enumeration and (actions.count <= MAX_ENUMERATED_ACTIONS_BY_DEFAULT or uses_table)
        )
        is_enumerated, is_task_latent = proposal == "all", latent in TASK_LATENTS
        if not isinstance(actions, ContinuousActionCodec):
            default_candidates = 16
        else:
            default_candidates = 9 if self.fitted else min(4 * actions.size + 1, 9)
        candidates = None if is_enumerated else self.candidates or default_candidates
        if self.fitted:
            # A model of a learned latent is accurate for fewer steps.
            depth = 1 if is_task_latent else FITTED_DEPTH if is_enumerated else FITTED_PROPOSAL_DEPTH
        else:  # every level expands all candidates, and is part of the policy gradient
            max_leaves = 1000 if is_enumerated and not is_task_latent else 100
            depth = 2 if (candidates or actions.count) ** 2 <= max_leaves else 1
        return replace(
            self,
            graph="tree",
            latent=latent,
            proposal=proposal,
            candidates=candidates,
            depth=self.depth or depth,
            latent_size=self.latent_size or (16 if not is_task_latent else 64 if is_enumerated or self.fitted else 128),
            hidden_size=self.hidden_size or (128 if is_task_latent or self.fitted else 64),
        )

    def uses_table(self, space: spaces.Space, actions: ActionCodec) -> bool:
        """Return whether these resolved settings select the tabular model."""
        return self.latent == "observation" and self.proposal == "all" and self._can_use_table(space, actions)

    def _can_use_table(self, space: spaces.Space, actions: ActionCodec) -> bool:
        if not (self.fitted and self.memory and self.executor != "none") or self.history_length:
            return False
        if isinstance(space, spaces.Discrete):
            return True
        subspaces = get_subspaces(space)
        if any(isinstance(subspace, spaces.Box) for subspace in subspaces):
            return False
        log_state_count = sum(math.log(count) for subspace in subspaces for count in get_category_counts(subspace))
        return log_state_count + math.log(actions.count) <= math.log(MAX_FACTORED_TABLE_PAIRS + 0.5)

    def _resolve_latent(self, space: spaces.Space, can_use_table: bool, has_custom_extractor: bool) -> str:
        is_discrete, has_image = isinstance(space, spaces.Discrete), any(map(is_image, get_subspaces(space)))
        if self.latent == "observation" and is_discrete and not can_use_table:
            raise InputError(
                'latent="observation" with Discrete observations requires the tabular model: a fitted planner with an '
                "executor, memory=True, enumerated actions and no history. Other planners need a learned latent. "
                "Omit latent."
            )
        if self.latent == "extractor" and not has_custom_extractor:
            raise InputError('latent="extractor" requires a features_extractor_class in policy_kwargs. Add one.')
        if self.latent != "auto":
            return self.latent
        is_small = not is_discrete and count_features(space) <= MAX_UNEMBEDDED_FEATURES
        if (can_use_table or is_small) and self.world_model is None:
            return "observation"
        if has_custom_extractor and not is_discrete:
            return "extractor"
        is_trained_on_values = self.fitted and not is_discrete and self.world_model is None
        return "task" if has_image or is_trained_on_values else "learned"

    def _resolve_proposal(self, actions: ActionCodec, enumerates_by_default: bool) -> str:
        is_continuous = isinstance(actions, ContinuousActionCodec)
        if self.proposal == "all" and (actions.count > MAX_ENUMERATED_ACTIONS or self.candidates is not None):
            raise InputError(
                f'proposal="all" requires candidates=None and at most {MAX_ENUMERATED_ACTIONS:,} actions, got '
                f"candidates={self.candidates} and the action space {actions.space}. Omit proposal."
            )
        if self.proposal == "gaussian" and not is_continuous:
            raise InputError(
                f'proposal="gaussian" requires a Box action space, got {actions.space}. Use proposal="policy".'
            )
        if self.proposal != "auto":
            return self.proposal
        return "all" if enumerates_by_default else "gaussian" if is_continuous else "policy"


def is_channels_last(space: spaces.Box) -> bool:
    """Return whether the shape of `space` is more likely (rows, columns, channels) than (channels, rows, columns)."""
    first, second, last = space.shape
    return last < min(first, second) and (first == second or last <= 4 < first)


def _is_map(space: spaces.Space) -> bool:
    """Return whether `space` is a float `Box` within [0, 1] of shape (channels, rows, columns)."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or not np.issubdtype(space.dtype, np.floating):
        return False
    return space.low.min() >= 0 and space.high.max() <= 1 and not is_channels_last(space) and max(space.shape[1:]) > 1


def _validate_map_space(space: spaces.Space, cell_size: int) -> None:
    """Raise `InputError` unless the grid planner supports `space` with cells of `cell_size` pixels."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or not space.is_bounded():
        raise InputError(
            f"The observation space is {space}, but the grid planner needs a Box with finite bounds and the shape "
            '(channels, rows, columns). Reshape it, or pass graph="tree".'
        )
    height, width = space.shape[:2] if is_channels_last(space) else space.shape[1:]
    if height % cell_size or width % cell_size:
        raise InputError(f"cell_size must divide the map's height {height} and width {width}, got {cell_size}.")
