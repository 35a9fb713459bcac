"""The critic, which estimates action values without a search."""

import torch
from torch import Tensor, nn

from xlvin.planning.data.rewards import RewardStatistics
from xlvin.planning.layers import MLP, apply_normalized_relu, initialize_weights

TYPICAL_VALUE = 6.0  # in units of the reward scale; it corresponds to a network output of 1
ADVANTAGE_GAIN = 0.25  # advantages are smaller than values


class Critic(nn.Module):
    """Estimate Q(s, a) in the env's reward units.

    If the actions are enumerated, the network has a dueling head with one output per action. Otherwise the action's
    features are an input.

    :param state_size: D.
    :param action_size: F, the number of features of an action.
    :param hidden_size: The width of the hidden layers.
    :param action_table: The features of all A actions, [A, F], or None if they are not enumerated.
    """

    action_table: Tensor | None
    reward_scale: Tensor
    mean_value: Tensor  # the value of the average stored transition; the network predicts the difference from it

    def __init__(self, state_size: int, action_size: int, hidden_size: int, action_table: Tensor | None) -> None:
        super().__init__()
        sizes = (state_size + action_size, 1) if action_table is None else (state_size, 1 + len(action_table))
        self.layers = initialize_weights(MLP(sizes[0], hidden_size, sizes[1], apply_normalized_relu), 0.01)
        self.register_buffer("action_table", action_table, persistent=False)
        self.register_buffer("reward_scale", torch.tensor(1.0))
        self.register_buffer("mean_value", torch.tensor(0.0))

    @property
    def value_scale(self) -> Tensor:
        """The typical magnitude of a value."""
        return self.mean_value.abs().add(self.reward_scale, alpha=TYPICAL_VALUE)

    def update_statistics(self, statistics: RewardStatistics, gamma: float) -> None:
        """Set the offset and the scale of the outputs."""
        self.reward_scale.fill_(statistics.scale)
        self.mean_value.fill_(statistics.rewards.mean() / (1 - gamma * (1 - statistics.terminated.mean())))

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return the value of one action per state, [N, D] and [N, F] to [N, 1]."""
        if self.action_table is None:
            return self._to_values(self.layers.forward(torch.cat([states, actions], 1)))
        return self._evaluate_all_actions(states).gather(1, (actions @ self.action_table.T).argmax(1, keepdim=True))

    def evaluate_candidates(self, states: Tensor, candidates: Tensor) -> Tensor:
        """Return the values of `candidates`, [N, A, F] to [N, A]. They are all the actions if those are enumerated."""
        if self.action_table is not None:
            return self._evaluate_all_actions(states)
        inputs = torch.cat([states.unsqueeze(1).expand(-1, candidates.shape[1], -1), candidates], 2)
        return self._to_values(self.layers.forward(inputs)[..., 0])

    def _evaluate_all_actions(self, states: Tensor) -> Tensor:
        outputs = self.layers.forward(states)
        advantages = outputs[:, 1:]
        return self._to_values(outputs[:, :1].add(advantages - advantages.mean(1, keepdim=True), alpha=ADVANTAGE_GAIN))

    def _to_values(self, outputs: Tensor) -> Tensor:
        return self.mean_value.addcmul(outputs, self.reward_scale, value=TYPICAL_VALUE)
