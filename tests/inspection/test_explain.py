"""`explain` with each type of planner."""

from collections.abc import Callable
from typing import NamedTuple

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
from PIL import Image
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from xlvin import XLVIN, XLVINDQNPolicy, XLVINPolicy, XLVINSACPolicy
from xlvin.errors import InputError
from xlvin.inspection import transitions
from xlvin.inspection.explainer import explain

OFF_POLICY_KWARGS = {"seed": 0, "learning_starts": 36, "batch_size": 8, "buffer_size": 64}


@pytest.fixture(autouse=True)
def reduce_transition_count(monkeypatch):
    monkeypatch.setattr(transitions, "EVALUATION_TRANSITION_COUNT", 60)


def train_model(env, steps=32, gradient_steps=2, **policy_kwargs):
    """Return a model after one fit."""
    options = {"gradient_steps": gradient_steps, "fit_every": steps, "policy_kwargs": policy_kwargs}
    return XLVIN(XLVINPolicy, env, seed=0, **options).learn(steps)


def assert_values_add_up(explanation):
    """Assert that every row of the printed plan that has a reward satisfies the formula in the notes."""
    header, *rows = next(part for part in str(explanation).split("\n\n") if part.startswith("Plan ")).splitlines()
    value_column = header.index("Value") + len("Value")
    for row in rows:
        value, terms = float(row[:value_column].split()[-1]), [float(cell) for cell in row[value_column:].split()]
        if terms:
            reward, discount, next_value, *estimate = terms
            expected_value = reward + discount * next_value
            if estimate:
                expected_value += (1 - explanation.trace_decay) * (estimate[0] - expected_value)
            assert value == pytest.approx(expected_value, rel=1e-4, abs=1e-4)
    assert "differ from this formula" not in str(explanation)


@pytest.fixture(scope="module")
def cartpole_model():
    return train_model("CartPole-v1", steps=160, gradient_steps=120)


class PlannerCase(NamedTuple):
    make_model: Callable[[], BaseAlgorithm]
    has_state_values: bool = True
    has_rollout_errors: bool = True


PLANNER_CASES = {
    "continuous actions": PlannerCase(lambda: train_model("Pendulum-v1")),
    "image latent": PlannerCase(lambda: train_model(CatchEnv())),
    "factored actions": PlannerCase(lambda: train_model(NoiseEnv(spaces.Box(-1, 1, (2,)), spaces.MultiBinary(8)))),
    "no skip connection": PlannerCase(lambda: train_model("MountainCar-v0", skip=False, depth=6)),
    "tabular": PlannerCase(lambda: train_model(NoiseEnv(spaces.MultiBinary(3), spaces.MultiBinary(2)), 200)),
    "no executor": PlannerCase(lambda: train_model("CartPole-v1", executor="none"), has_rollout_errors=False),
    "end-to-end tree": PlannerCase(lambda: make_small_model().learn(32), False, False),
    "end-to-end grid": PlannerCase(lambda: make_small_model("xlvin/Maze-v0"), False, False),
    "dqn": PlannerCase(
        lambda: DQN(XLVINDQNPolicy, "CartPole-v1", **OFF_POLICY_KWARGS).learn(40, make_fast_world_model_callback())
    ),
    "sac": PlannerCase(lambda: SAC(XLVINSACPolicy, "Pendulum-v1", **OFF_POLICY_KWARGS).learn(40), False, False),
}


@pytest.mark.parametrize("case", PLANNER_CASES.values(), ids=PLANNER_CASES.keys())
def test_explain_matches_predict_and_does_not_modify_model(case):
    model = case.make_model()
    observation = model.env.reset()[0]
    original_state_dict = copy_state_dict(model.policy)
    was_training = model.policy.training
    explanation = explain(model, observation)
    assert matches_state_dict(model.policy, original_state_dict)
    assert model.policy.training == was_training
    np.testing.assert_array_equal(explanation.action, model.predict(observation, deterministic=True)[0])
    for branch in explanation.branches:
        assert np.isclose(explanation.values, branch.value, rtol=1e-4, atol=1e-6).any()
    branch_values = [branch.value for branch in explanation.branches]
    assert branch_values == sorted(branch_values, reverse=True)
    assert branch_values[0] == pytest.approx(explanation.values.max(), rel=1e-4, abs=1e-6)
    assert_values_add_up(explanation)
    assert (explanation.memory is not None) == case.has_state_values
    assert (explanation.errors is not None) == case.has_rollout_errors
    assert str(explanation).startswith("Action ")


def test_tree_values_match_planner_and_satisfy_bellman_backup(cartpole_model, tmp_path):
    observation = np.float32([0, 0.2, 0.05, 0.4])
    explanation = explain(cartpole_model, observation)
    planner_values = cartpole_model.policy.planner.plan(torch.tensor(observation[None])).action_values[0, :, 0]
    assert explanation.values.tolist() == planner_values.tolist()
    for branch in explanation.branches:
        for _ in range(3):
            best_child = branch.children[0]
            assert branch.next_value == best_child.value
            branch = best_child
        assert not branch.children
    assert_values_add_up(explanation)
    assert f"Value = {explanation.trace_decay:.6g} * (Reward + Discount * Next value)" in explanation.notes[1]
    np.testing.assert_array_equal(explanation.memory.current_state, observation)
    assert explanation.memory.nodes.shape == (160, 4)
    assert explanation.memory.current_value == pytest.approx(max(branch.estimate for branch in explanation.branches))

    explanation.draw(tmp_path / "explanation.png")
    assert Image.open(tmp_path / "explanation.png").width == 900
    for filename, expected_message in [("explanation.png", "never overwritten"), ("explanation.txt", "suffix")]:
        with pytest.raises(InputError, match=expected_message):
            explanation.draw(tmp_path / filename)


