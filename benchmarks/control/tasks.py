"""The envs with their training budgets, and perturbations of their observations, actions and rewards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

NOISE_FEATURE_COUNT = 4


@dataclass(frozen=True)
class Task:
    """The goal of training on one env.

    :param return_threshold: The mean return at which the env counts as solved.
    :param budget_steps: The env steps in which XLVIN should reach `return_threshold`.
    """

    return_threshold: float
    budget_steps: int


TASKS = {
    "CartPole-v1": Task(490, 3000),
    "Acrobot-v1": Task(-80, 3000),
    "MountainCar-v0": Task(-105, 4000),
    "LunarLander-v3": Task(200, 30_000),
    "FrozenLake-v1": Task(0.65, 10_000),
    "Taxi-v4": Task(7, 15_000),
}
CLASSIC_CONTROL_ENV_IDS = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]
TABULAR_ENV_IDS = ["FrozenLake-v1", "Taxi-v4"]


def _rescale_and_permute_actions(
    env: gym.Env, first_feature_scale: float, last_feature_scale: float, reward_scale: float
) -> gym.Env:
    """Rescale the observations and rewards of `env`, and permute its `n` actions: `a` becomes `(a + 1) % n`.

    Each feature `x` of a `Box` observation becomes `scale * (x + 10)`, where the scales are log-spaced from
    `first_feature_scale` to `last_feature_scale`. Rewards are multiplied by `reward_scale`.
    """
    if isinstance(space := env.observation_space, spaces.Box):
        scales = np.geomspace(first_feature_scale, last_feature_scale, space.shape[0])
        unbounded_space = spaces.Box(-np.inf, np.inf, space.shape)
        env = wrappers.TransformObservation(env, lambda x: (scales * (x + 10)).astype(np.float32), unbounded_space)
    action_space = env.action_space
    assert isinstance(action_space, spaces.Discrete)
    env = wrappers.TransformAction(env, lambda action: (action + 1) % action_space.n, action_space)
    return wrappers.TransformReward(env, lambda reward: reward_scale * float(reward))


def _add_noise_features(env: gym.Env) -> gym.Env:
    """Append `NOISE_FEATURE_COUNT` standard normal features to each observation."""
    assert isinstance(env.observation_space, spaces.Box)
    space = spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + NOISE_FEATURE_COUNT,))
    return wrappers.TransformObservation(
        env, lambda x: np.append(x, env.np_random.normal(size=NOISE_FEATURE_COUNT)).astype(np.float32), space
    )


def _add_reward_noise(env: gym.Env) -> gym.Env:
    """Add standard normal noise to each reward."""
    return wrappers.TransformReward(env, lambda reward: float(reward) + env.np_random.normal())


PERTURBATIONS: dict[str, Callable[[gym.Env], gym.Env]] = {
    "large rewards": partial(
        _rescale_and_permute_actions, first_feature_scale=0.01, last_feature_scale=1000, reward_scale=1000
    ),
    "small rewards": partial(
        _rescale_and_permute_actions, first_feature_scale=1000, last_feature_scale=0.01, reward_scale=0.01
    ),
    "noise features": _add_noise_features,
    "noisy rewards": _add_reward_noise,
}


def make_env(env_id: str, perturbation: str | None, for_evaluation: bool = False) -> gym.Env:
    """Create an env.

    :param env_id: The Gymnasium id.
    :param perturbation: A key of `PERTURBATIONS`, or None for the unmodified env.
    :param for_evaluation: Leave the rewards unperturbed, so that returns are comparable across perturbations.
    :return: The wrapped env.
    """
    env = gym.make(env_id)
    if perturbation is not None:
        env = PERTURBATIONS[perturbation](env)
    return env.env if for_evaluation and isinstance(env, wrappers.TransformReward) else env
