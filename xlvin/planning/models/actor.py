"""The actor of a fitted planner."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from xlvin.planning.config import ActorCriticConfig
from xlvin.planning.data.actions import ActionCodec
from xlvin.planning.layers import MLP, initialize_weights, to_float_tensor
from xlvin.planning.models.critic import Critic
from xlvin.planning.models.proposals import AllActions, Candidates, make_candidates
from xlvin.planning.models.support import ActionSupport
from xlvin.planning.settings import PlannerSettings

TANH_GAIN = 1.1  # lets the mean reach the bounds
MAX_OFFSET = 0.4  # from the mean to a candidate; a search far from the actor's actions finds the model's errors
EXPLORATION_OFFSET_GAIN = 5.0  # makes the longest offset span the range of one dimension
MIN_LOG_STD = -3.0
MIN_ENTROPY_WEIGHT = 1e-4
ENTROPY_TUNING_RATE = 0.01
SATURATION_PENALTY = 0.5  # on the squared mean before tanh, where the gradient vanishes; relative to the entropy


class GaussianActor(Candidates):
    """A Gaussian policy over a `Box`, clipped to its bounds. It follows the gradient of the return.

    Its candidates are the mean, and pairs of opposite offsets from it whose lengths span a factor of 8.
    """

    is_differentiable = True
    offsets: Tensor  # [A, F]
    entropy_weight: Tensor

    def __init__(self, actions: ActionCodec, state_size: int, settings: PlannerSettings) -> None:
        super().__init__(actions, cast(int, settings.candidates))
        self.layers = initialize_weights(
            MLP(state_size, settings.resolved_hidden_size, 2 * self.size), output_gain=0.01
        )
        lengths = np.geomspace(MAX_OFFSET, MAX_OFFSET / 8, self.count // 2)
        directions = np.random.default_rng(0).normal(size=(len(lengths), self.size))
        offsets = directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]
        pairs = np.stack([offsets, -offsets], 1).reshape(-1, self.size)
        self.register_buffer("offsets", to_float_tensor(np.concatenate([0 * pairs[:1], pairs])[: self.count]))
        self.register_buffer("entropy_weight", torch.tensor(0.1))

    def forward(self, states: Tensor) -> Tensor:
        return (self._compute_mode(states).unsqueeze(1) + self.offsets).clamp(-1, 1)

    def propose_exploratory_actions(self, states: Tensor) -> Tensor:
        return self._compute_mode(states).unsqueeze(1).add(self.offsets, alpha=EXPLORATION_OFFSET_GAIN).clamp(-1, 1)

    def select_actions(self, states: Tensor, critic: Critic) -> Tensor:
        return self.restrict(states, self._compute_mode(states))

    def sample_actions(
        self,
        states: Tensor,
        critic: Critic,
        config: ActorCriticConfig,
        rng: np.random.Generator,
        masks: Tensor | None = None,
    ) -> Tensor:
        return self.sample(states, rng)

    def sample(self, states: Tensor, rng: np.random.Generator, std_scale: float = 1.0) -> Tensor:
        """Return one random action per state, [N, F], with the standard deviation multiplied by `std_scale`."""
        raw_means, log_stds = self._compute_distribution(states)
        noise = torch.from_numpy(rng.normal(0, std_scale, raw_means.shape)).to(states)
        return self.restrict(states, (log_stds.exp() * noise).add(raw_means.tanh(), alpha=TANH_GAIN).clamp(-1, 1))

    def compute_loss(
        self, states: Tensor, critic: Critic, config: ActorCriticConfig, rng: np.random.Generator
    ) -> Tensor:
        raw_means, log_stds = self._compute_distribution(states)
        entropy_deficit = min(max(math.log(config.target_action_std) - float(log_stds.detach().mean()), -1), 1)
        weight = float(self.entropy_weight) * math.exp(ENTROPY_TUNING_RATE * entropy_deficit)
        weight = min(max(weight, MIN_ENTROPY_WEIGHT), config.max_entropy_weight)
        self.entropy_weight.fill_(weight)
        return log_stds.sub(raw_means.square(), alpha=SATURATION_PENALTY).sum() * (-weight / len(states))

    def _compute_mode(self, states: Tensor) -> Tensor:
        return (TANH_GAIN * self.layers.forward(states)[:, : self.size].tanh()).clamp(-1, 1)

    def _compute_distribution(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean before tanh and the log standard deviation, each [N, F]."""
        raw_means, std_logits = self.layers.forward(states).chunk(2, 1)
        return raw_means, MIN_LOG_STD * (std_logits - 1).sigmoid()


def make_actor_and_critic(
    actions: ActionCodec, state_size: int, settings: PlannerSettings
) -> tuple[Candidates, Critic]:
    """Return the actor that `settings.proposal` names, and a critic for its actions."""
    make_actor = GaussianActor if settings.proposal == "gaussian" else make_candidates
    actor = make_actor(actions, state_size, settings)
    actor.support = ActionSupport(actions, state_size, settings.resolved_hidden_size)
    action_table = actor.table if isinstance(actor, AllActions) else None
    return actor, Critic(state_size, actions.size, settings.resolved_hidden_size, action_table)
