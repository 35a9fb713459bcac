"""Validate the graphs and source nodes that users pass to the path algorithms, and convert them to one format.

Shapes: N nodes, E edges, Q queries (each a search from its own sources), C channels (independent problems on the same
graph).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csgraph
from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor.matrices import MAX_VALUE_COUNT, to_float_array, to_square_csr
from xlvin.validation import validate_bool, validate_int


@dataclass(frozen=True)
class Edges:
    """A graph, or a batch of graphs of any sizes, with PyTorch Geometric's attribute names and conventions.

    :param edge_index: [2, E] integers. Each edge leads from the node in row 0 to the node in row 1.
    :param edge_weight: [E], or [E, C] for `Executor.reason`. An unweighted algorithm ignores the weights.
    :param num_nodes: The node count. The default is the length of `batch`, or else the highest node index plus 1.
    :param batch: [N] integers in ascending order: the index of the graph that each node belongs to.
    """

    edge_index: Any
    edge_weight: Any = None
    num_nodes: int | None = None
    batch: Any = None


@dataclass(frozen=True)
class EdgeList:
    """A validated graph or batch of graphs. `edges[index]` selects edges by a mask or by indices.

    :param senders: [E], the node at which each edge starts.
    :param receivers: [E], the node at which each edge ends.
    :param weights: [E, C], with the device and the autograd history of the user's weights.
    :param node_count: The total number of nodes.
    :param graph_sizes: The node count of each graph in a batch, or None for a single graph.
    """

    senders: np.ndarray
    receivers: np.ndarray
    weights: Tensor
    node_count: int
    graph_sizes: np.ndarray | None = None

    def __getitem__(self, index: np.ndarray) -> EdgeList:
        return replace(self, senders=self.senders[index], receivers=self.receivers[index], weights=self.weights[index])

    def make_undirected(self) -> EdgeList:
        """Return a copy with the reverse of every edge appended."""
        return replace(
            self,
            senders=np.append(self.senders, self.receivers),
            receivers=np.append(self.receivers, self.senders),
            weights=self.weights.repeat(2, 1),
        )


def compute_disjoint_union(graphs: Sequence[EdgeList]) -> EdgeList:
    """Return `graphs` as one batch, in which each graph's node indices follow those of the previous graph."""
    graph_sizes = np.array([graph.node_count for graph in graphs])
    node_offsets = (graph_sizes.cumsum() - graph_sizes).repeat([len(graph.senders) for graph in graphs])
    senders, receivers = np.concatenate([(graph.senders, graph.receivers) for graph in graphs], 1) + node_offsets
    weights = torch.cat([graph.weights for graph in graphs])
    return EdgeList(senders, receivers, weights, int(graph_sizes.sum()), graph_sizes)


def read_edges(graph: Any, weighted: bool = True, directed: bool = True) -> EdgeList:
    """Validate a graph and convert it to an edge list.

    :param graph: An adjacency matrix, or an object with the attributes of `Edges`.
    :param weighted: If False, every edge gets weight 1.
    :param directed: If False, the reverse of every edge is added.
    :raises InputError: If the graph is malformed or too large.
    """
    edges = _read_edge_index(graph, weighted) if hasattr(graph, "edge_index") else _read_adjacency(graph, weighted)
    if not weighted:
        edges = replace(edges, weights=edges.weights.new_ones(len(edges.senders), 1))
    return edges if validate_bool("directed", directed) else edges.make_undirected()


