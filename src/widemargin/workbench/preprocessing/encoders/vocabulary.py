"""Vocabulary selection and one-hot encoding, shared by categories and text."""

import numpy as np
from scipy import sparse

from widemargin.core.arrays import Array, Matrix

# With this many rows, a word or category that occurs once is noise.
_MIN_ROWS_TO_DROP_SINGLETONS = 1_000


def encode_one_hot(indices: Array, width: int) -> Matrix:
    is_set = indices >= 0
    offsets = np.concatenate([[0], is_set.cumsum()])
    csr_arrays = np.ones(offsets[-1]), indices[is_set], offsets
    return sparse.csr_array(csr_arrays, shape=(len(indices), width))


def select_frequent(counts: Array, max_size: int, row_count: int) -> Array:
    """Return the ascending indices of the `max_size` largest `counts`, excluding rare entries."""
    min_count = 2 if row_count >= _MIN_ROWS_TO_DROP_SINGLETONS else 1
    kept = np.flatnonzero(counts >= min_count)
    return np.sort(kept[np.argsort(-counts[kept], kind="stable")[:max_size]])
