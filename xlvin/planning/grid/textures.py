"""What the pixels of a cell mean: a small network, shared by all cells, whose outputs the rules are written in."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlvin.planning.grid.examples import ENDED, Examples
from xlvin.planning.grid.marker import Marker
from xlvin.planning.training.optimization import run_gradient_steps
from xlvin.planning.training.trainer import Losses

HIDDEN_SIZE, RATE, BATCH_SIZE = 64, 5e-3, 256
OUTPUTS = ENTERING, LEAVING, BLOCKS, ENDS, PRIZE = range(5)  # two rewards, two logits and a last reward
TINT = 25.0  # the deviation, in bytes, of a random shift of each colour
WINDOWS_AT_ONCE = 4096


class Textures(NamedTuple):
    first: np.ndarray  # [HIDDEN_SIZE, F + 1]
    first_bias: np.ndarray
    second: np.ndarray
    second_bias: np.ndarray
    last: np.ndarray
    last_bias: np.ndarray

    @classmethod
    def new(cls, inputs: int, rng: np.random.Generator) -> Textures:
        layers = (HIDDEN_SIZE, inputs), (HIDDEN_SIZE, HIDDEN_SIZE), (len(OUTPUTS), HIDDEN_SIZE)
        arrays = [x for shape in layers for x in (rng.normal(size=shape) / shape[1] ** 0.5, np.zeros(shape[0]))]
        return cls(*(array.astype(np.float32) for array in arrays))

    def __call__(self, windows: np.ndarray, cell_size: int) -> np.ndarray:
        """Describe each cell in bytes: the network's outputs, its mean colour, and whether it is on the map."""
        weights, parts = [torch.from_numpy(array) for array in self], []
        for first in range(0, len(windows), WINDOWS_AT_ONCE):
            cells = torch.from_numpy(windows[first : first + WINDOWS_AT_ONCE]).float()
            colours = cells[..., :-1].unflatten(-1, (-1, cell_size**2)).mean(-1)
            outputs = 128 + 127 * (_network(weights, cells) / 4).tanh()
            parts.append(torch.cat([outputs, colours, cells[..., -1:]], -1).byte())
        return torch.cat(parts).numpy()

    def fitted(
        self, examples: Examples, marker: Marker, aims: np.ndarray, steps: int, rng: np.random.Generator
    ) -> tuple[Textures, dict[str, float]]:
        """These weights after more training. Endings and bumps are rare, so each gets a fixed share of a batch."""
        ended, places, aimed = examples.moves == ENDED, examples.places(len(marker.looks)), aims[examples.choices]
        blocked = ~ended & (places == examples.centre) & (aimed != examples.centre)
        pools = [np.flatnonzero(pool) for pool in (~ended, ~ended, ended, blocked) if pool.any()]
        rewards = _standardised(examples.rewards, 2 * examples.choices + ended)
        looked_at = np.stack([aimed, np.where(ended, aimed, places), np.full_like(places, examples.centre)], 1)
        targets = torch.tensor(np.stack([rewards, ended, blocked, aimed != examples.centre]), dtype=torch.float32)
        weights = [nn.Parameter(torch.tensor(array)) for array in self]

        def losses() -> Iterator[Losses]:
            while True:
                rows = np.concatenate([rng.choice(pool, BATCH_SIZE // len(pools)) for pool in pools])
                cells = torch.from_numpy(examples.windows[rows[:, None], looked_at[rows]]).float()
                # Among the cells of a large map, one would have the odd tint that passes for a goal.
                pixels = cells[:, 0, :-1].unflatten(1, (-1, marker.cell_size**2))
                pixels += torch.from_numpy(rng.normal(0, TINT, (*pixels.shape[:2], 1)))
                aim, arrival, start = _network(weights, cells).unbind(1)
                reward, ends, blocks, moves = targets[:, torch.from_numpy(rows)]
                predicted = torch.lerp(arrival[:, ENTERING] + start[:, LEAVING], aim[:, PRIZE], ends)
                yield {
                    "texture_loss": F.smooth_l1_loss(predicted, reward, beta=0.1)
                    + F.binary_cross_entropy_with_logits(aim[:, BLOCKS], blocks, moves)
                    + F.binary_cross_entropy_with_logits(aim[:, ENDS], ends, moves)
                }

        figures = run_gradient_steps(weights, losses(), steps, RATE)
        return Textures(*(weight.detach().numpy() for weight in weights)), figures


def _network(weights: Sequence[Tensor], cells: Tensor) -> Tensor:
    hidden = F.linear(cells / 64 - 2, *weights[:2]).relu_()
    return F.linear(F.linear(hidden, *weights[2:4]).relu_(), *weights[4:])


def _standardised(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Within each group, so that one price serves moves of different lengths."""
    counts = np.maximum(np.bincount(groups), 1)
    centred = values - (np.bincount(groups, values) / counts)[groups]
    return centred / (np.sqrt(np.bincount(groups, centred**2) / counts)[groups] + 1e-6 * np.abs(values).max() + 1e-300)
