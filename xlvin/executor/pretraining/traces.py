"""Sample training data: the intermediate values of an exact algorithm, called traces, on batches of random graphs.

A *score* is a path value or an edge weight, transformed so that higher is better. A *processor* runs one step of a
dynamic program by message passing, with a network or exactly.

Shapes: N nodes (S states in one MDP), A actions per node, T steps, H latent width, C channels (independent problems on
the same graph).
"""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from xlvin.executor import samplers
from xlvin.executor.algorithms import Algorithm
from xlvin.executor.edges import compute_disjoint_union, read_edges
from xlvin.executor.graph import RegularGraph
from xlvin.executor.processor import ExactProcessor, Processor
from xlvin.executor.ragged import RaggedGraph
from xlvin.executor.scoring import compute_edge_scores

MIN_TRAINING_NODES = 4
UNREACHED_SCORE = -3.0  # substitutes for minus infinity, which a latent cannot encode


@dataclass(frozen=True)
class ValueTraces:
    """The traces of value iteration on a batch of MDPs.

    :param graph: The disjoint union of the MDPs.
    :param values: [T + 1, N, C], the initial values followed by the exact values after each step.
    """

    graph: RegularGraph
    values: Tensor

    def unroll_processor(self, processor: Processor, initial_latent: Tensor) -> Tensor:
        """Run `processor` for T steps from `initial_latent`, [N, H], and return all latents, [T + 1, N, H]."""
        return processor.unroll(self.graph, initial_latent, len(self.values) - 1)


@dataclass(frozen=True)
class PathTraces:
    """The traces of a path algorithm on a batch of graphs.

    :param step_graphs: For each of the T steps, the subgraph of the edges that carry messages.
    :param values: [T + 1, N, C], the initial scores followed by the exact scores after each step. The score of a node
        that has not been reached is a placeholder.
    """

    step_graphs: list[RaggedGraph]
    values: Tensor

    def unroll_processor(self, processor: Processor, initial_latent: Tensor) -> Tensor:
        """Run `processor` for T steps from `initial_latent`, [N, H], and return all latents, [T + 1, N, H]."""
        return _unroll_on_graphs(processor, self.step_graphs, initial_latent)


Traces = ValueTraces | PathTraces


def sample_traces(
    rng: np.random.Generator,
    algorithm: Algorithm,
    family: str,
    *,
    graph_count: int,
    max_nodes: int,
    channels: int,
    step_count: int,
    max_prefix_edges: int = 64,
) -> Traces:
    """Run an exact algorithm on a batch of random graphs, with a different problem in each channel.

    :param rng: The random generator.
    :param algorithm: The algorithm to trace.
    :param family: The distribution of the graphs: a key of `algorithm.families`.
    :param graph_count: The number of graphs.
    :param max_nodes: The maximum node count of a graph.
    :param channels: The number of problems per graph, C.
    :param step_count: The number of steps, T.
    :param max_prefix_edges: If the semiring product is not homogeneous (it does not scale with its inputs), each
        source starts at the score of a random path with up to about this many edges, so that short traces cover the
        scores of long paths.
    :return: `ValueTraces` for value iteration, and otherwise `PathTraces`.
    """
    node_counts = rng.integers(MIN_TRAINING_NODES, max_nodes + 1, size=graph_count)
    exact_processor = ExactProcessor(channels, algorithm)
    samples = (algorithm.families[family](rng, int(node_count)) for node_count in node_counts)
    if not algorithm.mdp:
        return _make_path_traces(rng, exact_processor, list(samples), step_count, max_prefix_edges)
    problems = [
        _make_mdp_problem(rng, sample, channels)
        if isinstance(sample, samplers.MDP)
        else _make_shortest_path_problem(rng, sample, channels)
        for sample in samples
    ]
    graphs, initial_values = zip(*problems, strict=True)
    batch = _concatenate_graphs(graphs)
    return ValueTraces(batch, exact_processor.unroll(batch, torch.cat(initial_values), step_count))


def make_bellman_ford_graph(adjacency: sparse.csr_array) -> RegularGraph:
    """Return the MDP on which undiscounted value iteration is Bellman-Ford with negated distances.

    A node's actions are its incoming edges, with the negated edge weights as rewards, and self-loops with reward 0.

    :param adjacency: [N, N], the edge weights.
    """
    incoming = sparse.csr_array(adjacency.T)
    in_degrees = np.diff(incoming.indptr)
    is_edge = np.arange(in_degrees.max() + 1) < in_degrees[:, None]  # [N, A]; the other actions are self-loops
    successors = np.where(is_edge, 0, np.arange(incoming.shape[0])[:, None])
    successors[is_edge] = incoming.indices
    rewards = np.zeros(is_edge.shape)
    rewards[is_edge] = -incoming.data
    return RegularGraph(*(torch.tensor(array[..., None]) for array in (successors, np.ones(is_edge.shape), rewards)))


