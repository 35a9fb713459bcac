"""All that is learned about the maps of one env."""

from typing import NamedTuple

import numpy as np

from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.grid.borrowing import with_borrowed_endings
from xlvin.planning.grid.examples import Examples
from xlvin.planning.grid.maps import Board
from xlvin.planning.grid.marker import Marker
from xlvin.planning.grid.novelty import Novelty
from xlvin.planning.grid.objective import Objective
from xlvin.planning.grid.rules import Outlook, Rules
from xlvin.planning.grid.textures import Textures


class Knowledge(NamedTuple):
    marker: Marker
    examples: Examples
    textures: Textures | None  # only for images: a cell of one pixel describes itself
    rules: Rules
    objective: Objective
    novelty: Novelty
    read: int  # how many transitions the env had given by this fit

    @classmethod
    def fit(
        cls,
        marker: Marker,
        examples: Examples,
        textures: Textures | None,
        training_data: TrainingData,
        actions: int,
        cells: int,
    ) -> tuple[Knowledge, dict[str, float]]:
        """Also return figures to log. The textures carry on from those given; the rest starts afresh."""
        headings, steady = len(marker.looks), np.append(marker.steady, True)
        figures: dict[str, float] = {}
        aims = examples.aims(headings, actions)
        novelty = Novelty.fit(examples, aims)
        real, examples = examples, with_borrowed_endings(examples, novelty, headings, training_data.rng)
        if marker.cell_size == 1:
            textures, described, trusted = None, examples.windows, steady
        else:
            if textures is None or textures.first.shape[1] != len(steady):
                textures = Textures.new(len(steady), training_data.rng)
            textures, figures = textures.fitted(examples, marker, aims, training_data.gradient_steps, training_data.rng)
            described = textures(examples.windows, marker.cell_size)
            trusted = np.ones(described.shape[2], bool)
        rules = Rules.fit(examples, described, trusted, headings, aims)
        moved = examples.places(headings) != examples.centre
        objective = Objective.fit(
            examples, rules.running_rewards(examples, described), moved, training_data.gamma, cells
        )
        figures |= {"cell_size": marker.cell_size, "headings": headings, "splits": len(rules.forest.features_in_use())}
        return cls(marker, real, textures, rules, objective, novelty, training_data.buffer.added_count), figures

    def survey(self, planes: np.ndarray, board: Board) -> tuple[Outlook, np.ndarray]:
        """What the rules expect on one map, [F, N], and the windows that they read."""
        windows = self.marker.windows(board, planes[None], 0, np.arange(planes.shape[1]))
        described = windows if self.textures is None else self.textures(windows, self.marker.cell_size)
        return self.rules.outlook(described, board), windows

    def features_that_matter(self) -> np.ndarray:
        """[F]. A change in any other leaves every plan as it is."""
        matter = np.append(self.marker.steady, True)
        matter[self.rules.forest.features_in_use() % len(matter) if self.textures is None else ...] = True
        return matter[:-1]
