"""Test the values and gradients of `segment_max` when rows are tied."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from xlvin.executor import segments


def compute_maxima_and_gradient(rows, offsets, output_gradient):
    rows = rows.clone().requires_grad_()
    maxima = segments.segment_max(rows, offsets)
    return maxima, *torch.autograd.grad(maxima, rows, output_gradient)


@st.composite
def draw_tied_segments(draw):
    """Draw the arguments of `compute_maxima_and_gradient`. The rows have only 3 distinct values, so ties are common."""
    segment_sizes = draw(st.lists(st.integers(1, 5), min_size=1, max_size=6))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    rows = rng.integers(-2, 1, (sum(segment_sizes), 3))
    output_gradient = rng.normal(size=(len(segment_sizes), 3))
    return torch.tensor(rows).double(), torch.tensor(np.cumsum([0, *segment_sizes])), torch.tensor(output_gradient)


@given(draw_tied_segments())
def test_segment_max_assigns_gradient_to_first_tied_row(arguments):
    rows, offsets, output_gradient = arguments
    maxima, gradient = compute_maxima_and_gradient(*arguments)
    row_segments = rows.tensor_split(offsets[1:-1])
    assert torch.equal(maxima, torch.stack([segment.amax(0) for segment in row_segments]))
    argmax_rows = torch.tensor(np.array([segment.numpy().argmax(0) for segment in row_segments])) + offsets[:-1, None]
    assert torch.equal(gradient, torch.zeros_like(rows).scatter(0, argmax_rows, output_gradient))


@pytest.mark.skipif(segments.torch_scatter is None, reason="torch-scatter is not installed")
@given(draw_tied_segments())
def test_segment_max_is_identical_with_and_without_torch_scatter(arguments):
    expected = compute_maxima_and_gradient(*arguments)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(segments, "torch_scatter", None)
        torch.testing.assert_close(compute_maxima_and_gradient(*arguments), expected, rtol=0, atol=0)
