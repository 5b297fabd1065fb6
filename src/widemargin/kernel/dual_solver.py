"""Solve a batch of duals by SMO or, for a linear kernel, from a solution of the primal."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from widemargin.backends.protocols import Gram
from widemargin.core.arrays import Array, get_segment_sizes
from widemargin.core.monitor import Monitor
from widemargin.kernel.duals import Dual
from widemargin.kernel.limits import Limits
from widemargin.kernel.primal_warm_start import warm_start_from_primal
from widemargin.kernel.solver import Solution, solve
from widemargin.kernel.working_set_selection import KKTState

# When, and for how long, to try SMO on a linear kernel before solving the primal.
_SMO_MAX_ROWS = 4000
_SMO_MAX_ROWS_PER_FEATURE = 4
_SMO_MAX_SCALED_C = 300.0  # C times the mean squared row norm.
_SMO_MAX_STEPS_PER_VARIABLE = 20


def solve_dual(
    gram: Gram,
    dual: Dual,
    tol: float,
    max_iter: int,
    monitor: Monitor,
    time_fraction: float = 1.0,
    *,
    skip_certificate: bool = False,
) -> Solution:
    """Solve `dual` within `time_fraction` of the remaining time."""
    sizes = get_segment_sizes(dual.problems.offsets)
    limits = Limits(sizes, max_iter, monitor, time_fraction)

    def compute_tolerance(state: KKTState) -> Array:
        return tol * dual.compute_tolerance_scale(state)

    def run_smo(dual: Dual, limits: Limits, is_exact: bool = False) -> Solution:
        arguments = dual.problems, dual.start, compute_tolerance, limits, dual.known
        return solve(gram, *arguments, skip_certificate=skip_certificate, is_exact=is_exact)

    if not gram.primal_design_factory:
        return run_smo(dual, limits)
    is_active = np.ones(len(sizes), bool)
    if _should_try_smo(gram, dual):
        max_steps = min(int(_SMO_MAX_STEPS_PER_VARIABLE * sizes.max()), *limits.remaining_steps)
        trial = run_smo(dual, Limits(sizes, max_steps, monitor, time_fraction))
        limits.record_steps(trial.steps)
        is_active = (trial.reasons != "converged") & (trial.reasons != "max_time")
        if not (is_active & ~limits.is_exhausted).any():
            return trial
        start = np.where(is_active.repeat(sizes), dual.start, trial.point.beta)
        dual = replace(dual, start=start, known=None)
    dual = warm_start_from_primal(
        gram.primal_design_factory, dual, compute_tolerance, limits, is_active
    )
    return replace(run_smo(dual, limits, is_exact=True), method="augmented-newton")


def _should_try_smo(gram: Gram, dual: Dual) -> bool:
    """Return whether SMO is likely to be faster than the primal solver, for a linear kernel.

    SMO's step count grows with C times the squared row norms, unless there are so few rows that
    they are nearly separable. The cost of the primal grows with the feature count instead.
    """
    assert gram.primal_design_factory
    problems = dual.problems
    row_count = get_segment_sizes(problems.offsets).max()
    if row_count > _SMO_MAX_ROWS:
        return False
    C = max(problems.upper.max(), -problems.lower.min())
    if C * np.mean(gram.exact.magnitudes[problems.rows] ** 2) < _SMO_MAX_SCALED_C:
        return True
    feature_count = gram.primal_design_factory(problems.rows[:1], None).shape[1]
    return row_count <= _SMO_MAX_ROWS_PER_FEATURE * feature_count
