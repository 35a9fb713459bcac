"""Goals in hindsight."""

import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

from xlvin import XLVIN
from xlvin.agents.packing import unpack_observations
from xlvin.errors import InputError
from xlvin.planning.data.episodes import find_episodes, sample_future_indices


def make_env():
    return BitFlippingEnv(5, max_steps=5)


def test_relabeled_transitions_are_those_of_the_env_with_another_goal():
    model = XLVIN("MultiInputPolicy", make_vec_env(make_env, 2, seed=0), gradient_steps=1, seed=0).learn(200)
    buffer = model.learner.buffer
    relabeled = model.learner.relabel(buffer)
    assert len(relabeled) == 4 * len(buffer)
    for actual, expected in zip(relabeled[-len(buffer) :], buffer[:], strict=True):
        np.testing.assert_array_equal(actual, expected)
    transitions = relabeled[:]
    before, after = (
        unpack_observations(x, model.observation_space) for x in (transitions.observations, transitions.successors)
    )
    is_success = (after["achieved_goal"] == before["desired_goal"]).all(1)
    np.testing.assert_array_equal(after["desired_goal"], before["desired_goal"])
    np.testing.assert_array_equal(transitions.rewards, is_success - 1)
    assert transitions.terminated[is_success].all()
    assert is_success.mean() > 0.25

    order, lengths = find_episodes(buffer)
    assert lengths.max() == 5
    episode_indices = np.repeat(np.arange(len(lengths)), lengths)[order.argsort()]
    indices, future_indices = sample_future_indices(buffer, 500, np.random.default_rng(0))
    np.testing.assert_array_equal(episode_indices[indices], episode_indices[future_indices])
    assert set(future_indices - indices) == {0, 2, 4, 6, 8}  # the two envs' transitions alternate


def test_goals_are_not_relabeled_if_the_rewards_differ_or_it_is_disabled():
    model = XLVIN("MultiInputPolicy", TransformReward(make_env(), lambda reward: reward + 5), gradient_steps=1)
    with pytest.warns(UserWarning, match="does not reproduce the stored rewards"):
        model.learn(30)
    assert model.learner.relabel(model.learner.buffer) is model.learner.buffer
    model = XLVIN("MultiInputPolicy", make_env(), gradient_steps=1, relabel_goals=False).learn(30)
    assert model.learner.relabel(model.learner.buffer) is model.learner.buffer
    with pytest.raises(InputError, match="history_length cannot be combined with relabeled goals"):
        XLVIN("MultiInputPolicy", make_env(), policy_kwargs={"history_length": 1}).learn(1)
