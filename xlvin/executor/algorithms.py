"""Declare the dynamic programs that an executor (a message-passing network) can be trained to imitate.

An algorithm's training data, pre-training hyperparameters and evaluation derive from its declaration. A *score* is a
path value or an edge weight, transformed so that higher is better. The network operates on scores.
"""

import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor import samplers
from xlvin.executor.axioms import ProductStructure, check_semiring_axioms
from xlvin.executor.edges import read_edges
from xlvin.executor.semirings import SCALES, Coding, Semiring
from xlvin.user_modules import add_working_directory_to_path

Sampler = Callable[[np.random.Generator, int], Any]  # (random generator, node count) -> graph


@dataclass(frozen=True)
class Algorithm:
    """A dynamic program on a graph: a node's value is the best `times(sender value, weight)` over its incoming edges.

    :param name: The name that reports and error messages show.
    :param semiring: Defines `times`, and whether the best value is the minimum or the maximum.
    :param base_case: The initial value of a source node.
    :param sampler: A function `(rng, node_count)` that returns a random graph for training and evaluation, in any
        format that `Executor.solve` accepts. A mapping from names to such functions defines several graph
        distributions, called families.
    :param weighted: If False, every edge has weight 1.
    :param mdp: True only for value iteration, where an edge is an action and a sampler may return a `samplers.MDP`.
    :raises InputError: If an argument has the wrong type, or `mdp` is set for another algorithm.
    """

    name: str
    semiring: Semiring
    base_case: float
    sampler: Sampler | Mapping[str, Sampler]
    weighted: bool = True
    mdp: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.semiring, Semiring):
            raise InputError(f"semiring must be an xlvin.Semiring, got {self.semiring!r}.")
        if isinstance(self.base_case, bool) or not isinstance(self.base_case, Real) or math.isnan(self.base_case):
            raise InputError(f"base_case must be a real number, got {self.base_case!r}.")
        if not self.families or not all(map(callable, self.families.values())):
            raise InputError(
                f"sampler must be a function of a random generator and a node count, got {self.sampler!r}."
            )
        if self.mdp and (self.semiring, self.base_case) != (MAX_PLUS, 0):
            raise InputError("mdp=True is valid only for value iteration. Remove the mdp argument.")

    @property
    def families(self) -> Mapping[str, Sampler]:
        """The samplers by graph family name. A single sampler is named "graphs"."""
        return self.sampler if isinstance(self.sampler, Mapping) else {"graphs": self.sampler}

    @cached_property
    def coding(self) -> Coding:
        """The conversion between values and scores, with its scale and unit selected from a sample of edge weights."""
        if self.mdp:
            return Coding(self.name)
        scale = self.semiring.select_scale(self._sampled_weights)
        mean_magnitude = SCALES[scale].transform(self._sampled_weights).abs().nan_to_num(0, 0).mean()
        return Coding(
            name=str(self.name),
            mdp=False,
            weighted=bool(self.weighted),
            plus=self.semiring.plus,
            scale=scale,
            unit=2.0 ** round(math.log2(mean_magnitude or 1)),  # so that training scores have magnitudes near 1
            one=float(self.semiring.one),
            base_case=float(self.base_case),
        )

    @cached_property
    def product_structure(self) -> ProductStructure:
        """The properties of the semiring product. The first access raises `InputError` if an axiom is violated."""
        return check_semiring_axioms(self.semiring, self.coding, self._sampled_weights)

    @cached_property
    def _sampled_weights(self) -> Tensor:
        """The finite edge weights of 8 graphs of 16 nodes from each family, in float64."""
        rng = np.random.default_rng(0)
        try:
            graphs = [
                read_edges(sampler(rng, 16), self.weighted) for sampler in self.families.values() for _ in range(8)
            ]
        except Exception as error:  # the user's function can raise anything
            raise InputError(
                f"The sampler of {self.name} must take a numpy generator and a node count, and return a matrix or "
                f"xlvin.Edges. {type(error).__name__}: {error}"
            ) from error
        weights = torch.cat([graph.weights[:, 0] for graph in graphs]).double()
        if not len(weights := weights[weights.isfinite()]):
            raise InputError(f"The sampler of {self.name} returned graphs with no edges. It must return at least one.")
        return weights

    def multiply_scores(self, path_scores: Tensor, edge_scores: Tensor) -> Tensor:
        """Return the score of each path extended by an edge: the elementwise semiring product, on scores."""
        if self.mdp:
            return path_scores + edge_scores
        return self.semiring.multiply_scores(self.coding, path_scores, edge_scores)


MAX_PLUS = Semiring("max", torch.add, one=0)
MIN_PLUS = Semiring("min", torch.add, one=0)
MAX_TIMES = Semiring("max", torch.mul, one=1)
MAX_MIN = Semiring("max", torch.minimum, one=math.inf)
MIN_MAX = Semiring("min", torch.maximum, one=-math.inf)

VALUE_ITERATION = Algorithm(
    "value_iteration",
    MAX_PLUS,
    base_case=0,
    sampler={**samplers.MDP_SAMPLERS, "weighted_graph": samplers.sample_weighted_graph},
    mdp=True,
)
BELLMAN_FORD = Algorithm("bellman_ford", MIN_PLUS, base_case=0, sampler=samplers.sample_clrs_graph)
BREADTH_FIRST = Algorithm("breadth_first", MIN_PLUS, base_case=0, sampler=samplers.sample_clrs_graph, weighted=False)
MOST_RELIABLE_PATH = Algorithm("most_reliable_path", MAX_TIMES, base_case=1, sampler=samplers.sample_weighted_graph)
WIDEST_PATH = Algorithm("widest_path", MAX_MIN, base_case=math.inf, sampler=samplers.sample_signed_graph)
MINIMAX_PATH = Algorithm("minimax_path", MIN_MAX, base_case=-math.inf, sampler=samplers.sample_signed_graph)

ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (VALUE_ITERATION, BELLMAN_FORD, BREADTH_FIRST, MOST_RELIABLE_PATH, WIDEST_PATH, MINIMAX_PATH)
}


def resolve_algorithm(reference: object) -> Algorithm:
    """Return the algorithm that `reference` identifies, after checking its semiring axioms.

    :param reference: An `Algorithm`, the name of a built-in algorithm, or an import path "module:NAME".
    :raises InputError: If `reference` is none of these, the import fails, or an axiom is violated.
    """
    algorithm = ALGORITHMS.get(reference, reference) if isinstance(reference, str) else reference
    if isinstance(algorithm, str) and ":" in algorithm:
        add_working_directory_to_path(algorithm)
        try:
            algorithm = pkgutil.resolve_name(algorithm)
        except Exception as error:  # the user's module can raise anything
            raise InputError(
                f"Could not import the algorithm {reference!r}: {type(error).__name__}: {error}"
            ) from error
    if not isinstance(algorithm, Algorithm):
        raise InputError(
            f"algorithm must be one of {', '.join(ALGORITHMS)}, an xlvin.Algorithm, or the import path module:NAME of "
            f"one, got {reference!r}."
        )
    if not algorithm.mdp:
        _ = algorithm.product_structure  # checks the axioms
    return algorithm
