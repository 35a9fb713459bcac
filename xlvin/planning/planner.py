"""The planner: encode, build a graph, run the executor, decode."""

from contextlib import nullcontext
from typing import Self, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from xlvin.errors import InputError
from xlvin.executor.processor import Processor
from xlvin.planning.data.actions import make_action_codec
from xlvin.planning.data.buffer import ReplayBuffer
from xlvin.planning.data.history import advance_history, start_history
from xlvin.planning.data.observations import Observations, concatenate_entries, get_subspaces
from xlvin.planning.decoder import Decoder
from xlvin.planning.encoders.aligner import Aligner
from xlvin.planning.encoders.history import HistoryEncoder
from xlvin.planning.encoders.images import EntryEncoders, Projection
from xlvin.planning.encoders.vectors import (
    DiscreteEmbedding,
    Encoder,
    IndexEncoder,
    VectorEmbedding,
    make_vector_encoder,
)
from xlvin.planning.graphs.end_to_end import ActionScorer, EndToEndSearch
from xlvin.planning.graphs.frozen_search import FrozenSearch
from xlvin.planning.graphs.model_search import ActorCriticSearch, ModelFreeSearch, ModelSearch
from xlvin.planning.graphs.search import Plan, Search
from xlvin.planning.graphs.table_search import TableSearch
from xlvin.planning.grid.end_to_end import EndToEndGrid
from xlvin.planning.grid.maps import MapEncoder
from xlvin.planning.grid.search import GridSearch
from xlvin.planning.settings import PlannerSettings


