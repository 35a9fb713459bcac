"""Save a world model that was trained on state vectors, and reuse it, frozen, with image observations."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import copy_state_dict, make_fast_world_model_callback, make_small_model, matches_state_dict

from xlvin import XLVIN, XLVINPolicy, save_world_model
from xlvin.errors import InputError
from xlvin.planning import world_model_files
from xlvin.planning.config import LearnerConfig
from xlvin.planning.learner import Learner
from xlvin.planning.training.particle_filter import ParticleFilterConfig, run_particle_filter


class PointOnLineEnv(gym.Env):
    """A point moves left or right in [-1, 1]. The reward is its negative distance to 0.5.

    The observation is the position, or an image of the point if `use_images` is True.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, use_images=False):
        self.use_images = use_images
        self.observation_space = spaces.Box(0, 255, (1, 8, 20), np.uint8) if use_images else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1)
        self.step_count = 0
        return self.make_observation(self.position), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.2 * action - 0.1, -1, 1)
        self.step_count += 1
        return self.make_observation(self.position), -abs(self.position - 0.5), False, self.step_count == 10, {}

    def make_observation(self, position):
        if not self.use_images:
            return np.float32([position])
        pixel_row = 255 * np.exp(-20 * (np.linspace(-1, 1, 20) - position) ** 2)
        return np.tile(pixel_row, (1, 8, 1)).astype(np.uint8)


@pytest.fixture(scope="module")
def state_model():
    """An XLVIN model that was trained on positions."""
    policy_kwargs = {"hidden_size": 32}
    model = XLVIN(XLVINPolicy, PointOnLineEnv(), fit_every=300, gradient_steps=150, seed=0, policy_kwargs=policy_kwargs)
    return model.learn(300)


@pytest.fixture(scope="module")
def world_model_path(state_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("world_model") / "point_on_line.safetensors"
    save_world_model(state_model, path)
    return path


def test_image_encoder_recovers_state_under_frozen_world_model(state_model, world_model_path, tmp_path):
    env = PointOnLineEnv(use_images=True)
    copied_path = tmp_path / "copy"
    copied_path.write_bytes(world_model_path.read_bytes())
    model = XLVIN(
        XLVINPolicy, env, fit_every=300, gradient_steps=100, seed=1, policy_kwargs={"world_model": copied_path}
    )
    model.learn(300).save(tmp_path / "model")
    copied_path.unlink()  # loading must not need the world model file

    loaded_model = XLVIN.load(tmp_path / "model")
    planner = loaded_model.policy.planner
    positions = np.linspace(-0.9, 0.9, 10)
    images = np.array([env.make_observation(position) for position in positions])
    # `planner.search` contains the world model and the critic, which must stay frozen.
    expected_weights = copy_state_dict(state_model.policy.planner.search)
    assert matches_state_dict(planner.search, {**expected_weights, "sample_states": planner.search.sample_states})
    expected_states = state_model.policy.planner.encoder(torch.tensor(positions).float())
    torch.testing.assert_close(planner.encoder(torch.tensor(images).float()), expected_states, atol=0.3, rtol=0)
    assert loaded_model.predict(images[[0, 4, 9]], deterministic=True)[0].tolist() == [1, 1, 0]


def test_callback_trains_vector_encoder_under_frozen_world_model(state_model, world_model_path):
    model = make_small_model(PointOnLineEnv(), world_model=world_model_path)
    planner = model.learn(64, make_fast_world_model_callback()).policy.planner
    assert planner.encoder.is_trained
    assert matches_state_dict(
        state_model.policy.planner.search.world_model, copy_state_dict(planner.search.world_model)
    )


@torch.no_grad()
def test_particle_filter_distinguishes_mirrored_states_with_equal_reward(state_model):
    planner = state_model.policy.planner
    training_data = Learner(planner, LearnerConfig(), seed=0).build_training_data(0.99, np.asarray)
    initial_particles = planner.encoder(torch.linspace(-1, 1, 64))
    indices, inferred_states = run_particle_filter(
        planner.search.world_model, initial_particles, training_data, ParticleFilterConfig()
    )
    positions = training_data.get_column("successors", indices)  # the next observations
    error_to_true_state = (inferred_states - planner.encoder(positions)).abs()
    error_to_mirrored_state = (inferred_states - planner.encoder(1 - positions)).abs()  # reflected about 0.5
    has_distinct_mirror = (positions > 0) & ((positions - 0.5).abs() > 0.2)
    assert (error_to_true_state < error_to_mirrored_state)[has_distinct_mirror].float().mean() > 0.75


def test_save_world_model_does_not_overwrite_existing_file(state_model, world_model_path):
    with pytest.raises(FileExistsError):
        save_world_model(state_model, world_model_path)


def test_save_world_model_rejects_model_without_trained_world_model(tmp_path):
    with pytest.raises(InputError, match="no fitted world model"):
        save_world_model(make_small_model(), tmp_path / "world_model")


def test_invalid_or_incompatible_world_model_raises_input_error(state_model, world_model_path, tmp_path, monkeypatch):
    (tmp_path / "partial").write_bytes(world_model_path.read_bytes()[:-9])
    world_model_file = world_model_files.WORLD_MODEL_FILE
    with world_model_file.read(world_model_path) as (header, weights):
        del weights["sample_states"]
        world_model_file.write(tmp_path / "incomplete", header, weights)
    with monkeypatch.context() as patch:
        patch.setattr(world_model_files, "WORLD_MODEL_FILE", dataclasses.replace(world_model_file, format=99))
        save_world_model(state_model, tmp_path / "newer")
    for env, policy_kwargs, message in [
        (PointOnLineEnv(use_images=True), {"world_model": tmp_path / "missing"}, "no world model file"),
        (PointOnLineEnv(use_images=True), {"world_model": tmp_path / "partial"}, "truncated"),
        (PointOnLineEnv(use_images=True), {"world_model": tmp_path / "newer"}, "format 99"),
        (PointOnLineEnv(use_images=True), {"world_model": tmp_path / "incomplete"}, "do not match its header"),
        (PointOnLineEnv(use_images=True), {"world_model": world_model_path, "hidden_size": 8}, "hidden_size=32"),
        (PointOnLineEnv(use_images=True), {"world_model": world_model_path, "executor": "none"}, "needs an executor"),
        ("Acrobot-v1", {"world_model": world_model_path}, "is for actions with"),
    ]:
        with pytest.raises(InputError, match=message):
            XLVIN(XLVINPolicy, env, policy_kwargs=policy_kwargs)


def test_world_model_without_callback_raises_input_error(world_model_path):
    with pytest.raises(InputError, match="WorldModelCallback"):
        make_small_model(PointOnLineEnv(use_images=True), world_model=world_model_path).learn(32)
