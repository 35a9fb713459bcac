"""The landmark graph, which directs exploration towards rarely visited states, hundreds of env steps ahead.

Its nodes are visited states and predicted states just beyond them. An edge repeats one action in the world model. The
reward of an edge is the novelty of its node, and the executor solves the graph by value iteration.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from xlvin.executor.graph import RegularGraph
from xlvin.executor.processor import Processor
from xlvin.planning.config import LandmarkConfig
from xlvin.planning.layers import ResizableModule
from xlvin.planning.models.proposals import pair_states_with_actions
from xlvin.planning.models.world_model import WorldModel

MAX_NODES = 1200
DENSITY_NEIGHBOR_COUNT = 10  # novelty is the mean distance to this many visited states
NEIGHBOR_TOLERANCE = 0.7  # the relative error in distance that the approximate neighbor search allows


class LandmarkGraph(ResizableModule):
    """Landmark states with their exploration values. Any other state takes the values of its nearest landmarks."""

    nodes: Tensor  # [N, D]
    values: Tensor  # [N], the discounted sum of future novelty bonuses, in the env's reward units
    reliability: Tensor  # from 0 to 1; it is low if the landmarks are too sparse to interpolate between

    def __init__(self, state_size: int, config: LandmarkConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("nodes", torch.zeros(1, state_size))
        self.register_buffer("values", torch.zeros(1))
        self.register_buffer("reliability", torch.tensor(0.0))

    def forward(self, states: Tensor) -> Tensor:
        """Return the exploration value of each state, [B, D] to [B]."""
        neighbor_count = min(self.config.neighbor_count, len(self.nodes))
        distances, indices = torch.cdist(states, self.nodes).topk(neighbor_count, largest=False, sorted=False)
        return (_compute_interpolation_weights(distances) * self.values[indices]).sum(1)

    def compute_bonuses(self, model: WorldModel, states: Tensor, candidates: Tensor) -> Tensor:
        """Return the exploration value of repeating each of `candidates`, [B, A, F], in `states`, as [B, A]."""
        next_states, discounts = self._repeat_actions(model, states, candidates)
        return (discounts * self.forward(next_states)).view(candidates.shape[:2])

    def solve(
        self,
        model: WorldModel,
        executor: Processor,
        propose_actions: Callable[[Tensor], Tensor],
        visited_states: Tensor,
        max_bonus: float,
        rng: np.random.Generator,
    ) -> None:
        """Rebuild the graph and compute its values.

        :param model: Predicts the edges.
        :param executor: Computes the backups.
        :param propose_actions: Maps states [N, D] to the features of their edges' actions, [N, A, F].
        :param visited_states: [V, D].
        :param max_bonus: The reward per env step in the most novel states, if the graph is reliable.
        :param rng: Selects the landmarks.
        """
        config = self.config
        action_count = propose_actions(visited_states[:1]).shape[1]
        max_nodes = max(min(MAX_NODES, config.max_edges // action_count), 2)
        known_states = _subsample_on_grid(visited_states, max_nodes // 2, rng)
        frontier, discounts = self._repeat_actions(model, known_states, propose_actions(known_states))
        continues = discounts > model.gamma**config.action_repeat / 2
        nodes = _subsample_on_grid(torch.cat([known_states, frontier[continues]]), max_nodes, rng)

        next_states, discounts = self._repeat_actions(model, nodes, propose_actions(nodes))
        distances, successors = _find_neighbors(nodes, next_states, config.neighbor_count)
        sparsity = _find_neighbors(visited_states, nodes, DENSITY_NEIGHBOR_COUNT)[0].mean(1)
        novelty = (sparsity / sparsity.quantile(0.99).clamp(min=1e-6)).clamp(max=1).square()
        reliability = 1 / (1 + (distances[:, 0].median() / config.resolution) ** 4)
        reliability = reliability.clamp(min=1e-6)  # 0 disables the bonus
        self.reliability.copy_(reliability * (reliability >= config.min_reliability))
        discounts = discounts.view(len(nodes), action_count, 1)
        graph = RegularGraph(
            successors=successors.view(len(nodes), action_count, -1),
            weights=discounts * _compute_interpolation_weights(distances).view(len(nodes), action_count, -1),
            rewards=discounts * novelty.view(-1, 1, 1) * config.action_repeat,
        )
        latent, reward_term = executor.encode(nodes.new_zeros(len(nodes), 1)), executor.project_rewards(graph.rewards)
        for _ in range(config.sweep_count):
            latent = executor(graph, latent, reward_term)
        self.nodes = nodes
        self.values = max_bonus * self.reliability * executor.decode(latent)[:, 0]

    def _repeat_actions(self, model: WorldModel, states: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the final state, [N * A, D], and the discount, [N * A], of each candidate's edge."""
        states, actions = pair_states_with_actions(states, candidates)
        steps = []
        for _ in range(self.config.action_repeat):
            steps.append(model.predict_dynamics(states, actions))
            states = steps[-1].next_states
        return states, (model.gamma * model.predict_outcomes(steps)[1]).view(len(steps), -1).prod(0)


def _compute_interpolation_weights(distances: Tensor) -> Tensor:
    """Return inverse-distance weights that sum to 1 in each row."""
    weights = 1 / (distances + 1e-3)
    return weights / weights.sum(1, keepdim=True)


def _find_neighbors(points: Tensor, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances and the indices of the `count` nearest `points` to each query, both [Q, count]."""
    tree = KDTree(points.cpu().numpy(), leafsize=32, balanced_tree=False)
    distances, indices = tree.query(
        queries.cpu().numpy(), range(1, min(count, len(points)) + 1), eps=NEIGHBOR_TOLERANCE
    )
    return torch.as_tensor(distances).to(points), torch.as_tensor(indices, device=points.device)


def _subsample_on_grid(states: Tensor, max_count: int, rng: np.random.Generator) -> Tensor:
    """Return the first state in each cell of about the finest grid that has at most `max_count` occupied cells."""
    points, hash_coefficients = states.cpu().numpy(), rng.integers(1, 2**40, states.shape[1])
    for cell_size in 0.02 * 1.3 ** np.arange(24):
        indices = np.unique(np.floor(points / cell_size).astype(np.int64) @ hash_coefficients, return_index=True)[1]
        if len(indices) <= max_count:
            break
    return states[torch.from_numpy(indices[:max_count])]
