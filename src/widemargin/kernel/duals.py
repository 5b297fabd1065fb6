"""The dual problems of C-SVC, nu-SVC, epsilon-SVR, nu-SVR and the one-class SVM, as `Problems`.

The variables are the signed coefficients of the decision function, so a classifier's beta is
y * alpha. The formulations are LIBSVM's (Chang and Lin, 2011), with a weight on each row's bound.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from widemargin.backends.decomposition import KKTState
from widemargin.backends.protocols import Problems
from widemargin.core.arrays import (
    Array,
    Ragged,
    get_segment_sizes,
    reduce_segments,
    shuffle_segments,
)
from widemargin.kernel.solver import KnownPoint, Solution

_MAX_BOUND = 1e60  # Replaces C=inf, so that an unbounded problem cannot overflow.


@dataclass(frozen=True)
class Dual:
    """A batch of duals. The decision function is (K beta - the groups' mean rho) / scale."""

    problems: Problems
    start: Array
    known: KnownPoint | None = None

    def compute_tolerance_scale(self, state: KKTState) -> Array:
        """Return the factor that multiplies `tol` for each problem."""
        return np.ones(len(state.gaps))

    def compute_rho(self, solution: Solution) -> Array:
        return solution.state.rho

    def compute_scale(self, solution: Solution) -> Array:
        return np.ones(len(solution.steps))

    def compute_decisions(self, solution: Solution) -> Array:
        """Return the decision value at the row of each variable."""
        sizes = get_segment_sizes(self.problems.offsets)
        rho = self.compute_rho(solution).mean(axis=1)
        products = solution.point.gradient - self.problems.linear
        return (products - rho.repeat(sizes)) / self.compute_scale(solution).repeat(sizes)


def _create_problems(
    rows: Ragged,
    linear: Array,
    lower: Array,
    upper: Array,
    groups: Array | None = None,
    epsilon: float = 0.0,
) -> Problems:
    return Problems(
        offsets=rows.offsets,
        rows=rows.values,
        linear=linear,
        lower=np.maximum(lower, -_MAX_BOUND),
        upper=np.minimum(upper, _MAX_BOUND),
        groups=np.zeros(len(linear), np.uint8) if groups is None else groups.astype(np.uint8),
        epsilon=np.full(len(rows.offsets) - 1, float(epsilon)),
        n_groups=1 if groups is None else 2,
    )


def _compute_box(signs: Array, bounds: Array) -> tuple[Array, Array]:
    return np.where(signs < 0, -bounds, 0.0), np.where(signs > 0, bounds, 0.0)


def _initialize_alphas(bounds: Array, totals: Array, offsets: Array) -> Array:
    """Set alphas to their `bounds` in shuffled order, until each problem's sum is its total."""
    order = shuffle_segments(offsets)
    alphas = np.empty(len(bounds))
    for total, start, stop in zip(totals, offsets[:-1], offsets[1:], strict=True):
        capacities = bounds[order[start:stop]]
        remainders = total - (capacities.cumsum() - capacities)
        roundoff = 1e-14 * total  # Of the cumulative sum.
        values = np.where(remainders > capacities - roundoff, capacities, remainders)
        alphas[order[start:stop]] = np.where(remainders > roundoff, values, 0.0)
    return alphas


def build_svc_dual(rows: Ragged, signs: Array, bounds: Array) -> Dual:
    return Dual(_create_problems(rows, -signs, *_compute_box(signs, bounds)), np.zeros(len(signs)))


def build_svr_dual(rows: Ragged, targets: Array, bounds: Array, epsilon: float) -> Dual:
    problems = _create_problems(rows, -targets, -bounds, bounds, epsilon=epsilon)
    return Dual(problems, np.zeros(len(targets)))


class _NuSvcDual(Dual):
    """The two groups' rho values are the margins, which the fitted model scales to +1 and -1."""

    @staticmethod
    def _compute_margin(state: KKTState) -> Array:
        return (state.rho[:, 0] - state.rho[:, 1]) / 2

    def compute_tolerance_scale(self, state: KKTState) -> Array:
        # The tolerance must hold both before and after scaling.
        return np.clip(self._compute_margin(state), 0, 1)

    def compute_scale(self, solution: Solution) -> Array:
        uncertainty = np.maximum(solution.state.gaps, solution.noise_floor)
        scale = np.maximum(self._compute_margin(solution.state), uncertainty)
        return np.where(scale > 0, scale, 1.0)


def build_nu_svc_dual(rows: Ragged, signs: Array, weights: Array, nu: float) -> Dual:
    """Build duals in which each class's alphas sum to `nu` / 2 of the total weight, if feasible."""
    lower, upper = _compute_box(signs, weights)
    totals = nu / 2 * reduce_segments(np.add, weights, rows.offsets)
    for bounds in (upper, -lower):  # A calibration fold can be more imbalanced than the data.
        totals = np.minimum(totals, reduce_segments(np.add, bounds, rows.offsets))
    start = _initialize_alphas(upper, totals, rows.offsets)
    start -= _initialize_alphas(-lower, totals, rows.offsets)
    return _NuSvcDual(_create_problems(rows, np.zeros(len(signs)), lower, upper, signs < 0), start)


def build_nu_svr_dual(rows: Ragged, targets: Array, bounds: Array, nu: float) -> Dual:
    """Build duals with two variables per row: alpha (above the tube) and -alpha* (below it)."""
    totals = nu / 2 * reduce_segments(np.add, bounds, rows.offsets)
    signs = np.tile([1.0, -1.0], len(targets))
    variables = Ragged(rows.values.repeat(2), 2 * rows.offsets)
    box = _compute_box(signs, bounds.repeat(2))
    problems = _create_problems(variables, -targets.repeat(2), *box, signs < 0)
    # Initially alpha equals alpha*, so the gradient needs no kernel values.
    start = signs * _initialize_alphas(bounds, totals, rows.offsets).repeat(2)
    return Dual(problems, start, KnownPoint(start, problems.linear, np.zeros(len(start))))


class _OneClassDual(Dual):
    def compute_tolerance_scale(self, state: KKTState) -> Array:
        # With a small nu, all decision values are far below any absolute tolerance.
        offsets = self.problems.offsets
        mean_alphas = reduce_segments(np.add, self.start, offsets) / get_segment_sizes(offsets)
        return np.minimum(np.maximum(np.abs(state.rho[:, 0]), mean_alphas), 1)

    def compute_rho(self, solution: Solution) -> Array:
        """Lower rho below the boundary rows, so that at most a fraction nu are outliers."""
        state = solution.state
        slack = np.clip(solution.tolerance - solution.violation_bounds, 0, solution.tolerance / 10)
        lowered = np.minimum(state.rho, state.min_right - slack[:, None] / 2)
        return np.where((solution.reasons == "converged")[:, None], lowered, state.rho)


def build_one_class_dual(rows: Ragged, weights: Array, nu: float) -> Dual:
    totals = nu * reduce_segments(np.add, weights, rows.offsets)
    zeros = np.zeros(len(weights))
    problems = _create_problems(rows, zeros, zeros, weights)
    return _OneClassDual(problems, _initialize_alphas(weights, totals, rows.offsets))
