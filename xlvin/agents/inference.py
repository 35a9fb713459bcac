"""Run inference on a model of any SB3 algorithm without changing its training mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from xlvin.agents.planner_mixin import PlannerMixin, find_planner_modules
from xlvin.errors import InputError


def get_acting_module(model: BaseAlgorithm) -> PlannerMixin:
    """Return the module whose planner selects the model's actions: the policy, DQN's Q-network or SAC's actor.

    :raises InputError: If `model` is not an SB3 algorithm, has no planner, or could not read its executor file or world
        model file.
    """
    if not isinstance(model, BaseAlgorithm):
        raise InputError(f"model must be an algorithm such as XLVIN or PPO, got {type(model).__name__}.")
    if not (planner_modules := find_planner_modules(model.policy)):
        raise InputError(
            f"model.policy is {type(model.policy).__name__}, which has no planner. Pass a model with an xlvin policy."
        )
    planner_modules[0].raise_deferred_file_error()
    return planner_modules[0]


@contextmanager
def use_inference_mode(model: BaseAlgorithm) -> Iterator[None]:
    """Put the policy in evaluation mode and disable gradients. On exit, restore each submodule's `training` flag."""
    training_flags = {module: module.training for module in model.policy.modules()}
    model.policy.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in training_flags.items():
            module.training = was_training


def predict_deterministically(model: BaseAlgorithm, observation: Any, **predict_kwargs: Any) -> np.ndarray:
    """Return the action of `model.predict(observation, deterministic=True)`, and restore the policy's training mode."""
    with use_inference_mode(model):
        return model.predict(observation, deterministic=True, **predict_kwargs)[0]
