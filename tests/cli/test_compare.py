"""End-to-end tests of `xlvin compare`.

In a row of results.jsonl, "checks" has `[steps, seconds, mean return]` for each evaluation, and "cut_short" has its
number of truncated episodes. "cut_at" is the step limit. "fallback" has `[mean return, truncated count]` for each
evaluation as if episodes were limited to 10,000 steps. It is stored only if an episode was longer.
"""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from xlvin.cli import main
from xlvin.evaluation.episodes import EVALUATION_SEED
from xlvin.experiments.directory import open_output_directory, read_finished_runs
from xlvin.experiments.jobs import ComparisonSettings
from xlvin.experiments.result_log import append_row

OUTPUT_DIRECTORY = Path("out")
SETTINGS_PATH = OUTPUT_DIRECTORY / "comparison.json"
RESULTS_PATH = OUTPUT_DIRECTORY / "results.jsonl"
REPORT_PATH = OUTPUT_DIRECTORY / "report.html"

FAULTY_ENV_ARGS = "fault_injection:Faulty-v0 --steps 20 --checks 2 --episodes 1 --out out --no-progress --workers 2"
FAULTY_ENV_SETTINGS = ComparisonSettings("fault_injection:Faulty-v0", steps=20, episodes=1, checks=2)
CONSTANT_REWARD_ARGS = (
    "fault_injection:ConstantReward-v0 --agent dqn --steps 4 --checks 1 --episodes 1 --no-progress --seeds 1"
)


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_compare(capsys, tmp_path, monkeypatch):
    """Change to an empty directory, and return a function that runs `xlvin compare` with a string of arguments."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command sets environment variables

    def run_command(arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["compare", *arguments.split()])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


def write_fault_file(seed, fault):
    """Make `FaultyEnv(fault_directory=".")` trigger `fault` when it is reset with `seed`. Return the file's path."""
    fault_path = Path(str(seed))
    fault_path.write_text(fault)
    return fault_path


def get_final_return(run):
    _steps, _seconds, mean_return = run["checks"][-1]
    return mean_return


def test_compare_reports_failed_runs_and_retries_them_on_resume(run_compare):
    fault_paths = [write_fault_file(1, "segfault"), write_fault_file(2, "raise <i>")]
    arguments = f"{FAULTY_ENV_ARGS} --agent dqn --env-kwarg fault_directory=. --seeds 4"
    result = run_compare(arguments)
    runs_before_resume = read_finished_runs(OUTPUT_DIRECTORY)
    assert result.exit_code == 1
    assert sorted(runs_before_resume) == [("dqn", 0), ("dqn", 3)]
    assert "2 runs failed" in result.stdout
    assert "dqn, seed 1: The process was killed" in result.stderr
    assert "Failed runs" in REPORT_PATH.read_text()
    assert "DQN, seed 2: RuntimeError: raise &lt;i&gt;" in REPORT_PATH.read_text()

    for fault_path in fault_paths:
        fault_path.unlink()
    RESULTS_PATH.write_bytes(RESULTS_PATH.read_bytes()[:-9])  # a partially written last row, whose run is repeated
    first_line = RESULTS_PATH.read_text().splitlines()[0]
    assert run_compare(arguments).exit_code == 0
    lines = RESULTS_PATH.read_text().splitlines()
    runs_after_resume = read_finished_runs(OUTPUT_DIRECTORY)
    assert lines[0] == first_line
    assert len(lines) == len(runs_after_resume) == 4
    for key, run in runs_before_resume.items():
        assert get_final_return(runs_after_resume[key]) == get_final_return(run)
    assert "Failed" not in REPORT_PATH.read_text()


def test_compare_imports_env_from_working_directory_and_resumes_with_other_agents_and_seeds(run_compare):
    Path("my_env.py").write_text("import fault_injection\n")
    arguments = FAULTY_ENV_ARGS.replace("fault_injection:", "my_env:")
    assert run_compare(f"{arguments} --agent dqn --seeds 2").exit_code == 0

    result = run_compare(f"{arguments} --agent xlvin --agent ppo --seeds 1 --target 2.5")
    evaluation_steps = {
        key: [steps for steps, _, _ in run["checks"]] for key, run in read_finished_runs(OUTPUT_DIRECTORY).items()
    }
    assert evaluation_steps == {
        ("dqn", 0): [10, 20],
        ("dqn", 1): [10, 20],
        ("xlvin", 0): [10, 20],
        ("ppo", 0): [10, 2048],  # PPO completes its first rollout
    }
    assert result.exit_code == 0
    assert result.stdout.splitlines()[0] == "No conclusion: too few seeds."
    report_html = REPORT_PATH.read_text()
    assert all(text in report_html for text in ("<td>2,048</td>", "a return of 2.5", "untuned"))


def test_compare_fails_runs_that_hang_or_call_sys_exit_but_not_slow_run(run_compare):
    write_fault_file(1, "hang")
    write_fault_file(2, "sys.exit")
    env_options = "--env-kwarg fault_directory=. --env-kwarg step_delay_seconds=0.1"
    result = run_compare(f"{FAULTY_ENV_ARGS} {env_options} --agent dqn --seeds 3 --timeout 2")
    assert result.exit_code == 1
    assert list(read_finished_runs(OUTPUT_DIRECTORY)) == [("dqn", 0)]
    assert "seed 1: Timed out: no env step, reset or gradient step finished in 2 seconds" in result.stderr
    assert "seed 2: sys.exit('simulator error') was called in inject_fault" in result.stderr
    assert "DQN, seed 1: Timed out" in REPORT_PATH.read_text()


