"""Write a run's episode log, CSV metrics and TensorBoard events.

When a run is resumed, the entries written after its latest checkpoint are deleted, and new entries are appended.

These classes replace SB3's writers. SB3's CSV writer empties the file on opening and rewrites it non-atomically for
each new column, and its TensorBoard writer raises a disk-full error in a background thread, where it cannot be caught.
"""

import csv
import io
import os
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, filter_excluded_keys
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from xlvin.errors import InputError
from xlvin.files import append_bytes, write_atomically
from xlvin.runs.directory import EPISODE_COLUMNS, EPISODES_FILENAME, Run

METRICS_FILENAME = "progress.csv"
TENSORBOARD_DIRECTORY_NAME = "tensorboard"
EVENT_FILE_PREFIX = "events.out.tfevents."
STEP_COLUMN = "time/total_timesteps"
RECORD_OVERHEAD_BYTES = 16  # each TFRecord has a length field and two checksums
RETURN_WINDOW_EPISODES = 10


class EpisodeLogCallback(BaseCallback):
    """Append a row to `episodes.csv` at the end of each episode.

    :param run: The run at its latest checkpoint. Rows written after that checkpoint are deleted.
    :raises InputError: If the existing log is corrupt.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.path = run.directory / EPISODES_FILENAME
        rows = run.read_episode_rows()
        write_atomically(self.path, _encode_csv([EPISODE_COLUMNS, *rows]))
        self.episode_count = len(rows)
        returns = (float(episode_return) for _, episode_return, _, _ in rows)
        self._recent_returns = deque(returns, maxlen=RETURN_WINDOW_EPISODES)
        logged_seconds = float(rows[-1][EPISODE_COLUMNS.index("seconds")]) if rows else 0
        self._start_time = time.monotonic() - logged_seconds  # so that `seconds` continues after a resume

    @property
    def recent_mean_return(self) -> float | None:
        """The mean return of the last `RETURN_WINDOW_EPISODES` episodes, or None if no episode has ended."""
        return sum(self._recent_returns) / len(self._recent_returns) if self._recent_returns else None

    def _on_step(self) -> bool:
        for done, info in zip(self.locals["dones"], self.locals["infos"], strict=True):
            if done:
                episode = info["episode"]
                elapsed_seconds = round(time.monotonic() - self._start_time, 3)
                row = (self.num_timesteps, episode["r"], episode["l"], elapsed_seconds)
                append_bytes(self.path, _encode_csv([row]))
                self.episode_count += 1
                self._recent_returns.append(episode["r"])
        return True


class CSVMetricsWriter(KVWriter):
    """Write the metrics of SB3's logger to `progress.csv`, with one column per metric.

    :param run: The run at its latest checkpoint. Rows written after that checkpoint are deleted.
    :raises InputError: If the existing file is corrupt.
    """

    def __init__(self, run: Run) -> None:
        self.path = run.directory / METRICS_FILENAME
        self._columns = [STEP_COLUMN]
        try:
            rows = self._read_rows() if self.path.exists() else []
            self._rewrite_file([row for row in rows if int(row.get(STEP_COLUMN) or 0) <= run.steps_taken])
        except (ValueError, csv.Error) as error:
            raise InputError(f"{self.path} is corrupt: {error}. Repair or remove it.") from error

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        row = {**filter_excluded_keys(key_values, key_excluded, "csv"), STEP_COLUMN: step}
        if row.keys() - self._columns:
            self._rewrite_file([*self._read_rows(), row])
        else:
            append_bytes(self.path, _encode_csv([map(row.get, self._columns)]))

    def _read_rows(self) -> list[dict[str, Any]]:
        """Parse the file, and drop the last row if it has too few cells and no trailing newline.

        A row whose write was interrupted inside its last cell looks complete, and is kept. Any other malformed content
        raises `ValueError`, because `_rewrite_file` would otherwise discard it.
        """
        text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        header, *rows = [row for row in csv.reader(text.splitlines()) if any(row)] or [[STEP_COLUMN]]
        if rows and not text.endswith("\n") and len(rows[-1]) < len(header):
            rows.pop()
        has_valid_header = STEP_COLUMN in header and len(set(header)) == len(header)
        if not has_valid_header or any(len(row) != len(header) for row in rows):
            raise ValueError(
                f"expected a header of unique column names that includes {STEP_COLUMN}, "
                "and one comma-separated cell per column in every row"
            )
        return [dict(zip(header, row, strict=True)) for row in rows]

    def _rewrite_file(self, rows: list[dict[str, Any]]) -> None:
        columns = list(dict.fromkeys([STEP_COLUMN, *(name for row in rows for name in row)]))
        write_atomically(self.path, _encode_csv([columns, *(map(row.get, columns) for row in rows)]))
        self._columns = columns


class TensorBoardMetricsWriter(KVWriter):
    """Write the metrics of SB3's logger to a new TensorBoard event file, synchronously.

    :param run: The run at the checkpoint from which training starts.
    """

    def __init__(self, run: Run) -> None:
        directory = run.directory / TENSORBOARD_DIRECTORY_NAME
        directory.mkdir(exist_ok=True)
        # TensorBoard reads event files in lexicographic order, so the numbers are zero-padded.
        self.path = directory / f"{EVENT_FILE_PREFIX}{time.time():010.0f}.{run.steps_taken:012}"
        self._append_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in filter_excluded_keys(key_values, key_excluded, "tensorboard").items():
            event.summary.value.add(tag=name, simple_value=float(value))
        self._append_event(event)

    def _append_event(self, event: Event) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def truncate_event_files(run: Run) -> None:
    """Delete the TensorBoard events that were written after the checkpoint of `run`."""
    for path in _list_event_files(run.directory):
        records = RawEventFileLoader(str(path)).Load()  # stops at a partially written record
        retained_records = (record for record in records if Event.FromString(record).step <= run.steps_taken)
        os.truncate(path, sum(len(record) + RECORD_OVERHEAD_BYTES for record in retained_records))


def list_log_files(run_directory: Path) -> list[Path]:
    """Return the paths of the episode log, the CSV metrics and all TensorBoard event files in `run_directory`."""
    return [run_directory / EPISODES_FILENAME, run_directory / METRICS_FILENAME, *_list_event_files(run_directory)]


def _list_event_files(run_directory: Path) -> list[Path]:
    return list((run_directory / TENSORBOARD_DIRECTORY_NAME).glob(f"{EVENT_FILE_PREFIX}*"))


def _encode_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue().encode()
