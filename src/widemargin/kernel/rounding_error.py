"""Rounding error bounds for kernel products, and for gradients that accumulate such products."""

from __future__ import annotations

import numpy as np

from widemargin.backends.protocols import Kernel, Problems
from widemargin.core.arrays import Array, Ragged, get_segment_sizes, reduce_segments

FLOAT64_ROUNDOFF = 2.0**-53
# Covers second-order terms, and the rounding of the bounds themselves.
_SAFETY_FACTOR = 1.01
# Added to each |weight| in float32, to cover the underflow of its products.
_MIN_FLOAT32_WEIGHT = 1e-18
# Per changed variable: its addition, subtracting and adding rho, and the round's final sum.
_ROUNDINGS_PER_UPDATE = 4


def _sum_weights(kernel: Kernel, sources: Ragged, weights: Array) -> tuple[Array, Array]:
    """Return, per segment, the sums of |weight| times each of the two `kernel.bounds` factors."""
    weights = np.abs(weights) + (_MIN_FLOAT32_WEIGHT if kernel.roundoff > FLOAT64_ROUNDOFF else 0.0)
    error_sums, size_sums = (
        reduce_segments(np.add, weights * factors[sources.values], sources.offsets)
        for factors in kernel.bounds
    )
    return error_sums, size_sums


def bound_product_errors(
    kernel: Kernel, targets: Ragged, sources: Ragged, weights: Array, depths: Array | int
) -> Array:
    """Bound the error of each entry of `kernel.multiply(targets, sources, weights)`.

    `depths` is, per segment, the maximum number of float64 roundings that one term passes through.
    """
    error_sums, size_sums = _sum_weights(kernel, sources, weights)
    counts = get_segment_sizes(targets.offsets)
    bounds = kernel.bounds.take(targets.values)
    value_errors = kernel.roundoff * error_sums.repeat(counts) * bounds.errors
    sum_errors = (FLOAT64_ROUNDOFF * depths * size_sums).repeat(counts) * bounds.sizes
    return _SAFETY_FACTOR * (value_errors + sum_errors)


class RoundingErrorTracker:
    """Implements `ErrorTracker` for the gradient updates of a batch with one `kernel`."""

    def __init__(self, kernel: Kernel, problem_count: int) -> None:
        self._kernel = kernel
        self._initial_bounds = kernel.bounds
        self._squared_changes, self._max_magnitudes = np.zeros((2, problem_count))
        self._error_sums, self._size_sums, self._update_counts = np.zeros((3, problem_count))

    def record_update(self, variables: Ragged, change: Array) -> None:
        """Record one update of each of the `variables`."""
        magnitudes = self._kernel.magnitudes[variables.values]
        squared_changes = reduce_segments(np.add, (change * magnitudes) ** 2, variables.offsets)
        self.add_noise(squared_changes, reduce_segments(np.maximum, magnitudes, variables.offsets))
        self.add_path(variables, change, get_segment_sizes(variables.offsets))

    def add_noise(self, squared_changes: Array, max_magnitudes: Array) -> None:
        self._squared_changes += squared_changes
        self._max_magnitudes = np.maximum(self._max_magnitudes, max_magnitudes)

    def add_path(self, variables: Ragged, path_lengths: Array, update_counts: Array) -> None:
        error_sums, size_sums = _sum_weights(self._kernel, variables, path_lengths)
        self._error_sums += error_sums
        self._size_sums += size_sums
        self._update_counts += update_counts

    @property
    def noise(self) -> Array:
        """Per problem, the typical error in the gradient of a changed variable.

        This estimate decides when to stop iterating. It is never used to certify a result.
        """
        return self._kernel.roundoff * np.sqrt(self._squared_changes) * self._max_magnitudes

    def estimate_max_noise(self, rows: Array) -> Array:
        """Estimate, per problem, the maximum of the typical gradient errors at `rows`."""
        max_magnitude = self._kernel.magnitudes[rows].max()
        return self._kernel.roundoff * np.sqrt(self._squared_changes) * max_magnitude

    def bound_errors(self, problems: Problems, initial_gradient: Array) -> Array:
        """Bound the error that the recorded updates have added to each gradient entry.

        Two evaluations of a kernel value may round differently, so the bound depends on each
        variable's path length and not on its net change.
        """
        if self._kernel.bounds is not self._initial_bounds:  # A callable kernel exceeded them.
            return np.full(len(problems.rows), np.inf)
        offsets = problems.offsets
        counts = get_segment_sizes(offsets)
        bounds = self._initial_bounds.take(problems.rows)
        value_errors = (self._kernel.roundoff * self._error_sums).repeat(counts) * bounds.errors
        # This bounds every intermediate gradient entry, and therefore also rho.
        max_gradients = (
            reduce_segments(np.fmax, np.abs(initial_gradient), offsets) + problems.epsilon
        )
        max_gradients += self._size_sums * reduce_segments(np.maximum, bounds.sizes, offsets)
        roundings = _ROUNDINGS_PER_UPDATE * (self._update_counts + 1)
        sum_errors = FLOAT64_ROUNDOFF * roundings * 2 * max_gradients
        return _SAFETY_FACTOR * (value_errors + sum_errors.repeat(counts))
