"""`XLVINMaskablePolicy`, the policy for MaskablePPO. Saved models pickle the class by this module's path."""

from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor

from xlvin.agents.policy import XLVINPolicy
from xlvin.errors import InputError, format_missing_extra
from xlvin.planning.settings import MAX_ENUMERATED_ACTIONS
from xlvin.threads import limit_to_one_thread

try:
    from sb3_contrib.common.maskable.distributions import MaskableDistribution, make_masked_proba_distribution
    from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(format_missing_extra("XLVINMaskablePolicy", "sb3-contrib", "contrib")) from error

ActionMasks = np.ndarray | None  # True for each valid action, in sb3-contrib's layout; None allows every action


# MaskablePPO checks `isinstance`. A virtual subclass passes, and avoids running two constructors that build networks.
@MaskableActorCriticPolicy.register
class XLVINMaskablePolicy(XLVINPolicy):
    """`XLVINPolicy` with invalid action masking, for sb3-contrib's MaskablePPO. It requires the `contrib` extra.

    The mask applies to the action that is selected. Unlike under `XLVIN`, the deeper levels of the search can include
    invalid actions.

    :param observation_space: The observation space. See `XLVINPolicy` for the supported types.
    :param action_space: A `Discrete`, `MultiDiscrete` or `MultiBinary` space.
    :param lr_schedule: A function from the remaining progress (1 to 0) to the learning rate.
    :param kwargs: The keywords of `XLVINPolicy`. For a `Discrete` space with at most 1,024 actions, `proposal` defaults
        to `"all"` (the search expands every action) unless `candidates` (the number of actions to sample) is given.
    :raises InputError: If a space is unsupported or a planner keyword is invalid.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        if isinstance(action_space, spaces.Box):
            raise InputError(
                f"XLVINMaskablePolicy requires a discrete action space, got {action_space}. Use XLVINPolicy with XLVIN "
                "or PPO, or XLVINSACPolicy with SAC."
            )
        can_enumerate_actions = isinstance(action_space, spaces.Discrete) and action_space.n <= MAX_ENUMERATED_ACTIONS
        if can_enumerate_actions and kwargs.get("candidates") is None and kwargs.get("proposal", "auto") == "auto":
            kwargs["proposal"] = "all"  # a sampled subset of the actions might contain no valid one
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self.action_dist = cast(Distribution, make_masked_proba_distribution(action_space))

    def _make_distribution(self, logits: Tensor, actor_features: Tensor) -> Distribution:
        return self.action_dist.proba_distribution(logits)

    @limit_to_one_thread
    def forward(
        self, obs: Tensor, deterministic: bool = False, action_masks: ActionMasks = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Like `XLVINPolicy.forward`, restricted to the actions for which `action_masks` is True."""
        # The plan cache may hold the exploration policy's plans. `deterministic` bypasses it to use the greedy policy.
        distribution, values = self._compute_distribution_and_values(obs, use_plan_cache=not deterministic)
        actions = _apply_masks(distribution, action_masks).get_actions(deterministic)
        return actions.reshape(-1, *(self.action_space.shape or ())), values, distribution.log_prob(actions)

    @limit_to_one_thread
    def evaluate_actions(
        self, obs: PyTorchObs, actions: Tensor, action_masks: ActionMasks = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Like `XLVINPolicy.evaluate_actions`, restricted to the actions for which `action_masks` is True."""
        distribution, values = self._compute_distribution_and_values(obs)
        return values, _apply_masks(distribution, action_masks).log_prob(actions), distribution.entropy()

    def get_distribution(self, obs: PyTorchObs, action_masks: ActionMasks = None) -> Distribution:
        """Return the action distribution for `obs`, restricted to the actions for which `action_masks` is True."""
        return _apply_masks(self._compute_distribution_and_values(obs)[0], action_masks)


def _apply_masks(distribution: Distribution, action_masks: ActionMasks) -> Distribution:
    """Mask `distribution` in place, and return it."""
    if action_masks is not None:
        cast(MaskableDistribution, distribution).apply_masking(action_masks)
    return distribution
