"""The policies for DQN, SAC and MaskablePPO.

The *executor* is the planner's frozen graph neural network, which performs value iteration. In *end-to-end* training,
the algorithm's loss trains the rest of the planner. Otherwise `WorldModelCallback` trains `planner.search`, the module
that contains the world model, the critic and the actor.
"""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    SPACES,
    DenseExtractor,
    NoiseEnv,
    TargetEnv,
    copy_state_dict,
    make_fast_world_model_callback,
    matches_state_dict,
    sample_observations,
)
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from xlvin import XLVINDQNPolicy, XLVINMaskablePolicy, XLVINSACPolicy
from xlvin.agents.planner_mixin import find_planner_modules
from xlvin.errors import InputError
from xlvin.executor.network import Executor
from xlvin.executor.storage import save_executor

BOX_ACTION_SPACE = spaces.Box(-1, 1, (1,))
FAST_TRAINING_KWARGS = {"learning_starts": 8, "batch_size": 16, "buffer_size": 500, "seed": 0}


def make_off_policy_model(algorithm, env=None, algorithm_kwargs=None, **policy_kwargs):
    """Return a small DQN or SAC model with the matching xlvin policy."""
    policy_class = XLVINDQNPolicy if algorithm is DQN else XLVINSACPolicy
    dqn_kwargs = {"target_update_interval": 8} if algorithm is DQN else {}
    env = env or NoiseEnv(SPACES["vector"], BOX_ACTION_SPACE if algorithm is SAC else None)
    kwargs = {**FAST_TRAINING_KWARGS, **dqn_kwargs, **(algorithm_kwargs or {})}
    return algorithm(policy_class, env, policy_kwargs={"net_arch": [16], **policy_kwargs}, **kwargs)


@torch.no_grad()
def compute_policy_outputs(policy, observations):
    """Return DQN's Q-values or SAC's mean actions."""
    if hasattr(policy, "q_net"):
        return policy.q_net(observations)
    return policy.actor.get_action_dist_params(observations)[0]


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_end_to_end_training_updates_every_parameter_and_outputs_depend_on_frozen_executor(algorithm, executor):
    model = make_off_policy_model(algorithm)
    initial_state = copy_state_dict(model.policy)
    observations = sample_observations(model)
    model.learn(40)
    assert [name for name, value in model.policy.named_parameters() if torch.equal(value, initial_state[name])] == []

    planner_modules = find_planner_modules(model.policy)  # includes DQN's target network, which gets Polyak updates
    pretrained_state = {name: weight.float() for name, weight in copy_state_dict(executor).items()}
    assert all(matches_state_dict(module.planner.executor, pretrained_state) for module in planner_modules)

    original_outputs = compute_policy_outputs(model.policy, observations)
    planner_modules[0].planner.executor.updater.mul_(5)  # perturbs one of the executor's weight tensors
    assert not torch.allclose(compute_policy_outputs(model.policy, observations), original_outputs)


@pytest.mark.parametrize("use_callback", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "action_space", "optimal_actions"),
    [(DQN, spaces.Discrete(3), [2, 0]), (SAC, BOX_ACTION_SPACE, [0.6, -0.6])],
)
def test_off_policy_model_solves_contextual_bandit(algorithm, action_space, optimal_actions, use_callback):
    exploration_kwargs = {"ent_coef": 0.01} if algorithm is SAC else {"exploration_fraction": 1}
    algorithm_kwargs = {"learning_rate": 1e-2, **exploration_kwargs}
    env = TargetEnv(action_space, optimal_actions)
    model = make_off_policy_model(algorithm, env, algorithm_kwargs, hidden_size=16, depth=1, memory=False)
    model.learn(200, make_fast_world_model_callback(fit_every=100, gradient_steps=200) if use_callback else None)
    actions = model.predict(np.float32([[-1], [1]]), deterministic=True)[0]
    np.testing.assert_allclose(actions.ravel(), optimal_actions, atol=0.25)


