"""Tests of `PeriodicEvaluationCallback` and of the models that the agent specifications build."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from fault_injection import FaultyEnv
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN

from xlvin.experiments.agents import ABLATIONS, AGENTS, list_compatible_agents
from xlvin.experiments.periodic_evaluation import PeriodicEvaluationCallback

EPISODE_LENGTH_STEPS = 5  # the time limit of Faulty-v0


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def make_env():
    return gym.make("Faulty-v0")


@pytest.mark.parametrize("agent_name", ["xlvin", "dqn"])
def test_periodic_evaluation_does_not_change_trained_parameters(agent_name, monkeypatch):
    monkeypatch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 1)  # shortens each world-model fit
    parameter_vectors = []
    for evaluation_steps in ([], [30, 110]):
        callback = PeriodicEvaluationCallback(make_env, evaluation_steps, episode_count=2, clock=lambda: 0.0)
        model = AGENTS[agent_name].build_model(make_env(), seed=0, steps=120, policy_kwargs={}).learn(120, callback)
        assert [result.steps for result in callback.results] == evaluation_steps
        assert model.num_timesteps == 120
        parameter_vectors.append(torch.nn.utils.parameters_to_vector(model.policy.parameters()))
    assert torch.equal(*parameter_vectors)


def test_periodic_evaluation_is_excluded_from_training_time():
    fake_time = 0  # advances by 1 at each step of a training env or an evaluation env

    def advance_clock(reward):
        nonlocal fake_time
        fake_time += 1
        return reward

    def make_timed_env():
        return gym.wrappers.TransformReward(make_env(), advance_clock)

    callback = PeriodicEvaluationCallback(make_timed_env, [4, 12], episode_count=3, clock=lambda: fake_time)
    AGENTS["dqn"].build_model(make_timed_env(), seed=0, steps=20, policy_kwargs={}).learn(20, callback)
    final_result = callback.evaluate_policy(episode_count=1)
    assert [result.seconds for result in (*callback.results, final_result)] == [4, 12, 20]
    assert fake_time == 20 + (3 + 3 + 1) * EPISODE_LENGTH_STEPS


@pytest.mark.parametrize(
    ("observation_space", "action_space", "expected_baselines", "expects_cnn"),
    [
        (spaces.Discrete(4), spaces.Discrete(2), ["ppo", "dqn"], False),
        (make_image_space(36, 40, 3), spaces.Box(-1, 1, (1,)), ["ppo", "sac"], True),
        (make_image_space(7, 7, 3), spaces.MultiBinary(2), ["ppo"], False),
        (spaces.Dict(a=make_image_space(7, 7, 3), b=spaces.Discrete(3)), spaces.Discrete(2), ["ppo", "dqn"], False),
        (
            spaces.Dict(a=make_image_space(7, 7, 3), b=make_image_space(36, 36, 1)),
            spaces.Box(-1, 1, (1,)),
            ["ppo", "sac"],
            True,
        ),
    ],
)
def test_baselines_match_action_space_and_use_cnn_only_for_large_images(
    observation_space, action_space, expected_baselines, expects_cnn
):
    assert list_compatible_agents(action_space) == ["xlvin", *ABLATIONS, *expected_baselines]
    for agent_name in expected_baselines:
        env = FaultyEnv(observation_space=observation_space, action_space=action_space)
        model = AGENTS[agent_name].build_model(env, seed=0, steps=10, policy_kwargs={})
        assert any(isinstance(module, NatureCNN) for module in model.policy.modules()) == expects_cnn
        action, _ = model.predict(observation_space.sample(), deterministic=True)
        assert action.shape == action_space.shape


@pytest.mark.parametrize("ablation_name", ABLATIONS)
def test_ablation_differs_from_xlvin_only_in_its_policy_overrides(ablation_name):
    def build_policy_settings(agent_name):
        model = AGENTS[agent_name].build_model(make_env(), seed=0, steps=10, policy_kwargs={"depth": 1})
        return vars(model.policy.settings)

    xlvin_settings = build_policy_settings("xlvin")
    ablation_settings = build_policy_settings(ablation_name)
    assert dict(ablation_settings.items() - xlvin_settings.items()) == ABLATIONS[ablation_name].policy_overrides
    assert ablation_settings["depth"] == 1
