"""The legacy planners. A header names one in its entry `legacy_planner`."""

import torch
import torch.nn.functional as F

from xlvin.executor.processor import Processor
from xlvin.migrations.legacy.encoders import LatticeEncoder, LegacyEntryEncoders
from xlvin.migrations.legacy.ensemble_search import EnsembleSearch
from xlvin.migrations.legacy.latent_search import LatentSearch
from xlvin.planning.data.observations import count_elements
from xlvin.planning.encoders.vectors import Encoder, make_vector_encoder
from xlvin.planning.graphs.end_to_end import ActionScorer
from xlvin.planning.graphs.model_search import ActorCriticSearch, ModelSearch
from xlvin.planning.graphs.search import Search
from xlvin.planning.graphs.table_search import TableSearch
from xlvin.planning.layers import Ensemble
from xlvin.planning.models.world_model import MEMBER_COUNT
from xlvin.planning.planner import Planner
from xlvin.planning.settings import TASK_LATENTS


class LegacySearchPlanner(Planner):
    """A legacy search with the current encoder, for a new model on a legacy world model file."""

    def _make_search(self, executor: Processor | None) -> Search:
        settings = self.settings
        if executor is None:
            return ActionScorer(self.encoder.size, self.actions, settings)
        has_latent_model = settings.latent in TASK_LATENTS and not settings.uses_frozen_world_model
        search_class = LatentSearch if has_latent_model else EnsembleSearch
        return search_class(executor, self.encoder.size, self.actions, settings)


class LegacyPlanner(LegacySearchPlanner):
    """A fitted tree planner of formats 1 and 2. Under a frozen world model, its encoder can still be trained."""

    @property
    def observation_dtype(self) -> torch.dtype:
        return self.decoder.scale.dtype

    def _make_encoder(self, extractor: Encoder | None) -> Encoder:
        if self.settings.latent == "observation":
            return make_vector_encoder(self.observation_space, has_statistics=True)
        if self.settings.latent == "task":
            extractor = LegacyEntryEncoders(self.observation_space)
        return super()._make_encoder(extractor)


class LatticePlanner(LegacyPlanner):
    """A fitted tree planner of formats 1 and 2 that had switched to a tabular model, because its states recurred."""

    def _make_encoder(self, extractor: Encoder | None) -> Encoder:
        return LatticeEncoder(count_elements(self.observation_space))

    def _make_search(self, executor: Processor | None) -> Search:
        assert executor is not None
        search = TableSearch(executor, int(self.actions.count))
        # A saved optimizer identifies parameters by their index in the policy, so the inactive networks must remain.
        search.inactive_encoder = encoder = super()._make_encoder(None)
        search.inactive_search = EnsembleSearch(executor, encoder.size, self.actions, self.settings)
        return search


class ShallowModelPlanner(Planner):
    """An actor-critic planner of format 3, whose networks have two hidden layers and whose actor has no support."""

    def _make_search(self, executor: Processor | None) -> Search:
        search = super()._make_search(executor)
        assert isinstance(search, ActorCriticSearch)
        search.candidates.support = None
        if isinstance(search, ModelSearch):
            state_size, width = self.encoder.size, self.settings.resolved_hidden_size * 5 // 4
            dynamics = Ensemble(MEMBER_COUNT, state_size + self.actions.size, width, 2 * state_size, F.hardswish)
            search.world_model.add_module(
                "dynamics", dynamics.requires_grad_(not self.settings.uses_frozen_world_model)
            )
            search.frozen_planner_name = "shallow_model"  # type: ignore[assignment]
        return search


LEGACY_PLANNERS: dict[str, type[Planner]] = {
    "frozen_ensemble": LegacySearchPlanner,
    "tree": LegacyPlanner,
    "lattice": LatticePlanner,
    "shallow_model": ShallowModelPlanner,
}


def get_planner_class(legacy_name: str | None) -> type[Planner]:
    """Return the class that the `legacy_planner` entry of a header names. None selects the current class."""
    return Planner if legacy_name is None else LEGACY_PLANNERS[legacy_name]


def get_legacy_name(planner: Planner) -> str | None:
    """Return the `legacy_planner` entry for the header of `planner`."""
    return next((name for name, planner_class in LEGACY_PLANNERS.items() if type(planner) is planner_class), None)
