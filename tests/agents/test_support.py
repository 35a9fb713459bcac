"""Check each combination of algorithm, observation space and action space against the support table in the docs."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import NoiseEnv, copy_state_dict, make_fast_world_model_callback, matches_state_dict
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC

import xlvin
from xlvin.agents.planner_mixin import find_planner_modules
from xlvin.errors import InputError

SUPPORT_TABLE_PATH = Path(__file__).parents[2] / "docs" / "reference" / "spaces.md"
IMAGE_SPACE = spaces.Box(0, 255, (14, 14, 1), np.uint8)
OBSERVATION_SPACES = {
    "Box": spaces.Box(-1, 1, (3,)),
    "Discrete": spaces.Discrete(5),
    "MultiDiscrete": spaces.MultiDiscrete([3, 4]),
    "MultiBinary": spaces.MultiBinary(4),
    "Image": IMAGE_SPACE,
    "Dict": spaces.Dict(camera=IMAGE_SPACE, cell=spaces.Discrete(3), speed=spaces.Box(-1, 1, (2,), np.float64)),
}
ACTION_SPACES = {
    "Discrete": spaces.Discrete(3),
    "Box": spaces.Box(np.float32([-1, 0]), np.float32([1, 50])),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(8),  # 256 actions, so the planner samples candidates
}
ON_POLICY_KWARGS = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
OFF_POLICY_KWARGS = {"buffer_size": 16, "learning_starts": 2, "batch_size": 4, "train_freq": 4}
ALGORITHMS = {  # each with keyword arguments for a short run
    "XLVIN": (xlvin.XLVIN, {"gradient_steps": 1, "fit_every": 6, "buffer_size": 16}),
    "PPO": (PPO, ON_POLICY_KWARGS),
    "A2C": (A2C, {"n_steps": 8}),
    "MaskablePPO": (MaskablePPO, ON_POLICY_KWARGS),
    "DQN": (DQN, {**OFF_POLICY_KWARGS, "target_update_interval": 4}),
    "SAC": (SAC, OFF_POLICY_KWARGS),
}


def read_support_table():
    """Return the rows of the Markdown table after `<!-- support -->`, as dicts keyed by column header."""
    markdown = SUPPORT_TABLE_PATH.read_text(encoding="utf-8")
    lines = re.search(r"<!-- support -->\n+((\|.*\n)+)", markdown)[1].replace("`", "").splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def parametrize_combinations(is_supported):
    """Return a decorator that parametrizes a test with the table's supported or unsupported combinations."""
    cases = [
        pytest.param(
            row["Algorithm"],
            getattr(xlvin, row["Policy"]),
            observation_space,
            action_space,
            id=f"{row['Algorithm']}-{observation_name}-{action_name}",
        )
        for row in read_support_table()
        for action_name, action_space in ACTION_SPACES.items()
        for observation_name, observation_space in OBSERVATION_SPACES.items()
        if (row[f"{action_name} actions"] == "all") == is_supported  # "all" means with every observation space
    ]
    return pytest.mark.parametrize(("algorithm_name", "policy_class", "observation_space", "action_space"), cases)


class ActionCheckingEnv(NoiseEnv):
    """A `NoiseEnv` that asserts that each action is in the action space. Its action mask allows every action."""

    def action_masks(self):
        entries_per_feature = 2 if isinstance(self.action_space, spaces.MultiBinary) else 1
        return np.ones(spaces.flatdim(self.action_space) * entries_per_feature, bool)

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype))
        return super().step(action)


def test_support_table_lists_every_algorithm():
    assert [row["Algorithm"] for row in read_support_table()] == list(ALGORITHMS)


@parametrize_combinations(is_supported=True)
def test_supported_combination_trains_and_reloads_with_unchanged_executor(
    algorithm_name, policy_class, observation_space, action_space, executor, tmp_path
):
    algorithm, algorithm_kwargs = ALGORITHMS[algorithm_name]
    env = ActionCheckingEnv(observation_space, action_space)
    model = algorithm(policy_class, env, seed=0, policy_kwargs={"hidden_size": 4, "net_arch": [4]}, **algorithm_kwargs)
    model.learn(8)
    if algorithm_name != "XLVIN":  # from here, the callback trains the planner instead of the algorithm's loss
        model.learn(8, make_fast_world_model_callback(fit_every=4, gradient_steps=1, capacity=16))
    model.save(tmp_path / "model")
    loaded_model = algorithm.load(tmp_path / "model")

    observation = env.reset(seed=0)[0]
    action = model.predict(observation, deterministic=True)[0]
    assert env.action_space.contains(action.astype(env.action_space.dtype))
    assert np.array_equal(loaded_model.predict(observation, deterministic=True)[0], action)
    assert all(parameter.isfinite().all() for parameter in model.policy.parameters())
    assert matches_state_dict(loaded_model.policy, copy_state_dict(model.policy))
    # The executor is the planner's frozen graph neural network.
    pretrained_state = {name: weight.float() for name, weight in copy_state_dict(executor).items()}
    for module in find_planner_modules(loaded_model.policy):
        assert matches_state_dict(module.planner.executor, pretrained_state)
        assert module.settings.fitted  # still trained on stored transitions, and not by the algorithm's loss


@parametrize_combinations(is_supported=False)
def test_unsupported_combination_raises_and_suggests_xlvin_policy(
    algorithm_name, policy_class, observation_space, action_space
):
    with pytest.raises(InputError, match="XLVINPolicy"):
        policy_class(observation_space, action_space, lambda _: 0.0)
    algorithm, _ = ALGORITHMS[algorithm_name]
    with pytest.raises(AssertionError, match="only supports"):  # SB3 checks the action space before it builds a policy
        algorithm(policy_class, ActionCheckingEnv(observation_space, action_space))


@pytest.mark.parametrize(
    ("algorithm", "policy_name", "env_id", "message"),
    [
        (DQN, "XLVINPolicy", "CartPole-v1", "DQN requires XLVINDQNPolicy"),
        (SAC, "XLVINPolicy", "Pendulum-v1", "SAC requires XLVINSACPolicy"),
        (PPO, "XLVINDQNPolicy", "CartPole-v1", "require XLVINPolicy"),
        (PPO, "XLVINSACPolicy", "CartPole-v1", "require XLVINPolicy"),
        (SAC, "XLVINDQNPolicy", "Pendulum-v1", "SAC requires XLVINSACPolicy"),
        (xlvin.XLVIN, "XLVINSACPolicy", "Pendulum-v1", "policy must be XLVINPolicy"),
    ],
)
def test_incompatible_policy_error_names_correct_policy_class(algorithm, policy_name, env_id, message):
    with pytest.raises((TypeError, InputError), match=message), torch.no_grad():
        algorithm(getattr(xlvin, policy_name), env_id).learn(1)
