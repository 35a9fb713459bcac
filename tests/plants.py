"""Small systems with the properties of real ones: delays, limits, forbidden actions and goals."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class IntegratorEnv(gym.Env):
    """The action moves a position, after `delay` steps. The reward is highest at `target`. Episodes have 20 steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, target=0.0, delay=0):
        self.target, self.delay, self.positions = target, delay, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count, self.pending = self.np_random.uniform(-2, 0.5), 0, [0.0] * self.delay
        return np.float32([self.position]), {}

    def step(self, action):
        self.pending.append(float(action[0]))
        self.position += 0.2 * self.pending.pop(0)
        self.step_count += 1
        self.positions.append(self.position)
        return np.float32([self.position]), -abs(self.position - self.target), False, self.step_count == 20, {}


class MaskedEnv(gym.Env):
    """The observation is a random mask, and higher actions earn more. A masked action raises an exception."""

    def __init__(self, action_space):
        self.action_space = action_space
        self.counts = [2] * action_space.n if isinstance(action_space, spaces.MultiBinary) else None
        self.counts = self.counts or np.ravel(getattr(action_space, "nvec", getattr(action_space, "n", 0))).tolist()
        self.observation_space = spaces.Box(0, 1, (sum(self.counts),), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        scores = [self.np_random.random(count) for count in self.counts]
        self.masks = [score >= min(0.5, score.max()) for score in scores]
        return np.float32(self.action_masks()), {}

    def step(self, action):
        assert all(mask[int(value)] for mask, value in zip(self.masks, np.ravel(action), strict=True))
        return self.reset()[0], float(np.sum(action)), False, bool(self.np_random.random() < 0.1), {}

    def action_masks(self):
        return np.concatenate(self.masks)


def collect_log(env, select_action, step_count):
    """Return the arguments of `add_transitions` for `step_count` steps of the policy `select_action`."""
    observation, rows = env.reset(seed=0)[0], []
    for _ in range(step_count):
        action = select_action(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, next_observation, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else next_observation
    return [np.array(column) for column in zip(*rows, strict=True)]


def make_proportional_controller(gain=0.5, noise_std=0.0):
    """Return a policy that moves an `IntegratorEnv` towards 0."""
    rng = np.random.default_rng(0)
    return lambda observation: np.float32(-gain * observation + rng.normal(0, noise_std, 1)).clip(-2, 2)


def compute_mean_return(env, model, episode_count=4):
    """Return the mean return of the deterministic policy of `model`, which carries its state."""
    total_reward = 0
    for seed in range(episode_count):
        observation, state, is_done = env.reset(seed=seed)[0], None, False
        while not is_done:
            action, state = model.predict(observation, state, deterministic=True)
            observation, reward, terminated, truncated, _ = env.step(action)
            total_reward, is_done = total_reward + reward, terminated or truncated
    return total_reward / episode_count
