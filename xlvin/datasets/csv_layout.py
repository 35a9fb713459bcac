"""Find the delimiter and the header of a CSV file from its first lines."""

import csv
import re
from collections import Counter
from pathlib import Path

from xlvin.errors import InputError

DELIMITERS = "\t;|,"  # the comma is last because it also occurs as a decimal mark
MIN_COLUMN_COUNT = 3  # an observation, an action and a reward


def count_cells(record: list[str]) -> int:
    """Return the number of cells in `record`, without the trailing empty ones."""
    count = len(record)
    while count and not record[count - 1].strip():
        count -= 1
    return count


def _parse_records(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """Return the records that have at least `MIN_COLUMN_COUNT` cells, by the number of their last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records = ((reader.line_num, record) for record in reader)
    return {line_number: record for line_number, record in records if count_cells(record) >= MIN_COLUMN_COUNT}


def find_header(path: Path, lines: list[str]) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line number and the column names, given the first `lines` of `path`.

    The header is the first record that is as wide as most records. This skips titles and Excel's `sep=;` line.
    """
    records_by_delimiter = {delimiter: _parse_records(lines, delimiter) for delimiter in DELIMITERS}
    max_record_count = max(map(len, records_by_delimiter.values()))
    if not max_record_count:
        raise InputError(
            f"{path} does not start with a table. A log needs at least {MIN_COLUMN_COUNT} columns (an "
            "observation, an action and a reward), separated by commas, semicolons or tabs."
        )
    delimiter = next(key for key, records in records_by_delimiter.items() if 2 * len(records) >= max_record_count)
    records = records_by_delimiter[delimiter]
    frequencies = Counter(map(count_cells, records.values()))
    width = max(frequencies, key=lambda count: (frequencies[count], count))
    line_number, header = next(item for item in records.items() if count_cells(item[1]) >= width)
    if all(re.fullmatch(r"[-+\d.,e ]*|true|false|nan", cell, re.IGNORECASE) for cell in header):
        raise InputError(
            f"{path}, line {line_number}: expected a header with a name for each of the {width} columns, got numbers. "
            "Add the header. If the numbers have decimal commas, separate the cells with semicolons."
        )
    header[0] = header[0].removeprefix("# ")  # numpy.savetxt writes the header as a comment
    return delimiter, line_number, [name.strip() for name in header]
