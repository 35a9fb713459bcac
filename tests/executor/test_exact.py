"""Test the exact algorithms against worked examples, brute force and scipy.

A result's `trace` holds the values after each step. Shapes: S states, A actions.
"""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy.sparse import csgraph

from xlvin.executor import samplers
from xlvin.executor.exact import bellman_ford, value_iteration

SEED_STRATEGY = st.integers(0, 2**32 - 1)


def sample_dense_mdp(seed, state_count, action_count):
    """Return random transitions, [A, S, S], and rewards, [S, A]."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.full(state_count, 0.5), (action_count, state_count))
    return transitions, rng.normal(size=(state_count, action_count))


def test_value_iteration_matches_worked_example():
    stay = np.eye(2)
    swap = np.eye(2)[::-1]
    solution = value_iteration([stay, swap], [[0, -1], [4, 0]], 0.5)
    np.testing.assert_allclose(solution.trace[:4], [[0, 0], [0, 4], [1, 6], [2, 7]])
    np.testing.assert_allclose(solution.values, [3, 8])
    assert solution.policy.tolist() == [1, 0]
    assert len(solution.trace) == solution.steps + 1


@given(SEED_STRATEGY, st.integers(1, 4), st.integers(1, 3), st.floats(0, 0.9))
def test_value_iteration_matches_exhaustive_policy_search(seed, state_count, action_count, gamma):
    transitions, rewards = sample_dense_mdp(seed, state_count, action_count)
    states = np.arange(state_count)
    policy_values = [
        np.linalg.solve(np.eye(state_count) - gamma * transitions[list(policy), states], rewards[states, list(policy)])
        for policy in itertools.product(range(action_count), repeat=state_count)
    ]
    np.testing.assert_allclose(
        value_iteration(transitions, rewards, gamma).values, np.max(policy_values, 0), atol=1e-10
    )


@given(SEED_STRATEGY)
def test_value_iteration_trace_holds_finite_horizon_values(seed):
    mdp = samplers.sample_deterministic_mdp(np.random.default_rng(seed), 5)

    def compute_optimal_return(state, horizon):
        if not horizon:
            return 0
        outcomes = zip(mdp.rewards[state], mdp.successors[state, :, 0], strict=True)
        return max(reward + 0.6 * compute_optimal_return(next_state, horizon - 1) for reward, next_state in outcomes)

    expected = [[compute_optimal_return(state, horizon) for state in range(5)] for horizon in range(4)]
    np.testing.assert_allclose(value_iteration(mdp.transitions, mdp.rewards, 0.6).trace[:4], expected)


@pytest.mark.parametrize("family", samplers.MDP_SAMPLERS)
def test_value_iteration_matches_linear_programming_solution(family):
    mdp = samplers.MDP_SAMPLERS[family](np.random.default_rng(0), 40)
    constraints = np.vstack([0.95 * matrix.toarray() - np.eye(40) for matrix in mdp.transitions])
    lp_result = optimize.linprog(np.ones(40), constraints, -mdp.rewards.T.ravel(), bounds=(None, None))
    np.testing.assert_allclose(value_iteration(mdp.transitions, mdp.rewards, 0.95).values, lp_result.x, atol=1e-6)


@given(SEED_STRATEGY, st.integers(1, 12))
def test_bellman_ford_matches_scipy_and_trace_matches_enumerated_walks(seed, node_count):
    adjacency = samplers.sample_weighted_graph(np.random.default_rng(seed), node_count)
    paths = bellman_ford(adjacency, 0)
    distances, predecessors = csgraph.bellman_ford(adjacency, indices=0, return_predecessors=True)
    np.testing.assert_allclose(paths.distances, distances)
    np.testing.assert_array_equal(paths.predecessors, predecessors)

    weights = csgraph.csgraph_to_dense(adjacency, null_value=np.inf)
    expected_distances = np.full(node_count, np.inf)
    for edge_count, traced_distances in enumerate(paths.trace[:4]):
        for later_nodes in itertools.product(range(node_count), repeat=edge_count):
            walk = (0, *later_nodes)
            walk_length = sum(weights[edge] for edge in itertools.pairwise(walk))
            expected_distances[walk[-1]] = min(expected_distances[walk[-1]], walk_length)
        np.testing.assert_allclose(traced_distances, expected_distances)
