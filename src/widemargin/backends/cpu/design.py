"""The design matrix of a linear model on the CPU: a dense array read in place, or CSR."""

from __future__ import annotations

import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from widemargin.backends.cpu import csr, dense
from widemargin.backends.cpu.csr import Csr
from widemargin.backends.cpu.dense import Dense
from widemargin.backends.design import (
    BlockedDesign,
    BlockFunction,
    Curvature,
    Design,
    LinearOperator,
    RowCosts,
)
from widemargin.core.arrays import (
    Array,
    Matrix,
    compute_offsets,
    concatenate_ranges,
    get_segment_sizes,
    round_up,
    split_rows,
)
from widemargin.runtime import simd
from widemargin.runtime.jit import as_readonly, jit
from widemargin.runtime.memory import allocate_aligned, raise_mmap_threshold
from widemargin.runtime.thread_pool import run_tasks

# A dense array with this many values and a lower density is converted to CSR.
_MIN_VALUES_FOR_CSR = 2**14
_MAX_DENSITY_FOR_CSR = 0.35
_MAX_SAMPLE_ROWS = 256
_MAX_SAMPLE_VALUES = 2**16
_MIN_MEAN_FRACTION = 0.99  # A sparse column is centered if mean^2 exceeds this of its mean square.
_MIN_TASK_NS = 3e5
_MAX_TASK_COUNT = 16
_BLOCK_VALUES = 2**16  # A converted block is used while it is still in the CPU cache.
_SCORE_BLOCK_VALUES = 2**19  # In `sum_over_blocks`: enough rows for BLAS to reach full speed.


@jit
def _apply_curvature(weights: Array, probabilities: Array, scores: Array) -> None:
    """Replace each row of `scores` with weight * (diag(p) - p p') @ row."""
    zero = simd.broadcast_narrow(scores, 0.0)
    width = scores.shape[1]
    for r in range(len(weights)):
        total = zero
        for k in range(r * width, (r + 1) * width, simd.count_lanes(zero)):
            total = simd.fma(simd.load(probabilities, k, zero), simd.load(scores, k, zero), total)
        mean = simd.reduce_sum(total)
        for k in range(r * width, (r + 1) * width, simd.count_lanes(zero)):
            centered = simd.load(scores, k, zero) - mean
            simd.store(scores, k, simd.load(probabilities, k, zero) * weights[r] * centered)


