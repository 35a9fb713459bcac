"""Run the real RL Baselines3 Zoo scripts with the configs in `xlvin.zoo`."""

import runpy
import sys

import pytest
from helpers import copy_state_dict, matches_state_dict
from rl_zoo3 import ALGOS

from xlvin.agents.planner_mixin import find_planner_modules

FAST_HYPERPARAMS = {
    "ppo": "n_steps:32 batch_size:32 n_epochs:1",
    "dqn": "learning_starts:8",
    "sac": "learning_starts:24 batch_size:8",
    "xlvin": "gradient_steps:2",
}


@pytest.fixture
def run_zoo(tmp_path, monkeypatch):
    """A function that runs `python -m xlvin.zoo <arguments>` in this process, in a temporary directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 1)  # shortens each fit

    def run_command(arguments):
        monkeypatch.setattr(sys, "argv", ["zoo", *arguments.split()])
        for algorithm in FAST_HYPERPARAMS:  # forces a new import, because the Zoo mutates the imported config
            sys.modules.pop(f"xlvin.zoo.{algorithm}", None)
        runpy.run_module("xlvin.zoo", run_name="__main__")

    return run_command


@pytest.mark.parametrize("algorithm", FAST_HYPERPARAMS)
def test_zoo_trains_resumes_and_runs_enjoy_script(algorithm, run_zoo, capsys):
    env_id = "Pendulum-v1" if algorithm == "sac" else "CartPole-v1"
    train_command = (
        f"train --algo {algorithm} --env {env_id} --conf-file xlvin.zoo.{algorithm} -n 32 --seed 0 --eval-freq -1 "
        f"--hyperparams {FAST_HYPERPARAMS[algorithm]}"
    )
    initial_path, resumed_path = (f"logs/{algorithm}/{env_id}_{run_id}/{env_id}.zip" for run_id in (1, 2))
    run_zoo(train_command)
    run_zoo(f"{train_command} --trained-agent {initial_path}")

    initial_planner, resumed_planner = (
        find_planner_modules(ALGOS[algorithm].load(path).policy)[0].planner for path in (initial_path, resumed_path)
    )
    has_trained_world_model = initial_planner.decoder.adds_plan_advantages
    assert has_trained_world_model
    # The resumed run keeps the 32 saved transitions and adds 32.
    assert (initial_planner.transitions.added_count, resumed_planner.transitions.added_count) == (32, 64)
    # It also trains `planner.search`, which contains the world model, the critic and the actor.
    assert not matches_state_dict(resumed_planner.search, copy_state_dict(initial_planner.search))

    capsys.readouterr()
    run_zoo(f"enjoy --algo {algorithm} --env {env_id} --folder logs --exp-id 2 --no-render -n 201")
    assert "Episode Reward" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("algorithm", "env_id"), [("xlvin", "xlvin/Maze-v0"), ("ppo", "xlvin/Terrain-v0"), ("dqn", "xlvin/MiniGrid-v0")]
)
def test_zoo_trains_resumes_and_runs_enjoy_script_on_xlvin_envs(algorithm, env_id, run_zoo, capsys):
    shared_arguments = f"--algo {algorithm} --env {env_id} --env-kwargs max_episode_steps:5"
    train_command = (
        f"train {shared_arguments} --conf-file xlvin.zoo.{algorithm} -n 12 --eval-freq -1 "
        f"--hyperparams {FAST_HYPERPARAMS[algorithm]}"
    )
    file_stem = env_id.replace("/", "-")
    run_zoo(train_command)
    run_zoo(f"{train_command} --trained-agent logs/{algorithm}/{file_stem}_1/{file_stem}.zip")
    capsys.readouterr()
    run_zoo(f"enjoy {shared_arguments} --folder logs --exp-id 2 --no-render -n 6")
    assert "Episode Reward" in capsys.readouterr().out
