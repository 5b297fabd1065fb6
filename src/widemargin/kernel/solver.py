"""Solve a batch of duals to a tolerance that is verified in float64.

Decomposition runs in float32 if the backend supports it, and its result is verified in float64. If
a violation remains, another pass starts from there. The rounding error of a pass is proportional to
its path length, so float32 is used for as long as passes reduce the gap, and float64 after that.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from widemargin.backends.decomposition import KKTState
from widemargin.backends.distributed import DistributedKernel
from widemargin.backends.protocols import Gram, Problems
from widemargin.core.arrays import Array, get_segment_sizes
from widemargin.kernel.decomposition import Decomposition, ToleranceFunction
from widemargin.kernel.distributed_decomposition import DistributedDecomposition
from widemargin.kernel.host_variables import Iterate
from widemargin.kernel.limits import Limits
from widemargin.kernel.rounding_error import bound_product_errors
from widemargin.kernel.verification import Verifier, bound_violations, estimate_noise_floor

# A pass that leaves more than this fraction of the gap has reached the limit of its precision.
_MAX_GAP_RATIO = 0.5
# The float64 roundings of a known point, from rescaling it and converting it to coefficients.
_KNOWN_POINT_ROUNDINGS = 12
# After a timeout, verification may take the larger of this fraction of the solve and these seconds.
_MAX_OVERRUN_FRACTION = 0.2
_MAX_OVERRUN_SECONDS = 0.02


class KnownPoint(NamedTuple):
    """A point, its gradient, and a bound on the rounding error of each gradient entry."""

    beta: Array
    gradient: Array
    errors: Array


@dataclass(frozen=True)
class Solution:
    """The result of a solve. `point` has one entry per variable, other arrays one per problem."""

    point: KnownPoint
    state: KKTState
    objectives: Array
    violation_bounds: Array
    tolerance: Array
    noise_floor: Array
    steps: Array
    reasons: Array
    method: str = "smo"


def _tighten_tolerance(
    get_tolerance: ToleranceFunction, margins: Array, noise_floor: Array, state: KKTState
) -> Array:
    return np.maximum(get_tolerance(state) - margins, noise_floor)


def _is_too_late_to_verify(gram: Gram, iterate: Iterate, limits: Limits) -> bool:
    """Return whether recomputing the whole gradient would run too far past a timeout."""
    if not limits.timed_out:
        return False
    variables = iterate.problems.variables
    support = variables.take(np.flatnonzero(iterate.beta))
    seconds = (
        get_segment_sizes(variables.offsets)
        @ get_segment_sizes(support.offsets)
        * gram.exact.cost
        / 1e9
    )
    return seconds > max(_MAX_OVERRUN_FRACTION * limits.elapsed_seconds, _MAX_OVERRUN_SECONDS)


def solve(
    gram: Gram,
    problems: Problems,
    start: Array,
    get_tolerance: ToleranceFunction,
    limits: Limits,
    known: KnownPoint | None = None,
    *,
    skip_certificate: bool = False,
    is_exact: bool = False,
) -> Solution:
    """Iterate from the feasible point `start` until each KKT gap is within its tolerance.

    The initial gradient is updated from that of `known`, which need not be feasible.
    `skip_certificate` is for callers that read only the gradient: its errors are then kept within
    the tolerance, but the result is not certified. `is_exact` disables float32, for a `start` that
    is nearly optimal.
    """
    known = known or KnownPoint(np.zeros(len(start)), problems.linear, np.zeros(len(start)))
    iterate = Iterate(problems, start.copy(), known.gradient.copy(), np.zeros(len(start), np.int32))
    errors = known.errors.copy()
    if len(support := np.flatnonzero(known.beta)):
        sources = problems.variables.take(support)
        errors += bound_product_errors(
            gram.exact, problems.variables, sources, known.beta[support], _KNOWN_POINT_ROUNDINGS
        )
    verifier = Verifier(gram, iterate, errors)
    kernel = gram.exact if is_exact or gram.approximate is None else gram.approximate
    is_running = np.ones(len(problems.epsilon), bool)
    solver_type = (
        DistributedDecomposition if isinstance(kernel, DistributedKernel) else Decomposition
    )
    solver = solver_type(kernel, get_tolerance, limits, is_running)
    solver.initialize_gradient(iterate, known.beta)

    initial_gradient = known.gradient
    previous_gaps = np.array(np.inf)
    while True:
        state = solver.run(iterate)
        errors += solver.tracker.bound_errors(problems, initial_gradient)
        tolerance = get_tolerance(state)
        if skip_certificate:
            state = verifier.verify_uncertified(state, tolerance)
        else:
            is_too_late = _is_too_late_to_verify(gram, iterate, limits)
            state = verifier.verify(state, tolerance, (state.gaps > tolerance) & is_too_late)
        tolerance = get_tolerance(state)
        noise_floor = estimate_noise_floor(gram.exact, iterate)
        violations = state.gaps if skip_certificate else bound_violations(iterate, state, errors)

        # The next pass subtracts the remaining error bound from its tolerance, if that is possible.
        slack = violations - np.maximum(state.gaps, 0)
        margins = np.where(slack < tolerance, np.clip(2 * slack, 0, (tolerance + slack) / 2), 0)
        is_running &= ~(violations <= tolerance) & ~limits.is_exhausted
        is_running &= state.gaps > np.maximum(tolerance - margins, noise_floor)
        has_stagnated = is_running & (state.gaps > _MAX_GAP_RATIO * previous_gaps)
        previous_gaps = state.gaps
        if kernel is gram.exact:
            is_running &= ~has_stagnated
        elif has_stagnated.any():
            kernel = gram.exact
            previous_gaps = np.array(np.inf)
        if not is_running.any():
            break
        initial_gradient = iterate.gradient.copy()
        get_next_tolerance = partial(_tighten_tolerance, get_tolerance, margins, noise_floor)
        solver = solver_type(kernel, get_next_tolerance, limits, is_running)

    reasons = np.full(len(tolerance), "max_time" if limits.timed_out else "precision", dtype="U9")
    reasons[limits.is_stalled] = "stalled"
    reasons[limits.remaining_steps <= 0] = "max_iter"
    if not (limits.timed_out and np.isnan(iterate.gradient).any()):
        reasons[(violations <= tolerance) & (tolerance > 0)] = "converged"
    point = KnownPoint(iterate.beta, iterate.gradient, errors)
    objectives, _ = verifier.compute_objectives()
    return Solution(
        point, state, objectives, violations, tolerance, noise_floor, limits.steps, reasons
    )
