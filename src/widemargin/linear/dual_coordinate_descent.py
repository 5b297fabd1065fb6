"""Dual coordinate descent for an L2 penalty, which updates one row's dual variables at a time.

On wide data it needs few passes over the active rows, and no Hessian. See Hsieh et al. (ICML 2008)
for the hinge loss, Yu et al. (Machine Learning, 2011) for the logistic loss and Keerthi et al.
(KDD 2008) for Crammer-Singer. A row's dual variables `beta` are its negated residuals.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from widemargin.backends.cpu import csr, dense
from widemargin.backends.cpu.csr import Csr
from widemargin.backends.cpu.dense import Dense
from widemargin.backends.cpu.design import CpuDesign, pad_outputs
from widemargin.core.arrays import Array
from widemargin.linear.losses import (
    BoxConstrainedLoss,
    CrammerSinger,
    Logistic,
    Loss,
    project_onto_simplex,
)
from widemargin.runtime import simd
from widemargin.runtime.jit import INLINE_OPTIONS, jit, jit_inline

_PREFETCH_ROWS = 2
_INTERCEPT_NORM_FRACTION = 0.05  # The column of ones adds this fraction to a squared row norm.


class _State(NamedTuple):
    """Flat arrays that the sweeps update."""

    squared_norms: Array  # Negative until the row's first visit, which saves a pass.
    beta: Array
    coef: Array
    intercept_index: int
    extra_intercept_step: float  # Per unit of beta, beyond the 1 from the column of ones.


def _dispatch_on_storage(sparse_function: Any, dense_function: Any) -> Any:
    """Return a function for compiled code that dispatches on the type of its first argument."""

    def dispatch(*args: Any) -> Any: ...

    @overload(dispatch, jit_options=INLINE_OPTIONS, strict=False)
    def select_implementation(*args: Any) -> Callable[..., Any]:
        types = args[0] if len(args) == 1 else args
        function = sparse_function if types[0].instance_class is Csr else dense_function
        return lambda *args: function(*args)

    return dispatch


_prefetch_row = _dispatch_on_storage(csr.prefetch_row, dense.prefetch_row)
_dot_row = _dispatch_on_storage(csr.dot_row, dense.dot_row)
_add_row = _dispatch_on_storage(csr.add_row, dense.add_row)
_compute_squared_norm = _dispatch_on_storage(csr.compute_squared_norm, dense.compute_squared_norm)


@jit_inline
def _visit_row(matrix: Csr | Dense, order: Array, k: int, state: _State) -> int:
    """Return `order[k]`, compute its squared norm if needed, and prefetch a later row."""
    row = order[k]
    _prefetch_row(matrix, order[min(k + _PREFETCH_ROWS, len(order) - 1)])
    if state.squared_norms[row] < 0:
        norm = _compute_squared_norm(matrix, row) + state.extra_intercept_step
        state.squared_norms[row] = max(norm, 1e-300)
    return row


@jit
def _sweep_box(
    matrix: Csr | Dense, order: Array, state: _State, box: tuple[Array, ...], epsilon: float
) -> None:
    norms, beta, coef, intercept_index, extra_step = state
    targets, lower, upper, quadratic = box
    for k in range(len(order)):
        row = _visit_row(matrix, order, k, state)
        error = targets[row] - _dot_row(matrix, row, coef) + norms[row] * beta[row]
        value = (error - min(max(error, -epsilon), epsilon)) / (norms[row] + quadratic[row])
        value = min(max(value, lower[row]), upper[row])
        change = value - beta[row]
        if change:
            beta[row] = value
            _add_row(matrix, row, change, coef)
            coef[intercept_index] += extra_step * change


@jit_inline
def _solve_logistic_subproblem(offset: float, slope: float, initial: float) -> float:
    """Solve logit(p) + slope * p = offset for p, by Newton's method on the logit."""
    is_upper = 2 * offset > slope  # Then 1 - p solves an equation of the same form.
    if is_upper:
        offset = slope - offset
        initial = 1 - initial
    # The equation is convex in a negative logit, so the steps converge from above.
    max_logit = min(offset, 0.0)
    logit = min(math.log(initial), max_logit) if initial > 0 else max_logit
    p = 0.0
    for _ in range(50):
        odds = math.exp(logit)
        p = odds / (1 + odds)
        step = (logit + slope * p - offset) / (1 + slope * p * (1 - p))
        if abs(step) < 0.03:
            p *= 1 - step * (1 - p)
            break
        logit = min(logit - step, max_logit)
    return 1 - p if is_upper else p


@jit
def _sweep_logistic(
    matrix: Csr | Dense, order: Array, state: _State, signs: Array, costs: Array
) -> None:
    norms, beta, coef, intercept_index, extra_step = state
    for k in range(len(order)):
        row = _visit_row(matrix, order, k, state)
        if costs[row]:
            slope = norms[row] * costs[row]
            p = abs(beta[row]) / costs[row]
            offset = slope * p - signs[row] * _dot_row(matrix, row, coef)
            value = signs[row] * costs[row] * _solve_logistic_subproblem(offset, slope, p)
            change = value - beta[row]
            beta[row] = value
            _add_row(matrix, row, change, coef)
            coef[intercept_index] += extra_step * change


