"""Convert one graph's edge weights to the scores that message passing runs on, and output scores back to values.

A *score* is a path value or an edge weight, transformed so that higher is better. Shapes: E edges, C channels
(independent problems on the same graph).
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from xlvin.errors import InputError
from xlvin.executor.processor import Processor
from xlvin.executor.semirings import Coding

OVERFLOW_MARGIN = 2.0**32  # the ratio of the dtype's maximum to the largest score; a power of 2 scales exactly


class ScoreMap:
    """The conversion between values and scores for one graph.

    :param coding: The algorithm's conversion between values and scores.
    :param weights: [E, C], the edge weights in float64.
    :ivar edge_scores: [E, C], the scores of the weights. An absent edge has the score minus infinity.
    :raises InputError: If a weight is outside the algorithm's domain.
    """

    def __init__(self, coding: Coding, weights: Tensor) -> None:
        self.coding = coding
        self.edge_scores = compute_edge_scores(coding, weights)

    def get_base_and_identity_scores(self, finite_edge_scores: Tensor) -> tuple[float, float]:
        """Return finite scores for a source node's initial value and for the semiring's identity, `one`."""
        return self.coding.compute_base_and_identity_scores(finite_edge_scores)

    def compute_values(self, scores: Tensor) -> Tensor:
        """Return the value of each score, in the same shape and differentiably."""
        return self.coding.to_values(scores)


class OrdinalScoreMap(ScoreMap):
    """A rank-based `ScoreMap` for a semiring product that is min or max, where only the order of weights matters.

    The network's error is proportional to the largest score, so no fixed scale resolves the smallest edge weights.
    Here consecutive distinct weights get scores that differ by a bounded amount, and a score decodes to the weight with
    the nearest score. Both conversions use a straight-through gradient.
    """

    def __init__(self, coding: Coding, weights: Tensor) -> None:
        super().__init__(coding, weights.detach())
        self.sign = 1 if coding.plus == "max" else -1  # makes higher better
        signed_weights = self.sign * weights
        special_values = [0, self.sign * coding.base_case, self.sign * coding.one]
        sorted_values, ranks = np.unique(
            np.append(special_values, signed_weights.numpy(force=True)), return_inverse=True
        )
        zero_rank, base_rank, identity_rank = ranks[: len(special_values)]
        weight_ranks = ranks[len(special_values) :]
        # The relative difference keeps weights of different magnitudes apart even at the precision of float32.
        finite_values = np.nan_to_num(sorted_values)
        lower, upper = finite_values[:-1], finite_values[1:]
        magnitudes = np.maximum(np.abs(lower), np.abs(upper)).clip(min=np.finfo(float).smallest_subnormal)
        score_gaps = upper / magnitudes - lower / magnitudes + 1 / len(sorted_values)
        rank_scores = np.append(0, score_gaps.cumsum()) / (score_gaps.sum() or 1)
        rank_scores -= rank_scores[zero_rank]  # preserve signs, since the training weights may all have had one sign
        self.base_and_identity_scores = float(rank_scores[base_rank]), float(rank_scores[identity_rank])
        self.sorted_values = weights.new_tensor(sorted_values)
        self.score_boundaries = weights.new_tensor((rank_scores[:-1] + rank_scores[1:]) / 2)
        scores = _attach_gradient(weights.new_tensor(rank_scores[weight_ranks]).view(weights.shape), signed_weights)
        self.edge_scores = scores.where(weights != coding.zero, -torch.inf)

    def get_base_and_identity_scores(self, finite_edge_scores: Tensor) -> tuple[float, float]:
        return self.base_and_identity_scores

    def compute_values(self, scores: Tensor) -> Tensor:
        nearest_values = self.sorted_values[torch.bucketize(scores.detach().contiguous(), self.score_boundaries)]
        return self.sign * _attach_gradient(nearest_values, scores).where(scores != -torch.inf, -torch.inf)


def make_score_map(processor: Processor, weights: Tensor) -> ScoreMap:
    """Return the score map that minimizes the rounding error and avoids overflow on one graph.

    :param processor: The network or exact algorithm that will run on the scores.
    :param weights: [E, C], the edge weights in float64.
    :raises InputError: If a weight is outside the algorithm's domain.
    """
    coding = processor.coding
    if coding.scale == "asinh" and processor.selects_messages:  # "asinh" is the scale of a min or max product
        return OrdinalScoreMap(coding, weights)
    if coding.scale == "linear" and processor.is_homogeneous and is_near_overflow(weights, torch.float64):
        coding = replace(coding, unit=coding.unit * OVERFLOW_MARGIN)
    return ScoreMap(coding, weights)


def is_near_overflow(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Return whether sums of the finite entries of `tensor` could overflow `dtype`."""
    return bool((tensor.detach().abs().nan_to_num(0, 0) > torch.finfo(dtype).max / OVERFLOW_MARGIN).any())


def compute_edge_scores(coding: Coding, weights: Tensor) -> Tensor:
    """Validate edge weights and convert them to scores.

    :param coding: The algorithm's conversion between values and scores.
    :param weights: [E, C], the edge weights.
    :return: [E, C]. A weight equal to `coding.zero` marks an absent edge, and has the score minus infinity.
    :raises InputError: If any other weight has a score that is not finite.
    """
    scores = coding.to_scores(weights)
    if len(invalid_indices := (~scores.isfinite() & (weights != coding.zero)).nonzero()):
        raise InputError(
            f"An edge has weight {float(weights.detach()[tuple(invalid_indices[0])]):g}, but {coding.name} requires "
            f"weights that are finite on the {coding.scale} scale, or {coding.zero:g} for an absent edge."
        )
    return scores


def _attach_gradient(values: Tensor, source: Tensor) -> Tensor:
    """Return `values` with the gradient of `source`: a straight-through estimator."""
    return values + (source - source.detach()) if source.requires_grad else values
