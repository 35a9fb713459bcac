"""Tests of a comparison's statistics, summary, conclusion and HTML report."""

import re
from math import inf

import numpy as np
import pytest
from scipy import stats

from xlvin.evaluation.statistics import (
    compute_bootstrap_estimate,
    compute_interquartile_mean,
    compute_probability_of_improvement,
)
from xlvin.experiments.conclusion import build_conclusion
from xlvin.experiments.jobs import ComparisonSettings
from xlvin.experiments.processes import JobFailure
from xlvin.experiments.report import render_report
from xlvin.experiments.summary import ThresholdCrossing, summarize_runs

SETTINGS = ComparisonSettings("Example-v0", steps=400, episodes=1, checks=4)
# The final returns of five seeds.
LOW_RETURNS = [1, 2, 3, 4, 5]
HIGH_RETURNS = [6, 7, 8, 9, 10]


def make_runs(**returns_by_agent):
    """Return rows of results.jsonl, with evaluations at intervals of 100 steps and 1 second.

    Each keyword is an agent name. Its value has one entry per seed: a list with the return of each evaluation, or a
    single final return.
    """
    return [
        {
            "agent": agent_name,
            "seed": seed,
            "checks": [  # one [steps, seconds, mean return] per evaluation
                [100 * seconds, seconds, mean_return] for seconds, mean_return in enumerate(np.atleast_1d(returns), 1)
            ],
            "versions": "",
        }
        for agent_name, returns_by_seed in returns_by_agent.items()
        for seed, returns in enumerate(returns_by_seed)
    ]


@pytest.mark.parametrize("seed_count", [1, 3, 4, 5, 11])
def test_interquartile_mean_and_probability_of_improvement_match_scipy(seed_count):
    xlvin_returns, baseline_returns = np.random.default_rng(seed_count).integers(6, size=(2, seed_count)).astype(float)
    baseline_returns = baseline_returns[:3]  # the two samples may differ in size
    assert compute_interquartile_mean(xlvin_returns) == pytest.approx(stats.trim_mean(xlvin_returns, 0.25))
    u_statistic = stats.mannwhitneyu(xlvin_returns, baseline_returns).statistic
    expected_probability = u_statistic / seed_count / len(baseline_returns)
    assert compute_probability_of_improvement(xlvin_returns, baseline_returns) == pytest.approx(expected_probability)


def test_bootstrap_interval_matches_scipy_and_is_none_for_single_sample():
    samples = np.random.default_rng(0).normal(size=30)
    expected = stats.bootstrap(
        [samples], lambda values, axis: stats.trim_mean(values, 0.25, axis), method="percentile", rng=1
    )
    assert compute_bootstrap_estimate(compute_interquartile_mean, samples).interval == pytest.approx(
        expected.confidence_interval, abs=0.06
    )
    assert compute_bootstrap_estimate(compute_probability_of_improvement, samples, np.array([9.0])) == (0, None)


def test_sustained_crossing_requires_target_return_at_all_later_evaluations():
    runs = make_runs(xlvin=[[5, 0, 5, 5], [0, 5, 5, 5], [5, 9, 5, 0]])
    curves = summarize_runs(SETTINGS, runs, failures={}).curves_by_agent["xlvin"]
    assert curves.final_score.value == pytest.approx(10 / 3)  # from each run's last evaluation, not its best one
    assert curves.find_first_crossing(5) == ThresholdCrossing(seed_count=3, median_steps=100, median_seconds=1)
    assert curves.find_sustained_crossing(5) == ThresholdCrossing(seed_count=2, median_steps=300, median_seconds=3)
    assert curves.find_first_crossing(9) == ThresholdCrossing(seed_count=1, median_steps=inf, median_seconds=inf)
    assert curves.find_sustained_crossing(9) == ThresholdCrossing(seed_count=0, median_steps=inf, median_seconds=inf)


@pytest.mark.parametrize(
    ("target_return", "reward_threshold", "expected_target"),
    [(0, 5, 0), (None, 5, 5), (None, 11, 8), (None, None, 8)],  # 8 is at 90% of the range from -10 to 10
)
def test_target_return_defaults_to_reward_threshold_only_if_an_agent_reaches_it(
    target_return, reward_threshold, expected_target
):
    runs = make_runs(xlvin=[[0, 10]], ppo=[[-10, 0]])
    summary = summarize_runs(
        SETTINGS, runs, failures={}, target_return=target_return, reward_threshold=reward_threshold
    )
    assert summary.target_return == expected_target


