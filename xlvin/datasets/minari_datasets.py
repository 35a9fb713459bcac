"""Read a local Minari dataset. Nothing is downloaded."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from xlvin.datasets.arrays import InvalidValueError
from xlvin.datasets.limits import check_log_size
from xlvin.datasets.transitions import TransitionArrays, validate_transitions
from xlvin.errors import InputError, format_missing_extra


def open_dataset(path: Path) -> Any:
    """Return the `MinariDataset` in the directory `path`, or else the local one whose id is `path`."""
    try:
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage import get_dataset_path

        directory = path if path.is_dir() else get_dataset_path(path.as_posix())
        if not directory.is_dir():
            raise InputError(
                f"{path} is neither a file nor a Minari dataset in {get_dataset_path()}. "
                f"To download a dataset, run: minari download {path}"
            )
        directory = directory / "data" if (directory / "data").is_dir() else directory
        # Without stored spaces, Minari would import and call the env entry point that the metadata names.
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(directory).keys():
            raise InputError(f"{path} stores no spaces. If you trust it, pass the result of minari.load_dataset.")
        return MinariDataset(directory)
    except ImportError as error:
        raise InputError(format_missing_extra("Reading a Minari dataset", error.name or "minari", "minari")) from error
    except InputError:
        raise
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} is not a valid Minari dataset: {error}") from error


def read_dataset(dataset: Any, observation_space: spaces.Space, action_space: spaces.Space) -> TransitionArrays:
    """Return the validated transitions of the `MinariDataset`. Errors name the episode and the step."""
    name = f"Minari dataset {dataset.id}"
    check_log_size(name, row_count=dataset.total_steps)
    episodes = [episode for episode in dataset.iterate_episodes() if len(episode.rewards)]
    if not episodes:
        raise InputError(f"{name} has no steps.")
    ends = np.cumsum([len(episode.rewards) for episode in episodes])
    observations = [episode.observations for episode in episodes]  # each has one more row than its episode has steps
    terminated = _concatenate_rows([episode.terminations for episode in episodes])
    truncated = _concatenate_rows([episode.truncations for episode in episodes])
    truncated[ends - 1] = np.logical_or(truncated[ends - 1], np.logical_not(terminated[ends - 1]))
    try:
        return validate_transitions(
            observation_space,
            action_space,
            _concatenate_rows(observations, slice(None, -1)),
            _concatenate_rows([episode.actions for episode in episodes]),
            _concatenate_rows([episode.rewards for episode in episodes]),
            _concatenate_rows(observations, slice(1, None)),
            terminated,
            truncated,
        )
    except InvalidValueError as error:
        index = int(np.searchsorted(ends, error.row, side="right"))
        step = error.row - ends[index] + len(episodes[index].rewards)
        column = "" if error.column is None else f", column {error.column}"
        position = f"episode {episodes[index].id}, step {step}, {error.name}{column}"
        raise InputError(f"{name}, {position}: {error.reason}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _concatenate_rows(batches: list[Any], rows: slice = slice(None)) -> Any:
    """Concatenate the `rows` of each of `batches`, which are arrays or dicts of arrays."""
    if isinstance(batches[0], dict):
        return {key: _concatenate_rows([batch[key] for batch in batches], rows) for key in batches[0]}
    if isinstance(batches[0], tuple):
        raise InputError("Tuple spaces are not supported.")
    return np.concatenate([batch[rows] for batch in batches])
