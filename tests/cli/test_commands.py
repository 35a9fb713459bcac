"""The `train`, `evaluate` and `pretrain` commands, and the command line's handling of invalid input."""

import codecs
import json
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium import spaces
from helpers import CounterEnv, NoiseEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from xlvin import load_executor
from xlvin.cli import main
from xlvin.cli.env_kwargs import parse_env_kwarg
from xlvin.errors import InputError
from xlvin.executor.storage import BUILTIN_WEIGHT_PATHS
from xlvin.runs.directory import Run

FAST_TRAIN_OPTIONS = "--steps 64 --algorithm ppo --no-world-model --no-tensorboard"


@pytest.fixture(scope="module")
def shared_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished") / "run"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="0"):
        patch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 1)  # shortens each fit
        main(["train", "CartPole-v1", "--steps", "300", "--seed", "3", "--envs", "2", "--out", str(directory)])
    return directory


@pytest.fixture
def run_directory(shared_run_directory, tmp_path):
    """A writable copy of a finished CartPole run, at `run` in the working directory of `run_cli`."""
    return shutil.copytree(shared_run_directory, tmp_path / "run")


def test_train_writes_settings_episode_log_and_tensorboard_events(run_directory):
    settings_json = json.loads((run_directory / "settings.json").read_text())
    resolved = settings_json["resolved"]
    assert Run.open(run_directory).steps_taken == 300
    assert (settings_json["settings"]["seed"], settings_json["settings"]["algorithm"]) == (3, "xlvin")
    assert (resolved["policy"]["graph"], resolved["policy"]["depth"]) == ("tree", 4)
    assert resolved["algorithm"]["random_share"] == 0.05  # the epsilon of epsilon-greedy exploration
    assert {"xlvin", "torch", "gymnasium", "stable-baselines3"} <= set(settings_json["versions"])
    end_steps, returns = Run.open(run_directory).read_episodes()
    assert end_steps.max() / 2 <= returns.sum() <= end_steps.max()  # two envs, each with a reward of 1 per step
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    assert "world_model/transition_loss" in events.Tags()["scalars"]


