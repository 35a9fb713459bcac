"""Parse the `.map` files of the Moving AI pathfinding benchmarks (Sturtevant, 2012)."""

import os
import re
from pathlib import Path

import numpy as np

from xlvin.envs.navigation import MAX_SIDE_CELLS
from xlvin.errors import InputError

FREE_CHARACTERS = ".GS"
WALL_CHARACTERS = "@OTW"  # W is water, which cannot be entered from land
# For each header line: its description in error messages, and its regular expression.
HEADER_PATTERNS = {
    "type octile": r"type\s+\w+",
    "height N": r"height\s+(\d{1,9})",
    "width N": r"width\s+(\d{1,9})",
    "map": "map",
}
MAX_FILE_BYTES = 4 * MAX_SIDE_CELLS**2


def read_map(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a Moving AI `.map` file.

    :param path: The file's path.
    :return: A boolean array that is True at the walls, shape [rows, columns].
    :raises InputError: If the file is unreadable, too large or malformed. For a malformed file, the message gives the
        line number.
    """
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is too large: a map may have at most {MAX_SIDE_CELLS:,} cells on a side.")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"Could not read the map {path}: {error.strerror}.") from error
    numbered_lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    eof_line_number = numbered_lines[-1][0] + 1 if numbered_lines else 1

    def make_parse_error(line_number: int, message: str) -> InputError:
        return InputError(f"{path}, line {line_number}: {message}.")

    side_lengths = []
    for index, (description, pattern) in enumerate(HEADER_PATTERNS.items()):
        line_number, line = numbered_lines[index] if index < len(numbered_lines) else (eof_line_number, "")
        if not (match := re.fullmatch(pattern, line, re.IGNORECASE)):
            raise make_parse_error(line_number, f"expected {description!r} in UTF-8, got {line[:40]!r}")
        side_lengths += [int(group) for group in match.groups()]
        if side_lengths and not 1 <= side_lengths[-1] <= MAX_SIDE_CELLS:
            message = f"height and width must be from 1 to {MAX_SIDE_CELLS:,}, got {side_lengths[-1]:,}"
            raise make_parse_error(line_number, message)

    height, width = side_lengths
    numbered_rows = numbered_lines[len(HEADER_PATTERNS) :]
    valid_characters = FREE_CHARACTERS + WALL_CHARACTERS
    for line_number, row in numbered_rows[:height]:
        if invalid := re.search(f"[^{valid_characters}]", row):
            message = f"column {invalid.end()} is {invalid[0]!r}, but a cell must be one of {valid_characters}"
            raise make_parse_error(line_number, message)
        if len(row) != width:
            raise make_parse_error(line_number, f"the row has {len(row)} cells, but the width is {width}")
    if len(numbered_rows) != height:
        line_number = numbered_rows[height][0] if len(numbered_rows) > height else eof_line_number
        raise make_parse_error(line_number, f"the map has {len(numbered_rows)} rows, but the height is {height}")
    return np.isin([list(row) for _, row in numbered_rows], list(WALL_CHARACTERS))
