import numpy as np
import pytest
import torch

from xlvin.planning.config import LandmarkConfig
from xlvin.planning.executors import make_executor
from xlvin.planning.graphs.landmarks import LandmarkGraph
from xlvin.planning.models.world_model import Dynamics

VISITED_STATES = torch.linspace(0, 2, 400).unsqueeze(1)
INTERIOR_STATES = torch.tensor([[0.3], [1.0], [1.7]])


class LineModel:
    """An action is added to the state. A wall bounds the state below at 0, so the only frontier is above 2."""

    gamma = torch.tensor(0.98)

    def __init__(self, terminal_position=torch.inf):
        self.terminal_position = terminal_position

    def predict_dynamics(self, states, actions):
        return Dynamics((states + actions).clamp(min=0), None, None, actions)

    def predict_outcomes(self, steps):
        next_states = torch.cat([step.next_states for step in steps])
        return torch.zeros_like(next_states), (next_states < self.terminal_position).float()


def propose_actions(states):
    return torch.tensor([[-0.05], [0.05]]).expand(len(states), -1, -1)


def solve_graph(executor_name="pretrained", model=None, max_bonus=1.0):
    executor = make_executor(executor_name)
    graph = LandmarkGraph(1, LandmarkConfig())
    graph.solve(model or LineModel(), executor, propose_actions, VISITED_STATES, max_bonus, np.random.default_rng(0))
    return graph


@pytest.mark.parametrize("executor_name", ["pretrained", "exact"])
def test_bonus_prefers_action_towards_frontier(executor_name):
    graph = solve_graph(executor_name)
    assert graph.reliability > 0.99
    assert graph.nodes[graph.values.argmax()] > VISITED_STATES.max()
    bonuses = graph.compute_bonuses(LineModel(), INTERIOR_STATES, propose_actions(INTERIOR_STATES))
    assert bonuses.argmax(1).tolist() == [1, 1, 1]


def test_states_beyond_termination_are_not_landmarks():
    assert solve_graph(model=LineModel(terminal_position=2.01)).nodes.max() < 2.01


def test_values_are_proportional_to_max_bonus():
    torch.testing.assert_close(solve_graph(max_bonus=8).values, 8 * solve_graph().values)


def test_values_depend_on_executor():
    expected = solve_graph("exact").values
    torch.testing.assert_close(solve_graph().values, expected, rtol=1e-3, atol=0)
    assert (solve_graph("random").values - expected).abs().mean() > 0.5 * expected.mean()


def test_load_resizes_buffers():
    graph, loaded_graph = solve_graph(), LandmarkGraph(1, LandmarkConfig())
    loaded_graph.load_state_dict(graph.state_dict())
    assert torch.equal(loaded_graph(INTERIOR_STATES), graph(INTERIOR_STATES))
