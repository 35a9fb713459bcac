"""Test value iteration that backs up only the nodes whose successors changed.

The `executor` fixture is the built-in network that is pre-trained on value iteration. `ExactProcessor` computes exact
Bellman backups. The `weights` of a `RegularGraph` are the discount factor times the transition probabilities.
"""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from xlvin.executor.graph import RegularGraph
from xlvin.executor.processor import ExactProcessor
from xlvin.executor.solvers import convergence
from xlvin.executor.solvers.convergence import ConvergenceMonitor


@given(st.integers(1, 30), st.integers(1, 3), st.integers(0, 99), st.floats(-50, 50))
def test_final_values_match_synchronous_value_iteration(executor, node_count, outcome_count, seed, initial_value):
    rng = np.random.default_rng(seed)
    shape = (node_count, 3, outcome_count)
    weights = 0.8 * rng.dirichlet(np.ones(outcome_count), shape[:2]) * (rng.random(shape) < 0.8)
    successors = rng.integers(node_count, size=shape)
    rewards = rng.normal(size=(node_count, 3, 1))
    graph = RegularGraph(*map(torch.tensor, (successors, weights, rewards)))
    expected_values = ExactProcessor().unroll(graph, torch.zeros(node_count, 1).double(), 120)[-1]
    expected_action_values = ExactProcessor().compute_messages(graph, expected_values)
    monitor = ConvergenceMonitor(executor, graph, initial_value)
    *_, values = monitor.iterate_values(absolute_tolerance=1e-8, relative_tolerance=0)
    np.testing.assert_allclose(values, expected_values[:, 0], atol=1e-6)
    np.testing.assert_allclose(monitor.compute_action_values(), expected_action_values[..., 0], atol=1e-6)


def test_backup_count_is_linear_in_chain_length(executor, monkeypatch):
    chunk_sizes = []
    gather_neighbors = RegularGraph.gather_neighbors

    def record_chunk_size(chunk, node_features):
        chunk_sizes.append(len(chunk.rewards))
        return gather_neighbors(chunk, node_features)

    monkeypatch.setattr(convergence, "OUTCOME_CHUNK_SIZE", 64)
    monkeypatch.setattr(RegularGraph, "gather_neighbors", record_chunk_size)
    node_count = 500
    nodes = torch.arange(node_count)[:, None, None]
    # Each node leads to the previous one. Node 0 is terminal and has the only reward.
    graph = RegularGraph(successors=(nodes - 1).clamp(0), weights=(nodes > 0).double(), rewards=(nodes == 0).double())
    *_, values = ConvergenceMonitor(executor, graph, 0.0).iterate_values(absolute_tolerance=1e-6, relative_tolerance=0)
    np.testing.assert_allclose(values, 1, 1e-5)
    assert sum(chunk_sizes) < 2 * node_count
    assert max(chunk_sizes) == 64
