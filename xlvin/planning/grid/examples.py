"""Transitions, cut down to the window around the agent."""

from typing import NamedTuple

import numpy as np

from xlvin.planning.data.buffer import Transitions
from xlvin.planning.grid.maps import cut
from xlvin.planning.grid.marker import Marker

MAX_BYTES, FEWEST_KEPT, MOST_KEPT = 2**24, 8192, 100_000
ENDED = -1


class Examples(NamedTuple):
    windows: np.ndarray  # [n, J, F + 1], with the agent taken out
    choices: np.ndarray  # [n], heading * A + action
    moves: np.ndarray  # [n], place in the window * K + new heading, or ENDED
    rewards: np.ndarray  # [n]

    @classmethod
    def of(cls, steps: Transitions, marker: Marker, actions: int) -> Examples:
        """An episode's last observation is not read: many envs draw no agent in it."""
        board = marker.board(steps.observations)
        before, after = cut(steps.observations, marker.cell_size), cut(steps.successors, marker.cell_size)
        (starts, headings), (ends, new_headings) = marker.locate(before), marker.locate(after)
        moves = np.where(steps.terminated, ENDED, board.places(starts, ends) * len(marker.looks) + new_headings)
        windows = marker.windows(board, before, np.arange(len(starts)), starts)
        return cls(windows, headings * actions + steps.actions, moves, steps.rewards.astype(float))

    @classmethod
    def latest(cls, parts: list[Examples]) -> Examples:
        kept = np.clip(MAX_BYTES // parts[0].windows[0].size, FEWEST_KEPT, MOST_KEPT)
        return cls(*(np.concatenate(column)[-kept:] for column in zip(*parts, strict=True)))

    @property
    def centre(self) -> int:
        return self.windows.shape[1] // 2

    def places(self, headings: int) -> np.ndarray:
        """Where in its window each transition led. One that ended the episode counts as staying."""
        return np.where(self.moves == ENDED, self.centre, self.moves // headings)

    def aims(self, headings: int, actions: int) -> np.ndarray:
        """Where each choice mostly leads when it leads anywhere, [K * A], or else the centre."""
        counts = np.zeros((headings * actions, self.windows.shape[1]))
        np.add.at(counts, (self.choices, self.places(headings)), 1)
        counts[:, self.centre] = 0.5
        return counts.argmax(1)
