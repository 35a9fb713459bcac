"""Test that results do not depend on torch's global settings or on its optional extensions.

An *executor* is a message-passing network that is trained to imitate one step of a dynamic program. `solve` finds best
paths without gradients, and `reason` finds their values differentiably in the edge weights.
"""

import runpy
import sys

import numpy as np
import pytest
import torch

from xlvin import Edges, load_executor, pretrain
from xlvin.comparison.processors import PGN
from xlvin.executor import exact, segments
from xlvin.executor.algorithms import ALGORITHMS
from xlvin.executor.network import Executor

EDGE_INDEX = [[0, 1, 0, 2], [1, 2, 2, 3]]
EDGE_WEIGHTS = [0.3, 0.41, 0.93, 0.2]


@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("executor_dtype", [torch.float32, torch.float64])
def test_autocast_does_not_change_values_or_gradients(algorithm_name, autocast_dtype, executor_dtype):
    executor = load_executor(algorithm_name).to(executor_dtype)

    def compute_values_and_gradient(dtype):
        weights = torch.tensor(EDGE_WEIGHTS, dtype=dtype, requires_grad=True)
        values = executor.reason(Edges(EDGE_INDEX, weights), 0).values
        (values[1:].sum() + weights.sum()).backward()
        return values, weights.grad

    for dtype in (torch.float32, autocast_dtype):
        expected = compute_values_and_gradient(dtype)
        with torch.autocast("cpu", autocast_dtype):
            torch.testing.assert_close(compute_values_and_gradient(dtype), expected)


def compute_results():
    """Return the outputs of seeded initialization, pre-training and every solver."""
    torch.manual_seed(0)
    graph = Edges(EDGE_INDEX, EDGE_WEIGHTS)
    mdp = ([np.eye(2)[::-1]], [[0.1], [0.7]], 0.5)
    # `steps` counts Adam steps, and `polish_steps` the Levenberg-Marquardt steps after them.
    trained = pretrain("bellman_ford", steps=2, polish_steps=2, attempts=1)
    results = [module.state_dict() for module in (Executor(), PGN("bellman_ford"), trained)]
    for executor in map(load_executor, ALGORITHMS):
        results += [executor.solve(graph, 0).values, executor.reason(graph, 0).values]
    return [*results, load_executor().solve_mdp(*mdp).values, exact.value_iteration(*mdp).values]


@pytest.mark.filterwarnings("ignore:.*is approximate")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_default_dtype_does_not_change_results(dtype):
    expected = compute_results()
    torch.set_default_dtype(dtype)
    try:
        results = compute_results()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("exception_name", ["OSError", "RuntimeError"])
def test_incompatible_torch_scatter_is_ignored(exception_name, tmp_path, monkeypatch):
    (tmp_path / "torch_scatter.py").write_text(f"raise {exception_name}('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_scatter", raising=False)
    assert runpy.run_path(segments.__file__)["torch_scatter"] is None
