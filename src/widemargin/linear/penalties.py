"""The elastic-net penalty, with separate strengths for each row of coefficients."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from widemargin.core.arrays import Array
from widemargin.runtime.jit import jit

# These loops take flat arrays. With a million coefficients, NumPy's temporaries would cost more
# than the products with the data.


@jit
def _compute_value(l1: Array, l2: Array, coef: Array, output_count: int) -> float:
    total = 0.0
    for j in range(len(l1)):
        for k in range(np.uint64(j * output_count), np.uint64((j + 1) * output_count)):
            total += l1[j] * abs(coef[k]) + l2[j] / 2 * coef[k] ** 2
    return total


@jit
def _compute_slope(
    l1: Array, l2: Array, coef: Array, direction: Array, output_count: int, side: int
) -> float:
    total = 0.0
    for j in range(len(l1)):
        for k in range(np.uint64(j * output_count), np.uint64((j + 1) * output_count)):
            sign = np.sign(coef[k] if coef[k] else side * direction[k])
            total += (l2[j] * coef[k] + l1[j] * sign) * direction[k]
    return total


@jit
def _compute_gap(l1: Array, l2: Array, coef: Array, gradient: Array, output_count: int) -> float:
    total = 0.0
    for j in range(len(l1)):
        factor = 0.5 / l2[j] if l2[j] else 0.0
        for k in range(np.uint64(j * output_count), np.uint64((j + 1) * output_count)):
            l1_dual = min(max(-gradient[k], -l1[j]), l1[j])
            residual = l2[j] * coef[k] + gradient[k] + l1_dual
            total += factor * residual**2 + (l1[j] * abs(coef[k]) - l1_dual * coef[k])
    return total


def compute_min_subgradient(coef: Array, gradient: Array, l1: Array) -> Array:
    """Return the minimum-norm subgradient of l1 |coef| plus a smooth term with this `gradient`."""
    return gradient + np.where(coef, l1 * np.sign(coef), -np.clip(gradient, -l1, l1))


@dataclass(frozen=True)
class Penalty:
    """The sum of l1 |w| + l2 w^2 / 2. `l1` and `l2` are column vectors."""

    l1: Array
    l2: Array

    @classmethod
    def create(
        cls, feature_count: int, l1: float, l2: float, intercept_scaling: float | None
    ) -> Penalty:
        """Penalize the intercept as the weight of a constant column of `intercept_scaling`.

        None means no intercept, and infinity an unpenalized one.
        """
        scales = np.ones((feature_count + (intercept_scaling is not None), 1))
        scales[feature_count:] = 1 / (intercept_scaling or 1)
        return cls(l1 * scales, l2 * scales**2)

    def take(self, rows: Array) -> Penalty:
        return Penalty(self.l1[rows], self.l2[rows])

    @cached_property
    def is_unpenalized(self) -> Array:
        """A mask over the rows of coefficients."""
        return (self.l1[:, 0] == 0) & (self.l2[:, 0] == 0)

    @cached_property
    def is_smooth(self) -> bool:
        return not self.l1.any()

    @cached_property
    def is_zero(self) -> bool:
        return bool(self.is_unpenalized.all())

    @cached_property
    def _inverse_l1(self) -> Array | None:
        """1 / l1, or zero where unpenalized. None unless the penalty is pure L1."""
        if self.is_smooth or self.l2.any():
            return None
        return np.divide(1, self.l1, out=np.zeros_like(self.l1), where=self.l1 > 0)

    def compute_value(self, coef: Array) -> float:
        return _compute_value(self.l1.ravel(), self.l2.ravel(), coef.ravel(), coef.shape[1])

    def compute_slope(self, coef: Array, direction: Array, side: int) -> float:
        """Return the left (`side` = -1) or right (+1) derivative along `direction`."""
        arrays = (array.ravel() for array in (self.l1, self.l2, coef, direction))
        return _compute_slope(*arrays, coef.shape[1], side)

    def compute_kkt_violation(self, coef: Array, loss_gradient: Array) -> float:
        """Return the largest entry of the objective's minimum-norm subgradient."""
        gradient = loss_gradient + self.l2 * coef
        if not self.is_smooth:
            gradient = compute_min_subgradient(coef, gradient, self.l1)
        return float(np.abs(gradient).max())

    def compute_feasible_scale(self, loss_gradient: Array) -> float:
        """Return the largest factor, up to 1, that makes `loss_gradient` dual feasible."""
        if self._inverse_l1 is None:
            return 1.0
        return 1 / max(1.0, float(np.abs(loss_gradient * self._inverse_l1).max()))

    def compute_gap(self, coef: Array, loss_gradient: Array) -> float:
        """Return the penalty's term of the duality gap, for a dual feasible `loss_gradient`."""
        arrays = (array.ravel() for array in (self.l1, self.l2, coef, loss_gradient))
        return _compute_gap(*arrays, coef.shape[1])

    def estimate_gap(self, coef: Array, loss_gradient: Array) -> float:
        """Like `compute_gap` for any gradient, ignoring the constraint from a free intercept."""
        return self.compute_gap(coef, loss_gradient * self.compute_feasible_scale(loss_gradient))
