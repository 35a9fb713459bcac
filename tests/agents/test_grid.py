"""Agents with the grid planner (`graph="grid"`), which learns local dynamics and runs value iteration on a whole map.

The *executor* is the frozen graph neural network that performs the value iteration. In *end-to-end* training, PPO's
loss trains the planner, without `WorldModelCallback`. `GridWorld-v0` is the configurable gridworld of
`grid_worlds.py`.
"""

from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from grid_worlds import DISTRACTOR_CHANNELS as ALL_DISTRACTOR_CHANNELS
from gymnasium import spaces
from helpers import (
    SPACES,
    CatchEnv,
    DenseExtractor,
    NoiseEnv,
    compute_outputs,
    copy_state_dict,
    make_fast_world_model_callback,
    make_small_model,
    matches_state_dict,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from xlvin import XLVIN, WorldModelCallback, XLVINDQNPolicy, XLVINPolicy, load_executor
from xlvin.agents.planner_mixin import find_planner_modules
from xlvin.errors import InputError
from xlvin.evaluation.episodes import run_episodes
from xlvin.planning.grid import atlas as grid_solver
from xlvin.planning.grid import search as grid_search

ARENA_MAP_PATH = Path(__file__).parents[3] / "shared" / "maps" / "arena.map"


class NavigationMetrics(NamedTuple):
    success_rate: float
    cost_ratio: float  # the path cost divided by the optimal cost


OPTIMAL_METRICS = NavigationMetrics(success_rate=1, cost_ratio=1)


def train_xlvin(env_id, total_timesteps, policy_kwargs=None, **env_kwargs):
    model = XLVIN(XLVINPolicy, gym.make(env_id, **env_kwargs), seed=0, fit_every=500, policy_kwargs=policy_kwargs)
    return model.learn(total_timesteps)


def evaluate_model(model, env_id, episode_count=10, **env_kwargs):
    results = run_episodes(model, [gym.make(env_id, **env_kwargs) for _ in range(episode_count)], episode_count)
    return NavigationMetrics(results.success_rate, results.cost_over_optimal)


def sample_maps(count=5, env_id="xlvin/Maze-v0", **env_kwargs):
    env = gym.make(env_id, **env_kwargs)
    return torch.tensor(np.array([env.reset(seed=seed)[0] for seed in range(count)]))


@pytest.fixture(scope="module")
def maze_model(maze_run_directory):
    """An XLVIN model that was trained on 8x8 mazes."""
    return XLVIN.load(maze_run_directory / "model.zip")


@pytest.fixture
def solver_calls(monkeypatch):
    """A list that gains an entry, (executor, graph, initial values), each time the planner solves a map."""
    calls = []
    monitor_class = grid_solver.ConvergenceMonitor

    def record_call(*args):
        calls.append(args)
        return monitor_class(*args)

    monkeypatch.setattr(grid_solver, "ConvergenceMonitor", record_call)
    return calls


@settings(max_examples=20)
@given(st.integers(4, 40), st.integers(4, 40), st.sampled_from(["obstacles", "perfect"]))
def test_paths_are_optimal_at_any_maze_size(maze_model, rows, columns, layout):
    assert evaluate_model(maze_model, "xlvin/Maze-v0", 2, size=(rows, columns), layout=layout) == OPTIMAL_METRICS


def test_thousand_step_path_needs_one_solver_call_per_episode(maze_model, solver_calls):
    metrics = evaluate_model(maze_model, "xlvin/Maze-v0", episode_count=2, size=101, layout="perfect", min_cost=1001)
    assert metrics == OPTIMAL_METRICS
    assert len(solver_calls) == 2
    executor, *_ = solver_calls[0]
    assert type(executor) is type(load_executor())


@pytest.mark.skipif(not ARENA_MAP_PATH.exists(), reason=f"{ARENA_MAP_PATH} does not exist")
def test_paths_are_optimal_on_moving_ai_arena_map(maze_model):
    assert evaluate_model(maze_model, "xlvin/Maze-v0", map_file=ARENA_MAP_PATH) == OPTIMAL_METRICS


@pytest.mark.parametrize(
    "env_kwargs",
    [
        {"encoding": "inverted", "distractor_channels": ALL_DISTRACTOR_CHANNELS},
        {"encoding": "colours", "step_reward": 0},
        {"encoding": "grey", "shaping_scale": 0.1},
        {"has_heading": True, "step_reward": 0, "terminate_on_collision": True},
        # On the larger map, an immediate collision has a higher return than reaching the goal.
        {"step_reward": -0.1, "collision_reward": -0.5, "terminate_on_collision": True},
        {"wraps": True, "step_reward": -1000, "goal_reward": 0},
        {"has_border_walls": True, "slip": 0.1},
    ],
    ids=str,
)
def test_xlvin_learns_custom_gridworld_and_generalizes_to_larger_map(env_kwargs):
    model = train_xlvin("GridWorld-v0", 3000, **env_kwargs)
    assert model.policy.settings.graph == "grid"
    assert evaluate_model(model, "GridWorld-v0", size=(25, 30), **env_kwargs).success_rate == 1


@pytest.mark.parametrize(
    ("total_timesteps", "env_kwargs", "eval_overrides"),
    [
        (6000, {"shaping_scale": 0.1, "wall_density": 0.05}, {}),  # a good policy's reward is nearly always positive
        (2000, {"shaping_scale": 0.1, "use_opposite_corners": True}, {"size": 70}),
        (3000, {"use_opposite_corners": True}, {"use_opposite_corners": False, "wall_density": 0.35, "size": 12}),
        (
            3000,
            {
                "step_reward": -1,
                "goal_reward": 0,
                "collision_reward": -10,
                "lava_reward": -5,
                "distractor_channels": ["item"],
            },
            {"size": 21, "wall_density": 0.1},
        ),
        (
            3000,
            {"termination_step": 20},
            {"termination_step": None, "size": (9, 600), "wall_density": 0.1, "use_opposite_corners": True},
        ),
        (3000, {"step_reward": -1, "goal_reward": 2, "terminate_on_collision": True}, {}),
    ],
    ids=str,
)
def test_agent_reaches_goal_despite_misleading_rewards_or_distribution_shift(
    total_timesteps, env_kwargs, eval_overrides
):
    episode_count = 2 if np.max(eval_overrides.get("size", 8)) > 50 else 15
    model = train_xlvin("GridWorld-v0", total_timesteps, **env_kwargs)
    assert evaluate_model(model, "GridWorld-v0", episode_count, **env_kwargs | eval_overrides).success_rate == 1


def test_agent_collects_coin_and_reaches_goal():
    env_kwargs = {"coin_reward": 5, "distractor_channels": ["item"], "wall_density": 0.1}
    model = train_xlvin("GridWorld-v0", 3000, **env_kwargs)
    results = run_episodes(model, [gym.make("GridWorld-v0", size=12, **env_kwargs)], 10)
    assert results.success_rate == 1
    assert results.returns.min() > 5


def test_xlvin_learns_from_channels_last_uint8_images():
    model = train_xlvin("GridWorld-v0", 2000, {"graph": "grid", "cell_size": 3}, encoding="sprites")
    assert evaluate_model(model, "GridWorld-v0", size=20, encoding="sprites").success_rate == 1


def test_xlvin_learns_terrain_costs_and_reuses_solution_although_agent_occludes_cells(solver_calls):
    model = train_xlvin("xlvin/Terrain-v0", 4000, moves=4)
    solver_calls.clear()
    metrics = evaluate_model(model, "xlvin/Terrain-v0", episode_count=20, size=20, moves=4)
    assert metrics.success_rate == 1
    assert metrics.cost_ratio < 1.1
    assert len(solver_calls) == 20


def test_xlvin_learns_stochastic_maze_with_diagonal_moves():
    model = train_xlvin("xlvin/Maze-v0", 5000, moves=8, slip=0.2)
    metrics = evaluate_model(model, "xlvin/Maze-v0", size=21, layout="perfect", moves=8, slip=0.2)
    assert metrics.success_rate == 1
    assert metrics.cost_ratio < 1.1


def test_xlvin_generalizes_to_larger_minigrid_lava_crossing():
    env = gym.make("xlvin/MiniGrid-v0", task="MiniGrid-LavaCrossingS11N5-v0")
    assert run_episodes(train_xlvin("xlvin/MiniGrid-v0", 4000), [env], 10).success_rate == 1


def test_ppo_with_callback_learns_maze_from_parallel_envs():
    model = PPO(XLVINPolicy, make_vec_env("xlvin/Maze-v0", n_envs=4, seed=0), n_steps=256, n_epochs=2, seed=0)
    model.learn(3000, WorldModelCallback())
    assert evaluate_model(model, "xlvin/Maze-v0", size=29, layout="perfect") == OPTIMAL_METRICS
    assert model.policy.planner.decoder.residual.weight.abs().max() > 0  # initially 0; only PPO's loss trains it
    assert matches_state_dict(model.policy.planner.executor, copy_state_dict(load_executor().float()))


@pytest.mark.parametrize(
    ("executor", "min_success_rate", "max_success_rate"), [("exact", 1, 1), ("random", 0, 0.2), ("none", 0, 0.5)]
)
def test_success_rate_depends_on_executor_ablation(executor, min_success_rate, max_success_rate):
    model = train_xlvin("xlvin/Maze-v0", 2000, {"executor": executor})
    metrics = evaluate_model(model, "xlvin/Maze-v0", size=15, layout="perfect", max_steps=120)
    assert min_success_rate <= metrics.success_rate <= max_success_rate


def test_policy_outputs_are_independent_of_call_order_and_batching(maze_model, maze_run_directory):
    maps = sample_maps(12)
    reloaded_model = XLVIN.load(maze_run_directory / "model.zip")
    reversed_outputs = torch.cat([compute_outputs(reloaded_model.policy, single[None]) for single in maps.flip(0)])
    torch.testing.assert_close(reversed_outputs.flip(0), compute_outputs(maze_model.policy, maps))
    assert maze_model.predict(maps[0].numpy())[0].shape == ()
    assert maze_model.predict(maps[:1].double().numpy())[0].shape == (1,)


def test_loaded_model_matches_original_and_stores_local_patches_instead_of_full_maps(tmp_path, monkeypatch):
    # After this many transitions, the planner stores only the patch of cells around the agent for each transition.
    monkeypatch.setattr(grid_search, "MARKER_FREEZE_TRANSITIONS", 500)
    model = XLVIN(XLVINPolicy, "xlvin/Terrain-v0", seed=0, fit_every=500, gradient_steps=10).learn(600)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded_model = XLVIN.load(tmp_path / "model", gym.make("xlvin/Terrain-v0"))
    maps = sample_maps(5, "xlvin/Terrain-v0", size=11)
    for loaded_policy in (loaded_model.policy, XLVINPolicy.load(tmp_path / "policy")):
        assert matches_state_dict(loaded_policy, copy_state_dict(model.policy))
        torch.testing.assert_close(compute_outputs(loaded_policy, maps), compute_outputs(model.policy, maps))
    planner = loaded_model.learn(100, reset_num_timesteps=False).policy.planner
    stored_patches = planner.search.knowledge.examples  # the training set of the local dynamics model
    assert len(stored_patches.rewards) == 700
    assert len(planner.transitions) == grid_search.RETAINED_MAP_TRANSITIONS  # only the latest keep their full maps


def test_set_parameters_invalidates_cached_solutions(maze_model):
    other_model = train_xlvin("xlvin/Maze-v0", 300)
    maps = sample_maps()
    compute_outputs(other_model.policy, maps)  # fills the cache
    other_model.set_parameters(maze_model.get_parameters())
    torch.testing.assert_close(compute_outputs(other_model.policy, maps), compute_outputs(maze_model.policy, maps))


def test_training_resumes_on_different_map_size(maze_model):
    model = XLVIN(XLVINPolicy, gym.make("xlvin/Maze-v0", size=12), seed=0)
    model.set_parameters(maze_model.get_parameters())
    assert evaluate_model(model.learn(50), "xlvin/Maze-v0", size=20) == OPTIMAL_METRICS


def test_saved_tree_planner_is_restored_when_graph_is_auto(tmp_path):
    model = make_small_model("xlvin/Maze-v0", graph="tree").learn(32)
    model.policy_kwargs = {}
    model.save(tmp_path / "model")
    loaded_model = PPO.load(tmp_path / "model")
    maps = sample_maps()
    torch.testing.assert_close(compute_outputs(loaded_model.policy, maps), compute_outputs(model.policy, maps))


def test_end_to_end_training_updates_every_parameter_and_accepts_other_map_size():
    model = make_small_model("xlvin/Maze-v0")
    initial_state = copy_state_dict(model.policy)
    model.learn(64)
    assert [name for name, value in model.policy.named_parameters() if torch.equal(value, initial_state[name])] == []
    assert compute_outputs(model.policy, sample_maps(2, size=(21, 30))).isfinite().all()


def test_end_to_end_autograd_memory_is_independent_of_executor_step_count():
    def count_saved_tensor_elements(map_size):
        policy = make_small_model("xlvin/Maze-v0").policy
        element_counts = []

        def record_element_count(tensor):
            element_counts.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_element_count, lambda tensor: tensor):
            policy(sample_maps(4, size=map_size))
        return sum(element_counts)

    # Both maps have 256 cells, but the narrow one takes twice as many executor steps.
    assert count_saved_tensor_elements((4, 64)) == count_saved_tensor_elements((16, 16))


