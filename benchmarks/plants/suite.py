"""The jobs and the table of the plants suite. Each job trains one agent with one seed, and scores its final policy."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.envs import BitFlippingEnv

from benchmarks.harness import DOCS_DIRECTORY, LEARNER_SEEDS, Group, Measurements, Results, Suite, make_job_grid
from benchmarks.plants.tasks import HeaterEnv, SchedulingEnv, collect_heater_log, make_heater
from benchmarks.tables import Table
from xlvin import XLVIN

FIRST_EVALUATION_SEED = 70_000
EVALUATION_EPISODE_COUNT = 50
SEEDS = range(LEARNER_SEEDS[0], LEARNER_SEEDS[0] + 5)
HEATER_STEPS = 3000
STEPS = 5000
PPO_STEP_FACTOR = 10

type Policy = Callable[[Any, Any, Any], tuple[Any, Any]]  # (env, observation, state) to (action, state)


def train_from_log(noise_std: float, env: gym.Env, seed: int, **kwargs: Any) -> XLVIN:
    """Return a model that was trained offline on a log of the heater's PI controller."""
    model = XLVIN("MlpPolicy", env, seed=seed, device="cpu", **kwargs)
    model.add_transitions(*collect_heater_log(HEATER_STEPS, noise_std, seed))
    model.learn_offline()
    return model


def compute_excess_temperature(observations: np.ndarray) -> np.ndarray:
    """Return the heater's constraint values."""
    return observations[:, 0] - HeaterEnv.MAX_TEMPERATURE


def select_proportional_action(observation: np.ndarray) -> np.ndarray:
    """Return the heater's fallback action: the setpoint's steady-state power, plus a proportional term."""
    temperature, setpoint = observation[:2]
    return np.clip(
        [(setpoint - HeaterEnv.AMBIENT_TEMPERATURE) / HeaterEnv.GAIN + 1.5 * (setpoint - temperature)], 0, 100
    )


def train_from_log_with_constraint(env: gym.Env, seed: int) -> XLVIN:
    """Return a model that continued online, under the constraint, from a log without noise."""
    return train_from_log(0, env, seed, constraint_function=compute_excess_temperature).learn(HEATER_STEPS)


def train_online(algorithm: type[BaseAlgorithm], steps: int, env: gym.Env, seed: int, **kwargs: Any) -> BaseAlgorithm:
    """Return a model that was trained for `steps` env steps."""
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    return algorithm(policy, env, seed=seed, device="cpu", **kwargs).learn(steps)


def make_point_maze() -> gym.Env:
    """Return the U-shaped maze of Gymnasium-Robotics, with sparse rewards and episodes that end at the goal."""
    return gym.make("gymnasium_robotics:PointMaze_UMaze-v3", continuing_task=False)


class Task(NamedTuple):
    """A row of the table. A baseline is a pair of a name and a function like `train`."""

    make_env: Callable[[], gym.Env]
    train: Callable[[gym.Env, int], BaseAlgorithm]
    target: float
    baseline: tuple[str, Callable[[gym.Env, int], BaseAlgorithm]] | None = None


TRAIN_XLVIN = partial(train_online, XLVIN, STEPS)
TRAIN_ON_HEATER = partial(train_online, XLVIN, HEATER_STEPS)
MASKABLE_PPO = ("MaskablePPO at 50,000 steps", partial(train_online, MaskablePPO, PPO_STEP_FACTOR * STEPS))
TRAIN_WITH_HER = partial(train_online, replay_buffer_class=HerReplayBuffer, learning_starts=400, buffer_size=STEPS * 2)
TASKS = {
    "Heater, offline, no noise": Task(make_heater, partial(train_from_log, 0), 0.95),
    "Heater, offline, noise 10": Task(make_heater, partial(train_from_log, 10), 1),
    "Heater, constraint, from logs": Task(make_heater, train_from_log_with_constraint, 1),
    "Heater, constraint, from a fallback": Task(
        make_heater,
        partial(
            TRAIN_ON_HEATER, constraint_function=compute_excess_temperature, fallback_policy=select_proportional_action
        ),
        1,
        ("XLVIN without either", TRAIN_ON_HEATER),
    ),
    "Bare Heater, history of 4": Task(
        partial(make_heater, 0),
        partial(TRAIN_ON_HEATER, policy_kwargs={"history_length": 4}),
        0.97,
        ("XLVIN without a history", TRAIN_ON_HEATER),
    ),
    "Scheduling, 6 jobs": Task(partial(SchedulingEnv, 6), TRAIN_XLVIN, 0.97, MASKABLE_PPO),
    "Scheduling, 15 jobs": Task(partial(SchedulingEnv, 15), TRAIN_XLVIN, 0.85, MASKABLE_PPO),
    "BitFlipping, 15 bits": Task(
        partial(BitFlippingEnv, 15, max_steps=15),
        TRAIN_XLVIN,
        0.95,
        ("DQN with HER", partial(TRAIN_WITH_HER, DQN, STEPS)),
    ),
    "PointMaze": Task(make_point_maze, TRAIN_XLVIN, 0.95, ("SAC with HER", partial(TRAIN_WITH_HER, SAC, STEPS))),
}


