"""Six tasks of the CLRS benchmark (Veličković et al., 2022), with its graph distributions and its pointer accuracy.

Each task outputs a predecessor pointer per node, or per node pair for Floyd-Warshall. The reference pointers come from
scipy. Bellman-Ford and Dijkstra have the same outputs, so they are one task on different graphs.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from benchmarks.harness import Measurements, Results
from benchmarks.tables import Table
from xlvin import load_executor
from xlvin.executor.samplers import sample_clrs_graph

# The sizes of the CLRS test set.
TEST_GRAPH_COUNT = 32
TEST_NODE_COUNT = 64

# Maps a graph and a source node to the predecessor of each node, which is negative if the node has none.
type Solver = Callable[[sparse.csr_array, int], np.ndarray]


class Task(NamedTuple):
    """One CLRS task.

    :param sample_graph: Maps a random generator and a node count to a graph.
    :param solve_with_executor: The solver under test.
    :param solve_with_scipy: The reference solver.
    :param large_node_count: The size of the second, larger test set.
    """

    sample_graph: Callable[[np.random.Generator, int], sparse.csr_array]
    solve_with_executor: Solver
    solve_with_scipy: Solver
    large_node_count: int = 1600


def _sample_dag(rng: np.random.Generator, node_count: int) -> sparse.csr_array:
    """Return a DAG with weights from U(0, 1). Each node pair has an edge with probability 0.5, along a random order."""
    node_order = rng.permutation(node_count)
    edge_mask = np.triu(rng.random((node_count, node_count)) < 0.5, 1)
    return sparse.csr_array((edge_mask * rng.random((node_count, node_count)))[node_order][:, node_order])


def _run_executor(executor_name: str, graph: sparse.csr_array, source: int) -> np.ndarray:
    """Return the predecessors that the pretrained executor `executor_name` finds from `source`."""
    return load_executor(executor_name).solve(graph, source).predecessors


def _find_executor_mst_parents(graph: sparse.csr_array, source: int) -> np.ndarray:
    """Return each node's parent in the executor's minimum spanning tree, rooted at `source`."""
    tree = load_executor("minimax_path").minimum_spanning_tree(graph)
    return load_executor("breadth_first").solve(tree, source, directed=False).predecessors


def _run_scipy_dijkstra(graph: sparse.csr_array, source: int) -> np.ndarray:
    """Return the predecessors on the shortest paths from `source`."""
    return csgraph.dijkstra(graph, indices=source, return_predecessors=True)[1]


def _run_scipy_bfs(graph: sparse.csr_array, source: int) -> np.ndarray:
    """Return each node's lowest-indexed neighbor among those that are one hop closer to `source`."""
    hop_counts = csgraph.dijkstra(graph, indices=source, unweighted=True)
    is_parent = (graph.toarray() > 0) & (hop_counts[:, None] + 1 == hop_counts) & np.isfinite(hop_counts)
    return np.where(is_parent.any(0), is_parent.argmax(0), -1)


def _find_scipy_mst_parents(graph: sparse.csr_array, source: int) -> np.ndarray:
    """Return each node's parent in scipy's minimum spanning tree, rooted at `source`."""
    return csgraph.breadth_first_order(csgraph.minimum_spanning_tree(graph), source, directed=False)[1]


TASKS = {
    "Bellman-Ford": Task(sample_clrs_graph, partial(_run_executor, "bellman_ford"), _run_scipy_dijkstra),
    "BFS": Task(sample_clrs_graph, partial(_run_executor, "breadth_first"), _run_scipy_bfs),
    "Dijkstra": Task(sample_clrs_graph, partial(_run_executor, "bellman_ford"), _run_scipy_dijkstra),
    "DAG shortest paths": Task(_sample_dag, partial(_run_executor, "bellman_ford"), _run_scipy_dijkstra),
    "Prim": Task(sample_clrs_graph, _find_executor_mst_parents, _find_scipy_mst_parents, large_node_count=256),
    "Floyd-Warshall": Task(
        sample_clrs_graph,
        lambda graph, _source: load_executor("bellman_ford").solve(graph).predecessors,
        lambda graph, _source: csgraph.floyd_warshall(graph, return_predecessors=True)[1],
        large_node_count=256,
    ),
}


def measure_pointer_accuracy(
    task_name: str, node_count: int, seed: int, graph_count: int = TEST_GRAPH_COUNT
) -> Measurements:
    """Compare the executor's pointers with scipy's on random graphs.

    :param task_name: A key of `TASKS`.
    :param node_count: The size of each graph.
    :param seed: Selects the graphs and their source nodes.
    :param graph_count: The number of graphs.
    :return: `pointer_accuracy`, the fraction of pointers that are equal.
    """
    task = TASKS[task_name]
    rng = np.random.default_rng([seed, node_count, list(TASKS).index(task_name)])
    accuracies = []
    for _ in range(graph_count):
        graph = task.sample_graph(rng, node_count)
        source = int(rng.integers(node_count))
        actual = task.solve_with_executor(graph, source).clip(min=-1)
        expected = task.solve_with_scipy(graph, source).clip(min=-1)
        accuracies.append((actual == expected).mean())
    return {"pointer_accuracy": float(np.mean(accuracies))}


def build_table(results: Results) -> Table:
    """Return the pointer accuracy of each task at both graph sizes."""
    table: Table = [("Task", f"Accuracy, {TEST_NODE_COUNT} nodes", "Accuracy, large graphs", "Nodes per large graph")]
    for name, task in TASKS.items():
        accuracies = (f"{row['pointer_accuracy']:.2%}" for row in results.select_rows("clrs", task_name=name))
        table.append((name, *accuracies, f"{task.large_node_count:,}"))
    return table
