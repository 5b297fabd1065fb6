"""Kernel values read from a matrix: a precomputed kernel, or the rows in the cache."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from widemargin.backends.common.error_bounds import compute_matrix_bounds
from widemargin.backends.cpu.evaluator import Evaluator, compute_row_stride
from widemargin.backends.cpu.symmetric import fill_gram
from widemargin.core.arrays import Array
from widemargin.runtime import simd
from widemargin.runtime.jit import as_readonly, jit, jit_inline
from widemargin.runtime.memory import Scratch


@jit
def _gather(
    matrix: Array, jobs: Array, rows: Array, columns: Array, starts: Array, out: Array
) -> None:
    for job in range(len(jobs)):
        for r in range(jobs[job, 0], jobs[job, 1]):
            base, start = rows[r] * matrix.shape[1], starts[r] + jobs[job, 4]
            for c in range(jobs[job, 2], jobs[job, 3]):
                out[np.uint64(start + c)] = simd.load_scalar(
                    matrix, base + simd.load_scalar(columns, c)
                )


@jit
def _add_rows(
    matrix: Array, jobs: Array, targets: Array, sources: Array, weights: Array, out: Array
) -> None:
    """Add weighted rows four at a time, which saves loads and overlaps their memory latency."""
    width = matrix.shape[1]
    for job in range(len(jobs)):
        last = jobs[job, 3] - 1
        for s0 in range(jobs[job, 2], jobs[job, 3], 4):
            # Beyond the last source, repeat it with zero weight.
            w0 = weights[s0]
            s1, w1 = (s0 + 1, weights[s0 + 1]) if s0 + 1 <= last else (last, 0.0)
            s2, w2 = (s0 + 2, weights[s0 + 2]) if s0 + 2 <= last else (last, 0.0)
            s3, w3 = (s0 + 3, weights[s0 + 3]) if s0 + 3 <= last else (last, 0.0)
            b0, b1 = sources[s0] * width, sources[s1] * width
            b2, b3 = sources[s2] * width, sources[s3] * width
            for t in range(jobs[job, 0], jobs[job, 1]):
                c = simd.load_scalar(targets, t)
                sum01 = w0 * simd.load_scalar(matrix, b0 + c) + w1 * simd.load_scalar(
                    matrix, b1 + c
                )
                sum23 = w2 * simd.load_scalar(matrix, b2 + c) + w3 * simd.load_scalar(
                    matrix, b3 + c
                )
                out[np.uint64(t)] += sum01 + sum23


class StoredRows(NamedTuple):
    """A source that reads a Gram block's rows on demand. `indices` maps the block to `matrix`."""

    matrix: Array
    order: Array
    indices: Array


@jit_inline
def prepare_stored_rows(
    source: StoredRows, rows: Array, first: int, last: int, out: Array, offset: int
) -> None:
    """Index the block of rows[first:last], and write its diagonal at out[offset]."""
    for k in range(last - first):
        index = source.indices[k] = source.order[rows[first + k]]
        out[offset + k] = source.matrix[index, index]


@jit_inline
def read_row(source: StoredRows, k: int, size: int, out: Array, offset: int) -> None:
    """Write row `k` of the prepared block at out[offset]."""
    base = source.indices[k] * source.matrix.shape[1]
    for c in range(size):
        out[np.uint64(offset + c)] = simd.load_scalar(
            source.matrix, base + simd.load_scalar(source.indices, c)
        )


class StoredEvaluator(Evaluator):
    """K[i, j] = matrix[order[i], order[j]]. Products read it by rows, assuming symmetry."""

    cost = 0.7
    job_row_range = (2048, 16384)

    def __init__(self, matrix: Array, dtype: np.dtype, order: Array | None = None) -> None:
        self._matrix, self.dtype, self._order = as_readonly(matrix), dtype, order

    @classmethod
    def from_matrix(cls, matrix: Array, order: Array) -> StoredEvaluator:
        """Wrap a precomputed kernel."""
        matrix = matrix.T if matrix.flags.f_contiguous else np.ascontiguousarray(matrix)
        stored = cls(matrix, np.dtype(np.float64), order)
        stored.magnitudes = np.sqrt(np.abs(matrix.diagonal()[order], dtype=np.float64))
        stored.bounds = compute_matrix_bounds(matrix).take(order)
        return stored

    @classmethod
    def from_evaluator(cls, source: Evaluator, n_threads: int, scratch: Scratch) -> StoredEvaluator:
        """Compute and store the whole Gram matrix of `source`."""
        rows = np.arange(len(source.magnitudes))
        stride = compute_row_stride(len(rows))
        matrix = scratch.get("gram_matrix", len(rows) * stride, source.dtype)
        fill_gram(source, rows, rows * stride, matrix, n_threads)
        stored = cls(matrix.reshape(-1, stride), source.dtype)
        stored.magnitudes, stored.bounds = source.magnitudes, source.bounds
        return stored

    def get_max_lazy_size(self, capacity: int) -> int:
        return int(capacity**0.5) - 2 * simd.PADDING

    def create_row_source(self, padded_size: int) -> StoredRows:
        order = np.arange(len(self._matrix)) if self._order is None else self._order
        return StoredRows(self._matrix, order, np.empty(padded_size, np.int64))

    def _apply_order(self, jobs: Array, axis: int, indices: Array) -> Array:
        """Map `indices` to matrix indices, only in the range that `jobs` read along `axis`."""
        if self._order is None or not len(jobs):
            return indices
        used = slice(jobs[:, 2 * axis].min(), jobs[:, 2 * axis + 1].max())
        mapped = np.empty_like(indices)
        mapped[used] = self._order[indices[used]]
        return mapped

    def fill(self, jobs: Array, rows: Array, columns: Array, starts: Array, out: Array) -> None:
        rows, columns = self._apply_order(jobs, 0, rows), self._apply_order(jobs, 1, columns)
        _gather(self._matrix, jobs, rows, columns, starts, out)

    def accumulate(
        self, jobs: Array, rows: Array, columns: Array, weights: Array, out: Array
    ) -> None:
        rows, columns = self._apply_order(jobs, 0, rows), self._apply_order(jobs, 1, columns)
        _add_rows(self._matrix, jobs, rows, columns, weights, out)
