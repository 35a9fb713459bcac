"""Save and load executors: message-passing networks that are trained to imitate a dynamic program."""

import warnings
from dataclasses import asdict
from os import PathLike, sep
from pathlib import Path

import torch

from xlvin.errors import InputError
from xlvin.executor.algorithms import ALGORITHMS
from xlvin.executor.network import Executor
from xlvin.executor.semirings import Coding
from xlvin.executor.weight_files import WeightFile
from xlvin.migrations.headers import upgrade_executor_header

EXECUTOR_FILE = WeightFile(
    key="xlvin_executor",
    kind="executor",
    hint=f"Create one with `xlvin pretrain --out EXECUTOR_FILE`. The built-in executors are {', '.join(ALGORITHMS)}.",
    format=2,
)
ARCHITECTURE_KEYS = ("channels", "width", "hidden", "biases")  # header keys that are arguments of `Executor`
# The path of each built-in algorithm's pre-trained weights.
BUILTIN_WEIGHT_PATHS = {name: Path(__file__).with_name("weights") / f"{name}.safetensors" for name in ALGORITHMS}


def save_executor(executor: Executor, path: str | PathLike[str]) -> None:
    """Write an executor's weights, architecture, pre-training recipe and relative error to a new safetensors file.

    :param executor: The executor to save.
    :param path: The file to create. A leading `~` is expanded.
    :raises InputError: If `executor` is not an `Executor`.
    :raises FileExistsError: If `path` exists.
    """
    if not isinstance(executor, Executor):
        raise InputError(
            f"executor must be an Executor, got a {type(executor).__name__}. Save other modules with torch.save."
        )
    # "recipe" holds the pre-training hyperparameters, and "coding" converts path values to the network's inputs.
    header = {name: getattr(executor, name) for name in (*ARCHITECTURE_KEYS, "recipe", "error")}
    EXECUTOR_FILE.write(path, {**header, "coding": asdict(executor.coding)}, executor.state_dict())


def load_executor(path: str | PathLike[str] | None = None) -> Executor:
    """Load a trained executor, and issue a `UserWarning` if its relative error is above 1e-6.

    :param path: The name of a built-in algorithm, or else a file path. The default is `value_iteration`.
    :return: The executor, with frozen float64 weights on the CPU.
    :raises InputError: If the file is missing, corrupt or of a newer format.
    """
    path = "value_iteration" if path is None else path
    if not isinstance(path, str | PathLike):
        raise InputError(
            f"path must be an algorithm name or a file path, got a {type(path).__name__}. To train an executor for "
            "an Algorithm, use xlvin.pretrain."
        )
    with EXECUTOR_FILE.read(BUILTIN_WEIGHT_PATHS.get(path, path) if isinstance(path, str) else path) as (
        stored_header,
        weights,
    ):
        header = upgrade_executor_header(stored_header)
        architecture = {name: header[name] for name in ARCHITECTURE_KEYS}
        # A separate generator initializes the weights, so that loading leaves the global random state unchanged.
        executor = Executor(**architecture, generator=torch.Generator(), coding=Coding(**header["coding"]))
        executor.load_state_dict(weights)
        executor.recipe = header["recipe"]
        executor.error = float(header["error"])
    if not all(weight.isfinite().all() for weight in executor.buffers()):
        raise InputError(f"{path} contains weights that are NaN or infinite. Pre-train the executor again.")
    if warning := executor.describe_approximation():
        # Attribute the warning to the first stack frame outside xlvin.
        warnings.warn(warning, skip_file_prefixes=(f"{Path(__file__).parents[1]}{sep}",))
    return executor
