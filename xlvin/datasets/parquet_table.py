"""Read a Parquet file as a table. Requires the logs extra."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from xlvin.datasets.arrays import InvalidValueError, convert_numbers
from xlvin.datasets.limits import check_log_size
from xlvin.datasets.table import Table
from xlvin.errors import InputError


class ParquetTable(Table):
    """A Parquet file. Cells may be lists, and the field `key` of a struct column `name` is the column `name.key`."""

    def __init__(self, path: Path) -> None:
        try:
            with pq.ParquetFile(path) as file:
                metadata = file.metadata
                byte_count = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
                check_log_size(str(path), metadata.num_rows, byte_count)
                self._arrow_table = file.read().flatten()
        except pa.ArrowException as error:
            raise InputError(f"{path} is not a valid Parquet file: {error}") from error
        super().__init__(path, self._arrow_table.column_names)

    def read_numbers(self, columns: list[int]) -> dict[int, np.ndarray]:
        return {column: self._read_column(column) for column in columns}

    def read_labels(self, column: int) -> np.ndarray:
        codes, _ = pd.factorize(self._arrow_table.column(column).to_pandas().astype("str"))
        return np.where(codes < 0, np.nan, codes)

    def _read_column(self, column: int) -> np.ndarray:
        name = f"{self.path}, column {self.column_names[column]!r}"
        cells = self._arrow_table.column(column).to_pandas()
        is_empty = cells.isna().to_numpy()
        if is_empty.all():
            return np.full(len(cells), np.nan)
        rows = np.flatnonzero(~is_empty)
        values = cells.to_numpy()[rows]
        if values.dtype == object:
            values = [_convert_to_list(value) for value in values]
        try:
            numbers = convert_numbers(name, values, np.asarray(values[0], dtype=object).shape)
        except InvalidValueError as error:
            raise InputError(f"{self.describe_cells(int(rows[error.row]), [column])}: {error.reason}") from None
        if not is_empty.any():
            return numbers
        padded = np.full((len(cells), *numbers.shape[1:]), np.nan)
        padded[rows] = numbers
        return padded


def _convert_to_list(cell: object) -> object:
    """Convert a cell of nested lists, which pandas represents as an object array of arrays, to a list of arrays."""
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        return [_convert_to_list(element) for element in cell]
    return cell
