"""The world model: a probabilistic ensemble for the next state, and a network for the reward and termination."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlvin.planning.data.history import advance_history
from xlvin.planning.data.rewards import RewardStatistics
from xlvin.planning.data.training_data import Batch
from xlvin.planning.layers import MLP, ResidualEnsemble, initialize_weights

MEMBER_COUNT = 2
DYNAMICS_DEPTH = 4  # hidden layers; narrow and deep networks predict contacts better than wide ones of the same cost
TYPICAL_DISAGREEMENT_QUANTILE = 0.9
MAX_DISAGREEMENT_RATIO = 5.0
BOUND_MARGIN = 0.5  # how far a predicted state may lie outside the observed range, in standard deviations


class Dynamics(NamedTuple):
    """The predicted effect of one action on each of N states."""

    next_states: Tensor  # [N, D], the ensemble's mean
    changes: Tensor  # [N, P], the mean change of the state, in units of `change_scale`
    member_outputs: Tensor  # [E, N, 2 * P], each member's change and the logit of its noise scale
    actions: Tensor  # [N, F]


class Prediction(NamedTuple):
    """The expected outcome of one action in each of N states."""

    next_states: Tensor  # [N, D]
    rewards: Tensor  # [N], in the env's units
    discounts: Tensor  # [N], gamma times the probability that the episode continues


class WorldModel(nn.Module):
    """Predict the next state, the reward and termination from a state and an action.

    The outcome network reads the *predicted* next state, in training too. It therefore learns the expected reward of a
    state and an action even if the transition is stochastic.

    :param state_size: D.
    :param action_size: F.
    :param hidden_size: The width of the planner's networks, which those of the model are proportional to.
    :param predicted_size: P, the size of the state without its history. The history is advanced exactly.
    """

    gamma: Tensor
    change_scale: Tensor  # [P], the root mean square change of the state in one step
    low: Tensor  # [P], the bounds on predicted states
    high: Tensor
    reward_means: Tensor  # [2], of non-terminal and of terminal transitions
    reward_scales: Tensor  # [2], their standard deviations
    has_terminated: Tensor  # 1 once an episode has terminated, and 0 before
    pessimism: Tensor  # the reward that is lost per multiple of `typical_disagreement` beyond the first
    typical_disagreement: Tensor  # between the members, on stored transitions

    def __init__(self, state_size: int, action_size: int, hidden_size: int, predicted_size: int | None = None) -> None:
        super().__init__()
        self.state_size = state_size
        self.predicted_size = predicted_size = predicted_size or state_size
        width = (5 * hidden_size + 7) // 8
        self.dynamics = ResidualEnsemble(
            MEMBER_COUNT, state_size + action_size, width, DYNAMICS_DEPTH, 2 * predicted_size, output_gain=0.1
        )
        # The outputs are the non-terminal reward, the terminal reward and the logit of termination.
        outcomes = MLP(state_size + predicted_size + action_size, (hidden_size + 1) // 2, 3)
        self.outcomes = initialize_weights(outcomes, output_gain=0.1)
        self.register_buffer("gamma", torch.tensor(0.0))
        self.register_buffer("has_terminated", torch.tensor(0.0))
        self.register_buffer("change_scale", torch.ones(predicted_size))
        self.register_buffer("low", torch.full((predicted_size,), -torch.inf))
        self.register_buffer("high", torch.full((predicted_size,), torch.inf))
        self.register_buffer("reward_means", torch.zeros(2))
        self.register_buffer("reward_scales", torch.zeros(2))
        self.register_buffer("pessimism", torch.tensor(0.0))
        self.register_buffer("typical_disagreement", torch.tensor(1.0))

    def update_reward_statistics(self, statistics: RewardStatistics) -> None:
        """Set the scales of the reward outputs."""
        rewards, terminated = statistics.rewards, statistics.terminated
        self.has_terminated.fill_(bool(terminated.any()))
        for index, group in enumerate((rewards[~terminated], rewards[terminated])):
            if len(group):
                self.reward_means[index] = group.mean()
                self.reward_scales[index] = group.std() if np.ptp(group) else 0.0

    def update_state_statistics(self, states: Tensor, next_states: Tensor, terminated: Tensor) -> None:
        """Set the scale of the predicted changes and the bounds on predicted states, from observed transitions."""
        states, next_states = states[:, : self.predicted_size], next_states[:, : self.predicted_size]
        changes = (next_states - states) * (1 - terminated).unsqueeze(1)
        self.change_scale.copy_(changes.square().mean(0).sqrt().clamp(min=1e-4))
        self.low.copy_(states.minimum(next_states).amin(0) - BOUND_MARGIN)
        self.high.copy_(states.maximum(next_states).amax(0) + BOUND_MARGIN)

    def update_typical_disagreement(self, states: Tensor, actions: Tensor) -> None:
        """Measure the members' disagreement on stored transitions, beyond which `pessimism` applies."""
        disagreements = self._compute_disagreements(self.predict_dynamics(states, actions))
        self.typical_disagreement.copy_(disagreements.quantile(TYPICAL_DISAGREEMENT_QUANTILE).clamp(min=1e-6))

    def predict_dynamics(
        self, states: Tensor, actions: Tensor, splits_rows: bool = False, is_bounded: bool = True
    ) -> Dynamics:
        """Run the ensemble on `states`, [N, D], and the features of `actions`, [N, F].

        :param splits_rows: Whether each member predicts its own block of rows, of which the count must then be a
            multiple of `MEMBER_COUNT`. This is cheaper than the mean, and rollouts then reflect the uncertainty.
        :param is_bounded: Whether the next states are clipped to slightly beyond the observed range.
        """
        inputs = torch.cat([states, actions], 1)
        if splits_rows:
            member_outputs = self.dynamics.forward(inputs.unflatten(0, (MEMBER_COUNT, -1))).view(1, len(states), -1)
        else:
            member_outputs = self.dynamics.forward(inputs)
        changes = member_outputs[..., : self.predicted_size].mean(0)
        next_states = self._apply_changes(states, actions, changes, is_bounded)
        return Dynamics(next_states, changes, member_outputs, actions)

    def sample_next_states(self, dynamics: Dynamics, noise: Tensor) -> Tensor:
        """Add the predicted aleatoric noise to the next states. `noise` is standard normal, [N, P]."""
        noise_scales = _to_noise_scales(dynamics.member_outputs.detach()[0, :, self.predicted_size :])
        offsets = noise_scales * noise * self.change_scale
        return dynamics.next_states + F.pad(offsets, (0, self.state_size - self.predicted_size))

    def predict_outcomes(self, steps: list[Dynamics]) -> tuple[Tensor, Tensor]:
        """Return the expected rewards and the probabilities of continuation of all `steps`, concatenated, each [N, 1].

        One call serves all levels of a tree, because on small batches a call costs more than its arithmetic.
        """
        inputs = torch.cat([torch.cat([step.next_states, step.changes, step.actions], 1) for step in steps])
        reward_outputs, termination_logits = self.outcomes.forward(inputs).split_with_sizes([2, 1], 1)
        rewards, terminal_rewards = self.reward_means.addcmul(reward_outputs, self.reward_scales).chunk(2, 1)
        termination_probabilities = termination_logits.sigmoid() * self.has_terminated
        rewards = rewards.lerp(terminal_rewards, termination_probabilities)
        if self.pessimism and len(steps[0].member_outputs) > 1:
            ratios = torch.cat([self._compute_disagreements(step) for step in steps]) / self.typical_disagreement
            rewards = rewards - self.pessimism * (ratios - 1).clamp(0, MAX_DISAGREEMENT_RATIO).unsqueeze(1)
        return rewards, 1 - termination_probabilities

    def predict(self, states: Tensor, actions: Tensor) -> Prediction:
        """Return the expected outcome of `actions`, [N, F], in `states`, [N, D]."""
        dynamics = self.predict_dynamics(states, actions)
        rewards, continuations = self.predict_outcomes([dynamics])
        return Prediction(dynamics.next_states, rewards[:, 0], self.gamma * continuations[:, 0])

    def compute_losses(
        self,
        states: Tensor,
        next_states: Tensor,
        batch: Batch,
        transition_gradient_scale: float,
        termination_log_odds_shift: float,
    ) -> dict[str, Tensor]:
        """Return the losses on a batch of observed transitions.

        :param states: The encoded observations of `batch`, [N, D].
        :param next_states: Its encoded next observations.
        :param batch: The transitions, whose rewards and terminations have shape [N, 1].
        :param transition_gradient_scale: A factor on the gradient of the transition loss with respect to `states`.
        :param termination_log_odds_shift: The log-odds that oversampling adds to terminations in `batch`. The model
            learns their probability without it.
        """
        actions, rewards, terminated = batch.actions, batch.rewards, batch.terminated
        inputs = torch.cat([states.detach().lerp(states, transition_gradient_scale), actions], 1)
        changes, noise_logits = self.dynamics.forward(inputs).chunk(2, -1)
        noise_scales = _to_noise_scales(noise_logits)
        target_changes = (next_states - states.detach())[:, : self.predicted_size] / self.change_scale
        errors = F.smooth_l1_loss(changes, target_changes.expand_as(changes), beta=0.02, reduction="none")
        # A Laplace likelihood keeps hard transitions, such as collisions, from blurring the others. The last factor
        # keeps them from being ignored (beta-NLL; Seitzer et al., 2022). No plan continues from a terminal state.
        weights = noise_scales.detach().sqrt() * (1 - terminated)
        losses = {"transition": ((errors / noise_scales + noise_scales.log()) * weights).mean()}

        mean_changes = changes.detach().mean(0)
        inputs = torch.cat([self._apply_changes(states, actions, mean_changes, False), mean_changes, actions], 1)
        reward_outputs, termination_logits = self.outcomes.forward(inputs).split_with_sizes([2, 1], 1)
        targets = ((rewards - self.reward_means) / self.reward_scales).nan_to_num(0, 0, 0)
        is_target = torch.cat([1 - terminated, terminated], 1)
        # The error is squared, because planning needs the mean reward, and a robust loss would ignore rare rewards.
        losses["reward"] = ((reward_outputs - targets) * is_target).square().sum() / len(states)
        if self.has_terminated:
            shifted_logits = termination_logits + termination_log_odds_shift
            losses["termination"] = F.binary_cross_entropy_with_logits(shifted_logits, terminated)
        return losses

    def _apply_changes(self, states: Tensor, actions: Tensor, changes: Tensor, is_bounded: bool) -> Tensor:
        has_history = self.predicted_size < self.state_size
        current_states = states[:, : self.predicted_size] if has_history else states
        next_states = current_states.addcmul(changes, self.change_scale)
        if is_bounded:
            next_states = next_states.clamp(self.low, self.high)
        if not has_history:
            return next_states
        return torch.cat([next_states, advance_history(states[:, self.predicted_size :], current_states, actions)], 1)

    def _compute_disagreements(self, dynamics: Dynamics) -> Tensor:
        """Return the mean absolute deviation of the members' changes from their mean, [N]."""
        return (dynamics.member_outputs[..., : self.predicted_size] - dynamics.changes).abs().mean((0, 2))


def _to_noise_scales(logits: Tensor) -> Tensor:
    """Map network outputs to noise scales from 0.01 to 3.01, in units of `change_scale`."""
    return 0.01 + 3 * (logits - 1).sigmoid()
