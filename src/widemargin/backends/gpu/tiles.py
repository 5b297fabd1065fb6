"""Triton kernels that compute tiles of a kernel matrix, and store or sum them.

A tile has a row for each source and a column for each target. Sources are few and scattered, so
they are read from a row-major matrix. Targets are mostly consecutive, so they are read from a
column-major one, except in the split float16 format (see `split_float16`), where both are
row-major. `formulas` names the measures and the outer functions.

Each problem has a list of sources and one of targets: see `lists.DeviceLists`.

Triton passes a float argument as float32, so the float64 tensor `parameters` contains the slope,
offset and degree, and the inverse of the float16 scale. Kernels are not specialized on sizes,
which keeps the number of compiled variants fixed.
"""

from __future__ import annotations

import triton
import triton.language as tl

from widemargin.backends.common import formulas
from widemargin.backends.gpu import split_float16

STORED = -1  # The value of MEASURE for reading a stored matrix.

_STORED = tl.constexpr(STORED)
_SQUARED = tl.constexpr(formulas.SQUARED)
_DIFFERENCES = tl.constexpr(formulas.DIFFERENCES)
_MANHATTAN = tl.constexpr(formulas.MANHATTAN)
_EXP2 = tl.constexpr(formulas.EXP2)
_TANH = tl.constexpr(formulas.TANH)
_DOT_DEPTH = tl.constexpr(16)  # Columns per `tl.dot`. Rows are padded to a multiple of it.


@triton.jit
def _apply_outer_function(
    measures: tl.tensor, parameters: tl.tensor, OUTER: tl.constexpr
) -> tl.tensor:
    slope = tl.load(parameters).to(measures.dtype)
    offset = tl.load(parameters + 1).to(measures.dtype)
    if OUTER == _EXP2:
        values = tl.exp2(tl.maximum(measures, 0.0) * slope)  # Clamp negative rounding errors.
    elif OUTER == _TANH:
        argument = measures * slope + offset
        decay = tl.exp(-2.0 * tl.abs(argument))
        magnitude = (1.0 - decay) / (1.0 + decay)
        values = tl.where(argument > 0, magnitude, -magnitude)
    else:
        base = measures * slope + offset
        degree = tl.load(parameters + 2).to(tl.int64)
        values = tl.full(measures.shape, 1.0, measures.dtype)
        while degree > 0:
            values = tl.where(degree % 2 == 1, values * base, values)
            base = base * base
            degree = degree // 2
    return values


@triton.jit
def _load_columns(targets: tl.tensor, column_ids: tl.tensor, column_count: tl.tensor) -> tl.tensor:
    """Load target indices, with a hint that makes Triton map a warp along the tile's rows.

    Otherwise it maps a warp along a column, where no two values share a cache line. The hint
    claims no alignment, so each value is still loaded from its row address.
    """
    return tl.max_contiguous(tl.load(targets + tl.minimum(column_ids, column_count - 1)), 2)


@triton.jit
def _compute_tile(
    rows: tl.tensor,
    columns: tl.tensor,
    source_data: tl.tensor,
    target_data: tl.tensor,
    source_norms: tl.tensor,
    target_norms: tl.tensor,
    parameters: tl.tensor,
    depth: tl.tensor,
    stride: tl.tensor,
    MEASURE: tl.constexpr,
    OUTER: tl.constexpr,
) -> tl.tensor:
    """Return K[rows, columns]. The indices are int64, so that no offset overflows."""
    if MEASURE == _STORED:
        values = tl.load(source_data + rows[:, None] * stride + columns[None, :])
    else:
        dtype: tl.constexpr = source_norms.dtype.element_ty
        if source_data.dtype.element_ty == tl.float16:
            measures = split_float16.multiply_rows(source_data, rows, target_data, columns, depth)
            measures *= tl.load(parameters + 3).to(dtype)
        else:
            measures = tl.full((rows.shape[0], columns.shape[0]), 0.0, dtype)
            left, right = source_data + rows[:, None] * depth, target_data + columns[None, :]
            if MEASURE < _DIFFERENCES:
                depth_offsets = tl.arange(0, _DOT_DEPTH)
                left_pointers, right_pointers = (
                    left + depth_offsets[None, :],
                    right + depth_offsets[:, None].to(tl.int64) * stride,
                )
                for _ in range(0, depth, _DOT_DEPTH):
                    measures = tl.dot(
                        tl.load(left_pointers),
                        tl.load(right_pointers),
                        measures,
                        "ieee",
                        out_dtype=dtype,
                    )
                    left_pointers += _DOT_DEPTH
                    right_pointers += stride.to(tl.int64) * _DOT_DEPTH
            else:
                for _ in range(depth):
                    difference = tl.load(left) - tl.load(right)
                    measures += (
                        tl.abs(difference) if MEASURE == _MANHATTAN else difference * difference
                    )
                    left += 1
                    right += stride
        if MEASURE == _SQUARED:
            norms = tl.load(source_norms + rows)[:, None]
            measures = norms + tl.load(target_norms + columns)[None, :] - 2.0 * measures
        values = _apply_outer_function(measures, parameters, OUTER)
    return values


