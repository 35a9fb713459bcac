"""A goal that was only ever entered from the left is taken to be one from the right too, until that is tried."""

import numpy as np

from xlvin.planning.grid.examples import ENDED, Examples
from xlvin.planning.grid.novelty import Novelty

LENDERS = 256  # of each kind of ending, the latest
FEWEST = 4  # that are worth borrowing


def with_borrowed_endings(examples: Examples, novelty: Novelty, headings: int, rng: np.random.Generator) -> Examples:
    """Add, for each choice, the endings that others met on kinds of cell that it has never aimed at."""
    aims, places, parts = novelty.aims[examples.choices], examples.places(headings), [examples]
    endings = (examples.moves == ENDED) & (aims != examples.centre)
    lenders = np.concatenate([np.flatnonzero(endings & (sign == (examples.rewards > 0)))[-LENDERS:] for sign in (0, 1)])
    cells = examples.windows[lenders, aims[lenders]]
    for choice, aim in enumerate(novelty.aims):
        untried = novelty.tries[choice, 1, np.arange(cells.shape[1]), cells].min(1) == 0
        if aim != examples.centre and untried.sum() >= FEWEST:
            settings = rng.choice(np.flatnonzero((examples.choices == choice) & (places == aim)), untried.sum())
            windows, borrowed = examples.windows[settings], lenders[untried]
            windows[:, aim] = cells[untried]
            parts.append(
                Examples(windows, examples.choices[settings], examples.moves[borrowed], examples.rewards[borrowed])
            )
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))
