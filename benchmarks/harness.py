"""Run benchmark jobs, store their results, and generate the tables of the docs from them.

A suite is a directory in this package whose `suite.py` assigns a `Suite` to `SUITE`. Its results file has one JSON
object per job: `{"group": group name, "job": keyword arguments, **measurements}`.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import count, product
from pathlib import Path
from typing import Any

from benchmarks.tables import Table, replace_tables
from xlvin.experiments.periodic_evaluation import warm_up_torch
from xlvin.experiments.pool import TORCH_PRELOAD_MODULE, open_local_pool
from xlvin.experiments.processes import JobFailure
from xlvin.experiments.result_log import read_rows
from xlvin.files import write_atomically

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs" / "benchmarks"
# Hyperparameters were tuned on seeds other than these.
FIVE_SEEDS = range(10, 15)
THREE_SEEDS = range(10, 13)
ONE_SEED = range(10, 11)
LEARNER_SEEDS = range(50, 53)  # for fitted planners other than the grid planner, whose tuning used lower seeds too

type Job = dict[str, Any]  # JSON-serializable keyword arguments of `Group.run_job`
type Measurements = dict[str, Any]  # the JSON-serializable return value of `Group.run_job`
type Row = dict[str, Any]  # one line of a results file


class BenchmarkError(Exception):
    """A suite or group name is unknown, a job failed, or the tables lack a result."""


@dataclass(frozen=True)
class Group:
    """Jobs that are selected together on the command line.

    :param run_job: A module-level function. It is called as `run_job(**job)` in a new single-threaded process.
    :param jobs: The keyword arguments of each call. The default is one call without arguments.
    """

    run_job: Callable[..., Measurements]
    jobs: Sequence[Job] = ({},)


@dataclass(frozen=True)
class Results:
    """The stored rows of a suite, in the order in which the suite declares their jobs."""

    rows: list[Row]

    def select_rows(self, *group_names: str, **job_fields: object) -> list[Row]:
        """Return the rows in `group_names` (default: all groups) whose job has the values in `job_fields`."""
        return [
            row
            for row in self.rows
            if (not group_names or row["group"] in group_names)
            and all(row["job"].get(name) == value for name, value in job_fields.items())
        ]

    def list_job_values(self, group_name: str, field_name: str) -> list[Any]:
        """Return the distinct values of the argument `field_name` among the jobs of the group `group_name`."""
        return list(dict.fromkeys(row["job"][field_name] for row in self.select_rows(group_name)))


@dataclass(frozen=True)
class Suite:
    """The declaration of a benchmark suite.

    :param groups: The groups of jobs, by their names on the command line.
    :param tables: The function that builds each table, by the name in its `<!-- table: NAME -->` marker on the page.
    :param results_path: The JSON Lines file that stores the results.
    :param page_path: The Markdown page that contains the tables.
    :param plots: The function that saves each plot to a given path, by file name. Plots are saved next to the page.
    :param unmeasured_groups: The groups that may lack results. A table of the same name is written only if the page
        has its marker, and other tables leave the cells of missing results empty.
    :param default_worker_count: The number of parallel jobs without `--workers`.
    """

    groups: Mapping[str, Group]
    tables: Mapping[str, Callable[[Results], Table]]
    results_path: Path
    page_path: Path
    plots: Mapping[str, Callable[[Results, Path], None]] = field(default_factory=dict)
    unmeasured_groups: Collection[str] = ()
    default_worker_count: int = 2


def make_job_grid(**values: Iterable[object]) -> list[Job]:
    """Return one job for each element of the Cartesian product of `values`, which maps argument names to values."""
    return [dict(zip(values, combination, strict=True)) for combination in product(*values.values())]


def list_suite_names() -> list[str]:
    """Return the names of the directories in this package that contain a `suite.py`."""
    return sorted(path.parent.name for path in Path(__file__).parent.glob("*/suite.py"))


def load_suite(name: str) -> Suite:
    """Import and return the suite called `name`. Raise `BenchmarkError` if there is none."""
    if name not in list_suite_names():
        raise BenchmarkError(f"SUITE must be one of {', '.join(list_suite_names())}, got {name!r}.")
    return import_module(f"benchmarks.{name}.suite").SUITE


def find_missing_jobs(suite: Suite, group_names: Collection[str]) -> list[tuple[str, Job]]:
    """Find the jobs that have no stored result.

    :param suite: The suite whose results file is read.
    :param group_names: The groups to search.
    :return: The group name and the arguments of each missing job.
    :raises BenchmarkError: If `suite` has no group with one of the names.
    """
    stored_rows = _read_rows_by_key(suite)
    return [(name, job) for name, job in _list_jobs(suite, group_names) if _make_key(name, job) not in stored_rows]


def run_missing_jobs(suite: Suite, group_names: Collection[str], worker_count: int) -> None:
    """Run the jobs that have no stored result, and append each result to the results file as its job finishes.

    Each job runs in a new process, so the peak memory of the process is that of the job.

    :param suite: The suite to run.
    :param group_names: The groups to run.
    :param worker_count: The number of parallel jobs.
    :raises BenchmarkError: If a group name is unknown or, after all jobs have finished, if any failed.
    """
    missing_jobs = find_missing_jobs(suite, group_names)
    print(f"Jobs to run: {len(missing_jobs)}", flush=True)
    if not missing_jobs:
        return
    finished_counter = count(1)

    def print_progress(named_job: tuple[str, Job], outcome: Row | JobFailure) -> None:
        status = f"failed: {outcome.traceback or outcome.reason}" if isinstance(outcome, JobFailure) else "finished"
        print(f"{next(finished_counter)}/{len(missing_jobs)}", *named_job, status, flush=True)

    job_functions = {name: suite.groups[name].run_job for name in group_names}
    preloaded_modules = [__name__, *(function.__module__ for function in job_functions.values()), TORCH_PRELOAD_MODULE]
    with open_local_pool(worker_count, preloaded_modules) as pool:
        failures = pool.run_and_log_jobs(
            partial(_run_job, job_functions), missing_jobs, suite.results_path, print_progress
        )
    if failures:
        raise BenchmarkError(
            f"{len(failures)} of {len(missing_jobs)} jobs failed, so the tables were not rewritten. "
            "To retry only the failed jobs, run the command again without --remeasure."
        )


def delete_results(suite: Suite, group_names: Collection[str]) -> None:
    """Remove the rows of `group_names` from the results file of `suite`. Raise `BenchmarkError` for an unknown name."""
    _validate_group_names(suite, group_names)
    kept_rows = [row for row in read_rows(suite.results_path) if row["group"] not in group_names]
    write_atomically(suite.results_path, "".join(f"{json.dumps(row)}\n" for row in kept_rows).encode())


def load_results(suite: Suite) -> Results:
    """Return the stored rows of `suite`. Raise `BenchmarkError` if a job outside `unmeasured_groups` has none."""
    if missing_jobs := find_missing_jobs(suite, set(suite.groups) - set(suite.unmeasured_groups)):
        incomplete_groups = ", ".join(dict.fromkeys(name for name, _ in missing_jobs))
        raise BenchmarkError(f"The tables need a result for every job. Run the incomplete groups: {incomplete_groups}.")
    stored_rows = _read_rows_by_key(suite)
    keys = (_make_key(name, job) for name, job in _list_jobs(suite, suite.groups))
    return Results([stored_rows[key] for key in keys if key in stored_rows])


def render_page(suite: Suite, results: Results) -> str:
    """Return the text of the page of `suite`, with its tables rebuilt from `results`."""
    page_text = suite.page_path.read_text(encoding="utf-8")
    tables = {
        name: build_table(results)
        for name, build_table in suite.tables.items()
        if name not in suite.unmeasured_groups or f"<!-- table: {name} -->" in page_text
    }
    return replace_tables(page_text, tables)


def write_page(suite: Suite) -> None:
    """Rewrite the tables and plots of `suite` from its stored results. Raise `BenchmarkError` if a job has none."""
    results = load_results(suite)
    suite.page_path.write_text(render_page(suite, results), encoding="utf-8")
    for file_name, save_plot in suite.plots.items():
        save_plot(results, suite.page_path.with_name(file_name))


def _validate_group_names(suite: Suite, group_names: Collection[str]) -> None:
    """Raise `BenchmarkError` unless every name in `group_names` is a group of `suite`."""
    for name in group_names:
        if name not in suite.groups:
            raise BenchmarkError(f"GROUP must be one of {', '.join(suite.groups)}, got {name!r}.")


def _list_jobs(suite: Suite, group_names: Collection[str]) -> list[tuple[str, Job]]:
    """Return the group name and the arguments of each job in `group_names`, in declaration order."""
    _validate_group_names(suite, group_names)
    return [(name, job) for name, group in suite.groups.items() if name in group_names for job in group.jobs]


def _make_key(group_name: str, job: Job) -> str:
    """Return a string that identifies a job, and is the same after a JSON round trip."""
    return json.dumps([group_name, job], sort_keys=True)


def _read_rows_by_key(suite: Suite) -> dict[str, Row]:
    """Return the rows of the results file, indexed by `_make_key`."""
    return {_make_key(row["group"], row["job"]): row for row in read_rows(suite.results_path)}


def _run_job(job_functions: Mapping[str, Callable[..., Measurements]], named_job: tuple[str, Job]) -> Row:
    """Run one job in the worker process and return its row. `job_functions` maps group names to `Group.run_job`."""
    group_name, job = named_job
    warm_up_torch()
    return {"group": group_name, "job": job, **job_functions[group_name](**job)}
