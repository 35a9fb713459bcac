"""Test the axioms of a semiring on sampled edge weights, and classify its product.

A *score* is a path value or an edge weight, transformed so that higher is better. The *product* is `semiring.times`,
which extends a path by an edge.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor.semirings import Coding, Semiring

MAX_PATH_EDGES = 1024  # the length of the longest sampled path
FINITE_DIFFERENCE_STEP = 1e-3  # in score units, for estimating the product's second derivative


class ProductStructure(NamedTuple):
    """The properties of a semiring product, on scores, that determine which network architecture can learn it.

    :param is_sum: Whether the product equals the sum of its two inputs.
    :param is_curved: Whether its second derivative is nonzero on most inputs, so that it is not piecewise linear.
    :param is_homogeneous: Whether doubling both inputs doubles the output.
    :param path_scores: [lengths, samples], the scores of random paths of 0, 1, 2, 4, 8, ... edges.
    """

    is_sum: bool
    is_curved: bool
    is_homogeneous: bool
    path_scores: Tensor


def check_semiring_axioms(semiring: Semiring, coding: Coding, weights: Tensor) -> ProductStructure:
    """Check that the product is finite and monotone, and has `semiring.one` as its identity.

    :param semiring: The semiring to check.
    :param coding: The conversion between the algorithm's values and scores.
    :param weights: A 1-D sample of edge weights in float64.
    :return: The properties of the product on these weights.
    :raises InputError: If an axiom is violated.
    """

    def multiply_scores(left: Tensor, right: Tensor) -> Tensor:
        return semiring.multiply_scores(coding, left, right)

    edge_scores = coding.to_scores(weights[weights != coding.zero])
    base_score, identity_score = coding.compute_base_and_identity_scores(edge_scores)
    current_scores = torch.full_like(edge_scores, base_score)
    scores_by_length = []
    for length in range(MAX_PATH_EDGES + 1):
        if length.bit_count() <= 1:  # 0 or a power of 2
            scores_by_length.append(current_scores)
        current_scores = multiply_scores(current_scores, edge_scores.roll(length + 1))
    path_scores = torch.stack(scores_by_length)
    one_edge_scores = scores_by_length[1]
    two_edge_scores = multiply_scores(one_edge_scores, edge_scores)

    if not torch.cat([edge_scores, one_edge_scores, two_edge_scores]).isfinite().all():
        raise InputError(f"In {coding.name}, times is not finite on base_case and the sampler's weights.")
    one_edge_values = coding.to_values(one_edge_scores)
    if not semiring.times(one_edge_values, torch.full_like(one_edge_values, semiring.one)).allclose(
        one_edge_values, atol=0
    ):
        raise InputError(
            f"In {coding.name}, times(value, one) != value for one={semiring.one!r}. Set one to the identity of times."
        )
    # The finite substitutes for an infinite base case and identity must give the same products as the originals.
    expected_scores = coding.to_scores(
        semiring.times(torch.full_like(edge_scores, coding.base_case), coding.to_values(edge_scores.roll(1)))
    )
    identity_products = multiply_scores(one_edge_scores, torch.full_like(one_edge_scores, identity_score))
    if not (identity_products.allclose(one_edge_scores) and one_edge_scores.allclose(expected_scores)):
        raise InputError(
            f"{coding.name} has base_case={coding.base_case:g} and one={semiring.one:g}. Either may be infinite "
            f"only if times is a minimum or a maximum, and {coding.zero:g} is reserved for unreachable nodes."
        )
    improved_scores = one_edge_scores.maximum(one_edge_scores.roll(1))
    if (multiply_scores(improved_scores, edge_scores) < two_edge_scores - 1e-9).any():
        raise InputError(
            f"In {coding.name}, times must be monotone in its first argument, but a better path value gave a worse "
            "product."
        )

    def are_close(scores: Tensor, other_scores: Tensor) -> bool:
        """Compare after conversion to values, where `times` rounds, and ignore entries that overflowed."""
        values, other_values = coding.to_values(scores), coding.to_values(other_scores)
        is_close = values.isclose(other_values, rtol=1e-9, atol=1e-12 * float(weights.abs().mean()))
        return bool(is_close[values.isfinite() & other_values.isfinite()].all())

    next_edge_scores = edge_scores.expand_as(path_scores)
    extended_scores = multiply_scores(path_scores, next_edge_scores)
    second_differences = (
        multiply_scores(one_edge_scores + FINITE_DIFFERENCE_STEP, edge_scores)
        + multiply_scores(one_edge_scores - FINITE_DIFFERENCE_STEP, edge_scores)
        - 2 * two_edge_scores
    )
    is_sum = are_close(extended_scores, path_scores + next_edge_scores)
    is_curved = bool(second_differences.abs().nanmedian() > FINITE_DIFFERENCE_STEP**3)
    is_homogeneous = is_sum or are_close(multiply_scores(2 * path_scores, 2 * next_edge_scores), 2 * extended_scores)
    return ProductStructure(is_sum, is_curved, is_homogeneous, path_scores)
