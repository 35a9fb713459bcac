"""Solves maps, and keeps the latest solutions: within an episode, little but the agent moves."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from xlvin.errors import InputError
from xlvin.executor.processor import Processor
from xlvin.executor.solvers.convergence import ConvergenceMonitor
from xlvin.planning.grid.knowledge import Knowledge
from xlvin.planning.grid.maps import Board, cut
from xlvin.planning.grid.objective import Problem

MAX_OUTCOMES = 2**25  # in the graph of one map
FEWEST_KEPT, MOST_KEPT = 4, 256
STEPS_PER_NODE, EXTRA_STEPS = 10, 2000  # after which a plan is used as it stands


class Solved(NamedTuple):
    planes: np.ndarray  # [F, N], of the features that matter
    board: Board
    optimistic: bool
    hidden: int  # the cell that the agent stood on
    action_values: np.ndarray  # [N, K, A]

    def serves(self, planes: np.ndarray, cell: int, heading: int, guessed: bool) -> bool:
        """Whether the best actions from here are those that a new solve would find.

        If the ground under the agent is `guessed`, the maps may differ there, unless a better route could lead back.
        """
        differs = planes != self.planes
        if guessed:
            differs[:, cell] = False
        if not (count := np.count_nonzero(differs)):
            return True
        values = self.action_values
        onward = guessed and values[cell, heading].max() > values[self.hidden].max()
        return onward and count == differs[:, self.hidden].sum()


class Atlas:
    """It lasts as long as the knowledge and the executor stay as they are."""

    def __init__(self, knowledge: Knowledge, executor: Processor | None) -> None:
        self.knowledge, self.matter = knowledge, knowledge.features_that_matter()
        self.processor = None if executor is None else executor.copy_for_solver()
        self.solved: list[Solved] = []  # the latest first
        self.kept = FEWEST_KEPT

    def admit(self, maps: np.ndarray) -> tuple[Board, np.ndarray]:
        """Cut a batch of maps into cells, [B, F, N], and make room for a plain and an optimistic plan of each."""
        marker, (headings, actions, moves) = self.knowledge.marker, self.knowledge.rules.moves.shape
        board, most = marker.board(maps), MAX_OUTCOMES // (headings * (actions + 1) * (moves + 1))
        if (cells := board.rows * board.columns) > most:
            raise InputError(f"The map has {cells:,} cells, above the limit of {most:,} for this env's moves.")
        self.kept = min(max(self.kept, 2 * len(maps)), MOST_KEPT)
        return board, cut(maps, marker.cell_size)

    def action_values(self, planes: np.ndarray, board: Board, cell: int, heading: int, optimistic: bool) -> np.ndarray:
        """[A], on a map with the agent taken out."""
        key, guessed = planes[self.matter], len(self.knowledge.marker.beneath) > 1
        for place, solved in enumerate(self.solved):
            if solved.optimistic == optimistic and solved.board == board and solved.serves(key, cell, heading, guessed):
                del self.solved[place]
                break
        else:
            solved = Solved(key, board, optimistic, cell, self._solve(planes, board, optimistic))
        self.solved.insert(0, solved)
        del self.solved[self.kept :]
        return solved.action_values[cell, heading]

    def problem(self, planes: np.ndarray, board: Board, optimistic: bool = False) -> Problem | None:
        """The graph of one map. An optimistic plan has none where there is nothing left to try."""
        outlook, windows = self.knowledge.survey(planes, board)
        if optimistic:
            return self.knowledge.novelty.problem(outlook, windows)
        return self.knowledge.objective.problem(outlook, planes.shape[1])

    def _solve(self, planes: np.ndarray, board: Board, optimistic: bool) -> np.ndarray:
        headings, actions, _ = self.knowledge.rules.moves.shape
        if (problem := self.problem(planes, board, optimistic)) is None:
            return np.zeros((planes.shape[1], headings, actions))
        if self.processor is None:
            values = _as_the_crow_flies(problem, board)
        else:
            settling = ConvergenceMonitor(self.processor, problem.graph, problem.start)
            for _ in steps_of(settling, problem):
                pass
            values = np.nan_to_num(settling.compute_action_values())
        if optimistic:  # there, act at random: until the next fit, a new choice that does nothing would be repeated
            arrived = problem.graph.rewards.numpy()[np.arange(len(values)), values.argmax(1), 0] > 0
            values[arrived] = values[arrived].max(1, keepdims=True)
        return values[:, :actions].reshape(-1, headings, actions)


def steps_of(settling: ConvergenceMonitor, problem: Problem) -> Iterator[np.ndarray]:
    most = STEPS_PER_NODE * len(settling.values) + EXTRA_STEPS
    return islice(settling.iterate_values(problem.absolute, problem.relative), most)


def _as_the_crow_flies(problem: Problem, board: Board) -> np.ndarray:
    """The ablation with no backups: an action is worth its reward, less the straight way on to the best ending."""
    graph, cells = problem.graph, board.rows * board.columns
    rewards, weights = graph.rewards.numpy()[..., 0], graph.weights.numpy()
    prizes = np.where(weights.sum(-1) < 0.5, rewards, -np.inf).reshape(cells, -1).max(1)
    distances = 1 + ndimage.distance_transform_edt((prizes < prizes.max()).reshape(board.rows, board.columns)).ravel()
    unit = np.abs(rewards[weights.any(-1)]).max(initial=0) or 1
    values = (np.nan_to_num(prizes.max(), neginf=0) - unit * distances).repeat(len(rewards) // cells)
    traps = ~weights.any(-1) & (rewards <= 0) & (prizes.max() > 0)
    return rewards + (weights * values[graph.successors.numpy()]).sum(-1) - unit * cells * traps
