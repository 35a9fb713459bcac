"""Baseline graph neural networks (processors) for the path algorithms. They are initialized randomly, in float64.

A *score* is a path value or an edge weight, transformed so that higher is better. The `Processor` interface uses MDP
terms: an edge's score is its *reward*, and the *successor term* of a message comes from the sender's latent. Shapes: N
nodes, E edges, H latent width.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlvin.errors import InputError
from xlvin.executor.algorithms import Algorithm, resolve_algorithm
from xlvin.executor.edges import read_edges, read_sources
from xlvin.executor.graph import Graph
from xlvin.executor.processor import ExactProcessor, Processor
from xlvin.executor.ragged import RaggedGraph
from xlvin.executor.segments import segment_max
from xlvin.executor.solvers.differentiable import ReasoningOutput, count_steps, solve_differentiably
from xlvin.validation import validate_choice

LATENT_WIDTH = 32
ATTENTION_HEAD_COUNT = 4


class MPNN(Processor):
    """The message-passing network of the XLVIN paper (Deac et al., 2021).

    One MLP computes each message from the edge's weight and the latents of both endpoints. A second MLP updates each
    node from its aggregated messages and its own latent.

    :param algorithm: A path `Algorithm`, the name of a built-in one, or an import path "module:NAME".
    :param aggregation: "max" or "sum".
    :param biases: Whether the linear layers have biases. Without them, the network is positively homogeneous.
    :raises InputError: If `algorithm` is value iteration, or an argument is invalid.
    """

    selects_messages = False  # the next latent aggregates all incoming messages, instead of using only the best one

    def __init__(self, algorithm: Algorithm | str, aggregation: str = "max", biases: bool = True) -> None:
        super().__init__()
        self.algorithm = resolve_algorithm(algorithm)
        self.aggregation = validate_choice("aggregation", aggregation, ("max", "sum"))
        if self.algorithm.mdp:
            raise InputError(
                f"{type(self).__name__} requires a path algorithm, such as bellman_ford, got {self.algorithm.name}."
            )
        self.coding = self.algorithm.coding
        self.channels = 1
        self.width = LATENT_WIDTH

        def make_linear(input_size: int, output_size: int = LATENT_WIDTH) -> nn.Linear:
            return nn.Linear(input_size, output_size, biases, dtype=torch.float64)

        self.encoder = make_linear(1)
        self.reward = make_linear(1)  # encodes an edge's score
        self.decoder = make_linear(LATENT_WIDTH, 1)
        self.offer = make_linear(LATENT_WIDTH, 1)  # decodes a message to the candidate score for its receiver
        self.sender = make_linear(LATENT_WIDTH)  # the message MLP's first layer, for the sender's latent
        self.receiver = make_linear(LATENT_WIDTH)  # the message MLP's first layer, for the receiver's latent
        self.message = make_linear(LATENT_WIDTH)  # the message MLP's output layer
        self.updater = nn.Sequential(make_linear(2 * LATENT_WIDTH), nn.ReLU(), make_linear(LATENT_WIDTH))

    def encode(self, scores: Tensor) -> Tensor:
        return self.encoder(scores)

    def decode(self, latent: Tensor) -> Tensor:
        return self.decoder(latent)

    def project_latent(self, latent: Tensor) -> Tensor:
        return self.sender(latent)

    def project_rewards(self, rewards: Tensor) -> Tensor:
        return self.reward(rewards)

    def combine_terms(self, successor_term: Tensor, reward_term: Tensor) -> Tensor:
        return self.message((successor_term + reward_term).relu())

    def compute_messages(self, graph: Graph, latent: Tensor, reward_term: Tensor | None = None) -> Tensor:
        """Return the message of each edge of a `RaggedGraph`, [E, H], from `latent`, [N, H]. Ignore `reward_term`."""
        receiver_term = self.receiver(latent).index_select(0, cast(RaggedGraph, graph).receivers)
        return super().compute_messages(graph, latent, self.project_rewards(graph.rewards) + receiver_term)

    def aggregate_messages(self, graph: RaggedGraph, messages: Tensor) -> Tensor:
        """Reduce the messages of each node's incoming edges in `graph`, [E, H] to [N, H]."""
        return segment_max(messages, graph.offsets) if self.aggregation == "max" else _sum_by_receiver(graph, messages)

    def update(self, message: Tensor) -> Tensor:
        """Map each node's aggregated message, concatenated with its latent, to its next latent, [N, 2H] to [N, H]."""
        return self.updater(message)

    def relax_edges(self, graph: RaggedGraph, latent: Tensor) -> Tensor:
        aggregated_messages = self.aggregate_messages(graph, self.compute_messages(graph, latent))
        return self.update(torch.cat([aggregated_messages, latent], 1))

    def decode_messages(self, messages: Tensor) -> Tensor:
        return self.offer(messages)

    def reason(self, graph: Any, sources: Any, *, steps: int | None = None) -> ReasoningOutput:
        """Predict the values of the best paths, differentiably in the edge weights.

        :param graph: The graph, in any format that `Executor.reason` accepts, with one weight per edge.
        :param sources: The source nodes, as in `Executor.solve`.
        :param steps: The number of message-passing steps. These networks do not converge to a fixed point, so the
            default is the number of steps that the exact algorithm needs.
        :return: The values and latents of the nodes, and the best value through each edge.
        :raises InputError: If an argument is invalid or too large, or a negative cycle is reachable from a source.
        """
        if steps is None:
            edges = read_edges(graph, self.coding.weighted)
            steps = count_steps(ExactProcessor(1, self.algorithm), edges, read_sources(sources, edges))
        return solve_differentiably(self, graph, sources, steps)


