"""`draw_plan`, and the trace of the grid planner's value iteration that it plots.

A maze observation has three channels: walls, goal and agent. A trace has the cell `values` at each recorded iteration
in `steps`, the greedy `route` as (row, column) cells, and its `length` in actions, or None if the route is a cycle.
"""

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from xlvin import XLVIN, XLVINPolicy, draw_plan
from xlvin.errors import InputError
from xlvin.planning.grid.tracing import record_solver_trace


@pytest.fixture(scope="module")
def model(maze_run_directory):
    return XLVIN.load(maze_run_directory / "model.zip")


def record_trace(model, observation, frame_count):
    """Solve one maze, and return a trace with between `frame_count` and `2 * frame_count` value snapshots."""
    maps = (255 * observation[None]).astype(np.uint8)
    return record_solver_trace(model.policy.planner.search.map_solver, maps, frame_count)


def test_trace_values_equal_negative_goal_distance_and_propagate_one_cell_per_step(model):
    observation, info = gym.make("xlvin/Maze-v0", size=(15, 21), layout="perfect", min_cost=30).reset(seed=0)
    solver_trace = record_trace(model, observation, frame_count=10)
    assert solver_trace.length == len(solver_trace.route) - 1 == info["optimal_cost"]
    # The route ends at the goal and starts at the agent.
    assert solver_trace.route[[-1, 0]].tolist() == np.argwhere(observation[1:])[:, 1:].tolist()
    np.testing.assert_allclose(
        solver_trace.values[-1][tuple(solver_trace.route[:-1].T)], np.arange(-solver_trace.length, 0), atol=0.01
    )
    assert 10 <= len(solver_trace.steps) <= 20
    for step, values in zip(solver_trace.steps[:5], solver_trace.values, strict=False):
        assert np.nanmin(values) == pytest.approx(-step, abs=0.01)
    assert np.isnan(solver_trace.values[:, observation[0] == 1]).all()  # walls have no value


def test_unreachable_goal_has_no_route_and_can_be_plotted(model, tmp_path):
    observation = np.zeros((3, 6, 6), np.float32)
    observation[0, 3] = 1  # a wall across row 3
    observation[1, 5, 5] = 1  # the goal
    observation[2, 0, 0] = 1  # the agent
    assert record_trace(model, observation, frame_count=1).length is None
    draw_plan(model, observation, tmp_path / "plan.png")
    with pytest.raises(InputError, match="background must have shape"):
        draw_plan(model, observation, tmp_path / "plan.png", observation)


def test_draw_plan_writes_png_and_animated_gif_of_equal_size(model, tmp_path):
    env = gym.make("xlvin/Maze-v0", render_mode="rgb_array")
    observation = env.reset(seed=3)[0]
    draw_plan(model, observation, tmp_path / "plan.png", env.render())
    draw_plan(model, observation, tmp_path / "plan.gif")
    with Image.open(tmp_path / "plan.png") as image, Image.open(tmp_path / "plan.gif") as animation:
        assert (image.format, image.size) == ("PNG", animation.size)
        assert animation.n_frames > 5


def test_draw_plan_rejects_invalid_arguments_and_writes_no_file(model, tmp_path):
    observation = np.zeros((3, 8, 8))
    for case_model, case_observation, filename, expected_message in [
        (model, observation, "plan.txt", ".png, .gif"),
        (model, np.stack([observation] * 2), "plan.png", "2 maps"),
        (XLVIN(XLVINPolicy, "CartPole-v1"), observation, "plan.png", "requires a grid planner"),
        (XLVIN(XLVINPolicy, "xlvin/Maze-v0"), observation, "plan.png", "Train it for longer"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            draw_plan(case_model, case_observation, tmp_path / filename)
    assert list(tmp_path.iterdir()) == []
