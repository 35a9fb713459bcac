from itertools import pairwise

import pytest
import torch
from helpers import SCALAR_SPACE, add_transitions, convert_to_vectors, make_corridor_transitions, make_planner
from hypothesis import given
from hypothesis import strategies as st

from xlvin.planning.config import ActorCriticConfig, LearnerConfig
from xlvin.planning.data.buffer import Transitions
from xlvin.planning.learner import Learner
from xlvin.planning.training.losses import compute_contrastive_loss


@pytest.fixture(scope="module")
def trainer():
    return Learner(make_planner(SCALAR_SPACE, hidden_size=4), LearnerConfig()).trainer


@given(st.lists(st.integers(1, 10**6), min_size=1), st.integers(1, 1000))
def test_gradient_step_count_is_independent_of_fit_schedule(trainer, fit_times, gradient_steps):
    counts = [trainer.count_gradient_steps(gradient_steps, *pair) for pair in pairwise([0, *sorted(fit_times)])]
    assert min(counts) >= 0
    assert sum(counts) == trainer.count_gradient_steps(gradient_steps, 0, max(fit_times))


@pytest.mark.parametrize(("transition_count", "expected"), [(1, 1), (10_000, 10_000), (40_000, 30_000)])
def test_gradient_step_rate_decays_after_start(trainer, transition_count, expected):
    one_step_per_transition = trainer.config.gradient_step_interval
    assert trainer.count_gradient_steps(one_step_per_transition, 0, transition_count) == expected


@pytest.mark.parametrize("fit_times", [[270], [1, 2, 100, 101, 270]])
def test_fits_run_configured_number_of_gradient_steps(monkeypatch, fit_times):
    config = LearnerConfig(gradient_steps=7, actor_critic=ActorCriticConfig(gradient_step_interval=270))
    learner = Learner(make_planner(SCALAR_SPACE, hidden_size=4, memory=False), config, seed=0)
    transitions, critic_only_flags = convert_to_vectors(make_corridor_transitions()), []
    run_gradient_step = learner.trainer._run_gradient_step

    def record_gradient_step(loss_function, is_critic_only):
        critic_only_flags.append(is_critic_only)
        return run_gradient_step(loss_function, is_critic_only)

    monkeypatch.setattr(learner.trainer, "_run_gradient_step", record_gradient_step)
    for start, stop in pairwise([0, *fit_times]):
        add_transitions(learner.buffer, Transitions(*(column[start:stop] for column in transitions)))
        learner.fit(0.9)
    assert critic_only_flags == ([False] + [True] * config.actor_critic.greedy_critic_steps) * 7


def test_contrastive_loss_penalizes_only_close_latents_of_different_observations():
    assert compute_contrastive_loss(torch.zeros(3, 4), torch.tensor([0, 0, 1])).tolist() == [1, 0, 1]
    assert compute_contrastive_loss(torch.tensor([[0.0], [0.5]]), torch.arange(2)).tolist() == [0.75, 0.75]
    assert compute_contrastive_loss(torch.tensor([[0.0], [2.0]]), torch.arange(2)).tolist() == [0, 0]
