"""Upgrade the tensors of saved models and world model files, together with their headers."""

import re
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from xlvin.migrations.headers import upgrade_model_header

# Each table maps a regular expression for the start of a key to its replacement, or to None if the tensor is not
# needed to act. The first match applies.
KeyReplacements = dict[str, str | None]

SEARCH_KEY_REPLACEMENTS: KeyReplacements = {
    r"memory\.|trust$|all_alike$": None,  # used only for exploration and training
    r"landmarks$": "sample_states",
    r"world_model\.ended$": "world_model.has_terminated",
    r"world_model\.judge\.": "world_model.outcomes.",
    r"model\.": "world_model.network.",
    r"gamma$": "world_model.gamma",
}
ENCODER_KEY_REPLACEMENTS: KeyReplacements = {
    r"best$": "best_head_index",
    r"((?:trunk\.)?first\.parts\.\d+)\.surroundings\.channel$": r"\1.agent_channel",
    r"((?:trunk\.)?first\.parts\.\d+)\.surroundings\.weights$": r"\1.crop_weights",
}
TREE_KEY_REPLACEMENTS: KeyReplacements = {r"lattice\.|table\.": None}
LATTICE_KEY_REPLACEMENTS: KeyReplacements = {
    r"(encoder|search)\.": r"search.inactive_\1.",
    r"lattice\.recurring$": None,
    r"lattice\.codes$": "encoder.hash_coefficients",
    r"lattice\.": "encoder.",
    r"table\.": "search.",
}


def upgrade_model(
    header: dict[str, Any], state_dict: dict[str, Tensor], prefix: str, observation_space: spaces.Space
) -> dict[str, Any]:
    """Return the header of a saved model in format 4, and convert the planner's entries of `state_dict` in place.

    End-to-end, tabular and grid planners are unchanged. Any other planner becomes one of `LEGACY_PLANNERS`.

    :param header: The saved header. If its format is not 1, 2 or 3, it is returned and nothing is converted.
    :param state_dict: The saved tensors.
    :param prefix: The start of the planner's keys in `state_dict`.
    :param observation_space: The planner's observation space.
    """
    header = upgrade_model_header(header)
    if header["format"] == 2:
        header = _upgrade_model_to_format_3(header, state_dict, prefix, observation_space)
    if header["format"] != 3:
        return header
    if (sequels := state_dict.get(f"{prefix}transitions.sequels")) is not None:
        state_dict[f"{prefix}transitions.masks"] = torch.zeros((len(sequels), 0), dtype=torch.bool)
    if header["legacy_planner"] is None and f"{prefix}search.critic.mean_value" in state_dict:
        header = {**header, "legacy_planner": "shallow_model"}
        _add_pessimism(state_dict, f"{prefix}search.")
    return {**header, "format": 4}


def _upgrade_model_to_format_3(
    header: dict[str, Any], state_dict: dict[str, Tensor], prefix: str, observation_space: spaces.Space
) -> dict[str, Any]:
    settings, legacy_name = header["settings"], None
    is_tabular = isinstance(observation_space, spaces.Discrete) and settings["latent"] == "observation"
    if settings["fitted"] and settings["graph"] == "tree" and not is_tabular:
        _upgrade_encoder(state_dict, f"{prefix}encoder.")
        _upgrade_search(state_dict, f"{prefix}search.")
        uses_lattice = bool(state_dict.get(f"{prefix}lattice.recurring", False))
        _replace_keys(state_dict, prefix, LATTICE_KEY_REPLACEMENTS if uses_lattice else TREE_KEY_REPLACEMENTS)
        legacy_name = "lattice" if uses_lattice else "tree"
    transition_count = int(state_dict.get(f"{prefix}transitions.added", 0))
    return {**header, "format": 3, "legacy_planner": legacy_name, "fitted_transition_count": transition_count}


def upgrade_world_model(header: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return the header of a world model file in format 3, and convert `weights` in place."""
    if header["format"] == 1:
        _upgrade_search(weights, "")
        return {**header, "format": 3, "legacy_planner": "frozen_ensemble"}
    if header["format"] == 2 and header["legacy_planner"] is None:
        _add_pessimism(weights, "")
        return {**header, "format": 3, "legacy_planner": "shallow_model"}
    return {**header, "format": 3}


def _add_pessimism(state_dict: dict[str, Tensor], prefix: str) -> None:
    if f"{prefix}world_model.gamma" in state_dict:
        state_dict[f"{prefix}world_model.pessimism"] = torch.tensor(0.0)
        state_dict[f"{prefix}world_model.typical_disagreement"] = torch.tensor(1.0)


def _upgrade_encoder(state_dict: dict[str, Tensor], prefix: str) -> None:
    _replace_keys(state_dict, prefix, ENCODER_KEY_REPLACEMENTS)
    # `Standardizer` stores its mean in two parts. The pattern excludes the buffers of a user's features extractor.
    pattern = re.compile(re.escape(prefix) + r"((trunk|first|then|parts|\d+)\.)*mean")
    for key in list(filter(pattern.fullmatch, state_dict)):
        state_dict[key.removesuffix("mean") + "origin"] = state_dict[key]
        state_dict[key] = torch.zeros_like(state_dict[key])


def _upgrade_search(state_dict: dict[str, Tensor], prefix: str) -> None:
    if f"{prefix}gamma" in state_dict:  # a search on a task latent, whose model shared the scale of its values
        state_dict[f"{prefix}world_model.reward_scale"] = state_dict[f"{prefix}value_scale"]
    _replace_keys(state_dict, prefix, SEARCH_KEY_REPLACEMENTS)


def _replace_keys(state_dict: dict[str, Tensor], prefix: str, replacements: KeyReplacements) -> None:
    """Rename or remove the entries of `state_dict` whose key, after `prefix`, matches a pattern in `replacements`."""
    tensors = {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
    for key, tensor in tensors.items():
        pattern = next((pattern for pattern in replacements if re.match(pattern, key)), None)
        if pattern is None:
            state_dict[prefix + key] = tensor
        elif (replacement := replacements[pattern]) is not None:
            state_dict[prefix + re.sub(pattern, replacement, key, count=1)] = tensor
