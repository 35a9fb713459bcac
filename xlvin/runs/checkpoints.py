"""Save checkpoints between env steps, and never during a world-model fit or a policy update."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from xlvin.files import sync_to_disk
from xlvin.runs.directory import Run
from xlvin.runs.logs import EpisodeLogCallback, list_log_files
from xlvin.validation import validate_int

MIN_CHECKPOINT_INTERVAL_SECONDS = 30.0
MAX_SAVE_TIME_FRACTION = 0.02  # of wall-clock time, so a model that is slow to save is saved less often


@dataclass(frozen=True)
class CheckpointConfig:
    """The checkpoint interval of a run, and hooks to monitor and stop it. None of these affects what is learned.

    :param checkpoint_every: The number of env steps between checkpoints. By default, the interval is time-based.
    :param should_stop: Polled between env steps. If it returns True, the run saves a checkpoint and stops.
    :param report_progress: Called between env steps with the steps taken, the total steps, and the mean return of the
        most recent episodes (None until an episode ends).
    :param get_termination_signal: Returns the number of the OS signal, such as SIGTERM, that requested a stop, or None.
    :raises InputError: If `checkpoint_every` is not a positive integer.
    """

    checkpoint_every: int | None = None
    should_stop: Callable[[], bool] = lambda: False
    report_progress: Callable[[int, int, float | None], None] = lambda *_: None
    get_termination_signal: Callable[[], int | None] = lambda: None

    def __post_init__(self) -> None:
        if self.checkpoint_every is not None:
            validate_int("checkpoint_every", self.checkpoint_every)


class StopRequestedError(Exception):
    """Raised to exit `learn` between env steps. SB3 ignores the return value of `on_rollout_start`."""


class _Counters(NamedTuple):
    step_count: int
    episode_count: int


class RunCheckpointCallback(BaseCallback):
    """Save a run periodically and on a stop request, and report its progress.

    This must be the last callback in the list, so that the others have processed a step before it is saved.

    :param run: The run at its latest checkpoint. The attribute `saved_run` is updated at each later checkpoint.
    :param episode_log: Provides the episode count and the mean return.
    :param config: The checkpoint interval and the hooks.
    """

    def __init__(self, run: Run, episode_log: EpisodeLogCallback, config: CheckpointConfig) -> None:
        super().__init__()
        self.saved_run = run
        self.episode_log = episode_log
        self.config = config
        self._next_save_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL_SECONDS
        # The counters after the last fully processed env step. None while the weights may be partially updated.
        self._consistent_counters: _Counters | None = None

    def save_on_error(self) -> None:
        """Save the env steps completed before an exception, except during a world-model fit or a policy update."""
        counters = self._consistent_counters
        if counters is not None and counters.step_count > self.saved_run.steps_taken:
            self.model.num_timesteps = counters.step_count
            with suppress(OSError):  # a failed save must not mask the original exception
                self._save_checkpoint(counters)

    def save_final_checkpoint(self) -> None:
        """Save the finished run. Call this after `learn`, which logs its last metrics after `on_training_end`."""
        self._save_checkpoint(self._get_counters())

    def _on_rollout_start(self) -> None:
        self._handle_step_boundary()

    def _on_step(self) -> bool:
        # The off-policy XLVIN algorithm stores a transition only after `_on_step`, so it must not be saved here. Its
        # rollouts have one step, so `_on_rollout_start` handles each of its step boundaries.
        if isinstance(self.model, OnPolicyAlgorithm):
            self._handle_step_boundary()
        return True

    def _on_rollout_end(self) -> None:
        self._consistent_counters = None

    def _on_training_end(self) -> None:
        self._report_progress()

    def _get_counters(self) -> _Counters:
        return _Counters(self.model.num_timesteps, self.episode_log.episode_count)

    def _report_progress(self) -> None:
        total_steps = self.saved_run.settings.steps
        self.config.report_progress(self.model.num_timesteps, total_steps, self.episode_log.recent_mean_return)

    def _is_checkpoint_due(self) -> bool:
        if self.config.checkpoint_every is None:
            return time.monotonic() >= self._next_save_time
        return self.model.num_timesteps - self.saved_run.steps_taken >= self.config.checkpoint_every

    def _handle_step_boundary(self) -> None:
        """Report progress, save a checkpoint if one is due, and raise `StopRequestedError` on a stop request."""
        if self.model.num_timesteps >= self.saved_run.settings.steps:
            return  # a checkpoint here would mark the run as finished before its last fit or policy update
        self._consistent_counters = self._get_counters()
        self._report_progress()
        should_stop = self.config.should_stop()
        if should_stop or self._is_checkpoint_due():
            self._save_checkpoint(self._consistent_counters)
        if should_stop:
            raise StopRequestedError

    def _save_checkpoint(self, counters: _Counters) -> None:
        start_time = time.monotonic()
        run = replace(self.saved_run, steps_taken=counters.step_count, episode_count=counters.episode_count)
        # Sync the logs first, so that after a power failure the counters never refer to rows that were lost.
        for path in list_log_files(run.directory):
            sync_to_disk(path)
        run.save_model(self.model)
        self.saved_run = run
        end_time = time.monotonic()
        interval_seconds = max(MIN_CHECKPOINT_INTERVAL_SECONDS, (end_time - start_time) / MAX_SAVE_TIME_FRACTION)
        self._next_save_time = end_time + interval_seconds
