"""Sequential minimal optimization (SMO) on working sets.

Each step increases a variable i and decreases a variable j of the same group by the same amount.
The selection is second order (Fan, Chen and Lin, JMLR 2005): i has the steepest descent, and j
gives the largest decrease of the objective with i. The epsilon term gives a variable different
subgradients upward and downward, and stops a step at zero. A bound is encoded as an infinite
subgradient, so the scans have no branches. They run in the kernel's precision, and beta is float64.

Until a variable reaches a bound, each direction is made conjugate to the previous one, as in
conjugate gradients. Where C is large, this halves the number of steps.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from widemargin.backends.cpu.stored import StoredRows, prepare_stored_rows, read_row
from widemargin.backends.cpu.tiles import ComputedRows, compute_row, prepare_computed_rows
from widemargin.backends.protocols import Problems
from widemargin.core.arrays import Array
from widemargin.runtime import simd
from widemargin.runtime.jit import jit, jit_inline
from widemargin.runtime.memory import Scratch

type RowSource = ComputedRows | StoredRows

# The rows of `Workspace.work`. _PRODUCT is K @ direction. From _OFFSETS on, each of up to two
# groups has a row of upward and a row of downward subgradient offsets.
_GRADIENT, _PRODUCT, _DIAGONAL, _SIGNS, _OFFSETS = range(5)
_WORK_ROW_COUNT = _OFFSETS + 4
# Limits on the nonzeros of a direction. Each is scalar work, so a smaller set allows fewer.
_MIN_NONZERO_LIMIT = 6
_MAX_NONZERO_LIMIT = 32
_VARIABLES_PER_NONZERO = 128
# If conjugation leaves less of a pair's curvature, the rest is mostly rounding error: restart.
_MIN_CURVATURE_FRACTION = 0.02
_SNAP_FRACTION = 1 - 1e-14  # A step that covers this much of the distance to a bound lands on it.


class State(NamedTuple):
    """The first four arrays have one entry per variable, and the others one per problem.

    `gradient` is updated only where `needs_gradient`, or where a problem is left unfinished. Each
    call recomputes it from the initial point, so that its error depends only on the net change.
    """

    beta: Array
    gradient: Array
    initial_beta: Array
    initial_gradient: Array
    tolerance: Array
    needs_gradient: Array
    step_limits: Array  # For the next call.
    step_counts: Array
    is_unfinished: Array


class Workspace(NamedTuple):
    work: Array
    row_starts: Array  # The offset of each variable's kernel row, or -1 if it is not loaded.
    direction_indices: Array  # The current direction, as a sparse vector.
    direction_values: Array
    lane_indices: Array
    roundoff: float


def create_workspace(scratch: Scratch, width: int, dtype: np.dtype) -> Workspace:
    return Workspace(
        scratch.get("work", _WORK_ROW_COUNT * width, dtype),
        scratch.get("row_starts", width, np.int64),
        scratch.get("direction_indices", _MAX_NONZERO_LIMIT + 2, np.int64),
        scratch.get("direction_values", _MAX_NONZERO_LIMIT + 2, np.float64),
        np.arange(simd.PADDING, dtype=dtype),
        2.0**-24 if dtype == np.float32 else 2.0**-53,
    )


@jit_inline
def get_subgradient_offsets(
    beta: float, lower: float, upper: float, epsilon: float
) -> tuple[float, float]:
    """Return what to add to the gradient to get the right and left derivatives at `beta`."""
    above = (epsilon if beta >= 0 else -epsilon) if beta < upper else np.inf
    below = (epsilon if beta > 0 else -epsilon) if beta > lower else -np.inf
    return above, below


@jit_inline
def _set_offsets(problems: Problems, p: int, k: int, beta: Array, work: Array, width: int) -> None:
    v, epsilon = problems.offsets[p] + k, problems.epsilon[p]
    above, below = get_subgradient_offsets(beta[v], problems.lower[v], problems.upper[v], epsilon)
    index = (_OFFSETS + 2 * problems.groups[v]) * width + k
    shift = work[_SIGNS * width + k] * epsilon  # The _GRADIENT row already includes this.
    work[index], work[index + width] = above - shift, below - shift


@jit_inline
def _reduce_argmax(scores: Any, indices: Any) -> tuple[float, int]:
    best = simd.reduce_max(scores)
    return best, int(simd.reduce_max(simd.select_greater(best, scores, 0.0, indices)))


@jit_inline
def _update_and_select_first(
    space: Workspace,
    width: int,
    up: int,
    grams: Array,
    row_i: int,
    row_j: int,
    momentum: float,
    step: float,
) -> tuple[float, int]:
    """Apply the previous step to the gradient. Return the steepest descent and its variable."""
    work = space.work
    zero = simd.broadcast_narrow(grams, 0.0)
    best, argmax = zero - np.inf, zero
    indices = simd.load(space.lane_indices, 0, zero)
    for k in range(0, width, simd.count_lanes(zero)):
        difference = simd.load(grams, row_i + k, zero) - simd.load(grams, row_j + k, zero)
        product = simd.fma(simd.load(work, _PRODUCT * width + k, zero), momentum, difference)
        simd.store(work, _PRODUCT * width + k, product)
        gradient = simd.fma(product, step, simd.load(work, _GRADIENT + k, zero))
        simd.store(work, _GRADIENT + k, gradient)
        descent = zero - gradient - simd.load(work, up + k, zero)
        argmax = simd.select_greater(descent, best, indices, argmax)
        best = simd.maximum(descent, best)
        indices = indices + simd.count_lanes(zero)
    return _reduce_argmax(best, argmax)


@jit_inline
def _select_second(
    space: Workspace,
    width: int,
    down: int,
    grams: Array,
    row_i: int,
    descent: float,
    diagonal_i: float,
    min_curvature: float,
    product_i: float,
    inverse_curvature: float,
) -> tuple[float, int]:
    """Return the maximal KKT violation against variable i, and the best variable j to decrease.

    A pair's curvature excludes its component along the previous direction, which the step cancels.
    """
    work = space.work
    zero = best = argmax = max_violation = simd.broadcast_narrow(grams, 0.0)
    indices = simd.load(space.lane_indices, 0, zero)
    for k in range(0, width, simd.count_lanes(zero)):
        derivative = simd.load(work, _GRADIENT + k, zero) + simd.load(work, down + k, zero)
        violation = simd.maximum(derivative + descent, zero)
        diagonals = simd.load(work, _DIAGONAL * width + k, zero) + diagonal_i
        curvature = simd.fma(simd.load(grams, row_i + k, zero), -2.0, diagonals)
        overlap = simd.load(work, _PRODUCT * width + k, zero) - product_i
        conjugated = simd.fma(overlap * overlap, -inverse_curvature, curvature)
        curvature = simd.maximum(conjugated, curvature * _MIN_CURVATURE_FRACTION)
        gain = violation * violation / simd.maximum(curvature, min_curvature)
        argmax = simd.select_greater(gain, best, indices, argmax)
        best = simd.maximum(gain, best)
        max_violation = simd.maximum(violation, max_violation)
        indices = indices + simd.count_lanes(zero)
    gain, j = _reduce_argmax(best, argmax)
    return (simd.reduce_max(max_violation) if gain > 0 else 0.0), j


@jit_inline
def _add_to_direction(space: Workspace, nonzero_count: int, k: int, value: float) -> int:
    """Add `value` to entry `k` of the direction, and return the new `nonzero_count`."""
    for entry in range(nonzero_count):
        if space.direction_indices[entry] == k:
            space.direction_values[entry] += value
            return nonzero_count
    space.direction_indices[nonzero_count] = k
    space.direction_values[nonzero_count] = value
    return nonzero_count + 1


@jit_inline
def _get_limit(problems: Problems, p: int, v: int, beta: float, direction: float) -> float:
    """Return the bound, or the kink at zero, that variable `v` reaches first along `direction`."""
    if problems.epsilon[p] > 0 and beta * direction < 0:
        return 0.0
    return problems.upper[v] if direction > 0 else problems.lower[v]


@jit_inline
def _take_step(
    problems: Problems, p: int, space: Workspace, nonzero_count: int, beta: Array, step: float
) -> tuple[float, bool]:
    """Move `beta` by up to `step`. Return the clipped step, and whether it reached a limit."""
    start = problems.offsets[p]
    is_clipped = False
    for entry in range(nonzero_count):
        v, value = np.uint64(start + space.direction_indices[entry]), space.direction_values[entry]
        distance = abs(_get_limit(problems, p, v, beta[v], value) - beta[v])
        step = distance / abs(value) if distance < step * abs(value) else step
    for entry in range(nonzero_count):
        v, value = np.uint64(start + space.direction_indices[entry]), space.direction_values[entry]
        limit = _get_limit(problems, p, v, beta[v], value)
        if value and step * abs(value) >= abs(limit - beta[v]) * _SNAP_FRACTION:
            beta[v] = limit
            is_clipped = True
        else:
            beta[v] += step * value
    return step, is_clipped


@jit_inline
def _load_row(
    computed: ComputedRows | None,
    stored: StoredRows | None,
    row: int,
    k: int,
    size: int,
    out: Array,
    offset: int,
) -> None:
    if computed is not None:
        compute_row(computed, row, size, out, offset)
    if stored is not None:
        read_row(stored, k, size, out, offset)


@jit
def optimize(
    problems: Problems,
    first: int,
    last: int,
    state: State,
    grams: Array,
    gram_starts: Array,
    computed: ComputedRows | None,
    stored: StoredRows | None,
    space: Workspace,
) -> None:
    """Run SMO on the unfinished problems in range(first, last).

    If `computed` and `stored` are None, `grams` holds the padded Gram blocks. Otherwise it is a
    buffer for the rows that are loaded from that source on demand, and beta must be at its initial
    value. A problem stays unfinished if it fills that buffer or reaches its step limit.
    """
    beta, work, row_starts = state.beta, space.work, space.row_starts
    for p in range(first, last):
        start, size = problems.offsets[p], problems.offsets[p + 1] - problems.offsets[p]
        if not state.is_unfinished[p]:
            continue
        width = -(-size // simd.PADDING) * simd.PADDING
        diagonal = _DIAGONAL * width
        for k in range(width):
            work[_GRADIENT + k] = work[_PRODUCT * width + k] = work[diagonal + k] = 0.0
            for group in range(problems.n_groups):
                work[(_OFFSETS + 2 * group) * width + k] = np.inf
                work[(_OFFSETS + 2 * group + 1) * width + k] = -np.inf
        for k in range(size):
            # Including epsilon with its likelier sign keeps the relevant derivatives near zero.
            sign = work[_SIGNS * width + k] = 1.0 if state.gradient[start + k] < 0 else -1.0
            work[_GRADIENT + k] = state.gradient[start + k] + sign * problems.epsilon[p]
            _set_offsets(problems, p, k, beta, work, width)
            row_starts[k] = -1
            if computed is None and stored is None:
                row_starts[k] = gram_starts[p] + k * width
                work[diagonal + k] = grams[row_starts[k] + k]
        if computed is not None:
            prepare_computed_rows(computed, problems.rows, start, start + size, work, diagonal)
        if stored is not None:
            prepare_stored_rows(stored, problems.rows, start, start + size, work, diagonal)

        row_i = row_j = used = step_count = converged_groups = group = nonzero_count = 0
        step = momentum = inverse_curvature = 0.0  # Of the previous direction.
        max_nonzeros = min(width // _VARIABLES_PER_NONZERO + _MIN_NONZERO_LIMIT, _MAX_NONZERO_LIMIT)
        while converged_groups < problems.n_groups:
            up = (_OFFSETS + 2 * group) * width
            descent, i = _update_and_select_first(
                space, width, up, grams, row_i, row_j, momentum, step
            )
            step, momentum = 0.0, 1.0
            group = (group + 1) % problems.n_groups
            if (computed is not None or stored is not None) and used + 2 * width > len(grams):
                break
            if row_starts[i] < 0:
                _load_row(computed, stored, problems.rows[start + i], i, size, grams, used)
                row_starts[i], used = used, used + width
            row_i = row_j = row_starts[i]
            diagonal_i, product_i = grams[row_i + i], work[_PRODUCT * width + i]
            min_curvature = abs(diagonal_i) * space.roundoff + 1e-30  # Its own rounding error.
            pair_terms = descent, diagonal_i, min_curvature, product_i, inverse_curvature
            max_violation, j = _select_second(space, width, up + width, grams, row_i, *pair_terms)
            if max_violation <= state.tolerance[p]:
                converged_groups += 1
                continue
            if step_count >= state.step_limits[p]:
                break
            if row_starts[j] < 0:
                _load_row(computed, stored, problems.rows[start + j], j, size, grams, used)
                row_starts[j], used = used, used + width
            row_j = row_starts[j]

            violation = np.float64(work[_GRADIENT + j]) + work[up + width + j] + descent
            curvature = np.float64(diagonal_i) + grams[row_j + j] - 2.0 * grams[row_i + j]
            overlap = np.float64(product_i) - work[_PRODUCT * width + j]
            conjugated = curvature - overlap**2 * inverse_curvature
            threshold = _MIN_CURVATURE_FRACTION * abs(curvature) + min_curvature
            if conjugated > threshold and nonzero_count:
                momentum, curvature = -overlap * inverse_curvature, conjugated
            else:
                momentum, nonzero_count = 0.0, 0
                curvature = curvature if curvature > min_curvature else min_curvature
            for entry in range(nonzero_count):
                space.direction_values[entry] *= momentum
            nonzero_count = _add_to_direction(space, nonzero_count, i, 1.0)
            nonzero_count = _add_to_direction(space, nonzero_count, j, -1.0)
            step = violation / curvature
            step, is_clipped = _take_step(problems, p, space, nonzero_count, beta, step)
            for entry in range(0 if is_clipped else nonzero_count - 2, nonzero_count):
                _set_offsets(problems, p, space.direction_indices[entry], beta, work, width)
            inverse_curvature = 1 / curvature
            if is_clipped or nonzero_count >= max_nonzeros or curvature <= min_curvature:
                inverse_curvature, nonzero_count = 0.0, 0
            step_count += 1
            converged_groups = 0

        state.step_counts[p] += step_count
        state.is_unfinished[p] = converged_groups < problems.n_groups
        if not (state.needs_gradient[p] or state.is_unfinished[p]):
            continue
        for k in range(start, start + size):
            state.gradient[k] = state.initial_gradient[k]
        for k in range(size):
            change, row_i = beta[start + k] - state.initial_beta[start + k], row_starts[k]
            if change:
                for t in range(size):
                    state.gradient[np.uint64(start + t)] += change * simd.load_scalar(
                        grams, row_i + t
                    )
