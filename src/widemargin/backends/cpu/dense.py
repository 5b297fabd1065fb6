"""Compiled loops over the rows of a dense matrix, which is read in place.

The loops are memory-bound, so centering each value and converting it to float64 on load is free,
whereas a converted copy would cost several passes. Column vectors are padded like `Dense.center`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from widemargin.core.arrays import Array, round_up
from widemargin.runtime import simd
from widemargin.runtime.jit import jit, jit_inline

_LANES = simd.NARROW_BYTES // 8
_PREFETCH_VALUES = 256


class Dense(NamedTuple):
    """`values` - `center`, where `center` is padded to a multiple of the SIMD vector length.

    Values past the end of a row read as zero, so a center of -1 there gives a column of ones.
    """

    values: Array
    center: Array

    @classmethod
    def create(cls, values: Array, center: Array, has_intercept: bool) -> Dense:
        padded = np.zeros(round_up(len(center) + has_intercept, _LANES))
        padded[: len(center)] = center
        if has_intercept:
            padded[len(center)] = -1.0
        return cls(values, padded)

    def pad_vector(self, vector: Array) -> Array:
        out = np.zeros(len(self.center))
        out[: vector.size] = vector.ravel()
        return out


@simd.intrinsic
def _load_float64(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Load at most `count` values from the flat `index` as a zero-padded float64 SIMD vector."""
    vector = simd.Vector(types.float64, _LANES)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        llvm_type = context.get_value_type(simd.Vector(array.dtype, _LANES))
        data = context.make_array(array)(context, builder, args[0]).data
        index, count = (
            context.cast(builder, args[k], signature.args[k], types.intp) for k in (1, 2)
        )
        address = builder.bitcast(builder.gep(data, [index]), llvm_type.as_pointer())
        with builder.goto_entry_block():
            result = builder.alloca(llvm_type)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(_LANES))) as (full, tail):
            with full:
                builder.store(builder.load(address, align=1), result)
            with tail:
                bits = builder.sub(builder.shl(count.type(1), count), count.type(1))
                flags = ir.VectorType(ir.IntType(1), _LANES)
                mask = builder.bitcast(builder.trunc(bits, ir.IntType(_LANES)), flags)
                operands = [address, ir.IntType(32)(1), mask, llvm_type(None)]
                masked_load = builder.module.declare_intrinsic(
                    f"llvm.masked.load.v{_LANES}f{array.dtype.bitwidth}.p0",
                    fnty=ir.FunctionType(llvm_type, [operand.type for operand in operands]),
                )
                builder.store(builder.call(masked_load, operands), result)
        return builder.fpext(builder.load(result), context.get_value_type(vector))

    return vector(array, index, count), generate


@jit_inline
def _load_centered(matrix: Dense, row: int, k: int) -> Any:
    """Load one SIMD vector of centered values, from column `k` on."""
    width = matrix.values.shape[1]
    values = _load_float64(matrix.values, row * width + k, width - k)
    return values - simd.load(matrix.center, k, values)


@jit_inline
def prefetch_row(matrix: Dense, row: int) -> None:
    simd.prefetch(matrix.values, row * matrix.values.shape[1])


@jit_inline
def _prefetch_ahead(matrix: Dense, row: int, k: int) -> None:
    if not k % (4 * _LANES):
        simd.prefetch(matrix.values, row * matrix.values.shape[1] + k + 2 * _PREFETCH_VALUES)


@jit_inline
def dot_row(matrix: Dense, row: int, vector: Array) -> float:
    total = other = simd.broadcast_narrow(vector, 0.0)
    for k in range(0, len(matrix.center), _LANES):  # The two accumulators alternate.
        _prefetch_ahead(matrix, row, k)
        total, other = (
            other,
            simd.fma(_load_centered(matrix, row, k), simd.load(vector, k, total), total),
        )
    return simd.reduce_sum(total + other)


@jit_inline
def add_row(matrix: Dense, row: int, scale: float, vector: Array) -> None:
    for k in range(0, len(matrix.center), _LANES):
        x = _load_centered(matrix, row, k)
        simd.store(vector, k, simd.fma(x, scale, simd.load(vector, k, x)))


@jit_inline
def compute_squared_norm(matrix: Dense, row: int) -> float:
    total = other = simd.broadcast_narrow(matrix.center, 0.0)
    for k in range(0, len(matrix.center), _LANES):
        _prefetch_ahead(matrix, row, k)
        x = _load_centered(matrix, row, k)
        total, other = other, simd.fma(x, x, total)
    return simd.reduce_sum(total + other)


