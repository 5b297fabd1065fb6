"""Convergence and divergence criteria. `costs[k]` is the batch cost after k steps."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from widemargin.core.arrays import Array

# Fast divergence: the cost stays this far above the initial cost for this many steps, which is
# longer than one bad batch or a transient spike.
_EXPLOSION_FACTOR = 1e3
_EXPLOSION_STEPS = 10
# Slow divergence: the cost is this far above the initial cost and grows at least geometrically for
# this many steps. Neither noise nor the drift between two optima does that.
_GROWTH_FACTOR = 2.0
_GROWTH_STEPS = 30
_MIN_GROWTH_RATIO = 0.999  # Below 1 to allow for rounding error.
# Oscillation: the median cost of this many final steps is this far above the initial cost.
_OSCILLATION_FACTOR = 3.0
_OSCILLATION_STEPS = 20


class DivergenceError(ValueError):
    """The cost grew without bound or became NaN. `step` is the number of steps until then."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


def find_divergence(
    costs: Array, first_step: int, get_max_initial_cost: Callable[[], float], is_final: bool = False
) -> tuple[int, int] | None:
    """Return the steps at which divergence began and was confirmed, or None.

    Steps before `first_step` were already checked. `get_max_initial_cost` is expensive, so it is
    called only if the costs diverge relative to the first batch's.
    """
    offset = max(first_step - _GROWTH_STEPS - 2, 0)
    recent = costs[offset:]
    with np.errstate(all="ignore"):
        growth = np.diff(np.log(recent), prepend=[np.nan])
        is_geometric = (growth > 0) & (growth > _MIN_GROWTH_RATIO * np.roll(growth, 1))

    def find_event(initial_cost: float) -> tuple[int, int] | None:
        # An initial cost near zero, as at an optimum, gives no usable scale.
        is_huge = recent > _EXPLOSION_FACTOR * max(abs(initial_cost), 1)
        is_growing = is_geometric & (recent > _GROWTH_FACTOR * abs(initial_cost))
        tests = (~np.isfinite(recent), 1), (is_huge, _EXPLOSION_STEPS), (is_growing, _GROWTH_STEPS)
        events = []
        for flags, length in tests:  # Find the first `length` consecutive true flags.
            totals = np.r_[0, flags.cumsum()]
            starts = offset + np.flatnonzero(totals[length:] - totals[:-length] == length)
            events += [(start, start + length - 1) for start in starts[:1].tolist()]
        if not events and is_final and is_huge[-2:].all():  # The run ended before confirmation.
            return len(costs) - int(np.r_[is_huge[::-1], False].argmin()), len(costs) - 1
        return min(events, key=lambda event: event[1], default=None)

    return find_event(get_max_initial_cost()) if find_event(costs[0]) else None


def is_oscillating(costs: Array, get_max_initial_cost: Callable[[], float]) -> bool:
    """Return whether a finished run's final costs are far above its initial cost."""
    median = np.median(costs[-min(_OSCILLATION_STEPS, len(costs) // 2 + 1) :])
    exceeds_first_batch = median > max(_OSCILLATION_FACTOR * abs(costs[0]), 1)
    return bool(exceeds_first_batch and median > _OSCILLATION_FACTOR * get_max_initial_cost())


def find_convergence(costs: Array, first_step: int, origin: int, period: int, tol: float) -> int:
    """Return the end of the first epoch whose mean cost changed by less than `tol`, or 0.

    Epochs have `period` steps from step `origin`. Those up to `first_step` were already checked.
    """
    start = origin + max((first_step - origin) // period - 1, 0) * period
    epoch_count = (len(costs) - start) // period
    with np.errstate(invalid="ignore"):
        means = costs[start : start + epoch_count * period].reshape(-1, period).mean(axis=1)
        converged = np.flatnonzero(np.abs(np.diff(means)) < tol)
    return start + (int(converged[0]) + 2) * period if len(converged) else 0
