"""Preserve the last observation of each episode, which SB3's automatic reset and `VecNormalize` can corrupt.

The hooks here are instance attributes of the envs. A wrapper would change the chain of wrappers, on which
`VecEnv.set_attr` and SB3's `sync_envs_normalization` depend.
"""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

RAW_TERMINAL_OBSERVATION_KEY = "raw_terminal_observation"  # in `info`; the value before `VecNormalize` clips it
ARRAY_REUSE_WARNING_EPISODES = 10


class _OutputHook:
    """A callable that applies `hook` to the return value of `method`."""

    def __init__(self, method: Callable[..., Any], hook: Callable[[Any], Any]) -> None:
        self.method, self.hook = method, hook

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.hook(self.method(*args, **kwargs))


def install_terminal_observation_hooks(env: VecEnv, normalizer: VecNormalize | None) -> None:
    """Make `env` report exact terminal observations. A second call has no effect.

    :param env: If its base is a `DummyVecEnv`, each env's terminal observation is copied before the automatic reset.
    :param normalizer: If given, its input is also stored in `info[RAW_TERMINAL_OBSERVATION_KEY]`.
    """
    if isinstance(base_env := env.unwrapped, DummyVecEnv):
        for single_env in base_env.envs:
            _add_output_hook(single_env, "step", _copy_terminal_observation)
    if normalizer is not None:
        _add_output_hook(normalizer.venv, "step_wait", _record_raw_terminal_observations)


def _add_output_hook(instance: object, method_name: str, hook: Callable[[Any], Any]) -> None:
    if not isinstance(method := getattr(instance, method_name), _OutputHook):
        setattr(instance, method_name, _OutputHook(method, hook))


def _copy_terminal_observation(step_result: tuple[Any, ...]) -> tuple[Any, ...]:
    observation, reward, terminated, truncated, info = step_result
    return deepcopy(observation) if terminated or truncated else observation, reward, terminated, truncated, info


def _record_raw_terminal_observations(step_result: VecEnvStepReturn) -> VecEnvStepReturn:
    for info in step_result[3]:
        if "terminal_observation" in info:
            info[RAW_TERMINAL_OBSERVATION_KEY] = info["terminal_observation"]
    return step_result


class ArrayReuseDetector:
    """Detect envs in other processes whose `reset` overwrites the array that `step` returned.

    The terminal observation of such an env equals the next initial observation in every episode. That also holds for a
    periodic env with a fixed initial state, so it counts as evidence only once the initial observations have varied.

    :param env: The vectorized env. If its base is a `DummyVecEnv`, the hooks prevent the fault and nothing is detected.
    """

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self._may_reuse_array = not isinstance(env.unwrapped, DummyVecEnv)
        self._first_initial_observation: np.ndarray | None = None
        self._has_initial_observation_varied = False
        self._suspect_episode_count = 0

    def record_episode_end(self, previous: np.ndarray, terminal: np.ndarray, initial: np.ndarray) -> bool:
        """Update the evidence, and return whether `terminal` was overwritten. All observations are raw and packed.

        :param previous: The observation before the episode's last step.
        :param terminal: The terminal observation, as reported.
        :param initial: The first observation of the next episode.
        """
        self._may_reuse_array = self._may_reuse_array and np.array_equal(terminal, initial)
        if not self._may_reuse_array or np.array_equal(previous, terminal):
            return False
        if self._first_initial_observation is None:
            self._first_initial_observation = initial.copy()
        self._has_initial_observation_varied |= not np.array_equal(initial, self._first_initial_observation)
        self._suspect_episode_count += 1
        if self._suspect_episode_count == ARRAY_REUSE_WARNING_EPISODES:
            warnings.warn(
                f"In {ARRAY_REUSE_WARNING_EPISODES} consecutive episodes, terminal_observation equaled the first "
                "observation of the next episode. If the env modifies its observation array in place, return a copy "
                "from step(), or use DummyVecEnv.",
                stacklevel=2,
            )
        return self._has_initial_observation_varied
