"""Pass an env's action masks to the models whose `predict` takes them."""

import inspect
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm


def accepts_action_masks(model: BaseAlgorithm) -> bool:
    """Return whether `model.predict` takes `action_masks`, as those of XLVIN and MaskablePPO do."""
    return "action_masks" in inspect.signature(model.predict).parameters


def uses_action_masks(model: BaseAlgorithm, env: gym.Env) -> bool:
    """Return whether `env` has discrete actions and an `action_masks` method, and `model` accepts the masks."""
    has_masks = not isinstance(env.action_space, gym.spaces.Box) and env.has_wrapper_attr("action_masks")
    return has_masks and accepts_action_masks(model)


def read_action_masks(env: gym.Env) -> np.ndarray:
    """Return a copy of the masks for the current observation of `env`, shape `[mask size]`."""
    return np.array(env.get_wrapper_attr("action_masks")())


def make_mask_kwargs(action_masks: np.ndarray | None) -> dict[str, Any]:
    """Return the keyword arguments of `predict` for `action_masks`. Most algorithms reject the keyword even as None."""
    return {} if action_masks is None else {"action_masks": action_masks}
