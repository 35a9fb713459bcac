"""The arrays of a table's observations, actions, rewards and flags, with their positions in the file."""

import numpy as np
from gymnasium import spaces

from xlvin.datasets.arrays import InvalidValueError, Observations, format_entry_name
from xlvin.datasets.columns import CONVENTIONS, LogColumns, resolve_columns
from xlvin.datasets.table import Table
from xlvin.errors import InputError, format_count


class StepLog:
    """The numeric columns of `table`, grouped by field. A field is a key of the dict that `resolve_columns` returns.

    :param keys: The keys of a Dict observation space.
    """

    def __init__(self, table: Table, columns: LogColumns, keys: tuple[str, ...] = ()) -> None:
        self.table = table
        self.fields = resolve_columns(table, columns, keys)
        self._labels = {column: table.read_labels(column) for column in self.fields.pop("episodes", [])}
        self._arrays = table.read_numbers(sorted({column for group in self.fields.values() for column in group}))
        self._feature_columns: dict[str, np.ndarray] = {}  # the table column of each feature, by argument name
        first_column = self.fields["actions"][0]
        self.row_count = len(self._arrays[first_column])
        for column, array in (self._arrays | self._labels).items():
            if len(array) != self.row_count or not array.size:
                raise InputError(
                    f"{table.path}: every column must have one non-empty row per step, but "
                    f"{table.column_names[column]!r} has shape {array.shape} and "
                    f"{table.column_names[first_column]!r} has {format_count(self.row_count, 'row')}."
                )

    @property
    def has_episode_ids(self) -> bool:
        return bool(self._labels)

    def compute_episode_starts(self) -> np.ndarray:
        """Return, for each row, the index of the first row with the same episode id. Shape [rows]."""
        starts = np.zeros(self.row_count, dtype=np.int64)
        for column, labels in self._labels.items():
            is_empty = np.isnan(labels) if labels.dtype.kind == "f" else np.zeros(1, dtype=bool)
            if is_empty.any():
                raise InputError(f"{self.table.describe_cells(int(is_empty.argmax()), [column])}: the id is empty.")
            codes = starts * self.row_count + np.unique(labels, return_inverse=True)[1]
            _, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
            starts = first_rows[inverse]
        return starts

    def get_values(self, field: str, feature_count: int | None = None) -> np.ndarray:
        """Return the values of `field`, shape [rows, ...]. Several columns are flattened and concatenated.

        :raises InputError: If `feature_count` is given and a row has another number of values.
        """
        columns = self.fields[field]
        arrays = [self._arrays[column] for column in columns]
        self._feature_columns[field] = np.repeat(columns, [array[0].size for array in arrays])
        if feature_count not in (None, count := len(self._feature_columns[field])):
            names = ", ".join(repr(self.table.column_names[column]) for column in columns)
            keyword = CONVENTIONS[field].keyword if field in CONVENTIONS else "the column names"
            raise InputError(
                f"{self.table.path}: {field} must have {format_count(feature_count or 0, 'value')} per row, but got "
                f"{count:,} from {names}. Check the spaces and {keyword}."
            )
        return arrays[0] if len(arrays) == 1 else np.hstack([array.reshape(self.row_count, -1) for array in arrays])

    def get_observations(self, field: str, space: spaces.Space) -> Observations:
        """Return the values of `field`, split by key if `space` is a Dict."""
        if not isinstance(space, spaces.Dict):
            return self.get_values(field, count_values(space))
        sizes = [count_values(subspace) for subspace in space.values()]
        offsets = np.cumsum(sizes)[:-1]
        entries = np.split(self.get_values(field, sum(sizes)).reshape(self.row_count, -1), offsets, axis=1)
        for key, columns in zip(space.keys(), np.split(self._feature_columns[field], offsets), strict=True):
            self._feature_columns[format_entry_name(field, key)] = columns
        if len(self.fields[field]) == len(sizes):  # one column per key: keep its shape, so that it is validated
            entries = [self._arrays[column] for column in self.fields[field]]
        return dict(zip(space.keys(), entries, strict=True))

    def locate_error(self, error: InvalidValueError, row: int, name: str | None = None) -> InputError:
        """Return `error` with the file position of `row`, in the columns of `name` (by default, `error.name`)."""
        feature_columns = self._feature_columns[name or error.name].tolist()
        if error.column is None:
            return InputError(f"{self.table.describe_cells(row, sorted(set(feature_columns)))}: {error.reason}")
        column = feature_columns[error.column]
        element = f", element {error.column - feature_columns.index(column)}" * (feature_columns.count(column) > 1)
        return InputError(f"{self.table.describe_cells(row, [column])}{element}: {error.reason}")


def count_values(space: spaces.Space) -> int:
    """Return the number of scalars in an element of the non-Dict `space`."""
    if space.shape is None:
        raise InputError(f"A log requires a Box, Discrete, MultiDiscrete or MultiBinary space, got {space}.")
    return int(np.prod(space.shape))
