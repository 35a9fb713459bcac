"""What is left to try: a choice made on a kind of cell, or towards one, that it has hardly been made with."""

from typing import NamedTuple

import numpy as np

from xlvin.planning.grid.examples import Examples
from xlvin.planning.grid.maps import coarse_levels
from xlvin.planning.grid.objective import Problem, far_sighted
from xlvin.planning.grid.rules import Outlook

LEVELS = 4  # of a feature's value
FAMILIAR = 32  # tries
DISCOUNT = 0.9


class Novelty(NamedTuple):
    """Features are counted one at a time, so noise soon stops being new, while a goal stays new until it is tried."""

    aims: np.ndarray  # [K * A]
    tries: np.ndarray  # [K * A, 2, F + 1, 256]: by each value of each feature, at the centre and at the aim

    @classmethod
    def fit(cls, examples: Examples, aims: np.ndarray) -> Novelty:
        rows, features = np.arange(len(examples.choices)), np.arange(examples.windows.shape[2])
        levels = coarse_levels(examples.windows.max((0, 1)), LEVELS)
        tries = []
        for places in (examples.centre, aims[examples.choices]):
            seen = levels[features, examples.windows[rows, places]]
            atoms = (examples.choices[:, None] * len(features) + features) * LEVELS + seen
            counts: np.ndarray = np.bincount(atoms.ravel(), minlength=len(aims) * len(features) * LEVELS).clip(
                max=FAMILIAR
            )
            counts = counts.astype(np.uint8).reshape(len(aims), len(features), LEVELS)
            tries.append(counts[:, features[:, None], levels])
        return cls(aims, np.stack(tries, 1))

    def problem(self, outlook: Outlook, windows: np.ndarray) -> Problem | None:
        """Get to the newest choice soon, or None if the map has none."""
        features, centre = np.arange(windows.shape[2]), windows.shape[1] // 2
        fewest = [
            np.minimum(at_centre[features, windows[:, centre]], at_aim[features, windows[:, aim]]).min(1)
            for aim, (at_centre, at_aim) in zip(self.aims, self.tries, strict=True)
        ]
        tries = np.stack(fewest, 1).reshape(outlook.endings.shape)
        if (familiar := tries == FAMILIAR).all():
            return None
        going = familiar * (1 - outlook.endings)
        return Problem.discounted(outlook, ~familiar / (1.0 + tries), going, far_sighted(DISCOUNT, len(tries)))
