"""Image, `Dict` and categorical observations."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    CatchEnv,
    CounterEnv,
    NoiseEnv,
    copy_state_dict,
    make_fast_world_model_callback,
    make_small_model,
    matches_state_dict,
)
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from xlvin import XLVIN, XLVINPolicy
from xlvin.agents.packing import pack_observations, unpack_observations
from xlvin.errors import InputError
from xlvin.evaluation.episodes import run_episodes
from xlvin.planning.data.observations import concatenate_entries, split_into_dict
from xlvin.planning.encoders.images import Convolutions
from xlvin.planning.graphs.table_search import TableSearch

IMAGE_SPACE = spaces.Box(0, 255, (1, 14, 14), np.uint8)
DICT_SUBSPACES = [
    IMAGE_SPACE,
    spaces.Box(-9, 9, (2, 3), np.float64),
    spaces.Box(0, 1, (3,), bool),
    spaces.Discrete(4),
    spaces.MultiDiscrete([2, 5]),
    spaces.MultiBinary(3),
]


def wrap_with_dict_observation(counter_env):
    """Give a `CounterEnv` a Dict observation: the env's array, which `reuse_array` affects, and a new scalar."""
    space = spaces.Dict(counts=counter_env.observation_space, is_first_step=spaces.Discrete(2))
    return gym.wrappers.TransformObservation(
        counter_env, lambda observation: {"counts": observation, "is_first_step": int(observation[0] == 1)}, space
    )


def compute_mean_squared_latent_distance(model, env):
    """Return the mean squared distance per dimension between the embeddings of distinct initial observations."""
    observations = np.unique([env.reset(seed=seed)[0] for seed in range(50)], axis=0)
    with torch.no_grad():
        return float(2 * model.policy.planner.encoder(torch.as_tensor(observations).float()).var(0).mean())


@given(st.lists(st.sampled_from(DICT_SUBSPACES), min_size=1, max_size=4), st.integers(1, 3))
def test_dict_observations_round_trip_through_packing_and_concatenation(subspaces, batch_size):
    space = spaces.Dict({f"key {index}": subspace for index, subspace in enumerate(subspaces)}, seed=0)
    batch = {key: np.array([subspace.sample() for _ in range(batch_size)]) for key, subspace in space.items()}
    packed = pack_observations(dict(reversed(batch.items())), space)
    assert packed.nbytes == sum(values.nbytes for values in batch.values())
    np.testing.assert_equal(unpack_observations(packed, space), batch)
    concatenated = concatenate_entries(batch, space, torch.float64)
    np.testing.assert_equal({key: entry.numpy() for key, entry in split_into_dict(concatenated, space).items()}, batch)


@given(st.integers(5, 130), st.integers(5, 130), st.integers(1, 4), st.booleans(), st.booleans())
def test_cnn_feature_count_is_bounded_for_any_image_shape(rows, columns, channels, is_channels_last, is_frame_stack):
    frame_shape = (rows, columns, channels) if is_channels_last else (channels, rows, columns)
    shape = (2, *frame_shape) if is_frame_stack else frame_shape
    cnn = Convolutions(spaces.Box(0, 1, shape))
    channels_first_images = cnn.to_channels_first(torch.rand(3, *shape))
    assert channels_first_images.shape[1:] == ((2 if is_frame_stack else 1) * channels, rows, columns)
    assert cnn(channels_first_images).shape == (3, cnn.size)
    assert cnn.size <= 32 * 12 * 12


def test_xlvin_learns_catch_from_pixels():
    model = XLVIN(XLVINPolicy, CatchEnv(), seed=0, gradient_steps=100, fit_every=100).learn(1500)
    assert run_episodes(model, [CatchEnv() for _ in range(30)], 30).returns.mean() > 0.8  # a random policy gets 0.14


