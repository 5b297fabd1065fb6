"""Compiled loops over the rows of a CSR matrix.

The loops are memory-bound, so indices and values are stored in the narrowest type that holds them,
and the other operand sets the precision. Multi-output products take float32 or float64 arrays whose
width is padded to a multiple of the narrow SIMD vector. `scales`, `weights` and `out` are indexed
by position in `rows`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from widemargin.core.arrays import (
    Array,
    CsrMatrix,
    Matrix,
    compute_offsets,
    get_segment_sizes,
    split_rows,
)
from widemargin.runtime import simd
from widemargin.runtime.jit import as_readonly, jit, jit_inline
from widemargin.runtime.memory import Scratch
from widemargin.runtime.thread_pool import run_tasks


class Csr(NamedTuple):
    indptr: Array
    indices: Array
    data: Array

    def pad_vector(self, vector: Array) -> Array:
        """Flatten `vector`. Unlike `Dense`, sparse loops need no padding."""
        return vector.ravel()


@jit_inline
def get_row_range(matrix: Csr, row: int) -> range:
    return range(simd.load_scalar(matrix.indptr, row), simd.load_scalar(matrix.indptr, row + 1))


@jit_inline
def prefetch_row(matrix: Csr, row: int) -> None:
    start = matrix.indptr[row]
    simd.prefetch(matrix.indices, start)
    simd.prefetch(matrix.data, start)
    simd.prefetch(matrix.data, start + simd.PADDING)


@jit_inline
def _multiply_entry(matrix: Csr, k: int, vector: Array) -> float:
    return simd.load_scalar(matrix.data, k) * simd.load_scalar(
        vector, simd.load_scalar(matrix.indices, k)
    )


@jit_inline
def dot_row(matrix: Csr, row: int, vector: Array) -> float:
    entries = get_row_range(matrix, row)
    tail = entries.stop - (entries.stop - entries.start) % 4
    even = odd = 0.0  # Two accumulators hide the latency of addition.
    for k in range(entries.start, tail, 4):
        simd.disable_unrolling()
        even += _multiply_entry(matrix, k, vector) + _multiply_entry(matrix, k + 1, vector)
        odd += _multiply_entry(matrix, k + 2, vector) + _multiply_entry(matrix, k + 3, vector)
    for k in range(tail, entries.stop):
        simd.disable_unrolling()
        even += _multiply_entry(matrix, k, vector)
    return even + odd


@jit_inline
def add_row(matrix: Csr, row: int, scale: float, vector: Array) -> None:
    for k in get_row_range(matrix, row):
        vector[np.uint32(simd.load_scalar(matrix.indices, k))] += scale * simd.load_scalar(
            matrix.data, k
        )


@jit_inline
def compute_squared_norm(matrix: Csr, row: int) -> float:
    total = 0.0
    for k in get_row_range(matrix, row):
        total += np.float64(simd.load_scalar(matrix.data, k)) ** 2
    return total


@jit_inline
def multiply_row_by_lanes(matrix: Csr, row: int, block: Array, width: int, lane: int) -> Any:
    """Return the product of `row` with one SIMD vector of `block`'s columns, from `lane` on."""
    total = other = zero = simd.broadcast_narrow(block, 0.0)
    for k in get_row_range(matrix, row):  # The two accumulators alternate.
        vector = simd.load(block, simd.load_scalar(matrix.indices, k) * width + lane, zero)
        total, other = other, simd.fma(vector, simd.load_scalar(matrix.data, k), total)
    return total + other


@jit_inline
def add_row_to_lanes(
    matrix: Csr, row: int, scales: Any, squared: bool, block: Array, width: int, lane: int
) -> None:
    """Add the outer product of `row` and the SIMD vector `scales` to `block`, from `lane` on."""
    for k in get_row_range(matrix, row):
        index = simd.load_scalar(matrix.indices, k) * width + lane
        x = simd.load_scalar(matrix.data, k)
        total = simd.fma(scales * x if squared else scales, x, simd.load(block, index, scales))
        simd.store(block, index, total)


@jit
def multiply_vector(matrix: Csr, rows: Array, vector: Array, out: Array) -> None:
    for r in range(len(rows)):
        out[r] = dot_row(matrix, rows[r], vector)


