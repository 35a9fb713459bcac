"""The cost-learning example and the reasoning benchmarks, at small sizes."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.reasoning import clrs, cost_learning, large_graphs
from examples import learn_costs

ARENA_MAP_PATH = Path(__file__).parents[3] / "shared" / "maps" / "arena.map"


def test_cost_learning_example_reduces_excess_cost():
    assert learn_costs.main(routes=100, side=5, steps=100) < learn_costs.main(routes=100, side=5, steps=1) / 3


def test_black_box_differentiation_reduces_excess_cost():
    grid = learn_costs.GridGraph(5)
    training_set, test_set = learn_costs.sample_datasets(grid, 100, 200)

    def measure_excess_cost(gradient_steps):
        cost_model = learn_costs.train_cost_model(
            grid, training_set, cost_learning.compute_black_box_loss, gradient_steps
        )
        return learn_costs.compute_excess_costs(grid, cost_model, test_set).mean()

    initial_excess_cost = measure_excess_cost(1)
    assert measure_excess_cost(100) < initial_excess_cost / 3


@pytest.mark.parametrize("task_name", clrs.TASKS)
@pytest.mark.parametrize("node_count", [6, 64])
def test_clrs_pointers_match_scipy(task_name, node_count):
    assert clrs.measure_pointer_accuracy(task_name, node_count, seed=0, graph_count=4)["pointer_accuracy"] >= 0.999


@pytest.mark.skipif(not ARENA_MAP_PATH.exists(), reason="requires arena.map from the Moving AI benchmarks")
def test_arena_distances_match_published_lengths():
    problem = large_graphs.load_moving_ai_problem(ARENA_MAP_PATH)
    assert large_graphs.measure_error_and_time(problem, "value_iteration")["max_relative_error"] < 1e-5


def test_maze_and_random_graph_distances_match_scipy():
    rng = np.random.default_rng(0)
    maze_problem = large_graphs.make_maze_problem(rng, corridor_width=2, size=64)
    random_graph_problem = large_graphs.make_random_graph_problem(rng, node_count=20_000, mean_degree=3)
    for problem in (maze_problem, random_graph_problem):
        assert large_graphs.measure_error_and_time(problem, "bellman_ford")["max_relative_error"] < 1e-9