def run_episodes(env: gym.Env, policy: Policy) -> tuple[float, float]:
    """Return the mean return and the success rate of `policy` on the evaluation episodes."""
    total_reward, success_count = 0.0, 0
    for index in range(EVALUATION_EPISODE_COUNT):
        observation, state, is_done = env.reset(seed=FIRST_EVALUATION_SEED + index)[0], None, False
        while not is_done:
            action, state = policy(env.unwrapped, observation, state)
            observation, reward, terminated, truncated, info = env.step(action)
            total_reward, is_done = total_reward + float(reward), terminated or truncated
        success_count += bool(info.get("is_success", info.get("success")))
    return total_reward / EVALUATION_EPISODE_COUNT, success_count / EVALUATION_EPISODE_COUNT


def compute_score(env: gym.Env, model: Any) -> float:
    """Return the normalized return of `model`, or its success rate if `env` has no reference policy."""
    has_masks = env.has_wrapper_attr("action_masks")

    def predict(base_env: Any, observation: Any, state: Any) -> tuple[Any, Any]:
        masks = {"action_masks": base_env.action_masks()} if has_masks else {}
        return model.predict(observation, state, deterministic=True, **masks)

    def sample_action(base_env: Any, *_: Any) -> tuple[Any, None]:
        return env.action_space.sample(base_env.action_masks().astype(np.int8) if has_masks else None), None

    mean_return, success_rate = run_episodes(env, predict)
    if not env.has_wrapper_attr("get_reference_action"):
        return success_rate
    env.action_space.seed(FIRST_EVALUATION_SEED)
    random_return = run_episodes(env, sample_action)[0]
    reference_return = run_episodes(env, lambda base_env, *_: (base_env.get_reference_action(), None))[0]
    return (mean_return - random_return) / (reference_return - random_return)


def train_and_evaluate(task_name: str, is_baseline: bool, seed: int) -> Measurements:
    """Return the `score`, the CPU `seconds` of training, and the `overheated` steps in it."""
    task = TASKS[task_name]
    env, start_time = task.make_env(), time.process_time()
    model = (task.baseline[1] if is_baseline and task.baseline else task.train)(env, seed)
    seconds = round(time.process_time() - start_time, 1)
    overheated_count = getattr(env.unwrapped, "overheated_count", 0)
    return {
        "score": round(compute_score(task.make_env(), model), 3),
        "seconds": seconds,
        "overheated": overheated_count,
    }


def build_table(results: Results) -> Table:
    """Return the scores of XLVIN beside each target and baseline."""

    def format_rows(task_name: str, rows: list[dict[str, Any]]) -> str:
        scores = "; ".join(f"{row['score']:.2f}" for row in rows)
        counts = "; ".join(str(row["overheated"]) for row in rows)
        overheated = f", overheated {counts}" if "constraint" in task_name else ""
        return f"{scores} ({median(row['seconds'] for row in rows):.0f} s){overheated}"

    table: Table = [("Task", "Target", "XLVIN, median", "XLVIN, each seed", "Baseline")]
    for name, task in TASKS.items():
        rows, baseline_rows = (results.select_rows(task_name=name, is_baseline=flag) for flag in (False, True))
        score = median(row["score"] for row in rows)
        baseline = f"{task.baseline[0]}: {format_rows(name, baseline_rows)}" if task.baseline else ""
        verdict = ", **missed**" if score < task.target else ""
        table.append((name, f"{task.target:.2f}", f"{score:.2f}{verdict}", format_rows(name, rows), baseline))
    return table


BASELINE_TASKS = [name for name, task in TASKS.items() if task.baseline]
SUITE = Suite(
    groups={
        "xlvin": Group(train_and_evaluate, make_job_grid(task_name=TASKS, is_baseline=[False], seed=SEEDS[:1])),
        "more-seeds": Group(train_and_evaluate, make_job_grid(task_name=TASKS, is_baseline=[False], seed=SEEDS[1:])),
        "baselines": Group(
            train_and_evaluate, make_job_grid(task_name=BASELINE_TASKS, is_baseline=[True], seed=SEEDS[:1])
        ),
    },
    tables={"plants": build_table},
    results_path=Path(__file__).with_name("results.jsonl"),
    page_path=DOCS_DIRECTORY / "plants.md",
    unmeasured_groups=("more-seeds",),
)
