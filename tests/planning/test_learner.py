import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    CORRIDOR_VALUES,
    SCALAR_SPACE,
    add_transitions,
    compute_action_values,
    convert_to_vectors,
    copy_state_dict,
    fit_planner,
    make_corridor_transitions,
    make_learner,
    matches_state_dict,
)

from xlvin.planning.config import LearnerConfig
from xlvin.planning.data.buffer import Transitions
from xlvin.planning.training.actor_critic import ActorCriticTrainer

CORRIDOR = convert_to_vectors(make_corridor_transitions())
SHORT_FIT = LearnerConfig(gradient_steps=4)


@pytest.mark.parametrize(("executor", "is_accurate"), [("pretrained", True), ("none", True), ("random", False)])
def test_fit_finds_optimal_values_unless_executor_is_random(executor, is_accurate):
    planner, _ = fit_planner(SCALAR_SPACE, CORRIDOR, executor=executor, hidden_size=32, memory=False)
    values = compute_action_values(planner, CORRIDOR.observations[:8])
    if is_accurate:
        np.testing.assert_allclose(values[:, 1], CORRIDOR_VALUES, atol=0.1)
        assert (values[:, 1] > values[:, 0]).all()
    else:
        assert np.abs(values[:, 1] - CORRIDOR_VALUES).max() > 0.3


@pytest.mark.parametrize(("scale", "offset", "reward_scale"), [(1024, 4096, 2**-10), (2**-10, -1, 1024)])
def test_fit_is_invariant_to_observation_and_reward_units(scale, offset, reward_scale):
    def fit_action_values(transitions):
        torch.manual_seed(0)
        planner, _ = fit_planner(SCALAR_SPACE, transitions, SHORT_FIT, hidden_size=16)
        return compute_action_values(planner, transitions.observations[:8])

    rescaled = convert_to_vectors(make_corridor_transitions(), scale, offset)
    values = fit_action_values(rescaled._replace(rewards=reward_scale * rescaled.rewards))
    np.testing.assert_allclose(values / reward_scale, fit_action_values(CORRIDOR), atol=2e-3)


def test_learned_latent_separates_observations_and_gives_optimal_policy():
    transitions, config = make_corridor_transitions(), LearnerConfig(gradient_steps=100)
    planner, metrics = fit_planner(
        spaces.Discrete(9), transitions, config, latent="learned", hidden_size=32, memory=False
    )
    assert torch.pdist(planner.encoder(torch.arange(8))).min() > 2
    assert metrics["contrastive_loss"] < 0.02
    assert compute_action_values(planner, np.arange(8)).argmax(1).tolist() == [1] * 8


def test_fit_calibrates_logit_gap_and_leaves_executor_frozen():
    transitions = CORRIDOR._replace(observations=0 * CORRIDOR.observations)
    learner = make_learner(SCALAR_SPACE, transitions, SHORT_FIT, hidden_size=16)
    planner, executor_state = learner.planner, copy_state_dict(learner.planner.executor)
    assert not learner.has_fitted
    learner.fit(0.9)
    assert learner.has_fitted
    assert matches_state_dict(planner.executor, executor_state)
    advantages = planner.decoder.compute_advantages(planner.plan(torch.zeros(1, 1)))
    assert float(advantages.max() - advantages.min()) == pytest.approx(SHORT_FIT.logit_gap, rel=1e-2)


def test_fit_is_due_after_interval_of_new_transitions():
    learner = make_learner(SCALAR_SPACE, CORRIDOR, SHORT_FIT, hidden_size=16, memory=False)
    learner.fit(0.9)
    add_transitions(learner.buffer, Transitions(*(column[:19] for column in CORRIDOR)))
    assert not learner.is_fit_due()
    assert not learner.is_fit_due(is_final=True)
    assert learner.is_fit_due(fit_interval=19)
    add_transitions(learner.buffer, Transitions(*(column[:1] for column in CORRIDOR)))
    assert learner.is_fit_due()


@pytest.mark.parametrize("has_previous_fit", [False, True])
@pytest.mark.parametrize("method_name", ["_run_gradient_step", "_solve_landmark_graph"])
def test_interrupted_fit_restores_planner(monkeypatch, method_name, has_previous_fit):
    learner = make_learner(SCALAR_SPACE, CORRIDOR, SHORT_FIT, hidden_size=16)
    planner, original_method = learner.planner, getattr(ActorCriticTrainer, method_name)
    if has_previous_fit:
        learner.fit(0.9)
        add_transitions(learner.buffer, convert_to_vectors(make_corridor_transitions(), offset=3))
    expected_state, expected_trace_decay = copy_state_dict(planner), planner.search.trace_decay
    expected_requires_grad = [parameter.requires_grad for parameter in planner.parameters()]
    interrupted_trainer = learner.trainer

    def run_then_interrupt(*args):
        original_method(*args)
        assert not matches_state_dict(planner, expected_state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ActorCriticTrainer, method_name, run_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            learner.fit(0.9)
    assert matches_state_dict(planner, expected_state)
    assert planner.search.trace_decay == expected_trace_decay
    assert [parameter.requires_grad for parameter in planner.parameters()] == expected_requires_grad
    assert learner.new_transition_count == 320
    assert learner.trainer is not interrupted_trainer  # its online networks hold the discarded updates
    learner.fit(0.9)
    assert learner.new_transition_count == 0


def test_trainer_is_recreated_after_load():
    learner = make_learner(SCALAR_SPACE, CORRIDOR, hidden_size=16)
    trainer = learner.trainer
    assert learner.trainer is trainer
    learner.planner.load_state_dict(learner.planner.state_dict())
    assert learner.trainer is not trainer
