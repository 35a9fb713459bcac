"""Gather real transitions on which to evaluate a world model, from the planner's buffer or from an env."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from xlvin.agents.collection import get_observation_normalizer, get_observation_transform
from xlvin.agents.inference import get_acting_module
from xlvin.env_factory import check_env_compatibility
from xlvin.evaluation.action_masks import read_action_masks, uses_action_masks
from xlvin.inspection.decisions import PolicyState, append_history, predict_decision
from xlvin.planning.data.buffer import NO_INDEX, check_finite
from xlvin.planning.data.training_data import CHUNK_SIZE_FLOATS, TrainingData

EVALUATION_TRANSITION_COUNT = 1000


class EncodedTransitions(NamedTuple):
    """`N` real transitions, with their observations encoded as planner states of size `D`.

    :param states: Shape `[N, D]`.
    :param actions: Shape `[N, ...]`.
    :param rewards: Shape `[N]`.
    :param next_states: Shape `[N, D]`.
    :param terminated: Shape `[N]`.
    :param next_indices: The index of the next transition in the same episode, or `NO_INDEX` if none. Shape `[N]`.
    """

    states: Tensor
    actions: np.ndarray
    rewards: Tensor
    next_states: Tensor
    terminated: np.ndarray
    next_indices: np.ndarray


def read_stored_observations(model: BaseAlgorithm, column: str, indices: np.ndarray) -> Tensor:
    """Read observations from the planner's transition buffer, as input for its encoder, with their histories.

    :param model: An SB3 algorithm with an xlvin policy.
    :param column: `"observations"`, or `"successors"` for the next observations.
    :param indices: Indices into the buffer, shape `[N]`.
    :return: Shape `[N, ...]`, with the dtype and device of the encoder's input.
    """
    planner = get_acting_module(model).planner
    training_data = TrainingData(
        buffer=planner.transitions,
        transform_observations=get_observation_transform(model),
        actions=planner.actions,
        reference_tensor=planner.decoder.scale,
        observation_dtype=planner.observation_dtype,
        history_length=planner.settings.history_length,
        # `get_column` does not read the other fields.
        row_float_count=0,
        rng=np.random.default_rng(0),
        gamma=0.0,
        gradient_steps=0,
        learning_rate=0.0,
        transition_count=0,
    )
    return training_data.get_column(column, indices)


def encode_stored_transitions(model: BaseAlgorithm, indices: np.ndarray | None = None) -> EncodedTransitions:
    """Encode transitions from the planner's buffer, which are training data of the world model.

    :param model: An SB3 algorithm with an xlvin policy.
    :param indices: Consecutive indices into the buffer. The default is the latest `EVALUATION_TRANSITION_COUNT`.
    :return: The transitions, oldest first.
    """
    planner = get_acting_module(model).planner
    buffer = planner.transitions
    if indices is None:
        indices = np.arange(len(buffer))[-EVALUATION_TRANSITION_COUNT:]
    element_count = len(indices) * read_stored_observations(model, "observations", indices[:1]).numel()
    chunks = np.array_split(indices, 1 + element_count // CHUNK_SIZE_FLOATS)  # limits the encoder's memory use
    states, next_states = (
        torch.cat([planner.encoder(read_stored_observations(model, column, chunk)) for chunk in chunks])
        for column in ("observations", "successors")
    )
    next_buffer_indices = buffer.get_next_indices(indices)  # the next transition in the same episode, or NO_INDEX
    has_next = (next_buffer_indices != NO_INDEX) & (next_buffer_indices <= indices[-1])
    return EncodedTransitions(
        states=states,
        actions=buffer.get_column("actions", indices),
        rewards=torch.as_tensor(buffer.get_column("rewards", indices)).to(planner.decoder.scale),
        next_states=next_states,
        terminated=buffer.get_column("terminated", indices),
        next_indices=np.where(has_next, next_buffer_indices - indices[0], NO_INDEX),
    )


def collect_transitions(model: BaseAlgorithm, env: gym.Env, seed: int) -> EncodedTransitions:
    """Run the deterministic policy for `EVALUATION_TRANSITION_COUNT` steps, and encode the transitions.

    :param model: An SB3 algorithm with an xlvin policy.
    :param env: The env to reset and step. The model's `VecNormalize`, if any, is applied to its observations.
        Its action masks, if any, are passed to the model.
    :param seed: Episode `i` is reset with `seed + i`.
    :return: The transitions, oldest first.
    :raises InputError: If the env's spaces differ from the model's, or an observation or a reward is not finite.
    """
    check_env_compatibility(model, env)
    planner = get_acting_module(model).planner
    normalizer = get_observation_normalizer(model)
    uses_masks = uses_action_masks(model, env)
    transitions: list[tuple[Any, ...]] = []

    def normalize_and_encode(raw_observation: Any, policy_state: PolicyState = None) -> tuple[Any, Tensor]:
        observation = raw_observation if normalizer is None else normalizer.normalize_obs(raw_observation)
        encoder_input = planner.concatenate_observations(model.policy.obs_to_tensor(observation)[0])
        check_finite("an observation", encoder_input.cpu().numpy(), len(transitions) + 1)
        return observation, planner.encoder(append_history(planner, encoder_input, policy_state))[0]

    observation, state = normalize_and_encode(env.reset(seed=seed)[0])
    policy_state: PolicyState = None
    for step_count in range(1, EVALUATION_TRANSITION_COUNT + 1):
        decision = predict_decision(model, observation, policy_state, read_action_masks(env) if uses_masks else None)
        action, policy_state = decision.action, decision.next_state
        raw_observation, reward, terminated, truncated, _ = env.step(action.copy()[()])  # a scalar if it is 0-d
        check_finite("a reward", np.array([float(reward)]), step_count)
        observation, next_state = normalize_and_encode(raw_observation, policy_state)
        is_done = terminated or truncated
        next_index = NO_INDEX if is_done or step_count == EVALUATION_TRANSITION_COUNT else step_count
        transitions.append((state, action, float(reward), next_state, bool(terminated), next_index))
        state = next_state
        if is_done:
            seed += 1
            policy_state = None
            observation, state = normalize_and_encode(env.reset(seed=seed)[0])
    states, actions, rewards, next_states, terminations, next_indices = zip(*transitions, strict=True)
    return EncodedTransitions(
        states=torch.stack(states),
        actions=np.array(actions),
        rewards=torch.tensor(rewards).to(planner.decoder.scale),
        next_states=torch.stack(next_states),
        terminated=np.array(terminations),
        next_indices=np.array(next_indices),
    )
