"""Backward compatibility: models and `xlvin compare` results that a release saved still load, with the same outputs."""

import copy
import io
import json
import shutil
import zipfile
from dataclasses import asdict

import numpy as np
import pytest
import torch
from stored_models import (
    FIXTURE_DIRECTORY,
    MODEL_SPECS,
    compute_outputs,
    describe_planner,
    get_planner,
    load_expected,
)

from xlvin import XLVIN, XLVINPolicy, save_world_model
from xlvin.agents.planner_mixin import find_planner_modules
from xlvin.cli import main
from xlvin.errors import InputError
from xlvin.planning.models.proposals import pair_states_with_actions
from xlvin.planning.planner import Planner
from xlvin.runs.directory import ALGORITHMS
from xlvin.runs.safe_pickle import read_pickled_attributes

MODEL_DIRECTORY = FIXTURE_DIRECTORY / "models_2"

FIXTURES = [(directory, name) for directory, specs in MODEL_SPECS.items() for name in specs]


@pytest.fixture(autouse=True)
def shorten_fits(monkeypatch):
    monkeypatch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 2)


def load_fixture(name, directory="models_2", **options):
    spec = MODEL_SPECS[directory][name]
    return spec.algorithm.load(FIXTURE_DIRECTORY / directory / f"{name}.zip", spec.make_env(), device="cpu", **options)


def save_and_load(model):
    content = io.BytesIO()
    model.save(content)
    return type(model).load(content, model.env, device="cpu")


def read_saved_settings(path):
    with zipfile.ZipFile(path) as archive:
        state_dict = torch.load(io.BytesIO(archive.read("policy.pth")))
    header = next(tensor for key, tensor in state_dict.items() if key.endswith("_extra_state"))
    return json.loads(bytes(header.tolist()))["settings"]


@pytest.mark.parametrize(("directory", "name"), FIXTURES)
def test_stored_model_has_the_same_outputs_and_trains_further(directory, name):
    spec, path = MODEL_SPECS[directory][name], FIXTURE_DIRECTORY / directory / f"{name}.zip"
    observations, expected = load_expected(path.with_suffix(".npz"))
    transition_count = expected.pop("transition_count")
    model = load_fixture(name, directory)
    outputs = compute_outputs(model, observations)
    assert outputs.keys() == expected.keys()
    for key, output in outputs.items():
        np.testing.assert_allclose(output, expected[key], rtol=1e-4, atol=1e-4, err_msg=key)
    # Load it again as the CLI does, without executing pickles. That loader rejects the "extractor" fixture's class.
    if spec.algorithm in ALGORITHMS.values() and name != "extractor":
        with zipfile.ZipFile(path) as archive:
            attributes = read_pickled_attributes(archive.read("data"))
        model = load_fixture(name, directory, custom_objects=attributes)
        np.testing.assert_equal(compute_outputs(model, observations), outputs)

    model = save_and_load(model)
    np.testing.assert_equal(compute_outputs(model, observations), outputs)
    planner = get_planner(model)
    assert describe_planner(planner) == spec.planner
    assert read_saved_settings(path).items() <= asdict(planner.settings).items()
    assert (model.num_timesteps, planner.transitions.added_count) == (spec.step_count, transition_count)
    if directory == "models_2":
        assert planner.fitted_transition_count == transition_count

    model.learn(4, spec.make_callback(), reset_num_timesteps=False)
    buffer = get_planner(model).transitions
    # Only XLVIN and WorldModelCallback store transitions. For the other fixtures, `transition_count` is 0.
    assert buffer.added_count - transition_count == (model.num_timesteps - spec.step_count if transition_count else 0)
    assert model.num_timesteps > spec.step_count
    assert get_planner(model).decoder.adds_plan_advantages
    assert np.isfinite(compute_outputs(model, observations)["values"]).all()
    # Only a frozen world model keeps its legacy planner, and DQN's target network has the same class.
    is_legacy = directory != "models_4" and name == "frozen_world_model"
    assert {type(module.planner) is not Planner for module in find_planner_modules(model.policy)} == {is_legacy}


def test_further_training_keeps_explicit_settings_and_uses_current_defaults():
    model = load_fixture("tree_gaussian_proposal")
    transitions = get_planner(model).transitions[:]
    planner = model.policy.switch_to_fitted_mode()
    new_model = XLVIN(XLVINPolicy, model.env, policy_kwargs=model.policy_kwargs)
    assert planner.settings == new_model.policy.settings
    assert planner.settings.hidden_size == 16
    assert planner.fitted_transition_count == 0
    np.testing.assert_equal(planner.transitions[:], transitions)


