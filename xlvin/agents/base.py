"""The state and the steps that all ways of training `XLVIN` share: in an env, in a control loop, and from logs."""

import io
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import configure_logger

from xlvin.agents.collection import (
    fit_planner,
    get_observation_normalizer,
    get_observation_transform,
    get_or_create_learner,
    log_fit_metrics,
)
from xlvin.agents.distillation import distill_deeper_search
from xlvin.agents.exploration import BehaviorPolicy
from xlvin.agents.packing import unpack_observations
from xlvin.agents.policy import XLVINPolicy
from xlvin.agents.relabeling import GoalRewardFunction, Relabeler, RewardFunction, has_goals
from xlvin.agents.safety import FallbackPolicy
from xlvin.errors import InputError
from xlvin.files import write_atomically
from xlvin.planning.config import LearnerConfig
from xlvin.planning.constraints import ConstraintFunction, SafetyFilter, can_forecast_observations
from xlvin.planning.data.observations import get_subspaces
from xlvin.planning.hidden_state import suggest_history_length
from xlvin.planning.learner import Learner

# XLVIN explores through `BehaviorPolicy` and not by sampling, so the policy is nearly greedy.
LOGIT_GAP = 16.0  # the mean difference between the logits of the best and the worst action
MIN_DISTILLATION_INTERVAL_STEPS = 500
HIDDEN_STATE_TEST_STEPS = 2000  # the model's errors are tested once, after this many transitions
FUNCTION_NAMES = ("constraint_function", "fallback_policy", "reward_function")


