"""A particle filter that infers the states of stored transitions from their actions and rewards alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.models.world_model import WorldModel


@dataclass(frozen=True)
class ParticleFilterConfig:
    """The hyperparameters of `run_particle_filter`."""

    sequence_count: int = 24
    sequence_length: int = 100  # env steps
    reward_noise_scale: float = 0.2  # of the Laplace likelihood of a reward, in standard deviations of the rewards
    process_noise_std: float = 0.3  # in units of the model's `change_scale`; it keeps resampled particles distinct


def run_particle_filter(
    model: WorldModel, initial_particles: Tensor, training_data: TrainingData, config: ParticleFilterConfig
) -> tuple[np.ndarray, Tensor]:
    """Filter random sequences of stored transitions.

    :param model: A world model whose rewards are not constant.
    :param initial_particles: The particles at the start of each sequence and episode, [P, D].
    :param training_data: The stored transitions.
    :param config: The hyperparameters.
    :return: The indices of N transitions, and a sample from the posterior over each one's next state, [N, D].
    """
    rng, particle_count = training_data.rng, len(initial_particles)
    indices, is_linked = training_data.sample_sequences(config.sequence_count, config.sequence_length)
    particles = initial_particles.expand(config.sequence_count, -1, -1)
    sampled_states = []
    for step_indices, continues in zip(indices, is_linked, strict=True):
        noise = training_data.to_tensor(rng.normal(size=particles.shape))
        particles = particles + config.process_noise_std * model.change_scale * noise
        actions = training_data.get_column("actions", step_indices).repeat_interleave(particle_count, 0)
        prediction = model.predict(particles.flatten(0, 1), actions)
        rewards = training_data.get_column("rewards", step_indices)
        errors = (prediction.rewards.view(-1, particle_count) - rewards[:, None]).abs()
        weights = (-errors / (config.reward_noise_scale * model.reward_scales.max())).softmax(1)
        quantiles = training_data.to_tensor(rng.random(weights.shape))
        resampled_indices = torch.searchsorted(weights.cumsum(1)[:, :-1].contiguous(), quantiles)
        particles = prediction.next_states.view_as(particles).take_along_dim(resampled_indices[..., None], 1)
        sampled_states.append(particles[:, 0].clone())
        particles = particles.where(training_data.to_tensor(continues).bool()[:, None, None], initial_particles)
    return indices.ravel(), torch.cat(sampled_states)
