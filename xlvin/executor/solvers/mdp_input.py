"""Validate the transition matrices and rewards that users pass to `solve_mdp`.

Shapes: S states, A actions.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse

from xlvin.errors import InputError
from xlvin.executor.matrices import to_float_array, to_square_csr

ROW_SUM_TOLERANCE = 1e-5  # accepts rows that were normalized in float32


def read_mdp(transitions: Iterable[Any], rewards: Any, gamma: float) -> tuple[sparse.csr_array, np.ndarray]:
    """Validate an MDP, and stack its transition matrices into one.

    :param transitions: One [S, S] transition matrix per action, dense or sparse, whose rows sum to 1.
    :param rewards: [S, A], the expected reward of each state and action.
    :param gamma: The discount factor.
    :return: `gamma` times the probabilities, [S * A, S] with no stored zeros, where row `s * A + a` is action a in
        state s; and the rewards, [S, A] in float64.
    :raises InputError: If the shapes disagree, a row is not a probability distribution, or a reward is not finite.
    """
    if not isinstance(transitions, Iterable) or (sparse.issparse(transitions) and transitions.ndim != 3):  # type: ignore[attr-defined]
        raise InputError("transitions must hold one S x S matrix for each action, in a list or an A x S x S array.")
    matrices = [_read_transition_matrix(f"transitions[{action}]", matrix) for action, matrix in enumerate(transitions)]
    state_counts = sorted({matrix.shape[0] for matrix in matrices})
    if len(state_counts) != 1:
        raise InputError(f"transitions must hold one or more matrices of the same size, got sizes {state_counts}.")
    rewards = to_float_array("rewards", rewards)
    expected_shape = (state_counts[0], len(matrices))
    if rewards.shape != expected_shape:
        raise InputError(f"rewards must have shape (states, actions) = {expected_shape}, got {rewards.shape}.")
    if not np.isfinite(rewards).all():
        state, action = np.argwhere(~np.isfinite(rewards))[0]
        raise InputError(f"rewards[{state}, {action}] must be finite, got {rewards[state, action]}.")
    state_major_rows = np.arange(rewards.size).reshape(expected_shape[::-1]).T.ravel()
    discounted_transitions = sparse.vstack(matrices, format="csr")[state_major_rows]
    discounted_transitions.data *= gamma
    discounted_transitions.eliminate_zeros()
    return discounted_transitions, rewards


def _read_transition_matrix(name: str, value: Any) -> sparse.csr_array:
    """Validate that `value` is a row-stochastic matrix, and return a copy with renormalized rows."""
    matrix = to_square_csr(name, value)
    if (matrix.data < 0).any():
        raise InputError(f"{name} contains {matrix.data.min():g}, but a probability cannot be negative.")
    row_sums = matrix.sum(axis=1)
    invalid_rows = np.flatnonzero(~(np.abs(row_sums - 1) <= ROW_SUM_TOLERANCE))
    if len(invalid_rows):
        raise InputError(
            f"Row {invalid_rows[0]} of {name} sums to {row_sums[invalid_rows[0]]:.7g}, but probabilities must sum to "
            "1. Model a terminal state as a self-loop with probability 1 and reward 0."
        )
    matrix.data /= row_sums.repeat(np.diff(matrix.indptr))  # a long horizon would amplify any normalization error
    return matrix
