"""Ragged-array utilities against Python lists."""

import numpy as np
import pytest
from scipy import sparse

from widemargin.core.arrays import (
    Ragged,
    concatenate_ranges,
    reduce_segments,
    shuffle_segments,
    split_rows,
    stack_rows,
    to_dense,
)


def to_lists(array):
    return [array.get_segment(index).tolist() for index in range(len(array.offsets) - 1)]


@pytest.mark.parametrize("seed", range(10))
def test_ragged_operations_match_lists(seed):
    rng = np.random.default_rng(seed)
    starts, sizes = 10 * np.arange(6), rng.integers(0, 5, 6)
    expected = [list(range(start, start + size)) for start, size in zip(starts, sizes, strict=True)]
    array = Ragged.from_sizes(concatenate_ranges(starts, sizes), sizes)
    assert to_lists(array) == expected
    assert to_lists(Ragged.concatenate([array, array])) == expected + expected
    assert reduce_segments(np.add, *array).tolist() == [sum(segment) for segment in expected]
    odd_values = [[value for value in segment if value % 2] for segment in expected]
    assert to_lists(array.take(np.flatnonzero(array.values % 2))) == odd_values
    permuted = array._replace(values=array.values[shuffle_segments(array.offsets)])
    assert [sorted(segment) for segment in to_lists(permuted)] == expected


@pytest.mark.parametrize(("row_size", "expected"), [(0, [7]), (3, [3, 3, 1]), (99, [1] * 7)])
def test_row_chunks_cover_all_rows(row_size, expected):
    assert [chunk.stop - chunk.start for chunk in split_rows(7, row_size, 10)] == expected


def test_stacking_is_sparse_if_any_block_is():
    block = np.eye(2)
    assert not sparse.issparse(stack_rows([block, block]))
    mixed = stack_rows([block, sparse.csr_matrix(block)])
    assert sparse.issparse(mixed)
    np.testing.assert_array_equal(to_dense(mixed), np.vstack([block, block]))
