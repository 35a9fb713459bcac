"""Evaluation episodes and their step limits."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from fault_injection import ConstantRewardEnv
from gymnasium import spaces
from helpers import CounterEnv, make_small_model
from plants import MaskedEnv

from xlvin import XLVIN
from xlvin.errors import InputError
from xlvin.evaluation import episodes
from xlvin.evaluation.episodes import run_episodes


def test_run_episodes_reports_env_returns_and_lengths():
    env = CounterEnv(3)
    results = run_episodes(make_small_model(CounterEnv()), [env], 2)
    rewards = [reward for _, _, reward, _, _ in env.log]
    assert results.returns.tolist() == np.reshape(rewards, (2, 3)).sum(1).tolist()
    assert results.lengths.tolist() == [3, 3]


def test_returns_do_not_depend_on_env_count():
    model = make_small_model()
    single_env_returns, batched_returns = (
        run_episodes(model, [gym.make("CartPole-v1") for _ in range(env_count)], 7).returns for env_count in (1, 3)
    )
    assert single_env_returns.tolist() == batched_returns.tolist()
    assert len(set(single_env_returns)) > 1


@pytest.fixture
def small_step_limits(monkeypatch):
    monkeypatch.setattr(episodes, "FALLBACK_MAX_EPISODE_STEPS", 10)
    monkeypatch.setattr(episodes, "MAX_FINITE_EPISODE_STEPS", 30)


@pytest.mark.usefixtures("small_step_limits")
@pytest.mark.parametrize(
    ("env_lengths", "step_limit", "expected_lengths", "expected_truncated_count"),
    [
        ([12, 30, 3], None, [12, 30, 3], 0),
        ([-1, -1, 10], None, [10, 10, 10], 2),
        ([12, -1, 3], None, [10, 10, 3], 2),
        ([12, -1, 3], 40, [12, 40, 3], 1),
        ([12, 5, 3], 5, [5, 5, 3], 1),
    ],
)
def test_truncation_occurs_only_if_some_episode_never_ends_or_limit_is_given(
    env_lengths, step_limit, expected_lengths, expected_truncated_count
):
    envs = [ConstantRewardEnv(length) for length in env_lengths]  # length -1 never terminates
    results = run_episodes(make_small_model(envs[0]), envs, 3, max_episode_steps=step_limit)
    assert (results.lengths.tolist(), results.truncated_count) == (expected_lengths, expected_truncated_count)
    assert results.returns.tolist() == expected_lengths


@pytest.mark.usefixtures("small_step_limits")
def test_only_first_nonterminating_episode_exceeds_fallback_limit_and_max_steps_attribute_is_ignored():
    env = CounterEnv(-1)  # never terminates, and records each step in `log`
    env.max_steps = 5  # not a declared time limit
    assert run_episodes(make_small_model(CounterEnv()), [env], 3).truncated_count == 3
    assert len(env.log) == 30 + 10 + 10  # one episode of MAX_FINITE_EPISODE_STEPS, and two of the fallback limit


@pytest.mark.usefixtures("small_step_limits")
def test_declared_time_limit_overrides_default_limits():
    for env in (gym.wrappers.TimeLimit(CounterEnv(-1), 50), gym.make("Counter-v0", length=-1, max_episode_steps=50)):
        results = run_episodes(make_small_model(CounterEnv()), [env], 1)
        assert (results.lengths.tolist(), results.truncated_count) == ([50], 0)


@pytest.mark.usefixtures("small_step_limits")
def test_long_episode_is_evaluated_without_action_repeat():
    def predict_step_parity(observations, state, deterministic):
        return observations[:, 0].astype(int) % 2, None

    results = run_episodes(SimpleNamespace(predict=predict_step_parity), [CounterEnv(20)], 2)
    # The reward of step t is t + action / 2, and alternating actions take action 1 on 10 of the 20 steps.
    assert results.returns.tolist() == [sum(range(1, 21)) + 10 / 2] * 2


def test_each_episode_carries_its_own_state():
    def predict_step_count(observations, state, deterministic):
        """Count the steps in the state, which starts at the env's length to tell the episodes apart."""
        counts = observations[:, 1] if state is None else state[0] + 1
        np.testing.assert_array_equal(counts, observations.sum(1))
        return np.zeros(len(counts), int), (counts,)

    def make_env(length):
        return gym.wrappers.TransformObservation(CounterEnv(length), lambda x: np.float32([x[0], 10 * length]), None)

    results = run_episodes(SimpleNamespace(predict=predict_step_count), [make_env(n) for n in (3, 2, 5)], 5)
    assert results.lengths.tolist() == [3, 2, 5, 3, 2]


@pytest.mark.usefixtures("small_step_limits")
def test_action_masks_are_passed_and_no_action_is_repeated():
    envs = [MaskedEnv(spaces.Discrete(5)) for _ in range(3)]  # raises on a masked action
    model = XLVIN("MlpPolicy", envs[0], seed=0, policy_kwargs={"history_length": 1, "depth": 1})
    assert run_episodes(model, list(map(gym.Wrapper, envs)), 6).lengths.max() > 10


def test_run_episodes_rejects_nan_reward():
    with pytest.raises(InputError, match="NaN"):
        run_episodes(make_small_model(CounterEnv()), [CounterEnv(fault=(2, "reward", float("nan")))], 1)
