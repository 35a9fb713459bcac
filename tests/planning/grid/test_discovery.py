import gymnasium as gym
import numpy as np
import pytest
from grid_worlds import DISTRACTOR_CHANNELS, GridWorldEnv
from helpers import SPACES, NoiseEnv

from xlvin.planning.grid.discovery import Steps, discover
from xlvin.planning.grid.maps import cut


def as_bytes(observations):
    maps = np.array(observations)
    return maps.transpose(0, 3, 1, 2) if maps.dtype == np.uint8 else (255 * maps).round().astype(np.uint8)


def walk(env, count=600):
    rng, steps, before = np.random.default_rng(0), [], env.reset(seed=0)[0]
    while len(steps) < count:
        after, _, ended, late, _ = env.step(action := rng.integers(env.action_space.n))
        steps += [] if ended else [(before, action, after)]
        before = env.reset()[0] if ended or late or rng.random() < 0.05 else after
    before, actions, after = zip(*steps, strict=True)
    return Steps(as_bytes(before), np.array(actions), as_bytes(after))


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"encoding": "inverted", "distractor_channels": DISTRACTOR_CHANNELS},
        {"encoding": "grey", "distractor_channels": ["decoy"]},
        {"encoding": "colours", "distractor_channels": ["decoy"]},
        {"encoding": "sprites"},
        {"has_heading": True, "distractor_channels": ["decoy", "flicker"]},
        {"wraps": True, "slip": 0.3},
    ],
    ids=str,
)
def test_the_agent_is_found_on_a_larger_map(kwargs):
    marker, large, looks = discover(walk(GridWorldEnv(**kwargs)), None), GridWorldEnv(size=(40, 31), **kwargs), set()
    assert (marker.reach, marker.wraps, marker.cell_size) == (1, large.wraps, 3 if large.encoding == "sprites" else 1)
    for seed in range(30):
        (cell,), (heading,) = marker.locate(cut(as_bytes([large.reset(seed=seed)[0]]), marker.cell_size))
        assert divmod(cell, 31) == large.agent
        looks.add((heading, large.heading * large.has_heading))
    assert len(looks) == len(marker.looks) == (4 if large.has_heading else 1)


def test_headings_are_kept_where_few_steps_are_moves():
    steps = walk(gym.make("xlvin/MiniGrid-v0"), 400)
    assert len(discover(steps, None).looks) == 4


def test_a_dot_on_textures_gives_the_cell_size_and_the_pixels_that_it_covers():
    marker = discover(walk(gym.make("xlvin/Terrain-v0")), None)
    assert (marker.cell_size, marker.covered.sum()) == (4, 12)
    assert marker.covered.reshape(3, 4, 4)[:, 1:3, 1:3].all()


def test_nothing_is_found_where_the_actions_move_nothing():
    steps = walk(GridWorldEnv(distractor_channels=["decoy"]))
    assert discover(steps._replace(actions=steps.actions[::-1]), None) is None
    assert discover(steps._replace(after=steps.before), None) is None
    assert discover(walk(NoiseEnv(SPACES["map"])), None) is None
