import numpy as np
import pytest
from gymnasium import spaces
from helpers import SPACES

from xlvin.errors import InputError
from xlvin.planning.settings import PlannerSettings

TWO_ACTIONS = spaces.Discrete(2)
BOX_ACTIONS = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("observation_space", "action_space", "expected"),
    [
        (SPACES["vector"], TWO_ACTIONS, {"latent": "observation", "proposal": "all", "candidates": None, "depth": 4}),
        (SPACES["vector"], BOX_ACTIONS, {"proposal": "gaussian", "candidates": 9}),
        (SPACES["vector"], spaces.Discrete(65), {"proposal": "policy", "candidates": 16}),
        (SPACES["discrete"], spaces.Discrete(65), {"latent": "observation", "proposal": "all"}),
        (SPACES["discrete"], BOX_ACTIONS, {"latent": "learned", "latent_size": 16}),
        (spaces.Box(-1, 1, (129,)), TWO_ACTIONS, {"latent": "task", "depth": 1}),
        (SPACES["map"], TWO_ACTIONS, {"graph": "grid", "proposal": "all"}),
        (SPACES["map"], BOX_ACTIONS, {"graph": "tree", "latent": "task"}),
    ],
)
def test_defaults_depend_on_spaces(observation_space, action_space, expected):
    settings = PlannerSettings(fitted=True).resolve_defaults(observation_space, action_space)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_numpy_scalars_and_paths_become_builtin_types(tmp_path):
    settings = PlannerSettings(depth=np.int64(3), skip=np.False_, executor=tmp_path)
    assert (type(settings.depth), type(settings.skip), type(settings.executor)) == (int, bool, str)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"executor": 3}, "executor must be .* of type int"),
        ({"world_model": 3}, "world_model must be a path"),
        ({"candidates": 1}, "candidates must be an integer from 2 to 1,024, got 1"),
        ({"hidden_size": 0}, "hidden_size must be an integer from 1 to 1,024, got 0"),
        ({"world_model": "file", "executor": "none"}, "world_model needs an executor"),
        ({"graph": "tree", "cell_size": 2}, "cell_size=2 requires the grid planner"),
        ({"cell_size": 3}, "height 8 and width 8, got 3"),
        ({"graph": "grid", "candidates": 4}, "grid planner accepts"),
        ({"graph": "tree", "latent": "extractor"}, "requires a features_extractor_class"),
        ({"graph": "tree", "proposal": "all", "candidates": 4}, "requires candidates=None"),
        ({"proposal": "gaussian"}, "requires a Box action space"),
    ],
)
def test_invalid_settings_raise_input_error(fields, message):
    with pytest.raises(InputError, match=message):
        PlannerSettings(**fields).resolve_defaults(SPACES["map"], TWO_ACTIONS)
