"""Statistics of the stored rewards. All losses and bonuses are relative to them, so the reward unit does not matter."""

from dataclasses import dataclass, replace

import numpy as np

from xlvin.planning.data.training_data import TrainingData

MAX_HORIZON = 1000.0  # replaces 1 / (1 - gamma) as gamma approaches 1
SENTINEL_RATIO = 1e4  # a penalty is a sentinel if no reward has a magnitude within this factor below it
MIN_SENTINEL_RATIO = 5.0  # of a rescaled sentinel penalty to the largest other reward
MIN_ORDINARY_FRACTION = 0.05  # of the rewards must be nonzero and smaller, which excludes rare rounding errors


@dataclass(frozen=True)
class RewardStatistics:
    """The rewards of all stored transitions, from oldest to newest.

    :param rewards: The rewards in float64, after `compress_sentinel_penalties`.
    :param terminated: Whether each transition ends its episode by termination.
    :param horizon: The effective horizon, 1 / (1 - gamma).
    :param is_sentinel: Whether each reward is a compressed penalty, or None if none is.
    """

    rewards: np.ndarray
    terminated: np.ndarray
    horizon: float
    is_sentinel: np.ndarray | None = None

    @classmethod
    def compute(cls, training_data: TrainingData) -> RewardStatistics:
        """Return the statistics of the buffer of `training_data`."""
        buffer = training_data.buffer
        horizon = 1 / max(1 - training_data.gamma, 1 / MAX_HORIZON)
        raw_rewards = buffer.get_column("rewards").astype(float)
        rewards = compress_sentinel_penalties(raw_rewards, horizon)
        is_sentinel = rewards != raw_rewards
        return cls(rewards, buffer.get_column("terminated"), horizon, is_sentinel if is_sentinel.any() else None)

    def rescale_sentinels(self, state_values: np.ndarray) -> RewardStatistics:
        """Return these statistics with the sentinel penalties scaled down to 1.5 times the range of the state values.

        A network cannot resolve ordinary rewards next to a penalty that exceeds every possible return. It suffices that
        the penalty exceeds the gain from any change of state, which is the range of `state_values`. If a penalty is
        taken nonetheless, it widens that range, and so grows at the next call. `BatchSampler` keeps a small
        risk of a penalty from becoming acceptable.
        """
        if self.is_sentinel is None:
            return self
        low, high = np.quantile(state_values, [0.02, 0.98])
        if self.terminated[self.is_sentinel].any():  # a terminal state has the value 0
            low, high = min(low, 0), max(high, 0)
        penalty = max(1.5 * (high - low), MIN_SENTINEL_RATIO * np.abs(self.rewards[~self.is_sentinel]).max())
        scale = min(1, penalty / -self.rewards[self.is_sentinel].max())
        return replace(self, rewards=np.where(self.is_sentinel, scale * self.rewards, self.rewards))

    @property
    def root_mean_square(self) -> float:
        """The root mean square reward, or 1 if all rewards are 0."""
        return float(np.sqrt(np.square(self.rewards).mean())) or 1.0

    @property
    def range(self) -> float:
        """The difference between the highest and the lowest reward, or `root_mean_square` if they are equal."""
        return float(np.ptp(self.rewards)) or self.root_mean_square

    @property
    def scale(self) -> float:
        """The size of the reward differences that matter.

        A constant offset matters only if episodes terminate. The lower bound keeps a rare reward within 20 units.
        """
        if self.terminated.any() or not np.ptp(self.rewards):
            return max(self.root_mean_square, self.range / 20)
        return max(float(self.rewards.std()), self.range / 20)

    @property
    def value_bounds(self) -> tuple[float, float]:
        """The lowest and the highest discounted return that these rewards allow."""
        values = np.where(self.terminated, self.rewards, self.rewards * self.horizon)
        return float(values.min()), float(values.max())


def find_sentinel_penalties(rewards: np.ndarray) -> np.ndarray:
    """Return a mask of the `rewards` that `compress_sentinel_penalties` scales down."""
    return compress_sentinel_penalties(rewards, horizon=1) != rewards


def compress_sentinel_penalties(rewards: np.ndarray, horizon: float) -> np.ndarray:
    """Scale down penalties such as -1e9, next to which float32 values could not resolve the other rewards.

    The smallest of them becomes twice the largest discounted return of the other rewards, so it still outweighs those.
    """
    magnitudes = np.sort(np.abs(rewards[rewards != 0]))
    gap_indices = np.flatnonzero(magnitudes[1:] > SENTINEL_RATIO * magnitudes[:-1])
    gap_indices = gap_indices[gap_indices + 1 >= MIN_ORDINARY_FRACTION * len(rewards)]
    if not len(gap_indices):
        return rewards
    largest_ordinary, smallest_sentinel = magnitudes[gap_indices[-1] : gap_indices[-1] + 2]
    if rewards.max() > largest_ordinary:  # the large rewards are the objective, and the small ones are negligible
        return rewards
    scale = 2 * horizon * largest_ordinary / smallest_sentinel
    return np.where(rewards < -largest_ordinary, scale * rewards, rewards)
