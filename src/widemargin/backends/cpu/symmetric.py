"""A Gram matrix and its products with a vector, computed from one triangle."""

from __future__ import annotations

from functools import partial

import numpy as np

from widemargin.backends.cpu.evaluator import Evaluator, fill_blocks, multiply
from widemargin.core.arrays import Array, Ragged, get_segment_sizes, round_up
from widemargin.runtime import simd
from widemargin.runtime.jit import jit
from widemargin.runtime.thread_pool import run_tasks

_TARGET_BAND_COUNT = 8
_MIRRORED_ROWS_PER_TASK = 256
_MIRRORED_COLUMNS_PER_PASS = 16  # One cache line of float32.
_MIN_SYMMETRIC_ROWS = 768  # With fewer, the diagonal blocks are most of the work.
_BAND_HEIGHT = 512
_BLOCK_WIDTH = 448  # An odd number of vectors avoids cache set conflicts.
_WIDE_BLOCK_WIDTH = 960
_MIN_WIDE_BLOCK_VALUE_NS = 4.0


@jit
def _mirror(gram: Array, starts: Array, top: int, bottom: int, column_count: int) -> None:
    for left in range(0, column_count, _MIRRORED_COLUMNS_PER_PASS):
        for row in range(top, bottom):
            start = simd.load_scalar(starts, row)
            for column in range(left, left + _MIRRORED_COLUMNS_PER_PASS):
                gram[np.uint64(start + column)] = simd.load_scalar(
                    gram, simd.load_scalar(starts, column) + row
                )


def fill_gram(evaluator: Evaluator, rows: Array, starts: Array, out: Array, n_threads: int) -> None:
    """Set out[starts[r] + c] = K[rows[r], rows[c]], by mirroring bands of the upper triangle."""
    size, step = len(rows), _MIRRORED_ROWS_PER_TASK
    if not size:
        return
    height = min(round_up(-(-size // _TARGET_BAND_COUNT), step), 4 * step)
    jobs = np.array(
        [[top, min(top + height, size), top, size, 0] for top in range(0, size, height)]
    )
    fill_blocks(evaluator, jobs, rows, rows, starts, out, n_threads)
    run_tasks(
        lambda top: _mirror(out, starts, top, min(top + step, size), top - top % height),
        reversed(range(height, size, step)),
        n_threads,
    )


def _multiply_off_diagonal(
    evaluator: Evaluator, rows: Array, weights: Array, n_threads: int
) -> Array:
    """Return K[rows, rows] @ weights, omitting the diagonal blocks of `_BAND_HEIGHT` rows."""
    size = len(rows)
    max_width = _WIDE_BLOCK_WIDTH if evaluator.cost > _MIN_WIDE_BLOCK_VALUE_NS else _BLOCK_WIDTH
    # Padding has zero weight, and the last block's padding extends past `size`.
    weights = np.append(weights, np.zeros(simd.PADDING))
    out = np.zeros(size + simd.PADDING)

    def multiply_block(band: slice, row_sums: Array, index: int) -> None:
        first = band.stop + index * max_width
        columns = rows[first : first + max_width]
        row_sums[index] = evaluator.multiply_both_sides(
            rows[band], columns, weights[band], weights[first:], out[first:]
        )

    for bottom in range(_BAND_HEIGHT, size, _BAND_HEIGHT):
        band = slice(bottom - _BAND_HEIGHT, bottom)
        row_sums = np.empty((-(-(size - bottom) // max_width), _BAND_HEIGHT))
        run_tasks(partial(multiply_block, band, row_sums), range(len(row_sums)), n_threads)
        out[band] += row_sums.sum(axis=0)
    return out[:size]


def multiply_symmetric(evaluator: Evaluator, rows: Ragged, weights: Array, n_threads: int) -> Array:
    """Return K[rows, rows] @ weights for each segment, from one triangle of each large block."""
    offsets = rows.offsets
    large = np.flatnonzero(get_segment_sizes(offsets) >= _MIN_SYMMETRIC_ROWS).tolist()
    if not large or evaluator.dtype != np.float64:
        return multiply(evaluator, rows, rows, weights, n_threads)
    band_starts = [np.arange(offsets[p], offsets[p + 1], _BAND_HEIGHT) for p in large]
    diagonal = rows._replace(offsets=np.union1d(offsets, np.concatenate(band_starts)))
    out = multiply(evaluator, diagonal, diagonal, weights, n_threads)
    n_threads = n_threads if evaluator.is_thread_safe else 1
    with evaluator.limit_blas():
        for p in large:
            span = slice(offsets[p], offsets[p + 1])
            out[span] += _multiply_off_diagonal(
                evaluator, rows.get_segment(p), weights[span], n_threads
            )
    return out
