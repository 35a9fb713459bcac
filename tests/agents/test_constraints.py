"""Constraint functions and fallback policies."""

import io

import numpy as np
import pytest
from gymnasium import spaces
from helpers import NoiseEnv
from plants import IntegratorEnv, MaskedEnv, collect_log, compute_mean_return, make_proportional_controller
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from xlvin import XLVIN, XLVINPolicy, export_onnx
from xlvin.errors import InputError


def compute_excess(observations):
    return observations[:, 0] - 1


@pytest.fixture(scope="module")
def saved_model():
    """A model that was trained without a constraint to reach 2, in a system with a delay."""
    env = IntegratorEnv(target=2, delay=1)
    env.action_space.seed(0)
    model = XLVIN("MlpPolicy", env, seed=0, policy_kwargs={"history_length": 1})
    model.add_transitions(*collect_log(env, lambda _: env.action_space.sample(), 600))
    model.learn_offline(200)
    model.save(file := io.BytesIO())
    return file.getvalue()


def test_the_filter_holds_the_constraint_in_predict_and_in_training(saved_model):
    env = IntegratorEnv(target=2, delay=1)
    model = XLVIN.load(io.BytesIO(saved_model), env=env)
    compute_mean_return(env, model, 1)
    assert max(env.positions) > 1.5
    model.constraint_function, env.positions = compute_excess, []
    compute_mean_return(env, model, 2)
    assert 0.6 < max(env.positions) <= 1
    model.learn(60)
    assert max(env.positions) <= 1
    assert model.policy.safety.replacement_count > 0


def test_the_fallback_policy_acts_only_where_no_action_is_safe(saved_model):
    model = XLVIN.load(io.BytesIO(saved_model), constraint_function=compute_excess, fallback_policy=lambda _: [-0.125])
    actions = model.predict(np.float32([[-1], [1.5]]), deterministic=True)[0]
    assert actions[0] > 1
    assert actions[1] == -0.125
    assert model.policy.safety.fallback_count == 1
    model.fallback_policy = None
    assert model.predict(np.float32([1.5]), deterministic=True)[0] == -2


def test_the_fallback_policy_acts_during_the_warmup():
    model = XLVIN("MlpPolicy", IntegratorEnv(), gradient_steps=5, fallback_policy=make_proportional_controller()).learn(
        50
    )
    stored = model.policy.planner.transitions[:]
    np.testing.assert_allclose(stored.actions, -0.5 * stored.observations)
    assert model.learner.freedom == 0
    with pytest.raises(InputError, match="fallback_policy returned an invalid action"):
        XLVIN("MlpPolicy", IntegratorEnv(), fallback_policy=lambda _: [3]).learn(1)


def test_a_constraint_combines_with_masks_and_its_violations_are_logged():
    model = XLVIN("MlpPolicy", MaskedEnv(spaces.Discrete(3)), gradient_steps=5, constraint_function=lambda x: x[:, :2])
    logs = []
    with pytest.warns(UserWarning, match="cannot be enforced until"):
        model.learn(40, lambda *_: logs.append(dict(model.logger.name_to_value)) or True, log_interval=100)
    successors = model.policy.planner.transitions.get_column("successors")
    assert logs[-1]["constraint/violations"] == successors[:39, :2].any(1).sum()
    assert logs[-1]["constraint/fallbacks"] > 0


def test_a_saved_constraint_cannot_be_dropped_silently(tmp_path):
    model, observation = XLVIN("MlpPolicy", IntegratorEnv(), constraint_function=compute_excess), np.zeros(1)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    with pytest.raises(InputError, match=r"XLVIN.load\(path, constraint_function=...\)"):
        XLVIN.load(tmp_path / "model")
    with pytest.raises(InputError, match="saved with a constraint_function"):
        XLVINPolicy.load(tmp_path / "policy").predict(observation)
    other_model = XLVIN("MlpPolicy", IntegratorEnv())
    other_model.set_parameters(str(tmp_path / "model"))
    for call in (other_model.predict, other_model.select_action):
        with pytest.raises(InputError, match="saved with a constraint_function"):
            call(observation)
    with pytest.raises(InputError, match="cannot be combined with constraint_function"):
        export_onnx(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="Did you mean 'constraint_function'"):
        XLVIN.load(tmp_path / "model", constraint_fn=compute_excess)
    assert XLVIN.load(tmp_path / "model", constraint_function=compute_excess).constraint_function is compute_excess
    assert XLVIN.load(tmp_path / "model", constraint_function=None).predict(observation)[0].shape == (1,)


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: x[0] - 1, "must return the shape"), (lambda x: x * np.nan, "returned NaN")]
)
def test_an_invalid_result_of_the_function_is_named(saved_model, function, message):
    with pytest.raises(InputError, match=message):
        XLVIN.load(io.BytesIO(saved_model), constraint_function=function).predict(np.zeros(1))


def test_unsupported_combinations_are_named():
    with pytest.raises(InputError, match="cannot be combined with a learned latent, the tabular model"):
        XLVIN("MlpPolicy", NoiseEnv(spaces.Discrete(3)), constraint_function=compute_excess)
    with pytest.raises(InputError, match="cannot be combined with VecNormalize"):
        XLVIN("MlpPolicy", VecNormalize(make_vec_env(IntegratorEnv)), constraint_function=compute_excess)