@jit
def _sweep_crammer_singer(
    matrix: Csr, order: Array, state: _State, labels: Array, costs: Array, work: Array
) -> None:
    """The classes of `state.coef` and of the scratch vector `work` are padded by `pad_outputs`."""
    norms, beta, coef, intercept_index, extra_step = state
    zero = simd.broadcast_narrow(work, 0.0)
    class_count = len(beta) // len(norms)
    width = len(work)
    for k in range(len(order)):
        row = _visit_row(matrix, order, k, state)
        cost, label = costs[row], labels[row]
        if not cost:
            continue
        offset = row * class_count
        for lane in range(0, width, simd.count_lanes(zero)):
            simd.store(work, lane, csr.multiply_row_by_lanes(matrix, row, coef, width, lane))
        true_score = work[label]
        step_size = 1 / max(norms[row] * cost, 1e-12)
        for c in range(class_count):
            work[c] = (work[c] - true_score + 1) * step_size - beta[offset + c] / cost
        work[label] = 1 - beta[offset + label] / cost
        project_onto_simplex(work, 0, class_count)
        work[label] = total = 0.0
        for c in range(class_count):
            total += work[c]
        work[label] = -total
        for c in range(class_count):
            value = -cost * work[c]
            work[c] = value - beta[offset + c]
            beta[offset + c] = value
            coef[intercept_index * width + c] += extra_step * work[c]
        for lane in range(0, width, simd.count_lanes(zero)):
            change = simd.load(work, lane, zero)
            if simd.get_nonzero_mask(change):
                csr.add_row_to_lanes(matrix, row, change, False, coef, width, lane)


def _compute_box_violations(loss: BoxConstrainedLoss, scores: Array, beta: Array) -> Array:
    beta = beta[:, 0]
    epsilon = loss.epsilon
    gradient = loss.targets - scores[:, 0] - loss.quadratic * beta
    upward = np.where(beta < loss.upper, gradient - np.where(beta < 0, -epsilon, epsilon), -np.inf)
    downward = np.where(
        beta > loss.lower, np.where(beta > 0, epsilon, -epsilon) - gradient, -np.inf
    )
    return np.maximum(upward, downward)


def _compute_crammer_singer_violations(loss: CrammerSinger, scores: Array, beta: Array) -> Array:
    margins = loss.compute_margin_violations(scores)
    is_support = loss.to_simplex(-beta) > 1e-12
    minimum = np.where(is_support, margins, np.inf).min(axis=1)
    margins[is_support & (is_support.sum(axis=1, keepdims=True) == 1)] = -np.inf
    return margins.max(axis=1) - minimum


def _select_intercept_step(design: CpuDesign, intercept_l2: float) -> float:
    """Return the change in the intercept per unit of beta."""
    if not design.has_intercept:
        return 1.0
    row_count = design.shape[0]
    sample = design.to_matrix(np.arange(0, row_count, math.ceil(row_count / 8)))
    step = _INTERCEPT_NORM_FRACTION * float((sample * sample).sum() / sample.shape[0] - 1)
    return min(max(step, 1 / row_count), 1 / intercept_l2 if intercept_l2 else np.inf)


def iter_dual_rounds(
    design: CpuDesign, loss: Loss, intercept_l2: float
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the coefficients, scores and residuals after every few sweeps, indefinitely.

    The penalty is w^2 / 2, multiplied by `intercept_l2` for an intercept. A column of ones would
    shorten every step, so each sweep adds a proximal term around the previous intercept.
    """
    row_count, width = design.shape
    compute_violations: Callable[..., Array] | None = None
    args: tuple[Any, ...]
    matrix = design.storage
    coef = matrix.pad_vector(np.zeros(width))[:, None]
    if isinstance(loss, CrammerSinger):
        matrix = design.get_cached(type(design).to_csr)
        coef = pad_outputs(np.zeros((width, loss.output_count)))
        sweep, compute_violations = _sweep_crammer_singer, _compute_crammer_singer_violations
        args = loss.labels, loss.costs, np.zeros(coef.shape[1])
    elif isinstance(loss, BoxConstrainedLoss):
        sweep, compute_violations = _sweep_box, _compute_box_violations
        args = (loss.targets, loss.lower, loss.upper, loss.quadratic), loss.epsilon
    else:
        assert isinstance(loss, Logistic)
        sweep = _sweep_logistic
        args = loss.signs, loss.costs
    beta = np.zeros((row_count, loss.output_count))
    step = _select_intercept_step(design, intercept_l2)
    state = _State(np.full(row_count, -1.0), beta.ravel(), coef.ravel(), width - 1, float(step - 1))
    coef = coef[:width, : loss.output_count]
    active = np.arange(row_count)
    rng = np.random.default_rng(0)
    while True:
        # A round costs about as much as two sweeps over all rows.
        for _ in range(min(max(2, round(1.5 * row_count / max(len(active), 1))), 8)):
            if step * intercept_l2 < 1:
                coef[-1] += step * (beta.sum(axis=0) - intercept_l2 * coef[-1])
            sweep(matrix, rng.permutation(active), state, *args)
        scores = design.multiply(coef)
        yield coef, scores, -beta
        if compute_violations:  # Shrinking.
            violations = compute_violations(loss, scores, beta)
            active = np.flatnonzero(violations > -0.25 * max(violations.max(), 0))
