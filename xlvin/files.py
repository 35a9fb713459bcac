"""File utilities for crash safety: atomic replacement, appends, fsync and directory locks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from xlvin.errors import InputError

PARTIAL_SUFFIX = ".partial"
LOCK_FILE_NAME = ".lock"


def is_directory_unused(directory: Path, first_file_name: str) -> bool:
    """Return whether `directory` is absent or empty.

    The lock file and the temporary file of `first_file_name` are ignored: a command killed at startup leaves them.

    :param first_file_name: The name of the first file that the command writes to `directory` with `write_atomically`.
    """
    ignored_names = {LOCK_FILE_NAME, first_file_name + PARTIAL_SUFFIX}
    return not directory.exists() or (
        directory.is_dir() and {path.name for path in directory.iterdir()} <= ignored_names
    )


@contextmanager
def lock_directory(directory: Path, message_prefix: str) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it if the process dies.

    :param message_prefix: The start of the error message, which names the lock's holder. The directory's path follows.
    :raises InputError: If another process holds the lock.
    """
    try:
        with FileLock(directory / LOCK_FILE_NAME, blocking=False):
            yield
    except Timeout as error:
        raise InputError(f"{message_prefix} {directory}. Wait for it, or stop it first.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path` with `content`. After any failure it holds either the old or the new content."""
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        partial_path.write_bytes(content)
        sync_to_disk(partial_path)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    sync_to_disk(path.parent)


def append_bytes(path: Path, content: bytes) -> None:
    """Append `content` to the file at `path`. A failure can write part of it, but preserves the existing content."""
    with path.open("ab") as file:
        file.write(content)


def sync_to_disk(path: Path) -> None:
    """Block until the content of the file, or the entries of the directory, at `path` are on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a directory
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
