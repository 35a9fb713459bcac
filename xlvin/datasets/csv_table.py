"""Read a CSV or TSV file as a table. Requires the logs extra."""

import csv
from collections.abc import Iterator
from itertools import batched, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa

from xlvin.datasets.csv_layout import count_cells, find_header
from xlvin.datasets.limits import check_log_size
from xlvin.datasets.table import Table
from xlvin.errors import InputError

LAYOUT_LINE_COUNT = 200  # the number of lines from which the delimiter and the header are found
RECORD_CHUNK_SIZE = 500  # bounds the number of Python strings in memory
NUMBER_PATTERN = r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)"
THOUSANDS_PATTERN = r"[-+]?[1-9]\d{0,2}([.,]\d{3})+"
NUMBER_BY_WORD = {
    **dict.fromkeys(("true", "yes"), "1"),
    **dict.fromkeys(("false", "no"), "0"),
    **dict.fromkeys(("", "na", "n/a", "#n/a", "none", "null"), "nan"),
}


class CsvTable(Table):
    """A UTF-8 text file with a header. Cells stay strings until they are requested, so other columns may be text."""

    def __init__(self, path: Path) -> None:
        check_log_size(str(path), byte_count=path.stat().st_size)
        try:
            with path.open(encoding="utf-8-sig") as file:
                check_log_size(str(path), row_count=sum(1 for _ in file) - 1)
                file.seek(0)
                self._delimiter, header_line, names = find_header(path, list(islice(file, LAYOUT_LINE_COUNT)))
                super().__init__(path, names[: count_cells(names)])
                file.seek(0)
                self._line_numbers: list[int] = []
                records = self._iterate_records(file, header_line, len(names))
                chunks = [
                    [pa.array(cells, pa.large_string()) for cells in zip(*chunk, strict=False)]
                    for chunk in batched(records, RECORD_CHUNK_SIZE, strict=False)
                ]
        except UnicodeDecodeError as error:
            raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).') from error
        except csv.Error as error:
            raise InputError(f"{path} is not a valid CSV file: {error}. Check for an unclosed quote.") from error
        if not chunks:
            raise InputError(f"{path} has no rows after the header on line {header_line}.")
        self._cells = [pd.Series(pa.chunked_array(arrays), dtype="str") for arrays in zip(*chunks, strict=False)]

    def _iterate_records(self, file: TextIO, header_line: int, header_width: int) -> Iterator[list[str]]:
        """Yield the non-empty records after `header_line`, and append their line numbers to `_line_numbers`.

        `pandas.read_csv` is not used because it reports no line numbers and pads short records without an error.
        """
        reader = csv.reader(islice(file, header_line, None), delimiter=self._delimiter, skipinitialspace=True)
        line_number = header_line + 1
        for record in reader:
            if cell_count := count_cells(record):
                if len(record) < len(self.column_names) or cell_count > header_width:
                    raise InputError(
                        f"{self.path}, line {line_number}: expected {len(self.column_names)} cells, as in the header "
                        f"on line {header_line}, got {len(record)}: {self._delimiter.join(record)!r:.80}."
                    )
                if "\n" in record[-1] and record[-1].count(self._delimiter) >= len(self.column_names) - 1:
                    raise InputError(f"{self.path}, line {line_number}: the last cell has an unclosed quote.")
                self._line_numbers.append(line_number)
                yield record
            line_number = header_line + reader.line_num + 1

    def describe_row(self, row: int) -> str:
        return f"line {self._line_numbers[row]}"

    def read_labels(self, column: int) -> np.ndarray:
        cells = self._cells[column].str.strip()
        return np.where(cells == "", np.nan, pd.factorize(cells)[0])

    def read_numbers(self, columns: list[int]) -> dict[int, np.ndarray]:
        numbers = {column: self._parse_column(column) for column in columns}
        self._check_decimal_mark(columns)
        return numbers

    def _parse_column(self, column: int) -> np.ndarray:
        cells = self._cells[column]
        try:
            return _parse_floats(cells)
        except pa.ArrowInvalid:
            cells = cells.str.strip().str.lower().str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
        is_word = cells.isin(NUMBER_BY_WORD)
        is_valid = is_word | cells.str.fullmatch(NUMBER_PATTERN)
        if not is_valid.all():
            row = int(is_valid.argmin())
            raise InputError(
                f"{self.describe_cells(row, [column])}: expected a number without units or thousands separators, "
                f"or true or false, got {self._cells[column][row]!r:.80}."
            )
        return _parse_floats(cells.mask(is_word, cells[is_word].map(NUMBER_BY_WORD)))

    def _check_decimal_mark(self, columns: list[int]) -> None:
        """Raise `InputError` if the mark that is unusual for the delimiter could be a thousands separator."""
        usual_mark, other_mark = ",." if self._delimiter == ";" else ".,"
        cells = {column: self._cells[column] for column in columns}
        suspects = {column: text[text.str.contains(other_mark, regex=False)] for column, text in cells.items()}
        suspects = {column: text for column, text in suspects.items() if len(text)}
        if not suspects:
            return
        if any(text.str.contains(usual_mark, regex=False).any() for text in cells.values()):
            reason = f"has {other_mark!r}, but other cells have the decimal mark {usual_mark!r}"
        elif all(text.str.strip().str.fullmatch(THOUSANDS_PATTERN).all() for text in suspects.values()):
            reason = f"is ambiguous, because {other_mark!r} may be a decimal mark or a thousands separator"
        else:
            return
        column, text = next(iter(suspects.items()))
        raise InputError(
            f"{self.describe_cells(text.index[0], [column])}: {text.iloc[0]!r} {reason}. Save every number with the "
            f"decimal mark {usual_mark!r} and without thousands separators."
        )


def _parse_floats(cells: pd.Series) -> np.ndarray:
    """Return `cells` as correctly rounded float64 values. Raise `pyarrow.ArrowInvalid` if one is not a number."""
    return pa.array(cells).cast(pa.float64()).to_numpy()
