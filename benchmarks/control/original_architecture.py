"""The architecture of the XLVIN paper (Deac et al., 2021), as an ablation.

The executor, a frozen GNN that is pre-trained on value iteration, receives learned latent states instead of encoded
scalar values. The encoder and the transition model are trained by the PPO loss and the TransE contrastive loss. There
is no reward model.
"""

from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from xlvin import load_executor
from xlvin.planning.graphs.tree import Level
from xlvin.planning.layers import MLP
from xlvin.planning.training.losses import compute_contrastive_loss
from xlvin.planning.training.optimization import run_gradient_steps

TREE_DEPTH = 2
GAMMA = 0.99
HIDDEN_UNITS = 64
GRADIENT_STEPS_PER_ROLLOUT = 200
BATCH_SIZE = 128
LEARNING_RATE = 1e-3


class LatentTreeExtractor(BaseFeaturesExtractor):
    """A features extractor that runs the executor on a search tree of latent states with zero rewards.

    :param observation_space: A space of feature vectors.
    :param action_count: The number of discrete actions, which is the branching factor of the tree.
    """

    def __init__(self, observation_space: spaces.Box, action_count: int) -> None:
        executor = load_executor().float()
        super().__init__(observation_space, 2 * executor.width)
        self.executor = executor
        self.action_count = action_count
        self.encoder = MLP(observation_space.shape[0], HIDDEN_UNITS, executor.width)
        self.translations = MLP(executor.width, HIDDEN_UNITS, action_count * executor.width)

    def expand_nodes(self, latents: Tensor) -> tuple[Level, Tensor]:
        """Return the outgoing edges of `latents` [N, D], and the successor latent for each action [N * A, D]."""
        children = latents.unsqueeze(1) + self.translations(latents).view(len(latents), self.action_count, -1)
        zeros = torch.zeros_like(children[..., :1])
        return Level(weights=zeros + GAMMA, rewards=zeros, actions=zeros), children.flatten(0, 1)

    def forward(self, observations: Tensor) -> Tensor:
        """Return the root latents of `observations` before and after the executor, concatenated to [B, 2 * D]."""
        root_latents = self.encoder(observations)
        levels, latents = [], root_latents
        for _ in range(TREE_DEPTH):
            level, latents = self.expand_nodes(latents)
            levels.append(level)
        for level in reversed(levels):
            latents = self.executor(level, latents)
        return torch.cat([root_latents, latents], 1)


class TransECallback(BaseCallback):
    """Before each rollout, train the `LatentTreeExtractor` on the previous rollout. PPO must have a single env."""

    model: PPO

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        buffer = self.model.rollout_buffer
        self.observations = torch.tensor(buffer.observations[:, 0])
        self.actions = torch.tensor(buffer.actions).long()
        # The steps whose next observation belongs to the same episode.
        self.transition_indices = np.flatnonzero(buffer.episode_starts[1:, 0] == 0)

    def _on_rollout_start(self) -> None:
        if self.num_timesteps:
            extractor = cast(LatentTreeExtractor, self.model.policy.features_extractor)
            losses = (self._compute_losses(extractor) for _ in range(GRADIENT_STEPS_PER_ROLLOUT))
            run_gradient_steps(extractor.parameters(), losses, GRADIENT_STEPS_PER_ROLLOUT, LEARNING_RATE)

    def _compute_losses(self, extractor: LatentTreeExtractor) -> dict[str, Tensor]:
        """Return the two terms of the TransE loss on a random minibatch of transitions."""
        indices = np.random.choice(self.transition_indices, BATCH_SIZE)
        next_observations = self.observations[indices + 1]
        next_latents = extractor.encoder(next_observations)
        _, children = extractor.expand_nodes(extractor.encoder(self.observations[indices]))
        predictions = children[torch.arange(BATCH_SIZE) * extractor.action_count + self.actions[indices].flatten()]
        return {
            "transition": F.mse_loss(predictions, next_latents),
            "hinge": compute_contrastive_loss(next_latents, next_observations).mean(),
        }
