"""The world model of a map: from the window around a cell, what each choice does there."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xlvin.planning.grid.examples import ENDED, Examples
from xlvin.planning.grid.forest import Forest, Question
from xlvin.planning.grid.maps import Board

FIXED_TREES = ENDING, RUNNING_REWARD, ENDING_REWARD = range(3)  # each choice has these, and then one for each move
FEWEST_SIGHTINGS = 3  # of a move, before it is believed
FAR_DOUBT, FLICKER_DOUBT = 4.0, 2.0  # in nats, of a cell that a move does not aim at; a factor, for unsteady features
KNOWN_DOUBT = -1.5  # of a feature that is known to block the move
AGREEMENT = 0.95  # the share of a slip's sightings that its permit must allow
PREDICTIONS_AT_ONCE = 2**20


class Outlook(NamedTuple):
    """What the rules expect on one map, for each of its N * K nodes."""

    successors: np.ndarray  # [nodes, A, O]
    chances: np.ndarray  # [nodes, A, O], which sum to 1 if the episode goes on
    endings: np.ndarray  # [nodes, A], the chance that it does not
    running_rewards: np.ndarray  # [nodes, A]
    ending_rewards: np.ndarray  # [nodes, A]


class Rules(NamedTuple):
    """Each event has a tree of its own. One tree for all would split its examples on every wall around, and with
    slippery moves leave too few in a leaf to rule out walking through one.
    """

    forest: Forest
    moves: np.ndarray  # [K, A, O - 1], as in `Examples`; what is left of their chances is for staying put
    permits: np.ndarray  # [K, A, O - 1], the tree that says whether each move is possible at all

    @classmethod
    def fit(cls, examples: Examples, cells: np.ndarray, steady: np.ndarray, headings: int, aims: np.ndarray) -> Rules:
        """`cells` describes the examples' windows, [n, J, D], and `steady` marks its features that do not flicker."""
        rows = [np.flatnonzero(examples.choices == choice) for choice in range(len(aims))]
        stays = examples.centre * headings + np.arange(len(aims)) // (len(aims) // headings)
        seen = []
        for own, stay in zip(rows, stays, strict=True):
            moves, counts = np.unique(examples.moves[own], return_counts=True)
            seen.append(moves[(counts >= FEWEST_SIGHTINGS) & (moves != stay) & (moves != ENDED)])
        table = np.repeat(stays[:, None], max(map(len, seen)), 1)
        for choice, moves in enumerate(seen):
            table[choice, : len(moves)] = moves

        def doubts(place: int) -> np.ndarray:
            far = np.arange(cells.shape[1])[:, None] != place
            return ((FAR_DOUBT * far + 1) * np.where(steady, 1, FLICKER_DOUBT) - 1 + np.log(steady.size) / 2).ravel()

        def questions() -> Iterator[Question]:
            for choice, own in enumerate(rows):
                features = cells[own].reshape(len(own), cells[0].size)
                moves, rewards, aimed = examples.moves[own], examples.rewards[own], doubts(aims[choice])
                ended = moves == ENDED
                # Endings are few, but what blocks a move is well known, and it also blocks the way into a goal.
                arrival, informed = Question(features, moves // headings == aims[choice], aimed), aimed.copy()
                informed[Forest.grow([arrival]).features_in_use()] = KNOWN_DOUBT
                yield Question(features, ended, informed)
                yield Question(features[~ended], rewards[~ended], aimed)
                yield Question(features[ended], rewards[ended], aimed)
                for move in table[choice]:
                    yield Question(features, (moves == move) & (move != stays[choice]), doubts(int(move) // headings))

        forest, shape = Forest.grow(questions()), (headings, len(aims) // headings, -1)
        permits = _permits(forest, table, examples, rows, cells, headings)
        return cls(forest, table.reshape(shape), permits.reshape(shape))

    def running_rewards(self, examples: Examples, cells: np.ndarray) -> np.ndarray:
        """What the rules make of the rewards that they were fitted to, [n]."""
        rewards, trees = np.zeros(len(cells)), len(FIXED_TREES) + self.moves.shape[2]
        for choice in np.unique(examples.choices):
            own = examples.choices == choice
            tree = np.array([choice * trees + RUNNING_REWARD])
            rewards[own] = self.forest(cells[own].reshape(own.sum(), -1), tree)[:, 0]
        return rewards

    def outlook(self, cells: np.ndarray, board: Board) -> Outlook:
        """From the window of every cell of a map, [N, J, D]."""
        (headings, actions, _), (around, inside) = self.moves.shape, board.neighbours()
        parts = np.array_split(cells, len(cells) * len(self.forest.roots) // PREDICTIONS_AT_ONCE + 1)
        answers = np.concatenate([self.forest(part.reshape(len(part), -1)) for part in parts])
        possible, answers = answers[:, self.permits] > 0, answers.reshape(len(cells) * headings, actions, -1)
        places, new_headings = np.divmod(self.moves, headings)
        shape = len(answers), actions, self.moves.shape[2]
        arrivals = (around[:, places] * headings + new_headings).reshape(shape)
        chances = answers[..., len(FIXED_TREES) :] * (possible & inside[:, places]).reshape(shape)
        endings = answers[..., ENDING]

        stays = np.maximum(1 - endings - chances.sum(-1), 1e-12 * ~chances.any(-1))
        chances = np.concatenate([stays[..., None], chances], -1)
        nodes = np.broadcast_to(np.arange(len(answers))[:, None, None], (*shape[:2], 1))
        return Outlook(
            np.concatenate([nodes, arrivals], -1),
            chances / chances.sum(-1, keepdims=True),
            endings,
            answers[..., RUNNING_REWARD],
            answers[..., ENDING_REWARD],
        )


def _permits(
    forest: Forest, table: np.ndarray, examples: Examples, rows: list[np.ndarray], cells: np.ndarray, headings: int
) -> np.ndarray:
    """A slip is too rare to show all that blocks it, and a planner would wait at a wall for one that passes through.
    So a move is possible only where the choice that makes it most often can make it, unless the examples disagree.
    """
    trees = np.arange(len(forest.roots)).reshape(len(table), -1)[:, len(FIXED_TREES) :]
    made = [[own[examples.moves[own] == move] for move in moves] for own, moves in zip(rows, table, strict=True)]
    shares = np.array([[len(some) / max(len(own), 1) for some in each] for own, each in zip(rows, made, strict=True)])
    facing, permits = np.arange(len(table))[:, None] // (len(table) // headings), trees.copy()
    for choice, slot in np.ndindex(table.shape):
        usual = trees.flat[(shares * (table == table[choice, slot]) * (facing == facing[choice])).argmax()]
        if usual != trees[choice, slot] and len(seen := cells[made[choice][slot]]):
            agreed = forest(seen.reshape(len(seen), -1), np.array([usual])) > 0
            permits[choice, slot] = usual if agreed.mean() > AGREEMENT else trees[choice, slot]
    return permits
