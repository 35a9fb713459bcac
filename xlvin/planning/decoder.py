"""The decoder, which maps a plan and the skip connection's features to logits and a state value."""

from typing import NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from xlvin.planning.data.actions import ActionCodec, DiscreteActionCodec
from xlvin.planning.graphs.search import Plan
from xlvin.planning.layers import to_float_tensor
from xlvin.planning.models.proposals import AllActions, compute_soft_argmax, one_hot_argmax
from xlvin.planning.settings import PlannerSettings

INITIAL_ADVANTAGE_UNIT = 3.3  # end to end; with a smaller one, each PPO update moves the logits too far
MASKED_LOGIT = -1e30  # finite, so that the difference of two logits is never NaN
MAX_SINH_INPUT = 12.0  # sinh(12) is about 80,000
INITIAL_CHOICE_LOG_ODDS = 2.0  # that a sampled action equals the best candidate in every dimension


class SkipFeatures(NamedTuple):
    """Features of the observation that bypass the search."""

    actor: Tensor
    critic: Tensor


class Decision(NamedTuple):
    """The decoder's outputs."""

    logits: Tensor  # [B, F]; for a Box, the mean action, scaled to [-1, 1]
    value: Tensor  # [B, 1]


class Decoder(nn.Module):
    """The logits are a learned scale times the plan's advantages, plus a residual that is initially zero.

    If the search proposes candidates, or an action has several dimensions, the best candidate replaces the advantages.
    End to end it is a softmax-weighted mean of the candidates, which is differentiable.

    :param channels: The executor's number of value channels.
    :param root_size: The size of `Plan.root`.
    :param skip_sizes: The sizes of `SkipFeatures`. The second is None if there is no value head.
    :param actions: The action space's codec.
    :param settings: The planner's resolved settings.
    :param averages_candidates: Whether a fitted planner averages the best candidates instead of selecting one.
    """

    advantage_units: Tensor  # [2], the value of one logit in a greedy and in an optimistic plan
    gains: Tensor  # [F], from an action's features to its logits

    def __init__(
        self,
        channels: int,
        root_size: int,
        skip_sizes: tuple[int, int | None],
        actions: ActionCodec,
        settings: PlannerSettings,
        averages_candidates: bool = False,
    ) -> None:
        super().__init__()
        actor_size, critic_size = skip_sizes
        self.skip, self.fitted, self.averages_candidates = settings.skip, settings.fitted, averages_candidates
        is_enumerated = settings.proposal == "all"
        self.has_logit_per_action = is_enumerated and isinstance(actions.space, spaces.Discrete)
        needs_action_table = is_enumerated and not self.has_logit_per_action
        self.all_actions = AllActions(cast(DiscreteActionCodec, actions)) if needs_action_table else None
        self.scale = nn.Parameter(torch.full((channels,), 1 / channels))
        self.residual = nn.Linear(root_size + actor_size * self.skip, actions.size)
        if critic_size is not None:
            self.critic = nn.Linear(root_size + critic_size, 1)
        nn.init.zeros_(self.residual.weight)
        nn.init.zeros_(self.residual.bias)
        # An infinite unit makes the advantages 0 until the first fit.
        self.register_buffer("advantage_units", torch.full((2,), torch.inf if self.fitted else INITIAL_ADVANTAGE_UNIT))
        gains = np.ones(actions.size)
        if isinstance(actions, DiscreteActionCodec):
            counts = actions.category_counts
            gains = np.log(np.repeat(counts, counts) * actions.dimension_count) + INITIAL_CHOICE_LOG_ODDS
        self.register_buffer("gains", to_float_tensor(gains), persistent=False)

    @property
    def adds_plan_advantages(self) -> Tensor:
        """False for a fitted planner until its first fit."""
        return self.advantage_units[0].isfinite()

    def compute_advantages(self, plan: Plan, optimistic: bool = False) -> Tensor:
        """Return the action values in logits, [B, A, C]. They are centered, so that large values cost no precision."""
        centered_values = plan.action_values - plan.action_values.mean(1, keepdim=True)
        advantages = centered_values / self.advantage_units[int(optimistic)]
        if plan.masks is None:
            return advantages
        is_excluded = ~plan.masks
        if not self.has_logit_per_action:
            is_excluded = (self._get_candidates(plan) * is_excluded.unsqueeze(1)).sum(2) > 0
        return advantages.masked_fill(is_excluded.unsqueeze(2), MASKED_LOGIT)

    def compute_candidate_logits(self, plan: Plan, optimistic: bool = False) -> Tensor:
        """Return the logits of the plan's best candidate, [B, F], for a decoder without a logit per action."""
        if self.fitted:
            select_best = compute_soft_argmax if self.averages_candidates else one_hot_argmax
            weights = select_best(self.compute_advantages(plan, optimistic)[..., 0]) * self.adds_plan_advantages
        else:
            weights = (self.compute_advantages(plan, optimistic) * self.scale).sum(-1).softmax(1)
        return (weights.unsqueeze(1) @ self._get_candidates(plan))[:, 0] * self.gains

    def compute_logits(self, plan: Plan, skip: Tensor, optimistic: bool = False) -> Tensor:
        """Return the logits, [B, F], for a plan and the actor's skip features."""
        if self.has_logit_per_action:
            plan_logits = (self.compute_advantages(plan, optimistic) * self.scale).sum(-1)
        else:
            plan_logits = self.compute_candidate_logits(plan, optimistic) * (self.scale.sum() if self.fitted else 1)
        logits = plan_logits + self._compute_residual(plan, skip)
        return logits if plan.masks is None else logits.masked_fill(~plan.masks, MASKED_LOGIT)

    def compute_action_values(self, plan: Plan, skip: Tensor) -> Tensor:
        """Return Q-values, [B, A]. They are like the logits, but in the rewards' units."""
        plan_values = (plan.action_values * self.scale).sum(-1) * self.adds_plan_advantages
        return plan_values + self._compute_residual(plan, skip)

    def forward(self, plan: Plan, skip: SkipFeatures, optimistic: bool = False) -> Decision:
        logits = self.compute_logits(plan, skip.actor, optimistic)
        return Decision(logits, _apply_sinh(self.critic.forward(torch.cat([plan.root, skip.critic], 1))))

    def _get_candidates(self, plan: Plan) -> Tensor:
        return cast(Tensor, plan.candidates if self.all_actions is None else self.all_actions.table)

    def _compute_residual(self, plan: Plan, skip: Tensor) -> Tensor:
        return self.residual.forward(torch.cat([plan.root, skip], 1) if self.skip else plan.root)


def _apply_sinh(values: Tensor) -> Tensor:
    """Return sinh with a straight-through gradient, so that the value head reaches large returns in few updates."""
    detached = values.detach()
    return values + (detached.clamp(-MAX_SINH_INPUT, MAX_SINH_INPUT).sinh() - detached)