# These may be slices of a tensor, with any alignment.
_UNALIGNED_LISTS = ["source_starts", "source_counts", "target_starts", "target_counts"]


@triton.jit(
    do_not_specialize=["tile_row_count", "tile_column_count", "is_symmetric"],
    do_not_specialize_on_alignment=[*_UNALIGNED_LISTS, "block_starts", "block_widths"],
)
def fill_blocks(
    sources: tl.tensor,
    source_starts: tl.tensor,
    source_counts: tl.tensor,
    targets: tl.tensor,
    target_starts: tl.tensor,
    target_counts: tl.tensor,
    out: tl.tensor,
    block_starts: tl.tensor,
    block_widths: tl.tensor,
    tile_row_count: tl.tensor,
    tile_column_count: tl.tensor,
    is_symmetric: tl.tensor,
    source_data: tl.tensor,
    target_data: tl.tensor,
    source_norms: tl.tensor,
    target_norms: tl.tensor,
    parameters: tl.tensor,
    depth: tl.tensor,
    stride: tl.tensor,
    MEASURE: tl.constexpr,
    OUTER: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write one tile of one problem's block. A symmetric block's lower triangle is mirrored."""
    program = tl.program_id(0)
    problem = program // (tile_row_count * tile_column_count)
    top, left = (
        program % tile_row_count * HEIGHT,
        program // tile_row_count % tile_column_count * WIDTH,
    )
    row_count = tl.load(source_counts + problem).to(tl.int32)
    column_count = tl.load(target_counts + problem).to(tl.int32)
    if (top < row_count) & (left < column_count) & ((is_symmetric == 0) | (left < top + HEIGHT)):
        row_ids, column_ids = top + tl.arange(0, HEIGHT), left + tl.arange(0, WIDTH)
        # Indices are clamped to the last entry of each list, so the loads need no mask.
        rows = tl.load(
            sources + tl.load(source_starts + problem) + tl.minimum(row_ids, row_count - 1)
        )
        columns = _load_columns(
            targets + tl.load(target_starts + problem), column_ids, column_count
        )
        values = _compute_tile(
            rows, columns, source_data, target_data, source_norms, target_norms, parameters,
            depth, stride, MEASURE, OUTER,
        )  # fmt: skip
        block, width = out + tl.load(block_starts + problem), tl.load(block_widths + problem)
        r, c = row_ids[:, None], column_ids[None, :]
        ends = tl.where(r < row_count, tl.where(is_symmetric != 0, r + 1, column_count), 0)
        tl.store(block + r * width + c, values, c < ends)
        if is_symmetric != 0:
            tl.store(block + c * width + r, values, c < ends - 1)


@triton.jit(
    do_not_specialize=["split_count", "tile_column_count", "target_count"],
    do_not_specialize_on_alignment=_UNALIGNED_LISTS,
)
def accumulate_products(
    sources: tl.tensor,
    source_starts: tl.tensor,
    source_counts: tl.tensor,
    targets: tl.tensor,
    target_starts: tl.tensor,
    target_counts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    split_count: tl.tensor,
    tile_column_count: tl.tensor,
    target_count: tl.tensor,
    source_data: tl.tensor,
    target_data: tl.tensor,
    source_norms: tl.tensor,
    target_norms: tl.tensor,
    parameters: tl.tensor,
    depth: tl.tensor,
    stride: tl.tensor,
    MEASURE: tl.constexpr,
    OUTER: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Set out[split, target] to the float64 sum of value * weight over one split of the sources.

    Each split has its row output row, because atomic sums would not be reproducible.
    """
    program = tl.program_id(0)
    problem = program // (split_count * tile_column_count)
    split, left = program % split_count, program // split_count % tile_column_count * WIDTH
    first_source, first_target = tl.load(source_starts + problem), tl.load(target_starts + problem)
    row_count = tl.load(source_counts + problem).to(tl.int32)
    column_count = tl.load(target_counts + problem).to(tl.int32)
    if left < column_count:
        column_ids = left + tl.arange(0, WIDTH)
        columns = _load_columns(targets + first_target, column_ids, column_count)
        # Reducing over the rows needs shared memory, so it is done once, after the loop.
        totals = tl.full((HEIGHT, WIDTH), 0.0, tl.float64)
        top = split * HEIGHT
        while top < row_count:
            row_ids = top + tl.arange(0, HEIGHT)
            rows = tl.load(sources + first_source + tl.minimum(row_ids, row_count - 1))
            weight = tl.load(
                weights + first_source + row_ids[:, None], row_ids[:, None] < row_count, 0.0
            )
            values = _compute_tile(
                rows, columns, source_data, target_data, source_norms, target_norms, parameters,
                depth, stride, MEASURE, OUTER,
            )  # fmt: skip
            totals += values.to(tl.float64) * weight
            top += split_count * HEIGHT
        out += split.to(tl.int64) * target_count + first_target
        tl.store(out + column_ids, tl.sum(totals, 0), column_ids < column_count)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["rows"])
