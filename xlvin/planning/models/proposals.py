"""The actions that a tree expands: all of them, or candidates from a factorized policy (CNAP; He et al., 2022).

In a fitted planner the same module is the *actor*: it selects the actions of model rollouts. The noise that generates
the candidates is drawn once, so a state always has the same candidates.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import hadamard
from torch import Tensor, nn

from xlvin.planning.config import ActorCriticConfig
from xlvin.planning.data.actions import ActionCodec, ContinuousActionCodec, DiscreteActionCodec
from xlvin.planning.layers import MLP, to_float_tensor
from xlvin.planning.models.critic import Critic
from xlvin.planning.models.support import ActionSupport
from xlvin.planning.settings import PlannerSettings

BIN_COUNT = 11  # per continuous action dimension, as in CNAP
FIXED_STD = 0.5  # a quarter of the range, as in CNAP
TANH_GAIN = 1.05  # lets tanh reach the bounds of the range
MIN_LOG_STD = -4.0
MAX_LOG_STD = 0.5


class Candidates(nn.Module, ABC):
    """The base class. As an actor, it is greedy over its candidates according to the critic."""

    enumerates_all_actions = False  # whether the candidates are all the actions, in the order of their indices
    is_differentiable = False  # whether `sample_actions` has a gradient with respect to the parameters
    support: ActionSupport | None  # restricts the actions of a fitted planner's actor

    def __init__(self, actions: ActionCodec, count: int) -> None:
        super().__init__()
        self.support = None
        self.codec, self.size, self.count = actions, actions.size, count

    @abstractmethod
    def forward(self, states: Tensor) -> Tensor:
        """Return the features of each state's candidates, [N, D] to [N, A, F]."""

    def propose_exploratory_actions(self, states: Tensor) -> Tensor:
        """Return the candidates for exploration, [N, A, F], which should cover the action space."""
        return self.forward(states)

    def restrict(self, states: Tensor, actions: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return `actions`, [N, F] or [N, A, F], within the support. `masks` are the env's masks, if it has any."""
        if self.support is None or not self.support.is_active:
            return actions
        candidates = actions if actions.ndim == 3 else actions.unsqueeze(1)
        return self.support.restrict(states, candidates, masks).view(actions.shape)

    def evaluate_candidates(self, states: Tensor, critic: Critic, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the restricted candidates, [N, A, F], and the critic's values of them, [N, A]."""
        proposed = self.forward(states)
        candidates = self.restrict(states, proposed, masks)
        values = critic.evaluate_candidates(states, candidates)
        if self.enumerates_all_actions and candidates is not proposed:  # the critic has evaluated `proposed`
            values = values.gather(1, (candidates @ proposed[0].T).argmax(2))
        return candidates, values

    def select_actions(self, states: Tensor, critic: Critic) -> Tensor:
        """Return the features of the actor's deterministic actions, [N, F]."""
        candidates, values = self.evaluate_candidates(states, critic)
        return (one_hot_argmax(values).unsqueeze(1) @ candidates)[:, 0]

    def sample_actions(
        self,
        states: Tensor,
        critic: Critic,
        config: ActorCriticConfig,
        rng: np.random.Generator,
        masks: Tensor | None = None,
    ) -> Tensor:
        """Return the features of random actions from the actor, [N, F]. `masks` is as in `restrict`."""
        candidates, values = self.evaluate_candidates(states, critic, masks)
        is_random = rng.random((len(states), 1)) < config.epsilon
        scores = values * torch.from_numpy(~is_random).to(states)
        scores += torch.from_numpy(is_random * rng.random(scores.shape)).to(states)
        return (one_hot_argmax(scores).unsqueeze(1) @ candidates)[:, 0]

    def compute_loss(
        self, states: Tensor, critic: Critic, config: ActorCriticConfig, rng: np.random.Generator
    ) -> Tensor:
        """Return the part of the actor's loss that does not pass through a model rollout."""
        return states.new_zeros(())


class AllActions(Candidates):
    """Every action of a discrete space."""

    enumerates_all_actions = True
    table: Tensor  # [A, F]

    def __init__(self, actions: DiscreteActionCodec) -> None:
        super().__init__(actions, actions.count)
        table = actions.encode(actions.from_indices(np.arange(actions.count)))
        self.register_buffer("table", to_float_tensor(table), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.table.expand(states.shape[0], -1, -1)


class Proposal(Candidates):
    """The mode of a distribution, then samples from it. In a `Box`, the last few candidates are corners."""

    corners: Tensor  # [corner count, F]
    noise: Tensor  # [A - corner count, ...], whose first row is zero

    def __init__(self, actions: ActionCodec, settings: PlannerSettings) -> None:
        super().__init__(actions, cast(int, settings.candidates))
        is_continuous = isinstance(actions, ContinuousActionCodec)
        pair_count = min((self.count - 1) // 4, 2 ** min(actions.size - 1, 10)) if is_continuous else 0
        self.register_buffer("corners", _make_corners(pair_count, actions.size))
        self.sample_count = self.count - 2 * pair_count

    def _register_noise(self, noise: np.ndarray) -> None:
        self.register_buffer("noise", to_float_tensor(np.concatenate([0 * noise[:1], noise]))[: self.sample_count])

    @abstractmethod
    def draw_candidates(self, states: Tensor) -> Tensor:
        """Return the candidates other than the corners, [N, A - corner count, F]."""

    def forward(self, states: Tensor) -> Tensor:
        return torch.cat([self.draw_candidates(states), self.corners.expand(states.shape[0], -1, -1)], 1)


class FixedProposal(Proposal):
    """The same candidates in every state: Gaussian around the center of a `Box`, or uniform over categories."""

    def __init__(self, actions: ActionCodec, state_size: int, settings: PlannerSettings) -> None:
        super().__init__(actions, settings)
        if isinstance(actions, DiscreteActionCodec):
            rng = np.random.default_rng(0)
            values = [
                rng.permutation(np.resize(rng.permutation(size), self.sample_count)) for size in actions.category_counts
            ]
            self.register_buffer("noise", to_float_tensor(actions.encode(np.stack(values, 1))))
        else:
            self._register_noise((FIXED_STD * _make_antithetic_noise(self.sample_count, self.size)).clip(-1, 1))

    def draw_candidates(self, states: Tensor) -> Tensor:
        return self.noise.expand(states.shape[0], -1, -1)


class GaussianProposal(Proposal):
    """A learned tanh-squashed Gaussian over a `Box`, for end-to-end training."""

    def __init__(self, actions: ActionCodec, state_size: int, settings: PlannerSettings) -> None:
        super().__init__(actions, settings)
        self.layers = MLP(state_size, settings.resolved_hidden_size, 2 * self.size)
        self._register_noise(_make_antithetic_noise(self.sample_count, self.size))

    def draw_candidates(self, states: Tensor) -> Tensor:
        mean, std_logits = self.layers.forward(states).unsqueeze(1).chunk(2, -1)
        log_std = MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * (std_logits + 1).sigmoid()
        return (TANH_GAIN * mean.addcmul(log_std.exp(), self.noise).tanh()).clamp(-1, 1)


class CategoricalProposal(Proposal):
    """Learned logits over the values of each action dimension, or over the bins of its range. V is the most values."""

    padding: Tensor  # [factors, V], minus infinity where a dimension has fewer values
    levels: Tensor  # the bins' centers for a `Box`, and otherwise each feature's index among the padded values

    def __init__(self, actions: ActionCodec, state_size: int, settings: PlannerSettings) -> None:
        super().__init__(actions, settings)
        self.is_continuous = isinstance(actions, ContinuousActionCodec)
        self.is_relaxed = not settings.fitted  # end to end, the policy gradient needs soft mixtures of actions
        sizes = (
            actions.category_counts
            if isinstance(actions, DiscreteActionCodec)
            else [BIN_COUNT] * actions.dimension_count
        )
        is_value = torch.arange(max(sizes)) < torch.tensor(sizes).unsqueeze(1)
        levels = torch.linspace(-1, 1, BIN_COUNT) if self.is_continuous else is_value.flatten().nonzero()[:, 0]
        self.register_buffer("padding", is_value.log(), persistent=False)
        self.register_buffer("levels", levels, persistent=False)
        self.layers = MLP(state_size, settings.resolved_hidden_size, is_value.numel())
        self._register_noise(np.random.default_rng(0).gumbel(size=(self.sample_count, *is_value.shape)))

    def _compute_logits(self, states: Tensor) -> Tensor:
        """Return the logits, [N, 1, factors, V]."""
        return self.layers.forward(states).view(states.shape[0], 1, *self.padding.shape) + self.padding

    def _add_gumbel_noise(self, logits: Tensor, sample_count: int, rng: np.random.Generator) -> Tensor:
        return logits + torch.from_numpy(rng.gumbel(size=(len(logits), sample_count, *self.padding.shape))).to(logits)

    def _to_features(self, weights: Tensor) -> Tensor:
        return weights @ self.levels if self.is_continuous else weights.flatten(-2)[..., self.levels]

    def draw_candidates(self, states: Tensor) -> Tensor:
        noisy_logits = self._compute_logits(states) + self.noise
        return self._to_features(noisy_logits.softmax(-1) if self.is_relaxed else one_hot_argmax(noisy_logits))

    def select_actions(self, states: Tensor, critic: Critic) -> Tensor:
        return self.restrict(states, self._to_features(one_hot_argmax(self._compute_logits(states)))[:, 0])

    def sample_actions(
        self,
        states: Tensor,
        critic: Critic,
        config: ActorCriticConfig,
        rng: np.random.Generator,
        masks: Tensor | None = None,
    ) -> Tensor:
        noisy_logits = self._add_gumbel_noise(self._compute_logits(states), 1, rng)[:, 0]
        probabilities = noisy_logits.softmax(-1)  # carries the gradient: a straight-through Gumbel softmax
        actions = self._to_features(one_hot_argmax(noisy_logits) + probabilities - probabilities.detach())
        return self.restrict(states, actions, masks)


class ImitationProposal(CategoricalProposal):
    """A categorical policy that imitates the best of its own samples, according to the critic."""

    def compute_loss(
        self, states: Tensor, critic: Critic, config: ActorCriticConfig, rng: np.random.Generator
    ) -> Tensor:
        logits = self._compute_logits(states)
        with torch.no_grad():
            samples = one_hot_argmax(self._add_gumbel_noise(logits, min(self.count, 16), rng))
            values = critic.evaluate_candidates(states, self.restrict(states, self._to_features(samples)))
            target = torch.einsum("na,nafv->nfv", compute_soft_argmax(values), samples)
            target = target.lerp(self.padding.softmax(-1), config.epsilon)
        return -(target * logits[:, 0].log_softmax(-1).clamp(min=-100)).sum(-1).mean()


class GumbelProposal(CategoricalProposal):
    """A categorical policy that follows the gradient of the return, with an entropy bonus."""

    is_differentiable = True

    def compute_loss(
        self, states: Tensor, critic: Critic, config: ActorCriticConfig, rng: np.random.Generator
    ) -> Tensor:
        log_probabilities = self._compute_logits(states).log_softmax(-1).clamp(min=-100)
        return config.max_entropy_weight / 4 * (log_probabilities.exp() * log_probabilities).sum() / len(states)


PROPOSALS: dict[str, Callable[[ActionCodec, int, PlannerSettings], Proposal]] = {
    "fixed": FixedProposal,
    "gaussian": GaussianProposal,
    "policy": ImitationProposal,
    "sampler": GumbelProposal,
}


def make_candidates(actions: ActionCodec, state_size: int, settings: PlannerSettings) -> Candidates:
    """Return the module that `settings.proposal` names."""
    if settings.proposal == "all":
        return AllActions(cast(DiscreteActionCodec, actions))
    return PROPOSALS[settings.proposal](actions, state_size, settings)


def pair_states_with_actions(states: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return states [N * A, D] and actions [N * A, F], in which row n * A + a is candidate a of state n."""
    return states.unsqueeze(1).expand(-1, candidates.shape[1], -1).flatten(0, 1), candidates.flatten(0, 1)


def one_hot_argmax(scores: Tensor) -> Tensor:
    """Return 1 at the maximum along the last axis, and 0 elsewhere."""
    return torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1)


def compute_soft_argmax(values: Tensor) -> Tensor:
    """Return the softmax of `values`, [N, A], at a temperature of a seventh of each row's range."""
    gaps = values - values.amax(1, keepdim=True)
    return F.softmax(7 * gaps / gaps.amin(1, keepdim=True).neg().clamp(min=1e-37), 1)


def _make_antithetic_noise(count: int, size: int) -> np.ndarray:
    """Return `count` random directions of decreasing length, each followed by its negation, [2 * count, size]."""
    noise = np.random.default_rng(0).normal(size=(count, size))
    noise *= np.linspace(1, 0.2, count)[:, None] * size**0.5 / np.linalg.norm(noise, axis=1, keepdims=True)
    return np.stack([noise, -noise], 1).reshape(-1, size)


def _make_corners(pair_count: int, size: int) -> Tensor:
    """Return pairs of opposite corners of [-1, 1] ** size: first mutually orthogonal ones, then random ones."""
    order = 1 << (min(size, pair_count) - 1).bit_length()
    random_signs = np.random.default_rng(0).choice([-1, 1], (pair_count, size))
    signs = np.concatenate([hadamard(order)[:, np.arange(size) % order], random_signs])[:pair_count]
    return to_float_tensor(np.concatenate([signs, -signs]))
