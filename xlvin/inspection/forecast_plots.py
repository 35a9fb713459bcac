"""Plot a forecast: one panel per feature, one for the actions, and one for the constraint margins."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from xlvin.inspection.feature_names import shorten_name
from xlvin.inspection.forecasts import BAND_STDS, ObservationForecast
from xlvin.inspection.search_tree import MAX_LABEL_ELEMENTS

MAX_PLOTTED_FEATURES = 6
MAX_COLUMN_COUNT = 4
ROW_HEIGHT_INCHES = 2.1
TITLE_HEIGHT_INCHES = 0.4
TITLE_FONT_SIZE = 9
MIN_RELATIVE_HALF_RANGE = 0.1  # of a y axis, as a fraction of the feature's scale, so that a constant looks constant


def compute_forecast_height(forecast: ObservationForecast) -> float:
    """Return the height in inches that `plot_forecast` needs."""
    return TITLE_HEIGHT_INCHES + ROW_HEIGHT_INCHES * _count_rows(forecast)


def plot_forecast(figure: SubFigure, forecast: ObservationForecast) -> None:
    """Fill `figure` with the panels of `forecast`."""
    panel_count, row_count = _count_panels(forecast), _count_rows(forecast)
    panels = [figure.add_subplot(row_count, math.ceil(panel_count / row_count), i + 1) for i in range(panel_count)]
    feature_indices = forecast.select_features(MAX_PLOTTED_FEATURES)
    for axes, index in zip(panels, feature_indices, strict=False):
        _plot_feature(axes, forecast, index)
    _plot_actions(panels[len(feature_indices)], forecast.actions)
    if forecast.margins is not None:
        margins = {forecast.get_margin_name(i): forecast.margins[:, i] for i in forecast.select_constraints()}
        _plot_margins(panels[-1], margins)
    for axes in panels:
        axes.set_xlabel("Env steps from now", fontsize=8)
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    title = f"Forecast (mean ± {BAND_STDS} standard deviations)"
    if len(feature_indices) < len(forecast.feature_names):
        title += f" of the {len(feature_indices)} of {len(forecast.feature_names):,} features that change most"
    figure.suptitle(title)


def _count_panels(forecast: ObservationForecast) -> int:
    return min(len(forecast.feature_names), MAX_PLOTTED_FEATURES) + 1 + (forecast.margins is not None)


def _count_rows(forecast: ObservationForecast) -> int:
    return math.ceil(_count_panels(forecast) / MAX_COLUMN_COUNT)


def _plot_feature(axes: Axes, forecast: ObservationForecast, index: int) -> None:
    means, stds = forecast.means[:, index], forecast.stds[:, index]
    half_range = MIN_RELATIVE_HALF_RANGE * forecast.scales[index]
    axes.update_datalim([(0, means[0] - half_range), (0, means[0] + half_range)])
    axes.plot(means, ".-")
    axes.fill_between(np.arange(len(means)), means - BAND_STDS * stds, means + BAND_STDS * stds, alpha=0.25)
    axes.set_title(shorten_name(forecast.feature_names[index]), fontsize=TITLE_FONT_SIZE, parse_math=False)


def _plot_actions(axes: Axes, actions: np.ndarray) -> None:
    """Plot each of the first action dimensions as a constant over its step."""
    dimensions = actions.reshape(len(actions), -1).T[:MAX_LABEL_ELEMENTS]
    for index, values in enumerate(dimensions):
        axes.stairs(values, baseline=None, color=f"C{index + 1}", linewidth=1.5, label=str(index))
    axes.set_title("Action", fontsize=TITLE_FONT_SIZE)
    if actions.dtype.kind != "f":
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if len(dimensions) > 1:
        axes.legend(fontsize=7, ncols=4, handlelength=1, columnspacing=0.8)


def _plot_margins(axes: Axes, margins_by_name: dict[str, np.ndarray]) -> None:
    for name, margins in margins_by_name.items():
        axes.plot(margins, ".-", label=name)
    axes.axhline(0, color="tab:red", linestyle="--")
    axes.set_title("Margin (unsafe below 0)", fontsize=TITLE_FONT_SIZE)
    if len(margins_by_name) > 1:
        axes.legend(fontsize=7)
