import numpy as np
import pytest
from helpers import make_training_data
from hypothesis import given
from hypothesis import strategies as st

from xlvin.planning.data.rewards import RewardStatistics, compress_sentinel_penalties


def make_statistics(rewards, terminal_indices=()):
    return RewardStatistics(np.array(rewards, float), np.isin(np.arange(len(rewards)), terminal_indices), horizon=10)


@given(st.integers(-30, 30))
def test_smallest_sentinel_becomes_twice_largest_ordinary_return(exponent):
    unit = 10.0**exponent
    compressed = compress_sentinel_penalties(unit * np.array([1, -2, 0, -1e9, -3e9]), horizon=10)
    np.testing.assert_allclose(compressed / unit, [1, -2, 0, -40, -120])


@pytest.mark.parametrize(
    "rewards",
    [
        pytest.param([0, 0], id="all zero"),
        pytest.param([0, -1e9], id="no ordinary reward"),
        pytest.param([1, -1e4], id="gap at the limit"),
        pytest.param([1, -1e3, -1e6, -1e9], id="no gap"),
        pytest.param([1, 1e9, -1e9], id="large positive reward"),
        pytest.param([1e-17] + [-1] * 99, id="rare rounding error"),
    ],
)
def test_rewards_without_sentinel_are_unchanged(rewards):
    assert compress_sentinel_penalties(np.array(rewards, float), horizon=10).tolist() == rewards


@given(st.lists(st.sampled_from([0, 1e-6, -0.5, 1, -30, -1e6, -1e9, -1e30, 1e9]), min_size=1), st.floats(1, 1000))
def test_compression_preserves_order_and_sign(rewards, horizon):
    rewards = np.sort(np.array(rewards, float))
    compressed = compress_sentinel_penalties(rewards, horizon)
    assert np.array_equal(np.sign(np.diff(compressed)), np.sign(np.diff(rewards)))
    assert np.array_equal(np.sign(compressed), np.sign(rewards))
    assert (np.abs(compressed) <= np.abs(rewards)).all()


@pytest.mark.parametrize(
    ("rewards", "terminal_indices", "expected_scale", "expected_range"),
    [
        pytest.param([1, 7], [], 3, 6, id="standard deviation"),
        pytest.param([101, 107], [], 3, 6, id="offset is ignored"),
        pytest.param([1, 7], [0], 5, 6, id="root mean square with terminations"),
        pytest.param([-2, -2], [], 2, 2, id="constant"),
        pytest.param([0, 0], [], 1, 1, id="all zero"),
        pytest.param([0] * 9999 + [1], [], 0.05, 1, id="rare reward"),
    ],
)
def test_scale_and_range(rewards, terminal_indices, expected_scale, expected_range):
    statistics = make_statistics(rewards, terminal_indices)
    assert (statistics.scale, statistics.range) == pytest.approx((expected_scale, expected_range))


def test_value_bounds_count_terminal_reward_once():
    assert make_statistics([-1, 0, 5]).value_bounds == (-10, 50)
    assert make_statistics([-1, 0, 5], terminal_indices=[2]).value_bounds == (-10, 5)


@pytest.mark.parametrize(("gamma", "expected_horizon"), [(0, 1), (0.9, 10), (1, 1000)])
def test_compute_compresses_sentinels_without_modifying_buffer(gamma, expected_horizon):
    training_data = make_training_data([1, -1e9], terminated=[False, True], gamma=gamma)
    statistics = RewardStatistics.compute(training_data)
    assert statistics.horizon == pytest.approx(expected_horizon)
    assert statistics.rewards.tolist() == pytest.approx([1, -2 * expected_horizon])
    assert statistics.terminated.tolist() == [False, True]
    assert training_data.buffer.get_column("rewards").tolist() == [1, -1e9]


@pytest.mark.parametrize(
    ("state_values", "is_terminal", "expected"),
    [([-50, -30], False, -30), ([-50, -30], True, -75), ([3, 3], False, -10), ([0, 1000], False, -200)],
)
def test_rescaled_sentinel_exceeds_range_of_state_values(state_values, is_terminal, expected):
    is_sentinel = np.array([False, False, True, True])
    statistics = RewardStatistics(np.array([1.0, -2, -200, -400]), is_sentinel & is_terminal, 50, is_sentinel)
    rewards = statistics.rescale_sentinels(np.repeat(state_values, 50)).rewards
    assert rewards.tolist() == pytest.approx([1, -2, expected, 2 * expected])
