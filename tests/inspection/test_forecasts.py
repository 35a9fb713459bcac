"""The forecast of an explanation, and `explain` with histories, masks and constraints."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import CounterEnv, NoiseEnv, make_small_model
from plants import IntegratorEnv, MaskedEnv, collect_log, make_proportional_controller
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from xlvin import XLVIN, explain
from xlvin.errors import InputError
from xlvin.inspection import transitions
from xlvin.inspection.tables import LINE_WIDTH_CHARACTERS, MAX_PRINTED_FEATURES
from xlvin.planning.constraints import FilteredActions, SafetyFilter


@pytest.fixture(autouse=True)
def reduce_transition_count(monkeypatch):
    monkeypatch.setattr(transitions, "EVALUATION_TRANSITION_COUNT", 30)


def train_online(env):
    return XLVIN("XLVINPolicy", env, seed=0, gradient_steps=10, fit_every=40).learn(40)


@pytest.fixture(scope="module")
def history_model():
    """A model without an env, of a position that follows the action after one step."""
    env = IntegratorEnv(delay=1)
    model_spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    model = XLVIN("MlpPolicy", None, seed=0, policy_kwargs={"history_length": 1}, **model_spaces)
    model.add_transitions(*collect_log(env, make_proportional_controller(noise_std=1.0), 200))
    model.learn_offline(60)
    return model


@pytest.fixture
def constrained_model(history_model):
    yield history_model
    history_model.constraint_function = history_model.fallback_policy = None


def make_state(position, action):
    """Return the `state` after `action` was taken at `position`."""
    return (np.float32([[position, action / 2, 1]]),)


def test_forecast_follows_history(history_model):
    observation = np.float32([-0.5])
    for action in (-1.5, 1.5):
        state = make_state(-0.5, action)
        explanation = explain(history_model, observation, state=state, depth=3, feature_names=["position"])
        forecast = explanation.forecast
        assert explanation.action == history_model.predict(observation, state, deterministic=True)[0]
        assert forecast.actions[0] == explanation.action
        assert forecast.means.shape == forecast.stds.shape == (4, 1)
        assert forecast.means[:2, 0] == pytest.approx([-0.5, -0.5 + 0.2 * action], abs=0.12)
        assert forecast.stds[0] == 0 < forecast.stds[1]
        assert explanation.memory.nodes.shape[1] == 1
        assert explanation.memory.coordinate_names == ["position"]
        assert "position" in str(explanation)
        assert "state is None" not in str(explanation)
    assert "state is None" in str(explain(history_model, observation))


def test_stored_and_collected_transitions_have_histories(history_model):
    with torch.no_grad():
        stored = transitions.encode_stored_transitions(history_model, np.arange(30))
        collected = transitions.collect_transitions(history_model, IntegratorEnv(delay=1), seed=0)
    for encoded in (stored, collected):
        has_history = encoded.states[:, -1].bool()
        assert (~has_history).nonzero()[:, 0].tolist() == [0, 20]
        torch.testing.assert_close(encoded.states[1:20], encoded.next_states[:19])
        np.testing.assert_allclose(encoded.next_states[:, -2], encoded.actions[:, 0] / 2, atol=1e-6)
    depth_1 = explain(history_model, np.zeros(1)).errors.by_depth[0]
    assert depth_1.state_error < depth_1.baseline_state_error / 2 < 0.3  # the history's actions are not compared


@pytest.mark.parametrize(
    ("limit", "fallback_policy", "expected_intervention", "expected_text"),
    [
        (1000, None, None, "Margin"),
        (-1000, None, "least_violation", "least unsafe"),
        (-1000, lambda _: np.float32([1.25]), "fallback_policy", "Action 1.25: no action is predicted to be safe"),
    ],
)
def test_interventions_are_reported_and_not_counted(
    constrained_model, tmp_path, limit, fallback_policy, expected_intervention, expected_text
):
    model, observation = constrained_model, np.float32([-0.5])
    unconstrained_action = model.predict(observation, deterministic=True)[0]
    model.constraint_function, model.fallback_policy = (lambda x: x[:, 0] - limit), fallback_policy
    safety = model.policy.safety
    previous_attributes = vars(safety).copy()
    explanation = explain(model, observation, IntegratorEnv(delay=1), depth=2)
    assert model.policy.safety is safety
    assert vars(safety) == previous_attributes
    assert (explanation.intervention, explanation.proposed_action) == (expected_intervention, unconstrained_action)
    assert explanation.action == model.predict(observation, deterministic=True)[0]
    assert expected_text in str(explanation)
    forecast, config = explanation.forecast, safety.safety_filter.config
    assert len(forecast.actions) == config.horizon
    np.testing.assert_allclose(forecast.margins, limit - forecast.means - config.margin_stds * forecast.stds)
    if fallback_policy is not None:
        explanation.draw(tmp_path / "explanation.png")


def test_forecast_starts_with_replacement_of_safety_filter(constrained_model, monkeypatch):
    replacement = FilteredActions(np.float32([[1.75]]), is_replaced=np.ones(1, bool), is_safe=np.ones(1, bool))
    monkeypatch.setattr(SafetyFilter, "filter_actions", lambda *_: replacement)
    constrained_model.constraint_function = lambda x: x[:, 0] - 1000
    explanation = explain(constrained_model, np.zeros(1))
    assert explanation.intervention == "safety_filter"
    assert explanation.action == explanation.forecast.actions[0] == 1.75 != explanation.proposed_action
    assert explanation.summary.startswith("Action 1.75: the safety filter replaced the planner's action")


@pytest.mark.parametrize("action_space", [spaces.Discrete(4), spaces.MultiDiscrete([9, 9])], ids=["all", "sampled"])
def test_masked_and_repeated_actions_are_not_shown(action_space, tmp_path):
    env = MaskedEnv(action_space)  # raises on a masked action
    model = train_online(env)
    codec = model.policy.planner.actions
    for seed in range(3):
        observation, masks = env.reset(seed=seed)[0], env.action_masks()
        explanation = explain(model, observation, env, action_masks=masks)
        assert explanation.action.tolist() == model.predict(observation, None, None, True, masks)[0].tolist()
        assert codec.is_permitted(explanation.candidates, masks[None]).all()
        assert len(explanation.branches) <= len(explanation.candidates) == len(explanation.values)
        for siblings in (explanation.branches, *(branch.children for branch in explanation.branches)):
            assert len({branch.label for branch in siblings}) == len(siblings)
    masks = codec.encode(np.array([action_space.sample() * 0 + 3]))[0]
    explanation = explain(model, observation, action_masks=masks)
    assert (explanation.action == 3).all()
    assert len(explanation.branches) <= 1
    assert "Not shown" in str(explanation)
    explanation.draw(tmp_path / "explanation.png")


def test_forecast_is_in_env_units_under_vecnormalize():
    env = VecNormalize(DummyVecEnv([lambda: NoiseEnv(spaces.Box(100, 300, (2,)))]))
    model = train_online(env)
    forecast = explain(model, env.normalize_obs(np.float32([150, 250])), depth=1).forecast
    assert forecast.means[0] == pytest.approx([150, 250])
    assert np.all((forecast.means[1] > 50) & (forecast.means[1] < 350) & (forecast.stds[1] > 5))
    assert forecast.scales == pytest.approx(200 / np.sqrt(12), rel=0.3)


def test_text_of_many_dict_features_has_bounded_width(tmp_path):
    space = spaces.Dict(level=spaces.Box(0, 1, (2, 10)), mode=spaces.Discrete(3))
    model = train_online(NoiseEnv(space))
    forecast = explain(model, space.sample()).forecast
    assert forecast.feature_names[-2:] == ["level[1,9]", "mode"]
    assert set(forecast.means[:, -1]) <= {0, 1, 2}
    assert np.isnan(forecast.stds[:, -1]).all()
    explanation = explain(model, space.sample(), feature_names=[f"sensor $_{'x' * 80}_$ {i}" for i in range(21)])
    assert max(map(len, str(explanation).splitlines())) <= LINE_WIDTH_CHARACTERS
    assert str(explanation).count("sensor") == MAX_PRINTED_FEATURES
    explanation.draw(tmp_path / "explanation.png")


def test_forecast_ends_before_predicted_termination():
    model = train_online(CounterEnv(1))
    *_, output_bias = model.policy.planner.search.world_model.outcomes.parameters()
    output_bias.data[2] = 100  # the logit of termination
    explanation = explain(model, np.float32([0, -1]))
    assert explanation.forecast is None
    assert "predicted to terminate by step 1" in str(explanation)


def test_invalid_names_state_and_masks_are_rejected(history_model):
    for options, expected_message in [
        ({"feature_names": ["a", "b"]}, "must have 1 name, .* got 2"),
        ({"feature_names": "a"}, "list of strings"),
        ({"feature_names": [1]}, "list of strings"),
        ({"state": (np.zeros((1, 9)),)}, "state has shape"),
        ({"action_masks": [True]}, "require a Discrete"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            explain(history_model, np.zeros(1), **options)
    with pytest.raises(InputError, match="takes no action_masks"):
        explain(make_small_model(gym.make("CartPole-v1")), np.zeros(4), action_masks=[True, False])
