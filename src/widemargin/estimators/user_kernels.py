"""Kernels that the user supplies: a precomputed matrix, or a function of two sets of rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack

from widemargin.backends.dispatch import to_host
from widemargin.backends.protocols import KernelFunction, KernelSource
from widemargin.core.arrays import Array, to_dense
from widemargin.core.sklearn_compat import count_samples, take_rows
from widemargin.runtime.memory import get_cache_bytes
from widemargin.runtime.thread_pool import limit_blas_threads

_MAX_SINGLE_CALL_ROWS = 1500
_MAX_STORED_ROWS = 6000
_ROWS_PER_BAND = 512
_DEFINITENESS_SAMPLE_ROWS = 256


def create_kernel_source(
    function: Callable[[Any, Any], Any], X: Any, cache_size: float | None
) -> Array | CallableKernel:
    """Return the kernel matrix of `X` or, if it is large, a callable that computes its blocks."""
    row_count = count_samples(X)
    if row_count <= _MAX_SINGLE_CALL_ROWS:
        return _call_kernel(function, X, X)
    kernel = CallableKernel(function, X)
    if row_count > _MAX_STORED_ROWS or 8 * row_count**2 > get_cache_bytes(cache_size):
        return kernel
    rows = np.arange(row_count)
    for start in range(0, row_count, _ROWS_PER_BAND):  # Compute the upper triangle and mirror it.
        stop = start + _ROWS_PER_BAND
        band = kernel(rows[start:stop], rows[start:])
        if start == 0:
            matrix = np.empty((row_count, row_count), band.dtype)
        matrix[start:, start:stop] = band.T
        matrix[start:stop, start:] = band
    return matrix


def _call_kernel(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Array:
    values = to_host(function(left, right))
    values = np.asarray(to_dense(values))
    if values.dtype != np.float32:
        values = values.astype(np.float64, copy=False)
    expected = (count_samples(left), count_samples(right))
    if values.shape != expected:
        raise ValueError(
            f"The kernel function returned shape {values.shape} for {expected[0]} rows against "
            f"{expected[1]}; it must return shape {expected}."
        )
    if values.size and not np.isfinite([values.min(), values.max()]).all():
        raise ValueError("The kernel function returned NaN or infinity.")
    return values


@dataclass(frozen=True)
class CallableKernel:
    """The user's `function`, applied to the rows of `X` at two arrays of indices."""

    function: Callable[[Any, Any], Any]
    X: Any

    def __call__(self, rows: Array, columns: Array) -> Array:
        return _call_kernel(self.function, take_rows(self.X, rows), take_rows(self.X, columns))


@dataclass(frozen=True)
class SupportColumns:
    """Implements `model.UserKernel` by selecting the support vectors' columns of a kernel matrix.

    The input is that matrix, unless `called` computes it. As in scikit-learn, the user's function
    receives all training rows.
    """

    support: Array
    callable_kernel: CallableKernel | None = None

    def __call__(self, rows: Any) -> Array:
        K = (
            _call_kernel(self.callable_kernel.function, rows, self.callable_kernel.X)
            if self.callable_kernel
            else rows
        )
        return K.take(self.support, axis=1).astype(np.float64, copy=False)

    @property
    def values_per_row(self) -> int:
        return count_samples(self.callable_kernel.X) if self.callable_kernel else len(self.support)


def is_positive_semidefinite(source: KernelSource, rows: Array) -> bool:
    """Return whether the dual is convex. A user's kernel is tested on a sample of `rows`."""
    if isinstance(source, KernelFunction):
        return source.is_definite
    rows = rows[:: len(rows) // _DEFINITENESS_SAMPLE_ROWS + 1]
    if not len(rows):
        return True
    block = source(rows, rows) if callable(source) else source[np.ix_(rows, rows)]
    # Allow for float32 rounding, since many kernels are computed in float32 whatever their dtype.
    jitter = 1e-6 * np.linalg.norm(block.astype(np.float64)) + 1e-300
    with limit_blas_threads():
        return not lapack.dpotrf(block + jitter * np.eye(len(rows)))[1]
