"""The jobs and tables of the maps suite. Each job trains one agent on small maps and evaluates it on larger ones."""

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.harness import DOCS_DIRECTORY, FIVE_SEEDS, THREE_SEEDS, Group, Job, Measurements, Results, Row, Suite
from benchmarks.maps.baselines import CNNExtractor, VINExtractor, make_baseline
from benchmarks.maps.tasks import TASKS, Task, TruncateOnRepeatedObservation
from benchmarks.tables import Table, format_median, format_median_and_worst
from xlvin import XLVIN, WorldModelCallback, XLVINPolicy
from xlvin.evaluation.episodes import EVALUATION_SEED, run_episodes

PPO_WITH_CALLBACK = "PPO, XLVINPolicy, WorldModelCallback"
HELD_OUT_SEEDS = range(20, 25)  # for terrain and MiniGrid, where one of THREE_SEEDS was used in development
EVALUATION_ENV_COUNT = 20
TIMED_EPISODE_COUNT = 30


def _make_planning_agent(algorithm: type[XLVIN | PPO], task: Task, seed: int, **policy_kwargs: Any) -> BaseAlgorithm:
    """Create `algorithm` with `XLVINPolicy` on one env of `task`."""
    return algorithm(XLVINPolicy, gym.make(task.env_id), seed=seed, device="cpu", policy_kwargs=policy_kwargs)


AGENT_FACTORIES: dict[str, Callable[[Task, int], BaseAlgorithm]] = {
    "XLVIN": partial(_make_planning_agent, XLVIN),
    PPO_WITH_CALLBACK: partial(_make_planning_agent, PPO),
    "Exact backups": partial(_make_planning_agent, XLVIN, executor="exact"),
    "Random executor": partial(_make_planning_agent, XLVIN, executor="random"),
    "No executor": partial(_make_planning_agent, XLVIN, executor="none"),
    "CNN": partial(make_baseline, CNNExtractor),
    "VIN": partial(make_baseline, VINExtractor),
}


def train_and_evaluate(agent: str, task_name: str, seed: int, steps: int) -> Measurements:
    """Train an agent and evaluate it on every test set of its task.

    :param agent: A key of `AGENT_FACTORIES`.
    :param task_name: A key of `TASKS`.
    :param seed: The training seed. It also selects the evaluation maps.
    :param steps: The env steps of training.
    :return: The training `steps` and CPU `seconds`, and the metrics on each of the `test_sets`.
    """
    task = TASKS[task_name]
    model, training_cost = _train_agent(agent, task, seed, steps)
    metrics_by_test_set = {}
    for name, test_set in task.test_sets.items():
        envs = [
            TruncateOnRepeatedObservation(gym.make(task.env_id, **test_set.env_kwargs))
            for _ in range(EVALUATION_ENV_COUNT)
        ]
        episode_results = run_episodes(model, envs, test_set.episode_count, EVALUATION_SEED + 1000 * seed)
        metrics_by_test_set[name] = {
            "episodes": test_set.episode_count,
            "success_rate": episode_results.success_rate,
            "cost_over_optimal": episode_results.cost_over_optimal,
        }
    return {**training_cost, "test_sets": metrics_by_test_set}


def train_and_time_episodes(agent: str, task_name: str, seed: int, steps: int) -> Measurements:
    """Train an agent and time its episodes on 101x101 mazes. The arguments are those of `train_and_evaluate`.

    :return: The training `steps` and CPU `seconds`, and the result of `_time_episode` for each of the `episodes`.
    """
    task = TASKS[task_name]
    model, training_cost = _train_agent(agent, task, seed, steps)
    episodes = [_time_episode(model, task, EVALUATION_SEED + index) for index in range(TIMED_EPISODE_COUNT)]
    return {**training_cost, "episodes": episodes}


def _train_agent(agent: str, task: Task, seed: int, steps: int) -> tuple[BaseAlgorithm, Measurements]:
    """Return the trained model, and the env steps and CPU seconds that its training took."""
    start_time = time.process_time()
    model = AGENT_FACTORIES[agent](task, seed)
    model.learn(steps, WorldModelCallback() if agent == PPO_WITH_CALLBACK else None)
    return model, {"steps": model.num_timesteps, "seconds": round(time.process_time() - start_time, 1)}


def _time_episode(model: BaseAlgorithm, task: Task, seed: int) -> dict[str, float]:
    """Return the length and CPU time of one episode, and the CPU time of its first step, which plans the whole map."""
    env = gym.make(task.env_id, **task.test_sets["perfect 101x101"].env_kwargs)
    observation, _ = env.reset(seed=seed)
    elapsed_seconds = []
    is_done = False
    start_time = time.process_time()
    while not is_done:
        observation, _, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
        is_done = terminated or truncated
        elapsed_seconds.append(round(time.process_time() - start_time, 3))
    return {"steps": len(elapsed_seconds), "first_step_seconds": elapsed_seconds[0], "seconds": elapsed_seconds[-1]}


