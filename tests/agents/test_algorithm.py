"""The `XLVIN` algorithm.

A *fit* is one round of training the planner on the stored transitions. It updates `planner.encoder` and
`planner.search`, the module that contains the world model, the critic and the actor.

`get_stored_transitions` and `CounterEnv.log` both list (observation, action, reward, next observation, terminated).
"""

import copy
import csv

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    SPACES,
    CounterEnv,
    NoiseEnv,
    compute_outputs,
    copy_state_dict,
    get_stored_transitions,
    matches_state_dict,
    sample_observations,
)
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
    StopTrainingOnMaxEpisodes,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from xlvin import XLVIN, WorldModelCallback, XLVINPolicy, load_executor
from xlvin.agents import base
from xlvin.errors import InputError
from xlvin.evaluation.episodes import run_episodes
from xlvin.planning.learner import Learner

CLIFF_WALKING_OPTIMAL_RETURN = -13


def make_fast_xlvin(env="CartPole-v1", **kwargs):
    return XLVIN(XLVINPolicy, env, **{"seed": 0, "device": "cpu", "gradient_steps": 10, "fit_every": 32, **kwargs})


def compute_mean_return(model, env_id):
    return run_episodes(model, [gym.make(env_id) for _ in range(10)], 10).returns.mean()


def test_xlvin_learns_cartpole_and_keeps_performance_when_resumed(tmp_path):
    model = XLVIN(XLVINPolicy, "CartPole-v1", seed=0).learn(1000)
    assert compute_mean_return(model, "CartPole-v1") > 66  # 3 times the return of a random policy
    model.save(tmp_path / "model")
    resumed_model = XLVIN.load(tmp_path / "model", model.env).learn(100)
    assert compute_mean_return(resumed_model, "CartPole-v1") > 66


def test_xlvin_learns_optimal_cliff_walking_policy():
    model = XLVIN("MlpPolicy", "CliffWalking-v1", seed=0).learn(1500)
    assert compute_mean_return(model, "CliffWalking-v1") == CLIFF_WALKING_OPTIMAL_RETURN


def test_xlvin_learns_optimal_cliff_walking_policy_from_factored_observations(tmp_path):
    env = gym.wrappers.TransformObservation(
        gym.make("CliffWalking-v1", max_episode_steps=100),
        lambda cell: np.array(divmod(cell, 12)),
        gym.spaces.MultiDiscrete([4, 12]),
    )
    model = XLVIN(XLVINPolicy, env, seed=0).learn(1500)
    model.save(tmp_path / "model")
    assert evaluate_policy(XLVIN.load(tmp_path / "model"), model.env, 1)[0] == CLIFF_WALKING_OPTIMAL_RETURN


@pytest.mark.parametrize("space_name", SPACES)
def test_xlvin_trains_and_predicts_on_each_observation_space(space_name):
    env = NoiseEnv(SPACES[space_name])
    assert env.action_space.contains(make_fast_xlvin(env).learn(40).predict(env.reset()[0])[0])


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
@pytest.mark.parametrize(
    "policy_kwargs",
    [{}, {"skip": False}, {"memory": False}, *({"executor": name} for name in ("random", "exact", "none"))],
    ids=str,
)
def test_loaded_model_keeps_transitions_and_trains_identically_to_original(env_id, policy_kwargs, tmp_path):
    model = make_fast_xlvin(env_id, policy_kwargs=policy_kwargs).learn(40)
    model.save(tmp_path / "model")
    loaded_model = XLVIN.load(tmp_path / "model", gym.make(env_id), policy_kwargs=policy_kwargs)
    observations = sample_observations(model)
    assert torch.equal(compute_outputs(loaded_model.policy, observations), compute_outputs(model.policy, observations))
    saved_transitions = get_stored_transitions(model)
    assert get_stored_transitions(loaded_model) == saved_transitions

    del model.learner  # the optimizer state is not saved
    for resumed_model in (model, loaded_model):
        resumed_model.set_env(gym.make(env_id))
        resumed_model.env.seed(5)
        resumed_model.learn(24, reset_num_timesteps=False)
    transitions = get_stored_transitions(loaded_model)
    assert loaded_model.num_timesteps == len(transitions) == 64
    assert transitions[:40] == saved_transitions
    assert matches_state_dict(loaded_model.policy.planner.search, copy_state_dict(model.policy.planner.search))


