"""The jobs of the generality suite. Each trains one agent with one seed on one task, and evaluates the final policy."""

import time
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib import CrossQ
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.generality import tables
from benchmarks.generality.tasks import (
    BUDGETS,
    CONTROL_SUITE_TASKS,
    DEVELOPMENT_BUDGETS,
    HELD_OUT_BUDGETS,
    INDUSTRIAL_TASKS,
    make_env,
)
from benchmarks.harness import DOCS_DIRECTORY, LEARNER_SEEDS, ONE_SEED, Group, Job, Measurements, Suite
from xlvin import XLVIN

FIRST_EVALUATION_SEED = 70_000
SHORT_EPISODE_TASKS = [*INDUSTRIAL_TASKS, "Reacher-v5"]  # evaluated on 100 episodes instead of 10
THREE_SEED_TASKS = [*CONTROL_SUITE_TASKS[2:], "Hopper-v5"]  # their returns vary most
ONE_SEED_TASKS = [task for task in DEVELOPMENT_BUDGETS if task not in THREE_SEED_TASKS]
# Inventory has discrete actions, and HalfCheetah-v5 is in the group "more-baselines".
SAC_TASKS = [task for task in DEVELOPMENT_BUDGETS if task not in ("HalfCheetah-v5", "Inventory")]
ABLATION_TASKS = ["Reacher-v5"]
AGENT_FACTORIES: dict[str, Callable[..., BaseAlgorithm]] = {
    "XLVIN": XLVIN,
    "SAC": SAC,
    "CrossQ": CrossQ,
    "Exact backups": partial(XLVIN, policy_kwargs={"executor": "exact"}),
    "Random executor": partial(XLVIN, policy_kwargs={"executor": "random"}),
    "No executor": partial(XLVIN, policy_kwargs={"executor": "none"}),
}

type BatchPolicy = Callable[[list[Any], np.ndarray], Any]  # maps the running envs and their observations to actions


def compute_mean_return(task: str, select_actions: BatchPolicy) -> float:
    """Return the mean return of `select_actions` on the evaluation episodes of `task`, which run in lockstep."""
    episode_count = 100 if task in SHORT_EPISODE_TASKS else 10
    envs: list[gym.Env] = [make_env(task) for _ in range(episode_count)]
    observations = [env.reset(seed=FIRST_EVALUATION_SEED + index)[0] for index, env in enumerate(envs)]
    total_reward = 0.0
    while envs:
        steps = [
            env.step(action) for env, action in zip(envs, select_actions(envs, np.array(observations)), strict=True)
        ]
        total_reward += sum(float(step[1]) for step in steps)
        running_indices = [index for index, step in enumerate(steps) if not (step[2] or step[3])]
        envs, observations = [envs[index] for index in running_indices], [steps[index][0] for index in running_indices]
    return round(total_reward / episode_count, 3)


def train_and_evaluate(agent: str, task: str, steps: int, seed: int) -> Measurements:
    """Train `agent` on `task` for `steps` env steps. Return its final `mean_return` and its CPU `seconds`."""
    model = AGENT_FACTORIES[agent]("MlpPolicy", make_env(task), seed=seed, device="cpu")
    start_time = time.process_time()
    model.learn(steps)
    seconds = round(time.process_time() - start_time, 1)
    mean_return = compute_mean_return(task, lambda _, observations: model.predict(observations, deterministic=True)[0])
    return {"mean_return": mean_return, "seconds": seconds}


def evaluate_reference_policies(task: str) -> Measurements:
    """Return the returns of the `random` and the `reference` policy of an industrial task."""
    action_space = make_env(task).action_space
    action_space.seed(FIRST_EVALUATION_SEED)
    return {
        "random": compute_mean_return(task, lambda envs, _: [action_space.sample() for _ in envs]),
        "reference": compute_mean_return(task, lambda envs, _: [env.unwrapped.get_reference_action() for env in envs]),
    }


def time_predict(task: str) -> Measurements:
    """Return the seconds that `predict` takes on one observation of `task`, for XLVIN and for SAC."""
    observation = make_env(task).reset(seed=FIRST_EVALUATION_SEED)[0]
    seconds = {}
    for agent in ("XLVIN", "SAC"):
        model = AGENT_FACTORIES[agent]("MlpPolicy", make_env(task), seed=LEARNER_SEEDS[0], device="cpu").learn(100)
        predict = partial(model.predict, observation, deterministic=True)
        seconds[agent] = min(timeit.repeat(predict, timer=time.process_time, number=100, repeat=5)) / 100
    return seconds


def _make_jobs(agents: list[str], tasks: Iterable[str], seeds: range) -> list[Job]:
    """Return a job per seed, task and agent, at the task's budget."""
    return [
        {"agent": agent, "task": task, "steps": BUDGETS[task], "seed": seed}
        for seed, task, agent in product(seeds, tasks, agents)
    ]


JOBS_BY_GROUP = {
    "xlvin": [
        *_make_jobs(["XLVIN"], THREE_SEED_TASKS, LEARNER_SEEDS),
        *_make_jobs(["XLVIN"], ONE_SEED_TASKS, LEARNER_SEEDS[:1]),
    ],
    "held-out": _make_jobs(["XLVIN"], HELD_OUT_BUDGETS, LEARNER_SEEDS[:1]),
    "more-seeds": _make_jobs(["XLVIN"], [*ONE_SEED_TASKS, *HELD_OUT_BUDGETS], LEARNER_SEEDS[1:]),
    "baselines": [*_make_jobs(["SAC"], SAC_TASKS, ONE_SEED), *_make_jobs(["CrossQ"], ["Reacher-v5"], ONE_SEED)],
    "more-baselines": [
        *_make_jobs(["SAC"], ["HalfCheetah-v5", *HELD_OUT_BUDGETS], ONE_SEED),
        *_make_jobs(["CrossQ"], [task for task in BUDGETS if task not in ("Inventory", "Reacher-v5")], ONE_SEED),
    ],
    "ablations": _make_jobs(["Exact backups", "Random executor", "No executor"], ABLATION_TASKS, LEARNER_SEEDS[:1]),
}

SUITE = Suite(
    groups={
        **{name: Group(train_and_evaluate, jobs) for name, jobs in JOBS_BY_GROUP.items()},
        "references": Group(evaluate_reference_policies, [{"task": task} for task in INDUSTRIAL_TASKS]),
        "predict": Group(time_predict, [{"task": task} for task in ("Reacher-v5", "HalfCheetah-v5")]),
    },
    tables={
        "development": tables.build_development_table,
        "held-out": tables.build_held_out_table,
        "ablations": tables.build_ablation_table,
        "predict": tables.build_predict_table,
    },
    results_path=Path(__file__).with_name("results.jsonl"),
    page_path=DOCS_DIRECTORY / "generality.md",
    unmeasured_groups=("more-seeds", "more-baselines"),
)
