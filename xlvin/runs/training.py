"""Start a training run in a new directory, or resume one from its checkpoint."""

import errno
import platform
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger

from xlvin.errors import InputError, XLVINError
from xlvin.files import is_directory_unused, lock_directory
from xlvin.runs.builders import (
    collect_hyperparameters,
    create_model,
    load_model_for_resume,
    make_world_model_callbacks,
    open_training_env,
)
from xlvin.runs.checkpoints import CheckpointConfig, RunCheckpointCallback, StopRequestedError
from xlvin.runs.directory import EPISODES_FILENAME, MODEL_FILENAME, SETTINGS_FILENAME, Run, RunSettings
from xlvin.runs.logs import (
    TENSORBOARD_DIRECTORY_NAME,
    CSVMetricsWriter,
    EpisodeLogCallback,
    TensorBoardMetricsWriter,
    truncate_event_files,
)
from xlvin.runs.watchdog import EnvWatchdog
from xlvin.version import __version__

LOG_INTERVALS = {"xlvin": 1, "ppo": 1, "a2c": 100}  # SB3's `log_interval`: episodes for XLVIN, rollouts for the others
DEFAULT_CHECKPOINT_CONFIG = CheckpointConfig()


def start_run(
    settings: RunSettings,
    directory: Path,
    checkpoint_config: CheckpointConfig = DEFAULT_CHECKPOINT_CONFIG,
    *,
    tensorboard: bool = True,
) -> Run:
    """Train a new model, and write its checkpoints and logs to a run directory.

    :param settings: The run's settings.
    :param directory: A new or empty directory. It is created only after the env and the model have been built.
    :param checkpoint_config: The checkpoint interval, and hooks to monitor and stop the run.
    :param tensorboard: Whether to write TensorBoard events.
    :return: The run at its last checkpoint, which is unfinished after a stop request.
    :raises InputError: If `directory` is in use, or the env or the model cannot be built from `settings`.
    :raises XLVINError: If the disk is full.
    """
    _check_directory_unused(directory)
    watchdog = EnvWatchdog(checkpoint_config.get_termination_signal)
    with open_training_env(settings, watchdog) as env:
        model = create_model(settings, env)
        library_versions = {name: version(name) for name in ("stable-baselines3", "gymnasium", "torch", "numpy")}
        metadata = {
            "resolved": collect_hyperparameters(settings, model),
            "versions": {"xlvin": __version__, "python": platform.python_version(), **library_versions},
            "tensorboard": tensorboard,
        }
        run = Run(directory, settings, metadata=metadata)
        directory.mkdir(parents=True, exist_ok=True)
        with _lock_run_directory(directory):
            _check_directory_unused(directory)  # another process may have written a run since the first check
            run.write_settings()
            run.save_model(model)
            return _train_model(run, model, checkpoint_config, watchdog)