@jit_inline
def _take_four(values: Array, first: int) -> tuple[Any, Any, Any, Any]:
    """Return four entries, repeating the last at the end. Four rows share each vector load."""
    last = len(values) - 1
    second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    item = simd.load_scalar
    return item(values, first), item(values, second), item(values, third), item(values, fourth)


@jit_inline
def _take_four_scales(scales: Array, first: int) -> tuple[float, float, float, float]:
    a, b, c, d = _take_four(scales, first)
    count = len(scales) - first
    return a, b if count > 1 else 0.0, c if count > 2 else 0.0, d if count > 3 else 0.0


@jit_inline
def _prefetch_next_rows(matrix: Dense, rows: Any, k: int) -> None:
    """Prefetch the following rows, since four short streams defeat the hardware prefetcher."""
    if rows[3] - rows[0] == 3:
        simd.prefetch(
            matrix.values, (rows[3] + 1) * matrix.values.shape[1] + 4 * k + _PREFETCH_VALUES
        )


@jit_inline
def _dot_four_rows(matrix: Dense, rows: Any, vector: Array) -> tuple[float, float, float, float]:
    a = b = c = d = simd.broadcast_narrow(vector, 0.0)
    for k in range(0, len(matrix.center), _LANES):
        _prefetch_next_rows(matrix, rows, k)
        v = simd.load(vector, k, a)
        a = simd.fma(_load_centered(matrix, rows[0], k), v, a)
        b = simd.fma(_load_centered(matrix, rows[1], k), v, b)
        c = simd.fma(_load_centered(matrix, rows[2], k), v, c)
        d = simd.fma(_load_centered(matrix, rows[3], k), v, d)
    return simd.reduce_sum(a), simd.reduce_sum(b), simd.reduce_sum(c), simd.reduce_sum(d)


@jit_inline
def _add_four_rows(matrix: Dense, rows: Any, scales: Any, squared: bool, out: Array) -> None:
    for k in range(0, len(matrix.center), _LANES):
        _prefetch_next_rows(matrix, rows, k)
        a, b = _load_centered(matrix, rows[0], k), _load_centered(matrix, rows[1], k)
        c, d = _load_centered(matrix, rows[2], k), _load_centered(matrix, rows[3], k)
        if squared:
            a, b, c, d = a * a, b * b, c * c, d * d
        total = simd.fma(a, scales[0], b * scales[1]) + simd.fma(c, scales[2], d * scales[3])
        simd.store(out, k, simd.load(out, k, total) + total)


@jit
def multiply_vector(matrix: Dense, rows: Array, vector: Array, out: Array) -> None:
    """Write X[rows] @ vector to `out`, which has three entries of padding."""
    for r in range(0, len(rows), 4):
        out[r], out[r + 1], out[r + 2], out[r + 3] = _dot_four_rows(
            matrix, _take_four(rows, r), vector
        )


@jit
def add_transposed_vector(
    matrix: Dense, rows: Array, scales: Array, squared: bool, out: Array
) -> None:
    for r in range(0, len(rows), 4):
        s = _take_four_scales(scales, r)
        if s[0] or s[1] or s[2] or s[3]:
            _add_four_rows(matrix, _take_four(rows, r), s, squared, out)


@jit
def add_hessian_product(
    matrix: Dense, rows: Array, scales: Array, vector: Array, out: Array
) -> None:
    """Add X.T @ (scales * (X @ vector)) to `out`, reading each row once."""
    for r in range(0, len(rows), 4):
        four = _take_four(rows, r)
        s = _take_four_scales(scales, r)
        a, b, c, d = _dot_four_rows(matrix, four, vector)
        _add_four_rows(matrix, four, (a * s[0], b * s[1], c * s[2], d * s[3]), False, out)


@jit
def copy_scaled_rows(matrix: Dense, rows: Array, weights: Array, out: Array) -> None:
    """Write sqrt(weights) * X[rows] to the flat array `out`, with rows padded like `center`."""
    for r in range(len(rows)):
        scale = math.sqrt(weights[r])
        row = rows[r]
        offset = r * len(matrix.center)
        for k in range(0, len(matrix.center), _LANES):
            simd.store(out, offset + k, _load_centered(matrix, row, k) * scale)


@jit
def find_max_abs(values: Array) -> float:
    """Return the largest absolute value, or NaN if any value is not finite."""
    maximum = nan_flags = _load_float64(values, 0, 0)
    for k in range(0, values.size, _LANES):
        x = _load_float64(values, k, values.size - k)
        maximum = simd.maximum(simd.absolute(x), maximum)
        nan_flags = simd.fma(x, 0.0, nan_flags)
    return simd.reduce_max(maximum) + simd.reduce_sum(nan_flags)
