"""Run evaluation episodes with a trained model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped

from xlvin.errors import InputError, format_count
from xlvin.evaluation.action_masks import make_mask_kwargs, read_action_masks, uses_action_masks

EVALUATION_SEED = 1_000_000  # far above the usual training seeds, so that evaluation episodes are held out
# The next two limits apply to an env that declares no time limit, in which a greedy policy can loop indefinitely.
MAX_FINITE_EPISODE_STEPS = 120_000  # a longer episode counts as non-terminating; ALE truncates at 108,000 frames
FALLBACK_MAX_EPISODE_STEPS = 10_000  # the step limit of all episodes if any of them is non-terminating
PROBE_ACTION_REPEAT = 10  # speeds up the test for a non-terminating episode, whose cost is mostly that of `predict`
OUTCOME_INFO_KEYS = ("is_success", "cost", "optimal_cost")


class EpisodeResults(NamedTuple):
    """The results of `N` evaluation episodes.

    :param returns: The undiscounted return of each episode, shape `[N]`.
    :param lengths: The number of steps in each episode, shape `[N]`.
    :param truncated_count: The number of episodes that were truncated at `max_episode_steps`.
    :param final_infos: For each episode, the entries of its last `info` whose keys are in `OUTCOME_INFO_KEYS`.
    :param max_episode_steps: The step limit that was applied in addition to the env's own, if any.
    :param fallback: The same episodes truncated at `FALLBACK_MAX_EPISODE_STEPS`, for comparison with a policy whose
        episodes do not terminate. None unless some episode ran to completion beyond that limit.
    """

    returns: np.ndarray
    lengths: np.ndarray
    truncated_count: int
    final_infos: list[dict[str, Any]]
    max_episode_steps: int | None
    fallback: EpisodeResults | None = None

    @property
    def success_rate(self) -> float | None:
        """The fraction of episodes that end with a true `info["is_success"]`, or None if no episode has that key."""
        if not any("is_success" in info for info in self.final_infos):
            return None
        return float(np.mean([bool(info.get("is_success")) for info in self.final_infos]))

    @property
    def cost_over_optimal(self) -> float | None:
        """The sum of `info["cost"]` divided by the sum of `info["optimal_cost"]`, over the successful episodes.

        None if the denominator is 0, as when no episode succeeds or the env does not report these keys.
        """
        successes = [info for info in self.final_infos if len(info) == len(OUTCOME_INFO_KEYS) and info["is_success"]]
        optimal_cost = sum(info["optimal_cost"] for info in successes)
        return float(sum(info["cost"] for info in successes) / optimal_cost) if optimal_cost else None


@dataclass
class _EpisodeStatistics:
    """The statistics of one episode up to its latest step."""

    total_reward: float = 0.0
    length: int = 0
    is_done: bool = False
    last_info: dict[str, Any] = field(default_factory=dict)


class _Rollout:
    """An episode in progress: its env, its current observation, the policy's state and its statistics."""

    def __init__(self, env: gym.Env, seed: int, uses_masks: bool) -> None:
        self.env = env
        self.seed = seed
        self.uses_masks = uses_masks
        self.reset()

    def reset(self) -> None:
        self.observation, _ = self.env.reset(seed=self.seed)
        self.state: tuple[np.ndarray, ...] | None = None  # this episode's rows of the state that `predict` returned
        self.episode = _EpisodeStatistics()

    def step(self, action: Any) -> None:
        self.observation, reward, terminated, truncated, info = self.env.step(action)
        self.episode.total_reward += float(reward)
        self.episode.length += 1
        self.episode.is_done = bool(terminated or truncated)
        self.episode.last_info = {key: info[key] for key in OUTCOME_INFO_KEYS if key in info}

    def can_step(self, step_limit: int | None) -> bool:
        return not self.episode.is_done and self.episode.length != step_limit


def has_time_limit(env: gym.Env) -> bool:
    """Return whether `env` declares a time limit, in `spec.max_episode_steps` or with a `TimeLimit` wrapper."""
    return (env.spec is not None and env.spec.max_episode_steps is not None) or is_wrapped(env, gym.wrappers.TimeLimit)


def run_episodes(
    model: BaseAlgorithm,
    envs: Sequence[gym.Env],
    episode_count: int,
    seed: int = EVALUATION_SEED,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
) -> EpisodeResults:
    """Run evaluation episodes.

    Each episode carries its own `state` between the calls of `model.predict`. If that method takes `action_masks`, as
    those of XLVIN and MaskablePPO do, it receives the env's.

    :param model: The agent.
    :param envs: Copies of one env. More copies are faster, and do not change a deterministic result.
    :param episode_count: The number of episodes.
    :param seed: Episode `i` is reset with `seed + i`.
    :param deterministic: Passed to `model.predict`.
    :param max_episode_steps: Truncate each episode at this length. By default, episodes run until the env ends them.
        If the env declares no time limit and an episode exceeds `MAX_FINITE_EPISODE_STEPS`, all are truncated at
        `FALLBACK_MAX_EPISODE_STEPS`. To detect this cheaply, the first episode that reaches the fallback limit is
        continued with an action repeat of `PROBE_ACTION_REPEAT`. If it then ends, it is rerun without action repeat.
        With action masks no action is repeated, because the next step's mask can forbid it.
    :return: The results, in the order of the seeds.
    :raises InputError: If a reward or an observation is NaN or infinite.
    """
    step_limit = max_episode_steps or (None if has_time_limit(envs[0]) else FALLBACK_MAX_EPISODE_STEPS)
    # Episodes may run past the fallback limit until one of them proves non-terminating.
    can_exceed_limit = step_limit != max_episode_steps
    uses_masks = uses_action_masks(model, envs[0])
    episodes_at_limit: list[_EpisodeStatistics] = []  # copies taken at `step_limit`
    full_episodes: list[_EpisodeStatistics] = []
    for batch_start in range(0, episode_count, len(envs)):
        batch = zip(range(batch_start, episode_count), envs, strict=False)
        rollouts = [_Rollout(env, seed + episode_index, uses_masks) for episode_index, env in batch]
        _step_rollouts(model, rollouts, step_limit, deterministic)
        episodes_at_limit += [replace(rollout.episode) for rollout in rollouts]
        if can_exceed_limit and (unfinished := [rollout for rollout in rollouts if not rollout.episode.is_done]):
            needs_probe = not uses_masks and all(episode.is_done for episode in episodes_at_limit[:batch_start])
            can_exceed_limit = _finish_episodes(model, unfinished, deterministic, needs_probe)
        full_episodes += [rollout.episode for rollout in rollouts]
    results_at_limit = _collect_results(episodes_at_limit, step_limit)
    if can_exceed_limit:
        fallback = results_at_limit if results_at_limit.truncated_count else None
        return _collect_results(full_episodes, MAX_FINITE_EPISODE_STEPS)._replace(fallback=fallback)
    return results_at_limit


