"""Evaluate a policy during training without affecting the training's step count, measured time or RNG state."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed

from xlvin.evaluation.episodes import EVALUATION_SEED, EpisodeResults, run_episodes

MAX_PARALLEL_ENVS = 50  # the number of env copies whose observations one `predict` call receives


class EvaluationResult(NamedTuple):
    """The result of one evaluation of a policy.

    :param steps: The number of training env steps before the evaluation.
    :param seconds: The training time before the evaluation, excluding earlier evaluations.
    :param mean_return: The mean return of the evaluation episodes.
    :param truncated_count: The number of episodes that the evaluation truncated at its step limit.
    :param fallback: `(mean_return, truncated_count)` of the same episodes under the step limit
        `FALLBACK_MAX_EPISODE_STEPS`, which a comparison applies to all runs if any has a non-terminating episode.
        It equals `(mean_return, truncated_count)` if that limit does not apply to the env or changes nothing.
    """

    steps: int
    seconds: float
    mean_return: float
    truncated_count: int
    fallback: tuple[float, int]


def warm_up_torch() -> None:
    """Limit torch to one thread and trigger its lazy imports, which would otherwise count as training time."""
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # creating the first optimizer imports a large part of torch


class PeriodicEvaluationCallback(BaseCallback):
    """Evaluate the policy at given training steps, and append an `EvaluationResult` to `results` each time.

    Training time is measured from the construction of the callback.

    :param make_env: A function that creates an evaluation env.
    :param evaluation_steps: The values of `num_timesteps` at which to evaluate.
    :param episode_count: The number of episodes per evaluation.
    :param clock: A function that returns the current time in seconds, such as `time.perf_counter`.
    :param max_episode_steps: The step limit passed to `run_episodes`. Once an evaluation has truncated an episode,
        later evaluations reuse its limit, which avoids repeating the slow detection of non-terminating episodes.
    """

    def __init__(
        self,
        make_env: Callable[[], gym.Env],
        evaluation_steps: Iterable[int],
        episode_count: int,
        clock: Callable[[], float],
        max_episode_steps: int | None = None,
    ) -> None:
        super().__init__()
        self.make_env = make_env
        self.pending_steps = sorted(evaluation_steps)
        self.episode_count = episode_count
        self.clock = clock
        self.start_time = clock()
        self.max_episode_steps = max_episode_steps
        self.results: list[EvaluationResult] = []

    def evaluate_policy(self, episode_count: int) -> EvaluationResult:
        """Evaluate the current policy with deterministic actions on newly created envs.

        :param episode_count: The number of episodes to run.
        :return: The result, which is not appended to `results`.
        :raises InputError: If an env returns a reward or an observation that is not finite.
        """
        evaluation_start_time = self.clock()
        training_seconds = evaluation_start_time - self.start_time
        with _preserve_rng_state(), ExitStack() as stack:
            set_random_seed(EVALUATION_SEED)  # the env may sample from a global generator
            envs = [stack.enter_context(self.make_env()) for _ in range(min(episode_count, MAX_PARALLEL_ENVS))]
            if (normalizer := self.model.get_vec_normalize_env()) is not None:
                envs = [TransformObservation(env, normalizer.normalize_obs, env.observation_space) for env in envs]
            episodes = run_episodes(self.model, envs, episode_count, max_episode_steps=self.max_episode_steps)
        if episodes.truncated_count:
            self.max_episode_steps = episodes.max_episode_steps
        self.start_time += self.clock() - evaluation_start_time  # excludes this evaluation from the training time
        mean_return, truncated_count = _summarize_episodes(episodes)
        fallback = _summarize_episodes(episodes.fallback or episodes)
        return EvaluationResult(self.model.num_timesteps, training_seconds, mean_return, truncated_count, fallback)

    def _on_step(self) -> bool:
        if self.pending_steps and self.num_timesteps >= self.pending_steps[0]:
            result = self.evaluate_policy(self.episode_count)
            self.results.append(result._replace(steps=self.pending_steps.pop(0)))
        return True


def _summarize_episodes(episodes: EpisodeResults) -> tuple[float, int]:
    """Return the mean return and the number of truncated episodes."""
    return float(episodes.returns.mean()), episodes.truncated_count


@contextmanager
def _preserve_rng_state() -> Iterator[None]:
    """Restore the global generators of Python, numpy and torch on exit, since SB3's training samples from them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
