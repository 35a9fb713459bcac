"""Measure how closely an executor matches its exact algorithm.

An *executor* is a message-passing network that is trained to imitate one step of a dynamic program. Shapes: N nodes, S
states, A actions.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from xlvin.errors import ConvergenceError
from xlvin.executor import exact, samplers
from xlvin.executor.algorithms import Algorithm
from xlvin.executor.edges import EdgeList, read_edges
from xlvin.executor.network import Executor
from xlvin.executor.solvers.paths import NegativeCycleError, Paths

EVALUATION_GAMMA = 0.99
OPTIMALITY_TOLERANCE = 1e-9  # relative to a node's optimal value; a decision within it counts as optimal


@dataclass(frozen=True)
class Accuracy:
    """The agreement between an executor's solution and the exact solution.

    :param optimal_fraction: The fraction of nodes whose greedy action or predecessor is optimal.
    :param value_error: The maximum absolute error of the values, divided by the maximum absolute exact value.
    """

    optimal_fraction: float
    value_error: float


def measure_accuracy(
    executor: Executor, algorithm: Algorithm, family: str, node_count: int, graph_count: int = 1, seed: int = 0
) -> Accuracy | None:
    """Evaluate an executor on random problems. Path problems use node 0 as their source.

    :param executor: The executor to evaluate.
    :param algorithm: The algorithm that supplies the problems and their exact solutions.
    :param family: The distribution of the problems: a key of `algorithm.families`.
    :param node_count: The size of each problem.
    :param graph_count: The number of problems.
    :param seed: The seed for sampling the problems.
    :return: The mean optimal fraction and the maximum value error, or None if any problem fails to converge.
    """
    rng = np.random.default_rng([seed, node_count])
    accuracies = []
    for _ in range(graph_count):
        problem = algorithm.families[family](rng, node_count)
        try:
            if isinstance(problem, samplers.MDP):
                accuracies.append(compute_mdp_accuracy(executor, problem.transitions, problem.rewards))
            else:
                source_mask = np.arange(read_edges(problem, algorithm.weighted).node_count) == 0
                paths = executor.solve(problem, source_mask)
                accuracies.append(compute_path_accuracy(algorithm, problem, source_mask, paths))
        except ConvergenceError, NegativeCycleError:
            return None
    return Accuracy(
        optimal_fraction=float(np.mean([accuracy.optimal_fraction for accuracy in accuracies])),
        value_error=max(accuracy.value_error for accuracy in accuracies),
    )


def compute_mdp_accuracy(executor: Executor, transitions: list[Any], rewards: np.ndarray) -> Accuracy:
    """Compare an executor with exact value iteration on one MDP, at the discount factor `EVALUATION_GAMMA`.

    :param executor: An executor of value iteration.
    :param transitions: One [S, S] transition matrix per action.
    :param rewards: [S, A], the expected reward of each state and action.
    :raises ConvergenceError: If the executor's values do not converge.
    """
    solution = executor.solve_mdp(transitions, rewards, EVALUATION_GAMMA)
    exact_action_values = exact.value_iteration(transitions, rewards, EVALUATION_GAMMA, record=False).action_values
    exact_values = exact_action_values.max(1)
    regrets = exact_values - exact_action_values[np.arange(len(exact_values)), solution.policy]
    return _compute_accuracy(regrets <= OPTIMALITY_TOLERANCE * np.abs(exact_values), solution.values, exact_values)


def compute_path_accuracy(algorithm: Algorithm, graph: Any, sources: np.ndarray, predicted: Paths) -> Accuracy:
    """Compare the result of one query with the exact algorithm. Any predecessor on a best path counts as optimal.

    :param algorithm: The algorithm that gives the exact solution.
    :param graph: The graph, in any format that `Executor.solve` accepts.
    :param sources: [N], a boolean mask of the source nodes.
    :param predicted: The values and predecessors to evaluate.
    """
    expected = exact.solve(algorithm, graph, sources, record=False)
    edges = read_edges(graph, algorithm.weighted)
    predecessor_edges = edges[predicted.predecessors[edges.receivers] == edges.senders]
    is_optimal = (predicted.predecessors < 0) & (expected.predecessors < 0)
    is_optimal[_find_optimal_receivers(algorithm, predecessor_edges, expected)] = True
    is_finite = np.isfinite(expected.values)
    return _compute_accuracy(is_optimal, predicted.values[is_finite], expected.values[is_finite])


def _find_optimal_receivers(algorithm: Algorithm, edges: EdgeList, expected: Paths) -> np.ndarray:
    """Return the receiver of each edge in `edges` that is the last edge of a best path."""
    coding = algorithm.coding  # converts path values and edge weights to scores, on which higher is better
    exact_scores = coding.to_scores(torch.from_numpy(expected.values))
    edge_scores = coding.to_scores(edges.weights[:, 0].double())
    candidate_scores = algorithm.multiply_scores(exact_scores[edges.senders], edge_scores)
    is_optimal = candidate_scores.isclose(exact_scores[edges.receivers], rtol=OPTIMALITY_TOLERANCE, atol=0).numpy()
    return edges.receivers[is_optimal & (expected.predecessors[edges.receivers] >= 0)]


def _compute_accuracy(is_optimal: np.ndarray, values: np.ndarray, exact_values: np.ndarray) -> Accuracy:
    value_error = np.abs(values - exact_values).max(initial=0) / (np.abs(exact_values).max(initial=0) or 1)
    return Accuracy(float(is_optimal.mean()), float(value_error))
