"""The training time until an agent reaches an env's return threshold in consecutive evaluations."""

import time
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.control.agents import AGENT_FACTORIES, TrainingSetup
from benchmarks.control.tasks import TASKS
from benchmarks.harness import Measurements, Results, Row
from benchmarks.tables import Table
from xlvin.experiments.periodic_evaluation import EvaluationResult, PeriodicEvaluationCallback

AGENTS = ("XLVIN", "Zoo PPO", "Zoo DQN")
ZOO_BUDGET_STEPS = {  # the run lengths in RL Baselines3 Zoo, on which its hyperparameter schedules depend
    "CartPole-v1": {"Zoo PPO": 100_000, "Zoo DQN": 50_000},
    "Acrobot-v1": {"Zoo PPO": 1_000_000, "Zoo DQN": 100_000},
    "MountainCar-v0": {"Zoo PPO": 1_000_000, "Zoo DQN": 120_000},
}
EVALUATION_STEPS = np.round(500 * 1.25 ** np.arange(40)).astype(int).tolist()
EVALUATION_EPISODES = 20
REQUIRED_CONSECUTIVE_SUCCESSES = 3
TRAINING_TIMEOUT_SECONDS = 45  # applies only while the latest evaluation is below the threshold


class _StopAtThresholdCallback(PeriodicEvaluationCallback):
    """Stop after `REQUIRED_CONSECUTIVE_SUCCESSES` evaluations at the threshold of `env_id`, or on timeout."""

    def __init__(self, env_id: str) -> None:
        super().__init__(partial(gym.make, env_id), EVALUATION_STEPS, EVALUATION_EPISODES, time.process_time)
        self.return_threshold = TASKS[env_id].return_threshold

    @property
    def consecutive_successes(self) -> list[EvaluationResult]:
        """The evaluations after the last one that was below the threshold."""
        failure_indices = [
            index for index, result in enumerate(self.results) if result.mean_return < self.return_threshold
        ]
        return self.results[max(failure_indices, default=-1) + 1 :]

    @property
    def training_seconds(self) -> float:
        """The CPU time so far, excluding evaluation."""
        return self.clock() - self.start_time

    def _on_step(self) -> bool:
        super()._on_step()
        if success_count := len(self.consecutive_successes):
            return success_count < REQUIRED_CONSECUTIVE_SUCCESSES
        return self.training_seconds < TRAINING_TIMEOUT_SECONDS


def measure_time_to_threshold(env_id: str, agent: str, seed: int) -> Measurements:
    """Train an agent until it reaches the return threshold, times out or exhausts its step budget.

    :param env_id: A key of `ZOO_BUDGET_STEPS`.
    :param agent: One of `AGENTS`.
    :param seed: The training seed.
    :return: `reached_threshold`, and the env `steps` and CPU `seconds` at the first of the consecutive successful
        evaluations, or at the end of training if the threshold was not reached.
    """
    evaluator = _StopAtThresholdCallback(env_id)
    total_steps = ZOO_BUDGET_STEPS[env_id].get(agent, 10 * TASKS[env_id].budget_steps)
    model, _ = AGENT_FACTORIES[agent](TrainingSetup(env_id, partial(gym.make, env_id), seed, total_steps))
    model.learn(total_steps, evaluator)
    successes = evaluator.consecutive_successes
    if len(successes) >= REQUIRED_CONSECUTIVE_SUCCESSES:
        return {"reached_threshold": True, "steps": successes[0].steps, "seconds": successes[0].seconds}
    return {"reached_threshold": False, "steps": model.num_timesteps, "seconds": evaluator.training_seconds}


def build_table(results: Results) -> Table:
    """Return the seconds to the threshold of every seed, with a row per env and a column per agent."""
    table: Table = [("Env", "Return threshold", *AGENTS)]
    for env_id in ZOO_BUDGET_STEPS:
        rows_by_agent = (results.select_rows("time-to-threshold", env_id=env_id, agent=agent) for agent in AGENTS)
        table.append((env_id, f"{TASKS[env_id].return_threshold}", *map(_format_seed_times, rows_by_agent)))
    return table


def _format_seed_times(rows: list[Row]) -> str:
    """List the seconds of `rows` in ascending order, followed by lower bounds for the runs that did not reach it."""
    return ", ".join(
        f"{row['seconds']:.1f}" if row["reached_threshold"] else f"> {row['seconds']:.0f}"
        for row in sorted(rows, key=lambda row: (not row["reached_threshold"], row["seconds"]))
    )
