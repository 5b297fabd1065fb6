"""The `Variables` protocol of the decomposition loop, implemented in host memory."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from widemargin.backends.decomposition import ACTIVE_MARGIN, KKTState, RoundPlan, RoundResult
from widemargin.backends.protocols import HostKernel, Kernel, Problems
from widemargin.core.arrays import Array, Ragged, get_segment_sizes, reduce_segments
from widemargin.kernel.rounding_error import RoundingErrorTracker
from widemargin.kernel.working_set_selection import (
    broadcast_to_variables,
    compute_kkt_state,
    find_active_variables,
    select_working_sets,
)


@dataclass
class Iterate:
    """A point, its gradient, and the round in which each variable was last selected."""

    problems: Problems
    beta: Array
    gradient: Array
    last_selected: Array

    def take(self, indices: Array) -> Iterate:
        columns = (self.beta, self.gradient, self.last_selected)
        return Iterate(self.problems.take(indices), *(column[indices] for column in columns))

    def compute_state(self) -> KKTState:
        return compute_kkt_state(self.problems, self.beta, self.gradient)


@dataclass
class GradientUpdater:
    """Adds kernel products to a gradient, and measures their throughput."""

    kernel: Kernel
    seconds: float = 0.0
    value_count: float = 0.0

    def update_gradient(
        self, iterate: Iterate, sources: Ragged, change: Array, targets: Array | None = None
    ) -> None:
        """Add K @ `change` to the gradient, at the indices `targets` or else everywhere."""
        variables = iterate.problems.variables
        rows = variables if targets is None else variables.take(targets)
        start_time = time.monotonic()
        product = self.kernel.multiply(rows, sources, change)
        iterate.gradient[slice(None) if targets is None else targets] += product
        self.seconds += time.monotonic() - start_time
        self.value_count += float(
            get_segment_sizes(rows.offsets) @ get_segment_sizes(sources.offsets)
        )


@dataclass
class HostVariables:
    """Implements `Variables` by updating `iterate` in place."""

    iterate: Iterate
    updater: GradientUpdater
    tracker: RoundingErrorTracker
    # In the result of `shrink`, the mask of these variables among those of the parent.
    parent_mask: Array = field(default_factory=lambda: np.empty(0, bool))

    @property
    def sizes(self) -> Array:
        return get_segment_sizes(self.iterate.problems.offsets)

    @property
    def seconds_per_value(self) -> float:
        return self.updater.seconds / max(self.updater.value_count, 1)

    def compute_state(self) -> KKTState:
        return self.iterate.compute_state()

    def run_round(self, state: KKTState, plan: RoundPlan) -> RoundResult:
        iterate = self.iterate
        is_selected = plan.is_whole.repeat(self.sizes)
        is_partial = plan.new_counts > 0
        if is_partial.any():
            counts = plan.new_counts, plan.kept_counts
            is_selected |= select_working_sets(
                iterate.problems, state, *counts, iterate.last_selected, plan.round_number
            )
        selected = np.flatnonzero(is_selected)
        subproblems = iterate.problems.take(selected)
        beta = iterate.beta[selected]
        # Subtracting rho keeps the gradient's significant digits when SMO casts it to float32.
        rho = broadcast_to_variables(subproblems, state.rho)
        gradient = iterate.gradient[selected] - rho
        criteria = plan.tolerance, plan.max_steps
        step_counts = cast(HostKernel, self.updater.kernel).solve_subproblems(
            subproblems, beta, gradient, *criteria, plan.is_whole, is_trial=plan.is_trial
        )

        change = beta - iterate.beta[selected]
        moved = selected[change != 0]
        sources, change = iterate.problems.variables.take(moved), change[change != 0]
        moved_counts = get_segment_sizes(sources.offsets)
        iterate.beta[selected] = beta
        if is_partial.any():
            pending = np.flatnonzero(is_partial.repeat(moved_counts))
            self.updater.update_gradient(iterate, sources.take(pending), change[pending])
        if plan.is_whole.any():
            is_current = plan.is_whole.repeat(get_segment_sizes(subproblems.offsets))
            iterate.gradient[selected[is_current]] = (gradient + rho)[is_current]
        self.tracker.record_update(sources, change)
        was_at_bound = state.right_derivatives[moved] != state.left_derivatives[moved]
        entered_counts = reduce_segments(np.add, was_at_bound.astype(np.int64), sources.offsets)
        return RoundResult(step_counts, moved_counts, entered_counts)

    def shrink(
        self, state: KKTState, is_running: Array, max_fraction: float
    ) -> HostVariables | None:
        margins = np.where(is_running, ACTIVE_MARGIN * state.gaps, -np.inf)
        is_active = find_active_variables(self.iterate.problems, state, margins)
        if np.count_nonzero(is_active) >= max_fraction * len(is_active):
            return None
        active = self.iterate.take(np.flatnonzero(is_active))
        return HostVariables(active, self.updater, self.tracker, is_active)

    def unshrink(self, active: HostVariables) -> Array:
        iterate = self.iterate
        indices = np.flatnonzero(active.parent_mask)
        change = active.iterate.beta - iterate.beta[indices]
        iterate.beta[indices] = active.iterate.beta
        iterate.gradient[indices] = active.iterate.gradient
        iterate.last_selected[indices] = active.iterate.last_selected
        moved = np.flatnonzero(change)
        sources = active.iterate.problems.variables.take(moved)
        inactive = np.flatnonzero(~active.parent_mask)
        self.updater.update_gradient(iterate, sources, change[moved], inactive)
        return get_segment_sizes(sources.offsets)
