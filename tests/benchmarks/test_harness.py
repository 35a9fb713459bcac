"""The benchmark command, on a toy suite whose jobs run in the test process."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.harness import Group, Suite, make_job_grid
from benchmarks.tables import replace_tables
from xlvin.experiments.pool import JobPool
from xlvin.experiments.processes import JobFailure
from xlvin.experiments.result_log import read_rows

INITIAL_PAGE = "Before\n\n<!-- table: squares -->\n| old |\n\nAfter\n"
EXPECTED_PAGE = "Before\n\n<!-- table: squares -->\n| Square |\n| --- |\n| 1 |\n| 4 |\n| 100 |\n\nAfter\n"


def compute_square(number):
    return {"square": number**2}


def build_square_table(results):
    return [("Square",), *((str(row["square"]),) for row in results.rows)]


@pytest.fixture
def suite(tmp_path):
    page_path = tmp_path / "page.md"
    page_path.write_text(INITIAL_PAGE)
    groups = {
        "small": Group(compute_square, make_job_grid(number=[1, 2])),
        "large": Group(compute_square, make_job_grid(number=[10])),
    }
    return Suite(groups, {"squares": build_square_table}, tmp_path / "results.jsonl", page_path)


@pytest.fixture
def run_command(monkeypatch):
    """Return a function that runs the command line on a given suite, and returns the CLI result."""

    def run_job_in_process(_pool, function, job):
        try:
            return function(job)
        except TypeError as error:
            return JobFailure(str(error))

    monkeypatch.setattr(JobPool, "run_job", run_job_in_process)
    monkeypatch.setattr("benchmarks.harness.open_local_pool", lambda *_: nullcontext(JobPool(None, 1)))
    monkeypatch.setattr("benchmarks.harness.warm_up_torch", lambda: None)  # it would change torch's thread count
    app = typer.Typer()
    app.command()(main)

    def invoke_command(suite, *arguments):
        monkeypatch.setattr("benchmarks.__main__.load_suite", lambda _: suite)
        return CliRunner().invoke(app, ["toy", *arguments])

    return invoke_command


def store_results(suite, *results):
    """Write a results file with one row per (group name, number, square) in `results`."""
    rows = [{"group": group, "job": {"number": number}, "square": square} for group, number, square in results]
    suite.results_path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def read_squares(suite):
    return [row["square"] for row in read_rows(suite.results_path)]


def test_resume_runs_only_missing_jobs_and_orders_table_by_declaration(suite, run_command):
    store_results(suite, ("large", 10, 100), ("small", 2, 4))
    assert run_command(suite).exit_code == 0
    assert read_squares(suite) == [100, 4, 1]
    assert suite.page_path.read_text() == EXPECTED_PAGE
    assert "Jobs to run: 0" in run_command(suite).output


def test_page_is_unchanged_until_every_group_has_results(suite, run_command):
    assert "incomplete groups: large" in run_command(suite, "small").output
    assert read_squares(suite) == [1, 4]
    assert suite.page_path.read_text() == INITIAL_PAGE


def test_failed_job_leaves_page_unchanged_and_keeps_other_results(suite, run_command):
    failing_suite = replace(suite, groups={"small": Group(compute_square, make_job_grid(number=["invalid", 2]))})
    result = run_command(failing_suite)
    assert result.exit_code == 1
    assert "1 of 2 jobs failed" in result.output
    assert read_squares(suite) == [4]
    assert suite.page_path.read_text() == INITIAL_PAGE


def test_remeasure_replaces_only_results_of_named_group(suite, run_command):
    store_results(suite, ("small", 1, -1), ("small", 2, -1), ("large", 10, -1))
    assert run_command(suite, "small", "--remeasure").exit_code == 0
    assert read_squares(suite) == [-1, 1, 4]


def test_tables_only_runs_no_jobs(suite, run_command):
    assert run_command(suite, "--tables-only").exit_code == 1
    assert read_squares(suite) == []
    store_results(suite, ("small", 1, 1), ("small", 2, 4), ("large", 10, 100))
    assert run_command(suite, "--tables-only").exit_code == 0
    assert suite.page_path.read_text() == EXPECTED_PAGE


@pytest.mark.parametrize(
    "arguments", [["--remeasure"], ["small", "unknown", "--remeasure"], ["small", "--remeasure", "--tables-only"]]
)
def test_invalid_arguments_delete_no_results(suite, run_command, arguments):
    store_results(suite, ("small", 1, -1))
    assert run_command(suite, *arguments).exit_code != 0
    assert read_squares(suite) == [-1]


def test_missing_table_marker_raises_value_error():
    with pytest.raises(ValueError, match="table: cubes"):
        replace_tables(INITIAL_PAGE, {"cubes": [("Cube",)]})


def test_unmeasured_group_is_not_required_for_page(suite, run_command):
    assert run_command(replace(suite, unmeasured_groups=("large",)), "small").exit_code == 0
    assert suite.page_path.read_text() == EXPECTED_PAGE.replace("| 100 |\n", "")
