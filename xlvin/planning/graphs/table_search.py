"""The search for a finite set of observations: transition counts are the world model, and the executor solves it."""

from typing import cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor.graph import SparseGraph
from xlvin.executor.processor import Processor
from xlvin.planning.data.actions import DiscreteActionCodec
from xlvin.planning.data.rewards import RewardStatistics
from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.encoders.vectors import Encoder
from xlvin.planning.graphs.search import FittedSearch, Plan
from xlvin.planning.layers import ResizableModule
from xlvin.planning.training.trainer import Trainer

GREEDY_CHANNEL = 0
OPTIMISTIC_CHANNEL = 1
TYPICAL_HORIZON = 20  # a value is about this many rewards in magnitude
MAX_SWEEPS = 2000
CONVERGENCE_CHECK_INTERVAL = 10
TOLERANCE = 1e-4  # relative to `value_scale`
MAX_PAIRS = 2**22  # of a state and an action


class TableSearch(FittedSearch, ResizableModule):
    """The action values of every visited state. Acting is a lookup."""

    executor: Processor
    states: Tensor  # [N], sorted
    action_values: Tensor  # [N, A, 2], greedy and optimistic
    value_scale: Tensor

    def __init__(self, executor: Processor, action_count: int) -> None:
        super().__init__()
        self.executor, self.action_count = executor, action_count
        self.register_buffer("states", torch.tensor([-1]))
        self.register_buffer("action_values", torch.zeros(1, action_count, 2))
        self.register_buffer("value_scale", torch.tensor(1.0))

    @property
    def must_explore(self) -> bool:
        return True  # the bonus vanishes as the counts grow

    def forward(self, states: Tensor, optimistic: bool = False) -> Plan:
        channel = OPTIMISTIC_CHANNEL if optimistic else GREEDY_CHANNEL
        values = self.look_up_values(states[:, 0].long())[..., channel, None]
        return Plan(values, self.executor.encode(values.amax(1)) / self.value_scale)

    def look_up_values(self, states: Tensor) -> Tensor:
        """Return the action values of `states`, [B] to [B, A, 2]. They are 0 in a state that was never visited."""
        indices = torch.searchsorted(self.states, states.contiguous()).clamp(max=len(self.states) - 1)
        return self.action_values[indices] * (self.states[indices] == states).view(-1, 1, 1)


class TableTrainer(Trainer):
    """Build a graph with a node per visited state and an edge per observed outcome, and solve it to convergence."""

    def __init__(self, encoder: Encoder, search: TableSearch) -> None:
        self.encoder, self.search = encoder, search

    def get_fit_interval(self, transition_count: int) -> int:
        return min(max(10, transition_count // 400, self.search.action_values.numel() // 1000), 1000)

    def fit(self, training_data: TrainingData, previous_count: int) -> dict[str, float]:
        search, executor = self.search, self.search.executor
        statistics = RewardStatistics.compute(training_data)
        value_scale = min(TYPICAL_HORIZON, statistics.horizon) * statistics.root_mean_square
        states, graph, visit_counts = self._build_graph(training_data, statistics)
        # The previous greedy values are nearly right for the greedy channel, and a lower bound for the other.
        initial_values = search.look_up_values(states)[..., GREEDY_CHANNEL].amax(1).clamp(*statistics.value_bounds)
        latent = executor.encode(initial_values.unsqueeze(1).expand(-1, 2))
        reward_term = executor.project_rewards(graph.rewards)
        for sweep in range(1, MAX_SWEEPS + 1):
            previous_latent, latent = latent, executor(graph, latent, reward_term)
            is_check_due = sweep % CONVERGENCE_CHECK_INTERVAL == 0
            if is_check_due and (latent - previous_latent).abs().max() <= TOLERANCE * value_scale:
                break
        messages = executor.compute_messages(graph, latent, reward_term)
        search.states = states
        search.action_values = executor.decode_messages(messages)[..., :2].contiguous()
        search.value_scale.fill_(value_scale)
        return {"states": len(states), "untried_share": float(np.mean(visit_counts == 0)), "executor_steps": sweep}

    def _build_graph(
        self, training_data: TrainingData, statistics: RewardStatistics
    ) -> tuple[Tensor, SparseGraph, np.ndarray]:
        """Return the sorted states, their graph, and the visit count of each pair of a state and an action."""
        transitions, action_count = training_data.get_indexed_transitions(slice(None)), self.search.action_count
        continues = ~transitions.terminated
        next_observations = training_data.get_column("successors", np.flatnonzero(continues))
        observations = torch.cat([training_data.get_column("observations"), next_observations])
        states, node_indices = self.encoder(observations)[:, 0].long().unique(return_inverse=True)
        sources, targets = np.split(node_indices.cpu().numpy(), [len(continues)])
        pair_count, pairs = len(states) * action_count, sources * action_count + transitions.actions
        if pair_count > MAX_PAIRS:
            raise InputError(
                f"The tabular model has {len(states):,} states with {action_count:,} actions each, above the limit of "
                f"{MAX_PAIRS:,} pairs. Keep fewer transitions, or describe the states by features in a Box."
            )
        visit_counts = np.bincount(pairs, minlength=pair_count)
        divisors = visit_counts.clip(min=1)
        weights = training_data.gamma / divisors[pairs[continues]]
        edges = sparse.csr_array((weights, (pairs[continues], targets)), shape=(pair_count, len(states)))

        # An untried action is terminal, with the worst value in the greedy channel and the best in the other.
        mean_rewards, bonus = np.bincount(pairs, statistics.rewards, pair_count) / divisors, statistics.root_mean_square
        lowest_value, highest_value = statistics.value_bounds
        greedy_rewards = np.where(visit_counts > 0, mean_rewards, lowest_value)
        optimistic_rewards = np.where(
            visit_counts > 0, mean_rewards + bonus / np.sqrt(divisors), highest_value + 2 * statistics.horizon * bonus
        )
        # An action that the masks never permitted is the worst in both channels, or its state would stay attractive.
        is_permitted = self._find_permitted_pairs(training_data, sources, len(states))
        optimistic_rewards = np.where(is_permitted, optimistic_rewards, lowest_value)
        rewards = training_data.to_tensor(np.stack([greedy_rewards, optimistic_rewards], 1))
        offsets, successors = (torch.as_tensor(x, device=rewards.device).long() for x in (edges.indptr, edges.indices))
        graph = SparseGraph(offsets, successors, training_data.to_tensor(edges.data), rewards.view(len(states), -1, 2))
        return states, graph, visit_counts

    def _find_permitted_pairs(self, training_data: TrainingData, sources: np.ndarray, state_count: int) -> np.ndarray:
        """Return whether each pair of a state and an action is permitted by a stored mask, or has no known mask."""
        if not training_data.buffer.has_masks:
            return np.ones(1, bool)
        codec = cast(DiscreteActionCodec, training_data.actions)
        masks = np.zeros((state_count, codec.size), bool)
        np.logical_or.at(masks, sources, training_data.buffer.get_column("masks"))
        is_permitted = masks @ codec.encode(codec.from_indices(np.arange(codec.count))).T == codec.dimension_count
        return (is_permitted | ~masks.any(1, keepdims=True)).ravel()
