"""The search of a fitted planner on maps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xlvin.executor.processor import Processor
from xlvin.planning.data.buffer import NO_INDEX, Transitions
from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.encoders.vectors import Encoder
from xlvin.planning.graphs.search import FittedSearch, Plan
from xlvin.planning.grid.assumptions import GridAssumptionError, depends_on_moving_objects
from xlvin.planning.grid.atlas import Atlas
from xlvin.planning.grid.discovery import Steps, discover
from xlvin.planning.grid.examples import Examples
from xlvin.planning.grid.knowledge import Knowledge
from xlvin.planning.grid.maps import NEIGHBORHOOD_CELL_COUNT, to_bytes
from xlvin.planning.grid.marker import Marker
from xlvin.planning.grid.records import from_tensors, to_tensors
from xlvin.planning.training.trainer import Trainer

DISCOVERY_SAMPLE = 1024
MARKER_FREEZE_TRANSITIONS = 4000  # transitions, after which the marker stays as it is
MAX_DISCOVERY_TRANSITIONS = 5000  # transitions, after which a map with no agent is an error
MAX_FALLBACK_DISCOVERY_TRANSITIONS = 750  # the same limit if another planner can take over
MIN_ASSUMPTION_TEST_TRANSITIONS = 100
RANDOM_WALK = 1000  # transitions that are spent on exploring alone
RETAINED_MAP_TRANSITIONS = 64  # transitions, once their windows are among the examples
LOGIT_GAPS = 16.0, 4.0  # from the best actions to the others, in a plain plan and in an optimistic one
ROOT_RANGE = 10  # in largest rewards; the decoder sees a larger value as it does this one
TIE = 1e-9  # relative


class GridSearch(FittedSearch):
    """Find the agent, let the rules turn the map into a graph, and let the executor solve it to the end.

    Values on a large map differ by far less than on a small one. So a plan gives the best actions their value, and
    all others one fixed amount less: the decoder sees the same gap at any size.
    """

    def __init__(self, executor: Processor | None, actions: int, cell_size: int | None) -> None:
        super().__init__()
        self.executor, self.actions, self.cell_size = executor, actions, cell_size
        self.knowledge: Knowledge | None = None
        self.has_fallback = False  # whether the caller of `fit` replaces this planner on a `GridAssumptionError`
        self._atlas: Atlas | None = None

    @property
    def map_solver(self) -> Atlas | None:
        """None until the agent has been found."""
        if self.knowledge is not None and (self._atlas is None or self._atlas.knowledge is not self.knowledge):
            self._atlas = Atlas(self.knowledge, self.executor)
        return self.knowledge and self._atlas

    def forward(self, states: Tensor, optimistic: bool = False) -> Plan:
        count, channels = states.shape[:2]
        values, nearby, scale = (
            np.zeros((count, self.actions)),
            np.zeros((count, channels, NEIGHBORHOOD_CELL_COUNT)),
            1.0,
        )
        if (atlas := self.map_solver) is not None:
            marker, scale = atlas.knowledge.marker, atlas.knowledge.objective.scale
            board, planes = atlas.admit(to_bytes(states))
            cells, headings = marker.locate(planes)
            beside = board._replace(reach=1).neighbours()[0]
            for row, (cell, heading) in enumerate(zip(cells, headings, strict=True)):
                nearby[row] = planes[row].take(beside[cell], 1).reshape(channels, -1, NEIGHBORHOOD_CELL_COUNT).sum(1)
                marker.erase(erased := planes[row], cell)
                if optimistic:
                    values[row] = scale * atlas.action_values(erased, board, cell, heading, True)
                if not (optimistic and (values[row].max() > TIE * scale or self.must_explore)):
                    values[row] = atlas.action_values(erased, board, cell, heading, False)
            nearby /= 255 * marker.cell_size**2

        best = values.max(1, keepdims=True)
        ranked = best - scale * (values < best - TIE * np.abs(best))
        sizes = [self.actions, 1, nearby[0].size]
        parts = np.concatenate([ranked, np.tanh(best / (ROOT_RANGE * scale)), nearby.reshape(count, -1)], 1)
        action_values, root, around = torch.from_numpy(parts).to(states).split_with_sizes(sizes, 1)
        return Plan(action_values.unsqueeze(-1), root, around)

    @property
    def must_explore(self) -> bool:
        return self.knowledge is None or self.knowledge.read < RANDOM_WALK

    def get_advantage_units(self) -> list[float]:
        return [(self.knowledge.objective.scale if self.knowledge else 1.0) / gap for gap in LOGIT_GAPS]

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update(to_tensors(self.knowledge, f"{prefix}knowledge"))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.knowledge = from_tensors(Knowledge | None, state_dict, f"{prefix}knowledge")
        known_prefixes = f"{prefix}knowledge.", f"{prefix}executor."
        # args[3] is torch's `unexpected_keys`. Without this, a renamed `knowledge` would load as an untrained planner.
        args[3].extend(key for key in state_dict if key.startswith(prefix) and not key.startswith(known_prefixes))


class GridTrainer(Trainer):
    """Locate the agent on the stored maps, and learn the local dynamics and rewards."""

    needs_final_fit = True

    def __init__(self, encoder: Encoder, search: GridSearch) -> None:
        self.encoder, self.search = encoder, search

    def get_fit_interval(self, transition_count: int) -> int:
        return min(max(transition_count // 4, 256), 5000)

    def fit(self, training_data: TrainingData, previous_count: int) -> dict[str, float]:
        store, known = training_data.buffer, self.search.knowledge

        def read(rows: np.ndarray) -> Transitions:
            steps = training_data.get_indexed_transitions(rows)
            before, after = (
                to_bytes(self.encoder(training_data.to_tensor(x))) for x in (steps.observations, steps.successors)
            )
            return steps._replace(observations=before, successors=after)

        marker: Marker | None
        if known is not None and (known.read >= MARKER_FREEZE_TRANSITIONS or len(store) < len(known.examples.rewards)):
            # Another marker would need the examples cut afresh, from whole maps that are gone.
            marker, parts, news = known.marker, [known.examples], min(store.added_count - known.read, len(store))
        else:
            going = training_data.rng.permutation(np.flatnonzero(~store.get_column("terminated")))
            sample = read(going[: min(DISCOVERY_SAMPLE, training_data.chunk_size)])
            marker = discover(Steps(sample.observations, sample.actions, sample.successors), self.search.cell_size)
            marker, parts, news = marker or (known and known.marker), [], len(store)
        if marker is None:
            limit = MAX_FALLBACK_DISCOVERY_TRANSITIONS if self.search.has_fallback else MAX_DISCOVERY_TRANSITIONS
            if store.added_count >= limit:
                raise GridAssumptionError(
                    f"After {store.added_count:,} env steps, the grid planner has found no agent that the actions move "
                    'from cell to cell. If the observation is not such a map, pass graph="tree" in policy_kwargs.'
                )
            return {"headings": 0}

        for first in range(len(store) - news, len(store), training_data.chunk_size):
            rows = np.arange(first, min(first + training_data.chunk_size, len(store)))
            parts.append(Examples.of(read(rows), marker, self.search.actions))
        cells = read(np.zeros(1, int)).observations[0, 0].size // marker.cell_size**2
        examples, textures = Examples.latest(parts), known.textures if known else None
        self.search.knowledge, figures = Knowledge.fit(
            marker, examples, textures, training_data, self.search.actions, cells
        )
        if self.search.has_fallback and (known is None or known.read < MARKER_FREEZE_TRANSITIONS):
            indices = np.flatnonzero(store.get_column("sequels") != NO_INDEX)[-training_data.chunk_size :]
            if len(indices) >= MIN_ASSUMPTION_TEST_TRANSITIONS and depends_on_moving_objects(
                self.search.knowledge, read(indices).observations, read(store.get_next_indices(indices))
            ):
                raise GridAssumptionError("The rewards or terminations depend on objects that move on the map.")
        if store.added_count >= MARKER_FREEZE_TRANSITIONS:
            store.keep_latest(RETAINED_MAP_TRANSITIONS)
        return figures
