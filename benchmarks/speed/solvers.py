"""The time of the executors' solver methods, compared with exact solvers."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph

from benchmarks.harness import Measurements
from benchmarks.speed.timing import Comparison, serialize_timings, time_comparison
from xlvin import Edges, load_executor
from xlvin.executor import samplers
from xlvin.executor.algorithms import BELLMAN_FORD
from xlvin.executor.processor import ExactProcessor, Processor
from xlvin.executor.solvers.differentiable import solve_differentiably

SEED = 10
GAMMA = 0.95


def time_solvers() -> Measurements:
    """Time `solve_mdp`, `solve`, `minimum_spanning_tree` and `reason`. Return the serialized timings."""
    return serialize_timings(map(time_comparison, _generate_comparisons()))


def _generate_comparisons() -> Iterator[Comparison]:
    """Yield the comparisons one at a time, so that each graph is built only when it is timed."""
    yield _make_mdp_comparison(50)
    yield _make_mdp_comparison(10_000)
    yield _make_shortest_path_comparison(50, source=0)
    yield _make_shortest_path_comparison(50_000, source=0)
    yield _make_shortest_path_comparison(500, source=None)
    yield _make_spanning_tree_comparison(500)
    yield _make_gradient_comparison(50)
    yield _make_gradient_comparison(20_000)


def _sample_graph(node_count: int) -> sparse.csr_array:
    """Return a random weighted graph, which is the same on every call with `node_count`."""
    return samplers.sample_weighted_graph(np.random.default_rng(SEED), node_count)


def _make_mdp_comparison(state_count: int) -> Comparison:
    """Compare `solve_mdp` with the same number of value iteration sweeps on scipy's sparse matrices."""
    mdp = samplers.sample_stochastic_mdp(np.random.default_rng(SEED), state_count)
    transitions = mdp.transitions
    solve_with_executor = partial(load_executor().solve_mdp, transitions, mdp.rewards, GAMMA)
    sweep_count = solve_with_executor().steps

    def solve_with_scipy() -> None:
        stacked_transitions = sparse.vstack(transitions, format="csr")
        rewards = mdp.rewards.T.copy()
        values = np.zeros(state_count)
        for _ in range(sweep_count):
            values = (rewards + GAMMA * (stacked_transitions @ values).reshape(-1, state_count)).max(0)

    name = f"`solve_mdp`, {state_count:,} states"
    return Comparison(name, solve_with_executor, "Value iteration in scipy, equal sweeps", solve_with_scipy)


def _make_shortest_path_comparison(node_count: int, source: int | None) -> Comparison:
    """Compare `solve` with scipy's Dijkstra from the node `source`, or from all nodes if it is None."""
    graph = _sample_graph(node_count)
    return Comparison(
        f"`solve`, {'all pairs' if source is None else 'single source'}, {node_count:,} nodes",
        partial(load_executor("bellman_ford").solve, graph, source),
        "scipy's `dijkstra`",
        partial(csgraph.dijkstra, graph, indices=source, return_predecessors=True),
    )


def _make_spanning_tree_comparison(node_count: int) -> Comparison:
    """Compare the executor's `minimum_spanning_tree` with scipy's."""
    graph = _sample_graph(node_count)
    return Comparison(
        f"`minimum_spanning_tree`, {node_count:,} nodes",
        partial(load_executor("minimax_path").minimum_spanning_tree, graph),
        "scipy's `minimum_spanning_tree`",
        partial(csgraph.minimum_spanning_tree, graph),
    )


def _make_gradient_comparison(node_count: int) -> Comparison:
    """Time a forward and backward pass of differentiable shortest paths: the executor against exact backups.

    Both call `solve_differentiably`, which implements the executor's `reason` method.
    """
    matrix = _sample_graph(node_count).tocoo()
    graph = Edges(np.array(matrix.coords), torch.tensor(matrix.data, requires_grad=True), node_count)

    def run_forward_and_backward(processor: Processor) -> None:
        output = solve_differentiably(processor, graph, int(matrix.row[0]))
        output.values[output.reached].sum().backward()

    return Comparison(
        f"`reason`, forward and backward, {node_count:,} nodes",
        partial(run_forward_and_backward, load_executor("bellman_ford")),
        "Exact backups",
        partial(run_forward_and_backward, ExactProcessor(1, BELLMAN_FORD)),
    )
