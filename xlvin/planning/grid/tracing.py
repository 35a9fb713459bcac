"""A solve of one map, recorded for drawing."""

from typing import NamedTuple, cast

import numpy as np

from xlvin.executor.processor import Processor
from xlvin.executor.solvers.convergence import ConvergenceMonitor
from xlvin.planning.grid.atlas import Atlas, steps_of
from xlvin.planning.grid.objective import Problem


class Trace(NamedTuple):
    steps: list[int]  # of the executor, at each of T frames
    values: np.ndarray  # [T, rows, columns], in a cell's best heading; NaN until news has come from an ending
    open: np.ndarray  # [rows, columns], the cells that some move leads to
    route: np.ndarray  # [cells, 2], the rows and columns of the likeliest way on from the agent
    length: int | None  # of the route in actions, or None if it goes round in a loop


def record_solver_trace(atlas: Atlas, maps: np.ndarray, frames: int) -> Trace:
    """Solve a batch of one map, and keep from one to two times this many frames, or all if there are fewer."""
    marker, (headings, actions, _) = atlas.knowledge.marker, atlas.knowledge.rules.moves.shape
    board, planes = atlas.admit(maps)
    (cell,), (heading,) = marker.locate(planes)
    marker.erase(erased := planes[0].copy(), cell)
    problem = cast(Problem, atlas.problem(erased, board))
    settling, kept, every = ConvergenceMonitor(cast(Processor, atlas.processor), problem.graph, problem.start), {}, 1
    for step, values in enumerate(steps_of(settling, problem), 1):
        if step % every == 0:
            kept[step] = values.copy()
        if len(kept) == 2 * frames:
            every *= 2
            kept = {when: frame for when, frame in kept.items() if when % every == 0}
    kept[step] = settling.values.copy()
    frames_by_cell = np.stack([*kept.values()]).reshape(len(kept), *board[:2], headings).max(-1)
    arrivals, departures = (nodes // headings for nodes in settling.reverse_adjacency.nonzero())
    enterable = np.isin(np.arange(planes.shape[2]), arrivals[arrivals != departures]).reshape(board[:2])
    heard = frames_by_cell > problem.start / 2 if problem.bonus else frames_by_cell != problem.start
    shown = np.where(enterable & heard, frames_by_cell - problem.bonus, np.nan)

    choices, graph = settling.compute_action_values()[:, :actions].argmax(1), problem.graph
    route = {int(cell * headings + heading): None}
    while (weights := graph.weights[(node := next(reversed(route))), choices[node]]).sum() > 0.5:
        if (successor := int(graph.successors[node, choices[node], weights.argmax()])) in route:
            break
        route[successor] = None
    aim = atlas.knowledge.novelty.aims[node % headings * actions + choices[node]]  # of the action that ends the episode
    ends = bool(weights.sum() <= 0.5)
    cells = [node // headings for node in route] + [board.neighbours()[0][node // headings, aim]] * ends
    return Trace([*kept], shown, enterable, np.stack(np.divmod(cells, board.columns), 1), len(route) if ends else None)
