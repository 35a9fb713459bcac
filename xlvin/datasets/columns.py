"""Assign the columns of a table to observations, actions, rewards and flags, by given or conventional names."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from difflib import get_close_matches

from xlvin.datasets.table import Table
from xlvin.errors import InputError

type ColumnNames = str | Sequence[str] | None

MAX_LISTED_COLUMNS = 40


@dataclass(frozen=True)
class LogColumns:
    """The column names of a log. None selects the conventional names, and `()` states that there is no such column."""

    observation_columns: ColumnNames = None
    action_columns: ColumnNames = None
    reward_column: ColumnNames = None
    episode_column: ColumnNames = None  # several columns, such as a machine and a run, form one id
    terminated_column: ColumnNames = None
    truncated_column: ColumnNames = None
    next_observation_columns: ColumnNames = None
    action_mask_columns: ColumnNames = None


@dataclass(frozen=True)
class Convention:
    """How a field is recognised. The patterns match normalised column names."""

    keyword: str  # the attribute of `LogColumns`
    stem_pattern: str  # a conventional name, without its index suffix
    similar_pattern: str  # a name that may belong to the field, so that ignoring the column would be a guess


OBSERVATION_STEM = "obs|observations?|states?"
CONVENTIONS = {
    "observations": Convention("observation_columns", OBSERVATION_STEM, r"(obs|observations?)_(?!next|time).*"),
    "actions": Convention("action_columns", "actions?", r"actions?_(?!mask|prob|log|name).*"),
    "rewards": Convention("reward_column", "rewards?", ""),
    "terminated": Convention(
        "terminated_column", "terminated|terminals?|terminations?", r".*(termina|done).*|end(ed)?"
    ),
    "truncated": Convention("truncated_column", "truncated|timeouts?|truncations?", r".*(trunc|time_?out).*"),
    "next_observations": Convention(
        "next_observation_columns", f"next_?(?:{OBSERVATION_STEM})", r"next_.*|.*_next(_.*)?"
    ),
    "action_masks": Convention("action_mask_columns", "action_?masks?", r"(actions?_?)?masks?(_.*|\d+)?"),
    "episodes": Convention(
        "episode_column",
        "episodes?(?:_?ids?)?",
        r"(eps?|episode|run|trial|traj|trajectory|rollout|batch|env)_?(ids?|idx|index|no|nr|num|number|starts?)?",
    ),
}
REQUIRED_FIELDS = ("observations", "actions", "rewards")


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with one underscore for each run of punctuation: "Obs [0]" becomes "obs_0"."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def resolve_columns(table: Table, columns: LogColumns, keys: Sequence[str] = ()) -> dict[str, list[int]]:
    """Return the column indices of each field that `table` has.

    :param keys: The keys of a Dict observation space. Observation columns are returned in this order.
    :return: A dict whose keys are those of `CONVENTIONS`, and "dones".
    :raises InputError: If a name is unknown, a required field is missing, or the assignment is ambiguous.
    """
    given = {field: asdict(columns)[convention.keyword] for field, convention in CONVENTIONS.items()}
    fields = {field: _find_named(table, field, names) for field, names in given.items() if names is not None}
    unused = {index: normalize_name(name) for index, name in enumerate(table.column_names)}
    for field, indices in fields.items():
        candidates = {index: unused.pop(index) for index in indices if index in unused}
        if keys and field.endswith("observations"):  # a Dict sorts its keys, so the given order may differ from it
            by_key = _find_by_keys(table, field, candidates, keys)
            fields[field] = by_key if len(by_key) == len(indices) else indices

    def assign_columns(field: str, indices: list[int]) -> None:
        fields[field] = indices
        for index in indices:
            unused.pop(index, None)

    for field, convention in CONVENTIONS.items():
        if field in fields:
            continue
        if field == "next_observations" and given["observations"] is not None:
            assign_columns(field, _find_next(table, fields["observations"], unused))
        elif keys and field.endswith("observations"):
            assign_columns(field, _find_by_keys(table, field, unused, keys))
        else:
            assign_columns(field, _find_by_stem(table, field, unused, convention.stem_pattern))
    if given["terminated"] is None and not (fields["terminated"] and fields["truncated"]):
        assign_columns("dones", _find_by_stem(table, "terminated", unused, "dones?"))

    for field in REQUIRED_FIELDS:
        if not fields[field]:
            raise _make_error(table, field, f"no {field.removesuffix('s')} column was recognised")
    for field, convention in CONVENTIONS.items():
        similar = [index for index, name in unused.items() if name and re.fullmatch(convention.similar_pattern, name)]
        if similar and given[field] is None and (field in REQUIRED_FIELDS or not fields[field]):
            opt_out = "" if field in REQUIRED_FIELDS else f", or {convention.keyword}=() if the log has none"
            problem = f"{_format_names(table, similar)} may belong to {convention.keyword}"
            raise _make_error(table, field, problem, opt_out)
    return {field: indices for field, indices in fields.items() if indices}


def _find_named(table: Table, field: str, names: str | Sequence[str]) -> list[int]:
    """Return the index of each of `names`. An exact match takes precedence over a normalised one."""
    keyword = CONVENTIONS[field].keyword
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{keyword} must be a column name or a list of column names, got {names!r}.")
    name_by_normalized = {normalize_name(name): name for name in table.column_names}
    indices = []
    for name in [names] if isinstance(names, str) else names:
        matches = [index for index, other in enumerate(table.column_names) if other == name] or [
            index for index, other in enumerate(table.column_names) if normalize_name(other) == normalize_name(name)
        ]
        if len(matches) > 1:
            raise InputError(f"{table.path} has {len(matches)} columns named {name!r}. Give each a unique name.")
        if not matches:
            close = [
                repr(name_by_normalized[key]) for key in get_close_matches(normalize_name(name), name_by_normalized)
            ]
            raise _make_error(
                table, field, f"there is no column {name!r} (close matches: {', '.join(close) or 'none'})"
            )
        if matches[0] in indices:
            raise InputError(f"{keyword} lists the column {name!r} twice.")
        indices += matches
    return indices


def _find_by_stem(table: Table, field: str, candidates: dict[int, str], stem_pattern: str) -> list[int]:
    """Return the one column that `stem_pattern` matches, or those that add consecutive indices, in numeric order."""
    pattern = re.compile(rf"({stem_pattern})(?:_?(\d+))?")
    matches = {index: match for index, name in candidates.items() if (match := pattern.fullmatch(name))}
    suffixes = {index: int(match[2] or -1) for index, match in matches.items()}
    is_consecutive = sorted(suffixes.values()) in ([-1], [*range(len(matches))], [*range(1, len(matches) + 1)])
    if len({match[1] for match in matches.values()}) > 1 or not is_consecutive:
        names = _format_names(table, list(matches))
        raise _make_error(table, field, f"{names} must share one name and have consecutive indices from 0 or 1")
    return sorted(suffixes, key=suffixes.__getitem__)


def _find_by_keys(table: Table, field: str, candidates: dict[int, str], keys: Sequence[str]) -> list[int]:
    """Return the columns of each Dict key, such as `goal_0` or `obs.goal`, or none unless every key has some."""
    prefix = f"{'next_' * (field == 'next_observations')}(?:(?:{OBSERVATION_STEM})_)?"
    stems = [normalize_name(key) for key in keys]
    groups = []
    for stem in stems:
        other_keys = re.compile(prefix + f"(?:{'|'.join(other for other in stems if other != stem)})")
        remaining = {index: name for index, name in candidates.items() if not other_keys.fullmatch(name)}
        groups.append(_find_by_stem(table, field, remaining, prefix + stem))
    return [index for group in groups for index in group] if all(groups) else []


def _find_next(table: Table, indices: list[int], candidates: dict[int, str]) -> list[int]:
    """Return the column `next_<name>` for each column of `indices`, or none unless all exist."""
    index_by_name = {name: index for index, name in candidates.items()}
    names = [f"next_{normalize_name(table.column_names[index])}" for index in indices]
    return [index_by_name[name] for name in names] if index_by_name.keys() >= set(names) else []


def _format_names(table: Table, indices: Sequence[int]) -> str:
    names = ", ".join(repr(table.column_names[index]) for index in indices[:MAX_LISTED_COLUMNS])
    return names + f" and {len(indices) - MAX_LISTED_COLUMNS:,} more" * (len(indices) > MAX_LISTED_COLUMNS)


def _make_error(table: Table, field: str, problem: str, alternative: str = "") -> InputError:
    return InputError(
        f"{table.path}: {problem}. Pass the names as {CONVENTIONS[field].keyword}{alternative}. "
        f"The columns are {_format_names(table, range(len(table.column_names)))}."
    )
