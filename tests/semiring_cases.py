"""A Hypothesis strategy for small multigraphs, and reference best-path solutions that use only numpy and scipy.

Shapes: N nodes, E edges.
"""

import numpy as np
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse import csgraph

from xlvin import Edges

# The edge weights to sample from, by algorithm. Repeated values make ties more likely.
WEIGHT_CHOICES = {
    "bellman_ford": [-2.0, 0, 0, 1, 1, 2, 3, 5],
    "breadth_first": [-1.0, 0, 7],
    "most_reliable_path": [0, 0.25, 0.5, 0.5, 1, 1e-30],
    "widest_path": [-3.0, 0, 1, 1, 2, 1e-3, 1e9],
    "minimax_path": [-3.0, 0, 1, 1, 2, 1e-3, 1e9],
}
# By algorithm: (path value, edge weight) -> value of the extended path.
SEMIRING_PRODUCTS = {
    "bellman_ford": np.add,
    "breadth_first": lambda value, _: value + 1,
    "most_reliable_path": np.multiply,
    "widest_path": np.minimum,
    "minimax_path": np.maximum,
}
PATH_ALGORITHM_NAMES = list(SEMIRING_PRODUCTS)


@st.composite
def draw_multigraph(draw, weight_choices):
    """Draw a graph of up to 7 nodes that may have self-loops, parallel edges, ties and unreachable nodes."""
    node_count = draw(st.integers(1, 7))
    node_strategy = st.integers(0, node_count - 1)
    edge_strategy = st.tuples(node_strategy, node_strategy, st.sampled_from(weight_choices))
    edges = np.array(draw(st.lists(edge_strategy, max_size=16))).reshape(-1, 3)
    return Edges(edges[:, :2].T.astype(int), edges[:, 2], node_count)


def to_adjacency_matrix(graph, weights):
    """Return `graph` as a sparse matrix of `weights`, [E], keeping the minimum among parallel edges."""
    dense = np.full((graph.num_nodes,) * 2, np.inf)
    np.minimum.at(dense, tuple(graph.edge_index), weights)
    return csgraph.csgraph_from_dense(dense, null_value=np.inf)


def solve_all_pairs_with_scipy(algorithm_name, graph):
    """Return the best path values, [N, N]. Raise `csgraph.NegativeCycleError` if the graph has a negative cycle."""
    weights = graph.edge_weight
    if algorithm_name == "bellman_ford":
        return csgraph.bellman_ford(to_adjacency_matrix(graph, weights))
    if algorithm_name == "breadth_first":
        return csgraph.dijkstra(to_adjacency_matrix(graph, np.ones_like(weights)))
    if algorithm_name == "most_reliable_path":
        with np.errstate(divide="ignore"):
            return np.exp(-csgraph.dijkstra(to_adjacency_matrix(graph, 0 - np.log(weights))))
    # A minimax value is the lowest weight threshold that connects two nodes. Negating the weights gives widest paths.
    sign = 1 if algorithm_name == "minimax_path" else -1
    values = np.full((graph.num_nodes,) * 2, np.inf)
    for threshold in np.unique(sign * weights)[::-1]:
        edge_index = graph.edge_index[:, sign * weights <= threshold]
        subgraph = sparse.csr_array((np.ones(edge_index.shape[1]), tuple(edge_index)), values.shape)
        values[np.isfinite(csgraph.dijkstra(subgraph))] = threshold
    np.fill_diagonal(values, -np.inf)
    return sign * values


def make_batch(graphs):
    """Return a list of `Edges` as one batched `Edges`."""
    node_counts = np.array([graph.num_nodes for graph in graphs])
    node_offsets = node_counts.cumsum() - node_counts
    edge_index = np.hstack([graph.edge_index + offset for graph, offset in zip(graphs, node_offsets, strict=True)])
    weights = np.concatenate([graph.edge_weight for graph in graphs])
    return Edges(edge_index, weights, batch=np.arange(len(graphs)).repeat(node_counts))


def assert_values_close(algorithm_name, actual, expected):
    """Compare path values. Probabilities get no absolute tolerance, because they can be as small as 1e-30."""
    absolute_tolerance = 0 if algorithm_name == "most_reliable_path" else 1e-11
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=absolute_tolerance)
