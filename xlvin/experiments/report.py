"""Render the report of a comparison as one HTML page with embedded images, no scripts and no external resources."""

import math

from jinja2 import Environment, PackageLoader, StrictUndefined

from xlvin.errors import format_count
from xlvin.evaluation.statistics import (
    CONFIDENCE_LEVEL,
    RESAMPLE_COUNT,
    compute_bootstrap_estimate,
    compute_probability_of_improvement,
)
from xlvin.experiments.agents import ABLATIONS, AGENTS, XLVIN_AGENT_NAME
from xlvin.experiments.conclusion import build_conclusion, format_return
from xlvin.experiments.plots import plot_final_scores, plot_learning_curves
from xlvin.experiments.summary import ComparisonSummary


def render_report(summary: ComparisonSummary) -> str:
    """Render the template report.html. All values are HTML-escaped, including env ids and error messages.

    :param summary: The aggregated results of the comparison.
    :return: The HTML document.
    """
    jinja_environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    jinja_environment.filters |= {
        "format_return": format_return,
        "format_count": format_count,
        "format_training_cost": _format_training_cost,
    }
    curves_by_agent = summary.curves_by_agent
    has_xlvin_runs = XLVIN_AGENT_NAME in curves_by_agent
    non_ablation_names = [name for name in curves_by_agent if name not in ABLATIONS]
    ablation_plots = {
        name: plot_learning_curves(summary, [XLVIN_AGENT_NAME, name] if has_xlvin_runs else [name])
        for name in curves_by_agent
        if name in ABLATIONS
    }
    improvement_probabilities = {
        name: compute_bootstrap_estimate(
            compute_probability_of_improvement, curves_by_agent[XLVIN_AGENT_NAME].final_returns, curves.final_returns
        )
        for name, curves in curves_by_agent.items()
        if has_xlvin_runs and name != XLVIN_AGENT_NAME
    }
    return jinja_environment.get_template("report.html").render(
        summary=summary,
        settings=summary.settings,
        conclusion=build_conclusion(summary),
        agent_specs=AGENTS,
        confidence_level=f"{CONFIDENCE_LEVEL:.0%}",
        resample_count=RESAMPLE_COUNT,
        final_scores_plot=plot_final_scores(summary) if curves_by_agent else None,
        return_by_steps_plot=plot_learning_curves(summary, non_ablation_names) if non_ablation_names else None,
        return_by_time_plot=(
            plot_learning_curves(summary, non_ablation_names, use_time_axis=True) if non_ablation_names else None
        ),
        ablation_plots=ablation_plots,
        improvement_probabilities=improvement_probabilities,
    )


def _format_training_cost(cost: float, decimal_count: int = 0) -> str:
    """Format a number of env steps or seconds. Infinity, which means that the target was not reached, gives a dash."""
    return f"{cost:,.{decimal_count}f}" if math.isfinite(cost) else "\N{EN DASH}"
