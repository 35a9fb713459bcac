"""`xlvin/Maze-v0`, `xlvin/Terrain-v0` and their `GridMDP`."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from xlvin.envs.grid_mdp import GridMDP
from xlvin.envs.maze import generate_perfect_maze
from xlvin.envs.terrain import TERRAIN_TYPES
from xlvin.errors import InputError

ENV_CONFIGS = [
    ("xlvin/Maze-v0", {}),
    ("xlvin/Maze-v0", {"layout": "perfect", "size": [9, 14]}),
    ("xlvin/Maze-v0", {"moves": 8, "slip": 0.2}),
    ("xlvin/Terrain-v0", {}),
    ("xlvin/Terrain-v0", {"size": (3, 5), "moves": 4}),
]
DETERMINISTIC_ENV_CONFIGS = [(env_id, env_kwargs) for env_id, env_kwargs in ENV_CONFIGS if "slip" not in env_kwargs]
MOVE_RIGHT = 1
MOVE_DOWN_RIGHT = 5


def run_value_iteration(mdp, goal_cell, slip):
    """Return each cell's minimum expected cost to `goal_cell`, as a reference for the solvers of `GridMDP`."""
    costs_to_go = np.where(np.isfinite(mdp.compute_costs_to_go(goal_cell)), 0, np.inf)
    for _ in range(1500):
        action_costs = mdp.costs + costs_to_go[mdp.next_cells]
        costs_to_go = (1 - slip) * action_costs.min(1) + (slip * action_costs.mean(1) if slip else 0)
        costs_to_go[goal_cell] = 0
    return costs_to_go


@pytest.mark.parametrize(("env_id", "env_kwargs"), ENV_CONFIGS)
def test_env_passes_gymnasium_checker_is_seeded_and_renders_rgb(env_id, env_kwargs):
    env = gym.make(env_id, render_mode="rgb_array", **env_kwargs)
    check_env(env.unwrapped)
    observation, other_seed_observation, same_seed_observation = (env.reset(seed=seed)[0] for seed in (1, 2, 1))
    assert (observation == same_seed_observation).all()
    assert (observation != other_seed_observation).any()
    assert (env.render().dtype, env.render().shape[2]) == (np.uint8, 3)


@pytest.mark.parametrize(("env_id", "env_kwargs"), DETERMINISTIC_ENV_CONFIGS)
def test_optimal_policy_return_equals_negative_optimal_cost(env_id, env_kwargs):
    env = gym.make(env_id, **env_kwargs).unwrapped
    for seed in range(5):
        optimal_cost = env.reset(seed=seed)[1]["optimal_cost"]
        costs_to_go = run_value_iteration(env._mdp, env.goal_cell, slip=0)
        optimal_actions = (env._mdp.costs + costs_to_go[env._mdp.next_cells]).argmin(1)
        episode_return = 0
        terminated = False
        while not terminated:
            _, reward, terminated, truncated, info = env.step(optimal_actions[env.agent_cell])
            episode_return += reward
            assert not truncated
        assert info == {"optimal_cost": optimal_cost, "cost": pytest.approx(optimal_cost), "is_success": True}
        assert episode_return == pytest.approx(-optimal_cost)


@given(st.integers(0, 99), st.sampled_from([4, 8]), st.sampled_from([0.1, 0.5]))
def test_expected_costs_to_go_match_value_iteration(seed, action_count, slip):
    cell_costs = np.random.default_rng(seed).choice([1, 3, np.inf], (3, 4))
    cell_costs[0, :2] = 1  # the goal, cell 0, and one neighbor are free
    mdp = GridMDP.from_cell_costs(cell_costs, action_count)
    np.testing.assert_allclose(mdp.compute_expected_costs_to_go(0, slip), run_value_iteration(mdp, 0, slip), rtol=1e-6)


def test_diagonal_move_costs_its_length_and_cannot_cut_wall_corner():
    mdp = GridMDP.from_cell_costs(np.array([[1, 2, 1], [1, 3, np.inf]]), action_count=8)
    assert mdp.next_cells[0, MOVE_DOWN_RIGHT] == 4
    assert mdp.costs[0, MOVE_DOWN_RIGHT] == pytest.approx(3 * 2**0.5)
    assert mdp.next_cells[4].tolist() == [1, 4, 4, 3, 4, 4, 4, 0]  # the wall at cell 5 blocks the move up-right


@given(st.integers(4, 20), st.integers(4, 20), st.integers(0, 99))
def test_perfect_maze_is_spanning_tree(rows, columns, seed):
    is_free = ~generate_perfect_maze((rows, columns), np.random.default_rng(seed))
    component_count = ndimage.label(is_free)[1]
    edge_count = (is_free[1:] & is_free[:-1]).sum() + (is_free[:, 1:] & is_free[:, :-1]).sum()
    assert component_count == 1
    assert edge_count == is_free.sum() - 1
    assert is_free[1::2, 1::2].all()


def test_slip_replaces_action_with_given_probability():
    env = gym.make("xlvin/Maze-v0", density=0, slip=0.4).unwrapped
    moved_right = []
    for seed in range(500):
        env.reset(seed=seed, options={"start": (4, 4), "goal": (0, 0)})
        env.step(MOVE_RIGHT)
        moved_right.append(env.agent_cell == 4 * 8 + 5)
    assert np.mean(moved_right) == pytest.approx(0.7, abs=0.06)  # 1 - slip + slip / 4


def test_min_cost_bounds_optimal_cost_and_max_steps_truncates_episode():
    env = gym.make("xlvin/Maze-v0", size=21, layout="perfect", min_cost=80, max_steps=3)
    assert min(env.reset(seed=seed)[1]["optimal_cost"] for seed in range(10)) >= 80
    truncated_flags = [env.step(0)[3] for _ in range(3)]
    assert truncated_flags == [False, False, True]


def test_terrain_color_does_not_determine_cost():
    terrain_types = TERRAIN_TYPES.values()
    assert len({terrain.rgb for terrain in terrain_types}) < len({terrain.cost for terrain in terrain_types})


@pytest.mark.parametrize(
    ("env_kwargs", "reset_options", "message"),
    [
        ({"size": 1}, None, r"size must be .*, got 1\."),
        ({"size": 5000}, None, "to 1,024"),
        ({"size": "8"}, None, "size must be .*, got '8'"),
        ({"layout": "rooms"}, None, "obstacles, perfect"),
        ({"map_file": "a.map", "size": 9}, None, "map_file cannot be combined with size"),
        ({"moves": 6}, None, "4 or 8"),
        ({"slip": 2}, None, "slip must be .*, got 2"),
        ({"min_cost": "far"}, None, "min_cost must be .*, got 'far'"),
        ({"min_cost": 100}, None, "min_cost=100"),
        ({"density": 1}, None, "None of 200 generated maps had a path"),
        ({}, {"start": (8, 0)}, r"row of options\['start'\] must be .*, got 8"),
        ({}, {"start": 3}, r"must be \(row, column\)"),
        ({"layout": "perfect"}, {"goal": (0, 0)}, "connected free cells"),
    ],
)
def test_invalid_argument_raises_input_error(env_kwargs, reset_options, message):
    with pytest.raises(InputError, match=message):
        gym.make("xlvin/Maze-v0", **env_kwargs).reset(options=reset_options)
