"""Worst-case bounds on the rounding error of kernel values; docs/internals.md derives them.

They assume IEEE round-to-nearest arithmetic, and hold for any order of summation, with or without
fused multiply-add. Errors are in units of the roundoff u. A sum of per-row terms is bounded by a
product of per-row factors through the Cauchy-Schwarz inequality.
"""

from __future__ import annotations

import math

import numpy as np

from widemargin.backends.common.formulas import EXP2, MANHATTAN, TANH, Formula
from widemargin.backends.protocols import ValueBounds
from widemargin.core.arrays import Array, reduce_segments
from widemargin.runtime import simd
from widemargin.runtime.jit import as_readonly, jit

# Roundings of a measure outside its sum: the inputs, the norms, the slope and the offset.
_EXTRA_ROUNDINGS = 10
# Absolute errors of the outer functions at a given argument. The first covers the truncation of
# the series in `simd.exp2`, its Horner evaluation and its clamped argument.
_EXP2_ERROR = 6.0
_TANH_ERROR = 20.0
# Roundings of weight * K before its sum is in float64: a cast, a product and `simd.total`.
_ACCUMULATION_DEPTH = 5
# Lower limits that make the relative bounds cover float32 underflow.
_MIN_FLOAT32_SIZE = 1e-12
_MIN_FLOAT32_ERROR = 1e-18
_SECOND_ORDER_FACTOR = 1.01
# A supplied kernel's values may exceed sqrt(K[i, i] * K[j, j]) by its own rounding.
_DIAGONAL_FACTOR = 1.001


def compute_value_bounds(
    formula: Formula,
    itemsize: int,
    term_counts: Array | float,
    norms: Array,
    rounded_norms: Array | float,
    accumulation_depth: int = _ACCUMULATION_DEPTH,
    quantization_error: float = 0.0,
) -> ValueBounds:
    """Return the bounds of a built-in kernel that is computed with floats of `itemsize` bytes.

    `term_counts` is the number of nonzero terms in each row's measures. `norms` and `rounded_norms`
    are as in `formulas.magnitudes`. `quantization_error` bounds the Euclidean distance
    between a row and its uint8 representation.
    """
    is_float32 = itemsize == 4
    slope = abs(formula.slope)
    roundoff = 2.0**-24 if is_float32 else 2.0**-53
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        # Norms are summed in float64, so there they add as many roundings as the measure does.
        roundings = (term_counts if is_float32 else 2 * term_counts) + _EXTRA_ROUNDINGS
        roundings = _SECOND_ORDER_FACTOR * roundings / np.maximum(1 - 2 * roundings * roundoff, 0)
        quantization = math.sqrt(slope) * quantization_error / roundoff
        if formula.outer == EXP2:
            radii = slope * rounded_norms
            radii = radii if formula.measure == MANHATTAN else np.sqrt(radii)
            errors = roundings * (1 / math.e + 2 * slope * norms) + 2 * (radii + quantization) + 1
            errors += _EXP2_ERROR + accumulation_depth
            return ValueBounds(np.sqrt(errors), np.full(len(errors), _SECOND_ORDER_FACTOR))

        sizes = slope * norms + abs(formula.offset) + (_MIN_FLOAT32_SIZE if is_float32 else 0.0)
        errors = roundings * sizes
        if quantization:  # q (a + b) is at most sqrt(8 a^2 + q^2 / 8) * sqrt(8 b^2 + q^2 / 8).
            errors += _SECOND_ORDER_FACTOR * (8 * sizes + quantization**2 / 8)
        if formula.outer == TANH:
            errors += _TANH_ERROR + accumulation_depth
            return ValueBounds(np.sqrt(errors), np.full(len(errors), _SECOND_ORDER_FACTOR))

        degree = formula.degree
        sizes = sizes + roundoff * errors
        powers = sizes**degree * (1 + 2 * roundoff) ** (degree + accumulation_depth)
        errors = degree * sizes ** max(degree - 1, 0) * errors
        errors += (degree + accumulation_depth) * powers
        errors += _MIN_FLOAT32_ERROR if is_float32 else 0.0
        return ValueBounds(np.sqrt(errors), np.sqrt(powers))


@jit
def _increase_sizes(block: Array, row_sizes: Array, column_sizes: Array) -> bool:
    """Ensure |block[r, c]| <= row_sizes[r] * column_sizes[c]. Return whether a size changed."""
    is_changed = False
    for r in range(len(block)):
        excess_count = 0
        row_size = row_sizes[r]
        for c in range(block.shape[1]):
            limit = row_size * simd.load_scalar(column_sizes, c)
            excess_count += abs(simd.load_scalar(block, r * block.shape[1] + c)) > limit
        if not excess_count:
            continue
        for c in range(block.shape[1]):
            value = np.float64(abs(block[r, c]))
            if value > row_sizes[r] * column_sizes[c]:
                is_changed = True
                size = 2 * math.sqrt(value)  # Doubled, so that few further increases follow.
                row_sizes[r], column_sizes[c] = max(row_sizes[r], size), max(column_sizes[c], size)
    return is_changed


def compute_diagonal_bounds(diagonal: Array) -> ValueBounds:
    """Return the bounds of a supplied positive semidefinite kernel, whose values count as exact."""
    sizes = _DIAGONAL_FACTOR * np.sqrt(np.abs(diagonal, dtype=np.float64))
    return ValueBounds(sizes, sizes)


def extend_bounds(bounds: ValueBounds, rows: Array, columns: Array, block: Array) -> ValueBounds:
    """Return `bounds` itself if it holds for K[rows, columns] = block, or else larger bounds."""
    row_sizes, column_sizes = bounds.sizes[rows], bounds.sizes[columns]
    if not _increase_sizes(as_readonly(np.ascontiguousarray(block)), row_sizes, column_sizes):
        return bounds
    sizes = bounds.sizes.copy()
    np.maximum.at(sizes, rows, row_sizes)
    np.maximum.at(sizes, columns, column_sizes)
    return ValueBounds(sizes, sizes)


def compute_matrix_bounds(matrix: Array) -> ValueBounds:
    """Return the bounds of a precomputed kernel, which may be indefinite."""
    matrix = matrix.T if matrix.flags.f_contiguous else matrix
    rows = np.arange(len(matrix))
    return extend_bounds(compute_diagonal_bounds(matrix.diagonal()), rows, rows, matrix)


def compute_product_bounds(
    row_bounds: ValueBounds,
    support_bounds: ValueBounds,
    segments: Array,
    coefficients: Array,
    float32_depth: int = 0,
) -> tuple[Array, Array] | None:
    """Return two factors whose outer product bounds the error of float32 expansion products.

    `float32_depth` counts the float32 additions that a term passes through, beyond those that the
    value bounds include. Return None if `coefficients` is outside float32's safe range.
    """
    roundoff = 2.0**-24
    # The float64 additions, here and in the decisions that these are compared with.
    depth = float32_depth + 2 * len(coefficients) * 2.0**-53 / roundoff
    row_factors, support_factors = (
        np.sqrt(bounds.errors**2 + depth * bounds.sizes**2)
        for bounds in (row_bounds, support_bounds)
    )
    weights = np.abs(coefficients)
    if not 1e-12 < (weights * support_bounds.sizes[:, None]).max() < 1e12 or weights.max() > 1e30:
        return None
    terms = (weights + _MIN_FLOAT32_ERROR) * support_factors[:, None]
    return _SECOND_ORDER_FACTOR * roundoff * row_factors, reduce_segments(np.add, terms, segments)
