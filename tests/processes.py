"""Run commands in child processes, with injected signals and write failures.

The children fork from a server that has already imported torch, so they start quickly.
"""

import multiprocessing
import os
import pkgutil
import resource
import signal
from itertools import count
from pathlib import Path

from xlvin.cli import main
from xlvin.planning import learner

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(["xlvin.cli", "xlvin.runs.training", "torch._dynamo", "rich.progress"])
CHILD_TIMEOUT_SECONDS = 120
TEST_FIT_GRADIENT_STEPS = 1  # replaces `learner.MAX_FIT_GRADIENT_STEPS`, for speed


def run_in_child_process(function, *arguments):
    """Call `function(*arguments)` in a child process.

    Return its exit code, which is -N if signal N killed it, and its combined standard output and standard error.
    """
    reader, writer = FORKSERVER_CONTEXT.Pipe(duplex=False)
    process = FORKSERVER_CONTEXT.Process(target=_call_with_redirected_output, args=(writer, function, arguments))
    process.start()
    writer.close()
    try:
        with reader, open(reader.fileno(), closefd=False) as pipe:
            output = pipe.read()
        process.join()
    finally:
        process.kill()
    return process.exitcode, output


def _call_with_redirected_output(writer, function, arguments):
    signal.alarm(CHILD_TIMEOUT_SECONDS)
    for descriptor in (1, 2):
        os.dup2(writer.fileno(), descriptor)
    function(*arguments)


def run_command(command, *faults):
    """Run the `xlvin` command line `command` with short world-model fits.

    Each fault is a tuple `(function, *arguments)`, which is called before the command. The function is one of
    `send_signals_on_call`, `kill_during_checkpoint` and `limit_file_size`.
    """
    learner.MAX_FIT_GRADIENT_STEPS = TEST_FIT_GRADIENT_STEPS
    for install_fault, *arguments in faults:
        install_fault(*arguments)
    main([*command.split(), "--no-progress"])


def send_signals_on_call(signal_numbers, function_path, call_number):
    """Patch the function at the dotted `function_path` to signal this process on call `call_number` (1-based)."""
    owner_path, _, function_name = function_path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    original_function = getattr(owner, function_name)
    call_counter = count(1)

    def signal_and_call(*args, **kwargs):
        if next(call_counter) == call_number:
            for signal_number in signal_numbers:
                os.kill(os.getpid(), signal_number)
        return original_function(*args, **kwargs)

    setattr(owner, function_name, signal_and_call)


def kill_during_checkpoint(checkpoint_number):
    """Send SIGKILL to this process once half of checkpoint `checkpoint_number` (1-based) has been written."""
    original_write_bytes = Path.write_bytes
    checkpoint_counter = count(1)

    def write_bytes_or_kill(path, content):
        if path.name.startswith("model") and next(checkpoint_counter) == checkpoint_number:
            original_write_bytes(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return original_write_bytes(path, content)

    Path.write_bytes = write_bytes_or_kill


def limit_file_size(max_bytes):
    """Simulate a full disk: a write that would extend a file beyond `max_bytes` fails."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
