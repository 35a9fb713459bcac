"""What the executor is asked to maximise on a map.

A discount cannot see past a few thousand steps, and on a large enough map any cost per step makes it best to fall
into the first trap. So once a goal is known, a map of any size is planned as a way to that goal.
"""

import math
import sys
from typing import NamedTuple

import numpy as np
import torch

from xlvin.executor.graph import RegularGraph
from xlvin.planning.grid.examples import ENDED, Examples
from xlvin.planning.grid.rules import Outlook

LEAST_CHANCE = 0.1  # of reaching a goal in one step; a smaller one would be waited for, if it were an artefact
DEEPEST_DISCOUNT = 5.0  # in nats, over the longest route that a map could hold
HIGHEST_GAMMA = 0.999
TOLERANCE = 1e-3  # of what one step changes in a value
RELIABLE = 0.8  # the share of gains that the rules must expect
MARGIN = 1.25  # an ending that costs this many times the dearest move is no goal


class Problem(NamedTuple):
    graph: RegularGraph
    start: float  # the value that every node starts from
    absolute: float  # tolerances
    relative: float
    bonus: float = 0.0  # what was added to each goal's reward

    @classmethod
    def discounted(cls, outlook: Outlook, rewards: np.ndarray, going: np.ndarray, discount: float) -> Problem:
        """`going` is the chance that each action is followed by another."""
        graph = _graph(outlook.successors, discount * going[..., None] * outlook.chances, rewards)
        return cls(graph, 0.0, 0.0, TOLERANCE * (1 - discount))


class Objective(NamedTuple):
    gamma: float
    trained_cells: int
    scale: float  # the largest reward, in size
    cost: float  # of a usual move, or 0 if moves are free
    prize: float  # the best ending's reward, if it is positive
    failure: float  # an ending that pays less than this is no goal
    shaped: bool  # whether positive running rewards only point the way to a goal, and cannot be collected
    endless: bool  # whether any usual move gains and no ending does, so that it is best to go on

    @classmethod
    def fit(cls, examples: Examples, expected: np.ndarray, moved: np.ndarray, gamma: float, cells: int) -> Objective:
        """`expected` is the running reward that the rules give each example."""
        rewards, ended = examples.rewards, examples.moves == ENDED
        best, steps = rewards[ended].max(initial=-np.inf), rewards[moved] if moved.any() else np.zeros(1)
        if best > 0:
            failure = sys.float_info.min
        else:  # a goal pays more than any move, or else as a move does
            failure = float(np.median(steps) if best > steps.max() else MARGIN * min(steps.min(), 0))

        gains = ~ended & (rewards > 0)
        usual = (np.median(expected[moved & (examples.choices == choice)]) for choice in set(examples.choices[moved]))
        common, foretold = bool(max(usual, default=0) > 0), (expected[gains] > 0).sum() >= RELIABLE * gains.sum()
        shaped = bool(best > 0 and (common or not foretold))
        cost = np.abs(rewards[~ended]).mean() if shaped else np.maximum(-expected[moved], 0).sum() / max(moved.sum(), 1)
        scale, prize = float(np.abs(rewards).max()) or 1.0, float(max(best, 0))
        return cls(min(gamma, HIGHEST_GAMMA), cells, scale, float(cost), prize, failure, shaped, common and not shaped)

    def problem(self, outlook: Outlook, cells: int) -> Problem:
        running, nodes = outlook.running_rewards, len(outlook.endings)
        goals = (outlook.ending_rewards >= self.failure) & (outlook.endings > 0)
        gains = (running > 0) & (not self.shaped)
        if self.endless or not (goals.any() or gains.any()):
            rewards = running + outlook.endings * (outlook.ending_rewards - running)
            usual = float(np.median(running.max(1))) / (1 - self.gamma)
            return Problem.discounted(outlook, rewards, 1 - outlook.endings, self.gamma)._replace(start=usual)

        bonus = self.cost * cells  # pays for the longest route
        endings = np.where(goals & (outlook.endings < LEAST_CHANCE), 0, _without_time_limit(outlook))
        ceiling = -self.cost if self.shaped else -self.cost / 100  # so that standing still is never free
        # Taking a gain may change the map, so a plan ends there, as if the goal came next.
        running = np.where(gains, running + self.prize + bonus, np.minimum(running, ceiling))
        rewards = (1 - endings) * running + endings * (outlook.ending_rewards + goals * bonus)
        going = (1 - endings) * ~gains
        if not self.cost:
            stretched = self.gamma ** min(self.trained_cells / cells, 1)
            return Problem.discounted(outlook, rewards, going, far_sighted(stretched, nodes))

        # Undiscounted. One more action gives up at a price that no route comes near, which bounds the values.
        worst = -10 * nodes * max(-running.min(), self.cost) - self.scale
        more = (0, 0), (0, 1), (0, 0)
        weights = np.pad(going[..., None] * outlook.chances, more)
        graph = _graph(np.pad(outlook.successors, more), weights, np.pad(rewards, more[:2], constant_values=worst))
        return Problem(graph, worst, TOLERANCE * self.cost, 0.0, bonus)


def _without_time_limit(outlook: Outlook) -> np.ndarray:
    """A time limit that an env reports as an ending looks like a small risk on every move, which adds up."""
    endings = outlook.endings.copy()
    for chances, moving in zip(endings.T, (outlook.chances[..., 0] < 0.5).T, strict=True):
        if moving.any() and 0 < (usual := np.quantile(chances[moving], 0.25)) < LEAST_CHANCE:
            chances[chances <= 2 * usual] = 0
    return endings


def far_sighted(discount: float, nodes: int) -> float:
    return max(discount, math.exp(-DEEPEST_DISCOUNT / nodes))


def _graph(successors: np.ndarray, weights: np.ndarray, rewards: np.ndarray) -> RegularGraph:
    return RegularGraph(torch.from_numpy(successors), torch.from_numpy(weights), torch.from_numpy(rewards[..., None]))
