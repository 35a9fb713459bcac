"""A predictive safety filter, which replaces an action that the world model expects to lead to a violation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from xlvin.errors import InputError
from xlvin.planning.config import ConstraintConfig
from xlvin.planning.data.actions import ContinuousActionCodec
from xlvin.planning.data.observations import split_into_dict
from xlvin.planning.graphs.forecast import PARTICLE_COUNT, Forecast, run_forecast
from xlvin.planning.graphs.model_search import ModelSearch
from xlvin.planning.planner import Planner

ConstraintFunction = Callable[[Any], Any]  # a batch of observations to [B] or [B, K]; satisfied where <= 0

MAX_BACKUP_COUNT = 16
BLEND_FRACTIONS = (0.0, 0.5, 1.0)  # a first action of a `Box` lies this far from the proposed one to the backup
MIN_REACH_PROBABILITY = 0.1  # a less probable step is after a termination, where predictions mean nothing


class FilteredActions(NamedTuple):
    """The result of filtering B actions."""

    actions: np.ndarray  # where none is safe, the one with the least predicted violation
    is_replaced: np.ndarray  # [B]
    is_safe: np.ndarray  # [B], whether the returned action is predicted to be safe


@dataclass(frozen=True)
class SafetyFilter:
    """An action is *safe* if the constraint holds with a margin over the horizon, under some way to continue.

    The continuations are the actor and, if that fails, each of several *backup* actions, held constant.
    """

    constraint_function: ConstraintFunction
    config: ConstraintConfig

    def evaluate(self, observations: Any) -> np.ndarray:
        """Return the constraint's values for a batch of observations, [B, K].

        :raises InputError: If the function returns another shape, or NaN.
        """
        count = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        values = np.asarray(self.constraint_function(observations), float)
        if values.ndim not in (1, 2) or len(values) != count or not values.size:
            raise InputError(
                f"constraint_function must return the shape ({count},) or ({count}, K) for a batch of {count} "
                f"observations, got {values.shape}. Index the features as observations[:, i]."
            )
        if np.isnan(values).any():
            raise InputError("constraint_function returned NaN. It must accept any predicted observation.")
        return values.reshape(count, -1).clip(-1e30, 1e30)

    def compute_upper_bounds(self, planner: Planner, forecast: Forecast) -> np.ndarray:
        """Return the constraint's mean plus its uncertainty margin at each step of `forecast`, [H, N, K]."""
        values = self.evaluate(decode_observations(planner, forecast.states.flatten(0, 2)))
        values = values.reshape(*forecast.states.shape[:3], -1)
        return values.mean(1) + self.config.margin_stds * values.std(1)

    @torch.no_grad()
    def filter_actions(
        self, planner: Planner, inputs: Tensor, actions: np.ndarray, masks: Tensor | None
    ) -> FilteredActions:
        """Keep each of `actions` that is safe, and replace the others by the safe one with the highest value.

        :param planner: A trained planner for which `can_forecast_observations` holds.
        :param inputs: The encoder's inputs, [B, ...].
        :param actions: The proposed actions, in the env's units.
        :param masks: The env's action masks, [B, F].
        """
        search, states = cast(ModelSearch, planner.search), planner.encoder.forward(inputs)
        features = torch.from_numpy(planner.actions.encode(actions)).to(states)
        result = FilteredActions(actions.copy(), np.zeros(len(actions), bool), np.ones(len(actions), bool))
        chunks = zip(states.split(search.tree_chunk_size), features.split(search.tree_chunk_size), strict=True)
        violations = np.concatenate([self._predict_violations(planner, *chunk, None) for chunk in chunks])
        for row in np.flatnonzero(violations):
            state, mask = states[row, None], None if masks is None else masks[row, None]
            first_actions, backups = self._propose_alternatives(planner, state, features[row, None], mask)
            repeated_states = state.expand(len(backups), -1)
            alternative_violations = self._predict_violations(planner, repeated_states, first_actions, backups)
            is_proposed = (first_actions == features[row]).all(1).cpu().numpy()
            values = search.critic.forward(repeated_states, first_actions)[:, 0].cpu().numpy()
            best_index = np.lexsort([-values, ~is_proposed, alternative_violations])[0]
            result.is_safe[row] = alternative_violations[best_index] == 0
            if not is_proposed[best_index]:
                result.is_replaced[row] = True
                result.actions[row] = planner.actions.decode(first_actions[best_index, None].cpu().numpy())[0]
        return result

    def _propose_alternatives(
        self, planner: Planner, state: Tensor, proposed: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return pairs of a first action and a backup action for one state, each [M, F]."""
        search = cast(ModelSearch, planner.search)
        backups = search.candidates.propose_exploratory_actions(state)[0]
        if isinstance(planner.actions, ContinuousActionCodec):
            backups = backups.unique(dim=0)[:MAX_BACKUP_COUNT]
            first_actions = torch.cat([proposed.lerp(backups, fraction) for fraction in BLEND_FRACTIONS])
            return first_actions, backups.repeat(len(BLEND_FRACTIONS), 1)
        if mask is not None:
            backups = backups[~(backups * ~mask).any(1)]
        backups = torch.cat([proposed, backups]).unique(dim=0)
        backups = backups[np.linspace(0, len(backups) - 1, min(len(backups), MAX_BACKUP_COUNT)).round().astype(int)]
        return torch.cat([proposed.expand_as(backups), backups]), backups.repeat(2, 1)

    def _predict_violations(
        self, planner: Planner, states: Tensor, first_actions: Tensor, backups: Tensor | None
    ) -> np.ndarray:
        """Return the sum of the positive upper bounds, [N], if `backups` or else the actor follow `first_actions`."""
        search = cast(ModelSearch, planner.search)

        def select_actions(step: int, particles: Tensor) -> Tensor:
            if step == 0:
                return first_actions.repeat(PARTICLE_COUNT, 1)
            if backups is None:
                return search.candidates.select_actions(particles, search.critic)
            return backups.repeat(PARTICLE_COUNT, 1)

        forecast = run_forecast(search.world_model, states, select_actions, self.config.horizon)
        is_reached = (forecast.reach_probabilities.mean(1) > MIN_REACH_PROBABILITY).cpu().numpy()
        return (self.compute_upper_bounds(planner, forecast).clip(min=0).sum(2) * is_reached).sum(0)

    def compute_penalties(self, next_observations: Any) -> np.ndarray:
        """Return penalties for stored transitions, [N], that grow from 0 near the constraint's boundary to 1 on it.

        The filter prevents most violations, so a penalty on those alone would not teach the actor to avoid them.
        """
        values = self.evaluate(next_observations)
        widths = (self.config.penalty_width_stds * values.std(0)).clip(min=1e-30)
        penalties = np.square((1 + values / widths).clip(0, 2)).max(1)
        return penalties - penalties.min()  # a function that is 0 wherever it holds has no boundary region


def decode_observations(planner: Planner, states: Tensor) -> Any:
    """Return the observations that `states`, [N, D], stand for, as an array or a dict of arrays."""
    space = planner.observation_space
    observations = split_into_dict(planner.encoder.decode(states).cpu(), space)
    if isinstance(observations, dict):
        return {key: entry.numpy() for key, entry in observations.items()}
    return observations.numpy().reshape(-1, *(space.shape or ()))


def can_forecast_observations(planner: Planner) -> bool:
    """Return whether `planner` has a neural world model whose states can be decoded to observations."""
    return isinstance(planner.search, ModelSearch) and planner.settings.latent == "observation"