def test_evaluate_prints_mean_return_and_plots_learning_curve(run_cli, run_directory):
    result = json.loads(run_cli("evaluate run --episodes 4 --json"))
    assert result["confidence_interval"][0] <= result["mean_return"] <= result["confidence_interval"][1]
    assert result["mean_return"] == sum(result["returns"]) / 4
    assert (run_directory / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert f"mean return {result['mean_return']:.5g} over 4 episodes (95%" in run_cli("evaluate run --episodes 4")
    assert json.loads(run_cli("evaluate run --episodes 1 --json"))["confidence_interval"] is None


def test_train_sizes_ppo_rollouts_to_total_steps_and_fits_world_model(run_cli):
    run_cli("train FrozenLake-v1 --algorithm ppo --steps 300 --envs 2 --out run")
    resolved = json.loads(Path("run/settings.json").read_text())["resolved"]
    # "fitted" means that the planner's world model is fitted to transitions, instead of trained end to end.
    assert (Run.open(Path("run")).steps_taken, resolved["policy"]["fitted"]) == (300, True)
    assert (resolved["algorithm"]["n_steps"], resolved["algorithm"]["clip_range"]) == (150, 0.2)


def test_train_with_same_seed_reproduces_run_in_next_default_directory(run_cli):
    for _ in range(2):
        run_cli(f"train CartPole-v1 {FAST_TRAIN_OPTIONS} --algorithm a2c")
    first_output, second_output = (
        run_cli(f"evaluate runs/CartPole-v1-{suffix} --episodes 3 --json --stochastic") for suffix in (1, 2)
    )
    assert first_output == second_output


def test_evaluate_reuses_env_module_and_kwargs_from_training(run_cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("custom_envs.py").write_text("import gymnasium\ngymnasium.register('Custom-v0', 'helpers:CounterEnv')\n")
    run_cli(f"train custom_envs:Custom-v0 {FAST_TRAIN_OPTIONS} --out run --env-kwarg length=9")
    assert json.loads(run_cli("evaluate run --episodes 2 --json"))["mean_length"] == 9


def test_evaluate_prints_notice_if_no_training_episode_ended(run_cli):
    run_cli(f"train MountainCar-v0 {FAST_TRAIN_OPTIONS} --out run")
    assert "No episode ended" in run_cli("evaluate run --episodes 2")


def test_train_saves_checkpoint_on_sigint(run_cli, monkeypatch):
    original_step = CounterEnv.step

    def step_with_sigint(env, action):
        if len(env.log) == 39:
            signal.raise_signal(signal.SIGINT)
        return original_step(env, action)

    monkeypatch.setattr(CounterEnv, "step", step_with_sigint)
    with pytest.raises(SystemExit, match="130"):
        main(f"train Counter-v0 {FAST_TRAIN_OPTIONS} --out run".split())
    assert json.loads(run_cli("evaluate run --episodes 2 --json").splitlines()[-1])["steps_taken"] == 40


def test_pretrain_prints_report_and_writes_executor_that_train_accepts(run_cli, monkeypatch):
    monkeypatch.setattr(sys.modules["xlvin.cli.pretrain"], "REPORT_GRAPH_COUNTS", {8: 1})
    Path("small.toml").write_text("channels = 1\nwidth = 4\npolish_steps = 1\n")
    report = run_cli("pretrain --out new/executor --recipe small.toml --steps 20 --seed 5")
    assert "chain*" in report  # the row for chain graphs; * marks a graph family that is not in the training data
    assert load_executor("new/executor").recipe["seed"] == 5
    run_cli(f"train CartPole-v1 {FAST_TRAIN_OPTIONS} --executor new/executor --out run")
    # The tabular planner needs an executor with 2 value channels, and the recipe has `channels = 1`.
    assert "tabular model needs 2" in run_cli("train FrozenLake-v1 --executor new/executor", expect_failure=True)
    shutil.rmtree("new")  # the saved model includes the executor's weights
    assert "mean return" in run_cli("evaluate run --episodes 2")


def test_pretrain_learns_custom_path_algorithm_and_train_rejects_its_executor(run_cli, monkeypatch):
    monkeypatch.setattr(sys.modules["xlvin.cli.pretrain"], "REPORT_GRAPH_COUNTS", {200: 1})
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("custom_algorithms.py").write_text(
        "import numpy, torch, xlvin\n"
        "sample_dag = lambda rng, size: numpy.triu(rng.normal(0, 900, (size, size)), 1)\n"
        "LONGEST_PATH = xlvin.Algorithm('longest', xlvin.Semiring('max', torch.add, 0), 0, sample_dag)\n"
    )
    assert "100.00%" in run_cli("pretrain --algorithm custom_algorithms:LONGEST_PATH --steps 200 --out longest")
    assert load_executor("longest").solve([[0, 2, 3], [0, 0, 2], [0, 0, 0]], 0).values[2] == pytest.approx(4)
    assert "trained on longest" in run_cli("train CartPole-v1 --executor longest", expect_failure=True)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train Unknown-v0", "`Unknown` doesn't exist"),
        ("train missing_module:Env-v0", "No module named 'missing_module'"),
        ("train Blackjack-v1", "observation space has a Tuple"),
        ("train CartPole-v1 --steps -5", "steps must be an integer >= 1, got -5"),
        ("train CartPole-v1 --steps many", "--steps"),
        ("train CartPole-v1 --seed -1", "seed must be an integer from 0 to 4,294,966,271, got -1"),
        ("train CartPole-v1 --envs 0", "envs must be an integer from 1 to 1,024, got 0"),
        ("train CartPole-v1 --gamma 2", "gamma must be a number from 0 to 1, got 2"),
        ("train CartPole-v1 --algorithm dqn", "one of xlvin, ppo, a2c"),
        ("train CartPole-v1 --no-world-model", "--algorithm ppo"),
        ("train CartPole-v1 --algorithm ppo --no-world-model --depth 40", "above the limit"),
        ("train CartPole-v1 --executor missing", "neither a file"),
        ("train CartPole-v1 --executor partial_file", "truncated"),
        ("train CartPole-v1 --env-kwarg color", "KEY=VALUE"),
        ("train CartPole-v1 --env-kwarg color=red", "color"),
        ("train CartPole-v1 --out partial_file", "never overwritten"),
        ("train CartPole-v1 --out .", "never overwritten"),
        ("train CartPole-v1 --out partial_file/run", "partial_file"),
        ("train", "ENV_ID"),
        ("pretrain --out partial_file", "never overwritten"),
        ("pretrain --out new --algorithm prim", "minimax_path"),
        ("pretrain --out new --steps -1", "steps must be an integer >= 1, got -1"),
        ("pretrain --out new --recipe missing.toml", "missing.toml"),
        ("evaluate missing", "no run at missing"),
        ("evaluate missing --episodes 0", "episodes must be an integer from 1 to 1,000,000, got 0"),
        ("unknown-command", "unknown-command"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_file(run_cli, command, expected_message):
    Path("partial_file").write_bytes(BUILTIN_WEIGHT_PATHS["value_iteration"].read_bytes()[:500])
    assert expected_message in run_cli(command, expect_failure=True)
    assert [(path.name, path.stat().st_size) for path in Path().iterdir()] == [("partial_file", 500)]


@pytest.mark.parametrize("filename", ["model.zip", "settings.json", "episodes.csv"])
def test_evaluate_names_truncated_or_missing_run_file(run_cli, run_directory, filename):
    content = (run_directory / filename).read_bytes()
    for length in (len(content) // 2, 0):
        (run_directory / filename).write_bytes(content[:length])
        assert f"{filename} is truncated" in run_cli("evaluate run", expect_failure=True)
    (run_directory / filename).unlink()
    assert f"{filename} is missing" in run_cli("evaluate run", expect_failure=True)


def test_evaluate_accepts_run_files_with_bom_and_crlf(run_cli, run_directory):
    expected = run_cli("evaluate run --episodes 2")
    for filename in ("settings.json", "episodes.csv"):
        path = run_directory / filename
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert run_cli("evaluate run --episodes 2") == expected


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [
        *((f"key={text}", False) for text in ("false", "False", "FALSE")),
        ("key=None", None),
        ("key = -2.5", -2.5),
        ("key=8x8", "8x8"),
        ("key=a=b", "a=b"),
        ("key=", ""),
        ("key='7'", "7"),
        ("key=['SF', 'HG']", ["SF", "HG"]),
        ("key=(3, 4)", {"__tuple__": [3, 4]}),
    ],
)
def test_parse_env_kwarg_infers_value_type(text, expected_value):
    assert repr(parse_env_kwarg(text)) == repr(("key", expected_value))


def test_evaluate_returns_do_not_depend_on_env_count(run_cli):
    run_cli(f"train CartPole-v1 {FAST_TRAIN_OPTIONS} --out run")
    single_env_returns, batched_returns = (
        json.loads(run_cli(f"evaluate run --json --episodes 5 --envs {env_count}"))["returns"] for env_count in (1, 3)
    )
    assert single_env_returns == batched_returns
    assert "envs must be an integer from 1 to 1,024, got 0" in run_cli("evaluate run --envs 0", expect_failure=True)


class GlobalRandomRewardEnv(gym.Env):
    """A one-step env whose reward is `random.random()`, from Python's global generator.

    The reward is 0 unless `goals == [(1, 2)]`, which detects a JSON round trip that converts the tuple to a list.
    """

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def __init__(self, goals):
        self.has_expected_goals = goals == [(1, 2)]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.has_expected_goals * random.random(), True, False, {}


def test_evaluate_preserves_tuple_kwargs_and_seeds_global_generator(run_cli, monkeypatch):
    spec = gym.envs.registration.EnvSpec("GlobalRandomReward-v0", GlobalRandomRewardEnv)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    run_cli(f"train {spec.id} {FAST_TRAIN_OPTIONS} --env-kwarg goals=[(1,2)] --out run")
    returns, same_seed_returns, other_seed_returns = (
        json.loads(run_cli(f"evaluate run --json --seed {seed}"))["returns"] for seed in (5, 5, 6)
    )
    assert returns == same_seed_returns != other_seed_returns
    assert not set(returns) & set(Run.open(Path("run")).read_episodes()[1])


def test_parse_env_kwarg_rejects_value_that_json_would_change():
    with pytest.raises(InputError, match="cannot be stored as JSON"):
        parse_env_kwarg("costs={1: 2}")


@pytest.mark.parametrize("command", ["", "pretrain", "train", "evaluate"])
def test_help_does_not_import_torch_scipy_matplotlib_or_sb3(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "xlvin", *command.split(), "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Usage: xlvin" in result.stdout
    assert not {"torch", "scipy", "matplotlib", "stable_baselines3"} & set(result.stderr.split())


def test_train_creates_no_directory_if_first_reset_fails(run_cli):
    assert "min_cost=500" in run_cli("train xlvin/Maze-v0 --env-kwarg min_cost=500 --out run", expect_failure=True)
    assert not Path("run").exists()


def test_evaluate_overrides_env_kwargs_and_plots_grid_plan(run_cli, maze_run_directory):
    command = f"evaluate {maze_run_directory} --episodes 3 --env-kwarg size=21 --env-kwarg layout=perfect"
    result = json.loads(run_cli(f"{command} --json --plan plan.png"))
    assert result["env_kwargs"] == {"size": 21, "layout": "perfect"}
    assert (result["success_rate"], result["cost_over_optimal"]) == (1, 1)  # every episode takes a shortest path
    assert Path("plan.png").exists()
    assert not (maze_run_directory / "curve.png").exists()
    assert "Success: 100.0%, at 1.0000 times the optimal cost" in run_cli(command)
    assert "never overwritten" in run_cli(f"{command} --plan plan.png", expect_failure=True)
    assert "missing does not exist" in run_cli(f"{command} --plan missing/plan.png", expect_failure=True)
    error_message = run_cli(f"{command} --env-kwarg moves=8", expect_failure=True)
    assert "Discrete(8), but the model's are Discrete(4)" in error_message


@pytest.mark.parametrize(
    ("train_arguments", "env_kwarg"), [("FrozenLake-v1", "map_name=8x8"), ("xlvin/Maze-v0 --graph tree", "size=9")]
)
def test_evaluate_rejects_changed_observation_space_without_grid_planner(run_cli, train_arguments, env_kwarg):
    run_cli(f"train {train_arguments} {FAST_TRAIN_OPTIONS} --out run")
    assert "only under the grid planner" in run_cli(f"evaluate run --env-kwarg {env_kwarg}", expect_failure=True)


def test_train_and_evaluate_support_dict_observations_and_continuous_actions(run_cli, monkeypatch):
    space = spaces.Dict(cell=spaces.Discrete(3), speed=spaces.Box(-1, 1, (2,)))
    spec = gym.envs.registration.EnvSpec(
        "Mixed-v0",
        lambda cells=3: NoiseEnv(spaces.Dict(space.spaces | {"cell": spaces.Discrete(cells)}), spaces.Box(0, 5, (2,))),
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    run_cli(f"train Mixed-v0 {FAST_TRAIN_OPTIONS} --out run")
    assert "return" in run_cli("evaluate run --episodes 2").lower()
    assert "observations are" in run_cli("evaluate run --env-kwarg cells=9", expect_failure=True)


@pytest.mark.parametrize(
    ("env_id", "module_name", "extra"),
    [
        ("HalfCheetah-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("ale_py:ALE/Pong-v5", "ale_py", "atari"),
    ],
)
def test_missing_optional_dependency_error_gives_install_command(env_id, module_name, extra, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, None)
    assert f"pip install '.[{extra}]'" in run_cli(f"train {env_id}", expect_failure=True)


def test_evaluate_expands_home_directory_and_reports_truncated_episodes(run_cli, run_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(run_directory.parent))
    command = "evaluate ~/run --episodes 2 --no-curve --max-episode-steps 3"
    result = json.loads(run_cli(f"{command} --json"))
    # "cut_short" is the number of truncated episodes, and "cut_at" is the step limit.
    assert (result["returns"], result["cut_short"], result["cut_at"]) == ([3, 3], 2, 3)
    output = run_cli(f"{command} --video=~/episode.gif")
    assert "2 evaluation episodes were truncated at 3 steps" in output
    assert f"{run_directory.parent / 'episode.gif'} (3 steps, truncated, return 3)" in output
    error_message = run_cli("evaluate run --max-episode-steps 0", expect_failure=True)
    assert "max_episode_steps must be an integer >= 1, got 0" in error_message
