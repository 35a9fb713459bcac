"""MDPs as graphs for message passing: each node is a state, and each action leads to weighted successor nodes.

Shapes: N nodes, A actions per node, O outcomes per action, H features per node, C channels (independent reward
functions on the same graph).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor


class Graph(Protocol):
    """The interface that message passing needs from a graph with A actions per node."""

    @property
    def rewards(self) -> Tensor:
        """The expected reward of each action, [N, A, C]."""

    def gather_neighbors(self, node_features: Tensor) -> Tensor:
        """Return the discounted expectation of the features of each action's successors.

        :param node_features: [N, H].
        :return: [N, A, H].
        """


@dataclass(frozen=True)
class RegularGraph:
    """A `Graph` in which every action has the same number of outcomes, O.

    :param successors: [N, A, O], the node that each outcome leads to.
    :param weights: [N, A, O], the discount factor times the probability of each outcome.
    :param rewards: [N, A, C], the expected reward of each action.
    """

    successors: Tensor
    weights: Tensor
    rewards: Tensor

    def gather_neighbors(self, node_features: Tensor) -> Tensor:
        """Return the weighted sum of the features of each action's successors, [N, H] to [N, A, H]."""
        outcome_features = node_features.index_select(0, self.successors.flatten()).unflatten(0, self.successors.shape)
        return (self.weights.unsqueeze(-1) * outcome_features).sum(-2)


@dataclass(frozen=True)
class SparseGraph:
    """A `Graph` whose actions have any number of outcomes, stored as a CSR matrix with one row per node and action.

    :param offsets: [N * A + 1], the CSR row offsets. Row `n * A + a` is action a of node n.
    :param successors: [total outcome count], the node that each outcome leads to.
    :param weights: [total outcome count], the discount factor times the probability of each outcome.
    :param rewards: [N, A, C], the expected reward of each action.
    """

    offsets: Tensor
    successors: Tensor
    weights: Tensor
    rewards: Tensor

    def gather_neighbors(self, node_features: Tensor) -> Tensor:
        """Return the weighted sum of the features of each action's successors, [N, H] to [N, A, H]."""
        weighted_sums = F.embedding_bag(
            self.successors,
            node_features,
            self.offsets,
            mode="sum",
            per_sample_weights=self.weights,
            include_last_offset=True,
        )
        return weighted_sums.unflatten(0, self.rewards.shape[:2])

    def split_nodes(self, chunk_size: int) -> Iterator[SparseGraph]:
        """Yield the actions of `chunk_size` consecutive nodes at a time. Successors still index the full graph."""
        action_count = self.rewards.shape[1]
        for start in range(0, len(self.rewards), chunk_size):
            offsets = self.offsets[start * action_count : (start + chunk_size) * action_count + 1]
            outcomes = slice(offsets[0], offsets[-1])
            rewards = self.rewards[start : start + chunk_size]
            yield SparseGraph(offsets - offsets[0], self.successors[outcomes], self.weights[outcomes], rewards)
