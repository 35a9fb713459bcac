"""The accuracy and speed of the pretrained value iteration executor on problems larger than its training graphs."""

import time

import numpy as np

from benchmarks.harness import Measurements, Results
from benchmarks.tables import Table
from xlvin import load_executor
from xlvin.executor import samplers
from xlvin.executor.algorithms import VALUE_ITERATION
from xlvin.executor.exact import value_iteration
from xlvin.executor.pretraining.accuracy import EVALUATION_GAMMA, compute_mdp_accuracy, measure_accuracy

STATE_COUNT = 5000
REWARD_SCALES = (1e-6, 1.0, 1e6)
SEED = 2027


def evaluate_on_mdp(family: str) -> Measurements:
    """Solve one random MDP of `STATE_COUNT` states with the executor and with exact value iteration.

    :param family: The name of the MDP distribution.
    :return: `is_in_training_set`, whether pre-training used smaller MDPs of this family; the worst `action_accuracy`
        and `relative_error` over `REWARD_SCALES`; and the CPU times `executor_seconds` and `exact_seconds`.
    """
    executor = load_executor()
    mdp = samplers.MDP_SAMPLERS[family](np.random.default_rng(SEED), STATE_COUNT)
    accuracies = [compute_mdp_accuracy(executor, mdp.transitions, scale * mdp.rewards) for scale in REWARD_SCALES]
    start_time = time.process_time()
    executor.solve_mdp(mdp.transitions, mdp.rewards, EVALUATION_GAMMA)
    executor_end_time = time.process_time()
    value_iteration(mdp.transitions, mdp.rewards, EVALUATION_GAMMA, record=False)
    exact_end_time = time.process_time()
    return {
        "is_in_training_set": family in executor.recipe["families"],
        "action_accuracy": min(accuracy.optimal_fraction for accuracy in accuracies),
        "relative_error": max(accuracy.value_error for accuracy in accuracies),
        "executor_seconds": executor_end_time - start_time,
        "exact_seconds": exact_end_time - executor_end_time,
    }


def evaluate_on_shortest_paths(node_count: int, graph_count: int) -> Measurements:
    """Solve random shortest-path problems with the executor and with the exact algorithm.

    :param node_count: The size of each graph.
    :param graph_count: The number of graphs.
    :return: The mean `predecessor_accuracy` and the maximum `relative_error` over the graphs.
    """
    accuracy = measure_accuracy(load_executor(), VALUE_ITERATION, "weighted_graph", node_count, graph_count, SEED)
    if accuracy is None:
        raise RuntimeError(f"The executor did not converge on a graph with node_count={node_count}.")
    return {"predecessor_accuracy": accuracy.optimal_fraction, "relative_error": accuracy.value_error}


def build_mdp_table(results: Results) -> Table:
    """Return the accuracy and the time of the executor on each MDP family."""
    table: Table = [
        (
            "MDP family",
            "Family used in pre-training",
            "Optimal actions",
            "Relative value error",
            "Executor time (s)",
            "Exact solver time (s)",
        )
    ]
    for row in results.select_rows("mdp-accuracy"):
        table.append(
            (
                row["job"]["family"],
                "yes" if row["is_in_training_set"] else "no",
                f"{100 * row['action_accuracy']:.4g}%",
                f"{row['relative_error']:.0e}",
                _format_seconds(row["executor_seconds"]),
                _format_seconds(row["exact_seconds"]),
            )
        )
    return table


def build_shortest_path_table(results: Results) -> Table:
    """Return the accuracy of the executor on shortest paths at each graph size."""
    table: Table = [("Nodes", "Graphs", "Correct predecessors", "Relative distance error, at most")]
    for row in results.select_rows("path-accuracy"):
        table.append(
            (
                f"{row['job']['node_count']:,}",
                f"{row['job']['graph_count']}",
                f"{100 * row['predecessor_accuracy']:.4g}%",
                f"{row['relative_error']:.0e}",
            )
        )
    return table


def _format_seconds(seconds: float) -> str:
    """Format a duration with two decimals if it is below 0.1 s, and otherwise with one."""
    return f"{seconds:.2f}" if seconds < 0.1 else f"{seconds:.1f}"
