"""The `xlvin train` command."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from xlvin.cli.env_kwargs import parse_env_kwargs
from xlvin.cli.signals import catch_stop_signals
from xlvin.cli.terminal import (
    GRAPH_HELP,
    HISTORY_LENGTH_HELP,
    TrustCodeOption,
    make_directory_name,
    open_progress_bars,
    set_single_thread,
)
from xlvin.errors import InputError, format_count
from xlvin.validation import parse_path


def train(
    context: Context,
    env_id: Annotated[
        str,
        Argument(
            metavar="ENV_ID",
            help="A Gymnasium id, such as CartPole-v1 or module:MyEnv-v0. With --resume, it may be a run directory.",
        ),
    ],
    steps: Annotated[int, Option(help="The total number of env steps, summed over all envs.")] = 5000,
    seed: Annotated[int, Option(help="The random seed. The same seed reproduces a run.")] = 0,
    out: Annotated[
        Path | None,
        Option(parser=parse_path, metavar="DIR", help="A new run directory. [default: runs/ENV_ID-NUMBER]"),
    ] = None,
    algorithm: Annotated[str, Option(help="The RL algorithm: xlvin (model-based), ppo or a2c.")] = "xlvin",
    gamma: Annotated[float, Option(help="The discount factor.")] = 0.99,
    world_model: Annotated[
        bool, Option(help="For ppo and a2c: fit a world model to transitions, or train the planner end to end.")
    ] = True,
    executor: Annotated[
        str,
        Option(
            help="The executor, a frozen network that computes the planner's Bellman backups: pretrained, the path of "
            "an `xlvin pretrain` file, or an ablation: random (random weights), exact (exact backups) or none "
            "(no planning)."
        ),
    ] = "pretrained",
    graph: Annotated[str | None, Option(help=GRAPH_HELP)] = None,
    cell_size: Annotated[
        int | None, Option(help="The side length of a map cell, in pixels. Implies --graph grid. [default: learned]")
    ] = None,
    depth: Annotated[
        int | None, Option(help="The depth of the search tree. [default: depends on the number of actions]")
    ] = None,
    history_length: Annotated[int | None, Option(help=f"{HISTORY_LENGTH_HELP} [default: 0]")] = None,
    envs: Annotated[int, Option(help="The number of envs in the VecEnv.")] = 1,
    env_kwarg: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A keyword argument for gym.make. Repeatable.")
    ] = None,
    resume: Annotated[
        bool,
        Option("--resume", help="Resume a run, given its directory or its original command. --steps may be increased."),
    ] = False,
    checkpoint_every: Annotated[
        int | None, Option(metavar="STEPS", help="Env steps between checkpoints. [default: about every 30 seconds]")
    ] = None,
    tensorboard: Annotated[bool, Option(help="Write TensorBoard logs to the run directory.")] = True,
    progress: Annotated[bool, Option(help="Show a progress bar.")] = True,
    trust_code: TrustCodeOption = False,
) -> None:
    """Train an agent on an env, and write a run directory."""
    from xlvin.runs.checkpoints import CheckpointConfig
    from xlvin.runs.directory import SETTINGS_FILENAME, Run, RunSettings
    from xlvin.runs.training import format_resume_command, resume_run, start_run

    policy_options = {
        "executor": executor,
        "graph": graph,
        "cell_size": cell_size,
        "depth": depth,
        "history_length": history_length,
    }
    policy_kwargs = {name: value for name, value in policy_options.items() if value is not None}
    env_kwargs = parse_env_kwargs(env_kwarg)
    settings = RunSettings(env_id, steps, seed, algorithm, gamma, world_model, envs, env_kwargs, policy_kwargs)
    explicit_options = {
        name for name in context.params if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"
    }

    existing_directories, next_directory = _find_default_directories(env_id)
    argument_path = parse_path(env_id)
    is_directory_argument = (
        resume and out is None and (not existing_directories or (argument_path / SETTINGS_FILENAME).is_file())
    )
    if is_directory_argument:
        if not argument_path.exists():
            raise InputError(
                f"There is no run at {env_id}, and no run with that env id under runs/. Pass --out to start one."
            )
        directory = argument_path
        explicit_options.discard("env_id")
    else:
        directory = out or (existing_directories[-1] if resume else next_directory)
    previous_run = None
    if is_directory_argument or (resume and (directory / SETTINGS_FILENAME).exists()):
        previous_run = Run.open(directory)
        _check_options_match(directory, asdict(previous_run.settings), asdict(settings), explicit_options)

    set_single_thread()
    with catch_stop_signals() as signals, open_progress_bars(progress) as update_progress_bar:

        def report_progress(steps_taken: int, total_steps: int, mean_return: float | None) -> None:
            status_text = "" if mean_return is None else f"return {mean_return:.4g}"
            update_progress_bar("Env steps", steps_taken, max(steps_taken, total_steps), status_text)

        checkpoint_config = CheckpointConfig(
            checkpoint_every, lambda: bool(signals.received), report_progress, signals.get_termination_signal
        )
        if previous_run is None:
            run = start_run(settings, directory, checkpoint_config, tensorboard=tensorboard)
        else:
            run = resume_run(
                directory,
                steps if "steps" in explicit_options else None,
                checkpoint_config,
                tensorboard=tensorboard if "tensorboard" in explicit_options else None,
                trust_code=trust_code,
            )

    if not run.is_finished:
        print(f"Stopped and saved at {run.steps_taken:,} of {run.settings.steps:,} env steps.")
        print(f"Resume with: {format_resume_command(directory)}")
        raise Exit(128 + signals.received[0])
    if previous_run is not None and previous_run.steps_taken == run.steps_taken:
        print(f"The run has already finished, at {run.steps_taken:,} env steps. Increase --steps to train it further.")
    else:
        suffix = "" if previous_run is None else f", resumed from step {previous_run.steps_taken:,}"
        print(f"Trained for {run.steps_taken:,} env steps and {format_count(run.episode_count, 'episode')}{suffix}.")
    print(f"Evaluate with: xlvin evaluate {shlex.quote(str(directory))}")


def _find_default_directories(env_id: str) -> tuple[list[Path], Path]:
    """Return the existing `runs/ENV_ID-NUMBER` directories in ascending order, and the path with the next number."""
    name = make_directory_name(env_id)
    suffixes = (path.name.removeprefix(f"{name}-") for path in Path("runs").glob(f"{name}-*"))
    run_numbers = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    existing_directories = [Path("runs", f"{name}-{run_number}") for run_number in run_numbers]
    return existing_directories, Path("runs", f"{name}-{max(run_numbers, default=0) + 1}")


def _check_options_match(
    directory: Path, stored_settings: dict[str, Any], requested_settings: dict[str, Any], explicit_options: set[str]
) -> None:
    """Raise `InputError` if an option on the command line, other than `--steps`, differs from the run's setting."""
    stored = _convert_to_options(stored_settings)
    requested = _convert_to_options(requested_settings)
    for name in sorted(explicit_options & requested.keys() - {"steps"}):
        if requested[name] != stored.get(name):
            option = "ENV_ID" if name == "env_id" else f"--{name.replace('_', '-')}"
            original = f"with {stored[name]}" if stored.get(name) not in (None, {}) else "without it"
            raise InputError(
                f"{option} is {requested[name]}, but the run at {directory} was started {original}. "
                "A resumed run keeps its settings. Remove the option, or start a new run."
            )


def _convert_to_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Flatten the fields of a `RunSettings` into a dict keyed by the parameter names of `train`."""
    return {"executor": "pretrained", "env_kwarg": settings["env_kwargs"], **settings, **settings["policy_kwargs"]}
