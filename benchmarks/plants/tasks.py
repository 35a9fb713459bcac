"""A heated tank and a job scheduler. `get_reference_action()` returns the action of a reference policy."""

from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from benchmarks.generality.industrial import StepResult


class HeaterEnv(gym.Env):
    """A tank with an unobserved jacket, a delayed heater and a noisy sensor. The action is the power in percent.

    The observation is the measured temperature, the setpoint, and `history_length` earlier measurements and powers.

    :ivar overheated_count: The number of steps, over all episodes, that ended above `MAX_TEMPERATURE`.
    """

    AMBIENT_TEMPERATURE = 20.0
    MAX_TEMPERATURE = 80.0
    GAIN = 0.9  # the steady-state rise in temperature per percent of power
    DELAY_STEPS = 2
    SENSOR_NOISE_STD = 0.5

    def __init__(self, history_length: int) -> None:
        self.history_length, self.overheated_count = history_length, 0
        self.observation_space = spaces.Box(-np.inf, np.inf, (2 + 2 * history_length,), np.float32)
        self.action_space = spaces.Box(0, 100, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start in a steady state, with a random temperature and a random setpoint."""
        super().reset(seed=seed)
        self.temperature = self.jacket_temperature = self.np_random.uniform(35, 65)
        self.setpoint = self.np_random.uniform(45, 70)
        self.integral = (self.temperature - self.AMBIENT_TEMPERATURE) / self.GAIN
        self.powers = deque([self.integral] * 8, 8)
        self.measurements = deque([self._measure_temperature()] * 8, 8)
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> StepResult:
        """Apply the power. The reward is the negative distance of the measurement from the setpoint."""
        self.powers.appendleft(float(action[0]))
        steady_state = self.AMBIENT_TEMPERATURE + self.GAIN * self.powers[self.DELAY_STEPS]
        self.jacket_temperature += 0.4 * (steady_state - self.jacket_temperature)
        self.temperature += 0.15 * (self.jacket_temperature - self.temperature)
        self.measurements.appendleft(self._measure_temperature())
        self.overheated_count += int(self.temperature > self.MAX_TEMPERATURE)
        return self._get_observation(), -abs(self.measurements[0] - self.setpoint), False, False, {}

    def get_reference_action(self) -> np.ndarray:
        """Return the action of a PI controller. This updates its integral, so call it once per step."""
        error = self.setpoint - self.measurements[0]
        self.integral = np.clip(self.integral + 0.15 * error, 0, 100)
        return np.array([np.clip(self.integral + 1.5 * error, 0, 100)], np.float32)

    def _measure_temperature(self) -> float:
        return self.temperature + self.np_random.normal(0, self.SENSOR_NOISE_STD)

    def _get_observation(self) -> np.ndarray:
        history = [*list(self.measurements)[1 : self.history_length + 1], *list(self.powers)[: self.history_length]]
        return np.array([self.measurements[0], self.setpoint, *history], np.float32)


class SchedulingEnv(gym.Env):
    """Order random jobs on one machine to minimize their weighted completion time. A masked action is an error."""

    def __init__(self, job_count: int) -> None:
        self.job_count = job_count
        self.observation_space = spaces.Box(0, 10, (3 * job_count,), np.float32)
        self.action_space = spaces.Discrete(job_count)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Draw the durations and the weights of the jobs."""
        super().reset(seed=seed)
        self.durations, self.weights = self.np_random.uniform(1, 10, (2, self.job_count))
        self.is_pending = np.ones(self.job_count, bool)
        return self._get_observation(), {}

    def step(self, action: int) -> StepResult:
        """Run the job `action`, during which every pending job waits."""
        if not self.is_pending[action]:
            raise ValueError(f"Action {action} is masked.")
        cost = self.durations[action] * self.weights[self.is_pending].sum()
        self.is_pending[action] = False
        return self._get_observation(), -float(cost), not self.is_pending.any(), False, {}

    def action_masks(self) -> np.ndarray:
        """Return whether each job is pending."""
        return self.is_pending.copy()

    def get_reference_action(self) -> int:
        """Return the job with the highest weight per duration, which is optimal."""
        return int(np.where(self.is_pending, self.weights / self.durations, -1).argmax())

    def _get_observation(self) -> np.ndarray:
        return (np.array([self.durations, self.weights, np.ones(self.job_count)]) * self.is_pending).astype("f").ravel()


def make_heater(history_length: int = 3) -> gym.Env:
    """Return a `HeaterEnv` with episodes of 60 steps."""
    return TimeLimit(HeaterEnv(history_length), 60)


def collect_heater_log(step_count: int, noise_std: float, seed: int) -> list[np.ndarray]:
    """Return the arguments of `add_transitions` for the PI controller, with Gaussian noise on its power."""
    env, rng, rows = make_heater(), np.random.default_rng(seed), []
    observation = env.reset(seed=seed)[0]
    for _ in range(step_count):
        action = (env.get_wrapper_attr("get_reference_action")() + rng.normal(0, noise_std)).clip(0, 100)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, next_observation, terminated, truncated))
        observation = env.reset()[0] if truncated else next_observation
    return [np.array(column) for column in zip(*rows, strict=True)]
