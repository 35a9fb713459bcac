"""Solve path problems by synchronous message passing in torch, differentiably in the edge weights.

A *processor* runs one step of a dynamic program by message passing, with a network or exactly. It operates on *scores*:
path values and edge weights, transformed by `processor.coding` so that higher is better.

Shapes: N nodes, E edges, Q queries (each a search from its own sources), H latent width, C channels (independent
problems on the same graph).
"""

import copy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor.edges import EdgeList, compute_disjoint_union, read_edges, read_sources
from xlvin.executor.processor import Processor, get_rounding_error
from xlvin.executor.ragged import RaggedGraph
from xlvin.executor.scoring import OrdinalScoreMap, is_near_overflow, make_score_map
from xlvin.executor.segments import find_segment_argmax
from xlvin.executor.solvers.frontier import TIE_TOLERANCE
from xlvin.executor.solvers.paths import find_best_paths
from xlvin.threads import limit_to_one_thread
from xlvin.validation import validate_int

MAX_MESSAGES_PER_STEP = 2 * 10**7  # (edges + nodes) * queries * channels
MAX_AUTOGRAD_MESSAGES = 10**8  # summed over all steps, when the edge weights require gradients


@dataclass(frozen=True)
class ReasoningOutput:
    """The result of `Executor.reason`.

    With Q queries, each tensor has a leading axis of size Q. With C > 1 weights per edge, `values` and `offers` have a
    trailing axis of size C.

    :param values: [N], the value of the best path to each node, or the semiring's zero if the node is unreachable.
    :param offers: [E], the value of the best path that ends with each edge: a candidate value for its receiver.
    :param latent: [N, H], the final node latents. They are zero at unreachable nodes.
    :param reached: [N], whether each node is reachable within `steps` edges.
    :param steps: The number of message-passing steps that were run.
    """

    values: Tensor
    offers: Tensor
    latent: Tensor
    reached: Tensor
    steps: int


