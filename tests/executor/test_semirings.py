"""Test the built-in executors of all path algorithms against scipy, and test their errors.

An *executor* is a message-passing network that is trained to imitate one step of a dynamic program. The `executor`
fixture is the one for value iteration, which finds shortest paths on a weighted graph. `coding.zero` is the value of an
unreachable node.
"""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph
from semiring_cases import (
    PATH_ALGORITHM_NAMES,
    SEMIRING_PRODUCTS,
    WEIGHT_CHOICES,
    assert_values_close,
    draw_multigraph,
    make_batch,
    solve_all_pairs_with_scipy,
    to_adjacency_matrix,
)

from xlvin import load_executor
from xlvin.errors import ConvergenceError, InputError
from xlvin.executor import exact, samplers
from xlvin.executor.network import Executor
from xlvin.executor.solvers import frontier, paths

EXECUTORS = {algorithm_name: load_executor(algorithm_name) for algorithm_name in PATH_ALGORITHM_NAMES}


@pytest.mark.parametrize("algorithm_name", PATH_ALGORITHM_NAMES)
@given(data=st.data())
def test_all_pairs_values_match_scipy_and_predecessors_are_optimal(algorithm_name, data):
    graph = data.draw(draw_multigraph(WEIGHT_CHOICES[algorithm_name]))
    try:
        expected = solve_all_pairs_with_scipy(algorithm_name, graph)
    except csgraph.NegativeCycleError:
        with pytest.raises(csgraph.NegativeCycleError, match="negative cycle"):
            EXECUTORS[algorithm_name].solve(graph)
        return
    actual = EXECUTORS[algorithm_name].solve(graph)
    assert_values_close(algorithm_name, actual.values, expected)
    assert_values_close(algorithm_name, exact.solve(algorithm_name, graph).values, expected)

    unreachable_value = EXECUTORS[algorithm_name].coding.zero
    assert ((actual.predecessors < 0) == ((expected == unreachable_value) | np.eye(graph.num_nodes, dtype=bool))).all()
    for source, node in np.argwhere(actual.predecessors >= 0):
        predecessor = actual.predecessors[source, node]
        parallel_weights = graph.edge_weight[((predecessor, node) == graph.edge_index.T).all(1)]
        candidate_values = SEMIRING_PRODUCTS[algorithm_name](expected[source, predecessor], parallel_weights)
        assert np.isclose(candidate_values, expected[source, node], atol=0).any()


@pytest.mark.parametrize("algorithm_name", PATH_ALGORITHM_NAMES)
@given(data=st.data())
def test_batch_results_match_individual_graphs(algorithm_name, data):
    weights = [weight for weight in WEIGHT_CHOICES[algorithm_name] if weight >= 0]
    graphs = data.draw(st.lists(draw_multigraph(weights), min_size=1, max_size=3))
    sources = [data.draw(st.integers(0, graph.num_nodes - 1)) for graph in graphs]
    expected = [solve_all_pairs_with_scipy(algorithm_name, graph) for graph in graphs]
    executor = EXECUTORS[algorithm_name]
    batch = make_batch(graphs)
    single_source_values = np.concatenate([values[source] for values, source in zip(expected, sources, strict=True)])
    assert_values_close(algorithm_name, executor.solve(batch, sources).values, single_source_values)
    assert_values_close(algorithm_name, executor.solve(batch, [sources] * 2).values, [single_source_values] * 2)

    max_node_count = max(map(len, expected))
    padded_values = [
        np.pad(values, ((0, max_node_count - len(values)), (0, 0)), constant_values=executor.coding.zero)
        for values in expected
    ]
    assert_values_close(algorithm_name, executor.solve(batch).values, np.hstack(padded_values))


@pytest.mark.parametrize("algorithm_name", PATH_ALGORITHM_NAMES)
def test_values_do_not_depend_on_chunk_sizes_or_message_order(algorithm_name, monkeypatch):
    graph = samplers.sample_weighted_graph(np.random.default_rng(0), 60)
    expected = exact.solve(algorithm_name, graph, [3, 1, 3, 50])
    monkeypatch.setattr(frontier, "MESSAGE_CHUNK_SIZE", 5)
    monkeypatch.setattr(frontier, "MIN_MESSAGES_PER_STEP", 1)
    monkeypatch.setattr(paths, "NODE_CHUNK_SIZE", 130)  # 2 queries of 60 nodes per chunk
    actual = EXECUTORS[algorithm_name].solve(graph, [3, 1, 3, 50])
    assert_values_close(algorithm_name, actual.values, expected.values)
    assert_values_close(
        algorithm_name, EXECUTORS[algorithm_name].solve(graph, [3, 1, 3, 50], record=True).trace, expected.trace
    )
    if algorithm_name == "breadth_first":
        np.testing.assert_array_equal(actual.predecessors, expected.predecessors)


