import numpy as np
import pytest
import torch
from helpers import SCALAR_SPACE, convert_to_vectors, fit_planner

from xlvin.planning.config import LearnerConfig
from xlvin.planning.data.buffer import Transitions


@pytest.fixture(scope="module")
def model():
    """A model of one state, in which only action 0 is deterministic, and 2% of steps terminate with reward -9."""
    torch.manual_seed(0)
    actions, terminated = np.arange(1000) % 2, np.arange(1000) % 100 < 2
    successors = np.where(actions, np.random.default_rng(0).laplace(size=1000), 1)
    transitions = Transitions(np.zeros(1000), actions, np.where(terminated, -9.0, 1.0), successors, terminated)
    config = LearnerConfig(gradient_steps=80)
    planner, _ = fit_planner(SCALAR_SPACE, convert_to_vectors(transitions), config, hidden_size=16, memory=False)
    planner.requires_grad_(False)
    return planner.search.world_model, planner.encoder(torch.zeros(2, 1))


def test_rare_termination_is_predicted_at_true_rate_despite_oversampling(model):
    world_model, states = model
    prediction = world_model.predict(states, torch.eye(2))
    np.testing.assert_allclose(prediction.discounts, 0.9 * 0.98, atol=0.007)
    np.testing.assert_allclose(prediction.rewards, 0.98 - 0.02 * 9, atol=0.08)


def test_noise_scale_is_larger_for_stochastic_action(model):
    world_model, states = model
    dynamics = world_model.predict_dynamics(states, torch.eye(2))
    noise_scales = world_model.sample_next_states(dynamics, torch.ones(2, 1)) - dynamics.next_states
    assert noise_scales[1] > 5 * noise_scales[0]


def test_predicted_states_are_clamped_to_bounds(model):
    world_model, _ = model
    next_states = world_model.predict(torch.tensor([[-1e3], [1e3]]), torch.eye(2)).next_states
    assert ((world_model.low <= next_states) & (next_states <= world_model.high)).all()
