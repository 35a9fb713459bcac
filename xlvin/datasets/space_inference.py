"""Choose an observation space and an action space from the values of a log."""

from typing import Any

import numpy as np
from gymnasium import spaces

from xlvin.errors import InputError
from xlvin.validation import validate_int

MAX_ROUNDING_FRACTION = 1e-3  # the largest float32 rounding error allowed, as a fraction of a feature's range


def infer_observation_space(observations: np.ndarray) -> spaces.Box:
    """Return an unbounded Box for `observations`, shape [rows, ...], or an image space for uint8 images."""
    shape = observations.shape[1:] or (1,)
    if observations.dtype == np.uint8 and len(shape) >= 3:
        return spaces.Box(0, 255, shape, np.uint8)
    minimum, maximum = _compute_range(observations)
    magnitude = np.maximum(np.abs(minimum), np.abs(maximum))
    rounding_error = magnitude * np.finfo(np.float32).eps / 2
    loses_variation = (maximum > minimum) & (rounding_error > MAX_ROUNDING_FRACTION * (maximum - minimum))
    needs_float64 = (loses_variation | (magnitude > np.finfo(np.float32).max)).any()
    return spaces.Box(-np.inf, np.inf, shape, np.float64 if needs_float64 else np.float32)


def infer_action_space(actions: np.ndarray, action_low: Any, action_high: Any, action_count: Any) -> spaces.Space:
    """Return a Discrete if `action_count` is given, or a Box whose missing bounds are the range of `actions`."""
    shape = actions.shape[1:] or (1,)
    if action_count is not None:
        if action_low is not None or action_high is not None:
            raise InputError("Pass action_count for discrete actions, or action_low and action_high, but not both.")
        if actions[0].size > 1:
            raise InputError(f"action_count requires 1 action value per row, got {actions[0].size}.")
        return spaces.Discrete(validate_int("action_count", action_count))
    minimum, maximum = _compute_range(actions)
    low = _convert_bound("action_low", minimum if action_low is None else action_low, shape)
    high = _convert_bound("action_high", maximum if action_high is None else action_high, shape)
    if (low >= high).any():
        raise InputError(
            f"action_low must be below action_high in every dimension, got {low} and {high}. A bound that is not "
            "given is the extreme of the logged actions, so pass both if an action is constant."
        )
    return spaces.Box(low, high, shape, np.float32)


def _compute_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each feature's finite values, or 0 for a feature that has none."""
    finite = np.ma.masked_invalid(values.reshape(len(values), -1).astype(np.float64), copy=False)
    return finite.min(axis=0).filled(0), finite.max(axis=0).filled(0)


def _convert_bound(name: str, bound: Any, shape: tuple[int, ...]) -> np.ndarray:
    size = int(np.prod(shape))
    message = f"{name} must be one finite float32 number, or one for each of the {size} action values, got {bound!r}."
    try:
        with np.errstate(over="ignore"):
            array = np.broadcast_to(np.asarray(bound, dtype=np.float32).ravel(), size)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    if not np.isfinite(array).all():
        raise InputError(message)
    return array.reshape(shape).copy()
