"""NPZ, Parquet and Minari sources, and the inference of spaces."""

import sys

import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from xlvin.datasets.readers import LogColumns, infer_spaces, read_transitions
from xlvin.errors import InputError

VECTOR = spaces.Box(-np.inf, np.inf, (2,))
ACTION = spaces.Box(0, 1, (1,))
OBSERVATIONS = np.arange(8.0).reshape(4, 2)
ACTIONS = np.array([[0.0], [0.25], [0.5], [1.0]])


def write_npz(directory, **overrides):
    arrays = {"observations": OBSERVATIONS, "actions": ACTIONS, "rewards": np.arange(4)} | overrides
    np.savez(directory / "log.npz", **{key: array for key, array in arrays.items() if array is not None})
    return directory / "log.npz"


def write_parquet(directory, **overrides):
    columns = {"obs": OBSERVATIONS.tolist(), "action": [[0.0], [0.5], [1.0], None], "reward": [0, 1, 2, None]}
    pd.DataFrame(columns | overrides).to_parquet(directory / "log.parquet")
    return directory / "log.parquet"


def test_npz_with_d4rl_keys(tmp_path):
    flags = {"terminals": [0, 0, 0, 1], "timeouts": [0, 1, 0, 0]}
    path = write_npz(tmp_path, next_observations=OBSERVATIONS + 1, infos=np.array([{}]), **flags)
    result = read_transitions(path, VECTOR, ACTION)
    np.testing.assert_array_equal(result.next_observations, OBSERVATIONS + 1)
    assert (result.terminated.tolist(), result.truncated.tolist()) == (flags["terminals"], flags["timeouts"])


def test_npz_with_dict_observations_keeps_images_and_checks_their_axes(tmp_path):
    images = np.arange(4 * 6, dtype=np.uint8).reshape(4, 2, 3, 1)
    path = write_npz(tmp_path, observations=None, **{"obs/image": images, "obs/position": OBSERVATIONS})
    space = spaces.Dict(image=spaces.Box(0, 255, (2, 3, 1), np.uint8), position=VECTOR)
    np.testing.assert_array_equal(read_transitions(path, space, ACTION).observations["image"], images[:3], strict=True)
    space["image"] = spaces.Box(0, 255, (1, 3, 2), np.uint8)
    with pytest.raises(InputError, match=r"must have shape \[N, 1, 3, 2\]"):
        read_transitions(path, space, ACTION)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"observations": np.array([{}] * 4)}, "array 'observations' cannot be loaded"),
        ({"observations": np.where(OBSERVATIONS == 5, np.nan, 0)}, "row 2, column 'observations', element 1"),
        ({"rewards": np.zeros(3)}, r"'rewards' has shape \(3,\) and 'actions' has 4 rows"),
        ({"rewards": None}, "reward_column"),
    ],
)
def test_invalid_npz_is_reported(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        read_transitions(write_npz(tmp_path, **overrides), VECTOR, ACTION)


def test_parquet_with_list_cells_and_text_ids(tmp_path):
    result = read_transitions(write_parquet(tmp_path, episode=list("abab")), VECTOR, ACTION)
    assert result.observations.tolist() == [[0, 1], [2, 3]]
    assert result.next_observations.tolist() == [[4, 5], [6, 7]]


def test_parquet_with_struct_cells_and_nested_lists(tmp_path):
    path = write_parquet(tmp_path, obs=[{"grid": [[step, 0], [0, 1]], "mode": step} for step in range(4)])
    space = spaces.Dict(grid=spaces.Box(0, 9, (2, 2)), mode=spaces.Discrete(4))
    assert read_transitions(path, space, ACTION).observations["grid"][2].tolist() == [[2, 0], [0, 1]]


def test_parquet_list_of_another_length_is_reported(tmp_path):
    with pytest.raises(InputError, match=r"row 2, column 'obs': expected shape \(2,\)"):
        read_transitions(write_parquet(tmp_path, obs=[[0, 1], [0, 1], [0], [0, 1]]), VECTOR, ACTION)


@pytest.mark.parametrize(
    ("name", "message"), [("a.npz", "not an NPZ"), ("a.parquet", "not a valid Parquet"), ("a.xlsx", "the suffix .csv")]
)
def test_missing_file_and_wrong_format_are_reported(tmp_path, name, message):
    with pytest.raises(InputError, match="Cannot read"):
        read_transitions(tmp_path / name, VECTOR, ACTION)
    (tmp_path / name).write_text("not a log")
    with pytest.raises(InputError, match=message):
        read_transitions(tmp_path / name, VECTOR, ACTION)


def test_missing_extras_are_reported(tmp_path, monkeypatch):
    path = write_parquet(tmp_path)
    monkeypatch.delitem(sys.modules, "xlvin.datasets.csv_table", raising=False)
    for module_name, source, extra in (("pandas", path, "logs"), ("minari", "tank-v0", "minari")):
        monkeypatch.setitem(sys.modules, module_name, None)
        with pytest.raises(InputError, match=rf"requires {module_name}.*\[{extra}\]"):
            infer_spaces(source)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_dataset_is_read_by_object_id_or_directory(tmp_path, monkeypatch, data_format):
    if data_format == "hdf5":
        pytest.importorskip("h5py")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space, action_space = spaces.Dict(position=VECTOR), spaces.Discrete(3)
    episodes = [
        EpisodeBuffer(
            observations={"position": OBSERVATIONS[:3].astype(np.float32)},
            actions=np.array([0, index + 1]),
            rewards=[0.0, 1.0],
            terminations=[False, index == 0],
            truncations=[False, False],
        )
        for index in range(2)
    ]
    dataset = minari.create_dataset_from_buffers(
        "plant/tank-v0", episodes, observation_space=space, action_space=action_space, data_format=data_format
    )
    for source in (dataset, "plant/tank-v0", tmp_path / "plant/tank-v0", tmp_path / "plant/tank-v0/data"):
        assert infer_spaces(source) == (space, action_space)
        result = read_transitions(source, space, action_space)
        assert result.next_observations["position"].tolist() == [[2, 3], [4, 5]] * 2
        assert (result.terminated.tolist(), result.truncated.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    with pytest.raises(InputError, match="episode 1, step 1, actions: expected an integer from 0 to 1"):
        read_transitions(dataset, space, spaces.Discrete(2))
    with pytest.raises(InputError, match="has no columns"):
        read_transitions(dataset, space, action_space, LogColumns(reward_column="cost"))
    with pytest.raises(InputError, match="minari download other-v0"):
        infer_spaces("other-v0")


def test_inferred_spaces_use_the_logged_range_or_the_arguments(tmp_path):
    path = write_parquet(tmp_path)
    assert infer_spaces(path) == (VECTOR, ACTION)
    assert infer_spaces(path, action_low=-2)[1] == spaces.Box(-2, 1, (1,))
    assert infer_spaces(path, action_count=4)[1] == spaces.Discrete(4)


def test_inferred_observations_are_float64_if_float32_loses_their_variation(tmp_path):
    assert infer_spaces(write_npz(tmp_path, observations=OBSERVATIONS + 1.7e9))[0].dtype == np.float64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"action_low": 1}, "must be below action_high"),
        ({"action_low": [0, 0]}, "action_low must be one finite"),
        ({"action_high": np.inf}, "action_high must be one finite"),
        ({"action_low": 0, "action_count": 2}, "not both"),
    ],
)
def test_invalid_action_arguments_are_reported(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        infer_spaces(write_npz(tmp_path), **arguments)
