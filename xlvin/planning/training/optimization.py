"""Gradient descent for fits that keep no optimizer state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from xlvin.planning.training.trainer import Losses

WARMUP_STEPS = 10
LOGGED_STEPS = 50


@torch.enable_grad()
def run_gradient_steps(
    parameters: Iterable[nn.Parameter], losses: Iterator[Losses], steps: int, learning_rate: float, eps: float = 1e-8
) -> dict[str, float]:
    """Minimize the sum of each element of `losses` with a new Adam optimizer, and return the latest mean losses.

    The learning rate rises to `learning_rate` and then falls linearly to 0.
    """
    trained_parameters = [parameter for parameter in parameters if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained_parameters, betas=(0.9, 0.99), eps=eps, fused=True)
    history: dict[str, list[Tensor]] = defaultdict(list)
    for step, named_losses in zip(range(steps), losses, strict=False):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / WARMUP_STEPS, 1 - step / steps)
        first_loss, *other_losses = named_losses.values()
        gradients = torch.autograd.grad(sum(other_losses, first_loss), trained_parameters, allow_unused=True)
        for parameter, gradient in zip(trained_parameters, gradients, strict=True):
            parameter.grad = gradient if gradient is None else gradient.contiguous()
        optimizer.step()
        for name, loss in named_losses.items():
            history[name].append(loss.detach())
    optimizer.zero_grad()  # SB3's gradient clipping would include any remaining gradient
    return {name: torch.stack(values[-LOGGED_STEPS:]).mean().item() for name, values in history.items()}