def test_compare_times_out_if_env_probe_hangs(run_compare):
    write_fault_file(EVALUATION_SEED, "hang")  # the seed with which `probe_env` resets the env
    result = run_compare(f"{FAULTY_ENV_ARGS} --env-kwarg fault_directory=. --timeout 0.5")
    assert result.exit_code == 1
    assert not OUTPUT_DIRECTORY.exists()
    assert "Timed out" in result.stderr


def test_compare_truncates_long_episode_only_if_legacy_run_used_fallback_limit(run_compare):
    arguments = f"{CONSTANT_REWARD_ARGS} --env-kwarg length=10050 --out out"
    stdout = run_compare(arguments).stdout
    assert "truncat" not in stdout.lower()
    run = read_finished_runs(OUTPUT_DIRECTORY)["dqn", 0]
    assert get_final_return(run) == 10_050
    assert run["cut_short"] == [0]
    assert run["fallback"] == [[10_000, 1]]

    # A legacy comparison, from an earlier version, has no "max_episode_steps" setting and no truncation counts.
    settings_document = json.loads(SETTINGS_PATH.read_text())
    del settings_document["settings"]["max_episode_steps"]
    SETTINGS_PATH.write_text(json.dumps(settings_document))
    append_row(RESULTS_PATH, {"agent": "dqn", "seed": 1, "checks": [[4, 0.1, 10_000]], "versions": ""})
    result = run_compare(f"{arguments} --seeds 2")
    assert result.exit_code == 0
    assert "1 run whose episodes were limited to 10,000 steps" in result.stdout
    assert "10,050" not in REPORT_PATH.read_text()


def test_compare_reports_truncations_and_small_returns_and_expands_tilde_in_out(run_compare, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"HOME": str(Path.cwd())})
    options = "--env-kwarg length=-1 --env-kwarg reward=1e-9 --max-episode-steps 4 --out=~/out"
    stdout = run_compare(f"{CONSTANT_REWARD_ARGS} {options}").stdout
    run = read_finished_runs(OUTPUT_DIRECTORY)["dqn", 0]
    report_html = REPORT_PATH.read_text()
    assert get_final_return(run) == 4e-9
    assert run["cut_short"] == [1]
    assert run["cut_at"] == 4
    assert all("1 evaluation episode was truncated at 4 steps" in text for text in (stdout, report_html))
    assert "<td>4e-09</td>" in report_html


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("Unregistered-v0", "Could not make the env"),
        ("Blackjack-v1", "has a Tuple"),
        (f"{FAULTY_ENV_ARGS} --env-kwarg unknown_option=1", "unknown_option"),
        (f"{FAULTY_ENV_ARGS} --agent sac", "For this env's action space"),
        (f"{FAULTY_ENV_ARGS} --agent unknown", "must be one of xlvin"),
        (f"{FAULTY_ENV_ARGS} --graph grid", "grid planner needs"),
        (f"{FAULTY_ENV_ARGS} --seeds 0", "seeds must be an integer from 1 to 100, got 0"),
        (f"{FAULTY_ENV_ARGS} --checks 0", "checks must be an integer from 1 to 1,000, got 0"),
        (f"{FAULTY_ENV_ARGS} --workers 0", "workers must be an integer from 1 to 1,024, got 0"),
        (f"{FAULTY_ENV_ARGS} --timeout 0", "timeout must be"),
        (f"{FAULTY_ENV_ARGS} --max-episode-steps 0", "max_episode_steps must be an integer >= 1, got 0"),
        (f"{FAULTY_ENV_ARGS} --target nan", "finite"),
        (f"{FAULTY_ENV_ARGS} --ray local", "HOST:PORT"),
    ],
)
def test_compare_rejects_invalid_input_with_one_line_error_and_creates_no_files(
    run_compare, arguments, expected_message
):
    result = run_compare(arguments)
    assert result.exit_code == 1
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert expected_message in result.stderr
    assert list(Path().iterdir()) == []


def test_ray_option_prints_install_command_if_ray_is_missing(run_compare, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install '.[ray]'" in run_compare(f"{FAULTY_ENV_ARGS} --ray auto").stderr


def test_compare_rejects_locked_or_incompatible_output_directory_without_modifying_it(run_compare):
    with open_output_directory(OUTPUT_DIRECTORY, FAULTY_ENV_SETTINGS):
        assert "Another `xlvin compare` is running" in run_compare(FAULTY_ENV_ARGS).stderr

    settings_json = SETTINGS_PATH.read_text()
    assert "steps is 20, not 30" in run_compare(f"{FAULTY_ENV_ARGS} --steps 30").stderr
    stderr = run_compare(f"{FAULTY_ENV_ARGS} --env-kwarg unused_option=1").stderr
    assert 'env_kwargs is {}, not {"unused_option": 1}' in stderr
    assert SETTINGS_PATH.read_text() == settings_json

    SETTINGS_PATH.write_text(json.dumps({"format": 2}))
    assert "comparison.json has format 2, but this xlvin reads format 1" in run_compare(FAULTY_ENV_ARGS).stderr

    SETTINGS_PATH.write_text(settings_json[:20])
    assert "truncated or corrupt" in run_compare(FAULTY_ENV_ARGS).stderr

    SETTINGS_PATH.rename(REPORT_PATH)  # leaves a non-empty directory without comparison.json
    (OUTPUT_DIRECTORY / ".lock").unlink(missing_ok=True)
    assert "is not a comparison" in run_compare(FAULTY_ENV_ARGS).stderr
    assert [path.name for path in OUTPUT_DIRECTORY.iterdir()] == ["report.html"]
