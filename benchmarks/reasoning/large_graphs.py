"""The distance error, time and memory of the executors on large graphs, compared with scipy's Dijkstra."""

import os
import resource
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from benchmarks.harness import Measurements, Results
from benchmarks.tables import Table
from xlvin import load_executor
from xlvin.envs.maze import generate_perfect_maze
from xlvin.envs.moving_ai import read_map

ARENA_PROBLEM_NAME = "arena.map, all scenarios"


class Problem(NamedTuple):
    """A shortest-path problem.

    :param graph: The weighted adjacency matrix.
    :param sources: One source node, or an array of them.
    :param published_indices: The entries of the [sources, nodes] distance matrix that have a published value.
    :param published_distances: The values of those entries. If given, they replace scipy's as the reference.
    """

    graph: sparse.csr_array
    sources: int | np.ndarray
    published_indices: tuple[np.ndarray, np.ndarray] | None = None
    published_distances: np.ndarray | None = None


def build_octile_graph(walls: np.ndarray) -> sparse.csr_array:
    """Return the 8-connected graph of the boolean map `walls`. Diagonal moves cost √2 and cannot cut corners."""
    height, width = walls.shape
    is_free = np.pad(~walls, 1)

    def get_shifted_mask(row_offset: int, column_offset: int) -> np.ndarray:
        """Return, for each cell, whether the cell at the given offset from it is free."""
        return is_free[1 + row_offset : 1 + row_offset + height, 1 + column_offset : 1 + column_offset + width]

    edges_by_direction = []
    for row_offset, column_offset in set(product((-1, 0, 1), repeat=2)) - {(0, 0)}:
        required_cells = product((0, row_offset), (0, column_offset))
        senders = np.flatnonzero(np.all([get_shifted_mask(*offsets) for offsets in required_cells], axis=0))
        costs = np.full(len(senders), np.hypot(row_offset, column_offset))
        edges_by_direction.append((costs, senders, senders + row_offset * width + column_offset))
    costs, senders, receivers = map(np.concatenate, zip(*edges_by_direction, strict=True))
    return sparse.csr_array((costs, (senders, receivers)), (walls.size, walls.size))


def load_moving_ai_problem(map_path: Path) -> Problem:
    """Return the Moving AI map at `map_path`, with the queries and optimal lengths in the file `map_path` + ".scen"."""
    walls = read_map(map_path)
    scenarios = np.loadtxt(f"{map_path}.scen", skiprows=1, usecols=range(4, 9))  # start x, y, goal x, y, length
    starts, goals = (scenarios[:, [0, 2]] + scenarios[:, [1, 3]] * walls.shape[1]).astype(int).T
    sources, source_indices = np.unique(starts, return_inverse=True)
    return Problem(build_octile_graph(walls), sources, (source_indices, goals), scenarios[:, 4])


def make_maze_problem(rng: np.random.Generator, corridor_width: int, size: int = 512) -> Problem:
    """Return a perfect maze of `size` x `size` cells, whose corridors and walls are `corridor_width` cells wide."""
    walls = generate_perfect_maze((size // corridor_width, size // corridor_width), rng)
    walls = walls.repeat(corridor_width, 0).repeat(corridor_width, 1)
    return Problem(build_octile_graph(walls), int(walls.argmin()))


def make_random_graph_problem(rng: np.random.Generator, node_count: int, mean_degree: int) -> Problem:
    """Return a directed graph with `node_count * mean_degree` random edges, whose weights are uniform in (0, 1]."""
    senders, receivers = rng.integers(node_count, size=(2, node_count * mean_degree))
    weights = 1 - rng.random(len(senders))
    return Problem(sparse.csr_array((weights, (senders, receivers)), (node_count, node_count)), int(senders[0]))


PROBLEM_GENERATORS: dict[str, Callable[[np.random.Generator], Problem]] = {
    "Random, 200,000 nodes, degree 30": partial(make_random_graph_problem, node_count=200_000, mean_degree=30),
    "Random, 1,000,000 nodes, degree 3": partial(make_random_graph_problem, node_count=10**6, mean_degree=3),
    "Random, 1,000,000 nodes, degree 10": partial(make_random_graph_problem, node_count=10**6, mean_degree=10),
    "512x512 maze, corridor width 1": partial(make_maze_problem, corridor_width=1),
    "512x512 maze, corridor width 8": partial(make_maze_problem, corridor_width=8),
}


def measure_error_and_time(problem: Problem, executor_name: str) -> Measurements:
    """Time an executor and scipy's Dijkstra on a problem, and measure the error of the executor's distances.

    The reference is `problem.published_distances` if it is given, and otherwise scipy's result.

    :param problem: The graph and its source nodes.
    :param executor_name: The name of a pretrained executor.
    :return: The `max_relative_error` of any distance, the executor's message-passing `steps`, the `peak_megabytes` of
        the process, and the CPU times `executor_seconds` and `scipy_seconds`.
    """
    executor = load_executor(executor_name)
    start_time = time.process_time()
    paths = executor.shortest_paths(problem.graph, problem.sources)
    executor_end_time = time.process_time()
    actual = paths.distances
    expected = csgraph.dijkstra(problem.graph, indices=problem.sources)
    scipy_end_time = time.process_time()
    if problem.published_distances is not None:
        actual = actual[problem.published_indices]
        expected = problem.published_distances
    is_different = actual != expected  # a disagreement on reachability makes the error infinite or NaN
    relative_errors = np.abs(actual[is_different] - expected[is_different]) / expected[is_different]
    return {
        "max_relative_error": float(relative_errors.max(initial=0)),
        "steps": paths.steps,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "executor_seconds": executor_end_time - start_time,
        "scipy_seconds": scipy_end_time - executor_end_time,
    }


def benchmark_generated_problem(problem_name: str, executor_name: str, seed: int) -> Measurements:
    """Return `measure_error_and_time` for `executor_name` on the problem `problem_name`, sampled with `seed`."""
    return measure_error_and_time(PROBLEM_GENERATORS[problem_name](np.random.default_rng(seed)), executor_name)


def benchmark_arena_map(executor_name: str) -> Measurements:
    """Return `measure_error_and_time` for `executor_name` on the map at the path in `$XLVIN_ARENA_MAP`."""
    if not (map_path := os.environ.get("XLVIN_ARENA_MAP")):
        raise FileNotFoundError("Set XLVIN_ARENA_MAP to the path of arena.map from the Moving AI benchmarks.")
    return measure_error_and_time(load_moving_ai_problem(Path(map_path)), executor_name)


def build_table(results: Results) -> Table:
    """Return the error, the steps, the time and the memory of each executor on each graph."""
    table: Table = [("Graph", "Executor", "Max relative error", "Steps", "Seconds", "Time / scipy's time", "Peak MB")]
    for row in results.select_rows("large-graphs", "arena"):
        table.append(
            (
                row["job"].get("problem_name", ARENA_PROBLEM_NAME),
                f"`{row['job']['executor_name']}`",
                f"{row['max_relative_error']:.0e}",
                f"{row['steps']:,}",
                f"{row['executor_seconds']:.2f}",
                f"{row['executor_seconds'] / row['scipy_seconds']:,.1f}",
                f"{row['peak_megabytes']:,.0f}",
            )
        )
    return table
