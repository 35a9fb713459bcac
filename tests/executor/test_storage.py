"""Test saving and loading executors: message-passing networks that imitate a dynamic program."""

import json

import pytest
import safetensors.torch
import torch
from helpers import copy_state_dict, matches_state_dict

from xlvin import load_executor
from xlvin.errors import InputError
from xlvin.executor.network import Executor
from xlvin.executor.storage import BUILTIN_WEIGHT_PATHS, save_executor


def test_save_executor_round_trips_and_does_not_overwrite(tmp_path):
    original = Executor(channels=2, width=6)
    path = tmp_path / "executor.safetensors"
    original.recipe = {"seed": 3}  # the pre-training hyperparameters
    save_executor(original, path)
    with pytest.raises(FileExistsError):
        save_executor(Executor(), path)
    loaded = load_executor(str(path))
    assert matches_state_dict(loaded, copy_state_dict(original))
    assert (loaded.channels, loaded.width, loaded.recipe) == (2, 6, {"seed": 3})


def test_load_executor_reads_format_1():
    """A format 1 header names no algorithm and no hidden layer, so it implies value iteration with 0 hidden units."""
    with safetensors.safe_open(BUILTIN_WEIGHT_PATHS["value_iteration"], "pt") as file:
        assert json.loads(file.metadata()["xlvin_executor"])["format"] == 1
    executor = load_executor("value_iteration")
    assert (executor.coding.name, executor.coding.mdp, executor.hidden) == ("value_iteration", True, 0)


def test_load_executor_preserves_global_rng_and_returns_no_parameters():
    rng_state = torch.get_rng_state()
    assert list(load_executor().parameters()) == []
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("byte_count", [0, 4, 100, 3000, -1])
def test_load_executor_rejects_truncated_file(tmp_path, byte_count):
    (tmp_path / "partial").write_bytes(BUILTIN_WEIGHT_PATHS["value_iteration"].read_bytes()[:byte_count])
    with pytest.raises(InputError, match="partial is truncated"):
        load_executor(tmp_path / "partial")


def test_load_executor_rejects_missing_invalid_and_newer_files(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(InputError, match="no executor file"):
        load_executor(path)
    with pytest.raises(InputError, match="built-in executors are value_iteration, bellman_ford"):
        load_executor("widest")
    nan_executor = Executor()
    nan_executor.decoder[0, 0] = torch.nan
    save_executor(nan_executor, path)
    with pytest.raises(InputError, match="NaN"):
        load_executor(path)
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(InputError, match="not an executor file"):
        load_executor(path)
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path, {"xlvin_executor": json.dumps({"format": 3})})
    with pytest.raises(InputError, match=r"format 3.*Upgrade xlvin"):
        load_executor(path)


@pytest.mark.parametrize(
    ("dtype", "measured_error"), [(torch.float64, 0.02), (torch.float32, 0), (torch.float16, 0), (torch.bfloat16, 0)]
)
def test_load_executor_warns_about_approximate_weights(tmp_path, dtype, measured_error):
    original = load_executor("bellman_ford").to(dtype)
    # Reading `error` returns the larger of this measured relative error and the rounding error of the weights' dtype.
    original.error = measured_error
    save_executor(original, tmp_path / "executor")
    with pytest.warns(UserWarning, match="approximate"):
        loaded = load_executor(tmp_path / "executor")
    assert loaded.error == original.error > 1e-6