def _finish_episodes(model: BaseAlgorithm, rollouts: list[_Rollout], deterministic: bool, needs_probe: bool) -> bool:
    """Run `rollouts` to their ends and return True, or return False as soon as one exceeds `MAX_FINITE_EPISODE_STEPS`.

    If `needs_probe`, the first rollout continues with action repeat, which detects a non-terminating env cheaply.
    If that episode ends, it is run again from its reset without action repeat.
    """
    first, remaining = rollouts[:1], rollouts[1:]
    if needs_probe:
        if not _step_rollouts(model, first, MAX_FINITE_EPISODE_STEPS, deterministic, PROBE_ACTION_REPEAT):
            return False
        first[0].reset()
    return all(_step_rollouts(model, group, MAX_FINITE_EPISODE_STEPS, deterministic) for group in (first, remaining))


def _step_rollouts(
    model: BaseAlgorithm, rollouts: list[_Rollout], step_limit: int | None, deterministic: bool, action_repeat: int = 1
) -> bool:
    """Step each rollout until its episode ends or has `step_limit` steps. Return whether all episodes ended."""
    while active_rollouts := [rollout for rollout in rollouts if rollout.can_step(step_limit)]:
        actions = _predict_actions(model, active_rollouts, deterministic)
        for rollout, action in zip(active_rollouts, actions, strict=True):
            for _ in range(action_repeat):
                if rollout.can_step(step_limit):
                    rollout.step(action)
    return all(rollout.episode.is_done for rollout in rollouts)


def _predict_actions(model: BaseAlgorithm, rollouts: list[_Rollout], deterministic: bool) -> np.ndarray:
    """Return an action for each of `rollouts`, and advance their states. Either all or none start their episodes."""
    observations = _stack_observations([rollout.observation for rollout in rollouts])
    states = [rollout.state for rollout in rollouts if rollout.state is not None]
    state = tuple(map(np.stack, zip(*states, strict=True))) or None  # None marks the start of all episodes
    masks = np.stack([read_action_masks(rollout.env) for rollout in rollouts]) if rollouts[0].uses_masks else None
    actions, state = model.predict(observations, state=state, deterministic=deterministic, **make_mask_kwargs(masks))
    if state is not None:
        for index, rollout in enumerate(rollouts):
            rollout.state = tuple(part[index] for part in state)
    return actions


def _collect_results(episodes: list[_EpisodeStatistics], step_limit: int | None) -> EpisodeResults:
    returns = np.array([episode.total_reward for episode in episodes])
    if not np.isfinite(returns).all():
        raise InputError("The env returned a reward that is NaN or infinite.")
    lengths = np.array([episode.length for episode in episodes])
    truncated_count = sum(not episode.is_done for episode in episodes)
    return EpisodeResults(returns, lengths, truncated_count, [episode.last_info for episode in episodes], step_limit)


def describe_truncations(truncated_count: int, step_limit: int, is_default_limit: bool) -> str:
    """Describe the evaluation episodes that were truncated.

    :param truncated_count: The number of those episodes.
    :param step_limit: The length at which they were truncated.
    :param is_default_limit: True if the limit is `FALLBACK_MAX_EPISODE_STEPS`, False if the user set it.
    :return: A notice for the user.
    """
    verb = "was" if truncated_count == 1 else "were"
    notice = f"{format_count(truncated_count, 'evaluation episode')} {verb} truncated at {step_limit:,} steps"
    if not is_default_limit:
        return f"{notice} by --max-episode-steps."
    return (
        f"{notice}: the env declares no time limit, and an episode had not ended after "
        f"{MAX_FINITE_EPISODE_STEPS:,} steps. Set another limit with --max-episode-steps."
    )


def _stack_observations(observations: list[Any]) -> Any:
    """Stack arrays, or dicts of arrays, along a new batch axis. Raise `InputError` on NaN or infinity."""
    if isinstance(observations[0], Mapping):
        return {key: _stack_observations([observation[key] for observation in observations]) for key in observations[0]}
    batch = np.array(observations)
    if not np.isfinite(batch).all():
        raise InputError("The env returned an observation that is NaN or infinite.")
    return batch
