"""The proximal Newton direction under an L1 penalty, by coordinate descent on the quadratic model.

A narrow problem works on its Hessian matrix, and finishes with an active-set method. A wide one
works on the columns of the data, over a working set of coefficients. Coordinate descent stalls
where row norms differ by orders of magnitude, so then the working set's Hessian is built too.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import sparse

from widemargin.backends.cpu.csr import Csr
from widemargin.core.arrays import Array, to_dense
from widemargin.linear.active_set import solve_active_set
from widemargin.linear.coordinate_descent import (
    DAMPING,
    WorkingSet,
    minimize_coordinate,
    run_coordinate_descent,
)
from widemargin.linear.hessian import LocalLossHessian, compute_variances
from widemargin.linear.outlier_rows import find_outlier_rows
from widemargin.linear.penalties import Penalty, compute_min_subgradient
from widemargin.linear.preconditioners import PenalizedHessian
from widemargin.runtime.jit import jit

_SWEEP_COUNT = 20  # On a Hessian matrix, before the active-set method takes over.
_MIN_WORKING_SET_SIZE = 256
_MAX_WORKING_SET_MATRIX_ORDER = 4096
_MIN_DENSITY_FOR_BLAS = 0.1
# The budget for an exact Hessian, in Hessian products. Dense columns are costlier to extract.
_MATRIX_BUDGET_IF_SPARSE = 8
_MATRIX_BUDGET_IF_DENSE = 30
_NEGLIGIBLE_COST_NS = 2e6
_ENTRY_COST_NS = 1.5  # In a sweep over the columns.


@jit
def _sweep_matrix(matrix: Array, l1: Array, coef: Array, gradient: Array, sweep_count: int) -> None:
    for _ in range(sweep_count):
        for j in range(len(coef)):
            value = minimize_coordinate(coef[j], gradient[j], matrix[j, j], l1[j])
            change = value - coef[j]
            coef[j] = value
            if change:
                for k in range(len(coef)):
                    gradient[k] += change * matrix[j, k]


def _minimize_quadratic(
    matrix: Array,
    l1: Array,
    start: Array,
    start_gradient: Array,
    rtol: float,
    must_stop: Callable[[], bool],
) -> Array:
    """Return the step from `start`. An `rtol` of zero requests the exact minimum."""
    diagonal = matrix.diagonal()
    np.fill_diagonal(matrix, np.where(diagonal > 0, diagonal * (1 + DAMPING), 1.0))
    coef, gradient = start.copy(), start_gradient.copy()
    scales = np.sqrt(matrix.diagonal())

    def compute_violation() -> float:
        return float(np.linalg.norm(compute_min_subgradient(coef, gradient, l1) / scales))

    if rtol:
        tolerance = rtol**2 * compute_violation()
        _sweep_matrix(matrix, l1, coef, gradient, _SWEEP_COUNT)
        if compute_violation() <= tolerance:
            return coef - start
    solve_active_set(matrix, l1, coef, gradient, must_stop)
    return coef - start


def _compute_gram(columns: sparse.csr_array, factors: Array) -> Array:
    """Return B B', where B is `columns` with each stored value multiplied by its factor."""
    scaled = sparse.csr_array(
        (columns.data * factors, columns.indices, columns.indptr), columns.shape
    )
    if scaled.nnz >= _MIN_DENSITY_FOR_BLAS * np.prod(scaled.shape):
        scaled = scaled.toarray()
    return to_dense(scaled @ scaled.T)


def _build_working_set_hessian(columns: Csr, work: WorkingSet, loss: LocalLossHessian) -> Array:
    rows, weights, probabilities = loss.curvature
    shape = len(columns.indptr) - 1, loss.design.shape[0]
    selected = sparse.csr_array((columns.data, columns.indices, columns.indptr), shape)
    selected = selected[work.columns][:, rows]
    roots = np.sqrt(weights)[selected.indices]
    if probabilities is None:
        matrix = _compute_gram(selected, roots)
    else:
        entries = probabilities[selected.indices, work.outputs.repeat(np.diff(selected.indptr))]
        matrix = np.where(
            work.outputs[:, None] == work.outputs,
            _compute_gram(selected, roots * np.sqrt(compute_variances(entries))),
            -_compute_gram(selected, roots * entries),
        )
    matrix.flat[:: len(matrix) + 1] += work.l2
    return np.ascontiguousarray(matrix)


