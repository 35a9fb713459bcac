"""Models work when PyTorch's default dtype is float64."""

import pytest
import torch
from helpers import make_small_model

from xlvin import XLVIN, XLVINPolicy


@pytest.fixture(autouse=True)
def use_float64_default_dtype():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("env_id", "policy_kwargs"), [("CartPole-v1", {}), ("Pendulum-v1", {"proposal": "fixed"}), ("xlvin/Maze-v0", {})]
)
@pytest.mark.parametrize("algorithm_name", ["XLVIN", "PPO"])
def test_learn_save_load_and_predict_under_float64(env_id, policy_kwargs, algorithm_name, tmp_path):
    if algorithm_name == "XLVIN":
        model = XLVIN(XLVINPolicy, env_id, gradient_steps=2, policy_kwargs=policy_kwargs, seed=0)
    else:
        model = make_small_model(env_id, **policy_kwargs)
    model.learn(32).save(tmp_path / "model.zip")
    loaded_model = type(model).load(tmp_path / "model.zip")
    assert {parameter.dtype for parameter in loaded_model.policy.parameters()} == {torch.float64}
    observation = model.env.reset()
    expected_action = model.predict(observation, deterministic=True)[0]
    assert (loaded_model.predict(observation, deterministic=True)[0] == expected_action).all()
