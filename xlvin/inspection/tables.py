"""Format the parts of an explanation as text tables."""

import math
import textwrap
from collections.abc import Iterator, Sequence

from xlvin.inspection.feature_names import shorten_name
from xlvin.inspection.forecasts import BAND_STDS, ObservationForecast
from xlvin.inspection.rollout_errors import ModelErrors
from xlvin.inspection.search_tree import Branch, format_action

LINE_WIDTH_CHARACTERS = 100
COLUMN_SEPARATOR = "  "
MAX_PRINTED_FEATURES = 12
MIN_RELATIVE_HALF_WIDTH = 1e-4  # a narrower band, as a fraction of the feature's scale, is not printed
MAX_DECIMAL_COUNT = 6  # smaller and larger numbers use the exponent format
PLAN_COLUMNS = ("Plan", "Value", "Reward", "Discount", "Next value", "Estimate")
ERROR_COLUMNS = ("Depth", "Rollouts", "State error", "No-change baseline", "Reward error", "Mean-reward baseline")


def format_forecast(forecast: ObservationForecast) -> str:
    """Format the forecast with one row per step, in as many tables as the line width requires."""
    columns = [["Action", "", *map(format_action, forecast.actions)]]
    title = f"Predicted observations after each action (mean +/- {BAND_STDS} standard deviations; step 0 is now)."
    if forecast.margins is not None:
        title += " A margin is the distance to the constraint's limit after uncertainty, and is negative if unsafe."
        for index in forecast.select_constraints():
            columns.append([forecast.get_margin_name(index), *(f"{x:.3g}" for x in forecast.margins[:, index])])
    if forecast.termination_probabilities.round(2).any():
        columns.append(["Terminated", *(f"{x:.0%}" for x in forecast.termination_probabilities)])
    feature_indices = forecast.select_features(MAX_PRINTED_FEATURES)
    for index in feature_indices:
        estimates = zip(forecast.means[:, index], BAND_STDS * forecast.stds[:, index], strict=True)
        cells = [_format_estimate(mean, half_width, forecast.scales[index]) for mean, half_width in estimates]
        columns.append([shorten_name(forecast.feature_names[index]), *cells])
    if len(feature_indices) < len(forecast.feature_names):
        title += f" Of {len(forecast.feature_names):,} features, the {len(feature_indices)} that change most are shown."
    step_column = ["Step", *map(str, range(len(forecast.means)))]
    return f"{textwrap.fill(title, LINE_WIDTH_CHARACTERS)}\n{_format_wrapped_columns(step_column, columns)}"


def format_plan(branches: Sequence[Branch]) -> str:
    """Format the search tree as a table, omitting columns that are empty in every row."""
    columns = zip(PLAN_COLUMNS, *_iterate_branch_rows(branches), strict=True)
    nonempty_columns = [column for column in columns if any(column[1:])]
    return _format_table(list(zip(*nonempty_columns, strict=True)))


def _iterate_branch_rows(branches: Sequence[Branch], depth: int = 0) -> Iterator[tuple[str, ...]]:
    """Yield the cells of `PLAN_COLUMNS` for each branch in depth-first order, with labels indented by depth."""
    for branch in branches:
        terms = branch.value, branch.reward, branch.discount, branch.next_value, branch.estimate
        yield "  " * depth + branch.label, *("" if term is None else f"{term:z.6g}" for term in terms)
        yield from _iterate_branch_rows(branch.children, depth + 1)


def format_errors(errors: ModelErrors) -> str:
    """Format the rollout errors as a table with a title."""
    rows = [
        (str(depth), f"{rollout_count:,}", *(f"{error:.3g}" for error in depth_errors))
        for depth, rollout_count, *depth_errors in errors.by_depth
    ]
    title = f"World model error on {errors.source} (state: {errors.unit}; reward: env units):"
    return f"{textwrap.fill(title, LINE_WIDTH_CHARACTERS)}\n{_format_table([ERROR_COLUMNS, *rows])}"


def _format_estimate(mean: float, half_width: float, scale: float) -> str:
    """Format `mean` to the second significant digit of `half_width`, which is omitted if it is negligible or NaN."""
    if not half_width > MIN_RELATIVE_HALF_WIDTH * scale > 0:
        return f"{mean:z.6g}"
    decimal_count = 1 - math.floor(math.log10(half_width))
    number_format = f"z.{max(decimal_count, 0)}f" if abs(decimal_count) <= MAX_DECIMAL_COUNT else "z.3g"
    return f"{mean:{number_format}} +/- {half_width:{number_format}}"


def _format_wrapped_columns(index_column: Sequence[str], columns: Sequence[Sequence[str]]) -> str:
    """Format `columns` as consecutive tables that each fit in a line and start with `index_column`."""
    groups = [[index_column]]
    for column in columns:
        width = sum(max(map(len, other)) + len(COLUMN_SEPARATOR) for other in groups[-1]) + max(map(len, column))
        if width > LINE_WIDTH_CHARACTERS and len(groups[-1]) > 1:
            groups.append([index_column])
        groups[-1].append(column)
    return "\n\n".join(_format_table(list(zip(*group, strict=True))) for group in groups)


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-align the first column, and right-align the others."""
    first_width, *other_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        COLUMN_SEPARATOR.join([row[0].ljust(first_width), *map(str.rjust, row[1:], other_widths, strict=False)])
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
