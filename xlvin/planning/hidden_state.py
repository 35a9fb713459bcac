"""Detect hidden state: earlier observations and actions then explain the world model's errors."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch

from xlvin.planning.data.observations import count_elements
from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.graphs.model_search import ModelSearch
from xlvin.planning.planner import Planner
from xlvin.planning.settings import MAX_HISTORY_LENGTH

MAX_ADDED_STEPS = 6
MAX_SAMPLE_SIZE = 3000
MIN_EXPLAINED_ERROR = 0.3  # the fraction of the model's squared error that the history must explain
MIN_EXPLAINED_CHANGE = 0.1  # the same for at least one feature, as a fraction of its mean squared change
SUFFICIENT_GAIN_FRACTION = 0.95  # the shortest history that explains this fraction of what the best one does suffices


@torch.no_grad()
def suggest_history_length(planner: Planner, training_data: TrainingData) -> int | None:
    """Return a longer `history_length` if a cross-validated linear regression on it reduces the errors, or else None.

    :param planner: A trained planner for which `can_forecast_observations` holds.
    :param training_data: Its transitions.
    """
    model, current_length = cast(ModelSearch, planner.search).world_model, planner.settings.history_length
    indices = np.flatnonzero(~training_data.buffer.get_column("terminated"))[-MAX_SAMPLE_SIZE:]
    max_length = min(current_length + MAX_ADDED_STEPS, MAX_HISTORY_LENGTH)
    element_count = count_elements(planner.observation_space)
    step_size = element_count + planner.actions.size + 1
    if len(indices) < 10 * step_size:
        return None
    batch = training_data.get_batch(indices)
    predictions = model.predict_dynamics(planner.encoder(batch.observations), batch.actions).next_states
    errors = (planner.encoder(batch.successors) - predictions)[:, : model.predicted_size] / model.change_scale
    inputs = replace(training_data, history_length=max_length).get_column("observations", indices)
    features = torch.cat([batch.actions.double(), inputs.double()], 1).cpu().numpy()
    features = (features - features.mean(0)) / features.std(0).clip(min=1e-30)
    first_size = planner.actions.size + element_count
    squared_errors = np.stack(
        [
            _compute_validation_errors(features[:, : first_size + length * step_size], errors.double().cpu().numpy())
            for length in range(current_length, max_length + 1)
        ]
    )  # [lengths, P]
    gains = squared_errors[0] - squared_errors
    total_gains = gains.sum(1)
    if total_gains.max() < MIN_EXPLAINED_ERROR * squared_errors[0].sum() or gains.max() < MIN_EXPLAINED_CHANGE:
        return None
    return current_length + int((total_gains >= SUFFICIENT_GAIN_FRACTION * total_gains.max()).argmax())


def _compute_validation_errors(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each target's leave-one-out mean squared error under ridge regression, [P]."""
    features = np.column_stack([features, np.ones(len(features))])
    projection = np.linalg.solve(features.T @ features + 1e-3 * np.eye(features.shape[1]), features.T)
    leverages = (features * projection.T).sum(1, keepdims=True)
    return np.square((targets - features @ (projection @ targets)) / (1 - leverages)).mean(0)
