"""Conjugate SMO with second-order pair selection, in Triton: one program per working set.

The gradient, the diagonal and `k_direction` (K times the search direction) stay in registers,
in the kernel matrix's precision. The gradient is normalized by its largest entry, so that float32
cannot overflow. The direction is sparse: `support` contains its indices, one per lane of a warp.

Beta is float64 and stays in global memory, as do the `codes`. A variable's one-sided derivative is
gradient + code * epsilon, where the code is 0 or +-2, or infinite at a bound or in another group.
"""

from __future__ import annotations

import triton
import triton.language as tl

from widemargin.backends.gpu import report

INFINITY = tl.constexpr(float("inf"))
_MAX_SUPPORT_SIZE = tl.constexpr(32)
# If conjugation leaves less of a pair's curvature than this fraction, it is mostly rounding error.
_MIN_CURVATURE_FRACTION = tl.constexpr(0.02)
# A step that covers this fraction of the distance to a bound ends exactly on the bound.
_SNAP_FRACTION = tl.constexpr(1 - 1e-14)
_SETUP_BLOCK_SIZE = tl.constexpr(512)  # Whole float64 vectors would not fit in the registers.
_TINY = tl.constexpr(1e-30)


@triton.jit
def compute_derivative_offsets(
    beta: tl.tensor, lower: tl.tensor, upper: tl.tensor, epsilon: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the terms to add to the gradient for the right and left derivatives at `beta`."""
    right = tl.where(beta < upper, tl.where(beta >= 0, epsilon, -epsilon), INFINITY)
    left = tl.where(beta > lower, tl.where(beta > 0, epsilon, -epsilon), -INFINITY)
    return right, left


@triton.jit
def _predict_sign(gradient: tl.tensor) -> tl.tensor:
    """Predict the sign of beta. Adding its epsilon term first keeps small derivatives accurate."""
    return tl.where(gradient < 0, 1.0, -1.0)


@triton.jit
def _store_codes(
    codes: tl.tensor,
    mask: tl.tensor,
    beta: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    sign: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    right, left = compute_derivative_offsets(beta, lower, upper, 1.0)
    tl.store(codes, (right - sign).to(tl.float16), mask)
    tl.store(codes + SIZE, (left - sign).to(tl.float16), mask)


@triton.jit
def _get_entry(values: tl.tensor, is_selected: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_selected, values, 0.0), 0)


@triton.jit
def _add_to_support(
    support: tl.tensor, length: tl.tensor, index: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Append `index` if it is absent. Return `support`, its length and the mask of that lane."""
    lanes = tl.arange(0, _MAX_SUPPORT_SIZE)
    lane = tl.min(tl.where(support == index, tl.minimum(lanes, length), length), 0)
    return tl.where(lanes == lane, index, support), tl.maximum(length, lane + 1), lanes == lane


@triton.jit(do_not_specialize=["first_problem"])
def solve_working_sets(
    first_problem: tl.tensor,
    grams: tl.tensor,
    block_starts: tl.tensor,
    block_widths: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    step_limits: tl.tensor,
    tolerances: tl.tensor,
    epsilons: tl.tensor,
    beta: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    start_gradient: tl.tensor,
    groups: tl.tensor,
    codes: tl.tensor,
    reports: tl.tensor,
    ROUNDOFF: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Update `beta` until the violation is within the tolerance, and report the step count.

    A block's start and width in `grams` are multiples of 16, and its padding is finite. `codes`
    is scratch space of 2 * GROUP_COUNT * SIZE float16 values for each program.
    """
    dtype: tl.constexpr = grams.dtype.element_ty
    bits: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int64
    problem = first_problem + tl.program_id(0)
    step_limit = tl.load(step_limits + problem)
    size = tl.where(step_limit > 0, tl.load(counts + problem), 0).to(tl.int32)
    grams += tl.multiple_of(tl.load(block_starts + problem), 16)
    width = tl.multiple_of(tl.load(block_widths + problem).to(tl.int32), 16)
    start = tl.load(starts + problem)
    beta, lower, upper = beta + start, lower + start, upper + start
    start_gradient, groups = start_gradient + start, groups + start
    codes += tl.program_id(0).to(tl.int64) * (2 * GROUP_COUNT * SIZE)

    k = tl.arange(0, SIZE)
    is_variable, is_stored = k < size, k < width
    epsilon = tl.load(epsilons + problem)
    has_epsilon = tl.where(epsilon > 0, 1.0, 0.0)  # The epsilon term stops a step at zero.
    unscaled = tl.load(start_gradient + k, is_variable, 0.0)
    scale = tl.max(tl.abs(unscaled), 0) + epsilon
    scale = tl.where(scale > 1e-290, scale, 1.0)
    inverse_scale = 1.0 / scale
    tolerance = (tl.load(tolerances + problem) * inverse_scale).to(dtype)
    # Zero would turn an infinite code into NaN.
    scaled_epsilon = tl.maximum((epsilon * inverse_scale).to(dtype), _TINY)
    gradient = ((unscaled + _predict_sign(unscaled) * epsilon) * inverse_scale).to(dtype)
    for first in range(0, SIZE, _SETUP_BLOCK_SIZE):
        indices = first + tl.arange(0, _SETUP_BLOCK_SIZE)
        signs = _predict_sign(tl.load(start_gradient + indices, indices < size, 0.0))
        for group in tl.static_range(GROUP_COUNT):
            # Any other entry is at both of its bounds, so it is never selected.
            is_member = tl.load(groups + indices, indices < size, GROUP_COUNT) == group
            _store_codes(
                codes + 2 * group * SIZE + indices, None, tl.load(beta + indices, is_member, 0.0),
                tl.load(lower + indices, is_member, 0.0), tl.load(upper + indices, is_member, 0.0),
                signs, SIZE,
            )  # fmt: skip
    diagonal = tl.load(grams + k * (width + 1), is_variable, 0.0)
    k_direction = tl.full((SIZE,), 0.0, dtype)
    support = tl.full((_MAX_SUPPORT_SIZE,), 0, tl.int32)
    direction = tl.full((_MAX_SUPPORT_SIZE,), 0.0, tl.float64)
    inverse_curvature = scaled_epsilon * 0.0  # Along the direction, or zero if there is none.
    zero = size * 0  # A tensor, since these change inside the loop.
    step_count, support_size, next_group = zero, zero, zero
    optimal_groups = tl.where(size > 0, zero, GROUP_COUNT)
    tl.debug_barrier()

    while optimal_groups < GROUP_COUNT:
        group_codes = codes + next_group * (2 * SIZE) + k
        next_group = (next_group + 1) % GROUP_COUNT
        right = tl.load(group_codes).to(dtype) * scaled_epsilon + gradient
        left = tl.load(group_codes + SIZE).to(dtype) * scaled_epsilon + gradient
        min_right = tl.min(right, 0)
        i = tl.min(tl.where(right == min_right, k, size - 1), 0)
        row_i, k_ii = tl.load(grams + i * width + k, is_stored, 0.0), tl.load(grams + i * width + i)
        k_direction_i = _get_entry(k_direction, k == i)

        # Second-order selection. violation / sqrt(curvature) ranks as the usual gain does.
        min_curvature = tl.abs(k_ii) * ROUNDOFF + _TINY
        curvatures, overlaps = diagonal + k_ii - 2.0 * row_i, k_direction - k_direction_i
        curvatures = tl.maximum(
            curvatures - overlaps * overlaps * inverse_curvature,
            tl.maximum(curvatures * _MIN_CURVATURE_FRACTION, min_curvature),
        )
        violations = left - min_right
        # Positive floats order as their bits do, so one integer maximum gives the argmax.
        gains = (violations * tl.rsqrt(curvatures)).to(bits, bitcast=True)
        j = tl.minimum((tl.max((gains & -SIZE) | k, 0) & (SIZE - 1)).to(tl.int32), size - 1)
        row_j, k_jj = tl.load(grams + j * width + k, is_stored, 0.0), tl.load(grams + j * width + j)
        k_ij = tl.load(grams + i * width + j)

        # The reductions below hide the latency of these loads.
        new_support, length, is_i = _add_to_support(support, support_size, i)
        new_support, length, is_j = _add_to_support(new_support, length, j)
        old_beta = tl.load(beta + new_support)
        support_lower, support_upper = tl.load(lower + new_support), tl.load(upper + new_support)
        support_signs = _predict_sign(tl.load(start_gradient + new_support))
        support_codes = codes + new_support
        if GROUP_COUNT > 1:
            support_codes += tl.load(groups + new_support).to(tl.int32) * (2 * SIZE)
        violation, overlap = _get_entry(violations, k == j), -_get_entry(overlaps, k == j)

        max_violation = violation
        if violation <= tolerance:  # Another pair may have a larger violation.
            max_violation = tl.max(violations, 0)
        if not ((max_violation > tolerance) & (violation > 0) & (i != j)):
            optimal_groups += 1
        elif step_count >= step_limit:
            optimal_groups = zero + GROUP_COUNT + 1
        else:
            curvature = k_ii + k_jj - 2.0 * k_ij
            conjugate_curvature = curvature - overlap * overlap * inverse_curvature
            is_conjugate = (
                conjugate_curvature > _MIN_CURVATURE_FRACTION * tl.abs(curvature) + min_curvature
            )
            momentum = tl.where(is_conjugate, -overlap * inverse_curvature, 0.0)
            curvature = tl.where(
                is_conjugate, conjugate_curvature, tl.maximum(curvature, min_curvature)
            )
            direction = direction * momentum + (is_i.to(tl.float64) - is_j.to(tl.float64))

            limits = tl.where(direction > 0, support_upper, support_lower)
            limits = tl.where(old_beta * direction * has_epsilon < 0, 0.0, limits)
            distances, rates = tl.abs(limits - old_beta), tl.abs(direction)
            is_moving = rates > 0
            max_step = tl.min(tl.where(is_moving, distances / rates, INFINITY), 0)
            step = tl.minimum((violation / curvature).to(tl.float64) * scale, max_step)
            is_blocked = is_moving & (step * rates >= distances * _SNAP_FRACTION)
            new_beta = tl.where(is_blocked, limits, old_beta + step * direction)
            tl.debug_barrier()  # Every thread has read the old values.
            tl.store(beta + new_support, new_beta, is_moving)
            _store_codes(
                support_codes, is_moving, new_beta, support_lower, support_upper, support_signs,
                SIZE,
            )  # fmt: skip
            tl.debug_barrier()  # Every thread will read the new ones.

            k_direction = k_direction * momentum + (row_i - row_j)
            gradient += k_direction * (step * inverse_scale).to(dtype)
            is_restart = tl.max(is_blocked.to(tl.int32), 0) > 0
            is_restart |= (length > _MAX_SUPPORT_SIZE - 2) | (curvature <= min_curvature)
            support, support_size = new_support, tl.where(is_restart, 0, length)
            inverse_curvature = tl.where(is_restart, 0.0, 1.0 / curvature)
            step_count += 1
            optimal_groups = zero

    reports += problem * report.COLUMN_COUNT
    tl.store(reports + report.STEP_COUNT, step_count.to(tl.float64))
    tl.store(reports + report.IS_UNFINISHED, (optimal_groups > GROUP_COUNT).to(tl.float64))