def read_sources(sources: Any, edges: EdgeList) -> np.ndarray:
    """Validate the source nodes of the queries and convert them to a mask.

    :param sources: Node indices, a mask or None, as in `Executor.solve`.
    :param edges: The graph that the sources belong to.
    :return: A boolean mask of the source nodes, [N] for one query or [Q, N] for several.
    :raises InputError: If `sources` does not fit the graph, or there are too many queries.
    """
    is_batch = edges.graph_sizes is not None
    graph_sizes = np.array([edges.node_count]) if edges.graph_sizes is None else edges.graph_sizes
    node_offsets = graph_sizes.cumsum() - graph_sizes
    if sources is None:
        _check_result_size(int(graph_sizes.max()), edges.node_count)
        indices_within_graph: np.ndarray = np.arange(edges.node_count) - node_offsets.repeat(graph_sizes)
        return np.arange(graph_sizes.max())[:, None] == indices_within_graph

    source_array = _to_array("sources", sources)
    if source_array.dtype == bool:
        if source_array.ndim not in (1, 2) or source_array.shape[-1] != edges.node_count:
            raise InputError(
                f"sources must have one column for each of the {edges.node_count:,} nodes and at most 2 dimensions, "
                f"got a mask of shape {source_array.shape}."
            )
        _check_result_size(source_array.size // edges.node_count, edges.node_count)
        return source_array

    source_indices = _to_index_array("source", source_array)  # reshaped so that the last axis is the graph
    if not is_batch:
        source_indices = source_indices[..., None]
    elif not source_indices.ndim:
        source_indices = source_indices.repeat(len(graph_sizes))
    if source_indices.ndim > 2 or source_indices.shape[-1] != len(graph_sizes):
        expected = f"one node for each of the {len(graph_sizes):,} graphs" if is_batch else "a node or a list of nodes"
        raise InputError(f"sources must be {expected}, got shape {source_array.shape}.")
    is_invalid = (source_indices < 0) | (source_indices >= graph_sizes)
    if is_invalid.any():
        graph_size = np.broadcast_to(graph_sizes, source_indices.shape)[is_invalid][0]
        name = "A source index within its graph" if is_batch else "source"
        validate_int(name, int(source_indices[is_invalid][0]), 0, graph_size - 1)
    _check_result_size(source_indices.size // len(graph_sizes), edges.node_count)
    source_mask = np.zeros((*source_indices.shape[:-1], edges.node_count), bool)
    np.put_along_axis(source_mask, source_indices + node_offsets, True, -1)
    return source_mask


def _check_result_size(query_count: int, node_count: int) -> None:
    if (value_count := int(query_count) * node_count) > MAX_VALUE_COUNT:
        raise InputError(
            f"{query_count:,} queries on {node_count:,} nodes give {value_count:,} values, above the limit of "
            f"{MAX_VALUE_COUNT:,}. Pass fewer sources per call."
        )


def _read_adjacency(adjacency: Any, weighted: bool) -> EdgeList:
    if isinstance(adjacency, Tensor) and (adjacency.requires_grad or adjacency.dtype == torch.long):
        raise InputError(
            "graph is an int64 tensor or a tensor that requires gradients. Pass xlvin.Edges(edge_index, edge_weight), "
            "or a float adjacency matrix that does not require gradients."
        )
    if np.ma.isMaskedArray(adjacency):
        to_square_csr("adjacency", adjacency.data)  # validates the shape and the dtype
        adjacency = csgraph.csgraph_from_masked(adjacency)
    matrix = to_square_csr("adjacency", adjacency)
    node_count = matrix.shape[0]
    senders = np.arange(node_count).repeat(np.diff(matrix.indptr))
    edges = EdgeList(senders, matrix.indices.astype(np.int64), torch.from_numpy(matrix.data[:, None]), node_count)
    # Infinite weights are kept for weighted algorithms, because their meaning depends on the semiring.
    is_edge = ~np.isnan(matrix.data) if weighted else np.isfinite(matrix.data)
    return edges if is_edge.all() else edges[is_edge]


def _read_edge_index(graph: Any, weighted: bool) -> EdgeList:
    edge_index = _to_index_array("edge_index", graph.edge_index)
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise InputError(
            f"edge_index must have shape (2, edge count), with senders in row 0, got shape {edge_index.shape}."
        )
    senders, receivers = edge_index
    node_count = getattr(graph, "num_nodes", None)
    batch = getattr(graph, "batch", None)
    graph_sizes = None
    if batch is not None:
        batch = _to_index_array("batch", batch)
    if node_count is not None:
        node_count = _to_index_array("num_nodes", node_count).tolist()
    else:
        node_count = int(edge_index.max(initial=-1)) + 1 if batch is None else batch.size
    node_count = validate_int("num_nodes", node_count, 1, MAX_VALUE_COUNT)
    if batch is not None:
        if batch.shape != (node_count,) or not np.isin(np.diff(batch, prepend=-1), (0, 1)).all() or -1 in batch:
            raise InputError(
                f"batch must hold a graph index for each of the {node_count:,} nodes, ascending from 0 with no gap."
            )
        graph_sizes = np.bincount(batch)
    for node in (edge_index.min(initial=0), edge_index.max(initial=0)):
        validate_int("A node in edge_index", int(node), 0, node_count - 1)
    if batch is not None and len(cross_graph_edges := np.flatnonzero(batch[senders] != batch[receivers])):
        raise InputError(
            f"Edge {cross_graph_edges[0]} connects two graphs of the batch. edge_index must use batch-wide node "
            "indices."
        )
    weights = _read_edge_weights(graph, len(senders)) if weighted else torch.ones(len(senders), 1, dtype=torch.float32)
    return EdgeList(senders, receivers, weights, node_count, graph_sizes)


def _read_edge_weights(graph: Any, edge_count: int) -> Tensor:
    """Return the graph's `edge_weight`, or else its `edge_attr`, as a float tensor of shape [E, C]."""
    weights = getattr(graph, "edge_weight", None)
    if weights is None:
        weights = getattr(graph, "edge_attr", None)
    if weights is None:
        raise InputError("graph has no edge_weight or edge_attr. For an unweighted graph, use breadth_first.")
    if not (isinstance(weights, Tensor) and weights.is_floating_point()):
        weights = torch.tensor(to_float_array("edge_weight", _to_array("edge_weight", weights)).copy())
    if weights.ndim not in (1, 2) or len(weights) != edge_count:
        raise InputError(
            f"edge_weight must have one row per edge, got shape {tuple(weights.shape)} for {edge_count:,} edges."
        )
    return weights if weights.ndim == 2 else weights[:, None]


def _to_array(name: str, value: Any) -> np.ndarray:
    try:
        return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be a dense, rectangular array: {error}") from error


def _to_index_array(name: str, value: Any) -> np.ndarray:
    array = _to_array(name, value)
    if array.size and not np.issubdtype(array.dtype, np.integer):
        raise InputError(f"{name} must contain only integers, got {np.array2string(array, threshold=6)}.")
    return array.astype(np.int64, copy=False)
