"""Seeding and fixtures that all tests share."""

import hypothesis
import pytest
import torch

from xlvin import load_executor
from xlvin.runs.directory import RunSettings
from xlvin.runs.training import start_run

hypothesis.settings.register_profile("deterministic", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("deterministic")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def executor():
    """The bundled executor: a graph neural network that was pre-trained to perform value iteration."""
    return load_executor()


@pytest.fixture(scope="session")
def maze_run_directory(tmp_path_factory):
    """The run directory of an XLVIN agent trained for 2,500 steps on 8 by 8 mazes."""
    directory = tmp_path_factory.mktemp("maze") / "run"
    return start_run(RunSettings("xlvin/Maze-v0", 2500), directory, tensorboard=False).directory
