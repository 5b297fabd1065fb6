"""The protocols between the decomposition loop and the variables, on the host or on a GPU.

The records exchanged in a round have one entry per problem. The stopping rule is therefore the same
code for both, and a GPU's transfers do not grow with the number of rows.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self, runtime_checkable

from widemargin.backends.protocols import Problems
from widemargin.core.arrays import Array, Ragged

# Shrinking keeps the variables that are within this fraction of the KKT gap of violating rho.
ACTIVE_MARGIN = 0.25


class KKTState(NamedTuple):
    """The KKT conditions of a batch at one point.

    The one-sided derivatives of the objective have one entry per variable. They are infinite in an
    infeasible direction, and empty while the variables are on a GPU. `gaps` has each problem's
    maximum of `max_left - min_right`: the violation of the maximal violating pair, if positive.

    The other arrays have shape (problems, groups). As in LIBSVM, `rho` is the multiplier of a
    group's equality constraint: the mean derivative of the free variables or, if there are none,
    the midpoint of `min_right` and `max_left`.
    """

    right_derivatives: Array
    left_derivatives: Array
    gaps: Array
    min_right: Array
    max_left: Array
    rho: Array
    free_counts: Array


class RoundPlan(NamedTuple):
    """The working set size and the stopping criteria of each problem in one round.

    Where `is_whole`, the working set is the whole problem. Otherwise it has up to `new_counts`
    violators (zero for a finished problem) and up to `kept_counts` free variables.
    """

    round_number: int
    is_trial: bool
    is_whole: Array
    new_counts: Array
    kept_counts: Array
    tolerance: Array
    max_steps: Array


class RoundResult(NamedTuple):
    """Per problem, the counts of SMO steps, of changed variables, and of those leaving a bound."""

    step_counts: Array
    moved_counts: Array
    entered_counts: Array


class Variables(Protocol):
    """The beta and the gradient of a batch."""

    @property
    def sizes(self) -> Array: ...

    @property
    def seconds_per_value(self) -> float:
        """The measured time of a gradient update, per kernel value."""

    def compute_state(self) -> KKTState: ...

    def run_round(self, state: KKTState, plan: RoundPlan) -> RoundResult:
        """Select the working sets, solve them, and update the gradient."""

    def shrink(self, state: KKTState, is_running: Array, max_fraction: float) -> Self | None:
        """Return the running problems' active set, or None unless it is below `max_fraction`."""

    def unshrink(self, active: Self) -> Array:
        """Copy back the result of `shrink`, and reconstruct the inactive variables' gradient.

        Return, for each problem, an upper bound on the number of changed variables.
        """


class ErrorTracker(Protocol):
    """Records the updates of a gradient, to estimate and to bound its rounding error."""

    def add_noise(self, squared_changes: Array, max_magnitudes: Array) -> None:
        """Record each problem's sum of (change * magnitude)^2, and its maximum magnitude."""

    def add_path(self, variables: Ragged, path_lengths: Array, update_counts: Array) -> None:
        """Record each variable's sum of |change|, and each problem's number of updates."""


@runtime_checkable
class DeviceKernel(Protocol):
    """A `Kernel` that stores the variables on its device while the loop runs."""

    def hold_variables(
        self, problems: Problems, beta: Array, gradient: Array, tracker: ErrorTracker
    ) -> AbstractContextManager[Variables]:
        """Upload the variables. On exit, `beta` and `gradient` are overwritten with the result."""
