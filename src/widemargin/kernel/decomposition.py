"""The decomposition method: minimize a batch of duals in one precision, by working sets.

Each round selects KKT violators and free variables, solves that subproblem by SMO, and updates the
gradient with the kernel rows of the variables that changed. Once many variables are at their
bounds, the loop shrinks: it recurses on the active set, and then reconstructs the gradient of the
other variables in one product. Ideally that costs one kernel value per support vector and row.

The loop reads only per-problem statistics. The variables are accessed through the `Variables`
protocol, in host memory or on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from widemargin.backends.decomposition import DeviceKernel, KKTState, RoundPlan, Variables
from widemargin.backends.protocols import MAX_NOISE_FACTOR, Kernel
from widemargin.core.arrays import Array
from widemargin.kernel.host_variables import GradientUpdater, HostVariables, Iterate
from widemargin.kernel.limits import Limits
from widemargin.kernel.rounding_error import RoundingErrorTracker

# Returns each problem's tolerance for its KKT gap.
ToleranceFunction = Callable[[KKTState], Array]

# These were tuned on the benchmark. Each is within about 20% of the best time over a wide range.
_MAX_UNDECOMPOSED_SIZE = 384  # A problem with at most this many variables is a single working set.
_VIOLATOR_COUNT_RANGE = (4.0, 10.0)  # Per working set, in units of sqrt(problem size).
_VIOLATORS_PER_ENTERED_VARIABLE = 5.0
_GAP_REDUCTION_RANGE = (0.05, 0.25)  # The fraction of the gap left by a late and an early round.
_MAX_ACTIVE_FRACTION = 0.7  # Shrink if the active set is below this fraction of the variables.
_SHRUNK_GAP_REDUCTION = 0.1  # Unshrink once the gap has fallen to this fraction.
_WARM_START_CHUNK_COUNT = 32


class _WorkingSetSchedule:
    """Adapts each problem's working set size and subproblem tolerance to its earlier rounds."""

    def __init__(self, problem_count: int, max_size: int) -> None:
        self._max_size = max_size
        self._entered_counts, self._total_steps, self._total_moves = np.zeros((3, problem_count))
        self.gap_reduction = np.full(problem_count, _GAP_REDUCTION_RANGE[1])

    def compute_counts(self, sizes: Array, free_counts: Array) -> tuple[Array, Array]:
        """Return the number of violators to select, and the number of free variables to keep."""
        count_range = np.outer(_VIOLATOR_COUNT_RANGE, np.sqrt(sizes))
        new_counts = np.clip(_VIOLATORS_PER_ENTERED_VARIABLE * self._entered_counts, *count_range)
        # An SMO step updates two variables. If each needs many steps, they are strongly coupled and
        # must be solved together. If one step suffices, keeping them only enlarges the Gram block.
        coupling = (2 * self._total_steps + 2) / (self._total_moves + 2)
        kept_counts = np.minimum(free_counts, 0.7 * new_counts * coupling**3)
        new_counts = np.maximum(new_counts, kept_counts / 3)
        new_counts = np.clip(new_counts, 64, self._max_size // 2).astype(np.int64)
        return new_counts, np.minimum(kept_counts, self._max_size - new_counts).astype(np.int64)

    def record_round(self, step_counts: Array, moved_counts: Array, entered_counts: Array) -> None:
        self._total_steps += step_counts
        self._total_moves += moved_counts
        self._entered_counts = np.where(step_counts, entered_counts, self._entered_counts)
        # While many variables still leave their bounds, a tight subproblem tolerance wastes steps.
        fraction = 0.7 * entered_counts / np.maximum(moved_counts, 1)
        reduction = np.clip(fraction, *_GAP_REDUCTION_RANGE)
        self.gap_reduction = np.where(step_counts, reduction, self.gap_reduction)


class Decomposition:
    """One run of the decomposition method, on the problems for which `is_running` is set."""

    _uses_shrinking = True

    def __init__(
        self, kernel: Kernel, get_tolerance: ToleranceFunction, limits: Limits, is_running: Array
    ) -> None:
        self._kernel = kernel
        self._get_tolerance = get_tolerance
        self._limits = limits
        self._is_running = is_running.copy()
        self._schedule = _WorkingSetSchedule(len(is_running), kernel.max_working_set_size)
        self._updater = GradientUpdater(kernel)
        self._round_count = 0
        # The kernel values that unshrinking will need. Time for them is reserved from `max_time`.
        self._deferred_value_count = 0.0
        self.tracker = RoundingErrorTracker(kernel, len(is_running))

    def initialize_gradient(self, iterate: Iterate, previous_beta: Array) -> None:
        """Update the gradient from `previous_beta`. On a timeout, the remaining entries get NaN."""
        change = iterate.beta - previous_beta
        moved = np.flatnonzero(change)
        if not len(moved):
            return
        sources = iterate.problems.variables.take(moved)
        self.tracker.record_update(sources, change[moved])
        if self._limits.monitor.get_remaining_seconds() == np.inf:
            self._updater.update_gradient(iterate, sources, change[moved])
            return
        for first in range(min(_WARM_START_CHUNK_COUNT, len(change))):
            targets = np.arange(first, len(change), _WARM_START_CHUNK_COUNT)
            if self._limits.timed_out:
                iterate.gradient[targets] = np.nan
            else:
                self._updater.update_gradient(iterate, sources, change[moved], targets)
                self._limits.check_timeout()

    def run(self, iterate: Iterate, stopping_gaps: Array | float = 0.0) -> KKTState:
        """Iterate until each gap is within its tolerance, `stopping_gaps` or the rounding noise."""
        if not isinstance(self._kernel, DeviceKernel):
            host_variables = HostVariables(iterate, self._updater, self.tracker)
            return self._run_rounds(host_variables, stopping_gaps)
        with self._kernel.hold_variables(
            iterate.problems, iterate.beta, iterate.gradient, self.tracker
        ) as variables:
            self._run_rounds(variables, stopping_gaps)
        return iterate.compute_state()

    def _run_rounds(
        self, variables: Variables, stopping_gaps: Array | float, inactive_counts: Array | int = 0
    ) -> KKTState:
        """Run the loop on `variables`, from which shrinking has removed `inactive_counts`."""
        previous_gaps = None  # Set only directly after a round.
        while True:
            state = variables.compute_state()
            noise = self.tracker.noise
            tolerance = np.maximum(self._get_tolerance(state), noise)
            if previous_gaps is not None:
                # Near the noise level, a round that fails to halve the gap is fitting roundoff.
                has_progressed = (state.gaps < previous_gaps / 2) | (state.gaps <= tolerance)
                self._is_running &= has_progressed | ~(state.gaps < MAX_NOISE_FACTOR * noise)
            is_running = self._is_running & (state.gaps > np.maximum(tolerance, stopping_gaps))
            is_running &= ~self._limits.is_exhausted
            if not is_running.any():
                return state
            may_shrink = self._uses_shrinking and variables.sizes.sum() > _MAX_UNDECOMPOSED_SIZE
            if may_shrink and previous_gaps is not None:
                active = variables.shrink(state, is_running, _MAX_ACTIVE_FRACTION)
                if active:
                    deferred_count = self._deferred_value_count
                    inner_gaps = np.maximum(stopping_gaps, _SHRUNK_GAP_REDUCTION * state.gaps)
                    removed_counts = variables.sizes - active.sizes
                    self._run_rounds(active, inner_gaps, inactive_counts + removed_counts)
                    deferred_count += float((variables.unshrink(active) * inactive_counts).sum())
                    self._deferred_value_count = deferred_count
                    previous_gaps = None
                    continue
            moved_counts = self._run_round(variables, state, is_running, tolerance, stopping_gaps)
            self._deferred_value_count += float((moved_counts * inactive_counts).sum())
            self._limits.check_timeout(self._deferred_value_count * variables.seconds_per_value)
            self._limits.monitor.report(self._limits.steps, "violation", state.gaps)
            previous_gaps = state.gaps

    def _run_round(
        self,
        variables: Variables,
        state: KKTState,
        is_running: Array,
        tolerance: Array,
        stopping_gaps: Array | float,
    ) -> Array:
        """Solve one working set per running problem, and return the counts of changed variables."""
        sizes = variables.sizes
        capacity = self._kernel.max_working_set_size
        # On an easy problem, plain SMO over all variables is faster than decomposition.
        is_trial = (
            not self._limits.steps.any()
            and _MAX_UNDECOMPOSED_SIZE < sizes.max() <= self._kernel.max_trial_size
        )
        if is_trial or sizes.max() <= min(_MAX_UNDECOMPOSED_SIZE, capacity):
            is_whole = is_running
            new_counts = kept_counts = np.zeros(len(sizes), np.int64)
        else:
            free_counts = state.free_counts.sum(axis=1)
            new_counts, kept_counts = self._schedule.compute_counts(sizes, free_counts)
            max_whole_sizes = np.minimum(1.3 * (new_counts + kept_counts), capacity)
            is_whole = is_running & (sizes <= max_whole_sizes)
            new_counts = np.where(is_running & ~is_whole, new_counts, 0)
        reduced_gaps = np.maximum(stopping_gaps / 2, self._schedule.gap_reduction * state.gaps)
        self._round_count += 1
        plan = RoundPlan(
            round_number=self._round_count,
            is_trial=is_trial,
            is_whole=is_whole,
            new_counts=new_counts,
            kept_counts=kept_counts,
            # The subproblem's own gradient is rounded too, so it is solved slightly more tightly.
            tolerance=0.9 * np.maximum(tolerance, np.where(is_whole, stopping_gaps, reduced_gaps)),
            max_steps=self._limits.remaining_steps,
        )
        result = variables.run_round(state, plan)
        self._limits.record_steps(result.step_counts)
        # If no variable changed, the remaining steps are too small to represent in float64.
        self._is_running &= ~is_running | (result.moved_counts > 0)
        if new_counts.any():
            self._schedule.record_round(*result)
        return result.moved_counts
