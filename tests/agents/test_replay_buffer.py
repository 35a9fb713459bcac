"""`XLVIN.replay_buffer`, a view of the planner's transitions, and replay buffer files."""

import copy
import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SPACES, CounterEnv, NoiseEnv, get_stored_transitions
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from xlvin import XLVIN, XLVINPolicy
from xlvin.errors import InputError

ASYMMETRIC_BOX = spaces.Box(np.float32([0, -100]), np.float32([1, 300]))
DICT_SPACE = spaces.Dict(cell=spaces.Discrete(3), speed=SPACES["float64"])


@pytest.fixture(autouse=True)
def limit_gradient_steps(monkeypatch):
    monkeypatch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 1)


def make_xlvin(env, **kwargs):
    policy_kwargs = {"memory": False, "hidden_size": 4, "depth": 1}
    defaults = {"seed": 0, "fit_every": 1000, "buffer_size": 300, "policy_kwargs": policy_kwargs}
    return XLVIN(XLVINPolicy, env, **defaults | kwargs)


def save_buffer(model):
    """Return the bytes of the model's replay buffer file."""
    model.save_replay_buffer(file := io.BytesIO())
    return file.getvalue()


def test_add_size_sample_and_reset_use_planner_transitions():
    model = make_xlvin(NoiseEnv(SPACES["float64"], ASYMMETRIC_BOX))
    observation, next_observation = np.array([[1.7e9 + 0.1]]), np.array([[1.7e9 + 0.2]])
    model.replay_buffer.add(
        observation, next_observation, np.array([[0, -1]]), [2], [1], [{"TimeLimit.truncated": True}]
    )
    assert get_stored_transitions(model) == [([1.7e9 + 0.1], [0.5, -100], 2, [1.7e9 + 0.2], False)]
    assert (model.replay_buffer.size(), model.replay_buffer.pos, model.replay_buffer.full) == (1, 1, False)
    expected_fields = [[[1.7e9 + 0.1]], [[0, -1]], [[1.7e9 + 0.2]], [[0]], [[2]]]
    assert [field.tolist() for field in model.replay_buffer.sample(1)[:5]] == expected_fields
    with pytest.raises(ValueError, match="read-only"):
        model.replay_buffer.rewards[0] = 1
    model.replay_buffer.reset()
    with pytest.raises(InputError, match="replay_buffer is empty"):
        model.replay_buffer.sample(1)


def test_sample_normalizes_with_given_env():
    model = make_xlvin(env := VecNormalize(make_vec_env(CounterEnv))).learn(1)
    observation, _, reward, *_ = get_stored_transitions(model)[0]
    samples = model.replay_buffer.sample(1, env)
    np.testing.assert_array_equal(samples.observations[0], env.normalize_obs(np.float32(observation)))
    assert samples.rewards.item() == env.normalize_reward(np.float32([reward]))[0]


@pytest.mark.parametrize("observation_space", [SPACES["float64"], SPACES["discrete"], DICT_SPACE])
@pytest.mark.parametrize(("env_count", "buffer_size"), [(1, 20), (3, 300), (3, 20)])
def test_saved_buffer_restores_transitions_and_fits_new_model(observation_space, env_count, buffer_size, tmp_path):
    env = make_vec_env(lambda: NoiseEnv(observation_space), env_count)
    source_model = make_xlvin(env, buffer_size=buffer_size).learn(30)
    source_model.save_replay_buffer(tmp_path / "buffer")
    new_model = make_xlvin(NoiseEnv(observation_space))
    new_model.load_replay_buffer(tmp_path / "buffer")
    assert get_stored_transitions(new_model) == get_stored_transitions(source_model)
    assert new_model.learner.has_fitted
    assert len(new_model.replay_buffer.sample(5).rewards) == 5


