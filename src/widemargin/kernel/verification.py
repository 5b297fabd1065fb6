"""Recompute in float64 each gradient entry whose error bound could change the certificate."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from widemargin.backends.decomposition import KKTState
from widemargin.backends.protocols import Gram, Kernel
from widemargin.core.arrays import Array, get_segment_sizes, reduce_segments
from widemargin.kernel.host_variables import Iterate
from widemargin.kernel.products import LinearProduct, Product, create_product
from widemargin.kernel.rounding_error import FLOAT64_ROUNDOFF, RoundingErrorTracker
from widemargin.kernel.working_set_selection import broadcast_to_variables

# An entry is not recomputed if its error bound is below both of these.
_NEGLIGIBLE_TOLERANCE_FRACTION = 0.01
_NEGLIGIBLE_ERROR = 1e-8
# All support vectors are recomputed if that fits this budget, or if the bound on the objective's
# relative error exceeds this fraction of the tolerance.
_FULL_RECOMPUTE_BUDGET_NS = 5e6
_OBJECTIVE_TOLERANCE_FRACTION = 1e-3
_MIN_BOUND_REDUCTION = 1.25  # An entry is recomputed only if its bound shrinks by this factor.


def estimate_noise_floor(exact: Kernel, iterate: Iterate) -> Array:
    """Return the typical error of a float64 gradient, below which iteration makes no progress."""
    problems = iterate.problems
    support = np.flatnonzero(iterate.beta)
    tracker = RoundingErrorTracker(exact, len(problems.epsilon))
    tracker.record_update(problems.variables.take(support), iterate.beta[support])
    max_linear_terms = reduce_segments(np.maximum, np.abs(problems.linear), problems.offsets)
    return tracker.noise + exact.roundoff * max_linear_terms


def bound_violations(iterate: Iterate, state: KKTState, errors: Array) -> Array:
    """Return, per problem, an upper bound on the true KKT violation at `state.rho`."""
    problems = iterate.problems
    rho = broadcast_to_variables(problems, state.rho)
    with np.errstate(invalid="ignore"):
        excesses = state.left_derivatives + errors - rho, rho - (state.right_derivatives - errors)
    bounds = np.zeros(len(state.gaps))
    for group in range(problems.n_groups):
        above_rho, below_rho = (
            reduce_segments(
                np.maximum, np.where(problems.groups == group, excess, 0), problems.offsets
            )
            for excess in excesses
        )
        bounds = np.maximum(bounds, np.maximum(above_rho, 0) + np.maximum(below_rho, 0))
    return bounds


class _Checkpoint(NamedTuple):
    beta: Array
    gradient: Array
    errors: Array
    objectives: Array
    objective_errors: Array


class Verifier:
    """Recomputes gradient entries of `iterate`, and tightens their `errors` bounds, in place.

    It keeps a checkpoint of the last verified point. An entry that was accurate there needs only
    the kernel values of the variables that have changed since.
    """

    def __init__(self, gram: Gram, iterate: Iterate, errors: Array) -> None:
        self._gram = gram
        self._iterate = iterate
        self._errors = errors
        self._sizes = get_segment_sizes(iterate.problems.offsets)
        self._checkpoint: _Checkpoint | None = None

    def verify(self, state: KKTState, tolerances: Array, is_approximate: Array) -> KKTState:
        """Recompute what the objective needs, and each entry that may be a maximal violator.

        Where `is_approximate`, recompute only the pair with the maximum estimated violation.
        """
        iterate, errors, sizes = self._iterate, self._errors, self._sizes
        max_errors = _NEGLIGIBLE_TOLERANCE_FRACTION * tolerances
        errors[np.isnan(errors)] = np.inf
        is_pending = errors > np.minimum(max_errors, _NEGLIGIBLE_ERROR).repeat(sizes)
        if not is_pending.any():
            return state
        product = create_product(self._gram, iterate.problems, iterate.beta, max_errors)
        float64_errors = product.bound_errors(iterate.problems.variables)
        is_pending &= errors > _MIN_BOUND_REDUCTION * float64_errors
        is_pending &= ~np.isnan(iterate.gradient)  # A timeout left these uncomputed.

        # The objective is integrated from the checkpoint, where only changed variables contribute.
        # If that is not accurate enough, it is integrated from zero, over all support vectors.
        support_costs = get_segment_sizes(product.sources.offsets) ** 2 * self._gram.exact.cost
        is_cheap = support_costs < _FULL_RECOMPUTE_BUDGET_NS
        for origin in [self._checkpoint.beta, 0.0] if self._checkpoint else [0.0]:
            objectives, objective_errors = self.compute_objectives()
            max_objective_errors = _OBJECTIVE_TOLERANCE_FRACTION * tolerances * np.abs(objectives)
            is_required = is_cheap | ((objective_errors > max_objective_errors) & ~is_approximate)
            is_selected = is_pending & (iterate.beta != origin) & is_required.repeat(sizes)
            if is_selected.any():
                state = self._recompute(product, is_selected, max_errors)
                is_pending &= ~is_selected
        margins = np.where(is_approximate.repeat(sizes), 0, errors)
        while (is_selected := is_pending & self._find_candidates(state, margins)).any():
            state = self._recompute(product, is_selected, max_errors)
            is_pending &= ~is_selected
        point = iterate.beta.copy(), iterate.gradient.copy(), errors.copy()
        self._checkpoint = _Checkpoint(*point, *self.compute_objectives())
        return state

    def verify_uncertified(self, state: KKTState, tolerances: Array) -> KKTState:
        """Recompute fixed variables and maximal violators whose errors may exceed `tolerances`."""
        iterate, problems = self._iterate, self._iterate.problems
        is_pending = ~(self._errors <= tolerances.repeat(self._sizes)) & ~np.isnan(iterate.gradient)
        if not is_pending.any():
            return state
        max_errors = _NEGLIGIBLE_TOLERANCE_FRACTION * tolerances
        product = create_product(self._gram, problems, iterate.beta, max_errors)
        is_fixed = problems.lower == problems.upper
        while (is_selected := is_pending & (is_fixed | self._find_candidates(state, 0.0))).any():
            state = self._recompute(product, is_selected, max_errors)
            is_pending &= ~is_selected
        return state

    def compute_objectives(self) -> tuple[Array, Array]:
        """Return each problem's objective, and a bound on its error due to gradient errors."""
        problems, beta = self._iterate.problems, self._iterate.beta
        epsilons = problems.epsilon.repeat(self._sizes)

        def integrate_from(origin: _Checkpoint) -> tuple[Array, Array]:
            """Apply the trapezoidal rule, which is exact for a quadratic."""
            change = beta - origin.beta
            terms = change * (origin.gradient + self._iterate.gradient) / 2
            terms += epsilons * (np.abs(beta) - np.abs(origin.beta))
            errors = np.abs(change) * np.where(change, origin.errors + self._errors, 0) / 2
            return (
                origin.objectives + reduce_segments(np.add, terms, problems.offsets),
                origin.objective_errors + reduce_segments(np.add, errors, problems.offsets),
            )

        zero = np.zeros(1)
        objectives, errors = integrate_from(_Checkpoint(zero, problems.linear, zero, zero, zero))
        if not self._checkpoint:
            return objectives, errors
        updated, updated_errors = integrate_from(self._checkpoint)
        is_better = updated_errors < errors
        return np.where(is_better, updated, objectives), np.where(is_better, updated_errors, errors)

    def _find_candidates(self, state: KKTState, margins: Array | float) -> Array:
        """Return the mask of variables within `margins` of their group's maximal violating pair."""
        min_right = broadcast_to_variables(self._iterate.problems, state.min_right)
        max_left = broadcast_to_variables(self._iterate.problems, state.max_left)
        with np.errstate(invalid="ignore"):
            is_candidate = state.right_derivatives - margins <= min_right
            is_candidate |= state.left_derivatives + margins >= max_left
        return is_candidate | np.isinf(margins)

    def _recompute(
        self, product: Product | LinearProduct, is_selected: Array, max_errors: Array
    ) -> KKTState:
        """Recompute the entries in the mask `is_selected`, and return the new KKT state."""
        iterate, problems = self._iterate, self._iterate.problems
        if self._checkpoint and isinstance(product, Product):
            # Entries that were accurate at the checkpoint are updated from there.
            beta, gradient, errors, *_ = self._checkpoint
            is_accurate = errors <= max_errors.repeat(self._sizes)
            if len(indices := np.flatnonzero(is_selected & is_accurate)):
                change = iterate.beta - beta
                update = Product(self._gram.exact, problems.variables, change, max_errors)
                self._store_product(update, indices, gradient, errors[indices])
            is_selected = is_selected & ~is_accurate
        # The symmetric product halves the kernel values, so it is faster for over half the support.
        if 2 * np.count_nonzero(is_selected[product.support]) > len(product.support):
            self._store_product(product, product.support, problems.linear)
            is_selected = is_selected & (iterate.beta == 0)
        if len(indices := np.flatnonzero(is_selected)):
            self._store_product(product, indices, problems.linear)
        return iterate.compute_state()

    def _store_product(
        self,
        product: Product | LinearProduct,
        indices: Array,
        base: Array,
        base_errors: Array | float = 0.0,
    ) -> None:
        """Set the gradient at `indices` to `base` plus `product`, and set its error bounds."""
        if indices is product.support:
            targets = product.sources  # The same object selects the symmetric product.
        else:
            targets = self._iterate.problems.variables.take(indices)
        self._iterate.gradient[indices] = gradient = product.multiply(targets) + base[indices]
        errors = base_errors + product.bound_errors(targets)
        self._errors[indices] = errors + FLOAT64_ROUNDOFF * np.abs(gradient)