class ProximalNewtonSolver:
    def __init__(self) -> None:
        self.name = "cd"
        self._max_sweep_cost = 0.0  # Of the costliest direction computed from the columns.
        self._has_outlier_rows: bool | None = None

    def compute_direction(
        self,
        hessian: PenalizedHessian,
        coef: Array,
        gradient: Array,
        rtol: float,
        must_stop: Callable[[], bool],
    ) -> Array:
        """See `NewtonCgSolver.compute_direction`."""
        if local := hessian.loss.local:
            if self._has_outlier_rows is None:
                self._has_outlier_rows = bool(find_outlier_rows(local.design).any())
            count = _MATRIX_BUDGET_IF_SPARSE if local.design.is_sparse else _MATRIX_BUDGET_IF_DENSE
            budget = max(
                count * hessian.product_cost, _NEGLIGIBLE_COST_NS, 2 * self._max_sweep_cost
            )
            if hessian.exact_matrix_cost > budget:
                return self._solve_on_columns(
                    local, hessian.penalty, coef, gradient, rtol, must_stop
                )
        elif hessian.exact_matrix_cost == np.inf:
            raise ValueError(
                "On Dask input, an L1 penalty is limited to 4,096 coefficients, or to 1,024 "
                "for softmax. Use an L2 penalty, or compute the input first."
            )
        self.name = "cd-gram"
        l1 = hessian.penalty.l1.repeat(coef.shape[1])
        rtol = 0.0 if self._has_outlier_rows else rtol
        model = hessian.compute_matrix(), l1, coef.ravel(), gradient.ravel()
        return _minimize_quadratic(*model, rtol, must_stop).reshape(coef.shape)

    def _solve_on_columns(
        self,
        loss: LocalLossHessian,
        penalty: Penalty,
        coef: Array,
        gradient: Array,
        rtol: float,
        must_stop: Callable[[], bool],
    ) -> Array:
        # The working set has the nonzero coefficients, and as many again by KKT violation.
        capacity = 2 * int(np.count_nonzero(coef)) + _MIN_WORKING_SET_SIZE
        is_exact = (
            self._has_outlier_rows and min(capacity, coef.size) <= _MAX_WORKING_SET_MATRIX_ORDER
        )
        has_free_intercept = coef.shape[1] == 1 and penalty.is_unpenalized[-1] and not is_exact
        priorities = np.where(
            (coef != 0) | (penalty.l1 == 0), np.inf, np.abs(gradient) - penalty.l1
        )
        if has_free_intercept:
            priorities[-1] = 0
        priorities = priorities.ravel()
        chosen = np.flatnonzero(priorities > 0)
        if len(chosen) > capacity:
            chosen = np.sort(chosen[np.argpartition(-priorities[chosen], capacity)[:capacity]])
        features, outputs = index = np.divmod(chosen, coef.shape[1])
        columns, positions = loss.design.extract_columns(features)
        l1, l2 = penalty.l1[features, 0], penalty.l2[features, 0]
        work = WorkingSet(positions, outputs, coef[index], gradient[index], l1, l2)
        direction = np.zeros_like(coef)
        if is_exact and len(chosen):
            self.name = "cd-gram"
            matrix = _build_working_set_hessian(columns, work, loss)
            direction[index] = _minimize_quadratic(
                matrix, l1, work.coef, work.gradient, 0, must_stop
            )
            return direction
        self.name = "cd"
        intercept_gradient = gradient[-1, 0] if has_free_intercept else None
        direction[index], intercept_step, entry_count = run_coordinate_descent(
            columns, work, loss, intercept_gradient, rtol, must_stop
        )
        direction[-1] += intercept_step
        self._max_sweep_cost = max(_ENTRY_COST_NS * entry_count, self._max_sweep_cost)
        return direction
