"""The training envs of the maps suite, and the test sets on which a trained policy is evaluated."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from torch import Tensor

ARENA_MAP_PATH = os.environ.get("XLVIN_ARENA_MAP")  # arena.map of the Moving AI benchmarks; optional


class TestSet(NamedTuple):
    """A distribution of evaluation maps.

    :param env_kwargs: The arguments of `gym.make` that differ from training.
    :param episode_count: The number of evaluation episodes.
    """

    env_kwargs: dict[str, Any]
    episode_count: int


class Task(NamedTuple):
    """A training env and its test sets.

    :param env_id: The Gymnasium id.
    :param budget_steps: The env steps of a full training run.
    :param test_sets: The test sets, by column heading.
    :param cell_size_pixels: The side of one grid cell. Only the CNN and VIN baselines are given it.
    :param get_agent_mask: Maps observations to the agent's one-hot position, [B, headings, rows, columns]. Only the
        VIN baseline is given it.
    """

    env_id: str
    budget_steps: int
    test_sets: dict[str, TestSet]
    cell_size_pixels: int
    get_agent_mask: Callable[[Tensor], Tensor]


TASKS = {
    "maze": Task(
        env_id="xlvin/Maze-v0",
        budget_steps=30_000,
        test_sets={
            "obstacles 8x8": TestSet({}, 200),
            **{
                f"{layout} {size}x{size}": TestSet({"layout": layout, "size": size}, 200 if size < 50 else 100)
                for layout in ("obstacles", "perfect")
                for size in (15, 29, 51)
            },
            "perfect 101x101": TestSet({"layout": "perfect", "size": 101, "min_cost": 1001}, 40),
            **({"arena": TestSet({"map_file": Path(ARENA_MAP_PATH)}, 100)} if ARENA_MAP_PATH else {}),
        },
        cell_size_pixels=1,
        get_agent_mask=lambda maps: maps[:, 2:],
    ),
    "terrain": Task(
        env_id="xlvin/Terrain-v0",
        budget_steps=100_000,
        test_sets={"8x8": TestSet({}, 200), "32x32": TestSet({"size": 32}, 200)},
        cell_size_pixels=4,
        # The agent is a red 2x2 dot in the center of a 4x4 cell, so pixel (1, 1) of each cell is tested.
        get_agent_mask=lambda maps: ((maps[:, :1] == 1) & (maps[:, 1:2] == 0))[..., 1::4, 1::4].float(),
    ),
    "minigrid": Task(
        env_id="xlvin/MiniGrid-v0",
        budget_steps=100_000,
        test_sets={"S9N1": TestSet({}, 100), "S11N5": TestSet({"task": "MiniGrid-LavaCrossingS11N5-v0"}, 200)},
        cell_size_pixels=1,
        get_agent_mask=lambda maps: maps[:, -4:],  # one channel per direction that the agent can face
    ),
}


class TruncateOnRepeatedObservation(gym.Wrapper):
    """Truncate an episode when an observation repeats, since a deterministic env and policy would cycle forever."""

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.observation_hashes: set[int] = set()
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation_hash = hash(observation.tobytes())
        is_repeated = observation_hash in self.observation_hashes
        self.observation_hashes.add(observation_hash)
        return observation, reward, terminated, truncated or is_repeated, info