@pytest.mark.parametrize(
    ("observation_space", "expected_graph"),
    [
        (spaces.Box(0, 1, (3, 8, 5)), "grid"),
        (spaces.Box(0, 1, (13, 9, 7), np.float64), "grid"),
        (spaces.Box(0, 1, (3, 10, 2)), "grid"),
        (spaces.Box(0, 1, (8, 8, 3)), "tree"),
        (spaces.Box(-1, 1, (3, 8, 8)), "tree"),
        (spaces.Box(0, 1, (3, 8, 8), np.uint8), "tree"),
        (spaces.Box(0, 1, (8, 8)), "tree"),
    ],
    ids=str,
)
def test_auto_graph_selects_grid_only_for_map_observations(observation_space, expected_graph):
    assert make_small_model(NoiseEnv(observation_space)).policy.settings.graph == expected_graph


@pytest.mark.parametrize(
    ("observation_space", "policy_kwargs", "message"),
    [
        (SPACES["vector"], {"graph": "grid"}, r"\(channels, rows, columns\)"),
        (spaces.Box(0, np.inf, (3, 8, 8)), {"graph": "grid"}, "finite bounds"),
        (SPACES["map"], {"cell_size": 3}, "must divide"),
        (SPACES["map"], {"cell_size": 2, "graph": "tree"}, "cell_size=2 requires the grid planner"),
    ],
)
def test_invalid_grid_settings_raise_input_error(observation_space, policy_kwargs, message):
    with pytest.raises(InputError, match=message):
        make_small_model(NoiseEnv(observation_space), **policy_kwargs)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros((4, 8, 8)), "3 channels"),
        (np.zeros((8, 8)), "3 channels"),
        (np.full((3, 8, 8), np.nan), "NaN"),
        (np.zeros((3, 2000, 2000), np.float32), "4,000,000 cells, above the limit"),
    ],
)
def test_predict_rejects_invalid_map(maze_model, observation, message):
    with pytest.raises(InputError, match=message):
        maze_model.predict(observation)


