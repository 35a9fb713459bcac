"""Read and write safetensors files whose metadata holds a versioned JSON header."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from xlvin.errors import InputError
from xlvin.validation import validate_format_version


@dataclass(frozen=True)
class WeightFile:
    """The reader and writer for one type of network weight file, such as executors or world models.

    :param key: The safetensors metadata key that holds the JSON header.
    :param kind: The name of the file type in error messages.
    :param hint: A sentence for error messages that says how to create such a file.
    :param format: The format version that `write` produces. `read` also accepts every earlier version.
    """

    key: str
    kind: str
    hint: str
    format: int

    def write(self, path: str | PathLike[str], header: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        """Create a weight file.

        :param path: The file to create. A leading `~` is expanded.
        :param header: JSON-serializable metadata, to which the format version is added.
        :param weights: The tensors by name.
        :raises FileExistsError: If `path` exists.
        """
        tensors = {name: weight.contiguous() for name, weight in weights.items()}
        content = safetensors.torch.save(tensors, {self.key: json.dumps({"format": self.format, **header})})
        with Path(path).expanduser().open("xb") as file:
            file.write(content)

    @contextmanager
    def read(self, path: str | PathLike[str]) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
        """Return a context manager that yields the header and the tensors of a weight file.

        A `KeyError`, `TypeError` or `RuntimeError` in the `with` block is reported as a corrupt file, so the caller
        need not check for missing keys or mismatched shapes.

        :param path: The file to read. A leading `~` is expanded.
        :raises InputError: If the file is missing, corrupt, of another type or of a newer format.
        """
        path = Path(path).expanduser()
        if not path.is_file():
            raise InputError(f"There is no {self.kind} file at {path}. {self.hint}")
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[self.key])
                if header["format"] not in range(1, self.format):
                    validate_format_version(str(path), header["format"], self.format)
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            yield header, weights
        except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RuntimeError) as error:
            article = "an" if self.kind[0] in "aeiou" else "a"
            raise InputError(f"{path} is truncated, damaged or not {article} {self.kind} file. {self.hint}") from error
