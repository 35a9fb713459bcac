"""Segmented maximum and argmax over consecutive rows, accelerated by torch-scatter if it is installed.

Shapes: E rows, H columns, N segments.
"""

import torch
from torch import Tensor

try:
    import torch_scatter
except Exception:  # a build for another torch version raises OSError, RuntimeError or AttributeError
    torch_scatter = None


def segment_max(rows: Tensor, offsets: Tensor) -> Tensor:
    """Return the maximum of each segment and column. On a tie, the first row receives the entire gradient.

    :param rows: [E, H].
    :param offsets: [N + 1]. Segment n is `rows[offsets[n]:offsets[n + 1]]`, and must not be empty.
    :return: [N, H].
    """
    if not torch.is_grad_enabled():  # torch.segment_reduce is differentiable, but its gradient is wrong on ties
        return _reduce_segments(rows, "max", offsets)
    # torch-scatter lacks forward-mode differentiation, which Levenberg-Marquardt uses with requires_grad=False.
    if torch_scatter is not None and rows.requires_grad:
        return torch_scatter.segment_max_csr(rows, offsets)[0]
    return rows.gather(0, find_segment_argmax(rows.detach(), offsets))


def find_segment_argmax(rows: Tensor, offsets: Tensor, tolerance: float = 0.0) -> Tensor:
    """Return the row index of the first maximum in each segment and column.

    :param rows: [E, H].
    :param offsets: [N + 1], as in `segment_max`.
    :param tolerance: An entry within this relative distance of the maximum counts as a maximum.
    :return: [N, H] indices into `rows`.
    """
    thresholds = _reduce_segments(rows, "max", offsets)
    if tolerance:
        thresholds = thresholds - tolerance * thresholds.abs()
    is_below = rows < thresholds.repeat_interleave(offsets.diff(), 0, output_size=len(rows))
    indices = torch.arange(len(rows), dtype=torch.float64, device=rows.device)[:, None]
    return _reduce_segments(torch.where(is_below, torch.inf, indices), "min", offsets).long()


def _reduce_segments(rows: Tensor, reduction: str, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(rows, reduction, offsets=offsets, unsafe=True)
