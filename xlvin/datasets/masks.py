"""Validate action masks in sb3-contrib's layout: one flag per value of each action dimension, True where allowed."""

from typing import Any

import numpy as np
from gymnasium import spaces

from xlvin.datasets.arrays import InvalidValueError, check_values, convert_flags
from xlvin.errors import InputError, format_count


def _get_value_counts(action_space: spaces.Space) -> np.ndarray:
    """Return the number of values of each action dimension."""
    match action_space:
        case spaces.Discrete():
            return np.array([action_space.n], dtype=np.int64)
        case spaces.MultiDiscrete():
            return action_space.nvec.ravel().astype(np.int64)
        case spaces.MultiBinary():
            return np.full(action_space.shape, 2).ravel()
    raise InputError(f"Action masks require a Discrete, MultiDiscrete or MultiBinary action space, got {action_space}.")


def validate_action_masks(action_space: spaces.Space, action_masks: Any, row_count: int) -> np.ndarray:
    """Return a copy of `action_masks` as a bool array of shape [row_count, F].

    :param action_space: F is n for a Discrete, sum(nvec) for a MultiDiscrete and 2n for a MultiBinary.
    :param action_masks: Booleans, 0 or 1. The shape may be [F] if `row_count` is 1.
    :param row_count: The expected number of rows.
    :raises InputError: If the space is a Box, the shape is wrong, or a dimension has no allowed value.
    """
    value_counts = _get_value_counts(action_space)
    if row_count == 1 and np.asarray(action_masks, dtype=object).ndim == 1 and len(action_masks) > 1:
        action_masks = [action_masks]
    masks = convert_flags("action_masks", action_masks, (int(value_counts.sum()),))
    if len(masks) != row_count:
        raise InputError(f"action_masks must have {format_count(row_count, 'row')}, got {len(masks):,}.")
    has_allowed_value = np.logical_or.reduceat(masks, value_counts.cumsum() - value_counts, axis=1)  # [N, dimensions]
    if not has_allowed_value.all():
        row, dimension = divmod(int(has_allowed_value.argmin()), len(value_counts))
        raise InvalidValueError("action_masks", row, None, f"the mask allows no value of action dimension {dimension}.")
    return masks


def check_actions_allowed(action_space: spaces.Space, actions: np.ndarray, action_masks: np.ndarray) -> None:
    """Raise `InvalidValueError` if a row of the validated `action_masks` forbids that row of `actions`."""
    value_counts = _get_value_counts(action_space)
    values = (actions - getattr(action_space, "start", 0)).reshape(len(actions), -1).astype(np.int64)
    is_allowed = action_masks[np.arange(len(actions))[:, None], value_counts.cumsum() - value_counts + values]
    check_values("actions", actions, is_allowed, "an action that the row's action mask allows")
