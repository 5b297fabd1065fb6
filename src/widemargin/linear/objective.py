"""The loss term of the objective at one iterate: the solvers' only access to the data.

Every result is a sum over the rows, and none grows with the row count. A distributed term
(`sharded.py`) therefore only adds up the results of each shard's `LocalLossTerm`.
"""

from __future__ import annotations

from copy import copy
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from widemargin.backends.design import Design, DeviceDesign, sample_row_indices
from widemargin.core.arrays import Array, DeviceArray, compute_dot, get_namespace
from widemargin.linear.certificate import CertifiableLoss
from widemargin.linear.hessian import IncrementalGram, LocalLossHessian, LossHessian
from widemargin.linear.losses import Derivatives, Loss


class LossTerm(CertifiableLoss, Protocol):
    """The iterate is identified by its `predictor`, an array that is linear in the coefficients.

    For a nonsmooth loss, `compute_value` and `compute_gap` refer to the loss itself, and the
    residuals and derivatives to its smoothed form.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def is_smooth(self) -> bool: ...

    @property
    def predictor(self) -> Array: ...

    @property
    def local(self) -> LocalLossTerm | None:
        """This term, if its rows are in this process."""

    @property
    def hessian(self) -> LossHessian: ...

    def compute_predictor(self, coef: Array) -> Array: ...

    def with_predictor(self, predictor: Array) -> Self: ...

    def with_step(self, change: Array, step_size: float) -> Self:
        """Return the term at `predictor + step_size * change`."""

    def with_smoothing(self, rho: float, *, update_multipliers: bool = False) -> Self:
        """Set the penalty parameter `rho` and, optionally, the multipliers to the residuals."""

    def subsample(self, sample_size: int) -> Self | None:
        """Return a reweighted sample of rows at zero, or None if that would save no time."""

    def compute_slope(self, change: Array) -> float:
        """Return the first derivative along a `change` of the predictor."""

    def compute_curvature(self, change: Array) -> float:
        """Return the second derivative along a `change` of the predictor."""

    def compute_proximal_term(self) -> float:
        """Return the smoothed loss's penalty on the distance from residuals to multipliers."""

    def count_rows_by_group(self) -> Array: ...

    def count_unseparated(self) -> int: ...


class Smoothing(NamedTuple):
    """A loss, and its smoothed form for the Lagrange `multipliers`."""

    loss: Loss
    smoothed_loss: Loss
    multipliers: Array

    @classmethod
    def create(cls, loss: Loss, multipliers: Array, rho: float = 1.0) -> Smoothing:
        return cls(loss, loss.smooth(multipliers, rho), multipliers)

    @classmethod
    def create_initial(cls, loss: Loss, row_count: int) -> Smoothing:
        return cls.create(loss, np.broadcast_to(0.0, (row_count, loss.output_count)))


