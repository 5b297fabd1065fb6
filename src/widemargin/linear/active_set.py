"""Minimize a quadratic plus an L1 penalty exactly, by a primal active-set method.

The problem is min over d of g'd + d'Hd / 2 + sum(l1 |w + d|). Each iteration moves towards the
minimum for the current signs, and then removes the coefficient that reached zero or adds the one
with the largest KKT violation (Nocedal and Wright, section 16.5). Unlike coordinate descent, the
iteration count does not depend on H's condition number. The Cholesky factor R of the active
block, R'R = H[active, active], is updated in O(active^2) operations.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from widemargin.core.arrays import Array
from widemargin.runtime.jit import jit, jit_inline

_MIN_PIVOT = 1e-14  # Relative to the diagonal. A smaller squared pivot is rounding error.
_MIN_VIOLATION = 1e-13  # Relative to l1: the finest tolerance that a fit can have.
_MAX_ITERATIONS_PER_COEFFICIENT = 10  # Only cycling from rounding errors reaches this.
_OPERATIONS_PER_BATCH = 2**26  # Between checks of the deadline and of Ctrl-C.


class _State(NamedTuple):
    coef: Array
    gradient: Array  # Of the quadratic, at `coef`.
    signs: Array  # Zero for an inactive coefficient.
    active: Array  # Indices, in the order of the factor's columns.
    factor: Array  # Only the upper triangle is valid.
    work: Array


@jit_inline
def _solve_transposed(factor: Array, count: int, vector: Array) -> None:
    for i in range(count):
        value = vector[i] = vector[i] / factor[i, i]
        for j in range(np.uint64(i + 1), np.uint64(count)):
            vector[j] -= value * factor[i, j]


@jit_inline
def _append_column(matrix: Array, state: _State, count: int) -> None:
    """Extend the factor by the coefficient `state.active[count]`."""
    index, work = state.active[count], state.work
    for i in range(count):
        work[i] = matrix[index, state.active[i]]
    _solve_transposed(state.factor, count, work)
    pivot = matrix[index, index]
    for i in range(count):
        state.factor[i, count] = work[i]
        pivot -= work[i] * work[i]
    state.factor[count, count] = math.sqrt(max(abs(pivot), _MIN_PIVOT * matrix[index, index]))


@jit_inline
def _delete_column(state: _State, count: int, position: int) -> None:
    """Remove a column of the factor, and make it triangular again by Givens rotations."""
    factor = state.factor
    for i in range(count):
        for j in range(max(position, i - 1), count - 1):
            factor[i, j] = factor[i, j + 1]
    for i in range(position, count - 1):
        state.active[i] = state.active[i + 1]
        norm = math.sqrt(factor[i, i] ** 2 + factor[i + 1, i] ** 2)
        cosine, sine = factor[i, i] / norm, factor[i + 1, i] / norm
        for j in range(np.uint64(i), np.uint64(count - 1)):
            upper, lower = factor[i, j], factor[i + 1, j]
            factor[i, j] = cosine * upper + sine * lower
            factor[i + 1, j] = cosine * lower - sine * upper


@jit_inline
def _compute_step(l1: Array, state: _State, count: int) -> None:
    """Write to `state.work` the step to the minimum for the current signs."""
    step = state.work
    for i in range(count):
        index = state.active[i]
        step[i] = -state.gradient[index] - l1[index] * state.signs[index]
    _solve_transposed(state.factor, count, step)
    for i in range(count - 1, -1, -1):
        value = step[i]
        for j in range(np.uint64(i + 1), np.uint64(count)):
            value -= state.factor[i, j] * step[j]
        step[i] = value / state.factor[i, i]


@jit
def _iterate(
    matrix: Array, l1: Array, state: _State, factored_count: int, count: int, iteration_count: int
) -> int:
    """Return the number of active coefficients, or -1 at the optimum."""
    coef, gradient, signs, active, _, step = state
    for position in range(factored_count, count):
        _append_column(matrix, state, position)
    for _ in range(iteration_count):
        _compute_step(l1, state, count)
        length, blocking = 1.0, -1
        for i in range(count):
            index = active[i]
            if l1[index] > 0 and signs[index] * (coef[index] + length * step[i]) < 0:
                length, blocking = -coef[index] / step[i], i
        if length == 0 and blocking == count - 1:
            return -1  # The violation of the last added coefficient was rounding error.
        for i in range(count):
            index, change = active[i], length * step[i]
            coef[index] += change
            for j in range(len(coef)):
                gradient[j] += change * matrix[index, j]
        if blocking >= 0:
            coef[active[blocking]] = signs[active[blocking]] = 0.0
            _delete_column(state, count, blocking)
            count -= 1
            continue
        entering, max_violation = -1, 0.0
        for j in range(len(coef)):
            violation = abs(gradient[j]) - l1[j] * (1 + _MIN_VIOLATION)
            if signs[j] == 0 and violation > max_violation:
                entering, max_violation = j, violation
        if entering < 0:
            return -1
        active[count], signs[entering] = entering, -1.0 if gradient[entering] > 0 else 1.0
        _append_column(matrix, state, count)
        count += 1
    return count


def solve_active_set(
    matrix: Array, l1: Array, coef: Array, gradient: Array, must_stop: Callable[[], bool]
) -> None:
    """Move `coef` to the minimum, and update `gradient`. `matrix` has a positive diagonal."""
    size = len(coef)
    signs = np.where(l1 == 0, 1.0, np.sign(coef))
    active, count = np.argsort(signs == 0, kind="stable"), int(np.count_nonzero(signs))
    state = _State(coef, gradient, signs, active, np.zeros((size, size)), np.empty(size))
    factor, has_failed = lapack.dpotrf(matrix[np.ix_(active[:count], active[:count])])
    state.factor[:count, :count] = factor
    factored_count = 0 if has_failed else count
    batch_size = min(max(_OPERATIONS_PER_BATCH // size**2, 1), size)
    for _ in range(_MAX_ITERATIONS_PER_COEFFICIENT * size // batch_size):
        factored_count = count = _iterate(matrix, l1, state, factored_count, count, batch_size)
        if count < 0 or must_stop():
            break
