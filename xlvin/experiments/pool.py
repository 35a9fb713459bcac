"""Run jobs in parallel, and append each result to a log file as soon as its job ends."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from joblib import Parallel, cpu_count, delayed

from xlvin.experiments.processes import JobFailure, JobRunner, open_process_runner
from xlvin.experiments.result_log import ResultRow, append_row

TORCH_PRELOAD_MODULE = "xlvin.experiments.preload"  # the module to preload for jobs that create an optimizer


@dataclass(frozen=True)
class JobPool:
    """A pool that executes jobs in other processes. Only the calling process writes to the result log.

    :param runner: The function that executes one job in another process and blocks until the job ends.
    :param worker_count: The maximum number of concurrent jobs.
    """

    runner: JobRunner
    worker_count: int

    def run_job(self, function: Callable[[Any], Any], job: Any) -> Any:
        """Call `function(job)` in another process, and wait for it to end.

        :param function: A picklable function.
        :param job: Its picklable argument.
        :return: The function's return value, or a `JobFailure` if it raises, times out or its process dies.
        """
        return self.runner(pickle.dumps((function, job)))

    def run_and_log_jobs(
        self,
        function: Callable[[Any], ResultRow],
        jobs: Sequence[Any],
        log_path: Path,
        on_job_end: Callable[[Any, ResultRow | JobFailure], None],
    ) -> list[tuple[Any, JobFailure]]:
        """Call `function` on each job in parallel, and log the results in order of completion.

        :param function: A picklable function that returns the result row of one job.
        :param jobs: The picklable arguments of `function`.
        :param log_path: The JSON Lines file to which each successful job's row is appended.
        :param on_job_end: Called with each job and its row or `JobFailure`, after the row has been logged.
        :return: A `(job, failure)` pair for each failed job.
        """
        # Threads are sufficient, because each only blocks on the runner.
        parallel = Parallel(self.worker_count, backend="threading", batch_size=1, return_as="generator_unordered")
        outcomes = parallel(delayed(lambda job: (job, self.run_job(function, job)))(job) for job in jobs)
        failures = []
        try:
            for job, outcome in outcomes:
                if isinstance(outcome, JobFailure):
                    failures.append((job, outcome))
                else:
                    append_row(log_path, outcome)
                on_job_end(job, outcome)
        finally:
            # joblib warns about the jobs that are cancelled by an exception, such as Ctrl-C or a full disk.
            with warnings.catch_warnings(action="ignore"):
                outcomes.close()
        return failures


@contextmanager
def open_local_pool(
    worker_count: int | None, preload: Sequence[str] = (), timeout: float | None = None
) -> Iterator[JobPool]:
    """Yield a pool that executes each job in a new process on this machine.

    :param worker_count: The maximum number of concurrent jobs. None means the number of physical CPU cores.
    :param preload: The modules that the forkserver imports.
    :param timeout: Kill a job after this many seconds without a heartbeat. None disables the timeout.
    """
    with open_process_runner(preload, timeout) as runner:
        yield JobPool(runner, worker_count or cpu_count(only_physical_cores=True))
