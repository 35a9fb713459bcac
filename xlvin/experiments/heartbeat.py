"""Send heartbeats from a job to the parent process, which kills the job if they stop."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from torch.optim.optimizer import register_optimizer_step_post_hook

from xlvin.experiments.processes import send_heartbeat


class HeartbeatWrapper(gym.Wrapper):
    """Send a heartbeat after the env's construction, and after each `reset`, `step` and `close`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        send_heartbeat()

    def reset(self, **kwargs: Any) -> Any:
        return _call_with_heartbeat(self.env.reset, **kwargs)

    def step(self, action: Any) -> Any:
        return _call_with_heartbeat(self.env.step, action)

    def close(self) -> None:
        _call_with_heartbeat(self.env.close)


def register_optimizer_heartbeat() -> None:
    """Send a heartbeat after each step of any optimizer in this process, since a long update makes no env steps."""
    register_optimizer_step_post_hook(lambda *_: send_heartbeat())


def _call_with_heartbeat(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    send_heartbeat()
    return result
