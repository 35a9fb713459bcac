"""Model-free baselines that accept maps of any size: a CNN, and a value iteration network (Tamar et al., 2016)."""

from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from benchmarks.maps.tasks import Task

HIDDEN_CHANNELS = 32
VIN_Q_CHANNELS = 10  # the number of abstract actions in the VIN's backup
TRAINING_ENV_COUNT = 16
# The best of four configurations for the VIN on mazes. The CNN learned with none of the four.
PPO_KWARGS: dict[str, Any] = {
    "gamma": 0.9,
    "learning_rate": 3e-3,
    "n_steps": 32,
    "batch_size": 128,
    "n_epochs": 4,
    "ent_coef": 0.01,
}


def _make_cell_encoder(observation_space: gym.spaces.Box, task: Task) -> nn.Module:
    """Return a strided convolution that maps the pixels of each grid cell to `HIDDEN_CHANNELS` features."""
    cell_size = task.cell_size_pixels
    return nn.Sequential(nn.Conv2d(observation_space.shape[0], HIDDEN_CHANNELS, cell_size, cell_size), nn.ReLU())


class CNNExtractor(BaseFeaturesExtractor):
    """A cell encoder, three 3x3 convolutions and global max pooling.

    :param observation_space: A space of channel-first maps.
    :param task: Provides the cell size.
    """

    def __init__(self, observation_space: gym.spaces.Box, task: Task) -> None:
        super().__init__(observation_space, HIDDEN_CHANNELS)
        layers: list[nn.Module] = []
        for _ in range(3):
            layers += [nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, padding=1), nn.ReLU()]
        self.layers = nn.Sequential(_make_cell_encoder(observation_space, task), *layers)

    def forward(self, maps: Tensor) -> Tensor:
        """Return the features of `maps`, [B, HIDDEN_CHANNELS]."""
        return self.layers(maps).amax((2, 3))


class VINExtractor(BaseFeaturesExtractor):
    """A value iteration network: a learned reward map, and a learned backup that is applied rows + columns times.

    :param observation_space: A space of channel-first maps.
    :param task: Provides the cell size and the agent's position.
    """

    def __init__(self, observation_space: gym.spaces.Box, task: Task) -> None:
        heading_count = task.get_agent_mask(torch.zeros(1, *observation_space.shape)).shape[1]
        super().__init__(observation_space, VIN_Q_CHANNELS * heading_count)
        self.get_agent_mask = task.get_agent_mask
        self.reward_network = nn.Sequential(
            _make_cell_encoder(observation_space, task),
            nn.Conv2d(HIDDEN_CHANNELS, 1, 1),
            nn.Conv2d(1, VIN_Q_CHANNELS, 3, padding=1),
        )
        self.backup = nn.Conv2d(1, VIN_Q_CHANNELS, 3, padding=1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        """Return the Q-values at the agent's cell in `maps`, [B, headings * VIN_Q_CHANNELS]."""
        rewards = self.reward_network(maps)
        q_values = rewards
        for _ in range(sum(rewards.shape[2:])):
            q_values = rewards + self.backup(q_values.max(1, keepdim=True).values.clamp(-1e6, 1e6))
        return torch.einsum("barc,bkrc->bka", q_values, self.get_agent_mask(maps)).flatten(1)


class VariableSizePolicy(ActorCriticPolicy):
    """An `ActorCriticPolicy` that skips SB3's observation shape check, so that `predict` accepts larger maps."""

    def obs_to_tensor(self, observation: Any) -> tuple[Tensor, bool]:
        """Return `observation` as a batch of maps, and whether it already had a batch dimension."""
        return torch.as_tensor(observation).reshape(-1, *observation.shape[-3:]), observation.ndim == 4


def make_baseline(extractor_class: type[BaseFeaturesExtractor], task: Task, seed: int) -> PPO:
    """Create a baseline agent.

    :param extractor_class: `CNNExtractor` or `VINExtractor`.
    :param task: The task to train on.
    :param seed: The training seed.
    :return: An untrained PPO model on `TRAINING_ENV_COUNT` envs with normalized rewards.
    """
    policy_kwargs = {
        "features_extractor_class": extractor_class,
        "features_extractor_kwargs": {"task": task},
        "ortho_init": extractor_class is CNNExtractor,  # orthogonal initialization makes the VIN's backup diverge
    }
    vec_env = make_vec_env(lambda: gym.make(task.env_id), TRAINING_ENV_COUNT, seed)
    env = VecNormalize(vec_env, norm_obs=False, gamma=PPO_KWARGS["gamma"])
    return PPO(VariableSizePolicy, env, seed=seed, device="cpu", policy_kwargs=policy_kwargs, **PPO_KWARGS)
