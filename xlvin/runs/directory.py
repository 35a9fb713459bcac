"""Read and write a run directory: the model archive, the run's settings and the episode log.

The model archive also stores the step and episode counters, so replacing that one file commits a checkpoint
atomically. Log rows beyond those counters were written after the checkpoint, and are ignored.
"""

import csv
import io
import json
import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.base_class import BaseAlgorithm

from xlvin.agents.algorithm import XLVIN
from xlvin.errors import InputError, XLVINError
from xlvin.files import write_atomically
from xlvin.migrations.runs import upgrade_run_settings
from xlvin.runs.safe_pickle import UntrustedCodeError, read_pickled_attributes
from xlvin.validation import validate_choice, validate_format_version, validate_int, validate_probability

RUN_FORMAT_VERSION = 2
MODEL_FILENAME = "model.zip"
SETTINGS_FILENAME = "settings.json"
EPISODES_FILENAME = "episodes.csv"
COUNTERS_FILENAME = "checkpoint.json"  # a member of the model archive, which SB3's `load` ignores
EPISODE_COLUMNS = ("step", "return", "length", "seconds")
ALGORITHMS: dict[str, type[XLVIN | PPO | A2C]] = {"xlvin": XLVIN, "ppo": PPO, "a2c": A2C}
MAX_ENVS = 1024
MAX_SEED = 2**32 - 1  # the limit of numpy's global generator


@dataclass(frozen=True)
class RunSettings:
    """The user's settings for a training run. The field names are the keys of `settings` in `settings.json`.

    :param env_id: A Gymnasium id, or `module:id` to import a module first.
    :param steps: The total number of env steps to train for, summed over all envs.
    :param seed: Seeds the model and the envs.
    :param algorithm: A key of `ALGORITHMS`.
    :param gamma: The discount factor.
    :param world_model: Whether to fit a world model to transitions. If False, PPO or A2C trains the planner end to end.
    :param envs: The number of envs in the `VecEnv`.
    :param env_kwargs: Passed to `gym.make`.
    :param policy_kwargs: Passed to `XLVINPolicy`.
    :raises InputError: If a value has the wrong type or is out of range.
    """

    env_id: str
    steps: int
    seed: int = 0
    algorithm: str = "xlvin"
    gamma: float = 0.99
    world_model: bool = True
    envs: int = 1
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    policy_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.env_id, str):
            raise InputError(f"env_id must be a Gymnasium id such as 'CartPole-v1', got {self.env_id!r}.")
        validate_int("steps", self.steps)
        validate_int("seed", self.seed, 0, MAX_SEED - MAX_ENVS)  # env i is seeded with seed + i
        validate_int("envs", self.envs, maximum=MAX_ENVS)
        validate_choice("algorithm", self.algorithm, ALGORITHMS)
        validate_probability("gamma", self.gamma)
        if self.algorithm == "xlvin" and not self.world_model:
            raise InputError(
                "--no-world-model cannot be used with --algorithm xlvin, which always fits a world model. "
                "To train end to end, pass --algorithm ppo."
            )


