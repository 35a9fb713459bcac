"""`WorldModelCallback` with PPO and A2C.

A *fit* is one round of training the planner on the stored transitions. It updates `planner.encoder` and
`planner.search`, the module that contains the world model, the critic and the actor.

`get_stored_transitions` and `CounterEnv.log` both list (observation, action, reward, next observation, terminated).
"""

import csv
import random
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    CounterEnv,
    copy_state_dict,
    get_stored_transitions,
    make_fast_world_model_callback,
    make_small_model,
    matches_state_dict,
)
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from xlvin import WorldModelCallback, XLVINPolicy
from xlvin.errors import InputError


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("env_kwargs", [{}, {"truncate": True}, {"reuse_array": True}])
def test_stored_transitions_match_env_log(algorithm, env_kwargs):
    envs = [CounterEnv(episode_length, **env_kwargs) for episode_length in (3, 5, 8)]
    model = make_small_model(DummyVecEnv([lambda env=env: env for env in envs]), algorithm)
    model.learn(60, make_fast_world_model_callback())
    for env_index, env in enumerate(envs):
        env.assert_logged(get_stored_transitions(model)[env_index::3])


def test_truncated_transition_is_stored_as_non_terminal_without_bootstrap_value():
    env = CounterEnv(4, truncate=True)
    model = make_small_model(env)
    model.policy.predict_values = lambda observations: torch.full((len(observations), 1), 100.0)
    model.learn(32, make_fast_world_model_callback())
    assert model.rollout_buffer.rewards.max() > 99  # PPO adds the bootstrap value to its own copy of the reward
    assert get_stored_transitions(model) == env.log


def test_integer_first_reward_does_not_round_later_float_rewards():
    def make_env():
        return gym.wrappers.TransformReward(CounterEnv(), lambda reward: 0 if reward < 2 else 0.5)

    with closing(SubprocVecEnv([make_env], "fork")) as env:  # unlike DummyVecEnv, it does not cast rewards to float
        model = make_small_model(env).learn(32, make_fast_world_model_callback())
        assert {reward for _, _, reward, *_ in get_stored_transitions(model)} == {0, 0.5}


def test_resume_does_not_store_cross_episode_transition():
    env = CounterEnv(9)
    stop_at_step_4 = ConvertCallback(lambda *_: len(env.log) < 4)
    model = make_small_model(env).learn(99, [make_fast_world_model_callback(), stop_at_step_4])
    model.learn(32, make_fast_world_model_callback(), reset_num_timesteps=False)
    assert get_stored_transitions(model) == env.log


def test_early_stop_is_not_followed_by_fit():
    callback = make_fast_world_model_callback()
    make_small_model().learn(99, [callback, ConvertCallback(lambda *_: callback.num_timesteps < 40)])
    assert (callback.fit_count, callback.learner.new_transition_count) == (1, 8)


def test_short_learn_calls_with_new_callbacks_equal_one_long_call():
    expected_state = copy_state_dict(make_small_model().learn(96, make_fast_world_model_callback()).policy)
    model = make_small_model()
    for total_timesteps in (32, 0, 32, 32):
        model.learn(total_timesteps, make_fast_world_model_callback(), reset_num_timesteps=False)
    assert matches_state_dict(model.policy, expected_state)


def test_set_random_seed_seeds_learner_of_unseeded_model():
    def sample_from_learner(seed):
        model, callback = PPO(XLVINPolicy, "CartPole-v1"), make_fast_world_model_callback()
        model.set_random_seed(seed)
        model.learn(0, callback)
        return callback.learner.rng.random()

    assert sample_from_learner(1) == sample_from_learner(1) != sample_from_learner(2)


