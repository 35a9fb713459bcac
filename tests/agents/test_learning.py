"""`XLVIN` with default settings solves small envs in which mishandled data would give a poor policy and no error."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from xlvin import XLVIN, XLVINPolicy, explain


def train_model(env, step_count):
    return XLVIN(XLVINPolicy, env, seed=0).learn(step_count)


def compute_mean_return(model, env, episode_count):
    total = 0.0
    for episode in range(episode_count):
        observation, done = env.reset(seed=10_000 + episode)[0], False
        while not done:
            action = model.predict(observation, deterministic=True)[0].item()
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total + reward, terminated or truncated
    return total / episode_count


class ChargingEnv(gym.Env):
    """Action 1 charges at a cost of 0.1, and the last of 6 steps pays 1 per charge. `hour` wraps to its reset value."""

    observation_space = spaces.Dict(hour=spaces.Box(0, 6, (1,)), charge=spaces.Box(0, 6, (1,)))
    action_space = spaces.Discrete(2)

    def get_observation(self):
        return {"hour": np.float32([self.step_count % 6]), "charge": np.float32([self.charge])}

    def reset(self, *, seed=None, options=None):
        self.step_count = self.charge = 0
        return self.get_observation(), {}

    def step(self, action):
        self.step_count, self.charge = self.step_count + 1, self.charge + int(action)
        truncated = self.step_count == 6
        return self.get_observation(), -0.1 * int(action) + truncated * self.charge, False, truncated, {}


def test_final_transition_of_truncated_episode_is_stored():
    assert compute_mean_return(train_model(ChargingEnv(), 600), ChargingEnv(), 1) == pytest.approx(5.4)


class LineEnv(gym.Env):
    """Move by 0.1 towards `offset`. The observation is float64."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Discrete(2)

    def __init__(self, offset):
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.uniform(-1, 1), 0
        return np.array([self.position + self.offset]), {}

    def step(self, action):
        self.position, self.step_count = np.clip(self.position + 0.2 * action - 0.1, -1, 1), self.step_count + 1
        return np.array([self.position + self.offset]), -abs(self.position), False, self.step_count == 20, {}


def test_float64_observation_with_large_offset():
    assert compute_mean_return(train_model(LineEnv(1.7e9), 600), LineEnv(1.7e9), 50) >= -3.2


class CorridorEnv(gym.Env):
    """Actions: left, right, and one with a sentinel penalty. The optimal return is -9."""

    observation_space, action_space = spaces.Discrete(10), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.state = self.step_count = 0
        return 0, {}

    def step(self, action):
        self.state, self.step_count = max(self.state + (-1, 1, 0)[action], 0), self.step_count + 1
        return self.state, -1e9 if action == 2 else -1.0, self.state == 9, self.step_count == 50, {}


def test_sentinel_penalty_does_not_hide_step_costs():
    assert compute_mean_return(train_model(CorridorEnv(), 1500), CorridorEnv(), 1) == -9


def test_transitions_added_to_replay_buffer_are_used():
    model, env = XLVIN(XLVINPolicy, CorridorEnv(), seed=0), CorridorEnv()
    env.reset()
    for state, action, _ in np.ndindex(9, 2, 5):
        env.state = state
        successor, reward, terminated, _, _ = env.step(action)
        model.replay_buffer.add(*(np.array([x]) for x in (state, successor, action, reward, terminated)), [{}])
    assert compute_mean_return(model.learn(1), env, 1) == -9


class ShortcutEnv(gym.Env):
    """Actions: left, right, and a jump to `jump_target` with a sentinel penalty. The optimal return is -6."""

    observation_space, action_space = spaces.Box(0, 6, (1,)), spaces.Discrete(3)

    def __init__(self, jump_target):
        self.jump_target = jump_target

    def reset(self, *, seed=None, options=None):
        self.state = self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.state = (max(self.state - 1, 0), self.state + 1, self.jump_target)[action]
        self.step_count += 1
        return np.float32([self.state]), -1e9 if action == 2 else -1.0, self.state == 6, self.step_count == 20, {}


@pytest.mark.parametrize("jump_target", [5, 6])
def test_network_avoids_shortcut_with_sentinel_penalty_and_resolves_step_costs(jump_target):
    model = train_model(ShortcutEnv(jump_target), 400)
    assert compute_mean_return(model, ShortcutEnv(jump_target), 1) == -6
    explanation = explain(model, np.float32([0]))
    assert any("sentinel" in note for note in explanation.notes)
    assert explanation.errors.by_depth[0].reward_error < 1


class RiskyShortcutEnv(gym.Env):
    """Action 1 earns twice as much as action 0, but in 3% of the steps it incurs a sentinel penalty."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32(self.np_random.uniform(-1, 1, 1)), {}

    def step(self, action):
        reward = -1e9 if action and self.np_random.random() < 0.03 else 1.0 + action
        return self.reset()[0], reward, True, False, {}


def test_a_small_risk_of_a_sentinel_penalty_is_avoided():
    model = XLVIN("MlpPolicy", RiskyShortcutEnv(), seed=0, gradient_steps=40).learn(1000)
    assert model.predict(np.linspace(-1, 1, 50)[:, None], deterministic=True)[0].mean() < 0.1
