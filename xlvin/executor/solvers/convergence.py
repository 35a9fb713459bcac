"""Value iteration that backs up only the nodes with a successor whose value changed in the previous step.

A *processor* runs one step of a dynamic program by message passing, with a network or exactly. A message combines a
*successor term*, projected from the latents of an action's successors, with a *reward term*. Shapes: N nodes (states),
A actions per node, H latent width.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from xlvin.executor.graph import RegularGraph
from xlvin.executor.matrices import find_row_entries
from xlvin.executor.processor import Processor

OUTCOME_CHUNK_SIZE = 2**17  # action outcomes per tensor operation


class ConvergenceMonitor:
    """Run value iteration to a fixed point, and track which nodes still need a backup.

    Only the predecessors of changed nodes are recomputed, so propagating a value along a path of 1,000 steps costs
    about as much as a few sweeps of the full graph.

    :param processor: A processor of value iteration, in float64 on the CPU.
    :param graph: The MDP, with rewards of shape [N, A, 1].
    :param initial_value: The initial value of every node.
    :ivar values: [N], the current decoded values.
    :ivar reverse_adjacency: [N, N], sparse. Row n marks the nodes with an action that can lead to node n.
    """

    def __init__(self, processor: Processor, graph: RegularGraph, initial_value: float) -> None:
        self.processor = processor
        self.graph = graph
        node_count = len(graph.rewards)
        self.values = np.full(node_count, initial_value)
        latent = processor.encode(graph.rewards.new_full((node_count, 1), initial_value))
        self._successor_terms = processor.project_latent(latent)
        self._nodes_per_chunk = max(OUTCOME_CHUNK_SIZE // graph.weights[0].numel(), 1)
        is_possible = graph.weights.numpy() > 0
        successors = graph.successors.numpy()[is_possible]
        predecessors = is_possible.nonzero()[0]
        self.reverse_adjacency = sparse.csr_array(
            (np.ones(len(successors), bool), (successors, predecessors)), (node_count, node_count)
        )

    def iterate_values(self, absolute_tolerance: float, relative_tolerance: float) -> Iterator[np.ndarray]:
        """Yield `values` after each step, until no value changes. The array is updated in place between steps.

        :param absolute_tolerance: Changes up to `absolute_tolerance + relative_tolerance * abs(value)` are discarded.
        :param relative_tolerance: See `absolute_tolerance`.
        """
        processor = self.processor
        active_nodes = np.arange(len(self.values))
        while len(active_nodes):
            best_messages = [messages.amax(1) for messages in self._compute_message_chunks(active_nodes)]
            latent = processor.update(torch.cat(best_messages))
            new_values = processor.decode(latent).numpy()[:, 0]
            tolerances = absolute_tolerance + relative_tolerance * np.abs(new_values)
            has_changed = np.abs(new_values - self.values[active_nodes]) > tolerances
            changed_nodes = active_nodes[has_changed]
            self.values[changed_nodes] = new_values[has_changed]
            self._successor_terms.numpy()[changed_nodes] = processor.project_latent(latent).numpy()[has_changed]
            _, entry_indices = find_row_entries(self.reverse_adjacency, changed_nodes)
            active_nodes = np.unique(self.reverse_adjacency.indices[entry_indices])
            yield self.values

    def compute_action_values(self) -> np.ndarray:
        """Return the Q-values, [N, A], that the current node values imply."""
        chunks = self._compute_message_chunks(np.arange(len(self.values)))
        return torch.cat([self.processor.decode_messages(messages)[..., 0] for messages in chunks]).numpy()

    def _compute_message_chunks(self, nodes: np.ndarray) -> Iterator[Tensor]:
        """Yield the messages of the actions of `nodes`, [chunk size, A, H], one chunk of nodes at a time."""
        graph_tensors = self.graph.successors, self.graph.weights, self.graph.rewards
        for start in range(0, len(nodes), self._nodes_per_chunk):
            chunk_nodes = torch.from_numpy(nodes[start : start + self._nodes_per_chunk])
            chunk = RegularGraph(*(tensor.index_select(0, chunk_nodes) for tensor in graph_tensors))
            yield chunk.gather_neighbors(self._successor_terms) + self.processor.project_rewards(chunk.rewards)
