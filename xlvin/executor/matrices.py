"""Validate, convert and index the matrices that the solvers use."""

from typing import Any

import numpy as np
from scipy import sparse

from xlvin.errors import InputError
from xlvin.validation import validate_int

MAX_VALUE_COUNT = 10**8  # in one result: nodes times queries, times steps if every step is recorded


def to_float_array(name: str, value: Any) -> np.ndarray:
    """Return `value` as a dense float64 array.

    :param name: The argument name for error messages.
    :param value: An array-like or a scipy sparse matrix.
    :raises InputError: If `value` is ragged or not real-valued.
    """
    try:
        array = value.toarray() if sparse.issparse(value) else np.asarray(value)
        return array.astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of real numbers: {error}") from error


def to_square_csr(name: str, value: Any) -> sparse.csr_array:
    """Return a float64 copy of `value` in canonical CSR form: sorted indices, with duplicate entries summed.

    A stored zero is kept unless it may be padding, which is the case in a dense matrix, in DIA, and in BSR with blocks
    larger than 1 x 1.

    :param name: The argument name for error messages.
    :param value: An array-like or a scipy sparse matrix.
    :raises InputError: If `value` is not a real square matrix with 1 to `MAX_VALUE_COUNT` rows.
    """
    matrix = value if sparse.issparse(value) else to_float_array(name, value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
        raise InputError(f"{name} must be a square matrix with at least one row, got shape {matrix.shape}.")
    validate_int(f"The number of rows in {name}", matrix.shape[0], maximum=MAX_VALUE_COUNT)
    has_padding = sparse.issparse(value) and (value.format == "dia" or getattr(value, "blocksize", (1, 1)) != (1, 1))
    matrix = sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    if has_padding:
        matrix.eliminate_zeros()
    matrix.data = to_float_array(name, matrix.data)
    return matrix


def check_trace_size(step_count: int, values_per_step: int) -> None:
    """Raise `InputError` if recording the initial values and `step_count` steps would exceed `MAX_VALUE_COUNT`."""
    if (step_count + 1) * values_per_step > MAX_VALUE_COUNT:
        raise InputError(f"The trace exceeds the limit of {MAX_VALUE_COUNT:,} values. Pass record=False.")


def find_row_entries(matrix: sparse.csr_array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Locate the stored entries of selected rows of a CSR matrix.

    :param matrix: The matrix to index.
    :param rows: The row indices, which may repeat.
    :return: Two arrays with one element per entry: the index of its row in `rows`, and its index in `matrix.data`.
    """
    row_starts = matrix.indptr[rows]
    entry_counts = matrix.indptr[rows + 1] - row_starts
    row_positions = np.arange(len(rows)).repeat(entry_counts)
    entry_indices = np.arange(len(row_positions)) + (row_starts + entry_counts - entry_counts.cumsum())[row_positions]
    return row_positions, entry_indices
