"""The network building blocks. They have no submodules, because calling one costs more than a small layer does."""

from collections.abc import Callable, Iterable
from itertools import batched, pairwise
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Callable[[Tensor], Tensor]

_get_weights = attrgetter("first_weight", "first_bias", "second_weight", "second_bias", "last_weight", "last_bias")


def to_float_tensor(array: np.ndarray) -> Tensor:
    """Return `array` as a tensor in torch's default dtype, which is that of a new module's parameters."""
    return torch.from_numpy(array).to(torch.get_default_dtype())


def apply_normalized_relu(inputs: Tensor) -> Tensor:
    """Apply layer normalization and then ReLU."""
    return F.layer_norm(inputs, inputs.shape[-1:]).relu()


class MLP(nn.Module):
    """A network with two hidden layers, [..., input_size] to [..., output_size]."""

    def __init__(
        self, input_size: int, hidden_size: int, output_size: int, activation: Activation = torch.relu
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.activation = input_size, hidden_size, activation
        first = nn.Linear(input_size, hidden_size)
        second = nn.Linear(hidden_size, hidden_size)
        last = nn.Linear(hidden_size, output_size)
        self.first_weight, self.first_bias = first.weight, first.bias
        self.second_weight, self.second_bias = second.weight, second.bias
        self.last_weight, self.last_bias = last.weight, last.bias

    def forward(self, inputs: Tensor) -> Tensor:
        first, first_bias, second, second_bias, last, last_bias = _get_weights(self)
        hidden = self.activation(F.linear(inputs, first, first_bias))
        hidden = self.activation(F.linear(hidden, second, second_bias))
        return F.linear(hidden, last, last_bias)


class Ensemble(nn.Module):
    """`member_count` independent networks like `MLP` on the same inputs, [N, input_size] to [E, N, output_size]."""

    def __init__(
        self,
        member_count: int,
        input_size: int,
        hidden_size: int,
        output_size: int,
        activation: Activation = torch.relu,
    ) -> None:
        super().__init__()

        def make_layer(fan_in: int, fan_out: int) -> list[nn.Parameter]:
            shapes = (member_count, fan_in, fan_out), (member_count, 1, fan_out)
            return [nn.Parameter(torch.empty(shape).uniform_(-1, 1) / fan_in**0.5) for shape in shapes]

        self.member_count, self.activation = member_count, activation
        self.input_size, self.hidden_size = input_size, hidden_size
        self.first_weight, self.first_bias = make_layer(input_size, hidden_size)
        self.second_weight, self.second_bias = make_layer(hidden_size, hidden_size)
        self.last_weight, self.last_bias = make_layer(hidden_size, output_size)

    def forward(self, inputs: Tensor) -> Tensor:
        first, first_bias, second, second_bias, last, last_bias = _get_weights(self)
        hidden = self.activation(torch.baddbmm(first_bias, inputs.expand(self.member_count, -1, -1), first))
        hidden = self.activation(torch.baddbmm(second_bias, hidden, second))
        return torch.baddbmm(last_bias, hidden, last)


class ResidualEnsemble(nn.Module):
    """`member_count` independent networks with `depth` hidden layers, of which all but the first are residual."""

    def __init__(
        self, member_count: int, input_size: int, hidden_size: int, depth: int, output_size: int, output_gain: float
    ) -> None:
        super().__init__()
        self.member_count = member_count
        sizes = [input_size, *[hidden_size] * depth, output_size]
        for index, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            weight_gain, bias_std = (output_gain, 0.0) if index == depth else _get_gains(fan_in, is_first=index == 0)
            weight = weight_gain / fan_in**0.5 * torch.randn(member_count, fan_in, fan_out)
            self.register_parameter(f"weight_{index}", nn.Parameter(weight))
            self.register_parameter(f"bias_{index}", nn.Parameter(bias_std * torch.randn(member_count, 1, fan_out)))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map shared inputs, [N, input_size], or each member's own, [E, N, input_size], to [E, N, output_size]."""
        first, *residual_layers, last = batched(cast(Iterable[Tensor], self._parameters.values()), 2, strict=True)
        hidden = F.hardswish(torch.baddbmm(first[1], inputs.expand(self.member_count, -1, -1), first[0]))
        for weight, bias in residual_layers:
            hidden = hidden + F.hardswish(torch.baddbmm(bias, hidden, weight))
        return torch.baddbmm(last[1], hidden, last[0])


@torch.no_grad()
def initialize_weights[Network: (MLP, Ensemble)](network: Network, output_gain: float) -> Network:
    """Draw variance-preserving random weights for standardized inputs, and return `network`."""
    for weight, bias, fan_in in (
        (network.first_weight, network.first_bias, network.input_size),
        (network.second_weight, network.second_bias, network.hidden_size),
    ):
        weight_gain, bias_std = _get_gains(fan_in, is_first=weight is network.first_weight)
        weight.normal_(0, weight_gain / fan_in**0.5)
        bias.normal_(0, bias_std)
    network.last_weight.normal_(0, output_gain / network.hidden_size**0.5)
    network.last_bias.zero_()
    return network


def _get_gains(fan_in: int, is_first: bool) -> tuple[float, float]:
    """Return the gain of a hidden layer's weights, and the standard deviation of its biases.

    With fewer than 16 inputs the first layer is scaled up, because the network would otherwise start too smooth to
    learn a function with several extrema quickly.
    """
    gain = max(1.0, 4 / fan_in**0.5) if is_first else 1.0
    return gain, 0.3 * gain**1.5


class ResizableModule(nn.Module):
    """A module whose buffers change length during training. Loading resizes them to the saved length."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_resize_buffers)


def _resize_buffers(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if prefix + name in state_dict:
            setattr(module, name, buffer.new_empty(state_dict[prefix + name].shape))
