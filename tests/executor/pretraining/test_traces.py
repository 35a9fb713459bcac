"""Test the pre-training traces, and that the built-in executor reproduces them.

A *trace* holds an exact algorithm's node values after each step. A *family* is a named distribution of random graphs or
MDPs. *Channels* are independent problems on the same graph. The `executor` fixture is the built-in network that is
pre-trained on value iteration.
"""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xlvin.executor import samplers
from xlvin.executor.algorithms import VALUE_ITERATION
from xlvin.executor.exact import bellman_ford, value_iteration
from xlvin.executor.graph import RegularGraph
from xlvin.executor.pretraining.traces import make_bellman_ford_graph, sample_traces
from xlvin.executor.processor import ExactProcessor


@given(st.sampled_from(list(samplers.MDP_SAMPLERS)), st.integers(0, 1000), st.integers(1, 40))
def test_exact_processor_unroll_matches_value_iteration_trace(family, seed, state_count):
    mdp = samplers.MDP_SAMPLERS[family](np.random.default_rng(seed), state_count)
    graph = RegularGraph(*map(torch.tensor, (mdp.successors, 0.5 * mdp.probabilities, mdp.rewards[..., None])))
    expected = value_iteration(mdp.transitions, mdp.rewards, 0.5).trace
    trace = ExactProcessor().unroll(graph, torch.zeros(state_count, 1).double(), len(expected) - 1)
    np.testing.assert_allclose(trace[..., 0], expected, atol=1e-12)


@given(st.integers(0, 1000), st.integers(1, 20))
def test_bellman_ford_graph_trace_equals_negated_distances(seed, node_count):
    adjacency = samplers.sample_weighted_graph(np.random.default_rng(seed), node_count)
    expected = bellman_ford(adjacency, 0).trace
    trace = ExactProcessor().unroll(
        make_bellman_ford_graph(adjacency), torch.tensor(-expected[0, :, None]), len(expected) - 1
    )
    np.testing.assert_allclose(-trace[..., 0], expected)


@pytest.mark.parametrize("family", VALUE_ITERATION.families)
def test_builtin_executor_matches_trace_in_every_step_and_channel(executor, family):
    traces = sample_traces(
        np.random.default_rng(5), VALUE_ITERATION, family, graph_count=4, max_nodes=60, channels=4, step_count=30
    )
    latents = executor.unroll(traces.graph, executor.encode(traces.values[0]), 30)
    torch.testing.assert_close(executor.decode(latents), traces.values, rtol=0, atol=1e-10)
    assert not torch.allclose(traces.values[..., 0], traces.values[..., 1])


def test_builtin_executor_computes_exact_backups_on_arbitrary_latents(executor):
    graph = sample_traces(
        np.random.default_rng(0), VALUE_ITERATION, "stochastic", graph_count=2, max_nodes=20, channels=4, step_count=0
    ).graph
    latent = torch.randn(len(graph.rewards), executor.width).double()
    expected = ExactProcessor(4).unroll(graph, executor.decode(latent), 5)
    torch.testing.assert_close(executor.decode(executor.unroll(graph, latent, 5)), expected, rtol=0, atol=1e-9)
