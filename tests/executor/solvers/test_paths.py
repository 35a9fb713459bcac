"""Test the accuracy and the errors of `Executor.shortest_paths`.

The `executor` fixture is the built-in network that is pre-trained on value iteration, which is Bellman-Ford on a
weighted graph. `Executor()` is untrained.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse import csgraph

from xlvin.errors import InputError
from xlvin.executor.algorithms import VALUE_ITERATION
from xlvin.executor.network import Executor
from xlvin.executor.pretraining.accuracy import measure_accuracy


@st.composite
def draw_graph_and_source(draw):
    """Draw a sparse matrix and a source node. Small integer weights make ties, zeros and negative cycles common."""
    node_count = draw(st.integers(1, 8))
    min_weight = draw(st.sampled_from([-2, 0, 1]))
    node_strategy = st.integers(0, node_count - 1)
    edges = draw(st.dictionaries(st.tuples(node_strategy, node_strategy), st.integers(min_weight, 5), max_size=20))
    edge_index = np.array(list(edges), np.int32).reshape(-1, 2).T
    weights = np.array(list(edges.values()), float)
    adjacency = sparse.csr_array((weights, tuple(edge_index)), (node_count, node_count))
    return adjacency, draw(node_strategy)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("directed", [False, True])
@given(draw_graph_and_source())
def test_shortest_paths_matches_scipy(executor, dense, directed, problem):
    adjacency, source = problem
    if dense:
        adjacency = adjacency.toarray()
    try:
        expected = csgraph.bellman_ford(adjacency, directed, source)
    except csgraph.NegativeCycleError:
        with pytest.raises(csgraph.NegativeCycleError, match="negative cycle"):
            executor.shortest_paths(adjacency, source, directed=directed)
        return
    paths = executor.shortest_paths(adjacency, source, directed=directed)
    np.testing.assert_allclose(paths.distances, expected, atol=1e-9)

    weights = csgraph.csgraph_to_dense(sparse.csr_array(adjacency), null_value=np.inf)
    weights = weights if directed else np.minimum(weights, weights.T)
    # Following the predecessors from each reachable node must end at the source, along a path of the expected length.
    for target in range(len(expected)):
        node = target
        length = 0
        for _ in expected:
            if (predecessor := paths.predecessors[node]) != -9999:  # scipy's marker for no predecessor
                length += weights[predecessor, node]
                node = predecessor
        assert (node, length) == ((source, expected[target]) if np.isfinite(expected[target]) else (target, 0))


def test_predecessors_are_optimal_at_64_nodes_only_after_training(executor):
    accuracy = measure_accuracy(executor, VALUE_ITERATION, "weighted_graph", 64, graph_count=100, seed=3)
    assert accuracy.optimal_fraction >= 0.999
    untrained_accuracy = measure_accuracy(Executor(), VALUE_ITERATION, "weighted_graph", 64)
    assert untrained_accuracy is None or untrained_accuracy.optimal_fraction < 0.9


def test_distances_are_precise_on_a_2000_node_path(executor):
    weights = np.random.default_rng(0).uniform(0.1, 1, 1999)
    paths = executor.shortest_paths(sparse.diags_array(weights, offsets=1), 0)
    np.testing.assert_allclose(paths.distances[1:], weights.cumsum(), rtol=1e-10)


def test_distances_are_precise_with_weights_across_12_orders_of_magnitude(executor):
    rng = np.random.default_rng(0)
    adjacency = sparse.csr_array((rng.random((40, 40)) < 0.15) * 10 ** rng.uniform(-6, 6, (40, 40)))
    np.testing.assert_allclose(executor.shortest_paths(adjacency, 0).distances, csgraph.dijkstra(adjacency)[0], 1e-6)


def test_infinite_nan_and_masked_entries_are_absent_edges(executor):
    assert executor.shortest_paths([[0, np.inf, np.nan]] * 3, 0).distances.tolist() == [0, np.inf, np.inf]
    masked = np.ma.masked_equal([[9, 0, 9], [9, 9, 2], [9, 9, 9]], 9)
    np.testing.assert_allclose(executor.shortest_paths(masked, 0).distances, [0, 0, 2], atol=1e-12)


@pytest.mark.parametrize(
    ("adjacency", "source", "message"),
    [
        (np.ones((2, 3)), 0, "square"),
        (np.ones(3), 0, "square"),
        ([["a"]], 0, "real numbers"),
        (np.ones((2, 2)), 2, "source must be .*, got 2"),
        (np.ones((2, 2)), 0.5, "source must contain only integers, got 0.5"),
        ([[0, 1, 0], [0, 0, -2], [0, 1, 0]], 0, "Node 1 is on a negative cycle"),
    ],
)
def test_shortest_paths_rejects_invalid_input(executor, adjacency, source, message):
    with pytest.raises(InputError, match=message):
        executor.shortest_paths(adjacency, source)