def resume_run(
    directory: Path,
    steps: int | None = None,
    checkpoint_config: CheckpointConfig = DEFAULT_CHECKPOINT_CONFIG,
    *,
    tensorboard: bool | None = None,
    trust_code: bool = False,
) -> Run:
    """Continue training from a run's latest checkpoint. A run that has already taken `steps` is not modified.

    :param directory: The run directory.
    :param steps: A new total number of env steps, at least the stored one. By default, the stored one.
    :param checkpoint_config: The checkpoint interval, and hooks to monitor and stop the run.
    :param tensorboard: Whether to write TensorBoard events. By default, the run's stored choice.
    :param trust_code: Allow the run directory's code to execute. See `Run.load_model` and `Run.check_env_module`.
    :return: The run at its last checkpoint, which is unfinished after a stop request.
    :raises InputError: If the run is missing, corrupt or locked, or `steps` is below the stored total.
    :raises XLVINError: If the disk is full.
    """
    Run.open(directory)  # validate before locking, so that no lock file is created in an unrelated directory
    with _lock_run_directory(directory):
        run = Run.open(directory)
        if steps is not None and steps < run.settings.steps:
            raise InputError(f"steps must be >= {run.settings.steps:,}, the run's stored total, got {steps:,}.")
        if tensorboard is None:
            tensorboard = run.metadata.get("tensorboard", (directory / TENSORBOARD_DIRECTORY_NAME).is_dir())
        settings = replace(run.settings, steps=steps or run.settings.steps)
        run = replace(run, settings=settings, metadata=run.metadata | {"tensorboard": tensorboard})
        if run.is_finished:
            return run
        model_path = directory / MODEL_FILENAME
        if (directory / EPISODES_FILENAME).exists() and not model_path.exists():
            raise InputError(f"{model_path} is missing. Restore it to resume the run.")
        run.read_episode_rows()  # reject a corrupt log before any file is written
        run.check_env_module(trust_code)
        watchdog = EnvWatchdog(checkpoint_config.get_termination_signal)
        with open_training_env(settings, watchdog) as env:
            model = load_model_for_resume(run, env, trust_code) if run.steps_taken else create_model(settings, env)
            run.save_model(model)  # first, because a format 1 settings.json holds the only copy of the step count
            run.write_settings()
            return _train_model(run, model, checkpoint_config, watchdog)


def format_resume_command(directory: Path) -> str:
    """Return the shell command that resumes the run in `directory`."""
    return f"xlvin train --resume {shlex.quote(str(directory))}"


def _train_model(run: Run, model: BaseAlgorithm, checkpoint_config: CheckpointConfig, watchdog: EnvWatchdog) -> Run:
    """Call `model.learn` for the remaining steps of `run`, with logs and checkpoints. Return the last checkpoint."""
    settings = run.settings
    episode_log = EpisodeLogCallback(run)
    truncate_event_files(run)  # even with TensorBoard disabled, since it may have been enabled before the resume
    writers: list[KVWriter] = [CSVMetricsWriter(run)]
    if run.metadata["tensorboard"]:
        writers.append(TensorBoardMetricsWriter(run))
    model.set_logger(Logger(str(run.directory), writers))
    checkpoint_callback = RunCheckpointCallback(run, episode_log, checkpoint_config)

    def save_and_describe_checkpoint() -> str:
        checkpoint_callback.save_on_error()
        saved_run = checkpoint_callback.saved_run
        advice = "" if saved_run.is_finished else f" Resume with: {format_resume_command(run.directory)}"
        return f"The run is saved at step {saved_run.steps_taken:,}.{advice}"

    watchdog.save_run = save_and_describe_checkpoint
    try:
        model.learn(
            settings.steps - run.steps_taken,
            [episode_log, *make_world_model_callbacks(settings), checkpoint_callback],
            LOG_INTERVALS[settings.algorithm],
            reset_num_timesteps=False,
        )
    except StopRequestedError:
        pass
    except BaseException as error:
        # Do not save after a KeyboardInterrupt outside an env call, which can leave a transition partially stored.
        if isinstance(error, Exception) or error is watchdog.env_error:
            error.add_note(save_and_describe_checkpoint())
        raise
    else:
        checkpoint_callback.save_final_checkpoint()
    return checkpoint_callback.saved_run


def _check_directory_unused(directory: Path) -> None:
    if not is_directory_unused(directory, SETTINGS_FILENAME):
        remedy = "Add --resume to continue it, or choose" if (directory / SETTINGS_FILENAME).is_file() else "Choose"
        raise InputError(f"{directory} already exists, and a run is never overwritten. {remedy} another --out.")


@contextmanager
def _lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, and convert a disk-full `OSError` from the block to an `XLVINError`."""
    try:
        with lock_directory(directory, "Another process is training into"):
            yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        is_resumable = (directory / SETTINGS_FILENAME).is_file()
        remedy = f"run: {format_resume_command(directory)}" if is_resumable else "repeat the command."
        raise XLVINError(f"Could not write to {directory}: {error.strerror}. Free disk space, then {remedy}") from error
