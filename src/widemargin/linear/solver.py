"""Minimize a loss plus a penalty, until the duality gap is at most `tol` times the optimum.

Newton's method solves any problem, inside the augmented Lagrangian method if the loss is nonsmooth.
Under an L2 penalty, two kinds of problem first try a faster method:

- Softmax on a GPU, or with many classes, tries L-BFGS in float32.
- A wide problem tries dual coordinate descent, and then a reduction to the row space.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from widemargin.backends.cpu.design import CpuDesign, DenseDesign
from widemargin.backends.design import BlockedDesign
from widemargin.core.arrays import Array
from widemargin.core.certificate import Reason
from widemargin.core.monitor import Monitor
from widemargin.linear.augmented_lagrangian import AugmentedLagrangian
from widemargin.linear.certificate import Optimality, certify
from widemargin.linear.chunked_softmax import ChunkedSoftmax
from widemargin.linear.dual_coordinate_descent import iter_dual_rounds
from widemargin.linear.lbfgs import Lbfgs, Preconditioner, is_suited_to_lbfgs
from widemargin.linear.losses import Logistic, Softmax
from widemargin.linear.newton import Newton
from widemargin.linear.objective import LocalLossTerm, LossTerm
from widemargin.linear.penalties import Penalty
from widemargin.linear.row_space import RowSpace, is_reducible

_MIN_TOL = 1e-13  # The gap is a difference of sums, so float64 resolves no less.
_ROUNDOFF = 1e-17  # A smaller relative decrement is rounding error.
_MAX_STALLED_STEPS = 4
_QUADRATIC_REGIME = 0.02  # The relative decrement below which the quadratic model is accurate.
# Problems with few rows times coefficients are refined to machine precision.
_MAX_REFINED_SIZE = 2e4
_MAX_REFINEMENT_STEPS = 4
_REFINED_DECREMENT = 1e-18

_MAX_NARROW_WIDTH = 300  # With more columns, a Hessian costs more than passes over the data.
_MAX_DUAL_ROUNDS = 100
_MAX_DUAL_ROUNDS_IF_NEWTON_IS_FAST = 12
_MAX_DENSE_ROWS_PER_COLUMN = 2  # With more, the dual has too many variables.

_SAMPLE_ROWS_PER_COLUMN = 8
_MIN_SAMPLE_ROWS = 2000
_ROWS_PER_SAMPLED_ROW = 12
_MIN_SAMPLE_ROWS_PER_CLASS = 20
_MAX_SAMPLE_STEPS = 10
_SAMPLE_TOLERANCE = 3e-3  # A step's decrement relative to the first step's.

_MAX_FLOAT32_COST = 1e30
_LBFGS_STALL_STEPS = 20  # L-BFGS has stalled if this many steps do not halve the gap.
# On a CPU, Newton's method takes over if L-BFGS is predicted to need more steps than it costs.
_LBFGS_CHECK_INTERVAL = 12  # The convergence rate over fewer steps is too noisy.
_LBFGS_REFERENCE_TOL = 1e-4
_MIN_LBFGS_STEP_BUDGET = 25
_LBFGS_STEP_BUDGET_PER_CLASS = 0.75


@dataclass(frozen=True)
class SolverSettings:
    tol: float
    max_iter: int
    n_threads: int


class Iterate(NamedTuple):
    """Coefficients, the loss term's predictor at them, and a likely next change of both."""

    coef: Array
    predictor: Array | None = None
    momentum: tuple[Array, Array] | None = None

    def with_momentum(self, previous: Iterate | None) -> Iterate:
        """Return a warm start that extrapolates the regularization path from `previous`."""
        if previous is None or previous.predictor is None or self.predictor is None:
            return self
        momentum = self.coef - previous.coef, self.predictor - previous.predictor
        return self._replace(momentum=momentum)


@dataclass(frozen=True)
class Solution:
    iterate: Iterate
    optimality: Optimality
    step_count: int
    reason: Reason
    method: str


