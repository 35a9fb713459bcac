"""Find the agent in transitions: of all that moves on the map, it is what the actions move."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import fft, sparse, special

from xlvin.planning.grid.forest import evidence
from xlvin.planning.grid.maps import Board, coarse_levels, cut
from xlvin.planning.grid.marker import Marker, cell_scores

LEVELS = 16  # of a feature's value
VALUES_AT_ONCE, FEWEST_SHOWN, MOST_SHOWN = 2**19, 48, 256  # the transitions that a marker's weights are fitted to
ITERATIONS = 16
MOST_CHANNELS, MOST_MOVERS = 16, 3
SURE, MOST_MISSING = 0.6, 0.03  # a marker takes this much of a softmax over the cells, in all but this share of maps
MOST_HEADINGS, RAREST_LOOK, LOOK_DIFFERENCE = 8, 0.005, 0.15  # headings differ by this much of a feature's range
RARELY, OFTEN = 0.05, 0.25  # shares of transitions
LONGEST_MOVE = 3  # cells
LEAST_EVIDENCE = 10.0  # in nats, that the actions move a marker
CLEARLY_BETTER = 1.05  # than an earlier marker, which has larger cells or reads more channels


class Steps(NamedTuple):
    """Transitions that did not end their episode, as bytes."""

    before: np.ndarray
    actions: np.ndarray
    after: np.ndarray


def discover(steps: Steps, cell_size: int | None) -> Marker | None:
    """The marker whose moves the actions explain best, if they explain any."""
    changed = (steps.before != steps.after).any((1, 2, 3)).nonzero()[0]
    if not len(changed):
        return None
    shown = changed[: np.clip(VALUES_AT_ONCE // steps.before[0].size, FEWEST_SHOWN, MOST_SHOWN)]
    best, most = None, LEAST_EVIDENCE
    stride = cell_size or _stride(steps.before[shown], steps.after[shown])
    for size in [size for size in range(stride, (cell_size or 1) - 1, -1) if stride % size == 0]:
        planes = Steps(cut(steps.before, size), steps.actions, cut(steps.after, size))
        board = Board(steps.before.shape[2] // size, steps.before.shape[3] // size, LONGEST_MOVE, False)
        for weights in _movers(planes.before[shown], planes.after[shown], steps.before.shape[1]):
            marker = _describe(weights, planes, board, size)
            if marker is not None and (control := _control(marker, planes, marker.board(steps.before))) > most:
                best, most = marker, CLEARLY_BETTER * control
    return best


def _stride(before: np.ndarray, after: np.ndarray) -> int:
    """A move takes from one place what it adds to another, so changes are most opposed one move apart."""
    height, width = before.shape[2:]
    power = (np.abs(fft.rfft2(after.astype(np.float32) - before)) ** 2).sum(0)
    correlation = fft.irfft2(power, (height, width))
    correlation = (correlation / np.maximum(correlation[:, :1, :1], 1)).sum(0)
    return math.gcd(*divmod(int(correlation.argmin()), width), height, width)


def _movers(before: np.ndarray, after: np.ndarray, channels: int) -> Iterator[np.ndarray]:
    """Weights that follow something that moves: in all channels, one thing after another, and then in each alone."""
    count, features, cells = before.shape
    both = np.concatenate([before, after])
    levels = coarse_levels(both.max((0, 2)), LEVELS)
    atoms = levels + LEVELS * np.arange(features, dtype=np.int32)[:, None]  # [F, 256]
    present = atoms[np.arange(features), both.transpose(0, 2, 1)].ravel()
    offsets = np.arange(0, len(present) + 1, features)
    table = sparse.csr_array(
        (np.ones(len(present), np.float32), present, offsets), (len(offsets) - 1, LEVELS * features)
    )

    def follow(changes: np.ndarray) -> np.ndarray:
        """Weigh the features' values so that the cell with the highest score is one that changes."""
        weights, changes = np.zeros(table.shape[1], np.float32), np.tile(changes, (2, 1))
        changes = changes / np.maximum(changes.max(1, keepdims=True), 1e-12)
        for _ in range(ITERATIONS):  # iterative scaling
            guess = special.softmax((table @ weights).reshape(-1, cells), 1)
            hits = (guess * changes).sum(1, keepdims=True)
            found, expected = ((x / (hits.mean() + 1e-12)).ravel() @ table for x in (guess * changes, guess * hits))
            weights += np.log((found + 1) / (expected + 1)) / math.sqrt(features)
        return weights[atoms]

    changes = ((after.astype(np.float32) - before) ** 2).reshape(count, channels, -1, cells).sum(2)
    totals = changes.sum((0, 2))
    changing = np.flatnonzero(totals)
    changes = changes[:, changing] / totals[changing, None]
    remaining = changes.sum(1)
    for _ in range(MOST_MOVERS):
        yield (weights := follow(remaining))
        for planes in (before, after):
            remaining[np.arange(count), cell_scores(weights, planes).argmax(1)] = 0
        if not remaining.any():
            return
    if 1 < len(changing) <= MOST_CHANNELS and features == channels:
        yield from map(follow, changes.transpose(1, 0, 2))


