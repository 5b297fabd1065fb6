"""The kernel matrix on the GPU: cached in full if it fits, otherwise computed in tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial

import numpy as np
import torch

from widemargin.backends.common import gram_options
from widemargin.backends.cpu.linear_kernel import LinearKernelProducts
from widemargin.backends.decomposition import ErrorTracker
from widemargin.backends.gpu.design import copy_design_to_gpu
from widemargin.backends.gpu.device import ALIGNMENT, Device
from widemargin.backends.gpu.evaluators import Evaluator, TiledEvaluator
from widemargin.backends.gpu.operands import (
    DenseOperands,
    create_callable_evaluator,
    create_operands,
    create_precomputed_evaluator,
)
from widemargin.backends.gpu.variables import Batch, GpuVariables
from widemargin.backends.gpu.working_sets import WARP_COUNTS
from widemargin.backends.protocols import (
    Design,
    KernelFunction,
    KernelSource,
    Problems,
    ValueBounds,
)
from widemargin.core.arrays import Array, Matrix, Ragged, round_up
from widemargin.runtime.memory import raise_mmap_threshold
from widemargin.runtime.thread_pool import limit_blas_threads, run_tasks

_MIN_WORKING_SET_SIZE = 256
# Smaller batches need more launches. Larger ones serialize the verification on the host.
_VARIABLES_PER_BATCH = 2**19
_MAX_STREAM_COUNT = 16
# Limits on caching the full matrix, as fractions of the memory budget and of the remaining time.
_MAX_CACHE_MEMORY_FRACTION = 0.75
_MAX_CACHE_TIME_FRACTION = 0.25


class GpuKernel:
    """A `Kernel` and `DeviceKernel`. `workspace_bytes` bounds the Gram blocks of one launch."""

    max_trial_size = 0

    def __init__(
        self, evaluator: Evaluator, linear_rows: LinearKernelProducts | None, workspace_bytes: int
    ) -> None:
        self._evaluator, self._linear_rows = evaluator, linear_rows
        self.roundoff = torch.finfo(evaluator.dtype).eps / 2
        self.cost = evaluator.cost_ns
        self.magnitudes = evaluator.errors.magnitudes
        # Halved, because buffer sizes are rounded up to a power of two.
        capacity = workspace_bytes // evaluator.dtype.itemsize // 2
        self._block_capacity = max(capacity, _MIN_WORKING_SET_SIZE**2)
        max_size = math.isqrt(self._block_capacity) // ALIGNMENT * ALIGNMENT
        self.max_working_set_size = min(max_size, max(WARP_COUNTS[evaluator.dtype]))

    @property
    def bounds(self) -> ValueBounds:
        return self._evaluator.errors.get_bounds()

    def multiply(
        self, targets: Ragged, sources: Ragged, weights: Array, *, reuse: bool = True
    ) -> Array:
        if self._linear_rows:
            return self._linear_rows.multiply(targets, sources, weights)
        with self._evaluator.gpu.activate():
            return self._evaluator.multiply_from_host(targets, sources, weights)

    @contextmanager
    def hold_variables(
        self, problems: Problems, beta: Array, gradient: Array, tracker: ErrorTracker
    ) -> Iterator[GpuVariables]:
        with self._evaluator.gpu.activate():
            batch = Batch(self._evaluator, self._block_capacity, problems, tracker)
            variables = GpuVariables.upload(batch, problems, beta, gradient)
            yield variables
            beta[:], gradient[:], path_lengths = variables.download()
        tracker.add_path(problems.variables, path_lengths, batch.update_counts)


def _create_primal_design(
    gpu: Device,
    linear_rows: LinearKernelProducts,
    n_threads: int,
    rows: Array,
    column: Array | None,
) -> Design:
    return copy_design_to_gpu(gpu, linear_rows.create_design(rows, column), n_threads)


def _cache_full_matrix(evaluator: Evaluator, row_count: int) -> Evaluator | None:
    """Return an evaluator that reads stored values, or None if their allocation fails."""
    with suppress(torch.OutOfMemoryError):  # Another process may have allocated the free memory.
        values = evaluator.compute_block(np.arange(row_count))
        return TiledEvaluator.from_matrix(evaluator.gpu, values, evaluator.errors)
    return None


class GpuGram:
    """A `Gram` on the GPU.

    Each batch has its own thread and stream, so host work on one batch overlaps GPU work on the
    others, and a slow problem delays only its own batch.
    """

    preferred_variable_count = 2**23

    def __init__(
        self,
        gpu: Device,
        kernel: KernelSource,
        X: Matrix,
        order: Ragged,
        cache_size: float | None,
        n_threads: int,
        seconds: float,
    ) -> None:
        raise_mmap_threshold()
        rows = order.values
        stream_count = min(n_threads, _MAX_STREAM_COUNT)
        workspace = int(
            gpu.get_memory_budget(cache_size) * (1 - _MAX_CACHE_MEMORY_FRACTION) / stream_count
        )
        is_small = gram_options.get_max_problem_size(order) <= gram_options.SMALL_PROBLEM_SIZE
        linear_rows = float32 = cached = None
        with gpu.activate():
            if isinstance(kernel, KernelFunction):
                operands = create_operands(gpu, kernel, X, rows, workspace)
                float64 = operands.create_float64_evaluator()
                is_narrow = X.shape[1] <= gram_options.MAX_PRIMAL_FEATURES
                if kernel.name == "linear" and not is_small and is_narrow:
                    linear_rows = LinearKernelProducts(X, rows, n_threads)
                elif not is_small and isinstance(operands, DenseOperands):
                    float32 = operands.create_float32_evaluator()
            elif callable(kernel):
                float64 = create_callable_evaluator(gpu, kernel, rows)
            else:
                float64 = create_precomputed_evaluator(gpu, kernel, rows)

            primary = float32 or float64
            value_count = len(rows) * round_up(len(rows), ALIGNMENT)
            byte_count = value_count * primary.dtype.itemsize
            budget = gpu.get_memory_budget(cache_size)
            fill_seconds = value_count / 2 * primary.cost_ns * 1e-9  # One triangle is computed.
            has_time = fill_seconds <= _MAX_CACHE_TIME_FRACTION * seconds
            if not linear_rows and has_time and byte_count <= _MAX_CACHE_MEMORY_FRACTION * budget:
                cached = _cache_full_matrix(primary, len(rows))

        primary = cached or primary
        workspace = (budget - byte_count if cached else budget) // stream_count
        self.exact = GpuKernel(float64 if float32 else primary, linear_rows, workspace)
        self.approximate = GpuKernel(primary, None, workspace) if float32 else None
        self.primal_design_factory = (
            partial(_create_primal_design, gpu, linear_rows, n_threads) if linear_rows else None
        )
        self.get_linear_rows = gram_options.create_linear_row_getter(kernel, X, rows)
        self.max_concurrent_batches = stream_count if primary.is_thread_safe else 1
        self.caches_values = cached is not None
        # The default budget follows the free memory, so it shrinks with each live Gram.
        self.has_spare_memory = (
            cache_size is None and self.caches_values and 6 * byte_count < budget
        )

    def get_max_batch_size(self, size: int) -> int:
        variable_count = _VARIABLES_PER_BATCH * (1 if self.max_concurrent_batches > 1 else 8)
        return max(1, variable_count // size)

    def run_batches(self, work: Callable[[int], None], n_batches: int) -> None:
        run_tasks(work, range(n_batches), self.max_concurrent_batches)

    def open_batch(self) -> AbstractContextManager[None]:
        return limit_blas_threads() if self.primal_design_factory else nullcontext()
