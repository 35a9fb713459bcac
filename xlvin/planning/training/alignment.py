"""Train an encoder for a frozen world model: reasoning-modulated representations (Veličković, Bošnjak et al., 2022).

No observation is paired with a state. The encoder minimizes the frozen model's prediction error on stored transitions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F

from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.encoders.aligner import HEAD_COUNT, Aligner
from xlvin.planning.encoders.vectors import Encoder
from xlvin.planning.graphs.frozen_search import FrozenSearch
from xlvin.planning.graphs.search import Search
from xlvin.planning.training.losses import compute_contrastive_loss
from xlvin.planning.training.optimization import run_gradient_steps
from xlvin.planning.training.particle_filter import ParticleFilterConfig, run_particle_filter
from xlvin.planning.training.trainer import Losses, Trainer

MAX_STATISTICS_SAMPLE = 4096  # transitions; a feature that is constant in the sample is set to 0


@dataclass(frozen=True)
class AlignmentConfig:
    """The training of an encoder for a frozen world model."""

    learning_rate: float = 3e-3
    sequence_count: int = 16  # per gradient step
    sequence_length: int = 6  # env steps; the effect of one action is often smaller than the encoder's error
    evaluation_sequence_count: int = 256  # on which the heads are compared
    pretraining_batch_size: int = 64
    support_weight: float = 0.3  # of the squared distance from a state to the nearest sample state
    min_relative_std: float = 0.5  # of each state dimension, relative to the sample states; prevents collapse
    # Below this many stored transitions, each fit also trains a random restart and keeps the better result. Early
    # training can map both sides of a symmetry to the same states, which is a local minimum.
    restart_transition_limit: int = 10_000
    particle_filter: ParticleFilterConfig = field(default_factory=ParticleFilterConfig)


class AlignmentTrainer(Trainer):
    """Train only the encoder.

    :param encoder: The planner's encoder, an `Aligner`.
    :param search: The planner's search, with the `world_model` and the `sample_states` of a `FrozenSearch`.
    :param config: The hyperparameters. If None, the defaults apply.
    """

    def __init__(self, encoder: Encoder, search: Search, config: AlignmentConfig | None = None) -> None:
        self.aligner, self.config = cast(Aligner, encoder), config or AlignmentConfig()
        self.world_model = cast(FrozenSearch, search).world_model
        self.sample_states = cast(FrozenSearch, search).sample_states

    def get_fit_interval(self, transition_count: int) -> int:
        return min(max(transition_count // 5, 300), 1000)

    def fit(self, training_data: TrainingData, previous_count: int) -> dict[str, float]:
        self.aligner.update_statistics(training_data.sample_distinct(MAX_STATISTICS_SAMPLE))
        aligners = [self.aligner]
        if self.aligner.is_trained:
            self.aligner.reflect_best_head(training_data.rng)
            if len(training_data.buffer) < self.config.restart_transition_limit:
                aligners.append(self.aligner.make_random_restart(training_data.rng))
        results = [(aligner, self._train_aligner(aligner, training_data)) for aligner in aligners]
        best_aligner, metrics = min(results, key=lambda result: sum(result[1].values()))
        self.aligner.load_state_dict(best_aligner.state_dict())
        return metrics

    def _train_aligner(self, aligner: Aligner, training_data: TrainingData) -> dict[str, float]:
        """Train all heads of `aligner`, select the best one, and return its losses."""
        config, step_count = self.config, training_data.gradient_steps
        if not aligner.is_trained and self.world_model.reward_scales.any():
            pretraining_losses = self._generate_pretraining_losses(aligner, training_data)
            run_gradient_steps(aligner.parameters(), pretraining_losses, step_count // 2 + 1, config.learning_rate)
        losses = self._generate_losses(aligner, training_data)
        run_gradient_steps(aligner.parameters(), losses, step_count, config.learning_rate)
        max_sequence_count = max(training_data.chunk_size // config.sequence_length, config.sequence_count)
        sequence_count = min(config.evaluation_sequence_count, max_sequence_count)
        head_losses = self._compute_head_losses(aligner, training_data, sequence_count)
        aligner.best_head_index.copy_(torch.stack(list(head_losses.values())).sum(0).argmin())
        return {f"{name}_loss": float(loss[aligner.best_head_index]) for name, loss in head_losses.items()}

    def _generate_pretraining_losses(self, aligner: Aligner, training_data: TrainingData) -> Iterator[Losses]:
        """Yield the error of a regression to the states that the particle filter infers without observations.

        Those states are inaccurate, but globally consistent. From random weights, each region of the state space would
        converge to its own reflection.
        """
        config = self.config
        with torch.no_grad():
            indices, next_states = run_particle_filter(
                self.world_model, self.sample_states, training_data, config.particle_filter
            )
        while True:
            rows = training_data.rng.integers(len(indices), size=config.pretraining_batch_size)
            estimates = aligner.encode_with_all_heads(training_data.get_column("successors", indices[rows]))
            yield {"regression": (estimates - next_states[torch.from_numpy(rows)]).abs().mean()}

    def _generate_losses(self, aligner: Aligner, training_data: TrainingData) -> Iterator[Losses]:
        while True:
            head_losses = self._compute_head_losses(aligner, training_data, self.config.sequence_count)
            yield {name: loss.mean() for name, loss in head_losses.items()}

    def _compute_head_losses(self, aligner: Aligner, training_data: TrainingData, sequence_count: int) -> Losses:
        """Return each head's losses, [HEAD_COUNT], on model rollouts along N stored sequences of T steps."""
        config, model = self.config, self.world_model
        indices, is_linked = training_data.sample_sequences(sequence_count, config.sequence_length)  # [T, N]
        first_observations = training_data.get_column("observations", indices[0])
        observations = torch.cat([first_observations, training_data.get_column("successors", indices.ravel())])
        states = aligner.encode_with_all_heads(observations)  # [HEAD_COUNT, (T + 1) * N, D]
        first_states, next_states = states[:, :sequence_count], states[:, sequence_count:]

        predictions, rollout_states = [], first_states.flatten(0, 1)
        for step_indices in indices:
            actions = training_data.get_column("actions", step_indices).repeat(HEAD_COUNT, 1)
            predictions.append(model.predict(rollout_states, actions))
            rollout_states = predictions[-1].next_states
        predicted_states, predicted_rewards, discounts = (  # each [HEAD_COUNT, T * N, ...]
            torch.stack(values).unflatten(1, (HEAD_COUNT, sequence_count)).transpose(0, 1).flatten(1, 2)
            for values in zip(*predictions, strict=True)
        )

        is_same_episode = np.concatenate([np.ones((1, sequence_count)), is_linked[:-1]]).cumprod(0)
        mask = training_data.to_tensor(is_same_episode.ravel())
        continues = 1 - training_data.get_column("terminated", indices.ravel())
        losses = {
            "transition": (predicted_states - next_states).abs().mean(-1) * continues * mask,
            "support": config.support_weight * torch.cdist(states, self.sample_states).amin(-1).square(),
            "spread": (config.min_relative_std * self.sample_states.std(0) - states.std(1)).relu(),
            "contrastive": torch.stack([compute_contrastive_loss(x, first_observations) for x in first_states]),
        }
        if reward_scale := model.reward_scales.max():
            rewards = training_data.get_column("rewards", indices.ravel())
            losses["reward"] = (predicted_rewards - rewards).abs() / reward_scale * mask
        if model.has_terminated:
            probabilities = (discounts / model.gamma.clamp(min=1e-6)).clamp(1e-6, 1 - 1e-6)
            targets = continues.expand_as(probabilities)
            losses["termination"] = F.binary_cross_entropy(probabilities, targets, mask, reduction="none")
        return {name: loss.mean(1) for name, loss in losses.items()}
