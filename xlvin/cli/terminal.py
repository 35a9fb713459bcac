"""Argument types, help texts, directory names and progress bars that the commands share."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from xlvin.validation import parse_path

GRAPH_HELP = (
    "The planning graph: tree (a search tree over actions) or grid (value iteration over the cells of a 2-D map). "
    "[default: grid for channels-first float images within [0, 1] and discrete actions, otherwise tree]"
)
HISTORY_LENGTH_HELP = (
    "The number of earlier observations and actions that the policy also receives, for a system with delays or "
    "unobserved state."
)


RunDirectoryArgument = Annotated[
    Path, Argument(parser=parse_path, metavar="DIR", help="A run directory that `xlvin train` wrote.")
]
EnvKwargOverrideOption = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="Add or override one of the run's keyword arguments for gym.make. Repeatable."),
]
TrustCodeOption = Annotated[
    bool,
    Option("--trust-code", help="Allow code in the run directory to execute. A model with custom classes needs this."),
]


def make_directory_name(env_id: str) -> str:
    """Return `env_id` with `_` in place of every character other than a letter, a digit or `-`."""
    return re.sub(r"[^\w-]", "_", env_id)


def split_list(text: str | None) -> list[str] | None:
    """Split the value of a comma-separated option. Double quotes protect a comma, and "" gives an empty list."""
    return None if text is None else [item.strip() for item in next(csv.reader([text], skipinitialspace=True))]


def set_single_thread() -> None:
    """Limit torch to one thread, for reproducibility. The networks are too small to benefit from multithreading."""
    import torch

    torch.set_num_threads(1)


@contextmanager
def open_progress_bars(enabled: bool) -> Iterator[Callable[[str, int, int, str], None]]:
    """Yield `update_bar(title, completed, total, status_text)`, which shows one bar per title on standard error.

    :param enabled: If False, `update_bar` is a no-op and no bar is shown.
    """
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[status_text]}"),
    )
    display = progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False)
    task_ids: dict[str, progress.TaskID] = {}

    def update_bar(title: str, completed: int, total: int, status_text: str) -> None:
        if not enabled:
            return
        if title not in task_ids:
            display.start()  # deferred to the first update, so that invalid input prints only its error line
            task_ids[title] = display.add_task(title, status_text=status_text)
        display.update(task_ids[title], completed=completed, total=total, status_text=status_text)

    try:
        yield update_bar
    finally:
        if task_ids:
            display.stop()
