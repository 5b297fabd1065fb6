"""The optimality certificate of a fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

# In order of decreasing severity.
Reason = Literal["max_time", "max_iter", "separable", "stalled", "precision", "converged"]


def get_worst_reason(reasons: list[str]) -> Reason:
    """Return the most severe of `reasons`, for a model that combines several fits."""
    return next(reason for reason in get_args(Reason) if reason in reasons)


@dataclass(frozen=True)
class Certificate:
    """How close a fit is to its optimum, computed in float64.

    Attributes
    ----------
    converged : bool
        Whether the fit met its tolerance. For a kernel SVM, this includes worst-case rounding.
    objective : float
        The minimized objective, summed over class pairs. For a kernel SVM, the dual objective.
    duality_gap : float or None
        An upper bound on the objective's distance from the optimum. None where the kernel is
        indefinite, since no such bound exists there.
    kkt_violation : float
        The worst violation of the optimality conditions, intercept included. For a linear
        estimator, the largest entry of the objective's smallest subgradient.
    reason : str
        Why the solver stopped: "converged", "max_time", "max_iter", "precision" (float64 cannot
        resolve the tolerance on this problem), "stalled" (the solver's internal iteration limit)
        or "separable" (an unpenalized model has no optimum).
    method : str
        The algorithm that was used.
    gap_is_estimate : bool
        True without a penalty, where no bound exists and the gap is Newton's estimate.
    """

    converged: bool
    objective: float
    duality_gap: float | None
    kkt_violation: float
    reason: Reason
    method: str
    gap_is_estimate: bool = False
