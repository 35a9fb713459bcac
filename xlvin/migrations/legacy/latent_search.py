"""The legacy search on a task latent."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlvin.executor.processor import Processor
from xlvin.planning.data.actions import ActionCodec
from xlvin.planning.graphs.search import FittedSearch, TreeSearch
from xlvin.planning.graphs.tree import Level, Tree
from xlvin.planning.layers import MLP
from xlvin.planning.models.proposals import AllActions, Candidates, make_candidates, pair_states_with_actions
from xlvin.planning.models.world_model import Prediction
from xlvin.planning.settings import PlannerSettings


class LatentWorldModel(nn.Module):
    """One network predicts the translation of the latent, the reward and the logit of continuation.

    It has outputs for each action if the actions are enumerated, and otherwise takes the action as an input.
    """

    action_table: Tensor | None  # [A, F], if the actions are enumerated
    gamma: Tensor
    reward_scale: Tensor

    def __init__(self, state_size: int, candidates: Candidates, hidden_size: int) -> None:
        super().__init__()
        self.output_sizes = [state_size, 1, 1]
        action_table = candidates.table if isinstance(candidates, AllActions) else None
        input_size = state_size + candidates.size if action_table is None else state_size
        head_count = 1 if action_table is None else candidates.count
        self.network = MLP(input_size, hidden_size, head_count * sum(self.output_sizes))
        self.register_buffer("action_table", action_table, persistent=False)
        self.register_buffer("gamma", torch.tensor(0.0))
        self.register_buffer("reward_scale", torch.tensor(1.0))

    def predict_candidates(self, states: Tensor, candidates: Tensor) -> Prediction:
        """Return the outcomes of `candidates`, [N, A, F], in N * A rows. Enumerated actions must all be included."""
        paired_states, actions = pair_states_with_actions(states, candidates)
        inputs = torch.cat([paired_states, actions], 1) if self.action_table is None else states
        return self._to_prediction(paired_states, self.network.forward(inputs).view(-1, sum(self.output_sizes)))

    def predict(self, states: Tensor, actions: Tensor) -> Prediction:
        """Return the expected outcome of `actions`, [N, F], in `states`, [N, D]."""
        if self.action_table is None:
            return self.predict_candidates(states, actions.unsqueeze(1))
        outputs = self.network.forward(states).unflatten(1, (len(self.action_table), -1))
        action_indices = (actions @ self.action_table.T).argmax(1)
        return self._to_prediction(states, outputs.take_along_dim(action_indices.view(-1, 1, 1), 1)[:, 0])

    def _to_prediction(self, states: Tensor, outputs: Tensor) -> Prediction:
        changes, rewards, continuation_logits = outputs.split_with_sizes(self.output_sizes, 1)
        next_states = F.layer_norm(states + changes, self.output_sizes[:1])
        return Prediction(
            next_states, self.reward_scale * rewards[:, 0], self.gamma * continuation_logits[:, 0].sigmoid()
        )


class LatentSearch(TreeSearch, FittedSearch):
    """A tree that expands every candidate at every level, and evaluates its leaves with a value head."""

    def __init__(self, executor: Processor, state_size: int, actions: ActionCodec, settings: PlannerSettings) -> None:
        candidates = make_candidates(actions, state_size, settings)
        width = max(state_size + actions.size, settings.resolved_hidden_size)
        super().__init__(executor, candidates, [candidates.count] * (settings.depth or 1), width)
        self.value_head = MLP(state_size, settings.resolved_hidden_size, 1)
        self.world_model = LatentWorldModel(state_size, candidates, settings.resolved_hidden_size)

    def expand_tree(self, states: Tensor, depth: int) -> Tree:
        levels, shape = [], (-1, self.candidates.count, 1)
        for _ in range(depth):
            candidates = self.candidates.forward(states)
            states, rewards, discounts = self.world_model.predict_candidates(states, candidates)
            levels.append(Level(discounts.view(shape), rewards.view(shape), candidates))
        return Tree(levels, self.value_scale * self.value_head.forward(states))