def test_float64_observations_keep_their_precision_in_rollouts_and_updates():
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    env = gym.wrappers.TransformObservation(CounterEnv(), lambda counts: counts.astype(float) + 1.7e9, space)
    model = make_small_model(env).learn(64, make_fast_world_model_callback())
    model.policy.enable_plan_cache(is_exploring=False)
    observations = next(model.rollout_buffer.get()).observations
    action_values = model.policy.compute_plan(observations)[0].action_values
    assert len(action_values.unique(dim=0)) >= 5  # float32 would round all observations to one value


def test_learn_resets_exploration_flag_and_plan_cache_of_interrupted_run():
    """For each rollout, the callback selects the exploration or the greedy policy and caches the search results."""
    model = make_small_model(CounterEnv(fault=(7, "reward", np.nan)))
    with pytest.raises(InputError):
        model.learn(32, make_fast_world_model_callback())
    assert model.policy._is_exploring
    model.learn(64)
    assert model.policy._is_exploring is False
    assert model.policy._plan_cache is None


def test_repeated_learn_calls_accumulate_transitions_without_crossing_episodes():
    env = CounterEnv(5)
    callback = make_fast_world_model_callback()
    model = make_small_model(env).learn(32, callback).learn(32, callback).learn(32, callback, reset_num_timesteps=False)
    assert get_stored_transitions(model) == env.log


def test_vec_normalize_stores_raw_transitions_and_trains_on_normalized_observations(tmp_path):
    env = CounterEnv(50)
    normalizer = VecNormalize(DummyVecEnv([lambda: env]))
    model = make_small_model(normalizer).learn(128, make_fast_world_model_callback(fit_every=1000))
    for stored, expected in zip(get_stored_transitions(model), env.log, strict=True):
        np.testing.assert_allclose(np.hstack(stored), np.hstack(expected), atol=1e-4)
    assert model.policy.planner.encoder.origin.abs().max() < 0.5  # the mean of the raw step count is above 20

    model.save(tmp_path / "model")
    normalizer.save(tmp_path / "normalizer")
    loaded_normalizer = VecNormalize.load(tmp_path / "normalizer", DummyVecEnv([CounterEnv]))
    loaded_model = PPO.load(tmp_path / "model")
    raw_observations = np.array([observation for observation, *_ in env.log], np.float32)
    actions = loaded_model.predict(loaded_normalizer.normalize_obs(raw_observations), deterministic=True)[0]
    expected_actions = model.predict(normalizer.normalize_obs(raw_observations), deterministic=True)[0]
    np.testing.assert_array_equal(actions, expected_actions)


def test_frame_stack_outside_vec_normalize_stores_normalized_observations():
    env = VecFrameStack(VecNormalize(DummyVecEnv([CounterEnv])), 3)
    model = make_small_model(env).learn(32, make_fast_world_model_callback())
    stored_observations = [observation for observation, *_ in get_stored_transitions(model)]
    np.testing.assert_array_equal(stored_observations, model.rollout_buffer.observations)


@pytest.mark.parametrize(("algorithm", "env_count", "expected_fit_count"), [(PPO, 1, 3), (A2C, 1, 3), (A2C, 4, 3)])
def test_fit_every_counts_env_steps_summed_over_envs(algorithm, env_count, expected_fit_count):
    callback = make_fast_world_model_callback(fit_every=64)
    make_small_model(make_vec_env("CartPole-v1", env_count), algorithm).learn(160, callback)
    assert callback.fit_count == expected_fit_count


@pytest.mark.parametrize("executor", ["pretrained", "random", "exact", "none"])
def test_learn_logs_losses_and_updates_every_parameter(executor, tmp_path):
    model = make_small_model(CounterEnv(), executor=executor, latent="learned")
    model.set_logger(configure(str(tmp_path), ["csv"]))
    previous_state = copy_state_dict(model.learn(32, make_fast_world_model_callback()).policy)
    model.learn(64, make_fast_world_model_callback(gradient_steps=20)).logger.close()
    last_log_row = list(csv.DictReader((tmp_path / "progress.csv").read_text().splitlines()))[-1]
    world_model_losses = [] if executor == "none" else ["transition", "reward", "termination", "contrastive"]
    for name in ["value", *world_model_losses]:
        assert np.isfinite(float(last_log_row[f"world_model/{name}_loss"]))
    unchanged = [name for name, value in model.policy.named_parameters() if torch.equal(value, previous_state[name])]
    assert [name for name in unchanged if ".support." not in name] == []  # the support needs masks or logs


