"""The time of `predict`, `save`, `load` and `learn`, compared with PPO with `MlpPolicy` and SB3's defaults."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.harness import Measurements
from benchmarks.speed.timing import Comparison, serialize_timings, time_comparison
from xlvin import XLVIN, WorldModelCallback, XLVINPolicy

ENV_IDS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Taxi-v4", "xlvin/Maze-v0")
SEED = 10
TRAINING_STEPS = 2048  # enough for the planner's graph of visited states to approach its node limit
PREDICT_BATCH_SIZES = (1, 256)
PREDICT_TARGET_RATIO = 4  # the highest acceptable ratio to the baseline's time, at batch size 1, except on mazes
BASELINE_NAME = "PPO, `MlpPolicy`"


def time_xlvin(env_id: str) -> Measurements:
    """Time `predict`, `save` and `load`, and `learn` of `XLVIN` on `env_id`. Return the serialized timings."""
    train_xlvin = partial(_train_model, XLVIN, XLVINPolicy, env_id)
    train_baseline = partial(_train_model, PPO, "MlpPolicy", env_id)
    model = train_xlvin()
    baseline_model = train_baseline()
    env = gym.make(env_id)
    comparisons = []
    for batch_size in PREDICT_BATCH_SIZES:
        observations = np.array([env.reset(seed=seed)[0] for seed in range(batch_size)])
        comparisons.append(
            Comparison(
                f"`predict`, batch size {batch_size}, {env_id}",
                partial(model.predict, observations, deterministic=True),
                BASELINE_NAME,
                partial(baseline_model.predict, observations, deterministic=True),
                PREDICT_TARGET_RATIO if batch_size == 1 and env_id != "xlvin/Maze-v0" else None,
            )
        )
    comparisons += [
        Comparison(
            f"`save` and `load`, {env_id}",
            partial(_save_and_load, model),
            BASELINE_NAME,
            partial(_save_and_load, baseline_model),
        ),
        Comparison(f"`XLVIN.learn({TRAINING_STEPS})`, {env_id}", train_xlvin, BASELINE_NAME, train_baseline),
    ]
    return serialize_timings(map(time_comparison, comparisons))


def time_ppo(env_id: str) -> Measurements:
    """Time `PPO.learn` with `XLVINPolicy` on `env_id`, without and with `WorldModelCallback`. Return the timings."""
    return serialize_timings(
        time_comparison(
            Comparison(
                f"`PPO.learn({TRAINING_STEPS})`, {variant}, {env_id}",
                partial(_train_model, PPO, XLVINPolicy, env_id, use_world_model_callback),
                BASELINE_NAME,
                partial(_train_model, PPO, "MlpPolicy", env_id),
            )
        )
        for variant, use_world_model_callback in (("end to end", False), ("`WorldModelCallback`", True))
    )


def _train_model(
    algorithm: type[XLVIN | PPO], policy: type[XLVINPolicy] | str, env_id: str, use_world_model_callback: bool = False
) -> BaseAlgorithm:
    """Train a new model with default hyperparameters for `TRAINING_STEPS`."""
    model = algorithm(policy, env_id, seed=SEED)
    return model.learn(TRAINING_STEPS, WorldModelCallback() if use_world_model_callback else None)


def _save_and_load(model: BaseAlgorithm) -> None:
    """Save `model` to an in-memory file and load it again."""
    file = io.BytesIO()
    model.save(file)
    type(model).load(io.BytesIO(file.getvalue()))
