"""`SyncTimeLimit`, which reconciles an env's `max_steps` with Gymnasium's `max_episode_steps`."""

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from xlvin.env_factory import make_env

DEFAULT_MAX_STEPS = {"xlvin/Maze-v0": 128, "xlvin/Terrain-v0": 128, "xlvin/MiniGrid-v0": 324}


def count_steps_until_truncation(env):
    """Return the episode length under action 0, which never reaches the goal: it moves up or turns in place."""
    env.reset(seed=0, options={"start": (0, 0), "goal": (7, 7)} if "MiniGrid" not in env.spec.id else None)
    return next(step for step in range(1, 1000) if env.step(0)[3])


@pytest.mark.parametrize("env_id", DEFAULT_MAX_STEPS)
@pytest.mark.parametrize(
    ("env_kwargs", "expected_max_steps"),
    [
        ({}, None),  # None stands for the env's entry in DEFAULT_MAX_STEPS
        ({"max_episode_steps": 7}, 7),
        ({"max_episode_steps": 400}, 400),
        ({"max_steps": 400}, 400),
        ({"max_steps": 9, "max_episode_steps": 400}, 9),
    ],
)
def test_time_limit_is_applied_declared_and_restored_from_spec(env_id, env_kwargs, expected_max_steps):
    expected_max_steps = expected_max_steps or DEFAULT_MAX_STEPS[env_id]
    env = make_env(env_id, env_kwargs)
    for tested_env in (env, gym.make(EnvSpec.from_json(env.spec.to_json()))):
        assert count_steps_until_truncation(tested_env) == expected_max_steps
        assert tested_env.spec.max_episode_steps == expected_max_steps


def test_default_time_limit_scales_with_map_size():
    assert gym.make("xlvin/Maze-v0", size=300).spec.max_episode_steps == 180_000
    assert gym.make_vec("xlvin/Maze-v0", 2, size=9).envs[0].spec.max_episode_steps == 162


def test_max_episode_steps_overrides_limit_that_babyai_sets_at_reset():
    env = gym.make("xlvin/MiniGrid-v0", task="BabyAI-GoToRedBall-v0", max_episode_steps=200)
    assert count_steps_until_truncation(env) == 200
