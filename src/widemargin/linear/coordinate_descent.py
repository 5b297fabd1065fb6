"""Coordinate descent on the quadratic model of an L1 problem, using the columns of the data.

The loss's Hessian is A'A - T'T. A holds the working set's columns, restricted to the active rows
and scaled by the square root of their curvature. T couples the classes of a multi-output row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from widemargin.backends.cpu.csr import Csr, add_row, dot_row, get_row_range
from widemargin.core.arrays import Array
from widemargin.linear.hessian import LocalLossHessian
from widemargin.runtime import simd
from widemargin.runtime.jit import jit, jit_inline

_MAX_SWEEPS = 200
_SWEEPS_WITHOUT_MOMENTUM = 3
_MIN_PROBABILITY = 1e-6  # A row has no curvature in a class with a lower probability.
DAMPING = 1e-12  # Keeps the step finite along a direction in which the loss is flat.


class WorkingSet(NamedTuple):
    """Each coordinate's column and output, and the terms of the quadratic model for it."""

    columns: Array
    outputs: Array
    coef: Array
    gradient: Array
    l1: Array
    l2: Array


class _Model(NamedTuple):
    """An unpenalized intercept moves with each coordinate, which centers its column at `means`."""

    A: Csr
    sqrt_p: Array  # Square roots of the probabilities, by output and row. Empty for one output.
    diagonal: Array
    means: Array
    intercept_curvature: float  # Zero without an unpenalized intercept.


@jit_inline
def minimize_coordinate(value: float, gradient: float, curvature: float, l1: float) -> float:
    """Return the soft-thresholded Newton update of `value`."""
    target = value - gradient / curvature
    magnitude = abs(target) - l1 / curvature
    if magnitude <= 0:
        return 0.0
    return magnitude if target > 0 else -magnitude


@jit
def _fill_model(columns: Csr, row_scales: Array, work: WorkingSet, model: _Model) -> None:
    A, sqrt_p, diagonal, means, intercept_curvature = model
    count = 0
    for c in range(len(work.columns)):
        offset = work.outputs[c] * row_scales.shape[1]
        curvature = column_sum = 0.0
        for k in get_row_range(columns, work.columns[c]):
            row = simd.load_scalar(columns.indices, k)
            scale = simd.load_scalar(row_scales, offset + row)
            value = scale * simd.load_scalar(columns.data, k)
            A.indices[np.uint64(count)], A.data[np.uint64(count)] = row, value
            count += scale > 0  # Drops inactive rows without a branch.
            complement = 1 - simd.load_scalar(sqrt_p, offset + row) ** 2 if sqrt_p.size else 1.0
            curvature += complement * value * value
            column_sum += scale * value
        A.indptr[c + 1] = count
        means[c] = column_sum / intercept_curvature if intercept_curvature else 0.0
        curvature = curvature * (1 + DAMPING) - column_sum * means[c] + work.l2[c]
        diagonal[c] = curvature if curvature > 0 else 1.0


@jit
def _sweep(model: _Model, work: WorkingSet, order: Array, steps: Array, products: Array) -> None:
    """`steps[-1]` is the intercept's. `products` has A @ steps for each output, then T @ steps."""
    A, sqrt_p, diagonal, means, intercept_curvature = model
    coupling = products[-1]
    for c in order:
        product = products[work.outputs[c]]
        offset = work.outputs[c] * len(coupling)
        gradient = work.gradient[c] + work.l2[c] * steps[c]
        gradient += steps[-1] * means[c] * intercept_curvature
        if sqrt_p.size:
            for k in get_row_range(A, c):
                row = simd.load_scalar(A.indices, k)
                coupled = simd.load_scalar(sqrt_p, offset + row) * simd.load_scalar(coupling, row)
                gradient += simd.load_scalar(A.data, k) * (simd.load_scalar(product, row) - coupled)
        else:
            gradient += dot_row(A, c, product)
        value = minimize_coordinate(work.coef[c] + steps[c], gradient, diagonal[c], work.l1[c])
        change = value - work.coef[c] - steps[c]
        if change:
            steps[c] = value - work.coef[c]
            steps[-1] -= change * means[c]
            add_row(A, c, change, product)
            if sqrt_p.size:
                for k in get_row_range(A, c):
                    row = simd.load_scalar(A.indices, k)
                    term = change * simd.load_scalar(A.data, k)
                    coupling[np.uint32(row)] += term * simd.load_scalar(sqrt_p, offset + row)


