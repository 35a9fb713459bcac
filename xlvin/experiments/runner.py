"""Start or resume a comparison: execute the runs that have no stored result, then write the report."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from xlvin.errors import InputError
from xlvin.experiments import jobs
from xlvin.experiments.agents import AGENTS
from xlvin.experiments.directory import (
    REPORT_FILENAME,
    RESULTS_FILENAME,
    RunKey,
    open_output_directory,
    read_finished_runs,
    validate_output_directory,
)
from xlvin.experiments.jobs import ComparisonSettings
from xlvin.experiments.pool import TORCH_PRELOAD_MODULE, JobPool, open_local_pool
from xlvin.experiments.processes import JobFailure
from xlvin.experiments.ray_pool import open_ray_pool
from xlvin.experiments.report import render_report
from xlvin.experiments.result_log import ResultRow
from xlvin.experiments.summary import ComparisonSummary, summarize_runs
from xlvin.files import write_atomically
from xlvin.validation import validate_choice, validate_int

# Takes the number of finished or failed runs, the total number of runs, and a status message about the latest run.
ProgressCallback = Callable[[int, int, str], None]

MAX_SEED_COUNT = 100
MAX_WORKER_COUNT = 1024


def run_comparison(
    settings: ComparisonSettings,
    output_directory: Path,
    *,
    seed_count: int,
    agent_names: Sequence[str] = (),
    target_return: float | None = None,
    worker_count: int | None = None,
    ray_address: str | None = None,
    timeout: float | None = None,
    on_progress: ProgressCallback = lambda *_: None,
) -> ComparisonSummary:
    """Train and evaluate each agent with each seed, and write the results and the report to `output_directory`.

    Runs that already have a result in the directory are not repeated. A failed run does not stop the others.

    :param settings: The settings that all runs share.
    :param output_directory: A new or empty directory, or that of a comparison with the same `settings`. It is created
        only after all arguments have been validated.
    :param seed_count: The number of runs per agent, with seeds from 0 to `seed_count - 1`.
    :param agent_names: Keys of `AGENTS`. If empty, all agents that support the env's action space are run.
    :param target_return: The report lists the env steps and seconds that each agent needs to reach this return. None
        selects the env's `reward_threshold`, or else a return near the best final one.
    :param worker_count: The maximum number of concurrent runs. None means one per CPU core.
    :param ray_address: "auto" or the HOST:PORT of a Ray cluster. None executes the runs on this machine.
    :param timeout: Kill a run after this many seconds without an env step, a reset or a gradient step. None disables
        the timeout.
    :param on_progress: Called once before the first run starts, and after each run finishes or fails.
    :return: The summary of the requested runs, including the failed ones.
    :raises InputError: If an argument is invalid, the env cannot be created or is unsupported, the Ray cluster is
        unreachable, or `output_directory` is locked or has other contents.
    """
    validate_int("seeds", seed_count, maximum=MAX_SEED_COUNT)
    for name in agent_names:
        validate_choice("agent", name, AGENTS)
    if worker_count is not None:
        validate_int("workers", worker_count, maximum=MAX_WORKER_COUNT)
    if target_return is not None and not math.isfinite(target_return):
        raise InputError(f"target must be a finite number, got {target_return}.")
    if timeout is not None and not timeout > 0:
        raise InputError(f"timeout must be a number of seconds > 0, or inf to disable it, got {timeout:g}.")
    validate_output_directory(output_directory, settings)
    with _open_pool(settings.env_id, worker_count, ray_address, timeout) as pool:
        env_properties = pool.run_job(jobs.probe_env, asdict(settings))
        if isinstance(env_properties, JobFailure):
            raise InputError(f"Cannot compare agents on {settings.env_id!r}. {env_properties.reason}")
        compatible_agents = env_properties["compatible_agents"]
        for name in agent_names:
            validate_choice("For this env's action space, agent", name, compatible_agents)
        selected_agents = [name for name in compatible_agents if name in (agent_names or AGENTS)]
        requested_keys = [(name, seed) for seed in range(seed_count) for name in selected_agents]
        with open_output_directory(output_directory, settings):
            failures = _execute_missing_runs(pool, settings, requested_keys, output_directory, on_progress)
            runs = [run for key, run in read_finished_runs(output_directory).items() if key in requested_keys]
            summary = summarize_runs(
                settings,
                runs,
                failures,
                target_return,
                env_properties["reward_threshold"],
                env_properties["has_time_limit"],
            )
            report_html = render_report(summary)
            write_atomically(output_directory / REPORT_FILENAME, report_html.encode(errors="backslashreplace"))
    return summary


def _open_pool(
    env_id: str, worker_count: int | None, ray_address: str | None, timeout: float | None
) -> AbstractContextManager[JobPool]:
    """Open a local pool or a Ray pool. Ray uploads the working directory if it contains the module in `env_id`."""
    preload = [jobs.__name__, TORCH_PRELOAD_MODULE]
    if ray_address is None:
        return open_local_pool(worker_count, preload, timeout)
    env_package = env_id.partition(":")[0].partition(".")[0]
    is_in_working_directory = ":" in env_id and PathFinder.find_spec(env_package, [str(Path.cwd())]) is not None
    upload_directory = Path.cwd() if is_in_working_directory else None
    return open_ray_pool(ray_address, worker_count, preload, upload_directory, timeout)


def _execute_missing_runs(
    pool: JobPool,
    settings: ComparisonSettings,
    requested_keys: list[RunKey],
    output_directory: Path,
    on_progress: ProgressCallback,
) -> dict[RunKey, JobFailure]:
    """Execute the requested runs that are not in the result log, append their results, and return the failures."""
    ended_keys = set(read_finished_runs(output_directory)) & set(requested_keys)
    pending_jobs = [
        {"settings": asdict(settings), "agent": name, "seed": seed}
        for name, seed in requested_keys
        if (name, seed) not in ended_keys
    ]

    def report_progress(job: dict[str, Any], outcome: ResultRow | JobFailure) -> None:
        ended_keys.add((job["agent"], job["seed"]))
        # A row's "checks" has one [steps, seconds, mean return] per evaluation.
        status = "failed" if isinstance(outcome, JobFailure) else f"return {outcome['checks'][-1][-1]:.4g}"
        on_progress(len(ended_keys), len(requested_keys), f"{job['agent']}, seed {job['seed']}: {status}")

    on_progress(len(ended_keys), len(requested_keys), "")
    results_path = output_directory / RESULTS_FILENAME
    failures = pool.run_and_log_jobs(jobs.train_and_evaluate, pending_jobs, results_path, report_progress)
    return {(job["agent"], job["seed"]): failure for job, failure in failures}