@pytest.mark.parametrize("env_kwargs", [{}, {"truncate": True}, {"reuse_array": True}])
def test_stored_transitions_match_env_log(env_kwargs):
    envs = [CounterEnv(episode_length, **env_kwargs) for episode_length in (3, 5, 8)]
    model = make_fast_xlvin(DummyVecEnv([lambda env=env: env for env in envs])).learn(60)
    for env_index, env in enumerate(envs):
        env.assert_logged(get_stored_transitions(model)[env_index::3])


def test_vec_normalize_stores_raw_transitions_and_trains_on_normalized_observations():
    env = CounterEnv(50)
    model = make_fast_xlvin(VecNormalize(DummyVecEnv([lambda: env]))).learn(128)
    stored = [np.hstack(transition) for transition in get_stored_transitions(model)]
    expected = [np.hstack(transition) for transition in env.log]
    np.testing.assert_allclose(stored, expected, atol=1e-4)
    assert model.policy.planner.encoder.origin.abs().max() < 0.5  # the mean of the raw step count is above 20


def test_integer_terminal_observations_are_stored_exactly_under_vec_normalize():
    env = CounterEnv(5, truncate=True)
    integer_env = gym.wrappers.TransformObservation(env, lambda obs: obs.astype(int), spaces.Box(-9, 9, (2,), int))
    model = make_fast_xlvin(VecNormalize(DummyVecEnv([lambda: integer_env]))).learn(60)
    assert get_stored_transitions(model) == env.log


def test_xlvin_solves_bandit_that_truncates_after_one_step():
    env = gym.wrappers.TimeLimit(NoiseEnv(spaces.Box(3, 3, (1,))), 1)
    model = make_fast_xlvin(env, gamma=0, gradient_steps=200).learn(64)
    assert len(get_stored_transitions(model)) == 64
    assert model.predict(np.array([3.0]), deterministic=True)[0] in (1, 2)  # both have reward 1


def test_vec_frame_stack_observations_are_stored_stacked():
    model = make_fast_xlvin(VecFrameStack(make_vec_env("CartPole-v1", 2), 3)).learn(64)
    observation, *_ = get_stored_transitions(model)[0]
    assert len(observation) == 3 * 4


def test_sb3_callbacks_run_and_early_stop_is_not_followed_by_fit(tmp_path):
    eval_callback = EvalCallback(make_vec_env(CounterEnv), eval_freq=10, n_eval_episodes=1, verbose=0)
    callbacks = [eval_callback, CheckpointCallback(10, tmp_path, save_replay_buffer=True), StopTrainingOnMaxEpisodes(5)]
    model = make_fast_xlvin(CounterEnv(5)).learn(1000, callbacks)
    assert model.num_timesteps == 25
    assert not model.learner.has_fitted
    assert eval_callback.best_mean_reward >= 15
    assert XLVIN.load(tmp_path / "rl_model_20_steps").num_timesteps == 20


def test_resume_does_not_store_cross_episode_transition():
    env = CounterEnv(9)
    stop_at_step_4 = ConvertCallback(lambda *_: len(env.log) < 4)
    model = make_fast_xlvin(env).learn(99, stop_at_step_4).learn(20, reset_num_timesteps=False)
    assert get_stored_transitions(model) == env.log[:3] + env.log[4:]  # SB3 stops before it stores step 4


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_short_learn_calls_equal_one_long_call(env_id):
    long_model = make_fast_xlvin(env_id, fit_every=None).learn(230)  # the planner acts after 200 warm-up steps
    model = make_fast_xlvin(env_id, fit_every=None)
    for _ in range(230):
        model.learn(1, reset_num_timesteps=False)
    assert model._n_updates == long_model._n_updates >= 3
    assert matches_state_dict(model.policy, copy_state_dict(long_model.policy))