class LocalLossTerm:
    """A `LossTerm` whose predictor is the scores, so that a line search needs no products."""

    def __init__(
        self, design: Design, smoothing: Smoothing, scores: Array, gram: IncrementalGram | None
    ) -> None:
        self.design, self.smoothing, self.predictor, self._gram = design, smoothing, scores, gram
        self.loss = smoothing.loss
        self.shape = design.shape
        self.output_count = self.loss.output_count
        self.is_smooth = self.loss.is_smooth
        self._derivatives: Derivatives | None = None
        self._value: float | None = None
        self._gradient: Array | None = None

    @classmethod
    def create(cls, design: Design, loss: Loss, gram: IncrementalGram | None = None) -> Self:
        """Return the term at zero coefficients. Fits to the same design may share `gram`."""
        smoothing = Smoothing.create_initial(loss, design.shape[0])
        # With many classes, a solver that works in blocks never needs to allocate the scores.
        zeros = smoothing.multipliers
        scores = np.zeros(zeros.shape) if loss.output_count == 1 else zeros
        return cls(design, smoothing, scores, gram or IncrementalGram(design))

    @property
    def local(self) -> Self:
        return self

    def _get_derivatives(self) -> Derivatives:
        if self._derivatives is None:
            self._derivatives = self.smoothing.smoothed_loss.compute_derivatives(self.predictor)
        return self._derivatives

    def _to_host(self, array: DeviceArray) -> Array:
        return array

    @property
    def residuals(self) -> Array:
        return self._get_derivatives().residuals

    @cached_property
    def hessian(self) -> LocalLossHessian:
        _, weights, probabilities = self._get_derivatives()
        weights = self._to_host(weights)
        return LocalLossHessian.create(self.design, weights, probabilities, self._gram)

    def with_residuals(self, residuals: Array) -> Self:
        """Return a copy with these dual variables, and no second derivatives."""
        other = copy(self)
        other._derivatives = Derivatives(residuals, np.empty(0))
        other._gradient = None
        return other

    def compute_predictor(self, coef: Array) -> Array:
        return self.design.multiply(coef) if coef.any() else np.zeros(self.predictor.shape)

    def with_predictor(self, predictor: Array) -> Self:
        return type(self)(self.design, self.smoothing, predictor, self._gram)

    def with_step(self, change: Array, step_size: float) -> Self:
        step = change if step_size == 1 else step_size * change
        return self.with_predictor(self.predictor + step)

    def with_smoothing(self, rho: float, *, update_multipliers: bool = False) -> Self:
        multipliers = self.residuals if update_multipliers else self.smoothing.multipliers
        smoothing = Smoothing.create(self.loss, multipliers, rho)
        return type(self)(self.design, smoothing, self.predictor, self._gram)

    def recompute_scores(self, coef: Array) -> Self:
        other = self.with_predictor(self.compute_predictor(coef))
        other._derivatives, other._gradient = self._get_derivatives(), self._gradient
        return other

    def scale_residuals(self, factors: Array) -> Self:
        groups = self.loss.assign_groups(self.residuals)
        return self.with_residuals(self.residuals * factors[groups, None])

    def subsample(self, sample_size: int) -> Self:
        rows = sample_row_indices(self.shape[0], sample_size)
        loss = self.loss.map_arrays(lambda array: self._to_host(array)[rows])
        return self.create(self.design.take_rows(rows), loss.scale(self.shape[0] / sample_size))

    def compute_value(self) -> float:
        if self._value is None:
            self._value = self.loss.compute_value(self.predictor)
        return self._value

    def compute_gap(self) -> float:
        return self.loss.compute_gap(self.compute_value(), self.predictor, self.residuals)

    def compute_gradient(self) -> Array:
        if self._gradient is None:
            self._gradient = self.design.multiply_transposed(self.residuals)
        return self._gradient

    def compute_slope(self, change: Array) -> float:
        return compute_dot(self.residuals, change)

    def compute_curvature(self, change: Array) -> float:
        _, weights, probabilities = self._get_derivatives()
        if probabilities is None:
            return float(weights @ change[:, 0] ** 2)
        weighted = probabilities * change
        mean_squares = np.einsum("ij,ij->i", weighted, change)
        return float(weights @ (mean_squares - np.einsum("ij->i", weighted) ** 2))

    def compute_proximal_term(self) -> float:
        _, smoothed_loss, multipliers = self.smoothing
        return smoothed_loss.compute_proximal_term(self.residuals - multipliers)

    def count_rows_by_group(self) -> Array:
        groups = self.loss.assign_groups(self._to_host(self.residuals))
        return np.bincount(groups, minlength=max(2, self.output_count))

    def sum_residuals_by_group(self) -> Array:
        residuals = self._to_host(self.residuals)
        groups = self.loss.assign_groups(residuals)
        group_count = max(2, self.output_count)
        return np.column_stack([np.bincount(groups, column, group_count) for column in residuals.T])

    def count_unseparated(self) -> int:
        return self.loss.count_unseparated(self.predictor)


class DeviceLossTerm(LocalLossTerm):
    """A single-output term whose scores and residuals stay on the GPU.

    Create and use it inside `design.use_device()`. A line search transfers only scalars, and a
    Newton step downloads one second derivative per row.
    """

    design: DeviceDesign

    @classmethod
    def create(cls, design: Design, loss: Loss, gram: IncrementalGram | None = None) -> Self:
        assert design.on_device is not None
        upload = design.on_device.upload
        zeros = upload(np.zeros((design.shape[0], 1)))
        smoothing = Smoothing.create(loss.map_arrays(upload), zeros)
        return cls(design, smoothing, zeros, gram or IncrementalGram(design))

    def _to_host(self, array: DeviceArray) -> Array:
        return self.design.download(array)

    def compute_predictor(self, coef: Array) -> DeviceArray:
        if coef.any():
            return self.design.multiply_on_device(coef)
        return get_namespace(self.predictor).zeros_like(self.predictor)

    def scale_residuals(self, factors: Array) -> Self:
        return super().scale_residuals(self.design.upload(factors))
