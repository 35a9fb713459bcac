"""A label-correcting best-path search: a node sends messages only after its value has improved.

A *processor* runs one step of a dynamic program by message passing, with a network or exactly. It operates on *scores*:
path values and edge weights, transformed so that higher is better. A message combines a *successor term*, projected
from the sender's latent, with a term for the edge's score, which the processor calls a reward.

Shapes: N nodes, E edges, Q queries (each a search from its own sources), H latent width.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from xlvin.errors import ConvergenceError
from xlvin.executor.edges import EdgeList
from xlvin.executor.matrices import find_row_entries
from xlvin.executor.processor import Processor
from xlvin.executor.scoring import ScoreMap

NO_PREDECESSOR = -9999  # as in scipy.sparse.csgraph
TIE_TOLERANCE = 1e-12  # relative; two paths are tied if their scores differ by less than this
MESSAGE_CHUNK_SIZE = 2**14  # edges per tensor operation; small enough for the CPU cache
MIN_MESSAGES_PER_STEP = 2**11  # in best-first order, to amortize the overhead of a step
DEQUEUE_FRACTION = 0.2  # of the queued nodes, per step in best-first order


class FrontierSearch:
    """The state of a batch of best-path queries on one graph.

    The per-node arrays are flat over queries: the *flat index* `q * N + n` is node n in query q. A latent cannot
    encode "unreachable", so a node sends no messages until it has been reached.

    :param processor: A processor in float64 on the CPU.
    :param edges: The graph.
    :param score_map: Supplies the scores of the edges, and the initial score of a source node (the base score).
    :ivar has_improving_edges: Whether any edge makes a path better, as a negative cost does.
    :ivar scores: [Q * N], the score of the best known path to each node. Set by `propagate_values`.
    :ivar predecessors: [Q * N], the previous node on that path, or `NO_PREDECESSOR`. Set by `propagate_values`.
    """

    def __init__(self, processor: Processor, edges: EdgeList, score_map: ScoreMap) -> None:
        self.processor = processor
        self.node_count = edges.node_count
        edge_scores = score_map.edge_scores[:, 0].numpy()
        present_edges = np.flatnonzero(edge_scores > -np.inf)
        present_edges = present_edges[edges.senders[present_edges].argsort(kind="stable")]
        row_offsets = np.append(0, np.bincount(edges.senders[present_edges], minlength=self.node_count).cumsum())
        # Built from row offsets, since scipy's coordinate constructor would sum parallel edges.
        self.adjacency = sparse.csr_array(
            (edge_scores[present_edges], edges.receivers[present_edges], row_offsets), (self.node_count,) * 2
        )
        self.base_score, identity_score = score_map.get_base_and_identity_scores(torch.from_numpy(self.adjacency.data))
        self.has_improving_edges = bool((self.adjacency.data > identity_score).any())
        self.out_degrees = np.diff(row_offsets)
        self.relative_error = max(TIE_TOLERANCE, processor.error)

    def propagate_values(self, source_mask: np.ndarray, synchronous: bool) -> Iterator[int]:
        """Start new queries, and pass messages until no score improves, for at most one step per node and query.

        A cycle of predecessors at the step limit raises no error here. The caller checks with `find_cycle_node`.

        :param source_mask: [Q, N], true at the source nodes of each query.
        :param synchronous: If True, every queued node sends in each step, so step t finds the best paths of at most t
            edges. If False, the nodes with the highest scores may send first, which needs fewer messages.
        :return: An iterator that yields 0 after initialization, and then the number of each completed step.
        :raises ConvergenceError: If the scores overflow, or keep improving although no predecessors form a cycle.
        """
        processor = self.processor
        queued_nodes = np.flatnonzero(source_mask)
        self.scores = np.full(source_mask.size, -np.inf)
        self.predecessors = np.full(source_mask.size, NO_PREDECESSOR, np.int32)
        # The sum of absolute scores along each path. Multiplied by `relative_error`, it bounds the score's error.
        self.error_bounds = np.zeros(source_mask.size)
        self.successor_terms = np.empty((source_mask.size, processor.width))
        self.is_queued = source_mask.flatten()
        self.scores[queued_nodes] = self.base_score
        self.error_bounds[queued_nodes] = abs(self.base_score)
        source_latent = processor.encode(torch.tensor([self.base_score], dtype=torch.float64))
        self.successor_terms[queued_nodes] = processor.project_latent(source_latent)
        yield 0
        # With no improving edges, the best queued node is final, as in Dijkstra's algorithm. Deferring the worst nodes
        # saves messages, because their scores are likely to improve again.
        is_best_first = not (synchronous or self.has_improving_edges)
        min_sender_count = MIN_MESSAGES_PER_STEP * self.node_count // max(self.adjacency.nnz, 1) + 1
        for step in range(1, (source_mask.size if is_best_first else self.node_count) + 2):
            if not len(queued_nodes):
                return
            if is_best_first:
                senders, queued_nodes = self._split_queue(queued_nodes, min_sender_count)
            else:
                senders, queued_nodes = queued_nodes, queued_nodes[:0]
            queued_nodes = np.concatenate([queued_nodes, *self._send_messages(np.sort(senders))])
            yield step
        if self.find_cycle_node() is None:
            raise ConvergenceError(
                f"The values had not converged after {step:,} steps. Check that the executor is fully trained."
            )

    def _split_queue(self, queued_nodes: np.ndarray, min_sender_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the highest-scoring queued nodes, including ties with the lowest of them, and the remaining nodes."""
        deferred_count = len(queued_nodes) - max(min_sender_count, int(DEQUEUE_FRACTION * len(queued_nodes)))
        if deferred_count <= 0:
            return queued_nodes, queued_nodes[:0]
        scores = self.scores[queued_nodes]
        threshold = np.partition(scores, deferred_count)[deferred_count]
        is_selected = scores >= threshold - TIE_TOLERANCE * abs(threshold)
        return queued_nodes[is_selected], queued_nodes[~is_selected]

    def _send_messages(self, senders: np.ndarray) -> Iterator[np.ndarray]:
        """Relax the outgoing edges of the flat indices `senders` in chunks, and yield each chunk's newly queued nodes.

        Every chunk uses the senders' state from the start of the step.
        """
        self.is_queued[senders] = False
        sender_nodes = senders % self.node_count
        successor_terms = self.successor_terms[senders]
        sender_error_bounds = self.error_bounds[senders]
        cumulative_degrees = self.out_degrees[sender_nodes].cumsum()
        chunk_boundaries = cumulative_degrees.searchsorted(
            range(MESSAGE_CHUNK_SIZE, cumulative_degrees[-1], MESSAGE_CHUNK_SIZE)
        )
        for start, stop in pairwise([0, *chunk_boundaries, len(senders)]):
            sender_positions, edge_indices = find_row_entries(self.adjacency, sender_nodes[start:stop])
            sender_positions += start
            edge_senders = sender_nodes[sender_positions]
            edge_scores = self.adjacency.data[edge_indices]
            messages = self.processor.combine_terms(
                torch.from_numpy(successor_terms.take(sender_positions, 0)),
                self.processor.project_rewards(torch.from_numpy(edge_scores[:, None])),
            )
            query_offsets = senders[sender_positions] - edge_senders
            receivers = query_offsets + self.adjacency.indices[edge_indices]
            error_bounds = sender_error_bounds[sender_positions] + np.abs(edge_scores)
            yield self._relax_edges(messages, receivers, edge_senders, error_bounds)

    def _relax_edges(
        self, messages: Tensor, receivers: np.ndarray, sender_nodes: np.ndarray, error_bounds: np.ndarray
    ) -> np.ndarray:
        """Update each receiver from its message with the highest decoded score, if that improves on its current score.

        This selects one whole message. An element-wise maximum over messages would include the rounding error of
        suboptimal messages of large magnitude.

        :param messages: [E, H], ordered by sender.
        :param receivers: [E], flat indices.
        :param sender_nodes: [E], node indices within the graph.
        :param error_bounds: [E], the sum of absolute scores along each message's path.
        :return: The flat indices of the improved nodes that were not already queued.
        """
        processor = self.processor
        candidate_scores = processor.decode_messages(messages).numpy()[:, 0]
        lower_bounds = candidate_scores - self.relative_error * error_bounds
        if not np.isfinite(lower_bounds).all():
            raise ConvergenceError(
                "The values overflowed. Scale the edge weights down, or check that the executor is fully trained."
            )
        improving_edges = np.flatnonzero(lower_bounds > self.scores[receivers])
        edge_count = len(improving_edges)
        if not edge_count:
            return improving_edges
        # A stable argsort by receiver: each key packs the receiver and the position into one integer.
        sort_keys = receivers[improving_edges] * edge_count + np.arange(edge_count)
        improving_edges = improving_edges[np.sort(sort_keys) % edge_count]
        receivers, candidate_scores = receivers[improving_edges], candidate_scores[improving_edges]
        is_segment_start = np.append(True, receivers[1:] != receivers[:-1])
        segment_starts = np.flatnonzero(is_segment_start)
        best_scores = np.maximum.reduceat(candidate_scores, segment_starts)[is_segment_start.cumsum() - 1]
        tied_indices = np.flatnonzero(candidate_scores >= best_scores - TIE_TOLERANCE * error_bounds[improving_edges])
        # The first tied edge of each segment has the lowest sender index.
        best_edges = improving_edges[tied_indices[tied_indices.searchsorted(segment_starts)]]
        improved_nodes = receivers[segment_starts]

        latent = processor.update(torch.from_numpy(messages.numpy().take(best_edges, 0)))
        self.scores[improved_nodes] = processor.decode(latent).numpy()[:, 0]
        self.successor_terms[improved_nodes] = processor.project_latent(latent).numpy()
        self.predecessors[improved_nodes] = sender_nodes[best_edges]
        self.error_bounds[improved_nodes] = error_bounds[best_edges]
        newly_queued_nodes = improved_nodes[~self.is_queued[improved_nodes]]
        self.is_queued[newly_queued_nodes] = True
        return newly_queued_nodes

    def find_cycle_node(self) -> int | None:
        """Return a node on a cycle of predecessors in any query, found by pointer jumping, or None if there is none."""
        root = len(self.predecessors)  # a virtual parent of every node that has no predecessor
        query_offsets = np.arange(0, root, self.node_count)[:, None]
        flat_predecessors = (self.predecessors.reshape(-1, self.node_count) + query_offsets).ravel()
        ancestors = np.append(np.where(self.predecessors < 0, root, flat_predecessors), root)
        unrooted_nodes = np.flatnonzero(ancestors != root)
        for _ in range(self.node_count.bit_length()):
            ancestors[unrooted_nodes] = ancestors[ancestors[unrooted_nodes]]
            unrooted_nodes = unrooted_nodes[ancestors[unrooted_nodes] != root]
        return int(ancestors[unrooted_nodes].min() % self.node_count) if len(unrooted_nodes) else None
