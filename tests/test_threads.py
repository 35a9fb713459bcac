"""xlvin runs with one PyTorch thread, and always restores the previous thread count."""

from contextlib import suppress

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import PPO

from xlvin import XLVIN, WorldModelCallback, XLVINPolicy
from xlvin.threads import limit_optimizer_threads, limit_to_one_thread


@pytest.fixture(autouse=True)
def use_three_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("algorithm", [XLVIN, PPO])
def test_learn_and_predict_use_one_thread_and_restore_thread_count(algorithm):
    kwargs = (
        {"gradient_steps": 2, "fit_every": 16}
        if algorithm is XLVIN
        else {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
    )
    model = algorithm(XLVINPolicy, "CartPole-v1", **kwargs)
    stage_thread_counts = set()

    def make_recording_hook(stage):
        return lambda *_: stage_thread_counts.add((stage, torch.get_num_threads()))

    layer = model.policy.mlp_extractor.policy_net[0]
    layer.register_forward_hook(make_recording_hook("forward"))
    layer.weight.register_hook(make_recording_hook("backward"))
    model.policy.optimizer.register_step_pre_hook(make_recording_hook("optimizer_step"))
    model.learn(16, None if algorithm is XLVIN else WorldModelCallback(gradient_steps=2))
    model.predict(gym.make("CartPole-v1").reset()[0])
    expected_stages = ["forward"] if algorithm is XLVIN else ["forward", "backward", "optimizer_step"]
    assert stage_thread_counts == {(stage, 1) for stage in expected_stages}
    assert torch.get_num_threads() == 3


def test_exception_in_decorated_function_restores_thread_count():
    with pytest.raises(ZeroDivisionError):
        limit_to_one_thread(lambda: 1 / 0)()
    assert torch.get_num_threads() == 3


def test_omp_num_threads_disables_thread_limit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert limit_to_one_thread(torch.get_num_threads)() == 3


def raise_zero_division_error(*_):
    raise ZeroDivisionError


def test_backward_without_optimizer_step_restores_thread_count():
    weight = torch.ones(2, requires_grad=True)
    backward_thread_counts = []
    weight.register_hook(lambda _: backward_thread_counts.append(torch.get_num_threads()))
    forward = limit_to_one_thread(lambda: (2 * weight, 3 * weight, None))
    loss = forward()[0].sum() + forward()[1].sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
        assert torch.get_num_threads() == 3
    assert backward_thread_counts == [1, 1]
    assert weight.grad.tolist() == [10, 10]
    assert torch.autograd.grad(loss, weight)[0].tolist() == [5, 5]
    assert torch.get_num_threads() == 3


def test_failed_backward_restores_thread_count_when_graph_is_freed():
    weight = torch.ones(2, requires_grad=True)
    weight.register_hook(raise_zero_division_error)
    with suppress(ZeroDivisionError):
        limit_to_one_thread(lambda: 2 * weight)().sum().backward()
    assert torch.get_num_threads() == 3


def test_failed_optimizer_step_restores_thread_count():
    optimizer = torch.optim.SGD([torch.ones(2, requires_grad=True)])
    limit_optimizer_threads(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # a scheduler also wraps `optimizer.step`
    with pytest.raises(ZeroDivisionError):
        optimizer.step(raise_zero_division_error)
    assert torch.get_num_threads() == 3
