"""Call `predict` without side effects on the model, and record what its safety layer did."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from xlvin.agents.inference import get_acting_module, use_inference_mode
from xlvin.agents.policy import XLVINPolicy
from xlvin.agents.safety import SafetyLayer
from xlvin.evaluation.action_masks import make_mask_kwargs
from xlvin.planning.constraints import SafetyFilter
from xlvin.planning.planner import Planner

PolicyState = tuple[np.ndarray, ...] | None  # the `state` of `predict`
Intervention = Literal["safety_filter", "fallback_policy", "least_violation"]


class Decision(NamedTuple):
    """The result of `predict` for one observation. `Explanation` describes the first three fields."""

    action: np.ndarray
    proposed_action: np.ndarray
    intervention: Intervention | None
    next_state: PolicyState


class _RecordingSafetyLayer(SafetyLayer):
    """A safety layer for one call of `predict`, which keeps the actions that it received."""

    proposed_actions: np.ndarray | None = None

    def restrict_actions(
        self, planner: Planner, inputs: Tensor, actions: np.ndarray, masks: Tensor | None
    ) -> np.ndarray:
        self.proposed_actions = actions.copy()
        return super().restrict_actions(planner, inputs, actions, masks)

    @property
    def intervention(self) -> Intervention | None:
        if self.fallback_count:
            return "least_violation" if self.fallback_policy is None else "fallback_policy"
        return "safety_filter" if self.replacement_count else None


def predict_decision(
    model: BaseAlgorithm, observation: Any, state: PolicyState, action_masks: np.ndarray | None
) -> Decision:
    """Run `model.predict` deterministically. The policy's training mode and its safety counters do not change."""
    with use_inference_mode(model), _record_safety_layer(model) as safety:
        action, next_state = model.predict(
            observation, state, np.array([state is None]), deterministic=True, **make_mask_kwargs(action_masks)
        )
    cast_to_space = get_acting_module(model).planner.actions.cast_to_space
    proposed_action = action if safety.proposed_actions is None else safety.proposed_actions
    return Decision(
        cast_to_space(action)[0, ...], cast_to_space(proposed_action)[0, ...], safety.intervention, next_state
    )


def append_history(planner: Planner, observations: Tensor, state: PolicyState) -> Tensor:
    """Return the encoder's input for one concatenated observation, `[1, ...]`, and the `state` of `predict`."""
    return planner.append_histories(observations, None if state is None else np.asarray(state[0]), np.zeros(1, bool))


def get_safety_filter(model: BaseAlgorithm) -> SafetyFilter | None:
    """Return the filter of the model's constraint function, or None if it has none."""
    return model.policy.safety.safety_filter if isinstance(model.policy, XLVINPolicy) else None


@contextmanager
def _record_safety_layer(model: BaseAlgorithm) -> Iterator[_RecordingSafetyLayer]:
    """Replace the policy's safety layer by a recording one with the same functions, for the duration of the block."""
    if not isinstance(policy := model.policy, XLVINPolicy):  # the policies of DQN and SAC have no safety layer
        yield _RecordingSafetyLayer()
        return
    original = policy.safety
    policy.safety = recorder = _RecordingSafetyLayer(original.safety_filter, original.fallback_policy)
    try:
        yield recorder
    finally:
        policy.safety = original
