"""`export_onnx`: agreement with `predict`, and unsupported models."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    DenseExtractor,
    NoiseEnv,
    copy_state_dict,
    make_fast_world_model_callback,
    make_small_model,
    matches_state_dict,
)
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from xlvin import XLVIN, XLVINDQNPolicy, XLVINMaskablePolicy, XLVINPolicy, XLVINSACPolicy
from xlvin.errors import InputError, XLVINError
from xlvin.export.onnx_export import export_onnx
from xlvin.planning.graphs.table_search import TableSearch

onnxruntime = pytest.importorskip("onnxruntime")

VECTOR_SPACE = spaces.Box(-1, 1, (3,))
ASYMMETRIC_ACTION_SPACE = spaces.Box(np.float32([-1, 2]), np.float32([3, 2.5]))
TIMESTAMP_SPACE = spaces.Box(1e9, 1e9 + 1, (2,), np.float64)  # float32 would round every value to 1e9
DICT_SPACE = spaces.Dict(action=spaces.Discrete(3), image=spaces.Box(0, 1, (6, 6, 2), bool), vector=VECTOR_SPACE)


def train_xlvin_model(env, steps=30, **policy_kwargs):
    """Return a model after one fit. The learning rate is low, so that its actions still vary between observations."""
    options = {"learning_rate": 1e-5, "gradient_steps": 2, "fit_every": steps}
    return XLVIN(XLVINPolicy, env, seed=0, policy_kwargs=policy_kwargs, **options).learn(steps)


def train_off_policy_model(algorithm_class, policy_class, env):
    options = {"learning_starts": 36, "batch_size": 8, "buffer_size": 64, "policy_kwargs": {"depth": 1}}
    return algorithm_class(policy_class, env, seed=0, **options).learn(40, make_fast_world_model_callback())


def train_model_with_clipped_actions():
    model = make_small_model(NoiseEnv(VECTOR_SPACE, ASYMMETRIC_ACTION_SPACE), depth=1).learn(32)
    # The residual is a linear layer whose output is added to the planner's. Large weights make some actions clip.
    torch.nn.init.normal_(model.policy.planner.decoder.residual.weight)
    return model


def train_tabular_model():
    model = train_xlvin_model(NoiseEnv(spaces.MultiDiscrete([2, 3])), 60)
    assert isinstance(model.policy.planner.search, TableSearch)
    return model


MODEL_FACTORIES = {
    "tabular": train_tabular_model,
    "dict": lambda: train_xlvin_model(NoiseEnv(DICT_SPACE, spaces.MultiDiscrete([2, 2]))),
    "continuous actions": lambda: train_xlvin_model(NoiseEnv(VECTOR_SPACE, ASYMMETRIC_ACTION_SPACE), depth=2),
    "float64 without executor": lambda: train_xlvin_model(NoiseEnv(TIMESTAMP_SPACE, VECTOR_SPACE), executor="none"),
    "end to end": train_model_with_clipped_actions,
    "dqn": lambda: train_off_policy_model(DQN, XLVINDQNPolicy, NoiseEnv(spaces.Discrete(9))),
    "sac": lambda: train_off_policy_model(SAC, XLVINSACPolicy, NoiseEnv(VECTOR_SPACE, ASYMMETRIC_ACTION_SPACE)),
}


def assert_onnx_matches_predict(model, path, observation_space, normalize=lambda batch: batch):
    """Compare the actions on random batches of three sizes. `normalize` is applied only to the input of `predict`."""
    session = onnxruntime.InferenceSession(path)
    observation_space.seed(1)
    for batch_size in (1, 7, 40):
        observations = [observation_space.sample() for _ in range(batch_size)]
        if isinstance(observation_space, spaces.Dict):
            batch = {key: np.array([observation[key] for observation in observations]) for key in observation_space}
            inputs = {f"observation.{key}": array for key, array in batch.items()}
        else:
            batch = np.array(observations)
            inputs = {"observation": batch}
        (actions,) = session.run(["action"], inputs)
        expected_actions, _ = model.predict(normalize(batch), deterministic=True)
        np.testing.assert_allclose(actions, expected_actions, atol=5e-3, strict=True)
    assert np.ptp(actions, axis=0).max() > 0.05  # a constant policy would match trivially


@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_export_matches_predict_at_any_batch_size_and_does_not_modify_model(model_name, tmp_path):
    model = MODEL_FACTORIES[model_name]()
    original_state_dict = copy_state_dict(model.policy)
    was_training = model.policy.training
    original_rng_state = torch.get_rng_state()
    result = export_onnx(model, tmp_path / "policy.onnx")
    assert (result.agreed, result.normalizes) == (result.checked, False)
    assert matches_state_dict(model.policy, original_state_dict)
    assert model.policy.training == was_training
    assert torch.equal(original_rng_state, torch.get_rng_state())
    assert [path.name for path in tmp_path.iterdir()] == ["policy.onnx"]
    assert_onnx_matches_predict(model, tmp_path / "policy.onnx", model.observation_space)


def test_export_includes_vecnormalize_and_ignores_planner_chunk_size(tmp_path):
    space = spaces.Box(100, 300, (3,))
    env = VecNormalize(DummyVecEnv([lambda: NoiseEnv(space)]), clip_obs=1.0)
    model = make_small_model(env, depth=1).learn(64, make_fast_world_model_callback())
    torch.nn.init.normal_(model.policy.planner.decoder.residual.weight, std=10)  # so that actions vary
    model.policy.planner.search.tree_chunk_size = 4  # the tree search splits larger batches into chunks
    assert export_onnx(model, tmp_path / "policy.onnx").normalizes
    assert_onnx_matches_predict(model, tmp_path / "policy.onnx", space, env.normalize_obs)


class DataDependentExtractor(DenseExtractor):
    """Branches on the value of its input, which tracing cannot capture."""

    def forward(self, inputs):
        return torch.stack([self.layer(row if row[0] > 0 else -row) for row in inputs])


def test_export_writes_no_file_if_actions_differ_from_predict(tmp_path):
    model = make_small_model(NoiseEnv(VECTOR_SPACE), executor="none", features_extractor_class=DataDependentExtractor)
    torch.nn.init.normal_(model.policy.planner.decoder.residual.weight)
    with pytest.raises(XLVINError, match=r"on only \d+ of 112"):
        export_onnx(model, tmp_path / "policy.onnx")
    assert list(tmp_path.iterdir()) == []


def test_export_rejects_invalid_arguments_and_writes_no_file(tmp_path, monkeypatch):
    from sb3_contrib import MaskablePPO

    (tmp_path / "old.onnx").write_text("original content")
    for model, filename, expected_message in [
        (make_small_model(), "old.onnx", "never overwritten"),
        (make_small_model(), "missing/new.onnx", "missing does not exist"),
        (make_small_model().policy, "new.onnx", "must be an algorithm"),
        (make_small_model(gym.make("xlvin/Maze-v0")), "new.onnx", "grid planner"),
        (PPO("MlpPolicy", "CartPole-v1"), "new.onnx", "ActorCriticPolicy, which has no planner"),
        (MaskablePPO(XLVINMaskablePolicy, NoiseEnv(VECTOR_SPACE)), "new.onnx", "action masks"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            export_onnx(model, tmp_path / filename)
    monkeypatch.setattr("xlvin.export.onnx_export.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\[onnx\]"):
        export_onnx(make_small_model(), tmp_path / "new.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original content"]
