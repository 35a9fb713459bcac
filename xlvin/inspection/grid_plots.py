"""Plot the grid planner's solution for one map: the value of each cell, and the greedy route from the agent."""

import os
from pathlib import Path
from typing import cast

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from xlvin.errors import InputError
from xlvin.planning.grid.maps import to_bytes
from xlvin.planning.grid.search import GridSearch
from xlvin.planning.grid.tracing import Trace, record_solver_trace
from xlvin.validation import validate_choice

PLAN_PLOT_SUFFIXES = (".png", ".gif", ".svg", ".pdf")
TARGET_FRAME_COUNT = 40  # an animation has up to twice as many frames
FRAME_MILLISECONDS = 100
FINAL_FRAME_MILLISECONDS = 3000


def draw_plan(
    model: BaseAlgorithm, observation: np.ndarray, path: str | os.PathLike[str], background: np.ndarray | None = None
) -> None:
    """Plot the grid planner's route and cell values for one map.

    :param model: A trained SB3 algorithm whose xlvin policy uses the grid planner.
    :param observation: One map observation, as passed to `model.predict`.
    :param path: The file to write, which is replaced if it exists. A `.gif` animates the executor's value iteration.
        A `.png`, `.svg` or `.pdf` shows the converged values.
    :param background: An RGB or RGBA image of the whole map, such as `env.render()`, with shape
        `[height, width, channels]`. By default, an image is derived from `observation`.
    :raises InputError: If `path` has another suffix, the model has no trained grid planner with an executor,
        `observation` is a batch of several maps, or `background` has another shape.
    """
    is_animated = validate_choice("The plot's suffix", Path(path).suffix.lower(), PLAN_PLOT_SUFFIXES) == ".gif"
    planner = getattr(model.policy, "planner", None)
    # `planner.search` is the planning module. Its executor is the frozen network that runs value iteration.
    if planner is None or not isinstance(planner.search, GridSearch) or planner.executor is None:
        raise InputError(
            "Plotting a plan requires a grid planner that has an executor and was fitted by XLVIN or "
            "WorldModelCallback."
        )
    map_solver = planner.search.map_solver  # None until the planner has learned to locate the agent
    if map_solver is None:
        raise InputError("The planner cannot locate the agent on the map yet, so it has no plan. Train it for longer.")
    observations = cast(Tensor, model.policy.obs_to_tensor(observation)[0])
    if len(observations) != 1:
        raise InputError(f"observation must be one map, got a batch of {len(observations)} maps.")
    if background is not None and (np.ndim(background) != 3 or np.shape(background)[2] not in (3, 4)):
        raise InputError(f"background must have shape (height, width, 3 or 4), got {np.shape(background)}.")
    with torch.no_grad():
        maps = to_bytes(planner.encoder(observations.float()))  # uint8 [1, channels, height, width]
        # The trace has the cell values at each recorded iteration, [frames, rows, columns], and the greedy route.
        solver_trace = record_solver_trace(map_solver, maps, TARGET_FRAME_COUNT if is_animated else 1)

    plot = _PlanPlot(solver_trace, _make_background(maps[0], solver_trace) if background is None else background)
    if not is_animated:
        plot.select_frame(-1)
        plot.figure.savefig(path)
        return
    first_frame, *later_frames = (plot.render_frame(index) for index in range(len(solver_trace.steps)))
    durations = [FRAME_MILLISECONDS] * len(later_frames) + [FINAL_FRAME_MILLISECONDS]
    first_frame.save(path, save_all=True, append_images=later_frames, duration=durations, loop=0)


def _make_background(map_channels: np.ndarray, solver_trace: Trace) -> np.ndarray:
    """Return the map itself if it is RGB with several pixels per cell, or else an image with impassable cells dark."""
    if len(map_channels) == 3 and map_channels.shape[1:] != solver_trace.values.shape[1:]:
        return map_channels.transpose(1, 2, 0)
    brightness = np.where(solver_trace.open, 1.0, 0.25)  # `open` is a mask of the passable cells
    return np.dstack([brightness] * 3)


class _PlanPlot:
    """A figure with the route on the left, and on the right the cell values at one recorded executor iteration."""

    def __init__(self, solver_trace: Trace, background: np.ndarray) -> None:
        self.solver_trace = solver_trace
        row_count, column_count = solver_trace.values.shape[1:]
        height_inches = 0.7 + 4.2 * np.clip(row_count / column_count, 0.3, 1.5)
        self.figure = Figure(figsize=(9.6, height_inches), layout="constrained")
        self.canvas = FigureCanvasAgg(self.figure)
        route_axes, self.value_axes = self.figure.subplots(1, 2)

        # A NaN breaks the line at each long move, such as one that wraps around the map's edge.
        move_lengths = np.abs(np.diff(solver_trace.route, axis=0)).max(1, initial=0)
        long_moves = np.flatnonzero(move_lengths > max(min(row_count, column_count) / 2, 3))
        route_y, route_x = np.insert(solver_trace.route.astype(float), long_moves + 1, np.nan, 0).T
        line_width = np.clip(100 / max(row_count, column_count), 1, 2.5)
        route_length = solver_trace.length  # None if the route is a cycle
        self.route_lines = {}
        for axes in (route_axes, self.value_axes):
            axes.imshow(background, extent=(-0.5, column_count - 0.5, row_count - 0.5, -0.5), interpolation="nearest")
            (self.route_lines[axes],) = axes.plot(route_x, route_y, color="red", linewidth=line_width)
            axes.plot(route_x[0], route_y[0], "o", color="red", markeredgecolor="white", clip_on=False)
            if route_length is not None:
                axes.plot(
                    route_x[-1], route_y[-1], "*", color="yellow", markeredgecolor="k", markersize=13, clip_on=False
                )
            axes.set_axis_off()
        route_axes.set_title(
            "No route to a terminal state" if route_length is None else f"Planned route: {route_length:,} steps"
        )

        final_values = np.ma.masked_invalid(solver_trace.values[-1])
        min_value, max_value = (final_values.min(), final_values.max()) if final_values.count() else (0, 1)
        colormap = colormaps["viridis"].with_extremes(under="none")
        self.value_image = self.value_axes.imshow(
            solver_trace.values[-1], colormap, vmin=min_value, vmax=max_value, interpolation="nearest"
        )
        self.figure.colorbar(self.value_image, shrink=0.8, label="Value")

    def select_frame(self, frame_index: int) -> None:
        """Display the values of one recorded iteration. The route overlays them only in the last frame."""
        iterations = self.solver_trace.steps
        self.value_image.set_data(self.solver_trace.values[frame_index])
        self.value_axes.set_title(f"Values after {iterations[frame_index]:,} executor steps")
        self.route_lines[self.value_axes].set_visible(iterations[frame_index] == iterations[-1])

    def render_frame(self, frame_index: int) -> Image.Image:
        self.select_frame(frame_index)
        self.canvas.draw()
        self.figure.set_layout_engine("none")  # freezes the layout, which would shift as the title changes
        return Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB")