def build_success_table(task_name: str, results: Results) -> Table:
    """Return each agent's success rate on the test sets of `task_name`, and its excess cost if the env reports one."""
    task_rows = results.select_rows("xlvin", "ablations", "baselines", task_name=task_name)
    rows_by_agent_and_steps: dict[tuple[str, int], list[Row]] = {}
    for row in task_rows:
        rows_by_agent_and_steps.setdefault((row["job"]["agent"], row["job"]["steps"]), []).append(row)
    # The "arena" test set needs an optional map file, so it has a column only if every run was evaluated on it.
    test_names = [name for name in task_rows[0]["test_sets"] if all(name in row["test_sets"] for row in task_rows)]
    cost_test_names = ["32x32"] if task_name == "terrain" else test_names
    table: Table = [("Agent", "Env steps", "Seeds", "Training seconds", *test_names, "Excess cost (%)")]
    for (agent, _), rows in rows_by_agent_and_steps.items():
        table.append(
            (
                agent,
                f"{rows[0]['steps']:,}",
                f"{len(rows)}",
                format_median(row["seconds"] for row in rows),
                *(_summarize_success_rates(rows, name) for name in test_names),
                _summarize_excess_costs(rows, cost_test_names),
            )
        )
    has_costs = any(cells[-1] for cells in table[1:])
    return table if has_costs else [cells[:-1] for cells in table]


def build_episode_time_table(results: Results) -> Table:
    """Return the median and the maximum of the length and the CPU time of the timed episodes."""
    metrics = [
        (episode["steps"], episode["first_step_seconds"], episode["seconds"])
        for row in results.select_rows("episode-time")
        for episode in row["episodes"]
    ]
    metrics_with_ratio = [(steps, first_step, total, total / first_step) for steps, first_step, total in metrics]
    table: Table = [("Statistic", "Episode length", "First step (s)", "Episode (s)", "Episode / first step")]
    for name, values in (("Median", np.median(metrics_with_ratio, 0)), ("Maximum", np.max(metrics_with_ratio, 0))):
        table.append((name, f"{values[0]:,.0f}", *(f"{value:.2f}" for value in values[1:])))
    return table


def _summarize_success_rates(rows: list[Row], test_name: str) -> str:
    """Format the median and the worst success rate of `rows` on one test set, in percent."""
    success_rates = (row["test_sets"][test_name]["success_rate"] for row in rows)
    return format_median_and_worst(success_rates, lambda rate: f"{100 * rate:.1f}".removesuffix(".0"))


def _summarize_excess_costs(rows: list[Row], test_names: list[str]) -> str:
    """Format the median and the worst of `cost / optimal cost - 1` in percent, maximized over `test_names` per seed."""
    excess_costs = []
    for row in rows:
        if cost_ratios := [ratio for name in test_names if (ratio := row["test_sets"][name]["cost_over_optimal"])]:
            excess_costs.append(max(max(cost_ratios) - 1, 0))
    return format_median_and_worst(excess_costs, lambda cost: f"{100 * cost:.2f}", higher_is_better=False)


def _make_jobs(agents: list[str], task_names: list[str], seeds: range, budget_fraction: float = 1) -> list[Job]:
    """Return a job per seed, task and agent, which trains for `budget_fraction` of the task's budget."""
    return [
        {"agent": agent, "task_name": name, "seed": seed, "steps": round(budget_fraction * TASKS[name].budget_steps)}
        for seed, name, agent in product(seeds, task_names, agents)
    ]


SUITE = Suite(
    groups={
        "xlvin": Group(
            train_and_evaluate,
            _make_jobs(["XLVIN", PPO_WITH_CALLBACK], ["maze"], FIVE_SEEDS)
            + _make_jobs(["XLVIN", PPO_WITH_CALLBACK], ["terrain", "minigrid"], HELD_OUT_SEEDS),
        ),
        "ablations": Group(
            train_and_evaluate,
            _make_jobs(["XLVIN", "Exact backups", "Random executor", "No executor"], list(TASKS), THREE_SEEDS, 0.1),
        ),
        "baselines": Group(train_and_evaluate, _make_jobs(["CNN", "VIN"], list(TASKS), THREE_SEEDS)),
        "episode-time": Group(train_and_time_episodes, _make_jobs(["XLVIN"], ["maze"], FIVE_SEEDS[:1], 0.2)),
    },
    tables={**{name: partial(build_success_table, name) for name in TASKS}, "episode-time": build_episode_time_table},
    results_path=Path(__file__).with_name("results.jsonl"),
    page_path=DOCS_DIRECTORY / "maps.md",
)
