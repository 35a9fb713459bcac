"""The replay buffer, which stores transitions in the env's units."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from xlvin.errors import InputError

MAX_BYTES = 2**30
NO_INDEX = -1


class Transitions(NamedTuple):
    """Transitions as the buffer stores them, one per row. The field names are keys of the saved state dict."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    successors: np.ndarray  # the next observations
    terminated: np.ndarray  # false at a time limit


SEQUELS_INDEX = len(Transitions._fields)  # in `ReplayBuffer.columns`
MASKS_INDEX = SEQUELS_INDEX + 1


class ReplayBuffer(nn.Module):
    """A ring buffer of the latest `capacity` transitions, or of as many as fit in `MAX_BYTES`.

    The columns are numpy arrays that stay on the CPU. The class is a module so that they are saved with the policy. An
    *index* counts from the oldest stored transition, and an *id* from the first transition that was ever added.
    """

    # "sequels" holds the id of the episode's next transition. "masks" holds the valid action features before each step.
    # Its width is 0 until a mask is added, and a row is all False where the mask is unknown.
    COLUMNS = (*Transitions._fields, "sequels", "masks")

    def __init__(self, capacity: int = 0) -> None:
        super().__init__()
        self.capacity = capacity
        self.size = 0
        self.added_count = 0
        self.columns: list[np.ndarray] = []
        self._latest_ids = np.zeros(0, int)  # of each env's latest transition
        self.register_state_dict_post_hook(_save_columns)
        self.register_load_state_dict_pre_hook(_load_columns)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, indices: np.ndarray | slice) -> Transitions:
        positions = self._get_positions(np.arange(self.size)[indices] if isinstance(indices, slice) else indices)
        return Transitions(*(column[positions] for column in self.columns[:SEQUELS_INDEX]))

    def get_column(self, name: str, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the column `name` at `indices`, or all of it from oldest to newest."""
        positions = self._get_positions(np.arange(self.size) if indices is None else indices)
        return self.columns[self.COLUMNS.index(name)][positions]

    def get_next_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the index of the transition that continues each one's episode, or `NO_INDEX`."""
        next_ids = self.get_column("sequels", indices)
        return np.where(next_ids == NO_INDEX, NO_INDEX, next_ids - (self.added_count - self.size))

    @property
    def has_masks(self) -> bool:
        """Whether an action mask was ever added."""
        return bool(self.columns) and self.columns[MASKS_INDEX].shape[1] > 0

    def add(self, step: Transitions, keep: np.ndarray | None = None, masks: np.ndarray | None = None) -> None:
        """Add one transition per env. It continues that env's previous one if the observations match.

        :param step: The transitions.
        :param keep: The envs whose transition is added. By default, all.
        :param masks: The action masks of `step.observations`, [env count, F].
        :raises InputError: If a reward is not finite.
        """
        check_finite("a reward", step.rewards, self.added_count + 1)
        env_count = len(step.rewards)
        masks = self._prepare_columns(step, masks)
        keep = np.ones(env_count, bool) if keep is None else keep
        ids = np.where(keep, self.added_count + keep.cumsum() - 1, NO_INDEX)
        if len(self._latest_ids) == env_count:
            positions = self._latest_ids % self.capacity
            previous = Transitions(*(column[positions] for column in self.columns[:SEQUELS_INDEX]))
            is_stored = self._latest_ids >= self.added_count - self.size
            is_linked = _is_continued(previous, step.observations) & is_stored
            self.columns[SEQUELS_INDEX][positions[is_linked]] = ids[is_linked]
        self._append([column[keep] for column in (*step, np.full(env_count, NO_INDEX), masks)])
        self._latest_ids = ids

    def end_episodes(self, is_done: np.ndarray) -> None:
        """Keep the next `add` from continuing the episodes of the envs in the mask `is_done`."""
        self._latest_ids = np.where(is_done, NO_INDEX, self._latest_ids)

    def extend(self, sequence: Transitions, truncated: np.ndarray, masks: np.ndarray | None = None) -> None:
        """Add transitions that are in time order. Each continues the one before if the observations match.

        :param sequence: At most `capacity` transitions.
        :param truncated: Whether each transition ends its episode without a termination.
        :param masks: The action masks of `sequence.observations`, [N, F].
        """
        masks = self._prepare_columns(sequence, masks)
        is_linked = _is_continued(sequence, np.roll(sequence.observations, -1, 0)) & ~truncated
        is_linked[-1] = False
        sequels = np.where(is_linked, self.added_count + 1 + np.arange(len(is_linked)), NO_INDEX)
        self._append([*sequence, sequels, masks])

    def copy_rows(self, indices: np.ndarray) -> ReplayBuffer:
        """Return a new buffer of the transitions at `indices`, with the links between them."""
        new_indices = np.full(self.size + 1, NO_INDEX)  # `NO_INDEX` selects the last element
        new_indices[indices] = np.arange(len(indices))
        columns = [self.get_column(name, indices) for name in self.COLUMNS]
        columns[SEQUELS_INDEX] = new_indices[self.get_next_indices(indices)]
        return ReplayBuffer.from_columns(columns)

    @classmethod
    def from_columns(cls, columns: list[np.ndarray]) -> ReplayBuffer:
        """Return a full buffer that owns `columns`, whose sequels are indices."""
        buffer = cls(len(columns[0]))
        buffer.columns, buffer.size, buffer.added_count = columns, buffer.capacity, buffer.capacity
        return buffer

    def resize(self, capacity: int) -> None:
        """Set the capacity, and keep the latest transitions that fit."""
        if self.columns and self.capacity == min(capacity, compute_max_capacity(self.columns)):
            return
        columns = self._get_ordered_columns()
        self.capacity = capacity
        if columns:
            self._replace_columns(columns)

    def keep_latest(self, count: int) -> None:
        """Discard all but the latest `count` transitions, and free their memory."""
        if not self.columns:
            return
        positions = self._get_positions(np.arange(max(self.size - count, 0), self.size))
        self._replace_columns([column[positions] for column in self.columns])

    def _prepare_columns(self, transitions: Transitions, masks: np.ndarray | None) -> np.ndarray:
        """Allocate the columns that `transitions` and `masks` need, and return the masks to store."""
        if not self.columns or self.columns[0].shape[1:] != transitions.observations.shape[1:]:  # maps can change size
            self._replace_columns([*(column[:0] for column in transitions), np.zeros(0, int), np.zeros((0, 0), bool)])
        if masks is None:
            return np.zeros((len(transitions.rewards), self.columns[MASKS_INDEX].shape[1]), bool)
        if not self.has_masks:
            self.columns[MASKS_INDEX] = np.zeros((self.capacity, masks.shape[1]), bool)
        return masks

    def _append(self, new_columns: list[np.ndarray]) -> None:
        count = len(new_columns[0])
        positions = (self.added_count + np.arange(count)) % self.capacity
        for column, values in zip(self.columns, new_columns, strict=True):
            column[positions] = values
        self.added_count += count
        self.size = min(self.size + count, self.capacity)

    def _get_positions(self, indices: np.ndarray) -> np.ndarray:
        return (indices + (self.added_count - self.size)) % self.capacity

    def _get_ordered_columns(self) -> list[np.ndarray]:
        return [self.get_column(name) for name in self.COLUMNS] if self.columns else []

    def _replace_columns(self, columns: list[np.ndarray]) -> None:
        """Allocate new rings, and copy the latest rows of `columns` into them."""
        self.capacity = min(self.capacity, compute_max_capacity(columns))
        self.size = min(len(columns[0]), self.capacity)
        self.columns = [np.empty((self.capacity, *column.shape[1:]), column.dtype) for column in columns]
        for ring, column in zip(self.columns, columns, strict=True):
            ring[self._get_positions(np.arange(self.size))] = column[len(column) - self.size :]


def _is_continued(transitions: Transitions, next_observations: np.ndarray) -> np.ndarray:
    """Return whether a transition from each of `next_observations` can follow the one in the same row."""
    is_equal = (transitions.successors == next_observations).reshape(len(next_observations), -1).all(1)
    return is_equal & ~transitions.terminated


def compute_max_capacity(columns: list[np.ndarray]) -> int:
    """Return the number of rows of `columns` that fit in `MAX_BYTES`."""
    return MAX_BYTES // sum(column.itemsize * math.prod(column.shape[1:]) for column in columns)


def _save_columns(buffer: ReplayBuffer, state_dict: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    """Add the columns of `buffer` to `state_dict`, from oldest to newest."""
    state_dict[f"{prefix}added"] = torch.tensor(buffer.added_count)
    columns = buffer._get_ordered_columns() or [np.zeros(0)] * len(buffer.COLUMNS)
    for name, column in zip(buffer.COLUMNS, columns, strict=True):
        state_dict[prefix + name] = torch.from_numpy(column)


def _load_columns(
    buffer: ReplayBuffer,
    state_dict: dict[str, Tensor],
    prefix: str,
    _metadata: Any,
    _strict: bool,
    missing_keys: list[str],
    *_: Any,
) -> None:
    """Move the entries that `_save_columns` wrote from `state_dict` into `buffer`."""
    keys = [prefix + name for name in ("added", *buffer.COLUMNS)]
    missing_keys.extend(key for key in keys if key not in state_dict)
    entries = [state_dict.pop(key).cpu().numpy() for key in keys if key in state_dict]
    if len(entries) < len(keys):
        return
    added_count, *columns = entries
    buffer.added_count, buffer.size, buffer.columns = int(added_count), 0, []
    buffer.capacity = max(buffer.capacity, len(columns[0]))
    buffer._latest_ids = np.zeros(0, int)
    if len(columns[0]):
        buffer._replace_columns(columns)


def check_finite(description: str, values: np.ndarray, first_step: int) -> None:
    """Raise `InputError` if `values`, one row per env step from `first_step`, contains NaN or infinity."""
    if not np.isfinite(values).all():
        step = first_step + np.isfinite(values).reshape(len(values), -1).all(1).argmin()
        raise InputError(f"The env gave {description} that is NaN or infinite at step {step:,}.")
