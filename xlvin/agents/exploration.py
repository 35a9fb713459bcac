"""The behavior policy with which `XLVIN` collects training data."""

import math

import numpy as np
import torch
from torch import Tensor

from xlvin.planning.data.actions import ContinuousActionCodec, DiscreteActionCodec
from xlvin.planning.graphs.model_search import ActorCriticSearch
from xlvin.planning.learner import Learner
from xlvin.planning.models.actor import GaussianActor

TIE_BREAKING_NOISE_LOGITS = 1e-3  # the range of the uniform noise on each action's logit


class BehaviorPolicy:
    """An epsilon-greedy policy that alternates between exploration phases and greedy phases in each env.

    A phase lasts one episode, up to `ExplorationConfig.max_phase_steps`. In an exploration phase the planner adds a
    novelty bonus to its values. Where that bonus is unreliable, the policy instead repeats a random action for a
    duration with a heavy-tailed distribution (temporally extended epsilon-greedy; Dabney et al., 2021).

    :param env_count: The number of parallel envs.
    :param completed_phase_count: The number of phases that earlier calls of `learn` completed, summed over the envs.
    :param phase_step_counts: The steps that each env has taken in its current phase, shape [env_count]. The counts
        restart at 0 if the shape differs.
    """

    def __init__(self, env_count: int, completed_phase_count: int, phase_step_counts: np.ndarray) -> None:
        self.completed_phase_count = completed_phase_count
        self.phase_step_counts = phase_step_counts if len(phase_step_counts) == env_count else np.zeros(env_count, int)
        self.is_exploration_phase = (np.arange(env_count) + completed_phase_count // env_count) % 2 == 0
        self.remaining_repeat_steps = np.zeros(env_count, int)
        self.last_actions = np.zeros(0)
        self._max_phase_steps = 0
        self._noise = np.zeros((env_count, 1))

    @torch.inference_mode()
    def select_actions(
        self, learner: Learner, inputs: Tensor, epsilon: float, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """Return one action per env, shape [env_count, ...].

        :param learner: Provides the planner, the hyperparameters and the random number generator.
        :param inputs: The encoder's input for each env.
        :param epsilon: The probability of a uniformly random action. It is 1 until the planner is first trained.
        :param masks: The action masks, shape [env_count, F].
        """
        planner, rng = learner.planner, learner.rng
        env_count = len(self.is_exploration_phase)
        self._max_phase_steps = learner.config.exploration.max_phase_steps
        # `must_explore` is true while the planner has too little information for a useful greedy policy.
        is_exploring = self.is_exploration_phase | learner.search.must_explore
        is_repeating = self.remaining_repeat_steps > 0
        is_random = rng.random(env_count) < (epsilon if learner.has_fitted else 1)
        is_random |= is_repeating | self._update_action_repeats(learner, is_repeating)
        codec = planner.actions
        if masks is None:
            actions = codec.sample(rng, env_count)
        else:
            assert isinstance(codec, DiscreteActionCodec)
            actions = codec.sample_permitted(rng, masks)
            is_repeating &= is_repeating.any() and codec.is_permitted(self.last_actions, masks)
        noise = self._advance_correlated_noise(learner) if isinstance(codec, ContinuousActionCodec) else self._noise
        for optimistic in (False, True):
            if (env_mask := ~is_random & (is_exploring == optimistic)).any():
                batch = inputs[torch.from_numpy(env_mask)]
                batch_masks = None if masks is None else torch.as_tensor(masks[env_mask], device=batch.device)
                actions[env_mask] = _plan_actions(learner, batch, optimistic, optimistic * noise[env_mask], batch_masks)
        if is_repeating.any():
            actions[is_repeating] = self.last_actions[is_repeating]
        self.last_actions = actions
        return _clip_to_support(learner, inputs, actions)

    def _update_action_repeats(self, learner: Learner, is_repeating: np.ndarray) -> np.ndarray:
        """Advance the action repeats, and return a mask of the envs that start one."""
        config, env_count = learner.config.exploration, len(is_repeating)
        starts_repeat = ~is_repeating & (learner.rng.random(env_count) < self._get_repeat_probabilities(learner))
        durations = learner.rng.zipf(config.action_repeat_exponent, env_count).clip(max=config.max_action_repeat)
        self.remaining_repeat_steps = np.where(starts_repeat, durations, self.remaining_repeat_steps) - 1
        return starts_repeat

    def _get_repeat_probabilities(self, learner: Learner) -> np.ndarray | float:
        """Return the probability that each env starts to repeat a random action."""
        config, search, transition_count = learner.config.exploration, learner.search, learner.buffer.added_count
        reliability = search.exploration_reliability
        if search.explores_systematically:
            return 0.0
        if transition_count < config.warmup_steps:
            return 1.0
        if search.must_explore:  # the phases alternate between the bonus and random actions, unless one is useless
            return ~(self.is_exploration_phase & (reliability > 0)) & (reliability < 0.5)
        if reliability > 0 or isinstance(learner.planner.actions, ContinuousActionCodec):
            return 0.0
        return self.is_exploration_phase / (1 + transition_count / config.action_repeat_decay_steps)

    def _advance_correlated_noise(self, learner: Learner) -> np.ndarray:
        """Return the next value of each env's first-order autoregressive action noise, [env_count, F]."""
        config = learner.config.exploration
        innovations = learner.rng.normal(size=(len(self.is_exploration_phase), learner.planner.actions.size))
        self._noise = config.noise_correlation * self._noise + math.sqrt(1 - config.noise_correlation**2) * innovations
        decay = 1 + learner.buffer.added_count / config.correlated_noise_decay_steps
        return config.correlated_noise_std / decay * self._noise

    def update_phases(self, dones: np.ndarray) -> None:
        """Count one step in each env, and switch phase in those whose episode is done or whose phase has timed out."""
        self.phase_step_counts += 1
        is_phase_done = dones | (self.phase_step_counts >= self._max_phase_steps)
        self.is_exploration_phase ^= is_phase_done
        self.completed_phase_count += int(is_phase_done.sum())
        self.phase_step_counts[is_phase_done] = 0
        self.remaining_repeat_steps[is_phase_done] = 0


def _plan_actions(
    learner: Learner, observations: Tensor, optimistic: bool, actor_noise: np.ndarray, masks: Tensor | None
) -> np.ndarray:
    """Return the planner's actions, with Gaussian noise in a `Box` and with random tie-breaking otherwise.

    `actor_noise` is added to the samples of a Gaussian actor, if that acts without a search.
    """
    planner, config, rng = learner.planner, learner.config.exploration, learner.rng
    codec, actor = planner.actions, getattr(learner.search, "candidates", None)
    uses_bonus = optimistic and learner.search.exploration_reliability > 0
    if isinstance(actor, GaussianActor) and not uses_bonus:
        std_scale = config.exploration_std_scale if optimistic else config.greedy_std_scale
        return codec.decode(actor.sample(planner.encoder(observations), rng, std_scale).cpu().numpy() + actor_noise)
    plan = planner.plan(observations, uses_bonus, masks)
    scores = planner.decoder.compute_advantages(plan, uses_bonus)[..., 0].cpu().numpy()
    best_indices = (scores + TIE_BREAKING_NOISE_LOGITS * rng.random(scores.shape)).argmax(1)
    if plan.candidates is None:
        assert isinstance(codec, DiscreteActionCodec)
        return codec.from_indices(best_indices)
    features = plan.candidates.cpu().numpy()[np.arange(len(scores)), best_indices]
    if isinstance(codec, ContinuousActionCodec):  # the world model needs noise to identify the action's effect
        features = features + config.planned_action_std * rng.normal(size=features.shape)
    elif masks is not None:  # no candidate may be permitted in every dimension
        features = masks.cpu().numpy() * (1 + features + rng.random(features.shape))
    return codec.decode(features)


def _clip_to_support(learner: Learner, inputs: Tensor, actions: np.ndarray) -> np.ndarray:
    """Return a copy of `actions`. After offline training, those in a `Box` are clipped to what the logs support."""
    codec, search = learner.planner.actions, learner.search
    support = search.candidates.support if isinstance(search, ActorCriticSearch) else None
    if support is None or not support.is_active or not isinstance(codec, ContinuousActionCodec):
        return actions.copy()
    low, high = (bound.cpu().numpy() for bound in support.compute_bounds(learner.planner.encoder(inputs)))
    return codec.decode(codec.encode(actions).clip(low, high))
