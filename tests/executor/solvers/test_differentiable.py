"""Test `Executor.reason`, which computes best-path values differentiably in the edge weights.

The `executor` fixture is the built-in network that is pre-trained on value iteration. On a weighted graph it finds
shortest paths. `coding.zero` is the value of an unreachable node.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import copy_state_dict, matches_state_dict
from hypothesis import given
from hypothesis import strategies as st
from semiring_cases import (
    PATH_ALGORITHM_NAMES,
    SEMIRING_PRODUCTS,
    WEIGHT_CHOICES,
    assert_values_close,
    draw_multigraph,
    solve_all_pairs_with_scipy,
)

from xlvin import Edges, load_executor
from xlvin.errors import InputError
from xlvin.executor import exact, samplers


def sample_differentiable_graph(node_count, seed=0):
    """Return a random graph whose edge weights require gradients, with one extra node that is isolated."""
    matrix = samplers.sample_weighted_graph(np.random.default_rng(seed), node_count).tocoo()
    return Edges(np.array(matrix.coords), torch.tensor(matrix.data, requires_grad=True), node_count + 1)


@pytest.mark.parametrize("algorithm_name", PATH_ALGORITHM_NAMES)
@given(data=st.data())
def test_reason_values_and_offers_match_scipy(algorithm_name, data):
    allows_any_weight = algorithm_name in ("widest_path", "minimax_path")
    graph = data.draw(
        draw_multigraph([weight for weight in WEIGHT_CHOICES[algorithm_name] if weight > 0 or allows_any_weight])
    )
    executor = load_executor(algorithm_name)
    expected = solve_all_pairs_with_scipy(algorithm_name, graph)
    result = executor.reason(graph, None)
    assert_values_close(algorithm_name, result.values, expected)
    # An edge's offer is the value of the best path that ends with that edge.
    expected_offers = SEMIRING_PRODUCTS[algorithm_name](expected[:, graph.edge_index[0]], graph.edge_weight)
    assert_values_close(algorithm_name, result.offers, expected_offers)
    assert (result.reached.numpy() == (expected != executor.coding.zero)).all()
    assert not result.latent[~result.reached].any()


@pytest.mark.parametrize(
    "algorithm_name", [name for name in PATH_ALGORITHM_NAMES if name != "breadth_first"] + ["value_iteration"]
)
def test_reason_gradients_match_finite_differences(algorithm_name):
    executor = load_executor(algorithm_name)
    graph = sample_differentiable_graph(6)

    def compute_finite_outputs(weights):
        result = executor.reason(replace(graph, edge_weight=weights), 0)
        outputs = torch.cat([result.values, result.offers])
        return outputs[outputs.isfinite()]

    assert torch.autograd.gradcheck(compute_finite_outputs, graph.edge_weight, fast_mode=True)


@pytest.mark.parametrize(("algorithm_name", "sign"), [("widest_path", 1), ("minimax_path", -1)])
def test_bottleneck_edge_has_gradient_one_when_it_has_the_best_weight_in_the_graph(algorithm_name, sign):
    """The finite substitute for the source's infinite value must not tie with the edge and take its gradient."""
    weights = torch.tensor([sign, 2.0 * sign], requires_grad=True)
    load_executor(algorithm_name).reason(Edges([[0, 0], [1, 2]], weights), 0).values[2].backward()
    torch.testing.assert_close(weights.grad, torch.tensor([0.0, 1]))


@pytest.mark.parametrize("algorithm_name", [*PATH_ALGORITHM_NAMES, "value_iteration"])
def test_float32_executor_matches_float64_values(algorithm_name):
    for graph in (sample_differentiable_graph(20), [[0, 1, 0], [1, 0, 1], [0, 1, 0]]):
        actual = load_executor(algorithm_name).float().reason(graph, 0).values
        expected = load_executor(algorithm_name).reason(graph, 0).values
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_large_weight_does_not_change_other_distances(executor):
    values = executor.reason(Edges([[0, 1, 0, 0], [1, 2, 2, 3]], [1, 2, 1e18, 1e18]), 0).values
    np.testing.assert_allclose(values, [0, 1, 3, 1e18])


def test_reason_rejects_too_many_messages_for_backpropagation(executor):
    with pytest.raises(InputError, match="messages for backpropagation"):
        executor.reason(sample_differentiable_graph(20), 0, steps=10**7)


def test_gradient_flows_through_one_of_two_tied_paths():
    weights = torch.ones(4, requires_grad=True)
    load_executor("bellman_ford").reason(Edges([[0, 0, 1, 2], [1, 2, 3, 3]], weights), 0).values[3].backward()
    torch.testing.assert_close(weights.grad, torch.tensor([1.0, 0, 1, 0]))


def test_each_channel_matches_exact_trace_at_given_step_count(executor):
    """A channel is one column of the edge weights. Row t of a trace holds the exact distances after t steps."""
    graph = sample_differentiable_graph(30)
    weights = torch.rand(len(graph.edge_weight), 3).double()
    traces = [exact.bellman_ford(replace(graph, edge_weight=channel), 0).trace for channel in weights.T]
    for steps, trace_index in ((None, -1), (2, 2), (0, 0)):
        values = executor.reason(replace(graph, edge_weight=weights), 0, steps=steps).values
        np.testing.assert_allclose(values.T, [trace[trace_index] for trace in traces], atol=1e-12)


def test_enclosing_float32_model_trains_and_executor_stays_frozen():
    model = torch.nn.ModuleDict({"cost": torch.nn.Linear(1, 1), "executor": load_executor("bellman_ford")}).float()
    initial_weights = copy_state_dict(model.executor)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(20):
        optimizer.zero_grad()
        distance = model.executor.reason(Edges([[0, 1], [1, 2]], model.cost(torch.ones(2, 1))), 0).values[2]
        (distance - 6).square().backward()
        optimizer.step()
    assert (distance.item(), distance.dtype) == (pytest.approx(6, abs=0.01), torch.float32)
    assert matches_state_dict(model.executor, initial_weights)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Edges([[0, 1], [1, 0]], [1, -2]), "negative cycle"),
        (Edges([[0], [1]], [np.inf]), "Remove that edge"),
        (Edges([[0], [1]], [[1, 2]]), "weights per edge must be .*, got 2"),
        (Edges([[0], [1]], [1], 10**7 * 3), "above the limit"),
    ],
)
def test_reason_rejects_invalid_graph(graph, message):
    with pytest.raises(InputError, match=message):
        load_executor("bellman_ford").reason(graph, 0)
