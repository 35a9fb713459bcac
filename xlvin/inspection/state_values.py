"""Evaluate the states in a planner's replay buffer, for the value plot of an explanation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from xlvin.agents.inference import get_acting_module
from xlvin.inspection.feature_names import make_default_feature_names
from xlvin.inspection.transitions import read_stored_observations
from xlvin.planning.data.history import compute_current_size
from xlvin.planning.graphs.model_search import ActorCriticSearch
from xlvin.planning.graphs.search import Search
from xlvin.planning.graphs.table_search import TableSearch

MAX_STATE_COUNT = 1000
STATE_CHUNK_SIZE = 50  # limits the memory use of large images and of many candidates


class StateValues(NamedTuple):
    """Distinct states from the replay buffer with their values: up to 1,000, or all for the tabular planner.

    :param nodes: The states without their histories, shape `[N, D]`.
    :param values: The critic's value for the actor's action in each state, shape `[N]`. For a planner without a critic,
        such as the tabular one, it is the plan's highest action value.
    :param current_state: The state whose action is explained, shape `[D]`.
    :param current_value: The value of that state.
    :param representation: Whether the states are in `"observation"` or `"latent"` coordinates.
    :param coordinate_names: The name of each of the `D` coordinates.
    """

    nodes: np.ndarray
    values: np.ndarray
    current_state: np.ndarray
    current_value: float
    representation: str
    coordinate_names: Sequence[str]


def compute_state_values(
    model: BaseAlgorithm, encoder_input: Tensor, feature_names: Sequence[str] | None
) -> StateValues:
    """Evaluate evenly spaced stored states, and the state whose action is explained.

    :param model: An SB3 algorithm with a fitted planner whose buffer is not empty.
    :param encoder_input: The observation whose action is explained, with its history, shape `[1, ...]`.
    :param feature_names: The names of an observation's features, or None for the default ones.
    """
    planner = get_acting_module(model).planner
    representation = "observation" if planner.settings.latent == "observation" else "latent"

    def evaluate_observations(observations: Tensor) -> tuple[Tensor, Tensor]:
        states = planner.encoder(observations)
        if representation == "observation":
            coordinates = planner.remove_histories(observations).reshape(len(states), -1)
        else:
            size = compute_current_size(states.shape[1], planner.settings.history_length, planner.actions.size)
            coordinates = states[:, :size]
        return coordinates, _evaluate_states(planner.search, states)

    stored_count = len(planner.transitions)
    state_count = stored_count if isinstance(planner.search, TableSearch) else min(stored_count, MAX_STATE_COUNT)
    indices = np.linspace(0, stored_count - 1, state_count).round().astype(int)
    chunks = np.array_split(indices, 1 + len(indices) // STATE_CHUNK_SIZE)
    results = [evaluate_observations(read_stored_observations(model, "observations", chunk)) for chunk in chunks]
    nodes, values = (torch.cat(parts).cpu().numpy() for parts in zip(*results, strict=True))
    nodes, first_indices = np.unique(nodes, axis=0, return_index=True)
    current_state, current_value = evaluate_observations(encoder_input)
    if representation == "observation":
        names = feature_names or make_default_feature_names(planner.observation_space)
    else:
        names = [f"latent[{index}]" for index in range(nodes.shape[1])]
    return StateValues(
        nodes, values[first_indices], current_state[0].cpu().numpy(), float(current_value), representation, names
    )


def _evaluate_states(search: Search, states: Tensor) -> Tensor:
    """Return the value of each state, `[N, D]` to `[N]`."""
    if isinstance(search, ActorCriticSearch):
        return search.critic(states, search.candidates.select_actions(states, search.critic))[:, 0]
    return search(states).action_values[..., 0].amax(1)