def test_changed_hyperparameter_applies_to_next_learn_call():
    model = make_fast_xlvin().learn(5)
    model.buffer_size = 8
    assert len(get_stored_transitions(model.learn(5))) == 8


@pytest.mark.parametrize("previous_steps", [0, 5])
def test_set_random_seed_determines_exploration(previous_steps):
    def collect_actions(constructor_seed, seed):
        model = make_fast_xlvin(CounterEnv(), seed=constructor_seed)
        if previous_steps:
            model.learn(previous_steps)
        model.set_random_seed(seed)
        return [action for _, action, *_ in get_stored_transitions(model.learn(20))[previous_steps:]]

    assert collect_actions(None, 1) == collect_actions(0, 1) != collect_actions(0, 2)


def test_zero_learning_rate_leaves_every_parameter_unchanged(monkeypatch):
    monkeypatch.setattr(base, "MIN_DISTILLATION_INTERVAL_STEPS", 32)
    model = make_fast_xlvin(learning_rate=0, policy_kwargs={"latent": "learned"})
    initial_state = copy_state_dict(model.policy)
    assert model.learn(32).learner.has_fitted
    assert all(torch.equal(value, initial_state[name]) for name, value in model.policy.named_parameters())


def test_exploration_and_distillation_schedules_persist_across_learn_calls(monkeypatch):
    """Episodes alternate between exploration and greedy, and distillation first trains the decoder at step 20."""
    monkeypatch.setattr(base, "MIN_DISTILLATION_INTERVAL_STEPS", 20)
    model = make_fast_xlvin(CounterEnv(5), fit_every=5)
    exploration_flags = []

    def record_exploration_flag(*_):
        exploration_flags.append(bool(model._behavior_policy.is_exploration_phase[0]))
        return True

    for _ in range(4):
        assert not model.policy.planner.decoder.residual.weight.any()  # zero until the first distillation
        model.learn(5, record_exploration_flag, reset_num_timesteps=False)
    assert exploration_flags == ([True] * 5 + [False] * 5) * 2
    assert model.policy.planner.decoder.residual.weight.any()


def test_interrupted_fit_is_rolled_back(monkeypatch):
    def raise_keyboard_interrupt(*_):
        raise KeyboardInterrupt

    model = make_fast_xlvin().learn(32)
    previous_state = copy_state_dict(model.policy.planner.search)
    monkeypatch.setattr(Learner, "_calibrate_decoder", raise_keyboard_interrupt)  # the last stage of a fit
    with pytest.raises(KeyboardInterrupt):
        model.learn(32)
    assert matches_state_dict(model.policy.planner.search, previous_state)


def test_set_parameters_supports_partial_update_and_rollback_during_learn():
    model = make_fast_xlvin().learn(5)
    checkpoint = copy.deepcopy(model.get_parameters())
    model.set_parameters({"policy": {"planner.decoder.scale": torch.ones(4)}}, exact_match=False)
    assert model.policy.planner.decoder.scale.sum() == 4
    assert len(get_stored_transitions(model)) == 5

    def roll_back_at_step_40(*_):
        if model.num_timesteps == 40:
            model.set_parameters(checkpoint)
        return True

    model.learn(45, roll_back_at_step_40)
    assert len(get_stored_transitions(model)) == 5 + 6  # 5 from the checkpoint, and those of steps 40 to 45


