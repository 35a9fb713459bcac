"""Measure a world model's open-loop rollout error: each step takes the real action and the model's predicted state."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from xlvin.inspection.transitions import EncodedTransitions
from xlvin.planning.data.actions import DiscreteActionCodec
from xlvin.planning.data.buffer import NO_INDEX
from xlvin.planning.data.history import compute_current_size
from xlvin.planning.data.rewards import find_sentinel_penalties
from xlvin.planning.models.world_model import WorldModel
from xlvin.planning.planner import Planner

UNKNOWN_STATE = -1  # a tabular model's prediction for a state-action pair with no recorded next state

# From states [N, D] and actions [N, ...] to predicted next states [N, D] and rewards [N].
TransitionFunction = Callable[[Tensor, np.ndarray], tuple[Tensor, Tensor]]
# From predicted states [N, D] and real states [N, D] to a scalar error.
StateMetric = Callable[[Tensor, Tensor], Tensor]


class DepthMetrics(NamedTuple):
    """The world model's prediction errors after a given number of rollout steps, with those of trivial baselines.

    :param depth: The number of env steps that were predicted.
    :param rollout_count: The number of rollouts that reach this depth without terminating.
    :param state_error: The error of the predicted state, in `ModelErrors.unit`.
    :param baseline_state_error: The same error for the prediction that the state stays at its initial value.
    :param reward_error: The root mean square error of the predicted reward at this depth, in the env's reward units.
        It includes the rollouts that terminate at this depth.
    :param baseline_reward_error: The same error for always predicting the mean reward.
    """

    depth: int
    rollout_count: int
    state_error: float
    baseline_state_error: float
    reward_error: float
    baseline_reward_error: float


class ModelErrors(NamedTuple):
    """A world model's open-loop rollout errors.

    :param source: Describes the real transitions on which the errors were measured.
    :param unit: Describes the unit of the state errors.
    :param by_depth: The errors at each rollout depth, starting at 1.
    """

    source: str
    unit: str
    by_depth: list[DepthMetrics]


def compute_rollout_errors(
    planner: Planner,
    transitions: EncodedTransitions,
    transition_function: TransitionFunction,
    source: str,
    max_depth: int,
) -> ModelErrors:
    """Start a rollout at every transition, and compare its predictions with the rest of the real episode.

    Terminal states are excluded from the state error, because the world model is not trained to predict them.
    Sentinel penalties are excluded from the reward error, because it predicts them scaled down.

    :param planner: Determines the metric of the state error.
    :param transitions: The real transitions.
    :param transition_function: The world model.
    :param source: Describes `transitions`, for the result.
    :param max_depth: The maximum rollout length, in env steps.
    :return: The errors at each depth that some rollout reaches without terminating.
    """
    unit, state_metric = _select_state_metric(planner, transitions)
    start_indices = indices = np.arange(len(transitions.states))  # each rollout's first and current transition
    predicted_states = transitions.states
    is_ordinary = ~find_sentinel_penalties(transitions.rewards.cpu().numpy())
    mean_reward = transitions.rewards[torch.from_numpy(is_ordinary)].mean()
    metrics_by_depth = []
    for depth in range(1, max_depth + 1):
        is_nonterminal = ~transitions.terminated[indices]
        if not is_nonterminal.any():
            break
        actions = transitions.actions[indices.tolist()]
        predicted_states, predicted_rewards = transition_function(predicted_states, actions)
        real_states = transitions.next_states[indices[is_nonterminal].tolist()]
        is_scored = torch.from_numpy(is_ordinary[indices])
        real_rewards = transitions.rewards[indices.tolist()][is_scored]
        initial_states = transitions.states[start_indices[is_nonterminal]]
        metrics_by_depth.append(
            DepthMetrics(
                depth=depth,
                rollout_count=int(is_nonterminal.sum()),
                state_error=float(state_metric(predicted_states[is_nonterminal], real_states)),
                baseline_state_error=float(state_metric(initial_states, real_states)),
                reward_error=float(_compute_rms(predicted_rewards[is_scored] - real_rewards)),
                baseline_reward_error=float(_compute_rms(mean_reward - real_rewards)),
            )
        )
        has_next = transitions.next_indices[indices] != NO_INDEX  # NO_INDEX marks an episode's last recorded transition
        start_indices = start_indices[has_next]
        indices = transitions.next_indices[indices[has_next]]
        predicted_states = predicted_states[has_next]
    return ModelErrors(source, unit, metrics_by_depth)


def make_neural_transition_function(planner: Planner, world_model: WorldModel) -> TransitionFunction:
    """Return the one-step prediction function of `world_model`. `planner` provides the action encoding."""

    def predict_transition(states: Tensor, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        prediction = world_model.predict(states, torch.as_tensor(planner.actions.encode(actions)).to(states))
        return prediction.next_states, prediction.rewards

    return predict_transition


def make_tabular_transition_function(planner: Planner, transitions: EncodedTransitions) -> TransitionFunction:
    """Build the one-step prediction function of a count-based tabular model.

    :param planner: A planner with discrete actions.
    :param transitions: The transitions to count. Each state is an integer id, so `D` is 1.
    :return: A function that predicts each state-action pair's most frequent next state and its mean reward. For an
        unseen pair, it predicts `UNKNOWN_STATE` and the mean reward of all transitions.
    """

    def make_state_action_pairs(states: Tensor, actions: np.ndarray) -> list[tuple[int, int]]:
        action_indices = cast(DiscreteActionCodec, planner.actions).to_indices(actions)
        return list(zip(states[:, 0].long().tolist(), action_indices.tolist(), strict=True))

    next_state_counts = defaultdict[tuple[int, int], Counter[int]](Counter)
    observed_rewards = defaultdict(list)
    for pair, next_state, reward, terminated in zip(
        make_state_action_pairs(transitions.states, transitions.actions),
        transitions.next_states[:, 0].long().tolist(),
        transitions.rewards.tolist(),
        transitions.terminated,
        strict=True,
    ):
        if not terminated:
            next_state_counts[pair][next_state] += 1
        observed_rewards[pair].append(reward)
    most_frequent_states = {pair: counts.most_common(1)[0][0] for pair, counts in next_state_counts.items()}
    mean_rewards = {pair: float(np.mean(rewards)) for pair, rewards in observed_rewards.items()}
    overall_mean_reward = float(transitions.rewards.mean())

    def predict_transition(states: Tensor, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        pairs = make_state_action_pairs(states, actions)
        next_states = states.new_tensor([[most_frequent_states.get(pair, UNKNOWN_STATE)] for pair in pairs])
        rewards = transitions.rewards.new_tensor([mean_rewards.get(pair, overall_mean_reward) for pair in pairs])
        return next_states, rewards

    return predict_transition


def _select_state_metric(planner: Planner, transitions: EncodedTransitions) -> tuple[str, StateMetric]:
    """Return the unit and the function of the state error that suits the planner's state representation."""
    if not transitions.states.is_floating_point():  # the states of a tabular model are integer ids
        return "fraction of mispredicted states", lambda predicted, real: (predicted != real).float().mean()
    # The history that follows these features is copied and not predicted, so it would dilute the error.
    size = compute_current_size(transitions.states.shape[1], planner.settings.history_length, planner.actions.size)
    states, next_states = transitions.states[:, :size], transitions.next_states[:, :size]
    if planner.settings.latent == "observation":
        # The encoder standardizes each feature and maps a constant one to 0, which would dilute the error.
        is_nonzero = torch.cat([states, next_states]).ne(0).any(0)
        is_varying = is_nonzero if is_nonzero.any() else slice(None)
        return (
            "standard deviations of the observation",
            lambda predicted, real: _compute_rms((predicted - real)[:, :size][:, is_varying]),
        )
    latent_std = _compute_rms(states - states.mean(0)) or 1.0
    return (
        "standard deviations of the latent",
        lambda predicted, real: _compute_rms((predicted - real)[:, :size]) / latent_std,
    )


def _compute_rms(errors: Tensor) -> Tensor:
    return errors.square().mean().sqrt()
