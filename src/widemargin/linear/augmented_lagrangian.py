"""The augmented Lagrangian method, which minimizes a nonsmooth loss through smooth subproblems.

Each subproblem's multipliers are the residuals at the previous one's solution. A larger penalty
parameter rho moves them further but needs more Newton steps, so rho adapts to the step count.
"""

from __future__ import annotations

from widemargin.linear.newton import Newton
from widemargin.linear.objective import LossTerm

# A subproblem is solved once the decrement is this fraction of its proximal term, or is rounding.
_INNER_TOLERANCE = 0.3
_ROUNDOFF = 1e-16
_RHO_FACTOR = 4.0
_MAX_STEPS_TO_INCREASE_RHO = 8
_MIN_STEPS_TO_DECREASE_RHO = 25
# On nearly separable data, each step from a cold start brings only a row or two onto the margin.
# A much smaller rho activates them all at once, and larger values then release them quickly.
_MAX_COLD_START_STEPS = 8
_COLD_START_RHO_DIVISOR = 300.0


class AugmentedLagrangian:
    """The schedule of subproblems. `is_cold_start` means that the initial multipliers are zero."""

    def __init__(self, *, is_cold_start: bool = True, max_rho: float = 1e7) -> None:
        self._is_cold_start, self._max_rho = is_cold_start, max_rho
        self._rho = 1.0
        self._step_count = 0

    def update[Term: LossTerm](
        self, newton: Newton[Term], decrement: float, objective: float
    ) -> bool:
        """Record a Newton step, and return whether `newton` was given a new subproblem."""
        self._step_count += 1
        term = newton.loss_term
        tolerance = max(_INNER_TOLERANCE * term.compute_proximal_term(), _ROUNDOFF * objective)
        if is_solved := decrement <= tolerance:
            if self._step_count <= _MAX_STEPS_TO_INCREASE_RHO:
                self._rho = min(self._rho * _RHO_FACTOR, self._max_rho)
            elif self._step_count >= _MIN_STEPS_TO_DECREASE_RHO:
                self._rho /= _RHO_FACTOR
            self._is_cold_start = False
        elif self._is_cold_start and self._step_count >= _MAX_COLD_START_STEPS:
            self._rho /= _COLD_START_RHO_DIVISOR
        else:
            return False
        self._step_count = 0
        newton.loss_term = term.with_smoothing(self._rho, update_multipliers=is_solved)
        return True
