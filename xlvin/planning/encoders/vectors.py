"""The encoder interface, and the encoders of vectors and categories. An encoder maps observations to states, [B, D]."""

import math

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from xlvin.planning.data.actions import get_category_counts
from xlvin.planning.data.observations import count_features, get_subspaces, split_entries
from xlvin.planning.data.training_data import Batch
from xlvin.planning.layers import MLP

ASINH_SCALE = 0.1  # `AsinhScaler` is linear below about this magnitude, and logarithmic above it
MAX_STANDARD_SCORE = 10.0  # of an observed feature, so that a rare value does not dominate a network's input


class Encoder(nn.Module):
    """The base class. `forward` takes observations in the format of `concatenate_entries`."""

    size: int  # D
    learned: bool  # whether the encoder has parameters, and so needs a contrastive loss to prevent collapse

    def update_statistics(self, sample: Batch) -> None:
        """Set any normalization statistics from a sample of stored transitions."""

    def decode(self, states: Tensor) -> Tensor:
        """Return the flat float64 observations of `states`. Only the encoders for `latent="observation"` can."""
        raise NotImplementedError


class AsinhScaler(Encoder):
    """Compress large features without statistics, which an end-to-end planner does not have."""

    learned = False

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, observations: Tensor) -> Tensor:
        return (observations.reshape(-1, self.size) / ASINH_SCALE).asinh()


class Standardizer(Encoder):
    """Scale each feature to mean 0 and variance 1. A constant feature becomes 0.

    The mean is stored in two parts, so that a float64 feature with a large offset, such as a timestamp, keeps its
    precision with float32 buffers.
    """

    learned = False
    origin: Tensor  # the mean, rounded
    mean: Tensor  # the remainder
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("origin", torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))

    def update_statistics(self, sample: Batch) -> None:
        features = torch.cat([sample.observations, sample.successors]).reshape(-1, self.size)
        self.origin.copy_(features.mean(0))
        features = (features - self.origin).to(self.mean.dtype)
        self.mean.copy_(features.mean(0))
        max_deviations = (features - self.mean).abs().amax(0)
        # Dividing first keeps the squares of very small or very large features within range.
        relative_std = ((features - self.mean) / max_deviations).square().mean(0).sqrt()
        std = max_deviations * relative_std.clamp(min=1 / MAX_STANDARD_SCORE)
        self.gain.copy_(torch.where(features.amax(0) > features.amin(0), 1 / std, 0))

    def forward(self, observations: Tensor) -> Tensor:
        return ((observations.reshape(-1, self.size) - self.origin).to(self.mean.dtype) - self.mean) * self.gain

    def decode(self, states: Tensor) -> Tensor:
        return (torch.where(self.gain > 0, states / self.gain, 0) + self.mean).double() + self.origin


class VectorEmbedding(Encoder):
    """A learned latent of the output of the encoder `first`."""

    learned = True

    def __init__(self, first: Encoder, hidden_size: int, size: int) -> None:
        super().__init__()
        self.size, self.first, self.layers = size, first, MLP(first.size, hidden_size, size)

    def update_statistics(self, sample: Batch) -> None:
        self.first.update_statistics(sample)

    def forward(self, observations: Tensor) -> Tensor:
        return F.layer_norm(self.layers(self.first(observations)), (self.size,))


class DiscreteEmbedding(Encoder):
    """A learned latent for each of `count` observations."""

    learned = True

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.size, self.table = size, nn.Embedding(count, size)

    def forward(self, observations: Tensor) -> Tensor:
        return F.layer_norm(self.table(observations.reshape(-1).long()), (self.size,))


class IndexEncoder(Encoder):
    """The index of an observation among all those of a space whose entries are all discrete."""

    learned = False
    size = 1
    strides: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        counts = [count for entry in get_subspaces(space) for count in get_category_counts(entry)]
        strides = [math.prod(counts[:index]) for index in range(len(counts))]
        self.register_buffer("strides", torch.tensor(strides), persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        return (observations.reshape(-1, len(self.strides)).long() * self.strides).sum(1, keepdim=True)


class OneHot(Encoder):
    """Replace each `Discrete` and `MultiDiscrete` entry by one-hot features, and apply the encoder `then`."""

    learned = False

    def __init__(self, space: spaces.Space, then: Encoder) -> None:
        super().__init__()
        self.size, self.space, self.then = then.size, space, then

    def update_statistics(self, sample: Batch) -> None:
        observations, successors = (
            self._expand_categories(sample.observations),
            self._expand_categories(sample.successors),
        )
        self.then.update_statistics(sample._replace(observations=observations, successors=successors))

    def forward(self, observations: Tensor) -> Tensor:
        return self.then(self._expand_categories(observations))

    def decode(self, states: Tensor) -> Tensor:
        subspaces, columns = get_subspaces(self.space), []
        entries = self.then.decode(states).split([count_features(subspace) for subspace in subspaces], 1)
        for entry, subspace in zip(entries, subspaces, strict=True):
            if isinstance(subspace, spaces.Discrete | spaces.MultiDiscrete):
                entry = torch.stack([part.argmax(1) for part in entry.split(get_category_counts(subspace), 1)], 1)
            columns.append(entry.double())
        return torch.cat(columns, 1)

    def _expand_categories(self, observations: Tensor) -> Tensor:
        columns = []
        for entry, subspace in zip(split_entries(observations, self.space), get_subspaces(self.space), strict=True):
            entry = entry.reshape(entry.shape[0], -1)
            if isinstance(subspace, spaces.Discrete | spaces.MultiDiscrete):
                counts = get_category_counts(subspace)
                indices = entry.long() + torch.tensor([0, *counts[:-1]], device=entry.device).cumsum(0)
                entry = entry.new_zeros(entry.shape[0], sum(counts)).scatter_(1, indices, 1)
            columns.append(entry)
        return torch.cat(columns, 1)


def make_vector_encoder(space: spaces.Space, has_statistics: bool) -> Encoder:
    """Return an encoder without parameters that scales an observation to about unit magnitude."""
    encoder = (Standardizer if has_statistics else AsinhScaler)(count_features(space))
    return encoder if isinstance(space, spaces.Box | spaces.MultiBinary) else OneHot(space, encoder)
