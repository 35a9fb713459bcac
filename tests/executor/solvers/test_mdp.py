"""Test the accuracy, the input formats and the errors of `Executor.solve_mdp`.

The `executor` fixture is the built-in network that is pre-trained on value iteration. A *family* is a named
distribution of random MDPs, and `executor.recipe` holds the pre-training hyperparameters.
"""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from xlvin.errors import ConvergenceError, InputError
from xlvin.executor import samplers
from xlvin.executor.algorithms import VALUE_ITERATION
from xlvin.executor.exact import value_iteration
from xlvin.executor.network import Executor
from xlvin.executor.pretraining.accuracy import compute_mdp_accuracy, measure_accuracy

# A two-state MDP with two actions. At gamma = 0.5 its optimal values are [3, 8].
STAY = np.eye(2)
SWAP = np.eye(2)[::-1]
REWARDS = np.array([[0.0, -1], [4, 0]])


@given(
    st.sampled_from(list(samplers.MDP_SAMPLERS)),
    st.integers(0, 1000),
    st.integers(1, 50),
    st.floats(0, 0.9),
    st.integers(-30, 30),
)
def test_solve_mdp_matches_exact_values_at_any_reward_scale(executor, family, seed, state_count, gamma, exponent):
    mdp = samplers.MDP_SAMPLERS[family](np.random.default_rng(seed), state_count)
    solution = executor.solve_mdp(mdp.transitions, mdp.rewards * 10.0**exponent, gamma)
    expected = value_iteration(mdp.transitions, mdp.rewards, gamma)
    np.testing.assert_allclose(solution.values / 10.0**exponent, expected.values, atol=1e-7)
    np.testing.assert_allclose(
        expected.action_values[np.arange(state_count), solution.policy], expected.values, atol=1e-7
    )


@pytest.mark.parametrize(("family", "reward_scale"), [("grid", 1e6), ("chain", 1e-6)])
def test_solve_mdp_is_accurate_on_held_out_families_with_5000_states(executor, family, reward_scale):
    assert family not in executor.recipe["families"]
    assert executor.recipe["most_nodes"] <= 20  # the maximum node count of a training graph
    mdp = samplers.MDP_SAMPLERS[family](np.random.default_rng(7), 5000)
    accuracy = compute_mdp_accuracy(executor, mdp.transitions, reward_scale * mdp.rewards)
    assert accuracy.optimal_fraction >= 0.999
    assert accuracy.value_error <= 1e-3


def test_policy_is_optimal_far_from_the_only_reward(executor):
    state_count = 400  # 0.5 ** 400 is far below any tolerance on the largest value
    rewards = np.zeros((state_count, 2))
    rewards[-1] = 1
    left, right = (
        np.eye(state_count)[(np.arange(state_count) + offset).clip(0, state_count - 1)] for offset in (-1, 1)
    )
    assert (executor.solve_mdp([left, right], rewards, 0.5).policy == 1).all()


def test_solution_depends_on_network_weights(executor):
    scaled_executor = copy.deepcopy(executor)
    scaled_executor.decoder *= 2
    np.testing.assert_allclose(scaled_executor.solve_mdp([STAY, SWAP], REWARDS, 0.5).values, [6, 16])
    assert measure_accuracy(Executor(), VALUE_ITERATION, "deterministic", 50).optimal_fraction < 0.9


@pytest.mark.parametrize(
    "convert_matrices",
    [
        np.array,
        lambda matrices: np.array(matrices, int).tolist(),
        lambda matrices: torch.tensor(np.array(matrices)).float(),
        lambda matrices: [sparse.coo_matrix(matrix) for matrix in matrices],
        lambda matrices: (sparse.csc_array(matrices[0]), matrices[1]),
    ],
)
def test_solve_mdp_accepts_every_matrix_format(executor, convert_matrices):
    solution = executor.solve_mdp(convert_matrices([STAY, SWAP]), REWARDS.tolist(), 0.5)
    np.testing.assert_allclose(solution.values, [3, 8])
    assert solution.policy.tolist() == [1, 0]


def test_solve_mdp_renormalizes_probabilities_without_mutating_input(executor):
    matrix = sparse.csr_array(np.full((3, 3), 0.333333))
    np.testing.assert_allclose(executor.solve_mdp([matrix], np.ones((3, 1)), 0.99).values, 100, rtol=1e-8)
    assert (matrix.data == 0.333333).all()


def test_solve_mdp_converges_on_undiscounted_episodic_mdp(executor):
    np.testing.assert_allclose(executor.solve_mdp([[[0.5, 0.5], [0, 1]]], [[-1], [0]], 1).values, [-2, 0], atol=1e-9)


def test_solve_mdp_raises_at_max_steps(executor):
    with pytest.raises(ConvergenceError, match="not converged after 200 steps"):
        executor.solve_mdp([STAY], [[1], [1]], 1, max_steps=200)


@pytest.mark.parametrize(
    ("transitions", "rewards", "gamma", "message"),
    [
        ([STAY, SWAP * 0.9], REWARDS, 0.9, r"Row 0 of transitions\[1\] sums to 0.9"),
        ([STAY, [[1, 0], [np.nan, 1]]], REWARDS, 0.9, r"Row 1 of transitions\[1\] sums to nan"),
        ([STAY, [[2, -1], [0, 1]]], REWARDS, 0.9, "cannot be negative"),
        ([STAY, np.eye(3)], REWARDS, 0.9, r"sizes \[2, 3\]"),
        ([STAY, np.ones((2, 3))], REWARDS, 0.9, "square"),
        ([], REWARDS, 0.9, "one or more"),
        (None, REWARDS, 0.9, "for each action"),
        (sparse.eye_array(2), REWARDS, 0.9, "for each action"),
        ([STAY], REWARDS, 0.9, r"\(states, actions\) = \(2, 1\)"),
        ([STAY, SWAP], [[0, 1], [np.inf, 0]], 0.9, r"rewards\[1, 0\] must be finite, got inf"),
        ([STAY, SWAP], [[0, 1], [0]], 0.9, "rectangular"),
        ([STAY, SWAP], REWARDS * 1j, 0.9, "real numbers"),
        ([STAY, SWAP], REWARDS, 1.1, "gamma must be .*, got 1.1"),
        ([STAY, SWAP], REWARDS, np.nan, "gamma must be .*, got nan"),
    ],
)
def test_solve_mdp_rejects_invalid_input(executor, transitions, rewards, gamma, message):
    with pytest.raises(InputError, match=message):
        executor.solve_mdp(transitions, rewards, gamma)
