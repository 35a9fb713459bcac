"""Test the baseline graph neural networks (processors) and their training loop.

`reason(graph, source).values` holds the predicted value of the best path to each node.
"""

import subprocess
import sys

import numpy as np
import pytest
import torch

from xlvin import Edges
from xlvin.comparison.processors import GAT, MPNN, PGN, DeepSets
from xlvin.comparison.training import fit
from xlvin.executor.exact import bellman_ford
from xlvin.executor.samplers import sample_clrs_graph

NODE_COUNT = 24
ADJACENCY = sample_clrs_graph(np.random.default_rng(2), NODE_COUNT)


def compute_mean_distance_error(processor):
    predicted = processor.reason(ADJACENCY, 0).values.detach().numpy()
    return np.abs(predicted - bellman_ford(ADJACENCY, 0).values).mean()


def predict_chain_values(processor, weight):
    """Return the values on the graph 0 -> 1 -> 2, whose edge weights are `weight` and `2 * weight`."""
    return processor.reason(Edges([[0, 1], [1, 2]], [weight, 2 * weight]), 0).values


@pytest.mark.parametrize("processor_class", [MPNN, GAT, PGN])
def test_fit_reduces_bellman_ford_error(processor_class):
    processor = processor_class("bellman_ford")
    initial_error = compute_mean_distance_error(processor)
    assert compute_mean_distance_error(fit(processor, steps=80, learning_rate=0.01)) < initial_error / 3


@pytest.mark.parametrize("processor_class", [MPNN, GAT, PGN, DeepSets])
def test_reason_is_permutation_equivariant(processor_class):
    processor = processor_class("minimax_path")
    permutation = np.random.default_rng(0).permutation(NODE_COUNT)
    actual = processor.reason(ADJACENCY[permutation][:, permutation], 0).values
    torch.testing.assert_close(actual, processor.reason(ADJACENCY, int(permutation[0])).values[permutation])


def test_deep_sets_values_do_not_depend_on_edge_weights():
    processor = DeepSets("bellman_ford")
    assert torch.equal(predict_chain_values(processor, 1), predict_chain_values(processor, 5))


def test_mpnn_without_biases_is_homogeneous():
    processor = MPNN("bellman_ford", biases=False)
    torch.testing.assert_close(5 * predict_chain_values(processor, 1), predict_chain_values(processor, 5))


def test_public_api_does_not_import_comparison_package():
    code = "import sys; from xlvin import *; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "xlvin.agents.algorithm" in modules  # confirms that the agents were imported
    assert "xlvin.comparison" not in modules
