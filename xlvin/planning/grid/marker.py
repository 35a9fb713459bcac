"""How the agent shows on a map."""

from typing import NamedTuple

import numpy as np

from xlvin.planning.grid.maps import Board


class Marker(NamedTuple):
    cell_size: int  # in pixels
    reach: int  # of the longest move, in cells
    wraps: bool
    weights: np.ndarray  # [F, 256]: how much each value of each feature says that the agent is here
    covered: np.ndarray  # [F], the features that the agent changes by standing on a cell
    steady: np.ndarray  # [F], the features that nothing else changes during an episode
    beneath: np.ndarray  # [n, F], cells that the agent has just left, the most usual first
    looks: np.ndarray  # [K, F], the agent in each heading

    def board(self, maps: np.ndarray) -> Board:
        return Board(maps.shape[2] // self.cell_size, maps.shape[3] // self.cell_size, self.reach, self.wraps)

    def locate(self, planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The agent's cell and heading in each of [B, F, N]."""
        cells = cell_scores(self.weights, planes).argmax(1)
        if len(self.looks) == 1:
            return cells, np.zeros_like(cells)
        seen = planes[np.arange(len(cells)), :, cells].astype(np.int16)
        return cells, np.abs(seen[:, None] - self.looks)[..., self.covered].sum(-1).argmin(1)

    def erase(self, planes: np.ndarray, cell: int) -> None:
        """Paint over the agent on one map, [F, N], from the known cell that is most like the rest of its own.
        A patch that did not match could pass for a goal.
        """
        likest = 0
        if len(self.beneath) > 1:
            likest = (np.abs(self.beneath - planes[:, cell].astype(np.int16)) @ ~self.covered).argmin()
        np.copyto(planes[:, cell], self.beneath[likest], where=self.covered)

    def windows(self, board: Board, planes: np.ndarray, maps: np.ndarray | int, cells: np.ndarray) -> np.ndarray:
        """What surrounds these cells of these maps, [n, J, F + 1], as far as it would show with the agent on them.

        The last feature says that a cell is on the map. Those beyond it are usual ones, so that nothing else does.
        """
        around, inside = (table[cells, :, None] for table in board.neighbours())
        windows = np.where(inside, planes[np.reshape(maps, (-1, 1)), :, around[..., 0]], self.beneath[0])
        windows[:, around.shape[1] // 2, self.covered] = self.beneath[0, self.covered]
        return np.concatenate([windows, inside * np.uint8(255)], -1)


def cell_scores(weights: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """[B, N]. The agent is at the highest, which does not fade as the map grows, as a softmax would."""
    scores = np.zeros((len(planes), planes.shape[2]), weights.dtype)
    for feature in np.flatnonzero(weights.any(1)):
        scores += weights[feature].take(planes[:, feature])
    return scores
