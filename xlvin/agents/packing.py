"""Convert observations to and from the *packed* format, a single array in which the planner's buffer stores them.

A batch from a `Dict` space is packed as a uint8 array, shape [batch_size, byte_count], that holds the raw bytes of all
entries. Each entry thus keeps its dtype, and images take one byte per value. A batch from any other space is an array
with the dtype of the space, shape [batch_size, ...].
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from xlvin.planning.data.buffer import check_finite


def _make_structured_dtype(space: spaces.Dict) -> np.dtype:
    return np.dtype([(key, subspace.dtype, subspace.shape) for key, subspace in space.items()])


def _copy_as_batch(values: Any, space: spaces.Space) -> np.ndarray:
    """Return a copy of `values` with a batch axis and the dtype of `space`, which `SubprocVecEnv` does not enforce."""
    values = np.asarray(values)
    # Integers can arrive as floats with rounding errors, which a cast would truncate.
    needs_rounding = values.dtype.kind == "f" and np.dtype(space.dtype).kind != "f"
    return np.array(values.round() if needs_rounding else values, space.dtype).reshape(-1, *(space.shape or ()))


def pack_observations(observations: Any, space: spaces.Space) -> np.ndarray:
    """Return a packed copy of one observation or a batch from `space`. The result always has a batch axis."""
    if not isinstance(space, spaces.Dict):
        return _copy_as_batch(observations, space)
    entries = [_copy_as_batch(observations[key], subspace) for key, subspace in space.items()]
    return np.concatenate([np.ascontiguousarray(entry.reshape(len(entry), -1)).view(np.uint8) for entry in entries], 1)


def unpack_observations(packed_observations: np.ndarray, space: spaces.Space) -> Any:
    """Invert `pack_observations`: return a dict of batches for a `Dict` space, and otherwise the input itself."""
    if not isinstance(space, spaces.Dict):
        return packed_observations
    records = np.ascontiguousarray(packed_observations).view(_make_structured_dtype(space))[:, 0]
    return {key: np.array(records[key]) for key in space}


def split_entries(packed_observations: np.ndarray, space: spaces.Space) -> list[np.ndarray]:
    """Return one batch per entry of a `Dict` space, or a single batch for any other space."""
    if not isinstance(space, spaces.Dict):
        return [packed_observations]
    return list(unpack_observations(packed_observations, space).values())


def check_finite_observations(packed_observations: np.ndarray, space: spaces.Space, first_step: int) -> None:
    """Raise `InputError` if an observation has a NaN or infinite value.

    :param first_step: The env step number of the first observation in the batch, for the error message.
    """
    for entry in split_entries(packed_observations, space):
        check_finite("an observation", entry, first_step)


def compute_packed_byte_count(space: spaces.Space) -> int:
    """Return the size in bytes of one packed element of `space`."""
    return _make_structured_dtype(space if isinstance(space, spaces.Dict) else spaces.Dict(entry=space)).itemsize
