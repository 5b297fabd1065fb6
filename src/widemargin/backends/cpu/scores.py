"""A linear model's scores for new rows, in one pass and without a full copy."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from widemargin.backends.cpu import csr
from widemargin.backends.cpu.design import DenseDesign, SparseDesign
from widemargin.core.arrays import Array, Matrix, split_rows
from widemargin.runtime.thread_pool import limit_blas_threads, run_tasks

_MIN_PARALLEL_VALUES = 2**17
_TASK_VALUES = 2**20
_BLOCK_VALUES = 2**16  # A block stays in the CPU cache while it is converted to float64.


def compute_scores(X: Matrix, coef: Array, n_threads: int) -> Array:
    """Return X @ coef in float64."""
    coef = coef.astype(np.float64, copy=False)
    if X.size < max(_MIN_PARALLEL_VALUES, coef.size):
        return X @ coef
    center = np.zeros(X.shape[1])
    if sparse.issparse(X):
        return SparseDesign(csr.from_scipy(X), center, False, n_threads).multiply(coef)
    if coef.shape[1] == 1 and X.flags.c_contiguous:
        return DenseDesign(X, center, False, n_threads).multiply(coef)
    out = np.empty((len(X), coef.shape[1]))

    def multiply_partition(partition: slice) -> None:
        rows = X[partition]
        for chunk in split_rows(len(rows), min(X.shape[1], 512), _BLOCK_VALUES):
            np.matmul(rows[chunk].astype(np.float64, copy=False), coef, out=out[partition][chunk])

    with limit_blas_threads():
        run_tasks(
            multiply_partition,
            split_rows(len(X), X.shape[1] + coef.shape[1], _TASK_VALUES),
            n_threads,
        )
    return out
