"""Find the best paths in any semiring, without gradients.

A *processor* runs one step of a dynamic program by message passing, with a network or exactly. It operates on *scores*:
path values and edge weights, transformed by `processor.coding` so that higher is better.

Shapes: N nodes, E edges, Q queries (each a search from its own sources).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csgraph

from xlvin.errors import ConvergenceError, InputError
from xlvin.executor.edges import EdgeList, read_edges, read_sources
from xlvin.executor.matrices import check_trace_size
from xlvin.executor.processor import Processor
from xlvin.executor.scoring import make_score_map
from xlvin.executor.solvers.frontier import NO_PREDECESSOR, FrontierSearch
from xlvin.threads import limit_to_one_thread

NODE_CHUNK_SIZE = 2**17  # nodes times queries, in one batch of queries


class NegativeCycleError(InputError, csgraph.NegativeCycleError):
    """A cycle that improves a path's value on every traversal is reachable from a source, so no best path exists."""


@dataclass(frozen=True)
class Paths:
    """The best paths to the N nodes of a graph. With Q queries, each axis of size N is preceded by one of size Q.

    :param values: [N], the value of the best path to each node. An unreachable node has the semiring's zero, such as
        an infinite distance.
    :param predecessors: [N], the previous node on each best path, or -9999 at a source and at an unreachable node.
    :param steps: The number of message-passing steps that were run.
    :param trace: [steps + 1, N], the initial values followed by the values after each step, or None if not recorded.
    """

    values: np.ndarray
    predecessors: np.ndarray
    steps: int
    trace: np.ndarray | None

    @property
    def distances(self) -> np.ndarray:
        """An alias of `values`, for shortest paths."""
        return self.values


@limit_to_one_thread
def solve_paths(
    processor: Processor, graph: Any, sources: Any, *, directed: bool = True, record: bool = False
) -> Paths:
    """Implement `Executor.solve` for any `processor`. That method documents the other arguments and the exceptions."""
    edges = read_edges(graph, processor.coding.weighted, directed)
    if edges.weights.shape[1] != 1:
        raise InputError(
            f"solve requires one weight per edge, got edge_weight of shape {tuple(edges.weights.shape)}. For "
            "several columns (channels), call Executor.reason()."
        )
    return find_best_paths(processor, edges, read_sources(sources, edges), record=record, synchronous=record)


@torch.no_grad()
@np.errstate(over="ignore", invalid="ignore")  # `FrontierSearch` raises an error on non-finite scores
def find_best_paths(
    processor: Processor, edges: EdgeList, source_mask: np.ndarray, *, record: bool = False, synchronous: bool = False
) -> Paths:
    """Pass messages from the sources until no value improves.

    :param processor: The processor to solve with. It is copied to float64 on the CPU.
    :param edges: The graph, with edge weights of shape [E, 1].
    :param source_mask: [N] or [Q, N], true at the source nodes.
    :param record: Whether to return the values of every step as `trace`.
    :param synchronous: If True, step t finds the best paths of at most t edges. If False, nodes send in any order.
    :return: The value and the predecessor of each node.
    :raises InputError: If an edge weight is outside the algorithm's domain, or the trace is too large.
    :raises NegativeCycleError: If a negative cycle is reachable from a source.
    :raises ConvergenceError: If the values overflow or do not converge.
    """
    coding = processor.coding
    score_map = make_score_map(processor, edges.weights.to("cpu", torch.float64))
    search = FrontierSearch(processor.copy_for_solver(), edges, score_map)
    query_masks = source_mask.reshape(-1, edges.node_count)
    values = np.empty(query_masks.shape)
    predecessors = np.empty(query_masks.shape, np.int32)
    queries_per_chunk = max(len(query_masks) if record else NODE_CHUNK_SIZE // edges.node_count, 1)
    step_count = 0
    trace = []

    def decode_values(chunk_masks: np.ndarray) -> np.ndarray:
        """Return the current values of the queries in `search`, given their source masks, [chunk size, N]."""
        decoded = score_map.compute_values(torch.from_numpy(search.scores)).numpy()
        decoded[chunk_masks.ravel() & (search.predecessors == NO_PREDECESSOR)] = coding.base_case
        if not coding.weighted:  # round hop counts, so that a cast to integers does not truncate them
            decoded = np.where(np.isclose(decoded, decoded.round(), 1e-9, 0), decoded.round(), decoded)
        return decoded.reshape(chunk_masks.shape) + 0.0  # the addition turns -0.0 into 0.0

    for start in range(0, len(query_masks), queries_per_chunk):
        chunk = slice(start, start + queries_per_chunk)
        for step in search.propagate_values(query_masks[chunk], synchronous):
            if record:
                check_trace_size(step, query_masks.size)
                trace.append(decode_values(query_masks).reshape(source_mask.shape))
            # Check at steps 16, 32, 64, ...: a cycle of predecessors usually forms long before step N.
            if step.bit_count() == 1 and step > 8:
                _check_predecessors_acyclic(search)
            step_count = max(step_count, step)
        _check_predecessors_acyclic(search)
        values[chunk] = decode_values(query_masks[chunk])
        predecessors[chunk] = search.predecessors.reshape(-1, edges.node_count)
    if coding.scale == "linear" and np.isinf(values[predecessors != NO_PREDECESSOR]).any():
        raise ConvergenceError("The values overflowed float64. Scale the edge weights down.")
    return Paths(
        values=values.reshape(source_mask.shape),
        predecessors=predecessors.reshape(source_mask.shape),
        steps=step_count,
        trace=np.array(trace) if record else None,
    )


def _check_predecessors_acyclic(search: FrontierSearch) -> None:
    """Raise an error if the predecessors form a cycle, which implies a negative cycle or an inaccurate processor."""
    if (node := search.find_cycle_node()) is None:
        return
    if search.has_improving_edges:
        raise NegativeCycleError(
            f"Node {node} is on a negative cycle (a cycle that improves a path's value on every traversal) that is "
            "reachable from a source, so there is no best path."
        )
    raise ConvergenceError(
        f"The values keep improving around a cycle through node {node}. Check that the executor is fully trained."
    )
