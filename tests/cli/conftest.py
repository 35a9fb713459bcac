"""Fixtures that the command-line tests share."""

import pytest

from xlvin.cli import main


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command in an empty directory, and returns its output or its one-line error message."""
    monkeypatch.chdir(tmp_path)

    def run_and_check(command, expect_failure=False):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        stdout, stderr = capsys.readouterr()
        assert bool(exit_info.value.code) == expect_failure, stderr
        if expect_failure:
            assert (stdout, stderr.count("\n"), stderr[:7]) == ("", 1, "Error: ")
        return stderr if expect_failure else stdout

    return run_and_check
