"""Test that the solvers accept every scipy sparse format, and handle its duplicates, padding and stored zeros.

The `executor` fixture is the built-in network that is pre-trained on value iteration. On a weighted graph it finds
shortest paths. `None` as the source means all pairs.
"""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse import csgraph

from xlvin import load_executor
from xlvin.executor import exact

MINIMAX_EXECUTOR = load_executor("minimax_path")
BREADTH_FIRST_EXECUTOR = load_executor("breadth_first")
SPARSE_FORMATS = ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"]
DTYPES = [np.uint8, np.int64, np.float32, np.float64]


def convert_to_sparse(dense, sparse_format, class_suffix, rng):
    """Return `dense` in `sparse_format`, with unsorted and duplicate entries or padding if the format allows them."""
    constructor = getattr(sparse, f"{sparse_format}_{class_suffix}")
    if sparse_format == "bsr":
        return constructor(dense, blocksize=(2, int(rng.choice([1, 2]))))
    if sparse_format not in ("coo", "csc", "csr"):
        return constructor(dense)
    # Each entry is stored twice, with half its value.
    rows, columns = np.tile(dense.nonzero(), 2)
    major, minor = (columns, rows) if sparse_format == "csc" else (rows, columns)
    order = np.lexsort((rng.random(len(rows)), major))
    half_values = (dense[rows, columns] / 2).astype(dense.dtype)[order]
    if sparse_format == "coo":
        return constructor((half_values, (rows[order], columns[order])), dense.shape)
    return constructor((half_values, minor[order], major[order].searchsorted(np.arange(len(dense) + 1))), dense.shape)


@pytest.mark.parametrize("sparse_format", SPARSE_FORMATS)
@settings(max_examples=8)
@given(class_suffix=st.sampled_from(["array", "matrix"]), dtype=st.sampled_from(DTYPES), seed=st.integers(0, 999))
def test_solvers_match_scipy_and_do_not_mutate_input_in_every_format(
    executor, sparse_format, class_suffix, dtype, seed
):
    rng = np.random.default_rng(seed)
    dense = (2 * rng.integers(1, 9, (6, 6)) * (rng.random((6, 6)) < 0.3)).astype(dtype)
    graph = convert_to_sparse(dense, sparse_format, class_suffix, rng)
    serialized = pickle.dumps(graph)
    canonical = sparse.csr_array(dense, dtype=float)
    expected = csgraph.dijkstra(canonical)
    np.testing.assert_allclose(executor.shortest_paths(graph, None).distances, expected)
    np.testing.assert_allclose(executor.reason(graph, None).values, expected)
    np.testing.assert_allclose(exact.bellman_ford(graph, None).distances, expected)
    np.testing.assert_array_equal(
        BREADTH_FIRST_EXECUTOR.solve(graph).values, csgraph.dijkstra(canonical, unweighted=True)
    )
    assert MINIMAX_EXECUTOR.minimum_spanning_tree(graph).sum() == csgraph.minimum_spanning_tree(canonical).sum()
    assert pickle.dumps(graph) == serialized

    probabilities = (dense + np.eye(6)) / (dense + np.eye(6)).sum(1, keepdims=True)
    rewards = rng.normal(size=(6, 1))
    solution = executor.solve_mdp([convert_to_sparse(probabilities, sparse_format, class_suffix, rng)], rewards, 0.5)
    np.testing.assert_allclose(solution.values, np.linalg.solve(np.eye(6) - 0.5 * probabilities, rewards)[:, 0], 1e-6)


def test_bsr_padding_is_not_an_edge():
    path_graph = sparse.csr_array(np.eye(4, k=1) + np.eye(4, k=-1))
    values = load_executor("bellman_ford").solve(sparse.bsr_array(path_graph, blocksize=(2, 2)), 0).values
    np.testing.assert_allclose(values, [0, 1, 2, 3])


@pytest.mark.parametrize("sparse_format", SPARSE_FORMATS)
def test_stored_zero_is_an_edge_in_formats_without_padding(executor, sparse_format):
    graph = sparse.csr_array(([0.0, 2.0], ([0, 1], [1, 2])), (3, 3)).asformat(sparse_format)
    expected = [0, np.inf, np.inf] if sparse_format == "dia" else [0, 0, 2]
    np.testing.assert_allclose(executor.solve(graph, 0).values, expected)