def solve_differentiably(processor: Processor, graph: Any, sources: Any, steps: int | None = None) -> ReasoningOutput:
    """Implement `Executor.reason` for any `processor`. That method documents the other arguments and the exceptions."""
    coding = processor.coding
    edges = read_edges(graph, coding.weighted)
    source_mask = read_sources(sources, edges)
    input_weights = edges.weights
    edge_count, channel_count = input_weights.shape
    query_count = source_mask.size // edges.node_count
    validate_int("The number of weights per edge", channel_count, maximum=processor.channels)
    validate_int("The number of queries", query_count)
    messages_per_step = channel_count * query_count * (edges.node_count + edge_count)
    if messages_per_step > MAX_MESSAGES_PER_STEP:
        raise InputError(
            f"One step would compute {messages_per_step:,} messages, above the limit of {MAX_MESSAGES_PER_STEP:,}. "
            "Pass fewer sources, or use solve if you do not need gradients."
        )
    device = processor.cast_input(input_weights).device
    weights = input_weights.to(device, torch.float64)
    score_map = make_score_map(processor, weights)
    edge_scores = score_map.edge_scores
    if not edge_scores.isfinite().all():
        raise InputError(
            f"An edge has weight {coding.zero:g}, which marks it as absent and has no gradient. Remove that edge."
        )
    steps = count_steps(processor, edges, source_mask) if steps is None else validate_int("steps", steps, 0)
    if edge_scores.requires_grad and steps * messages_per_step > MAX_AUTOGRAD_MESSAGES:
        raise InputError(
            f"{steps:,} steps of {messages_per_step:,} messages exceed the limit of {MAX_AUTOGRAD_MESSAGES:,} messages "
            "for backpropagation. Use smaller graphs, fewer steps or torch.no_grad()."
        )

    # Disabling autocast below does not cover the backward pass, so use float64, which autocast never affects.
    processor_dtype = processor.cast_input(weights).dtype
    needs_float64 = torch.is_autocast_enabled(device.type) or is_near_overflow(edge_scores, processor_dtype)
    if needs_float64 and processor_dtype != torch.float64 and processor.selects_messages:
        processor = copy.deepcopy(processor).double()

    def unbatch_rows(rows: Tensor) -> Tensor:
        """Reshape [C * Q * M, ...] to [Q, M, C, ...], where M is N or E. A single query has no Q axis."""
        rows_per_graph = len(rows) // (channel_count * query_count)
        unflattened = rows.view(channel_count, *source_mask.shape[:-1], rows_per_graph, *rows.shape[1:])
        return unflattened.movedim(0, source_mask.ndim)

    def convert_to_values(scores: Tensor, has_path: Tensor) -> Tensor:
        return unbatch_rows(score_map.compute_values(scores[:, 0].double()).where(has_path, coding.zero))

    with torch.autocast(device.type, enabled=False):
        # Each channel runs on its own copy of the graph: in a shared latent, a large score would corrupt the others.
        scores_by_channel = processor.cast_input(edge_scores).split(1, 1)
        graph_copies = compute_disjoint_union(
            [replace(edges, weights=scores) for scores in scores_by_channel for _ in range(query_count)]
        )
        batch = RaggedGraph.from_edge_list(graph_copies, graph_copies.weights)
        is_source = torch.tensor(np.tile(source_mask.ravel(), channel_count), device=device)
        base_score, identity_score = score_map.get_base_and_identity_scores(edge_scores)
        latent = processor.encode(graph_copies.weights.new_full((batch.node_count, 1), base_score))
        is_reached = is_source
        for subgraph, is_reached_after_step in islice(batch.iterate_active_subgraphs(is_source, identity_score), steps):
            if processor.selects_messages:
                latent = _relax_best_edges(processor, subgraph, latent)
            else:
                latent = processor.relax_edges(subgraph, latent)
            is_reached = is_reached_after_step

        output_scores = processor.decode(latent)
        values = convert_to_values(output_scores, is_reached)
        candidate_scores = processor.decode_messages(processor.compute_messages(batch, latent))
        offers = convert_to_values(candidate_scores, is_reached[batch.senders])
        if isinstance(score_map, OrdinalScoreMap):  # rank-based scores are graph-specific, so re-encode the values
            source_score, _ = coding.compute_base_and_identity_scores(coding.to_scores(weights))
            node_scores = coding.to_scores(values.where(values.isfinite(), 0)).where(values.isfinite(), source_score)
            latent = processor.encode(processor.cast_input(node_scores))
        elif channel_count > 1:
            latent = processor.encode(unbatch_rows(output_scores[:, 0]))
        else:
            latent = unbatch_rows(latent).squeeze(-2)
        if not np.isfinite(coding.base_case):
            values = values.masked_fill(unbatch_rows(is_source), coding.base_case)
        is_reached = unbatch_rows(is_reached)[..., 0]
        return ReasoningOutput(
            values=values.to(input_weights).squeeze(-1).contiguous(),
            offers=offers.to(input_weights).squeeze(-1).contiguous(),
            latent=(latent * is_reached[..., None]).to(input_weights),
            reached=is_reached.to(input_weights.device),
            steps=steps,
        )


@limit_to_one_thread
def count_steps(processor: Processor, edges: EdgeList, source_mask: np.ndarray) -> int:
    """Return the maximum number of edges on a best path in any channel, by solving the problem without gradients.

    :param processor: The processor to solve with.
    :param edges: The graph, with edge weights of shape [E, C].
    :param source_mask: [N] or [Q, N], true at the source nodes.
    :raises NegativeCycleError: If a negative cycle is reachable from a source.
    """
    channel_graphs = (replace(edges, weights=weights) for weights in edges.weights.split(1, 1))
    step_counts = (find_best_paths(processor, graph, source_mask, synchronous=True).steps for graph in channel_graphs)
    return max(1, *step_counts) - 1  # the last step improves no value


def _relax_best_edges(processor: Processor, graph: RaggedGraph, latent: Tensor) -> Tensor:
    """Update each node from its message with the highest decoded score, and return the next latents, [N, H].

    A per-feature maximum would also pick up the rounding error of suboptimal messages of large magnitude. A node's
    self-loop comes first and wins ties, so rounding noise cannot send the gradient around a cycle.
    """
    tolerance = max(TIE_TOLERANCE, min(get_rounding_error(latent.dtype), get_rounding_error(torch.float32)))
    with torch.no_grad():
        candidate_scores = processor.compute_candidate_scores(graph, latent)
        best_edges = find_segment_argmax(candidate_scores, graph.offsets, tolerance)[:, 0]
    return processor.update(processor.compute_messages(graph[best_edges], latent))
