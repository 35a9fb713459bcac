"""`XLVINPolicy` with PPO and A2C.

The *executor* is the planner's frozen graph neural network, which performs value iteration. In *end-to-end* training,
the algorithm's loss trains the rest of the planner, without `WorldModelCallback`.
"""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    SPACES,
    DenseExtractor,
    NoiseEnv,
    compute_outputs,
    copy_state_dict,
    make_fast_world_model_callback,
    make_small_model,
    matches_state_dict,
    sample_observations,
)
from stable_baselines3 import A2C, PPO

from xlvin import XLVINPolicy, load_executor
from xlvin.errors import InputError

EXECUTOR_NAMES = ["pretrained", "random", "exact", "none"]


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("space_name", SPACES)
@pytest.mark.parametrize("use_callback", [False, True])
def test_batched_and_unbatched_outputs_match_after_training(algorithm, space_name, use_callback):
    env = NoiseEnv(SPACES[space_name])
    model = make_small_model(env, algorithm).learn(64, make_fast_world_model_callback() if use_callback else None)
    observations = sample_observations(model)
    unbatched_outputs = torch.cat([compute_outputs(model.policy, observation[None]) for observation in observations])
    torch.testing.assert_close(unbatched_outputs, compute_outputs(model.policy, observations), rtol=1e-3, atol=1e-3)
    assert env.action_space.contains(model.predict(env.reset()[0])[0])


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("executor", EXECUTOR_NAMES)
def test_end_to_end_training_updates_every_parameter(algorithm, executor):
    model = make_small_model("CartPole-v1", algorithm, executor=executor, latent="learned")
    initial_state = copy_state_dict(model.policy)
    model.learn(64)
    assert [name for name, value in model.policy.named_parameters() if torch.equal(value, initial_state[name])] == []


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("use_callback", [False, True])
def test_executor_is_unchanged_by_construction_training_and_loading(algorithm, use_callback, tmp_path):
    pretrained_state = copy_state_dict(load_executor().float())
    model = make_small_model(algorithm=algorithm)
    assert matches_state_dict(model.policy.planner.executor, pretrained_state)
    model.learn(64, make_fast_world_model_callback() if use_callback else None).save(tmp_path / "model")
    assert matches_state_dict(model.policy.planner.executor, pretrained_state)
    assert matches_state_dict(algorithm.load(tmp_path / "model").policy.planner.executor, pretrained_state)
    # TRPO takes gradients with respect to every parameter, so the frozen weights must not be parameters.
    assert all(parameter.requires_grad for parameter in model.policy.parameters())


def test_random_executor_is_frozen_and_seeded_and_changes_no_other_weights():
    model = make_small_model(executor="random")
    random_state = copy_state_dict(model.policy.planner)
    pretrained_state = copy_state_dict(make_small_model().policy.planner)
    differing_keys = [key for key, tensor in pretrained_state.items() if not torch.equal(tensor, random_state[key])]
    assert differing_keys
    assert all("executor" in key for key in differing_keys)
    model.learn(32)
    untrained_model = make_small_model(executor="random")
    assert matches_state_dict(model.policy.planner.executor, copy_state_dict(untrained_model.policy.planner.executor))


def test_policy_methods_are_consistent_and_depend_on_executor():
    model = make_small_model(NoiseEnv(SPACES["vector"])).learn(64)
    policy = model.policy
    observations = sample_observations(model)

    @torch.no_grad()
    def compute_and_cross_check_outputs():
        actions, values, log_probs = policy(observations, deterministic=True)
        evaluated_values, evaluated_log_probs, entropy = policy.evaluate_actions(observations, actions)
        distribution = policy.get_distribution(observations)
        torch.testing.assert_close([values, values], [evaluated_values, policy.predict_values(observations)])
        torch.testing.assert_close([log_probs, log_probs], [evaluated_log_probs, distribution.log_prob(actions)])
        torch.testing.assert_close(entropy, distribution.entropy())
        assert model.predict(observations.numpy(), deterministic=True)[0].tolist() == actions.tolist()
        return values, log_probs

    original_outputs = compute_and_cross_check_outputs()
    policy.planner.executor.updater.mul_(5)  # perturbs one of the executor's weight tensors
    perturbed_outputs = compute_and_cross_check_outputs()
    assert not any(map(torch.allclose, original_outputs, perturbed_outputs, strict=True))


def test_sampled_action_frequencies_match_probabilities():
    model = make_small_model(NoiseEnv(SPACES["vector"]))
    model.policy.planner.decoder.residual.bias.data = torch.tensor([1.0, 0, -1])  # added to the logits
    observations = sample_observations(model, 1).expand(5000, -1)
    frequencies = model.policy(observations)[0].bincount() / 5000
    probabilities = compute_outputs(model.policy, observations)[0, :3].exp()
    torch.testing.assert_close(frequencies, probabilities, atol=0.03, rtol=0)


def test_discrete_observations_give_same_outputs_as_int_vector_and_float_column():
    policy = make_small_model("FrozenLake-v1").policy
    observations = torch.arange(4)
    assert torch.equal(compute_outputs(policy, observations), compute_outputs(policy, observations[:, None].float()))


def test_parameters_stay_finite_with_minibatch_of_size_one():
    with pytest.warns(UserWarning, match="mini-batch"):
        model = PPO(XLVINPolicy, "FrozenLake-v1", n_steps=9, batch_size=8, n_epochs=1).learn(9)
    assert all(parameter.isfinite().all() for parameter in model.policy.parameters())


