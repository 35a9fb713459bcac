"""Validate a batch of transitions against an observation space and an action space."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from xlvin.datasets.arrays import (
    Observations,
    convert_actions,
    convert_flags,
    convert_floats,
    convert_observations,
    get_named_arrays,
)
from xlvin.datasets.masks import check_actions_allowed, validate_action_masks
from xlvin.errors import InputError, format_count

__all__ = ["TransitionArrays", "validate_action_masks", "validate_transitions"]


@dataclass(frozen=True)
class TransitionArrays:
    """N transitions in time order and in the env's units. F is the number of flags in an action mask."""

    observations: Observations  # [N, *observation shape], with the space's dtype; a dict of those for a Dict space
    actions: np.ndarray  # [N, *action shape], with the space's dtype
    rewards: np.ndarray  # [N], float64
    next_observations: Observations
    terminated: np.ndarray  # [N], bool
    truncated: np.ndarray  # [N], bool
    action_masks: np.ndarray | None = None  # [N, F], bool


def validate_transitions(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    observations: Any,
    actions: Any,
    rewards: Any,
    next_observations: Any,
    terminated: Any,
    truncated: Any,
    action_masks: Any = None,
) -> TransitionArrays:
    """Return validated copies of the arguments, which are lists, arrays or DataFrames with one row per transition.

    Dict observations are a dict of batches or a list of dicts. Scalars have shape [N] or [N, 1]. Observations may be
    outside the bounds of a Box, and actions that exceed them by a rounding error are clipped.

    :param action_masks: The actions allowed in `observations`; see `validate_action_masks`.
    :raises InputError: If a shape, a length or a value is invalid. The message names the argument, row and column.
    """
    arrays: dict[str, Any] = {
        "observations": convert_observations("observations", observations, observation_space),
        "actions": convert_actions(actions, action_space),
        "rewards": convert_floats("rewards", rewards),
        "next_observations": convert_observations("next_observations", next_observations, observation_space),
        "terminated": convert_flags("terminated", terminated),
        "truncated": convert_flags("truncated", truncated),
    }
    row_count = len(arrays["actions"])
    for argument, values in arrays.items():
        for name, array in get_named_arrays(argument, values).items():
            if len(array) != row_count:
                raise InputError(f"{name} has {format_count(len(array), 'row')}, but actions has {row_count:,}.")
    if action_masks is not None:
        action_masks = validate_action_masks(action_space, action_masks, row_count)
        check_actions_allowed(action_space, arrays["actions"], action_masks)
    return TransitionArrays(**arrays, action_masks=action_masks)
