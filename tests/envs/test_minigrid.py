"""The `MiniGridMap` wrapper and `xlvin/MiniGrid-v0`."""

import importlib
import sys

import gymnasium as gym
import numpy as np
import pytest
from minigrid.core.actions import Actions

from xlvin.envs.minigrid import OBJECT_TYPES, MiniGridMap
from xlvin.errors import InputError

CLOSED_DOOR_CHANNEL = len(OBJECT_TYPES)
AGENT_CHANNELS = slice(-4, None)  # one per direction: right, down, left, up


def test_observation_marks_goal_and_agent_position_and_direction():
    env = MiniGridMap(gym.make("MiniGrid-DistShift1-v0"))  # 7 rows and 9 columns
    observation = env.reset(seed=0)[0]
    assert env.observation_space.contains(observation)
    assert np.argwhere(observation[OBJECT_TYPES.index("goal")]).tolist() == [[1, 7]]
    assert np.argwhere(observation[AGENT_CHANNELS]).tolist() == [[0, 1, 1]]  # direction, row, column
    env.step(Actions.right)
    observation = env.step(Actions.forward)[0]
    assert np.argwhere(observation[AGENT_CHANNELS]).tolist() == [[1, 2, 1]]


def test_registered_env_matches_manually_wrapped_env():
    task = "MiniGrid-DoorKey-5x5-v0"
    observation = gym.make("xlvin/MiniGrid-v0", task=task).reset(seed=3)[0]
    assert (observation == MiniGridMap(gym.make(task)).reset(seed=3)[0]).all()
    assert observation[CLOSED_DOOR_CHANNEL].sum() == 1


def test_wrapper_rejects_non_minigrid_env():
    with pytest.raises(InputError, match="CartPoleEnv"):
        MiniGridMap(gym.make("CartPole-v1"))


def test_import_error_gives_install_command_if_minigrid_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid.core.constants", None)
    monkeypatch.delitem(sys.modules, "xlvin.envs.minigrid")
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[minigrid\]'"):
        importlib.import_module("xlvin.envs.minigrid")
