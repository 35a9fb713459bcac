"""Envs and jobs that fail in configurable ways.

Worker processes import this module, so it avoids the slow import of torch.
"""

import ctypes
import faulthandler
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

HANG_DURATION_SECONDS = 120  # longer than any timeout in the tests


def inject_fault(fault):
    """Trigger `fault`: "exit" (`os._exit`), "sys.exit", "hang", "segfault", or "raise...".

    A string that starts with "raise" becomes the message of a `RuntimeError`. Any other string has no effect.
    """
    if fault == "exit":
        os._exit(3)
    if fault == "sys.exit":
        sys.exit("simulator error")
    if fault == "hang":
        time.sleep(HANG_DURATION_SECONDS)
    if fault == "segfault":
        faulthandler.disable()
        ctypes.string_at(0)
    if fault.startswith("raise"):
        raise RuntimeError(fault)


def run_fake_job(job):
    """Return a result row with the string `job` and the process id, unless `job` names a fault for `inject_fault`.

    If `job` is the absolute path of a FIFO, open it and block. The FIFO's reader can then detect this process's exit.
    """
    inject_fault(job)
    if job.startswith("/"):
        with Path(job).open("w"):
            time.sleep(HANG_DURATION_SECONDS)
    return {"job_name": job, "pid": os.getpid()}


def wait_for_child_process(fifo_path):
    """Block on a child process that keeps `fifo_path` open, as a job would block on a hung simulator."""
    with Path(fifo_path).open("w") as fifo:
        subprocess.run(["sleep", str(HANG_DURATION_SECONDS)], stdout=fifo, check=False)


class FaultyEnv(gym.Env):
    """An env that fails in `reset` for chosen seeds.

    Observations are random. The reward is the sum of the action plus noise from the global generators of Python and
    numpy, so that tests can detect a change in their state.

    :param fault_directory: If this directory contains a file whose name is the seed, `reset` passes the file's text to
        `inject_fault`. In that text, `{module_path}` expands to this module's path, and `{cwd_entries}` to the names
        in the working directory.
    :param unused_option: Ignored. It lets a test change the env's keyword arguments without changing its behavior.
    :param observation_space: Defaults to a Box of shape [2].
    :param action_space: Defaults to Discrete(2).
    :param step_delay_seconds: The time for which each `step` sleeps.
    """

    def __init__(
        self, fault_directory=None, unused_option=None, observation_space=None, action_space=None, step_delay_seconds=0
    ):
        self.observation_space = observation_space or spaces.Box(-1, 1, (2,))
        self.action_space = action_space or spaces.Discrete(2)
        self.fault_directory = fault_directory
        self.step_delay_seconds = step_delay_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        if self.fault_directory and (fault_path := Path(self.fault_directory, str(seed))).exists():
            cwd_entries = sorted(path.name for path in Path().iterdir())
            inject_fault(fault_path.read_text().format(module_path=__file__, cwd_entries=cwd_entries))
        return self.observation_space.sample(), {}

    def step(self, action):
        time.sleep(self.step_delay_seconds)
        reward = float(np.sum(action)) + (random.random() + np.random.random()) / 100
        return self.observation_space.sample(), reward, False, False, {}


gym.register("Faulty-v0", FaultyEnv, max_episode_steps=5, reward_threshold=-1.0)


class ConstantRewardEnv(gym.Env):
    """An env with a constant reward and no declared time limit.

    :param length: The number of steps after which an episode terminates. If negative, episodes never terminate.
    :param reward: The reward of every step.
    """

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def __init__(self, length, reward=1.0):
        self.max_steps = length
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, self.reward, self.step_count == self.max_steps, False, {}


gym.register("ConstantReward-v0", ConstantRewardEnv)
