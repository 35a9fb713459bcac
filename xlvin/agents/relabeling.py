"""Derive the transitions to train on from the stored ones, which stay unchanged: other rewards, goals and penalties."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from xlvin.agents.packing import pack_observations, unpack_observations
from xlvin.errors import InputError
from xlvin.planning.constraints import SafetyFilter
from xlvin.planning.data.buffer import NO_INDEX, ReplayBuffer
from xlvin.planning.data.episodes import sample_future_indices

RewardFunction = Callable[[Any, np.ndarray, Any], Any]  # observations, actions and next observations to [B]
GoalRewardFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]  # an env's `compute_reward`

RELABELED_PER_STORED = 3  # transitions
MAX_RELABELED_COUNT = 20_000
GOAL_TEST_COUNT = 64  # the stored transitions on which `compute_reward` is checked
MIN_GOAL_AGREEMENT = 0.9


def has_goals(space: spaces.Space) -> bool:
    """Return whether `space` has the goal entries of Gymnasium-Robotics' and SB3's goal-conditioned envs."""
    return isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= space.keys()


@dataclass
class Relabeler:
    """A `Learner.relabel` function. The stored transitions are the last ones of its result, in their order."""

    space: spaces.Space
    rng: np.random.Generator
    reward_function: RewardFunction | None = None
    compute_goal_rewards: GoalRewardFunction | None = None
    safety_filter: SafetyFilter | None = None

    def __call__(self, buffer: ReplayBuffer) -> ReplayBuffer:
        if self.compute_goal_rewards is not None and self._can_recompute_rewards(buffer):
            buffer = self._add_hindsight_goals(buffer)
        if self.reward_function is None and self.safety_filter is None:
            return buffer
        columns = _read_columns(buffer, np.arange(len(buffer)))
        successors = unpack_observations(columns["successors"], self.space)
        if self.reward_function is not None:
            columns["rewards"] = self._call_reward_function(columns, successors)
        if self.safety_filter is not None:
            # Quantiles, because one large reward, such as a terminal one, must not set the penalty per step.
            low, high = np.quantile(columns["rewards"], [0.02, 0.98])
            reward_range = (high - low) or np.abs(columns["rewards"]).max() or 1
            columns["rewards"] = columns["rewards"] - reward_range * self.safety_filter.compute_penalties(successors)
        return ReplayBuffer.from_columns(list(columns.values()))

    def _call_reward_function(self, columns: dict[str, np.ndarray], successors: Any) -> np.ndarray:
        assert self.reward_function is not None
        observations, count = unpack_observations(columns["observations"], self.space), len(columns["rewards"])
        rewards = np.asarray(self.reward_function(observations, columns["actions"], successors), float)
        if rewards.shape not in ((count,), (count, 1)):
            raise InputError(
                f"reward_function must return the shape ({count},) for a batch of {count} transitions, got "
                f"{rewards.shape}. Index the features as observations[:, i]."
            )
        if not np.isfinite(rewards).all():
            raise InputError("reward_function returned NaN or infinity.")
        return rewards.ravel()

    def _compute_goal_rewards(self, achieved_goals: np.ndarray, desired_goals: np.ndarray) -> np.ndarray:
        assert self.compute_goal_rewards is not None
        infos = np.full(len(achieved_goals), {})
        return np.reshape(self.compute_goal_rewards(achieved_goals, desired_goals, infos), len(infos))

    def _can_recompute_rewards(self, buffer: ReplayBuffer) -> bool:
        """Return whether `compute_reward` reproduces stored rewards. If it does not, warn and stop relabeling."""
        stored = buffer[self.rng.integers(len(buffer), size=GOAL_TEST_COUNT)]
        observations, successors = (
            unpack_observations(x, self.space) for x in (stored.observations, stored.successors)
        )
        try:
            rewards = self._compute_goal_rewards(successors["achieved_goal"], observations["desired_goal"])
            if np.isclose(rewards, stored.rewards, rtol=1e-3, atol=1e-5).mean() >= MIN_GOAL_AGREEMENT:
                return True
            cause = "does not reproduce the stored rewards"
        except (LookupError, TypeError, ValueError) as error:  # it needs `info`, or is not vectorized
            cause = f"failed on a batch with empty infos ({error!r})"
        warnings.warn(
            f"Goals are not relabeled, because the env's compute_reward {cause}. Pass relabel_goals=False to suppress "
            "this warning.",
            stacklevel=2,
        )
        self.compute_goal_rewards = None
        return False

    def _add_hindsight_goals(self, buffer: ReplayBuffer) -> ReplayBuffer:
        """Prepend copies whose goal was achieved later in their episode (HER; Andrychowicz et al., 2017)."""
        count = min(RELABELED_PER_STORED * len(buffer), MAX_RELABELED_COUNT)
        indices, future_indices = sample_future_indices(buffer, count, self.rng)
        stored, relabeled = _read_columns(buffer, np.arange(len(buffer))), _read_columns(buffer, indices)
        goals = unpack_observations(stored["successors"][future_indices], self.space)["achieved_goal"]
        for name in ("observations", "successors"):
            entries = unpack_observations(relabeled[name], self.space) | {"desired_goal": goals}
            relabeled[name] = pack_observations(entries, self.space)
        relabeled["rewards"] = self._compute_goal_rewards(entries["achieved_goal"], goals)

        # If reaching the goal ends the env's episodes, it ends the copies too. Other terminations remain.
        success_reward = self._compute_goal_rewards(goals[:1], goals[:1])[0]
        is_success = np.isclose(stored["rewards"], success_reward)
        if is_success.any() and stored["terminated"][is_success].all():
            is_failure = relabeled["terminated"] & ~is_success[indices]
            relabeled["terminated"] = np.isclose(relabeled["rewards"], success_reward) | is_failure
        relabeled["sequels"] = np.full(count, NO_INDEX)
        stored["sequels"] = np.where(stored["sequels"] == NO_INDEX, NO_INDEX, stored["sequels"] + count)
        return ReplayBuffer.from_columns([np.concatenate([relabeled[name], stored[name]]) for name in stored])


def _read_columns(buffer: ReplayBuffer, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return copies of all columns at `indices`, in which the sequels are indices of `buffer`."""
    columns = {name: buffer.get_column(name, indices) for name in buffer.COLUMNS}
    return columns | {"sequels": buffer.get_next_indices(indices)}
