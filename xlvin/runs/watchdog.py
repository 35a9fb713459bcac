"""Save a run and exit when its env hangs after a stop signal."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsFloat

import gymnasium as gym

ENV_CALL_TIMEOUT_SECONDS = 5.0  # below the 10 seconds after which Docker follows SIGTERM with SIGKILL
POLL_INTERVAL_SECONDS = 0.05


class EnvWatchdog:
    """After a termination signal, save the run and exit if an env call blocks for `ENV_CALL_TIMEOUT_SECONDS`.

    The watchdog is a thread, because Python runs no signal handler while the main thread is blocked in native code.
    The model does not change during an env call, so the watchdog thread can save it safely.

    :param get_termination_signal: Returns the number of the termination signal, or None if none has arrived.
    """

    def __init__(self, get_termination_signal: Callable[[], int | None]) -> None:
        self.get_termination_signal = get_termination_signal
        # Set by the training loop. It saves a checkpoint and returns a message for the user.
        self.save_run: Callable[[], str] = lambda: "Training had not started."
        self.env_error: BaseException | None = None  # the last exception that an env call raised
        self._call_id: object | None = None  # identifies the env call in progress
        self._lock = threading.Lock()  # keeps the main thread inside its env call while the run is saved

    @contextmanager
    def run_thread(self) -> Iterator[None]:
        """Monitor env calls for the duration of the block."""
        stop_event = threading.Event()
        thread = threading.Thread(target=self._poll_until, args=(stop_event,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def call_env[**Parameters, Result](
        self, function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        """Call `function`, which runs the env's code, under the timeout."""
        try:
            self._call_id = object()
            return function(*args, **kwargs)
        except BaseException as error:
            self.env_error = error
            raise
        finally:
            with self._lock:
                self._call_id = None

    def _poll_until(self, stop_event: threading.Event) -> None:
        call_id, deadline = None, 0.0
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            if (signal_number := self.get_termination_signal()) is None:
                continue
            with self._lock:
                if self._call_id is not call_id:
                    call_id, deadline = self._call_id, time.monotonic() + ENV_CALL_TIMEOUT_SECONDS
                elif call_id is not None and time.monotonic() > deadline:
                    self._save_and_exit(signal_number)

    def _save_and_exit(self, signal_number: int) -> None:
        try:
            signal_name = signal.Signals(signal_number).name
            cause = f"The env did not return within {ENV_CALL_TIMEOUT_SECONDS:g} seconds of {signal_name}."
            print("Error:", cause, self.save_run(), file=sys.stderr, flush=True)
        finally:
            os._exit(128 + signal_number)


class WatchdogWrapper(gym.Wrapper):
    """Route the `reset`, `step` and `close` calls of `env` through `watchdog`."""

    def __init__(self, env: gym.Env, watchdog: EnvWatchdog) -> None:
        super().__init__(env)
        self.watchdog = watchdog

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self.watchdog.call_env(self.env.reset, **kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        return self.watchdog.call_env(self.env.step, action)

    def close(self) -> None:
        self.watchdog.call_env(self.env.close)
