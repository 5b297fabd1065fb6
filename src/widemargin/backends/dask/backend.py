"""The training backend for a `ShardedMatrix`. Prediction runs per block, on a local backend."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from widemargin.backends.dask.design import ShardedDesign, create_sharded_design
from widemargin.backends.dask.gram import DaskGram
from widemargin.backends.dask.matrix import ShardedMatrix
from widemargin.backends.dask.shards import Shards
from widemargin.backends.dask.workers import WorkerPool, get_worker_pool
from widemargin.backends.protocols import KernelFunction, KernelSource
from widemargin.core.arrays import Array, Matrix, Ragged, stack_rows
from widemargin.runtime.memory import MEGABYTE


def _stack_in_order(order: Array, *chunks: Matrix) -> Matrix:
    return stack_rows(list(chunks))[order]


class DaskBackend:
    """Implements `dispatch.DistributedBackend`. `n_threads` is for the driver's own work."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads

    @cached_property
    def _workers(self) -> WorkerPool:
        return get_worker_pool()

    @property
    def worker_thread_count(self) -> int:
        return len(self._workers.addresses)

    @property
    def worker_cache_size(self) -> float:
        return self._workers.cache_bytes / MEGABYTE

    def create_gram(
        self,
        kernel: KernelSource,
        X: ShardedMatrix,
        order: Ragged,
        cache_size: float | None,
        seconds: float,
    ) -> DaskGram:
        assert isinstance(kernel, KernelFunction)
        return DaskGram(kernel, X, order, cache_size, self.n_threads, self._workers)

    def create_design(
        self, X: ShardedMatrix, *, has_intercept: bool, centered: bool
    ) -> ShardedDesign:
        return create_sharded_design(X, has_intercept=has_intercept, centered=centered)

    def get_max_task_rows(self, X: ShardedMatrix) -> float:
        return self._workers.max_task_bytes / X.n_bytes * X.shape[0]

    def map_row_subsets[Result](
        self,
        function: Callable[..., Result],
        X: ShardedMatrix,
        jobs: list[tuple[Array, Any]],
        *args: Any,
    ) -> list[Result]:
        subsets = []
        for rows, _ in jobs:
            chunks, order = X.select_rows(rows)
            subsets += chunks.merge(_stack_in_order, order).partitions
        return (
            Shards(subsets)
            .map(function, Shards.from_values(key for _, key in jobs), *args)
            .collect()
        )