def test_evaluation_uses_env_time_limit_instead_of_fallback_limit(maze_model, monkeypatch):
    monkeypatch.setattr("xlvin.evaluation.episodes.FALLBACK_MAX_EPISODE_STEPS", 5)
    monkeypatch.setattr("xlvin.evaluation.episodes.MAX_FINITE_EPISODE_STEPS", 6)
    assert evaluate_model(maze_model, "xlvin/Maze-v0", size=15, min_cost=10) == OPTIMAL_METRICS


def test_fixed_size_features_extractor_raises_input_error_on_other_map_size():
    class FixedSizeExtractor(DenseExtractor):
        def forward(self, inputs):
            return self.layer(inputs.sum((2, 3))) + inputs.reshape(-1, 24, 8).sum(1)

    with pytest.raises(InputError, match="features extractor failed"):
        make_small_model("xlvin/Maze-v0", features_extractor_class=FixedSizeExtractor).predict(np.zeros((3, 9, 9)))


def test_grid_planner_rejects_vec_normalize():
    with pytest.raises(InputError, match="norm_obs=False"):
        XLVIN(XLVINPolicy, VecNormalize(make_vec_env("xlvin/Maze-v0"))).learn(10)


def test_explicit_grid_without_agent_raises_input_error_that_suggests_tree(monkeypatch):
    # The planner raises if it has not located the agent on the map after this many transitions.
    monkeypatch.setattr(grid_search, "MAX_DISCOVERY_TRANSITIONS", 300)
    with pytest.raises(InputError, match='graph="tree"'):
        XLVIN(XLVINPolicy, NoiseEnv(SPACES["map"]), policy_kwargs={"graph": "grid"}).learn(600)


