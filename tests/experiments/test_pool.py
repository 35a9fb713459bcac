"""Tests of the local job pool and the result log."""

import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import fault_injection
import pytest

from benchmarks.__main__ import main as run_benchmark_command
from benchmarks.harness import Group, Suite, make_job_grid
from xlvin.errors import InputError
from xlvin.experiments import jobs
from xlvin.experiments.pool import TORCH_PRELOAD_MODULE, open_local_pool
from xlvin.experiments.result_log import append_row, read_rows

# The modules that `xlvin compare` preloads. A process has one forkserver, so later tests inherit the first pool's list.
PRELOAD_MODULES = [jobs.__name__, TORCH_PRELOAD_MODULE]
# Runs one job that returns immediately, and one that blocks with the FIFO in argv[1] open. Prints each job that ends.
PARENT_SCRIPT = """
import pathlib, signal, sys
from fault_injection import run_fake_job
from xlvin.experiments.pool import open_local_pool
signal.signal(signal.SIGINT, signal.default_int_handler)
log_path = pathlib.Path("results.jsonl")
with open_local_pool(2) as pool:
    pool.run_and_log_jobs(run_fake_job, ["fast_job", sys.argv[1]], log_path, lambda job, _: print(job, flush=True))
"""


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def fifo_path(tmp_path):
    """A FIFO, whose reader gets end-of-file once every process that opened it for writing has exited."""
    path = tmp_path / "fifo"
    os.mkfifo(path)
    return path


def read_job_names(log_path):
    return [row["job_name"] for row in read_rows(log_path)]


def test_pool_runs_each_job_in_separate_process_and_isolates_failures(log_path):
    job_names = ["exit", "a", "segfault", "b", "raise", "c"]  # "a", "b" and "c" succeed, and the others inject a fault
    ended_jobs = []
    with open_local_pool(2, PRELOAD_MODULES) as pool:
        failures = dict(
            pool.run_and_log_jobs(
                fault_injection.run_fake_job, job_names, log_path, lambda job, _: ended_jobs.append(job)
            )
        )
    assert sorted(ended_jobs) == sorted(job_names)
    assert sorted(read_job_names(log_path)) == ["a", "b", "c"]
    assert len({os.getpid(), *(row["pid"] for row in read_rows(log_path))}) == 4
    assert "status 3" in failures["exit"].reason
    assert f"signal {signal.SIGSEGV:d}" in failures["segfault"].reason
    assert failures["raise"].reason == "RuntimeError: raise"
    assert "fault_injection.py" in failures["raise"].traceback


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_terminating_parent_process_stops_workers_and_keeps_logged_results(
    signal_number, tmp_path, log_path, fifo_path
):
    environment = os.environ | {"PYTHONPATH": str(Path(fault_injection.__file__).parent)}
    arguments = [sys.executable, "-c", PARENT_SCRIPT, fifo_path]
    with subprocess.Popen(arguments, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as parent_process:
        assert parent_process.stdout.readline() == b"fast_job\n"
        with fifo_path.open() as fifo_reader:
            parent_process.send_signal(signal_number)
            assert fifo_reader.read() == ""  # blocks until the worker has exited
        assert parent_process.stdout.read() == b""
    assert read_job_names(log_path) == ["fast_job"]


def test_timeout_kills_job_and_its_child_processes(fifo_path):
    with os.fdopen(os.open(fifo_path, os.O_RDONLY | os.O_NONBLOCK)) as fifo_reader:
        with open_local_pool(1, PRELOAD_MODULES, timeout=1) as pool:
            assert pool.run_job(fault_injection.wait_for_child_process, fifo_path).reason.startswith("Timed out")
        assert select.select([fifo_reader], [], [], 10)[0]  # end-of-file: no process has the FIFO open for writing


def test_result_log_truncated_at_any_byte_keeps_complete_rows_and_accepts_appends(log_path):
    rows = [{"a": {"b": 1}}, {"c": "}\n"}]
    for row in rows:
        append_row(log_path, row)
    content = log_path.read_bytes()
    row_end_offsets = [content.index(b"\n"), len(content) - 1]
    for byte_count in range(len(content) + 1):
        log_path.write_bytes(content[:byte_count])
        complete_rows = rows[: sum(byte_count >= offset for offset in row_end_offsets)]
        assert read_rows(log_path) == complete_rows
        append_row(log_path, {"new": 1})
        assert read_rows(log_path) == [*complete_rows, {"new": 1}]


def test_read_rows_reports_line_number_of_corrupt_row(log_path):
    log_path.write_text('{}\n{"a\n{}\n')
    with pytest.raises(InputError, match="corrupt: line 2 "):
        read_rows(log_path)


def test_benchmark_command_skips_finished_jobs_and_writes_docs_page_only_if_no_job_fails(
    tmp_path, log_path, monkeypatch
):
    monkeypatch.setattr(
        "benchmarks.harness.open_local_pool", lambda worker_count, _: open_local_pool(worker_count, PRELOAD_MODULES)
    )
    written_suites = []
    monkeypatch.setattr("benchmarks.__main__.write_page", written_suites.append)

    def run_suite(job_names):
        group = Group(fault_injection.run_fake_job, make_job_grid(job=job_names))
        suite = Suite({"fake_group": group}, tables={}, results_path=log_path, page_path=tmp_path / "page.md")
        monkeypatch.setattr("benchmarks.__main__.load_suite", lambda _: suite)
        run_benchmark_command("fake_suite", workers=1)
        return suite

    with pytest.raises(SystemExit, match="1 of 2 jobs failed"):
        run_suite(["exit", "a"])
    successful_suite = run_suite(["a", "b"])
    assert read_job_names(log_path) == ["a", "b"]
    assert written_suites == [successful_suite]
