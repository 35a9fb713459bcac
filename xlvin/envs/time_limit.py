"""Connect an env's size-dependent time limit to Gymnasium's `max_episode_steps`."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


class SyncTimeLimit(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Make `max_episode_steps` replace the env's default `max_steps`, and declare the effective limit in `spec`.

    `gym.make` does not pass `max_episode_steps` to the env's constructor. But it applies this wrapper after
    `TimeLimit`, so the value can be read from `env.spec`. If `max_steps` is given too, the smaller of the two applies.

    :param env: An env from `gym.make` that truncates its episodes at `env.unwrapped.max_steps`.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        base_env: Any = env.unwrapped
        requested_max_steps = env.spec.max_episode_steps if env.spec else None
        if (
            requested_max_steps
            and base_env.spec.kwargs.get("max_steps") is None
            and requested_max_steps > base_env.max_steps
        ):
            base_env.max_steps = requested_max_steps
            if hasattr(base_env, "fixed_max_steps"):  # BabyAI recomputes `max_steps`, initially 0, at each reset
                base_env.fixed_max_steps = True
        self._max_episode_steps = min(filter(None, (requested_max_steps, base_env.max_steps)), default=None)

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The env's spec, with the effective limit as `max_episode_steps`."""
        spec = super().spec
        return spec and replace(spec, max_episode_steps=self._max_episode_steps)
