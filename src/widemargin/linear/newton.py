"""Newton's method with a line search, on a smooth loss plus an elastic-net penalty."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from widemargin.core.arrays import Array, compute_dot
from widemargin.linear.newton_cg import NewtonCgSolver
from widemargin.linear.objective import LossTerm
from widemargin.linear.penalties import Penalty
from widemargin.linear.preconditioners import PenalizedHessian
from widemargin.linear.proximal_newton import ProximalNewtonSolver

_MAX_SLOPE_RATIO = 0.2  # The constant of the Wolfe curvature condition.
_MAX_OVERSHOOT = 0.1  # The estimated distance past the minimum, as a fraction of the step.
_MAX_LINE_SEARCH_TRIALS = 60


class _Trial(NamedTuple):
    step_size: float
    slope: float


class Newton[Term: LossTerm]:
    """Holds the iterate `coef` and the `loss_term` at it. The objective adds linear_term . coef."""

    def __init__(
        self,
        loss_term: Term,
        penalty: Penalty,
        coef: Array,
        n_threads: int,
        linear_term: Array | None = None,
        *,
        is_ill_conditioned: bool = False,
    ) -> None:
        self.loss_term, self.coef = loss_term, coef
        self._penalty, self._n_threads, self._linear_term = penalty, n_threads, linear_term
        self._cg = NewtonCgSolver(is_ill_conditioned=is_ill_conditioned)
        self._inner_solver = self._cg if penalty.is_smooth else ProximalNewtonSolver()

    @property
    def method(self) -> str:
        return f"newton-{self._inner_solver.name}"

    @property
    def is_ill_conditioned(self) -> bool:
        return self._cg.is_ill_conditioned

    def compute_objective(self) -> float:
        """Return the loss plus the penalty, without the linear term."""
        return self.loss_term.compute_value() + self._penalty.compute_value(self.coef)

    def take_step(self, rtol: float, must_stop: Callable[[], bool]) -> float:
        """Return the Newton decrement, about twice the decrease, or 0 if no step was found."""
        term, coef = self.loss_term, self.coef
        hessian = PenalizedHessian(term.hessian, self._penalty, coef.shape[1], self._n_threads)
        gradient = term.compute_gradient()
        if self._linear_term is not None:
            gradient = gradient + self._linear_term
        gradient = gradient + self._penalty.l2 * coef
        direction = self._inner_solver.compute_direction(hessian, coef, gradient, rtol, must_stop)
        return self.search_line(direction, term.compute_predictor(direction))

    def search_line(self, direction: Array, change: Array) -> float:
        """Move along `direction`, which adds `change` to the predictor. Return as `take_step`.

        The search uses only slopes. They need no logarithms, and stay informative where objective
        values differ only by rounding.
        """
        penalty = self._penalty
        offset = 0.0 if self._linear_term is None else compute_dot(self._linear_term, direction)
        initial_slope = self.loss_term.compute_slope(change)
        initial_slope += penalty.compute_slope(self.coef, direction, 1) + offset
        if not -np.inf < initial_slope < 0:
            return 0.0
        lower = _Trial(0.0, initial_slope)
        upper = None
        step_size = 1.0
        for trial_index in range(_MAX_LINE_SEARCH_TRIALS):
            coef = self.coef + step_size * direction
            term = self.loss_term.with_step(change, step_size)
            slope = term.compute_slope(change) + (
                penalty.compute_slope(coef, direction, -1) + offset
            )
            if slope > 0:
                # A small slope can still be far past the minimum, so compare with the curvature.
                curvature = term.compute_curvature(change)
                curvature += compute_dot(penalty.l2 * direction, direction)
                if slope <= _MAX_OVERSHOOT * min(curvature * step_size, -initial_slope):
                    break
            elif slope >= _MAX_SLOPE_RATIO * initial_slope:
                break
            elif step_size == 1 and not penalty.is_smooth:
                break  # A longer step would move coefficients that landed on zero past it.
            if slope < 0:
                lower = _Trial(step_size, slope)
                if upper and upper.step_size - step_size < 0.02 * upper.step_size:
                    break  # The slope jumps across zero in this bracket.
            else:
                upper = _Trial(step_size, slope)
            step_size = _select_step_size(lower, upper, initial_slope, trial_index)
        else:
            return 0.0
        self.coef, self.loss_term = coef, term
        return -initial_slope * max(step_size, 1.0)


def _select_step_size(
    lower: _Trial, upper: _Trial | None, initial_slope: float, trial_index: int
) -> float:
    """Extrapolate from `lower`, or interpolate once `upper` brackets the minimum."""
    if upper is None:
        return lower.step_size * initial_slope / min(initial_slope - lower.slope, initial_slope / 8)
    if trial_index >= 2 and upper.step_size > 10 * lower.step_size:
        # Where the loss has little curvature, a Newton step can be orders of magnitude too long.
        if lower.step_size:
            return (lower.step_size * upper.step_size) ** 0.5
        return upper.step_size * 0.1 ** (trial_index - 1)
    # Without a safeguard, the secant method stalls where the slope is strongly nonlinear.
    low, high = (0.1, 0.9) if trial_index < 2 else (0.3, 0.7)
    fraction = min(max(lower.slope / (lower.slope - upper.slope), low), high)
    return lower.step_size + (upper.step_size - lower.step_size) * fraction
