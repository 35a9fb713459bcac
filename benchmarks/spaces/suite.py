"""The jobs and tables of the spaces suite. Each job trains one agent with one seed and evaluates the final policy."""

import time
from functools import partial
from pathlib import Path

import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.harness import (
    DOCS_DIRECTORY,
    FIVE_SEEDS,
    LEARNER_SEEDS,
    THREE_SEEDS,
    Group,
    Job,
    Measurements,
    Results,
    Suite,
    make_job_grid,
)
from benchmarks.spaces.agents import ALTERNATIVE_ACTION_PROPOSALS, POLICY_VARIANTS, TRAINERS
from benchmarks.spaces.tasks import TASKS
from benchmarks.tables import Table, format_return_and_time
from xlvin.evaluation.episodes import EVALUATION_SEED, run_episodes

ONE_DIMENSIONAL_ACTION_TASKS = ["Pendulum", "MountainCarContinuous"]
MINATAR_TASKS = ["Breakout", "Freeway"]
TASK_BY_ALGORITHM = {
    "DQN": "CartPole",
    "SAC": "Pendulum, for SAC",
    "MaskablePPO": "InvalidActionEnvDiscrete",
    "PPO": "Pendulum, for PPO",
}
# The keys of `TRAINERS` for XLVIN with each alternative distribution of candidate actions, by column heading.
PROPOSAL_AGENTS = {f'`"{name}"`': f"XLVIN, {name} proposal" for name in ALTERNATIVE_ACTION_PROPOSALS}
HALF_CHEETAH_SEEDS = FIVE_SEEDS[:2]
FROZEN_WORLD_MODEL_SEEDS = range(40, 45)  # lower seeds were used for tuning
SAC_POLICY_SEEDS = range(11, 14)  # seed 10 was used for tuning
MAX_EVALUATION_ENV_COUNT = 50


def train_and_evaluate(agent: str, task_name: str, seed: int) -> Measurements:
    """Train an agent and evaluate its final deterministic policy.

    :param agent: A key of `TRAINERS`.
    :param task_name: A key of `TASKS`.
    :param seed: The training seed.
    :return: The training `steps` and CPU `seconds`, and the `mean_return` of the evaluation episodes.
    """
    task = TASKS[task_name]
    start_time = time.process_time()
    model = TRAINERS[agent](task, seed)
    seconds = round(time.process_time() - start_time, 1)
    env_count = min(task.evaluation_episodes, MAX_EVALUATION_ENV_COUNT)
    if isinstance(model, MaskablePPO):  # the stored results use the episodes of sb3-contrib's evaluation
        vec_env = make_vec_env(task.make_env, env_count, EVALUATION_SEED)
        mean_return = np.mean(evaluate_policy(model, vec_env, task.evaluation_episodes)[0])
    else:
        envs = [task.make_env() for _ in range(env_count)]
        mean_return = run_episodes(model, envs, task.evaluation_episodes).returns.mean()
    return {"steps": model.num_timesteps, "seconds": seconds, "mean_return": round(float(mean_return), 3)}


def build_return_table(task_names: list[str], agents_by_heading: dict[str, str], results: Results) -> Table:
    """Return the returns and training times, with a row per task and a column per agent."""
    table: Table = [("Env", "Env steps", *agents_by_heading)]
    for task_name in task_names:
        cells = (
            format_return_and_time(results.select_rows(task_name=task_name, agent=agent), _format_return)
            for agent in agents_by_heading.values()
        )
        table.append((task_name.split(",")[0], f"{TASKS[task_name].budget_steps:,}", *cells))
    return table


def build_algorithm_table(results: Results) -> Table:
    """Return the returns and training times, with a row per SB3 algorithm and a column per policy variant."""
    table: Table = [("Algorithm", "Env", "Env steps", *POLICY_VARIANTS)]
    for algorithm, task_name in TASK_BY_ALGORITHM.items():
        agents_by_heading = {variant: f"{algorithm}, {variant}" for variant in POLICY_VARIANTS}
        _, cells = build_return_table([task_name], agents_by_heading, results)
        table.append((algorithm, *cells))
    return table


def _format_return(value: float) -> str:
    """Format a return with one decimal if its magnitude is below 100, and otherwise with none."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def _make_jobs(agents: list[str], task_names: list[str], seeds: range) -> list[Job]:
    """Return a job per agent, task and seed."""
    return make_job_grid(agent=agents, task_name=task_names, seed=seeds)


def _make_algorithm_jobs(algorithm: str, variants: list[str]) -> list[Job]:
    """Return a job per policy variant and seed for an SB3 algorithm."""
    seeds = SAC_POLICY_SEEDS if algorithm == "SAC" else THREE_SEEDS
    return _make_jobs([f"{algorithm}, {variant}" for variant in variants], [TASK_BY_ALGORITHM[algorithm]], seeds)


JOBS_BY_GROUP = {
    "continuous": _make_jobs(["XLVIN"], ONE_DIMENSIONAL_ACTION_TASKS, LEARNER_SEEDS[:1]),
    "zoo-sac": _make_jobs(["Zoo SAC"], ONE_DIMENSIONAL_ACTION_TASKS, FIVE_SEEDS),
    "proposals": [
        *_make_jobs([*PROPOSAL_AGENTS.values()], ONE_DIMENSIONAL_ACTION_TASKS, THREE_SEEDS),
        *_make_jobs(["XLVIN", *PROPOSAL_AGENTS.values()], ["HalfCheetah, short"], HALF_CHEETAH_SEEDS),
    ],
    "minatar": _make_jobs(["XLVIN"], MINATAR_TASKS, LEARNER_SEEDS[:1]),
    "minatar-ppo": _make_jobs(["PPO, CNN"], MINATAR_TASKS, THREE_SEEDS),
    "frozen-world-model": [
        *_make_jobs(["Frozen world model"], ["Pendulum from pixels"], FROZEN_WORLD_MODEL_SEEDS),
        *_make_jobs(["XLVIN"], ["Pendulum from pixels"], FIVE_SEEDS),
    ],
    **{algorithm.lower(): _make_algorithm_jobs(algorithm, POLICY_VARIANTS[:2]) for algorithm in TASK_BY_ALGORITHM},
    "callback": [
        job for algorithm in TASK_BY_ALGORITHM for job in _make_algorithm_jobs(algorithm, POLICY_VARIANTS[2:])
    ],
}

SUITE = Suite(
    groups={name: Group(train_and_evaluate, jobs) for name, jobs in JOBS_BY_GROUP.items()},
    tables={
        "continuous": partial(
            build_return_table,
            ONE_DIMENSIONAL_ACTION_TASKS,
            {"XLVIN": "XLVIN", "Zoo SAC": "Zoo SAC"},
        ),
        "proposals": partial(
            build_return_table,
            [*ONE_DIMENSIONAL_ACTION_TASKS, "HalfCheetah, short"],
            {'`"gaussian"`': "XLVIN", **PROPOSAL_AGENTS},
        ),
        "minatar": partial(build_return_table, MINATAR_TASKS, {"XLVIN": "XLVIN", "PPO with a CNN": "PPO, CNN"}),
        "frozen-world-model": partial(
            build_return_table,
            ["Pendulum from pixels"],
            {"Frozen world model": "Frozen world model", "Trained on pixels only": "XLVIN"},
        ),
        "sb3-algorithms": build_algorithm_table,
    },
    results_path=Path(__file__).with_name("results.jsonl"),
    page_path=DOCS_DIRECTORY / "control.md",
    unmeasured_groups=("proposals", "minatar", "frozen-world-model", "callback"),
)