@pytest.mark.parametrize(
    ("returns_by_agent", "failed_agents", "expected_headline_prefix"),
    [
        (
            {"xlvin": HIGH_RETURNS, "ppo": LOW_RETURNS, "dqn": LOW_RETURNS},
            [],
            "XLVIN helps at this budget: it outperformed baseline PPO and DQN.",
        ),
        ({"xlvin": HIGH_RETURNS, "ppo": LOW_RETURNS}, ["no-skip"], "XLVIN helps"),
        ({"xlvin": HIGH_RETURNS, "ppo": LOW_RETURNS}, ["dqn"], "No conclusion: runs of XLVIN or of a baseline failed"),
        ({"xlvin": HIGH_RETURNS[:4], "ppo": LOW_RETURNS}, [], "No conclusion: too few seeds"),
        (
            {"xlvin": HIGH_RETURNS, "ppo": LOW_RETURNS, "dqn": [1, 2, 3, 9, 9]},
            [],
            "No clear difference in final score between XLVIN and baseline DQN.",
        ),
        ({"xlvin": HIGH_RETURNS[:4], "ppo": LOW_RETURNS}, ["xlvin"], "No conclusion: runs of XLVIN"),
        ({"xlvin": [1] * 5, "ppo": [1] * 5}, [], "No clear difference"),
        # These two sums differ only by floating-point rounding.
        ({"xlvin": [0.1 + 0.2 + 0.3] * 5, "ppo": [0.3 + 0.2 + 0.1] * 5}, [], "No clear difference"),
        (
            {"xlvin": LOW_RETURNS, "ppo": HIGH_RETURNS, "dqn": [0, 0, 50, 50, 50]},
            [],
            "XLVIN does not help at this budget: baseline PPO",
        ),
        (
            {"xlvin": LOW_RETURNS, "ppo": LOW_RETURNS, "sac": HIGH_RETURNS},
            [],
            "XLVIN does not help at this budget: baseline SAC outperformed it.",
        ),
        ({"xlvin": HIGH_RETURNS, "no-skip": LOW_RETURNS}, [], "No conclusion: finished runs of both"),
    ],
)
def test_conclusion_claims_difference_only_if_statistically_significant(
    returns_by_agent, failed_agents, expected_headline_prefix
):
    failures = {(agent_name, 9): JobFailure("") for agent_name in failed_agents}
    conclusion = build_conclusion(summarize_runs(SETTINGS, make_runs(**returns_by_agent), failures))
    assert conclusion.headline.startswith(expected_headline_prefix)
    assert any("failed" in detail for detail in conclusion.details) == bool(failed_agents)


def test_report_escapes_user_text_and_has_no_external_resources():
    markup = '</title><b id="x">$\\frac{$ {{ 7 * 7 }}'  # HTML, invalid matplotlib mathtext, and a Jinja expression
    settings = ComparisonSettings(env_id=markup, steps=200, episodes=1, checks=2, env_kwargs={markup: markup})
    runs = make_runs(xlvin=[[0, 1], [1, 2]], ppo=[[0, 0]])
    failures = {("dqn", 0): JobFailure(reason=markup, traceback=markup)}
    report_html = render_report(summarize_runs(settings, runs, failures))
    assert "<b id" not in report_html
    assert report_html.count("&lt;/title&gt;&lt;b id=&#34;x&#34;&gt;$\\frac{$ {{ 7 * 7 }}") == 7
    assert re.findall(r'(?:src|href)="([^,"]*)', report_html) == ["data:image/svg+xml;base64"] * 3
    assert "<script" not in report_html


def test_report_renders_if_all_runs_failed():
    summary = summarize_runs(SETTINGS, runs=[], failures={("ppo", 0): JobFailure("Out of memory")})
    assert "PPO, seed 0: Out of memory" in render_report(summary)


def test_summary_applies_fallback_limit_to_all_runs_if_one_was_truncated():
    untruncated_run, truncated_run = make_runs(ppo=[50_000], xlvin=[10_000])
    # Per evaluation, "cut_short" is the number of truncated episodes, and "fallback" is the mean return and that
    # number under the fallback limit of 10,000 steps.
    untruncated_run |= {"cut_short": [0], "fallback": [[10_000, 1]]}
    truncated_run |= {"cut_short": [1]}
    summary = summarize_runs(SETTINGS, [untruncated_run], failures={})
    assert summary.curves_by_agent["ppo"].final_score.value == 50_000

    summary = summarize_runs(SETTINGS, [untruncated_run, truncated_run], failures={})
    assert [curves.final_score.value for curves in summary.curves_by_agent.values()] == [10_000, 10_000]
    assert summary.truncation_notices[0].startswith("2 evaluation episodes were truncated at 10,000 steps")
    assert summary.truncation_notices[1] == "Truncated episodes by agent: XLVIN 1, PPO 1."
