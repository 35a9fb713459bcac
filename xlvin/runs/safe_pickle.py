"""Read the pickles in an SB3 model archive without executing them.

Unpickling calls every function that a pickle names. Here each name resolves to an inert `_PickleNode` that only records
its arguments and state. `_build_value` then constructs the few types that a model's attributes need from that data.
"""

import base64
import io
import json
import pickle
import sys
from collections import OrderedDict, deque
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from xlvin.errors import InputError

SERIALIZED_KEY = ":serialized:"  # SB3's marker of a pickled attribute
TRUSTED_PACKAGES = ("xlvin", "stable_baselines3", "gymnasium", "torch")
# A pickle may refer to a subclass of these, such as `policy_class`, if a trusted package defines it.
COMPONENT_CLASSES = (BasePolicy, BaseBuffer, BaseFeaturesExtractor, torch.optim.Optimizer)
ACTIVATION_MODULE_NAME = torch.nn.ReLU.__module__
# Instances of these are restored by setting their attributes.
SPACE_CLASSES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict)
SCHEDULE_CLASSES = (ConstantSchedule, FloatSchedule, LinearSchedule)


class UntrustedCodeError(InputError):
    """Opening a run would execute code that the run's author chose."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}, which could run arbitrary code. If you trust the run's author, pass --trust-code.")


class _UnsupportedObjectError(Exception):
    def __init__(self, node: Any) -> None:
        super().__init__(f"{node.module_name}.{node.object_name}")


class _PickleNode:
    """A recorded call of `module_name.object_name`. An uncalled subclass represents a reference to that object."""

    module_name: str
    object_name: str
    arguments: tuple[Any, ...]
    elements: list[Any]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        node = super().__new__(cls)
        node.arguments, node.elements = arguments, []
        return node

    def __call__(self, *arguments: Any) -> Self:
        """Let a pickle call the result of a call, such as of `getattr`. `_build_value` later rejects such a node."""
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.elements.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)


class _RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, object_name: str) -> type[_PickleNode]:
        return type("_PickleNode", (_PickleNode,), {"module_name": module_name, "object_name": object_name})


def read_pickled_attributes(data_json: bytes) -> dict[str, Any]:
    """Return the pickled attributes, decoded. Given to SB3's `load` as `custom_objects`, they prevent unpickling.

    :param data_json: The `data` file of the model's zip archive.
    :raises UntrustedCodeError: If an attribute needs a function, or a class that this module does not allow.
    """
    attributes: dict[str, Any] = {}
    for name, value in json.loads(data_json).items():
        if isinstance(value, dict) and SERIALIZED_KEY in value:
            content = io.BytesIO(base64.b64decode(value[SERIALIZED_KEY]))
            try:
                attributes[name] = _build_value(_RecordingUnpickler(content).load())
            except _UnsupportedObjectError as error:
                raise UntrustedCodeError(f"The model's attribute {name!r} is a pickle of {error}") from error
    return attributes | {"env": None}  # SB3 would pass a stored env id to gym.make, which imports the module in it


def _build_value(value: Any) -> Any:
    """Replace every node in `value` with the object that it describes."""
    if isinstance(value, _PickleNode):
        return _build_instance(value)
    if isinstance(value, type):
        component = _find_trusted_class(value)
        if issubclass(component, COMPONENT_CLASSES) or component.__module__ == ACTIVATION_MODULE_NAME:
            return component
        raise _UnsupportedObjectError(value)
    if isinstance(value, dict):
        return dict(map(_build_value, value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(_build_value, value))
    return value


def _build_instance(node: _PickleNode) -> Any:
    if node.module_name.startswith("numpy"):
        return _build_numpy_object(node)
    if (node.module_name, node.object_name) == ("collections", "deque"):
        return deque(_build_value(node.elements), *node.arguments[1:])
    if (node.module_name, node.object_name) == ("collections", "OrderedDict"):
        return OrderedDict(_build_value(node.elements))
    instance_class = _find_trusted_class(node)
    if instance_class in (TrainFreq, TrainFrequencyUnit):
        return instance_class(*_build_value(node.arguments))
    if instance_class not in SPACE_CLASSES + SCHEDULE_CLASSES:
        raise _UnsupportedObjectError(node)
    instance = object.__new__(instance_class)
    vars(instance).update(_build_value(node.state))
    return instance


def _build_numpy_object(node: _PickleNode) -> Any:
    """Build a numeric dtype, scalar or array. With an object dtype, numpy's unpickler reads bytes as pointers."""
    match node.object_name, node.arguments, node.state:
        case "dtype", (str(type_code), *_), (_, byte_order, *_) if np.dtype(type_code).kind in "biuf":
            return np.dtype(type_code).newbyteorder(byte_order)
        case "scalar", (dtype, content), _:
            return np.frombuffer(content, _build_value(dtype))[0]
        case "_frombuffer", (content, dtype, shape, "C" | "F" as order), _:
            return np.frombuffer(content, _build_value(dtype)).reshape(shape, order=order).copy()
        case "_frombuffer", (content, dtype, shape, "K", axis_order), _:
            return np.frombuffer(content, _build_value(dtype)).reshape(shape).transpose(axis_order).copy()
        case "_reconstruct", _, (_, shape, dtype, is_fortran, bytes(content)):
            return np.frombuffer(content, _build_value(dtype)).reshape(shape, order="F" if is_fortran else "C").copy()
        case "__generator_ctor", _, _:  # a space's random generator, which is recreated on demand
            return None
    raise _UnsupportedObjectError(node)


def _find_trusted_class(node: Any) -> Any:
    """Return the class that `node` names. It must belong to a trusted module that is already imported."""
    found = vars(sys.modules[node.module_name]).get(node.object_name) if node.module_name in sys.modules else None
    if not isinstance(found, type) or found.__module__.partition(".")[0] not in TRUSTED_PACKAGES:
        raise _UnsupportedObjectError(node)
    return found
