"""The built-in kernels, each as an outer function of `slope * measure + offset`.

The measure of two rows is their dot product, squared distance or Manhattan distance.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from widemargin.backends.protocols import KernelFunction
from widemargin.core.arrays import Array

# Measures, as plain integers for Numba and Triton. SQUARED expands a squared distance into norms
# and a dot product. DIFFERENCES sums squared differences, which is slower but has no cancellation.
DOT, SQUARED, DIFFERENCES, MANHATTAN = range(4)
# Outer functions.
EXP2, POWER, TANH = range(3)

LOG2_E = math.log2(math.e)
# With SQUARED, cancellation multiplies the rounding error by a row's exponent, |slope| * norm.
SAFE_EXPONENT = 32.0  # Up to this, the loss is harmless.
EXTREME_EXPONENT = 1e4  # Above this, the loss is avoided even at a high cost in speed.
_MAX_FLOAT32_VALUE = 1e12  # Squares and sums of such values stay below float32's limit of 3e38.


class Formula(NamedTuple):
    measure: int
    outer: int
    slope: float
    offset: float
    degree: int


def get_formula(function: KernelFunction) -> Formula:
    gamma, coef0 = float(function.gamma), float(function.coef0)
    return {
        "linear": Formula(DOT, POWER, 1.0, 0.0, 1),
        "poly": Formula(DOT, POWER, gamma, coef0, int(function.degree)),
        "sigmoid": Formula(DOT, TANH, gamma, coef0, 1),
        "rbf": Formula(SQUARED, EXP2, -gamma * LOG2_E, 0.0, 1),
        "laplacian": Formula(MANHATTAN, EXP2, -gamma * LOG2_E, 0.0, 1),
    }[function.name]


def select_distance_measures(exponents: Array) -> dict[int, int]:
    """Choose SQUARED or DIFFERENCES for each float itemsize, given each row's exponent."""
    # float32 may be inaccurate on a few outlier rows, since float64 verifies the result.
    is_inaccurate = exponents.mean() > SAFE_EXPONENT / 4 or exponents.max() > EXTREME_EXPONENT
    return {
        4: DIFFERENCES if is_inaccurate else SQUARED,
        8: DIFFERENCES if exponents.max() > SAFE_EXPONENT else SQUARED,
    }


def is_float32_safe(formula: Formula, *row_magnitudes: Array) -> bool:
    """Return whether float32 avoids overflow and underflow on rows with `row_magnitudes`."""
    if not _MAX_FLOAT32_VALUE**-2 < abs(formula.slope) < _MAX_FLOAT32_VALUE**2:
        return False
    minimum = 1 / _MAX_FLOAT32_VALUE if formula.outer == POWER else 0
    return all(minimum < values.max() ** 2 < _MAX_FLOAT32_VALUE for values in row_magnitudes)


def compute_magnitudes(
    formula: Formula, term_count: float, norms: Array, rounded_norms: Array | float
) -> Array:
    """Return m such that the typical error of K[i, j] is roundoff * m[i] * m[j].

    `term_count` is the number of terms in a measure. `norms` holds each row's measure against zero
    (against itself for DOT), over the columns whose distances are computed from norms.
    `rounded_norms` is the same over the columns whose values were rounded on input.
    """
    growth = 1 + math.sqrt(term_count) / 8
    slope = abs(formula.slope)
    if formula.outer == EXP2:
        radii = slope * rounded_norms
        radii = radii if formula.measure == MANHATTAN else np.sqrt(radii)
        return np.sqrt(growth * (1 + slope * norms) + radii / 4)
    sizes = slope * norms + abs(formula.offset)
    if formula.outer == TANH:
        return np.sqrt(growth * (1 + sizes))
    return np.sqrt(growth * max(formula.degree, 1) * sizes**formula.degree)
