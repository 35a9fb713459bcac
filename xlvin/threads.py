"""Limit PyTorch to one CPU thread during xlvin's computations, and restore the thread count afterwards.

Most of xlvin's tensors are too small to benefit from intra-op parallelism. PyTorch's idle threads also busy-wait, so if
another process uses the same cores, each parallel operation waits for the OS scheduler and training can be tens of
times slower. Setting the `OMP_NUM_THREADS` environment variable disables the limit.
"""

import os
import weakref
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor


class _ThreadLimit:
    """Limit PyTorch to one thread from `apply` until `restore`. Both ignore arguments, so they can be tensor hooks."""

    def __init__(self) -> None:
        self.previous_thread_count: int | None = None

    def apply(self, *_: Tensor) -> None:
        if (thread_count := torch.get_num_threads()) > 1 and not os.environ.get("OMP_NUM_THREADS"):
            self.previous_thread_count = thread_count
            torch.set_num_threads(1)

    def restore(self, *_: Tensor) -> None:
        if self.previous_thread_count is not None:
            torch.set_num_threads(self.previous_thread_count)
            self.previous_thread_count = None


def limit_to_one_thread[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `function` so that it runs with one PyTorch thread.

    If it returns a tensor or a tuple of tensors, the backward pass through them also runs with one thread.
    """

    @wraps(function)
    def call_single_threaded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        limit = _ThreadLimit()
        limit.apply()
        if limit.previous_thread_count is None:
            return function(*args, **kwargs)
        try:
            start_marker = _create_autograd_marker() if torch.is_grad_enabled() else None
            result = function(*args, **kwargs)
            return result if start_marker is None else _limit_backward_threads(result, start_marker)
        finally:
            limit.restore()

    return call_single_threaded


def _create_autograd_marker() -> Tensor:
    """Return a scalar zero with its own autograd node, whose hooks mark a point in the backward pass."""
    return torch.zeros((), device="cpu", requires_grad=True).clone()


def _limit_backward_threads(result: Any, start_marker: Tensor) -> Any:
    """Return `result` with marker hooks attached that limit the thread count during its backward pass.

    PyTorch has no public callback for the end of a backward pass. But autograd runs the most recently created of the
    ready nodes first, so the hook of `end_marker`, created after the forward pass, runs at the start of the backward
    pass, and the hook of `start_marker`, created before the forward pass, runs at its end. `end_marker` depends on
    `start_marker`, so in any order of execution either both hooks run, in that order, or neither does.
    """
    outputs = result if isinstance(result, tuple) else (result,)
    if not any(map(_has_cpu_grad_fn, outputs)):
        return result
    limit = _ThreadLimit()
    end_marker = start_marker.clone()
    start_marker.register_hook(limit.restore)
    end_marker.register_hook(hook := limit.apply)
    weakref.finalize(hook, limit.restore)  # if the backward pass raises, this runs when the graph is freed
    marked_outputs = [output + end_marker if _has_cpu_grad_fn(output) else output for output in outputs]
    if not isinstance(result, tuple):
        return marked_outputs[0]
    return getattr(result, "_make", tuple)(marked_outputs)  # a named tuple keeps its type


def _has_cpu_grad_fn(output: object) -> bool:
    return isinstance(output, Tensor) and output.grad_fn is not None and output.is_cpu


def limit_optimizer_threads(optimizer: torch.optim.Optimizer) -> None:
    """Wrap `optimizer.step` so that it runs on one thread and restores the thread count, even if it raises."""
    # Step hooks would not suffice, because a post-hook does not run after an exception.
    optimizer.step = MethodType(limit_to_one_thread(type(optimizer).step), optimizer)  # type: ignore[method-assign]