class Planner(nn.Module):
    """All that acting and further training need.

    Each parameter has one optimizer. End to end, the SB3 algorithm's loss trains them all. In a fitted planner its
    gradient stops at the decoder, and a `Learner` trains the encoder and the search.

    :param observation_space: The observation space.
    :param action_space: The action space.
    :param skip_sizes: The skip connection's feature counts for the action head and, if there is one, the value head.
    :param executor: The processor that computes the backups, or None for `executor="none"`.
    :param settings: The resolved settings.
    :param extractor: The first stage of the encoder for `latent="extractor"`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        skip_sizes: tuple[int, int | None],
        executor: Processor | None,
        settings: PlannerSettings,
        extractor: Encoder | None = None,
    ) -> None:
        super().__init__()
        self.observation_space, self.settings = observation_space, settings
        self.actions = make_action_codec(action_space)
        self.encoder = self._make_encoder(extractor)
        if settings.history_length:
            self.encoder = HistoryEncoder(self.encoder, observation_space, settings.history_length, self.actions.size)
        self.search = self._make_search(executor)
        channels, width = (1, 1) if executor is None else (executor.channels, executor.width)
        root_size = 1 if settings.graph == "grid" else width
        averages_candidates = isinstance(self.search, ActorCriticSearch) and settings.proposal == "gaussian"
        self.decoder = Decoder(channels, root_size, skip_sizes, self.actions, settings, averages_candidates)
        self.transitions = ReplayBuffer()
        self.fitted_transition_count = 0  # `transitions.added_count` at the last fit
        self.logged_transition_count = 0  # of all transitions, those that another policy collected
        self.load_count = 0  # lets a `Learner` detect that a state dict has replaced the parameters
        self.register_load_state_dict_post_hook(_count_load)
        # A `Standardizer` subtracts the mean before it rounds to the planner's dtype.
        has_standardizer = settings.fitted and settings.graph == "tree" and settings.latent != "extractor"
        self._keeps_float64 = has_standardizer and any(map(_exceeds_float32, get_subspaces(observation_space)))
        self.train()

    def _make_encoder(self, extractor: Encoder | None) -> Encoder:
        space, settings = self.observation_space, self.settings
        if settings.graph == "grid":
            return MapEncoder(cast(spaces.Box, space))
        if settings.uses_table(space, self.actions):
            return IndexEncoder(space)
        if settings.latent == "observation":
            return make_vector_encoder(space, settings.fitted)
        size = cast(int, settings.latent_size)
        if settings.latent == "learned" and isinstance(space, spaces.Discrete) and not settings.uses_frozen_world_model:
            return DiscreteEmbedding(int(space.n), size)
        if settings.latent == "learned":
            first = make_vector_encoder(space, settings.fitted)
        else:
            first = extractor or EntryEncoders(space, settings.fitted)
        if settings.uses_frozen_world_model:
            return Aligner(first, size)
        return (
            VectorEmbedding(first, settings.resolved_hidden_size, size)
            if settings.latent == "learned"
            else Projection(first, size)
        )

    def _make_search(self, executor: Processor | None) -> Search:
        encoder, actions, settings = self.encoder, self.actions, self.settings
        if isinstance(encoder, MapEncoder):
            if settings.fitted:
                return GridSearch(executor, int(actions.count), settings.cell_size)
            return EndToEndGrid(executor, encoder, int(actions.count), settings.cell_size)
        if executor is None:
            return (ModelFreeSearch if settings.fitted else ActionScorer)(encoder.size, actions, settings)
        if isinstance(encoder, IndexEncoder):
            if executor.channels < 2:
                raise InputError("The executor has 1 channel, but a tabular model needs 2. Pre-train one with more.")
            return TableSearch(executor, int(actions.count))
        if not settings.fitted:
            return EndToEndSearch(executor, encoder.size, actions, settings)
        search_class = FrozenSearch if settings.uses_frozen_world_model else ModelSearch
        return search_class(executor, encoder.size, actions, settings)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. A fitted planner stays in evaluation mode, so dropout cannot change its plans."""
        return super().train(mode and not self.settings.fitted)

    @property
    def executor(self) -> Processor | None:
        """The processor that computes the backups."""
        return self.search.executor

    @property
    def observation_dtype(self) -> torch.dtype:
        """The dtype in which the encoder receives observations."""
        return torch.float64 if self._keeps_float64 else self.decoder.scale.dtype

    def concatenate_observations(self, observations: Observations) -> Tensor:
        """Return a batch of observations as the one tensor that the encoder takes."""
        return concatenate_entries(observations, self.observation_space, self.observation_dtype)

    def append_histories(self, observations: Tensor, histories: np.ndarray | None, is_start: np.ndarray) -> Tensor:
        """Return the encoder's input: concatenated `observations`, followed by their histories if it takes any.

        :param observations: The result of `concatenate_observations`, [B, ...].
        :param histories: The result of `advance_histories` for the previous step, or None if all episodes start.
        :param is_start: Whether each observation starts an episode, [B].
        """
        if not self.settings.history_length:
            return observations
        observations = observations.reshape(len(observations), -1)
        new_histories = start_history(observations, self.settings.history_length, self.actions.size)
        if histories is not None:
            if histories.shape != new_histories.shape:
                raise InputError(
                    f"state has shape {histories.shape}, but {len(observations)} observations need "
                    f"{tuple(new_histories.shape)}. Pass the state that the previous call returned, or None."
                )
            continues = torch.from_numpy(~is_start).to(observations.device).unsqueeze(1)
            new_histories = torch.tensor(histories).to(observations).where(continues, new_histories)
        return torch.cat([observations, new_histories], 1)

    def advance_histories(self, inputs: Tensor, actions: np.ndarray) -> np.ndarray | None:
        """Return the histories after `actions` were taken from `inputs`, the result of `append_histories`."""
        if not isinstance(self.encoder, HistoryEncoder):
            return None
        observations, histories = inputs.tensor_split([self.encoder.element_count], 1)
        features = torch.from_numpy(self.actions.encode(actions)).to(inputs)
        return advance_history(histories, observations, features).cpu().numpy()

    def remove_histories(self, inputs: Tensor) -> Tensor:
        """Invert `append_histories`."""
        return self.encoder.get_current_observations(inputs) if isinstance(self.encoder, HistoryEncoder) else inputs

    def plan(self, observations: Observations, optimistic: bool = False, masks: Tensor | None = None) -> Plan:
        """Encode a batch of observations and search from them.

        :param observations: The observations, or the result of `append_histories`.
        :param optimistic: Whether to add the exploration bonus.
        :param masks: The env's action masks, [B, F]. If None, a planner that was trained with masks predicts them.
        """
        with torch.no_grad() if self.settings.fitted and torch.is_grad_enabled() else nullcontext():
            states = self.encoder.forward(self.concatenate_observations(observations))  # [B, D]
            plan = self.search.forward(states, optimistic)  # [B, A, C] at the root
            if (masks := self.search.compute_masks(states, masks)) is not None:
                plan = plan._replace(masks=masks)
        return (
            plan._replace(features=states[:, : self.settings.latent_size]) if self.settings.latent == "task" else plan
        )


def _count_load(planner: Planner, _incompatible_keys: object) -> None:
    planner.load_count += 1


def _exceeds_float32(space: spaces.Space) -> bool:
    """Return whether float32 cannot represent every value of the dtype of a `Box`."""
    return isinstance(space, spaces.Box) and not np.can_cast(space.dtype, np.float32)
