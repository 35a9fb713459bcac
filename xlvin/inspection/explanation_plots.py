"""Plot the parts of an explanation: the forecast, the search tree, the state values and the rollout error."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xlvin.inspection.feature_names import shorten_name
from xlvin.inspection.forecast_plots import compute_forecast_height, plot_forecast
from xlvin.inspection.forecasts import ObservationForecast
from xlvin.inspection.rollout_errors import ModelErrors
from xlvin.inspection.search_tree import Branch
from xlvin.inspection.state_values import StateValues

FIGURE_WIDTH_INCHES = 9.0
TREE_ROW_HEIGHT_INCHES = 0.26
PANEL_HEIGHT_INCHES = 3.2
LOG_SCALE_ERROR_RATIO = 50  # use a log axis if max(baseline errors) / min(world model errors) exceeds this ratio
HIGHLIGHT_COLOR = "tab:red"
NEUTRAL_COLOR = "0.6"


def plot_explanation(
    title: str,
    forecast: ObservationForecast | None,
    branches: Sequence[Branch],
    state_values: StateValues | None,
    errors: ModelErrors | None,
) -> Figure:
    """Plot a search tree, with the forecast above it and up to two panels below it.

    :param title: The figure's title.
    :param forecast: The predicted observations, or None to omit them.
    :param branches: The root's branches, by descending value.
    :param state_values: The planner's stored states and their values, for a scatter plot, or None to omit that panel.
    :param errors: The rollout errors to plot against depth, or None to omit that panel.
    :return: The figure.
    """
    panels = [name for name, data in (("values", state_values), ("errors", errors)) if data is not None]
    layout = [["tree"] * len(panels), panels] if panels else [["tree"]]
    leaf_count = _count_leaves(branches)
    heights = [0.8 + TREE_ROW_HEIGHT_INCHES * leaf_count, PANEL_HEIGHT_INCHES][: len(layout)]
    section_heights = [*([] if forecast is None else [compute_forecast_height(forecast)]), sum(heights)]
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, sum(section_heights) + 0.3), layout="constrained")
    figure.suptitle(title, wrap=True, fontsize=11, fontweight="bold")
    sections = figure.subfigures(len(section_heights), squeeze=False, height_ratios=section_heights)[:, 0]
    if forecast is not None:
        plot_forecast(sections[0], forecast)
    axes = sections[-1].subplot_mosaic(layout, height_ratios=heights)
    tree_axes = axes["tree"]
    tree_axes.set_axis_off()
    if branches:
        root_row = _plot_branches(tree_axes, branches, depth=0, leaf_rows=count(), is_on_best_path=True)
        tree_axes.plot(0, root_row, "*", color=HIGHLIGHT_COLOR, markersize=14)
        tree_axes.set(title="Search tree (action: value)", ylim=(leaf_count - 0.5, -1))
    if state_values is not None:
        _plot_state_values(axes["values"], state_values)
    if errors is not None:
        _plot_rollout_errors(axes["errors"], errors)
    return figure


def _count_leaves(branches: Sequence[Branch]) -> int:
    return sum(_count_leaves(branch.children) or 1 for branch in branches)


def _plot_branches(
    axes: Axes, branches: Sequence[Branch], depth: int, leaf_rows: Iterator[int], is_on_best_path: bool
) -> float:
    """Plot sibling subtrees with depth on the x axis and one row per leaf. Highlight the path of first children.

    Return the row of their parent node, which is that of the first sibling.
    """
    rows = []
    for rank, branch in enumerate(branches):
        is_best = is_on_best_path and rank == 0
        if branch.children:
            row = _plot_branches(axes, branch.children, depth + 1, leaf_rows, is_best)
        else:
            row = next(leaf_rows)
        rows.append(row)
        axes.plot(
            [depth, depth, depth + 1],
            [rows[0], row, row],
            color=HIGHLIGHT_COLOR if is_best else NEUTRAL_COLOR,
            marker="o",
            markersize=4,
            markevery=[2],
            zorder=1 + is_best,
        )
        text = f"{branch.label}: {branch.value:z.6g}"
        axes.annotate(text, (depth, row), (9, 3), textcoords="offset points", fontsize=9)
    return rows[0]


def _plot_state_values(axes: Axes, state_values: StateValues) -> None:
    """Scatter the states along the two features that best predict their values, or one feature against the value."""
    nodes, values, current_state, current_value, _, names = state_values
    # Any two binary features would put all nodes on four points, so the rank of the value replaces the features.
    if len(current_state) > 2 and np.isin(nodes, (0, 1)).all():
        nodes = np.arange(len(values))[:, None]
        values = np.sort(values)
        current_state = np.searchsorted(values, [current_value])
        names = ["Nodes, sorted by value"]
    residual_variances = [_compute_residual_variance(feature, values) for feature in nodes.T]
    feature_indices = np.argsort(residual_variances, kind="stable")[:2]
    has_two_features = len(feature_indices) == 2
    x_index, y_index = int(feature_indices[0]), int(feature_indices[-1])
    y_coordinates = nodes[:, y_index] if has_two_features else values
    current_y = current_state[y_index] if has_two_features else current_value
    marker_size = np.clip(4000 / len(nodes), 5, 40)
    scatter = axes.scatter(nodes[:, x_index], y_coordinates, c=values, s=marker_size, rasterized=True)
    axes.plot(current_state[x_index], current_y, "*", color=HIGHLIGHT_COLOR, markeredgecolor="white", markersize=14)
    axes.locator_params(axis="x", nbins=5)
    axes.set_title(f"Values of {len(nodes):,} stored states")
    axes.set_xlabel(shorten_name(names[x_index]), parse_math=False)
    axes.set_ylabel(shorten_name(names[y_index]) if has_two_features else "Value", parse_math=False)
    if has_two_features:
        axes.figure.colorbar(scatter, label="Value")


def _compute_residual_variance(feature: np.ndarray, values: np.ndarray) -> float:
    """Return the residual variance of a cubic regression of `values` on `feature`, or inf for a constant feature."""
    if not np.ptp(feature):
        return np.inf
    design_matrix = np.vander((feature - feature.mean()) / feature.std(), 4)
    return float((values - design_matrix @ np.linalg.lstsq(design_matrix, values, rcond=None)[0]).var())


def _plot_rollout_errors(axes: Axes, errors: ModelErrors) -> None:
    depths = [metrics.depth for metrics in errors.by_depth]
    model_errors = [metrics.state_error for metrics in errors.by_depth]
    baseline_errors = [metrics.baseline_state_error for metrics in errors.by_depth]
    axes.plot(depths, baseline_errors, "o--", color=NEUTRAL_COLOR, label="No-change baseline")
    axes.plot(depths, model_errors, "o-", label="World model")
    axes.set(title=f"Error on {errors.source}", xlabel="Rollout depth, in env steps")
    if min(baseline_errors) > 0 and 0 < LOG_SCALE_ERROR_RATIO * min(model_errors) < max(baseline_errors):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.1 * max(*model_errors, *baseline_errors) or 1)
    axes.set_ylabel(errors.unit.capitalize(), fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
