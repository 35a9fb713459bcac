"""The losses of the encoder, the world model, the critic and the actor on one batch.

The world model learns from stored transitions. The critic learns from them and from model rollouts, and a
differentiable actor maximizes the rollouts' lambda-returns, with gradients through the model. The executor computes
every target.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from xlvin.executor.processor import ExactProcessor
from xlvin.planning.config import ActorCriticConfig
from xlvin.planning.data.sampler import BatchSampler, MultiStepBatch
from xlvin.planning.encoders.vectors import Encoder
from xlvin.planning.graphs.model_search import ActorCriticSearch, ModelSearch
from xlvin.planning.graphs.tree import Level, Tree
from xlvin.planning.models.critic import TYPICAL_VALUE, Critic
from xlvin.planning.models.proposals import Candidates
from xlvin.planning.models.world_model import WorldModel
from xlvin.planning.training.rollouts import (
    Rollouts,
    compute_targets,
    run_actor_rollouts,
    run_lookahead_rollouts,
    sample_rollout_steps,
)
from xlvin.planning.training.trainer import Losses

NO_EXECUTOR_PROCESSOR = ExactProcessor()  # computes the TD targets for `executor="none"`


class Networks(NamedTuple):
    """The networks that `ActorCriticTrainer` trains. There is no world model for `executor="none"`."""

    encoder: Encoder
    critic: Critic
    actor: Candidates
    model: WorldModel | None


@dataclass
class LossFunction:
    """The losses of one fit.

    :param online: The networks that receive the gradients.
    :param encoder: The planner's encoder, which encodes the targets.
    :param search: The planner's search, whose networks compute the targets.
    :param sampler: The source of the batches.
    :param config: The hyperparameters.
    :param gamma: The current discount factor.
    :param value_bounds: The lowest and the highest possible return, to which the targets are clipped.
    :param trains_encoder_on_values: Whether the critic's loss reaches a learned encoder.
    """

    online: Networks
    encoder: Encoder
    search: ActorCriticSearch
    sampler: BatchSampler
    config: ActorCriticConfig
    gamma: float
    value_bounds: tuple[float, float]
    trains_encoder_on_values: bool
    rollout_pool: Rollouts | None = None

    @torch.no_grad()
    def refresh_rollout_pool(self) -> None:
        """Run the long rollouts from which the next gradient steps sample targets for the critic."""
        config, actor, data = self.config, self.online.actor, self.sampler.training_data
        if (search := get_rollout_search(self.encoder, self.search)) is None:
            return
        states = self.encoder(data.get_column("observations", self.sampler.sample_indices()))
        if actor.is_differentiable:
            config = replace(
                config, actor_trace_decay=config.pool_trace_decay, rollout_transitions=config.pool_transitions
            )
            self.rollout_pool = run_actor_rollouts(search, actor, states, config, data.rng)
        else:
            self.rollout_pool = run_lookahead_rollouts(search, states, config, data.rng)

    def compute_losses(self, is_critic_only: bool) -> Losses:
        """Return the losses on a new batch: those of all networks, or only the critic's and the encoder's."""
        online, config, rng = self.online, self.config, self.sampler.training_data.rng
        indices = self.sampler.sample_indices()
        batch = self.sampler.get_multi_step_batch(indices, self._get_return_steps(), self.gamma)
        states = online.encoder.forward(batch.observations)
        examples = [self._make_stored_examples(states, batch)]

        losses: Losses = {}
        rollouts = None
        if self.encoder.learned:
            losses["contrastive"] = compute_contrastive_loss(states, batch.observations).mean()
        if not is_critic_only:
            if online.model is not None:
                transitions = self.sampler.get_batch(indices)
                losses |= online.model.compute_losses(
                    states,
                    self.encoder.forward(transitions.successors),
                    transitions,
                    config.transition_gradient_scale,
                    self.sampler.termination_log_odds_shift,
                )
            if (support := online.actor.support) is not None and support.is_active:
                masks = self.sampler.training_data.get_masks(indices)
                losses["action_support"] = support.compute_loss(states.detach(), batch.actions, masks)
            losses["proposal"], rollouts = self._compute_actor_loss(states.detach())
        if rollouts is None and self.rollout_pool is not None:
            candidate_count = 1 if online.actor.is_differentiable else online.actor.count
            rollouts = sample_rollout_steps(self.rollout_pool, candidate_count, config.batch_size, rng)
        if rollouts is not None:
            examples.append((rollouts.states, rollouts.actions, rollouts.targets, rollouts.weights))

        critic_states, actions, targets, weights = map(torch.cat, zip(*examples, strict=True))
        errors = online.critic.forward(critic_states, actions) - targets.clamp(*self.value_bounds)
        losses["value"] = (weights * (errors / online.critic.reward_scale).square()).mean() / TYPICAL_VALUE
        return losses

    def _get_return_steps(self) -> int:
        """Return n of the n-step returns. Exploratory actions bias them, most of all those of the landmark graph."""
        search = get_rollout_search(self.encoder, self.search)
        has_good_rollouts = search is not None and search.trace_decay >= self.config.poor_model_weight
        return 1 if has_good_rollouts or self.search.exploration_reliability else self.config.return_steps

    def _make_stored_examples(self, states: Tensor, batch: MultiStepBatch) -> tuple[Tensor, ...]:
        """Return the states, actions, TD targets and loss weights with which the critic learns from `batch`."""
        online, rng = self.online, self.sampler.training_data.rng
        with torch.no_grad():
            last_states = self.encoder.forward(batch.last_observations)
            # The online networks select the action and the averaged critic evaluates it, as in double Q-learning.
            last_actions = online.actor.sample_actions(last_states, online.critic, self.config, rng, batch.last_masks)
            edges = Level(batch.discounts.unsqueeze(1), batch.returns.unsqueeze(1), batch.actions.unsqueeze(1))
            tree = Tree([edges], self.search.critic.forward(last_states, last_actions))
            targets = compute_targets(self.search.executor or NO_EXECUTOR_PROCESSOR, tree)
        weights = torch.ones_like(targets)
        weights[: self.sampler.terminal_count] = 0  # they were selected by their outcome, which would bias the critic
        return states if self.trains_encoder_on_values else states.detach(), batch.actions, targets, weights

    def _compute_actor_loss(self, states: Tensor) -> tuple[Tensor, Rollouts | None]:
        """Return the actor's loss from `states`, and the model rollouts that it was computed on, if any."""
        actor, critic, config, rng = self.online.actor, self.search.critic, self.config, self.sampler.training_data.rng
        if not actor.is_differentiable:
            return actor.compute_loss(states[: config.rollout_transitions // 4], critic, config, rng), None
        rollouts = None
        if (search := get_rollout_search(self.encoder, self.search)) is None:
            returns = critic.forward(states, actor.sample_actions(states, critic, config, rng))
        else:
            rollouts = run_actor_rollouts(search, actor, states, config, rng)
            returns = rollouts.returns
        regularizer = actor.compute_loss(states[: len(returns)], critic, config, rng)
        return regularizer - returns.mean() / critic.reward_scale, rollouts


def get_rollout_search(encoder: Encoder, search: ActorCriticSearch) -> ModelSearch | None:
    """Return `search` if its world model is used for rollouts, and otherwise None.

    A learned latent moves during training, and rollouts leave the region that the encoder produces.
    """
    return search if isinstance(search, ModelSearch) and not encoder.learned else None


def compute_contrastive_loss(states: Tensor, observations: Tensor) -> Tensor:
    """Return the hinge term of the TransE loss, [B], which keeps the latents of different observations apart.

    The mean squared distance between two unrelated normalized latents is about 2, and the margin is 1.
    """
    is_different = (observations != observations.roll(1, 0)).reshape(len(states), -1).any(1)
    return is_different * (1 - (states - states.roll(1, 0)).square().mean(-1)).relu()
