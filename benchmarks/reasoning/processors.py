"""Size generalization of GNN processors that are trained on Bellman-Ford traces of graphs with at most 16 nodes."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from benchmarks.harness import Measurements, Results, Row
from benchmarks.tables import Table, format_median_and_worst
from xlvin import pretrain
from xlvin.comparison.processors import GAT, MPNN, PGN, DeepSets
from xlvin.comparison.training import fit
from xlvin.executor.algorithms import BELLMAN_FORD
from xlvin.executor.edges import read_edges
from xlvin.executor.exact import bellman_ford
from xlvin.executor.network import Executor
from xlvin.executor.pretraining.accuracy import compute_path_accuracy
from xlvin.executor.pretraining.recipes import Recipe
from xlvin.executor.pretraining.trainer import train_executor
from xlvin.executor.samplers import sample_clrs_graph
from xlvin.executor.solvers.frontier import NO_PREDECESSOR
from xlvin.executor.solvers.paths import Paths


class TestSet(NamedTuple):
    """`graph_count` CLRS graphs of `node_count` nodes, whose edge weights are multiplied by `weight_scale`."""

    node_count: int
    graph_count: int
    weight_scale: float = 1


TEST_SETS = {
    "16 nodes": TestSet(16, 64),
    "64 nodes": TestSet(64, 32),
    "256 nodes": TestSet(256, 8),
    "1,024 nodes": TestSet(1024, 2),
    "64 nodes, weights x 100": TestSet(64, 32, weight_scale=100),
}


def _train_gnn(
    gnn_class: Callable[..., MPNN], seed: int, supervise_every_step: bool = True, **gnn_kwargs: object
) -> MPNN:
    """Train a new `gnn_class` on Bellman-Ford, with a loss on every message-passing step or only on the last."""
    torch.manual_seed(seed)
    return fit(gnn_class(BELLMAN_FORD, **gnn_kwargs), seed=seed, supervise_every_step=supervise_every_step)


TRAINERS: dict[str, Callable[[int], MPNN | Executor]] = {
    "Deep Sets": partial(_train_gnn, DeepSets),
    "GAT": partial(_train_gnn, GAT),
    "PGN": partial(_train_gnn, PGN),
    "MPNN": partial(_train_gnn, MPNN),
    "Bias-free MPNN": partial(_train_gnn, MPNN, biases=False),
    "Bias-free MPNN, sum aggregation": partial(_train_gnn, MPNN, biases=False, aggregation="sum"),
    "Bias-free MPNN, final-step loss": partial(_train_gnn, MPNN, biases=False, supervise_every_step=False),
    "Executor, Adam only": lambda seed: train_executor(
        Recipe.for_algorithm(BELLMAN_FORD, seed=seed, polish_steps=0, attempts=1)
    ),
    "Executor": lambda seed: pretrain(BELLMAN_FORD, seed=seed),
}


@torch.no_grad()
def predict_shortest_paths(processor: MPNN | Executor, graph: sparse.csr_array) -> Paths:
    """Run a processor from node 0 for as many steps as exact Bellman-Ford takes, less the one that detects convergence.

    :param processor: A processor that was trained on Bellman-Ford.
    :param graph: The weighted adjacency matrix.
    :return: The decoded distances, and each node's predecessor, the neighbor that gives it the lowest distance.
    """
    output = processor.reason(graph, 0, steps=bellman_ford(graph, 0).steps - 1)
    edges = read_edges(graph)
    candidate_distances = np.full(graph.shape, np.inf)
    candidate_distances[edges.senders, edges.receivers] = output.offers.numpy()  # the distance via each edge
    np.fill_diagonal(candidate_distances, np.inf)
    has_predecessor = output.reached.numpy() & (np.arange(edges.node_count) > 0)
    predecessors = np.where(has_predecessor, candidate_distances.argmin(0), NO_PREDECESSOR)
    return Paths(output.values.numpy(), predecessors, output.steps, None)


def train_and_evaluate(processor_name: str, seed: int) -> Measurements:
    """Train a processor and evaluate it on each of `TEST_SETS`.

    :param processor_name: A key of `TRAINERS`.
    :param seed: The training seed. It also selects the test graphs.
    :return: For each of the `test_sets`, the mean `predecessor_accuracy` and `relative_error` over its graphs.
    """
    processor = TRAINERS[processor_name](seed)
    metrics_by_test_set = {}
    for name, test_set in TEST_SETS.items():
        rng = np.random.default_rng([seed, test_set.node_count])
        source_mask = np.arange(test_set.node_count) == 0
        graphs = (
            test_set.weight_scale * sample_clrs_graph(rng, test_set.node_count) for _ in range(test_set.graph_count)
        )
        accuracies = [
            compute_path_accuracy(BELLMAN_FORD, graph, source_mask, predict_shortest_paths(processor, graph))
            for graph in graphs
        ]
        metrics_by_test_set[name] = {
            "predecessor_accuracy": float(np.mean([accuracy.optimal_fraction for accuracy in accuracies])),
            "relative_error": float(np.mean([accuracy.value_error for accuracy in accuracies])),
        }
    return {"test_sets": metrics_by_test_set}


def build_table(results: Results) -> Table:
    """Return the predecessor accuracy and the distance error of each processor on each test set."""
    table: Table = [("Processor", *(name.replace("weights", "edge weights") for name in TEST_SETS))]
    for name in TRAINERS:
        rows = results.select_rows("processors", processor_name=name)
        table.append((name, *(_summarize_test_set(rows, test_name) for test_name in TEST_SETS)))
    return table


def _summarize_test_set(rows: list[Row], test_name: str) -> str:
    """Format the median and the worst predecessor accuracy of `rows` in percent, and their median relative error."""
    metrics = [row["test_sets"][test_name] for row in rows]
    accuracies = (seed_metrics["predecessor_accuracy"] for seed_metrics in metrics)
    accuracy = format_median_and_worst(accuracies, lambda fraction: f"{100 * fraction:.1f}")
    return f"{accuracy}, {median(seed_metrics['relative_error'] for seed_metrics in metrics):.0e}"
