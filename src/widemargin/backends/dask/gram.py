"""The kernel matrix of rows that stay on the workers, in partitions of equal size.

A partition multiplies its own rows by source rows that the driver sends. All partitions take their
storage format and center from one sample, so a row has the same rounding error on every worker.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from widemargin.backends.cpu.evaluator import multiply
from widemargin.backends.cpu.gram import CpuGram
from widemargin.backends.cpu.operands import Operand, Operands, create_operands
from widemargin.backends.dask.matrix import ShardedMatrix, group_indices
from widemargin.backends.dask.shards import Shards
from widemargin.backends.dask.workers import WorkerPool
from widemargin.backends.distributed import Sources
from widemargin.backends.protocols import Kernel, KernelFunction, ValueBounds
from widemargin.core.arrays import Array, Matrix, Ragged, split_rows, stack_rows

_SAMPLE_ROWS = 512
_MAX_SPARSE_DENSITY = 0.3  # Below this, dense rows are stored and sent as CSR.
_VARIABLES_PER_BATCH = 2**20  # The problems of a batch share their round trips.


class DaskPartition:
    """Implements `distributed.Partition`. Its operands are rebuilt after unpickling."""

    def __init__(self, X: Matrix, function: KernelFunction, sample: Matrix) -> None:
        self.X = X
        self._function = function
        self._sample = sample
        self._cached_operand: dict[DTypeLike, Operand] = {}  # Holds one precision at a time.

    def __reduce__(self) -> tuple[Any, ...]:
        return DaskPartition, (self.X, self._function, self._sample)

    def __sizeof__(self) -> int:
        """Dask schedules and spills by this size."""
        index_bytes = 4 if sparse.issparse(self.X) else 0
        return 2 * self.X.size * (self.X.dtype.itemsize + index_bytes)

    @cached_property
    def _operands(self) -> Operands:
        return create_operands(self._function, self._sample, np.arange(self._sample.shape[0]), 1)

    def compute_error_model(self) -> Array:
        """Return the rows' magnitudes and `ValueBounds` factors, for float32 and then float64.

        The float32 entries are NaN if that precision is unsafe.
        """
        chunks = split_rows(self.X.shape[0], self.X.size / self.X.shape[0], 2**22)
        operands = (self._operands.get_operand(np.float64, self.X[chunk]) for chunk in chunks)
        float64_model = np.hstack([(op.magnitudes, *op.compute_bounds()) for op in operands])
        operand = self._get_operand(np.float32)
        is_safe = self._operands.is_float32_safe(operand.magnitudes)
        float32_model = np.where(is_safe, (operand.magnitudes, *operand.compute_bounds()), np.nan)
        return np.array([float32_model, float64_model])

    def _get_operand(self, dtype: DTypeLike) -> Operand:
        operand = self._cached_operand.get(dtype)
        if operand is None:
            operand = self._operands.get_operand(dtype, self.X)
            self._cached_operand = {dtype: operand}
        return operand

    def take_rows(self, rows: Array) -> Matrix:
        return self.X[rows]

    def multiply(self, dtype: DTypeLike, targets: Ragged, sources: Sources) -> Array:
        if not len(targets.values) or not len(sources.weights):
            return np.zeros(len(targets.values))
        if dtype in self._cached_operand or 2 * len(targets.values) > self.X.shape[0]:
            left = self._get_operand(dtype)
        else:  # Verifying a few rows does not need all of them in float64.
            rows, inverse = np.unique(targets.values, return_inverse=True)
            left = self._operands.get_operand(dtype, self.X[rows])
            targets = targets._replace(values=inverse)
        evaluator = self._operands.create_cross_evaluator(
            dtype, left, self._operands.get_operand(dtype, sources.X)
        )
        return multiply(evaluator, targets, sources.lists, sources.weights, 1)


def _create_partition(function: KernelFunction, sample: Matrix, *chunks: Matrix) -> DaskPartition:
    if sparse.issparse(sample):
        chunks = tuple(map(sparse.csr_array, chunks))
    return DaskPartition(stack_rows(list(chunks)), function, sample)


class DaskKernel:
    """Implements `distributed.DistributedKernel`."""

    max_working_set_size = 0
    max_trial_size = 0

    def __init__(self, gram: DaskGram, dtype: DTypeLike, error_model: Array, cost: float) -> None:
        self.gram = gram
        self.dtype = dtype
        self.magnitudes = error_model[0]
        self.bounds = ValueBounds(*error_model[1:])
        self.roundoff = float(np.finfo(dtype).eps / 2)
        self.cost = cost * np.dtype(dtype).itemsize / 4

    def multiply(
        self, targets: Ragged, sources: Ragged, weights: Array, *, reuse: bool = True
    ) -> Array:
        gram = self.gram
        out = np.zeros(len(targets.values))
        if not len(out) or not len(weights):
            return out
        rows, inverse = np.unique(sources.values, return_inverse=True)
        broadcast = Sources(gram.gather_rows(rows), sources._replace(values=inverse), weights)
        groups = gram.split_by_partition(targets.values)
        local_targets = targets._replace(values=gram.local_indices[targets.values])
        split_targets = Shards.from_values(local_targets.take(group) for group in groups)
        products = gram.partitions.map(DaskPartition.multiply, self.dtype, split_targets, broadcast)
        out[np.concatenate(groups)] = np.concatenate(products.collect())
        return out

    def create_driver_gram(self, rows: Array, X: Matrix) -> tuple[CpuGram, Kernel]:
        gram = self.gram
        segments = Ragged(np.arange(len(rows)), rows.searchsorted(gram.segment_offsets))
        local = CpuGram(gram.function, X, segments, gram.cache_size, gram.n_threads)
        if self.dtype == np.float32 and local.approximate:
            return local, local.approximate
        return local, local.exact


class DaskGram:
    """Implements `protocols.Gram` and `distributed.PartitionLayout`."""

    primal_design_factory = None
    max_concurrent_batches = 1
    preferred_variable_count = 0
    caches_values = False
    has_spare_memory = True

    def __init__(
        self,
        function: KernelFunction,
        X: ShardedMatrix,
        order: Ragged,
        cache_size: float | None,
        n_threads: int,
        workers: WorkerPool,
    ) -> None:
        self.function = function
        self.cache_size = cache_size
        self.n_threads = n_threads
        self.segment_offsets = order.offsets
        self.n_workers = len(workers.addresses)
        self.bytes_per_row = X.n_bytes / X.shape[0]

        row_count = len(order.values)
        gram_indices = order.values.argsort()
        rows = order.values[gram_indices]
        extremes = X.extremes[np.flatnonzero(np.isin(X.extreme_indices, rows))]
        sample = stack_rows([X[rows[:: math.ceil(row_count / _SAMPLE_ROWS)]], extremes])
        if not sparse.issparse(sample) and np.mean(sample != 0) < _MAX_SPARSE_DENSITY:
            sample = sparse.csr_array(sample)

        tasks_per_worker = (
            row_count * self.bytes_per_row / (workers.max_task_bytes * self.n_workers)
        )
        partition_count = min(self.n_workers * (int(tasks_per_worker) + 1), row_count)
        offsets = np.arange(partition_count + 1) * row_count // partition_count
        self._partition_indices = np.empty(row_count, np.int64)
        self.local_indices = np.empty(row_count, np.int64)
        partitions = []
        for index, (start, stop) in enumerate(pairwise(offsets)):
            self._partition_indices[gram_indices[start:stop]] = index
            self.local_indices[gram_indices[start:stop]] = np.arange(stop - start)
            chunks, _ = X.select_rows(rows[start:stop])
            with workers.pin_to_thread(index):
                partitions += chunks.merge(_create_partition, function, sample).partitions
        self.partitions = Shards(partitions).persist()

        error_models = self.partitions.map(DaskPartition.compute_error_model).collect()
        self._error_models = np.concatenate(error_models, axis=2)[:, :, gram_indices.argsort()]
        self._cost = create_operands(function, sample, np.arange(sample.shape[0]), 1).cost

    @cached_property
    def exact(self) -> DaskKernel:
        return DaskKernel(self, np.float64, self._error_models[1], self._cost)

    @cached_property
    def approximate(self) -> DaskKernel | None:
        if np.isnan(self._error_models[0, 0]).any():
            return None
        return DaskKernel(self, np.float32, self._error_models[0], self._cost)

    @property
    def get_linear_rows(self) -> Callable[[Array], Matrix] | None:
        return self.gather_rows if self.function.name == "linear" else None

    def scatter(self, values: Iterable[Any]) -> Shards:
        return Shards.from_values(values)

    def split_by_partition(self, rows: Array) -> list[Array]:
        return group_indices(self._partition_indices[rows], len(self.partitions))

    def gather_rows(self, rows: Array) -> Matrix:
        """Bring `rows` to the driver."""
        groups = self.split_by_partition(rows)
        local_rows = Shards.from_values(self.local_indices[rows[group]] for group in groups)
        chunks = self.partitions.map(DaskPartition.take_rows, local_rows).collect()
        return stack_rows(chunks)[np.concatenate(groups).argsort()]

    def get_max_batch_size(self, size: int) -> int:
        return max(1, _VARIABLES_PER_BATCH // size)

    def run_batches(self, work: Callable[[int], None], n_batches: int) -> None:
        for index in range(n_batches):
            work(index)

    def open_batch(self) -> AbstractContextManager[None]:
        return nullcontext()