class PlannerAlgorithm(OffPolicyAlgorithm):
    """A base class of `XLVIN`. It connects the policy, the learner, the behavior policy and the user's functions."""

    policy: XLVINPolicy
    learner: Learner  # trains the planner on the stored transitions; the first call that needs it creates it
    fit_every: int | None
    random_share: float
    relabel_goals: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # SB3 saves the next attributes under these names, so they are part of the model format. A "turn" is a phase of
        # `BehaviorPolicy`: up to one episode in which an env follows the exploration or the greedy policy.
        self._turns = 0  # the number of completed phases, summed over the envs
        self._turn_lengths = np.zeros(0, int)  # the number of steps that each env has taken in its current phase
        self._distilled_at = 0  # the total number of collected transitions at the last distillation
        self._histories: np.ndarray | None = None  # of each env, before its current observation
        self._is_episode_start = np.ones(1, bool)  # of each env's current observation
        self._violation_count = 0
        self._function_names: list[str] = []  # the keys of `_functions`, which `load` asks for

        self._functions: dict[str, Any] = {}
        self._learner_seed: int | None = None  # the latest argument of `set_random_seed`

    @property
    def constraint_function(self) -> ConstraintFunction | None:
        """The constructor's argument of this name. It can be assigned."""
        return self._functions.get("constraint_function")

    @constraint_function.setter
    def constraint_function(self, function: ConstraintFunction | None) -> None:
        self._set_function("constraint_function", function)

    @property
    def fallback_policy(self) -> FallbackPolicy | None:
        """The constructor's argument of this name. It can be assigned."""
        return self._functions.get("fallback_policy")

    @fallback_policy.setter
    def fallback_policy(self, function: FallbackPolicy | None) -> None:
        self._set_function("fallback_policy", function)

    @property
    def reward_function(self) -> RewardFunction | None:
        """The argument of `set_reward_function`."""
        return self._functions.get("reward_function")

    def save(
        self,
        path: str | PathLike[str] | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save the model and its transitions as SB3 does. After a failure, a path still holds its previous file.

        The constraint function, the fallback policy and the reward function are not saved. `load` requires them.
        """
        if not isinstance(path, str | PathLike):
            return super().save(path, exclude, include)
        content, path = io.BytesIO(), Path(path)
        super().save(content, exclude, include)
        path = path if path.suffix else path.with_name(f"{path.name}.zip")
        path.parent.mkdir(parents=True, exist_ok=True)
        return write_atomically(path.resolve(), content.getvalue())

    @classmethod
    def load(cls, path: str | Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> Self:
        """Load a model, with the arguments of SB3's `load`.

        :param kwargs: Also `constraint_function`, `fallback_policy` and `reward_function`. Each one that the saved
            model had is required. None removes it.
        :raises InputError: If one of those is missing.
        """
        for keyword in kwargs.keys() - FUNCTION_NAMES:  # SB3 would set any unknown keyword as an attribute
            if matches := get_close_matches(keyword, FUNCTION_NAMES, 1, cutoff=0.7):
                raise InputError(f"load has no keyword {keyword!r}. Did you mean {matches[0]!r}?")
        functions = {name: kwargs.pop(name) for name in FUNCTION_NAMES if name in kwargs}
        model = super().load(path, *args, **kwargs)
        if missing_names := [name for name in model._function_names if name not in functions]:
            keywords = ", ".join(f"{name}=..." for name in missing_names)
            raise InputError(
                f"The model was saved with {' and '.join(missing_names)}, and functions are not stored in its file. "
                f"Call {cls.__name__}.load(path, {keywords}). To continue without one, pass None."
            )
        for name, function in functions.items():
            model._set_function(name, function)
        return model

    def _set_function(self, name: str, function: Any) -> None:
        """Set or remove one of `FUNCTION_NAMES`. Raise `InputError` if the planner cannot use it."""
        if function is not None:
            self._check_function(name, function)
        functions = self._functions | {name: function}
        self._functions = {key: value for key, value in functions.items() if value is not None}
        self._function_names = list(self._functions)
        constraint_function, safety = self.constraint_function, self.policy.safety
        config = self._make_learner_config().constraints
        safety.safety_filter = None if constraint_function is None else SafetyFilter(constraint_function, config)
        safety.fallback_policy = self.fallback_policy
        self.policy.requires_constraint = constraint_function is not None
        if hasattr(self, "learner"):
            self._setup_learner()

    def _check_function(self, name: str, function: Any) -> None:
        planner = self.policy.planner
        if not callable(function):
            raise InputError(f"{name} must be a function or None, got a value of type {type(function).__name__}.")
        if name == "reward_function":
            if planner.settings.graph == "grid" or planner.settings.uses_frozen_world_model:
                raise InputError("reward_function cannot be combined with the grid planner or with world_model.")
        elif get_observation_normalizer(self) is not None:
            raise InputError(
                f"{name} cannot be combined with VecNormalize(norm_obs=True), because it takes observations in the "
                "env's units. Pass norm_obs=False: the planner standardizes its input itself."
            )
        if name == "constraint_function" and not can_forecast_observations(planner):
            raise InputError(
                "constraint_function needs a neural world model that predicts observations, so it cannot be combined "
                'with a learned latent, the tabular model, the grid planner or executor="none". Describe the state by '
                'features in a Box, and pass policy_kwargs={"latent": "observation"} if there are more than 128.'
            )

    def _make_learner_config(self) -> LearnerConfig:
        """Return the learner's hyperparameters. A subclass can override this to change them."""
        return LearnerConfig(capacity=self.buffer_size, gradient_steps=self.gradient_steps, logit_gap=LOGIT_GAP)

    def _setup_learner(self) -> None:
        """Create the learner and the behavior policy, unless those of the previous call still apply."""
        self.policy.check_constraint_is_set()
        for name, function in self._functions.items():  # the env may have changed
            self._check_function(name, function)
        previous = getattr(self, "learner", None)
        config = self._make_learner_config()
        self.learner = get_or_create_learner(self, self.policy, config, self._learner_seed, previous)
        if self.learner is not previous:
            self._behavior_policy = BehaviorPolicy(self.n_envs, self._turns, self._turn_lengths)
        self.learner.relabel = Relabeler(
            self.observation_space,
            self.learner.rng,
            self.reward_function,
            self._get_goal_reward_function(),
            self.policy.safety.safety_filter,
        )
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose)

    def _get_goal_reward_function(self) -> GoalRewardFunction | None:
        """Return the env's `compute_reward` if goals are relabeled, and otherwise None."""
        env = self.env
        if not (self.relabel_goals and has_goals(self.observation_space) and env and env.has_attr("compute_reward")):
            return None
        if self.policy.settings.history_length:
            raise InputError("history_length cannot be combined with relabeled goals. Pass relabel_goals=False.")
        return lambda *arguments: env.env_method("compute_reward", *arguments, indices=[0])[0]

    def _select_actions(self, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        """Return the behavior policy's action for each env's observation, as the policy receives it."""
        planner, safety = self.learner.planner, self.policy.safety
        inputs = self._make_encoder_inputs(observations)
        mask_tensor = None if masks is None else torch.as_tensor(masks, device=self.device)
        if self._is_in_fallback_warmup:
            return safety.call_fallback_policy(planner, inputs, mask_tensor)
        if safety.safety_filter is not None and safety.fallback_policy is None and not planner.transitions.added_count:
            warnings.warn(
                "constraint_function cannot be enforced until the world model has data, so the first actions are "
                "random. Add logs with add_transitions or load_transitions, or pass a fallback_policy.",
                stacklevel=3,
            )
        actions = self._behavior_policy.select_actions(self.learner, inputs, self.random_share, masks)
        return safety.restrict_actions(planner, inputs, actions, mask_tensor)

    @property
    def _is_in_fallback_warmup(self) -> bool:
        warmup_steps = self.learner.config.exploration.fallback_warmup_steps
        return self.fallback_policy is not None and self.learner.buffer.added_count < warmup_steps

    def _make_encoder_inputs(self, observations: Any) -> torch.Tensor:
        planner = self.learner.planner
        batch = planner.concatenate_observations(observations).to(self.device)
        histories = self._histories if len(self._is_episode_start) == len(batch) else None
        return planner.append_histories(batch, histories, self._is_episode_start)

    def _finish_step(self, observations: Any, actions: np.ndarray, dones: np.ndarray, stored_count: int) -> None:
        """Advance all state that follows the envs, after `stored_count` of a step's transitions were stored."""
        planner, buffer = self.learner.planner, self.learner.buffer
        if planner.settings.history_length:
            self._histories = planner.advance_histories(self._make_encoder_inputs(observations), actions)
        self._is_episode_start = dones
        buffer.end_episodes(dones)
        warmup_steps = self.learner.config.exploration.fallback_warmup_steps
        if self.fallback_policy is not None and buffer.added_count - stored_count < warmup_steps:
            planner.logged_transition_count += stored_count  # the fallback policy's steps are like logs
        self._behavior_policy.update_phases(dones)
        self._turns = self._behavior_policy.completed_phase_count
        self._turn_lengths = self._behavior_policy.phase_step_counts
        if (safety_filter := (safety := self.policy.safety).safety_filter) is not None and stored_count:
            successors = buffer.get_column("successors", np.arange(len(buffer) - stored_count, len(buffer)))
            values = safety_filter.evaluate(unpack_observations(successors, self.observation_space))
            self._violation_count += int((values > 0).any(1).sum())
            self.logger.record("constraint/violations", self._violation_count)
            self.logger.record("constraint/replacements", safety.replacement_count)
            self.logger.record("constraint/fallbacks", safety.fallback_count)

    def _fit_planner(self) -> None:
        """Fit the planner, and then distill if the distillation interval has elapsed."""
        learning_rate = self.lr_schedule(self._current_progress_remaining)
        previous_count = self.learner.planner.fitted_transition_count
        learner, metrics = fit_planner(self.learner, self, learning_rate)
        self.learner = learner
        self._n_updates += 1
        log_fit_metrics(self, metrics, self._n_updates)
        if previous_count < HIDDEN_STATE_TEST_STEPS <= learner.buffer.added_count:
            self._warn_about_hidden_state()
        # The difference is negative if `set_parameters` restored an earlier state.
        if abs(learner.buffer.added_count - self._distilled_at) >= MIN_DISTILLATION_INTERVAL_STEPS:
            self._distilled_at = learner.buffer.added_count
            training_data = learner.build_training_data(self.gamma, get_observation_transform(self))
            for name, loss in distill_deeper_search(self.policy, training_data, learning_rate).items():
                self.logger.record(f"train/{name}", loss)

    def _warn_about_hidden_state(self) -> None:
        planner = self.learner.planner
        # The test is linear, and on categories it mistakes an underfitted model for hidden state.
        is_real_valued = all(isinstance(space, spaces.Box) for space in get_subspaces(self.observation_space))
        if not (is_real_valued and can_forecast_observations(planner)):
            return
        training_data = self.learner.build_training_data(self.gamma, get_observation_transform(self))
        if (history_length := suggest_history_length(planner, training_data)) is not None:
            warnings.warn(
                "Earlier observations and actions explain much of the world model's error, so the observation does not "
                f'hold the whole state. Pass policy_kwargs={{"history_length": {history_length}}}.',
                stacklevel=4,
            )

    def _excluded_save_params(self) -> list[str]:
        names = [
            "learner",
            "_behavior_policy",
            "_collector",
            "_learner_seed",
            "_functions",
            "_pending_masks",
            "_has_action_masks",
        ]
        return [*super()._excluded_save_params(), *names]
