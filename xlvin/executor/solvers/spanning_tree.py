"""Compute minimum spanning trees from all-pairs minimax path values.

The minimax value of two nodes is the minimum, over the paths between them, of the largest edge weight on the path.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from xlvin.errors import InputError
from xlvin.executor.edges import read_edges, read_sources
from xlvin.executor.matrices import MAX_VALUE_COUNT
from xlvin.executor.processor import Processor
from xlvin.executor.scoring import compute_edge_scores
from xlvin.executor.solvers.paths import find_best_paths
from xlvin.threads import limit_to_one_thread
from xlvin.validation import validate_int


@limit_to_one_thread
def compute_minimum_spanning_tree(processor: Processor, graph: Any) -> sparse.csr_array:
    """Select each edge whose endpoints are not connected by a path of lower-weight edges (the cycle property).

    :param processor: The network or exact algorithm that computes `minimax_path` values.
    :param graph: A graph in any format that `Executor.solve` accepts. It is treated as undirected.
    :return: An adjacency matrix that holds the weights of the selected edges.
    :raises InputError: If the graph is malformed, has more than 10,000 nodes, or has several weights per edge.
    """
    edges = read_edges(graph)
    validate_int("The node count for minimum_spanning_tree", edges.node_count, maximum=math.isqrt(MAX_VALUE_COUNT))
    if edges.weights.shape[1] != 1:
        raise InputError(
            "minimum_spanning_tree requires one weight per edge, got edge_weight of shape "
            f"{tuple(edges.weights.shape)}."
        )
    edges = replace(edges, weights=edges.weights.detach().to("cpu", torch.float64))
    # Drop the edges whose weight marks them as absent.
    edges = edges[compute_edge_scores(processor.coding, edges.weights).numpy()[:, 0] > -np.inf]
    # Distinct ranks break ties. With equal weights, every edge of a tied cycle would be selected.
    ranks = edges.weights.argsort(dim=0, stable=True).argsort(0).double()
    source_mask = read_sources(None, edges)  # all pairs
    minimax_ranks = find_best_paths(processor, replace(edges, weights=ranks).make_undirected(), source_mask).values
    sender_queries = source_mask.argmax(0)[edges.senders]
    tree_edges = edges[minimax_ranks[sender_queries, edges.receivers] > ranks.numpy()[:, 0] - 0.5]
    return sparse.csr_array(
        (tree_edges.weights.numpy()[:, 0], (tree_edges.senders, tree_edges.receivers)), (edges.node_count,) * 2
    )
