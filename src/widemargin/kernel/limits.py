"""The step and time limits of a solve."""

from __future__ import annotations

import numpy as np

from widemargin.core.arrays import Array
from widemargin.core.monitor import Monitor

_UNLIMITED = 2**62
# Without `max_iter`, a work limit guarantees termination. Solvable problems stay far below it.
_BASE_WORK_LIMIT = 20_000_000
_WORK_LIMIT_PER_VARIABLE = 2_000
_MIN_WORK_PER_ROUND = 1_000


class Limits:
    """Limits for problems of these `sizes`, which may use `time_fraction` of the remaining time."""

    def __init__(self, sizes: Array, max_iter: int, monitor: Monitor, time_fraction: float) -> None:
        self.monitor = monitor
        self.timed_out = False
        self.steps, self._work = np.zeros((2, len(sizes)), np.int64)
        work_limits = _BASE_WORK_LIMIT + _WORK_LIMIT_PER_VARIABLE * sizes
        self._max_work = _UNLIMITED if max_iter >= 0 else work_limits
        self._max_steps = max_iter if max_iter >= 0 else _UNLIMITED
        self._reserved_seconds = monitor.get_reserved_seconds(time_fraction)
        self._initial_remaining_seconds = monitor.get_remaining_seconds()

    @property
    def elapsed_seconds(self) -> float:
        """The time since construction. It is defined only for a finite `max_time`."""
        return self._initial_remaining_seconds - self.monitor.get_remaining_seconds()

    @property
    def remaining_steps(self) -> Array:
        return self._max_steps - self.steps

    @property
    def is_stalled(self) -> Array:
        return self._work >= self._max_work

    @property
    def is_exhausted(self) -> Array:
        return (self.steps >= self._max_steps) | self.is_stalled | self.timed_out

    def record_steps(self, steps: Array) -> None:
        self.steps += steps
        self._work += np.where(steps > 0, np.maximum(steps, _MIN_WORK_PER_ROUND), 0)

    def is_past_deadline(self, cleanup_seconds: float = 0.0) -> bool:
        return self.monitor.get_remaining_seconds() < self._reserved_seconds + cleanup_seconds

    def check_timeout(self, cleanup_seconds: float = 0.0) -> None:
        self.timed_out = self.is_past_deadline(cleanup_seconds)
