"""Test executor pre-training, its hyperparameters (recipes), and the file paths that `xlvin pretrain` accepts.

The `executor` fixture is the built-in network that is pre-trained on value iteration. In a recipe, `steps` counts Adam
steps, `polish_steps` the Levenberg-Marquardt steps after them, `families` names the distributions of the training
graphs, and `channels` counts the independent problems that one node latent holds.
"""

from pathlib import Path

import pytest
from helpers import copy_state_dict, matches_state_dict

from xlvin import load_executor
from xlvin.cli import main
from xlvin.errors import InputError
from xlvin.executor.algorithms import VALUE_ITERATION
from xlvin.executor.pretraining.accuracy import measure_accuracy
from xlvin.executor.pretraining.recipes import Recipe
from xlvin.executor.pretraining.trainer import pretrain

DEFAULT_RECIPE_PATH = Path(__file__).parents[3] / "pretrain/recipes/default.toml"


def test_default_recipe_matches_toml_file_and_builtin_executor(executor):
    assert Recipe() == Recipe(**executor.recipe) == Recipe.from_toml(DEFAULT_RECIPE_PATH)


def test_pretrained_value_iteration_executor_solves_grid_mdps_and_shortest_paths():
    trained_executor = pretrain(channels=1, width=4, steps=600)
    assert not any(weight.requires_grad for weight in trained_executor.state_dict(keep_vars=True).values())
    for family in ("grid", "weighted_graph"):
        accuracy = measure_accuracy(trained_executor, VALUE_ITERATION, family, 300)
        assert accuracy.optimal_fraction >= 0.999
        assert accuracy.value_error <= 1e-6


@pytest.mark.filterwarnings("ignore:.*is approximate")
def test_pretrain_is_deterministic_given_seed():
    def pretrain_with_seed(seed):
        return pretrain(seed=seed, channels=1, width=4, steps=10, polish_steps=1)

    expected_weights = copy_state_dict(pretrain_with_seed(1))
    assert matches_state_dict(pretrain_with_seed(1), expected_weights)
    assert not matches_state_dict(pretrain_with_seed(2), expected_weights)


def test_from_toml_accepts_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "recipe.toml").write_bytes(b"\xef\xbb\xbfseed = 4\r\nsteps = 9\r\n")
    assert Recipe.from_toml(tmp_path / "recipe.toml") == Recipe(seed=4, steps=9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps = -1", "steps must be .*, got -1"),
        ("stepz = 1", "'stepz'"),
        ("steps = ", "TOML"),
        ("width = 100000", "width must be .*, got 100000"),
        ("width = 2", "channels must be .*, got 4"),  # the default of 4 channels exceeds this latent width
        ('families = ["maze"]', "families"),
        ('learning_rate = "fast"', "learning_rate"),
        ("learning_rate = true", "learning_rate"),
        ("learning_rate = nan", "learning_rate"),
        ("learning_rate = inf", "learning_rate"),
        ("steps = true", "steps"),
        ("seed = 1.0", "seed"),
        ("biases = 1", "biases"),
        ("algorithm = true", "algorithm"),
        ("families = [[1]]", "families"),
        ("cls = 1", "'cls'"),  # must not collide with the first parameter of a classmethod
    ],
)
def test_from_toml_rejects_invalid_recipe(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Recipe.from_toml(tmp_path / "recipe.toml")


def test_recipe_and_executor_paths_expand_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.toml").write_text("steps = 2\npolish_steps = 0")
    assert Recipe.from_toml("~/recipe.toml").steps == 2
    with pytest.raises(SystemExit) as exit_info:
        main(["pretrain", "--out=~/new/executor", "--recipe=~/recipe.toml", "--no-report", "--no-progress"])
    assert not exit_info.value.code
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "recipe.toml"]
    with pytest.warns(UserWarning, match="approximate"):
        assert load_executor("~/new/executor").recipe["steps"] == 2
