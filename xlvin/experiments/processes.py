"""Run each job in a separate process, so that an exception, a segfault or a hang affects only that job."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from xlvin.errors import XLVINError, format_exit_call

# Takes a pickled `(function, job)` pair, and returns `function(job)` or a `JobFailure`.
JobRunner = Callable[[bytes], Any]

EXIT_TIMEOUT_SECONDS = 10  # after a job has sent its result; an env's threads can prevent the process from exiting
POLL_INTERVAL_SECONDS = 0.5  # between reads of a job's heartbeat

# Unlike "spawn", "forkserver" imports torch only once. Unlike "fork", it is safe in a multithreaded parent.
_forkserver_context = multiprocessing.get_context("forkserver")
# `Process.start` polls all other child processes, and each exit code can be read only once, so threads must not race.
_process_lock = threading.Lock()
_heartbeat = ctypes.c_bool()  # in a job's process, shared memory that the parent process reads and clears


@dataclass(frozen=True)
class JobFailure:
    """The outcome of a job that returned no result.

    :param reason: The error message for the user.
    :param traceback: The formatted traceback, or an empty string if the job raised no exception.
    """

    reason: str
    traceback: str = ""


def send_heartbeat() -> None:
    """Restart the inactivity timeout of the job in this process. Outside a job, this has no effect."""
    _heartbeat.value = True


@contextmanager
def open_process_runner(preload: Sequence[str] = (), timeout: float | None = None) -> Iterator[JobRunner]:
    """Yield a runner that executes each job in a new process.

    Jobs that are still running exit when the `with` block ends or the calling process dies.

    :param preload: The modules that the forkserver imports.
    :param timeout: Kill a job after this many seconds without a call to `send_heartbeat`. None disables the timeout.
    """
    _forkserver_context.set_forkserver_preload(list(preload))
    # Only the parent process has the write end, so the jobs read end-of-file once the parent closes the pipe or dies.
    parent_pipe, parent_pipe_write_end = _forkserver_context.Pipe(duplex=False)
    with parent_pipe, parent_pipe_write_end:
        yield partial(_run_in_new_process, parent_pipe, timeout)


def _run_in_new_process(parent_pipe: Connection, timeout: float | None, pickled_call: bytes) -> Any:
    """Execute `pickled_call` in a child process, and return its result or a `JobFailure`."""
    receiver, sender = _forkserver_context.Pipe(duplex=False)
    with _process_lock:
        heartbeat = _forkserver_context.RawValue(ctypes.c_bool)
    process = _forkserver_context.Process(target=_execute_job, args=(pickled_call, sender, parent_pipe, heartbeat))
    outcomes = []  # at most one element; None cannot mean "no outcome", because a job may return it
    with receiver:
        with sender, _process_lock:
            process.start()
        if _wait_with_inactivity_timeout([receiver, process.sentinel], heartbeat, timeout):
            with suppress(EOFError, OSError):
                if receiver.poll():
                    outcomes.append(receiver.recv())
            wait([process.sentinel], EXIT_TIMEOUT_SECONDS)
        else:
            reason = f"Timed out: no env step, reset or gradient step finished in {timeout:g} seconds."
            outcomes.append(JobFailure(f"{reason} If the env is slow and not hung, increase --timeout."))
    with _process_lock:
        if process.pid and process.is_alive():
            _kill_process_tree(process.pid)
        process.join()
    return outcomes[0] if outcomes else JobFailure(_describe_exit_code(process.exitcode or 0))


def _wait_with_inactivity_timeout(handles: list[Any], heartbeat: ctypes.c_bool, timeout: float | None) -> bool:
    """Return True when one of `handles` is ready, or False after `timeout` seconds without a heartbeat."""
    idle_seconds = 0.0  # summed over polls, so that time spent suspended, as by Ctrl-Z, does not count
    while not wait(handles, POLL_INTERVAL_SECONDS):
        if heartbeat.value:
            heartbeat.value = False
            idle_seconds = 0.0
        elif timeout is not None and (idle_seconds := idle_seconds + POLL_INTERVAL_SECONDS) >= timeout:
            return False
    return True


def _kill_process_tree(pid: int) -> None:
    """Kill a process and, on Linux, its descendants, such as an env's simulator."""
    child_pids = []
    for status_path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # the process has exited
            if f"\nPPid:\t{pid}\n".encode() in status_path.read_bytes():
                child_pids.append(int(status_path.parent.name))
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
    for child_pid in child_pids:
        _kill_process_tree(child_pid)


def _describe_exit_code(exit_code: int) -> str:
    """Return the error message for a process that exited without a result. A negative code is a signal number."""
    if exit_code < 0:
        return f"The process was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})."
    return f"The process exited with status {exit_code} before it returned a result."


def _execute_job(pickled_call: bytes, sender: Connection, parent_pipe: Connection, heartbeat: ctypes.c_bool) -> None:
    """The entry point of a job's process: execute `pickled_call`, and send its result or a `JobFailure` to `sender`."""
    global _heartbeat
    _heartbeat = heartbeat
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C signals the whole process group; only the parent handles it
    threading.Thread(target=_exit_on_parent_exit, args=(parent_pipe,), daemon=True).start()
    try:
        function, job = pickle.loads(pickled_call)
        sender.send(function(job))
    except SystemExit as error:
        sender.send(JobFailure(format_exit_call(error), traceback.format_exc()))
    except Exception as error:  # the job runs the user's env, which can raise any exception
        reason = str(error) if isinstance(error, XLVINError) else f"{type(error).__name__}: {error}"
        sender.send(JobFailure(reason, traceback.format_exc()))


def _exit_on_parent_exit(parent_pipe: Connection) -> None:
    """Block until the write end of `parent_pipe` is closed, then terminate this process."""
    wait([parent_pipe])
    os._exit(1)
