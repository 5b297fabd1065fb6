"""Warm starts from the solution of a similar problem."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from widemargin.backends.protocols import Problems
from widemargin.core.arrays import Array, get_segment_sizes, reduce_segments
from widemargin.kernel.duals import Dual
from widemargin.kernel.rounding_error import FLOAT64_ROUNDOFF
from widemargin.kernel.solver import KnownPoint
from widemargin.runtime.jit import jit

_SUM_RELATIVE_TOLERANCE = 1e-14
_MAX_C_RATIO = 1e3  # Above it, a rescaled solution is no better than a cold start.


@jit
def _restore_sums(problems: Problems, reference: Array, beta: Array) -> None:
    """Match each group's sum to `reference`, changing free, then nonzero, then any variables."""
    for p in range(len(problems.epsilon)):
        for group in range(problems.n_groups):
            excess = norm = 0.0
            for v in range(problems.offsets[p], problems.offsets[p + 1]):
                if problems.groups[v] == group:
                    excess += beta[v] - reference[v]
                    norm += abs(beta[v])
            for max_rank in range(3):
                for v in range(problems.offsets[p], problems.offsets[p + 1]):
                    if abs(excess) <= _SUM_RELATIVE_TOLERANCE * norm:
                        break
                    old, lower, upper = beta[v], problems.lower[v], problems.upper[v]
                    rank = 2 if old == 0 else 0 if lower < old < upper else 1
                    if problems.groups[v] == group and rank <= max_rank:
                        beta[v] = min(max(old - excess, lower), upper)
                        excess += beta[v] - old


def restore_feasibility(dual: Dual, beta: Array) -> Array:
    """Return a point that satisfies the constraints of `dual` and changes few entries of `beta`."""
    beta = np.clip(beta, dual.problems.lower, dual.problems.upper)
    _restore_sums(dual.problems, dual.start, beta)
    return beta


def warm_start_from_c(dual: Dual, previous: Problems, point: KnownPoint, ratio: float) -> Dual:
    """Start `dual` from `point`, the optimum of `previous`, whose C was `ratio` times smaller.

    If most of |beta|_1 is in bounded variables, they tend to stay bounded, so the point is scaled
    by `ratio`. Otherwise the margin is nearly hard, and the unscaled point is nearly optimal.
    Neither case needs kernel values for the gradient.
    """
    problems = dual.problems
    is_upper, is_lower = point.beta == previous.upper, point.beta == previous.lower
    alphas = np.abs(point.beta)
    bounded_sums = reduce_segments(
        np.add, np.where(is_upper | is_lower, alphas, 0), problems.offsets
    )
    is_scaled = 2 * bounded_sums > reduce_segments(np.add, alphas, problems.offsets)
    is_scaled |= dual.start.any()  # A nonzero group sum is proportional to C.
    if is_scaled.any() and ratio > _MAX_C_RATIO:
        return dual
    is_scaled = is_scaled.repeat(get_segment_sizes(problems.offsets))
    factors = np.where(is_scaled, ratio, 1.0)
    scaled_beta = point.beta * factors
    start = np.where(is_scaled & is_upper, problems.upper, scaled_beta)
    start = np.where(is_scaled & is_lower, problems.lower, start)
    start = np.clip(start, problems.lower, problems.upper)
    gradient = (point.gradient - problems.linear) * factors + problems.linear
    magnitudes = np.abs(point.gradient) + np.abs(problems.linear)
    errors = (point.errors + 4 * FLOAT64_ROUNDOFF * magnitudes) * factors
    # `solve` bounds the rounding of a known point. A larger step to a bound needs kernel values.
    is_roundoff = np.abs(start - scaled_beta) <= 8 * FLOAT64_ROUNDOFF * np.abs(start)
    known = KnownPoint(np.where(is_roundoff, start, scaled_beta), gradient, errors)
    return replace(dual, start=start, known=known)