def _predict_round_count(gaps: list[float], target_gap: float) -> float:
    """Extrapolate the total round count from the convergence rate over the last half of `gaps`."""
    count = len(gaps)
    if count < 4 or gaps[-1] <= target_gap:
        return count
    rate = math.log(gaps[count // 2 - 1] / gaps[-1]) / (count - count // 2)
    return count + math.log(gaps[-1] / max(target_gap, 1e-300)) / max(rate, 1e-9)


def _is_newton_faster(relative_gaps: list[float], class_count: int) -> bool:
    """Return whether to abandon L-BFGS, given its best relative gap after each step."""
    step_count = len(relative_gaps)
    if step_count % _LBFGS_CHECK_INTERVAL:
        return False
    budget = max(_MIN_LBFGS_STEP_BUDGET, _LBFGS_STEP_BUDGET_PER_CLASS * class_count)
    predicted = _predict_round_count(relative_gaps, _LBFGS_REFERENCE_TOL)
    return predicted > max(budget, step_count + budget / 2)


class Solver:
    """One fit, which may use `time_fraction` of the time that `monitor` has left."""

    def __init__(
        self, penalty: Penalty, settings: SolverSettings, monitor: Monitor, time_fraction: float = 1
    ) -> None:
        self._penalty, self._settings, self._monitor = penalty, settings, monitor
        self._tol = max(settings.tol, _MIN_TOL)
        self._reserved_seconds = monitor.get_reserved_seconds(time_fraction)
        self._step_count = 0
        self._is_ill_conditioned = False  # As found on a subsample.

    def _is_past_deadline(self) -> bool:
        return self._monitor.get_remaining_seconds() < self._reserved_seconds

    def _check_limits(self) -> Reason | None:
        if self._step_count >= self._settings.max_iter:
            return "max_iter"
        return "max_time" if self._step_count and self._is_past_deadline() else None

    def _compute_target_gap(self, objective: float) -> float:
        return self._tol / (1 + self._tol) * objective  # `tol` is relative to the optimum.

    def _record_step(self, gap: float, objective: float) -> None:
        self._step_count += 1
        self._monitor.report(self._step_count, "gap", min(gap / (objective or 1), 1))

    def _create_solution(
        self, iterate: Iterate, optimality: Optimality, method: str, reason: Reason | None = None
    ) -> Solution:
        """`reason` applies if the fit has not converged. It defaults to a limit or "stalled"."""
        reason = reason or self._check_limits() or "stalled"
        if reason != "separable" and optimality.gap <= self._compute_target_gap(
            optimality.objective
        ):
            reason = "converged"
        return Solution(iterate, optimality, self._step_count, reason, method)

    def solve(self, term: LossTerm, start: Iterate | None) -> Solution:
        return self._solve(term, start)[0]

    def _solve(self, term: LossTerm, start: Iterate | None) -> tuple[Solution, LossTerm]:
        """Return the solution and the term at it. After L-BFGS, `term` is returned unchanged."""
        is_l2 = self._penalty.is_smooth and not self._penalty.is_zero
        local = term.local if is_l2 else None
        if local and isinstance(local.loss, Softmax):
            design = local.design.blocked
            if design and is_suited_to_lbfgs(design, local.loss):
                coef = start.coef if start else np.zeros((term.shape[1], term.output_count))
                with suppress(np.linalg.LinAlgError):  # The preconditioner may be singular.
                    result = self._solve_by_lbfgs(design, local.loss, coef)
                    if isinstance(result, Solution):
                        return result, term
                    start = result
        is_cold_start = True
        if (
            local
            and term.shape[1] > _MAX_NARROW_WIDTH
            and not self._check_limits()
            and not (start and isinstance(local.loss, Logistic | Softmax))
        ):
            for solution, end in self._iter_wide_solutions(local):
                if solution.reason != "stalled":
                    return self._recompute_kkt_violation(solution, end), end
                start = solution.iterate
                term = end.with_smoothing(1.0, update_multipliers=True)
                is_cold_start = False
        start = start or Iterate(self._solve_subsample(term))
        return self._solve_by_newton(term, start, is_cold_start)

    def _solve_by_lbfgs(
        self, design: BlockedDesign, loss: Softmax, coef: Array
    ) -> Solution | Iterate:
        """Iterate in float32, and in float64 once that stalls. Certify in float64.

        If it converges too slowly, return only a start for Newton's method.
        """
        penalty = self._penalty
        preconditioner = Preconditioner(design, loss, penalty)
        exact = ChunkedSoftmax(design, loss, np.float64)

        def certify_at(coef: Array) -> Solution:
            return self._create_solution(Iterate(coef), certify(exact, penalty, coef), "lbfgs")

        best_gaps: list[float] = []
        stages = [exact]
        if loss.costs.sum() < _MAX_FLOAT32_COST:
            stages.insert(0, ChunkedSoftmax(design, loss, np.float32))
        for stage in stages:
            optimizer = Lbfgs(stage.evaluate, preconditioner, penalty, coef)
            gap_factor = 1.0  # The certified gap over the estimate, which ignores the intercept.
            reference_gap = np.inf
            deadline_step = self._step_count + _LBFGS_STALL_STEPS
            while self._step_count < deadline_step and not self._check_limits():
                if not optimizer.take_step():
                    break
                _, _, objective, coef, gradient = optimizer.iterate
                gap = penalty.estimate_gap(coef, gradient)
                self._record_step(gap, objective)
                if gap < reference_gap / 2:
                    reference_gap = gap
                    deadline_step = self._step_count + _LBFGS_STALL_STEPS
                if gap_factor * gap <= self._compute_target_gap(objective):
                    if (solution := certify_at(coef)).reason != "stalled":
                        return solution
                    gap_factor = 2 * solution.optimality.gap / max(gap, 1e-300)
                best_gaps.append(min([gap / (objective or 1), *best_gaps[-1:]]))
                if not design.on_device and _is_newton_faster(best_gaps, loss.class_count):
                    return Iterate(coef)
            if self._check_limits():
                break
        solution = certify_at(coef)
        return solution.iterate if solution.reason == "stalled" else solution

    def _iter_wide_solutions(self, term: LocalLossTerm) -> Iterator[tuple[Solution, LocalLossTerm]]:
        """Try each method that suits a wide problem with an L2 penalty."""
        if (design := term.design.host) is None:
            return
        dense = design.dense
        can_reduce = dense is not None and is_reducible(
            dense, self._monitor.get_remaining_seconds()
        )
        is_logistic = isinstance(term.loss, Logistic)
        has_few_rows = term.shape[0] <= _MAX_DENSE_ROWS_PER_COLUMN * term.shape[1]
        if not isinstance(term.loss, Softmax) and (has_few_rows or not (dense or is_logistic)):
            is_newton_fast = can_reduce or is_logistic
            max_rounds = _MAX_DUAL_ROUNDS_IF_NEWTON_IS_FAST if is_newton_fast else _MAX_DUAL_ROUNDS
            yield self._solve_dual(term, design, max_rounds)
        if dense and can_reduce and dense.get_cached(RowSpace).rank:
            yield self._solve_in_row_space(term, dense)

    def _solve_dual(
        self, term: LocalLossTerm, design: CpuDesign, max_rounds: int
    ) -> tuple[Solution, LocalLossTerm]:
        """Run dual coordinate descent, and stop early if it would need more than `max_rounds`."""
        best_gaps: list[float] = []
        for coef, scores, residuals in iter_dual_rounds(design, term.loss, self._penalty.l2[-1, 0]):
            term = term.with_predictor(scores).with_residuals(residuals)
            gap = term.compute_gap()
            objective = term.compute_value() + self._penalty.compute_value(coef)
            self._record_step(gap, objective)
            best_gaps.append(min([gap, *best_gaps[-1:]]))
            target_gap = self._compute_target_gap(objective)
            must_stop = (
                self._check_limits() or _predict_round_count(best_gaps, target_gap) > max_rounds
            )
            if must_stop or gap <= target_gap:
                optimality = certify(term, self._penalty, coef)
                solution = self._create_solution(Iterate(coef.copy()), optimality, "dual-cd")
                if must_stop or solution.reason == "converged":
                    break
        return solution, term

    def _solve_in_row_space(
        self, term: LocalLossTerm, design: DenseDesign
    ) -> tuple[Solution, LocalLossTerm]:
        space = design.get_cached(RowSpace)
        solver = copy(self)
        solver._penalty = space.reduce_penalty(self._penalty)
        solver._tol /= 2
        reduced, end = solver._solve(LocalLossTerm.create(space.design, term.loss), None)
        assert end.local
        self._step_count = solver._step_count
        coef = space.expand_coef(design, reduced.iterate.coef)
        term = term.with_predictor(end.predictor).with_residuals(end.local.residuals)
        optimality = certify(term, self._penalty, coef)
        return self._create_solution(Iterate(coef), optimality, f"{reduced.method}-rows"), term

    def _recompute_kkt_violation(self, solution: Solution, term: LocalLossTerm) -> Solution:
        """Use the primal gradient, since dual variables satisfy stationarity by construction."""
        if not term.is_smooth:
            return solution
        gradient = term.with_predictor(term.predictor).compute_gradient()
        violation = self._penalty.compute_kkt_violation(solution.iterate.coef, gradient)
        return replace(solution, optimality=solution.optimality._replace(kkt_violation=violation))

    def _solve_subsample(self, term: LossTerm) -> Array:
        """Return a warm start from a sample if rows far outnumber columns, and otherwise zeros."""
        row_count, width = term.shape
        coef = np.zeros((width, term.output_count))
        size = max(
            _SAMPLE_ROWS_PER_COLUMN * width, _MIN_SAMPLE_ROWS, row_count // _ROWS_PER_SAMPLED_ROW
        )
        if 4 * size > row_count or self._penalty.is_zero or self._check_limits():
            return coef
        sample = term.subsample(size)
        if sample is None or sample.count_rows_by_group().min() < _MIN_SAMPLE_ROWS_PER_CLASS:
            return coef
        # The sample's noisier gradient would activate coefficients that L1 should hold at zero.
        penalty = Penalty(self._penalty.l1 * (row_count / size) ** 0.5, self._penalty.l2)
        newton = Newton(sample, penalty, coef, self._settings.n_threads)
        tolerance = _SAMPLE_TOLERANCE * newton.take_step(0.3, self._is_past_deadline)
        for _ in range(_MAX_SAMPLE_STEPS):
            if (
                newton.take_step(0.3, self._is_past_deadline) <= tolerance
                or self._is_past_deadline()
            ):
                break
        self._is_ill_conditioned = newton.is_ill_conditioned
        return newton.coef

    def _select_rtol(
        self, is_smooth: bool, decrement: float, objective: float, gap: float
    ) -> float:
        """Return the forcing term, which decreases to give superlinear convergence."""
        rtol = min(max((decrement / (objective or 1)) ** 0.25 / 2, 0.03), 0.3)
        if is_smooth and decrement < _QUADRATIC_REGIME * objective:
            # The gap scales with the squared gradient, so one accurate step may finish the fit.
            sufficient = (self._compute_target_gap(objective) / max(gap, 1e-300)) ** 0.5 / 3
            rtol = min(max(sufficient, (decrement / objective) ** 0.5 / 3, 1e-3), rtol)
        return rtol

    def _solve_by_newton(
        self, term: LossTerm, start: Iterate, is_cold_start: bool
    ) -> tuple[Solution, LossTerm]:
        penalty = self._penalty
        is_smooth = term.is_smooth and penalty.is_smooth
        term = term.with_predictor(
            term.compute_predictor(start.coef) if start.predictor is None else start.predictor
        )
        n_threads = self._settings.n_threads
        newton = Newton(
            term, penalty, start.coef, n_threads, is_ill_conditioned=self._is_ill_conditioned
        )
        lagrangian = AugmentedLagrangian(is_cold_start=is_cold_start)
        if start.momentum and is_smooth:
            newton.search_line(*start.momentum)
        objective = newton.compute_objective()
        decrement = objective / 100 if start.coef.any() else objective
        gap = np.inf
        stalled_steps = 0
        reason = self._check_limits()
        while not reason:
            rtol = self._select_rtol(is_smooth, decrement, objective, gap)
            decrement = newton.take_step(rtol, self._is_past_deadline)
            if decrement <= _ROUNDOFF * objective:
                stalled_steps += 1
            term = newton.loss_term
            if not term.is_smooth or decrement > objective / 4:
                objective = newton.compute_objective()
            if penalty.is_zero:
                gap = decrement / 2
            else:
                gap = penalty.estimate_gap(newton.coef, term.compute_gradient())
            target_gap = self._compute_target_gap(objective)
            if not term.is_smooth:
                loss_gap = term.compute_gap()
                gap += loss_gap
                if loss_gap > target_gap / 2 and lagrangian.update(newton, decrement, objective):
                    stalled_steps = 0
            self._record_step(gap, objective)

            if penalty.is_zero and not term.count_unseparated():
                reason = "separable"
                break
            if gap <= target_gap:
                self._refine(newton, objective)
                solution = self._certify_newton(newton, decrement, "stalled")
                if solution.reason == "converged":
                    return solution, newton.loss_term
                objective = solution.optimality.objective
            reason = self._check_limits()
            if not reason and stalled_steps >= _MAX_STALLED_STEPS:
                reason = "precision"
        return self._certify_newton(newton, decrement, reason), newton.loss_term

    def _refine(self, newton: Newton[LossTerm], objective: float) -> None:
        term = newton.loss_term
        if term.is_smooth and term.shape[0] * newton.coef.size <= _MAX_REFINED_SIZE:
            for _ in range(_MAX_REFINEMENT_STEPS):
                if self._check_limits():
                    break
                if newton.take_step(1e-3, self._is_past_deadline) <= _REFINED_DECREMENT * objective:
                    break

    def _certify_newton(
        self, newton: Newton[LossTerm], decrement: float, reason: Reason
    ) -> Solution:
        term = newton.loss_term
        optimality = certify(term, self._penalty, newton.coef)
        if self._penalty.is_zero and reason != "separable":
            optimality = optimality._replace(gap=min(decrement / 2, optimality.objective))
        method = newton.method if term.is_smooth else f"augmented-{newton.method}"
        return self._create_solution(
            Iterate(newton.coef, term.predictor), optimality, method, reason
        )
