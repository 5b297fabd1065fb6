"""The CPU implementations of the `Gram` and `Kernel` protocols."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from widemargin.backends.common.callable_kernel import CallableKernel
from widemargin.backends.common.gram_options import (
    MAX_PRIMAL_FEATURES,
    SMALL_PROBLEM_SIZE,
    create_linear_row_getter,
    get_max_problem_size,
)
from widemargin.backends.cpu.blocks import CallableEvaluator
from widemargin.backends.cpu.evaluator import Evaluator, create_jobs, fill_blocks, multiply
from widemargin.backends.cpu.linear_kernel import LinearKernelProducts
from widemargin.backends.cpu.operands import create_operands
from widemargin.backends.cpu.row_cache import RowCache, should_precompute_gram
from widemargin.backends.cpu.stored import StoredEvaluator
from widemargin.backends.cpu.symmetric import multiply_symmetric
from widemargin.backends.cpu.working_sets import WorkingSets
from widemargin.backends.protocols import (
    Design,
    KernelFunction,
    KernelSource,
    Problems,
    ValueBounds,
)
from widemargin.core.arrays import Array, Matrix, Ragged, get_segment_sizes
from widemargin.runtime.memory import Scratch, get_cache_bytes, raise_mmap_threshold
from widemargin.runtime.simd import PADDING
from widemargin.runtime.thread_pool import limit_blas_threads, run_tasks

_MIN_CACHED_VALUE_NS = 3.0  # A cheaper value takes less time to recompute than to store.
_SMALL_PROBLEM_BUDGET_BYTES = 2**24  # Ample, and it avoids querying the operating system.
_MIN_WORKING_SET_LIMIT = 256
_MAX_WORKING_SET_LIMIT = 8192
_MAX_LAZY_VALUES = 2**23  # Beyond the last-level cache, whole blocks are faster than single rows.
_MAX_CACHED_LINEAR_ROWS = 4096  # Above this, a linear kernel's products are faster in the primal.
_VARIABLES_PER_BATCH = 2**15
_TYPICAL_CACHED_FRACTION = 0.05  # Of a problem's Gram matrix.


class CpuKernel:
    """Implements `Kernel`. If `is_batched`, other threads solve problems of their own."""

    def __init__(
        self,
        evaluator: Evaluator,
        cache: RowCache | None,
        linear_rows: LinearKernelProducts | None,
        max_set_size: int,
        n_threads: int,
        is_batched: bool,
        scratch: Scratch,
    ) -> None:
        self.roundoff = float(np.finfo(evaluator.dtype).eps / 2)
        self.cost, self.magnitudes = evaluator.cost, evaluator.magnitudes
        self.max_working_set_size = max_set_size
        self._evaluator, self._cache, self._linear_rows = evaluator, cache, linear_rows
        self._n_threads, self._scratch = n_threads, scratch
        # For a single large problem, all threads fill its block faster than one computes its rows.
        self._is_lazy = is_batched or isinstance(evaluator, StoredEvaluator)
        self._lazy_capacity = min(_MAX_LAZY_VALUES, max_set_size**2)
        self.max_trial_size = 0 if cache else evaluator.get_max_lazy_size(self._lazy_capacity)

    @property
    def bounds(self) -> ValueBounds:
        return self._evaluator.bounds

    def multiply(
        self, targets: Ragged, sources: Ragged, weights: Array, *, reuse: bool = True
    ) -> Array:
        if self._linear_rows and self._linear_rows.is_faster(targets, sources, self.cost):
            return self._linear_rows.multiply(targets, sources, weights)
        if self._cache and reuse:
            return self._cache.multiply(self._evaluator, targets, sources, weights)
        if targets is sources and not isinstance(self._evaluator, StoredEvaluator):
            return multiply_symmetric(self._evaluator, sources, weights, self._n_threads)
        return multiply(self._evaluator, targets, sources, weights, self._n_threads)

    def _fill_grams(self, row_sets: Ragged, starts: Array, out: Array) -> None:
        if self._cache:
            self._cache.fill_grams(self._evaluator, row_sets, starts, out)
        else:
            jobs, rows = create_jobs(row_sets.offsets, row_sets.offsets), row_sets.values
            fill_blocks(self._evaluator, jobs, rows, rows, starts, out, self._n_threads)

    def solve_subproblems(
        self,
        working: Problems,
        beta: Array,
        gradient: Array,
        tolerance: Array,
        max_steps: Array,
        is_whole: Array,
        *,
        is_trial: bool = False,
    ) -> Array:
        state = (beta, gradient, tolerance, max_steps, is_whole)
        sets = WorkingSets(working, *state, self._evaluator, self._scratch)
        size = get_segment_sizes(working.offsets).max()
        if size <= self.max_trial_size and (
            is_trial or self._is_lazy or size <= SMALL_PROBLEM_SIZE
        ):
            sets.solve_lazily(self._lazy_capacity, self._n_threads, is_trial=is_trial)
        if not is_trial:
            sets.solve_in_blocks(self._fill_grams, self._n_threads)
        return sets.step_counts


class CpuGram:
    """Implements `Gram`; see `Backend.gram`. The Grams of a search pass one `shared_scratch`."""

    preferred_variable_count = 0

    def __init__(
        self,
        kernel: KernelSource,
        X: Matrix,
        order: Ragged,
        cache_size: float | None,
        n_threads: int,
        seconds: float = np.inf,
        shared_scratch: Scratch | None = None,
    ) -> None:
        raise_mmap_threshold()
        self._n_threads = n_threads
        self._scratch = shared_scratch or Scratch()
        self._is_shared = shared_scratch is not None
        self._is_batched = len(order.offsets) > 2 or self._is_shared
        self.get_linear_rows = create_linear_row_getter(kernel, X, order.values)
        problem_size = get_max_problem_size(order)
        is_small = problem_size <= SMALL_PROBLEM_SIZE

        self._float32: Evaluator | None = None
        self._linear_rows: LinearKernelProducts | None = None
        self.primal_design_factory: Callable[[Array, Array | None], Design] | None = None
        if isinstance(kernel, KernelFunction):
            operands = create_operands(kernel, X, order.values, n_threads)
            self._float64 = operands.create_evaluator(np.float64)
            if not is_small:
                self._float32 = operands.create_float32_evaluator()
            if kernel.name == "linear" and not is_small:
                self._linear_rows = LinearKernelProducts(X, order.values, n_threads)
                if X.shape[1] <= MAX_PRIMAL_FEATURES:
                    self.primal_design_factory = self._linear_rows.create_design
        elif callable(kernel):
            self._float64 = CallableEvaluator(CallableKernel(kernel, order.values))
        else:
            self._float64 = StoredEvaluator.from_matrix(kernel, order.values)

        budget = _SMALL_PROBLEM_BUDGET_BYTES if is_small else get_cache_bytes(cache_size)
        evaluator = self._float32 or self._float64
        needs_values = not self._linear_rows or problem_size <= _MAX_CACHED_LINEAR_ROWS
        self.caches_values = not is_small and needs_values and evaluator.cost > _MIN_CACHED_VALUE_NS
        self.has_spare_memory = not self.caches_values
        self._cache: RowCache | None = None
        if self.caches_values:
            cache_budget, budget = budget * 3 // 4, budget // 4
            if self._float32 and should_precompute_gram(
                evaluator, order.offsets, cache_budget, seconds, is_shared=self._is_shared
            ):
                self._float32 = StoredEvaluator.from_evaluator(evaluator, n_threads, self._scratch)
            else:
                self._cache = RowCache(order.offsets, cache_budget, n_threads)
        is_concurrent = self._is_batched and evaluator.is_thread_safe and not self._cache
        self.max_concurrent_batches = n_threads if is_concurrent else 1
        # The rest of the budget holds a float32 and a float64 block for each thread that has any.
        max_area = budget / (4 + 8) / (n_threads if self._is_batched else 1)
        max_size = int(np.sqrt(max_area)) // PADDING * PADDING
        self._max_set_size = min(max(max_size, _MIN_WORKING_SET_LIMIT), _MAX_WORKING_SET_LIMIT)

    def _create_kernel(self, evaluator: Evaluator) -> CpuKernel:
        storage = self._cache, self._linear_rows, self._max_set_size
        return CpuKernel(evaluator, *storage, self._n_threads, self._is_batched, self._scratch)

    @cached_property
    def exact(self) -> CpuKernel:
        return self._create_kernel(self._float64)

    @cached_property
    def approximate(self) -> CpuKernel | None:
        return self._create_kernel(self._float32) if self._float32 else None

    def get_max_batch_size(self, size: int) -> int:
        if self._cache:  # A larger batch fills the cache in fewer and larger blocks.
            capacity = self._cache.budget_bytes / (4 * _TYPICAL_CACHED_FRACTION * size**2)
            return max(1, min(int(capacity), 32 * _VARIABLES_PER_BATCH // size))
        return max(1, _VARIABLES_PER_BATCH // size)

    def run_batches(self, work: Callable[[int], None], n_batches: int) -> None:
        run_tasks(work, range(n_batches), self.max_concurrent_batches)

    @contextmanager
    def open_batch(self) -> Iterator[None]:
        with limit_blas_threads() if self._linear_rows else self._float64.limit_blas():
            yield
        if self._cache and not self._is_shared:
            self._cache.end_batch()
