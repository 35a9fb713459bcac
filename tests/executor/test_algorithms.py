"""Test algorithm declarations: their validation, the recipes derived from them, and training on custom semirings.

An *executor* is a message-passing network that is trained to imitate one step of a dynamic program. A *recipe* holds
its pre-training hyperparameters, and a *trace* holds the exact algorithm's node values after each step. `coding`
converts path values to network inputs, on the `scale` that turns the semiring product into a sum if there is one.
"""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from xlvin import Algorithm, Semiring, load_executor, pretrain, save_executor
from xlvin.errors import InputError
from xlvin.executor import exact, samplers
from xlvin.executor.algorithms import ALGORITHMS, BELLMAN_FORD, resolve_algorithm
from xlvin.executor.pretraining.accuracy import measure_accuracy
from xlvin.executor.pretraining.recipes import Recipe
from xlvin.executor.pretraining.traces import sample_traces

PATH_ALGORITHMS = [algorithm for algorithm in ALGORITHMS.values() if not algorithm.mdp]


def sample_small_weight_graph(rng, node_count):
    return 1e-6 * samplers.sample_weighted_graph(rng, node_count)


def make_algorithm(plus, times, one, base_case=None):
    """Return a path algorithm on `Semiring(plus, times, one)`. `base_case`, the source's value, defaults to `one`."""
    base_case = one if base_case is None else base_case
    return Algorithm("custom", Semiring(plus, times, one), base_case, samplers.sample_weighted_graph)


@pytest.mark.parametrize("algorithm", PATH_ALGORITHMS, ids=lambda algorithm: algorithm.name)
def test_builtin_executor_has_default_recipe_and_matches_exact_traces(algorithm):
    executor = load_executor(algorithm.name)
    assert Recipe.for_algorithm(**executor.recipe) == Recipe.for_algorithm(algorithm)
    assert executor.coding == algorithm.coding
    assert executor.recipe["most_nodes"] == 16  # the maximum node count of a training graph
    # "graphs" is the name of an algorithm's only sampler.
    traces = sample_traces(
        np.random.default_rng(7), algorithm, "graphs", graph_count=4, max_nodes=80, channels=1, step_count=12
    )
    decoded = executor.decode(traces.unroll_processor(executor, executor.encode(traces.values[0])))
    torch.testing.assert_close(decoded, traces.values, rtol=0, atol=1e-12)
    assert not torch.equal(traces.values[1], traces.values[2])


@pytest.mark.parametrize(
    ("algorithm", "scale", "hidden", "biases"),
    [
        (make_algorithm("max", torch.add, 0), "linear", 0, False),
        (make_algorithm("min", torch.mul, 1), "log", 0, False),
        (make_algorithm("min", torch.hypot, 0), "square", 0, False),
        (make_algorithm("min", lambda a, b: a + b + a * b, 0), "growth", 0, False),
        (make_algorithm("min", lambda a, b: a + b - a * b, 0), "risk", 0, False),
        (make_algorithm("max", torch.minimum, math.inf), "asinh", 4, False),
        (make_algorithm("max", lambda a, b: (a + b - 1).clamp(min=0), 1), "linear", 4, True),
        (make_algorithm("min", lambda a, b: (a + b).clamp(max=300), 0), "linear", 4, True),
        (
            replace(make_algorithm("min", lambda a, b: a + b - a * b, 0), sampler=sample_small_weight_graph),
            "risk",
            0,
            False,
        ),
        (make_algorithm("min", lambda a, b: (a**3 + b**3) ** (1 / 3), 0), "linear", 16, False),
    ],
)
def test_scale_and_architecture_are_derived_from_semiring_product(algorithm, scale, hidden, biases):
    """`hidden` is the number of ReLU units in the message function, and `biases` is whether they have biases."""
    recipe = Recipe.for_algorithm(algorithm)
    assert (algorithm.coding.scale, recipe.hidden, recipe.biases) == (scale, hidden, biases)


def test_custom_piecewise_linear_algorithm_generalizes_after_save_and_load(tmp_path):
    algorithm = make_algorithm("max", torch.minimum, math.inf, base_case=0.7)
    # `steps` counts Adam steps, and `polish_steps` the Levenberg-Marquardt steps after them.
    save_executor(pretrain(algorithm, steps=400, polish_steps=25, seed=1), tmp_path / "executor")
    executor = load_executor(tmp_path / "executor")
    accuracy = measure_accuracy(executor, algorithm, "graphs", 1000)
    assert accuracy.optimal_fraction == 1
    assert accuracy.value_error < 1e-9
    np.testing.assert_allclose(executor.solve(np.diag([0.9, 0.2], 1), 0).values, [0.7, 0.7, 0.2])


def test_large_base_case_does_not_reduce_precision_of_sums():
    executor = pretrain(make_algorithm("min", torch.add, 0, base_case=1e6), steps=200)
    np.testing.assert_allclose(executor.solve(np.diag([0.5, 0.25], 1), 0).values - 1e6, [0, 0.5, 0.75], atol=1e-7)


def test_executor_error_is_large_if_product_saturates_outside_training_range():
    with pytest.warns(UserWarning, match="approximate"):
        executor = pretrain(
            make_algorithm("min", lambda a, b: (a + b).clamp(max=300), 0), steps=100, polish_steps=5, attempts=1
        )
    assert executor.error > 0.01


def test_exact_trace_of_custom_algorithm_matches_worked_example():
    trace = exact.solve(make_algorithm("max", torch.add, 0, base_case=10), [[0, 1, 2], [0, 0, 4], [0, 0, 0]], 0).trace
    np.testing.assert_allclose(trace[:3], [[10, -np.inf, -np.inf], [10, 11, 12], [10, 11, 15]])


@pytest.mark.parametrize(
    ("make_declaration", "message"),
    [
        (lambda: make_algorithm("sum", torch.mul, 1), "plus must be one of min, max"),
        (lambda: make_algorithm("min", "add", 0), "function of two tensors"),
        (lambda: make_algorithm("min", torch.add, 1), r"times\(value, one\) != value"),
        (lambda: make_algorithm("min", lambda a, b: a + b - 4 * a * b, 0), "monotone"),
        (lambda: make_algorithm("min", lambda a, b: (a - b).log(), 0), "not finite"),
        (lambda: replace(BELLMAN_FORD, base_case="zero"), "base_case"),
        (lambda: replace(BELLMAN_FORD, sampler=None), "sampler"),
        (lambda: replace(BELLMAN_FORD, sampler=lambda _, node_count: np.zeros((node_count, node_count))), "no edges"),
        (lambda: replace(BELLMAN_FORD, mdp=True), "valid only for value iteration"),
        (lambda: make_algorithm("min", max, 0), "two torch tensors"),
        (lambda: replace(BELLMAN_FORD, sampler=lambda node_count: np.eye(node_count)), "must take a numpy generator"),
        (lambda: make_algorithm("max", torch.mul, 1, base_case=0), "0 is reserved for unreachable nodes"),
        (lambda: make_algorithm("min", torch.add, 0, base_case=math.inf), "inf is reserved for unreachable nodes"),
        (lambda: make_algorithm("min", torch.logaddexp, -math.inf), "only if times is a minimum"),
        (lambda: resolve_algorithm("dijkstra"), "one of value_iteration, bellman_ford"),
        (lambda: resolve_algorithm("nowhere:NAME"), "No module named 'nowhere'"),
    ],
)
def test_invalid_declaration_is_rejected_before_training(make_declaration, message):
    with pytest.raises(InputError, match=message):
        Recipe.for_algorithm(make_declaration())
