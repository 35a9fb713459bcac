"""The paragraphs of an explanation, which state how to interpret its values."""

from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from xlvin.inspection.forecasts import ObservationForecast
from xlvin.planning.data.rewards import find_sentinel_penalties
from xlvin.planning.graphs.model_search import ModelSearch
from xlvin.planning.graphs.table_search import TableSearch
from xlvin.planning.graphs.tree import Tree
from xlvin.planning.planner import Planner

BACKUP_FORMULA = "Reward + Discount * Next value"
SENTINEL_NOTE = "The env has sentinel penalties. The planner scales them down, and the reward error excludes them."
NO_EXECUTOR_NOTE = "The planner has no executor, so these values are direct estimates, with no search."
END_TO_END_NOTE = (
    "The planner was trained end to end, so its values have arbitrary units and only their differences matter. No "
    "world model was fitted to real transitions, so no prediction error is reported."
)
GRID_NOTE = (
    "The grid planner solves the whole map, and subtracts a constant from the best action's value to obtain the other "
    "actions' values. These values include any bonus for reaching a terminal state, and those in the plot do not. The "
    "error of its learned transition model is not measured."
)
EPISODE_START_NOTE = (
    "The model has a history_length and state is None, so the observation is taken to start an episode. Later in an "
    "episode, pass the state that predict returned for the previous step."
)
NEGATIVE_MARGIN_NOTE = (
    "A predicted margin is negative. After the first step the forecast follows the actor without the safety filter, "
    "which checks each of those actions again before it is taken."
)


def describe_tree(tree: Tree, is_fitted: bool) -> list[str]:
    """Return paragraphs on the shape of `tree` and, for a fitted planner, the formula of its values."""
    action_counts = [level.actions.shape[1] for level in tree.levels]
    actor_sentence = " A level with one action follows the actor." if 1 in action_counts[1:] else ""
    shape_note = (
        f"The plan is a search tree of depth {len(action_counts)}. Its number of actions per node is "
        f"{', '.join(map(str, action_counts))}, from the root down.{actor_sentence} The best action sequences are "
        "shown."
    )
    if not is_fitted:
        return [shape_note]
    formula, legend = BACKUP_FORMULA, "Next value is the best child's Value, or the estimated state value at a leaf."
    has_estimates = [level.estimates is not None for level in tree.levels]
    if any(has_estimates):
        formula = f"{tree.trace_decay:.6g} * ({BACKUP_FORMULA}) + {1 - tree.trace_decay:.6g} * Estimate"
        legend += " Estimate is the critic's action value."
        if not all(has_estimates):
            legend += f" In a row without one, Value is {BACKUP_FORMULA}."
    return [shape_note, f"Value = {formula}. {legend}"]


def describe_table(search: TableSearch, state: Tensor) -> list[str]:
    """Return paragraphs on the tabular model and the formula of its values in `state`, shape `[1, 1]`."""
    size_note = f"The plan is the solution of a tabular model of {len(search.states):,} states, from transition counts."
    if not (search.states == state[0, 0]).any():
        return [size_note, "This state was never visited, so every action has value 0 and the plan is uninformative."]
    return [
        size_note,
        f"Value = {BACKUP_FORMULA}. Next value is the mean over the non-terminal outcomes. An action that was never "
        "tried is assigned the lowest value.",
    ]


def describe_planner(model: BaseAlgorithm, planner: Planner) -> list[str]:
    """Return paragraphs on the properties of `planner` that affect its values in every state."""
    notes = [NO_EXECUTOR_NOTE] if planner.executor is None else []
    if not planner.settings.fitted:
        return [*notes, END_TO_END_NOTE]
    if planner.settings.graph == "grid":
        return [*notes, GRID_NOTE]
    if len(planner.transitions) and find_sentinel_penalties(planner.transitions.get_column("rewards")).any():
        notes.append(SENTINEL_NOTE)
    is_pessimistic = isinstance(planner.search, ModelSearch) and bool(planner.search.world_model.pessimism)
    reward_changes = {
        "come from reward_function": getattr(model, "reward_function", None) is not None,
        "include a penalty near the constraint's limit": getattr(model, "constraint_function", None) is not None,
        "include a penalty where the ensemble disagrees": is_pessimistic,
    }
    if changes := [change for change, applies in reward_changes.items() if applies]:
        notes.append(f"The planner's rewards {', and '.join(changes)}. Any reward error includes this difference.")
    return notes


def describe_exclusions(excluded_count: int, candidate_count: int) -> list[str]:
    """Return a paragraph on the root's candidates that are not permitted, if there are any."""
    note = f"Not shown: {excluded_count:,} of {candidate_count:,} candidates, which are masked or too rare in the logs."
    return [note] if excluded_count else []


def describe_forecast(forecast: ObservationForecast | None, horizon: int) -> list[str]:
    """Return paragraphs on the result of `compute_forecast` for `horizon` steps."""
    step_count = 0 if forecast is None else len(forecast.actions)
    notes = []
    if step_count < horizon:
        notes.append(f"The episode is predicted to terminate by step {step_count + 1}, which ends the forecast.")
    if forecast is not None and forecast.margins is not None and (forecast.margins[1:] < 0).any():
        notes.append(NEGATIVE_MARGIN_NOTE)
    return notes
