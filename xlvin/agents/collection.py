"""Pass SB3's transitions to the planner's `Learner`. `XLVIN` and `WorldModelCallback` share these functions.

Transitions are stored *raw*, that is, without `VecNormalize`'s scaling, because its statistics change during training.
The exception is a wrapper outside `VecNormalize` that changes the observation space, such as `VecFrameStack`.
Observations are stored *packed*, in the array format of `xlvin.agents.packing`. A *fit* is one round of training
the planner's encoder, world model, critic and actor on the stored transitions.
"""

from dataclasses import replace
from os import PathLike
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from xlvin.agents.packing import check_finite_observations, pack_observations, unpack_observations
from xlvin.agents.planner_mixin import PlannerMixin, find_planner_modules
from xlvin.agents.terminal_observations import (
    RAW_TERMINAL_OBSERVATION_KEY,
    ArrayReuseDetector,
    install_terminal_observation_hooks,
)
from xlvin.errors import InputError
from xlvin.planning.config import LearnerConfig
from xlvin.planning.data.buffer import Transitions
from xlvin.planning.data.observations import concatenate_entries
from xlvin.planning.data.training_data import ObservationTransform
from xlvin.planning.grid.assumptions import GridAssumptionError
from xlvin.planning.grid.search import GridSearch
from xlvin.planning.learner import DEFAULT_LEARNING_RATE, Learner
from xlvin.planning.world_model_files import write_world_model


def get_observation_normalizer(model: BaseAlgorithm) -> VecNormalize | None:
    """Return the `VecNormalize` that normalizes the policy's observations.

    Return None if there is none, or if an outer wrapper such as `VecFrameStack` changes the observation space.
    """
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs and normalizer.observation_space == model.observation_space:
        return normalizer
    return None


def get_or_create_learner(
    model: BaseAlgorithm, module: PlannerMixin, config: LearnerConfig, seed: int | None, previous: Learner | None
) -> Learner:
    """Return a `Learner` for the planner of `module`. The algorithm's loss then trains only its decoder.

    :param model: The algorithm whose policy contains `module`.
    :param module: The module that selects the actions.
    :param config: The hyperparameters.
    :param seed: The seed of a new learner.
    :param previous: It is returned, with its optimizer state and its `rng`, if it has the same planner and `config`.
    :raises InputError: If the env of `model` uses `VecNormalize` in a way that the planner does not support.
    """
    if module.settings.graph == "grid" and get_observation_normalizer(model) is not None:
        raise InputError(
            "VecNormalize has norm_obs=True, which normalizes each map cell separately, but the grid planner requires "
            "a cell type to have the same values at every position. Pass norm_obs=False to VecNormalize, or "
            'graph="tree" in policy_kwargs.'
        )
    normalizer = model.get_vec_normalize_env()
    space = model.observation_space
    if (
        isinstance(space, spaces.Dict)
        and normalizer is not None
        and normalizer.norm_obs
        and normalizer.observation_space != space
    ):
        raise InputError(
            "VecNormalize is inside a wrapper that changes the Dict observation space, so the raw observations cannot "
            "be recovered. Make it the outermost wrapper, as in VecNormalize(VecTransposeImage(env), ...) or "
            "VecNormalize(VecFrameStack(env, ...), ...)."
        )
    planner = module.switch_to_fitted_mode()
    if previous is not None and previous.planner is planner and previous.config == config:
        return previous
    return Learner(planner, config, seed)


def get_observation_transform(model: BaseAlgorithm) -> ObservationTransform:
    """Return the function that converts stored observations to the planner's input.

    It unpacks them, applies the current statistics of `VecNormalize`, and concatenates the entries of a `Dict`.
    """
    normalizer = get_observation_normalizer(model)
    space = model.observation_space
    dtype = find_planner_modules(model.policy)[0].planner.observation_dtype

    def transform_observations(packed_observations: np.ndarray) -> Any:
        observations = unpack_observations(packed_observations, space)
        if normalizer is not None:
            observations = normalizer.normalize_obs(observations)
        return concatenate_entries(observations, space, dtype) if isinstance(observations, dict) else observations

    return transform_observations


def get_raw_observations(model: BaseAlgorithm, policy_observations: Any) -> np.ndarray:
    """Return a raw, packed copy of each env's current observation.

    :param model: The algorithm whose env returned the observations.
    :param policy_observations: The current observations as the policy receives them, which may be normalized.
    """
    normalizer = get_observation_normalizer(model)
    raw_observations = policy_observations if normalizer is None else normalizer.get_original_obs()
    return pack_observations(raw_observations, model.observation_space)


