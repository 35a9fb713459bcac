"""Validate observation spaces, action spaces and the maps (grids of cells) that the grid planner observes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first, maybe_transpose
from stable_baselines3.common.vec_env import VecTransposeImage

from xlvin.errors import InputError
from xlvin.planning.data.observations import count_features
from xlvin.planning.settings import is_channels_last
from xlvin.validation import validate_int

# Features are counted after one-hot encoding of discrete values.
MAX_ACTION_FEATURES = 16_384
MAX_OBSERVATION_FEATURES = 1_000_000
MAX_MAP_ELEMENTS = 200_000_000  # channels * rows * columns of a map passed to `predict`
ARRAY_SPACE_CLASSES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Check that xlvin's policies support an env's spaces.

    :raises InputError: If they do not. The message names the space, any Dict key, and the wrapper to use.
    """
    if not isinstance(action_space, ARRAY_SPACE_CLASSES):
        raise InputError(
            f"The action space is a {type(action_space).__name__}, {action_space}, but it must be a Box, Discrete, "
            "MultiDiscrete or MultiBinary. Convert it with gymnasium.wrappers.TransformAction."
        )
    if isinstance(action_space, spaces.Box):
        if not (action_space.is_bounded() and action_space.shape and np.issubdtype(action_space.dtype, np.floating)):
            raise InputError(
                f"The action space is {action_space}, but a Box action space must have finite bounds, a floating-point "
                "dtype and at least one axis. Convert it with gymnasium.wrappers.TransformAction, and use a "
                "MultiDiscrete space for integers."
            )
    elif len(action_space.shape or ()) > 1:
        raise InputError(
            f"The action space is {action_space}, but SB3 requires a discrete action space to have at most one axis. "
            "Flatten it with gymnasium.wrappers.TransformAction."
        )
    _check_zero_start("action", action_space)
    if isinstance(observation_space, spaces.Dict):
        for key, subspace in observation_space.items():
            _check_observation_subspace(subspace, f" at key {key!r}")
    else:
        _check_observation_subspace(observation_space)
    for space_name, space, max_features in (
        ("action", action_space, MAX_ACTION_FEATURES),
        ("observation", observation_space, MAX_OBSERVATION_FEATURES),
    ):
        if not 0 < (feature_count := count_features(space)) <= max_features:
            raise InputError(
                f"The {space_name} space has {feature_count:,} features after one-hot encoding, but it must have from "
                f"1 to {max_features:,}. Resize it with gymnasium.wrappers.Transform{space_name.title()}."
            )


def _check_observation_subspace(space: spaces.Space, key_description: str = "") -> None:
    """Check a non-Dict observation space or one entry of a Dict. `key_description` identifies the entry in errors."""
    message_prefix = f"The observation space has a {type(space).__name__}{key_description}"
    if not isinstance(space, ARRAY_SPACE_CLASSES):
        suggestion = (
            "Wrap the env in gymnasium.wrappers.FlattenObservation."
            if _is_flattenable(space)
            else "Convert it to an array of fixed size with gymnasium.wrappers.TransformObservation."
        )
        raise InputError(
            f"{message_prefix}, {space}, but it must be a Box, Discrete, MultiDiscrete or MultiBinary, or a non-nested "
            f"Dict of those. {suggestion}"
        )
    is_scalar_or_empty = isinstance(space, spaces.Box) and (not space.shape or 0 in space.shape)
    if is_scalar_or_empty or (isinstance(space, spaces.MultiDiscrete) and len(space.shape) > 1):
        raise InputError(
            f"{message_prefix} of shape {space.shape}, but SB3 requires a non-empty Box with at least one axis, or a "
            "MultiDiscrete with exactly one. Wrap the env in gymnasium.wrappers.FlattenObservation."
        )
    _check_zero_start("observation", space, key_description)


def _is_flattenable(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a custom subclass of Space
        return False


def _check_zero_start(space_name: str, space: spaces.Space, key_description: str = "") -> None:
    """Reject a discrete space with a nonzero `start`. `space_name` is "action" or "observation"."""
    if np.any(getattr(space, "start", 0)):
        raise InputError(
            f"The {space_name} space has {space}{key_description}, but SB3 requires discrete values to start at 0. "
            f"Shift them with gymnasium.wrappers.Transform{space_name.title()}."
        )


def make_map_batch(observations: np.ndarray, space: spaces.Box) -> np.ndarray:
    """Validate observations for the grid planner, and return them as a batch with the axis order of `space`.

    :param observations: One map (3 axes) or a batch of maps (4 axes). The numbers of rows and columns may differ from
        those of `space`.
    :param space: The observation space that the policy was trained on.
    :return: A contiguous, writeable array with 4 axes, as `torch.from_numpy` requires.
    :raises InputError: If the maps are too large, have the wrong number of axes or channels, or are not finite.
    """
    observations = np.asarray(observations)
    channel_axis = -1 if is_channels_last(space) else -3
    channel_count = space.shape[channel_axis]
    if observations.ndim in (3, 4) and observations.size:
        maps = observations.reshape(-1, *observations.shape[-3:])
        # `space` is channels-first if SB3 applied `VecTransposeImage`, but the env's own images are channels-last.
        if is_image_space(space) and maps.shape[channel_axis] != channel_count:
            maps = maps.transpose(0, 3, 1, 2)
        validate_int("The number of elements in a map", maps[0].size, maximum=MAX_MAP_ELEMENTS)
        if maps.shape[channel_axis] == channel_count:
            if not np.isfinite(maps).all():
                raise InputError("observation must be finite, but it contains NaN or infinity.")
            return np.require(maps, requirements=["CONTIGUOUS", "WRITEABLE"])
    raise InputError(
        f"observation has shape {observations.shape}, but the policy was trained on maps of shape {space.shape}. The "
        f"numbers of rows and columns may differ, but there must be {channel_count} channels, on the same axis."
    )


def make_channels_first_space(space: spaces.Space) -> spaces.Space:
    """Return `space` as SB3 passes it to a policy, with the channels of each image first."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, make_channels_first_space(subspace)) for key, subspace in space.items()])
    if isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space


def move_channels_first(observations: Any, space: spaces.Space) -> Any:
    """Return a batch of the env's observations in the layout of `space`, the policy's. Invalid input is unchanged."""
    if not isinstance(space, spaces.Dict):
        is_image_batch = is_image_space(space) and np.ndim(observations) == 4
        return maybe_transpose(np.asarray(observations), space) if is_image_batch else observations
    if isinstance(observations, Mapping):
        return {
            key: move_channels_first(x, space[key]) if key in space.spaces else x for key, x in observations.items()
        }
    if not any(map(is_image_space, space.values())) or not all(isinstance(row, Mapping) for row in observations):
        return observations
    return move_channels_first({key: [row[key] for row in observations] for key in observations[0]}, space)