def test_stored_model_trains_its_encoder_under_its_frozen_world_model():
    model = load_fixture("frozen_world_model", fit_every=4)
    planner = get_planner(model)
    search_weights, trunk_weights = copy.deepcopy((planner.search.state_dict(), planner.encoder.trunk.layer.weight))
    model.learn(4, reset_num_timesteps=False)
    assert get_planner(model) is planner
    torch.testing.assert_close(planner.search.state_dict(), search_weights, rtol=0, atol=0)
    assert not torch.equal(planner.encoder.trunk.layer.weight, trunk_weights)


@pytest.mark.parametrize("name", ["tree", "tree_gaussian_proposal", "pixels_egocentric", "task_latent"])
@torch.no_grad()
def test_legacy_world_model_predicts_the_root_edges_of_its_tree(name):
    planner = get_planner(load_fixture(name))
    observations, _ = load_expected(MODEL_DIRECTORY / f"{name}.npz")
    states = planner.encoder(planner.concatenate_observations(observations))
    level = planner.search.expand_tree(states, 2).levels[0]
    prediction = planner.search.world_model.predict(*pair_states_with_actions(states, level.actions))
    torch.testing.assert_close(prediction.rewards, level.rewards.flatten())
    torch.testing.assert_close(prediction.discounts, level.weights.flatten())


def test_lattice_planner_has_as_many_parameters_as_its_saved_optimizer():
    """A format-2 planner kept its ensemble while it used the table, so PPO's optimizer included the ensemble."""
    lattice_policy = load_fixture("lattice").policy
    ensemble_policy = load_fixture("maskable_ppo_callback").policy  # has the same spaces and network sizes
    assert [x.shape for x in lattice_policy.parameters()] == [x.shape for x in ensemble_policy.parameters()]


@torch.no_grad()
def assert_same_plans(search, expected_search):
    states = search.sample_states[:8]
    torch.testing.assert_close(search(states).action_values, expected_search(states).action_values)


@pytest.mark.parametrize("fixture", [("tree_gaussian_proposal", "models_2"), ("tree", "models_3")])
def test_world_model_of_a_legacy_planner_can_be_saved_and_reused(tmp_path, fixture):
    stored_model = load_fixture(*fixture)
    save_world_model(stored_model, tmp_path / "world_model")
    model = XLVIN(XLVINPolicy, stored_model.env, policy_kwargs={"world_model": tmp_path / "world_model"})
    assert_same_plans(get_planner(model).search, get_planner(stored_model).search)


@pytest.mark.parametrize("file_format", [2, 3])
def test_world_model_file_has_the_same_plans_as_the_model_trained_on_it(file_format):
    stored_model = load_fixture("frozen_world_model", f"models_{file_format + 1}")
    policy_kwargs = {"world_model": FIXTURE_DIRECTORY / f"world_model_{file_format}.safetensors"}
    model = XLVIN(XLVINPolicy, stored_model.env, policy_kwargs=policy_kwargs)
    assert_same_plans(get_planner(model).search, get_planner(stored_model).search)


def test_stored_policy_has_the_same_actions():
    observations, expected = load_expected(MODEL_DIRECTORY / "ppo_tree_dict.npz")
    actions, _ = XLVINPolicy.load(FIXTURE_DIRECTORY / "policy_2.pth", device="cpu").predict(
        observations, deterministic=True
    )
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("marker.reach", "marker.radius", r"lacks the key .*knowledge\.marker\.reach"),
        ("knowledge.novelty", "knowledge.visits", r"lacks the key .*knowledge\.novelty\.aims"),
        ("knowledge.textures", "knowledge.patterns", r"unexpected keys: .*knowledge\.patterns\.first"),
        ("search.knowledge", "search.model", r"Unexpected key.*search\.model\."),
    ],
)
def test_load_state_dict_rejects_renamed_grid_planner_keys(old, new, message):
    """The grid planner saves its learned model under `search.knowledge`. A renamed key must not be ignored."""
    policy = XLVIN.load(MODEL_DIRECTORY / "grid_textures.zip", device="cpu").policy
    with pytest.raises((InputError, RuntimeError), match=message):
        policy.load_state_dict({key.replace(old, new): tensor for key, tensor in policy.state_dict().items()})


def test_stored_comparison_is_reported_without_repeating_runs(tmp_path, capsys):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "comparison_1", tmp_path / "comparison")
    stored_results = (directory / "results.jsonl").read_bytes()
    options = "--steps 60 --seeds 2 --episodes 2 --checks 2 --agent xlvin --agent dqn --no-progress"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["compare", "CartPole-v1", "--out", str(directory), *options.split()])
    assert (directory / "results.jsonl").read_bytes() == stored_results
    assert (directory / "report.html").is_file()
    output = capsys.readouterr().out
    for agent in ("xlvin", "dqn"):
        rows = [row for row in map(json.loads, stored_results.splitlines()) if row["agent"] == agent]
        # Each entry of "checks" is one evaluation, as [steps, seconds, mean_return].
        assert f"{np.mean([row['checks'][-1][2] for row in rows]):.4g}" in output
