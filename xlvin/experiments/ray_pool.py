"""A job pool on a running Ray cluster.

Ray's joblib backend is not used: it returns results only after all jobs end, so an interruption would lose them all.
"""

import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xlvin.errors import InputError, format_missing_extra
from xlvin.experiments.pool import JobPool
from xlvin.experiments.processes import JobFailure, open_process_runner

# In .gitignore syntax. Hidden files are excluded because they may contain secrets.
UPLOAD_EXCLUDE_PATTERNS = [".?*", "/runs", "venv", "__pycache__"]
CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def open_ray_pool(
    address: str, worker_count: int | None, preload: Sequence[str], upload_directory: Path | None, timeout: float | None
) -> Iterator[JobPool]:
    """Connect to a Ray cluster, and yield a pool that executes each job in a new process on one of its nodes.

    :param address: "auto" or the HOST:PORT of the cluster's head node.
    :param worker_count: The maximum number of concurrent jobs. None means the number of CPUs in the cluster.
    :param preload: The modules that the forkserver on each node imports.
    :param upload_directory: A directory to copy to the nodes as the jobs' working directory, or None to upload nothing.
    :param timeout: Kill a job after this many seconds without a heartbeat. The node enforces it, so time in Ray's queue
        does not count. None disables the timeout.
    :raises InputError: If Ray is not installed, `address` is malformed, or the connection fails.
    """
    host_and_port = None if address == "auto" else _parse_address(address)
    try:
        import ray
    except ImportError as error:
        raise InputError(format_missing_extra("--ray", "ray", "ray")) from error

    def run_remotely(pickled_call: bytes) -> Any:
        try:
            return ray.get(remote_function.remote(pickled_call, preload, timeout))
        except ray.exceptions.RayError as error:
            return JobFailure(f"The Ray task failed: {type(error).__name__}", str(error))

    runtime_env = (
        {} if upload_directory is None else {"working_dir": str(upload_directory), "excludes": UPLOAD_EXCLUDE_PATTERNS}
    )
    try:
        if host_and_port is not None:  # `ray.init` would retry an unreachable address for minutes
            socket.create_connection(host_and_port, CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
    except (OSError, ray.exceptions.RuntimeEnvSetupError) as error:
        raise InputError(f"Could not connect or upload to the Ray cluster at {address}: {error}") from error
    try:
        remote_function = ray.remote(num_cpus=1, max_retries=0)(_run_on_node)
        yield JobPool(run_remotely, worker_count or max(int(ray.cluster_resources().get("CPU", 0)), 1))
    finally:
        ray.shutdown()


def _parse_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT, and raise `InputError` for any other form: `ray.init("local")` would start a new cluster."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise InputError(f"--ray must be auto or the HOST:PORT of a running cluster, got {address!r}.")
    return host.strip("[]"), int(port)


def _run_on_node(pickled_call: bytes, preload: Sequence[str], timeout: float | None) -> Any:
    """The Ray task: execute `pickled_call` in a child process of the Ray worker."""
    with open_process_runner(preload, timeout) as runner:
        return runner(pickled_call)
