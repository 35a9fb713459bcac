"""An unsupported space raises `InputError`, with a message that names the space and the wrapper that converts it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from helpers import NoiseEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from xlvin import XLVIN, XLVINDQNPolicy, XLVINMaskablePolicy, XLVINPolicy, XLVINSACPolicy
from xlvin.cli import main
from xlvin.errors import InputError

ENV_ID = "UnsupportedSpace-v0"
BOX = spaces.Box(-1, 1, (2,))
DISCRETE = spaces.Discrete(2)
# By class name: an instance, and the wrapper that the error suggests if it is used for observations.
UNSUPPORTED_SPACES = {
    "Text": (spaces.Text(4), "FlattenObservation"),
    "Tuple": (spaces.Tuple([BOX, DISCRETE]), "FlattenObservation"),
    "OneOf": (spaces.OneOf([BOX, DISCRETE]), "FlattenObservation"),
    "Sequence": (spaces.Sequence(BOX), "TransformObservation"),
    "Graph": (spaces.Graph(BOX, DISCRETE), "TransformObservation"),
    "Space": (spaces.Space(), "TransformObservation"),
    "Dict": (spaces.Dict(inner=BOX), "FlattenObservation"),  # unsupported as an action space or inside another Dict
}
ERROR_CASES = [
    *(
        (space, DISCRETE, f"has a {name},.*{wrapper}")
        for name, (space, wrapper) in UNSUPPORTED_SPACES.items()
        if name != "Dict"
    ),
    *(
        (spaces.Dict(position=BOX, extra=space), DISCRETE, f"has a {name} at key 'extra'.*{wrapper}")
        for name, (space, wrapper) in UNSUPPORTED_SPACES.items()
    ),
    *((BOX, space, f"action space is a {name}.*TransformAction") for name, (space, _) in UNSUPPORTED_SPACES.items()),
    (BOX, spaces.Box(-np.inf, np.inf, (2,)), r"Box\(-inf, inf.*finite bounds.*TransformAction"),
    (BOX, spaces.Box(0, np.inf, (2,)), "finite bounds"),
    (spaces.Dict(), DISCRETE, "has 0 features"),
    (spaces.Dict(level=spaces.Discrete(2, start=1)), DISCRETE, "at key 'level'.*start at 0"),
]


@pytest.mark.parametrize(("observation_space", "action_space", "message"), ERROR_CASES)
def test_unsupported_space_raises_input_error(observation_space, action_space, message, monkeypatch):
    env = NoiseEnv(observation_space, action_space)
    vec_env = DummyVecEnv([lambda: NoiseEnv(BOX)])  # its constructor fails on some of the spaces, so set them later
    vec_env.observation_space = observation_space
    vec_env.action_space = action_space
    monkeypatch.setitem(gym.registry, ENV_ID, EnvSpec(ENV_ID, lambda: env, disable_env_checker=True))
    for env_argument in (env, vec_env, ENV_ID):
        with pytest.raises(InputError, match=message):
            XLVIN(XLVINPolicy, env_argument)
    for policy_class in (XLVINPolicy, XLVINDQNPolicy, XLVINSACPolicy, XLVINMaskablePolicy):
        if policy_class is not XLVINMaskablePolicy or not isinstance(action_space, spaces.Box):
            with pytest.raises(InputError, match=message):
                policy_class(observation_space, action_space, lambda _: 1e-3)


@pytest.mark.parametrize("algorithm", ["xlvin", "ppo"])
def test_train_command_error_names_nested_dict_key(algorithm, monkeypatch, tmp_path, capsys):
    env = NoiseEnv(spaces.Dict(outer=spaces.Dict(inner=BOX)))
    monkeypatch.setitem(gym.registry, ENV_ID, EnvSpec(ENV_ID, lambda: env))
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["train", ENV_ID, "--algorithm", algorithm, "--out", str(tmp_path / "run")])
    assert "has a Dict at key 'outer'" in capsys.readouterr().err
