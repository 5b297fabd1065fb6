"""Resolve an estimator's `kernel`, `gamma`, `degree` and `coef0` against its training data."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import row_norms

from widemargin.backends.dispatch import get_extreme_rows, map_row_blocks
from widemargin.backends.protocols import KernelFunction, KernelSource
from widemargin.core.arrays import Array, Matrix, split_rows
from widemargin.estimators.inputs import describe_largest_entry
from widemargin.estimators.user_kernels import create_kernel_source
from widemargin.runtime.thread_pool import get_thread_count

if TYPE_CHECKING:
    from widemargin.estimators.kernel_base import KernelEstimator

# The solver squares differences of gradients, which are sums of kernel values.
_MAX_KERNEL_VALUE = 1e120
_CHUNK_VALUES = 2**16


def resolve_kernel(estimator: KernelEstimator, X: Any, sample_weights: Array) -> KernelSource:
    """Return the kernel that `estimator` would use on the validated `X`."""
    if callable(estimator.kernel):
        return create_kernel_source(estimator.kernel, X, estimator.cache_size)
    if estimator.kernel == "precomputed":
        return X
    gamma = 1 / X.shape[1] if isinstance(estimator.gamma, str) else float(estimator.gamma)
    if estimator.gamma == "scale":
        variance = _compute_variance(X, sample_weights, get_thread_count(estimator.n_jobs))
        gamma = gamma / variance if variance > 1e-300 else 1.0
    kernel = KernelFunction(estimator.kernel, gamma, int(estimator.degree), float(estimator.coef0))
    if not kernel.is_radial and _can_overflow(kernel, X):
        value, location = describe_largest_entry(estimator, X)
        raise ValueError(
            f"The {kernel.name} kernel's values are too large for float64; X reaches "
            f"{value:.3g} in {location}. Scale the columns, or lower gamma, coef0 or degree."
        )
    return kernel


def _can_overflow(kernel: KernelFunction, X: Any) -> bool:
    rows = get_extreme_rows(X).astype(np.float64, copy=False)
    base = float(row_norms(rows, squared=True).max())
    if kernel.name != "linear":
        base = kernel.gamma * base + abs(kernel.coef0)
    degree = kernel.degree if kernel.name == "poly" else 1
    return base > 1 and degree * math.log(base) > math.log(_MAX_KERNEL_VALUE)


def _compute_moments(X: Matrix, weights: Array, shift: float) -> Array:
    """Return the weighted sums of `X - shift` and of its squares. A sparse `X` has no shift."""
    moments = np.zeros(2)
    for chunk in split_rows(X.shape[0], X.size / X.shape[0], _CHUNK_VALUES):
        if sparse.issparse(X):
            offsets = X.indptr[chunk.start : chunk.stop + 1]
            values = X.data[offsets[0] : offsets[-1]].astype(np.float64)
            weighted = values * weights[chunk].repeat(np.diff(offsets))
            moments += weighted.sum(), (weighted * values).sum()
        else:
            values = np.subtract(X[chunk], shift, dtype=np.float64)
            sums = np.einsum("ij->i", values), np.einsum("ij,ij->i", values, values)
            moments += np.einsum("ki,i->k", sums, weights[chunk])
    return moments


def _compute_variance(X: Any, weights: Array, n_threads: int) -> float:
    """Return the variance of all values of `X`, with rows weighted by `weights`."""
    if sparse.issparse(X) and X.shape[0] * X.shape[1] <= _CHUNK_VALUES:
        X = X.toarray()  # So that small dense and sparse inputs give identical results.
    weights = weights / weights.max()
    # Shifting by one of the values avoids cancellation when the mean is large.
    is_sparse = sparse.issparse(get_extreme_rows(X))
    shift = 0.0 if is_sparse else float(X[weights.argmax(keepdims=True)][0, 0])
    moments = map_row_blocks(partial(_compute_moments, shift=shift), X, n_threads, weights)
    mean, mean_square = moments.sum(axis=0) / (weights.sum() * X.shape[1])
    return max(float(mean_square - mean**2), 0.0)
