"""The encode-process-decode interface shared by exact Bellman backups and message-passing networks.

A *score* is a path value or an edge weight, transformed by the algorithm's `Coding` so that higher is better. Shapes: N
nodes, E edges, A actions per node, H latent width, T steps, C channels (independent problems on the same graph).
"""

import copy
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from xlvin.executor.algorithms import VALUE_ITERATION, Algorithm
from xlvin.executor.graph import Graph
from xlvin.executor.ragged import RaggedGraph
from xlvin.executor.segments import segment_max
from xlvin.executor.semirings import Coding


def get_rounding_error(dtype: torch.dtype) -> float:
    """Return a bound on the relative error that rounding to `dtype` adds to one processor step."""
    return 16 * torch.finfo(dtype).eps


class Processor(nn.Module, ABC):
    """Encode scores as node latents, update the latents by message passing, and decode them.

    One step mirrors a Bellman backup. An action's message combines a *successor term*, from the latents of the nodes
    that it leads to, with a *reward term*. Each node takes the element-wise maximum of its actions' messages and maps
    it to its next latent. In a path problem, a node's actions are its incoming edges. Subclasses implement the layers.

    :ivar channels: The number of value problems, C, that one latent holds.
    :ivar width: The latent width, H.
    :ivar coding: The algorithm's conversion between values and scores.
    :ivar selects_messages: Whether a node's next latent depends only on its best message.
    """

    channels: int
    width: int
    coding: Coding
    selects_messages = True

    @property
    def error(self) -> float:
        """The maximum error of one step, relative to its input scores."""
        return 0.0

    @property
    def is_homogeneous(self) -> bool:
        """Whether scaling all scores by a positive factor scales every output by that factor."""
        return False

    @abstractmethod
    def encode(self, scores: Tensor) -> Tensor:
        """Map scores to latents, [..., C] to [..., H]. Missing trailing channels are treated as zero."""

    @abstractmethod
    def decode(self, latent: Tensor) -> Tensor:
        """Map latents to scores, [..., H] to [..., C]."""

    @abstractmethod
    def project_latent(self, latent: Tensor) -> Tensor:
        """Map node latents to the successor terms that they contribute to messages, [..., H] to [..., H]."""

    @abstractmethod
    def project_rewards(self, rewards: Tensor) -> Tensor:
        """Map rewards to the reward terms of their messages, [..., C] to [..., H]."""

    @abstractmethod
    def update(self, message: Tensor) -> Tensor:
        """Map each node's aggregated message to its next latent, [..., H] to [..., H]."""

    def combine_terms(self, successor_term: Tensor, reward_term: Tensor) -> Tensor:
        """Return the message, [..., H], for two terms of that shape: the semiring product in latent space."""
        return successor_term + reward_term

    def compute_messages(self, graph: Graph, latent: Tensor, reward_term: Tensor | None = None) -> Tensor:
        """Return the message of every action.

        :param graph: The graph to pass messages on.
        :param latent: [N, H], the node latents.
        :param reward_term: `project_rewards(graph.rewards)`, if the caller has cached it across steps.
        :return: [N, A, H], or [E, H] for a `RaggedGraph`.
        """
        if reward_term is None:
            reward_term = self.project_rewards(graph.rewards)
        return self.combine_terms(graph.gather_neighbors(self.project_latent(latent)), reward_term)

    def forward(self, graph: Graph, latent: Tensor, reward_term: Tensor | None = None) -> Tensor:
        """Run one step and return the next latents, [N, H]. The arguments are those of `compute_messages`."""
        return self.update(self.compute_messages(graph, latent, reward_term).amax(-2))

    def relax_edges(self, graph: RaggedGraph, latent: Tensor) -> Tensor:
        """Run one step on a graph whose edges are sorted by receiver, and return the next latents, [N, H]."""
        return self.update(segment_max(self.compute_messages(graph, latent), graph.offsets))

    def decode_messages(self, messages: Tensor) -> Tensor:
        """Decode the messages of actions to their Q-values as scores, [..., H] to [..., C]."""
        return self.decode(self.update(messages))

    def compute_candidate_scores(self, graph: RaggedGraph, latent: Tensor) -> Tensor:
        """Return the score, [E, 1], that each edge would give its receiver, for a graph with one channel."""
        return self.decode_messages(self.compute_messages(graph, latent))[:, :1]

    def unroll(self, graph: Graph, latent: Tensor, step_count: int) -> Tensor:
        """Run several steps in latent space, without decoding between them.

        :param graph: The graph to pass messages on.
        :param latent: [N, H], the initial node latents.
        :param step_count: The number of steps, T.
        :return: [T + 1, N, H], the initial latents followed by the latents after each step.
        """
        latents = [latent]
        reward_term = self.project_rewards(graph.rewards)
        for _ in range(step_count):
            latents.append(self(graph, latents[-1], reward_term))
        return torch.stack(latents)

    def cast_input(self, tensor: Tensor) -> Tensor:
        """Return `tensor` with the dtype and device of the network weights, or unchanged if there are none."""
        return tensor.to(next(iter(self.state_dict().values()), tensor))

    def copy_for_solver(self) -> Processor:
        """Return a float64 copy on the CPU, as the numpy-based solvers require."""
        return copy.deepcopy(self).to("cpu", torch.float64)


class ExactProcessor(Processor):
    """A processor that computes exact Bellman backups. Its latents are the scores, and it has no learned layers.

    :param channels: The number of value problems, C, which is also the latent width.
    :param algorithm: The algorithm whose semiring product forms the messages.
    """

    def __init__(self, channels: int = 1, algorithm: Algorithm = VALUE_ITERATION) -> None:
        super().__init__()
        self.algorithm = algorithm
        self.coding = algorithm.coding
        self.channels = self.width = channels

    @property
    def is_homogeneous(self) -> bool:
        return self.algorithm.mdp or self.algorithm.product_structure.is_homogeneous

    def encode(self, scores: Tensor) -> Tensor:
        return nn.functional.pad(scores, (0, self.channels - scores.shape[-1]))

    def decode(self, latent: Tensor) -> Tensor:
        return latent

    def project_latent(self, latent: Tensor) -> Tensor:
        return latent

    def project_rewards(self, rewards: Tensor) -> Tensor:
        return self.encode(rewards)

    def combine_terms(self, successor_term: Tensor, reward_term: Tensor) -> Tensor:
        return self.algorithm.multiply_scores(successor_term, reward_term)

    def update(self, message: Tensor) -> Tensor:
        return message