@dataclass(frozen=True)
class Run:
    """An immutable snapshot of a training run at one checkpoint.

    :param directory: The run directory.
    :param settings: The user's settings.
    :param steps_taken: The number of env steps at the checkpoint.
    :param episode_count: The number of training episodes completed at the checkpoint.
    :param metadata: The other entries of `settings.json`: `resolved` (the effective hyperparameters, including
        defaults), `versions` (of the libraries) and `tensorboard` (whether TensorBoard events are written).
    """

    directory: Path
    settings: RunSettings
    steps_taken: int = 0
    episode_count: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        """Whether the run has taken at least `settings.steps` env steps."""
        return self.steps_taken >= self.settings.steps

    @classmethod
    def open(cls, directory: Path) -> Run:
        """Read a run's settings and checkpoint counters, without loading the model or the episode log.

        :param directory: A directory that `xlvin train` wrote.
        :return: The run at its latest checkpoint.
        :raises InputError: If `settings.json` is missing, or a file is corrupt or has a newer format.
        """
        settings_path = directory / SETTINGS_FILENAME
        model_path = directory / MODEL_FILENAME
        if not settings_path.is_file():
            raise InputError(
                f"There is no run at {directory}: {settings_path} is missing. Create one with `xlvin train`."
            )
        with _report_read_errors(settings_path):
            settings_json, legacy_counters = upgrade_run_settings(json.loads(settings_path.read_bytes()))
            validate_format_version("The run", settings_json.pop("format"), RUN_FORMAT_VERSION)
            settings = RunSettings(**settings_json.pop("settings"))
            counters = (0, 0) if legacy_counters is None else _validate_counters(legacy_counters)
        if model_path.is_file():
            with _report_read_errors(model_path), ZipFile(model_path) as archive:
                # Format 1 stores the counters in settings.json. Counters in the archive take precedence, because a
                # resume that is killed after it writes the archive leaves settings.json in format 1.
                if legacy_counters is None or COUNTERS_FILENAME in archive.namelist():
                    counters = _validate_counters(json.loads(archive.read(COUNTERS_FILENAME)))
        return cls(directory, settings, *counters, metadata=settings_json)

    def write_settings(self) -> None:
        """Atomically write `settings` and `metadata` to `settings.json`."""
        settings_json = {"format": RUN_FORMAT_VERSION, "settings": asdict(self.settings), **self.metadata}
        write_atomically(self.directory / SETTINGS_FILENAME, (json.dumps(settings_json, indent=2) + "\n").encode())

    def save_model(self, model: BaseAlgorithm) -> None:
        """Commit a checkpoint by atomically replacing the model archive.

        :param model: The model to store with this snapshot's `steps_taken` and `episode_count`.
        :raises OSError: If the write fails. The previous checkpoint is then intact.
        """
        buffer = io.BytesIO()  # on a full disk, torch would raise its own exception instead of an OSError
        model.save(buffer)
        counters = {"steps_taken": self.steps_taken, "episodes": self.episode_count}
        with ZipFile(buffer, "a") as archive:
            archive.writestr(COUNTERS_FILENAME, json.dumps(counters))
        write_atomically(self.directory / MODEL_FILENAME, buffer.getvalue())

    def load_model(self, *, trust_code: bool = False, **overrides: Any) -> BaseAlgorithm:
        """Load the model of the latest checkpoint on the CPU.

        :param trust_code: Unpickle the model as SB3 does, which executes any code in it.
        :param overrides: Values that replace the model's stored attributes, such as `n_steps`.
        :return: The model, with no env.
        :raises InputError: If the archive is missing or corrupt, or if it needs `trust_code`.
        """
        path = self.directory / MODEL_FILENAME
        if not path.is_file():
            raise InputError(f"{path} is missing. It was moved, or the run stopped before its first checkpoint.")
        algorithm_class = ALGORITHMS[self.settings.algorithm]
        with _report_read_errors(path):
            buffer = io.BytesIO(path.read_bytes())  # read once, because a training process may replace the file
            with ZipFile(buffer) as archive:
                attributes = None if trust_code else read_pickled_attributes(archive.read("data"))
            return algorithm_class.load(buffer, device="cpu", custom_objects=attributes, **overrides)

    def check_env_module(self, trust_code: bool) -> None:
        """Check that creating the env cannot import a module from inside the run directory.

        An env id of the form `module:name` puts the working directory on `sys.path`.

        :param trust_code: Allow such an import.
        :raises UntrustedCodeError: If the env id names such a module and `trust_code` is False.
        """
        module_name, separator, _ = self.settings.env_id.partition(":")
        module_path = Path.cwd().joinpath(*module_name.split("."))
        enclosing_paths = (path.resolve() for path in (module_path, *module_path.parents))
        if separator and not trust_code and self.directory.resolve() in enclosing_paths:
            raise UntrustedCodeError(
                f"The env id {self.settings.env_id!r} imports a module from inside {self.directory}"
            )

    def read_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Read the learning curve up to the checkpoint.

        :return: The env step at which each training episode ended, and its return. Both have shape `[episode_count]`.
        :raises InputError: If the episode log is missing or corrupt.
        """
        end_steps, returns, _, _ = np.array(self.read_episode_rows(), float).reshape(-1, len(EPISODE_COLUMNS)).T
        return end_steps, returns

    def read_episode_rows(self) -> list[list[str]]:
        """Read and validate the episode log up to the checkpoint.

        :return: `episode_count` rows of unparsed cells, in the order of `EPISODE_COLUMNS`.
        :raises InputError: If the episode log is missing or corrupt.
        """
        if not self.steps_taken:  # the log is created after the checkpoint at step 0
            return []
        path = self.directory / EPISODES_FILENAME
        if not path.is_file():
            raise InputError(f"{path} is missing. Restore it to read the run's training episodes.")
        rows = []
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            reader = csv.reader(file)
            try:
                if tuple(next(reader, ())) != EPISODE_COLUMNS:
                    raise ValueError(f"the header must be {','.join(EPISODE_COLUMNS)}")
                for row in islice(filter(any, reader), self.episode_count):
                    step, episode_return, _, _ = map(float, row)
                    if not (0 < step <= self.steps_taken and math.isfinite(episode_return)):
                        raise ValueError(
                            f"step must be from 1 to {self.steps_taken:,} and return must be finite, "
                            f"got {step:g} and {episode_return:g}"
                        )
                    rows.append(row)
            except (ValueError, csv.Error) as error:
                raise InputError(f"{path} is truncated or corrupt at line {reader.line_num or 1}: {error}") from error
        if len(rows) != self.episode_count:
            raise InputError(f"{path} is truncated or corrupt: expected {self.episode_count} rows, got {len(rows)}.")
        return rows


def _validate_counters(counters: dict[str, Any]) -> tuple[int, int]:
    """Return the stored step count and episode count, which must be non-negative integers."""
    return validate_int("steps_taken", counters["steps_taken"], 0), validate_int("episodes", counters["episodes"], 0)


@contextmanager
def _report_read_errors(path: Path) -> Iterator[None]:
    """Re-raise any exception from the block as an `InputError` that cites `path`."""
    try:
        yield
    except XLVINError as error:
        raise InputError(f"{path}: {error}") from error
    except pickle.UnpicklingError as error:  # torch's message suggests `weights_only=False`, which SB3 does not offer
        raise InputError(f"{path} is corrupt, or its weight files contain objects other than tensors.") from error
    except Exception as error:  # a corrupt archive or pickle can raise any exception type
        raise InputError(f"{path} is truncated or corrupt: {type(error).__name__}: {error}") from error
