"""The result of `explain`."""

import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlvin.inspection.decisions import Intervention
from xlvin.inspection.explanation_plots import plot_explanation
from xlvin.inspection.forecasts import ObservationForecast
from xlvin.inspection.rollout_errors import ModelErrors
from xlvin.inspection.search_tree import Branch, format_action
from xlvin.inspection.state_values import StateValues
from xlvin.inspection.tables import LINE_WIDTH_CHARACTERS, format_errors, format_forecast, format_plan
from xlvin.output_files import create_exclusively, validate_output_path

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
INTERVENTION_TEMPLATES = {
    "safety_filter": "the safety filter replaced the planner's action, {}, which is predicted to be unsafe.",
    "fallback_policy": "no action is predicted to be safe, so the fallback policy replaced the planner's action, {}.",
    "least_violation": "no action is predicted to be safe, and this one is the least unsafe. The planner's is {}.",
}


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The plan behind one action, and the world model's prediction error. `print` shows it as text tables.

    :param action: The result of `model.predict(observation, deterministic=True)`.
    :param proposed_action: The planner's action, before the safety filter and the fallback policy.
    :param intervention: None if the constraint function accepted `proposed_action`, or there is none.
        `"safety_filter"` if a safe action replaced it. If no action is predicted to be safe, `"fallback_policy"`, or
        without one `"least_violation"`.
    :param candidates: The `A` permitted actions that the planner compared, shape `[A, ...]`.
    :param values: The planner's value for each candidate, shape `[A]`. The policy's decoder computes the action from
        these values and a learned residual.
    :param overruled: Whether `proposed_action` differs from every highest-valued candidate. A continuous action differs
        if any of its components is more than a tenth of its range away.
    :param branches: One branch for each of the nine best distinct candidates and for the two actions, by descending
        value. In a search tree, only the best two and the two actions have children.
    :param notes: Paragraphs that name the type of planner and explain how to interpret its values.
    :param forecast: The predicted observations after `action`. None unless a neural world model predicts observations,
        and if `action` is predicted to terminate the episode.
    :param memory: Stored states and the critic's or the tabular model's values for them. None for the grid planner, for
        a planner that was trained end to end, and if no transitions are stored.
    :param trace_decay: The weight of an action's backup against the critic's estimate. See `Branch`.
    :param blends_candidates: Whether the decoder adds its learned residual to a softmax-weighted mean of the
        candidates, rather than to the best candidate.
    :param errors: The world model's open-loop rollout errors, or None if they were not measured.
    :param draw_grid_plan: For the grid planner, a function that writes the `draw_plan` plot to a path.
    """

    action: np.ndarray
    proposed_action: np.ndarray
    intervention: Intervention | None
    candidates: np.ndarray
    values: np.ndarray
    overruled: bool
    branches: Sequence[Branch]
    notes: Sequence[str]
    forecast: ObservationForecast | None = None
    memory: StateValues | None = None
    trace_decay: float = 1.0
    blends_candidates: bool = False
    errors: ModelErrors | None = None
    draw_grid_plan: Callable[[Path], None] | None = None

    @property
    def summary(self) -> str:
        """The action, and whether it is the plan's best candidate or what replaced that."""
        action = format_action(self.action)
        if self.intervention is not None:
            cause = INTERVENTION_TEMPLATES[self.intervention].format(format_action(self.proposed_action))
            return f"Action {action}: {cause}"
        if not len(self.values):
            return f"Action {action}: the masks exclude every candidate, so the decoder selected a permitted action."
        best_candidate = format_action(self.candidates[self.values.argmax()])
        if self.overruled:
            cause = "weighted mean of the candidates, plus its residual," if self.blends_candidates else "residual"
            return f"Action {action}: the decoder's {cause} overrules the plan's best candidate, {best_candidate}."
        if self.action.dtype.kind == "f":
            return f"Action {action}: it is close to the plan's best candidate, {best_candidate}."
        is_tied = (self.values == self.values.max()).sum() > 1
        return f"Action {action}: it {'ties for' if is_tied else 'has'} the highest value in the plan."

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Plot the forecast, the search tree, the state values and the errors. For the grid planner, plot its route.

        :param path: A new `.png`, `.svg` or `.pdf` file.
        :raises InputError: If `path` exists, its directory does not, or it has another suffix.
        """
        output_path = validate_output_path(path, "plot", PLOT_SUFFIXES)
        with create_exclusively(output_path):
            if self.draw_grid_plan is not None:
                self.draw_grid_plan(output_path)
            else:
                figure = plot_explanation(self.summary, self.forecast, self.branches, self.memory, self.errors)
                figure.savefig(output_path)

    def __repr__(self) -> str:
        sections = [textwrap.fill(self.summary, LINE_WIDTH_CHARACTERS)]
        if self.forecast is not None:
            sections.append(format_forecast(self.forecast))
        if self.branches:
            sections.append(format_plan(self.branches))
        sections += [textwrap.fill(note, LINE_WIDTH_CHARACTERS) for note in self.notes]
        if self.errors is not None:
            sections.append(format_errors(self.errors))
        return "\n\n".join(sections)
