"""The training function of each agent in the spaces suite."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from benchmarks.control.agents import get_zoo_dqn_kwargs
from benchmarks.spaces.tasks import TASKS, Task
from xlvin import XLVIN, WorldModelCallback, XLVINDQNPolicy, XLVINPolicy, XLVINSACPolicy, save_world_model
from xlvin.agents.maskable import XLVINMaskablePolicy

type Trainer = Callable[[Task, int], BaseAlgorithm]  # maps a task and a seed to a trained model

# Values of the policy's `proposal` argument, the distribution from which the search tree samples candidate actions.
# The agent "XLVIN" covers the default for continuous actions, "gaussian".
ALTERNATIVE_ACTION_PROPOSALS = ["fixed", "policy", "sampler"]
# "End to end" means that the RL loss alone trains the planner. `WorldModelCallback` trains it on observed transitions.
POLICY_VARIANTS = ["MlpPolicy", "xlvin policy, end to end", "xlvin policy, WorldModelCallback"]
STATE_PRETRAINING_STEPS = 2000
# Tuned hyperparameters from RL Baselines3 Zoo 2.9.2 (MIT licence).
ZOO_SAC_KWARGS: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"learning_rate": 1e-3},
    "MountainCarContinuous-v0": {
        "batch_size": 512,
        "ent_coef": 0.1,
        "train_freq": 32,
        "gradient_steps": 32,
        "gamma": 0.9999,
        "tau": 0.01,
        "learning_starts": 0,
        "use_sde": True,
        "policy_kwargs": {"log_std_init": -3.67, "net_arch": [64, 64], "use_expln": True},
    },
}


class MinAtarCNN(BaseFeaturesExtractor):
    """The network of the MinAtar paper (Young and Tian, 2019): 16 3x3 filters, then a layer of 128 units.

    :param observation_space: A space of channel-last images.
    """

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, 128)
        height, width, channel_count = observation_space.shape
        self.layers = nn.Sequential(
            nn.Conv2d(channel_count, 16, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * (height - 2) * (width - 2), 128),
            nn.ReLU(),
        )

    def forward(self, observations: Tensor) -> Tensor:
        """Return the features [B, 128] of `observations` [B, height, width, channels]."""
        return self.layers(observations.permute(0, 3, 1, 2))


def _train_model(
    algorithm: Any, policy: Any, task: Task, seed: int, use_world_model_callback: bool = False, **kwargs: Any
) -> BaseAlgorithm:
    """Train `algorithm` for the budget of `task`, with its defaults overridden by `kwargs`."""
    model = algorithm(policy, task.make_env(), seed=seed, device="cpu", **kwargs)
    return model.learn(task.budget_steps, WorldModelCallback() if use_world_model_callback else None)


def _train_xlvin(task: Task, seed: int, **policy_kwargs: Any) -> BaseAlgorithm:
    """Train `XLVIN` with the policy's defaults overridden by `policy_kwargs`."""
    return _train_model(XLVIN, XLVINPolicy, task, seed, policy_kwargs=policy_kwargs)


def _train_with_frozen_world_model(task: Task, seed: int) -> BaseAlgorithm:
    """Train a world model on state vectors, freeze it, and train on pixels for the rest of the budget of `task`."""
    state_task = Task(task.env_id, STATE_PRETRAINING_STEPS)
    pixel_task = replace(task, budget_steps=task.budget_steps - STATE_PRETRAINING_STEPS)
    with TemporaryDirectory() as directory:
        path = Path(directory, "world_model.safetensors")
        save_world_model(_train_xlvin(state_task, seed + 1000), path)  # another seed, so that the episodes differ
        model = _train_xlvin(pixel_task, seed, world_model=path)
    model.num_timesteps += STATE_PRETRAINING_STEPS
    return model


def _train_zoo_sac(task: Task, seed: int) -> BaseAlgorithm:
    """Train SAC with the Zoo's hyperparameters for the env of `task`."""
    return _train_model(SAC, "MlpPolicy", task, seed, **ZOO_SAC_KWARGS[task.env_id])


def _make_variant_trainers(algorithm: Any, xlvin_policy: Any, **kwargs: Any) -> dict[str, Trainer]:
    """Return a trainer named "ALGORITHM, VARIANT" for each of `POLICY_VARIANTS`. `kwargs` are passed to `algorithm`."""
    trainers = [
        partial(_train_model, algorithm, "MlpPolicy", **kwargs),
        partial(_train_model, algorithm, xlvin_policy, **kwargs),
        partial(_train_model, algorithm, xlvin_policy, use_world_model_callback=True, **kwargs),
    ]
    return dict(zip((f"{algorithm.__name__}, {variant}" for variant in POLICY_VARIANTS), trainers, strict=True))


TRAINERS: dict[str, Trainer] = {
    "XLVIN": _train_xlvin,
    **{f"XLVIN, {name} proposal": partial(_train_xlvin, proposal=name) for name in ALTERNATIVE_ACTION_PROPOSALS},
    "Frozen world model": _train_with_frozen_world_model,
    "Zoo SAC": _train_zoo_sac,
    "PPO, CNN": partial(
        _train_model, PPO, "CnnPolicy", policy_kwargs={"features_extractor_class": MinAtarCNN, "net_arch": []}
    ),
    **_make_variant_trainers(PPO, XLVINPolicy),
    **_make_variant_trainers(DQN, XLVINDQNPolicy, **get_zoo_dqn_kwargs("CartPole-v1", TASKS["CartPole"].budget_steps)),
    **_make_variant_trainers(SAC, XLVINSACPolicy, **ZOO_SAC_KWARGS["Pendulum-v1"]),
    **_make_variant_trainers(MaskablePPO, XLVINMaskablePolicy),
}
