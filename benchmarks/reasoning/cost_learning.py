"""Learn edge costs from shortest-path demonstrations, as in examples/learn_costs.py, with three gradient estimators."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from benchmarks.harness import Measurements, Results, Row
from benchmarks.tables import Table, format_median, format_median_and_worst
from examples.learn_costs import (
    GridGraph,
    LossFunction,
    compute_excess_costs,
    make_predecessor_loss,
    sample_datasets,
    train_cost_model,
)
from xlvin import load_executor
from xlvin.executor.algorithms import BELLMAN_FORD
from xlvin.executor.processor import ExactProcessor
from xlvin.executor.solvers.differentiable import solve_differentiably

NODES_PER_SIDE = 12
TEST_GRAPH_COUNT = 1000
DEMONSTRATION_COUNTS = (10, 100, 1000)
BLACK_BOX_LAMBDA = 1.0  # the size of the cost perturbation, relative to the mean edge cost


def compute_black_box_loss(grid: GridGraph, costs: Tensor, demonstrations: Tensor) -> Tensor:
    """Differentiate through scipy's Dijkstra with the black-box method of Vlastelica et al. (2020).

    :param grid: The graph.
    :param costs: The predicted edge costs, [B, E].
    :param demonstrations: The edge masks of the demonstrated paths, [B, E].
    :return: A surrogate loss whose gradient is the method's gradient of the Hamming distance between paths.
    """
    paths = grid.find_shortest_paths(costs).float()
    perturbed_costs = (costs + BLACK_BOX_LAMBDA * (1 - 2 * demonstrations.float())).clamp(min=0)
    perturbed_paths = grid.find_shortest_paths(perturbed_costs).float()
    return (costs * (perturbed_paths - paths) / BLACK_BOX_LAMBDA).sum(1).mean()


def _make_exact_backup_loss() -> LossFunction:
    """Return the example's loss, with exact Bellman-Ford relaxations in place of the executor."""
    return make_predecessor_loss(
        cast(Any, SimpleNamespace(reason=partial(solve_differentiably, ExactProcessor(1, BELLMAN_FORD))))
    )


LOSS_FACTORIES: dict[str, Callable[[], LossFunction]] = {
    "Executor": lambda: make_predecessor_loss(load_executor("bellman_ford")),
    "Exact backups, same loss": _make_exact_backup_loss,
    "Black-box differentiation": lambda: compute_black_box_loss,
}


def train_and_evaluate(method: str, demonstration_count: int, seed: int) -> Measurements:
    """Train a cost model, and evaluate the paths that it induces on held-out graphs.

    :param method: A key of `LOSS_FACTORIES`.
    :param demonstration_count: The number of training paths.
    :param seed: Selects the true cost function, the graphs and the model's initial parameters.
    :return: The CPU `seconds`, the `optimal_fraction` of the paths, and `excess_cost`, the mean of
        `true cost / optimal cost - 1`.
    """
    start_time = time.process_time()
    torch.manual_seed(seed)
    grid = GridGraph(NODES_PER_SIDE)
    test_set, training_set = sample_datasets(grid, TEST_GRAPH_COUNT, demonstration_count)
    cost_model = train_cost_model(grid, training_set, LOSS_FACTORIES[method]())
    path_excess_costs = compute_excess_costs(grid, cost_model, test_set)
    return {
        "seconds": round(time.process_time() - start_time, 1),
        "optimal_fraction": float((path_excess_costs < 1e-6).float().mean()),
        "excess_cost": float(path_excess_costs.mean()),
    }


def build_table(results: Results) -> Table:
    """Return the path quality of each method for each number of demonstrations, and its median time."""
    table: Table = [("Method", *(f"{count:,} demonstrations" for count in DEMONSTRATION_COUNTS), "Seconds")]
    for method in LOSS_FACTORIES:
        cells = (
            _summarize_path_quality(results.select_rows("cost-learning", method=method, demonstration_count=count))
            for count in DEMONSTRATION_COUNTS
        )
        seconds = format_median(row["seconds"] for row in results.select_rows("cost-learning", method=method))
        table.append((method, *cells, seconds))
    return table


def _summarize_path_quality(rows: list[Row]) -> str:
    """Format the median and the worst excess cost of `rows`, and their median fraction of optimal paths."""
    excess_cost = format_median_and_worst((row["excess_cost"] for row in rows), "{:.2%}".format, higher_is_better=False)
    return f"{excess_cost}, {median(row['optimal_fraction'] for row in rows):.0%}"
