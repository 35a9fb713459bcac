"""Create an env from its id and keyword arguments, and check that a model can act in it."""

import warnings
from contextlib import suppress
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm

from xlvin.errors import InputError, format_missing_extra
from xlvin.user_modules import add_working_directory_to_path

EXTRA_BY_MODULE = {"mujoco": "mujoco", "Box2D": "box2d", "ale_py": "atari"}


class _IgnoreExitOnClose(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Suppress a `sys.exit()` in the env's `close`, which would end an xlvin command before it reports its result."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)  # so that `gym.make(env.spec)` can recreate the wrapper
        gym.Wrapper.__init__(self, env)

    def close(self) -> None:
        with suppress(SystemExit):
            self.env.close()


def make_env(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env:
    """Return a new instance of a registered env.

    :param env_id: A Gymnasium id, or `module:id`, whose module may be in the working directory.
    :param env_kwargs: Keyword arguments for `gym.make`, in which `{"__tuple__": [...]}` encodes a tuple.
    :raises InputError: If the env is not registered, requires an extra that is missing, or its constructor raises.
    """
    add_working_directory_to_path(env_id)
    with warnings.catch_warnings(record=True) as deferred_warnings:  # so that a failure prints only its error line
        try:
            env = gym.make(env_id, **_decode_tuples(env_kwargs))
        except Exception as error:  # the env's constructor can raise anything
            for cause in (error, error.__cause__):
                if isinstance(cause, ModuleNotFoundError) and cause.name in EXTRA_BY_MODULE:
                    raise InputError(format_missing_extra(env_id, cause.name, EXTRA_BY_MODULE[cause.name])) from error
            raise InputError(f"Could not make the env {env_id!r}: {type(error).__name__}: {error}") from error
    for warning in deferred_warnings:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return _IgnoreExitOnClose(env)


def _decode_tuples(value: Any) -> Any:
    """Replace each `{"__tuple__": [...]}` in the JSON `value` with a tuple."""
    if isinstance(value, dict):
        entries = {key: _decode_tuples(entry) for key, entry in value.items()}
        return tuple(entries["__tuple__"]) if list(entries) == ["__tuple__"] else entries
    return list(map(_decode_tuples, value)) if isinstance(value, list) else value


def check_env_compatibility(model: BaseAlgorithm, env: gym.Env) -> None:
    """Raise `InputError` unless the spaces of `env` match those of `model`. With graph="grid", map sizes may differ."""
    if env.action_space != model.action_space:
        raise InputError(f"The env's actions are {env.action_space}, but the model's are {model.action_space}.")
    try:
        has_same_structure = _omit_boxes(model.observation_space) == _omit_boxes(env.observation_space)
        is_compatible = has_same_structure and bool(model.policy.obs_to_tensor(env.observation_space.sample()))
    except ValueError:
        is_compatible = False
    if not is_compatible:
        raise InputError(
            f"The env's observations are {env.observation_space}, but the model's are {model.observation_space}. "
            "Only the rows and columns of a map may differ, and only under the grid planner."
        )


def _omit_boxes(space: gym.Space) -> Any:
    """Return `space` with None for each Box. `obs_to_tensor` checks shapes, but not Dict keys or discrete sizes."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _omit_boxes(entry) for key, entry in space.items()}
    return None if isinstance(space, gym.spaces.Box) else space