def test_fit_and_ppo_train_disjoint_sets_of_parameters_before_and_after_load(tmp_path):
    callback = make_fast_world_model_callback()
    model = make_small_model(latent="learned").learn(64, callback)
    ppo_modules = [model.policy.mlp_extractor, model.policy.planner.decoder.residual]
    previous_states = [copy_state_dict(module) for module in ppo_modules]
    model.policy.planner.fitted_transition_count = 0  # so that gradient steps are due
    callback.learner.fit(gamma=0.99)
    assert all(map(matches_state_dict, ppo_modules, previous_states, strict=False))

    model.save(tmp_path / "model")
    for resumed_model in (model, PPO.load(tmp_path / "model", model.env)):
        planner = resumed_model.policy.planner
        fitted_modules = [planner.encoder, planner.search]
        previous_states = [copy_state_dict(module) for module in fitted_modules]
        resumed_model.learn(32)
        assert all(map(matches_state_dict, fitted_modules, previous_states, strict=False))
        assert all(parameter.grad is None for module in fitted_modules for parameter in module.parameters())


def test_world_model_uses_gamma_of_algorithm(tmp_path):
    model = PPO(XLVINPolicy, "CartPole-v1", gamma=0.8, n_steps=64, n_epochs=1)
    model.learn(64, make_fast_world_model_callback()).save(tmp_path / "model")
    assert PPO.load(tmp_path / "model").policy.planner.search.world_model.gamma == pytest.approx(0.8)


def test_fit_does_not_advance_global_rngs():
    callback = make_fast_world_model_callback()
    make_small_model().learn(32, callback)

    def get_global_rng_states():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
        )

    previous_states = get_global_rng_states()
    callback.learner.planner.fitted_transition_count = 0  # so that gradient steps are due
    callback.learner.fit(gamma=0.99)
    assert get_global_rng_states() == previous_states


def test_training_is_deterministic_given_seed():
    expected_state = copy_state_dict(make_small_model().learn(96, make_fast_world_model_callback()).policy)
    assert matches_state_dict(make_small_model().learn(96, make_fast_world_model_callback()).policy, expected_state)


def test_ppo_learns_cartpole_and_resumes_with_new_callback(tmp_path):
    def compute_mean_return(model):
        return evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=100), 5)[0]

    model = PPO(XLVINPolicy, "CartPole-v1", seed=0, n_steps=128, n_epochs=2)
    model.learn(768, WorldModelCallback(fit_every=128))
    assert compute_mean_return(model) > 80  # a random policy gets 22
    model.save(tmp_path / "model")
    resumed_model = PPO.load(tmp_path / "model", model.env).learn(128, WorldModelCallback())
    assert len(get_stored_transitions(resumed_model)) == 768 + 128
    assert compute_mean_return(resumed_model) > 80


def test_policy_without_planner_raises_input_error():
    with pytest.raises(InputError, match="requires a policy with a planner"):
        PPO("MlpPolicy", "CartPole-v1").learn(1, WorldModelCallback())


def test_zero_fit_every_raises_input_error():
    with pytest.raises(InputError, match="fit_every must be an integer >= 1, got 0"):
        WorldModelCallback(fit_every=0)


def test_nan_reward_raises_input_error_with_step_number():
    with pytest.raises(InputError, match="reward that is NaN or infinite at step 7"):
        make_small_model(CounterEnv(fault=(7, "reward", np.nan))).learn(32, make_fast_world_model_callback())
