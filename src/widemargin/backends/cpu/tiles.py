"""Building blocks of the fused loop: a transposed tile of rows, and one row's measures against it.

A tile holds as many rows as a wide vector has lanes. It has one line (a vector) per dense or common
column, then a line of norms and a line of weights. Each stored value of the other row costs one
vector operation, and zeros cost nothing. Outside the dense columns, a distance is always computed
as the sum of the two norms minus twice the overlap.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from widemargin.backends.common.formulas import (
    DIFFERENCES,
    DOT,
    EXP2,
    LOG2_E,
    MANHATTAN,
    TANH,
    Formula,
)
from widemargin.backends.cpu.evaluator import Evaluator
from widemargin.backends.cpu.packing import PackedRows
from widemargin.core.arrays import Array
from widemargin.runtime import simd
from widemargin.runtime.jit import jit_inline

EXTRA_LINES = 2
_NO_STARTS = np.empty(0, np.int64)
_NO_WEIGHTS = np.empty(0)


class TileEvaluator(Evaluator):
    """An evaluator whose `fill` and `accumulate` share one compiled loop; see `output_rows`."""

    @abstractmethod
    def _run(self, jobs: Array, rows: Array, columns: Array, *outputs: Array) -> None:
        """Run the loop. `outputs` is weights, sums, starts and block, with one pair empty."""

    def fill(self, jobs: Array, rows: Array, columns: Array, starts: Array, out: Array) -> None:
        self._run(jobs, rows, columns, _NO_WEIGHTS, _NO_WEIGHTS, starts, out)

    def accumulate(
        self, jobs: Array, rows: Array, columns: Array, weights: Array, out: Array
    ) -> None:
        self._run(jobs, rows, columns, weights, out, _NO_STARTS, np.empty(0, self.dtype))


@jit_inline
def apply_kernel(formula: Formula, values: Array, start: int, stop: int) -> None:
    """Convert the measures in a padded range of flat indices to kernel values, in place."""
    zero = simd.broadcast_medium(values, 0.0)
    slope, offset = zero + formula.slope, zero + formula.offset
    step = simd.count_lanes(zero)
    if formula.outer == EXP2:
        for k in range(start, stop, step):
            distance = simd.maximum(simd.load(values, k, zero), zero)  # Rounding can make it < 0.
            simd.store(values, k, simd.exp2(distance * slope))
    elif formula.outer == TANH:
        for k in range(start, stop, step):
            argument = simd.fma(simd.load(values, k, zero), slope, offset)
            decay = simd.exp2(simd.absolute(argument) * (-2 * LOG2_E))
            magnitude = (1.0 - decay) / (1.0 + decay)
            simd.store(values, k, simd.select_greater(argument, zero, magnitude, zero - magnitude))
    else:
        for k in range(start, stop, step):
            base = simd.fma(simd.load(values, k, zero), slope, offset)
            power, degree = zero + 1.0, formula.degree
            while degree:
                if degree & 1:
                    power = power * base
                base, degree = base * base, degree >> 1
            simd.store(values, k, power)


@jit_inline
def get_overlap_factor(measure: int) -> float:
    return 1.0 if measure == DOT else -2.0


@jit_inline
def pack_tile(
    measure: int, packed: PackedRows, rows: Array, first: int, last: int, tile: Array, origin: int
) -> None:
    """Transpose as many of rows[first:last] as fit into `tile`, one cache-sized panel at a time."""
    zero = simd.broadcast_wide(tile, 0.0)
    width = simd.count_lanes(zero)
    dense_count, line_count = packed.dense.shape[1], packed.line_count
    lane_count = last - first if last - first < width else width
    factor = get_overlap_factor(measure)
    dense_factor = 1.0 if measure >= DIFFERENCES else factor  # Those measures subtract values.
    panel_lines = -(-line_count // packed.panel_count)
    for line in range(line_count, line_count + EXTRA_LINES):
        simd.store(tile, origin + line * width, zero)
    for panel in range(packed.panel_count):
        begin, end = panel * panel_lines, (panel + 1) * panel_lines
        for line in range(begin, end if end < line_count else line_count):
            simd.store(tile, origin + line * width, zero)
        for lane in range(lane_count):
            row = simd.load_scalar(rows, first + lane)
            base = origin + lane
            tile[np.uint64(base + line_count * width)] = simd.load_scalar(packed.norms, row)
            for k in range(begin, end if end < dense_count else dense_count):
                simd.disable_unrolling()
                value = simd.load_scalar(packed.dense, row * dense_count + k)
                tile[np.uint64(base + k * width)] = dense_factor * value
            for k in get_panel_entries(packed, row, panel):
                simd.disable_unrolling()
                value = simd.load_scalar(packed.values, k)
                tile[np.uint64(base + simd.load_scalar(packed.lines, k) * width)] = factor * value


@jit_inline
def get_panel_entries(packed: PackedRows, row: int, panel: int) -> range:
    index = row * packed.panel_count + panel
    return range(simd.load_scalar(packed.indptr, index), simd.load_scalar(packed.indptr, index + 1))


@jit_inline
def _get_row_entries(packed: PackedRows, row: int) -> range:
    panel_count = packed.panel_count
    return range(packed.indptr[row * panel_count], packed.indptr[(row + 1) * panel_count])


@jit_inline
def add_terms(
    measure: int,
    packed: PackedRows,
    row: int,
    entries: range,
    lines: range,
    tile: Array,
    origin: int,
    sums: Any,
) -> Any:
    """Return the vector `sums` plus the terms of `row`'s common `entries` and dense `lines`."""
    width = simd.count_lanes(sums)
    base = row * packed.dense.shape[1]
    if measure == MANHATTAN:
        for k in entries:
            simd.disable_unrolling()
            z = simd.load(tile, origin + simd.load_scalar(packed.lines, k) * width, sums)
            x = -2.0 * simd.load_scalar(packed.values, k)
            sums = simd.fma(simd.absolute(z - x) - simd.absolute(z) - abs(x), 0.5, sums)
        for k in lines:
            simd.disable_unrolling()
            z = simd.load(tile, origin + k * width, sums)
            sums = sums + simd.absolute(z - simd.load_scalar(packed.dense, base + k))
        return sums
    for k in entries:
        simd.disable_unrolling()
        z = simd.load(tile, origin + simd.load_scalar(packed.lines, k) * width, sums)
        sums = simd.fma(z, simd.load_scalar(packed.values, k), sums)
    if measure == DIFFERENCES:
        for k in lines:
            simd.disable_unrolling()
            z = simd.load(tile, origin + k * width, sums)
            difference = z - simd.load_scalar(packed.dense, base + k)
            sums = simd.fma(difference, difference, sums)
    else:
        for k in lines:
            simd.disable_unrolling()
            z = simd.load(tile, origin + k * width, sums)
            sums = simd.fma(z, simd.load_scalar(packed.dense, base + k), sums)
    return sums


