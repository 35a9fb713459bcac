"""The methods of `XLVIN` that need no env: learning from logs, and in the user's own control loop."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
from rich.progress import Progress

from xlvin.agents.base import PlannerAlgorithm
from xlvin.agents.collection import get_observation_normalizer, get_observation_transform
from xlvin.agents.packing import pack_observations
from xlvin.agents.relabeling import RewardFunction
from xlvin.agents.spaces import move_channels_first
from xlvin.datasets.arrays import convert_observations
from xlvin.datasets.columns import LogColumns
from xlvin.datasets.readers import read_transitions
from xlvin.datasets.transitions import TransitionArrays, validate_action_masks, validate_transitions
from xlvin.errors import InputError
from xlvin.planning.data.buffer import Transitions, compute_max_capacity
from xlvin.planning.offline import OfflineReport, train_offline
from xlvin.planning.training.actor_critic import ActorCriticTrainer
from xlvin.threads import limit_to_one_thread
from xlvin.validation import validate_int

MIN_OFFLINE_TRANSITIONS = 20


class AlgorithmWithoutEnv(PlannerAlgorithm):
    """A base class of `XLVIN`. All observations and actions are in the env's units."""

    _pending_masks: np.ndarray | None = None  # from `select_action`, for the next `record_transition`

    def add_transitions(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any,
        action_masks: Any = None,
    ) -> None:
        """Store logged transitions, one per row and in time order. `learn_offline` trains on them.

        `buffer_size` grows until they fit. Actions are at first restricted to those that the logs support.

        :param observations: Shape [N, ...], or a dict of such arrays for a `Dict` space.
        :param actions: Shape [N, ...].
        :param rewards: Shape [N].
        :param next_observations: Like `observations`. A row continues the one before if its observation equals that
            row's next observation, and that row is neither terminated nor truncated.
        :param terminated: Shape [N], whether the episode ended in a terminal state.
        :param truncated: Shape [N], whether the episode was cut off, for example by a time limit.
        :param action_masks: Shape [N, mask size], true for the actions that were valid in `observations`.
        :raises InputError: If a shape or a value is invalid, or the transitions exceed 1 GiB. Nothing is then stored.
        """
        self._store_logs(
            self._validate(observations, actions, rewards, next_observations, terminated, truncated, action_masks)
        )

    def load_transitions(self, path: str | PathLike[str] | Any, **columns: Any) -> None:
        """Read a log, and store its transitions as `add_transitions` does.

        :param path: A CSV, TSV, Parquet or NPZ file, or a Minari dataset, its directory or its local id.
        :param columns: The names of a table's columns, where they are not conventional: `observation_columns`,
            `action_columns`, `reward_column`, `episode_column`, `terminated_column`, `truncated_column`,
            `next_observation_columns` and `action_mask_columns`.
        :raises InputError: If the log is unreadable or has an invalid value. Nothing is then stored.
        """
        self._store_logs(read_transitions(path, self.observation_space, self.action_space, LogColumns(**columns)))

    @limit_to_one_thread
    def learn_offline(self, gradient_steps: int | None = None, progress_bar: bool = False) -> OfflineReport:
        """Train on the stored transitions, without an env. `learn` or a control loop can continue from the result.

        :param gradient_steps: The number of gradient steps. By default it is 1,500 to 6,000, by the amount of data.
        :param progress_bar: Whether to show a progress bar.
        :return: The world model's errors on held-out episodes, and the predicted returns. `verbose=1` prints them.
        :raises InputError: If fewer than 20 transitions are stored.
        """
        gradient_steps = None if gradient_steps is None else validate_int("gradient_steps", gradient_steps)
        self._setup_learner()
        if (count := len(self.learner.buffer)) < MIN_OFFLINE_TRANSITIONS:
            raise InputError(
                f"learn_offline needs at least {MIN_OFFLINE_TRANSITIONS} transitions, but {count} are stored. Call "
                "add_transitions or load_transitions first."
            )
        if not isinstance(self.learner.trainer, ActorCriticTrainer):  # one fit trains any other planner fully
            self._fit_planner()
        report = OfflineReport(count)
        if isinstance(self.learner.trainer, ActorCriticTrainer):  # also if that fit replaced the grid planner
            transform = get_observation_transform(self)
            training_data = self.learner.build_training_data(self.gamma, transform, self.lr_schedule(1.0))
            with Progress(disable=not progress_bar) as progress:
                task = progress.add_task("Training offline")

                def report_progress(step: int, total: int) -> None:
                    progress.update(task, completed=step, total=total)

                report = train_offline(self.learner, training_data, gradient_steps, report_progress)
            self._warn_about_hidden_state()
        if self.verbose >= 1:
            print(report)
        return report

    def set_reward_function(self, reward_function: RewardFunction | None, gradient_steps: int | None = None) -> None:
        """Replace the rewards of all stored and future transitions, and retrain a trained model without new env steps.

        :param reward_function: Maps batches of observations, actions and next observations to rewards, shape [B]. None
            restores the recorded rewards.
        :param gradient_steps: The argument of `learn_offline`, which retrains the model.
        :raises InputError: If the function returns another shape or a non-finite value, or the planner is the grid
            planner or has a frozen world model. The previous function is then kept.
        """
        previous_function = self.reward_function
        self._set_function("reward_function", reward_function)
        self._setup_learner()
        try:
            if len(self.learner.buffer):
                self.learner.relabel(self.learner.buffer)
        except Exception:
            self._set_function("reward_function", previous_function)
            raise
        if self.learner.has_fitted and len(self.learner.buffer) >= MIN_OFFLINE_TRANSITIONS:
            self.learn_offline(gradient_steps)

    @limit_to_one_thread
    def select_action(self, observation: Any, action_masks: Any = None) -> Any:
        """Return the action to take now, with exploration. It never trains. Call `record_transition` after the step.

        :param observation: One observation.
        :param action_masks: True for each valid action, in sb3-contrib's layout.
        :return: One action. It respects the masks and the constraint function.
        :raises InputError: If the observation or the masks are invalid, or the model has logs but is untrained.
        """
        self._prepare_control_loop()
        if self._has_untrained_logs and self.fallback_policy is None:
            raise InputError(
                "Logs are stored but the model is untrained, so select_action would act randomly, without any "
                "constraint. Call learn_offline or update_planner first."
            )
        if not isinstance(observation, Mapping) and np.ndim(observation) > max(
            len(self.observation_space.shape or ()), 1
        ):
            raise InputError(
                f"select_action takes one observation, got the shape {np.shape(observation)}. Use predict."
            )
        observations = move_channels_first([observation], self.observation_space)
        observations = convert_observations("observation", observations, self.observation_space)
        masks = None if action_masks is None else validate_action_masks(self.action_space, action_masks, 1)
        self._restart_history_unless_continued(observations)
        action = self._select_actions(observations, masks)[0]
        self._pending_masks = masks
        return action

    def record_transition(
        self, observation: Any, action: Any, reward: float, next_observation: Any, terminated: bool, truncated: bool
    ) -> None:
        """Store one step of the control loop, with the masks that `select_action` last received. It never trains.

        :param observation: The observation before the step.
        :param action: The action that was really applied, which may differ from the selected one.
        :param reward: The reward.
        :param next_observation: The observation after the step.
        :param terminated: Whether the episode ended in a terminal state.
        :param truncated: Whether the episode was cut off.
        :raises InputError: If a shape or a value is invalid. Nothing is then stored.
        """
        self._prepare_control_loop()
        step = self._validate([observation], [action], [reward], [next_observation], [terminated], [truncated], None)
        self._restart_history_unless_continued(step.observations)
        self.learner.buffer.add(self._pack(step), masks=self._pending_masks)
        self._pending_masks = None
        self.num_timesteps += 1
        self._finish_step(step.observations, step.actions, step.terminated | step.truncated, 1)

    @limit_to_one_thread
    def update_planner(self) -> bool:
        """Run the training that the recorded transitions are due. Call it whenever the control loop has time.

        The total work does not depend on how often it is called.

        :return: Whether the planner was updated.
        """
        self._prepare_control_loop()
        if self._has_untrained_logs:
            self.learn_offline()
        elif self.learner.is_fit_due(self.fit_every):
            self._fit_planner()
        else:
            return False
        return True

    @property
    def _has_untrained_logs(self) -> bool:
        """Whether an untrained planner has imported transitions that would have lasted longer than a warm-up."""
        warmup_steps = self.learner.config.exploration.warmup_steps
        logged_count = min(self.learner.planner.logged_transition_count, len(self.learner.buffer))
        return not self.learner.has_fitted and logged_count >= warmup_steps

    def _prepare_control_loop(self) -> None:
        if self.n_envs > 1 or get_observation_normalizer(self) is not None:
            raise InputError(
                "select_action, record_transition and update_planner control one system in its own units, so they "
                "cannot be combined with several parallel envs or with VecNormalize(norm_obs=True)."
            )
        if not hasattr(self, "learner") or self.learner.planner is not self.policy.planner:
            self._setup_learner()

    def _restart_history_unless_continued(self, observations: Any) -> None:
        """Start a new history unless `observations` follows the latest transition, as after a gap or a restart."""
        buffer = self.learner.buffer
        if self.policy.settings.history_length and len(buffer):
            latest_successors = buffer.get_column("successors", np.array([len(buffer) - 1]))
            if not np.array_equal(latest_successors, pack_observations(observations, self.observation_space)):
                self._is_episode_start = np.ones(1, bool)

    def _validate(
        self, observations: Any, actions: Any, rewards: Any, successors: Any, *others: Any
    ) -> TransitionArrays:
        space = self.observation_space
        observations, successors = move_channels_first(observations, space), move_channels_first(successors, space)
        return validate_transitions(space, self.action_space, observations, actions, rewards, successors, *others)

    def _pack(self, arrays: TransitionArrays) -> Transitions:
        space = self.observation_space
        if np.abs(arrays.rewards).max() > np.finfo(np.float32).max:
            raise InputError(f"Rewards must be within the range of float32, got {np.abs(arrays.rewards).max():.3g}.")
        observations, successors = (
            pack_observations(x, space) for x in (arrays.observations, arrays.next_observations)
        )
        return Transitions(
            observations, arrays.actions, arrays.rewards.astype(np.float32), successors, arrays.terminated
        )

    def _store_logs(self, arrays: TransitionArrays) -> None:
        planner, transitions = self.policy.planner, self._pack(arrays)
        count = len(planner.transitions) + len(arrays.rewards)
        stored_columns = [
            *transitions,
            np.zeros(1, int),
            *([] if arrays.action_masks is None else [arrays.action_masks]),
        ]
        if count > (max_count := compute_max_capacity(stored_columns)):
            raise InputError(f"{count:,} transitions exceed the limit of 1 GiB, which is {max_count:,} of them.")
        self.buffer_size = max(self.buffer_size, count)
        planner.transitions.resize(self.buffer_size)
        planner.transitions.extend(transitions, arrays.truncated, arrays.action_masks)
        planner.logged_transition_count += len(arrays.rewards)
        if hasattr(self, "learner"):
            self._setup_learner()