def test_explanation_reports_backup_error_of_random_executor():
    model = train_model("CartPole-v1", executor="random")
    assert "differ from this formula" in str(explain(model, np.zeros(4)))


def test_float64_observations_keep_their_precision():
    space = spaces.Box(1e9, 1e9 + 1, (1,), np.float64)
    explanation = explain(train_model(NoiseEnv(space)), space.sample())
    assert len(explanation.memory.nodes) == 32
    assert explanation.errors.by_depth[0].baseline_state_error > 0.5


def test_tabular_explanation_omits_transitions_after_last_fit():
    model = train_model(NoiseEnv(spaces.Discrete(1)), steps=30).learn(20, reset_num_timesteps=False)
    explanation = explain(model, 0)
    assert sum(int(branch.label.split()[-1][:-1]) for branch in explanation.branches) == 30
    assert_values_add_up(explanation)


def test_explanation_reports_when_decoder_residual_overrules_plan():
    model = make_small_model()
    observation = np.float32([0, 0.2, 0.05, 0.4])
    original = explain(model, observation)
    # The residual is a linear layer whose output is added to the planner's logits. Make it favor the other action.
    model.policy.planner.decoder.residual.bias.data[1 - original.action] = 100
    overruled = explain(model, observation)
    assert (original.overruled, overruled.overruled, overruled.action) == (False, True, 1 - original.action)
    assert f"residual overrules the plan's best candidate, {original.action}" in str(overruled)


def test_rollout_error_grows_with_depth_and_stays_below_no_change_baseline(cartpole_model):
    errors = explain(cartpole_model, np.zeros(4), depth=3).errors
    depth_1, _, depth_3 = errors.by_depth
    assert errors.source == "60 training transitions"
    assert depth_1.state_error < depth_3.state_error < depth_3.baseline_state_error / 2


def test_baseline_error_is_standardized_and_rollouts_stop_at_episode_end():
    model = train_model(CounterEnv(3), latent="observation", memory=False)  # no landmark graph
    env = CounterEnv(3)
    inverse_std = model.policy.planner.encoder.gain.numpy()  # 0 for a constant feature
    by_depth = explain(model, np.zeros(2), env).errors.by_depth
    assert [(metrics.depth, metrics.rollout_count) for metrics in by_depth] == [(1, 40), (2, 20)]
    changes = [np.subtract(next_state, state) for state, _, _, next_state, terminated in env.log if not terminated]
    standardized_changes = (np.array(changes) * inverse_std)[:, inverse_std > 0]
    assert by_depth[0].baseline_state_error == pytest.approx(np.sqrt(np.square(standardized_changes).mean()))


def test_stored_and_collected_transitions_are_normalized_by_vecnormalize():
    model = make_small_model(VecNormalize(DummyVecEnv([lambda: NoiseEnv(spaces.Box(100, 300, (2,)))])), depth=1)
    model.learn(64, make_fast_world_model_callback())
    for env in (None, NoiseEnv(spaces.Box(100, 300, (2,)))):
        with torch.no_grad():
            if env is None:
                encoded = transitions.encode_stored_transitions(model)
            else:
                encoded = transitions.collect_transitions(model, env, seed=0)
        assert encoded.states.abs().max() < 3


def test_tabular_explanation_shows_outcome_frequencies_and_flags_unvisited_state(tmp_path):
    model = train_model(gym.make("FrozenLake-v1", is_slippery=False), 100)
    explanation = explain(model, 0)
    outcomes = {branch.label[0]: branch.children[0].label for branch in explanation.branches}
    assert outcomes == {"0": "100% to 0", "1": "100% to 4", "2": "100% to 1", "3": "100% to 0"}
    depth_1 = explanation.errors.by_depth[0]
    assert depth_1.state_error == 0 < depth_1.baseline_state_error
    assert "state was never visited" in str(explain(model, 15))
    explanation.draw(tmp_path / "table.svg")


def test_explain_rejects_invalid_arguments_with_specific_message(cartpole_model):
    for arguments, expected_message in [
        ((XLVIN(XLVINPolicy, "CartPole-v1"), np.zeros(4)), "not been fitted"),
        ((cartpole_model, np.zeros(3)), "does not match the space"),
        ((cartpole_model, np.zeros((2, 4))), "one observation"),
        ((cartpole_model, np.full(4, np.nan)), "NaN"),
        ((cartpole_model, np.zeros(4), cartpole_model.env), "single Gymnasium env"),
        ((cartpole_model, np.zeros(4), gym.make("Acrobot-v1")), "actions are"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            explain(*arguments)
