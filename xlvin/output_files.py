"""Create the output files that a user names, such as videos and plots, without overwriting an existing file."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from xlvin.errors import InputError
from xlvin.validation import parse_path, validate_choice


def validate_output_path(path: str | os.PathLike[str], description: str, suffixes: Collection[str] = ()) -> Path:
    """Return `path` with `~` expanded. Call this before computing the output, so that a bad path fails early.

    :param description: The kind of output, such as "video", for error messages.
    :param suffixes: The allowed lower-case suffixes. If it is empty, any suffix is allowed.
    :raises InputError: If the path exists, its directory does not, or its suffix is not allowed.
    """
    output_path = parse_path(path)
    if suffixes:
        validate_choice(f"The {description}'s suffix", output_path.suffix.lower(), suffixes)
    if os.path.lexists(output_path):
        raise InputError(
            f"{output_path} already exists, and is never overwritten. Choose another name for the {description}."
        )
    if not output_path.parent.is_dir():
        raise InputError(f"Cannot write the {description}: the directory {output_path.parent} does not exist.")
    return output_path


@contextmanager
def create_exclusively(path: Path) -> Iterator[None]:
    """Create an empty file at `path` for the block to write, and delete it if the block raises.

    :raises FileExistsError: If `path` exists.
    """
    path.touch(exist_ok=False)
    try:
        yield
    except BaseException:
        path.unlink(missing_ok=True)
        raise