def test_latents_separate_without_rewards():
    env = gym.wrappers.TransformReward(CatchEnv(), lambda _: 0.0)  # so that the value loss cannot separate states
    model = XLVIN(XLVINPolicy, gym.wrappers.TimeLimit(env, 6), seed=0, gradient_steps=60, fit_every=300)
    assert compute_mean_squared_latent_distance(model, env) < 0.1
    distance = compute_mean_squared_latent_distance(model.learn(300).learn(300), env)
    assert distance > 0.6


def test_callback_trains_custom_extractor_except_frozen_layers_and_batch_norm_statistics():
    class PartlyFrozenExtractor(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 6)
            self.frozen_layer = torch.nn.Linear(196, 6).requires_grad_(False)
            self.head = torch.nn.Linear(6, 6)
            self.batch_norm = torch.nn.BatchNorm1d(6)

        def forward(self, images):
            assert images.max() <= 1  # scaled as in SB3's preprocessing
            return self.head(self.batch_norm(self.frozen_layer(images.flatten(1))))

    model = make_small_model(NoiseEnv(IMAGE_SPACE), features_extractor_class=PartlyFrozenExtractor)
    # Builds the planner that `WorldModelCallback` trains. Its encoder starts with its own copy of the extractor.
    extractor = model.policy.switch_to_fitted_mode().encoder.first.extractor
    initial_frozen_state = copy_state_dict(extractor.frozen_layer)
    initial_head_state = copy_state_dict(extractor.head)
    initial_running_mean = extractor.batch_norm.running_mean.clone()
    model.learn(64, make_fast_world_model_callback())
    assert matches_state_dict(extractor.frozen_layer, initial_frozen_state)
    assert not matches_state_dict(extractor.head, initial_head_state)
    assert torch.equal(extractor.batch_norm.running_mean, initial_running_mean)


def test_xlvin_trains_on_atari_and_stores_frames_as_uint8():
    pytest.importorskip("ale_py")
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
    model = XLVIN("CnnPolicy", env, buffer_size=100, fit_every=20, gradient_steps=1, seed=0)
    initial_encoder_state = copy_state_dict(model.policy.planner.encoder)
    frames = model.learn(30).policy.planner.transitions[:].observations
    assert (frames.dtype, frames.shape) == (np.uint8, (30, 4, 84, 84))
    assert not matches_state_dict(model.policy.planner.encoder, initial_encoder_state)
    assert env.action_space.contains(model.predict(env.reset())[0][0])


@pytest.mark.parametrize("reuse_array", [False, True])
def test_dict_observations_are_stored_unnormalized_with_correct_next_observations(reuse_array):
    counter_env = CounterEnv(3, truncate=True, reuse_array=reuse_array)
    env = VecNormalize(make_vec_env(lambda: wrap_with_dict_observation(counter_env)), norm_obs_keys=["counts"])
    transitions = XLVIN(XLVINPolicy, env, gradient_steps=1).learn(12).policy.planner.transitions[:]
    counts = unpack_observations(transitions.observations, env.observation_space)["counts"]
    next_counts = unpack_observations(transitions.successors, env.observation_space)["counts"]
    assert len(counts) == 12
    np.testing.assert_allclose(next_counts[:, 0], counts[:, 0] + 1, atol=1e-4)


def test_nan_in_dict_observation_raises_input_error_with_step_number():
    with pytest.raises(InputError, match="observation that is NaN or infinite at step 7"):
        XLVIN(XLVINPolicy, wrap_with_dict_observation(CounterEnv(fault=(7, "observation", np.nan)))).learn(20)


def test_small_multi_discrete_observation_space_uses_tabular_model():
    space = spaces.MultiDiscrete([4, 4])
    env = gym.wrappers.TransformObservation(gym.make("FrozenLake-v1"), lambda cell: np.array(divmod(cell, 4)), space)
    assert isinstance(XLVIN(XLVINPolicy, env, seed=0).learn(40).policy.planner.search, TableSearch)
