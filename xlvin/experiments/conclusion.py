"""Test whether XLVIN outperforms the baselines, and state the result as text."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from xlvin.errors import format_count
from xlvin.evaluation.statistics import CONFIDENCE_LEVEL, compute_probability_of_improvement
from xlvin.experiments.agents import BASELINE_AGENTS, XLVIN_AGENT_NAME
from xlvin.experiments.summary import ComparisonSummary

MIN_SEED_COUNT = 5  # with fewer seeds per agent, no significance test is run
RECOMMENDED_SEED_COUNT = 10  # with fewer seeds per agent, the conclusion warns of low statistical power


class Conclusion(NamedTuple):
    """The text that `xlvin compare` prints, and that heads the report.

    :param headline: One sentence that says whether XLVIN outperformed the baselines.
    :param details: Paragraphs with the final scores and the caveats.
    """

    headline: str
    details: list[str]


def format_return(value: float) -> str:
    """Format `value` with four significant digits, or with all integer digits if its magnitude is 1,000 or more."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def build_conclusion(summary: ComparisonSummary) -> Conclusion:
    """Compare the final returns of XLVIN with those of each baseline, using a two-sided Mann-Whitney U test.

    The headline says that XLVIN helps if it is significantly better than every baseline, and that it does not help if
    any baseline is significantly better. An agent's score is the interquartile mean of its final returns over seeds.

    No test is run with fewer than `MIN_SEED_COUNT` seeds, or if a run of XLVIN or of a baseline failed.

    :param summary: The aggregated results of the comparison.
    :return: The conclusion.
    """
    curves_by_agent = summary.curves_by_agent
    baseline_names = [name for name in curves_by_agent if name in BASELINE_AGENTS]
    notices = []
    if summary.failures:
        failed_runs = format_count(len(summary.failures), "run")
        notices.append(f"{failed_runs} failed. The metrics exclude failed runs, which may bias them.")
    notices += summary.truncation_notices
    if XLVIN_AGENT_NAME not in curves_by_agent or not baseline_names:
        return Conclusion("No conclusion: finished runs of both XLVIN and a baseline are required.", notices)

    xlvin_curves = curves_by_agent[XLVIN_AGENT_NAME]
    best_baseline_name = max(baseline_names, key=lambda name: curves_by_agent[name].final_score.value)
    best_baseline_curves = curves_by_agent[best_baseline_name]
    seed_count = min(len(curves_by_agent[name].final_returns) for name in (XLVIN_AGENT_NAME, *baseline_names))
    details = [
        f"XLVIN's final policy scored {format_return(xlvin_curves.final_score.value)} "
        f"after {xlvin_curves.steps.max():,.0f} env steps. "
        f"The best baseline, {BASELINE_AGENTS[best_baseline_name].label}, "
        f"scored {format_return(best_baseline_curves.final_score.value)} "
        f"after {best_baseline_curves.steps.max():,.0f}.",
        "The baselines use Stable-Baselines3's default hyperparameters. Tuning or more steps may change the ranking.",
    ]
    if any(name == XLVIN_AGENT_NAME or name in BASELINE_AGENTS for name, _ in summary.failures):
        headline = "No conclusion: runs of XLVIN or of a baseline failed."
    elif seed_count < MIN_SEED_COUNT:
        headline = "No conclusion: too few seeds."
        details.append(
            f"With {format_count(seed_count, 'seed')}, a difference can be due to random variation. "
            f"Run again with --seeds {MIN_SEED_COUNT} or more."
        )
    else:
        headline = _describe_significance(summary, baseline_names)
    if MIN_SEED_COUNT <= seed_count < RECOMMENDED_SEED_COUNT:
        details.append(
            f"With {seed_count} seeds, only a large difference is detectable, "
            "and the confidence intervals tend to be too narrow."
        )
    return Conclusion(headline, details + notices)


def _describe_significance(summary: ComparisonSummary, baseline_names: list[str]) -> str:
    """Test XLVIN against each of `baseline_names`, and return the headline for the results."""
    xlvin_returns = summary.curves_by_agent[XLVIN_AGENT_NAME].final_returns
    sign_by_label = {
        BASELINE_AGENTS[name].label: _compare_returns(xlvin_returns, summary.curves_by_agent[name].final_returns)
        for name in baseline_names
    }
    if all(sign > 0 for sign in sign_by_label.values()):
        return f"XLVIN helps at this budget: it outperformed baseline {' and '.join(sign_by_label)}."
    if better_baselines := [label for label, sign in sign_by_label.items() if sign < 0]:
        return f"XLVIN does not help at this budget: baseline {' and '.join(better_baselines)} outperformed it."
    tied_baselines = [label for label, sign in sign_by_label.items() if sign == 0]
    return f"No clear difference in final score between XLVIN and baseline {' or '.join(tied_baselines)}."


def _compare_returns(xlvin_returns: np.ndarray, baseline_returns: np.ndarray) -> int:
    """Return 1 if `xlvin_returns` are significantly higher, -1 if they are significantly lower, and otherwise 0."""
    if stats.mannwhitneyu(xlvin_returns, baseline_returns).pvalue < 1 - CONFIDENCE_LEVEL:
        return 1 if compute_probability_of_improvement(xlvin_returns, baseline_returns) > 0.5 else -1
    return 0
