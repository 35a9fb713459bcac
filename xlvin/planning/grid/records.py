"""Nested named tuples of arrays and numbers, as entries of a state dict."""

from types import NoneType
from typing import Any, get_args, get_type_hints

import numpy as np
import torch
from torch import Tensor

from xlvin.errors import InputError


def to_tensors(record: Any, name: str) -> dict[str, Tensor]:
    """Return one tensor per leaf of `record`, keyed by its dotted path from `name`. A field that is None has no key."""
    if record is None:
        return {}
    if not isinstance(record, tuple):
        return {name: torch.from_numpy(np.asarray(record))}
    parts = (to_tensors(getattr(record, field), f"{name}.{field}") for field in get_type_hints(type(record)))
    return {key: tensor for part in parts for key, tensor in part.items()}


def from_tensors(record_type: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """Invert `to_tensors` for a record of `record_type`, which may be a union with None.

    :raises InputError: If a required field has no key, or a key under `name` belongs to no field.
    """
    unread = {key: tensor for key, tensor in tensors.items() if key == name or key.startswith(f"{name}.")}
    record = _pop_record(record_type, unread, name)
    if unread:
        raise InputError(f"The saved model has unexpected keys: {', '.join(unread)}.")
    return record


def _pop_record(record_type: Any, unread: dict[str, Tensor], name: str) -> Any:
    if NoneType in get_args(record_type):
        if not any(key == name or key.startswith(f"{name}.") for key in unread):
            return None
        record_type = get_args(record_type)[0]
    if issubclass(record_type, tuple):
        fields = get_type_hints(record_type).items()
        return record_type(*(_pop_record(field_type, unread, f"{name}.{field}") for field, field_type in fields))
    if name not in unread:
        raise InputError(f"The saved model lacks the key {name}.")
    tensor = unread.pop(name)
    return tensor.cpu().numpy().copy() if record_type is np.ndarray else tensor.item()
