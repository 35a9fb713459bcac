"""By default, no command executes code from a run directory."""

import base64
import json
import pickle
import shutil
import zipfile
from collections import OrderedDict, deque
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from xlvin.cli import main
from xlvin.runs.safe_pickle import UntrustedCodeError, read_pickled_attributes

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
EVALUATE_COMMAND = "evaluate run --episodes 1 --no-curve"
EXPLAIN_COMMAND = "explain run"
EXPORT_COMMAND = "export run --out policy.onnx"
RESUME_COMMAND = "train --resume run --no-progress"


class MarkerFilePayload:
    """Unpickling this object creates the file `marker` in the working directory."""

    def __reduce__(self):
        return Path.touch, (Path("marker"),)


class CustomBox(spaces.Box):
    """A space class that is defined outside the trusted packages."""


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FIXTURE_DIRECTORY / "run_2", tmp_path / "run")


def run_and_get_exit_code(command):
    with pytest.raises(SystemExit) as exit_info:
        main(command.split())
    return exit_info.value.code


def serialize_attribute(value, protocol=pickle.HIGHEST_PROTOCOL):
    return {":serialized:": base64.b64encode(cloudpickle.dumps(value, protocol)).decode()}


def round_trip_attribute(value, protocol=pickle.HIGHEST_PROTOCOL):
    return read_pickled_attributes(json.dumps({"value": serialize_attribute(value, protocol)}).encode())["value"]


def edit_archive(path, attributes=None, files=None):
    """Add or replace `attributes` in the `data` member of a model archive, and `files` among its members."""
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()} | (files or {})
    contents["data"] = json.dumps(json.loads(contents["data"]) | (attributes or {}))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("command", [EVALUATE_COMMAND, EXPLAIN_COMMAND, EXPORT_COMMAND, RESUME_COMMAND])
def test_commands_do_not_execute_pickled_code(command, run_directory, capsys):
    edit_archive(run_directory / "model.zip", {"note": serialize_attribute(MarkerFilePayload())})
    assert run_and_get_exit_code(command) == 1
    assert "--trust-code" in capsys.readouterr().err
    assert not Path("marker").exists()


@pytest.mark.parametrize("command", [EVALUATE_COMMAND, EXPLAIN_COMMAND])
def test_trust_code_flag_executes_pickled_code(command, run_directory):
    edit_archive(run_directory / "model.zip", {"note": serialize_attribute(MarkerFilePayload())})
    assert run_and_get_exit_code(f"{command} --trust-code") == 0
    assert Path("marker").exists()


def test_weight_files_are_not_executed(run_directory, capsys):
    torch.save(MarkerFilePayload(), "payload.pth")
    edit_archive(run_directory / "model.zip", files={"policy.pth": Path("payload.pth").read_bytes()})
    assert run_and_get_exit_code(EVALUATE_COMMAND) == 1
    assert "objects other than tensors" in capsys.readouterr().err
    assert not Path("marker").exists()


def test_env_id_stored_in_the_model_is_ignored(run_directory, monkeypatch):
    (run_directory / "payload.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(run_directory)
    edit_archive(run_directory / "model.zip", {"env": "payload:CartPole-v1"})
    assert run_and_get_exit_code(EVALUATE_COMMAND) == 0
    assert not Path("marker").exists()


@pytest.mark.parametrize("command", [EVALUATE_COMMAND, EXPLAIN_COMMAND, RESUME_COMMAND])
@pytest.mark.parametrize(("directory", "module_name"), [(".", "run.payload"), ("run", "payload")])
def test_env_module_inside_the_run_is_not_imported(command, directory, module_name, run_directory, monkeypatch, capsys):
    (run_directory / "payload.py").write_text("open('marker', 'w').close()")
    settings_path = run_directory / "settings.json"
    settings_path.write_text(settings_path.read_text().replace("CartPole-v1", f"{module_name}:CartPole-v1"))
    monkeypatch.chdir(directory)
    assert run_and_get_exit_code(command.replace(" run", f" {run_directory}")) == 1
    assert "--trust-code" in capsys.readouterr().err
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "value",
    [print, lambda: 0, CustomBox(0, 1), np.array([None]), torch.nn.Linear, torch.load, zipfile.ZipFile, Path()],
    ids=lambda value: type(value).__name__,
)
def test_pickles_of_functions_and_non_allowlisted_classes_are_rejected(value):
    with pytest.raises(UntrustedCodeError, match="attribute 'value' is a pickle of"):
        round_trip_attribute({"nested": [value]})


@pytest.mark.parametrize(
    "value",
    [
        spaces.Box(-np.inf, np.float64([1, 2]), dtype=np.float64, seed=0),
        spaces.Box(0, 1, (2, 2), bool),
        spaces.Dict([("b", spaces.Discrete(3, start=1)), ("a", spaces.MultiBinary([2, 2]))], seed=0),
        spaces.MultiDiscrete([2, 3]),
        deque([{"r": np.float32(0.5)}], maxlen=3),
        OrderedDict(b=1, a=(2, {3})),
        {"activation_fn": torch.nn.ReLU, "optimizer_class": torch.optim.RMSprop},
    ],
    ids=lambda value: type(value).__name__,
)
def test_supported_values_are_restored(value):
    restored = round_trip_attribute(value)
    assert (restored, repr(restored)) == (value, repr(value))
    if isinstance(restored, spaces.Space):
        assert restored.sample() in value


@given(
    numpy_strategies.arrays(
        numpy_strategies.floating_dtypes() | numpy_strategies.integer_dtypes() | numpy_strategies.boolean_dtypes(),
        numpy_strategies.array_shapes(min_dims=0, max_dims=3, min_side=0),
    ),
    st.sampled_from([4, 5]),
    st.data(),
)
def test_arrays_are_restored_in_any_memory_layout(array, protocol, data):
    view = array.transpose(data.draw(st.permutations(range(array.ndim))))
    view = view[::2] if view.ndim and data.draw(st.booleans()) else view
    np.testing.assert_array_equal(round_trip_attribute(view, protocol), view, strict=True)
