"""The `xlvin train-offline` command."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import copy_state_dict, matches_state_dict
from plants import IntegratorEnv, collect_log, make_proportional_controller

from xlvin import XLVIN
from xlvin.cli import main
from xlvin.cli.terminal import split_list

COMMAND = "train-offline log.csv --observation-columns position --action-columns valve --gradient-steps 4"


@pytest.fixture(autouse=True)
def write_log(run_cli):
    """Write log.csv to the working directory of `run_cli`. Its actions take effect after 2 steps."""
    log = collect_log(IntegratorEnv(delay=2), make_proportional_controller(0, noise_std=1.0), 200)
    rows = np.column_stack([np.arange(200) // 20, *log[:3]])
    np.savetxt("log.csv", rows, "%.5f", ",", header="run,position,valve,reward", comments="")


def test_model_has_requested_settings_and_is_reproducible(run_cli):
    command = f"{COMMAND} --episode-column run --action-low -3 --action-high 3 --history-length 2 --gamma 0.9 --seed 3"
    output = run_cli(f"{command} --output first.zip")
    assert "Trained on 190 transitions" in output
    assert "Training offline" not in output  # the progress bar is on standard error
    model = XLVIN.load("first.zip")
    assert (model.gamma, model.seed, model.policy.settings.history_length) == (0.9, 3, 2)
    assert model.action_space == spaces.Box(-3, 3, (1,))
    assert model.action_space.contains(model.predict(np.zeros(1), deterministic=True)[0])
    run_cli(f"{command} --out second.zip --no-progress")
    assert matches_state_dict(XLVIN.load("second.zip").policy, copy_state_dict(model.policy))


def test_hidden_state_warning_names_option(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(f"{COMMAND} --episode-column run --out model.zip".split())
    stderr = capsys.readouterr().err
    assert "Training offline" in stderr
    assert "Warning: Earlier observations" in stderr
    assert "Pass --history-length 2." in stderr


def test_discrete_actions_with_masks(run_cli):
    rows = "".join(f"{step % 3},{step % 2},1,{1 - step % 2},1\n" for step in range(30))
    Path("jobs.csv").write_text(f"obs,action,reward,a,b\n{rows}")
    run_cli("train-offline jobs.csv --out model.zip --action-count 2 --action-mask-columns a,b --gradient-steps 2")
    model = XLVIN.load("model.zip")
    assert (model.action_space, model.policy.planner.transitions.has_masks) == (spaces.Discrete(2), True)


def test_invalid_input_is_reported_before_training(run_cli, monkeypatch):
    monkeypatch.delattr("xlvin.agents.without_env.AlgorithmWithoutEnv.learn_offline")
    Path("old.zip").write_text("original content")
    Path("short.csv").write_text("position,valve,reward\n0,0,0\n1,1,1\n2,0,0\n")
    for options, expected_message in [
        ("--out old.zip", "never overwritten"),
        ("--out model", "one of .zip"),
        ("--out missing/model.zip", "does not exist"),
        ("--out model.zip", 'Pass the names as --episode-column, or --episode-column "" if'),
        ("--out model.zip --episode-column= --action-low low", "--action-low must be one finite"),
        ("--out model.zip --episode-column= --action-high 0.1", "column 'valve'"),
        ("--out model.zip --history-length 33", "--history-length must be"),
        ("--out model.zip --gradient-steps 0", "--gradient-steps must be"),
        ("--out model.zip --seed -1", "seed must be"),
    ]:
        assert expected_message in run_cli(f"{COMMAND} {options}", expect_failure=True)
    assert "has 2 transitions" in run_cli(f"{COMMAND.replace('log', 'short')} --out model.zip", expect_failure=True)
    assert [path.read_text() for path in Path().glob("*.zip")] == ["original content"]


def test_split_list_supports_spaces_and_quoted_commas():
    assert split_list('level, "flow, in" ,valve') == ["level", "flow, in", "valve"]
    assert (split_list(""), split_list(None)) == ([], None)
