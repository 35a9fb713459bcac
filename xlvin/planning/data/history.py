"""The history of an episode, which follows the current observation in the input of a planner with `history_length`.

A history is one row of `history_length` steps, from the latest to the earliest. A step is an observation, the features
of the action that followed it, and a flag. Steps before the episode's start repeat its first observation, and their
action features and flag are 0. Observations and states have the same layout, so the world model shares these functions.
"""

import torch
from torch import Tensor


def make_history_steps(observations: Tensor, actions: Tensor, flags: Tensor) -> Tensor:
    """Return N steps, [N, E + F + 1], from observations [N, ...], action features [N, F] and flags [N, 1]."""
    parts = (observations.reshape(observations.shape[0], -1), actions * flags, flags)
    return torch.cat([part.to(observations.dtype) for part in parts], 1)


def start_history(observations: Tensor, history_length: int, action_size: int) -> Tensor:
    """Return the histories of episodes that start with `observations`, [N, ...]."""
    zeros = observations.new_zeros(observations.shape[0], action_size + 1)
    return make_history_steps(observations, zeros[:, 1:], zeros[:, :1]).repeat(1, history_length)


def advance_history(histories: Tensor, observations: Tensor, actions: Tensor) -> Tensor:
    """Return `histories` with the step of `observations` and `actions` added, and the earliest step removed."""
    step = make_history_steps(observations, actions, torch.ones_like(actions[:, :1]))
    return torch.cat([step, histories[:, : histories.shape[1] - step.shape[1]]], 1)


def compute_current_size(size: int, history_length: int, action_size: int) -> int:
    """Return the size of the current observation or state, given its `size` together with its history."""
    return (size - history_length * (action_size + 1)) // (history_length + 1)
