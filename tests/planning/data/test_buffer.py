import numpy as np
import pytest
from helpers import make_training_data
from hypothesis import given
from hypothesis import strategies as st

from xlvin.errors import InputError
from xlvin.planning.data import buffer as buffer_module
from xlvin.planning.data.buffer import NO_INDEX, ReplayBuffer, Transitions


def make_step(time, env_count=1):
    """Env e observes 100 * e + time. The action and the reward are the transition's id, and every third terminates."""
    observations, ids = 100 * np.arange(env_count)[:, None] + time, time * env_count + np.arange(env_count)
    return Transitions(observations, ids, ids * 1.0, observations + 1, ids % 3 == 0)


def make_buffer(capacity, step_count, env_count=1):
    buffer = ReplayBuffer(capacity)
    for time in range(step_count):
        buffer.add(make_step(time, env_count))
    return buffer


def assert_holds_latest_transitions(buffer, added_count, env_count):
    ids = np.arange(added_count)[-buffer.capacity :]
    assert buffer[:].actions.tolist() == buffer.get_column("rewards").tolist() == ids.tolist()
    indices = np.arange(len(buffer))
    expected = np.where((ids % 3 == 0) | (indices + env_count >= len(buffer)), NO_INDEX, indices + env_count)
    assert buffer.get_next_indices(indices).tolist() == expected.tolist()


@given(st.integers(1, 12), st.integers(1, 15), st.integers(1, 4))
def test_buffer_holds_latest_transitions_and_links_episodes(capacity, step_count, env_count):
    assert_holds_latest_transitions(make_buffer(capacity, step_count, env_count), step_count * env_count, env_count)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 15), st.integers(1, 4))
def test_load_and_resize_keep_latest_transitions(capacity, new_capacity, step_count, env_count):
    buffer = ReplayBuffer()
    buffer.load_state_dict(make_buffer(capacity, step_count, env_count).state_dict())
    assert_holds_latest_transitions(buffer, step_count * env_count, env_count)
    buffer.resize(min(capacity, new_capacity))
    assert_holds_latest_transitions(buffer, step_count * env_count, env_count)


def test_transitions_are_not_linked_across_reset_or_dropped_step():
    buffer = ReplayBuffer(9)
    buffer.add(make_step(1))
    buffer.add(make_step(7))
    buffer.add(make_step(8), keep=np.array([False]))
    buffer.add(make_step(8))
    assert buffer.get_next_indices(np.arange(len(buffer))).tolist() == [NO_INDEX] * 3


def test_max_bytes_limits_capacity(monkeypatch):
    monkeypatch.setattr(buffer_module, "MAX_BYTES", 1000)
    assert 900 < sum(column.nbytes for column in make_buffer(10**12, 2).columns) <= 1000


def test_nan_reward_raises_input_error_with_step():
    buffer = make_buffer(9, 1, env_count=2)
    with pytest.raises(InputError, match="a reward that is NaN or infinite at step 4"):
        buffer.add(make_step(1, 2)._replace(rewards=np.array([0, np.nan])))
    assert len(buffer) == 2


def test_chunk_size_limits_distinct_sample(monkeypatch):
    monkeypatch.setattr("xlvin.planning.data.training_data.CHUNK_SIZE_FLOATS", 100)
    sample = make_training_data(np.arange(30), observation_size=10).sample_distinct(1000)
    assert len(sample.rewards) == len(sample.rewards.unique()) == 10
