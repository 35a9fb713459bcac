"""Read an NPZ archive as a table whose columns are its arrays."""

import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from xlvin.datasets.limits import check_log_size
from xlvin.datasets.table import Table
from xlvin.errors import InputError


class NpzTable(Table):
    """An NPZ archive. Only the requested arrays are loaded, and none is unpickled."""

    def __init__(self, path: Path) -> None:
        try:
            with ZipFile(path) as archive:
                members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        except BadZipFile as error:
            raise InputError(f"{path} is not an NPZ archive: {error}. Save it with numpy.savez.") from error
        check_log_size(str(path), byte_count=sum(member.file_size for member in members))
        super().__init__(path, [member.filename.removesuffix(".npy") for member in members])

    def read_numbers(self, columns: list[int]) -> dict[int, np.ndarray]:
        return {column: self._load_array(column, dtype_kinds="biuf") for column in columns}

    def read_labels(self, column: int) -> np.ndarray:
        return self._load_array(column, dtype_kinds="biufUS").ravel()

    def _load_array(self, column: int, dtype_kinds: str) -> np.ndarray:
        key = self.column_names[column]
        name = f"{self.path}, array {key!r}"
        try:
            with np.load(self.path, allow_pickle=False) as archive:
                array = archive[key]
        except (ValueError, EOFError, BadZipFile, zlib.error) as error:
            raise InputError(
                f"{name} cannot be loaded: {error}. Save numeric arrays, with one array per key of a Dict observation."
            ) from error
        if array.dtype.kind not in dtype_kinds or array.ndim == 0:
            raise InputError(f"{name} must have one row of numbers per step, got {array.dtype} of shape {array.shape}.")
        check_log_size(name, row_count=len(array))
        return array