def pad_outputs(values: Array, dtype: DTypeLike = np.float64) -> Array:
    """Pad a multi-output array with zeros to a multiple of the narrow SIMD vector."""
    if values.shape[1] == 1:
        return np.ascontiguousarray(values, dtype)
    width = round_up(values.shape[1], simd.NARROW_BYTES // np.dtype(dtype).itemsize)
    out = allocate_aligned(len(values) * width, dtype).reshape(-1, width)
    out[:, : values.shape[1]] = values
    return out


def _accumulate(totals: list[Array], terms: Sequence[Any]) -> None:
    """Add `terms` to `totals` in float64. An empty `totals` is initialized with zeros."""
    if not totals:
        totals.extend(np.zeros(np.shape(term)) for term in terms)
    for total, term in zip(totals, terms, strict=False):
        total += term


def _partition_rows(row_count: int, row_cost: float, output_size: int = 0) -> list[slice]:
    """Split rows into tasks. Ignoring the thread count keeps results reproducible."""
    min_cost = max(_MIN_TASK_NS, 20 * output_size)  # Each task has an output to add up.
    count = min(2 * int(row_count * row_cost / min_cost / 2), _MAX_TASK_COUNT) or 1
    return [slice(row_count * k // count, row_count * (k + 1) // count) for k in range(count)]


class CpuDesign(Design):
    """Parallelizes the operations on a list of rows that each storage format implements."""

    storage: Csr | Dense
    values: Array

    def __init__(self, row_count: int, center: Array, has_intercept: bool, n_threads: int) -> None:
        self.shape = row_count, len(center) + has_intercept
        self.center, self.has_intercept, self._n_threads = center, has_intercept, n_threads
        self._all_rows = np.arange(row_count)
        self._cache: dict[Any, Any] = {}

    @abstractmethod
    def to_csr(self) -> Csr: ...

    @abstractmethod
    def _multiply_rows(self, rows: Array, coef: Array) -> Array: ...

    @abstractmethod
    def _multiply_rows_transposed(self, rows: Array, values: Array, squared: bool) -> Array: ...

    @abstractmethod
    def _compute_rows_gram(self, rows: Array, weights: Array) -> Array: ...

    @abstractmethod
    def _multiply_hessian(self, rows: Array, weights: Array, direction: Array) -> Array: ...

    @property
    def host(self) -> Self:
        return self

    @property
    def dense(self) -> DenseDesign | None:
        return None

    def __sizeof__(self) -> int:
        """Return the size by which Dask decides what to spill to disk."""
        return sum(array.nbytes for array in (*self.storage, self._all_rows))

    def find_extremes(self) -> Array:
        values = as_readonly(self.values).ravel()
        maxima = []
        partitions = _partition_rows(len(values), 0.3)
        run_tasks(
            lambda p: maxima.append(dense.find_max_abs(values[p])), partitions, self._n_threads
        )
        return np.array(maxima)

    def get_cached[Value](self, compute: Callable[[Self], Value]) -> Value:
        """Return `compute(self)`, which runs once for all fits that share this design."""
        if compute not in self._cache:
            with self._cache.setdefault((compute, "lock"), threading.Lock()):
                if compute not in self._cache:
                    self._cache[compute] = compute(self)
        return self._cache[compute]

    def get_squared_row_norms(self) -> Array:
        return self.get_cached(CpuDesign._compute_squared_row_norms)

    def _compute_squared_row_norms(self) -> Array:
        chunks = split_rows(self.shape[0], self.values.size / self.shape[0], _BLOCK_VALUES)
        blocks = (self.to_matrix(self._all_rows[chunk]) for chunk in chunks)
        return np.concatenate([(block * block).sum(axis=1) for block in blocks])

    def _sum_partitions(self, compute: Callable[[slice], Array], partitions: list[slice]) -> Array:
        results: dict[int, Array] = {}
        tasks = range(len(partitions))
        run_tasks(lambda k: results.update({k: compute(partitions[k])}), tasks, self._n_threads)
        total = results[0].astype(np.float64, copy=False)
        for k in tasks[1:]:
            total += results[k]
        return total

    def multiply(self, coef: Array) -> Array:
        output_count = coef.shape[1]
        padded = pad_outputs(coef)
        out = np.empty((self.shape[0], output_count))

        def multiply_partition(rows: slice) -> None:
            out[rows] = self._multiply_rows(self._all_rows[rows], padded)[:, :output_count]

        partitions = _partition_rows(len(out), self.estimate_costs(output_count).product)
        run_tasks(multiply_partition, partitions, self._n_threads)
        return out

    def multiply_transposed(self, values: Array, *, squared: bool = False) -> Array:
        output_count = values.shape[1]
        cost = self.estimate_costs(output_count).product
        return self._sum_partitions(
            lambda p: self._multiply_rows_transposed(self._all_rows[p], values[p], squared),
            _partition_rows(len(values), cost, self.shape[1] * output_count),
        )[:, :output_count]

    def create_hessian_operator(
        self, curvature: Curvature, *, use_float32: bool = False
    ) -> LinearOperator:
        rows, weights, probabilities = curvature
        dtype = np.float32 if use_float32 else np.float64
        output_count = 1 if probabilities is None else probabilities.shape[1]
        cost = 2 * self.estimate_costs(output_count).product
        partitions = _partition_rows(len(rows), cost, self.shape[1] * output_count)
        if probabilities is not None:
            probabilities = pad_outputs(probabilities, dtype)

        def multiply_partition(direction: Array, p: slice) -> Array:
            if probabilities is None:
                return self._multiply_hessian(rows[p], weights[p], direction)
            scores = self._multiply_rows(rows[p], direction)
            _apply_curvature(weights[p], probabilities[p], scores)
            return self._multiply_rows_transposed(rows[p], scores, False)

        return lambda direction: self._sum_partitions(
            partial(multiply_partition, pad_outputs(direction, dtype)), partitions
        )[:, :output_count]

    def compute_gram(self, rows: Array, weights: Array) -> Array:
        return self._sum_partitions(
            lambda p: self._compute_rows_gram(rows[p], weights[p]),
            _partition_rows(len(rows), self.estimate_costs(1).gram, self.shape[1] ** 2),
        )


class DenseDesign(CpuDesign, BlockedDesign):
    """Single-output products read X in place. Multi-output products use BLAS on blocks of rows.

    float32 products use a float32 copy, which is made on first use.
    """

    storage: Dense

    def __init__(self, X: Array, center: Array, has_intercept: bool, n_threads: int) -> None:
        super().__init__(len(X), center, has_intercept, n_threads)
        self.values = as_readonly(np.ascontiguousarray(X))
        self.storage = Dense.create(self.values, center, has_intercept)

    @property
    def dense(self) -> Self:
        return self

    def take_rows(self, rows: Array) -> DenseDesign:
        X = self.values.take(rows, axis=0)
        return DenseDesign(X, self.center, self.has_intercept, self._n_threads)

    def validate_values(self, X: Array) -> DenseDesign:
        """Return an uncentered design of `X` with the same settings."""
        return DenseDesign(X, np.zeros(X.shape[1]), self.has_intercept, self._n_threads)

    def estimate_costs(self, output_count: int) -> RowCosts:
        width = self.shape[1]
        return RowCosts(2 + width * (0.3 + 0.08 * output_count), 10 + width * (1.5 + 0.03 * width))

    def _copy_scaled_rows(self, rows: Array, weights: Array) -> Array:
        out = np.empty((len(rows), len(self.storage.center)))
        dense.copy_scaled_rows(self.storage, rows, weights, out.ravel())
        return out[:, : self.shape[1]]

    def to_matrix(self, rows: Array | None = None) -> Array:
        rows = self._all_rows if rows is None else rows
        return self._copy_scaled_rows(rows, np.ones(len(rows)))

    def to_csr(self) -> Csr:
        return csr.from_matrix(self._convert(np.float64), False, self._n_threads)

    def _convert(self, dtype: DTypeLike = np.float32) -> Array:
        out = np.empty(self.shape, dtype)

        def convert_chunk(chunk: slice) -> None:
            out[chunk] = self.to_matrix(self._all_rows[chunk])

        run_tasks(convert_chunk, split_rows(*self.shape, _BLOCK_VALUES), self._n_threads)
        return out

    def _get_float32_copy(self) -> Array:
        return self.get_cached(DenseDesign._convert)

    def _iter_blocks(self, rows: Array, dtype: DTypeLike) -> Iterator[tuple[slice, Array]]:
        """Yield slices of the sorted indices `rows`, each with its block of the design."""
        if dtype == np.float64:
            for chunk in split_rows(len(rows), min(self.shape[1], 1024), _BLOCK_VALUES):
                yield chunk, self.to_matrix(rows[chunk])
        elif len(rows):
            X = self._get_float32_copy()
            is_contiguous = rows[-1] - rows[0] < len(rows)
            yield slice(None), X[rows[0] : rows[-1] + 1] if is_contiguous else X.take(rows, axis=0)

    def _multiply_rows(self, rows: Array, coef: Array) -> Array:
        if coef.shape[1] > 1:
            out: Array = np.empty((len(rows), coef.shape[1]), coef.dtype)
            for chunk, block in self._iter_blocks(rows, coef.dtype):
                np.matmul(block, coef, out=out[chunk])
            return out
        out = np.empty(len(rows) + 3)
        dense.multiply_vector(self.storage, rows, self.storage.pad_vector(coef), out)
        return out[: len(rows), None]

    def _multiply_rows_transposed(self, rows: Array, values: Array, squared: bool) -> Array:
        if values.shape[1] > 1:
            out: Array = np.zeros((values.shape[1], self.shape[1]), values.dtype)
            for chunk, block in self._iter_blocks(rows, values.dtype):
                out += values[chunk].T @ (block * block if squared else block)
            return out.T
        out = np.zeros(len(self.storage.center))
        dense.add_transposed_vector(self.storage, rows, values.ravel(), squared, out)
        return out[: self.shape[1], None]

    def _multiply_hessian(self, rows: Array, weights: Array, direction: Array) -> Array:
        storage = self.storage
        out = np.zeros(len(storage.center))
        dense.add_hessian_product(storage, rows, weights, storage.pad_vector(direction), out)
        return out[: self.shape[1], None]

    def _compute_rows_gram(self, rows: Array, weights: Array) -> Array:
        out = np.zeros((self.shape[1], self.shape[1]))
        for chunk in split_rows(len(rows), min(self.shape[1], 128), _BLOCK_VALUES):
            block = self._copy_scaled_rows(rows[chunk], weights[chunk])
            out += block.T @ block
        return out

    def upload(self, array: Array) -> Array:
        return array

    def sum_over_blocks(
        self, compute: BlockFunction, output_count: int, dtype: type[np.floating]
    ) -> list[Array]:
        copy = self._get_float32_copy() if dtype is np.float32 else None
        cost = self.estimate_costs(output_count).product
        partitions = _partition_rows(self.shape[0], cost, 50 * output_count**2)
        row_size = max(output_count, self.shape[1])
        sums: list[list[Array]] = [[] for _ in partitions]

        def sum_partition(index: int) -> None:
            start = partitions[index].start
            for chunk in split_rows(partitions[index].stop - start, row_size, _SCORE_BLOCK_VALUES):
                rows = slice(start + chunk.start, start + chunk.stop)
                block = self.to_matrix(self._all_rows[rows]) if copy is None else copy[rows]
                with np.errstate(over="ignore", invalid="ignore"):  # The caller checks the sums.
                    _accumulate(sums[index], compute(rows, block))

        run_tasks(sum_partition, range(len(partitions)), self._n_threads)
        for terms in sums[1:]:
            _accumulate(sums[0], terms)
        return sums[0]

    def sum_by_group(self, values: Array, groups: Array, group_count: int) -> Array:
        entries = np.ones(len(groups)), groups, np.arange(len(groups) + 1)
        return sparse.csc_array(entries, (group_count, len(groups))) @ values

    def _take_columns(self, sorted_columns: Array) -> Array:
        features = sorted_columns[sorted_columns < len(self.center)]
        out = np.ones((self.shape[0], len(sorted_columns)))
        values = self.values.take(features, axis=1)
        np.subtract(values, self.center[features], out=out[:, : len(features)])
        return out

    def extract_columns(self, columns: Array) -> tuple[Csr, Array]:
        return csr.from_columns(self._take_columns, columns)

    def compute_row_gram(self) -> Array:
        """Return X @ X.T, without the column of ones."""
        row_count, feature_count = self.values.shape

        def compute_partition(columns: slice) -> Array:
            out = np.zeros((row_count, row_count))
            for chunk in split_rows(columns.stop - columns.start, 1, 1024):
                block = self.values[:, columns][:, chunk] - self.center[columns][chunk]
                out += block @ block.T
            return out

        partitions = _partition_rows(feature_count, 0.02 * row_count**2, 4 * row_count**2)
        return self._sum_partitions(compute_partition, partitions)


class SparseDesign(CpuDesign):
    """`matrix` is already centered, and includes the column of ones."""

    storage: Csr
    is_sparse = True

    def __init__(self, matrix: Csr, center: Array, has_intercept: bool, n_threads: int) -> None:
        row_sizes = get_segment_sizes(matrix.indptr).astype(np.float64)
        super().__init__(len(row_sizes), center, has_intercept, n_threads)
        self.storage, self.values = matrix, matrix.data
        self._mean_row_size = row_sizes.mean()
        self._mean_pair_count = (row_sizes**2).mean() / 2

    def take_rows(self, rows: Array) -> SparseDesign:
        indptr, indices, data = self.storage
        sizes = indptr[rows + 1] - indptr[rows]
        entries = concatenate_ranges(indptr[rows], sizes)
        matrix = Csr(compute_offsets(sizes), indices[entries], data[entries])
        return SparseDesign(matrix, self.center, self.has_intercept, self._n_threads)

    def estimate_costs(self, output_count: int) -> RowCosts:
        entry_cost = 0.8 if output_count == 1 else 1.2 * math.ceil(output_count / 16)
        return RowCosts(4 + self._mean_row_size * entry_cost, 10 + 0.8 * self._mean_pair_count)

    def to_matrix(self, rows: Array | None = None) -> Matrix:
        if rows is not None:
            return SparseDesign.take_rows(self, rows).to_matrix().astype(np.float64, copy=False)
        indptr, indices, data = self.storage
        if indptr[-1] < 2**31:  # Otherwise SciPy would copy `indices` to int64.
            indptr = indptr.astype(np.int32)
        return sparse.csr_array((data, indices, indptr), self.shape)

    def to_csr(self) -> Csr:
        return self.storage

    def _transpose(self) -> Csr:
        return csr.transpose(self.storage, self.shape[1], self._n_threads)

    def extract_columns(self, columns: Array) -> tuple[Csr, Array]:
        return self.get_cached(SparseDesign._transpose), columns

    def _multiply_hessian(self, rows: Array, weights: Array, direction: Array) -> Array:
        out = np.zeros_like(direction)
        csr.add_hessian_product(self.storage, rows, weights, direction.ravel(), out.ravel())
        return out

    def _multiply_rows(self, rows: Array, coef: Array) -> Array:
        out = np.empty((len(rows), coef.shape[1]), coef.dtype)
        if coef.shape[1] == 1:
            csr.multiply_vector(self.storage, rows, coef.ravel(), out.ravel())
        else:
            csr.multiply_block(self.storage, rows, coef, out)
        return out

    def _multiply_rows_transposed(self, rows: Array, values: Array, squared: bool) -> Array:
        if values.shape[1] % (simd.NARROW_BYTES // values.itemsize):
            values = pad_outputs(values)
        width = values.shape[1]
        out = allocate_aligned(self.shape[1] * width, values.dtype)
        if width == 1:
            csr.add_transposed_vector(self.storage, rows, values.ravel(), squared, out)
        else:
            csr.add_transposed_block(self.storage, rows, values, squared, out)
        return out.reshape(-1, width)

    def _compute_rows_gram(self, rows: Array, weights: Array) -> Array:
        out = np.zeros((self.shape[1], self.shape[1]))
        csr.add_lower_gram(self.storage, rows, weights, len(out), out.ravel())
        return out

    def compute_gram(self, rows: Array, weights: Array) -> Array:
        lower = super().compute_gram(rows, weights)
        full = lower + lower.T
        np.fill_diagonal(full, lower.diagonal())
        return full


def _create_sparse_design(
    X: Matrix, sample: Matrix | None, has_intercept: bool, n_threads: int
) -> SparseDesign:
    """Given a `sample` of rows, center the columns that have a large mean and no zeros."""
    matrix = csr.from_matrix(X, has_intercept, n_threads)
    center = np.zeros(X.shape[1])
    if sample is not None:
        sample = sparse.csr_array(sample, dtype=np.float64)
        mean = np.bincount(sample.indices, sample.data, len(center)) / sample.shape[0]
        mean_square = np.bincount(sample.indices, sample.data**2, len(center)) / sample.shape[0]
        if (has_large_mean := mean**2 > _MIN_MEAN_FRACTION * mean_square).any():
            counts = np.bincount(matrix.indices, minlength=len(center))[: len(center)]
            center = np.where(has_large_mean & (counts == X.shape[0]), mean, 0.0)
            matrix = matrix._replace(data=matrix.data - np.append(center, 0)[matrix.indices])
    return SparseDesign(matrix, center, has_intercept, n_threads)


def estimate_center(sample: Array) -> Array:
    """Return each column's median, or zero where the median is within sampling error of zero."""
    count = len(sample)
    lower, median, upper = np.sort(sample, axis=0)[[count // 4, count // 2, -1 - count // 4]]
    return np.where(np.abs(median) * count**0.5 < 4 * (upper - lower), 0.0, median).astype(float)


def _create_dense_design(
    X: Array, sample: Array | None, has_intercept: bool, n_threads: int
) -> DenseDesign:
    center = np.zeros(X.shape[1]) if sample is None else estimate_center(sample)
    values = X
    if not X.flags.c_contiguous:
        values = np.empty(X.shape, X.dtype)
        chunks = split_rows(len(X), min(X.shape[1], 512), _BLOCK_VALUES)
        run_tasks(lambda chunk: np.copyto(values[chunk], X[chunk]), chunks, n_threads)
    return DenseDesign(values, center, has_intercept, n_threads)


def create_design(X: Matrix, *, has_intercept: bool, centered: bool, n_threads: int) -> CpuDesign:
    """Implement `Backend.design`. `X` need not be finite: the caller checks `find_extremes`."""
    raise_mmap_threshold()
    sample_size = min(max(_MAX_SAMPLE_VALUES * X.shape[0] // max(X.size, 1), 7), _MAX_SAMPLE_ROWS)
    sample = X[:: math.ceil(X.shape[0] / sample_size)]
    is_sparse = sparse.issparse(X) or (
        X.size > _MIN_VALUES_FOR_CSR and np.mean(sample != 0) < _MAX_DENSITY_FOR_CSR
    )
    with np.errstate(invalid="ignore", over="ignore"):
        create = _create_sparse_design if is_sparse else _create_dense_design
        return create(X, sample if centered else None, has_intercept, n_threads)
