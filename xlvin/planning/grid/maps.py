"""From observations to cells and their surroundings."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor

from xlvin.errors import InputError
from xlvin.planning.encoders.vectors import Encoder
from xlvin.planning.settings import is_channels_last

NEIGHBORHOOD_CELL_COUNT = 9  # the cells that the skip connection sees


class MapEncoder(Encoder):
    """Maps of any size as [B, channels, rows, columns], from 0 to 1."""

    learned = False

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.last = is_channels_last(space)
        self.size, *self.sides = np.roll(space.shape, int(self.last)).tolist()
        self.low, self.span = float(space.low.min()), float(space.high.max()) - float(space.low.min()) or 1.0

    def forward(self, observations: Tensor) -> Tensor:
        maps = observations.permute(0, 3, 1, 2) if self.last else observations
        return maps if (self.low, self.span) == (0, 1) else (maps - self.low) / self.span


def to_bytes(maps: Tensor) -> np.ndarray:
    """Bytes compare exactly, and their values can be counted."""
    scaled = maps.cpu().numpy() * 255
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def coarse_levels(highest: np.ndarray, count: int) -> np.ndarray:
    """The level of each byte of each feature, [F, 256], with `count` levels from 0 to the feature's highest value."""
    return np.minimum(np.arange(256) * (count - 1) / np.maximum(highest, 1)[:, None] + 0.5, count - 1).astype(np.int32)


def cut(maps: np.ndarray, cell_size: int) -> np.ndarray:
    """[B, channels, height, width] to [B, F, N]."""
    count, channels, height, width = maps.shape
    if height % cell_size or width % cell_size:
        raise InputError(f"The map is {height} by {width} pixels, but a cell is {cell_size}, which must divide both.")
    cells = maps.reshape(count, channels, height // cell_size, cell_size, width // cell_size, cell_size)
    return cells.transpose(0, 1, 3, 5, 2, 4).reshape(count, channels * cell_size**2, -1)


class Board(NamedTuple):
    """How the cells of a map adjoin. A window is the square within `reach` of a cell, counted along its rows."""

    rows: int
    columns: int
    reach: int
    wraps: bool  # whether the edges join, as on a torus

    @lru_cache(maxsize=4)  # noqa: B019
    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """The cell at each place of each cell's window, [N, J], and whether it is on the map; if not, the centre."""
        centres = np.arange(self.rows * self.columns)[:, None]
        down, right = np.indices((2 * self.reach + 1,) * 2).reshape(2, -1) - self.reach
        row, column = centres // self.columns + down, centres % self.columns + right
        inside = self.wraps | ((row >= 0) & (row < self.rows) & (column >= 0) & (column < self.columns))
        return np.where(inside, row % self.rows * self.columns + column % self.columns, centres), inside

    def places(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Where in its start's window each end is. A jump out of the window counts as staying."""
        around = self.neighbours()[0][starts]
        found = around == ends[:, None]
        return np.where(found.any(1) & (starts != ends), found.argmax(1), around.shape[1] // 2)
