"""The jobs of the control suite. Each trains one agent with one seed, and evaluates it at fixed step counts.

The stored keys `checkpoint_steps` and `checkpoints` refer to these evaluation points. No model is saved.
"""

import resource
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.control import tables
from benchmarks.control.agents import ABLATION_POLICY_KWARGS, AGENT_FACTORIES, ZOO_PPO_KWARGS, TrainingSetup
from benchmarks.control.tasks import CLASSIC_CONTROL_ENV_IDS, TABULAR_ENV_IDS, TASKS, make_env
from benchmarks.harness import (
    DOCS_DIRECTORY,
    FIVE_SEEDS,
    THREE_SEEDS,
    Group,
    Job,
    Measurements,
    Suite,
    make_job_grid,
)
from xlvin.experiments.periodic_evaluation import PeriodicEvaluationCallback

CHECKPOINT_EVALUATION_EPISODES = 100
CURVE_EVALUATION_EPISODES = 10
CURVE_BUDGET_MULTIPLES = (0.25, 0.5, 0.75, 1, 2, 3, 5, 7)
PPO_TRAINING_STEPS = 20_480
CONTROL_SEEDS = range(80, 83)  # for fitted planners; lower seeds informed their defaults
BASELINE_AGENTS = ["PPO", "Zoo PPO", "DQN", "Zoo DQN"]


class _EpisodeCountingCallback(PeriodicEvaluationCallback):
    """Evaluate at `curve_steps`, count the training episodes, and stop training after `max_episodes` of them."""

    def __init__(
        self, make_evaluation_env: Callable[[], gym.Env], curve_steps: Collection[int], max_episodes: int | None
    ) -> None:
        super().__init__(make_evaluation_env, curve_steps, CURVE_EVALUATION_EPISODES, time.process_time)
        self.training_episode_count = 0
        self.max_training_episodes = max_episodes

    def _on_step(self) -> bool:
        self.training_episode_count += int(np.sum(self.locals["dones"]))
        return super()._on_step() and self.training_episode_count != self.max_training_episodes


def train_and_evaluate(
    agent: str,
    env_id: str,
    checkpoint_steps: Sequence[int],
    seed: int,
    perturbation: str | None = None,
    max_episodes: int | None = None,
    record_curve: bool = False,
) -> Measurements:
    """Train an agent, with one call of `learn` per entry of `checkpoint_steps`, and evaluate it after each call.

    :param agent: A key of `AGENT_FACTORIES`.
    :param env_id: The Gymnasium id.
    :param checkpoint_steps: The cumulative env steps at which to pause training and evaluate.
    :param seed: The training seed.
    :param perturbation: A key of `PERTURBATIONS`, or None for the unmodified env.
    :param max_episodes: Stop training after this many episodes.
    :param record_curve: Also evaluate at `CURVE_BUDGET_MULTIPLES` of the env's budget.
    :return: `checkpoints`, the metrics at each of `checkpoint_steps`, whose `seconds` are the cumulative CPU time of
        training; and `curve`, pairs of env steps and mean return.
    """
    curve_steps = set(_scale_budget(env_id, CURVE_BUDGET_MULTIPLES)) - set(checkpoint_steps) if record_curve else set()
    make_evaluation_env = partial(make_env, env_id, perturbation, for_evaluation=True)
    evaluator = _EpisodeCountingCallback(make_evaluation_env, curve_steps, max_episodes)
    setup = TrainingSetup(env_id, partial(make_env, env_id, perturbation), seed, checkpoint_steps[-1])
    model, callbacks = AGENT_FACTORIES[agent](setup)
    checkpoints = []
    for steps in checkpoint_steps:
        model.learn(steps - model.num_timesteps, [evaluator, *callbacks], reset_num_timesteps=False)
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        evaluation = evaluator.evaluate_policy(CHECKPOINT_EVALUATION_EPISODES)
        checkpoints.append(
            {
                "steps": evaluation.steps,
                "training_episodes": evaluator.training_episode_count,
                "seconds": round(evaluation.seconds, 2),
                "peak_megabytes": peak_megabytes,
                "mean_return": round(evaluation.mean_return, 3),
            }
        )
    curve = [(evaluation.steps, round(evaluation.mean_return, 3)) for evaluation in evaluator.results]
    return {"checkpoints": checkpoints, "curve": curve}


def _scale_budget(env_id: str, budget_multiples: Sequence[float]) -> list[int]:
    """Return the env steps that correspond to each multiple of the budget of `env_id`."""
    return [round(multiple * TASKS[env_id].budget_steps) for multiple in budget_multiples]


