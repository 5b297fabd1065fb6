"""Evaluators that compute one block of kernel values at a time, with BLAS or a user's function."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager

import numpy as np
from scipy import sparse

from widemargin.backends.common.callable_kernel import CallableKernel
from widemargin.backends.common.formulas import SQUARED, Formula
from widemargin.backends.cpu.evaluator import Evaluator, split_columns
from widemargin.backends.cpu.tiles import apply_kernel
from widemargin.core.arrays import Array, Matrix, round_up, split_rows, to_dense
from widemargin.runtime import simd
from widemargin.runtime.jit import as_readonly, jit
from widemargin.runtime.memory import Scratch
from widemargin.runtime.thread_pool import limit_blas_threads, run_tasks

_MIN_WIDE_FEATURES = 4096  # From this many, even a few rows are worth dividing among threads.
_MAX_BLOCK_COLUMNS = 1024  # Keeps the block of the tallest job within a few megabytes.


@jit
def _copy_rows(block: Array, starts: Array, out: Array) -> None:
    zero = simd.broadcast_narrow(out, 0.0)
    for r in range(len(block)):
        for c in range(0, block.shape[1], simd.count_lanes(zero)):
            simd.store(out, starts[r] + c, simd.load(block, r * block.shape[1] + c, zero))


@jit
def _add_weighted_rows(block: Array, weights: Array, out: Array) -> None:
    zero = simd.broadcast_wide(block, 0.0)
    for r in range(len(block)):
        for c in range(0, block.shape[1], simd.count_lanes(zero)):
            values = simd.load(block, r * block.shape[1] + c, zero)
            out[r] += simd.reduce_sum(values * simd.load(weights, c, zero))


@jit
def _multiply_both_sides(
    block: Array, row_weights: Array, column_weights: Array, row_sums: Array, column_sums: Array
) -> None:
    """Set row_sums = block @ column_weights and column_sums += row_weights @ block, in one pass."""
    zero = simd.broadcast_narrow(block, 0.0)
    for r in range(len(block)):
        total, weight = zero, row_weights[r]
        for c in range(0, block.shape[1], simd.count_lanes(zero)):
            values = simd.load(block, r * block.shape[1] + c, zero)
            total = simd.fma(values, simd.load(column_weights, c, zero), total)
            simd.store(column_sums, c, simd.fma(values, weight, simd.load(column_sums, c, zero)))
        row_sums[r] = simd.reduce_sum(total)


@jit
def _convert_dots(formula: Formula, dots: Array, row_norms: Array, column_norms: Array) -> None:
    """Convert the dot products in `dots` to kernel values, in place."""
    zero = simd.broadcast_wide(dots, 0.0)
    for r in range(len(dots)):
        start = r * dots.shape[1]
        if formula.measure == SQUARED:
            for c in range(0, dots.shape[1], simd.count_lanes(zero)):
                norms = simd.load(column_norms, c, zero) + row_norms[r]
                simd.store(dots, start + c, simd.fma(simd.load(dots, start + c, zero), -2.0, norms))
        apply_kernel(formula, dots, start, start + dots.shape[1])


@jit
def _center_rows(X: Array, rows: Array, center: Array, out: Array) -> None:
    for r in range(len(rows)):
        source, target = X[rows[r]], out[r]
        for k in range(len(target)):
            target[k] = source[k] - center[k]


class _BlockEvaluator(Evaluator):
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch

    @abstractmethod
    def _write_block(self, rows: Array, columns: Array, block: Array) -> None:
        """Write K[rows, columns] into `block`, whose padding holds zeros."""

    def _compute_block(self, rows: Array, columns: Array) -> Array:
        width = round_up(len(columns), simd.PADDING)
        block = self._scratch.get("block", len(rows) * width, self.dtype).reshape(-1, width)
        block[:, len(columns) :] = 0
        self._write_block(rows, columns, block)
        return block

    def _pad(self, values: Array) -> Array:
        padded = np.zeros(round_up(len(values), simd.PADDING), self.dtype)
        padded[: len(values)] = values
        return padded

    def fill(self, jobs: Array, rows: Array, columns: Array, starts: Array, out: Array) -> None:
        for r, c, shift in split_columns(jobs, _MAX_BLOCK_COLUMNS):
            _copy_rows(self._compute_block(rows[r], columns[c]), starts[r] + (c.start + shift), out)

    def accumulate(
        self, jobs: Array, rows: Array, columns: Array, weights: Array, out: Array
    ) -> None:
        for r, c, _ in split_columns(jobs, _MAX_BLOCK_COLUMNS):
            block = self._compute_block(rows[r], columns[c])
            _add_weighted_rows(block, self._pad(weights[c]), out[r])

    def multiply_both_sides(
        self, rows: Array, columns: Array, row_weights: Array, weights: Array, column_sums: Array
    ) -> Array:
        row_sums = np.empty(len(rows))
        block = self._compute_block(rows, columns)
        _multiply_both_sides(block, row_weights, weights, row_sums, column_sums)
        return row_sums


class DenseRows:
    """The rows X[order] - center in `dtype`, with their squared norms.

    Unless `stores_copy`, rows are converted on demand, which saves the memory of a copy of X.
    """

    def __init__(
        self,
        X: Matrix,
        order: Array,
        center: Array,
        dtype: np.dtype,
        n_threads: int,
        *,
        stores_copy: bool,
    ) -> None:
        self._X, self._order, self._center = X, order, center
        self.dtype, self.width = dtype, X.shape[1]
        self.norms = np.empty(len(order))
        self._copy = np.empty((len(order), self.width), dtype) if stores_copy else None

        def prepare_chunk(chunk: slice) -> None:
            rows = np.empty((chunk.stop - chunk.start, self.width))
            self._convert(chunk, rows)
            self.norms[chunk] = np.einsum("ij,ij->i", rows, rows)
            if self._copy is not None:
                self._copy[chunk] = rows

        run_tasks(prepare_chunk, split_rows(len(order), self.width, 2**17), n_threads)

    def _convert(self, indices: Array | slice, out: Array) -> None:
        X, rows = self._X, self._order[indices]
        if sparse.issparse(X) or not X.flags.c_contiguous:
            X, rows = np.ascontiguousarray(to_dense(X[rows])), np.arange(len(rows))
        _center_rows(as_readonly(X), rows, self._center, out)

    def take(self, indices: Array, scratch: Scratch, buffer_name: str) -> Array:
        """Return the rows at `indices`: a view where possible, or else in a scratch buffer."""
        first, last = indices[0], indices[-1]
        if (
            self._copy is not None
            and last - first == len(indices) - 1
            and (indices[1:] > indices[:-1]).all()
        ):
            return self._copy[first : last + 1]
        out = scratch.get(buffer_name, len(indices) * self.width, self.dtype)
        out = out.reshape(-1, self.width)
        if self._copy is None:
            self._convert(indices, out)
            return out
        return self._copy.take(indices, axis=0, out=out, mode="clip")


class BlasEvaluator(_BlockEvaluator):
    def __init__(
        self, formula: Formula, left: DenseRows, right: DenseRows, scratch: Scratch
    ) -> None:
        super().__init__(scratch)
        self.dtype = left.dtype
        self._formula, self._left, self._right = formula, left, right
        self.job_row_range = (512 if left.width < _MIN_WIDE_FEATURES else 128, 1024)

    def limit_blas(self) -> AbstractContextManager[None]:
        return limit_blas_threads()

    def _write_block(self, rows: Array, columns: Array, block: Array) -> None:
        left = right = self._left.take(rows, self._scratch, "left")
        if self._left is not self._right or not np.array_equal(rows, columns):
            right = self._right.take(columns, self._scratch, "right")
        # If `left is right`, NumPy calls SYRK, which does half the work.
        np.matmul(left, right.T, out=block[:, : len(columns)])
        row_norms = self._left.norms[rows].astype(self.dtype)
        _convert_dots(self._formula, block, row_norms, self._pad(self._right.norms[columns]))


class CallableEvaluator(_BlockEvaluator):
    dtype = np.dtype(np.float64)
    job_row_range = (512, 1024)
    is_thread_safe = False

    def __init__(self, kernel: CallableKernel) -> None:
        super().__init__(Scratch())
        self._kernel = kernel
        self.cost, self.magnitudes, self.bounds = kernel.cost, kernel.magnitudes, kernel.bounds

    def _write_block(self, rows: Array, columns: Array, block: Array) -> None:
        block[:, : len(columns)] = self._kernel.compute_block(rows, columns)
        self.bounds = self._kernel.bounds
