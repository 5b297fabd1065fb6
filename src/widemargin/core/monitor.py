"""A fit's deadline and progress."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack

import numpy as np

from widemargin.core.arrays import Array
from widemargin.core.progress import display_progress

_LOG_INTERVAL_SECONDS = 2.0


class Monitor:
    """Tracks the time left of `max_time`. As a context manager, shows progress if `verbose`."""

    def __init__(
        self, title: str = "", max_time: float | None = None, verbose: bool = False
    ) -> None:
        self._title = title
        self._verbose = verbose
        self._deadline = math.inf if max_time is None else time.monotonic() + max_time
        self._display = ExitStack()
        self.stage = ""
        self.status = "starting"

    def __enter__(self) -> Monitor:
        if self._verbose:
            self._display.enter_context(display_progress(self._format_line, _LOG_INTERVAL_SECONDS))
        return self

    def __exit__(self, *_: object) -> None:
        self._display.close()

    def get_remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def get_reserved_seconds(self, fraction: float) -> float:
        """Return the seconds to reserve for later work, if the next may use `fraction` of them."""
        remaining = self.get_remaining_seconds()
        return max(remaining, 0) * (1 - fraction) if math.isfinite(remaining) else 0.0

    def report(self, steps: Array | int, metric_name: str, values: Array | float) -> None:
        """Set the status to the sum of `steps` and the maximum of `values`."""
        if self._verbose:
            self.status = f"{np.sum(steps):,} steps  {metric_name} {np.max(values):.2e}"

    def _format_line(self, elapsed_seconds: float) -> str:
        fields = self._title, f"{elapsed_seconds:.1f} s", self.stage, self.status
        return "  ".join(filter(None, fields))
