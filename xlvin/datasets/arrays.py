"""Convert a batch of values to the dtype and shape of a space, and locate the first invalid value."""

import math
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from gymnasium import spaces

from xlvin.datasets.limits import check_log_size
from xlvin.errors import InputError

type Observations = np.ndarray | dict[str, np.ndarray]

ACTION_TOLERANCE = 1e-3  # as a fraction of the action range, because logs round their values


class InvalidValueError(InputError):
    """One value of a batch is invalid. File readers translate the attributes to a line number and a column name.

    :param name: The argument, such as "actions" or "observations['goal']".
    :param row: The index along the first axis.
    :param column: The index in the flattened row, or None if the reason applies to the entire row.
    :param reason: The requirement and the value, as a sentence.
    """

    def __init__(self, name: str, row: int, column: int | None, reason: str) -> None:
        super().__init__(name, row, column, reason)
        self.name = name
        self.row = row
        self.column = column
        self.reason = reason

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column}"
        return f"{self.name}, row {self.row}{column}: {self.reason}"


def check_values(name: str, array: np.ndarray, is_valid: np.ndarray, expected: str, *bounds: Any) -> None:
    """Raise `InvalidValueError` at the first element of `array`, shape [N, ...], where `is_valid` is False.

    :param expected: A description of a valid value, with one `{}` for each of `bounds`.
    :param bounds: Scalars or arrays that broadcast to `array`.
    """
    if is_valid.all():
        return
    index = int(is_valid.argmin())
    row, column = divmod(index, array[0].size)
    expected = expected.format(*(str(np.broadcast_to(bound, array.shape).flat[index]) for bound in bounds))
    value = "NaN or an empty value" if np.isnan(array.flat[index]) else str(array.flat[index])
    raise InvalidValueError(name, row, column if array[0].size > 1 else None, f"expected {expected}, got {value}.")


def convert_numbers(name: str, values: Any, row_shape: tuple[int, ...]) -> np.ndarray:
    """Return `values` as a numeric array of shape [N, *row_shape], which may share their memory.

    Rows may be flattened, and may have more or fewer axes of length 1.
    """
    if not isinstance(values, Sized) or isinstance(values, str | Mapping) or getattr(values, "ndim", 1) == 0:
        raise InputError(f"{name} must be an array with one row per transition, got {type(values).__name__}.")
    if len(values) == 0:
        raise InputError(f"{name} has 0 rows, but at least 1 is required.")
    check_log_size(name, row_count=len(values))
    try:
        array = np.asarray(values)
    except ValueError:  # the rows differ in shape
        array = _convert_each_row(name, values, row_shape)
    if array.dtype.kind in "OUS":
        array = _convert_each_row(name, array.tolist(), row_shape)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must contain real numbers, got dtype {array.dtype}.")
    if not _is_compatible_shape(array.shape[1:], row_shape):
        expected_shape = ", ".join(map(str, ("N", *row_shape)))
        raise InputError(f"{name} must have shape [{expected_shape}] for N transitions, got {list(array.shape)}.")
    return array.reshape(len(array), *row_shape)