def _unroll_on_graphs(processor: Processor, step_graphs: list[RaggedGraph], initial_latent: Tensor) -> Tensor:
    latents = [initial_latent]
    for graph in step_graphs:
        latents.append(processor.relax_edges(graph, latents[-1]))
    return torch.stack(latents)


def _make_path_traces(
    rng: np.random.Generator, processor: ExactProcessor, graphs: list[Any], step_count: int, max_prefix_edges: int
) -> PathTraces:
    """Trace a search from one random source per graph. Channels after the first permute the edge weights."""
    coding = processor.coding
    edge_lists = [read_edges(graph, coding.weighted) for graph in graphs]
    edges = compute_disjoint_union(edge_lists)
    edge_scores = compute_edge_scores(coding, edges.weights[:, :1].double())[:, 0]
    is_present = (edge_scores > -torch.inf).numpy()
    edges, edge_scores = edges[is_present], edge_scores[is_present]
    permuted_scores = [edge_scores[rng.permutation(len(edge_scores)).tolist()] for _ in range(processor.channels - 1)]
    batch = RaggedGraph.from_edge_list(edges, torch.stack([edge_scores, *permuted_scores], 1))
    source_mask = torch.tensor(np.concatenate([rng.permutation(graph.node_count) == 0 for graph in edge_lists]))
    base_score, identity_score = coding.compute_base_and_identity_scores(edge_scores)
    step_graphs = [
        graph for graph, _ in islice(batch.iterate_active_subgraphs(source_mask, identity_score), step_count)
    ]
    product = processor.algorithm.product_structure
    # A sum commutes with a constant shift, so its traces can start from 0 for any base case.
    initial_scores = edge_scores.new_full((edges.node_count, processor.channels), 0 if product.is_sum else base_score)
    if not product.is_homogeneous:  # the product may have breakpoints far from the base case, like a clamped sum
        prefix_scores = product.path_scores[: max_prefix_edges.bit_length() + 1]
        finite_scores = prefix_scores[prefix_scores.isfinite()].numpy()
        initial_scores[source_mask] = torch.tensor(rng.choice(finite_scores, (len(graphs), processor.channels)))
    return PathTraces(step_graphs, _unroll_on_graphs(processor, step_graphs, initial_scores))


def _make_shortest_path_problem(
    rng: np.random.Generator, adjacency: sparse.csr_array, channels: int
) -> tuple[RegularGraph, Tensor]:
    """Return a Bellman-Ford MDP and its initial values, [N, C], with a random source and costs in each channel."""
    graph = make_bellman_ford_graph(adjacency)
    node_count = adjacency.shape[0]
    rewards = graph.rewards * torch.tensor(rng.uniform(0, 2, size=(*graph.rewards.shape[:2], channels)))
    is_source = np.arange(node_count)[:, None] == rng.integers(node_count, size=channels)
    return RegularGraph(graph.successors, graph.weights, rewards), torch.tensor(np.where(is_source, 0, UNREACHED_SCORE))


def _make_mdp_problem(rng: np.random.Generator, mdp: samplers.MDP, channels: int) -> tuple[RegularGraph, Tensor]:
    """Return `mdp` with per-channel random rewards and one shared random discount, and initial values, [S, C]."""
    state_count = len(mdp.rewards)
    rewards = np.stack([mdp.rewards, *(rng.normal(size=mdp.rewards.shape) for _ in range(channels - 1))], -1)
    weights = rng.uniform(0.5, 1) * mdp.probabilities
    graph = RegularGraph(*map(torch.tensor, (mdp.successors, weights, rng.permuted(rewards, axis=-1))))
    # The mean and standard deviation are random, like those of the value estimates at the leaves of a search tree.
    initial_values = rng.normal(rng.normal(size=channels), rng.uniform(0, 2), size=(state_count, channels))
    return graph, torch.tensor(initial_values)


def _concatenate_graphs(graphs: tuple[RegularGraph, ...]) -> RegularGraph:
    """Return the disjoint union. Graphs with fewer actions are padded with duplicates, which change no maximum."""
    action_count = max(graph.rewards.shape[1] for graph in graphs)
    node_offset = 0
    padded_graphs = []
    for graph in graphs:
        actions = torch.arange(action_count) % graph.rewards.shape[1]
        successors = graph.successors[:, actions] + node_offset
        padded_graphs.append((successors, graph.weights[:, actions], graph.rewards[:, actions]))
        node_offset += len(graph.rewards)
    return RegularGraph(*map(torch.cat, zip(*padded_graphs, strict=True)))
