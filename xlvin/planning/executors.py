"""Create a planner's executor from its `executor` setting, or from the description in a saved model."""

from pathlib import Path
from typing import Any

import torch

from xlvin.errors import InputError
from xlvin.executor.network import Executor
from xlvin.executor.processor import ExactProcessor, Processor
from xlvin.executor.storage import load_executor
from xlvin.planning.settings import NAMED_EXECUTORS


def make_executor(name: str) -> Processor | None:
    """Return a frozen executor in torch's default dtype, or None for "none".

    :param name: One of `NAMED_EXECUTORS`, or the path of an executor file.
    :raises InputError: If `name` is neither, or if the file is not an executor of value iteration.
    """
    if name == "none":
        return None
    if name == "exact":
        return ExactProcessor(channels=2)
    if name == "random":  # a separate generator uses the algorithm's seed without advancing the global one
        return Executor(generator=torch.Generator().manual_seed(torch.initial_seed())).to(torch.get_default_dtype())
    if name == "pretrained":
        return load_executor().to(torch.get_default_dtype())
    if not Path(name).expanduser().is_file():
        raise InputError(f"executor is {name!r}, which is neither a file nor one of {', '.join(NAMED_EXECUTORS)}.")
    executor = load_executor(Path(name))
    executor.require_value_iteration("An agent")
    return executor.to(torch.get_default_dtype())


def describe_executor(executor: Processor | None) -> dict[str, Any]:
    """Return the architecture of `executor` as JSON-serializable input for `make_empty_executor`."""
    if executor is None:
        return {"kind": "none"}
    if isinstance(executor, ExactProcessor):
        return {"kind": "exact", "channels": executor.channels}
    return {"kind": "network", "channels": executor.channels, "width": executor.width}


def make_empty_executor(description: dict[str, Any]) -> Processor | None:
    """Return an untrained executor with the architecture in `description`, into which saved weights can be loaded."""
    if description["kind"] == "none":
        return None
    if description["kind"] == "exact":
        return ExactProcessor(description["channels"])
    return Executor(description["channels"], description["width"]).to(torch.get_default_dtype())
