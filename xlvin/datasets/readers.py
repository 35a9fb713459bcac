"""Read the transitions of a CSV, TSV, Parquet or NPZ file, or of a Minari dataset."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gymnasium import spaces

from xlvin.datasets.columns import LogColumns
from xlvin.datasets.episodes import build_transitions
from xlvin.datasets.minari_datasets import open_dataset, read_dataset
from xlvin.datasets.npz_table import NpzTable
from xlvin.datasets.space_inference import infer_action_space, infer_observation_space
from xlvin.datasets.step_log import StepLog
from xlvin.datasets.table import Table
from xlvin.datasets.transitions import TransitionArrays
from xlvin.errors import InputError, format_missing_extra
from xlvin.validation import parse_path

__all__ = ["LogColumns", "infer_spaces", "read_transitions"]

CONVENTIONAL_COLUMNS = LogColumns()


def read_transitions(
    path: Any, observation_space: spaces.Space, action_space: spaces.Space, columns: LogColumns = CONVENTIONAL_COLUMNS
) -> TransitionArrays:
    """Return the validated transitions of a log, one episode after another.

    :param path: A CSV, TSV, Parquet or NPZ file, or a Minari dataset: a directory, a local id or a `MinariDataset`.
    :param observation_space: The space whose dtypes and shapes the observations are converted to.
    :param action_space: The space that contains the actions.
    :param columns: The names of the columns, or NPZ arrays, that are not conventional.
    :raises InputError: If the log is unreadable, ambiguous or invalid. The message names the position in the file.
    """
    with _translate_os_errors(path):
        source = _open_source(path, columns)
        if not isinstance(source, Table):
            return read_dataset(source, observation_space, action_space)
        keys = tuple(observation_space.keys()) if isinstance(observation_space, spaces.Dict) else ()
        return build_transitions(StepLog(source, columns, keys), observation_space, action_space)


def infer_spaces(
    path: Any,
    columns: LogColumns = CONVENTIONAL_COLUMNS,
    action_low: Any = None,
    action_high: Any = None,
    action_count: int | None = None,
) -> tuple[spaces.Space, spaces.Space]:
    """Return an observation space and an action space for a log. A Minari dataset has its own.

    Observations get an unbounded Box: float32, or float64 if float32 would lose the variation of a feature.

    :param path: As in `read_transitions`.
    :param columns: As in `read_transitions`.
    :param action_low: The lower bound of Box actions, as one number or one per dimension. Default: the logged minimum.
    :param action_high: The upper bound. Default: the logged maximum.
    :param action_count: The number of actions. If it is given, the action space is Discrete.
    :raises InputError: If the log is unreadable or ambiguous, or the action arguments are invalid.
    """
    with _translate_os_errors(path):
        source = _open_source(path, columns)
        if not isinstance(source, Table):
            if any(argument is not None for argument in (action_low, action_high, action_count)):
                raise InputError("A Minari dataset has an action space. Omit action_low, action_high and action_count.")
            return source.observation_space, source.action_space
        log = StepLog(source, columns)
    action_space = infer_action_space(log.get_values("actions"), action_low, action_high, action_count)
    return infer_observation_space(log.get_values("observations")), action_space


@contextmanager
def _translate_os_errors(path: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _open_source(source: Any, columns: LogColumns) -> Any:
    """Return `source` as a `Table` or a `MinariDataset`."""
    if isinstance(source, str | os.PathLike):
        path = parse_path(source)
        is_dataset_id = not path.exists() and re.search(r"-v\d+$", path.name)
        if not (is_dataset_id or path.is_dir()):
            return _open_table(path)
        if path.is_dir() and not any((directory / "metadata.json").exists() for directory in (path, path / "data")):
            raise InputError(f"{path} is a directory, but not a Minari dataset. Pass the path of one log file.")
        source = open_dataset(path)
    if not hasattr(source, "iterate_episodes"):
        raise InputError(f"path must be a path, a Minari dataset id or a MinariDataset, got {type(source).__name__}.")
    if columns != CONVENTIONAL_COLUMNS:
        raise InputError("A Minari dataset has no columns. Omit the column names.")
    return source


def _open_table(path: Path) -> Table:
    suffix = path.suffix.lower()
    path.stat()  # reports a missing file before a missing extra
    if suffix == ".npz":
        return NpzTable(path)
    if suffix not in (".csv", ".tsv", ".txt", ".parquet", ".pq"):
        raise InputError(f"{path} must have the suffix .csv, .tsv, .txt, .parquet, .pq or .npz, got {suffix!r}.")
    try:
        from xlvin.datasets.csv_table import CsvTable
        from xlvin.datasets.parquet_table import ParquetTable
    except ImportError as error:
        raise InputError(format_missing_extra(f"Reading a {suffix} file", error.name or "pandas", "logs")) from error
    return ParquetTable(path) if suffix in (".parquet", ".pq") else CsvTable(path)
