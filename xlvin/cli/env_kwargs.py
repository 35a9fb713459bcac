"""Parse `--env-kwarg KEY=VALUE` options into JSON-serializable keyword arguments for `make_env`."""

import ast
import json
from contextlib import suppress
from typing import Any

from xlvin.errors import InputError


def parse_env_kwarg(text: str) -> tuple[str, Any]:
    """Parse one option. The value is read as JSON, or else as a Python literal, or else as a string.

    :param text: The option's argument, `KEY=VALUE`.
    :return: The key and the value. A tuple in the value is encoded as `{"__tuple__": [...]}`.
    :raises InputError: If `text` has another form, or the value would change in a JSON round trip.
    """
    key, separator, value = (part.strip() for part in text.partition("="))
    if not separator or not key.isidentifier():
        raise InputError(f"--env-kwarg must have the form KEY=VALUE, as in is_slippery=False, got {text!r}.")
    with suppress(ValueError):
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    try:
        literal = ast.literal_eval(value)
    except ValueError, SyntaxError, TypeError:
        return key, value
    with suppress(TypeError):
        encoded = _encode_tuples(literal)
        if json.loads(json.dumps(encoded)) == encoded:
            return key, encoded
    raise InputError(f"--env-kwarg {key}={value} cannot be stored as JSON without changing it. Pass a JSON value.")


def parse_env_kwargs(texts: list[str] | None) -> dict[str, Any]:
    """Apply `parse_env_kwarg` to each of `texts`, and return a dict. The last value of a repeated key is used."""
    return dict(map(parse_env_kwarg, texts or ()))


def _encode_tuples(value: Any) -> Any:
    """Replace each tuple with `{"__tuple__": [...]}`, which `make_env` decodes. JSON would convert it to a list."""
    if isinstance(value, dict):
        return {key: _encode_tuples(element) for key, element in value.items()}
    if isinstance(value, tuple):
        return {"__tuple__": _encode_tuples(list(value))}
    return list(map(_encode_tuples, value)) if isinstance(value, list) else value
