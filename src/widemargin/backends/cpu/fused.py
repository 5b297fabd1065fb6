"""Kernel values for narrow or sparse data, computed and consumed without leaving the CPU caches.

The right rows are transposed into a tile, and the left rows stream past it. The few overlaps in
rare columns come from an inverted index instead.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from widemargin.backends.common.formulas import MANHATTAN, Formula
from widemargin.backends.cpu.evaluator import compute_row_stride, create_single_job, split_columns
from widemargin.backends.cpu.packing import CsrRows, PackedRows
from widemargin.backends.cpu.tiles import (
    EXTRA_LINES,
    ComputedRows,
    TileEvaluator,
    add_terms,
    get_overlap_factor,
    get_panel_entries,
    output_rows,
    pack_tile,
)
from widemargin.core.arrays import Array
from widemargin.runtime import simd
from widemargin.runtime.jit import jit
from widemargin.runtime.memory import Scratch

_SINGLE_PANEL_BATCH_ROWS = 16  # Their sums stay in the L1 cache.
_MULTI_PANEL_BATCH_ROWS = 256  # Amortizes loading each panel into the L1 cache.
_PREFETCH_ROWS = 6  # Hardware prefetchers do not follow long strides.
_MAX_INDEXED_ROWS = 4096  # Per inverted index: enough to make its posting lists worth traversing.
_MIN_LAZY_ROWS = 128


@jit
def _evaluate(
    formula: Formula,
    left: PackedRows,
    right: PackedRows,
    jobs: Array,
    rows: Array,
    columns: Array,
    weights: Array,
    sums: Array,
    starts: Array,
    block: Array,
    row_weights: Array,
    column_sums: Array,
    overlaps: Array,
    tile: Array,
    measures: Array,
) -> None:
    """Add weighted kernel values to `sums` or, if `sums` is empty, write the values to `block`.

    Unless `column_sums` is empty, the values are also added to it, weighted by `row_weights`.
    `overlaps` is empty, or holds the rare columns' overlaps for a single job.
    """
    zero = simd.broadcast_wide(tile, 0.0)
    width = simd.count_lanes(zero)
    dense_count, panel_count = right.dense.shape[1], right.panel_count
    norms_start, weights_start = right.line_count * width, (right.line_count + 1) * width
    factor = get_overlap_factor(formula.measure)
    panel_lines = -(-right.line_count // panel_count)
    batch_rows = _SINGLE_PANEL_BATCH_ROWS if panel_count == 1 else _MULTI_PANEL_BATCH_ROWS
    for job in range(len(jobs)):
        first_row, last_row = jobs[job, 0], jobs[job, 1]
        first_column, last_column = jobs[job, 2], jobs[job, 3]
        for first in range(first_column, last_column, width):
            pack_tile(formula.measure, right, columns, first, last_column, tile, 0)
            for c in range(first, last_column if last_column - first < width else first + width):
                tile[weights_start + c - first] = simd.load_scalar(weights, c) if len(sums) else 0.0

            for top in range(first_row, last_row, batch_rows):
                height = last_row - top if last_row - top < batch_rows else batch_rows
                for panel in range(panel_count):
                    end = (panel + 1) * panel_lines
                    lines = range(end - panel_lines, end if end < dense_count else dense_count)
                    for r in range(height):
                        simd.disable_unrolling()
                        row = simd.load_scalar(rows, top + r)
                        if panel:
                            total = simd.load(measures, r * width, zero)
                        else:
                            total = simd.load(tile, norms_start, zero) + simd.load_scalar(
                                left.norms, row
                            )
                            if len(block):
                                index = simd.load_scalar(starts, top + r) + first + jobs[job, 4]
                                simd.prefetch(block, index)
                            if len(overlaps):
                                index = (top + r - first_row) * overlaps.shape[1]
                                index += first - first_column
                                simd.prefetch(overlaps, index + _PREFETCH_ROWS * overlaps.shape[1])
                                total = simd.fma(simd.load(overlaps, index, zero), factor, total)
                        terms = get_panel_entries(left, row, panel)
                        total = add_terms(formula.measure, left, row, terms, lines, tile, 0, total)
                        simd.store(measures, r * width, total)
                batch, column = range(top, top + height), first + jobs[job, 4]
                output_rows(
                    formula, measures, batch, tile, weights_start, sums, starts, block, column
                )
                if len(column_sums):
                    total = simd.load(column_sums, first, zero)
                    for r in range(height):
                        values = simd.load(measures, r * width, zero)
                        total = simd.fma(values, simd.load_scalar(row_weights, top + r), total)
                    simd.store(column_sums, first, total)


@jit
def _join_rare_columns(
    measure: int,
    left: CsrRows,
    right: CsrRows,
    rows: Array,
    columns: Array,
    spans: Array,
    postings: Array,
    values: Array,
    out: Array,
) -> None:
    """Build an inverted index of the right rows, then look up each left row's features in it.

    `spans` first holds the negated size of each feature's posting list, and then its start and end.
    It is all zero on entry and on return.
    """
    for column in columns:
        for entry in range(right.indptr[column], right.indptr[column + 1]):
            feature: Any = np.uint32(simd.load_scalar(right.indices, entry))
            spans[feature, 0] -= 1
    posting_count = 0
    for c in range(len(columns)):
        for entry in range(right.indptr[columns[c]], right.indptr[columns[c] + 1]):
            feature = np.uint32(simd.load_scalar(right.indices, entry))
            if spans[feature, 0] < 0:
                size = -spans[feature, 0]
                spans[feature, 0] = spans[feature, 1] = posting_count
                posting_count += size
            index: Any = np.uint32(spans[feature, 1])
            postings[index], values[index] = c, simd.load_scalar(right.values, entry)
            spans[feature, 1] += 1

    zero = simd.broadcast_wide(out, 0.0)
    for r in range(len(rows)):
        for c in range(0, out.shape[1], simd.count_lanes(zero)):
            simd.store(out, r * out.shape[1] + c, zero)
        for entry in range(left.indptr[rows[r]], left.indptr[rows[r] + 1]):
            feature, x = (
                np.uint32(simd.load_scalar(left.indices, entry)),
                simd.load_scalar(left.values, entry),
            )
            for index in range(np.uint32(spans[feature, 0]), np.uint32(spans[feature, 1])):
                simd.disable_unrolling()
                z = values[index]
                if measure == MANHATTAN:
                    out[r, postings[index]] += (abs(x) + abs(z) - abs(x - z)) / 2
                else:
                    out[r, postings[index]] += x * z

    for column in columns:
        for entry in range(right.indptr[column], right.indptr[column + 1]):
            feature = np.uint32(simd.load_scalar(right.indices, entry))
            spans[feature, 0] = spans[feature, 1] = 0


class FusedEvaluator(TileEvaluator):
    def __init__(
        self,
        formula: Formula,
        left: tuple[PackedRows, CsrRows],
        right: tuple[PackedRows, CsrRows],
        feature_count: int,
        scratch: Scratch,
    ) -> None:
        self._formula, self._feature_count, self._scratch = formula, feature_count, scratch
        self._left, self._left_rare = left
        self._right, self._right_rare = right
        self.dtype = self._left.dense.dtype
        self._tile_lines = self._right.line_count + EXTRA_LINES
        self._has_rare = len(self._left_rare.values) > 0 and len(self._right_rare.values) > 0
        if self._has_rare:
            self.job_row_range = (1024, 1024)

    def get_max_lazy_size(self, capacity: int) -> int:
        return 0 if self._has_rare else capacity // max(self._tile_lines, _MIN_LAZY_ROWS)

    def create_row_source(self, padded_size: int) -> ComputedRows:
        tiles = self._scratch.get("tiles", padded_size * self._tile_lines, self.dtype)
        return ComputedRows(self._formula, self._right, tiles)

    def multiply_both_sides(
        self, rows: Array, columns: Array, row_weights: Array, weights: Array, column_sums: Array
    ) -> Array:
        sums = np.zeros(len(rows))
        outputs = weights, sums, np.empty(0, np.int64), np.empty(0), row_weights, column_sums
        self._run_tiles(create_single_job(len(rows), len(columns)), rows, columns, *outputs)
        return sums

    def _run(self, jobs: Array, rows: Array, columns: Array, *outputs: Array) -> None:
        unused = np.empty(0, self.dtype)
        self._run_tiles(jobs, rows, columns, *outputs, unused, unused)

    def _run_tiles(self, jobs: Array, rows: Array, columns: Array, *outputs: Array) -> None:
        operands = (self._formula, self._left, self._right)
        tile = self._scratch.get("tile", self._tile_lines * simd.PADDING, self.dtype)
        measures = self._scratch.get("measures", _MULTI_PANEL_BATCH_ROWS * simd.PADDING, self.dtype)
        if not self._has_rare:
            overlaps = np.empty((0, 0), self.dtype)
            _evaluate(*operands, jobs, rows, columns, *outputs, overlaps, tile, measures)
            return
        for r, c, shift in split_columns(jobs, _MAX_INDEXED_ROWS):
            job = np.array([[r.start, r.stop, c.start, c.stop, shift]])
            overlaps = self._compute_overlaps(rows[r], columns[c])
            _evaluate(*operands, job, rows, columns, *outputs, overlaps, tile, measures)

    def _compute_overlaps(self, rows: Array, columns: Array) -> Array:
        out = self._get_block("overlaps", len(rows), len(columns))
        if len(rows) > simd.PADDING // 2 or len(rows) >= len(columns):
            self._join(self._left_rare, rows, self._right_rare, columns, out)
        else:  # Indexing a row costs more than looking it up, so index the shorter side.
            transposed = self._get_block("transposed", len(columns), len(rows))
            self._join(self._right_rare, columns, self._left_rare, rows, transposed)
            out[:, : len(columns)] = transposed[:, : len(rows)].T
        return out

    def _get_block(self, name: str, row_count: int, column_count: int) -> Array:
        stride = compute_row_stride(column_count)
        return self._scratch.get(name, row_count * stride, self.dtype).reshape(-1, stride)

    def _join(self, left: CsrRows, rows: Array, right: CsrRows, columns: Array, out: Array) -> None:
        size = (right.indptr[columns + 1] - right.indptr[columns]).sum()
        index = (
            self._scratch.get("spans", 2 * self._feature_count, np.int32).reshape(-1, 2),
            self._scratch.get("postings", size, np.uint16),
            self._scratch.get("values", size, self.dtype),
        )
        _join_rare_columns(self._formula.measure, left, right, rows, columns, *index, out)
