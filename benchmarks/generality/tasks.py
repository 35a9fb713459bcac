"""The tasks of the generality suite. A name of the form `domain:task` is a DeepMind Control task."""

import os
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from benchmarks.generality.industrial import BatteryEnv, InventoryEnv, StepResult

CONTROL_SUITE_TASKS = [
    "cartpole:swingup",
    "pendulum:swingup",
    "reacher:easy",
    "ball_in_cup:catch",
    "finger:spin",
    "cheetah:run",
    "walker:walk",
]
# The env steps of each task that the defaults were tuned on.
DEVELOPMENT_BUDGETS = dict.fromkeys(CONTROL_SUITE_TASKS, 10_000) | {
    "Reacher-v5": 3000,
    "InvertedDoublePendulum-v5": 5000,
    "Pusher-v5": 10_000,
    "Hopper-v5": 10_000,
    "HalfCheetah-v5": 25_000,
    "Inventory": 5000,
    "Battery": 5000,
}
# Tasks that were selected before the learner was written, and were not used for tuning.
HELD_OUT_BUDGETS = {
    "cartpole:swingup_sparse": 10_000,  # sparse reward
    "finger:turn_easy": 10_000,  # sparse reward and a random goal
    "Walker2d-v5": 10_000,  # terminations
    "LunarLander, continuous, wind": 10_000,  # stochastic, with terminations
}
BUDGETS = DEVELOPMENT_BUDGETS | HELD_OUT_BUDGETS
INDUSTRIAL_TASKS = ["Inventory", "Battery"]


class ControlSuiteEnv(gym.Env):
    """A DeepMind Control task with flat observations and an action repeat of 2, as in the published results."""

    def __init__(self, domain: str, task: str) -> None:
        os.environ.setdefault("MUJOCO_GL", "disable")
        from dm_control import suite

        self._env = suite.load(domain, task)
        feature_count = sum(int(np.prod(spec.shape)) for spec in self._env.observation_spec().values())
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (feature_count,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, self._env.action_spec().shape, np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode of 500 steps."""
        if seed is not None:
            self._env.task.random.seed(seed)
        return _flatten_observation(self._env.reset()), {}

    def step(self, action: np.ndarray) -> StepResult:
        """Apply `action` for two simulator steps, and sum their rewards."""
        first, second = self._env.step(action), self._env.step(action)
        return _flatten_observation(second), first.reward + second.reward, False, second.last(), {}


def make_env(task: str) -> gym.Env:
    """Return the env of `task`, which is a key of the budgets in this module or a Gymnasium id."""
    if task == "Inventory":
        return TimeLimit(InventoryEnv(), 100)
    if task == "Battery":
        return BatteryEnv()
    if task == "LunarLander, continuous, wind":
        return gym.make("LunarLander-v3", continuous=True, enable_wind=True)
    return ControlSuiteEnv(*task.split(":")) if ":" in task else gym.make(task)


def _flatten_observation(time_step: Any) -> np.ndarray:
    """Concatenate the observation entries of a dm_env time step."""
    return np.concatenate([np.ravel(value) for value in time_step.observation.values()]).astype(np.float32)
