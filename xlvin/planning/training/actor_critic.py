"""The training loop of the encoder, the world model, the critic and the actor. `losses` defines their losses."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from xlvin.planning.config import ActorCriticConfig, LearnerConfig
from xlvin.planning.data.rewards import MAX_HORIZON, RewardStatistics
from xlvin.planning.data.sampler import BatchSampler
from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.encoders.vectors import Encoder
from xlvin.planning.graphs.model_search import ActorCriticSearch, ModelSearch
from xlvin.planning.graphs.tree import Level, Tree
from xlvin.planning.training.losses import LossFunction, Networks
from xlvin.planning.training.rollouts import compute_targets
from xlvin.planning.training.soap import ParameterGroup, Soap
from xlvin.planning.training.trainer import Losses, Trainer

MAX_STATISTICS_SAMPLE = 2**15  # transitions
MAX_TEST_SAMPLE = 4096
VALUE_SAMPLE_SIZE = 512


class ActorCriticTrainer(Trainer):
    """Optimize private copies of the planner's networks, and keep the planner at their moving average.

    The averaged networks are less noisy, so they select the actions and compute the targets. A new trainer starts from
    them, so it has no state that must be saved.

    :param encoder: The planner's encoder.
    :param search: The planner's search.
    :param config: The hyperparameters.
    :param trains_encoder_on_values: Whether the critic's loss reaches a learned encoder.
    """

    def __init__(
        self, encoder: Encoder, search: ActorCriticSearch, config: LearnerConfig, trains_encoder_on_values: bool
    ) -> None:
        self.encoder, self.search = encoder, search
        self.config, self.landmark_config = config.actor_critic, config.landmarks
        self.trains_encoder_on_values = trains_encoder_on_values
        model = search.world_model if isinstance(search, ModelSearch) else None
        averaged = Networks(encoder, search.critic, search.candidates, model)
        self.online = _copy_parameters(averaged)
        self.optimizer = _make_optimizer(self.online, self.config)
        self.online_parameters, self.averaged_parameters = _list_parameters(self.online), _list_parameters(averaged)
        critic_parameters = set(search.critic.parameters())
        self.polyak_rates = [
            self.config.critic_polyak_rate if parameter in critic_parameters else self.config.polyak_rate
            for parameter in self.averaged_parameters
        ]

    def get_fit_interval(self, transition_count: int) -> int:
        return min(max(20, transition_count // 200), 1000)

    def count_gradient_steps(self, gradient_steps: int, previous_count: int, transition_count: int) -> int:
        def count_total_steps(env_steps: int) -> int:
            # The integral of the decaying rate, so that the total does not depend on when the fits happen.
            start = self.config.gradient_step_decay_start
            effective_steps = env_steps if env_steps <= start else 2 * math.sqrt(env_steps * start) - start
            return math.ceil(effective_steps * gradient_steps / self.config.gradient_step_interval)

        return count_total_steps(transition_count) - count_total_steps(previous_count)

    def fit(self, training_data: TrainingData, previous_count: int) -> dict[str, float]:
        config, search, transition_count = self.config, self.search, training_data.transition_count
        statistics = RewardStatistics.compute(training_data)
        if statistics.is_sentinel is not None:
            states = self.encoder(training_data.sample_distinct(VALUE_SAMPLE_SIZE).observations)
            statistics = statistics.rescale_sentinels(search.estimate_values(states).cpu().numpy())
            # The targets must not include penalties that only exploratory actions incur.
            config = replace(config, epsilon=0, return_steps=1)
        horizon = config.initial_horizon + config.horizon_growth * transition_count
        gamma = min(training_data.gamma, 1 - 1 / (MAX_HORIZON if statistics.terminated.any() else horizon))
        self._update_statistics(training_data, statistics, gamma)
        self.test_model(training_data, transition_count - previous_count, statistics)
        decay = min(1, math.sqrt(config.learning_rate_decay_start / transition_count))
        self.optimizer.set_learning_rate(training_data.learning_rate * decay)
        if not search.candidates.is_differentiable:  # oversampling rare states has a measured gain only otherwise
            config = replace(config, rare_fraction=0, critic_steps=config.greedy_critic_steps)
        loss_function = LossFunction(
            self.online,
            self.encoder,
            search,
            BatchSampler(training_data, statistics, config, self.encoder),
            config,
            gamma,
            replace(statistics, horizon=1 / (1 - gamma)).value_bounds,
            self.trains_encoder_on_values,
        )
        losses: Losses = {}
        with _freeze_parameters(self.averaged_parameters):
            for step in range(training_data.gradient_steps):
                if step % config.pool_interval == 0:
                    loss_function.refresh_rollout_pool()
                for is_critic_only in [False] + [True] * config.critic_steps:
                    losses |= self._run_gradient_step(loss_function, is_critic_only)
        metrics = {f"{name}_loss": float(loss) for name, loss in losses.items()} | {"gamma": gamma}
        if isinstance(search, ModelSearch):
            metrics["trace_decay"] = search.trace_decay
            if search.landmarks is not None and _is_landmark_graph_due(search, previous_count, transition_count):
                self._solve_landmark_graph(search, training_data, statistics)
                metrics["landmark_reliability"] = search.exploration_reliability
        return metrics

    def _run_gradient_step(self, loss_function: LossFunction, is_critic_only: bool) -> Losses:
        with torch.enable_grad():
            losses = loss_function.compute_losses(is_critic_only)
            torch.stack(list(losses.values())).sum().backward()
        self.optimizer.step()
        for averaged, online, rate in zip(
            self.averaged_parameters, self.online_parameters, self.polyak_rates, strict=True
        ):
            if online.grad is not None:
                averaged.lerp_(online, rate)
                online.grad = None
        return losses

    def test_model(self, training_data: TrainingData, new_count: int, statistics: RewardStatistics) -> None:
        """Measure the model's weight against the critic on the latest `new_count` transitions, before training."""
        search = self.search
        if not (isinstance(search, ModelSearch) and new_count):
            return
        buffer_size, critic = len(training_data.buffer), search.critic
        indices = np.arange(
            buffer_size - min(new_count, buffer_size, MAX_TEST_SAMPLE, training_data.chunk_size), buffer_size
        )
        batch = training_data.get_batch(indices)
        states = self.encoder(batch.observations)
        prediction = search.world_model.predict(states, batch.actions)
        next_states = torch.cat([self.encoder(batch.successors), prediction.next_states])
        rewards = torch.cat([training_data.to_tensor(statistics.rewards[indices]), prediction.rewards])
        discounts = torch.cat([search.world_model.gamma * (1 - batch.terminated), prediction.discounts])
        edges = Level(discounts.view(-1, 1, 1), rewards.view(-1, 1, 1), batch.actions.repeat(2, 1).unsqueeze(1))
        next_values = search.estimate_values(next_states)
        targets = compute_targets(search.executor, Tree([edges], next_values)).view(2, -1)
        observed_errors, predicted_errors = (targets - critic(states, batch.actions).T) / critic.reward_scale
        search.blend.update(
            observed_errors, predicted_errors, self.config.min_model_weight, self.config.max_model_weight
        )

    def _update_statistics(self, training_data: TrainingData, statistics: RewardStatistics, gamma: float) -> None:
        """Set the normalization of all inputs and outputs. The online networks share these buffers."""
        sample = training_data.sample_distinct(MAX_STATISTICS_SAMPLE)
        self.encoder.update_statistics(sample)
        self.search.critic.update_statistics(statistics, gamma)
        self.search.has_constant_reward.fill_(not (np.ptp(statistics.rewards) or statistics.terminated.any()))
        for actor in (self.search.candidates, self.online.actor):
            if actor.support is not None:
                actor.support.configure(training_data.buffer.has_masks, training_data.freedom)
        if isinstance(self.search, ModelSearch):
            model = self.search.world_model
            self.search.value_scale.copy_(self.search.critic.value_scale)
            model.gamma.fill_(gamma)
            model.update_reward_statistics(statistics)
            if not self.encoder.learned:  # a learned latent is normalized, and moves during training
                states, next_states = self.encoder(sample.observations), self.encoder(sample.successors)
                model.update_state_statistics(states, next_states, sample.terminated)
            model.pessimism.fill_(self.config.pessimism * statistics.scale * (1 - training_data.freedom))
            if model.pessimism:
                states = self.encoder(sample.observations[:VALUE_SAMPLE_SIZE])
                model.update_typical_disagreement(states, sample.actions[:VALUE_SAMPLE_SIZE])

    def _solve_landmark_graph(
        self, search: ModelSearch, training_data: TrainingData, statistics: RewardStatistics
    ) -> None:
        assert search.landmarks is not None
        config = self.landmark_config
        # Until rewards differ, no other signal directs exploration, so an unreliable graph is used too.
        search.landmarks.config = replace(config, min_reliability=0) if search.must_explore else config
        visited_states = self.encoder(training_data.sample_distinct(config.max_edges).successors)
        decay = 1 + (training_data.transition_count / config.novelty_decay_steps) ** 2
        max_bonus = config.novelty_weight * statistics.range / decay
        search.landmarks.solve(
            search.world_model,
            search.executor,
            search.propose_landmark_actions,
            visited_states,
            max_bonus,
            training_data.rng,
        )


