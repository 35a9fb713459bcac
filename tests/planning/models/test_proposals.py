from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from xlvin.planning.config import ActorCriticConfig
from xlvin.planning.data.actions import make_action_codec
from xlvin.planning.models.actor import make_actor_and_critic
from xlvin.planning.settings import PlannerSettings

ACTION_SPACES = [
    spaces.Discrete(1),
    spaces.Discrete(7),
    spaces.MultiDiscrete([3, 1, 5]),
    spaces.MultiBinary(4),
    spaces.Box(-3, 9, (1,)),
    spaces.Box(0, 1, (2, 3)),
]


def make_actor(space, proposal, candidate_count):
    settings = PlannerSettings(proposal=proposal, candidates=candidate_count, hidden_size=8, fitted=True)
    return make_actor_and_critic(make_action_codec(space), 3, settings)[0]


@given(st.sampled_from(ACTION_SPACES), st.sampled_from(["fixed", "gaussian", "policy", "sampler"]), st.integers(2, 20))
def test_candidates_are_valid_and_deterministic(space, proposal, candidate_count):
    if proposal == "gaussian" and not isinstance(space, spaces.Box):
        proposal = "policy"
    actor, states = make_actor(space, proposal, candidate_count), torch.randn(4, 3)
    features = actor(states).detach()
    assert features.shape == (4, candidate_count, actor.codec.size)
    assert torch.equal(actor(states), features)
    rows = features.flatten(0, 1).numpy()
    np.testing.assert_allclose(actor.codec.encode(actor.codec.decode(rows)), rows, atol=1e-6)


@given(st.integers(2, 9), st.integers(0, 5))
def test_fixed_candidates_include_every_category(category_count, extra_count):
    actor = make_actor(spaces.Discrete(category_count), "fixed", category_count + extra_count)
    assert actor(torch.zeros(1, 3))[0].sum(0).all()


@pytest.mark.parametrize("proposal", ["gaussian", "policy", "sampler"])
def test_actor_converges_to_best_action(proposal):
    actor, states = make_actor(spaces.Box(-1, 1, (2,)), proposal, 9), torch.zeros(64, 3)
    best_action, optimizer = torch.tensor([0.6, -0.2]), torch.optim.Adam(actor.parameters(), 0.02)
    critic = SimpleNamespace(evaluate_candidates=lambda _, actions: -(actions - best_action).square().sum(-1))
    arguments = states, critic, ActorCriticConfig(), np.random.default_rng(0)
    for _ in range(100):
        loss = actor.compute_loss(*arguments)
        if actor.is_differentiable:
            loss = loss - critic.evaluate_candidates(states, actor.sample_actions(*arguments)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(actor.select_actions(states, critic)[0], best_action, atol=0.21, rtol=0)
