"""Render a learning curve as a PNG image or as a text bar chart."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from xlvin.evaluation.statistics import CONFIDENCE_LEVEL, compute_binned_means, compute_confidence_interval
from xlvin.files import write_atomically

PLOT_BIN_COUNT = 20
TEXT_BIN_COUNT = 10
MAX_BAR_CHARACTERS = 50


def plot_learning_curve(
    end_steps: np.ndarray, returns: np.ndarray, total_steps: int, evaluation_returns: np.ndarray, title: str, path: Path
) -> None:
    """Plot the training returns, their binned mean, and the final policy's mean return with its confidence interval.

    :param end_steps: The env step at which each training episode ended, shape `[N]`.
    :param returns: The return of each training episode, shape `[N]`.
    :param total_steps: The number of env steps that the run took.
    :param evaluation_returns: The returns of the final policy's evaluation episodes, shape `[M]`.
    :param title: The plot's title.
    :param path: The PNG file to create or replace.
    """
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    if len(end_steps):
        axes.plot(end_steps, returns, ".", color="C0", alpha=0.3, markersize=4, label="Training episode")
        upper_edges, bin_means = compute_binned_means(end_steps, returns, total_steps, PLOT_BIN_COUNT)
        bin_centers = upper_edges - total_steps / (2 * PLOT_BIN_COUNT)
        axes.plot(bin_centers, bin_means, color="C0", label="Training mean")
    mean_return = evaluation_returns.mean()
    interval = compute_confidence_interval(evaluation_returns)
    label = f"Final policy: {mean_return:.4g}" + (f" ({CONFIDENCE_LEVEL:.0%} confidence interval)" if interval else "")
    half_width = interval[1] - mean_return if interval else None
    axes.errorbar(total_steps, mean_return, half_width, fmt="D", color="C1", capsize=4, label=label)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Env steps", ylabel="Return", xlim=(0, None))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    write_atomically(path, buffer.getvalue())


def format_learning_curve(end_steps: np.ndarray, returns: np.ndarray, total_steps: int) -> str:
    """Format the mean training return in each of `TEXT_BIN_COUNT` bins as a table with a bar per row.

    :param end_steps: The env step at which each training episode ended, shape `[N]`.
    :param returns: The return of each training episode, shape `[N]`.
    :param total_steps: The number of env steps that the run took.
    :return: The table, with bar lengths min-max scaled, or a notice if `N` is 0.
    """
    if not len(end_steps):
        return "No episode ended during training."
    upper_edges, bin_means = compute_binned_means(end_steps, returns, total_steps, TEXT_BIN_COUNT)
    mean_range = np.ptp(bin_means) or 1
    bar_lengths = 1 + np.round((MAX_BAR_CHARACTERS - 1) * (bin_means - bin_means.min()) / mean_range).astype(int)
    rows = (
        f"{step:>9,} {mean:>16.4g}  {'#' * bar_length}"
        for step, mean, bar_length in zip(upper_edges, bin_means, bar_lengths, strict=True)
    )
    return "\n".join(["Env steps  Training return", *rows])
