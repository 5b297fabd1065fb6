"""The interface of a source of kernel values, and the division of its work into tasks.

A job describes one block as five integers: its start and stop in an array of row indices, its
start and stop in an array of column indices, and a column shift into the output.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from widemargin.backends.protocols import ValueBounds
from widemargin.core.arrays import Array, Ragged, concatenate_ranges, get_segment_sizes, round_up
from widemargin.runtime.simd import PADDING
from widemargin.runtime.thread_pool import run_tasks

if TYPE_CHECKING:
    from widemargin.backends.cpu.smo import RowSource

# Task sizes come from a cost model, never from the clock or the thread count, so that results are
# reproducible.
MIN_TASK_NS = 2e5  # Amortizes the cost of waking a thread.
_MAX_TASK_NS = 5e7  # Bounds the latency of KeyboardInterrupt.
_TARGET_TASK_COUNT = 32


class Evaluator(ABC):
    """Kernel values between a left and a right set of rows. Each call uses one thread."""

    dtype: np.dtype
    cost: float  # Estimated nanoseconds per value.
    magnitudes: Array  # Of the left rows; see `formulas.magnitudes`.
    compute_bounds: Callable[[], ValueBounds]
    job_row_range = (256, 4096)  # The row counts at which a job runs at full speed.
    is_thread_safe = True

    @cached_property
    def bounds(self) -> ValueBounds:
        """The bounds of the left rows, computed on demand since float64 prediction needs none."""
        return self.compute_bounds()

    @abstractmethod
    def fill(self, jobs: Array, rows: Array, columns: Array, starts: Array, out: Array) -> None:
        """Set out[starts[r] + c + shift] = K[rows[r], columns[c]], followed by finite padding."""

    @abstractmethod
    def accumulate(
        self, jobs: Array, rows: Array, columns: Array, weights: Array, out: Array
    ) -> None:
        """Add the sum over c of K[rows[r], columns[c]] * weights[c] to out[r]."""

    def multiply_both_sides(
        self, rows: Array, columns: Array, row_weights: Array, weights: Array, column_sums: Array
    ) -> Array:
        """Return K[rows, columns] @ weights, and add row_weights @ K to `column_sums`, in float64.

        `weights` and `column_sums` must be padded.
        """
        raise NotImplementedError

    def get_max_lazy_size(self, capacity: int) -> int:
        """Return the largest block size for `create_row_source` within `capacity` values."""
        return 0

    def create_row_source(self, padded_size: int) -> RowSource:
        """Return the source from which SMO gets the rows of a Gram block on demand."""
        raise NotImplementedError

    def limit_blas(self) -> AbstractContextManager[None]:
        """Return the context in which to call `fill` and `accumulate`."""
        return nullcontext()


def create_jobs(row_offsets: Array, column_offsets: Array) -> Array:
    """Return one job per pair of segments, each with its first column shifted to zero."""
    jobs = np.empty((len(row_offsets) - 1, 5), np.int64)
    jobs[:, 0], jobs[:, 1] = row_offsets[:-1], row_offsets[1:]
    jobs[:, 2], jobs[:, 3] = column_offsets[:-1], column_offsets[1:]
    jobs[:, 4] = -column_offsets[:-1]
    return jobs


def create_single_job(row_count: int, column_count: int) -> Array:
    return np.array([[0, row_count, 0, column_count, 0]])


def compute_row_stride(column_count: int) -> int:
    """Pad `column_count` to an odd number of vectors, which avoids cache set conflicts."""
    return round_up(column_count, PADDING) | PADDING


def split_columns(jobs: Array, width: int) -> list[tuple[slice, slice, int]]:
    """Return the rows, columns and shift of each job, in chunks of at most `width` columns."""
    return [
        (slice(top, bottom), slice(first, min(first + width, right)), shift)
        for top, bottom, left, right, shift in jobs.tolist()
        for first in range(left, right, width)
    ]


def group_by_size(sizes: Array, target_size: float) -> list[slice]:
    """Return slices of consecutive items whose `sizes` sum to about `target_size`."""
    bins = (sizes.cumsum() - sizes / 2) // target_size
    edges = [0, *(np.flatnonzero(bins[1:] != bins[:-1]) + 1).tolist(), len(sizes)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _split_jobs(jobs: Array, axis: int, max_lengths: Array) -> Array:
    """Split each job's rows (axis 0) or columns (axis 1) into even, padded chunks."""
    lengths = np.maximum(jobs[:, 2 * axis + 1] - jobs[:, 2 * axis], 1)
    steps = round_up(np.ceil(lengths / np.ceil(lengths / max_lengths)).astype(np.int64), PADDING)
    counts = -(-lengths // steps)
    jobs, steps = jobs.repeat(counts, axis=0), steps.repeat(counts)
    jobs[:, 2 * axis] += steps * concatenate_ranges(np.zeros_like(counts), counts)
    jobs[:, 2 * axis + 1] = np.minimum(jobs[:, 2 * axis] + steps, jobs[:, 2 * axis + 1])
    return jobs


def _compute_areas(jobs: Array) -> Array:
    return (jobs[:, 1] - jobs[:, 0]) * (jobs[:, 3] - jobs[:, 2])


def _create_tasks(evaluator: Evaluator, jobs: Array, *, splits_columns: bool) -> list[Array]:
    if len(jobs) == 1:  # A fast path for the latency of single-row prediction.
        top, bottom, left, right, _ = jobs[0].tolist()
        if 0 < (bottom - top) * (right - left) * evaluator.cost <= MIN_TASK_NS:
            return [jobs]
    areas = _compute_areas(jobs)
    task_ns = min(max(areas.sum() * evaluator.cost / _TARGET_TASK_COUNT, MIN_TASK_NS), _MAX_TASK_NS)
    task_area = task_ns / evaluator.cost
    jobs = jobs[areas > 0]
    if areas.sum() <= task_area:
        return [jobs]
    if areas.max() > task_area:
        min_rows, max_rows = evaluator.job_row_range
        if splits_columns:
            jobs = _split_jobs(jobs, 0, np.full(len(jobs), max_rows))
            jobs = _split_jobs(jobs, 1, np.maximum(task_area / (jobs[:, 1] - jobs[:, 0]), min_rows))
        else:
            heights = np.clip(task_area / (jobs[:, 3] - jobs[:, 2]), min_rows, max_rows)
            jobs = _split_jobs(jobs, 0, heights)
    return [jobs[group] for group in group_by_size(_compute_areas(jobs), task_area)]


def fill_blocks(
    evaluator: Evaluator,
    jobs: Array,
    rows: Array,
    columns: Array,
    starts: Array,
    out: Array,
    n_threads: int,
) -> None:
    """Run `Evaluator.fill` on `n_threads` threads."""
    with evaluator.limit_blas():
        run_tasks(
            lambda task: evaluator.fill(task, rows, columns, starts, out),
            _create_tasks(evaluator, jobs, splits_columns=True),
            n_threads if evaluator.is_thread_safe else 1,
        )


def multiply(
    evaluator: Evaluator, targets: Ragged, sources: Ragged, weights: Array, n_threads: int
) -> Array:
    """Return K[targets, sources] @ weights for each pair of segments, concatenated."""
    out = np.zeros(len(targets.values))
    jobs = create_jobs(targets.offsets, sources.offsets)
    # Threads divide the rows. Very many columns take several passes, to keep the tasks short.
    width = round_up(int(_MAX_TASK_NS / evaluator.cost / evaluator.job_row_range[0]) + 1, PADDING)
    with evaluator.limit_blas():
        for offset in range(0, get_segment_sizes(sources.offsets).max(), width):
            chunk = jobs.copy()
            chunk[:, 2] = np.minimum(jobs[:, 2] + offset, jobs[:, 3])
            chunk[:, 3] = np.minimum(chunk[:, 2] + width, jobs[:, 3])
            run_tasks(
                lambda task: evaluator.accumulate(
                    task, targets.values, sources.values, weights, out
                ),
                _create_tasks(evaluator, chunk, splits_columns=False),
                n_threads if evaluator.is_thread_safe else 1,
            )
    return out
