"""The duality gap of a linear model, which bounds its distance from the optimal objective.

Any residuals in the domain of the loss's conjugate give a lower bound if they are dual feasible:
they sum to zero under an unpenalized intercept, and their gradient is within l1 under a pure L1
penalty. Scaling them down meets both conditions. The gap is then the sum of two nonnegative terms,
one for the loss and one for the penalty.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy import linalg

from widemargin.core.arrays import Array
from widemargin.linear.penalties import Penalty


class CertifiableLoss(Protocol):
    """A loss at one iterate, in float64 and summed over all rows."""

    @property
    def output_count(self) -> int: ...

    def recompute_scores(self, coef: Array) -> Self:
        """Return a copy without accumulated rounding in the scores. It may keep the residuals."""

    def scale_residuals(self, factors: Array) -> Self:
        """Return a copy with one factor applied to each group of `Loss.assign_groups`."""

    def compute_value(self) -> float: ...

    def compute_gap(self) -> float:
        """Return the loss's term of the duality gap."""

    def compute_gradient(self) -> Array:
        """Return the gradient with respect to the coefficients."""

    def sum_residuals_by_group(self) -> Array: ...


class Optimality(NamedTuple):
    objective: float
    gap: float
    kkt_violation: float


def _compute_balancing_factors(group_sums: Array) -> Array:
    """Return a factor, at most 1, for each group, that makes each output's residuals sum to 0."""
    if group_sums.shape[1] == 1:
        sizes = np.abs(group_sums[:, 0])
        return np.divide(sizes.min(), sizes, out=np.ones(2), where=sizes > 0)
    # The sums are the rates of a Markov chain, and the factors are its stationary distribution.
    rates = group_sums / (np.abs(group_sums).max() or 1.0)
    equations = np.vstack([rates.T, np.ones(len(rates))])
    imbalances = np.append(rates.sum(axis=0), 0)
    factors = 1 - linalg.lstsq(equations, imbalances, check_finite=False, lapack_driver="gelsy")[0]
    return np.maximum(factors, 0) / factors.max()


def certify(term: CertifiableLoss, penalty: Penalty, coef: Array) -> Optimality:
    """Measure optimality from fresh scores. Without a penalty, only the trivial bound exists."""
    term = term.recompute_scores(coef)
    objective = term.compute_value() + penalty.compute_value(coef)
    violation = penalty.compute_kkt_violation(coef, term.compute_gradient())
    if penalty.is_zero:
        return Optimality(objective, objective, violation)
    is_free = penalty.is_unpenalized
    if is_free[-1]:
        term = term.scale_residuals(_compute_balancing_factors(term.sum_residuals_by_group()))
    gradient = term.compute_gradient()
    scale = penalty.compute_feasible_scale(gradient)
    if scale != 1:
        term = term.scale_residuals(np.full(max(2, term.output_count), scale))
    gap = term.compute_gap() + penalty.compute_gap(coef, scale * gradient)
    gap += abs(scale * float(np.vdot(gradient[is_free], coef[is_free])))
    # Losses and penalties are nonnegative, so the objective itself is also a bound.
    return Optimality(objective, min(gap, objective), violation)
