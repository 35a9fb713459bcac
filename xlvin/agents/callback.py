"""`WorldModelCallback`, which trains the planner on the transitions that an SB3 algorithm collects."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from xlvin.agents.algorithm import XLVIN
from xlvin.agents.collection import (
    TransitionCollector,
    fit_planner,
    get_or_create_learner,
    get_raw_observations,
    log_fit_metrics,
)
from xlvin.agents.dqn import PlanningQNetwork
from xlvin.agents.packing import check_finite_observations
from xlvin.agents.planner_mixin import PlannerMixin, find_planner_modules
from xlvin.errors import InputError
from xlvin.planning.config import LearnerConfig
from xlvin.planning.learner import Learner
from xlvin.validation import validate_int


@dataclass
class _TrainingState:
    """The state that persists across calls of one model's `learn`, also if each call has a new callback."""

    learner: Learner
    collector: TransitionCollector
    fit_count: int = 0


# The state is not an attribute of the model, because SB3 would save it.
_TRAINING_STATES: WeakKeyDictionary[BaseAlgorithm, _TrainingState] = WeakKeyDictionary()


class WorldModelCallback(BaseCallback):
    """Train the planner of an xlvin policy on the transitions that PPO, A2C, MaskablePPO, DQN or SAC collects.

    Pass it as the `callback` of `learn`. It stores each transition and periodically runs a *fit*, which trains the
    planner's encoder, world model, critic and actor at `XLVIN`'s default `learning_rate`. The algorithm's own loss and
    learning rate then apply only to the decoder and the skip connection. With an on-policy algorithm, rollouts
    alternate between the greedy policy and an exploration policy, switching after each fit.

    :param fit_every: The minimum number of env steps between fits. A fit runs at the start of the next rollout. The
        remaining transitions are fitted at the end of `learn`, unless a callback has stopped training.
    :param gradient_steps: The number of gradient steps per `ActorCriticConfig.gradient_step_interval` env steps, as in
        `XLVIN`. The total does not depend on `fit_every`.
    :param capacity: The maximum number of stored transitions. The oldest are discarded first.
    :param verbose: The verbosity level, passed to SB3's `BaseCallback`.
    :raises InputError: If `fit_every`, `gradient_steps` or `capacity` is not an integer >= 1. `learn` raises it if the
        algorithm is `XLVIN`, the policy has no planner, or the env returns a NaN or infinite observation or reward.
    """

    model: OnPolicyAlgorithm | OffPolicyAlgorithm
    _state: _TrainingState
    _acting_module: PlannerMixin  # the module that selects the actions: the policy, DQN's Q-network or SAC's actor
    _target_modules: list[PlannerMixin]  # DQN's target network; empty for the other algorithms

    def __init__(
        self,
        fit_every: int = 1000,
        gradient_steps: int = LearnerConfig.gradient_steps,
        capacity: int = LearnerConfig.capacity,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.fit_every = validate_int("fit_every", fit_every)
        self.settings = LearnerConfig(capacity, gradient_steps)
        self.fit_count = 0  # of the model, including earlier calls of `learn`

    @property
    def learner(self) -> Learner:
        """The learner that trains the planner on the stored transitions. It exists once `learn` has started."""
        return self._state.learner

    def _init_callback(self) -> None:
        if isinstance(self.model, XLVIN):
            raise InputError(
                "WorldModelCallback cannot be used with XLVIN, which trains its world model itself. "
                "Remove it from callback."
            )
        planner_modules = find_planner_modules(self.model.policy)
        if not planner_modules:
            raise InputError(
                f"WorldModelCallback requires a policy with a planner, got {type(self.model.policy).__name__}. "
                "Use XLVINPolicy for PPO and A2C, or XLVINDQNPolicy, XLVINSACPolicy or XLVINMaskablePolicy."
            )
        self._acting_module, *self._target_modules = planner_modules
        self._restore_training_state()
        self._is_collecting_rollout = False
        self._sync_planners()
        self._last_observations = get_raw_observations(self.model, self.model._last_obs)
        check_finite_observations(
            self._last_observations, self.model.observation_space, first_step=self.learner.buffer.added_count + 1
        )

    def _restore_training_state(self) -> None:
        """Continue with the learner and the collector of the model's previous `learn` call, where they still apply."""
        model, state = self.model, _TRAINING_STATES.get(self.model)
        seed = torch.initial_seed() if model.seed is None else model.seed  # `set_random_seed` sets the former
        learner = get_or_create_learner(
            model, self._acting_module, self.settings, seed, state.learner if state else None
        )
        collector = state.collector if state and state.collector.env is model.env else TransitionCollector(model)
        self.fit_count = state.fit_count if state else 0
        self._state = _TRAINING_STATES[model] = _TrainingState(learner, collector, self.fit_count)

    def _on_rollout_start(self) -> None:
        self._is_collecting_rollout = True
        # A fit at the end of a rollout would change the policy between data collection and PPO's update.
        if self.learner.new_transition_count >= self.fit_every:
            self._fit_planner()
        if isinstance(self.model, OnPolicyAlgorithm):  # DQN and SAC always use the planner's greedy values
            # `must_explore` is true while the planner has too little information for a useful greedy policy.
            is_exploring = self.learner.search.must_explore or self.fit_count % 2 == 1
            self._acting_module.enable_plan_cache(is_exploring)

    def _on_step(self) -> bool:
        step_result = tuple(self.locals[name] for name in ("new_obs", "rewards", "dones", "infos"))
        actions = self.locals.get("clipped_actions", self.locals["actions"])
        self._last_observations = self._state.collector.store_transitions(
            self.learner, self.model, self._last_observations, actions, step_result
        )
        return True

    def _on_rollout_end(self) -> None:
        self._is_collecting_rollout = False
        normalizer = self.model.get_vec_normalize_env()
        reward_scale = 1.0
        if normalizer is not None and normalizer.norm_reward:
            reward_scale = 1 / math.sqrt(normalizer.ret_rms.var + normalizer.epsilon)
        for module in (self._acting_module, *self._target_modules):
            if isinstance(module, PlanningQNetwork):  # DQN's update follows, on normalized rewards
                module.reward_scale.fill_(reward_scale)

    def _on_training_end(self) -> None:
        if self._is_collecting_rollout:  # SB3 skips `on_rollout_end` if a callback stops training
            self.model._last_obs = None  # forces an env reset; SB3 would otherwise resume from a stale observation
        elif self.learner.new_transition_count:
            self._fit_planner()
            self.logger.dump(self.num_timesteps)
        for module in (self._acting_module, *self._target_modules):
            module.disable_plan_cache()

    def _fit_planner(self) -> None:
        self._acting_module.disable_plan_cache()
        self._state.learner, metrics = fit_planner(self.learner, self.model)
        self.fit_count = self._state.fit_count = self.fit_count + 1
        log_fit_metrics(self.model, metrics, self.fit_count)
        self._sync_planners()

    def _sync_planners(self) -> None:
        """Copy the acting module's planner to the target networks, and reset the plan caches if training off-policy."""
        for module in self._target_modules:
            module.copy_planner_from(self._acting_module)
        if isinstance(self.model, OffPolicyAlgorithm):  # the planner's cached outputs are valid until the next fit
            for module in (self._acting_module, *self._target_modules):
                module.enable_plan_cache(is_exploring=False)