@pytest.mark.parametrize("use_callback", [False, True])
def test_ppo_probability_ratio_is_one_at_start_of_each_update(use_callback):
    model = make_small_model()
    original_train = model.train
    ratios = []

    def record_ratios_and_train():
        batch = next(model.rollout_buffer.get())
        model.policy.set_training_mode(True)
        log_probs = model.policy.evaluate_actions(batch.observations, batch.actions.long().flatten())[1]
        ratios.append((log_probs - batch.old_log_prob).exp().detach())
        original_train()

    model.train = record_ratios_and_train
    model.learn(96, make_fast_world_model_callback() if use_callback else None)
    torch.testing.assert_close(torch.cat(ratios), torch.ones(96), atol=1e-3, rtol=0)


def test_sb3_policy_kwargs_are_applied_and_not_mutated():
    policy_kwargs = {
        "net_arch": {"pi": [5], "vf": []},
        "activation_fn": torch.nn.ELU,
        "ortho_init": False,
        "features_extractor_class": DenseExtractor,
        "features_extractor_kwargs": {"size": 6},
        "share_features_extractor": False,
        "optimizer_class": torch.optim.SGD,
        "optimizer_kwargs": {"momentum": 0.5},
        "log_std_init": -1,
        "depth": 1,
    }
    original_kwargs = copy.deepcopy(policy_kwargs)
    original_aliases = dict(PPO.policy_aliases)
    policy = PPO(XLVINPolicy, "CartPole-v1", n_steps=64, policy_kwargs=policy_kwargs).learn(64).policy
    assert policy_kwargs == original_kwargs
    assert PPO.policy_aliases == original_aliases
    assert policy.mlp_extractor.policy_net[0].weight.shape == (5, 6)
    assert policy.optimizer.param_groups[0]["momentum"] == 0.5
    assert {*policy.optimizer.param_groups[0]["params"]} == {*policy.parameters()}


@pytest.mark.parametrize("executor", EXECUTOR_NAMES)
@pytest.mark.parametrize("space_name", ["vector", "discrete"])
def test_dtype_and_device_conversion_covers_every_tensor(executor, space_name):
    model = make_small_model(NoiseEnv(SPACES[space_name]), executor=executor)
    observations = sample_observations(model)
    expected = compute_outputs(model.policy, observations)
    torch.testing.assert_close(compute_outputs(model.policy.double(), observations).float(), expected)
    modules = model.policy.to("meta").modules()
    unregistered_tensors = [value for module in modules for value in vars(module).values() if torch.is_tensor(value)]
    assert not unregistered_tensors


def test_loss_is_finite_with_1000_actions():
    model = make_small_model(NoiseEnv(SPACES["vector"], spaces.Discrete(1000))).learn(32)
    assert np.isfinite(model.logger.name_to_value["train/loss"])


@pytest.mark.parametrize(
    ("env", "policy_kwargs", "message"),
    [
        (NoiseEnv(SPACES["vector"], spaces.Tuple([spaces.Discrete(2)])), {}, "TransformAction"),
        (NoiseEnv(SPACES["vector"], spaces.Box(-np.inf, 1, (1,))), {}, "finite bounds"),
        (NoiseEnv(SPACES["vector"], spaces.Box(0, 5, (1,), int)), {}, "MultiDiscrete space for integers"),
        (NoiseEnv(SPACES["vector"], spaces.MultiDiscrete([2, 2], start=[0, 1])), {}, "TransformAction"),
        (NoiseEnv(SPACES["vector"], spaces.Discrete(10**6)), {}, "from 1 to 16,384"),
        (NoiseEnv(spaces.Dict(inner=spaces.Dict(cell=spaces.Discrete(2)))), {}, "FlattenObservation"),
        ("Pendulum-v1", {"proposal": "all"}, "at most 1,024 actions"),
        ("Pendulum-v1", {"candidates": 1}, r"candidates must be .*, got 1\."),
        ("CartPole-v1", {"proposal": "gaussian"}, "requires a Box action space"),
        ("CartPole-v1", {"latent": "extractor"}, "requires a features_extractor_class"),
        (NoiseEnv(SPACES["map"], spaces.Box(-1, 1, (1,))), {"graph": "grid"}, 'graph="tree"'),
        ("Blackjack-v1", {}, "FlattenObservation"),
        (NoiseEnv(SPACES["vector"], spaces.Discrete(3, start=-1)), {}, "TransformAction"),
        (NoiseEnv(spaces.Discrete(3, start=1)), {}, "TransformObservation"),
        (NoiseEnv(spaces.Box(0, 1, ())), {}, "at least one axis"),
        (NoiseEnv(spaces.Discrete(10**9)), {}, "from 1 to 1,000,000"),
        ("CartPole-v1", {"depth": 30}, "2,147,483,647 nodes"),
        ("CartPole-v1", {"depth": 0}, "depth must be .*, got 0"),
        ("CartPole-v1", {"depth": 2.5}, "depth must be .*, got 2.5"),
        ("CartPole-v1", {"graph": "web"}, "graph must be .*, got 'web'"),
        ("CartPole-v1", {"executor": None}, "executor must be .* of type NoneType"),
        ("FrozenLake-v1", {"latent": "observation"}, "need a learned latent"),
    ],
)
def test_constructor_rejects_unsupported_spaces_and_settings(env, policy_kwargs, message):
    env = gym.make(env) if isinstance(env, str) else env
    with pytest.raises(InputError, match=message):
        XLVINPolicy(env.observation_space, env.action_space, lambda _: 0.0, **policy_kwargs)
