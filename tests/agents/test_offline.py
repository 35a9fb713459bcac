"""Learning from logs, and with a known reward function."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import NoiseEnv, get_stored_transitions
from plants import IntegratorEnv, collect_log, compute_mean_return, make_proportional_controller

from xlvin import XLVIN
from xlvin.errors import InputError

POSITIONS = np.linspace(-1.5, 0, 7, dtype=np.float32)[:, None]


def make_model_without_env(env=None, **kwargs):
    env = env or IntegratorEnv()
    return XLVIN(
        "MlpPolicy", None, observation_space=env.observation_space, action_space=env.action_space, seed=0, **kwargs
    )


def train_on_log(noise_std, gradient_steps=200):
    model = make_model_without_env()
    model.add_transitions(*collect_log(IntegratorEnv(), make_proportional_controller(0.5, noise_std), 600))
    return model, model.learn_offline(gradient_steps)


def test_noisy_logs_give_a_better_policy_and_a_report_that_predicts_it():
    model, report = train_on_log(noise_std=0.4)
    assert (report.transition_count, report.held_out_count) == (600, 60)
    assert report.state_error < 0.2
    assert report.predicted_logged_return == pytest.approx(report.logged_return, rel=0.3)
    assert report.predicted_return > report.logged_return
    assert compute_mean_return(IntegratorEnv(), model) > -5  # the controller's return is about -7.5
    assert "predicted return of the new policy" in str(report)


def test_logs_without_noise_are_imitated_until_online_steps_lift_the_restriction(tmp_path):
    model, _ = train_on_log(noise_std=0)
    actions = model.predict(POSITIONS, deterministic=True)[0]
    np.testing.assert_allclose(actions, -0.5 * POSITIONS, atol=0.1)
    model.save(tmp_path / "model")
    model = XLVIN.load(tmp_path / "model", env=IntegratorEnv())
    np.testing.assert_array_equal(model.predict(POSITIONS, deterministic=True)[0], actions)
    model.learn(40)
    assert model.policy.planner.search.candidates.support.freedom == pytest.approx(40 / 2000)
    explored = model.policy.planner.transitions[-40:]
    np.testing.assert_allclose(explored.actions, -0.5 * explored.observations, atol=0.3)


def test_discrete_actions_that_are_not_in_the_logs_are_not_selected():
    env = NoiseEnv(spaces.Box(-1, 1, (2,)), spaces.Discrete(4))
    model, rng = make_model_without_env(env, gamma=0.3), np.random.default_rng(0)
    model.add_transitions(*collect_log(env, lambda _: rng.choice([0, 2]), 200))
    model.learn_offline(60)
    assert set(model.predict(rng.uniform(-1, 1, (50, 2)), deterministic=True)[0]) == {2}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4),
        spaces.Dict(position=spaces.Box(-1, 1, (2,)), mode=spaces.Discrete(2)),
        spaces.Box(0, 255, (8, 8, 3), np.uint8),
    ],
)
def test_every_kind_of_observation_is_learned_offline(space):
    env = NoiseEnv(space)
    env.action_space.seed(0)
    model, log = make_model_without_env(env, gamma=0.3), collect_log(env, lambda _: env.action_space.sample(), 100)
    model.add_transitions(*log)
    assert model.learn_offline(40).transition_count == 100
    assert model.predict(log[0][0], deterministic=True)[0] > 0
    model.set_env(env)
    assert len(model.learn(5).policy.planner.transitions) == 105


def test_a_file_gives_the_same_transitions_as_arrays(tmp_path):
    log = collect_log(IntegratorEnv(), make_proportional_controller(), 50)
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    np.savez(tmp_path / "log.npz", **dict(zip(names, log, strict=True)))
    from_arrays, from_file = make_model_without_env(buffer_size=10), make_model_without_env()
    from_arrays.add_transitions(*log)
    from_file.load_transitions(tmp_path / "log.npz")
    assert len(get_stored_transitions(from_arrays)) == 50
    assert get_stored_transitions(from_file) == get_stored_transitions(from_arrays)
    next_indices = from_file.policy.planner.transitions.get_next_indices(np.arange(50))
    assert np.flatnonzero(next_indices < 0).tolist() == [19, 39, 49]


def test_invalid_calls_name_the_cause_and_store_nothing():
    model, log = make_model_without_env(), collect_log(IntegratorEnv(), make_proportional_controller(), 30)
    log[2][7] = np.nan
    with pytest.raises(InputError, match=r"rewards.*7"):
        model.add_transitions(*log)
    with pytest.raises(InputError, match="at least 20 transitions, but 0 are stored"):
        model.learn_offline()
    with pytest.raises(InputError, match="learn needs an env"):
        model.learn(1)
    with pytest.raises(InputError, match="With env=None, action_space"):
        XLVIN("MlpPolicy", None, observation_space=IntegratorEnv.observation_space)
    with pytest.raises(InputError, match="but the env has"):
        XLVIN("MlpPolicy", IntegratorEnv(), action_space=spaces.Discrete(2))


def test_a_reward_function_changes_the_objective_without_env_steps(tmp_path):
    env = IntegratorEnv()
    env.action_space.seed(0)
    model = make_model_without_env()
    model.add_transitions(*collect_log(env, lambda _: env.action_space.sample(), 400))
    model.learn_offline(100)
    stored, observation = get_stored_transitions(model), np.float32([-0.7])
    assert model.predict(observation, deterministic=True)[0] > 1
    with pytest.raises(InputError, match=r"must return the shape \(400,\)"):
        model.set_reward_function(lambda *_: 0.0)
    assert model.reward_function is None
    model.set_reward_function(lambda _observations, _actions, successors: -abs(successors[:, 0] + 1.5), 100)
    assert model.predict(observation, deterministic=True)[0] < -1
    assert get_stored_transitions(model) == stored
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="saved with reward_function"):
        XLVIN.load(tmp_path / "model")


def test_pessimism_lowers_only_the_rewards_on_which_the_members_disagree():
    planner = train_on_log(noise_std=0.1, gradient_steps=20)[0].policy.planner
    world_model, states, actions = planner.search.world_model, torch.tensor([[0.0], [30.0]]), torch.zeros(2, 1)
    with torch.no_grad():
        pessimistic_rewards = world_model.predict(states, actions).rewards
        world_model.pessimism.zero_()
        penalties = world_model.predict(states, actions).rewards - pessimistic_rewards
    assert penalties[0] == 0
    assert penalties[1] > 0
