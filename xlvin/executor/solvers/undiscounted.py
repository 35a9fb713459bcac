"""Select a policy at gamma = 1, where a greedy action can cycle forever without attaining its value.

Shapes: S states, A actions.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from xlvin.executor.matrices import find_row_entries

MAX_EDGE_COST = 1e100  # keeps path lengths finite for subnormal probabilities


def select_terminating_policy(
    transitions: sparse.csr_array, rewards: np.ndarray, action_values: np.ndarray, scales: np.ndarray, tolerance: float
) -> tuple[np.ndarray, bool]:
    """Break ties between greedy actions so that each state reaches a closed set of states with no reward and value 0.

    :param transitions: [S * A, S], the probabilities, with no stored zeros. Row `s * A + a` is action a in state s.
    :param rewards: [S, A], the expected reward of each state and action.
    :param action_values: [S, A], the converged Q-values.
    :param scales: [S], the magnitude of each state's value that `tolerance` is relative to.
    :param tolerance: The relative difference up to which two action values are tied.
    :return: The policy, [S], and whether it reaches such a set from every state. A state that cannot reach one gets
        the argmax action.
    """
    state_count, action_count = rewards.shape
    values = action_values.max(1)
    policy = action_values.argmax(1)
    regrets = (values[:, None] - action_values).ravel()
    tie_margins = (
        tolerance * np.maximum(scales.repeat(action_count), transitions @ scales) + tolerance * np.abs(rewards).ravel()
    )
    is_zero_valued = np.abs(values) <= tolerance * scales
    is_closed = _find_closed_actions(transitions, (rewards == 0) & is_zero_valued[:, None])
    is_terminal = is_closed.any(1)
    if not is_terminal.any():
        return policy, False

    # Search backwards from the terminal states in a bipartite graph: nodes 0 to S - 1 are states, and the rest are
    # actions. The costs prefer probable transitions and small regrets, which keeps episodes short and near optimal.
    tied_rows = np.flatnonzero(regrets <= tie_margins)
    regret_costs = 1 + 1e3 * regrets[tied_rows] / tie_margins[tied_rows].clip(min=np.finfo(float).smallest_subnormal)
    tied_positions, entry_indices = find_row_entries(transitions, tied_rows)
    senders = np.append(transitions.indices[entry_indices], state_count + np.arange(len(tied_rows)))
    receivers = np.append(state_count + tied_positions, tied_rows // action_count)
    costs = np.append(1 / transitions.data[entry_indices].clip(min=1 / MAX_EDGE_COST), regret_costs)
    graph = sparse.csr_array(
        (costs, (senders.astype(np.int32), receivers.astype(np.int32))), (state_count + len(tied_rows),) * 2
    )
    _, predecessors, _ = csgraph.dijkstra(
        graph, indices=np.flatnonzero(is_terminal), min_only=True, return_predecessors=True
    )
    has_path = predecessors[:state_count] >= 0
    policy[has_path] = tied_rows[predecessors[:state_count][has_path] - state_count] % action_count
    policy[is_terminal] = is_closed.argmax(1)[is_terminal]
    return policy, bool((has_path | is_terminal).all())


def _find_closed_actions(transitions: sparse.csr_array, is_allowed: np.ndarray) -> np.ndarray:
    """Return the largest subset of `is_allowed`, [S, A], that leads only to states with an action in that subset."""
    incoming = transitions.T.tocsr()
    is_closed = is_allowed.copy()
    removed_states = np.flatnonzero(~is_closed.any(1))
    while len(removed_states):
        _, entry_indices = find_row_entries(incoming, removed_states)
        states, actions = np.divmod(incoming.indices[entry_indices], is_closed.shape[1])
        affected_states = np.unique(states[is_closed[states, actions]])
        is_closed[states, actions] = False
        removed_states = affected_states[~is_closed[affected_states].any(1)]
    return is_closed
