"""The output directory of a comparison, which contains its settings, its result log and its report."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from xlvin.errors import InputError
from xlvin.experiments.jobs import ComparisonSettings
from xlvin.experiments.result_log import ResultRow, read_rows
from xlvin.files import is_directory_unused, lock_directory, write_atomically
from xlvin.validation import validate_format_version

FORMAT_VERSION = 1
SETTINGS_FILENAME = "comparison.json"
RESULTS_FILENAME = "results.jsonl"
REPORT_FILENAME = "report.html"

RunKey = tuple[str, int]  # the agent name and the seed


def validate_output_directory(directory: Path, settings: ComparisonSettings) -> None:
    """Check that `directory` is missing, is empty, or contains a comparison with the same settings.

    :param directory: The output directory.
    :param settings: The settings of the comparison to start or resume.
    :raises InputError: If `directory` contains unrelated files, or a comparison.json that is corrupt, has an
        unsupported format version or has different settings.
    """
    settings_path = directory / SETTINGS_FILENAME
    if not settings_path.is_file():
        if not is_directory_unused(directory, SETTINGS_FILENAME):
            raise InputError(f"{directory} already exists and is not a comparison directory. Choose another --out.")
        return
    try:
        document = json.loads(settings_path.read_bytes())
        validate_format_version(str(settings_path), document["format"], FORMAT_VERSION)
        stored_settings = {"max_episode_steps": None} | document["settings"]  # this key is optional
        differences = []
        for name, value in asdict(settings).items():
            stored_json = json.dumps(stored_settings[name], sort_keys=True)
            requested_json = json.dumps(value, sort_keys=True)
            if stored_json != requested_json:
                differences.append(f"{name} is {stored_json}, not {requested_json}")
    except InputError:  # a subclass of ValueError, which the next clause would catch
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{settings_path} is truncated or corrupt: {type(error).__name__}: {error}") from error
    if differences:
        raise InputError(
            f"{directory} contains a comparison with different settings: its {' and '.join(differences)}. "
            "Use the same settings to resume it, or choose another --out."
        )


@contextmanager
def open_output_directory(directory: Path, settings: ComparisonSettings) -> Iterator[None]:
    """Lock `directory` for the duration of the `with` block. Create it and its comparison.json if they are missing.

    :param directory: The output directory.
    :param settings: The settings of the comparison to start or resume.
    :raises InputError: If another process holds the lock, or `validate_output_directory` rejects the directory.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory, "Another `xlvin compare` is running in"):
        validate_output_directory(directory, settings)
        if not (directory / SETTINGS_FILENAME).exists():
            settings_json = json.dumps({"format": FORMAT_VERSION, "settings": asdict(settings)}, indent=2)
            write_atomically(directory / SETTINGS_FILENAME, f"{settings_json}\n".encode())
        yield


def read_finished_runs(directory: Path) -> dict[RunKey, ResultRow]:
    """Read and validate a comparison's results.jsonl.

    :param directory: The output directory.
    :return: The row of each finished run, keyed by agent name and seed. `train_and_evaluate` documents a row's keys.
    :raises InputError: If a row is malformed.
    """
    results_path = directory / RESULTS_FILENAME
    runs = {}
    for row_number, row in enumerate(read_rows(results_path), 1):
        try:
            evaluations = np.array(row["checks"], float)  # one [steps, seconds, mean return] per evaluation
            if evaluations.shape[1:] != (3,) or not np.isfinite(evaluations).all():
                raise ValueError('"checks" must be a list of finite [steps, seconds, return] triples')
            if not isinstance(row["versions"], str):
                raise ValueError('"versions" must be a string')
            # Per evaluation, "cut_short" is the number of truncated episodes, and "fallback" is the mean return and
            # that number under the fallback step limit. Both keys are optional.
            for key, entry_shape in (("cut_short", ()), ("fallback", (2,))):
                if key in row and np.array(row[key], float).shape != (len(evaluations), *entry_shape):
                    raise ValueError(f'"{key}" must have one entry per evaluation')
            runs[row["agent"], row["seed"]] = row
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{results_path} is corrupt at row {row_number}: {type(error).__name__}: {error}"
            ) from error
    return runs