def test_sac_and_xlvin_exchange_buffers_with_scaled_actions():
    env = NoiseEnv(SPACES["vector"], ASYMMETRIC_BOX)
    sac = SAC("MlpPolicy", env, buffer_size=20).learn(10)
    model = make_xlvin(env)
    model.load_replay_buffer(io.BytesIO(save_buffer(sac)))
    scaled_actions = sac.replay_buffer.actions[:10, 0]
    actions = model.policy.planner.transitions[:].actions
    np.testing.assert_allclose(actions, sac.policy.unscale_action(scaled_actions), atol=1e-4)
    sac.load_replay_buffer(io.BytesIO(save_buffer(model)))
    assert type(sac.replay_buffer) is type(copy.deepcopy(model.replay_buffer)) is ReplayBuffer
    np.testing.assert_allclose(sac.learn(2).replay_buffer.actions[:10, 0], scaled_actions, atol=1e-6)
    assert sac.replay_buffer.size() == 12


@pytest.mark.parametrize("buffer_size", [8, 50])
@pytest.mark.parametrize("optimize_memory_usage", [False, True])
def test_dqn_buffer_is_loaded_in_chronological_order(buffer_size, optimize_memory_usage):
    env = CounterEnv(30 if optimize_memory_usage else 4, truncate=True)
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    dqn = DQN("MlpPolicy", env, buffer_size=buffer_size, **(options if optimize_memory_usage else {})).learn(20)
    model = make_xlvin(CounterEnv())
    model.load_replay_buffer(io.BytesIO(save_buffer(dqn)))
    assert get_stored_transitions(model) == env.log[-(buffer_size - optimize_memory_usage) :]


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "FrozenLake-v1"])
def test_loading_adds_only_transitions_that_model_has_not_received(env_id, tmp_path):
    model = make_xlvin(env_id).learn(40)
    model.save(tmp_path / "early_model")
    early_file = save_buffer(model)
    late_file = save_buffer(model.learn(20, reset_num_timesteps=False))
    other_file = save_buffer(make_xlvin(env_id, seed=1).learn(50))
    loaded_model = XLVIN.load(tmp_path / "early_model", gym.make(env_id))
    files = [early_file, late_file, early_file, other_file, other_file, late_file]
    for file, expected_size in zip(files, [40, 60, 60, 110, 110, 110], strict=True):
        loaded_model.load_replay_buffer(io.BytesIO(file))
        assert loaded_model.replay_buffer.size() == expected_size


def test_loading_does_not_repeat_transitions_that_model_has_evicted():
    model = make_xlvin("CartPole-v1").learn(60)
    file = save_buffer(model)
    model.policy.planner.transitions.keep_latest(40)
    model.load_replay_buffer(io.BytesIO(file))
    assert model.policy.planner.transitions.added_count == 60


def test_assigned_buffer_is_added():
    source_model, model = make_xlvin(CounterEnv()).learn(7), make_xlvin(CounterEnv())
    model.replay_buffer = source_model.replay_buffer
    assert get_stored_transitions(model) == get_stored_transitions(source_model)


@pytest.mark.parametrize(
    ("action_space", "action", "reward", "message"),
    [
        (ASYMMETRIC_BOX, [0.5, 250], 0, r"scaled to \[-1, 1\], got 250"),
        (ASYMMETRIC_BOX, [0, 0], np.nan, "reward that is NaN"),
        (spaces.Discrete(3), [3], 0, r"must be in Discrete\(3\), got 3"),
    ],
)
def test_invalid_transition_raises_input_error_and_adds_nothing(action_space, action, reward, message):
    model = make_xlvin(NoiseEnv(SPACES["vector"], action_space))
    buffer = ReplayBuffer(5, SPACES["vector"], action_space)
    observations = np.zeros((1, 3))
    buffer.add(observations, observations, np.zeros_like([action]), [0], [False], [{}])
    arguments = (observations, observations, np.array([action]), [reward], [False], [{}])
    buffer.add(*arguments)
    with pytest.raises(InputError, match=message):
        model.load_replay_buffer(io.BytesIO(pickle.dumps(buffer)))
    with pytest.raises(InputError, match=message):
        model.replay_buffer.add(*arguments)
    assert model.replay_buffer.size() == 0


def test_buffer_of_other_env_raises_input_error():
    with pytest.raises(InputError, match=r"observation shape \(2,\).*model has \(4,\)"):
        make_xlvin("CartPole-v1").load_replay_buffer(io.BytesIO(save_buffer(make_xlvin(CounterEnv()))))
