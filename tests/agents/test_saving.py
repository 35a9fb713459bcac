"""Saving and loading models that use `XLVINPolicy`.

The *executor* is the planner's frozen graph neural network, which performs value iteration.
"""

import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from helpers import (
    DenseExtractor,
    NoiseEnv,
    compute_outputs,
    make_fast_world_model_callback,
    make_small_model,
    sample_observations,
)
from stable_baselines3 import A2C, PPO

from xlvin import XLVINPolicy
from xlvin.agents import planner_mixin
from xlvin.errors import InputError
from xlvin.executor import storage
from xlvin.executor.network import Executor
from xlvin.planning.settings import PlannerSettings

LOAD_AND_PREDICT_SCRIPT = """
import torch
from stable_baselines3 import PPO
policy = PPO.load("model.zip").policy
observations = torch.load("observations.pt")
log_probs = policy.get_distribution(observations).distribution.logits
torch.save(torch.cat([log_probs, policy.predict_values(observations)], 1), "outputs.pt")
"""


def train_and_compute_outputs(algorithm=PPO, **policy_kwargs):
    """Return a briefly trained model, a batch of observations, and the policy's outputs for that batch."""
    model = make_small_model(NoiseEnv(spaces.Box(-1, 1, (3,))), algorithm, **policy_kwargs)
    model.learn(64, make_fast_world_model_callback())
    observations = sample_observations(model)
    return model, observations, compute_outputs(model.policy, observations)


def test_model_with_custom_settings_loads_in_new_process_without_executor_file(tmp_path):
    executor_path = tmp_path / "executor.safetensors"
    storage.save_executor(Executor(channels=2, width=6), executor_path)
    numpy_typed_kwargs = {
        "graph": np.str_("tree"),
        "depth": np.int64(3),
        "skip": np.False_,
        "latent_size": np.uint8(5),
        "hidden_size": np.int64(9),
    }
    model, observations, expected = train_and_compute_outputs(
        executor=executor_path, latent="learned", net_arch=[7], **numpy_typed_kwargs
    )
    model.save(tmp_path / "model.zip")
    torch.save(observations, tmp_path / "observations.pt")
    executor_path.unlink()
    subprocess.run([sys.executable, "-c", LOAD_AND_PREDICT_SCRIPT], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "outputs.pt"), expected)


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("executor", ["pretrained", "random", "exact", "none"])
def test_loaded_model_has_same_outputs_and_resumes_training(algorithm, executor, tmp_path, monkeypatch):
    model, observations, expected = train_and_compute_outputs(algorithm, executor=executor)
    model.save(tmp_path / "model")
    # Loading must not need the bundled executor file.
    monkeypatch.setitem(storage.BUILTIN_WEIGHT_PATHS, "value_iteration", tmp_path / "missing")
    loaded_model = algorithm.load(tmp_path / "model", model.env)
    assert torch.equal(compute_outputs(loaded_model.policy, observations), expected)
    assert not torch.equal(compute_outputs(loaded_model.learn(32).policy, observations), expected)


def test_changed_default_settings_do_not_affect_saved_model(tmp_path, monkeypatch):
    model, observations, expected = train_and_compute_outputs()
    model.save(tmp_path / "model")
    changed_defaults = PlannerSettings(
        executor="exact",
        depth=3,
        memory=False,
        skip=False,
        latent="learned",
        latent_size=4,
        hidden_size=10,
        proposal="policy",
        candidates=2,
    )
    monkeypatch.setattr(PlannerSettings.__init__, "__defaults__", astuple(changed_defaults))
    assert make_small_model().policy.settings.depth == 3
    loaded_policy = PPO.load(tmp_path / "model").policy
    assert torch.equal(compute_outputs(loaded_policy, observations), expected)
    assert {*loaded_policy.optimizer.param_groups[0]["params"]} == {*loaded_policy.parameters()}
    assert loaded_policy.optimizer.state


def test_load_can_override_tree_depth(tmp_path):
    model, observations, original_outputs = train_and_compute_outputs()
    model.save(tmp_path / "model")
    loaded_policy = PPO.load(tmp_path / "model", custom_objects={"policy_kwargs": {"depth": 5}}).policy
    assert loaded_policy.settings.depth == 5
    assert not torch.equal(compute_outputs(loaded_policy, observations), original_outputs)


def test_policy_save_and_load_round_trips_with_unshared_extractors(tmp_path):
    model, observations, expected = train_and_compute_outputs(
        share_features_extractor=False, features_extractor_class=DenseExtractor, depth=3
    )
    model.policy.save(tmp_path / "policy")
    assert torch.equal(compute_outputs(XLVINPolicy.load(tmp_path / "policy"), observations), expected)


def test_set_parameters_replaces_all_weights_including_executor():
    model, observations, expected = train_and_compute_outputs(executor="random")
    other_model = make_small_model(model.env, executor="random")
    other_model.policy.planner.executor.encoder.normal_()
    assert not torch.equal(compute_outputs(other_model.policy, observations), expected)
    other_model.set_parameters(model.get_parameters())
    assert torch.equal(compute_outputs(other_model.policy, observations), expected)


def test_model_with_compiled_submodule_saves_and_loads(tmp_path):
    model, observations, expected = train_and_compute_outputs()
    model.policy.planner.decoder.compile(backend="eager")
    torch.testing.assert_close(compute_outputs(model.policy, observations), expected)
    model.save(tmp_path / "model")
    assert torch.equal(compute_outputs(PPO.load(tmp_path / "model").policy, observations), expected)


def test_missing_executor_file_raises_input_error_at_first_use(tmp_path):
    model = make_small_model(executor="misspelled")
    for call in (lambda: model.learn(1), lambda: model.predict(np.zeros(4)), lambda: model.save(tmp_path / "model")):
        with pytest.raises(InputError, match="'misspelled', which is neither a file nor one of pretrained"):
            call()
    assert model.num_timesteps == 0


def test_format_1_state_dict_loads_with_same_outputs():
    """A policy saved in format 1 flattens images and searches all 70 actions, unlike one with the current defaults."""
    state_dict = safetensors.torch.load_file(Path(__file__).with_name("format_1.safetensors"))
    observations = state_dict.pop("batch")
    expected = state_dict.pop("outputs")
    policy = XLVINPolicy(spaces.Box(0, 255, (2, 9, 9), np.uint8), spaces.Discrete(70), lambda _: 0.0, net_arch=[2])
    policy.load_state_dict(state_dict)
    torch.testing.assert_close(compute_outputs(policy, observations), expected, rtol=1e-3, atol=1e-3)


def test_load_rejects_newer_format_version(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(planner_mixin, "FORMAT_VERSION", 99)
        make_small_model().save(tmp_path / "model")
    with pytest.raises(InputError, match="format 99"):
        PPO.load(tmp_path / "model")
