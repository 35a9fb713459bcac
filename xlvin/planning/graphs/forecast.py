"""Predict the distribution of the next states with *particles*: rollouts with different members and noise."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xlvin.planning.models.world_model import MEMBER_COUNT, WorldModel

PARTICLE_COUNT = 4 * MEMBER_COUNT
NOISE_GAIN = 1.3  # from the model's scale, a mean absolute error, to a standard deviation


class Forecast(NamedTuple):
    """H steps of Q particles from each of N states."""

    states: Tensor  # [H, Q, N, D], after each step
    actions: Tensor  # [H, Q, N, F]
    rewards: Tensor  # [H, Q, N]
    reach_probabilities: Tensor  # [H, Q, N], that the episode has not terminated before each step


@torch.no_grad()
def run_forecast(
    model: WorldModel, states: Tensor, select_actions: Callable[[int, Tensor], Tensor], horizon: int
) -> Forecast:
    """Return the forecast from `states`, [N, D]. It is deterministic, and may leave the observed range of states.

    :param select_actions: Maps the step's index and the particles' states, [Q * N, D], to action features, [Q * N, F].
        Row q * N + n is particle q of state n.
    :param horizon: H.
    """
    state_count = len(states)
    noises = torch.from_numpy(_make_noise(horizon, model.predicted_size)).to(states)
    particles, steps, visited = states.repeat(PARTICLE_COUNT, 1), [], []
    for step, noise in enumerate(noises):
        actions = select_actions(step, particles)
        steps.append(model.predict_dynamics(particles, actions, splits_rows=True, is_bounded=False))
        particles = model.sample_next_states(steps[-1], noise.repeat_interleave(state_count, 0))
        visited.append(particles)
    shape = (horizon, PARTICLE_COUNT, state_count)
    rewards, continuations = (outputs.view(shape) for outputs in model.predict_outcomes(steps))
    reach_probabilities = torch.cat([torch.ones_like(continuations[:1]), continuations[:-1]]).cumprod(0)
    actions = torch.stack([step.actions for step in steps]).view(*shape, -1)
    return Forecast(torch.stack(visited).view(*shape, -1), actions, rewards, reach_probabilities)


@cache
def _make_noise(horizon: int, size: int) -> np.ndarray:
    """Return fixed noise, [H, Q, size]. Adjacent particles have opposite signs, and each step's variance is exact."""
    noise = np.random.default_rng(0).normal(size=(horizon, PARTICLE_COUNT // 2, 1, size))
    noise *= NOISE_GAIN / np.sqrt(np.square(noise).mean(1, keepdims=True))
    return np.concatenate([noise, -noise], 2).reshape(horizon, PARTICLE_COUNT, size)
