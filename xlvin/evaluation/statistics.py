"""Summary statistics and confidence intervals of episode returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 2000
BOOTSTRAP_SEED = 0  # fixed, so that the same returns always give the same interval
INTERQUARTILE_TRIM_FRACTION = 0.25


class Estimate(NamedTuple):
    """A point estimate with its confidence interval.

    :param value: The statistic of the observed samples.
    :param interval: The lower and upper bounds at `CONFIDENCE_LEVEL`, or None if there are too few samples.
    """

    value: float
    interval: tuple[float, float] | None


def compute_confidence_interval(samples: np.ndarray) -> tuple[float, float] | None:
    """Compute Student's t interval for the mean, at `CONFIDENCE_LEVEL`.

    :param samples: Shape `[N]`.
    :return: The lower and upper bounds, or None if `N < 2`.
    """
    if len(samples) < 2:
        return None
    # The standard error is not passed as `scale`, because it is 0 for equal samples, and scipy then returns NaN.
    _, critical_value = stats.t.interval(CONFIDENCE_LEVEL, df=len(samples) - 1)
    half_width = critical_value * samples.std(ddof=1) / len(samples) ** 0.5
    return float(samples.mean() - half_width), float(samples.mean() + half_width)


def compute_binned_means(
    end_steps: np.ndarray, returns: np.ndarray, total_steps: int, bin_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Average episode returns over equal-width bins of env steps.

    :param end_steps: The env step at which each episode ended, shape `[N]`.
    :param returns: The return of each episode, shape `[N]`.
    :param total_steps: The upper edge of the last bin.
    :param bin_count: The number of bins.
    :return: The upper edge and the mean return of each bin in which an episode ended.
    """
    bin_numbers, bin_indices = np.unique(np.ceil(end_steps * bin_count / total_steps), return_inverse=True)
    upper_edges = np.round(bin_numbers * total_steps / bin_count).astype(int)
    return upper_edges, np.bincount(bin_indices, returns) / np.bincount(bin_indices)


def compute_interquartile_mean(samples: np.ndarray) -> np.ndarray:
    """Compute the interquartile mean (IQM), which discards the lowest and the highest `N // 4` samples.

    :param samples: Shape `[..., N]`.
    :return: Shape `[...]`.
    """
    sorted_samples = np.sort(samples)  # so that the rounding error does not depend on the order of the samples
    mean = stats.trim_mean(sorted_samples, INTERQUARTILE_TRIM_FRACTION, axis=-1)
    retained = stats.trimboth(sorted_samples, INTERQUARTILE_TRIM_FRACTION, axis=-1)
    return np.clip(mean, retained.min(axis=-1), retained.max(axis=-1))  # makes the mean of equal samples exact


def compute_probability_of_improvement(candidate_returns: np.ndarray, baseline_returns: np.ndarray) -> np.ndarray:
    """Compute the probability that a random candidate return exceeds a random baseline return. A tie counts as 0.5.

    :param candidate_returns: Shape `[..., N]`.
    :param baseline_returns: Shape `[..., M]`.
    :return: Shape `[...]`.
    """
    differences = candidate_returns[..., :, None] - baseline_returns[..., None, :]  # [..., N, M]
    return (1 + np.sign(differences).mean(axis=(-2, -1))) / 2


def compute_bootstrap_estimate(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> Estimate:
    """Compute a statistic and its percentile bootstrap interval, from `RESAMPLE_COUNT` resamples.

    :param statistic: Takes one array per group, and reduces the last axis.
    :param samples: One 1-D array per group. The groups are resampled independently.
    :return: The estimate. Its interval is None if any group has fewer than two samples.
    """
    value = float(statistic(*samples))
    if min(map(len, samples)) < 2:
        return Estimate(value, None)
    result = stats.bootstrap(
        samples,
        lambda *groups, axis: statistic(*groups),  # scipy always passes axis=-1
        n_resamples=RESAMPLE_COUNT,
        vectorized=True,
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        rng=np.random.default_rng(BOOTSTRAP_SEED),
    )
    # Clip the percentiles' floating-point error, so that equal samples give exactly the interval (value, value).
    distribution = result.bootstrap_distribution
    low, high = np.clip(result.confidence_interval, distribution.min(), distribution.max())
    return Estimate(value, (float(low), float(high)))