@jit
def add_transposed_vector(
    matrix: Csr, rows: Array, scales: Array, squared: bool, out: Array
) -> None:
    for r in range(len(rows)):
        if squared:
            for k in get_row_range(matrix, rows[r]):
                square = np.float64(simd.load_scalar(matrix.data, k)) ** 2
                out[np.uint32(simd.load_scalar(matrix.indices, k))] += scales[r] * square
        elif scales[r]:
            add_row(matrix, rows[r], scales[r], out)


@jit
def add_hessian_product(matrix: Csr, rows: Array, scales: Array, vector: Array, out: Array) -> None:
    """Add X.T @ (scales * (X @ vector)) to `out`, reading each row once."""
    for r in range(len(rows)):
        scale = out.dtype.type(scales[r] * dot_row(matrix, rows[r], vector))
        add_row(matrix, rows[r], scale, out)


@jit
def multiply_block(matrix: Csr, rows: Array, block: Array, out: Array) -> None:
    zero = simd.broadcast_narrow(block, 0.0)
    width = block.shape[1]
    for r in range(len(rows)):
        for lane in range(0, width, simd.count_lanes(zero)):
            product = multiply_row_by_lanes(matrix, rows[r], block, width, lane)
            simd.store(out, r * width + lane, product)


@jit
def add_transposed_block(matrix: Csr, rows: Array, block: Array, squared: bool, out: Array) -> None:
    zero = simd.broadcast_narrow(block, 0.0)
    width = block.shape[1]
    for r in range(len(rows)):
        for lane in range(0, width, simd.count_lanes(zero)):
            scales = simd.load(block, r * width + lane, zero)
            add_row_to_lanes(matrix, rows[r], scales, squared, out, width, lane)


@jit
def add_lower_gram(matrix: Csr, rows: Array, weights: Array, size: int, out: Array) -> None:
    """Add to the lower triangle of the flat square matrix `out`. Column indices must be sorted."""
    for r in range(len(rows)):
        entries = get_row_range(matrix, rows[r])
        for a in entries:
            scale = weights[r] * simd.load_scalar(matrix.data, a)
            offset = simd.load_scalar(matrix.indices, a) * size
            for b in range(entries.start, a + 1):
                simd.disable_unrolling()
                index = np.uint64(offset + simd.load_scalar(matrix.indices, b))
                out[index] += scale * simd.load_scalar(matrix.data, b)


@jit
def _compress_block(block: Array, ones_column: int, out: Csr) -> None:
    """Copy the nonzeros of `block`, and append a one to each row unless `ones_column` is -1."""
    zero = simd.broadcast_medium(block, 0.0)
    width = block.shape[1]
    count = 0
    for r in range(len(block)):
        for start in range(0, width, simd.count_lanes(zero)):
            offset = r * width + start
            mask = 0
            if offset + simd.count_lanes(zero) <= block.size:
                mask = simd.get_nonzero_mask(simd.load(block, offset, zero))
            else:
                for k in range(block.size - offset):
                    if simd.load_scalar(block, offset + k) != 0:
                        mask |= 1 << k
            if width - start < simd.count_lanes(zero):
                mask &= (1 << (width - start)) - 1
            while mask:
                k = simd.count_trailing_zeros(mask)
                mask &= mask - 1
                out.indices[np.uint64(count)] = start + k
                out.data[np.uint64(count)] = simd.load_scalar(block, offset + k)
                count += 1
        if ones_column >= 0:
            out.indices[count], out.data[count] = ones_column, 1.0
            count += 1
        out.indptr[r + 1] = count


@jit
def _copy_rows(source: Csr, start: int, stop: int, ones_column: int, out: Csr) -> None:
    """Copy rows into `out`, whose `indptr` is set. `ones_column` is as in `_compress_block`."""
    for row in range(start, stop):
        shift = out.indptr[row] - source.indptr[row]
        for k in get_row_range(source, row):
            out.indices[np.uint64(k + shift)] = simd.load_scalar(source.indices, k)
        for k in get_row_range(source, row):
            out.data[np.uint64(k + shift)] = simd.load_scalar(source.data, k)
        if ones_column >= 0:
            last = np.uint64(out.indptr[row + 1] - 1)
            out.indices[last], out.data[last] = ones_column, 1.0