def _describe(weights: np.ndarray, steps: Steps, board: Board, cell_size: int) -> Marker | None:
    """The marker that these weights follow, unless it never moves or is often missing."""
    scores = cell_scores(weights, steps.before)
    starts, ends = scores.argmax(1), cell_scores(weights, steps.after).argmax(1)
    rows, moved = np.arange(len(starts)), np.flatnonzero(starts != ends)
    if not len(moved) or (special.softmax(scores, 1).max(1) < SURE).mean() > MOST_MISSING:
        return None
    changes = np.abs(steps.after.astype(np.int16) - steps.before)
    underfoot = changes[moved, :, starts[moved]] + changes[moved, :, ends[moved]]  # [moves, F]
    changes[rows, :, starts] = changes[rows, :, ends] = 0
    steady, often = changes.any(2).mean(0) < RARELY, (underfoot > 0).mean(0) > OFTEN
    covered = (underfoot.mean(0) > 6 * changes.mean((0, 2))) & (steady | often)
    if not covered.any():
        return None
    if (cell_scores(weights * covered[:, None], steps.before).argmax(1) == starts).mean() > 0.99:
        weights = weights * covered[:, None]  # where the agent tends to be is no guide on another map

    left = steps.after[moved, :, starts[moved]]
    beneath = left[np.unique(left[:, covered], axis=0, return_index=True)[1]]
    beneath = beneath[np.abs(beneath - np.median(left, 0))[:, covered].sum(1).argsort()]
    looks = _looks(steps.before[rows, :, starts], covered, steps.before.max((0, 2))[covered])
    marker = Marker(cell_size, *_reach(board, starts[moved], ends[moved]), weights, covered, steady, beneath, looks)
    headings, moves = marker.locate(steps.before[moved])[1], board.places(starts[moved], ends[moved])
    steers = _influence(headings, moves, steps.actions[moved]) > LEAST_EVIDENCE  # or the looks are only for show
    return marker if steers else marker._replace(looks=looks[:1])


def _looks(seen: np.ndarray, covered: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """The few ways that the agent looks, or just one if there are too many for them to be headings."""
    scaled, left = seen[:, covered] / np.maximum(ranges, 1), np.ones(len(seen), bool)
    looks: list[int] = []
    while left.mean() > RAREST_LOOK:
        if len(looks) == MOST_HEADINGS:
            return seen[:1]
        looks.append(int(left.argmax()))
        left &= np.abs(scaled - scaled[looks[-1]]).max(1) > LOOK_DIFFERENCE
    return seen[looks]


def _reach(board: Board, starts: np.ndarray, ends: np.ndarray) -> tuple[int, bool]:
    """How far the usual moves go, and whether they cross the edges."""
    sides = np.array([[board.rows], [board.columns]])
    offsets: np.ndarray = np.array(np.divmod(ends, board.columns)) - np.array(np.divmod(starts, board.columns))
    apart = np.abs(offsets)
    straight, around = apart.max(0), np.minimum(apart, sides - apart).max(0)
    reach = max((far for far in range(1, LONGEST_MOVE + 1) if (around == far).mean() > 0.1), default=1)
    crossings = ((straight > reach) & (around <= reach)).sum()
    return reach, bool(crossings > max((around > reach).sum(), 2))


def _control(marker: Marker, steps: Steps, board: Board) -> float:
    """The evidence that how the marker moves depends on the action, beyond what its heading says."""
    (starts, headings), (ends, new_headings) = marker.locate(steps.before), marker.locate(steps.after)
    return _influence(steps.actions, board.places(starts, ends) * len(marker.looks) + new_headings, headings)


def _influence(causes: np.ndarray, effects: np.ndarray, known: np.ndarray) -> float:
    """The evidence that the effects depend on the causes, among transitions that agree in what is known."""
    effects = np.unique(effects, return_inverse=True)[1]
    counts = np.zeros((known.max() + 1, causes.max() + 1, effects.max() + 1), int)
    np.add.at(counts, (known, causes, effects), 1)
    return float(evidence(counts).sum() - evidence(counts.sum(1)).sum())
