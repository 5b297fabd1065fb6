"""Solve a batch of working sets by SMO, with Newton steps where SMO converges slowly."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np

from widemargin.backends.common import newton, schedule
from widemargin.backends.cpu import smo
from widemargin.backends.cpu.evaluator import Evaluator, group_by_size
from widemargin.backends.cpu.stored import StoredRows
from widemargin.backends.protocols import Problems
from widemargin.core.arrays import (
    Array,
    Ragged,
    compute_offsets,
    concatenate_ranges,
    get_segment_sizes,
    round_up,
)
from widemargin.runtime.memory import Scratch
from widemargin.runtime.simd import PADDING
from widemargin.runtime.thread_pool import limit_blas_threads, run_tasks

# Arguments: the rows of each working set, each row's offset in the output, and the output.
type FillGrams = Callable[[Ragged, Array, Array], None]

_VALUES_PER_TASK = 2**18  # The Gram blocks of one task stay in its core's cache.
_TRIAL_STEPS_PER_VARIABLE = 3
_MIN_THREADED_CHOLESKY_SIZE = 100  # From about this size, BLAS would start its own threads.


class WorkingSets:
    """One round's working sets. See `HostKernel.improve` for the arguments."""

    def __init__(
        self,
        problems: Problems,
        beta: Array,
        gradient: Array,
        tolerance: Array,
        max_steps: Array,
        is_whole: Array,
        evaluator: Evaluator,
        scratch: Scratch,
    ) -> None:
        self._problems, self._max_steps = problems, max_steps
        self._evaluator, self._scratch = evaluator, scratch
        self._sizes = get_segment_sizes(problems.offsets)
        self._widths = round_up(self._sizes, PADDING)
        self._step_ns = 60 + self._widths * (evaluator.dtype.itemsize / 12)
        self._gram_starts, step_limits, self.step_counts = np.zeros((3, len(self._sizes)), np.int64)
        self._state = smo.State(
            beta,
            gradient,
            beta.copy(),
            gradient.copy(),
            tolerance,
            is_whole,
            step_limits,
            self.step_counts,
            is_unfinished=self._sizes > 0,
        )

    def _set_step_limits(self, steps_per_variable: int, batch: slice = slice(None)) -> None:
        affordable = schedule.ROUND_BUDGET_NS // self._step_ns[batch]
        limits = np.minimum(steps_per_variable * self._widths[batch], affordable)
        remaining = (self._max_steps - self.step_counts)[batch]
        self._state.step_limits[batch] = np.minimum(limits, remaining)

    def _run_smo(self, batch: slice, grams: Array, source: smo.RowSource | None = None) -> None:
        width = int(self._widths[batch].max())
        space = smo.create_workspace(self._scratch, width, self._evaluator.dtype)
        sources = (None, source) if isinstance(source, StoredRows) else (source, None)
        operands = (self._state, grams, self._gram_starts, *sources, space)
        smo.optimize(self._problems, batch.start, batch.stop, *operands)

    def solve_lazily(self, capacity: int, n_threads: int, *, is_trial: bool) -> None:
        """Compute only the kernel rows that SMO requests, up to `capacity` values per problem."""
        steps = _TRIAL_STEPS_PER_VARIABLE if is_trial else schedule.SMO_STEPS_PER_VARIABLE
        self._set_step_limits(steps)
        width = int(self._widths.max())
        capacity = min(capacity, (width + 2) * width)

        def solve_batch(batch: slice) -> None:
            grams = self._scratch.get("grams", capacity, self._evaluator.dtype)
            self._run_smo(batch, grams, self._evaluator.create_row_source(width))

        batches = group_by_size(self._sizes * self._widths, 16 * _VALUES_PER_TASK)
        run_tasks(solve_batch, batches, n_threads)

    def solve_in_blocks(self, fill_grams: FillGrams, n_threads: int) -> None:
        """Solve each unfinished problem on its whole Gram block, which all threads first fill."""
        sizes = np.where(self._state.is_unfinished, self._sizes, 0)
        if not sizes.any():
            return
        self._set_step_limits(schedule.SMO_STEPS_PER_VARIABLE)
        areas = sizes * self._widths
        batches = [batch for batch in group_by_size(areas, _VALUES_PER_TASK) if areas[batch].any()]
        for k in range(0, len(batches), n_threads):
            tasks = batches[k : k + n_threads]
            span = slice(tasks[0].start, tasks[-1].stop)
            offsets, counts = compute_offsets(areas[span]), sizes[span]
            self._gram_starts[span] = offsets[:-1]
            rows = self._problems.rows[concatenate_ranges(self._problems.offsets[span], counts)]
            starts = concatenate_ranges(np.zeros_like(counts), counts) * self._widths[span].repeat(
                counts
            )
            grams = self._scratch.get("grams", offsets[-1], self._evaluator.dtype)
            fill_grams(Ragged.from_sizes(rows, counts), starts + offsets[:-1].repeat(counts), grams)
            run_tasks(partial(self._solve_blocks, grams), tasks, n_threads)

    def _solve_blocks(self, grams: Array, batch: slice) -> None:
        self._run_smo(batch, grams)
        for p in (batch.start + np.flatnonzero(self._state.is_unfinished[batch])).tolist():
            self._alternate_with_newton(p, grams)

    def _alternate_with_newton(self, p: int, grams: Array) -> None:
        """Alternate Newton steps, which move the free variables, with SMO, which selects them."""
        state, size, problem = self._state, self._sizes[p], self._problems.slice_problems(p)
        variables = slice(*self._problems.offsets[p : p + 2])
        beta, gradient = state.beta[variables], state.gradient[variables]
        gram = grams[self._gram_starts[p] :][: size * self._widths[p]].reshape(size, -1)[:, :size]
        spent_ns = smo_ns = smo_call_ns = state.step_limits[p] * self._step_ns[p]
        while (
            state.is_unfinished[p]
            and self.step_counts[p] < self._max_steps[p]
            and spent_ns < schedule.ROUND_BUDGET_NS
        ):
            free_count = len(newton.find_free_variables(problem, beta))
            if schedule.is_newton_worthwhile(free_count, smo_ns):
                budget_ns = schedule.compute_newton_budget(spent_ns)
                is_threaded = free_count > _MIN_THREADED_CHOLESKY_SIZE
                with limit_blas_threads() if is_threaded else nullcontext():
                    spent_ns += newton.refine_free_variables(
                        problem, gram, beta, gradient, budget_ns
                    )
                smo_ns = 0.0
            self._set_step_limits(schedule.SMO_STEPS_PER_VARIABLE, slice(p, p + 1))
            self._run_smo(slice(p, p + 1), grams)
            spent_ns += smo_call_ns
            smo_ns += smo_call_ns
