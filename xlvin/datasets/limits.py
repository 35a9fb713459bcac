"""Size limits of a log, which readers check before they load it."""

from xlvin.errors import InputError

MAX_ROW_COUNT = 5_000_000
MAX_BYTE_COUNT = 2_000_000_000  # of a file, after decompression


def check_log_size(name: str, row_count: int = 0, byte_count: int = 0) -> None:
    """Raise `InputError` if the log or argument called `name` exceeds `MAX_ROW_COUNT` or `MAX_BYTE_COUNT`."""
    for count, limit, unit in ((row_count, MAX_ROW_COUNT, "rows"), (byte_count, MAX_BYTE_COUNT, "bytes")):
        if count > limit:
            raise InputError(f"{name} has {count:,} {unit}, over the limit of {limit:,}. Load a part of the log.")