@pytest.mark.parametrize("algorithm_name", ["widest_path", "minimax_path"])
def test_bottleneck_message_function_equals_minimum_at_any_scale(algorithm_name):
    """The inputs are scores: values transformed so that higher is better, which makes both products a minimum.

    The network is positively homogeneous, so a circle in the (path score, edge score) plane covers all its inputs.
    """
    executor = EXECUTORS[algorithm_name]
    angles = torch.linspace(0, 2 * np.pi, 20_000, dtype=torch.float64)[:, None]
    for radius in (1e-20, 1.0, 500.0):
        path_scores = radius * angles.cos()
        edge_scores = radius * angles.sin()
        messages = executor.combine_terms(
            executor.project_latent(executor.encode(path_scores)), executor.project_rewards(edge_scores)
        )
        assert (executor.decode_messages(messages) - path_scores.minimum(edge_scores)).abs().max() < 1e-13 * radius


def test_source_mask_gives_distance_to_nearest_source():
    graph = samplers.sample_weighted_graph(np.random.default_rng(1), 40)
    sources = [2, 7, 30]
    actual = EXECUTORS["bellman_ford"].solve(graph, np.isin(np.arange(40), sources))
    np.testing.assert_allclose(actual.values, csgraph.dijkstra(graph, indices=sources, min_only=True))


@given(draw_multigraph([-3.0, 1, 1, 2, 2, 5.5]))
def test_spanning_tree_weight_matches_scipy_with_tied_edges(graph):
    tree = EXECUTORS["minimax_path"].minimum_spanning_tree(graph)
    expected = csgraph.minimum_spanning_tree(to_adjacency_matrix(graph, graph.edge_weight))
    assert (tree.nnz, tree.sum()) == (expected.nnz, expected.sum())
    assert csgraph.connected_components(tree, directed=False)[0] == graph.num_nodes - tree.nnz


@given(draw_multigraph([0, 0, 1, 1e18]))
def test_large_suboptimal_edge_does_not_change_distances(executor, graph):
    assert_values_close("bellman_ford", executor.solve(graph).values, solve_all_pairs_with_scipy("bellman_ford", graph))


def test_breadth_first_values_are_exact_integers():
    assert EXECUTORS["breadth_first"].solve(np.eye(50, k=1), 0).values.tolist() == list(range(50))


def test_widest_path_rejects_infinite_weight():
    with pytest.raises(InputError, match="weight inf"):
        EXECUTORS["widest_path"].solve([[0, np.inf], [0, 0]], 0)


def test_most_reliable_path_rejects_cycle_with_product_above_one():
    with pytest.raises(InputError, match="improves a path's value on every traversal"):
        EXECUTORS["most_reliable_path"].solve([[0, 2], [0.6, 0]], 0)


def test_diverging_executor_raises_convergence_error():
    perturbed_executor = load_executor("widest_path")
    perturbed_executor.updater *= 1.001  # the update layer now inflates the values in every step
    with pytest.raises(ConvergenceError, match="fully trained"):
        perturbed_executor.solve([[0, 5, 0, 9], [0, 0, 9, 0], [0, 9, 0, 0], [0, 0, 0, 0]], 0)


def test_overflowing_distances_raise_convergence_error():
    with pytest.raises(ConvergenceError, match="overflowed"):
        EXECUTORS["bellman_ford"].solve(np.diag([4e307] * 5, 1), 0)


def test_solvers_reject_executor_of_another_algorithm():
    widest_path_executor = EXECUTORS["widest_path"]
    with pytest.raises(InputError, match=r"needs an executor of bellman_ford.*widest_path"):
        widest_path_executor.shortest_paths([[0]], 0)
    with pytest.raises(InputError, match="needs an executor of value_iteration"):
        widest_path_executor.solve_mdp([[[1]]], [[0]], 0.5)
    with pytest.raises(InputError, match="needs an executor of minimax_path"):
        Executor().minimum_spanning_tree([[0]])
