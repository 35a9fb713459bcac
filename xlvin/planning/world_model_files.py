"""World model files: the weights of a search in safetensors, with its action space and settings in the header."""

from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor.weight_files import WeightFile
from xlvin.planning.data.actions import ActionCodec, ContinuousActionCodec, DiscreteActionCodec
from xlvin.planning.data.training_data import ObservationTransform
from xlvin.planning.graphs.frozen_search import SAMPLE_STATE_COUNT
from xlvin.planning.graphs.model_search import ModelSearch
from xlvin.planning.graphs.search import Search
from xlvin.planning.planner import Planner
from xlvin.planning.settings import PlannerSettings

WORLD_MODEL_FILE = WeightFile("xlvin_world_model", "world model", "Make one with xlvin.save_world_model.", format=3)
ARCHITECTURE_SETTINGS = ("latent_size", "hidden_size", "proposal", "candidates")  # they determine the weights' shapes


class SavedWorldModel(NamedTuple):
    """The content of a world model file."""

    settings: PlannerSettings  # the user's, with the file's `ARCHITECTURE_SETTINGS` and its depth as the default
    header: dict[str, Any]  # in the file's own format
    weights: dict[str, Tensor]  # the state dict of the frozen search, without its executor


@torch.no_grad()
def write_world_model(
    planner: Planner, transform_observations: ObservationTransform, path: str | PathLike[str]
) -> None:
    """Write the search of `planner` and a sample of its states to a new file.

    :param planner: A fitted planner.
    :param transform_observations: Converts stored observations to the planner's input.
    :param path: The file to create.
    :raises InputError: If `planner` has not trained a neural world model.
    :raises FileExistsError: If `path` exists.
    """
    search, buffer = planner.search, planner.transitions
    legacy_name = getattr(search, "frozen_planner_name", None)  # defined by a search from an earlier model format
    has_world_model = isinstance(search, ModelSearch) or legacy_name is not None
    if not has_world_model or planner.settings.uses_frozen_world_model or not planner.decoder.adds_plan_advantages:
        raise InputError(
            "The model has no fitted world model to save. Train XLVIN, or an algorithm with WorldModelCallback, on "
            "state vectors. With discrete observations, pass memory=False, because a tabular model cannot be saved."
        )
    if planner.settings.history_length:
        raise InputError("save_world_model cannot be combined with history_length. Train on states without a history.")
    indices = np.linspace(0, len(buffer) - 1, SAMPLE_STATE_COUNT).astype(int)
    observations = torch.as_tensor(transform_observations(buffer.get_column("observations", indices)))
    sample_states = planner.encoder(observations.to(planner.decoder.scale.device, planner.observation_dtype))
    state_dict = search.state_dict()
    weights = {key: state_dict[key] for key in state_dict if not key.startswith(("executor.", "landmarks."))}
    settings = replace(planner.settings, latent_size=planner.encoder.size)
    header = {
        "actions": _describe_actions(planner.actions),
        "depth": settings.depth,
        "settings": {name: getattr(settings, name) for name in ARCHITECTURE_SETTINGS},
        "legacy_planner": legacy_name,
    }
    WORLD_MODEL_FILE.write(path, header, {**weights, "sample_states": sample_states})


def read_world_model(settings: PlannerSettings, actions: ActionCodec) -> SavedWorldModel:
    """Read the file `settings.world_model`.

    :raises InputError: If the file is unreadable, or conflicts with `actions` or with an explicit setting.
    """
    path = str(settings.world_model)
    with WORLD_MODEL_FILE.read(path) as (header, weights):
        saved_actions, saved_depth = header["actions"], header["depth"]
        saved_settings = {name: header["settings"][name] for name in ARCHITECTURE_SETTINGS}
    if saved_actions != (env_actions := _describe_actions(actions)):
        raise InputError(f"{path} is for actions with {saved_actions}, but the env's actions have {env_actions}.")
    for name, saved_value in saved_settings.items():
        if (value := getattr(settings, name)) not in (saved_value, getattr(PlannerSettings, name)):
            raise InputError(f"{path} was trained with {name}={saved_value!r}, got {name}={value!r}. Omit {name}.")
    return SavedWorldModel(replace(settings, **saved_settings, depth=settings.depth or saved_depth), header, weights)


def load_world_model_weights(search: Search, world_model: SavedWorldModel) -> None:
    """Load the weights of `world_model` into `search`, which keeps its executor.

    :raises InputError: If a tensor is missing, is unexpected or has the wrong shape.
    """
    executor_weights = {key: tensor for key, tensor in search.state_dict().items() if key.startswith("executor.")}
    try:
        search.load_state_dict({**executor_weights, **world_model.weights})
    except RuntimeError as error:
        raise InputError(
            f"The tensors in {world_model.settings.world_model} do not match its header. {WORLD_MODEL_FILE.hint}"
        ) from error


def _describe_actions(actions: ActionCodec) -> dict[str, Any]:
    """Return the `actions` entry of the header."""
    if isinstance(actions, DiscreteActionCodec):
        return {"values": actions.category_counts}
    assert isinstance(actions, ContinuousActionCodec)
    return {"low": actions.low.tolist(), "high": actions.high.tolist()}
