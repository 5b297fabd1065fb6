"""Rows split into dense, common and rare columns, from either dense or sparse input.

Each dense or common column gets a line in the fused loop's tile, and the lines are grouped into
panels that fit the L1 cache. Rare columns, such as most words of a text, get no line.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from widemargin.core.arrays import Array, Matrix, compute_offsets, split_rows, to_dense
from widemargin.runtime.jit import jit
from widemargin.runtime.thread_pool import run_tasks

TERM_COST_NS = 0.03  # What each nonzero of a row adds to the cost of a float32 value.
_MIN_DENSE_DENSITY = 0.7  # Above this fraction of nonzeros, skipping the zeros no longer pays.
_MAX_RARE_DENSITY = 0.08  # Below this, so few rows overlap that a scalar loop beats a vector one.
_MIN_FEATURES_FOR_RARE = 1024  # With no more columns than this, all get a line.
_LINES_PER_PANEL = 96  # 24 KB of a 32 KB cache.
_MIN_TERMS_PER_PANEL = 12  # Amortizes the reload of a row's partial sums.
# Entries of `Layout.column_lines` for the columns that are not common.
_RARE = -1
_DENSE = -2


class Layout:
    """The assignment of columns to tile lines, from each column's fraction of nonzeros."""

    def __init__(self, density: Array) -> None:
        self.density = density
        is_dense = density > _MIN_DENSE_DENSITY
        is_rare = (density <= _MAX_RARE_DENSITY) & (len(density) > _MIN_FEATURES_FOR_RARE)
        is_common = ~is_dense & ~is_rare
        self.dense_columns = np.flatnonzero(is_dense)
        self.sparse_columns = np.flatnonzero(~is_dense)
        self.line_count = len(self.dense_columns) + int(is_common.sum())
        self.column_lines = np.full(len(density), _RARE, np.int32)
        self.column_lines[is_dense] = _DENSE
        self.column_lines[is_common] = np.arange(len(self.dense_columns), self.line_count)
        term_count = len(self.dense_columns) + density @ is_common
        max_panel_count = int(term_count / _MIN_TERMS_PER_PANEL)
        self.panel_count = max(1, min(round(self.line_count / _LINES_PER_PANEL), max_panel_count))
        # Nanoseconds per float32 value: the exponential, the vector terms and the rare overlaps.
        rare_cost = 0.5 + 0.6 * (density[is_rare] ** 2).sum() if is_rare.any() else 0
        self.cost = 0.4 + TERM_COST_NS * term_count + rare_cost


class PackedRows(NamedTuple):
    """Dense and common columns. `indptr` delimits the common entries by row, then by panel."""

    dense: Array
    indptr: Array
    lines: Array
    values: Array
    norms: Array  # Over the columns whose distances are computed from norms.
    panel_count: int
    line_count: int


class CsrRows(NamedTuple):
    """Entries in CSR format, with the input's column indices."""

    indptr: Array
    indices: Array
    values: Array


@jit
def _compress(block: Array, columns: Array, out: CsrRows) -> None:
    """Collect the nonzeros in `columns`. The loop is branchless, so `out` needs one extra entry."""
    count = 0
    for row in range(len(block)):
        for column in columns:
            value = block[row, np.uint64(column)]
            out.indices[np.uint64(count)], out.values[np.uint64(count)] = column, value
            count += value != 0
        out.indptr[row + 1] = count


@jit
def _partition_entries(
    entries: CsrRows, column_lines: Array, power: int, common: PackedRows, rare: CsrRows
) -> None:
    """Partition sorted `entries`. Each `indptr` receives counts, and `common.norms` covers both."""
    panel_lines = -(-common.line_count // common.panel_count)
    common_count = rare_count = 0
    for row in range(len(common.norms)):
        norm = compensation = 0.0
        panel = 0
        for entry in range(entries.indptr[row], entries.indptr[row + 1]):
            column, value = entries.indices[entry], entries.values[entry]
            line = column_lines[column]
            if line == _DENSE:
                continue
            # Kahan summation keeps the norm's error independent of the number of nonzeros.
            term = abs(np.float64(value)) * (abs(value) if power == 2 else 1.0) - compensation
            total = norm + term
            compensation = (total - norm) - term if total < np.inf else 0.0
            norm = total
            if line == _RARE:
                rare.indices[rare_count], rare.values[rare_count] = column, value
                rare.indptr[row] += 1
                rare_count += 1
            else:
                while line >= (panel + 1) * panel_lines:
                    panel += 1
                common.lines[common_count], common.values[common_count] = line, value
                common.indptr[row * common.panel_count + panel] += 1
                common_count += 1
        common.norms[row] = norm


def _allocate_csr(indptr_size: int, size: int, dtype: np.dtype) -> CsrRows:
    return CsrRows(np.zeros(indptr_size, np.int64), np.empty(size, np.int32), np.empty(size, dtype))


def _pack_block(block: Matrix, layout: Layout, power: int) -> tuple[Array, ...]:
    """Return the array fields of `PackedRows` and `CsrRows`, with counts in place of `indptr`."""
    row_count = block.shape[0]
    dense = np.empty((row_count, 0), block.dtype)
    if len(layout.dense_columns):
        dense = to_dense(block[:, layout.dense_columns])
    if sparse.issparse(block):
        entries = CsrRows(block.indptr.astype(np.int64), block.indices.astype(np.int32), block.data)
    else:
        entries = _allocate_csr(row_count + 1, block.size + 1, block.dtype)
        _compress(np.ascontiguousarray(block), layout.sparse_columns, entries)
    size, norms = entries.indptr[-1], np.empty(row_count)
    counts, lines, values = _allocate_csr(row_count * layout.panel_count, size, block.dtype)
    common = PackedRows(dense, counts, lines, values, norms, layout.panel_count, layout.line_count)
    rare = _allocate_csr(row_count, size, block.dtype)
    _partition_entries(entries, layout.column_lines, power, common, rare)
    common_count, rare_count = counts.sum(), rare.indptr.sum()
    common_fields = dense, counts, lines[:common_count], values[:common_count], norms
    return *common_fields, rare.indptr, rare.indices[:rare_count], rare.values[:rare_count]


def pack_rows(
    X: Matrix, order: Array, layout: Layout, power: int, n_threads: int
) -> tuple[PackedRows, CsrRows]:
    """Pack X[order] in X's dtype. Norms are sums of |value| ** power over the sparse columns."""
    tile_shape = layout.panel_count, layout.line_count
    if not len(layout.sparse_columns) and not sparse.issparse(X):
        empty = _allocate_csr(len(order) * layout.panel_count + 1, 0, X.dtype)
        dense = np.ascontiguousarray(X[order])
        packed = PackedRows(dense, *empty, np.zeros(len(order)), *tile_shape)
        return packed, _allocate_csr(len(order) + 1, 0, X.dtype)

    chunks = split_rows(len(order), X.size / X.shape[0])
    results: list[tuple[Array, ...]] = [()] * len(chunks)

    def pack_chunk(index: int) -> None:
        results[index] = _pack_block(X[order[chunks[index]]], layout, power)

    run_tasks(pack_chunk, range(len(chunks)), n_threads)
    fields = map(np.concatenate, zip(*results, strict=True))
    dense, counts, lines, values, norms, rare_counts, rare_indices, rare_values = fields
    dense = np.ascontiguousarray(dense)
    packed = PackedRows(dense, compute_offsets(counts), lines, values, norms, *tile_shape)
    return packed, CsrRows(compute_offsets(rare_counts), rare_indices, rare_values)
