"""Locate the value of a matrix that an error message should name."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from widemargin.core.arrays import Matrix


def find_largest_entry(X: Matrix) -> tuple[int, int]:
    """Return the row and column of the first NaN, or else of the largest absolute value."""
    if not sparse.issparse(X):
        column = np.maximum(X.max(axis=0), -X.min(axis=0)).argmax()
        return int(np.abs(X[:, column]).argmax()), int(column)
    if not X.nnz:
        return 0, 0
    entry = np.abs(X.data).argmax()
    return int(X.indptr.searchsorted(entry, side="right") - 1), int(X.indices[entry])
