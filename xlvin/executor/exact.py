"""Exact reference algorithms, with the same arguments and results as the executor's solvers.

Shapes: S states, A actions.
"""

from collections.abc import Iterable
from typing import Any

from xlvin.executor.algorithms import Algorithm, resolve_algorithm
from xlvin.executor.processor import ExactProcessor
from xlvin.executor.solvers.mdp import Solution, solve_mdp
from xlvin.executor.solvers.paths import Paths, solve_paths


def value_iteration(transitions: Iterable[Any], rewards: Any, gamma: float, *, record: bool = True) -> Solution:
    """Solve an MDP by value iteration with exact Bellman backups.

    :param transitions: One [S, S] transition matrix per action, dense or sparse, whose rows sum to 1.
    :param rewards: [S, A], the expected reward of each state and action.
    :param gamma: The discount factor, from 0 to 1.
    :param record: Whether to return `trace`, whose row t holds the optimal values for a horizon of t steps.
    :return: The optimal values, the action values and a greedy policy.
    :raises InputError: If the MDP is malformed.
    :raises ConvergenceError: If the values do not converge.
    """
    return solve_mdp(ExactProcessor(), transitions, rewards, gamma, tolerance=0, record=record)


def solve(
    algorithm: Algorithm | str, graph: Any, sources: Any = None, *, directed: bool = True, record: bool = True
) -> Paths:
    """Find the best paths in an algorithm's semiring by exact edge relaxation.

    :param algorithm: An `Algorithm`, the name of a built-in algorithm, or an import path "module:NAME".
    :param graph: The graph, in any format that `Executor.solve` accepts.
    :param sources: The source nodes, as in `Executor.solve`. None means all pairs.
    :param directed: If False, each edge can be traversed in both directions.
    :param record: Whether to return `trace`, whose row t holds the best values over paths of at most t edges.
    :return: The value and the predecessor of each node.
    :raises InputError: If an argument is invalid, or a negative cycle is reachable from a source.
    :raises ConvergenceError: If the values overflow.
    """
    processor = ExactProcessor(1, resolve_algorithm(algorithm))
    return solve_paths(processor, graph, sources, directed=directed, record=record)


def bellman_ford(adjacency: Any, source: Any, *, directed: bool = True, record: bool = True) -> Paths:
    """Find shortest paths by exact edge relaxation. Weights may be negative.

    :param adjacency: The graph, in any format that `Executor.solve` accepts.
    :param source: The source nodes, like `sources` in `Executor.solve`.
    :param directed: If False, each edge can be traversed in both directions.
    :param record: Whether to return `trace`, whose row t holds the distances over paths of at most t edges.
    :return: The distance and the predecessor of each node.
    :raises InputError: If an argument is invalid, or a negative cycle is reachable from a source.
    :raises ConvergenceError: If the distances overflow.
    """
    # On a weighted graph, undiscounted value iteration is Bellman-Ford.
    return solve("value_iteration", adjacency, source, directed=directed, record=record)
