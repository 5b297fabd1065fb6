"""Preconditioned L-BFGS for softmax with an L2 penalty (Nocedal and Wright, section 7.2).

With many classes, the Hessian's block for class k is close to r f[k] X'CX + L, where C holds the
rows' costs, f[k] grows with the class's total cost, L is the penalty, and r is a scalar that falls
as the fit improves. One generalized eigendecomposition makes X'CX and L diagonal together, so in
that basis the initial inverse Hessian is diagonal, and r is re-estimated at every step.

Class k's curvature comes mostly from rows near its own mean, which couples its weights with its
intercept. Centering each class's block near that mean halves the number of steps.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from widemargin.backends.design import BlockedDesign
from widemargin.core.arrays import Array, DeviceArray, compute_dot
from widemargin.linear.hessian import sample_proportionally
from widemargin.linear.losses import Softmax
from widemargin.linear.newton_cg import remove_common_shift
from widemargin.linear.penalties import Penalty

# From coefficients to the loss and its gradient.
LossFunction = Callable[[Array], tuple[float, Array]]

_HISTORY_LENGTH = 10
_MAX_LINE_SEARCH_TRIALS = 8
_MAX_SLOPE_RATIO = 0.9  # The strong Wolfe condition's constant.
_OBJECTIVE_NOISE = 1e-5  # The relative increase that float32 rounding can explain.
_MIN_GRAM_ROWS_PER_COLUMN = 20
_MIN_CURVATURE_FACTOR = 1e-6
_CLASS_CENTER_WEIGHT = 0.65  # Of a class's mean against the overall mean. 0.5 to 0.8 do as well.
_MAX_WIDTH = 4097  # The preconditioner needs an eigendecomposition of this order.
# On a CPU, Newton's method is faster below any of these.
_MIN_CLASS_COUNT = 20
_MIN_COEFFICIENT_COUNT = 2000
_MIN_ROWS_PER_COLUMN = 4
# It is also faster if the mean of C |x|^2 exceeds this per class. With such weak regularization,
# each class's curvature comes from a few rows, which a shared preconditioner cannot represent.
_MAX_DATA_SCALE_PER_CLASS = 30


def is_suited_to_lbfgs(design: BlockedDesign, loss: Softmax) -> bool:
    row_count, width = design.shape
    if design.on_device:  # Newton's method would evaluate softmax on the host.
        return width <= min(row_count, _MAX_WIDTH)
    return (
        width <= min(row_count / _MIN_ROWS_PER_COLUMN, _MAX_WIDTH)
        and loss.class_count >= _MIN_CLASS_COUNT
        and loss.class_count * width >= _MIN_COEFFICIENT_COUNT
        and loss.costs @ design.get_squared_row_norms() / row_count
        <= _MAX_DATA_SCALE_PER_CLASS * loss.class_count
    )


class _Iterate(NamedTuple):
    """`position` and `gradient` are in the eigenbasis; `coef` and `loss_gradient` are not."""

    position: Array
    gradient: Array
    objective: float
    coef: Array
    loss_gradient: Array


def _sum_rows_by_class(design: BlockedDesign, loss: Softmax) -> Array:
    """Return a column for each class: the sum of its rows, weighted by their costs."""
    labels, costs = design.upload(loss.labels), design.upload(loss.costs)

    def compute(rows: slice, block: DeviceArray) -> tuple[DeviceArray, ...]:
        return (design.sum_by_group(block * costs[rows, None], labels[rows], loss.class_count),)

    return design.sum_over_blocks(compute, loss.class_count, np.float64)[0].T


class Preconditioner:
    """`basis` V has V'(G + L)V = I and V'LV diagonal, where G is X'CX over the class count."""

    def __init__(self, design: BlockedDesign, loss: Softmax, penalty: Penalty) -> None:
        row_count, width = design.shape
        # This many rows of the Gram matrix cost about as much as two gradients.
        sample_size = max(
            _MIN_GRAM_ROWS_PER_COLUMN * width, 4 * row_count * loss.class_count / width
        )
        rows, weights = np.arange(row_count), np.ones(row_count)
        if sample_size < row_count:
            rows, weights = sample_proportionally(loss.costs, sample_size / row_count)
        l2 = np.diag(penalty.l2[:, 0])
        metric = design.compute_gram(rows, loss.costs[rows] * weights / loss.class_count) + l2
        eigenvalues, self.basis = linalg.eigh(l2, metric, check_finite=False)
        self.inverse_basis = self.basis.T @ metric
        self.penalty_curvature = eigenvalues.clip(0, 1)[:, None]
        class_costs = np.bincount(loss.labels, loss.costs, loss.class_count)
        # Rows of a frequent class are predicted more confidently, so each has less curvature.
        class_factors = np.sqrt(class_costs / class_costs.mean())
        loss_curvature = (1 - self.penalty_curvature) * class_factors
        self._loss_curvature = np.maximum(loss_curvature, _MIN_CURVATURE_FACTOR)
        self._intercept = self.inverse_basis[:, -1]
        self._offsets = np.zeros((width, 1))
        if penalty.is_unpenalized[-1]:
            sums = self.basis.T @ _sum_rows_by_class(design, loss)
            overall_mean = sums.sum(axis=1, keepdims=True) / class_costs.sum()
            self._offsets = _CLASS_CENTER_WEIGHT * (sums / class_costs - overall_mean)

    def solve(self, vector: Array, curvature_factor: float, *, with_penalty: bool = True) -> Array:
        """Apply the approximate inverse Hessian for r = `curvature_factor`."""
        diagonal = curvature_factor * self._loss_curvature
        if with_penalty:
            diagonal += self.penalty_curvature
        result = (vector - self._offsets * (self._intercept @ vector)) / diagonal
        result -= np.outer(self._intercept, (self._offsets * result).sum(axis=0))
        return result


