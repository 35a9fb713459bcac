"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance.

The inputs of a layer are strongly correlated, so plain Adam learns their differences slowly. Rotating the gradient
decorrelates them, and the networks then need fewer gradient steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.99)
MAX_ROTATED_SIZE = 512  # a longer axis of a matrix keeps its basis, because the cost is cubic
COVARIANCE_INTERVAL = 2  # gradient steps
COVARIANCE_RATE = 0.05
BASIS_INTERVAL = 20
# The covariance of the first gradients has a low rank, so their basis is soon outdated.
INITIAL_BASIS_STEPS = (3, 6, 10)


class ParameterGroup(NamedTuple):
    """Parameters that share a multiple of the base learning rate, and a decoupled weight decay."""

    parameters: list[nn.Parameter]
    learning_rate_scale: float
    weight_decay: float
    is_rotated: bool = True  # if False, the group gets plain AdamW


class Soap:
    """An optimizer that skips the parameters without a gradient.

    PyTorch's fused AdamW does the elementwise work: directly on vectors, and on a `RotatedMatrix` for each matrix.
    """

    def __init__(self, groups: Sequence[ParameterGroup]) -> None:
        self.matrices: list[tuple[RotatedMatrix, ParameterGroup]] = []
        self.learning_rate, self.groups = 0.0, groups
        adam_groups = []
        for group in groups:
            matrices = {x: RotatedMatrix(x) for x in group.parameters if group.is_rotated and _is_matrix(x)}
            self.matrices += [(matrix, group) for matrix in matrices.values()]
            tensors = [matrices[tensor].update if tensor in matrices else tensor for tensor in group.parameters]
            adam_groups.append({"params": tensors, "weight_decay": group.weight_decay})
        self.adam = torch.optim.AdamW(adam_groups, betas=BETAS, fused=True)

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the base learning rate, which each group scales."""
        self.learning_rate = learning_rate
        for adam_group, group in zip(self.adam.param_groups, self.groups, strict=True):
            adam_group["lr"] = learning_rate * group.learning_rate_scale

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters from their gradients."""
        active = [(matrix, group) for matrix, group in self.matrices if matrix.parameter.grad is not None]
        for matrix, _ in active:
            matrix.rotate_gradient(self.adam.state[matrix.update])
        self.adam.step()
        for matrix, group in active:
            matrix.apply_update(1 - self.learning_rate * group.learning_rate_scale * group.weight_decay)


class RotatedMatrix:
    """A weight matrix, or one per ensemble member, with an orthonormal basis for its rows and one for its columns.

    :ivar update: Adam's parameter, [E, rows, columns]. It is 0 before a step, and then holds the rotated update.
    """

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter = parameter
        # A convolution kernel has one row per output channel.
        self.shape = parameter.shape if parameter.ndim == 3 else (1, len(parameter), parameter[0].numel())
        self.update = parameter.new_zeros(self.shape)
        self.step_count = 0
        self.axes = [axis for axis in (1, 2) if self.shape[axis] <= MAX_ROTATED_SIZE]
        self.covariances: dict[int, Tensor] = {}
        self.bases: dict[int, Tensor] = {}  # each [E, size, size], with an eigenvector per column

    def rotate_gradient(self, adam_state: dict[str, Tensor]) -> None:
        """Set the gradient of `update`. If the bases change, also rotate the moments in `adam_state`."""
        assert self.parameter.grad is not None
        gradient = self.parameter.grad.reshape(self.shape)
        self.step_count += 1
        if self.step_count % COVARIANCE_INTERVAL == 0 or self.step_count < INITIAL_BASIS_STEPS[-1]:
            for axis in self.axes:
                self._update_basis(axis, gradient if axis == 1 else gradient.mT, adam_state)
        for axis, basis in self.bases.items():
            gradient = _change_basis(gradient, basis, axis)
        self.update.grad = gradient.contiguous()

    def apply_update(self, decay_factor: float) -> None:
        """Multiply the parameter by `decay_factor`, and add the update in the original basis."""
        update = self.update
        for axis, basis in self.bases.items():
            update = _change_basis(update, basis.mT, axis)
        self.parameter.mul_(decay_factor).add_(update.view(self.parameter.shape))
        self.update.zero_().grad = None

    def _update_basis(self, axis: int, gradient: Tensor, adam_state: dict[str, Tensor]) -> None:
        """Add `gradient`, whose axis 1 is the matrix's `axis`, to the covariance, and refine the basis if it is due."""
        if axis not in self.bases:
            self.covariances[axis] = gradient @ gradient.mT
            # The left singular vectors are the covariance's eigenvectors, and unlike `eigh` need no regularization.
            self.bases[axis] = torch.linalg.svd(gradient.double().nan_to_num(0, 0, 0))[0].to(gradient).contiguous()
            return
        covariance = self.covariances[axis].baddbmm_(
            gradient, gradient.mT, beta=1 - COVARIANCE_RATE, alpha=COVARIANCE_RATE
        )
        if self.step_count % BASIS_INTERVAL and self.step_count not in INITIAL_BASIS_STEPS:
            return
        # One step of orthogonal iteration, with the columns in the order of their eigenvalues.
        previous_basis = self.bases[axis]
        product = covariance @ previous_basis
        order = (product * previous_basis).sum(1, keepdim=True).argsort(descending=True)
        self.bases[axis] = basis = torch.linalg.qr(product.take_along_dim(order, 2))[0].contiguous()
        rotation = previous_basis.mT @ basis
        adam_state["exp_avg"].copy_(_change_basis(adam_state["exp_avg"], rotation, axis))
        adam_state["exp_avg_sq"].copy_(_change_basis(adam_state["exp_avg_sq"], rotation.square(), axis))


def _change_basis(matrices: Tensor, basis: Tensor, axis: int) -> Tensor:
    """Return the coordinates of `matrices`, [E, rows, columns], along `axis` in the columns of `basis`."""
    return basis.mT.bmm(matrices) if axis == 1 else matrices.bmm(basis)


def _is_matrix(parameter: Tensor) -> bool:
    """Return whether `parameter` is a weight matrix. An ensemble's biases have the shape [E, 1, size]."""
    return parameter.ndim > 1 and (parameter.ndim != 3 or parameter.shape[1] > 1)
