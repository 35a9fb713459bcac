import math

import numpy as np
import pytest
import torch
from helpers import make_training_data
from hypothesis import given, settings
from hypothesis import strategies as st

from xlvin.planning.config import ActorCriticConfig
from xlvin.planning.data.rewards import RewardStatistics
from xlvin.planning.data.sampler import BatchSampler
from xlvin.planning.encoders.vectors import Standardizer


def make_sampler(training_data, **config_fields):
    config = ActorCriticConfig(**{"rare_fraction": 0} | config_fields)
    encoder = Standardizer(training_data.observation_size)
    return BatchSampler(training_data, RewardStatistics.compute(training_data), config, encoder)


def sample_batch(sampler):
    return sampler.get_batch(sampler.sample_indices())


def sample_column(sampler, name, batch_count=200):
    return torch.cat([getattr(sample_batch(sampler), name) for _ in range(batch_count)])


def test_batch_starts_with_terminal_transitions_and_has_compressed_rewards():
    terminated = np.arange(50) == 7
    sampler = make_sampler(make_training_data(np.where(terminated, -1e9, 1), terminated))
    batch = sample_batch(sampler)
    assert batch.rewards.shape == batch.terminated.shape == (128 + 6, 1)
    assert batch.observations[: sampler.terminal_count, 0].tolist() == [7] * 6
    assert torch.equal(batch.terminated.bool(), batch.observations == 7)
    assert torch.equal(batch.rewards, torch.where(batch.observations == 7, -20.0, 1.0))


def test_batch_without_terminations_has_no_shift():
    sampler = make_sampler(make_training_data(np.ones(5)))
    assert sampler.terminal_count == sampler.termination_log_odds_shift == 0
    assert len(sample_batch(sampler).rewards) == 128


def test_recent_transitions_are_oversampled():
    indices = sample_column(make_sampler(make_training_data(np.ones(100)), recent_count=10), "observations")
    assert float((indices >= 90).float().mean()) == pytest.approx(0.15 + 0.85 * 0.1, abs=0.01)
    assert indices.unique().tolist() == list(range(100))


def test_rare_states_are_oversampled():
    training_data = make_training_data(np.ones(200))
    training_data.buffer.columns[0][20:] = 100
    observations = sample_column(make_sampler(training_data, rare_fraction=0.5), "observations")
    assert float((observations < 20).float().mean()) == pytest.approx(0.5 + 0.5 * 0.1, abs=0.01)


@pytest.mark.parametrize("episode_length", [2, 10, 200])
def test_log_odds_shift_equals_effect_of_oversampling(episode_length):
    sampler = make_sampler(make_training_data(np.ones(200), np.arange(200) % episode_length == 0))
    sampled_log_odds = float(sample_column(sampler, "terminated").mean().logit())
    expected_log_odds = -math.log(episode_length - 1)
    assert sampled_log_odds - sampler.termination_log_odds_shift == pytest.approx(expected_log_odds, abs=0.04)


@pytest.mark.parametrize(("observation_size", "expected_batch_size"), [(1024, 128), (2048, 64), (16_384, 32)])
def test_large_observations_reduce_batch_size(observation_size, expected_batch_size):
    sampler = make_sampler(make_training_data([0, 1], observation_size=observation_size))
    assert len(sample_batch(sampler).rewards) == expected_batch_size


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), min_size=1, max_size=8), st.integers(1, 5))
def test_multi_step_returns_stop_at_termination_and_at_latest_transition(steps, step_count):
    rewards, terminated = zip(*steps, strict=True)
    sampler = make_sampler(make_training_data(rewards, terminated))
    batch = sampler.get_multi_step_batch(np.arange(len(steps)), step_count, gamma=0.5)
    for start in range(len(steps)):
        last = min(start + step_count, len(steps)) - 1
        last = next((index for index in range(start, last) if terminated[index]), last)
        assert batch.returns[start] == sum(0.5**age * reward for age, reward in enumerate(rewards[start : last + 1]))
        assert batch.discounts[start] == 0.5 ** (last + 1 - start) * (not terminated[last])
        assert (batch.observations[start], batch.last_observations[start]) == (start, last + 1)
