"""Validate arguments. Each validator returns a built-in value, because SB3 cannot load saved numpy scalars."""

import os
from collections.abc import Collection, Hashable
from numbers import Integral, Real
from pathlib import Path

from xlvin.errors import InputError


def validate_int(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int. Raise `InputError`, citing `name`, unless it is an integer within the bounds."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        integer = int(value)
        if integer >= minimum and (maximum is None or integer <= maximum):
            return integer
    bounds = f">= {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise InputError(f"{name} must be an integer {bounds}, got {value!r}.")


def validate_probability(name: str, value: object) -> float:
    """Return `value` as a float. Raise `InputError`, citing `name`, unless it is a real number in [0, 1]."""
    if isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1:
        return float(value)
    raise InputError(f"{name} must be a number from 0 to 1, got {value!r}.")


def validate_bool(name: str, value: object) -> bool:
    """Return `value` as a bool. Raise `InputError`, citing `name`, unless it equals True or False."""
    if isinstance(value, Hashable) and value in {True, False}:  # an array is not hashable
        return bool(value)
    raise InputError(f"{name} must be True or False, got {value!r}.")


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` as a str. Raise `InputError`, citing `name`, unless it is one of `choices`."""
    if isinstance(value, str) and value in choices:
        return str(value)
    raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")


def parse_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as a `Path` with `~` expanded, which a shell does not do in `--out=~/x`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def validate_format_version(name: str, version: object, supported_version: int) -> None:
    """Raise `InputError` unless the stored object called `name` has the format `supported_version`."""
    if version != supported_version:
        raise InputError(
            f"{name} has format {version!r}, but this xlvin reads format {supported_version}. Upgrade xlvin."
        )
