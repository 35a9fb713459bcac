"""The names of an observation's features: its elements, flattened, with a `Dict`'s entries in the order of its keys."""

import math
from collections.abc import Iterable, Mapping, Set

import numpy as np
from gymnasium import spaces

from xlvin.errors import InputError, format_count
from xlvin.planning.data.observations import count_elements

MAX_NAME_CHARACTERS = 26  # in a table or a plot


def make_default_feature_names(space: spaces.Space) -> list[str]:
    """Return names such as `observation[0]`, or for a `Dict` such as `goal[0]` and `mode`."""
    entries = space.items() if isinstance(space, spaces.Dict) else [("observation", space)]
    return [
        key if math.prod(entry.shape or ()) == 1 else f"{key}[{','.join(map(str, index))}]"
        for key, entry in entries
        for index in np.ndindex(entry.shape or ())
    ]


def validate_feature_names(feature_names: object, space: spaces.Space) -> list[str] | None:
    """Return `feature_names` as a list, or None. Raise `InputError` unless it has one string per feature of `space`."""
    if feature_names is None:
        return None
    if not isinstance(feature_names, Iterable) or isinstance(feature_names, str | Mapping | Set):
        raise InputError(f"feature_names must be a list of strings, got {feature_names!r}.")
    names = list(feature_names)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"feature_names must be a list of strings, got {names!r}.")
    if len(names) != (feature_count := count_elements(space)):
        order = f", in the order of the keys {', '.join(space)}" if isinstance(space, spaces.Dict) else ""
        raise InputError(
            f"feature_names must have {format_count(feature_count, 'name')}, one per element of the observation"
            f"{order}, got {len(names):,}."
        )
    return names


def shorten_name(name: str) -> str:
    """Return `name` within `MAX_NAME_CHARACTERS`. It keeps both ends, because a name often ends in an index."""
    if len(name) <= MAX_NAME_CHARACTERS:
        return name
    kept_count = (MAX_NAME_CHARACTERS - len("...")) // 2
    return f"{name[:kept_count]}...{name[-kept_count:]}"