def _make_optimizer(networks: Networks, config: ActorCriticConfig) -> Soap:
    """Return an optimizer with a parameter group per network."""
    encoder, critic, actor, model = ([] if network is None else list(network.parameters()) for network in networks)
    actor_critic_rates = (config.actor_critic_learning_rate_scale, config.weight_decay)
    # A greedy actor depends on small differences between values, which are smoother with plain Adam.
    is_rotated = networks.actor.is_differentiable
    groups = [
        ParameterGroup(encoder, 1.0, config.weight_decay, is_rotated=False),  # its matrices are too large
        ParameterGroup(critic, *actor_critic_rates, is_rotated),
        ParameterGroup(actor, *actor_critic_rates),
        ParameterGroup(model, config.model_learning_rate_scale, config.model_weight_decay, is_rotated),
    ]
    return Soap(groups)


def _list_parameters(networks: Networks) -> list[nn.Parameter]:
    return [parameter for network in networks if network is not None for parameter in network.parameters()]


@contextmanager
def _freeze_parameters(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Let gradients pass through `parameters` without computing any for them."""
    trainable_parameters = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable_parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable_parameters:
            parameter.requires_grad_(True)


def _copy_parameters(networks: Networks) -> Networks:
    """Return copies of `networks` that have their own parameters and share their buffers."""
    buffers = {id(buffer): buffer for network in networks if network is not None for buffer in network.buffers()}
    return copy.deepcopy(networks, buffers)


def _is_landmark_graph_due(search: ModelSearch, previous_count: int, transition_count: int) -> bool:
    """Return whether the graph is solved again: every 100 transitions up to 1,000, and then after 10% of growth.

    After the first 500 transitions, the intervals are four times as long while the graph is unreliable.
    """

    def get_epoch(count: int) -> int:
        epoch = count // 100 if count < 1000 else 10 + int(math.log(count / 1000, 1.1))
        return epoch if search.exploration_reliability or previous_count < 500 else epoch // 4

    return get_epoch(transition_count) > get_epoch(previous_count)
