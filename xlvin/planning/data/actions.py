"""Conversion between an env's actions and the feature vectors that represent them in networks."""

import math
from abc import ABC, abstractmethod
from typing import cast

import numpy as np
from gymnasium import spaces


class ActionCodec(ABC):
    """Convert batches of N actions of `space`, in the env's units, to and from features. All are numpy arrays."""

    dimension_count: int  # the number of scalars in an action
    size: int  # F, the number of features of an action
    count: float  # the number of distinct actions, which is infinite for a `Box`

    def __init__(self, space: spaces.Space) -> None:
        self.space = space

    @abstractmethod
    def encode(self, actions: np.ndarray) -> np.ndarray:
        """Return the features of `actions`, [N, F]."""

    @abstractmethod
    def decode(self, features: np.ndarray) -> np.ndarray:
        """Return the actions whose features are nearest to `features`, [N, F]."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` uniformly random actions."""

    def cast_to_space(self, actions: np.ndarray) -> np.ndarray:
        """Return a batch of `actions` with the shape and the dtype of the space."""
        return np.asarray(actions, self.space.dtype).reshape(-1, *(self.space.shape or ()))


class DiscreteActionCodec(ActionCodec):
    """The codec of a `Discrete`, `MultiDiscrete` or `MultiBinary` space. Each dimension is one-hot encoded."""

    count: int

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        super().__init__(space)
        self.category_counts = get_category_counts(space)
        self.dimension_count = len(self.category_counts)
        self.size = sum(self.category_counts)
        self.count = math.prod(self.category_counts)
        self.offsets = np.cumsum([0, *self.category_counts[:-1]])  # the index of each dimension's first feature

    def encode(self, actions: np.ndarray) -> np.ndarray:
        features = np.zeros((len(actions), self.size), np.float32)
        np.put_along_axis(features, self._to_categories(actions) + self.offsets, 1, 1)
        return features

    def decode(self, features: np.ndarray) -> np.ndarray:
        return self.cast_to_space(np.stack([part.argmax(1) for part in np.split(features, self.offsets[1:], 1)], 1))

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.cast_to_space(rng.integers(self.category_counts, size=(count, self.dimension_count)))

    def sample_permitted(self, rng: np.random.Generator, masks: np.ndarray) -> np.ndarray:
        """Return one uniformly random action for each of `masks`, [N, F], among those that it permits."""
        return self.decode(masks * (1 + rng.random(masks.shape)))

    def is_permitted(self, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return whether each of `actions` is permitted by its row of `masks`, [N, F]."""
        return (self.encode(actions) * masks).sum(1) == self.dimension_count

    def to_indices(self, actions: np.ndarray) -> np.ndarray:
        """Return each action's index among all `count` actions, in row-major order."""
        return np.ravel_multi_index(tuple(self._to_categories(actions).T), self.category_counts)

    def from_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the actions with these `indices`. This inverts `to_indices`."""
        return self.cast_to_space(np.stack(np.unravel_index(indices, self.category_counts), 1))

    def _to_categories(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(-1, self.dimension_count).astype(int)


class ContinuousActionCodec(ActionCodec):
    """The codec of a `Box`. Each dimension is scaled to [-1, 1]."""

    count = math.inf

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.low, self.high = (bound.ravel().astype(float) for bound in (space.low, space.high))
        self.midpoint, self.half_range = (self.high + self.low) / 2, (self.high - self.low) / 2
        self.dimension_count = self.size = len(self.low)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        return (actions.reshape(-1, self.size) - self.midpoint) / np.where(self.half_range > 0, self.half_range, 1)

    def decode(self, features: np.ndarray) -> np.ndarray:
        return self.cast_to_space((self.midpoint + self.half_range * features).clip(self.low, self.high))

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.decode(rng.uniform(-1, 1, (count, self.size)))


def make_action_codec(space: spaces.Space) -> ActionCodec:
    """Return the codec of the action space `space`."""
    return (
        ContinuousActionCodec(space)
        if isinstance(space, spaces.Box)
        else DiscreteActionCodec(cast(spaces.Discrete, space))
    )


def get_category_counts(space: spaces.Space) -> list[int]:
    """Return the number of categories in each dimension of a `Discrete`, `MultiDiscrete` or `MultiBinary` space."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * math.prod(space.shape or ())
