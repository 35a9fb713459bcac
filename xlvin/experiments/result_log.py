"""An append-only JSON Lines file of results that remains readable if a write is interrupted at any byte."""

import json
import os
from pathlib import Path
from typing import Any

from xlvin.errors import InputError

ResultRow = dict[str, Any]  # the JSON object on one line


def read_rows(path: Path) -> list[ResultRow]:
    """Read a result log, ignoring blank lines and a partially written last line.

    :param path: The JSON Lines file. A missing file is treated as empty.
    :return: The rows in file order.
    :raises InputError: If any other line is not a JSON object.
    """
    content = _drop_partial_line(path.read_bytes() if path.exists() else b"")
    rows = []
    for line_number, line in enumerate(content.splitlines(), 1):
        if (row := _parse_row(line)) is not None:
            rows.append(row)
        elif line.strip():
            raise InputError(
                f"{path} is corrupt: line {line_number} is not a JSON object. Delete that line to repeat its run."
            )
    return rows


def append_row(path: Path, row: ResultRow) -> None:
    """Append a row to a result log and flush it to disk. A partially written last line is removed first.

    :param path: The JSON Lines file, which is created if it does not exist.
    :param row: A JSON-serializable dict.
    """
    with path.open("a+b") as file:
        file.seek(0)
        valid_content = _drop_partial_line(file.read())
        file.truncate(len(valid_content))
        missing_newline = b"\n" if valid_content.endswith(b"}") else b""
        file.write(missing_newline + json.dumps(row).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _drop_partial_line(content: bytes) -> bytes:
    """Remove the bytes after the last line break, unless they are a complete JSON object."""
    last_line = content.rpartition(b"\n")[2].rpartition(b"\r")[2]
    return content.removesuffix(last_line) if _parse_row(last_line) is None else content.rstrip()


def _parse_row(line: bytes) -> ResultRow | None:
    """Return the JSON object in `line`, or None if it contains anything else."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None
