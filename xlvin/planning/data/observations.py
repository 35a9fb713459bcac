"""Observation spaces, and the planner's input format: one tensor, with a `Dict`'s entries flattened and joined."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

MIN_IMAGE_SIDE = 5
Observations = Tensor | dict[str, Tensor]


def get_subspaces(space: spaces.Space) -> list[spaces.Space]:
    """Return the entries of a `Dict` space, or any other space as a single entry."""
    return list(space.values()) if isinstance(space, spaces.Dict) else [space]


def count_elements(space: spaces.Space) -> int:
    """Return the number of scalars in an observation."""
    return sum(math.prod(entry.shape or ()) for entry in get_subspaces(space))


def count_features(space: spaces.Space) -> int:
    """Return the number of scalars in an observation whose categories are one-hot."""
    # The sums use Python's integers, because numpy's would overflow.
    return sum(sum(x.nvec.ravel().tolist()) if hasattr(x, "nvec") else spaces.flatdim(x) for x in get_subspaces(space))


def is_image(space: spaces.Space) -> bool:
    """Return whether `space` is an image with channels, or a stack of frames."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (3, 4):
        return False
    return min(get_image_shape(space)[1:]) >= MIN_IMAGE_SIDE


def has_trailing_channels(space: spaces.Box) -> bool:
    """Return whether an image's last axis is its channels: the two before it are equal, or it is the shortest."""
    first, second, last = space.shape[-3:]
    return first == second or last < min(first, second)


def get_image_shape(space: spaces.Box) -> tuple[int, int, int]:
    """Return the number of channels over all frames, of rows and of columns."""
    rows, columns = space.shape[-3:-1] if has_trailing_channels(space) else space.shape[-2:]
    return math.prod(space.shape) // (rows * columns), rows, columns


def concatenate_entries(observations: Any, space: spaces.Space, dtype: torch.dtype) -> Tensor:
    """Return a batch of observations, given as tensors or arrays, as one tensor of `dtype`."""
    if not isinstance(observations, Mapping):
        return torch.as_tensor(observations, dtype=dtype)
    entries = (torch.as_tensor(observations[key]) for key in space.keys())  # type: ignore[attr-defined]  # noqa: SIM118
    return torch.cat([entry.reshape(entry.shape[0], -1).to(dtype) for entry in entries], 1)


def split_entries(observations: Tensor, space: spaces.Space) -> list[Tensor]:
    """Return one tensor per entry of the concatenated `observations`, in that entry's shape."""
    subspaces = get_subspaces(space)
    parts = observations.reshape(observations.shape[0], -1).split([count_elements(entry) for entry in subspaces], 1)
    return [part.reshape(-1, *(entry.shape or ())) for part, entry in zip(parts, subspaces, strict=True)]


def split_into_dict(observations: Tensor, space: spaces.Space) -> Observations:
    """Invert `concatenate_entries`."""
    if not isinstance(space, spaces.Dict):
        return observations
    return dict(zip(space.keys(), split_entries(observations, space), strict=True))