def make_float_catch_env():
    """Return `CatchEnv` with the observation space of a map."""
    space = spaces.Box(0, 1, (3, 8, 7))
    return gym.wrappers.TransformObservation(CatchEnv(), lambda image: np.float32(image.transpose(2, 0, 1)), space)


@pytest.mark.parametrize("make_env", [make_float_catch_env, lambda: NoiseEnv(SPACES["map"])])
def test_auto_graph_switches_to_tree_if_frames_are_not_a_static_map(make_env, tmp_path):
    model = XLVIN(XLVINPolicy, make_env(), seed=0, gradient_steps=1, policy_kwargs={"memory": False, "depth": 1})
    model.learn(780).save(tmp_path / "model")
    loaded_model = XLVIN.load(tmp_path / "model", make_env())
    assert loaded_model.policy.settings.graph == "tree"
    assert matches_state_dict(loaded_model.policy, copy_state_dict(model.policy))
    assert len(loaded_model.learn(20).policy.planner.transitions) == 800


@pytest.mark.parametrize(
    ("algorithm", "policy_class", "algorithm_kwargs"),
    [(PPO, XLVINPolicy, {"n_steps": 48, "batch_size": 48, "n_epochs": 1}), (DQN, XLVINDQNPolicy, {"buffer_size": 96})],
)
def test_callback_switches_to_tree_and_continues_training(
    algorithm, policy_class, algorithm_kwargs, tmp_path, monkeypatch
):
    monkeypatch.setattr(grid_search, "MAX_FALLBACK_DISCOVERY_TRANSITIONS", 40)
    model = algorithm(policy_class, NoiseEnv(SPACES["map"]), seed=0, policy_kwargs={"depth": 1}, **algorithm_kwargs)
    model.learn(120, make_fast_world_model_callback()).save(tmp_path / "model")
    assert {module.settings.graph for module in find_planner_modules(model.policy)} == {"tree"}
    assert matches_state_dict(algorithm.load(tmp_path / "model").policy, copy_state_dict(model.policy))


@pytest.mark.parametrize(
    "env_kwargs",
    [
        {"encoding": "grey", "distractor_channels": ["decoy"]},
        {"termination_step": 20, "distractor_channels": ["elapsed_time", "decoy"]},
    ],
    ids=str,
)
def test_auto_graph_keeps_grid_if_map_changes_do_not_affect_plan(env_kwargs):
    assert train_xlvin("GridWorld-v0", 800, **env_kwargs).policy.settings.graph == "grid"
