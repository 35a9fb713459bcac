"""The transitions that `XLVIN` and `WorldModelCallback` store at the end of an episode, under each kind of `VecEnv`."""

import pickle
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import CounterEnv, get_stored_transitions, make_fast_world_model_callback, make_small_model
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecNormalize

from xlvin import XLVIN, XLVINPolicy


@pytest.fixture(params=["XLVIN", "PPO"])
def collect_transitions(request):
    """A function that returns the stored transitions after 32 steps in a `VecEnv`."""

    def run_algorithm(env):
        if request.param == "XLVIN":
            return get_stored_transitions(XLVIN(XLVINPolicy, env, fit_every=1000, seed=0).learn(32))
        model = make_small_model(env, memory=False, depth=1)
        return get_stored_transitions(model.learn(32, make_fast_world_model_callback(gradient_steps=1)))

    return run_algorithm


class ClockEnv(gym.Env):
    """The observation advances by 1 modulo 4, and episodes are truncated after 4 steps.

    :param reuse_array: Whether to modify one array in place, and start each episode at a random value.
    """

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(2)

    def __init__(self, reuse_array=False):
        self.reuse_array, self.state = reuse_array, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:], self.step_count = self.reuse_array * self.np_random.random(), 0
        return self.get_observation(), {}

    def step(self, action):
        self.state[:], self.step_count = (self.state + 1) % 4, self.step_count + 1
        return self.get_observation(), 0.0, False, self.step_count == 4, {}

    def get_observation(self):
        return self.state if self.reuse_array else self.state.copy()


class NonstandardVecEnv(VecEnvWrapper):
    """Returns `dones` as uint8, and omits `terminal_observation` unless `has_terminal_observation`."""

    def __init__(self, venv, has_terminal_observation):
        super().__init__(venv)
        self.has_terminal_observation = has_terminal_observation

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        if not self.has_terminal_observation:
            infos[0].pop("terminal_observation", None)
        return observations, rewards, dones.astype(np.uint8), infos


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("wrap_env", [lambda env: env, lambda env: VecNormalize(env, clip_obs=0.1)])
def test_terminal_observation_is_exact_despite_array_reuse_and_clipping(collect_transitions, truncate, wrap_env):
    env = CounterEnv(4, truncate=truncate, reuse_array=True)
    vec_env = DummyVecEnv([lambda: env])
    assert collect_transitions(wrap_env(vec_env)) == env.log
    assert vec_env.envs == [env]
    copied_env = pickle.loads(pickle.dumps(env))
    copied_env.step(0)
    assert (len(env.log), len(copied_env.log)) == (32, 33)


@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, lambda factories: SubprocVecEnv(factories, "fork")])
def test_truncated_transition_is_kept_if_terminal_observation_equals_initial_one(collect_transitions, vec_env_class):
    with closing(vec_env_class([ClockEnv])) as env:
        assert [next_observation for *_, next_observation, _ in collect_transitions(env)] == [[1], [2], [3], [0]] * 8


def test_overwritten_terminal_observations_from_subprocess_are_dropped_with_warning(collect_transitions, monkeypatch):
    monkeypatch.setattr("xlvin.agents.terminal_observations.ARRAY_REUSE_WARNING_EPISODES", 3)
    env = SubprocVecEnv([lambda: ClockEnv(reuse_array=True)], "fork")
    with closing(env), pytest.warns(UserWarning, match="return a copy"):
        transitions = collect_transitions(env)[4:]  # the first episode's end is no evidence yet
    assert len(transitions) == 7 * 3
    assert all(after[0] == pytest.approx(before[0] + 1) for before, _, _, after, _ in transitions)


@pytest.mark.parametrize("truncate", [False, True])
def test_uint8_dones_are_stored_as_booleans(collect_transitions, truncate):
    env = CounterEnv(4, truncate=truncate)
    transitions = collect_transitions(NonstandardVecEnv(DummyVecEnv([lambda: env]), has_terminal_observation=True))
    assert transitions == env.log
    assert {type(terminated) for *_, terminated in transitions} == {bool}


@pytest.mark.parametrize("truncate", [False, True])
def test_missing_terminal_observation_keeps_terminations_and_drops_truncations(collect_transitions, truncate):
    env = CounterEnv(4, truncate=truncate)
    transitions = collect_transitions(NonstandardVecEnv(DummyVecEnv([lambda: env]), has_terminal_observation=False))
    expected = [row for index, row in enumerate(env.log) if not (truncate and index % 4 == 3)]
    assert [(*row[:3], row[4]) for row in transitions] == [(*row[:3], row[4]) for row in expected]


@pytest.mark.parametrize("wrap_env", [lambda env: env, VecNormalize])
def test_float64_observations_are_stored_exactly(collect_transitions, wrap_env):
    env, space = CounterEnv(4, truncate=True), spaces.Box(-np.inf, np.inf, (2,), np.float64)
    shifted_env = gym.wrappers.TransformObservation(env, lambda observation: observation.astype(float) + 1.7e9, space)
    transitions = collect_transitions(wrap_env(DummyVecEnv([lambda: shifted_env])))
    assert (np.array([row[3] for row in transitions]) - 1.7e9).tolist() == [row[3] for row in env.log]