class DeepSets(MPNN):
    """The Deep Sets baseline of the CLRS benchmark (Veličković et al., 2022), with the arguments of `MPNN`.

    Each node aggregates only the messages of its self-loops. The per-edge predictions of `reason` (`offers`) still
    depend on the edge weights.
    """

    def aggregate_messages(self, graph: RaggedGraph, messages: Tensor) -> Tensor:
        return _sum_by_receiver(graph, messages * (graph.senders == graph.receivers)[:, None])


class GAT(MPNN):
    """An `MPNN` that aggregates messages by multi-head attention, with GATv2 logits (Brody et al., 2022).

    :param algorithm: A path algorithm, as in `MPNN`.
    """

    def __init__(self, algorithm: Algorithm | str) -> None:
        super().__init__(algorithm)
        self.attention = nn.Linear(LATENT_WIDTH, ATTENTION_HEAD_COUNT, dtype=torch.float64)

    def aggregate_messages(self, graph: RaggedGraph, messages: Tensor) -> Tensor:
        logits = self.attention(F.leaky_relu(messages, 0.2))
        exp_logits = (logits - segment_max(logits.detach(), graph.offsets)[graph.receivers]).exp()
        attention_weights = exp_logits / _sum_by_receiver(graph, exp_logits)[graph.receivers]
        head_width = LATENT_WIDTH // ATTENTION_HEAD_COUNT
        return _sum_by_receiver(graph, messages * attention_weights.repeat_interleave(head_width, 1))


class PGN(MPNN):
    """A pointer graph network (Veličković et al., 2020), without its masks.

    Each node points to its predicted predecessor: the sender of the incoming message with the highest decoded score,
    excluding self-loops. It sends a second message to that predecessor.

    :param algorithm: A path algorithm, as in `MPNN`.
    """

    def __init__(self, algorithm: Algorithm | str) -> None:
        super().__init__(algorithm)
        # Computes the message from a node to the predecessor that it points to.
        self.back = nn.Sequential(nn.Linear(LATENT_WIDTH, LATENT_WIDTH, dtype=torch.float32), nn.ReLU()).double()

    def aggregate_messages(self, graph: RaggedGraph, messages: Tensor) -> Tensor:
        is_self_loop = (graph.senders == graph.receivers)[:, None]
        candidate_scores = self.decode_messages(messages).detach().masked_fill(is_self_loop, -torch.inf)
        is_best = candidate_scores == segment_max(candidate_scores, graph.offsets)[graph.receivers]
        pointer_edges = (is_best & ~is_self_loop).nonzero()[:, 0]
        forward_aggregate = super().aggregate_messages(graph, messages)
        predecessors = graph.senders[pointer_edges, None].expand(-1, LATENT_WIDTH)
        pointer_messages = self.back(messages[pointer_edges])
        reverse_aggregate = torch.zeros_like(forward_aggregate).scatter_reduce(
            0, predecessors, pointer_messages, "amax"
        )
        return forward_aggregate + reverse_aggregate


def _sum_by_receiver(graph: RaggedGraph, edge_features: Tensor) -> Tensor:
    """Sum the features of each node's incoming edges, [E, H] to [N, H]."""
    sums = edge_features.new_zeros(graph.node_count, edge_features.shape[1])
    return sums.index_add(0, graph.receivers, edge_features)