def test_learn_updates_every_parameter_keeps_executor_frozen_and_logs_losses(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MIN_DISTILLATION_INTERVAL_STEPS", 32)
    model = make_fast_xlvin(NoiseEnv(SPACES["vector"], gym.spaces.Box(-1, 1, (2,))), gradient_steps=20)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    initial_state = copy_state_dict(model.policy)
    model.learn(64).logger.close()
    unchanged = [name for name, value in model.policy.named_parameters() if torch.equal(value, initial_state[name])]
    # XLVIN explores through its behavior policy, and the support needs masks or logs.
    assert [name for name in unchanged if ".support." not in name] == ["log_std"]
    assert matches_state_dict(model.policy.planner.executor, copy_state_dict(load_executor().float()))
    last_log_row = list(csv.DictReader((tmp_path / "progress.csv").read_text().splitlines()))[-1]
    for name in ("world_model/transition", "world_model/reward", "world_model/value", "train/policy", "train/critic"):
        assert np.isfinite(float(last_log_row[f"{name}_loss"]))


def test_training_is_deterministic_given_seed():
    first_model = make_fast_xlvin().learn(64)
    second_model = make_fast_xlvin().learn(64)
    assert matches_state_dict(first_model.policy, copy_state_dict(second_model.policy))


@pytest.mark.parametrize(
    ("make_env", "total_timesteps", "model_kwargs"),
    [
        (CounterEnv, 0, {}),
        (CounterEnv, 1, {"fit_every": 1}),
        (lambda: CounterEnv(1), 40, {}),
        (lambda: NoiseEnv(spaces.Box(3, 3, (2,))), 40, {}),
        (lambda: NoiseEnv(spaces.Discrete(1), spaces.Discrete(1)), 40, {}),
        (lambda: NoiseEnv(SPACES["vector"], spaces.Discrete(1)), 40, {}),
        (lambda: NoiseEnv(SPACES["vector"], spaces.Discrete(200)), 40, {}),
        (lambda: gym.wrappers.TransformReward(CounterEnv(), lambda _: 0.0), 40, {}),
        (lambda: make_vec_env(CounterEnv, 4), 40, {"buffer_size": 3}),
        *(
            (make_env, 40, {"gamma": gamma})
            for gamma in (0, 1)
            for make_env in (CounterEnv, lambda: NoiseEnv(spaces.Discrete(3)))
        ),
    ],
)
def test_policy_outputs_are_finite_after_degenerate_training(make_env, total_timesteps, model_kwargs, monkeypatch):
    monkeypatch.setattr(base, "MIN_DISTILLATION_INTERVAL_STEPS", 32)
    model = make_fast_xlvin(make_env(), **model_kwargs).learn(total_timesteps)
    assert compute_outputs(model.policy, sample_observations(model)).isfinite().all()


@pytest.mark.parametrize("wrap_env", [lambda env: env, VecNormalize])
@pytest.mark.parametrize(("field", "description"), [("reward", "a reward"), ("observation", "an observation")])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_env_output_raises_with_step_number_and_policy_stays_finite(wrap_env, field, description, value):
    model = make_fast_xlvin(wrap_env(DummyVecEnv([lambda: CounterEnv(fault=(37, field, value))])))
    with pytest.raises(InputError, match=f"{description} that is NaN or infinite at step 37"):
        model.learn(64)
    assert compute_outputs(model.policy, sample_observations(model)).isfinite().all()


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: make_fast_xlvin("Blackjack-v1"), "FlattenObservation"),
        (lambda: make_fast_xlvin(gamma=1.5), "gamma must be .*, got 1.5"),
        (lambda: make_fast_xlvin(buffer_size=0), "buffer_size must be .*, got 0"),
        (lambda: make_fast_xlvin(fit_every=-1), "fit_every must be .*, got -1"),
        (lambda: make_fast_xlvin(policy_kwargs={"executor": "missing"}), "neither a file"),
        (lambda: make_fast_xlvin().learn(-5), "total_timesteps must be .*, got -5"),
        (lambda: make_fast_xlvin().learn(5, WorldModelCallback()), "WorldModelCallback cannot be used with XLVIN"),
        (lambda: XLVIN(ActorCriticPolicy, "CartPole-v1"), "policy must be XLVINPolicy"),
    ],
)
def test_invalid_argument_raises_input_error(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()