def _build_model(
    columns: Csr, work: WorkingSet, loss: LocalLossHessian, has_free_intercept: bool
) -> _Model:
    rows, weights, probabilities = loss.curvature
    if probabilities is None:
        sqrt_p = np.zeros((0, 0))
        row_scales = np.zeros((1, loss.design.shape[0]))
        row_scales[0, rows] = np.sqrt(weights)
    else:
        sqrt_p = np.zeros((probabilities.shape[1], loss.design.shape[0]))
        sqrt_p[:, rows] = np.sqrt(np.where(probabilities > _MIN_PROBABILITY, probabilities, 0)).T
        row_scales = np.zeros(sqrt_p.shape)
        row_scales[:, rows] = np.sqrt(weights) * sqrt_p[:, rows]
    capacity = (columns.indptr[work.columns + 1] - columns.indptr[work.columns]).sum() + 1
    size = len(work.columns)
    indices = np.empty(capacity, columns.indices.dtype)
    A = Csr(np.zeros(size + 1, np.int64), indices, np.empty(capacity))
    intercept_curvature = float(weights.sum()) if has_free_intercept else 0.0
    model = _Model(A, sqrt_p, np.empty(size), np.empty(size), intercept_curvature)
    _fill_model(columns, row_scales, work, model)
    return model


def run_coordinate_descent(
    columns: Csr,
    work: WorkingSet,
    loss: LocalLossHessian,
    intercept_gradient: float | None,
    rtol: float,
    must_stop: Callable[[], bool],
) -> tuple[Array, float, float]:
    """Return the coordinates' steps, an unpenalized intercept's step, and the entries visited.

    Plain sweeps converge slowly on correlated columns, so they use Nesterov momentum, which
    restarts whenever the model's value rises.
    """
    model = _build_model(columns, work, loss, intercept_gradient is not None)
    intercept_gradient = intercept_gradient or 0.0
    size = len(work.columns)
    row_count = loss.design.shape[0]
    rng = np.random.default_rng(0)
    # The steps and their products share one vector, so that momentum extrapolates both.
    state = np.zeros(size + 1 + (max(len(model.sqrt_p), 1) + 1) * row_count)
    state[size] = -intercept_gradient / (model.intercept_curvature or np.inf)

    def split_state(state: Array) -> tuple[Array, Array]:
        return state[: size + 1], state[size + 1 :].reshape(-1, row_count)

    def compute_decrease(state: Array) -> float:
        steps, shift = state[:size], state[size]
        products = split_state(state)[1]
        quadratic = np.vdot(products[:-1], products[:-1]) - products[-1] @ products[-1]
        quadratic += work.l2 @ steps**2
        quadratic += model.intercept_curvature * shift * (shift + 2 * model.means @ steps)
        l1_change = work.l1 @ (np.abs(work.coef + steps) - np.abs(work.coef))
        return -float(
            work.gradient @ steps + intercept_gradient * shift + l1_change + quadratic / 2
        )

    previous = state
    decreases = [compute_decrease(state)]
    streak = 0
    for sweep_count in range(1, _MAX_SWEEPS + 1):
        momentum = streak / (streak + 3) if sweep_count > _SWEEPS_WITHOUT_MOMENTUM else 0
        trial = state + momentum * (state - previous) if momentum else state.copy()
        _sweep(model, work, rng.permutation(size), *split_state(trial))
        decrease = compute_decrease(trial)
        if momentum and decrease < decreases[-1]:
            streak = 0
            continue
        previous, state = state, trial
        streak += 1
        decreases.append(decrease)
        recent_progress = decrease - decreases[-2 - len(decreases) // 5]
        if recent_progress <= rtol**2 * decrease or must_stop():
            break
    return state[:size], state[size], sweep_count * float(model.A.indptr[-1])
