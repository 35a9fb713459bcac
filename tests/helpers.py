"""Small envs, model factories and assertions that the tests share."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from xlvin import WorldModelCallback, XLVINPolicy
from xlvin.planning.data.buffer import Transitions
from xlvin.planning.executors import make_executor
from xlvin.planning.learner import Learner, LearnerConfig
from xlvin.planning.planner import Planner
from xlvin.planning.settings import PlannerSettings

SPACES = {
    "vector": spaces.Box(-1, 1, (3,)),
    "float64": spaces.Box(-1, 1, (1,), np.float64),
    "integers": spaces.Box(0, 9, (2, 3), np.int64),
    "map": spaces.Box(0, 1, (3, 8, 8)),
    "symbol grid": spaces.Box(0, 255, (7, 7, 3), np.uint8),  # SB3 treats it as an image, and transposes it
    "discrete": spaces.Discrete(5),
}
SCALAR_SPACE = spaces.Box(-np.inf, np.inf, (1,))
CORRIDOR_VALUES = 0.9 ** np.arange(7, -1, -1)  # the optimal state values for `make_corridor_transitions` at gamma 0.9


class CounterEnv(gym.Env):
    """The observation is the step count and the last action.

    `log` records every transition as (observation, action, reward, next observation, terminated).

    :param length: The episode length.
    :param truncate: End episodes by truncation instead of termination.
    :param reuse_array: Return the same observation array from every call, modified in place.
    :param fault: (step, target, value). At that step, `value` replaces the reward if `target` is "reward", and is
        otherwise added to the observation.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, truncate=False, reuse_array=False, fault=(0, None, None)):
        self.length, self.truncate, self.reuse_array, self.fault = length, truncate, reuse_array, fault
        self.state, self.log = np.zeros(2, np.float32), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.update_state(0, -1), {}

    def step(self, action):
        previous_state = self.state.tolist()
        count = self.state[0] + 1
        done = bool(count == self.length)
        reward = float(count + action / 2)
        observation = self.update_state(count, action)
        self.log.append((previous_state, int(action), reward, observation.tolist(), done and not self.truncate))
        fault_step, fault_target, fault_value = self.fault
        if len(self.log) == fault_step:
            observation, reward = (
                (observation, fault_value) if fault_target == "reward" else (observation + fault_value, reward)
            )
        return observation, reward, done and not self.truncate, done and self.truncate, {}

    def update_state(self, count, action):
        """Set the state to (count, action), and return it as the observation."""
        if not self.reuse_array:
            self.state = self.state.copy()
        self.state[:] = count, action
        return self.state

    def assert_logged(self, rows):
        """Assert that the transitions `rows` equal `log`. With `reuse_array`, terminal observations may differ."""
        for actual, expected in zip(map(Transitions._make, rows), map(Transitions._make, self.log), strict=True):
            assert actual._replace(successors=None) == expected._replace(successors=None)
            assert actual.successors == expected.successors or (self.reuse_array and actual.terminated)


class NoiseEnv(gym.Env):
    """Observations are sampled from `observation_space`, and each step terminates with probability 0.1.

    The reward is 1 if the action's first component is above 0.5, and otherwise 0.
    """

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return (
            self.observation_space.sample(),
            float(np.ravel(action)[0] > 0.5),
            bool(self.np_random.random() < 0.1),
            False,
            {},
        )


class DenseExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, size=8):
        super().__init__(observation_space, size)
        self.layer = torch.nn.Linear(observation_space.shape[0], size)

    def forward(self, inputs):
        return self.layer(inputs)


gym.register("Counter-v0", CounterEnv, disable_env_checker=True)


