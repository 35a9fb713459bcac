"""Rollouts in a known model of a scalar state, compared with references on Python floats."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from xlvin.planning.config import ActorCriticConfig
from xlvin.planning.data.actions import make_action_codec
from xlvin.planning.executors import make_executor
from xlvin.planning.models.world_model import Dynamics
from xlvin.planning.training.rollouts import run_actor_rollouts, run_lookahead_rollouts, sample_rollout_steps

GAMMA = 0.9
CONFIG = ActorCriticConfig(random_start_fraction=0, epsilon=0)
START_STATES = [-1.3, 0.4, 2.1, 0.9]
CANDIDATES = [-0.5, 0.25]
TRACE_DECAYS = st.floats(0.1, 0.85)
ACCURATE_EXECUTORS = pytest.mark.parametrize("executor_name", ["pretrained", "exact"])
get_executor = cache(make_executor)


def compute_reward(next_state, action):
    return action - next_state**2


def compute_continuation(next_state):
    return 1 / (1 + 0.1 * next_state**2)


def estimate_action_value(state, action):
    return 1 + state * action - 0.5 * state


def estimate_state_value(state):
    return 1 - 0.5 * state


class KnownModel:
    """The action is added to the state."""

    gamma, pessimism, predicted_size = GAMMA, 0, 1

    def __init__(self, noise_scale=0.0):
        self.noise_scale = noise_scale

    def predict_dynamics(self, states, actions, splits_rows=False):
        return Dynamics(states + actions, None, None, actions)

    def sample_next_states(self, dynamics, noise):
        return dynamics.next_states + self.noise_scale * noise

    def predict_outcomes(self, steps):
        next_states = torch.cat([step.next_states for step in steps])
        actions = torch.cat([step.actions for step in steps])
        return compute_reward(next_states, actions), compute_continuation(next_states)


def make_search(executor_name, trace_decay):
    """Return a stub of `ModelSearch` with the known model and critic. The rollout helpers use its `trace_decay`."""
    candidates = torch.tensor(CANDIDATES).view(1, -1, 1)
    return SimpleNamespace(
        executor=get_executor(executor_name),
        trace_decay=trace_decay,
        world_model=KnownModel(),
        critic=SimpleNamespace(forward=estimate_action_value),
        candidates=SimpleNamespace(
            count=len(CANDIDATES),
            forward=lambda states: candidates.expand(len(states), -1, -1),
            restrict=lambda _, actions: actions,
        ),
        estimate_values=estimate_state_value,
    )


def roll_out_policy(search, policy, config=CONFIG, start_states=START_STATES):
    codec = make_action_codec(spaces.Box(-1, 1, (1,)))
    actor = SimpleNamespace(
        restrict=lambda _, actions: actions, codec=codec, sample_actions=lambda states, *_: policy(states)
    )
    config = replace(config, actor_trace_decay=search.trace_decay)
    return run_actor_rollouts(search, actor, torch.tensor(start_states).unsqueeze(1), config, np.random.default_rng(0))


def roll_out_lookahead(search, config=CONFIG, start_states=START_STATES):
    config = replace(config, pool_trace_decay=search.trace_decay)
    return run_lookahead_rollouts(search, torch.tensor(start_states).unsqueeze(1), config, np.random.default_rng(0))


def compute_lambda_return(state, action, gain, trace_decay, step_count):
    """Return the lambda-return of `action` in `state`, followed by the policy `gain * state`."""
    next_state = state + action
    next_value = estimate_action_value(next_state, gain * next_state)
    if step_count > 1:
        next_return = compute_lambda_return(next_state, gain * next_state, gain, trace_decay, step_count - 1)
        next_value = (1 - trace_decay) * next_value + trace_decay * next_return
    return compute_reward(next_state, action) + GAMMA * compute_continuation(next_state) * next_value


def compute_objective(state, gain, trace_decay, step_count):
    """Return the actor's objective: the lambda-return that starts with the critic's estimate, normalized."""
    lambda_return = compute_lambda_return(state, gain * state, gain, trace_decay, step_count)
    blended_return = (1 - trace_decay) * estimate_action_value(state, gain * state) + trace_decay * lambda_return
    return blended_return / sum(trace_decay**step for step in range(step_count + 1))


def compute_lookahead_targets(trajectory, trace_decay, epsilon):
    """Return the targets of all candidates along the states of `trajectory`, [step count, candidate count]."""
    targets, correction, next_state = [], 0, None
    for state in reversed(trajectory):
        action_values = [
            compute_reward(state + action, action)
            + GAMMA * compute_continuation(state + action) * estimate_state_value(state + action)
            for action in CANDIDATES
        ]
        if next_state is not None:
            correction *= trace_decay * GAMMA * compute_continuation(next_state)
        targets.insert(0, [value + correction for value in action_values])
        state_value = (1 - epsilon) * max(action_values) + epsilon * sum(action_values) / len(action_values)
        correction, next_state = state_value + correction - estimate_state_value(state), state
    return targets


def compute_actor_target_error(executor_name, trace_decay, gain):
    rollouts = roll_out_policy(make_search(executor_name, trace_decay), lambda states: gain * states)
    step_count = len(rollouts.states) // len(START_STATES)
    states = np.outer((1 + gain) ** np.arange(step_count), START_STATES)
    np.testing.assert_allclose(rollouts.states.view(states.shape), states, atol=1e-4)
    np.testing.assert_allclose(rollouts.actions.view(states.shape), gain * states, atol=1e-4)
    expected = [compute_lambda_return(x, gain * x, gain, trace_decay, step_count - i) for i, x in enumerate(states)]
    return np.abs(rollouts.targets.view(states.shape).numpy() - expected).max()


def compute_lookahead_target_error(executor_name, trace_decay, epsilon):
    rollouts = roll_out_lookahead(make_search(executor_name, trace_decay), replace(CONFIG, epsilon=epsilon))
    shape = (-1, len(START_STATES), len(CANDIDATES))
    trajectories = rollouts.states.view(shape)[..., 0].T.tolist()
    expected = [compute_lookahead_targets(trajectory, trace_decay, epsilon) for trajectory in trajectories]
    return np.abs(rollouts.targets.view(shape).transpose(0, 1).numpy() - expected).max()


@ACCURATE_EXECUTORS
@settings(max_examples=20)
@given(TRACE_DECAYS, st.floats(-1, 0.1))
def test_actor_targets_are_lambda_returns(executor_name, trace_decay, gain):
    assert compute_actor_target_error(executor_name, trace_decay, gain) < 1e-3


@ACCURATE_EXECUTORS
@settings(max_examples=20)
@given(TRACE_DECAYS, st.floats(0, 1))
def test_lookahead_targets_match_reference(executor_name, trace_decay, epsilon):
    assert compute_lookahead_target_error(executor_name, trace_decay, epsilon) < 1e-3


def test_random_executor_gives_wrong_targets():
    assert compute_actor_target_error("random", trace_decay=0.5, gain=-0.5) > 1
    assert compute_lookahead_target_error("random", trace_decay=0.5, epsilon=0) > 1


@ACCURATE_EXECUTORS
@settings(max_examples=20)
@given(TRACE_DECAYS, st.floats(-1, 0.1))
def test_actor_gradient_matches_finite_difference_of_lambda_return(executor_name, trace_decay, gain):
    parameter, states = torch.tensor(gain, requires_grad=True), np.array(START_STATES)
    rollouts = roll_out_policy(make_search(executor_name, trace_decay), lambda states: parameter * states)
    step_count = len(rollouts.states) // len(states)
    lower, expected, upper = (compute_objective(states, gain + x, trace_decay, step_count) for x in (-1e-6, 0, 1e-6))
    np.testing.assert_allclose(rollouts.returns.detach()[:, 0], expected, atol=1e-3)
    (gradient,) = torch.autograd.grad(rollouts.returns.sum(), parameter)
    assert float(gradient) == pytest.approx((upper - lower).sum() / 2e-6, rel=1e-3, abs=1e-3)
    assert [name for name, tensor in rollouts._asdict().items() if tensor.requires_grad] == ["returns"]


@ACCURATE_EXECUTORS
@pytest.mark.parametrize(("trace_decay", "step_count"), [(0.1, 2), (0.75, 3), (0.85, 5)])
def test_actor_objective_counts_each_reward_once(executor_name, trace_decay, step_count):
    # The reward equals the action, in the model and in the critic. Their weights at step t must sum to the trace.
    search = make_search(executor_name, trace_decay)
    search.critic.forward = lambda states, actions: actions
    search.world_model.predict_outcomes = lambda steps: (
        torch.cat([step.actions for step in steps]),
        torch.ones(2 * len(steps), 1),
    )
    actions = torch.linspace(0.2, 1, step_count + 1).requires_grad_()
    action_iterator = iter(actions.view(-1, 1, 1).expand(-1, 2, 1))
    rollouts = roll_out_policy(search, lambda _: next(action_iterator), start_states=[0.0] * 2)
    steps = np.arange(step_count + 1)
    expected = (GAMMA * trace_decay) ** steps / (trace_decay**steps).sum()
    np.testing.assert_allclose(torch.autograd.grad(rollouts.returns[0], actions)[0], expected, atol=1e-4)


def test_weights_are_discounted_reach_probabilities():
    search = make_search("exact", 0.5)
    rollouts = roll_out_policy(search, torch.ones_like, start_states=[1.0] * 2)
    assert rollouts.weights[::2, 0].tolist() == pytest.approx([1, GAMMA / 1.4])
    rollouts = roll_out_lookahead(search, start_states=[2.5] * 2)  # the best candidate leads to state 2
    assert rollouts.weights[:, 0].tolist() == pytest.approx([1] * 4 + [GAMMA / 1.4] * 4)


def test_only_first_action_of_random_starts_is_random():
    config = replace(CONFIG, random_start_fraction=0.2, rollout_transitions=20)
    rollouts = roll_out_policy(make_search("exact", 0.5), torch.zeros_like, config, start_states=[0.0] * 50)
    assert (rollouts.actions.view(2, 10) != 0).tolist() == [[False] * 8 + [True] * 2, [False] * 10]


def test_lookahead_follows_best_candidate():
    rollouts = roll_out_lookahead(make_search("exact", 0.75), start_states=[-2.0, 2.0])
    assert rollouts.states.view(3, 2, 2)[..., 0].T.tolist() == [[-2, -1.75, -1.5], [2, 1.5, 1]]


def test_model_noise_cancels_in_differences_between_candidates():
    search = make_search("exact", 0.75)
    expected = roll_out_lookahead(search).targets.view(3, 4, 2)[0]
    search.world_model = KnownModel(noise_scale=1.0)
    targets = roll_out_lookahead(search).targets.view(3, 4, 2)[0]
    assert not torch.allclose(targets, expected, atol=0.01)
    torch.testing.assert_close(targets.diff(), expected.diff())


def test_sampled_lookahead_steps_keep_candidates_together_and_follow_weights():
    rollouts = roll_out_lookahead(make_search("exact", 0.5), start_states=[2.5] * 2)
    sample = sample_rollout_steps(rollouts, len(CANDIDATES), 8000, np.random.default_rng(0))
    assert (sample.actions.view(-1, 2) == torch.tensor(CANDIDATES)).all()
    is_first_step = sample.states.view(-1, 2) == 2.5
    assert torch.equal(sample.targets.view(-1, 2), torch.where(is_first_step, *rollouts.targets.view(2, 4)[:, :2]))
    assert float(is_first_step.float().mean()) == pytest.approx(1 / (1 + GAMMA / 1.4), abs=0.02)
