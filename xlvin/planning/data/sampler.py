"""Sample the training batches of one fit."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xlvin.planning.config import ActorCriticConfig
from xlvin.planning.data.buffer import NO_INDEX
from xlvin.planning.data.rewards import RewardStatistics
from xlvin.planning.data.training_data import Batch, TrainingData
from xlvin.planning.encoders.vectors import Encoder

MAX_RARITY_SAMPLE = 4096  # the states whose rarity is estimated in each fit
REFERENCE_STATE_COUNT = 128
MAX_BATCH_FLOATS = 2**17  # in the observations of a batch; large images get a smaller batch
MIN_BATCH_SIZE = 32
# A sentinel penalty is scaled down, which would make a small risk of it acceptable. Filling this fraction of each batch
# with such penalties makes any risk appear large, and leaves the targets unchanged where there is none.
SENTINEL_FRACTION = 0.25


class MultiStepBatch(NamedTuple):
    """B transitions, each extended by up to n - 1 following transitions of its episode."""

    observations: Tensor
    actions: Tensor
    returns: Tensor  # [B, 1], the discounted sum of the rewards
    discounts: Tensor  # [B, 1], on the value of the last observation; 0 after a termination
    last_observations: Tensor
    last_masks: Tensor | None  # their action masks, if the env has any


class BatchSampler:
    """Sample batches that overrepresent recent transitions, rare states, terminations and sentinel penalties.

    :param training_data: The transitions.
    :param statistics: Their rewards.
    :param config: The hyperparameters.
    :param encoder: Defines the distances between states. If it is learned, rare states are not overrepresented, because
        encoding them all would cost more than the fit.
    :ivar terminal_count: The number of indices at the start of each sample that were selected for being terminal.
    :ivar termination_log_odds_shift: The amount by which those raise the log-odds of a termination.
    """

    def __init__(
        self, training_data: TrainingData, statistics: RewardStatistics, config: ActorCriticConfig, encoder: Encoder
    ) -> None:
        self.training_data, self.statistics, self.config = training_data, statistics, config
        max_batch_size = max(MIN_BATCH_SIZE, MAX_BATCH_FLOATS // training_data.observation_size)
        self.batch_size = min(config.batch_size, max_batch_size)
        probabilities = self._compute_probabilities(encoder)
        self.cumulative_probabilities = probabilities.cumsum()
        self.cumulative_terminal_probabilities = (probabilities * statistics.terminated).cumsum()
        expected_count = self.batch_size * self.cumulative_terminal_probabilities[-1]
        self.terminal_count = config.terminal_count if expected_count else 0
        self.termination_log_odds_shift = math.log1p(self.terminal_count / (expected_count or 1))
        self.sentinel_indices = np.flatnonzero([] if statistics.is_sentinel is None else statistics.is_sentinel)

    def sample_indices(self) -> np.ndarray:
        """Return the buffer indices of a random batch."""
        rng = self.training_data.rng
        terminal_indices = _draw_indices(self.cumulative_terminal_probabilities, self.terminal_count, rng)
        indices = np.concatenate([terminal_indices, _draw_indices(self.cumulative_probabilities, self.batch_size, rng)])
        if len(self.sentinel_indices):
            sentinel_count = math.ceil(SENTINEL_FRACTION * self.batch_size)
            indices[-sentinel_count:] = rng.choice(self.sentinel_indices, sentinel_count)
        return indices

    def _compute_probabilities(self, encoder: Encoder) -> np.ndarray:
        """Return each transition's probability. It does not depend on the outcome, so the targets stay unbiased."""
        config, data, size = self.config, self.training_data, len(self.training_data.buffer)
        probabilities = np.zeros(size)
        probabilities[-config.recent_count :] = config.recent_fraction / min(config.recent_count, size)
        if config.rare_fraction and not encoder.learned:
            indices = data.rng.choice(size, min(size, MAX_RARITY_SAMPLE, data.chunk_size), replace=False)
            rarities = _compute_rarities(encoder(data.get_column("observations", indices)))
            probabilities[indices] += config.rare_fraction * rarities / rarities.sum()
        return probabilities + (1 - probabilities.sum()) / size

    def get_batch(self, indices: np.ndarray) -> Batch:
        """Return the transitions at `indices`, with rewards and terminations of shape [B, 1]."""
        batch = self.training_data.get_batch(indices)
        rewards = self.training_data.to_tensor(self.statistics.rewards[indices, None])
        return batch._replace(rewards=rewards, terminated=batch.terminated.unsqueeze(1))

    def get_multi_step_batch(self, indices: np.ndarray, step_count: int, gamma: float) -> MultiStepBatch:
        """Return the `step_count`-step returns from `indices`. They are shorter where the stored episode ends."""
        data, rewards = self.training_data, self.statistics.rewards
        last_indices, returns, discounts = indices, rewards[indices], np.full(len(indices), gamma)
        for _ in range(step_count - 1):
            next_indices = data.buffer.get_next_indices(last_indices)
            continues = next_indices != NO_INDEX
            last_indices = np.where(continues, next_indices, last_indices)
            returns = returns + continues * discounts * rewards[last_indices]
            discounts = discounts * np.where(continues, gamma, 1)
        discounts = discounts * ~self.statistics.terminated[last_indices]
        return MultiStepBatch(
            data.get_column("observations", indices),
            data.get_column("actions", indices),
            data.to_tensor(returns[:, None]),
            data.to_tensor(discounts[:, None]),
            data.get_column("successors", last_indices),
            data.get_masks(data.buffer.get_next_indices(last_indices)) if data.buffer.has_masks else None,
        )


def _compute_rarities(states: Tensor) -> np.ndarray:
    """Return the squared distance from each of `states`, which are in random order, to a few near reference states."""
    references = states[:REFERENCE_STATE_COUNT]
    distances = torch.cdist(states, references).topk(min(3, len(references)), largest=False)[0].mean(1)
    # The bound keeps a few outliers from filling the batch.
    return distances.minimum(distances.quantile(0.95)).double().square().cpu().numpy() + 1e-12


def _draw_indices(cumulative_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return cumulative_weights.searchsorted(cumulative_weights[-1] * (1 - rng.random(count)))
