"""Aggregate the runs of a comparison into learning curves, final scores and a target return.

A run is a row of results.jsonl. These keys of a row have one entry per evaluation:

- "checks": `[env steps, training seconds, mean return]`.
- "cut_short": the number of truncated episodes. A legacy row, written by an earlier version of xlvin, lacks this key.
- "fallback" (optional): `[mean return, truncated episode count]` under the step limit `FALLBACK_MAX_EPISODE_STEPS`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xlvin.errors import format_count
from xlvin.evaluation.episodes import FALLBACK_MAX_EPISODE_STEPS, describe_truncations
from xlvin.evaluation.statistics import Estimate, compute_bootstrap_estimate, compute_interquartile_mean
from xlvin.experiments.agents import AGENTS
from xlvin.experiments.directory import RunKey
from xlvin.experiments.jobs import ComparisonSettings
from xlvin.experiments.processes import JobFailure
from xlvin.experiments.result_log import ResultRow

DEFAULT_TARGET_FRACTION = 0.9  # of the range from the minimum of all learning curves to the best final score
RETURN_SIGNIFICANT_DIGITS = 7  # the precision of float32, in which many envs compute rewards


class ThresholdCrossing(NamedTuple):
    """The training cost at which an agent's runs reached a target return.

    A run that never reached it has infinite cost, so the medians are finite only if more than half of the runs did.

    :param seed_count: The number of runs that reached the target.
    :param median_steps: The median over all runs of the env steps needed.
    :param median_seconds: The median over all runs of the training seconds needed.
    """

    seed_count: int
    median_steps: float
    median_seconds: float


@dataclass(frozen=True)
class LearningCurves:
    """The evaluations of one agent's finished runs. Each array has shape [seeds, evaluations].

    :param steps: The number of training env steps before each evaluation.
    :param seconds: The training time before each evaluation.
    :param returns: The mean episode return of each evaluation.
    """

    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray

    @property
    def final_returns(self) -> np.ndarray:
        """The mean episode return of each run's final policy, shape [seeds]."""
        return self.returns[:, -1]

    @cached_property
    def interquartile_means(self) -> list[Estimate]:
        """For each evaluation, the interquartile mean of the returns over seeds, with its confidence interval."""
        return [compute_bootstrap_estimate(compute_interquartile_mean, returns) for returns in self.returns.T]

    @property
    def final_score(self) -> Estimate:
        """The interquartile mean of `final_returns`, with its confidence interval."""
        return self.interquartile_means[-1]

    def find_first_crossing(self, target_return: float) -> ThresholdCrossing:
        """Return the training cost up to each run's first evaluation with a return >= `target_return`."""
        return self._summarize_crossings(self.returns >= target_return)

    def find_sustained_crossing(self, target_return: float) -> ThresholdCrossing:
        """Return the training cost up to the evaluation from which each run's return stays >= `target_return`."""
        is_sustained = np.logical_and.accumulate(self.returns[:, ::-1] >= target_return, axis=1)[:, ::-1]
        return self._summarize_crossings(is_sustained)

    def _summarize_crossings(self, meets_target: np.ndarray) -> ThresholdCrossing:
        """Aggregate the cost at the first true entry in each row of `meets_target`, shape [seeds, evaluations]."""
        first_steps = np.where(meets_target, self.steps, np.inf).min(axis=1)  # [seeds]
        first_seconds = np.where(meets_target, self.seconds, np.inf).min(axis=1)  # [seeds]
        seed_count = int(meets_target.any(axis=1).sum())
        return ThresholdCrossing(seed_count, float(np.median(first_steps)), float(np.median(first_seconds)))


@dataclass(frozen=True)
class ComparisonSummary:
    """The aggregated results of a comparison, from which the conclusion and the report are generated.

    :param settings: The settings that all runs share.
    :param curves_by_agent: The learning curves of each agent that has a finished run, keyed by agent name.
    :param failures: The failed runs, keyed by agent name and seed.
    :param target_return: The return for which the report lists each agent's training cost.
    :param target_description: A phrase that says how `target_return` was chosen.
    :param versions: The distinct library version strings of the runs.
    :param truncation_notices: Messages for the user about truncated evaluation episodes.
    """

    settings: ComparisonSettings
    curves_by_agent: dict[str, LearningCurves]
    failures: dict[RunKey, JobFailure]
    target_return: float
    target_description: str
    versions: list[str]
    truncation_notices: list[str]


