import numpy as np
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from xlvin.planning.data.actions import make_action_codec

DISCRETE_SPACES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 9)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=4)),
    st.builds(spaces.MultiBinary, st.integers(1, 6)),
)
BOX_SPACES = st.lists(st.tuples(st.integers(-99, 99), st.integers(0, 99)), min_size=1, max_size=5).map(
    lambda lows_and_widths: spaces.Box(np.float32(lows_and_widths)[:, 0], np.float32(lows_and_widths).sum(1))
)


@given(DISCRETE_SPACES | BOX_SPACES)
def test_decode_inverts_encode(space):
    codec = make_action_codec(space)
    actions = codec.sample(np.random.default_rng(0), 9)
    assert all(space.contains(action) for action in actions)
    assert np.abs(codec.encode(actions)).max() <= 1
    np.testing.assert_allclose(codec.decode(codec.encode(actions)), actions, atol=1e-4)


@given(DISCRETE_SPACES)
def test_to_indices_inverts_from_indices(space):
    codec = make_action_codec(space)
    indices = np.arange(codec.count)
    assert codec.to_indices(codec.from_indices(indices)).tolist() == indices.tolist()


def test_discrete_dimensions_are_one_hot():
    codec, actions = make_action_codec(spaces.MultiDiscrete([2, 3])), np.array([[1, 0]])
    assert codec.encode(actions).tolist() == [[0, 1, 1, 0, 0]]
    assert codec.to_indices(actions).tolist() == [3]


def test_box_is_scaled_to_unit_range_and_clipped():
    codec = make_action_codec(spaces.Box(np.float32([0, 5]), np.float32([4, 5])))
    assert codec.encode(np.array([[1, 5]])).tolist() == [[-0.5, 0]]
    assert codec.decode(np.array([[2, 1]])).tolist() == [[4, 5]]
