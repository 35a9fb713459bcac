"""Group the stored transitions into episodes, which are interleaved if several envs collected them."""

import numpy as np
from scipy import sparse

from xlvin.planning.data.buffer import NO_INDEX, ReplayBuffer


def find_episodes(buffer: ReplayBuffer) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of all transitions, ordered by episode and then by time, and the episodes' lengths."""
    indices = np.arange(len(buffer))
    next_indices = buffer.get_next_indices(indices)
    is_linked = next_indices != NO_INDEX
    links = (indices[is_linked], next_indices[is_linked])
    graph = sparse.csr_array((is_linked[is_linked], links), shape=(len(buffer), len(buffer)))
    labels = sparse.csgraph.connected_components(graph, directed=False)[1]
    return np.argsort(labels, kind="stable"), np.bincount(labels)


def sample_future_indices(buffer: ReplayBuffer, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` random indices, and for each a random one of the same episode that is not earlier."""
    order, lengths = find_episodes(buffer)
    positions = rng.integers(len(order), size=count)
    episode_ends = np.repeat(lengths.cumsum(), lengths)
    return order[positions], order[rng.integers(positions, episode_ends[positions])]
