"""The Newton direction for a smooth penalty, by Cholesky or preconditioned conjugate gradients."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from widemargin.backends.design import LinearOperator
from widemargin.core.arrays import Array, compute_dot
from widemargin.linear.outlier_rows import add_low_rank_term, split_outlier_rows
from widemargin.linear.preconditioners import PenalizedHessian

_MIN_ITERATIONS = 3  # Any inexact preconditioner needs this many for one direction.
_MAX_ITERATIONS = 250
_CHEAP_PRODUCT_COUNT = 14  # An exact factorization that costs this many products is always used.
_MAX_FLOAT32_PRODUCTS = 150  # A fit that needs more is too ill-conditioned for float32.
_NEGLIGIBLE_COST_NS = 2e6


def remove_common_shift(coef: Array) -> Array:
    """Project onto zero sums across classes, which holds at a multiclass optimum."""
    return coef - coef.mean(axis=1, keepdims=True) if coef.shape[1] > 1 else coef


class NewtonCgSolver:
    """Starts with a diagonal preconditioner, and factorizes once products have cost as much."""

    def __init__(self, *, is_ill_conditioned: bool = False) -> None:
        self.name = "cg"
        self.is_ill_conditioned = False  # Whether conjugate gradients have converged slowly.
        self._must_factorize = is_ill_conditioned
        self._inverse: LinearOperator | None = None
        self._excludes_outliers = False  # Whether `_inverse` was built without the outlier rows.
        self._elapsed_cost = 0.0  # Of the products since the best preconditioner was built.
        self._cost_at_build = 0.0  # `_elapsed_cost` when `_inverse` was built.
        self._product_count = 0

    def _split_outliers(self, hessian: PenalizedHessian) -> tuple[PenalizedHessian, Array | None]:
        """Return the Hessian to precondition, and the factors of the term that it omits."""
        split = None
        # Finding outliers costs a pass, so it waits until conjugate gradients have been slow.
        is_needed = self.is_ill_conditioned and self.name != "cholesky" and hessian.penalty.l2.any()
        if is_needed and hessian.loss.local:
            split = split_outlier_rows(hessian.loss.local)
        if self._excludes_outliers != bool(split):
            self.name = "cg"
            self._inverse = None
            self._excludes_outliers = bool(split)
        return (hessian.with_loss(split[0]), split[1]) if split else (hessian, None)

    def _update_preconditioner(
        self, hessian: PenalizedHessian, product_cost: float, output_count: int
    ) -> tuple[LinearOperator, bool, float]:
        """Return the inverse, whether it is exact, and the elapsed cost at which it expires."""
        options = hessian.list_options()
        cheap_cost = _CHEAP_PRODUCT_COUNT * product_cost
        exact_budget = max(self._elapsed_cost, cheap_cost, _NEGLIGIBLE_COST_NS)
        # Sampling noise makes a factorization worse than the diagonal for uncorrelated columns.
        budget = np.inf if self._must_factorize else max(self._elapsed_cost, _NEGLIGIBLE_COST_NS)
        self._must_factorize = False
        chosen = next(
            (o for o in options if o.cost <= (exact_budget if o.is_exact else budget)), None
        )
        age = self._elapsed_cost - self._cost_at_build
        if output_count == 1:  # Curvature drifts slowly, so a few products do not show staleness.
            age -= _MIN_ITERATIONS * product_cost
        if chosen and (chosen.is_exact or chosen.name != self.name or age >= chosen.cost):
            self.name = chosen.name
            self._inverse = chosen.build()
            if chosen is options[0]:
                self._elapsed_cost = 0.0
            self._cost_at_build = self._elapsed_cost
        is_stale = self._elapsed_cost - self._cost_at_build > cheap_cost
        if self._inverse is None or (self.name == "cg" and is_stale):
            self._inverse = hessian.invert_diagonal()
            self._cost_at_build = self._elapsed_cost
        expiry = np.inf
        if options:
            expiry = 2 * max(options[0].cost, 0 if self.name == "cg" else exact_budget)
        return self._inverse, chosen is not None and chosen.is_exact, expiry

    def compute_direction(
        self,
        hessian: PenalizedHessian,
        coef: Array,
        gradient: Array,
        rtol: float,
        must_stop: Callable[[], bool],
    ) -> Array:
        """Solve to a relative residual of `rtol`. `gradient` includes the L2 penalty."""
        regular, outlier_factors = self._split_outliers(hessian)
        product_cost = hessian.product_cost
        inverse, is_exact, expiry = self._update_preconditioner(
            regular, product_cost, coef.shape[1]
        )
        if outlier_factors is not None:
            inverse = add_low_rank_term(inverse, outlier_factors)
        elif is_exact:
            return remove_common_shift(-inverse(gradient))

        direction = np.zeros_like(gradient)
        residual = -remove_common_shift(gradient)
        search = remove_common_shift(inverse(residual))
        squared_norm = initial_squared_norm = compute_dot(residual, search)
        prefers_float32 = product_cost > _NEGLIGIBLE_COST_NS / 16 and outlier_factors is None
        for iteration in range(_MAX_ITERATIONS):
            use_float32 = prefers_float32 and self._product_count < _MAX_FLOAT32_PRODUCTS
            product = hessian.multiply(search, use_float32=use_float32)
            self._product_count += 1
            if self.name != "cg" or iteration >= _MIN_ITERATIONS:
                self._elapsed_cost += product_cost
            self.is_ill_conditioned |= iteration >= _CHEAP_PRODUCT_COUNT
            curvature = compute_dot(search, product)
            if not curvature > 0:
                return direction if iteration else search
            direction += squared_norm / curvature * search
            residual -= squared_norm / curvature * product
            preconditioned = remove_common_shift(inverse(residual))
            previous, squared_norm = squared_norm, compute_dot(residual, preconditioned)
            is_solved = squared_norm <= rtol**2 * initial_squared_norm
            if is_solved or must_stop() or self._elapsed_cost > expiry:
                break
            search = preconditioned + squared_norm / previous * search
        return direction
