"""A batch of search trees, and the executor's backups on them. A model rollout is a tree with one action per level.

The children of node n are nodes n * A to (n + 1) * A - 1 of the next level, so a reshape replaces all indexing.
"""

from dataclasses import dataclass

from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor.processor import Processor

MAX_NODES = 100_000


@dataclass(frozen=True)
class Level:
    """The edges from the N nodes at one depth to their children, as a `Graph` for the executor."""

    weights: Tensor  # [N, A, 1], gamma times the probability that the episode continues
    rewards: Tensor  # [N, A, C], or [N, A, 1] for the first channel only
    actions: Tensor  # [N, A, F]
    estimates: Tensor | None = None  # [N, A, 1], the critic's action values, to blend with the backed-up ones

    def gather_neighbors(self, node_features: Tensor) -> Tensor:
        """Return the discounted features of each edge's child, [N * A, H] to [N, A, H]."""
        return self.weights * node_features.view(*self.weights.shape[:2], -1)


@dataclass(frozen=True)
class Tree:
    """B trees with the same shape.

    :param levels: The edges, from the roots down.
    :param leaf_values: The value of each leaf, [leaf count, C] or [leaf count, 1].
    :param trace_decay: The weight of a backed-up action value against the level's estimate, as in a lambda-return.
    """

    levels: list[Level]
    leaf_values: Tensor
    trace_decay: float = 1.0

    def run_backups(self, executor: Processor) -> list[Tensor]:
        """Run one executor step per level, from the leaves up.

        :return: The messages of each level, from the roots down, each [N, A, H]. A message decodes to the edge's reward
            plus its weight times the child's value. That value is the maximum of the child's blended action values.
        """
        messages = [executor.compute_messages(self.levels[-1], executor.encode(self.leaf_values))]
        for level, child_level in zip(self.levels[-2::-1], self.levels[:0:-1], strict=True):
            latent = executor.update(self.blend_estimates(executor, child_level, messages[0]).amax(1))
            messages.insert(0, executor.compute_messages(level, latent))
        return messages

    def blend_estimates(self, executor: Processor, level: Level, messages: Tensor) -> Tensor:
        """Return `messages` blended with the estimates of `level`, each of which acts as a terminal reward."""
        if level.estimates is None:
            return messages
        return executor.project_rewards(level.estimates).lerp(messages, self.trace_decay)


def count_nodes(branching_factors: list[int]) -> int:
    """Return the size of a tree with these numbers of actions per level. Raise `InputError` above `MAX_NODES`."""
    node_count = level_size = 1
    for branching_factor in branching_factors:
        level_size *= branching_factor
        node_count += level_size
    if node_count > MAX_NODES:
        size = f"{node_count:,}" if node_count < 10**15 else f"over 10^{len(str(node_count)) - 1}"
        raise InputError(
            f"A tree of depth {len(branching_factors)} over {branching_factors[0]:,} actions has {size} nodes, above "
            f"the limit of {MAX_NODES:,} that keeps it in memory. Lower depth, or propose fewer candidates."
        )
    return node_count
