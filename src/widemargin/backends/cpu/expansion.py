"""Weighted sums of a built-in kernel between new rows and the support vectors."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import pairwise

import numpy as np

from widemargin.backends.common.error_bounds import compute_product_bounds
from widemargin.backends.cpu.evaluator import (
    MIN_TASK_NS,
    Evaluator,
    compute_row_stride,
    create_single_job,
    fill_blocks,
    multiply,
)
from widemargin.backends.cpu.operands import create_operands
from widemargin.backends.protocols import KernelFunction
from widemargin.core.arrays import Array, Matrix, Ragged, get_segment_sizes, split_rows
from widemargin.runtime.memory import Scratch
from widemargin.runtime.simd import PADDING
from widemargin.runtime.thread_pool import limit_blas_threads, run_tasks

_MAX_BLOCK_VALUES = 2**22
_MAX_FLOAT32_TERMS = 256  # Longer sums are split, since the error bound grows with the length.


def compute_segment_products(block: Array, segments: Array, coefficients: Array) -> Array:
    """Return out[i, s] = block[i, segment s] @ coefficients[segment s]."""
    out = np.empty((len(block), len(segments) - 1, coefficients.shape[1]), block.dtype)
    edges = segments.tolist()
    step = _MAX_FLOAT32_TERMS if block.dtype == np.float32 else max(edges[-1], 1)
    for s, (start, stop) in enumerate(pairwise(edges)):
        chunk = slice(start, min(start + step, stop))
        np.matmul(block[:, chunk], coefficients[chunk], out=out[:, s])
        for first in range(start + step, stop, step):
            chunk = slice(first, min(first + step, stop))
            out[:, s] += block[:, chunk] @ coefficients[chunk]
    return out


class CpuExpansion:
    """Implements `Expansion`."""

    def __init__(
        self,
        function: KernelFunction,
        support: Matrix,
        segments: Array,
        coefficients: Array,
        n_threads: int,
    ) -> None:
        self._columns = np.arange(support.shape[0])
        self._operands = create_operands(function, support, self._columns, n_threads)
        self._scratch = Scratch()
        self._segments = segments
        self._coefficients = np.ascontiguousarray(coefficients)

    def compute_products(self, X: Matrix, n_threads: int) -> Array:
        return self._multiply(self._operands.create_evaluator(np.float64, X), X.shape[0], n_threads)

    def compute_float32_products(
        self, X: Matrix, n_threads: int
    ) -> tuple[Array, Array, Array] | None:
        row_count = X.shape[0]
        cost_ns = row_count * len(self._columns) * self._operands.cost
        if cost_ns < 10 * MIN_TASK_NS or row_count < PADDING:
            return None
        evaluator = self._operands.create_float32_evaluator(X)
        if evaluator is None:
            return None
        term_count = int(get_segment_sizes(self._segments).max())
        depth = min(term_count, _MAX_FLOAT32_TERMS) + term_count // _MAX_FLOAT32_TERMS
        factors = compute_product_bounds(
            evaluator.bounds,
            self._operands.get_operand(np.float32).compute_bounds(),
            self._segments,
            self._coefficients,
            float32_depth=depth if self._coefficients.shape[1] > 1 else 0,
        )
        if factors is None:
            return None
        return self._multiply(evaluator, row_count, n_threads), *factors

    def _multiply(self, evaluator: Evaluator, row_count: int, n_threads: int) -> Array:
        rows, columns = np.arange(row_count), self._columns
        if self._coefficients.shape[1] == 1:
            targets, sources = Ragged.from_single(rows), Ragged.from_single(columns)
            sums = multiply(evaluator, targets, sources, self._coefficients[:, 0], n_threads)
            return sums[:, None, None]

        coefficients = self._coefficients.astype(evaluator.dtype, copy=False)
        out = np.empty((row_count, len(self._segments) - 1, coefficients.shape[1]), evaluator.dtype)
        stride = compute_row_stride(len(columns))
        # Cheap values should be used while still in cache, and expensive ones need tall blocks.
        block_size = min(_MAX_BLOCK_VALUES, int(evaluator.cost * _MAX_BLOCK_VALUES / 4))
        chunks = split_rows(row_count, stride, block_size)
        inner_threads = n_threads if len(chunks) < n_threads else 1

        def multiply_chunk(chunk: slice) -> None:
            height = chunk.stop - chunk.start
            block = self._scratch.get("block", height * stride, evaluator.dtype)
            jobs = create_single_job(height, len(columns))
            starts = np.arange(0, height * stride, stride)
            fill_blocks(evaluator, jobs, rows[chunk], columns, starts, block, inner_threads)
            out[chunk] = compute_segment_products(
                block.reshape(-1, stride), self._segments, coefficients
            )

        with limit_blas_threads() if row_count >= PADDING else nullcontext():
            run_tasks(multiply_chunk, chunks, n_threads)
        return out
