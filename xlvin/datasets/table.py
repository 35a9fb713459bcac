"""The interface that the file formats share: named columns with one row per step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class Table(ABC):
    """A log file. Columns are identified by their indices in `column_names`, because names may repeat."""

    path: Path
    column_names: list[str]

    @abstractmethod
    def read_numbers(self, columns: list[int]) -> dict[int, np.ndarray]:
        """Return an array of shape [rows, ...] for each of `columns`. Empty cells are NaN."""

    @abstractmethod
    def read_labels(self, column: int) -> np.ndarray:
        """Return the cells of `column`, shape [rows], as sortable values. Empty cells are NaN."""

    def describe_row(self, row: int) -> str:
        """Return the position of the row with index `row` in the file."""
        return f"row {row}"

    def describe_cells(self, row: int, columns: list[int]) -> str:
        """Return the path, the row's position and the names of `columns`, as the prefix of an error message."""
        names = ", ".join(repr(self.column_names[column]) for column in columns)
        return f"{self.path}, {self.describe_row(row)}, column{'s' * (len(columns) > 1)} {names}"
