"""Action distributions for the outputs of the planner's decoder."""

from typing import Self

import torch
from stable_baselines3.common.distributions import CategoricalDistribution
from torch import Tensor
from torch.distributions import Categorical

# With tanh-squashed actions, the decoder's mean action in [-1, 1] is scaled by this before tanh. tanh(2) is 0.96.
PRE_TANH_ACTION_SCALE = 2.0


class LazyCategoricalDistribution(CategoricalDistribution):
    """A faster `CategoricalDistribution` that computes its results directly from the log-probabilities.

    Constructing a `torch.distributions.Categorical` takes as long as planning with a small tree, so one is only
    constructed when `distribution` is read.
    """

    def __init__(self, action_dim: int) -> None:
        self.action_dim = action_dim

    @property
    def distribution(self) -> Categorical:  # type: ignore[override]
        return Categorical(logits=self.log_probs)

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self.log_probs = action_logits.log_softmax(1)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(1, actions.long().view(-1, 1))[:, 0]

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(1)

    def sample(self) -> Tensor:
        return torch.multinomial(self.log_probs.exp(), 1)[:, 0]

    def mode(self) -> Tensor:
        return self.log_probs.argmax(1)
