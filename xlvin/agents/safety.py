"""Apply a user's constraint function and fallback policy to a batch of proposed actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from xlvin.datasets.arrays import convert_actions
from xlvin.datasets.masks import check_actions_allowed
from xlvin.errors import InputError
from xlvin.planning.constraints import SafetyFilter
from xlvin.planning.data.observations import split_into_dict
from xlvin.planning.planner import Planner

FallbackPolicy = Callable[[Any], Any]  # one observation to one action, in the env's units


@dataclass
class SafetyLayer:
    """The last stage of selecting an action, in training and in `predict`.

    :param safety_filter: The filter of the constraint function, if there is one.
    :param fallback_policy: Acts during the warm-up, and where the filter finds no safe action.
    :param replacement_count: The number of actions that the filter has replaced by a safe one.
    :param fallback_count: The number of times that the filter has found no safe action.
    """

    safety_filter: SafetyFilter | None = None
    fallback_policy: FallbackPolicy | None = None
    replacement_count: int = 0
    fallback_count: int = 0

    def restrict_actions(
        self, planner: Planner, inputs: Tensor, actions: np.ndarray, masks: Tensor | None
    ) -> np.ndarray:
        """Return the actions to execute in place of `actions`. The arguments are those of `filter_actions`."""
        if not planner.decoder.adds_plan_advantages:  # the world model is untrained
            return actions if self.fallback_policy is None else self.call_fallback_policy(planner, inputs, masks)
        if self.safety_filter is None:
            return actions
        actions, is_replaced, is_safe = self.safety_filter.filter_actions(planner, inputs, actions, masks)
        self.replacement_count += int((is_replaced & is_safe).sum())
        self.fallback_count += int((~is_safe).sum())
        if self.fallback_policy is not None and not is_safe.all():
            rows = np.flatnonzero(~is_safe).tolist()
            actions[rows] = self.call_fallback_policy(planner, inputs[rows], None if masks is None else masks[rows])
        return actions

    def call_fallback_policy(self, planner: Planner, inputs: Tensor, masks: Tensor | None) -> np.ndarray:
        """Return the fallback policy's action for each of the encoder's `inputs`.

        :raises InputError: If an action is outside the action space, or is masked.
        """
        assert self.fallback_policy is not None
        space, action_space = planner.observation_space, planner.actions.space
        batch = split_into_dict(planner.remove_histories(inputs).cpu(), space)

        def get_observation(row: int) -> Any:
            if isinstance(batch, dict):
                return {key: entry[row].numpy().astype(space[key].dtype) for key, entry in batch.items()}  # type: ignore[index]
            return batch[row].numpy().astype(space.dtype).reshape(space.shape or ())[()]

        proposals = [self.fallback_policy(get_observation(row)) for row in range(len(inputs))]
        try:
            actions = convert_actions(proposals, action_space)
            if masks is not None:
                check_actions_allowed(action_space, actions, masks.cpu().numpy())
        except InputError as error:
            raise InputError(f"fallback_policy returned an invalid action: {error}") from error
        return actions