def summarize_runs(
    settings: ComparisonSettings,
    runs: list[ResultRow],
    failures: dict[RunKey, JobFailure],
    target_return: float | None = None,
    reward_threshold: float | None = None,
    has_time_limit: bool = True,
) -> ComparisonSummary:
    """Aggregate the runs of a comparison.

    :param settings: The settings that all runs share.
    :param runs: The results.jsonl rows of the finished runs. Their order does not affect the summary.
    :param failures: The failed runs, keyed by agent name and seed.
    :param target_return: The value of `--target`. None selects a target that at least one agent reaches.
    :param reward_threshold: The env's `reward_threshold`, which is the default target if an agent reaches it.
    :param has_time_limit: Whether the env declares a time limit.
    :return: The summary.
    """
    runs = sorted(runs, key=lambda run: run["seed"])
    # If the env has no time limit, the episodes of a legacy row were limited to FALLBACK_MAX_EPISODE_STEPS.
    legacy_run_count = 0 if has_time_limit else sum("cut_short" not in run for run in runs)
    if legacy_run_count or any(map(_count_truncated_episodes, runs)):
        runs = list(map(_apply_fallback_limit, runs))  # returns are comparable only under the same step limit

    curves_by_agent = {}
    for name in AGENTS:
        if evaluations := [_round_returns(run["checks"]) for run in runs if run["agent"] == name]:
            steps, seconds, returns = np.array(evaluations, float).transpose(2, 0, 1)  # each [seeds, evaluations]
            curves_by_agent[name] = LearningCurves(steps, seconds, returns)

    if target_return is None:
        target_return, target_description = _choose_default_target(curves_by_agent, reward_threshold)
    else:
        target_description = "the value of --target"
    return ComparisonSummary(
        settings=settings,
        curves_by_agent=curves_by_agent,
        failures=dict(sorted(failures.items())),
        target_return=target_return,
        target_description=target_description,
        versions=sorted({run["versions"] for run in runs}),
        truncation_notices=_list_truncation_notices(settings, runs, legacy_run_count),
    )


def _count_truncated_episodes(run: ResultRow) -> int:
    return sum(run.get("cut_short", ()))


def _apply_fallback_limit(run: ResultRow) -> ResultRow:
    """Return `run` with the returns and truncation counts that it has under `FALLBACK_MAX_EPISODE_STEPS`."""
    if "fallback" not in run:
        return run
    mean_returns, truncated_counts = zip(*run["fallback"], strict=True)
    evaluations = [
        [steps, seconds, mean_return]
        for (steps, seconds, _), mean_return in zip(run["checks"], mean_returns, strict=True)
    ]
    return run | {"checks": evaluations, "cut_short": truncated_counts}


def _list_truncation_notices(settings: ComparisonSettings, runs: list[ResultRow], legacy_run_count: int) -> list[str]:
    """Return the messages that say why evaluation episodes were truncated, and how many for each agent."""
    truncated_counts = {
        name: sum(_count_truncated_episodes(run) for run in runs if run["agent"] == name) for name in AGENTS
    }
    total_count = sum(truncated_counts.values())
    notices = []
    if legacy_run_count:
        notices.append(
            f"The env declares no time limit, and results.jsonl has {format_count(legacy_run_count, 'run')} whose "
            f"episodes were limited to {FALLBACK_MAX_EPISODE_STEPS:,} steps with no truncation count recorded, so "
            "that limit applies to all runs. To evaluate longer episodes, choose a new --out."
        )
    elif total_count:
        is_default_limit = settings.max_episode_steps is None
        step_limit = settings.max_episode_steps or FALLBACK_MAX_EPISODE_STEPS
        notices.append(describe_truncations(total_count, step_limit, is_default_limit=is_default_limit))
    if total_count:
        counts_text = ", ".join(f"{AGENTS[name].label} {count:,}" for name, count in truncated_counts.items() if count)
        notices.append(f"Truncated episodes by agent: {counts_text}.")
    return notices


def _round_returns(evaluations: list[list[float]]) -> list[list[float]]:
    """Round the return in each `[steps, seconds, return]`, so that rank tests treat floating-point error as a tie."""
    return [
        [steps, seconds, float(f"{mean_return:.{RETURN_SIGNIFICANT_DIGITS}g}")]
        for steps, seconds, mean_return in evaluations
    ]


def _choose_default_target(
    curves_by_agent: dict[str, LearningCurves], reward_threshold: float | None
) -> tuple[float, str]:
    """Return a target return that at least one agent reaches, and a phrase that says how it was chosen."""
    best_final_score = max((curves.final_score.value for curves in curves_by_agent.values()), default=0.0)
    if reward_threshold is not None and best_final_score >= reward_threshold:
        return reward_threshold, "the env's reward threshold"
    min_score = min(
        (estimate.value for curves in curves_by_agent.values() for estimate in curves.interquartile_means), default=0.0
    )
    description = (
        f"at {DEFAULT_TARGET_FRACTION:.0%} of the range from the minimum of all learning curves to the best final score"
    )
    return min_score + DEFAULT_TARGET_FRACTION * (best_final_score - min_score), description
