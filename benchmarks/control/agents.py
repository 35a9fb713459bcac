"""The agents of the control suite: XLVIN, its ablations, and SB3's PPO and DQN."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.control.original_architecture import LatentTreeExtractor, TransECallback
from xlvin import XLVIN, WorldModelCallback, XLVINPolicy

# Tuned hyperparameters from RL Baselines3 Zoo 2.9.2 (MIT licence), which has none for FrozenLake and Taxi.
# `exploration_steps` is the duration of the epsilon decay in the Zoo's own run.
# fmt: off
_SHARED_PPO_KWARGS = {"n_envs": 16, "n_epochs": 4}
_SHARED_DQN_KWARGS = {"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0,
                      "train_freq": 4, "target_update_interval": 250, "gradient_steps": -1,
                      "exploration_final_eps": 0.1, "exploration_steps": 12_000}
ZOO_PPO_KWARGS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"n_envs": 8, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20,
                    "learning_rate": LinearSchedule(1e-3, 0, 1), "clip_range": LinearSchedule(0.2, 0, 1)},
    "Acrobot-v1": {**_SHARED_PPO_KWARGS, "normalize": True, "n_steps": 256, "gae_lambda": 0.94},
    "MountainCar-v0": {**_SHARED_PPO_KWARGS, "normalize": True, "n_steps": 16, "gae_lambda": 0.98},
    "LunarLander-v3": {**_SHARED_PPO_KWARGS, "n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "ent_coef": 0.01},
}
ZOO_DQN_KWARGS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000,
                    "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128,
                    "exploration_final_eps": 0.04, "exploration_steps": 8000},
    "Acrobot-v1": _SHARED_DQN_KWARGS,
    "MountainCar-v0": {"learning_rate": 4e-3, "batch_size": 128, "buffer_size": 10_000, "learning_starts": 1000,
                       "gamma": 0.98, "target_update_interval": 600, "train_freq": 16, "gradient_steps": 8,
                       "exploration_final_eps": 0.07, "exploration_steps": 24_000},
    "LunarLander-v3": _SHARED_DQN_KWARGS,
}
# fmt: on
ABLATION_POLICY_KWARGS: dict[str, dict[str, Any]] = {
    "Random executor": {"executor": "random"},
    "No executor": {"executor": "none"},
    "No landmark graph": {"memory": False},
}


class TrainingSetup(NamedTuple):
    """The inputs of an agent factory.

    :param env_id: Selects the Zoo's hyperparameters.
    :param make_env: Creates one training env.
    :param seed: The training seed.
    :param total_steps: The length of the run in env steps.
    """

    env_id: str
    make_env: Callable[[], gym.Env]
    seed: int
    total_steps: int


type Agent = tuple[BaseAlgorithm, list[BaseCallback]]  # an untrained model, and the callbacks to pass to `learn`


def get_zoo_dqn_kwargs(env_id: str, total_steps: int) -> dict[str, Any]:
    """Return the Zoo's `DQN` arguments for `env_id`, with `exploration_fraction` scaled to a run of `total_steps`."""
    kwargs: dict[str, Any] = {**ZOO_DQN_KWARGS[env_id], "policy_kwargs": {"net_arch": [256, 256]}}
    kwargs["exploration_fraction"] = kwargs.pop("exploration_steps") / total_steps
    return kwargs


def _make_agent(algorithm: type[XLVIN | PPO | DQN], policy: Any, setup: TrainingSetup, **kwargs: Any) -> Agent:
    """Create `algorithm` on one env and the CPU, with its defaults overridden by `kwargs`."""
    return algorithm(policy, setup.make_env(), seed=setup.seed, device="cpu", **kwargs), []


def _make_ppo_with_world_model_callback(setup: TrainingSetup) -> Agent:
    """Create PPO with `XLVINPolicy`, whose world model is trained by `WorldModelCallback`."""
    model, _ = _make_agent(PPO, XLVINPolicy, setup)
    return model, [WorldModelCallback()]


def _make_original_architecture(setup: TrainingSetup) -> Agent:
    """Create PPO with the architecture and the TransE loss of the XLVIN paper."""
    env = setup.make_env()
    policy_kwargs = {
        "features_extractor_class": LatentTreeExtractor,
        "features_extractor_kwargs": {"action_count": int(cast(spaces.Discrete, env.action_space).n)},
    }
    model = PPO("MlpPolicy", env, n_steps=256, seed=setup.seed, device="cpu", policy_kwargs=policy_kwargs)
    return model, [TransECallback()]


def _make_zoo_ppo(setup: TrainingSetup) -> Agent:
    """Create PPO with the Zoo's hyperparameters, env count and normalization."""
    kwargs = dict(ZOO_PPO_KWARGS[setup.env_id])
    env = make_vec_env(setup.make_env, kwargs.pop("n_envs"), setup.seed)
    if kwargs.pop("normalize", False):
        env = VecNormalize(env)
    return PPO("MlpPolicy", env, seed=setup.seed, device="cpu", **kwargs), []


def _make_zoo_dqn(setup: TrainingSetup) -> Agent:
    """Create DQN with the Zoo's hyperparameters."""
    return _make_agent(DQN, "MlpPolicy", setup, **get_zoo_dqn_kwargs(setup.env_id, setup.total_steps))


AGENT_FACTORIES: dict[str, Callable[[TrainingSetup], Agent]] = {
    "XLVIN": partial(_make_agent, XLVIN, XLVINPolicy),
    **{
        name: partial(_make_agent, XLVIN, XLVINPolicy, policy_kwargs=policy_kwargs)
        for name, policy_kwargs in ABLATION_POLICY_KWARGS.items()
    },
    "Exact backups": partial(_make_agent, XLVIN, XLVINPolicy, policy_kwargs={"executor": "exact"}),
    "Original architecture": _make_original_architecture,
    "PPO, XLVINPolicy": partial(_make_agent, PPO, XLVINPolicy),
    "PPO, XLVINPolicy, WorldModelCallback": _make_ppo_with_world_model_callback,
    "PPO": partial(_make_agent, PPO, "MlpPolicy"),
    "DQN": partial(_make_agent, DQN, "MlpPolicy"),
    "Zoo PPO": _make_zoo_ppo,
    "Zoo DQN": _make_zoo_dqn,
}