class TransitionCollector:
    """Convert the steps of the env of `model` to raw transitions. Create it before the env's next step."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self.env, self._observation_space = cast(VecEnv, model.env), model.observation_space
        self._normalizer = model.get_vec_normalize_env()
        self._array_reuse_detector = ArrayReuseDetector(self.env)
        install_terminal_observation_hooks(self.env, self._normalizer)

    def store_transitions(
        self,
        learner: Learner,
        model: BaseAlgorithm,
        observations: np.ndarray,
        actions: np.ndarray,
        step_result: VecEnvStepReturn,
        masks: np.ndarray | None = None,
    ) -> np.ndarray:
        """Add one transition per env to the learner's buffer, except a truncated one whose next observation is lost.

        :param learner: The owner of the buffer.
        :param model: The algorithm that stepped the envs.
        :param observations: The raw, packed observations before the step, shape [n_envs, ...].
        :param actions: The actions that the envs received, shape [n_envs, ...].
        :param step_result: The return value of `VecEnv.step`.
        :param masks: The action masks before the step, shape [n_envs, mask_size].
        :return: The raw, packed observations after the step, to pass as `observations` in the next call.
        :raises InputError: If an observation or a reward is NaN or infinite.
        """
        policy_observations, rewards, dones, infos = step_result
        if self._normalizer is not None:
            rewards = self._normalizer.get_original_reward()
        space = self._observation_space
        current_observations = get_raw_observations(model, policy_observations)
        next_observations = current_observations.copy()
        terminated = np.array(dones, bool)
        is_valid = np.ones(len(dones), bool)
        for index in np.flatnonzero(dones):  # after an automatic reset, the current observation starts the next episode
            terminated[index] = not infos[index].get("TimeLimit.truncated", False)
            key = "terminal_observation" if get_observation_normalizer(model) is None else RAW_TERMINAL_OBSERVATION_KEY
            is_lost = infos[index].get(key) is None
            if not is_lost:
                next_observations[index] = pack_observations(infos[index][key], space)[0]
                is_lost = self._array_reuse_detector.record_episode_end(
                    observations[index], next_observations[index], current_observations[index]
                )
            is_valid[index] = terminated[index] or not is_lost  # no value is bootstrapped after a termination
        # `first_step` is for the error message: the 1-based number of the first env's transition among all stored ones.
        first_step = learner.buffer.added_count + 1
        for batch in (observations, next_observations):
            check_finite_observations(batch, space, first_step)
        actions = learner.planner.actions.cast_to_space(actions)
        transitions = Transitions(observations, actions, np.asarray(rewards, np.float32), next_observations, terminated)
        learner.buffer.add(transitions, is_valid, masks)
        check_finite_observations(current_observations, space, first_step)  # those from a reset
        return current_observations


def fit_planner(
    learner: Learner, model: OnPolicyAlgorithm | OffPolicyAlgorithm, learning_rate: float = DEFAULT_LEARNING_RATE
) -> tuple[Learner, dict[str, float]]:
    """Train the planner on the stored transitions.

    If `graph="auto"` selected the grid planner and the transitions contradict its assumptions, a tree planner with the
    same transitions replaces it.

    :param learner: The planner's trainer.
    :param model: The algorithm that provides the discount factor and the observation normalizer.
    :param learning_rate: The base learning rate.
    :return: The learner to use from now on, and the metrics of the fit.
    """
    module = find_planner_modules(model.policy)[0]
    requested = module._planner_kwargs
    has_fallback = requested.get("graph", "auto") == "auto" and module.settings.cell_size is None
    if isinstance(learner.search, GridSearch):
        learner.search.has_fallback = has_fallback
    try:
        return learner, learner.fit(model.gamma, get_observation_transform(model), learning_rate)
    except GridAssumptionError:
        if not has_fallback:
            raise
    if model.verbose >= 1:
        print('The observations are not a static map with an agent. Switching to graph="tree".')
    settings = replace(module.settings, graph="tree", proposal=requested.get("proposal", "auto"))
    tree_learner = Learner(module.restart_planner(settings), learner.config)
    tree_learner.rng, tree_learner.relabel = learner.rng, learner.relabel
    return fit_planner(tree_learner, model, learning_rate)


def log_fit_metrics(model: BaseAlgorithm, metrics: dict[str, float], fit_count: int) -> None:
    """Record `metrics`, and `fit_count`, the number of fits so far, under `world_model/` in the logger of `model`."""
    for name, value in {**metrics, "fits": fit_count}.items():
        model.logger.record(f"world_model/{name}", value)


def save_world_model(model: BaseAlgorithm, path: str | PathLike[str]) -> None:
    """Save a world model, critic and actor that were trained on state vectors, for reuse with image observations.

    To reuse them, pass `policy_kwargs={"world_model": path}` to a new model. It keeps them frozen and trains only an
    encoder. Both envs must have the same actions, dynamics and rewards.

    :param model: A trained `XLVIN`, or an algorithm that was trained with `WorldModelCallback`.
    :param path: The safetensors file to create.
    :raises InputError: If `model` has no planner, or its planner has no trained neural world model of state vectors.
    :raises FileExistsError: If `path` exists.
    """
    if not (planner_modules := find_planner_modules(model.policy)):
        raise InputError(
            f"model.policy is {type(model.policy).__name__}, which has no planner. Pass a model with an xlvin policy."
        )
    write_world_model(planner_modules[0].planner, get_observation_transform(model), path)
