"""Random MDPs and graphs for pre-training and evaluation.

Each sampler takes a numpy random generator, `rng`, and the number of states or nodes. The graph samplers return an
[N, N] adjacency matrix of edge weights. Shapes: N nodes, S states, A actions, O outcomes per action.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

ACTION_COUNT = 4
OUTCOMES_PER_ACTION = 3  # in a stochastic MDP


@dataclass(frozen=True)
class MDP:
    """A Markov decision process in which every action has O outcomes.

    :param successors: [S, A, O], the next state of each outcome.
    :param probabilities: [S, A, O], the probability of each outcome.
    :param rewards: [S, A], the expected reward of each action.
    """

    successors: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray

    @property
    def transitions(self) -> list[sparse.csr_array]:
        """One [S, S] transition matrix per action, the format that `Executor.solve_mdp` accepts."""
        state_count, action_count, outcome_count = self.successors.shape
        rows = np.arange(state_count).repeat(outcome_count)
        return [
            sparse.csr_array(
                (self.probabilities[:, action].ravel(), (rows, self.successors[:, action].ravel())),
                (state_count, state_count),
            )
            for action in range(action_count)
        ]


def sample_deterministic_mdp(rng: np.random.Generator, state_count: int) -> MDP:
    """Return an MDP in which each action leads to one random state and has a standard normal reward."""
    successors = rng.integers(state_count, size=(state_count, ACTION_COUNT))
    return _make_deterministic_mdp(successors, rng.normal(size=(state_count, ACTION_COUNT)))


def sample_stochastic_mdp(rng: np.random.Generator, state_count: int) -> MDP:
    """Return an MDP in which each action leads to 3 random states, with Dirichlet-distributed probabilities."""
    successors = rng.integers(state_count, size=(state_count, ACTION_COUNT, OUTCOMES_PER_ACTION))
    probabilities = rng.dirichlet(np.ones(OUTCOMES_PER_ACTION), size=(state_count, ACTION_COUNT))
    return MDP(successors, probabilities, rng.normal(size=(state_count, ACTION_COUNT)))


def sample_tree_mdp(rng: np.random.Generator, state_count: int) -> MDP:
    """Return a search tree rooted at state 0. An action with no child state is a self-loop with reward 0."""
    states = np.arange(state_count)[:, None]
    children = states * ACTION_COUNT + 1 + np.arange(ACTION_COUNT)
    has_child = children < state_count
    return _make_deterministic_mdp(np.where(has_child, children, states), has_child * rng.normal(size=children.shape))


def sample_grid_mdp(rng: np.random.Generator, state_count: int) -> MDP:
    """Return a nearly square grid world with 20% obstacles, a negative reward per move, and one absorbing goal."""
    states = np.arange(state_count)[:, None]
    side_length = int(np.ceil(np.sqrt(state_count)))
    next_columns = states % side_length + np.array([0, 0, -1, 1])
    next_states = states + np.array([-side_length, side_length, -1, 1])
    is_free = rng.random(state_count) > 0.2
    is_in_bounds = (next_columns >= 0) & (next_columns < side_length) & (next_states >= 0) & (next_states < state_count)
    can_move = is_in_bounds & is_free[next_states.clip(0, state_count - 1)]
    goal = rng.choice(state_count, p=(is_free + 1e-9) / (is_free + 1e-9).sum())
    is_nonterminal = states != goal
    rewards = is_nonterminal * -rng.uniform(0.5, 1.5, size=next_states.shape)
    return _make_deterministic_mdp(np.where(can_move & is_nonterminal, next_states, states), rewards)


def sample_chain_mdp(rng: np.random.Generator, state_count: int) -> MDP:
    """Return a chain with noisy left and right actions and one rewarding state, so values decay geometrically."""
    states = np.arange(state_count)[:, None, None]
    successors = (states + np.array([[-1, 1], [1, -1]])).clip(0, state_count - 1)
    slip_probability = rng.uniform(0, 0.2)
    probabilities = np.broadcast_to([1 - slip_probability, slip_probability], successors.shape).copy()
    rewards = np.zeros((state_count, 2))
    rewards[rng.integers(state_count)] = 1
    return MDP(successors, probabilities, rewards)


def sample_weighted_graph(rng: np.random.Generator, node_count: int) -> sparse.csr_array:
    """Return a directed graph with a mean out-degree of 2 to 6 and weights in (0, 1]. It may be disconnected."""
    edge_count = min(int(node_count * rng.uniform(2, 6)), node_count * node_count)
    edge_index = np.divmod(rng.choice(node_count * node_count, size=edge_count, replace=False), node_count)
    return sparse.csr_array((1 - rng.random(edge_count), edge_index), (node_count, node_count))


def sample_clrs_graph(rng: np.random.Generator, node_count: int) -> sparse.csr_array:
    """Return an undirected graph with edge probability 0.25, as in the CLRS benchmark (Veličković et al., 2022)."""
    is_directed_edge = rng.random((node_count, node_count)) < 0.5
    directed_weights = rng.random((node_count, node_count))
    weights = np.sqrt(directed_weights * directed_weights.T + 0.001)
    return sparse.csr_array((is_directed_edge & is_directed_edge.T) * weights)


def sample_signed_graph(rng: np.random.Generator, node_count: int) -> sparse.csr_array:
    """Return a graph like `sample_weighted_graph`, with weights of both signs and of varied magnitudes."""
    graph = sample_weighted_graph(rng, node_count)
    graph.data = rng.normal(rng.normal(), 1, graph.nnz) * graph.data
    return graph


def _make_deterministic_mdp(successors: np.ndarray, rewards: np.ndarray) -> MDP:
    return MDP(successors[..., None], np.ones((*successors.shape, 1)), rewards)


MDP_SAMPLERS: dict[str, Callable[[np.random.Generator, int], MDP]] = {
    "deterministic": sample_deterministic_mdp,
    "stochastic": sample_stochastic_mdp,
    "tree": sample_tree_mdp,
    "grid": sample_grid_mdp,
    "chain": sample_chain_mdp,
}
