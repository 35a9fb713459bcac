"""The SOAP optimizer."""

import pytest
import torch
from torch import nn

from xlvin.planning.training.soap import MAX_ROTATED_SIZE, ParameterGroup, Soap


def minimize(optimizer, parameter, compute_loss, step_count):
    for _ in range(step_count):
        parameter.grad = None
        compute_loss().backward()
        optimizer.step()
    return float(compute_loss().detach())


def make_soap(*parameters, weight_decay=0.0):
    optimizer = Soap([ParameterGroup(list(parameters), 2.0, weight_decay)])
    optimizer.set_learning_rate(0.01)
    return optimizer


def test_correlated_inputs_are_fitted_better_than_by_adam():
    torch.manual_seed(0)
    inputs = torch.randn(200, 1) + 0.05 * torch.randn(200, 8)
    targets = inputs @ torch.randn(8, 3)
    first, second = nn.Parameter(torch.zeros(8, 3)), nn.Parameter(torch.zeros(8, 3))
    soap_loss = minimize(make_soap(first), first, lambda: (inputs @ first - targets).square().mean(), 300)
    adam = torch.optim.Adam([second], 0.02, betas=(0.9, 0.99))
    assert soap_loss < 0.1 * minimize(adam, second, lambda: (inputs @ second - targets).square().mean(), 300)


@pytest.mark.parametrize("shape", [(4,), (1, 5), (2, 1, 4), (2, 3, 4), (4, 2, 3, 3), (MAX_ROTATED_SIZE + 1, 2)])
def test_every_shape_converges(shape):
    torch.manual_seed(0)
    parameter, target = nn.Parameter(torch.zeros(shape)), 0.1 * torch.randn(shape)
    assert minimize(make_soap(parameter), parameter, lambda: (parameter - target).square().mean(), 150) < 1e-3


def test_a_zero_gradient_only_decays_and_a_missing_one_changes_nothing():
    decayed, unused = nn.Parameter(torch.ones(3, 3)), nn.Parameter(torch.ones(3, 3))
    minimize(make_soap(decayed, unused, weight_decay=0.5), decayed, lambda: 0 * decayed.sum(), 25)
    torch.testing.assert_close(decayed.detach(), torch.full((3, 3), 0.99**25))
    assert (unused == 1).all()
