"""The envs of the spaces suite, with their training budgets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from sb3_contrib.common.envs import InvalidActionEnvDiscrete

IMAGE_SIZE_PIXELS = 32
STACKED_FRAME_COUNT = 2

for game in ("breakout", "freeway"):  # the same arguments as in MinAtar's own registration of the v1 envs
    gym.register(
        f"MinAtar/{game.title()}-v1", "minatar.gym:BaseEnv", kwargs={"game": game, "use_minimal_action_set": True}
    )


@dataclass(frozen=True)
class Task:
    """An env with its training and evaluation budgets.

    :param env_id: The Gymnasium id, or the name of an unregistered env.
    :param budget_steps: The env steps of training.
    :param evaluation_episodes: The number of episodes on which the final policy is evaluated.
    :param env_factory: Creates the env, in place of `gym.make(env_id)`.
    """

    env_id: str
    budget_steps: int
    evaluation_episodes: int = 100
    env_factory: Callable[[], gym.Env] | None = None

    def make_env(self) -> gym.Env:
        """Return a new instance of the env."""
        return self.env_factory() if self.env_factory else gym.make(self.env_id)


def make_pixel_env(env_id: str) -> gym.Env:
    """Return the env `env_id` with its rendered frames as observations: center-cropped, resized, grayscale, stacked."""
    env: gym.Env = wrappers.AddRenderObservation(gym.make(env_id, render_mode="rgb_array"))
    frame_size = (env.observation_space.shape or (0,))[0]
    margin = frame_size // 4
    crop = slice(margin, frame_size - margin)
    cropped_size = frame_size - 2 * margin
    cropped_space = gym.spaces.Box(0, 255, (cropped_size, cropped_size, 3), np.uint8)
    env = wrappers.TransformObservation(env, lambda frame: frame[crop, crop], cropped_space)
    env = wrappers.ResizeObservation(env, (IMAGE_SIZE_PIXELS, IMAGE_SIZE_PIXELS))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), STACKED_FRAME_COUNT)


# The tables show the part of each name before the comma.
TASKS = {
    "Pendulum": Task("Pendulum-v1", 2000),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 5000),
    "HalfCheetah, short": Task("HalfCheetah-v5", 10_000, 10),
    "Breakout": Task("MinAtar/Breakout-v1", 100_000),
    "Freeway": Task("MinAtar/Freeway-v1", 100_000, 10),
    "Pendulum from pixels": Task("Pendulum-v1", 4000, 20, partial(make_pixel_env, "Pendulum-v1")),
    "CartPole": Task("CartPole-v1", 15_000, 20),
    "Pendulum, for SAC": Task("Pendulum-v1", 4000, 20),
    "Pendulum, for PPO": Task("Pendulum-v1", 10_240, 20),
    "InvalidActionEnvDiscrete": Task(
        "InvalidActionEnvDiscrete", 6144, 10, partial(InvalidActionEnvDiscrete, 40, n_invalid_actions=30)
    ),
}
