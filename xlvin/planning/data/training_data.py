"""`TrainingData`, which reads a replay buffer as tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from xlvin.planning.data.actions import ActionCodec, DiscreteActionCodec
from xlvin.planning.data.buffer import NO_INDEX, ReplayBuffer, Transitions
from xlvin.planning.data.history import make_history_steps

CHUNK_SIZE_FLOATS = 2**24  # the maximum size of the observations that are converted to a tensor at once

# Converts stored observations to the planner's input.
ObservationTransform = Callable[[np.ndarray], np.ndarray | Tensor]


class Batch(NamedTuple):
    """Transitions as tensors, with observations as the planner receives them and actions as their features."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    successors: Tensor
    terminated: Tensor  # 0 or 1


@dataclass(frozen=True)
class TrainingData:
    """The inputs of one fit: the replay buffer as tensors, and the settings that can change between fits."""

    buffer: ReplayBuffer
    transform_observations: ObservationTransform
    actions: ActionCodec
    row_float_count: int  # the size of the largest tensor that a fit derives from one transition
    reference_tensor: Tensor  # has the planner's device and dtype
    observation_dtype: torch.dtype
    rng: np.random.Generator
    gamma: float
    gradient_steps: int
    learning_rate: float
    transition_count: int  # of all transitions so far, on which the schedules depend; `buffer` may be a derived one
    history_length: int = 0
    freedom: float = 1.0  # see `ActionSupport`

    @property
    def chunk_size(self) -> int:
        """The number of transitions that can be converted to tensors at once."""
        return max(CHUNK_SIZE_FLOATS // max(self.observation_size, self.row_float_count), 2)

    @property
    def observation_size(self) -> int:
        """The number of stored elements that one input of the encoder is made of."""
        return self.buffer.columns[0][0].size * (self.history_length + 1)

    def sample_indices(self, count: int) -> np.ndarray:
        """Return `count` uniformly random indices, with replacement."""
        return self.rng.integers(len(self.buffer), size=count)

    def sample_distinct(self, max_count: int) -> Batch:
        """Return distinct transitions to compute statistics from: all, up to `max_count` and `chunk_size`."""
        count = min(max_count, len(self.buffer), self.chunk_size)
        return self.get_batch(self.rng.choice(len(self.buffer), count, replace=False))

    def sample_sequences(self, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` sequences of consecutive transitions. Where an episode ends, a random one continues.

        :return: The indices, and whether each is followed by its episode's next transition, both [length, count].
        """
        indices, is_linked = [self.sample_indices(count)], []
        for _ in range(length):
            next_indices = self.buffer.get_next_indices(indices[-1])
            is_linked.append(next_indices != NO_INDEX)
            indices.append(np.where(is_linked[-1], next_indices, self.sample_indices(count)))
        return np.array(indices[:-1]), np.array(is_linked)

    def get_column(self, name: str, indices: np.ndarray | None = None) -> Tensor:
        """Return the field `name` of a `Batch` at `indices`, or for all transitions."""
        if name not in ("observations", "successors"):
            values = self.buffer.get_column(name, indices)
            return self.to_tensor(self.actions.encode(values) if name == "actions" else values)
        if not self.history_length:
            return self._read_observations(name, indices)
        indices = np.arange(len(self.buffer)) if indices is None else indices
        observations = self._read_observations(name, indices).reshape(len(indices), -1)
        return torch.cat([observations, self._read_history(indices, includes_step=name == "successors")], 1)

    def get_masks(self, indices: np.ndarray) -> Tensor | None:
        """Return the action masks at `indices`, [N, F], or None without masks. `NO_INDEX` gives an unknown mask."""
        if not self.buffer.has_masks:
            return None
        masks = self.buffer.get_column("masks", indices) & (indices != NO_INDEX)[:, None]
        return torch.as_tensor(masks, device=self.reference_tensor.device)

    def _read_history(self, indices: np.ndarray, includes_step: bool) -> Tensor:
        """Return the history before the transitions at `indices`, or after them if `includes_step`."""
        steps, is_stored = [indices], [np.ones(len(indices), bool)]
        for _ in range(self.history_length):
            previous_indices = self._previous_indices[steps[-1]]
            is_stored.append(previous_indices != NO_INDEX)
            steps.append(np.where(is_stored[-1], previous_indices, steps[-1]))
        selection = slice(None, -1) if includes_step else slice(1, None)
        step_indices = np.stack(steps[selection], 1).ravel()
        observations = self._read_observations("observations", step_indices)
        flags = self.to_tensor(np.stack(is_stored[selection], 1).reshape(-1, 1))
        return make_history_steps(observations, self.get_column("actions", step_indices), flags).view(len(indices), -1)

    def _read_observations(self, name: str, indices: np.ndarray | None) -> Tensor:
        observations = self.transform_observations(self.buffer.get_column(name, indices))
        return torch.as_tensor(observations, dtype=self.observation_dtype, device=self.reference_tensor.device)

    @cached_property
    def _previous_indices(self) -> np.ndarray:
        """The index of the transition before each one in its episode, or `NO_INDEX`."""
        indices = np.arange(len(self.buffer))
        previous_indices = np.full(len(indices) + 1, NO_INDEX)  # the last element receives the unlinked transitions
        previous_indices[self.buffer.get_next_indices(indices)] = indices
        return previous_indices[:-1]

    def get_batch(self, indices: np.ndarray) -> Batch:
        """Return the transitions at `indices`."""
        return Batch(*(self.get_column(name, indices) for name in Batch._fields))

    def get_indexed_transitions(self, indices: np.ndarray | slice) -> Transitions:
        """Return the stored transitions, with each action replaced by its index among all discrete actions."""
        transitions = self.buffer[indices]
        return transitions._replace(actions=cast(DiscreteActionCodec, self.actions).to_indices(transitions.actions))

    def to_tensor(self, values: np.ndarray | Tensor) -> Tensor:
        """Return `values` with the planner's device and dtype."""
        return torch.as_tensor(values, dtype=self.reference_tensor.dtype, device=self.reference_tensor.device)
