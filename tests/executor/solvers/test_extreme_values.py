"""Test that an extreme edge weight or reward, such as 1e30 for a forbidden edge, affects no unrelated value.

The `executor` fixture is the built-in network that is pre-trained on value iteration. On a weighted graph it finds
shortest paths. `solve` finds best paths without gradients, and `reason` finds their values differentiably.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg
from scipy.sparse import csgraph
from semiring_cases import (
    PATH_ALGORITHM_NAMES,
    draw_multigraph,
    make_batch,
    solve_all_pairs_with_scipy,
    to_adjacency_matrix,
)

from xlvin import Edges, load_executor
from xlvin.executor import exact, samplers

ALGORITHM_NAMES = [*PATH_ALGORITHM_NAMES, "value_iteration"]
EXECUTORS = {
    (algorithm_name, dtype): load_executor(algorithm_name).to(dtype)
    for algorithm_name in ALGORITHM_NAMES
    for dtype in (torch.float32, torch.float64)
}
MAX_FLOAT = np.finfo(float).max
SEED_STRATEGY = st.integers(0, 9999)


def make_penalty_weight(algorithm_name, magnitude):
    """Return an extreme weight that makes a path much worse under the algorithm."""
    return {"most_reliable_path": 1 / magnitude, "widest_path": -magnitude}.get(algorithm_name, magnitude)


@pytest.mark.parametrize("algorithm_name", ALGORITHM_NAMES)
@settings(max_examples=12)
@given(
    st.sampled_from([(torch.float32, 1e18), (torch.float32, 1e30), (torch.float64, 1e18), (torch.float64, 1e300)]),
    SEED_STRATEGY,
)
def test_extreme_weight_does_not_change_other_values_or_gradients(algorithm_name, dtype_and_magnitude, seed):
    """Add extreme parallel edges, a node reachable only by an extreme edge, and a second graph in the same batch."""
    dtype, magnitude = dtype_and_magnitude
    rng = np.random.default_rng(seed)
    executor = EXECUTORS[algorithm_name, dtype]
    extreme_value = make_penalty_weight(algorithm_name, magnitude)
    edge_index = np.hstack([[range(5), range(1, 6)], rng.integers(6, size=(2, 8))])
    weights = rng.uniform(0.1, 1, 13)
    extra_edge_index = np.hstack([edge_index[:, rng.integers(13, size=4)], [[2, 6], [6, 0]]])
    graph = Edges(np.hstack([edge_index, extra_edge_index]), np.append(weights, [extreme_value] * 5 + [0.5]), 7)
    single_edge_graph = Edges(np.array([[0], [1]]), np.array([extreme_value]), 2)
    batch = make_batch([graph, single_edge_graph])

    reference_name = "bellman_ford" if algorithm_name == "value_iteration" else algorithm_name
    expected = np.append(
        solve_all_pairs_with_scipy(reference_name, graph)[0],
        solve_all_pairs_with_scipy(reference_name, single_edge_graph)[0],
    )
    tolerance = 1e-4 if dtype == torch.float32 else 1e-11
    np.testing.assert_allclose(executor.solve(batch, 0).values, expected, tolerance)
    np.testing.assert_allclose(exact.solve(algorithm_name, batch, 0).values, expected, 1e-11)

    original_weights = torch.tensor(weights, dtype=dtype, requires_grad=True)
    batch_weights = torch.tensor(batch.edge_weight, dtype=dtype, requires_grad=True)
    values = executor.reason(replace(batch, edge_weight=batch_weights), 0).values
    np.testing.assert_allclose(values.detach(), expected, tolerance)
    if algorithm_name != "breadth_first":
        values[1:6].sum().backward()
        executor.reason(Edges(edge_index, original_weights), 0).values[1:].sum().backward()
        np.testing.assert_allclose(batch_weights.grad, np.pad(original_weights.grad, (0, 7)), tolerance, tolerance)


@pytest.mark.parametrize("algorithm_name", ["widest_path", "minimax_path"])
@settings(max_examples=25)
@given(draw_multigraph([-1e300, -1e-12, 0, 5e-324, 1e-12, 2e-12, 1, 1 + 1e-15, 1e12, 1e30, MAX_FLOAT]))
def test_bottleneck_values_are_exact_at_any_magnitude(algorithm_name, graph):
    expected = solve_all_pairs_with_scipy(algorithm_name, graph)
    np.testing.assert_array_equal(exact.solve(algorithm_name, graph).values, expected)
    for dtype in (torch.float32, torch.float64):
        np.testing.assert_array_equal(EXECUTORS[algorithm_name, dtype].solve(graph).values, expected)
        np.testing.assert_array_equal(EXECUTORS[algorithm_name, dtype].reason(graph, None).values, expected)


@settings(max_examples=25)
@given(draw_multigraph([-1e30, 1e-300, 1e-12, 2e-12, 1, 1e12, 1e300]))
def test_spanning_tree_matches_scipy_at_any_magnitude(graph):
    tree = EXECUTORS["minimax_path", torch.float64].minimum_spanning_tree(graph)
    expected = csgraph.minimum_spanning_tree(to_adjacency_matrix(graph, graph.edge_weight))
    assert sorted(tree.data) == sorted(expected.data)


@pytest.mark.parametrize("algorithm_name", ["bellman_ford", "value_iteration"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("extreme_value", [1e18, float(np.finfo(np.float32).max), MAX_FLOAT])
def test_suboptimal_edge_with_extreme_weight_does_not_change_distances(algorithm_name, dtype, extreme_value):
    graph = Edges([[0, 1, 0], [1, 2, 2]], torch.tensor([1, 2, extreme_value], dtype=torch.float64))
    for solve in (EXECUTORS[algorithm_name, dtype].solve, EXECUTORS[algorithm_name, dtype].reason):
        np.testing.assert_allclose(solve(graph, 0).values, [0, 1, 3], 1e-5)


def test_extreme_weight_does_not_change_other_channels(executor):
    """Each channel (column of `weights`) is an independent problem. `offers` holds one path value per edge."""
    weights = torch.tensor([[1e30, 1], [2, 3]], dtype=torch.float64)
    result = executor.reason(Edges([[0, 1], [1, 2]], weights), [0, 1])
    np.testing.assert_allclose(result.values, [[[0, 0], [1e30, 1], [1e30, 4]], [[np.inf] * 2, [0, 0], [2, 3]]])
    assert (result.latent.shape, result.reached.shape, result.offers.shape) == ((2, 3, 16), (2, 3), (2, 2, 2))


def test_cycle_back_edge_has_zero_gradient_after_extreme_weight(executor):
    weights = torch.tensor([1e18, 1, 1], dtype=torch.float64, requires_grad=True)
    executor.reason(Edges([[0, 1, 2], [1, 2, 1]], weights), 0, steps=30).values[2].backward()
    np.testing.assert_allclose(weights.grad, [1, 1, 0], atol=1e-9)


@settings(max_examples=20)
@given(
    st.sampled_from(list(samplers.MDP_SAMPLERS)), st.sampled_from([-1e18, -1e30, -1e300, 1e30, 1e300]), SEED_STRATEGY
)
def test_extreme_reward_does_not_change_other_state_values(executor, family, extreme_value, seed):
    """Add an action with an extreme penalty to every state, and an absorbing state whose rewards are all extreme."""
    mdp = samplers.MDP_SAMPLERS[family](np.random.default_rng(seed), 6)
    expected = np.append(exact.value_iteration(mdp.transitions, mdp.rewards, 0.9).values, extreme_value / 0.1)
    transitions = [linalg.block_diag(matrix.toarray(), 1) for matrix in (*mdp.transitions, mdp.transitions[0])]
    rewards = np.pad(mdp.rewards, (0, 1), constant_values=-abs(extreme_value))
    rewards[-1] = extreme_value
    if extreme_value < 0:  # add an action with a positive reward that leads to the absorbing state
        transitions.append(np.eye(7)[[6] * 7])
        rewards = np.column_stack([rewards, [5] * 6 + [extreme_value]])
    for solve in (executor.solve_mdp, exact.value_iteration):
        np.testing.assert_allclose(solve(transitions, rewards, 0.9).values, expected, 1e-7, 1e-8)


@pytest.mark.parametrize("extreme_value", [-1e18, -MAX_FLOAT])
def test_extreme_penalty_on_suboptimal_action_does_not_change_solution(executor, extreme_value):
    stay = np.eye(2)
    switch = np.array([[0.1, 0.9], [0.9, 0.1]])
    solution = executor.solve_mdp([stay, switch, stay], [[0, 0, extreme_value], [1, 0, extreme_value]], 0.9)
    np.testing.assert_allclose(solution.values, [8.1 / 0.91, 10])
    assert solution.policy.tolist() == [1, 0]


@pytest.mark.parametrize(("gamma", "stay_reward", "expected"), [(0.9, 1, 10), (1, 0, 0)])
def test_extreme_reward_on_suboptimal_action_does_not_change_values(executor, gamma, stay_reward, expected):
    stay = np.eye(3)[[0, 2, 2]]
    advance = np.eye(3)[[1, 2, 2]]
    for solve in (executor.solve_mdp, exact.value_iteration):
        solution = solve([stay, advance], [[stay_reward, 1e18], [-1e30, -1e30], [0, 0]], gamma)
        np.testing.assert_allclose(solution.values, [expected, -1e30, 0], 1e-6)
