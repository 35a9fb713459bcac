"""Continuous, factored and large action spaces, for which the planner samples candidate actions.

The `proposal` setting selects the distribution from which the candidates are sampled.
"""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    SPACES,
    NoiseEnv,
    TargetEnv,
    copy_state_dict,
    make_fast_world_model_callback,
    make_small_model,
    sample_observations,
)
from stable_baselines3 import PPO, SAC

from xlvin import XLVIN, XLVINPolicy, XLVINSACPolicy

ASYMMETRIC_BOX = spaces.Box(np.float32([0, -100]), np.float32([1, 300]))
# Contextual bandits for `TargetEnv`: the action space, and the optimal action in each of two contexts.
BANDIT_TASKS = {
    "box": (spaces.Box(-1, 1, (2,)), [[0.4, -0.7], [-0.4, 0.2]]),
    "small_multi_discrete": (spaces.MultiDiscrete([2, 3]), [[0, 2], [1, 1]]),
    "large_multi_binary": (spaces.MultiBinary(8), [[1, 0, 0, 1, 1, 0, 1, 0], [0, 0, 1, 1, 0, 0, 0, 1]]),
    "large_discrete": (spaces.Discrete(70), [[3], [66]]),
}


class ActionRecorder(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def step(self, action):
        self.actions.append(np.array(action))
        return super().step(action)


@pytest.mark.parametrize(
    ("task", "proposal"),
    [*((task, "auto") for task in BANDIT_TASKS), ("box", "policy"), ("large_multi_binary", "sampler")],
)
def test_xlvin_solves_contextual_bandit(task, proposal):
    action_space, optimal_actions = BANDIT_TASKS[task]
    env = TargetEnv(action_space, optimal_actions)
    # A bandit needs neither a deep search nor `memory`, the long-horizon planning over visited states.
    policy_kwargs = {"proposal": proposal, "depth": 1, "memory": False, "hidden_size": 32}
    model = XLVIN(XLVINPolicy, env, fit_every=500, gradient_steps=80, seed=0, policy_kwargs=policy_kwargs)
    actions = model.learn(1000).predict(np.float32([[-1], [1]]), deterministic=True)[0]
    np.testing.assert_allclose(actions.reshape(2, -1), optimal_actions, atol=0.2)


@pytest.mark.parametrize("proposal", ["fixed", "gaussian", "policy", "sampler"])
@pytest.mark.parametrize("use_callback", [False, True])
def test_evaluate_actions_reproduces_log_probs_with_sampled_candidates(proposal, use_callback):
    model = make_small_model(NoiseEnv(SPACES["vector"], ASYMMETRIC_BOX), proposal=proposal, hidden_size=8)
    model.learn(32, make_fast_world_model_callback() if use_callback else None)
    observations = sample_observations(model)
    with torch.no_grad():
        actions, _, log_probs = model.policy(observations)
        model.policy.set_training_mode(True)
        evaluated_log_probs = [
            model.policy.evaluate_actions(observation[None], action[None])[1]
            for observation, action in zip(observations, actions, strict=True)
        ]
    torch.testing.assert_close(torch.cat(evaluated_log_probs), log_probs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("action_space", [ASYMMETRIC_BOX, spaces.MultiDiscrete([9, 9, 9])])
def test_ppo_without_callback_updates_every_parameter(action_space):
    model = make_small_model(NoiseEnv(SPACES["vector"], action_space))
    initial_state = copy_state_dict(model.policy)
    model.learn(64)
    assert [name for name, value in model.policy.named_parameters() if torch.equal(value, initial_state[name])] == []


def test_candidate_count_is_independent_of_action_dimension():
    action_spaces = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (60,)), spaces.MultiBinary(200), spaces.Discrete(5000)
    plans = [
        make_small_model(NoiseEnv(SPACES["vector"], action_space)).policy.planner.plan(torch.zeros(1, 3))
        for action_space in action_spaces
    ]
    candidate_counts = [plan.action_values.shape[1] for plan in plans]
    assert candidate_counts == [9, 9, 16, 16]


@pytest.mark.parametrize("algorithm_name", ["XLVIN", "PPO", "squashed PPO", "SAC"])
def test_stored_actions_equal_actions_passed_to_env(algorithm_name):
    env = ActionRecorder(NoiseEnv(SPACES["vector"], ASYMMETRIC_BOX))
    ppo_kwargs = {"n_steps": 12, "batch_size": 12}
    model = {
        "XLVIN": lambda: XLVIN(XLVINPolicy, env, fit_every=6, gradient_steps=1),
        "PPO": lambda: PPO(XLVINPolicy, env, **ppo_kwargs),
        "squashed PPO": lambda: PPO(
            XLVINPolicy, env, use_sde=True, policy_kwargs={"squash_output": True}, **ppo_kwargs
        ),
        "SAC": lambda: SAC(XLVINSACPolicy, env, buffer_size=12),
    }[algorithm_name]()
    model.learn(12, None if algorithm_name == "XLVIN" else make_fast_world_model_callback(gradient_steps=1))
    planner = model.actor.planner if algorithm_name == "SAC" else model.policy.planner
    np.testing.assert_allclose(planner.transitions[:].actions, env.actions, rtol=1e-6)