@jit
def _count_columns(matrix: Csr, start: int, stop: int, counts: Array) -> None:
    for k in range(matrix.indptr[start], matrix.indptr[stop]):
        counts[np.uint32(simd.load_scalar(matrix.indices, k))] += 1


@jit
def _scatter_entries(matrix: Csr, start: int, stop: int, cursors: Array, out: Csr) -> None:
    for row in range(start, stop):
        for k in get_row_range(matrix, row):
            column = np.uint32(simd.load_scalar(matrix.indices, k))
            index = np.uint64(cursors[column])
            cursors[column] += 1
            out.indices[index], out.data[index] = row, simd.load_scalar(matrix.data, k)


def _select_index_dtype(max_index: int) -> type:
    return np.uint16 if max_index < 2**16 else np.int32


def transpose(matrix: Csr, width: int, n_threads: int) -> Csr:
    row_count = len(matrix.indptr) - 1
    size = matrix.indptr[-1]
    task_count = max(min(n_threads, size // (8 * width + 2**16)), 1)  # Each counts all columns.
    edges = np.arange(task_count + 1) * row_count // task_count
    counts = np.zeros((task_count, width), np.int64)
    tasks = range(task_count)
    run_tasks(lambda k: _count_columns(matrix, *edges[k : k + 2], counts[k]), tasks, n_threads)
    indptr = compute_offsets(counts.sum(axis=0))
    indices = np.empty(size, _select_index_dtype(row_count))
    out = Csr(indptr, indices, np.empty(size, matrix.data.dtype))
    starts = indptr[:-1] + counts.cumsum(axis=0) - counts
    run_tasks(
        lambda k: _scatter_entries(matrix, *edges[k : k + 2], starts[k], out), tasks, n_threads
    )
    return out


def from_scipy(X: CsrMatrix) -> Csr:
    """Wrap a SciPy matrix. Its values are copied only if it is not CSR."""
    X = X.tocsr()
    arrays = X.indptr.astype(np.int64), X.indices.astype(np.int32, copy=False), X.data
    return Csr(*(as_readonly(np.ascontiguousarray(array)) for array in arrays))


def from_matrix(X: Matrix, has_intercept: bool, n_threads: int) -> Csr:
    """Copy the nonzeros of `X`, and append a column of ones if `has_intercept`."""
    row_count, width = X.shape
    index_dtype = _select_index_dtype(width)
    ones_column = width if has_intercept else -1
    chunks = split_rows(row_count, X.size / row_count)
    if sparse.issparse(X):
        source = from_scipy(X)
        indptr = compute_offsets(get_segment_sizes(source.indptr) + has_intercept)
        out = Csr(indptr, np.empty(indptr[-1], index_dtype), np.empty(indptr[-1], X.dtype))
        run_tasks(
            lambda c: _copy_rows(source, c.start, c.stop, ones_column, out), chunks, n_threads
        )
        return out

    scratch = Scratch()
    results = {}

    def compress_chunk(chunk: slice) -> None:
        block = as_readonly(np.ascontiguousarray(X[chunk]))
        capacity = block.size + len(block)
        indptr = np.zeros(len(block) + 1, np.int64)
        indices = scratch.get("columns", capacity, index_dtype)
        data = scratch.get("values", capacity, X.dtype)
        _compress_block(block, ones_column, Csr(indptr, indices, data))
        count = indptr[-1]
        results[chunk.start] = (
            get_segment_sizes(indptr),
            indices[:count].copy(),
            data[:count].copy(),
        )

    run_tasks(compress_chunk, chunks, n_threads)
    ordered = (results[chunk.start] for chunk in chunks)
    sizes, indices, data = map(np.concatenate, zip(*ordered, strict=True))
    return Csr(compute_offsets(sizes), indices, data)


def from_columns(take_columns: Callable[[Array], Array], columns: Array) -> tuple[Csr, Array]:
    """Implement `Design.extract_columns` for a dense design."""
    # Including column 0 keeps the matrix from being empty.
    unique, positions = np.unique(np.append(columns, 0), return_inverse=True)
    return from_matrix(take_columns(unique).T, False, 1), positions[:-1]
