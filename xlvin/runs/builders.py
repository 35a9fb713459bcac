"""Build a run's env, model and callbacks from its settings."""

import inspect
import math
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any, SupportsFloat, cast

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from xlvin.agents.callback import WorldModelCallback
from xlvin.agents.policy import XLVINPolicy
from xlvin.agents.spaces import check_spaces
from xlvin.env_factory import make_env
from xlvin.errors import InputError
from xlvin.runs.directory import ALGORITHMS, Run, RunSettings
from xlvin.runs.watchdog import EnvWatchdog, WatchdogWrapper

MAX_PPO_ROLLOUT_STEPS = 2048  # summed over all envs


class UnroundedMonitor(Monitor):
    """A `Monitor` that reports exact episode returns. SB3's rounds to 6 decimals, which turns 1e-9 into 0."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            info["episode"]["r"] = self.episode_returns[-1]
        return observation, reward, terminated, truncated, info


@contextmanager
def open_training_env(settings: RunSettings, watchdog: EnvWatchdog) -> Iterator[VecEnv]:
    """Yield a `DummyVecEnv` of `settings.envs` monitored envs, and close it when the block exits.

    :param settings: The run's settings.
    :param watchdog: Times every env call. Its thread runs for the duration of the block.
    :raises InputError: If the env cannot be created or has an unsupported space.
    """

    def make_monitored_env() -> Monitor:
        env = watchdog.call_env(make_env, settings.env_id, settings.env_kwargs)
        check_spaces(env.observation_space, env.action_space)
        return UnroundedMonitor(WatchdogWrapper(env, watchdog))

    with watchdog.run_thread(), closing(DummyVecEnv([make_monitored_env] * settings.envs)) as env:
        yield env


def create_model(settings: RunSettings, env: VecEnv) -> BaseAlgorithm:
    """Create an untrained model on the CPU.

    :param settings: The run's settings.
    :param env: The training env. It is reset once, and then seeded with `settings.seed`.
    :return: An instance of `settings.algorithm` with an `XLVINPolicy`.
    :raises InputError: If `settings.policy_kwargs` has an invalid value or names an unusable file.
    """
    algorithm_class = ALGORITHMS[settings.algorithm]
    with warnings.catch_warnings():
        # SB3 warns if batch_size does not divide the rollout. The last minibatch is then smaller, which is harmless.
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")
        model = algorithm_class(
            XLVINPolicy,
            env,
            policy_kwargs=dict(settings.policy_kwargs),
            gamma=settings.gamma,
            seed=settings.seed,
            device="cpu",
            **_compute_rollout_kwargs(settings, settings.steps),
        )
    policy = cast(XLVINPolicy, model.policy)
    policy.raise_deferred_file_error()  # the constructor does not raise for an unreadable executor or world model file
    if settings.world_model:
        # In fitted mode, the planner's world model is fitted to transitions, not trained by the policy gradient.
        # `WorldModelCallback` would switch only in `learn`, after settings.json has recorded the policy's settings.
        policy.switch_to_fitted_mode()
    env.reset()  # some envs validate their keyword arguments only on reset
    env.seed(settings.seed)
    return model


def load_model_for_resume(run: Run, env: VecEnv, trust_code: bool) -> BaseAlgorithm:
    """Load a run's checkpoint and prepare it for further training.

    :param run: The run to resume.
    :param env: The training env.
    :param trust_code: See `Run.load_model`.
    :return: The model, attached to `env` and seeded from the run's seed and step count.
    :raises InputError: If the checkpoint cannot be loaded, or its spaces differ from those of `env`.
    """
    remaining_steps = run.settings.steps - run.steps_taken
    model = run.load_model(trust_code=trust_code, **_compute_rollout_kwargs(run.settings, remaining_steps))
    try:
        model.set_env(env)
    except ValueError as error:
        raise InputError(f"{run.settings.env_id} has changed since the run started. {error}") from error
    # Reusing the original seed would repeat the initial states of the run's first episodes.
    model.set_random_seed(int(np.random.default_rng([run.settings.seed, run.steps_taken]).integers(2**31)))
    return model


def make_world_model_callbacks(settings: RunSettings) -> list[WorldModelCallback]:
    """Return `[WorldModelCallback()]` for PPO or A2C with a world model, or else `[]`. XLVIN needs no callback."""
    return [WorldModelCallback()] if settings.world_model and settings.algorithm != "xlvin" else []


def collect_hyperparameters(settings: RunSettings, model: BaseAlgorithm) -> dict[str, Any]:
    """Collect the effective hyperparameters of a run, including defaults, for `resolved` in `settings.json`.

    :param settings: The run's settings.
    :param model: The result of `create_model`.
    :return: The hyperparameters under `algorithm`, `policy` and `world_model`. The last holds the settings of
        the `WorldModelCallback`, or None if the run has none.
    """
    policy = cast(XLVINPolicy, model.policy)
    callbacks = make_world_model_callbacks(settings)
    arguments: dict[str, Any] = {
        name: getattr(model, name) for name in inspect.signature(type(model)).parameters if hasattr(model, name)
    }
    if "clip_range" in arguments:  # PPO converts it to a schedule of the remaining progress
        arguments["clip_range"] = arguments["clip_range"](1.0)
    return {
        "algorithm": {name: value for name, value in arguments.items() if isinstance(value, int | float | None)},
        "policy": {**asdict(policy.settings), "net_arch": policy.net_arch},
        "world_model": {"fit_every": callbacks[0].fit_every, **asdict(callbacks[0].settings)} if callbacks else None,
    }


def _compute_rollout_kwargs(settings: RunSettings, remaining_steps: int) -> dict[str, Any]:
    """Return the `n_steps` that splits `remaining_steps` into equal PPO rollouts, since PPO stops only between them."""
    if settings.algorithm != "ppo":
        return {}
    rollout_count = math.ceil(remaining_steps / MAX_PPO_ROLLOUT_STEPS)
    return {"n_steps": max(math.ceil(remaining_steps / rollout_count / settings.envs), 2)}
