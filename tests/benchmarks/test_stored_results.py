"""The pages in docs/benchmarks/ agree with the suites and their stored results."""

import re

import pytest

from benchmarks.harness import DOCS_DIRECTORY, list_suite_names, load_results, load_suite, render_page
from xlvin.experiments.result_log import read_rows


@pytest.fixture(params=list_suite_names())
def suite(request):
    return load_suite(request.param)


def test_page_tables_equal_tables_built_from_stored_results(suite):
    assert render_page(suite, load_results(suite)) == suite.page_path.read_text(encoding="utf-8")


def test_results_file_has_exactly_one_row_per_job(suite):
    assert len(read_rows(suite.results_path)) == len(load_results(suite).rows)


def test_index_page_lists_every_group(suite):
    group_list = ", ".join(f"`{name}`" for name in suite.groups)
    assert f"| {group_list} |" in (DOCS_DIRECTORY / "index.md").read_text(encoding="utf-8")


def test_every_table_marker_belongs_to_exactly_one_suite():
    declared_tables = [
        (suite.page_path.name, table_name)
        for suite in map(load_suite, list_suite_names())
        for table_name in suite.tables
        if table_name not in suite.unmeasured_groups
    ]
    markers = [
        (page_path.name, table_name)
        for page_path in DOCS_DIRECTORY.glob("*.md")
        for table_name in re.findall(r"^<!-- table: (.+) -->$", page_path.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    assert sorted(markers) == sorted(declared_tables)
