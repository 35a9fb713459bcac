"""`xlvin train`: checkpoints, and `--resume` after signals, crashes and write failures."""

import csv
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM
from types import SimpleNamespace

import pytest
from helpers import CounterEnv
from processes import (
    TEST_FIT_GRADIENT_STEPS,
    kill_during_checkpoint,
    limit_file_size,
    run_command,
    run_in_child_process,
    send_signals_on_call,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from xlvin.cli import main
from xlvin.runs import checkpoints
from xlvin.runs.directory import EPISODE_COLUMNS, Run, RunSettings
from xlvin.runs.training import start_run

TRAIN_COMMAND = "train CartPole-v1 --steps 150 --checkpoint-every 50 --out run"
RETURN_METRIC = "rollout/ep_rew_mean"
# Functions at whose call a signal is injected.
ENV_STEP_FUNCTION = "stable_baselines3.common.monitor.Monitor.step"
POLICY_UPDATE_FUNCTION = "torch.Tensor.backward"
WORLD_MODEL_FIT_FUNCTION = "xlvin.planning.learner.Learner._calibrate_decoder"  # called during each fit


@pytest.fixture(autouse=True)
def use_temporary_directory_and_short_fits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", TEST_FIT_GRADIENT_STEPS)


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command in this process, checks its exit code, and returns all its output."""

    def run_and_check(command, expected_exit_code=0):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split() + (["--no-progress"] if command.startswith("train") else []))
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == expected_exit_code, stderr
        return stdout + stderr

    return run_and_check


def run_with_signals(command, signal_numbers, function_path, call_number):
    """Run `command` in a child process, and return its exit code and its output.

    The child receives `signal_numbers` on call `call_number` (1-based) of the function at the dotted `function_path`.
    """
    fault = (send_signals_on_call, signal_numbers, function_path, call_number)
    return run_in_child_process(run_command, command, fault)


def open_consistent_run(directory="run"):
    """Open a run, and assert that its counters match its model and its episode log."""
    run = Run.open(Path(directory))
    assert run.load_model().num_timesteps == run.steps_taken
    assert len(run.read_episodes()[0]) == run.episode_count
    return run


def read_weights_and_episodes(directory):
    """Return the parts of a run that its seed determines: the weights, and the episode log without `seconds`."""
    run = open_consistent_run(directory)
    weights = {name: tensor.numpy().tobytes() for name, tensor in run.load_model().policy.state_dict().items()}
    return weights, [row[:3] for row in run.read_episode_rows()]


def read_logged_returns(max_step=float("inf")):
    """Return the (step, value) pairs of `RETURN_METRIC` in `run/progress.csv`, up to `max_step`."""
    with Path("run/progress.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.get(RETURN_METRIC)]
    return [(step, float(row[RETURN_METRIC])) for row in rows if (step := int(row["time/total_timesteps"])) <= max_step]


def assert_run_resumes(run_cli, command="train --resume run", total_steps=150):
    """Assert that `command` finishes the run, keeps the log rows up to its checkpoint, and discards the later ones."""
    checkpoint = open_consistent_run()
    previous_episodes = checkpoint.read_episode_rows()
    previous_returns = read_logged_returns(checkpoint.steps_taken) if checkpoint.steps_taken else []

    assert f"resumed from step {checkpoint.steps_taken}." in run_cli(command)

    run = open_consistent_run()
    assert run.is_finished
    assert total_steps <= run.steps_taken < total_steps + 10
    assert run.read_episode_rows()[: len(previous_episodes)] == previous_episodes
    assert Path("run/episodes.csv").read_text().count("\n") == 1 + run.episode_count
    for column in ("step", "seconds"):
        values = [float(row[EPISODE_COLUMNS.index(column)]) for row in run.read_episode_rows()]
        assert values == sorted(values)
    assert len(run.load_model().policy.planner.transitions) == run.steps_taken
    assert read_logged_returns(checkpoint.steps_taken) == previous_returns
    csv_steps = [step for step, _ in read_logged_returns()]
    events = EventAccumulator("run/tensorboard").Reload()
    tensorboard_steps = [event.step for event in (events.Scalars(RETURN_METRIC) if csv_steps else ())]
    assert csv_steps == sorted(csv_steps) == tensorboard_steps
    assert not list(Path("run").glob("*.partial"))


@pytest.mark.parametrize(
    ("options", "signal_number", "expected_saved_steps"),
    [
        ("", SIGINT, 77),
        ("--envs 2", SIGTERM, 78),
        ("", SIGKILL, 50),
        ("--algorithm ppo", SIGINT, 77),
        ("--algorithm ppo --envs 2", SIGKILL, 50),
        ("--algorithm a2c", SIGTERM, 77),
    ],
)
def test_run_resumes_after_signal(run_cli, options, signal_number, expected_saved_steps):
    exit_code, output = run_with_signals(f"{TRAIN_COMMAND} {options}", [signal_number], ENV_STEP_FUNCTION, 77)
    assert exit_code == (-SIGKILL if signal_number == SIGKILL else 128 + signal_number)
    assert open_consistent_run().steps_taken == expected_saved_steps
    assert ("Resume with: xlvin train --resume run" in output) == (signal_number != SIGKILL)
    assert_run_resumes(run_cli, f"{TRAIN_COMMAND} {options} --resume")


def test_run_resumes_after_sigkill_at_any_file_rename(run_cli, tmp_path, monkeypatch):
    command = "train CartPole-v1 --steps 60 --checkpoint-every 30 --out run"
    saved_steps = []  # after each kill; None if there is no checkpoint
    for call_number in range(1, 100):
        (tmp_path / str(call_number)).mkdir()
        monkeypatch.chdir(tmp_path / str(call_number))
        exit_code, _ = run_with_signals(command, [SIGKILL], "pathlib.Path.replace", call_number)
        if exit_code == 0:  # the run has fewer renames than call_number
            break
        assert exit_code == -SIGKILL
        if not Path("run/model.zip").exists():
            saved_steps.append(None)
            assert "Trained for 60" in run_cli(f"{command} --resume")
        else:
            saved_steps.append(open_consistent_run().steps_taken)
            assert_run_resumes(run_cli, total_steps=60)
    assert list(dict.fromkeys(saved_steps)) == [None, 0, 30]


def test_sigkill_during_checkpoint_write_preserves_previous_checkpoint(run_cli):
    assert run_in_child_process(run_command, TRAIN_COMMAND, (kill_during_checkpoint, 3))[0] == -SIGKILL
    assert Path("run/model.zip.partial").exists()
    assert Path("run/episodes.csv").read_text().count("\n") > 1 + open_consistent_run().episode_count
    for log_path in (Path("run/episodes.csv"), Path("run/progress.csv"), *Path("run/tensorboard").iterdir()):
        log_path.write_bytes(log_path.read_bytes() + b"1")  # a partially written record
    assert "after 50 env steps" in run_cli("evaluate run --episodes 2")
    assert_run_resumes(run_cli)


def test_resume_rejects_malformed_progress_csv_without_modifying_it(run_cli):
    run_cli("train CartPole-v1 --steps 60 --out run")
    log_path = Path("run/progress.csv")
    original_text = log_path.read_text()
    for malformed_text in (f"My results\n{original_text}", original_text.replace(",", ";")):
        log_path.write_text(malformed_text)
        assert "progress.csv is corrupt" in run_cli("train --resume run --steps 70", expected_exit_code=1)
        assert log_path.read_text() == malformed_text
    log_path.write_text(original_text.rstrip())  # a complete last row needs no trailing newline
    run_cli("train --resume run --steps 70")
    assert log_path.read_text().startswith(original_text)


def test_resume_from_step_zero_reproduces_uninterrupted_run(run_cli):
    run_cli(f"{TRAIN_COMMAND} --out uninterrupted")
    run_in_child_process(run_command, TRAIN_COMMAND, (kill_during_checkpoint, 1))
    assert "before its first checkpoint" in run_cli("evaluate run", expected_exit_code=1)
    run_with_signals("train --resume run", [SIGKILL], ENV_STEP_FUNCTION, 40)
    assert "after 0 env steps" in run_cli("evaluate run --episodes 2")
    assert_run_resumes(run_cli)
    assert read_weights_and_episodes("run") == read_weights_and_episodes("uninterrupted")


def test_sigint_during_world_model_fit_saves_after_fit_completes():
    assert run_with_signals(TRAIN_COMMAND, [SIGINT], WORLD_MODEL_FIT_FUNCTION, 1)[0] == 130
    saved_steps = open_consistent_run().steps_taken
    reference_command = f"{TRAIN_COMMAND} --out reference --checkpoint-every {saved_steps}"
    run_with_signals(reference_command, [SIGKILL], ENV_STEP_FUNCTION, saved_steps + 1)
    assert read_weights_and_episodes("run") == read_weights_and_episodes("reference")
    # The policy uses the planner's advantages only once the first world-model fit has completed.
    assert open_consistent_run().load_model().policy.planner.decoder.adds_plan_advantages


def test_second_sigint_during_policy_update_does_not_save_partial_update():
    assert run_with_signals(f"{TRAIN_COMMAND} --algorithm ppo", [SIGINT] * 2, POLICY_UPDATE_FUNCTION, 2)[0] == 130
    run = open_consistent_run()
    assert (run.steps_taken, run.load_model().policy.optimizer.state) == (100, {})


def test_full_disk_preserves_last_checkpoint_and_leaves_no_partial_file(run_cli):
    run_with_signals(TRAIN_COMMAND, [SIGKILL], ENV_STEP_FUNCTION, 60)
    model_bytes = Path("run/model.zip").stat().st_size
    for max_bytes in (model_bytes // 2, model_bytes + 500):  # fails the save on resume, or the next checkpoint
        exit_code, output = run_in_child_process(run_command, f"{TRAIN_COMMAND} --resume", (limit_file_size, max_bytes))
        assert (exit_code, output.count("\n"), open_consistent_run().steps_taken) == (1, 1, 50)
        assert "Free disk space, then run: xlvin train --resume run" in output
        assert not list(Path("run").glob("*.partial"))
    assert_run_resumes(run_cli)


@pytest.mark.parametrize("algorithm", ["xlvin", "ppo"])
def test_nan_reward_saves_all_preceding_steps(run_cli, algorithm):
    # The reward of step 40 is NaN. That step ends episode 8, whose row in episodes.csv must not count as saved.
    fault_option = '--env-kwarg fault=[40,"reward",NaN]'
    command = f"train Counter-v0 --algorithm {algorithm} {fault_option} --steps 60 --out run"
    assert "NaN" in run_cli(command, expected_exit_code=1)
    run = open_consistent_run()
    assert (run.steps_taken, run.episode_count) == (39, 7)
    assert_run_resumes(run_cli, total_steps=60)


def test_resumed_grid_run_does_not_repeat_its_first_map(run_cli):
    command = "train xlvin/Maze-v0 --steps 400 --checkpoint-every 300 --out run"
    run_with_signals(command, [SIGKILL], ENV_STEP_FUNCTION, 350)
    # `search.knowledge` is the grid planner's learned transition model, which is None until it has been fitted.
    assert open_consistent_run().load_model().policy.planner.search.knowledge is not None
    assert_run_resumes(run_cli, total_steps=400)
    maps = open_consistent_run().load_model().policy.planner.transitions.get_column("observations")
    assert (maps[0] != maps[300]).any()  # the first observation of the run, and the first after the resume


def test_same_seed_reproduces_run_across_processes_and_checkpoint_intervals(run_cli):
    command = "train CartPole-v1 --steps 150 --seed 4"
    run_in_child_process(run_command, f"{command} --out first")
    run_cli(f"{command} --out second --checkpoint-every 13")
    run_cli(f"{command} --out other_seed --seed 5")
    assert read_weights_and_episodes("first") == read_weights_and_episodes("second")
    assert read_weights_and_episodes("second") != read_weights_and_episodes("other_seed")
    for directory in ("first", "second"):
        run_cli(f"train --resume {directory} --steps 200")
    assert read_weights_and_episodes("first") == read_weights_and_episodes("second")


@pytest.mark.parametrize("arguments", ["CartPole-v1 --algorithm ppo", "CartPole-v1 --algorithm a2c", "xlvin/Maze-v0"])
def test_checkpoint_interval_does_not_affect_ppo_a2c_or_grid_runs(run_cli, arguments):
    command = f"train {arguments} --steps {300 if 'Maze' in arguments else 60}"
    run_in_child_process(run_command, f"{command} --out first")
    run_cli(f"{command} --out second --checkpoint-every 19")
    assert read_weights_and_episodes("first") == read_weights_and_episodes("second")


def test_default_checkpoint_interval_is_30_seconds_and_grows_after_slow_save(monkeypatch):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    saved_steps = []
    original_save_model = Run.save_model
    original_step = CounterEnv.step

    def step_in_one_second(env, action):
        clock.seconds += 1
        return original_step(env, action)

    def save_in_one_second(run, model):
        saved_steps.append(run.steps_taken)
        clock.seconds += 1 if run.steps_taken else 0
        original_save_model(run, model)

    monkeypatch.setattr(checkpoints, "time", clock)
    monkeypatch.setattr(Run, "save_model", save_in_one_second)
    monkeypatch.setattr(CounterEnv, "step", step_in_one_second)
    start_run(RunSettings("Counter-v0", 100), Path("run"))
    assert saved_steps == [0, 30, 80, 100]  # a save of 1 second is 2% of an interval of 50 seconds


def test_second_process_cannot_write_to_active_run_directory():
    attempts = []

    def start_competing_processes(steps_taken, *_):
        if steps_taken == 5:
            commands = ("train --resume run", TRAIN_COMMAND)
            attempts.extend(run_in_child_process(run_command, command) for command in commands)

    config = checkpoints.CheckpointConfig(report_progress=start_competing_processes)
    start_run(RunSettings("CartPole-v1", 20), Path("run"), config)
    (resume_exit_code, resume_output), (train_exit_code, train_output) = attempts
    assert (resume_exit_code, train_exit_code) == (1, 1)
    assert "Another process is training into run" in resume_output
    assert "never overwritten" in train_output
    assert open_consistent_run().steps_taken == 20


def test_resume_of_finished_run_rejects_changed_settings_and_accepts_more_steps(run_cli):
    command = "train CartPole-v1 --steps 60 --seed 2 --depth 2"
    run_cli(command)
    run_cli(command)
    output = run_cli(f"{command} --resume")
    assert "already finished, at 60" in output
    assert "runs/CartPole-v1-2" in output

    Path("runs/CartPole-v1-2").rename("run")
    original_contents = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    for arguments, expected_message in {
        "run --seed 0": "--seed is 0, but the run at run was started with 2",
        "run --depth 3": "--depth is 3",
        "run --cell-size 3": "was started without it",
        "run --algorithm ppo": "--algorithm is ppo",
        "run --env-kwarg a=1": "--env-kwarg is {'a': 1}",
        "Acrobot-v1 --out run": "ENV_ID is Acrobot-v1",
        "run --steps 59": "steps must be >= 60",
        "run --checkpoint-every 0": "checkpoint_every must be an integer >= 1, got 0",
        "nonexistent": "no run at nonexistent",
    }.items():
        assert expected_message in run_cli(f"train --resume {arguments}", expected_exit_code=1)
    assert original_contents == {path: path.read_bytes() for path in Path("run").rglob("*.*")}

    Path("run/model.zip").rename("moved.zip")
    assert "model.zip is missing" in run_cli("train --resume run", expected_exit_code=1)
    Path("moved.zip").rename("run/model.zip")
    assert_run_resumes(run_cli, "train --resume run --steps 150")
