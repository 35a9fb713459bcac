"""`xlvin train` with an env that exits, hangs or forks."""

import csv
from pathlib import Path

import pytest
from processes import run_command, run_in_child_process

from xlvin.cli import main
from xlvin.runs.directory import Run

ENV_MODULE_SOURCE = """
import ctypes, multiprocessing, os, signal, sys, threading, time

import gymnasium as gym
import numpy as np

from xlvin.runs import watchdog

watchdog.ENV_CALL_TIMEOUT_SECONDS = 0.3


def schedule_signals(*signal_numbers):
    for position, signal_number in enumerate(signal_numbers, 1):
        threading.Timer(0.1 * position, os.kill, (os.getpid(), signal_number)).start()


def hang_in_native_code():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # the second call deadlocks, and no signal interrupts it
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def terminate_forked_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    time.sleep(0.2)
    child.terminate()
    child.join()
    time.sleep(0.5)


FAULTS = {
    "none": lambda: None,
    "exit": sys.exit,
    "sleep": lambda: (schedule_signals(signal.SIGTERM), time.sleep(60)),
    "deadlock": lambda: (schedule_signals(signal.SIGTERM), hang_in_native_code()),
    "interrupt_once": lambda: (schedule_signals(signal.SIGINT), time.sleep(1)),
    "interrupt_twice": lambda: (schedule_signals(signal.SIGINT, signal.SIGINT), time.sleep(60)),
    "fork": terminate_forked_child,
}


class FailingEnv(gym.Env):
    '''Calls FAULTS[fault] in `method`: "constructor", "close", or "step" at step 23.'''

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault="none", method="step", reward=1.0):
        self.inject_fault = FAULTS[fault]
        self.method = method
        self.reward = reward
        self.step_count = 0
        if method == "constructor":
            self.inject_fault()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == 23 and self.method == "step":
            self.inject_fault()
        return np.zeros(1, np.float32), self.reward, False, False, {}

    def close(self):
        if self.method == "close":
            self.inject_fault()


gym.register("Failing-v0", FailingEnv, max_episode_steps=5)
"""
TRAIN_COMMAND = "train failing_env:Failing-v0 --steps 30 --out run"


@pytest.fixture(autouse=True)
def write_env_module_to_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("failing_env.py").write_text(ENV_MODULE_SOURCE)


def count_saved_steps():
    """Return the checkpoint's step count, and assert that the model and its transition buffer agree with it."""
    run = Run.open(Path("run"))
    model = run.load_model()
    assert run.steps_taken == model.num_timesteps == len(model.policy.planner.transitions)
    return run.steps_taken


@pytest.mark.parametrize("algorithm", ["xlvin", "ppo"])
@pytest.mark.parametrize(
    ("fault", "expected_exit_code", "expected_message"),
    [
        ("exit", 1, "sys.exit(None) was called in step"),
        ("sleep", 143, "did not return within 0.3 seconds of SIGTERM"),
        ("deadlock", 143, "did not return within 0.3 seconds of SIGTERM"),
    ],
)
def test_train_saves_completed_steps_when_env_exits_or_hangs(algorithm, fault, expected_exit_code, expected_message):
    exit_code, output = run_in_child_process(
        run_command, f"{TRAIN_COMMAND} --algorithm {algorithm} --env-kwarg fault={fault}"
    )
    assert (exit_code, count_saved_steps()) == (expected_exit_code, 22)
    assert expected_message in output
    assert "saved at step 22" in output


@pytest.mark.parametrize(
    ("fault", "expected_exit_code", "expected_steps"),
    [("interrupt_once", 130, 23), ("interrupt_twice", 130, 22), ("fork", 0, 30)],
)
def test_env_step_is_aborted_by_second_sigint_but_not_by_first_or_by_signal_to_child(
    fault, expected_exit_code, expected_steps
):
    exit_code, output = run_in_child_process(run_command, f"{TRAIN_COMMAND} --env-kwarg fault={fault}")
    assert (exit_code, count_saved_steps()) == (expected_exit_code, expected_steps), output


def test_sigterm_stops_hung_env_constructor_or_close():
    command = f"{TRAIN_COMMAND} --env-kwarg fault=sleep"
    assert run_in_child_process(run_command, f"{command} --env-kwarg method=constructor")[0] == 143
    assert not Path("run").exists()
    assert run_in_child_process(run_command, f"{command} --env-kwarg method=close")[0] == 143
    assert count_saved_steps() == 30


def test_small_returns_are_logged_without_rounding():
    assert run_in_child_process(run_command, f"{TRAIN_COMMAND} --env-kwarg reward=1e-9")[0] == 0
    assert Run.open(Path("run")).read_episodes()[1].tolist() == pytest.approx([5e-9] * 6, abs=0)
    with Path("run/progress.csv").open() as file:
        assert float(next(csv.DictReader(file))["rollout/ep_rew_mean"]) == pytest.approx(5e-9, abs=0)


def test_path_arguments_expand_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train_arguments = ["train", "CartPole-v1", "--steps=5", "--algorithm=a2c", "--no-world-model", "--out=~/run"]
    for arguments in (
        train_arguments,
        ["train", "--resume", "~/run", "--steps=10"],
        ["evaluate", "~/run", "--episodes=1"],
    ):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(arguments)
    assert Run.open(tmp_path / "home" / "run").steps_taken == 10
    assert not Path("~").exists()


def test_train_and_evaluate_succeed_if_env_close_calls_sys_exit():
    assert run_in_child_process(run_command, f"{TRAIN_COMMAND} --env-kwarg fault=exit --env-kwarg method=close")[0] == 0
    exit_code, output = run_in_child_process(main, ["evaluate", "run", "--episodes=2", "--no-curve"])
    assert exit_code == 0
    assert "mean return 5 " in output