class Lbfgs:
    def __init__(
        self, evaluate: LossFunction, preconditioner: Preconditioner, penalty: Penalty, coef: Array
    ) -> None:
        self._evaluate, self._preconditioner, self._penalty = evaluate, preconditioner, penalty
        self._history: deque[tuple[Array, Array, float]] = deque(maxlen=_HISTORY_LENGTH)
        self._curvature_factor = 1.0
        self.iterate = self._compute_iterate(preconditioner.inverse_basis @ coef)

    def _compute_iterate(self, position: Array) -> _Iterate:
        basis = self._preconditioner.basis
        coef = basis @ position
        value, loss_gradient = self._evaluate(coef)
        gradient = remove_common_shift(basis.T @ (loss_gradient + self._penalty.l2 * coef))
        return _Iterate(
            position, gradient, value + self._penalty.compute_value(coef), coef, loss_gradient
        )

    def _compute_direction(self) -> Array:
        """Apply the two-loop recursion."""
        direction = -self.iterate.gradient
        weights = []
        for step, gradient_change, curvature in reversed(self._history):
            weights.append(compute_dot(step, direction) / curvature)
            direction -= weights[-1] * gradient_change
        direction = self._preconditioner.solve(direction, self._curvature_factor)
        direction = remove_common_shift(direction)
        for step, gradient_change, curvature in self._history:
            direction += (
                weights.pop() - compute_dot(gradient_change, direction) / curvature
            ) * step
        return direction

    def _search_line(self, direction: Array) -> _Iterate | None:
        start = self.iterate
        step_size = 1.0
        initial_slope = compute_dot(start.gradient, direction)
        for _ in range(_MAX_LINE_SEARCH_TRIALS if initial_slope < 0 else 0):
            trial = self._compute_iterate(start.position + step_size * direction)
            slope = compute_dot(trial.gradient, direction)
            if not np.isfinite(slope):
                break
            is_lower = trial.objective <= start.objective * (1 + _OBJECTIVE_NOISE)
            if is_lower and slope <= -_MAX_SLOPE_RATIO * initial_slope:
                return trial
            secant_root = initial_slope / (initial_slope - slope) if slope > 0 else 0.5
            step_size *= min(max(secant_root, 0.05), 0.5)
        return None

    def take_step(self) -> bool:
        """Return False, without moving, if rounding errors hide every descent direction."""
        if (trial := self._search_line(self._compute_direction())) is None:
            return False
        step = trial.position - self.iterate.position
        gradient_change = trial.gradient - self.iterate.gradient
        self.iterate = trial
        if (curvature := compute_dot(step, gradient_change)) > 0:
            self._history.append((step, gradient_change, curvature))
            self._update_curvature_factor(step, gradient_change)
        return True

    def _update_curvature_factor(self, step: Array, gradient_change: Array) -> None:
        """Fit r to the loss's part of the last gradient change, as y'D^-1 y / s'y."""
        preconditioner = self._preconditioner
        loss_change = gradient_change - preconditioner.penalty_curvature * step
        if (curvature := compute_dot(step, loss_change)) > 0:
            solved = preconditioner.solve(loss_change, 1.0, with_penalty=False)
            factor = compute_dot(loss_change, solved) / curvature
            self._curvature_factor = max(factor, _MIN_CURVATURE_FACTOR)
