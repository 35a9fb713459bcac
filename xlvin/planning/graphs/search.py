"""The interfaces of a search, which maps states to a plan. A new graph builder is a new subclass."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from xlvin.executor.processor import Processor
from xlvin.planning.graphs.tree import Tree, count_nodes
from xlvin.planning.models.proposals import Candidates

CHUNK_SIZE_FLOATS = 2**21  # the maximum size of one layer's output over all nodes of a batch of trees


class Plan(NamedTuple):
    """The result of a search from B states."""

    action_values: Tensor  # [B, A, C], or [B, A, 1] if only the first channel is used
    root: Tensor  # [B, H], the root's latent or value at about unit scale, without gradient
    features: Tensor | None = None  # [B, S], the input of the skip connection if that is not the observation
    candidates: Tensor | None = None  # [B, A, F], or None if the search enumerates all actions
    masks: Tensor | None = None  # [B, F], the permitted action features, or None if all are


class Search(nn.Module, ABC):
    """A module that computes action values."""

    executor: Processor | None

    @abstractmethod
    def forward(self, states: Tensor, optimistic: bool = False) -> Plan:
        """Plan from `states`, [B, D]. If `optimistic`, the action values include an exploration bonus."""

    def compute_masks(self, states: Tensor, known_masks: Tensor | None) -> Tensor | None:
        """Return `Plan.masks` for `states`, given the env's action masks if they are known."""
        return known_masks


class FittedSearch(Search):
    """A search that a `Learner` trains on stored transitions."""

    explores_systematically = True  # whether the optimistic plan is exact from the start, so that no warm-up is needed

    @property
    def must_explore(self) -> bool:
        """Whether the data is still too uninformative for a greedy episode to be useful."""
        return False

    @property
    def exploration_reliability(self) -> float:
        """How well the optimistic plan directs exploration, from 0 to 1. Random actions make up the remainder."""
        return 1.0

    def get_advantage_units(self) -> list[float] | None:
        """Return the value of one logit in a greedy and in an optimistic plan, or None to have them measured."""
        return None

    def plan_deeper(self, states: Tensor) -> Plan:
        """Return a plan that may cost more than acting can afford, as a target for the decoder."""
        return self(states)


class TreeSearch(Search):
    """Expand a tree from each state, and let the executor back up the values of its leaves.

    :param executor: The processor that computes the backups.
    :param candidates: The actions to expand in a state.
    :param branching_factors: The number of actions per node at each level.
    :param width: The largest number of features per node in any layer.
    """

    executor: Processor
    value_scale: Tensor  # the typical magnitude of a value

    def __init__(self, executor: Processor, candidates: Candidates, branching_factors: list[int], width: int) -> None:
        super().__init__()
        self.executor, self.candidates, self.depth = executor, candidates, len(branching_factors)
        self.tree_chunk_size = max(1, CHUNK_SIZE_FLOATS // (count_nodes(branching_factors) * width))
        self.register_buffer("value_scale", torch.tensor(1.0))

    @abstractmethod
    def expand_tree(self, states: Tensor, depth: int) -> Tree:
        """Unroll the model for `depth` levels from `states`, [B, D]."""

    def forward(self, states: Tensor, optimistic: bool = False) -> Plan:
        return self.plan(states, self.depth)

    def plan(self, states: Tensor, depth: int) -> Plan:
        """Return the plan of a tree with `depth` levels from each of `states`."""
        executor = self.executor

        def search_chunk(roots: Tensor) -> tuple[Tensor, Tensor]:
            tree = self.expand_tree(roots, depth)
            return tree.blend_estimates(executor, tree.levels[0], tree.run_backups(executor)[0]), tree.levels[0].actions

        if states.shape[0] <= self.tree_chunk_size:
            messages, actions = search_chunk(states)
        else:  # each chunk is recomputed for the gradient, so that memory does not grow with the batch
            chunks = [checkpoint(search_chunk, x, use_reentrant=False) for x in states.split(self.tree_chunk_size)]
            messages, actions = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        action_values = executor.decode_messages(messages)[..., : self.channel_count]
        root = executor.update(messages.detach().amax(1)) / self.value_scale
        return Plan(action_values, root, None, None if self.candidates.enumerates_all_actions else actions)

    @property
    def channel_count(self) -> int:
        """The number of the executor's channels that hold values."""
        return 1
