"""Confidence intervals and binned means of returns."""

import numpy as np
import pytest
from scipy import stats

from xlvin.evaluation.statistics import (
    compute_binned_means,
    compute_bootstrap_estimate,
    compute_confidence_interval,
    compute_interquartile_mean,
)


def test_confidence_interval_matches_student_t_interval():
    samples = np.array([3.0, 9, 4, 7, 20])
    expected = stats.ttest_1samp(samples, 0).confidence_interval()
    np.testing.assert_allclose(compute_confidence_interval(samples), expected)
    assert compute_confidence_interval(np.full(4, 500.0)) == (500, 500)
    assert compute_confidence_interval(samples[:1]) is None


def test_binned_means_omit_empty_bins():
    end_steps = np.array([1, 10, 31, 40])
    returns = np.array([1.0, 3, 5, 9])
    upper_edges, means = compute_binned_means(end_steps, returns, total_steps=40, bin_count=4)
    assert (upper_edges.tolist(), means.tolist()) == ([10, 40], [2, 7])


@pytest.mark.parametrize("sample_count", [2, 3, 5, 11])
@pytest.mark.parametrize("value", [0.1, -1 / 3, 4e-9, 500.0])
def test_bootstrap_estimate_of_equal_samples_is_exact(value, sample_count):
    estimate = compute_bootstrap_estimate(compute_interquartile_mean, np.full(sample_count, value))
    assert estimate == (value, (value, value))
