"""The search on a frozen world model."""

import torch
from torch import Tensor

from xlvin.executor.processor import Processor
from xlvin.planning.data.actions import ActionCodec
from xlvin.planning.graphs.model_search import ModelSearch
from xlvin.planning.settings import PlannerSettings

SAMPLE_STATE_COUNT = 256


class FrozenSearch(ModelSearch):
    """A search whose networks stay as they were saved. Training changes only the encoder."""

    sample_states: Tensor  # [SAMPLE_STATE_COUNT, D], states that the world model was trained on

    def __init__(self, executor: Processor, state_size: int, actions: ActionCodec, settings: PlannerSettings) -> None:
        super().__init__(executor, state_size, actions, settings)
        self.landmarks = None
        self.register_buffer("sample_states", torch.zeros(SAMPLE_STATE_COUNT, state_size))
        self.requires_grad_(False)

    @property
    def must_explore(self) -> bool:
        return False
