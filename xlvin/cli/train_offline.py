"""The `xlvin train-offline` command."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

from typer import Argument, Option

from xlvin.cli.terminal import HISTORY_LENGTH_HELP, set_single_thread, split_list
from xlvin.errors import InputError, format_count
from xlvin.output_files import create_exclusively, validate_output_path
from xlvin.validation import parse_path, validate_int, validate_probability

KEYWORD_PATTERN = re.compile(  # the keywords of the Python API that are options of this command
    r"(?<![\w'/])((?:(?:next_)?observation|action(?:_mask)?)_columns|(?:reward|episode|terminated|truncated)_column"
    r"|action_(?:low|high|count)|history_length|gradient_steps)\b(=\(\))?"
)
HISTORY_KWARGS_PATTERN = re.compile(r'policy_kwargs=\{"history_length": (\d+)\}')


def _make_column_option(content: str) -> Any:
    return Option(metavar="NAMES", help=f"The comma-separated columns of {content}.")


def _make_bound_option(bound: str, default: str) -> Any:
    text = f"The {bound} bound of continuous actions, or one per column, comma-separated. [default: logged {default}]"
    return Option(metavar="NUMBERS", help=text)


def train_offline(
    log: Annotated[str, Argument(metavar="LOG", help="A CSV, TSV, Parquet or NPZ file, or a Minari dataset.")],
    out: Annotated[
        Path, Option("--out", "--output", parser=parse_path, metavar="FILE", help="The path of a new .zip model file.")
    ],
    observation_columns: Annotated[str | None, _make_column_option("the observation")] = None,
    action_columns: Annotated[str | None, _make_column_option("the action")] = None,
    reward_column: Annotated[str | None, Option(metavar="NAME", help="The column of the reward.")] = None,
    episode_column: Annotated[str | None, _make_column_option("the episode id")] = None,
    terminated_column: Annotated[str | None, Option(metavar="NAME", help="The column that marks terminations.")] = None,
    truncated_column: Annotated[str | None, Option(metavar="NAME", help="The column that marks truncations.")] = None,
    next_observation_columns: Annotated[str | None, _make_column_option("the next observation")] = None,
    action_mask_columns: Annotated[str | None, _make_column_option("the action mask")] = None,
    action_low: Annotated[str | None, _make_bound_option("lower", "minimum")] = None,
    action_high: Annotated[str | None, _make_bound_option("upper", "maximum")] = None,
    action_count: Annotated[
        int | None, Option(help="The number of discrete actions, numbered from 0. [default: continuous actions]")
    ] = None,
    history_length: Annotated[int, Option(help=HISTORY_LENGTH_HELP)] = 0,
    gamma: Annotated[float, Option(help="The discount factor.")] = 0.99,
    gradient_steps: Annotated[
        int | None, Option(help="The number of gradient steps. [default: 1,500 to 6,000, by the size of the log]")
    ] = None,
    seed: Annotated[int, Option(help="The random seed. The same seed reproduces a model.")] = 0,
    progress: Annotated[bool, Option(help="Show a progress bar.")] = True,
) -> None:
    """Train an agent on logged transitions, without an env, and write a model file.

    Columns with conventional names, such as obs_0, action and reward, need no option. An empty value, as in
    --episode-column "", states that the log has no such column.
    """
    from xlvin.agents.algorithm import XLVIN
    from xlvin.agents.without_env import MIN_OFFLINE_TRANSITIONS
    from xlvin.datasets.readers import LogColumns, infer_spaces
    from xlvin.planning.settings import MAX_HISTORY_LENGTH
    from xlvin.runs.directory import MAX_SEED

    model_path = validate_output_path(out, "model", [".zip"])
    TemporaryFile(dir=model_path.parent).close()  # fail before training if the directory is not writable
    columns = {
        "observation_columns": split_list(observation_columns),
        "action_columns": split_list(action_columns),
        "reward_column": split_list(reward_column),
        "episode_column": split_list(episode_column),
        "terminated_column": split_list(terminated_column),
        "truncated_column": split_list(truncated_column),
        "next_observation_columns": split_list(next_observation_columns),
        "action_mask_columns": split_list(action_mask_columns),
    }
    set_single_thread()
    with _report_with_option_names():
        validate_int("history_length", history_length, 0, MAX_HISTORY_LENGTH)
        validate_int("gradient_steps", 1 if gradient_steps is None else gradient_steps)
        validate_int("seed", seed, 0, MAX_SEED)
        validate_probability("gamma", gamma)
        observation_space, action_space = infer_spaces(
            log, LogColumns(**columns), split_list(action_low), split_list(action_high), action_count
        )
        model = XLVIN(
            "XLVINPolicy",
            None,
            gamma=gamma,
            policy_kwargs={"history_length": history_length},
            seed=seed,
            device="cpu",
            observation_space=observation_space,
            action_space=action_space,
        )
        model.load_transitions(log, **columns)
        if (count := len(model.policy.planner.transitions)) < MIN_OFFLINE_TRANSITIONS:
            raise InputError(
                f"Training needs at least {MIN_OFFLINE_TRANSITIONS} transitions, but {log} has "
                f"{format_count(count, 'transition')}."
            )
        print(f"Observation space: {observation_space}\nAction space: {action_space}", flush=True)
        with redirect_stdout(sys.stderr):  # the progress bar
            report = model.learn_offline(gradient_steps, progress)
        with create_exclusively(model_path):
            model.save(model_path)
        print(f"{report}\nSaved the model to {model_path}. Load it with xlvin.XLVIN.load.", flush=True)


@contextmanager
def _report_with_option_names() -> Iterator[None]:
    """Name this command's options in an `InputError` from the block. If there is none, print its warnings likewise."""
    with warnings.catch_warnings(record=True, action="default", category=UserWarning) as caught_warnings:
        try:
            yield
        except InputError as error:
            raise InputError(_replace_keywords(str(error))) from error
    for warning in caught_warnings:
        print("Warning:", _replace_keywords(str(warning.message)), file=sys.stderr)


def _replace_keywords(message: str) -> str:
    """Return `message` with each keyword of the Python API replaced by its option."""
    message = HISTORY_KWARGS_PATTERN.sub(r"--history-length \1", message)
    return KEYWORD_PATTERN.sub(lambda match: f"--{match[1].replace('_', '-')}" + (' ""' if match[2] else ""), message)
