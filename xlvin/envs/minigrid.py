"""`xlvin/MiniGrid-v0`: MiniGrid envs with a fully observable map observation. It requires the `minigrid` extra."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from xlvin.errors import InputError, format_missing_extra

try:
    from minigrid.core.constants import OBJECT_TO_IDX, STATE_TO_IDX
    from minigrid.minigrid_env import MiniGridEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(format_missing_extra("This env", "MiniGrid", "minigrid")) from error

OBJECT_TYPES = ("wall", "floor", "door", "key", "ball", "box", "goal", "lava")  # in channel order
DIRECTION_COUNT = 4


class MiniGridMap(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Replace a MiniGrid env's observation with a map of the whole grid, as xlvin's `graph="grid"` requires.

    The observation is a binary float32 array of shape (13, rows, columns). Channels 0 to 7 mark walls, floors, doors,
    keys, balls, boxes, goals and lava. Channel 8 marks closed or locked doors. Channels 9 to 12 mark the agent, one for
    each direction that it can face. Colors, the mission and the carried object are omitted.

    :param env: A MiniGrid env, which may have other wrappers.
    :raises InputError: If `env` is not a MiniGrid env.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        if not isinstance(env.unwrapped, MiniGridEnv):
            raise InputError(f"env must be a MiniGrid env, got {type(env.unwrapped).__name__}.")
        self._base_env = env.unwrapped
        self._channel_object_ids = np.array([OBJECT_TO_IDX[name] for name in OBJECT_TYPES]).reshape(-1, 1, 1)
        shape = (len(OBJECT_TYPES) + 1 + DIRECTION_COUNT, self._base_env.height, self._base_env.width)
        self.observation_space = spaces.Box(0, 1, shape, np.float32)

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env, and add `is_success` to `info`. MiniGrid's reward is positive only on success."""
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, {**info, "is_success": float(reward) > 0}

    def observation(self, observation: Any) -> np.ndarray:
        """Return the map of the env's current state. MiniGrid's own `observation` is ignored."""
        object_ids, _, object_states = self._base_env.grid.encode().T
        is_closed_door = (object_ids == OBJECT_TO_IDX["door"]) & (object_states != STATE_TO_IDX["open"])
        column, row = self._base_env.agent_pos
        agent_channels = np.zeros((DIRECTION_COUNT, *object_ids.shape))
        agent_channels[self._base_env.agent_dir, row, column] = 1
        object_channels = object_ids == self._channel_object_ids
        return np.concatenate([object_channels, [is_closed_door], agent_channels], dtype=np.float32)


def make_minigrid(task: str = "MiniGrid-LavaCrossingS9N1-v0", **kwargs: Any) -> MiniGridMap:
    """Create a MiniGrid env that is wrapped in `MiniGridMap`. This is the entry point of `xlvin/MiniGrid-v0`.

    :param task: The Gymnasium id of the MiniGrid env.
    :param kwargs: Keyword arguments for that env, such as `max_steps` or `render_mode`.
    :return: The wrapped env.
    :raises InputError: If `task` is not a MiniGrid env.
    """
    return MiniGridMap(gym.make(task, **kwargs).unwrapped)


make_minigrid.metadata = MiniGridEnv.metadata  # type: ignore[attr-defined]  # `gym.make` reads the render modes here