def _is_compatible_shape(shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> bool:
    if shape in (expected_shape, (math.prod(expected_shape),)):
        return True
    return [size for size in shape if size != 1] == [size for size in expected_shape if size != 1]


def _convert_each_row(name: str, rows: Any, row_shape: tuple[int, ...]) -> np.ndarray:
    """Convert Python objects to float64 one row at a time, so that an error can name the row."""
    array = np.empty((len(rows), *row_shape))
    for index, row in enumerate(rows):
        try:
            numbers = np.asarray(row, dtype=np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidValueError(name, index, None, f"expected numbers, got {row!r:.80}.") from error
        if not _is_compatible_shape(numbers.shape, row_shape):
            raise InvalidValueError(name, index, None, f"expected shape {row_shape}, got {numbers.shape}.")
        array[index] = numbers.reshape(row_shape)
    return array


def convert_flags(name: str, values: Any, row_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Return a copy of `values`, which must be booleans, 0 or 1, as a bool array of shape [N, *row_shape]."""
    array = convert_numbers(name, values, row_shape)
    if array.dtype != bool:
        check_values(name, array, (array == 0) | (array == 1), "True, False, 1 or 0")
    return array.astype(bool)


def convert_floats(name: str, values: Any, row_shape: tuple[int, ...] = (), dtype: Any = np.float64) -> np.ndarray:
    """Return a copy of `values`, which must be finite in `dtype`, as an array of shape [N, *row_shape]."""
    array = convert_numbers(name, values, row_shape)
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, order="C")
    check_values(name, array, np.isfinite(converted), "a finite {} number", converted.dtype.type.__name__)
    return converted


def _convert_space_values(name: str, values: Any, space: spaces.Space) -> np.ndarray:
    """Return a copy of `values` with the dtype and shape of `space`. The bounds of a Box are not checked."""
    minimum: Any
    maximum: Any
    match space:
        case spaces.Box() if space.dtype.kind == "f":
            return convert_floats(name, values, space.shape, space.dtype)
        case spaces.Box() if space.dtype.kind in "iu":
            minimum, maximum = np.iinfo(space.dtype.name).min, np.iinfo(space.dtype.name).max
        case spaces.Box() | spaces.MultiBinary():
            minimum, maximum = 0, 1
        case spaces.Discrete():
            minimum, maximum = space.start, space.start + space.n - 1
        case spaces.MultiDiscrete():
            minimum, maximum = space.start, space.start + space.nvec - 1
        case _:
            raise InputError(f"The space of {name} must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space}.")
    array = convert_numbers(name, values, space.shape or ())
    is_valid = (array >= minimum) & (array <= maximum)
    if array.dtype.kind == "f":
        is_valid &= array == np.floor(array)
    check_values(name, array, is_valid, "an integer from {} to {}", minimum, maximum)
    return array.astype(space.dtype, order="C")


def convert_actions(values: Any, space: spaces.Space) -> np.ndarray:
    """Return a copy of `values` as elements of `space`. Values within `ACTION_TOLERANCE` of a Box are clipped to it."""
    actions = _convert_space_values("actions", values, space)
    if not isinstance(space, spaces.Box):
        return actions
    clipped = np.minimum(np.maximum(actions, space.low), space.high)
    if (clipped != actions).any():
        action_range = space.high.astype(np.float64) - space.low
        tolerance = np.where(np.isfinite(action_range), ACTION_TOLERANCE * action_range, 0)
        is_valid = np.abs(actions.astype(np.float64) - clipped) <= tolerance
        check_values("actions", actions, is_valid, "an action from {} to {}", space.low, space.high)
    return clipped


def format_entry_name(name: str, key: str) -> str:
    """Return the name, in error messages, of the entry `key` of the Dict observations called `name`."""
    return f"{name}[{key!r}]"


def convert_observations(name: str, values: Any, space: spaces.Space) -> Observations:
    """Return a copy of `values` with the dtypes and shapes of `space`.

    For a Dict space, `values` is a dict of batches, a DataFrame with one column per key, or a sequence of dicts.
    """
    if not isinstance(space, spaces.Dict):
        return _convert_space_values(name, values, space)
    is_keyed = isinstance(values, Mapping) or hasattr(values, "columns")
    entries = {}
    for key, subspace in space.items():
        try:
            entry = values[key] if is_keyed else _collect_entries(name, values, key)
        except (KeyError, TypeError) as error:
            raise InputError(f"{name} must be a dict, or a list of dicts, with the key {key!r}.") from error
        entries[key] = _convert_space_values(format_entry_name(name, key), entry, subspace)
    return entries


def _collect_entries(name: str, rows: Any, key: str) -> list[Any]:
    """Return the entry `key` of each dict in `rows`."""
    check_log_size(name, row_count=len(rows))
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping) or key not in row:
            raise InvalidValueError(name, index, None, f"expected a dict with the key {key!r}, got {row!r:.80}.")
    return [row[key] for row in rows]


def get_named_arrays(name: str, values: Observations) -> dict[str, np.ndarray]:
    """Return the arrays of `values`, one per Dict key or one in total, by their names in error messages."""
    if isinstance(values, dict):
        return {format_entry_name(name, key): array for key, array in values.items()}
    return {name: values}
