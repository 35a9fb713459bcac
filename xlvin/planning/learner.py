"""`Learner`, the training loop of a fitted planner."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from gymnasium import spaces

from xlvin.planning.config import LearnerConfig
from xlvin.planning.data.buffer import ReplayBuffer
from xlvin.planning.data.observations import count_features
from xlvin.planning.data.training_data import ObservationTransform, TrainingData
from xlvin.planning.graphs.model_search import ActorCriticSearch
from xlvin.planning.graphs.search import FittedSearch
from xlvin.planning.graphs.table_search import TableSearch, TableTrainer
from xlvin.planning.grid.search import GridSearch, GridTrainer
from xlvin.planning.planner import Planner
from xlvin.planning.settings import TASK_LATENTS
from xlvin.planning.training.actor_critic import ActorCriticTrainer
from xlvin.planning.training.alignment import AlignmentTrainer
from xlvin.planning.training.trainer import Trainer
from xlvin.threads import limit_to_one_thread

DEFAULT_LEARNING_RATE = 1e-3
MAX_FIT_GRADIENT_STEPS = 10_000  # bounds the duration of the fit that follows a large import of transitions
CALIBRATION_STATE_COUNT = 16


class Learner:
    """Train the encoder and the search of `planner` on its replay buffer. One call of `fit` is a *fit*.

    The planner holds the transitions and all that is learned, so a new learner continues where another one stopped.

    :param planner: A planner in fitted mode.
    :param config: The hyperparameters.
    :param seed: The seed of `rng`. If None, it is random.
    :ivar relabel: Derives the transitions to train on from the stored ones, for example with other rewards or goals.
    """

    def __init__(self, planner: Planner, config: LearnerConfig, seed: int | None = None) -> None:
        self.planner, self.config, self.buffer = planner, config, planner.transitions
        self.buffer.resize(config.capacity)
        self.set_seed(seed)
        self.relabel: Callable[[ReplayBuffer], ReplayBuffer] = lambda buffer: buffer
        self._trainer: Trainer | None = None
        self._trainer_key: object = None

    @property
    def trainer(self) -> Trainer:
        """The training procedure. It is recreated if the planner was loaded, moved or cast since its last use."""
        parameter = self.planner.decoder.scale
        key = (self.planner.load_count, parameter.device, parameter.dtype)
        if self._trainer is None or key != self._trainer_key:
            self._trainer, self._trainer_key = _make_trainer(self.planner, self.config), key
        return self._trainer

    def set_seed(self, seed: int | None) -> None:
        """Restart `rng`, the source of all randomness in training and exploration."""
        self.rng = np.random.default_rng(None if seed is None else [seed, self.buffer.added_count])

    @property
    def search(self) -> FittedSearch:
        """The planner's search."""
        return cast(FittedSearch, self.planner.search)

    @property
    def new_transition_count(self) -> int:
        """The number of transitions that were added since the last fit."""
        return self.buffer.added_count - self.planner.fitted_transition_count

    @property
    def has_fitted(self) -> bool:
        """Whether the planner has been trained at least once."""
        return bool(self.planner.decoder.adds_plan_advantages)

    @property
    def freedom(self) -> float:
        """How far the restriction to logged actions is lifted, from 0 to 1. It never decreases."""
        logged_count = self.planner.logged_transition_count
        own_fraction = (self.buffer.added_count - logged_count) / self.config.restriction_steps if logged_count else 1.0
        support = self.search.candidates.support if isinstance(self.search, ActorCriticSearch) else None
        return min(max(own_fraction, support.freedom if support is not None and self.has_fitted else 0), 1)

    def is_fit_due(self, fit_interval: int | None = None, is_final: bool = False) -> bool:
        """Return whether enough new transitions have arrived for a fit.

        :param fit_interval: The required number. If None, the trainer chooses it.
        :param is_final: Whether a run has completed, after which the grid planner fits any new transitions.
        """
        if is_final and self.trainer.needs_final_fit:
            return self.new_transition_count > 0
        fit_interval = fit_interval or self.trainer.get_fit_interval(self.planner.fitted_transition_count)
        return self.new_transition_count >= fit_interval

    def build_training_data(
        self,
        gamma: float,
        transform_observations: ObservationTransform = np.asarray,
        learning_rate: float = DEFAULT_LEARNING_RATE,
    ) -> TrainingData:
        """Return the inputs of a fit. The arguments are those of `fit`."""
        planner = self.planner
        gradient_steps = self.trainer.count_gradient_steps(
            self.config.gradient_steps, planner.fitted_transition_count, self.buffer.added_count
        )
        is_one_hot = not isinstance(planner.observation_space, spaces.Box | spaces.Discrete)
        feature_count = count_features(planner.observation_space) if is_one_hot else 0
        return TrainingData(
            buffer=self.buffer,
            transform_observations=transform_observations,
            actions=planner.actions,
            row_float_count=max(feature_count, (planner.settings.candidates or 1) * planner.actions.size),
            reference_tensor=planner.decoder.advantage_units,
            observation_dtype=planner.observation_dtype,
            rng=self.rng,
            gamma=gamma,
            gradient_steps=min(gradient_steps, MAX_FIT_GRADIENT_STEPS),
            learning_rate=learning_rate,
            transition_count=self.buffer.added_count,
            history_length=planner.settings.history_length,
            freedom=self.freedom,
        )

    def fit(
        self,
        gamma: float,
        transform_observations: ObservationTransform = np.asarray,
        learning_rate: float = DEFAULT_LEARNING_RATE,
    ) -> dict[str, float]:
        """Run the gradient steps that the new transitions are due, and return the metrics to log.

        If an exception such as `KeyboardInterrupt` ends the fit, the planner keeps its previous parameters.

        :param gamma: The discount factor.
        :param transform_observations: Converts stored observations to the planner's input.
        :param learning_rate: The base learning rate, which the trainer scales for each network.
        """
        training_data = self.build_training_data(gamma, transform_observations, learning_rate)
        metrics = self.fit_on(training_data, self.planner.fitted_transition_count)
        self.planner.fitted_transition_count = self.buffer.added_count
        return metrics

    @torch.no_grad()
    @limit_to_one_thread
    def fit_on(self, training_data: TrainingData, previous_count: int) -> dict[str, float]:
        """Run one fit on `training_data`, after `relabel`. `previous_count` is as in `Trainer.fit`."""
        training_data = replace(training_data, buffer=self.relabel(training_data.buffer))
        with self._restore_planner_on_error():
            metrics = self.trainer.fit(training_data, previous_count)
            self._calibrate_decoder(training_data)
        return metrics

    @contextmanager
    def _restore_planner_on_error(self) -> Iterator[None]:
        modules = [module for module in self.planner.children() if module is not self.buffer]
        states = [{name: tensor.clone() for name, tensor in module.state_dict().items()} for module in modules]
        try:
            yield
        except BaseException:
            for module, state in zip(modules, states, strict=True):
                module.load_state_dict(state)
                module.zero_grad()
            self._trainer = None
            raise

    def _calibrate_decoder(self, training_data: TrainingData) -> None:
        """Set the value of one logit, so that the policy's entropy is independent of the reward scale."""
        advantage_units = self.planner.decoder.advantage_units
        if (units := self.search.get_advantage_units()) is not None:
            advantage_units.copy_(torch.tensor(units))
            return
        observations = training_data.get_column("observations", training_data.sample_indices(CALIBRATION_STATE_COUNT))
        for optimistic in (False, True):
            values = self.planner.plan(observations, optimistic).action_values[..., 0]
            gap = (values.amax(1) - values.amin(1)).mean()
            rounding_error = 1e-5 * values.abs().max() + 1e3 * torch.finfo(torch.float32).tiny
            advantage_units[int(optimistic)] = gap.maximum(rounding_error) / self.config.logit_gap


def _make_trainer(planner: Planner, config: LearnerConfig) -> Trainer:
    """Return the training procedure for the search of `planner`."""
    encoder, search = planner.encoder, planner.search
    if planner.settings.uses_frozen_world_model:
        return AlignmentTrainer(encoder, search)
    if isinstance(search, TableSearch):
        return TableTrainer(encoder, search)
    if isinstance(search, GridSearch):
        return GridTrainer(encoder, search)
    trains_encoder_on_values = planner.settings.latent in TASK_LATENTS or search.executor is None
    return ActorCriticTrainer(encoder, cast(ActorCriticSearch, search), config, trains_encoder_on_values)
