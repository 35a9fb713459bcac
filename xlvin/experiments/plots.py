"""The report's SVG plots. They are narrow enough for a phone screen, and contain no user-supplied text."""

import base64
import io
from collections.abc import Iterable

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xlvin.experiments.agents import AGENTS, XLVIN_AGENT_NAME
from xlvin.experiments.summary import ComparisonSummary

# From the colorblind-safe Okabe-Ito palette. DQN and SAC share a color, since no action space supports both.
AGENT_COLORS = {XLVIN_AGENT_NAME: "#0072b2", "ppo": "#d55e00", "dqn": "#009e73", "sac": "#009e73"}
ABLATION_COLOR = "#cc79a7"
FIGURE_WIDTH_INCHES = 4.2


def plot_learning_curves(summary: ComparisonSummary, agent_names: Iterable[str], use_time_axis: bool = False) -> str:
    """Plot each agent's interquartile mean return with its confidence band, and a line at the target return.

    :param summary: The aggregated results of the comparison.
    :param agent_names: The agents to plot, as keys of `summary.curves_by_agent`.
    :param use_time_axis: Whether the x-axis shows training seconds instead of env steps.
    :return: The SVG image as a data URI.
    """
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 3.1), layout="constrained")
    axes = figure.subplots()
    for name in agent_names:
        curves = summary.curves_by_agent[name]
        color = AGENT_COLORS.get(name, ABLATION_COLOR)
        x_values = np.median(curves.seconds if use_time_axis else curves.steps, axis=0)
        y_values = [estimate.value for estimate in curves.interquartile_means]
        axes.plot(x_values, y_values, ".-", color=color, label=AGENTS[name].label)
        if intervals := [estimate.interval for estimate in curves.interquartile_means if estimate.interval]:
            axes.fill_between(x_values, *np.transpose(intervals), color=color, alpha=0.18, linewidth=0)
    axes.axhline(summary.target_return, color="0.4", linestyle=":", linewidth=1, label="Target")
    axes.set(xlabel="Training time (s)" if use_time_axis else "Env steps", ylabel="Return", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9, columnspacing=1, handlelength=1.5)
    return _render_data_uri(figure)


def plot_final_scores(summary: ComparisonSummary) -> str:
    """Plot one row per agent, with each seed's final return, their interquartile mean and its confidence interval.

    :param summary: The aggregated results of a comparison with at least one finished run.
    :return: The SVG image as a data URI.
    """
    agent_count = len(summary.curves_by_agent)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 0.8 + 0.3 * agent_count), layout="constrained")
    axes = figure.subplots()
    for row_index, (name, curves) in enumerate(summary.curves_by_agent.items()):
        color = AGENT_COLORS.get(name, ABLATION_COLOR)
        if interval := curves.final_score.interval:
            axes.plot(interval, [row_index, row_index], color=color, alpha=0.35, linewidth=10, solid_capstyle="butt")
        axes.plot(curves.final_returns, np.full(len(curves.final_returns), row_index), ".", color=color)
        axes.plot(curves.final_score.value, row_index, "|", color="black", markersize=13, markeredgewidth=1.5)
    axes.set_yticks(range(agent_count), [AGENTS[name].label for name in summary.curves_by_agent])
    axes.set(xlabel="Final return", ylim=(agent_count - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    return _render_data_uri(figure)


def _render_data_uri(figure: Figure) -> str:
    """Apply the grid and spine style of all plots to `figure`, and encode it as an SVG data URI."""
    figure.axes[0].grid(alpha=0.25)
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    svg_buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "xlvin"}):  # a fixed salt and no date make the output reproducible
        figure.savefig(svg_buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg_buffer.getvalue()).decode()}"
