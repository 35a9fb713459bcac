"""The encoder that maps observations to the states of a frozen world model."""

import copy

import numpy as np
import torch
from torch import Tensor

from xlvin.planning.data.training_data import Batch
from xlvin.planning.encoders.images import Projection
from xlvin.planning.encoders.vectors import Encoder
from xlvin.planning.layers import Ensemble

# These three determine the shapes of saved weights.
HEAD_COUNT = 8
TRUNK_SIZE = 128
HEAD_HIDDEN_SIZE = 32
SIGN_MASK_BITS = 10  # the signs of a reflection repeat with this period over the state dimensions


class Aligner(Encoder):
    """Several heads on one trunk estimate the state, and the head with the lowest loss is used.

    A single head can converge to a reflection of the true state, which explains the rewards but not the actions.

    :param first: The encoder whose features are the trunk's input.
    :param size: D, the world model's state size.
    """

    learned = True
    best_head_index: Tensor  # -1 before the first fit

    def __init__(self, first: Encoder, size: int) -> None:
        super().__init__()
        self.size, self.trunk = size, Projection(first, TRUNK_SIZE)
        self.heads = Ensemble(HEAD_COUNT, TRUNK_SIZE, HEAD_HIDDEN_SIZE, size)
        self.register_buffer("best_head_index", torch.tensor(-1))

    @property
    def is_trained(self) -> bool:
        """Whether a fit has selected a head."""
        return bool(self.best_head_index >= 0)

    def update_statistics(self, sample: Batch) -> None:
        self.trunk.update_statistics(sample)

    def reflect_best_head(self, rng: np.random.Generator) -> None:
        """Replace each other head by a reflection of the best one. Heads on one trunk otherwise tend to agree."""
        for parameter in self.heads.parameters():
            parameter.copy_(parameter[self.best_head_index].clone())
        sign_masks = np.resize(rng.permutation(2 ** min(self.size, SIGN_MASK_BITS) - 1) + 1, HEAD_COUNT - 1)
        sign_masks = np.insert(sign_masks, int(self.best_head_index), 0)
        is_negated = (sign_masks[:, None, None] >> (np.arange(self.size) % SIGN_MASK_BITS)) & 1
        for parameter in (self.heads.last_weight, self.heads.last_bias):
            parameter.mul_(torch.as_tensor(1 - 2 * is_negated).to(parameter))

    def make_random_restart(self, rng: np.random.Generator) -> Aligner:
        """Return an aligner with new random weights on a copy of the same feature encoder."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            return Aligner(copy.deepcopy(self.trunk.first), self.size).to(self.heads.last_bias).eval()

    def encode_with_all_heads(self, observations: Tensor) -> Tensor:
        """Return each head's estimate of the states, [HEAD_COUNT, B, D]."""
        return self.heads(self.trunk(observations))

    def forward(self, observations: Tensor) -> Tensor:
        return self.encode_with_all_heads(observations)[self.best_head_index]
