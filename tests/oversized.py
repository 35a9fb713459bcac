"""Oversized inputs, one for each size limit in docs/reference/limits.md. `test_limits.py` checks their errors."""

import json
import resource
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from helpers import NoiseEnv
from scipy import sparse
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from xlvin import XLVIN, Edges, XLVINPolicy, load_executor
from xlvin.envs.moving_ai import read_map
from xlvin.executor.network import Executor
from xlvin.executor.pretraining.recipes import Recipe
from xlvin.runs.directory import RunSettings

MEMORY_LIMIT_BYTES = 4 * 2**30  # in addition to the memory that the imports use
VECTOR_SPACE = Box(-1, 1, (4,))


def make_model(observation_space=VECTOR_SPACE, action_space=None, algorithm=XLVIN, **policy_kwargs):
    return algorithm(XLVINPolicy, NoiseEnv(observation_space, action_space), policy_kwargs=policy_kwargs, device="cpu")


def make_chain_graph(node_count):
    return sparse.eye_array(node_count, k=1, format="csr")


def fit_oversized_table():
    """Train a tabular model on too many state-action pairs: each env returns new states, and has 1,024 actions."""
    envs = DummyVecEnv([lambda: NoiseEnv(Discrete(20_000), Discrete(1024))] * 50)
    for offset, env in enumerate(envs.envs):
        env.observation_space.sample = iter(range(400 * offset, 20_000)).__next__
    XLVIN(XLVINPolicy, envs, fit_every=5000, seed=0, device="cpu").learn(5000)


def read_oversized_map_file():
    with Path("huge.map").open("wb") as file:
        file.truncate(2 * MEMORY_LIMIT_BYTES)  # a sparse file, which uses no disk space
    read_map("huge.map")


def predict_on_oversized_map(side_length=2000):
    model = XLVIN.load(Path(__file__).with_name("fixtures") / "model_2.zip", device="cpu")
    model.predict(np.broadcast_to(np.float32(0), (3, side_length, side_length)))


def reason_with_too_many_steps():
    """Call `reason`, the executor's differentiable solver, with more steps than autograd can store."""
    edges = Edges([[0], [1]], torch.ones(1, requires_grad=True))
    load_executor("bellman_ford").reason(edges, 0, steps=10**9)


# Each case is a function and the limit that its error must cite, or None if the input must be accepted.
CASES = {
    "tree nodes": (lambda: make_model(action_space=Discrete(18), algorithm=PPO, depth=8), "100,000"),
    "depth": (lambda: make_model(depth=10**9), "64"),
    "cell_size": (lambda: make_model(cell_size=10**9), "64"),
    "latent_size": (lambda: make_model(latent_size=10**9), "1,024"),
    "hidden_size": (lambda: make_model(hidden_size=10**9), "1,024"),
    "candidates": (lambda: make_model(candidates=10**9), "1,024"),
    "enumerated actions": (lambda: make_model(action_space=Discrete(4096), proposal="all"), "1,024"),
    "actions": (lambda: make_model(action_space=Discrete(10**9)), "16,384"),
    "Discrete": (lambda: make_model(Discrete(10**12)), "1,000,000"),
    "Discrete under PPO": (lambda: make_model(Discrete(10**12), algorithm=PPO), "1,000,000"),
    "MultiDiscrete": (lambda: make_model(MultiDiscrete([10**9] * 3)), "1,000,000"),
    "feature count that overflows int64": (lambda: make_model(MultiDiscrete([2**62] * 4)), "1,000,000"),
    "MDP states": (lambda: load_executor().solve_mdp([sparse.coo_array((10**10,) * 2)], [[0]], 0.5), "100,000,000"),
    "map observation": (lambda: predict_on_oversized_map(40_000), "200,000,000"),
    "buffer_size with large actions": (
        lambda: XLVIN(XLVINPolicy, NoiseEnv(VECTOR_SPACE, Box(-1, 1, (16_384,))), buffer_size=10**12),
        None,
    ),
    "Box": (lambda: make_model(Box(-1, 1, (10**7,))), "1,000,000"),
    "tabular model": (fit_oversized_table, "4,194,304"),
    "grid planner cells": (predict_on_oversized_map, "3,355,443"),
    "training map": (lambda: XLVIN(XLVINPolicy, gym.make("xlvin/Maze-v0", size=578)), "1,000,000"),
    "maze size": (lambda: gym.make("xlvin/Maze-v0", size=10**6), "1,024"),
    "map file": (read_oversized_map_file, "1,024"),
    "graph nodes": (lambda: load_executor("bellman_ford").solve(Edges([[0], [10**12]], [1]), 0), "100,000,000"),
    "all pairs": (lambda: load_executor("bellman_ford").solve(make_chain_graph(10**5)), "100,000,000"),
    "recorded solver trace": (
        lambda: load_executor("bellman_ford").solve(make_chain_graph(10**6), 0, record=True),
        "100,000,000",
    ),
    "spanning tree": (lambda: load_executor("minimax_path").minimum_spanning_tree(make_chain_graph(10**5)), "10,000"),
    "differentiable solver messages": (
        lambda: load_executor("bellman_ford").reason(make_chain_graph(5000), None),
        "20,000,000",
    ),
    "differentiable solver steps": (reason_with_too_many_steps, "100,000,000"),
    "executor width": (lambda: Executor(width=10**9), "32"),
    "executor hidden": (lambda: Executor(hidden=10**9), "64"),
    # `most_nodes` is the maximum node count of a pre-training graph.
    "pre-training graphs": (lambda: Recipe(most_nodes=10**9), "100"),
    "parallel envs": (lambda: RunSettings("CartPole-v1", 1, envs=10**9), "1,024"),
    "buffer_size": (
        lambda: XLVIN(XLVINPolicy, NoiseEnv(VECTOR_SPACE), buffer_size=10**12, gradient_steps=1, fit_every=10).learn(
            10
        ),
        None,
    ),
    "many actions": (
        lambda: XLVIN(XLVINPolicy, NoiseEnv(VECTOR_SPACE, Discrete(4096)), gradient_steps=1, fit_every=3).learn(3),
        None,
    ),
}


def run_cases_under_memory_limit():
    """Run every case, and write the exception that it raised, or null, to errors.json."""
    torch.set_num_threads(1)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MEMORY_LIMIT_BYTES, used_bytes + MEMORY_LIMIT_BYTES))
    errors = dict.fromkeys(CASES)
    for name, (run_case, _) in CASES.items():
        try:
            run_case()
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    Path("errors.json").write_text(json.dumps(errors))
