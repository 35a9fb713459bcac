"""Test the graph and source formats that `Executor.solve` accepts, and its errors for invalid ones.

The `executor` fixture is the built-in network that is pre-trained on value iteration. On a weighted graph it finds
shortest paths.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import sparse

from xlvin import Edges, load_executor
from xlvin.errors import InputError

CHAIN_EDGE_INDEX = [[0, 1], [1, 2]]  # 0 -> 1 -> 2


@pytest.mark.parametrize(
    "graph",
    [
        Edges(CHAIN_EDGE_INDEX, [2, 3]),
        Edges(torch.tensor(CHAIN_EDGE_INDEX, dtype=torch.int32), torch.tensor([2.0, 3.0], requires_grad=True)),
        SimpleNamespace(
            edge_index=torch.tensor(CHAIN_EDGE_INDEX), edge_weight=None, edge_attr=torch.tensor([[2], [3]]), batch=None
        ),
        sparse.coo_matrix(([2, 3], CHAIN_EDGE_INDEX), (3, 3)),
        torch.tensor([[0, 2.0, 0], [0, 0, 3], [0, 0, 0]]),
    ],
)
def test_solve_accepts_every_graph_format(executor, graph):
    np.testing.assert_allclose(executor.solve(graph, torch.tensor(0)).values, [0, 2, 5])
    np.testing.assert_allclose(executor.solve(graph, [2], directed=False).values, [[5, 3, 0]])


def test_only_breadth_first_accepts_missing_edge_weights(executor):
    np.testing.assert_allclose(load_executor("breadth_first").solve(Edges(CHAIN_EDGE_INDEX), 0).values, [0, 1, 2])
    with pytest.raises(InputError, match="no edge_weight"):
        executor.solve(Edges(CHAIN_EDGE_INDEX), 0)


@pytest.mark.parametrize(
    ("graph", "sources", "message"),
    [
        (torch.tensor(CHAIN_EDGE_INDEX), 0, "Pass xlvin.Edges"),
        (Edges([[0, 1], [1, 2], [2, 0]], [1, 1, 1]), 0, r"shape \(3, 2\)"),
        (Edges([[0.0], [1.0]], [1]), 0, "only integers"),
        (Edges([[0], [-1]], [1]), 0, "edge_index must be .*, got -1"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1], num_nodes=2), 0, "edge_index must be .*, got 2"),
        (Edges(CHAIN_EDGE_INDEX, [1]), 0, "for 2 edges"),
        (Edges(CHAIN_EDGE_INDEX, [[1, 1], [1, 1]]), 0, "one weight per edge"),
        (Edges(CHAIN_EDGE_INDEX, [1, np.nan]), 0, "weight nan"),
        (Edges(CHAIN_EDGE_INDEX, [1, -np.inf]), 0, "weight -inf"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1], batch=[0, 0, 1]), 0, "Edge 1 connects two graphs"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1], batch=[0, 0, 0, 2]), 0, "no gap"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1], batch=[0, 0, 0, 1]), [0, 3], "within its graph must be .*, got 3"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1], batch=[0, 0, 0, 1]), [0], "each of the 2 graphs"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1]), [True, False], "mask of shape"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1]), [[0]], "a node or a list"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1], num_nodes=10**12), 0, "num_nodes"),
        (Edges(CHAIN_EDGE_INDEX, [1, 1], num_nodes=10**6), None, "above the limit"),
    ],
)
def test_solve_rejects_invalid_graph_or_sources(executor, graph, sources, message):
    with pytest.raises(InputError, match=message):
        executor.solve(graph, sources)


def test_most_reliable_path_rejects_negative_weight():
    with pytest.raises(InputError, match=r"weight -0\.5"):
        load_executor("most_reliable_path").solve([[0, -0.5], [0, 0]], 0)


def test_list_of_node_counts_raises_input_error():
    graph = Edges([[0], [1]], [1.0], num_nodes=[3, 2], batch=[0, 0, 0, 1, 1])
    with pytest.raises(InputError, match=r"num_nodes must be an integer .* got \[3, 2\]"):
        load_executor("bellman_ford").solve(graph, 0)
