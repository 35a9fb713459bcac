"""The legacy search on an ensemble world model, which is also the content of a world model file of format 1."""

import torch
from torch import Tensor, nn

from xlvin.executor.processor import Processor
from xlvin.planning.data.actions import ActionCodec
from xlvin.planning.graphs.frozen_search import SAMPLE_STATE_COUNT
from xlvin.planning.graphs.search import FittedSearch, Plan, TreeSearch
from xlvin.planning.graphs.tree import Level, Tree
from xlvin.planning.layers import MLP, Ensemble
from xlvin.planning.models.proposals import make_candidates, pair_states_with_actions
from xlvin.planning.models.world_model import Prediction
from xlvin.planning.settings import PlannerSettings

MEMBER_COUNT = 2
POTENTIAL_GAIN = 10.0
RESIDUAL_REWARD_GAIN = 1.1  # compensates for an L2 penalty in training
MAX_DEEPER_LEAF_COUNT = 1024  # of the tree of `plan_deeper`


class EnsembleWorldModel(nn.Module):
    """An ensemble for the next state, a network for the reward and termination, and a potential-based reward term.

    Buffers that `WorldModel` also has mean the same there.
    """

    gamma: Tensor
    has_terminated: Tensor
    potential_offset: Tensor
    change_scale: Tensor
    low: Tensor
    high: Tensor
    reward_means: Tensor
    reward_scales: Tensor

    def __init__(self, state_size: int, action_size: int, hidden_size: int) -> None:
        super().__init__()
        self.state_size = state_size
        self.dynamics = Ensemble(MEMBER_COUNT, state_size + action_size, hidden_size, 2 * state_size)
        self.outcomes = MLP(2 * state_size + action_size, hidden_size, 3)
        self.potential = MLP(state_size, hidden_size, 1)
        for name in ("gamma", "has_terminated", "potential_offset"):
            self.register_buffer(name, torch.tensor(0.0))
        for name in ("change_scale", "low", "high"):
            self.register_buffer(name, torch.ones(state_size))
        for name in ("reward_means", "reward_scales"):
            self.register_buffer(name, torch.zeros(2))

    def compute_potentials(self, states: Tensor) -> Tensor:
        """Return the potentials of `states`, [N, D] to [N], in units of `reward_scales[0]`."""
        return POTENTIAL_GAIN * self.potential.forward(states)[:, 0] - self.potential_offset

    def predict(self, states: Tensor, actions: Tensor) -> Prediction:
        """Return the expected outcome of `actions`, [N, F], in `states`, [N, D]."""
        changes = self.dynamics.forward(torch.cat([states, actions], 1))[..., : self.state_size].mean(0)
        next_states = states.addcmul(changes, self.change_scale).clamp(self.low, self.high)
        outputs = self.outcomes.forward(torch.cat([next_states, changes, actions], 1))
        potential_changes = self.compute_potentials(next_states) - self.compute_potentials(states)
        reward_outputs = torch.stack([RESIDUAL_REWARD_GAIN * outputs[:, 0] + potential_changes, outputs[:, 1]], 1)
        rewards, terminal_rewards = self.reward_means.addcmul(reward_outputs, self.reward_scales).unbind(1)
        termination_probabilities = outputs[:, 2].sigmoid() * self.has_terminated
        expected_rewards = rewards.lerp(terminal_rewards, termination_probabilities)
        return Prediction(next_states, expected_rewards, self.gamma * (1 - termination_probabilities))


class EnsembleSearch(TreeSearch, FittedSearch):
    """A tree that expands every candidate at every level. Each edge below the root repeats its action."""

    action_repeat = 2  # env steps per edge below the root
    frozen_planner_name = "frozen_ensemble"  # the key in `LEGACY_PLANNERS` that `write_world_model` records

    def __init__(self, executor: Processor, state_size: int, actions: ActionCodec, settings: PlannerSettings) -> None:
        candidates = make_candidates(actions, state_size, settings)
        width = max(state_size + actions.size, settings.resolved_hidden_size)
        super().__init__(executor, candidates, [candidates.count] * (settings.depth or 1), width)
        self.world_model = EnsembleWorldModel(state_size, actions.size, settings.resolved_hidden_size)
        self.value_head = MLP(state_size, settings.resolved_hidden_size, 1)
        if settings.uses_frozen_world_model:  # as in `FrozenSearch`
            self.register_buffer("sample_states", torch.zeros(SAMPLE_STATE_COUNT, state_size))
            self.requires_grad_(False)

    @property
    def exploration_reliability(self) -> float:
        return 0.0

    def plan_deeper(self, states: Tensor) -> Plan:
        is_within_limit = self.candidates.count ** (self.depth + 1) <= MAX_DEEPER_LEAF_COUNT
        return self.plan(states, self.depth + is_within_limit)

    def expand_tree(self, states: Tensor, depth: int) -> Tree:
        model, levels = self.world_model, []
        for level_index in range(depth):
            candidates = self.candidates.forward(states)
            states, actions = pair_states_with_actions(states, candidates)
            states, rewards, discounts = model.predict(states, actions)
            for _ in range(self.action_repeat - 1 if level_index else 0):
                states, next_rewards, next_discounts = model.predict(states, actions)
                rewards, discounts = rewards.addcmul(discounts, next_rewards), discounts * next_discounts
            shape = (-1, self.candidates.count, 1)
            levels.append(Level(discounts.view(shape), rewards.view(shape), candidates))
        potential_values = model.reward_scales[0] * model.compute_potentials(states)
        return Tree(levels, self.value_scale * self.value_head.forward(states) - potential_values.unsqueeze(1))
