"""An LRU cache of kernel rows, for kernels that cost more to compute than to read from memory.

The training rows form segments (the classes of a multiclass fit). A cached row holds one source
row's values against one segment, and every class pair with that segment shares it. A row against a
segment other than its source's serves only one pair, so it is evicted after each batch.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from widemargin.backends.cpu.evaluator import Evaluator, create_single_job, fill_blocks, multiply
from widemargin.backends.cpu.stored import StoredEvaluator
from widemargin.backends.cpu.symmetric import fill_gram
from widemargin.core.arrays import Array, Ragged, get_segment_sizes, round_up
from widemargin.runtime import simd
from widemargin.runtime.jit import jit
from widemargin.runtime.memory import allocate_aligned
from widemargin.runtime.thread_pool import run_tasks

_ABSENT = -1
_MIRRORED_ROWS_PER_TASK = 64
_SAMPLE_SIZE = 4 * simd.PADDING
_PAGE_FAULT_NS_PER_VALUE = 2.0
_PROBLEM_OVERHEAD_NS = 2e7
# Filling the cache has a fixed cost of about this many rows, so smaller fills are deferred.
_MIN_NEW_ROWS = 24
_MAX_DEFERRED_CALLS = 3


def _fill_block(
    evaluator: Evaluator, rows: Array, columns: Array, starts: Array, out: Array, n_threads: int
) -> None:
    if len(rows):
        jobs = create_single_job(len(rows), len(columns))
        fill_blocks(evaluator, jobs, rows, columns, starts, out, n_threads)


def _estimate_support_fraction(evaluator: Evaluator) -> float:
    """Estimate the fraction of rows that a fit needs, from the effective rank of a sample."""
    rows = np.arange(_SAMPLE_SIZE) * len(evaluator.magnitudes) // _SAMPLE_SIZE
    block = np.zeros((_SAMPLE_SIZE, _SAMPLE_SIZE), evaluator.dtype)
    _fill_block(evaluator, rows, rows, np.arange(_SAMPLE_SIZE) * _SAMPLE_SIZE, block.ravel(), 1)
    centered = block - block.mean(axis=0, dtype=np.float64)
    centered -= centered.mean(axis=1, keepdims=True)
    effective_rank = centered.trace() ** 2 / max((centered**2).sum(), 1e-300)
    return max(effective_rank / _SAMPLE_SIZE, 0.25)


def should_precompute_gram(
    evaluator: Evaluator, segments: Array, budget_bytes: int, seconds: float, *, is_shared: bool
) -> bool:
    """Return whether to compute the whole Gram matrix up front instead of caching rows on demand.

    Precomputing halves the work by symmetry and runs large blocks at full speed. The cache computes
    only the rows that a fit needs, but has a fixed cost per problem. The fits of a search
    (`is_shared`) together need most rows.
    """
    value_count = int(segments[-1]) ** 2
    precompute_ns = value_count * (evaluator.cost / 2 + _PAGE_FAULT_NS_PER_VALUE)
    if value_count * evaluator.dtype.itemsize > budget_bytes or precompute_ns > seconds * 1e9 / 2:
        return False
    if is_shared or segments[-1] <= 4 * _SAMPLE_SIZE:  # Too small for the estimate to pay off.
        return True
    cached_count = value_count * _estimate_support_fraction(evaluator)
    cache_ns = cached_count * (1.3 * evaluator.cost + _PAGE_FAULT_NS_PER_VALUE)
    pair_count = (len(segments) - 1) * (len(segments) - 2) / 2
    return precompute_ns < cache_ns + _PROBLEM_OVERHEAD_NS * (1 + pair_count)


@jit
def _complete_rows(gram: Array, starts: Array, new: Array, cached: Array, rows: Array) -> None:
    """Complete `rows`, a subset of `new`, which so far start with their values against `new`.

    Those values move to their final columns, and the `cached` columns are filled by symmetry.
    """
    for row in rows:
        for k in range(len(new) - 1, -1, -1):
            gram[np.uint64(starts[row] + new[k])] = gram[np.uint64(starts[row] + k)]
    for column in cached:
        for row in rows:
            index = np.uint64(simd.load_scalar(starts, row) + column)
            gram[index] = simd.load_scalar(gram, simd.load_scalar(starts, column) + row)


class _SegmentCache:
    """The cached rows against the segment `span`. Its pages are touched only as it fills."""

    def __init__(self, span: range, row_count: int, capacity: int, dtype: np.dtype) -> None:
        self.span = span
        self.width = round_up(len(span), simd.PADDING)
        self.values = allocate_aligned(capacity * self.width, dtype)
        self.reader = StoredEvaluator(self.values.reshape(capacity, self.width), dtype)
        self.row_slots = np.full(row_count, _ABSENT)
        self.slot_rows = np.full(capacity, _ABSENT)
        self._last_used = np.zeros(capacity, np.int64)  # Zero marks an empty slot.
        self._deferred_calls = 0

    def admit(self, sources: Array, clock: int, used_fraction: float) -> Array:
        """Assign slots to the uncached `sources` that are worth caching, and return those rows.

        `used_fraction` is the fraction of each row that the caller needs.
        """
        slots = self.row_slots[sources]
        self._last_used[slots[slots != _ABSENT]] = clock
        missing = np.unique(sources[slots == _ABSENT])
        if len(missing):
            self._deferred_calls += 1
        min_count = _MIN_NEW_ROWS * (1 - self._deferred_calls / _MAX_DEFERRED_CALLS)
        if len(missing) * used_fraction < min_count:
            return missing[:0]
        self._deferred_calls = 0
        # A row that is mostly unused may take an empty slot, but evicts no other row.
        slots = np.flatnonzero(self._last_used < (clock if used_fraction > 0.5 else 1))
        slots = slots[np.argsort(self._last_used[slots], kind="stable")][: len(missing)]
        missing = missing[: len(slots)]
        self.evict(slots)
        self.row_slots[missing], self.slot_rows[slots] = slots, missing
        self._last_used[slots] = clock
        return missing

    def evict(self, slots: Array) -> None:
        rows = self.slot_rows[slots]
        self.row_slots[rows[rows != _ABSENT]] = _ABSENT
        self.slot_rows[slots] = _ABSENT
        self._last_used[slots] = 0


class RowCache:
    """Kernel rows within `budget_bytes`. `segments` holds the offsets that delimit the segments."""

    def __init__(self, segments: Array, budget_bytes: int, n_threads: int) -> None:
        self._segments, self.budget_bytes, self._n_threads = segments, budget_bytes, n_threads
        self._caches: dict[int, _SegmentCache] = {}
        self._evaluator: Evaluator | None = None
        self._clock = 0

    def _get_cache(self, evaluator: Evaluator, segment: int) -> _SegmentCache:
        if evaluator is not self._evaluator:  # One budget serves both precisions, one at a time.
            self._evaluator = evaluator
            self._caches = {}
        if segment not in self._caches:
            width = round_up(get_segment_sizes(self._segments), simd.PADDING).sum()
            row_count = self._segments[-1]
            capacity = min(row_count, self.budget_bytes // (width * evaluator.dtype.itemsize))
            span = range(*self._segments[segment : segment + 2])
            self._caches[segment] = _SegmentCache(span, row_count, capacity, evaluator.dtype)
        return self._caches[segment]

    def _group_rows(self, evaluator: Evaluator, rows: Array) -> list[tuple[_SegmentCache, Array]]:
        """Return the cache of each segment that occurs in `rows`, with its indices in `rows`."""
        row_segments = self._segments.searchsorted(rows, side="right") - 1
        return [
            (self._get_cache(evaluator, segment), np.flatnonzero(row_segments == segment))
            for segment in np.flatnonzero(np.bincount(row_segments)).tolist()
        ]

    def multiply(
        self, evaluator: Evaluator, targets: Ragged, sources: Ragged, weights: Array
    ) -> Array:
        out = np.zeros(len(targets.values))
        source_counts = get_segment_sizes(sources.offsets)
        requested = np.flatnonzero((source_counts > 0).repeat(get_segment_sizes(targets.offsets)))
        for cache, indices in self._group_rows(evaluator, targets.values[requested]):
            rows = targets.take(requested[indices])
            used = np.flatnonzero((get_segment_sizes(rows.offsets) > 0).repeat(source_counts))
            product = self._multiply(evaluator, cache, rows, sources.take(used), weights[used])
            out[requested[indices]] = product
        return out

    def _multiply(
        self,
        evaluator: Evaluator,
        cache: _SegmentCache,
        targets: Ragged,
        sources: Ragged,
        weights: Array,
    ) -> Array:
        self._clock += 1
        used_fraction = get_segment_sizes(targets.offsets).max() / len(cache.span)
        new = cache.admit(sources.values, self._clock, used_fraction)
        columns = np.arange(cache.span.start, cache.span.stop)
        starts = cache.row_slots[new] * cache.width
        _fill_block(evaluator, new, columns, starts, cache.values, self._n_threads)
        slots = sources._replace(values=cache.row_slots[sources.values])
        hits, misses = np.flatnonzero(slots.values >= 0), np.flatnonzero(slots.values < 0)
        local = targets._replace(values=targets.values - cache.span.start)
        product = multiply(cache.reader, local, slots.take(hits), weights[hits], self._n_threads)
        if len(misses):
            uncached = sources.take(misses)
            product += multiply(evaluator, targets, uncached, weights[misses], self._n_threads)
        return product

    def fill_grams(self, evaluator: Evaluator, row_sets: Ragged, starts: Array, out: Array) -> None:
        """Write the Gram block of each ascending row set, from the cache where possible."""
        for p in np.flatnonzero(get_segment_sizes(row_sets.offsets)).tolist():
            row_starts = Ragged(starts, row_sets.offsets).get_segment(p)
            self._fill_gram(evaluator, row_sets.get_segment(p), row_starts, out)

    def _fill_gram(self, evaluator: Evaluator, rows: Array, starts: Array, out: Array) -> None:
        groups = self._group_rows(evaluator, rows)
        is_cached = np.all([cache.row_slots[rows] != _ABSENT for cache, _ in groups], axis=0)
        new, cached = np.flatnonzero(~is_cached), np.flatnonzero(is_cached)
        for cache, indices in groups:
            slots, columns = cache.row_slots[rows[cached]], rows[indices] - cache.span.start
            block_starts = starts[cached] + indices[0]
            _fill_block(cache.reader, slots, columns, block_starts, out, self._n_threads)
        fill_gram(evaluator, rows[new], starts[new], out, self._n_threads)
        if len(cached):
            step = _MIRRORED_ROWS_PER_TASK
            tasks = [new[k : k + step] for k in range(0, len(new), step)]
            run_tasks(partial(_complete_rows, out, starts, new, cached), tasks, self._n_threads)

    def end_batch(self) -> None:
        """Evict the rows that only the finished batch's class pairs could use."""
        for cache in self._caches.values():
            is_inside = (cache.slot_rows >= cache.span.start) & (cache.slot_rows < cache.span.stop)
            cache.evict(np.flatnonzero(~is_inside))
