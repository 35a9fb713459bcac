"""Validation of transitions that are passed as arrays."""

import pickle

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from xlvin.datasets.limits import MAX_ROW_COUNT
from xlvin.datasets.transitions import validate_action_masks, validate_transitions
from xlvin.errors import InputError

BOX = spaces.Box(-1, 1, (2,))
DISCRETE = spaces.Discrete(3)
DICT = spaces.Dict(level=spaces.Box(0, 1, (1,)), mode=DISCRETE)
ARRAY_SPACES = [
    BOX,
    spaces.Box(0, 255, (2, 3, 1), np.uint8),
    spaces.Box(0, 1, (1,), np.float64),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 4]),
    spaces.MultiBinary(3),
]


def validate_with_defaults(observation_space=BOX, action_space=DISCRETE, **overrides):
    arguments = {
        "observations": [[0, 0], [1, 1], [2, 2]],
        "actions": [0, 1, 2],
        "rewards": [0.0, 1.0, 2.0],
        "next_observations": [[1, 1], [2, 2], [3, 3]],
        "terminated": [False, False, True],
        "truncated": [0, 0, 0],
    }
    return validate_transitions(observation_space, action_space, **(arguments | overrides))


@given(
    st.sampled_from(ARRAY_SPACES), st.integers(1, 5), st.integers(0, 99), st.sampled_from(["array", "list", "frame"])
)
def test_samples_keep_their_values_dtype_and_shape_in_any_container(space, row_count, seed, container):
    space.seed(seed)
    expected = np.array([space.sample() for _ in range(row_count)])
    frame = pd.DataFrame(expected.reshape(row_count, -1).astype(float))
    values = {"array": expected, "list": expected.tolist(), "frame": frame}[container]
    zeros = np.zeros((row_count, 1))
    result = validate_transitions(space, space, values, values, zeros, values, zeros, zeros)
    for array in (result.observations, result.actions, result.next_observations):
        np.testing.assert_array_equal(array, expected, strict=True)
        assert not np.shares_memory(array, expected)
    np.testing.assert_array_equal(result.rewards, zeros[:, 0], strict=True)
    assert not np.shares_memory(result.rewards, zeros)
    assert result.terminated.dtype == result.truncated.dtype == bool


@pytest.mark.parametrize("convert", [dict, pd.DataFrame, lambda batch: pd.DataFrame(batch).to_dict("records")])
def test_dict_observations_are_accepted_by_key_or_by_row(convert):
    values = convert({"mode": [0, 1, 2], "level": [0.5, 0.25, 7.0]})
    result = validate_with_defaults(DICT, observations=values, next_observations=values)
    assert result.observations["level"].tolist() == [[0.5], [0.25], [7.0]]
    assert result.observations["mode"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"observations": [[0, 0], [0, np.nan], [0, 0]]}, "observations, row 1, column 1: .* got NaN"),
        ({"observations": [[0, 0], [0, 0], [1e300, 0]]}, "row 2, column 0: expected a finite float32"),
        ({"observations": [[0, 0], [0], [0, 0]]}, r"observations, row 1: expected shape \(2,\)"),
        ({"observations": np.zeros((2, 3))}, r"must have shape \[N, 2\]"),
        ({"rewards": [0, np.inf, 0]}, "rewards, row 1: .* got inf"),
        ({"rewards": [0, None, 0]}, "rewards, row 1: .* got NaN"),
        ({"rewards": [0, 0, "high"]}, "rewards, row 2: expected numbers, got 'high'"),
        ({"rewards": [0, 1j, 0]}, "rewards must contain real numbers"),
        ({"rewards": 1.0}, "rewards must be an array"),
        ({"rewards": [0, 0]}, "rewards has 2 rows, but actions has 3"),
        ({"observations": []}, "observations has 0 rows"),
        ({"rewards": np.broadcast_to(0.0, MAX_ROW_COUNT + 1)}, "limit of 5,000,000"),
        ({"actions": [0, 1.5, 2]}, "actions, row 1: expected an integer from 0 to 2, got 1.5"),
        ({"actions": [0, 1, 3]}, "actions, row 2"),
        ({"action_space": BOX, "actions": [[0, 0], [0, 1.1], [0, 0]]}, "row 1, column 1: .* -1.0 to 1.0, got 1.1"),
        ({"terminated": [0, 2, 0]}, "terminated, row 1: expected True, False"),
        ({"observation_space": DICT, "observations": [{"level": 0}]}, "row 0: expected a dict with the key 'mode'"),
        ({"observation_space": DICT, "observations": {"level": [0]}}, "with the key 'mode'"),
        ({"action_masks": [[1, 1, 1], [1, 0, 1], [1, 1, 1]]}, "actions, row 1: .* action mask allows, got 1"),
        ({"action_masks": np.zeros((3, 3))}, "action_masks, row 0"),
    ],
)
def test_invalid_argument_is_reported_with_its_position(overrides, message):
    with pytest.raises(InputError, match=message) as caught:
        validate_with_defaults(**overrides)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_rounding_error_in_box_action_is_clipped():
    result = validate_with_defaults(action_space=BOX, actions=[[1.0005, -1.0005]] * 3)
    assert result.actions[0].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("space", "mask"), [(spaces.MultiBinary(2), [1, 0, 0, 1]), (spaces.MultiDiscrete([3, 2]), [1, 0, 0, 0, 1])]
)
def test_masks_have_one_flag_per_value_of_each_dimension(space, mask):
    assert validate_action_masks(space, mask, 1).tolist() == [mask]
    validate_with_defaults(action_space=space, actions=[[0, 1]] * 3, action_masks=[mask] * 3)
    with pytest.raises(InputError, match="actions, row 0, column 1"):
        validate_with_defaults(action_space=space, actions=[[0, 0]] * 3, action_masks=[mask] * 3)
    with pytest.raises(InputError, match="row 0: the mask allows no value of action dimension 1"):
        validate_action_masks(space, [[*mask[:-1], 0]], 1)


@pytest.mark.parametrize(
    ("space", "masks", "message"),
    [(BOX, [[1, 1]], "require a Discrete"), (DISCRETE, [[1, 1]], r"\[N, 3\]"), (DISCRETE, np.eye(3), "have 1 row")],
)
def test_masks_with_wrong_space_or_shape_are_rejected(space, masks, message):
    with pytest.raises(InputError, match=message):
        validate_action_masks(space, masks, 1)