def _make_jobs(
    agents: list[str],
    env_ids: list[str],
    budget_multiples: Sequence[float] = (1,),
    seeds: range = FIVE_SEEDS,
    **job_kwargs: object,
) -> list[Job]:
    """Return a job per env, agent and seed, except for Zoo agents on envs that have no Zoo hyperparameters."""
    return [
        {"agent": agent, "env_id": env_id, "checkpoint_steps": _scale_budget(env_id, budget_multiples), "seed": seed}
        | job_kwargs
        for env_id, agent, seed in product(env_ids, agents, seeds)
        if not agent.startswith("Zoo") or env_id in ZOO_PPO_KWARGS
    ]


def _make_ppo_jobs(agents: list[str], env_ids: list[str], seeds: range = FIVE_SEEDS) -> list[Job]:
    """Return a job of `PPO_TRAINING_STEPS` per agent, env and seed."""
    return make_job_grid(agent=agents, env_id=env_ids, checkpoint_steps=[[PPO_TRAINING_STEPS]], seed=seeds)


JOBS_BY_GROUP = {
    "xlvin": [
        *_make_jobs(["XLVIN"], ["CartPole-v1", "FrozenLake-v1"], seeds=CONTROL_SEEDS, record_curve=True),
        *_make_jobs(
            ["XLVIN"],
            ["Acrobot-v1", "MountainCar-v0", "LunarLander-v3", "Taxi-v4"],
            seeds=CONTROL_SEEDS[:1],
            record_curve=True,
        ),
    ],
    "baselines": [
        *_make_jobs(BASELINE_AGENTS, CLASSIC_CONTROL_ENV_IDS, (10,), THREE_SEEDS, record_curve=True),
        *_make_jobs(BASELINE_AGENTS, ["LunarLander-v3", *TABULAR_ENV_IDS], (1,), THREE_SEEDS, record_curve=True),
    ],
    "ppo": _make_ppo_jobs(["PPO", "PPO, XLVINPolicy"], ["CartPole-v1", "Acrobot-v1"]),
    "ppo-callback": _make_ppo_jobs(["PPO, XLVINPolicy, WorldModelCallback"], ["Acrobot-v1"], CONTROL_SEEDS[:1]),
    "ablations": [
        *_make_jobs(["Random executor"], CLASSIC_CONTROL_ENV_IDS, seeds=CONTROL_SEEDS[:1]),
        *_make_jobs(["Original architecture"], CLASSIC_CONTROL_ENV_IDS),
    ],
    "more-ablations": _make_jobs(
        [name for name in ABLATION_POLICY_KWARGS if name != "Random executor"],
        CLASSIC_CONTROL_ENV_IDS,
        seeds=CONTROL_SEEDS[:1],
    ),
    "perturbations": [
        *_make_jobs(["XLVIN"], ["Acrobot-v1"], seeds=CONTROL_SEEDS[:1], perturbation="large rewards"),
        *_make_jobs(["XLVIN"], ["CartPole-v1"], seeds=CONTROL_SEEDS[:1], perturbation="small rewards"),
        *_make_jobs(["XLVIN"], ["Acrobot-v1"], seeds=CONTROL_SEEDS[:1], perturbation="noise features"),
        *_make_jobs(["XLVIN"], ["CartPole-v1", "Acrobot-v1"], seeds=CONTROL_SEEDS[:1], perturbation="noisy rewards"),
    ],
    "model-error": _make_jobs(
        ["XLVIN", "Exact backups", "Original architecture"],
        ["CartPole-v1", "Acrobot-v1"],
        (0.5,),
        perturbation="noisy rewards",
    ),
    "paper": make_job_grid(
        agent=["XLVIN"], env_id=["CartPole-v0"], checkpoint_steps=[[2000]], seed=FIVE_SEEDS, max_episodes=[10]
    ),
    "long-runs": _make_jobs(["XLVIN"], CLASSIC_CONTROL_ENV_IDS, (1, 4, 7, 10), CONTROL_SEEDS[:1]),
}

SUITE = Suite(
    groups={name: Group(train_and_evaluate, jobs) for name, jobs in JOBS_BY_GROUP.items()},
    tables={
        "xlvin": tables.build_xlvin_table,
        "baselines": tables.build_baseline_table,
        "ppo": tables.build_ppo_table,
        "ablations": tables.build_ablation_table,
        "perturbations": tables.build_perturbation_table,
        "model-error": tables.build_model_error_table,
        "paper": tables.build_paper_table,
        "long-runs": tables.build_long_run_table,
    },
    results_path=Path(__file__).with_name("results.jsonl"),
    page_path=DOCS_DIRECTORY / "control.md",
    unmeasured_groups=("ppo-callback", "more-ablations", "perturbations", "model-error", "paper", "long-runs"),
    plots={"curves.png": tables.save_learning_curves},
)
