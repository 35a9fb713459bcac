"""Compatibility of stored formats: files from earlier versions load, and files from later versions are rejected."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch

from xlvin import XLVIN, XLVINPolicy, load_executor
from xlvin.agents import planner_mixin
from xlvin.errors import InputError
from xlvin.executor import storage
from xlvin.migrations.state_dicts import upgrade_world_model
from xlvin.planning import world_model_files
from xlvin.runs.directory import Run
from xlvin.runs.training import resume_run

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")


def assert_outputs_match_fixture(fixture_name, model, env_id):
    """Compare the action probabilities and values on three initial observations with those in `expected.json`."""
    batch = torch.from_numpy(np.stack([gym.make(env_id).reset(seed=seed)[0] for seed in range(3)]))
    with torch.no_grad():
        probabilities = model.policy.get_distribution(batch).distribution.probs
        outputs = torch.cat([probabilities, model.policy.predict_values(batch)], 1)
    expected_outputs = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())[fixture_name]
    np.testing.assert_allclose(outputs, expected_outputs, atol=2e-3)


def make_model_with_world_model(path):
    return XLVIN(XLVINPolicy, "CartPole-v1", fit_every=20, gradient_steps=1, policy_kwargs={"world_model": path})


def test_stored_executors_of_formats_1_and_2_solve_correctly():
    """An executor is a pre-trained graph neural network. File 1 runs value iteration, and file 2 shortest paths."""
    mdp_solution = load_executor(FIXTURE_DIRECTORY / "executor_1.safetensors").solve_mdp(
        [[[0, 1], [1, 0]]], [[3], [0]], 0.5
    )
    assert mdp_solution.values == pytest.approx([4, 2])
    path_solution = load_executor(FIXTURE_DIRECTORY / "executor_2.safetensors").solve(
        [[0, 1, 5], [0, 0, 2], [0, 0, 0]], 0
    )
    assert path_solution.values == pytest.approx([0, 1, 3])


def test_stored_world_model_loads_and_stays_frozen_during_training(tmp_path):
    path = FIXTURE_DIRECTORY / "world_model_1.safetensors"
    copied_path = shutil.copy(path, tmp_path)
    model = make_model_with_world_model(copied_path).learn(20)
    model.save(tmp_path / "model")
    Path(copied_path).unlink()
    policy = XLVIN.load(tmp_path / "model", device="cpu").policy
    assert policy.planner.encoder.is_trained
    torch.testing.assert_close(policy.state_dict(), model.policy.cpu().state_dict(), rtol=0, atol=0)
    expected_weights = safetensors.torch.load_file(path)
    upgrade_world_model({"format": 1}, expected_weights)
    weights = policy.planner.search.state_dict()
    assert all(torch.equal(weights[name], tensor) for name, tensor in expected_weights.items())


def test_stored_model_reproduces_recorded_outputs():
    assert_outputs_match_fixture(
        "model_2", XLVIN.load(FIXTURE_DIRECTORY / "model_2.zip", device="cpu"), "xlvin/Maze-v0"
    )


@pytest.mark.parametrize(("fixture_name", "steps_taken", "is_finished"), [("run_1", 90, True), ("run_2", 110, False)])
def test_stored_run_directory_opens_and_resumes_training(fixture_name, steps_taken, is_finished, tmp_path, monkeypatch):
    monkeypatch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 2)
    run = Run.open(shutil.copytree(FIXTURE_DIRECTORY / fixture_name, tmp_path / fixture_name))
    assert (run.steps_taken, run.is_finished, len(run.read_episodes()[0])) == (steps_taken, is_finished, 3)
    assert_outputs_match_fixture(fixture_name, run.load_model(), "CartPole-v1")
    original_episodes = run.read_episode_rows()
    metrics_path = run.directory / "progress.csv"
    original_line_count = metrics_path.read_text().count("\n")

    resumed_run = resume_run(run.directory, steps=200)

    assert resumed_run == Run.open(run.directory)
    assert resumed_run.steps_taken == 200
    assert resumed_run.read_episode_rows()[:3] == original_episodes
    assert resumed_run.metadata["versions"] == run.metadata["versions"]
    assert metrics_path.read_text().count("\n") > original_line_count


@pytest.mark.parametrize(
    ("file_type", "load_file"),
    [(storage.EXECUTOR_FILE, load_executor), (world_model_files.WORLD_MODEL_FILE, make_model_with_world_model)],
)
def test_weight_file_of_newer_format_is_rejected_with_its_path(file_type, load_file, tmp_path):
    replace(file_type, format=99).write(tmp_path / "newer_file", {}, {"unknown": torch.zeros(1)})
    with pytest.raises(InputError, match=r"newer_file has format 99, .* Upgrade xlvin"):
        load_file(tmp_path / "newer_file")


def test_model_or_run_of_newer_format_is_rejected_with_its_path(tmp_path, monkeypatch):
    run = Run.open(shutil.copytree(FIXTURE_DIRECTORY / "run_2", tmp_path / "run"))
    model = run.load_model()
    with monkeypatch.context() as patch:
        patch.setattr(planner_mixin, "FORMAT_VERSION", 99)
        run.save_model(model)
    with pytest.raises(InputError, match=r"model\.zip: The saved model has format 99"):
        resume_run(run.directory)
    (run.directory / "settings.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match=r"settings\.json: The run has format 99"):
        resume_run(run.directory)
