"""Semirings, and the conversion of their values to scores for a network that always aggregates by maximum.

A *score* is a path value or an edge weight, transformed so that higher is better. `Coding` defines the transformation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from xlvin.errors import InputError
from xlvin.validation import validate_choice


class Scale(NamedTuple):
    """An increasing elementwise function, `transform`, and its `inverse`."""

    transform: Callable[[Tensor], Tensor]
    inverse: Callable[[Tensor], Tensor]


# Each comment gives the product of a and b that the scale turns into a sum. Saved executors store the keys.
SCALES = {
    "linear": Scale(torch.clone, torch.clone),  # a + b
    "log": Scale(torch.log, torch.exp),  # ab
    "square": Scale(torch.square, lambda x: x.clamp(min=0).sqrt()),  # sqrt(a² + b²)
    "growth": Scale(torch.log1p, torch.expm1),  # a + b + ab, the compounding of growth rates
    "risk": Scale(lambda x: -torch.log1p(-x), lambda x: -torch.expm1(-x)),  # a + b - ab, the probability of a union
    "asinh": Scale(torch.asinh, torch.sinh),  # none; for training on min and max (solvers use `OrdinalScoreMap`)
}


@dataclass(frozen=True)
class Semiring:
    """The two operations of a path problem: `times` extends a path by an edge, and `plus` selects between paths.

    :param plus: "min" or "max".
    :param times: An elementwise function of two tensors, the path values and the weights of the next edges, that
        returns the values of the extended paths. It must be monotone in the path value.
    :param one: The identity of `times`. It may be infinite only if `times` is a minimum or a maximum.
    :raises InputError: If an argument has the wrong type or an unsupported value.
    """

    plus: str
    times: Callable[[Tensor, Tensor], Tensor]
    one: float

    def __post_init__(self) -> None:
        validate_choice("plus", self.plus, ("min", "max"))
        if not callable(self.times):
            raise InputError(f"times must be a function of two tensors, such as torch.add, got {self.times!r}.")
        if isinstance(self.one, bool) or not isinstance(self.one, Real) or math.isnan(self.one):
            raise InputError(f"one must be a real number, got {self.one!r}.")

    def select_scale(self, weights: Tensor) -> str:
        """Select the scale on which the product is easiest to learn.

        :param weights: A 1-D sample of edge weights.
        :return: The key in `SCALES` of the scale on which the product is a sum. If there is none, "asinh" for a
            minimum or a maximum, and otherwise "linear".
        :raises InputError: If `times` fails on two tensors.
        """
        other_weights = weights.flip(0)
        try:
            products = self.times(weights, other_weights).view_as(weights)
        except Exception as error:  # the user's function can raise anything
            raise InputError(
                "times must operate elementwise on two torch tensors, as torch.minimum does. "
                f"{type(error).__name__}: {error}"
            ) from error

        def compute_additivity_error(scale_name: str) -> float:
            """Return the summed relative error of treating the product as a sum; inf if the scale is lossy."""
            transform, inverse = SCALES[scale_name]
            left, right, result = transform(weights), transform(other_weights), transform(products)
            errors = ((result - left - right) / (left.abs() + right.abs())).abs()[result != left + right]
            return float(errors.nan_to_num(1).sum()) if inverse(left).allclose(weights, atol=0) else math.inf

        best_scale = min(SCALES, key=compute_additivity_error)
        if compute_additivity_error(best_scale) < 1e-9 * len(weights):
            return best_scale
        return "asinh" if ((products == weights) | (products == other_weights)).all() else "linear"

    def multiply_scores(self, coding: Coding, path_scores: Tensor, edge_scores: Tensor) -> Tensor:
        """Apply `times` to two tensors of scores, by converting them to values with `coding` and the result back."""
        return coding.to_scores(self.times(coding.to_values(path_scores), coding.to_values(edge_scores)))


@dataclass(frozen=True)
class Coding:
    """The conversion between an algorithm's values and the scores that the network operates on.

    A *score* is a path value or an edge weight, transformed by `scale`, divided by `unit`, and negated if `plus` is
    "min". A higher score is therefore always better, and minus infinity means unreachable. A saved executor stores
    these fields, so the file loads without the `Algorithm`. The defaults are those of value iteration, which finds
    shortest paths when it runs on a weighted graph.

    :param name: The algorithm's name.
    :param mdp: Whether the algorithm is value iteration.
    :param weighted: If False, every edge has weight 1.
    :param plus: "min" or "max", as in `Semiring`.
    :param scale: A key of `SCALES`.
    :param unit: The divisor that brings typical scores near 1. It does not affect results, so `==` ignores it.
    :param one: The identity of the semiring product.
    :param base_case: The initial value of a source node.
    :raises InputError: If `plus` or `scale` is unknown.
    """

    name: str = "value_iteration"
    mdp: bool = True
    weighted: bool = True
    plus: str = "min"
    scale: str = "linear"
    unit: float = field(default=1.0, compare=False)
    one: float = 0.0
    base_case: float = 0.0

    def __post_init__(self) -> None:
        validate_choice("plus", self.plus, ("min", "max"))
        validate_choice("scale", self.scale, SCALES)

    @property
    def _signed_unit(self) -> float:
        return self.unit if self.plus == "max" else -self.unit

    def to_scores(self, values: Tensor) -> Tensor:
        """Convert path values or edge weights to scores, elementwise."""
        return SCALES[self.scale].transform(values) / self._signed_unit

    def to_values(self, scores: Tensor) -> Tensor:
        """Convert scores to path values or edge weights, elementwise."""
        return SCALES[self.scale].inverse(scores * self._signed_unit)

    @property
    def zero(self) -> float:
        """The semiring's zero: the value of an unreachable node, and the weight of an absent edge."""
        return float(self.to_values(torch.tensor(-torch.inf, dtype=torch.float64)))

    def compute_base_and_identity_scores(self, edge_scores: Tensor) -> tuple[float, float]:
        """Return finite scores for `base_case` and `one`.

        A node's latent cannot encode infinity, so an infinite score is clamped to twice the largest finite magnitude in
        the problem. If `times` is a minimum or a maximum, the clamped score gives the same products with edge scores.

        :param edge_scores: The finite scores of the graph's edges, in any shape.
        :return: The score of `base_case` and the score of `one`.
        """
        base_and_identity_scores = self.to_scores(torch.tensor([self.base_case, self.one], dtype=torch.float64))
        edge_score_range = map(float, edge_scores.detach().aminmax() if edge_scores.numel() else [0])
        finite_scores = [*base_and_identity_scores[base_and_identity_scores.isfinite()].tolist(), *edge_score_range]
        bound = 2 * max(map(abs, finite_scores)) or 1
        base_score, identity_score = base_and_identity_scores.clamp(-bound, bound).tolist()
        return base_score, identity_score
