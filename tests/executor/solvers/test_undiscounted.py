"""Test that policies and predecessors avoid cycles of tied values when there is no discounting."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from semiring_cases import draw_multigraph

from xlvin import load_executor
from xlvin.executor import exact

# Each takes (transitions, rewards, gamma). `load_executor()` is the network that is pre-trained on value iteration.
SOLVERS = {
    "executor": load_executor().solve_mdp,
    "float32": load_executor().to(torch.float32).solve_mdp,
    "exact": exact.value_iteration,
}
parametrize_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


def evaluate_policy(transitions, rewards, policy):
    """Return each state's expected return over 2 ** 16 steps."""
    states = np.arange(len(rewards))
    policy_transitions = np.array(transitions)[policy, states]
    returns = np.array(rewards, float)[states, policy]
    for _ in range(16):
        returns = returns + policy_transitions @ returns  # doubles the horizon
        policy_transitions = policy_transitions @ policy_transitions
    return returns


def sample_episodic_mdp(rng, state_count):
    """Return an MDP where one action moves towards an absorbing state, and two zero-reward actions can form cycles."""
    transitions = np.zeros((3, state_count, state_count))
    rewards = np.zeros((state_count, 3))
    transitions[:, -1, -1] = 1
    for state, action in itertools.product(range(state_count - 1), range(3)):
        successors = rng.integers(0 if action else state + 1, state_count, size=rng.integers(1, 3))
        np.add.at(transitions[action, state], successors, 1 / len(successors))
    rewards[:-1, 0] = rng.choice([-2, -0.3, 0, 0.3, 1], state_count - 1)
    for state in np.flatnonzero(rewards[:, 0] > 0):  # a positive reward must not be repeatable
        transitions[:, state + 1 :, -1] += transitions[:, state + 1 :, : state + 1].sum(-1)
        transitions[:, state + 1 :, : state + 1] = 0
    action_order = rng.permutation(3)
    return transitions[action_order], rewards[:, action_order]


@parametrize_solver
@settings(max_examples=30)
@given(seed=st.integers(0, 99_999), state_count=st.integers(2, 5), reward_scale=st.sampled_from([1e-20, 1, 1e20]))
def test_policy_attains_the_optimal_values(solve, seed, state_count, reward_scale):
    transitions, rewards = sample_episodic_mdp(np.random.default_rng(seed), state_count)
    solution = solve(transitions, reward_scale * rewards, 1)
    policies = ([*actions, 0] for actions in itertools.product(range(3), repeat=state_count - 1))
    expected = np.max([evaluate_policy(transitions, rewards, policy) for policy in policies], 0)
    tolerance = 1e-4 if solve is SOLVERS["float32"] else 1e-9
    np.testing.assert_allclose(solution.values / reward_scale, expected, atol=tolerance)
    np.testing.assert_allclose(evaluate_policy(transitions, rewards, solution.policy), expected, atol=tolerance)


@parametrize_solver
def test_undiscounted_policy_reaches_the_goal(solve):
    stay = np.eye(3)
    advance = np.eye(3)[[1, 2, 2]]
    assert solve([stay, advance], [[0, 0], [0, 1], [0, 0]], 1).policy[:2].tolist() == [1, 1]


@parametrize_solver
def test_tie_break_prefers_action_most_likely_to_approach_goal(solve):
    left, right = (np.eye(20)[(np.arange(20) + offset).clip(0, 19)] for offset in (-1, 1))
    left[-1] = right[-1]
    transitions = np.array([0.9 * left + 0.1 * right, 0.1 * left + 0.9 * right])
    rewards = transitions[:, :, -1].T * (np.arange(20) < 19)[:, None]
    assert (solve(transitions, rewards, 1).policy[:-1] == 1).all()


@parametrize_solver
def test_solver_converges_when_value_iteration_from_zero_oscillates(solve):
    solution = solve([np.eye(3)[[1, 0, 2]], np.eye(3)[[2, 2, 2]]], [[1, 0], [-1, -5], [0, 0]], 1, record=True)
    np.testing.assert_allclose(solution.values, [0, -1, 0], atol=1e-5)
    assert solution.policy[:2].tolist() == [1, 0]
    assert len(solution.trace) == solution.steps + 1


@parametrize_solver
def test_solver_converges_on_recurrent_class_with_zero_mean_reward(solve):
    np.testing.assert_allclose(solve([np.full((2, 2), 0.5)], [[1], [-1]], 1).values, [1, -1], 1e-5)


@pytest.mark.parametrize("algorithm_name", ["bellman_ford", "most_reliable_path", "widest_path", "minimax_path"])
@settings(max_examples=20)
@given(draw_multigraph([0, 1, 1, 0.1]))
def test_predecessors_lead_to_the_source_despite_ties(algorithm_name, graph):
    for paths in (
        load_executor(algorithm_name).solve(graph, 0, directed=False),
        exact.solve(algorithm_name, graph, 0, directed=False),
    ):
        ancestors = np.flatnonzero(paths.predecessors >= 0)
        for _ in range(graph.num_nodes):
            ancestors = paths.predecessors[ancestors[ancestors > 0]]
            assert (ancestors >= 0).all()
        assert not ancestors.any()
