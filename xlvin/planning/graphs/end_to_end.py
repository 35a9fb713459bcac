"""The searches of a planner that stores no transitions. The SB3 algorithm's loss alone trains their networks."""

import torch
from torch import Tensor

from xlvin.executor.processor import Processor
from xlvin.planning.data.actions import ActionCodec
from xlvin.planning.graphs.search import Plan, Search, TreeSearch
from xlvin.planning.graphs.tree import Level, Tree
from xlvin.planning.layers import MLP
from xlvin.planning.models.proposals import make_candidates, pair_states_with_actions
from xlvin.planning.settings import PlannerSettings

INITIAL_CONTINUATION_LOGIT = 3.0  # about 0.95; a policy does not know gamma, so the continuation is also the discount


class EndToEndSearch(TreeSearch):
    """One network predicts each action's translation of the state, as in TransE, its reward and its continuation.

    The network has outputs for each action if all actions are expanded, and otherwise takes the action as an input.
    """

    def __init__(self, executor: Processor, state_size: int, actions: ActionCodec, settings: PlannerSettings) -> None:
        candidates = make_candidates(actions, state_size, settings)
        width = max(state_size + actions.size, settings.resolved_hidden_size)
        super().__init__(executor, candidates, [candidates.count] * (settings.depth or 1), width)
        self.output_sizes = [state_size, 1, 1]
        self.value_head = MLP(state_size, settings.resolved_hidden_size, executor.channels)
        head_count = candidates.count if candidates.enumerates_all_actions else 1
        input_size = state_size if candidates.enumerates_all_actions else state_size + actions.size
        self.model = MLP(input_size, settings.resolved_hidden_size, head_count * sum(self.output_sizes))
        with torch.no_grad():
            self.model.last_bias.view(head_count, -1)[:, -1] = INITIAL_CONTINUATION_LOGIT

    @property
    def channel_count(self) -> int:
        return self.executor.channels

    def expand_tree(self, states: Tensor, depth: int) -> Tree:
        levels = []
        for _ in range(depth):
            actions = self.candidates.forward(states)
            is_enumerated = self.candidates.enumerates_all_actions
            inputs = states if is_enumerated else torch.cat(pair_states_with_actions(states, actions), 1)
            outputs = self.model.forward(inputs).view(states.shape[0], self.candidates.count, -1)
            changes, rewards, continuation_logits = outputs.split_with_sizes(self.output_sizes, -1)
            levels.append(Level(continuation_logits.sigmoid(), rewards.expand(-1, -1, self.executor.channels), actions))
            states = (states.unsqueeze(1) + changes).flatten(0, 1)
        return Tree(levels, self.value_head.forward(states))


class ActionScorer(Search):
    """The end-to-end search for `executor="none"`: a network scores each action from the state."""

    executor = None
    value_scale: Tensor

    def __init__(self, state_size: int, actions: ActionCodec, settings: PlannerSettings) -> None:
        super().__init__()
        self.candidates = make_candidates(actions, state_size, settings)
        if self.candidates.enumerates_all_actions:  # a value, and the advantage of each action
            self.layers = MLP(state_size, settings.resolved_hidden_size, 1 + self.candidates.count)
        else:
            self.layers = MLP(state_size + actions.size, settings.resolved_hidden_size, 1)
        self.register_buffer("value_scale", torch.tensor(1.0))

    def forward(self, states: Tensor, optimistic: bool = False) -> Plan:
        candidates = None if self.candidates.enumerates_all_actions else self.candidates(states)
        if candidates is None:
            outputs = self.layers(states)
            scores = outputs[:, :1] + outputs[:, 1:]
        else:
            scores = self.layers(torch.cat(pair_states_with_actions(states, candidates), 1)).view(len(states), -1)
        return Plan(self.value_scale * scores.unsqueeze(-1), scores.detach().amax(1, keepdim=True), None, candidates)