class TargetEnv(gym.Env):
    """A bandit with two contexts. `targets` holds the optimal action for each.

    The reward is the negative mean absolute error for a Box, and otherwise the negative fraction of wrong components.
    """

    def __init__(self, action_space, targets):
        self.observation_space, self.action_space = spaces.Box(-2, 2, (1,)), action_space
        self.targets = np.array(targets, float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = self.np_random.integers(2)
        return np.float32([2 * self.context - 1 + self.np_random.uniform(-0.1, 0.1)]), {}

    def step(self, action):
        errors = np.abs(np.ravel(action) - self.targets[self.context])
        errors = errors if isinstance(self.action_space, spaces.Box) else errors > 0
        return self.reset()[0], -float(errors.mean()), True, False, {}


class CatchEnv(gym.Env):
    """A paddle must catch a ball that falls in one of seven columns. Channel 0 is the ball, and 1 the paddle."""

    observation_space, action_space = spaces.Box(0, 1, (8, 7, 3), bool), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(7, size=2)
        return self.get_observation(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, 6)
        return self.get_observation(), float(self.row == 7 and self.paddle == self.column), self.row == 7, False, {}

    def get_observation(self):
        image = np.zeros((8, 7, 3), bool)
        image[self.row, self.column, 0] = image[7, self.paddle, 1] = True
        return image


def make_small_model(env="CartPole-v1", algorithm=PPO, **policy_kwargs):
    """Return an untrained PPO or A2C model with `XLVINPolicy` and short rollouts."""
    options = {"n_steps": 32, "batch_size": 32, "n_epochs": 2} if algorithm is PPO else {"n_steps": 16}
    return algorithm(XLVINPolicy, env, seed=0, device="cpu", policy_kwargs=policy_kwargs, **options)


def make_fast_world_model_callback(**options):
    return WorldModelCallback(**{"fit_every": 32, "gradient_steps": 5, **options})


def sample_observations(model, count=7):
    model.observation_space.seed(0)
    return torch.as_tensor(np.array([model.observation_space.sample() for _ in range(count)]))


@torch.no_grad()
def compute_outputs(policy, batch):
    """Return the log-probabilities of all actions, with the state value as a last column."""
    return torch.cat([policy.get_distribution(batch).distribution.logits, policy.predict_values(batch)], 1)


def get_stored_transitions(model):
    """Return the model's transitions, oldest first, as tuples of plain values."""
    return list(zip(*(column.tolist() for column in model.policy.planner.transitions[:]), strict=True))


def make_corridor_transitions():
    """Return transitions in a corridor of 8 cells. Action 1 moves right, towards a terminal reward of 1."""
    cells, actions = np.tile(np.arange(8), 40), np.arange(320) // 8 % 2
    next_cells = (cells + 2 * actions - 1).clip(0)
    return Transitions(cells, actions, (next_cells == 8) * 1.0, next_cells, next_cells == 8)


def convert_to_vectors(transitions, scale=1, offset=0):
    """Return `transitions` with each scalar observation x replaced by the float32 vector [scale * x + offset]."""
    observations, successors = (
        (scale * column[:, None] + offset).astype(np.float32)
        for column in (transitions.observations, transitions.successors)
    )
    return transitions._replace(observations=observations, successors=successors)


def make_planner(space, action_space=None, executor="pretrained", **settings):
    """Return an untrained planner for a `Learner`, without skip features. The default action space is `Discrete(2)`."""
    action_space = action_space or spaces.Discrete(2)
    settings = PlannerSettings(executor=executor, fitted=True, **settings).resolve_defaults(space, action_space)
    return Planner(space, action_space, (0, 0), make_executor(executor), settings)


def add_transitions(buffer, transitions):
    """Add `transitions` to `buffer` as consecutive steps of one env."""
    for row in range(len(transitions.rewards)):
        buffer.add(Transitions(*(column[row : row + 1] for column in transitions)))


def make_learner(space, transitions, config=None, **planner_kwargs):
    """Return a learner whose buffer holds `transitions`. `planner_kwargs` are passed to `make_planner`."""
    learner = Learner(make_planner(space, **planner_kwargs), config or LearnerConfig(), seed=0)
    add_transitions(learner.buffer, transitions)
    return learner


def make_training_data(rewards, terminated=None, gamma=0.9, observation_size=1):
    """Return `TrainingData` with one transition per reward, whose observation is filled with its index."""
    count = len(rewards)
    observations = np.arange(count, dtype=np.float32)[:, None].repeat(observation_size, 1)
    terminated = np.zeros(count, bool) if terminated is None else np.array(terminated, bool)
    transitions = Transitions(
        observations, np.zeros(count, int), np.array(rewards, float), observations + 1, terminated
    )
    space = spaces.Box(-np.inf, np.inf, (observation_size,))
    return make_learner(space, transitions, executor="exact", hidden_size=4).build_training_data(gamma)


def fit_planner(space, transitions, config=None, **planner_kwargs):
    """Return a planner after one fit on `transitions` with gamma 0.9, and the fit's metrics."""
    learner = make_learner(space, transitions, config, **planner_kwargs)
    return learner.planner, learner.fit(gamma=0.9)


def compute_action_values(planner, observations, optimistic=False):
    """Return the search's action values, [batch_size, action_count]. `optimistic` adds the exploration bonus."""
    return planner.plan(torch.as_tensor(observations), optimistic).action_values[..., 0].numpy()


def copy_state_dict(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def matches_state_dict(module, expected):
    return all(torch.equal(tensor, expected[name]) for name, tensor in module.state_dict().items())
