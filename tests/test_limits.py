"""Each input of `oversized.CASES` either raises an error that cites its documented limit, or fits in memory."""

import json
import re
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from oversized import CASES, run_cases_under_memory_limit
from processes import run_in_child_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
LIMITS_PAGE = Path(__file__).parents[1] / "docs" / "reference" / "limits.md"


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """A dict from each case's name to its exception, as "Type: message", or to None if it raised none."""
    with chdir(tmp_path_factory.mktemp("limits")):
        status, output = run_in_child_process(run_cases_under_memory_limit)
        assert status == 0, output
        return json.loads(Path("errors.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_oversized_input_raises_with_documented_limit_or_fits_in_memory(errors, name):
    if (limit := CASES[name][1]) is None:
        assert errors[name] is None
    else:
        assert re.fullmatch(rf"InputError: .*(limit of|to|at most) {limit}(?!,?\d).*", errors[name])
        assert re.search(rf"\| {limit}(?!,?\d)", LIMITS_PAGE.read_text(encoding="utf-8"))