@jit_inline
def output_rows(
    formula: Formula,
    measures: Array,
    rows: range,
    weights: Array,
    weights_start: int,
    sums: Array,
    starts: Array,
    block: Array,
    column: int,
) -> None:
    """Convert one wide vector of `measures` per row to kernel values, and output them.

    They are added to `sums` with the `weights` from `weights_start` on or, if `sums` is empty,
    stored in `block` at each row's start plus `column`.
    """
    zero = simd.broadcast_wide(measures, 0.0)
    width = simd.count_lanes(zero)
    apply_kernel(formula, measures, 0, (rows.stop - rows.start) * width)
    for r in rows:
        simd.disable_unrolling()
        values = simd.load(measures, (r - rows.start) * width, zero)
        if len(sums):
            sums[np.uint64(r)] += simd.reduce_sum(values * simd.load(weights, weights_start, zero))
        else:
            simd.store(block, simd.load_scalar(starts, r) + column, values)


class ComputedRows(NamedTuple):
    """A source that computes a Gram block's rows on demand. `tiles` holds all of its tiles."""

    formula: Formula
    packed: PackedRows
    tiles: Array


@jit_inline
def prepare_computed_rows(
    source: ComputedRows, rows: Array, first: int, last: int, out: Array, offset: int
) -> None:
    """Pack the block of rows[first:last], and write its diagonal over the zeros at out[offset]."""
    measure, packed = source.formula.measure, source.packed
    for k in range(first, last, simd.count_lanes(simd.broadcast_wide(out, 0.0))):
        origin = (k - first) * (packed.line_count + EXTRA_LINES)
        pack_tile(measure, packed, rows, k, last, source.tiles, origin)
    if measure == DOT:  # Otherwise a row's measure against itself is zero.
        for k in range(first, last):
            row = rows[k]
            for line in range(packed.dense.shape[1]):
                out[offset + k - first] += packed.dense[row, line] ** 2
            for entry in _get_row_entries(packed, row):
                out[offset + k - first] += packed.values[entry] ** 2
    apply_kernel(source.formula, out, offset, offset + last - first)


@jit_inline
def compute_row(source: ComputedRows, row: int, size: int, out: Array, offset: int) -> None:
    """Write the kernel values of `row` against the prepared block at out[offset]."""
    formula, packed, tiles = source
    zero = simd.broadcast_wide(out, 0.0)
    width = simd.count_lanes(zero)
    entries, lines = _get_row_entries(packed, row), range(packed.dense.shape[1])
    for k in range(0, size, width):
        simd.disable_unrolling()
        origin = k * (packed.line_count + EXTRA_LINES)
        sums = simd.load(tiles, origin + packed.line_count * width, zero)
        sums = sums + simd.load_scalar(packed.norms, row)
        sums = add_terms(formula.measure, packed, row, entries, lines, tiles, origin, sums)
        simd.store(out, offset + k, sums)
    apply_kernel(formula, out, offset, offset + size)
