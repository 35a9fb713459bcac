"""`select_action`, `record_transition` and `update_planner`, action masks, and histories."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import NoiseEnv, get_stored_transitions
from plants import IntegratorEnv, MaskedEnv, collect_log
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from xlvin import XLVIN, XLVINPolicy, export_onnx
from xlvin.agents.collection import get_observation_transform
from xlvin.errors import InputError


def make_model(env, has_env=True, **kwargs):
    given_spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    return XLVIN(XLVINPolicy, env if has_env else None, **{"seed": 0, "gradient_steps": 30} | given_spaces | kwargs)


def run_control_loop(model, env, step_count):
    observation = env.reset(seed=0)[0]
    for _ in range(step_count):
        action = model.select_action(observation, env.action_masks() if isinstance(env, MaskedEnv) else None)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        model.record_transition(observation, action, reward, next_observation, terminated, truncated)
        model.update_planner()
        observation = env.reset()[0] if terminated or truncated else next_observation


@pytest.mark.parametrize(
    ("make_env", "history_length"), [(IntegratorEnv, 0), (IntegratorEnv, 2), (lambda: MaskedEnv(spaces.Discrete(4)), 1)]
)
def test_a_control_loop_takes_the_same_actions_as_learn(make_env, history_length):
    kwargs = {"policy_kwargs": {"history_length": history_length, "memory": False}, "gradient_steps": 10}
    expected = make_model(make_env(), **kwargs).learn(240)
    model = make_model(make_env(), has_env=False, **kwargs)
    run_control_loop(model, make_env(), 240)
    assert get_stored_transitions(model) == get_stored_transitions(expected)
    assert model.num_timesteps == 240


def test_only_update_planner_trains():
    model = make_model(IntegratorEnv(), has_env=False)
    for row in zip(*collect_log(IntegratorEnv(), model.select_action, 30), strict=True):
        model.record_transition(*row)
    with pytest.raises(InputError, match="observation"):
        model.select_action([np.nan])
    with pytest.raises(InputError, match="action"):
        model.record_transition([0], [9], 0, [0], False, False)
    assert not model.learner.has_fitted
    assert [model.update_planner(), model.update_planner()] == [True, False]
    assert model.policy.planner.fitted_transition_count == 30


def test_select_action_refuses_to_act_randomly_with_untrained_logs():
    model = make_model(IntegratorEnv(), has_env=False)
    model.add_transitions(*collect_log(IntegratorEnv(), lambda _: [0.0], 200))
    with pytest.raises(InputError, match="Call learn_offline"):
        model.select_action([0.0])


def test_a_failed_save_keeps_the_previous_file(tmp_path, monkeypatch):
    model = make_model(IntegratorEnv()).learn(5)
    model.save(tmp_path / "new" / "model")
    model.learn(5)

    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "new" / "model")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.zip"]
    assert len(get_stored_transitions(XLVIN.load(tmp_path / "new" / "model"))) == 5


@pytest.mark.parametrize(
    ("action_space", "policy_kwargs"),
    [
        (spaces.Discrete(4), {}),
        (spaces.Discrete(4), {"executor": "none"}),
        (spaces.MultiDiscrete([3, 2]), {}),
        (spaces.MultiDiscrete([3, 3, 3]), {"proposal": "policy"}),
        (spaces.MultiDiscrete([3, 3]), {"proposal": "sampler"}),
        (spaces.MultiBinary(2), {}),
    ],
)
def test_no_masked_action_is_taken(action_space, policy_kwargs):
    envs = make_vec_env(lambda: MaskedEnv(action_space), 2)
    model = XLVIN("MlpPolicy", envs, seed=0, gradient_steps=20, policy_kwargs=policy_kwargs).learn(260)
    model.save(file := io.BytesIO())
    model, env = XLVIN.load(file), MaskedEnv(action_space)
    np.testing.assert_array_equal(*map(model.policy.planner.transitions.get_column, ("masks", "observations")))
    observation = env.reset(seed=0)[0]
    for step in range(20):
        action = model.predict(observation, deterministic=step % 2 == 0, action_masks=env.action_masks())[0]
        observation = env.step(action)[0]


def test_values_exclude_masked_actions_and_masks_are_predicted(tmp_path):
    model = make_model(MaskedEnv(spaces.Discrete(3)), gradient_steps=200, gamma=0.5).learn(400)
    masks = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 1], [1, 0, 1]], np.float32)
    assert model.predict(masks, deterministic=True)[0].tolist() == [0, 1, 2, 2]
    planner = model.policy.planner
    values = planner.search.estimate_values(planner.encoder(torch.from_numpy(masks)))[:, 0].detach()
    np.testing.assert_allclose(values - values[0], [0, 1, 2, 2], atol=0.4)
    with pytest.raises(InputError, match="action_masks"):
        model.predict(masks[0], action_masks=[False] * 3)
    with pytest.raises(InputError, match="NaN"):
        model.predict(masks[2] * np.nan, deterministic=True, action_masks=masks[2])
    with pytest.raises(InputError, match="cannot be combined with action masks"):
        export_onnx(model, tmp_path / "model.onnx")


def test_the_tabular_model_does_not_explore_towards_masked_actions():
    model = XLVIN("MlpPolicy", None, observation_space=spaces.Discrete(1), action_space=spaces.Discrete(2))
    zeros = np.zeros(20, int)
    model.add_transitions(zeros, zeros, zeros - 1, zeros, zeros, zeros, np.tile([True, False], (20, 1)))
    model.learn_offline()
    optimistic_values = model.policy.planner.search.action_values[0, :, 1]
    assert optimistic_values[1] < optimistic_values[0] < 0


@pytest.mark.parametrize(
    "space",
    [spaces.Box(-1, 1, (2, 2)), spaces.Discrete(3), spaces.Dict(a=spaces.Box(-1, 1, (1,)), b=spaces.Discrete(2))],
)
def test_the_history_in_predict_equals_the_one_in_training(space):
    env = NoiseEnv(space)
    model = make_model(env, policy_kwargs={"history_length": 3})
    states, is_start, rows, observation = [None], True, [], env.reset(seed=0)[0]
    for _ in range(40):
        action, state = model.predict(observation, states[-1], np.array([is_start]))
        next_observation, reward, is_start, _, _ = env.step(action)
        rows.append((observation, action, reward, next_observation, is_start, False))
        states.append(state)
        observation = env.reset()[0] if is_start else next_observation
    model.add_transitions(*map(list, zip(*rows, strict=True)))
    model.learn(1)
    training_data = model.learner.build_training_data(0.9, get_observation_transform(model))
    expected = np.concatenate([state[0] for state in states[1:]])
    successors = training_data.get_column("successors", np.arange(40))
    np.testing.assert_array_equal(successors[:, -expected.shape[1] :], expected)
    continued = np.flatnonzero([not row[4] for row in rows[:-1]])
    np.testing.assert_array_equal(training_data.get_column("observations", continued + 1), successors[continued])


@pytest.mark.parametrize(("delay", "history_length"), [(0, 0), (2, 0), (2, 2)])
def test_a_delay_is_reported_unless_the_history_covers_it(delay, history_length, recwarn):
    env = IntegratorEnv(delay=delay)
    env.action_space.seed(0)
    model = make_model(env, policy_kwargs={"history_length": history_length})
    model.add_transitions(*collect_log(env, lambda _: env.action_space.sample(), 400))
    state_error = model.learn_offline(80).state_error
    messages = [str(warning.message) for warning in recwarn if "history_length" in str(warning.message)]
    if delay > history_length:
        assert len(messages) == 1
        assert '{"history_length": 2}' in messages[0]
    else:
        assert not messages
        assert state_error < 0.5


def test_unsupported_uses_of_a_history_are_named(tmp_path):
    with pytest.raises(InputError, match="history_length=2 requires the XLVIN algorithm"):
        PPO(XLVINPolicy, IntegratorEnv(), policy_kwargs={"history_length": 2})
    model = make_model(IntegratorEnv(), policy_kwargs={"history_length": 2})
    with pytest.raises(InputError, match="state has shape"):
        model.predict(np.zeros((2, 1)), model.predict(np.zeros(1))[1])
    model.predict(np.zeros(1))
    with pytest.warns(UserWarning, match="3 times in a row without state"):
        [model.predict(np.zeros(1)) for _ in range(2)]
    with pytest.raises(InputError, match="cannot be combined with history_length"):
        export_onnx(model, tmp_path / "model.onnx")
