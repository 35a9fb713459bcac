"""Predict the observations that follow an action, in the env's units, with their uncertainty and constraint margins."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from xlvin.agents.collection import get_observation_normalizer
from xlvin.agents.inference import get_acting_module
from xlvin.inspection.decisions import get_safety_filter
from xlvin.inspection.feature_names import make_default_feature_names
from xlvin.planning.constraints import MIN_REACH_PROBABILITY, decode_observations
from xlvin.planning.data.observations import concatenate_entries, count_elements, get_subspaces, split_into_dict
from xlvin.planning.graphs.forecast import PARTICLE_COUNT, Forecast, run_forecast
from xlvin.planning.graphs.model_search import ModelSearch
from xlvin.planning.planner import Planner

BAND_STDS = 2  # the half-width of a displayed uncertainty band
MAX_DISPLAYED_CONSTRAINTS = 4


class ObservationForecast(NamedTuple):
    """The predicted `H` steps of the explained action, then of the actor's actions, for `E` features.

    The statistics are over *particles*: rollouts with different ensemble members and noise, to each of which the actor
    reacts. In the arrays with `H + 1` rows, row 0 is the current observation, and row `i` follows `actions[i - 1]`.

    :param feature_names: The name of each feature of the flattened observation.
    :param actions: The particles' mean action, or the most frequent one if it is discrete, shape `[H, ...]`.
    :param means: The mean of each feature in the env's units, or its most frequent category, shape `[H + 1, E]`.
    :param stds: Its standard deviation, or NaN for a `Discrete` or `MultiDiscrete` feature, shape `[H + 1, E]`.
    :param scales: Each feature's standard deviation in the training data, or 1 for a categorical one, shape `[E]`.
    :param termination_probabilities: The probability that the episode has terminated, shape `[H + 1]`.
    :param margins: The negated upper bound that the safety filter computes for each of the constraint function's `K`
        values, shape `[H + 1, K]`. A negative margin is unsafe. None without a constraint function.
    """

    feature_names: Sequence[str]
    actions: np.ndarray
    means: np.ndarray
    stds: np.ndarray
    scales: np.ndarray
    termination_probabilities: np.ndarray
    margins: np.ndarray | None

    def select_features(self, max_count: int) -> list[int]:
        """Return the ascending indices of the features that change most, relative to their `scales`."""
        changes = np.ptp(self.means, axis=0) / np.where(self.scales > 0, self.scales, np.inf)
        return sorted(np.argsort(-changes, kind="stable")[:max_count].tolist())

    def select_constraints(self) -> list[int]:
        """Return the ascending indices of the columns of `margins` to display: those with the smallest minima."""
        if self.margins is None:
            return []
        return sorted(np.argsort(self.margins.min(0), kind="stable")[:MAX_DISPLAYED_CONSTRAINTS].tolist())

    def get_margin_name(self, index: int) -> str:
        """Return the label of the column `index` of `margins`."""
        return "Margin" if np.shape(cast(np.ndarray, self.margins))[1] == 1 else f"Margin {index}"


def compute_forecast(
    model: BaseAlgorithm, encoder_input: Tensor, action: np.ndarray, horizon: int, feature_names: Sequence[str] | None
) -> ObservationForecast | None:
    """Return the forecast up to a predicted termination, or None if that follows `action`.

    :param model: An SB3 algorithm with a planner for which `can_forecast_observations` holds.
    :param encoder_input: The current observation with its history, shape `[1, ...]`.
    :param action: The first action.
    :param horizon: The maximum number of steps.
    :param feature_names: The names of an observation's features, or None for the default ones.
    """
    planner = get_acting_module(model).planner
    space = planner.observation_space
    # The world model is not trained to predict terminal observations. One more step tells whether the last one is.
    forecast = _run_particles(planner, encoder_input, action, horizon + 1)
    reach_probabilities = forecast.reach_probabilities.mean((1, 2)).cpu().numpy()
    if not (step_count := int((reach_probabilities[1:] > MIN_REACH_PROBABILITY).sum())):
        return None
    forecast = Forecast(*(field[:step_count] for field in forecast))

    current_observations = _convert_to_arrays(planner.remove_histories(encoder_input), space)
    current_features = _flatten_in_env_units(model, current_observations)  # [1, E]
    particles = _flatten_in_env_units(model, decode_observations(planner, forecast.states.flatten(0, 2)))
    particles = particles.reshape(step_count, PARTICLE_COUNT, -1)
    means = np.concatenate([current_features, particles.mean(1)])
    stds = np.concatenate([np.zeros_like(current_features), particles.std(1)])
    # The encoder standardizes the features, so the states 0 and 1 are one standard deviation apart.
    unit_states = torch.arange(2).to(forecast.states).unsqueeze(1).expand(-1, planner.encoder.size)
    scales = np.ptp(_flatten_in_env_units(model, decode_observations(planner, unit_states)), axis=0)
    for index in _find_categorical_features(space):
        means[1:, index] = [np.bincount(categories).argmax() for categories in particles[..., index].astype(int)]
        stds[:, index], scales[index] = np.nan, 1

    margins = None
    if (safety_filter := get_safety_filter(model)) is not None:
        upper_bounds = safety_filter.compute_upper_bounds(planner, forecast)[:, 0]
        margins = -np.concatenate([safety_filter.evaluate(current_observations), upper_bounds])
    actions = planner.actions.decode(forecast.actions.mean((1, 2)).cpu().numpy())
    actions[0] = action  # without the rounding error of its features
    names = feature_names or make_default_feature_names(space)
    termination_probabilities = 1 - reach_probabilities[: step_count + 1]
    return ObservationForecast(names, actions, means, stds, scales, termination_probabilities, margins)


def _run_particles(planner: Planner, encoder_input: Tensor, action: np.ndarray, horizon: int) -> Forecast:
    """Roll out `action` and then the actor, as the safety filter does."""
    search, state = cast(ModelSearch, planner.search), planner.encoder(encoder_input)
    first_actions = torch.from_numpy(planner.actions.encode(action[None])).to(state).repeat(PARTICLE_COUNT, 1)

    def select_actions(step: int, particles: Tensor) -> Tensor:
        return search.candidates.select_actions(particles, search.critic) if step else first_actions

    return run_forecast(search.world_model, state, select_actions, horizon)


def _convert_to_arrays(observations: Tensor, space: spaces.Space) -> Any:
    """Return concatenated `observations` in the format of `decode_observations`."""
    batch = split_into_dict(observations.cpu().double(), space)
    if isinstance(batch, dict):
        return {key: entry.numpy() for key, entry in batch.items()}
    return batch.numpy().reshape(-1, *(space.shape or ()))


def _flatten_in_env_units(model: BaseAlgorithm, observations: Any) -> np.ndarray:
    """Undo `VecNormalize` on a batch of observations, and return it with shape `[N, E]`."""
    if (normalizer := get_observation_normalizer(model)) is not None:
        observations = normalizer.unnormalize_obs(observations)
    features = concatenate_entries(observations, model.observation_space, torch.float64)
    return features.reshape(len(features), -1).numpy()


def _find_categorical_features(space: spaces.Space) -> np.ndarray:
    """Return the indices of the features that belong to a `Discrete` or a `MultiDiscrete`."""
    entries = get_subspaces(space)
    is_categorical = [isinstance(entry, spaces.Discrete | spaces.MultiDiscrete) for entry in entries]
    return np.flatnonzero(np.repeat(is_categorical, [count_elements(entry) for entry in entries]))
