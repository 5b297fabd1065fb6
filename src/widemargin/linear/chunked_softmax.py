"""The softmax loss, evaluated one block of rows at a time on the design's own device.

No array of rows x classes values exists beyond one block, and only sums over the rows reach the
host. The same code runs on NumPy arrays and on tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from widemargin.backends.design import BlockedDesign
from widemargin.core.arrays import Array, DeviceArray
from widemargin.linear.losses import Softmax


class ChunkedSoftmax:
    """Implements `CertifiableLoss` in the precision `dtype`."""

    def __init__(self, design: BlockedDesign, loss: Softmax, dtype: type[np.floating]) -> None:
        self._design, self._dtype = design, dtype
        self.output_count = loss.class_count
        self._loss = Softmax(
            loss.class_count, design.upload(loss.labels), design.upload(loss.costs.astype(dtype))
        )
        self._coef = np.zeros((design.shape[1], loss.class_count))
        self._class_factors: Array | None = None

    def _sum_over_blocks(self, compute: Callable[..., tuple[DeviceArray, ...]]) -> list[Array]:
        """Sum `compute(loss, block, scores)` over the blocks of rows."""
        coef = self._design.upload(self._coef.astype(self._dtype))

        def compute_block(rows: slice, block: DeviceArray) -> tuple[DeviceArray, ...]:
            return compute(self._loss.map_arrays(lambda array: array[rows]), block, block @ coef)

        return self._design.sum_over_blocks(compute_block, self.output_count, self._dtype)

    def evaluate(self, coef: Array) -> tuple[float, Array]:
        """Return the loss and its gradient."""

        def compute(
            loss: Softmax, block: DeviceArray, scores: DeviceArray
        ) -> tuple[DeviceArray, ...]:
            value, residuals = loss.evaluate_in_place(scores)
            return value, block.T @ residuals

        value, gradient = self.recompute_scores(coef)._sum_over_blocks(compute)
        return float(value), gradient

    def _replace(self, coef: Array, class_factors: Array | None) -> Self:
        other = copy(self)
        vars(other).pop("_primal_sums", None)
        vars(other).pop("_dual_sums", None)
        other._coef, other._class_factors = coef, class_factors
        return other

    def recompute_scores(self, coef: Array) -> Self:
        return self._replace(coef, None)

    def scale_residuals(self, factors: Array) -> Self:
        previous = 1.0 if self._class_factors is None else self._class_factors
        return self._replace(self._coef, previous * factors)

    @cached_property
    def _primal_sums(self) -> list[Array]:
        def compute(
            loss: Softmax, block: DeviceArray, scores: DeviceArray
        ) -> tuple[DeviceArray, ...]:
            value, residuals = loss.evaluate_in_place(scores)
            totals = self._design.sum_by_group(residuals, loss.labels, self.output_count)
            return value, block.T @ residuals, totals

        return self._sum_over_blocks(compute)

    @cached_property
    def _dual_sums(self) -> list[Array]:
        factors = np.ones(self.output_count) if self._class_factors is None else self._class_factors
        factors = self._design.upload(factors)

        def compute(
            loss: Softmax, block: DeviceArray, scores: DeviceArray
        ) -> tuple[DeviceArray, ...]:
            value, residuals = loss.evaluate_in_place(scores + 0)  # A copy.
            residuals *= factors[loss.labels][:, None]
            return loss.compute_gap(float(value), scores, residuals), block.T @ residuals

        return self._sum_over_blocks(compute)

    def compute_value(self) -> float:
        return float(self._primal_sums[0])

    def sum_residuals_by_group(self) -> Array:
        return self._primal_sums[2]

    def compute_gradient(self) -> Array:
        return (self._primal_sums if self._class_factors is None else self._dual_sums)[1]

    def compute_gap(self) -> float:
        return float(self._dual_sums[0])
