"""Warm-start a linear kernel's dual from its primal, whose solver is insensitive to column scales.

With w = X' beta, and an intercept b for each group whose sum of beta is s, the primal problem is

    minimize  |w|^2 / 2 + s' b + the sum over variables of a box-constrained loss at x' w + b.

The augmented Lagrangian method yields beta as its multipliers, with the bounded variables exactly
at their bounds. The kernel solver starts from that point, and certifies it like any other fit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from widemargin.backends.design import Design
from widemargin.backends.protocols import Problems
from widemargin.core.arrays import Array
from widemargin.kernel.decomposition import ToleranceFunction
from widemargin.kernel.duals import Dual
from widemargin.kernel.limits import Limits
from widemargin.kernel.warm_start import restore_feasibility
from widemargin.kernel.working_set_selection import compute_kkt_state
from widemargin.linear.augmented_lagrangian import AugmentedLagrangian
from widemargin.linear.losses import BoxConstrainedLoss, compute_target_scale
from widemargin.linear.newton import Newton
from widemargin.linear.objective import LocalLossTerm
from widemargin.linear.penalties import Penalty

# Takes row indices, and an optional column to append to those rows.
DesignFactory = Callable[[Array, Array | None], Design]

_MAX_NEWTON_STEPS = 400
# The last subproblem is solved to machine precision, since beta amplifies any error in w.
_CONVERGED_RELATIVE_DECREASE = 1e-14
_REQUIRED_CONVERGED_STEPS = 2
_MAX_BOUND = 1e10  # Above it the margin is effectively hard, and smoothing the loss fails.
_TOLERANCE_FRACTION = 0.1


def _solve_primal(
    create_design: DesignFactory,
    problem: Problems,
    start: Array,
    get_tolerance: ToleranceFunction,
    limits: Limits,
    max_steps: int,
) -> tuple[Array, int]:
    """Return beta and the number of Newton steps, for a single `problem`."""
    # The second group's intercept is the weight of an unpenalized column of +1 and -1.
    signs = 1 - 2.0 * problem.groups
    group_sums = np.bincount(problem.groups, start)
    design = create_design(problem.rows, signs if problem.n_groups == 2 else None)
    feature_count = design.shape[1] - problem.n_groups
    l2 = (np.arange(design.shape[1]) < feature_count).astype(np.float64)[:, None]
    linear_term = np.append(-group_sums.sum() * design.center, group_sums.sum())[:, None]
    linear_term[feature_count:-1] += group_sums[0] - group_sums[-1]

    residuals = problem.linear
    if not residuals.any():  # Without a linear term, the initial scores set the scale.
        residuals = design.multiply(l2 * design.multiply_transposed(start[:, None]))[:, 0]
    box = (problem.lower, problem.upper, np.zeros(len(start)), float(problem.epsilon[0]))
    loss = BoxConstrainedLoss(-problem.linear, *box, compute_target_scale(residuals))
    lagrangian = AugmentedLagrangian(max_rho=np.inf)
    newton = Newton(LocalLossTerm.create(design, loss), Penalty(0 * l2, l2), 0 * l2, 1, linear_term)

    converged_steps = 0
    for step_count in range(1, max_steps + 1):
        decrease = newton.take_step(1e-3, limits.is_past_deadline)
        coef = newton.coef[:, 0]
        beta = -newton.loss_term.residuals[:, 0]
        intercepts = coef[-1] - design.center @ coef[:-1] + coef[feature_count:-1].sum() * signs
        state = compute_kkt_state(
            problem, beta, newton.loss_term.predictor[:, 0] - intercepts + problem.linear
        )
        limits.monitor.report(step_count, "violation", state.gaps)
        objective = newton.compute_objective()
        is_within_tolerance = state.gaps[0] <= _TOLERANCE_FRACTION * get_tolerance(state)[0]
        if not is_within_tolerance:
            converged_steps = 0
        elif decrease <= _CONVERGED_RELATIVE_DECREASE * objective:
            converged_steps += 1
        if converged_steps >= _REQUIRED_CONVERGED_STEPS or limits.is_past_deadline():
            break
        if not is_within_tolerance:
            lagrangian.update(newton, decrease, objective)
    return beta, step_count


def warm_start_from_primal(
    create_design: DesignFactory,
    dual: Dual,
    get_tolerance: ToleranceFunction,
    limits: Limits,
    is_running: Array,
) -> Dual:
    """Return `dual` with the primal solution as the start of each problem that `is_running`."""
    problems = dual.problems
    if max(problems.upper.max(), -problems.lower.min()) > _MAX_BOUND:
        return dual
    start = dual.start.copy()
    step_counts = np.zeros(len(is_running), np.int64)
    max_steps = np.minimum(limits.remaining_steps, _MAX_NEWTON_STEPS)
    for p in np.flatnonzero(is_running & (max_steps > 0)).tolist():
        span = slice(*problems.offsets[p : p + 2])
        start[span], step_counts[p] = _solve_primal(
            create_design,
            problems.slice_problems(p),
            start[span],
            get_tolerance,
            limits,
            max_steps[p],
        )
    limits.record_steps(step_counts)
    return replace(dual, start=restore_feasibility(dual, start), known=None)
