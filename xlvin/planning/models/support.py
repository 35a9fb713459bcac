"""The actions that an actor may take in a state: those that are valid, and after offline training those in the logs."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlvin.planning.data.actions import ActionCodec, DiscreteActionCodec
from xlvin.planning.layers import MLP, initialize_weights, to_float_tensor

MIN_RELATIVE_PROBABILITY = 0.1  # of a supported discrete action in the logs, against the most probable one
MIN_STD = 0.003  # of logged `Box` actions, which span [-1, 1]
SUPPORT_STDS = 2.0  # the half-width of the supported interval
EXCITATION_STD = (
    0.04  # logged actions that vary less than this do not reveal their effect, so the interval shrinks to 0
)


class ActionSupport(nn.Module):
    """A network that predicts the action masks and the logged policy. It has no effect until one of them is enabled.

    For a discrete space, its outputs are a logit of validity and a logit of the logged policy per action feature. For a
    `Box`, they are the mean and the standard deviation of the logged policy.

    :ivar uses_masks: Whether the env has action masks.
    :ivar freedom: From 0, at which the actor keeps to the logged actions, to 1, at which they do not restrict it.
    """

    saved_settings: Tensor  # [2], `uses_masks` and `freedom`

    def __init__(self, actions: ActionCodec, state_size: int, hidden_size: int) -> None:
        super().__init__()
        self.uses_masks, self.freedom = False, 1.0
        self.category_counts = actions.category_counts if isinstance(actions, DiscreteActionCodec) else None
        self.layers = initialize_weights(MLP(state_size, hidden_size, 2 * actions.size), output_gain=0.1)
        self.register_buffer("saved_settings", to_float_tensor(np.array([self.uses_masks, self.freedom])))
        self.register_load_state_dict_post_hook(_read_saved_settings)

    @property
    def is_active(self) -> bool:
        """Whether any action can be excluded."""
        return self.uses_masks or self.freedom < 1

    def configure(self, uses_masks: bool, freedom: float) -> None:
        """Set the two attributes of these names, so that they are saved."""
        self.saved_settings.copy_(torch.tensor([uses_masks, freedom]))
        _read_saved_settings(self)

    def restrict(self, states: Tensor, candidates: Tensor, known_masks: Tensor | None = None) -> Tensor:
        """Return `candidates`, [N, A, F], with only permitted actions.

        An excluded value of a discrete dimension is replaced by a permitted one, so a tree needs no special case. A
        `Box` is scaled into the permitted interval, which unlike clipping keeps the actor's gradient.
        """
        if not self.is_active:
            return candidates
        if self.category_counts is None:
            low, high = self.compute_bounds(states)
            return low.unsqueeze(1).lerp(high.unsqueeze(1), (candidates + 1) / 2)
        masks = self.compute_masks(states, known_masks).to(candidates.dtype).unsqueeze(1)
        permitted = candidates * masks
        parts = []
        for part, mask in zip(*(x.split(self.category_counts, -1) for x in (permitted, masks)), strict=True):
            replacement = mask * (mask.cumsum(-1) == 1)  # the first permitted value
            parts.append(part + (1 - part.detach().sum(-1, keepdim=True).round()) * replacement)
        return torch.cat(parts, -1)

    @torch.no_grad()
    def compute_bounds(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest permitted features of a `Box` action, each [N, F]."""
        means, stds = self._predict_gaussian(states)
        half_widths = SUPPORT_STDS * stds / (1 + (EXCITATION_STD / stds) ** 4) + 2 * self.freedom**2
        return (means - half_widths).clamp(-1, 1), (means + half_widths).clamp(-1, 1)

    @torch.no_grad()
    def compute_masks(self, states: Tensor, known_masks: Tensor | None = None) -> Tensor:
        """Return the permitted features of a discrete action, [N, F]. Each dimension has at least one.

        :param known_masks: The env's masks, which replace the predicted ones, except in rows that are all False.
        """
        validity_logits, policy_logits = self.layers.forward(states).chunk(2, 1)
        masks = torch.ones_like(policy_logits, dtype=torch.bool)
        if self.uses_masks:
            masks = validity_logits >= self._get_dimension_maxima(validity_logits).clamp(max=0)
        if known_masks is not None:
            masks = known_masks | (masks & ~known_masks.any(1, keepdim=True))
        if self.freedom < 1:
            policy_logits = policy_logits.masked_fill(~masks, -torch.inf)
            max_gap = -math.log(MIN_RELATIVE_PROBABILITY) / (1 - self.freedom) ** 2
            masks = masks & (policy_logits >= self._get_dimension_maxima(policy_logits) - max_gap)
        return masks

    def compute_loss(self, states: Tensor, actions: Tensor, known_masks: Tensor | None) -> Tensor:
        """Return the negative log-likelihood of stored `actions`, [N, F], and of their masks."""
        if self.category_counts is None:
            means, stds = self._predict_gaussian(states)
            # The last factor keeps the states with the least noise from dominating (beta-NLL; Seitzer et al., 2022).
            return ((((actions - means) / stds).square() / 2 + stds.log()) * stds.detach()).mean()
        validity_logits, policy_logits = self.layers.forward(states).chunk(2, 1)
        log_probabilities = torch.cat([part.log_softmax(1) for part in policy_logits.split(self.category_counts, 1)], 1)
        loss = -(actions * log_probabilities).sum(1).mean() * (self.freedom < 1)
        if known_masks is None:
            return loss
        errors = F.binary_cross_entropy_with_logits(validity_logits, known_masks.to(states.dtype), reduction="none")
        return loss + (errors.sum(1) * known_masks.any(1)).mean()

    def _predict_gaussian(self, states: Tensor) -> tuple[Tensor, Tensor]:
        means, std_logits = self.layers.forward(states).chunk(2, 1)
        return means, (math.log(MIN_STD) * (std_logits - 2).sigmoid()).exp()

    def _get_dimension_maxima(self, logits: Tensor) -> Tensor:
        """Return, for each feature, the largest of `logits` in its action dimension, [N, F]."""
        assert self.category_counts is not None
        return torch.cat(
            [part.amax(1, keepdim=True).expand_as(part) for part in logits.split(self.category_counts, 1)], 1
        )


def _read_saved_settings(support: ActionSupport, _incompatible_keys: Any = None) -> None:
    uses_masks, support.freedom = support.saved_settings.tolist()
    support.uses_masks = bool(uses_masks)
