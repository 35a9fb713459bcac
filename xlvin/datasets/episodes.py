"""Group the rows of a log into episodes, and pair each row with its next observation."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from xlvin.datasets.arrays import InvalidValueError, Observations, convert_flags
from xlvin.datasets.step_log import StepLog, count_values
from xlvin.datasets.transitions import TransitionArrays, validate_transitions
from xlvin.errors import InputError, format_count


@dataclass(frozen=True)
class TransitionRows:
    """The rows of a log that form N transitions, ordered by episode and then by time. Every shape is [N]."""

    rows: np.ndarray  # the source of the observation, the action and the reward
    next_rows: np.ndarray  # the source of the next observation
    terminated: np.ndarray
    truncated: np.ndarray


def build_transitions(log: StepLog, observation_space: spaces.Space, action_space: spaces.Space) -> TransitionArrays:
    """Return the validated transitions of `log`. Errors name the position in the file."""
    has_next_columns = "next_observations" in log.fields
    observations = log.get_observations("observations", observation_space)
    next_observations = (
        log.get_observations("next_observations", observation_space) if has_next_columns else observations
    )
    actions = log.get_values("actions", count_values(action_space))
    rewards = log.get_values("rewards", 1)
    is_observation_only = _find_empty_rows(actions) & _find_empty_rows(rewards)
    terminated, truncated = _read_flags(log, is_observation_only)

    episode_starts = log.compute_episode_starts()
    order = np.argsort(episode_starts, kind="stable")
    is_last = np.diff(episode_starts[order], append=-1) != 0  # of its episode id
    if has_next_columns:
        is_cut = is_last & ~terminated[order] & log.has_episode_ids
        pairs = TransitionRows(order, order, terminated[order], truncated[order] | is_cut)
    else:
        pairs = _pair_rows(order, is_last, is_observation_only[order], terminated[order], truncated[order])
    if not len(pairs.rows):
        raise InputError(
            f"{log.table.path} has {format_count(log.row_count, 'row')} but no transition. An episode needs at least "
            "2 rows, unless the log has next-observation columns."
        )

    masks = log.get_values("action_masks")[pairs.rows] if "action_masks" in log.fields else None
    try:
        return validate_transitions(
            observation_space,
            action_space,
            _select_rows(observations, pairs.rows),
            actions[pairs.rows],
            rewards[pairs.rows],
            _select_rows(next_observations, pairs.next_rows),
            pairs.terminated,
            pairs.truncated,
            masks,
        )
    except InvalidValueError as error:
        if error.name.partition("[")[0] in log.fields:
            raise log.locate_error(error, pairs.rows[error.row]) from None
        raise log.locate_error(error, pairs.next_rows[error.row], error.name.removeprefix("next_")) from None
    except InputError as error:
        raise InputError(f"{log.table.path}: {error}") from None


def _pair_rows(
    order: np.ndarray,
    is_last: np.ndarray,
    is_observation_only: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> TransitionRows:
    """Pair each row with the next one of its episode. The flags, shape [rows], are in the sequence `order`."""
    is_done = terminated | truncated
    follows_step = np.roll(~is_last & ~is_observation_only, 1)
    # A final row has the observation that ends an episode. Any other row without an action fails validation.
    is_final = is_observation_only & follows_step & (is_last | is_done | np.roll(is_done, 1))
    precedes_final = np.roll(is_final, -1)
    terminated = terminated | (precedes_final & np.roll(terminated, -1))
    has_next = ~is_last & ~is_final & (~is_done | precedes_final)
    is_transition = has_next | (terminated & ~is_final)
    is_cut = has_next & ~np.roll(is_transition, -1) & ~terminated
    next_rows = np.where(has_next, np.roll(order, -1), order)
    return TransitionRows(*(array[is_transition] for array in (order, next_rows, terminated, truncated | is_cut)))


def _read_flags(log: StepLog, is_observation_only: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `terminated` and `truncated`. A "dones" column sets the one that has no column of its own."""
    flags = {}
    for field in ("terminated", "truncated", "dones"):
        values = log.get_values(field, 1).ravel() if field in log.fields else np.zeros(log.row_count)
        try:
            flags[field] = convert_flags(field, np.where(is_observation_only & np.isnan(values), 0, values))
        except InvalidValueError as error:
            raise log.locate_error(error, error.row) from None
    terminated, truncated, dones = flags.values()
    if "terminated" in log.fields:
        return terminated, truncated | (dones & ~terminated)
    return dones & ~truncated, truncated


def _find_empty_rows(array: np.ndarray) -> np.ndarray:
    return np.isnan(array).reshape(len(array), -1).all(axis=1)


def _select_rows(observations: Observations, rows: np.ndarray) -> Observations:
    if isinstance(observations, dict):
        return {key: array[rows] for key, array in observations.items()}
    return observations[rows]
