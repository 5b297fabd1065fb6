"""When a working-set solver switches between SMO and Newton steps.

All times are estimates from a cost model, never measurements, so that results are reproducible.
"""

from __future__ import annotations

from widemargin.backends.common import newton

SMO_STEPS_PER_VARIABLE = 12  # Between Newton steps. A well-conditioned set needs about one.
ROUND_BUDGET_NS = 2e8  # For one working set, before the decomposition loop resumes.
_MIN_NEWTON_BUDGET_NS = 5e6


def is_newton_worthwhile(free_count: int, smo_ns: float, newton_ns: float = 0.0) -> bool:
    """Return whether to start Newton steps on a working set with `free_count` free variables.

    `smo_ns` is the SMO time since the last Newton phase, and `newton_ns` is the time that the
    current phase has spent on other working sets.
    """
    return free_count > 1 and newton_ns + newton.estimate_startup_cost(free_count) < 2 * smo_ns


def compute_newton_budget(spent_ns: float) -> float:
    """Return the nanoseconds allowed for Newton steps, after `spent_ns` in this round."""
    return min(_MIN_NEWTON_BUDGET_NS + 2 * spent_ns, ROUND_BUDGET_NS)