def scatter_panel(
    rows: tl.tensor,
    indptr: tl.tensor,
    features: tl.tensor,
    entries: tl.tensor,
    panel: tl.tensor,
    width: tl.tensor,
) -> None:
    """Write CSR row `rows[p]` into column p of a zeroed dense panel."""
    row = tl.load(rows + tl.program_id(0))
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    while start < stop:
        indices = start + tl.arange(0, 128)
        mask = indices < stop
        offsets = tl.load(features + indices, mask, 0).to(tl.int64) * width + tl.program_id(0)
        tl.store(panel + offsets, tl.load(entries + indices, mask), mask)
        start += 128


@triton.jit(
    do_not_specialize=["row_count", "column_count", "dense_count"],
    do_not_specialize_on_alignment=["rows"],
)
def compute_sparse_block(
    rows: tl.tensor,
    indptr: tl.tensor,
    features: tl.tensor,
    entries: tl.tensor,
    dense_values: tl.tensor,
    row_norms: tl.tensor,
    panel: tl.tensor,
    column_norms: tl.tensor,
    parameters: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    dense_count: tl.tensor,
    MEASURE: tl.constexpr,
    OUTER: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write the float64 kernel values between CSR `rows` and the columns of a dense panel.

    The panel's first `dense_count` rows are the features that the CSR matrix and the norms
    omit. `column_count` is a multiple of WIDTH. Adjacent programs read the same panel columns.
    """
    program, tile_row_count = tl.program_id(0), (row_count + HEIGHT - 1) // HEIGHT
    row_ids = (program % tile_row_count * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    column_ids = (program // tile_row_count * WIDTH + tl.arange(0, WIDTH))[None, :]
    row = tl.load(rows + tl.minimum(row_ids, row_count - 1))
    first = tl.load(indptr + row)
    count = (tl.load(indptr + row + 1) - first).to(tl.int32)
    panel_columns, stride = panel + column_ids, column_count.to(tl.int64)
    measures = tl.full((HEIGHT, WIDTH), 0.0, tl.float64)
    k, max_count = dense_count * 0, tl.max(count)
    while k < max_count:
        entry = tl.load(entries + first + k, k < count, 0.0)
        feature = tl.load(features + first + k, k < count, 0)
        panel_value = tl.load(panel_columns + (dense_count + feature) * stride, k < count, 0.0)
        measures += (
            tl.abs(entry - panel_value) - tl.abs(panel_value)
            if MEASURE == _MANHATTAN
            else entry * panel_value
        )
        k += 1
    if MEASURE == _MANHATTAN:
        measures += tl.load(column_norms + column_ids)
    if MEASURE == _SQUARED:
        measures = tl.load(row_norms + row) + tl.load(column_norms + column_ids) - 2.0 * measures
    k = dense_count * 0
    while k < dense_count:
        difference = tl.load(dense_values + row * dense_count + k) - tl.load(
            panel_columns + k * stride
        )
        measures += tl.abs(difference) if MEASURE == _MANHATTAN else difference * difference
        k += 1
    tl.store(
        out + row_ids * stride + column_ids,
        _apply_outer_function(measures, parameters, OUTER),
        row_ids < row_count,
    )
