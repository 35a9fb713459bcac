"""Tensor graphs whose nodes have any in-degree, for synchronous message passing in the path algorithms.

A *score* is a path value or an edge weight, transformed so that higher is better. Shapes: N nodes, E edges, H features
per node, C channels (independent problems on the same graph).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xlvin.executor.edges import EdgeList


@dataclass(frozen=True)
class RaggedGraph:
    """A list of edges as tensors. `graph[edge_indices]` selects those edges.

    Messages can be computed for edges in any order. Aggregating them requires that the edges are sorted by receiver,
    and that every node has at least one incoming edge.

    :param senders: [E], the node at which each edge starts.
    :param receivers: [E], the node at which each edge ends.
    :param rewards: [E, C], the scores of the edge weights, named so because message passing treats a node's incoming
        edges as its actions.
    :param node_count: The number of nodes, N.
    """

    senders: Tensor
    receivers: Tensor
    rewards: Tensor
    node_count: int

    @classmethod
    def from_edge_list(cls, edges: EdgeList, edge_scores: Tensor) -> RaggedGraph:
        """Return `edges` in their original order, with `edge_scores`, [E, C], as rewards, on the scores' device."""
        senders = torch.tensor(edges.senders, device=edge_scores.device)
        receivers = torch.tensor(edges.receivers, device=edge_scores.device)
        return cls(senders, receivers, edge_scores, edges.node_count)

    def __getitem__(self, edge_indices: Tensor) -> RaggedGraph:
        rewards = self.rewards.index_select(0, edge_indices)
        return RaggedGraph(self.senders[edge_indices], self.receivers[edge_indices], rewards, self.node_count)

    @property
    def offsets(self) -> Tensor:
        """[N + 1], the index of each node's first incoming edge. The edges must be sorted by receiver."""
        return torch.searchsorted(self.receivers, torch.arange(self.node_count + 1, device=self.receivers.device))

    def gather_neighbors(self, node_features: Tensor) -> Tensor:
        """Return the features of each edge's sender, [N, H] to [E, H]."""
        return node_features.index_select(0, self.senders)

    def iterate_active_subgraphs(
        self, source_mask: Tensor, identity_score: float
    ) -> Iterator[tuple[RaggedGraph, Tensor]]:
        """Yield the edges that carry messages in each step of a search from the sources, indefinitely.

        A node's latent cannot encode "unreachable", so a node sends no messages until it is reached. Each node also
        gets a self-loop that preserves its value, except in the step in which the node is first reached.

        :param source_mask: [N], true at the source nodes.
        :param identity_score: The score of an edge that leaves a path's value unchanged. The self-loops carry it.
        :return: Pairs of a subgraph, sorted by receiver, and the mask, [N], of the nodes reached after that step.
        """
        nodes = torch.arange(self.node_count, device=source_mask.device)
        self_loop_rewards = self.rewards.new_full((self.node_count, self.rewards.shape[1]), identity_score)
        graph = RaggedGraph(
            torch.cat([nodes, self.senders]),
            torch.cat([nodes, self.receivers]),
            torch.cat([self_loop_rewards, self.rewards]),
            self.node_count,
        )
        edge_order = graph.receivers.argsort(stable=True)
        graph = graph[edge_order]
        is_self_loop = edge_order < self.node_count
        is_reached = source_mask
        has_new_nodes = True
        while True:
            if has_new_nodes:
                was_reached = is_reached
                is_active = was_reached[graph.senders]
                is_reached = was_reached.index_fill(0, graph.receivers[is_active], True)
                subgraph = graph[(is_active | is_self_loop & ~is_reached[graph.senders]).nonzero()[:, 0]]
                has_new_nodes = not torch.equal(was_reached, is_reached)
            yield subgraph, is_reached
