"""Dispatch on where the data is: in memory, in a PyTorch tensor, or on Dask's workers.

The estimators reach Dask only through this module, which imports it on first use.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from scipy import sparse

from widemargin.backends.dask.matrix import ShardedMatrix
from widemargin.backends.protocols import Backend, Gram, KernelSource
from widemargin.core.arrays import (
    Array,
    Matrix,
    Ragged,
    get_namespace,
    is_dask,
    is_tensor,
    split_rows,
)
from widemargin.runtime.thread_pool import get_thread_count, run_tasks

VALUES_PER_TASK = 2**22  # In a multithreaded pass over X.


@runtime_checkable
class DistributedBackend(Protocol):
    """A training backend whose rows stay on workers, which can also run independent fits."""

    @property
    def worker_thread_count(self) -> int: ...

    @property
    def worker_cache_size(self) -> float:
        """The megabytes of kernel values that one worker thread may cache."""

    def create_gram(
        self,
        kernel: KernelSource,
        X: ShardedMatrix,
        order: Ragged,
        cache_size: float | None,
        seconds: float,
    ) -> Gram:
        """See `Backend.gram`."""

    def get_max_task_rows(self, X: ShardedMatrix) -> float:
        """Return how many rows of `X` one worker thread may hold."""

    def map_row_subsets[Result](
        self,
        function: Callable[..., Result],
        X: ShardedMatrix,
        jobs: list[tuple[Array, Any]],
        *args: Any,
    ) -> list[Result]:
        """Return function(X[rows], key, *args) for each (rows, key), computed on the workers."""


def select_training_backend(X: Any, local: Backend, n_jobs: int | None) -> Any:
    """Return the Dask backend if the validated `X` is on Dask's workers, and otherwise `local`."""
    if not isinstance(X, ShardedMatrix):
        return local
    from widemargin.backends.dask.backend import DaskBackend

    # A LocalCluster sets OMP_NUM_THREADS=1 in the driver's environment too, so ignore that.
    return DaskBackend(get_thread_count(n_jobs or -1))


def check_training_support(X: Any, device: str, user_kernel: object = None) -> None:
    """Raise a ValueError if no backend can train on `X` with this `device` and `user_kernel`."""
    if device != "cuda" and user_kernel is None:
        return
    if is_dask(X):
        problem = "device='cuda'" if user_kernel is None else f"kernel={user_kernel!r}"
        raise ValueError(
            "Dask input is fitted on the workers' CPUs, and a kernel SVM needs a built-in kernel "
            f"there; got {problem}. Change that, or call X.compute() to fit in memory."
        )


def load_features(
    X: Any, validate: Callable[[Any], Matrix], validate_block: Callable[[Any], Matrix]
) -> Matrix | ShardedMatrix:
    """Return validate(X) or, for a Dask collection, its blocks after `validate_block`.

    In that case, `validate` receives one row of zeros with the columns of `X`.
    """
    if not is_dask(X):
        return validate(to_host(X))
    from widemargin.backends.dask import collections

    validate(collections.create_zero_row(X))
    return collections.to_sharded_matrix(X, validate_block)


def call_row_wise(method: Callable[[Any, Any], Any], estimator: Any, X: Any) -> Any:
    """Return method(estimator, X), as a lazy Dask array if `X` is a Dask collection."""
    if not is_dask(X):
        return method(estimator, X)
    from widemargin.backends.dask import collections

    return collections.map_method(estimator, method.__name__, X)


def to_host(data: Any) -> Any:
    """Convert a PyTorch tensor on any device to a NumPy or SciPy array. Return others unchanged."""
    if not is_tensor(data):
        return data
    data = data.detach().cpu()
    if data.is_floating_point() and data.element_size() < 4:  # NumPy lacks most of these types.
        data = data.float()
    if data.layout == get_namespace(data).strided or data.ndim != 2 or data.dense_dim():
        return data.to_dense().numpy(force=True)
    data = data.to_sparse_coo().coalesce()
    entries = data.values().numpy(), tuple(data.indices().numpy())
    return sparse.csr_array(entries, tuple(data.shape))


def load_into_memory(data: Any) -> Any:
    """Bring `data` from a GPU or a cluster into host memory, in a deterministic row order."""
    if not is_dask(data):
        return to_host(data)
    from widemargin.backends.dask import collections

    return collections.gather_rows(data)


def get_extreme_rows(X: Matrix | ShardedMatrix) -> Matrix:
    """Return in-memory rows of `X` that include its largest value, its largest norm and any NaN."""
    return X.extremes if isinstance(X, ShardedMatrix) else X


def get_extreme_row_index(X: Matrix | ShardedMatrix, index: int) -> int:
    """Return the index in `X` of row `index` of `get_extreme_rows(X)`."""
    return int(X.extreme_indices[index]) if isinstance(X, ShardedMatrix) else index


def map_row_blocks(
    function: Callable[..., Any], X: Matrix | ShardedMatrix, n_threads: int, *columns: Array
) -> Array:
    """Stack function(block of X, *blocks of `columns`). Blocks do not depend on `n_threads`."""
    if isinstance(X, ShardedMatrix):
        return np.array(X.blocks.map(function, *map(X.split, columns)).collect())
    if sparse.issparse(X):  # Slicing would copy it.
        return np.array([function(X, *columns)])
    chunks = split_rows(X.shape[0], X.size / X.shape[0], VALUES_PER_TASK)
    results: list[Any] = [None] * len(chunks)

    def process_chunk(index: int) -> None:
        results[index] = function(*(values[chunks[index]] for values in (X, *columns)))

    run_tasks(process_chunk, range(len(chunks)), n_threads)
    return np.array(results)