@pytest.mark.parametrize("use_callback", [False, True])
@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_model_and_policy_load_without_executor_file_and_resume_training(algorithm, use_callback, tmp_path):
    executor_path = tmp_path / "executor"
    save_executor(Executor(channels=2, width=6), executor_path)
    model = make_off_policy_model(algorithm, executor=executor_path, depth=2, features_extractor_class=DenseExtractor)
    model.learn(24, make_fast_world_model_callback(fit_every=12) if use_callback else None)
    observations = sample_observations(model)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    executor_path.unlink()

    loaded_model = algorithm.load(tmp_path / "model", model.env)
    expected = compute_policy_outputs(model.policy, observations)
    assert torch.equal(compute_policy_outputs(loaded_model.policy, observations), expected)
    loaded_policy = type(model.policy).load(tmp_path / "policy")
    assert torch.equal(compute_policy_outputs(loaded_policy, observations), expected)
    assert not torch.equal(compute_policy_outputs(loaded_model.learn(24).policy, observations), expected)


def test_callback_copies_trained_planner_to_dqn_target_network():
    model = make_off_policy_model(DQN).learn(24, make_fast_world_model_callback(fit_every=12))
    assert matches_state_dict(model.q_net_target.planner.search, copy_state_dict(model.q_net.planner.search))


def test_dqn_values_are_in_normalized_reward_units_under_vec_normalize(tmp_path):
    def make_env():  # one-step episodes, whose rewards are 0, 1,000 and 1,000
        env = NoiseEnv(spaces.MultiDiscrete([1]))
        env.step = lambda action: (np.zeros(1, int), 1000.0 * (action > 0), True, False, {})
        return env

    env = VecNormalize(make_vec_env(make_env), norm_obs=False)
    model = make_off_policy_model(DQN, env, {"learning_rate": 0, "learning_starts": 40})
    model.learn(40, make_fast_world_model_callback()).save(tmp_path / "model")
    expected = env.normalize_reward(np.array([0, 1000, 1000]))
    for q_network in (model.q_net, model.q_net_target, DQN.load(tmp_path / "model").q_net):
        np.testing.assert_allclose(q_network(torch.zeros(1, 1)).detach()[0], expected, atol=0.02)


def test_dqn_policy_rejects_too_many_actions():
    with pytest.raises(InputError, match="XLVINPolicy"):
        make_off_policy_model(DQN, NoiseEnv(SPACES["vector"], spaces.Discrete(2000)))


def test_dqn_learn_raises_input_error_for_missing_executor_file():
    with pytest.raises(InputError, match="neither a file"):
        make_off_policy_model(DQN, executor="misspelled").learn(16)


def test_sac_trains_with_state_dependent_exploration():
    model = make_off_policy_model(SAC, algorithm_kwargs={"use_sde": True}).learn(16)
    assert np.isfinite(model.logger.name_to_value["train/actor_loss"])


@pytest.mark.parametrize("use_callback", [False, True])
@pytest.mark.parametrize("action_count", [1000, 1500])  # below and above the limit for expanding every action
def test_maskable_ppo_stays_finite_and_selects_only_valid_actions(action_count, use_callback):
    class SparselyMaskedEnv(NoiseEnv):
        def action_masks(self):
            self.mask = np.arange(action_count) % 100 == self.np_random.integers(100)
            return self.mask

        def step(self, action):
            assert self.mask[action]
            return super().step(action)

    observation_space = SPACES["discrete" if use_callback and action_count == 1000 else "vector"]
    env = SparselyMaskedEnv(observation_space, spaces.Discrete(action_count))
    model = MaskablePPO(
        XLVINMaskablePolicy, env, n_steps=8, batch_size=8, n_epochs=1, seed=0, policy_kwargs={"hidden_size": 4}
    )
    model.learn(16, make_fast_world_model_callback(fit_every=8, gradient_steps=1) if use_callback else None)
    assert all(parameter.isfinite().all() for parameter in model.policy.parameters())
    for deterministic in (False, True):
        mask = env.action_masks()
        assert mask[model.predict(env.reset()[0], action_masks=mask, deterministic=deterministic)[0]]
