"""The change of variables that an estimator uses with `learning_rate="auto"`.

Gradient descent is slow on columns that are uncentered or differ in scale. It therefore optimizes
layers for scaled X and y, which `Scaling.unscale_layers` maps to layers for the original data. The
objective and its optimum are unchanged.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import row_norms
from sklearn.utils.sparsefuncs import mean_variance_axis

from widemargin.core.arrays import Array, Matrix, split_rows
from widemargin.descent.data import compute_column_ranges

Layers = list[tuple[Array, Array]]  # (weights, intercepts) for each layer.

_MAX_SCALED_VALUE = 16  # Otherwise a single outlier would determine the learning rate.
_MAX_CENTER_TO_SCALE = 100  # Above this ratio, float32 loses too many digits to cancellation.
_SAMPLE_ROW_COUNT = 4096
_POWER_ITERATION_COUNT = 12


class Moments(NamedTuple):
    """The total sample weight and per-column statistics. Model files store them in this order."""

    weight: float
    mean: Array
    variance: Array
    low: Array
    high: Array

    @classmethod
    def from_data(cls, X: Matrix, weights: Array) -> Moments:
        def summarize_chunk(rows: slice) -> Moments:
            chunk = X[rows]
            total = float(weights[rows].sum())
            fractions = weights[rows] / total
            if sparse.issparse(X):
                mean, variance = mean_variance_axis(chunk.astype(np.float64), 0, fractions)
            else:
                mean = fractions @ chunk
                variance = fractions @ np.square(chunk - mean)
            return cls(total, mean, variance, *compute_column_ranges(chunk))

        chunk_size = 2**22 if sparse.issparse(X) else 2**18  # Each sparse chunk costs O(columns).
        chunks = split_rows(len(weights), X.size / len(weights), chunk_size)
        return reduce(cls.merge, map(summarize_chunk, chunks))

    def merge(self, other: Moments) -> Moments:
        total = self.weight + other.weight
        delta = other.mean - self.mean
        ratio = other.weight / total
        variance = (1 - ratio) * (self.variance + ratio * delta**2) + ratio * other.variance
        bounds = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(total, self.mean + ratio * delta, variance, *bounds)

    def compute_center_and_scale(self) -> tuple[Array, Array]:
        """Scale large columns down to unit variance, but small ones up only to unit range.

        Full standardization would inflate rare indicators, words and pixels.
        """
        center = np.clip(self.mean, self.low, self.high)
        radius = np.maximum(self.high - center, center - self.low)
        scale = np.clip(1, np.maximum(np.sqrt(self.variance), radius / _MAX_SCALED_VALUE), radius)
        return center, np.where(self.low < self.high, scale, np.maximum(np.abs(center), 1))


class Scaling(NamedTuple):
    """Centers and scales of X and y. The objective is divided by `cost_scale` to start near 1."""

    center: Array
    scale: Array
    y_center: float = np.float64(0)
    y_scale: float = np.float64(1)
    cost_scale: float = np.float64(1)

    def unscale_layers(self, layers: Layers) -> Layers:
        """Return the layers for the original data. This method can be traced."""
        weights = layers[0][0] / self.scale[:, None]
        layers = [(weights, layers[0][1] - self.center @ weights), *layers[1:]]
        weights, intercepts = layers[-1]
        return [*layers[:-1], (weights * self.y_scale, intercepts * self.y_scale + self.y_center)]

    def scale_layers(self, layers: Layers) -> Layers:
        """Invert `unscale_layers`."""
        last = layers[-1][0] / self.y_scale, (layers[-1][1] - self.y_center) / self.y_scale
        (weights, intercepts), *rest = *layers[:-1], last
        return [(weights * self.scale[:, None], intercepts + self.center @ weights), *rest]

    def needs_float64(self) -> bool:
        centers, scales = np.r_[self.center, self.y_center], np.r_[self.scale, self.y_scale]
        is_extreme = np.abs(np.log10(scales)).max() > 12  # Squares would be near float32's limits.
        return bool(is_extreme or (np.abs(centers) > _MAX_CENTER_TO_SCALE * scales).any())

    def estimate_curvature(self, X: Matrix, weights: Array, batch_size: int) -> tuple[float, float]:
        """Return the curvature of a scaled linear model's mean(output^2) / 2, and mean(|row|^2).

        The curvature is the top eigenvalue of the second moment matrix, plus a mini-batch margin.
        """
        fractions = weights / weights.sum()
        row_count = len(weights)
        inverse_scale = 1 / self.scale
        # Sparse rows are centered implicitly, by subtracting `shift` in each product.
        shift = self.center / self.scale if sparse.issparse(X) else np.zeros_like(self.center)

        def scale_rows(rows: slice) -> Matrix:
            if sparse.issparse(X):
                return X[rows] @ sparse.diags_array(inverse_scale)
            return (X[rows] - self.center) * inverse_scale

        chunks = map(scale_rows, split_rows(row_count, X.size / row_count))
        norms = [row_norms(Z, squared=True) - 2 * (Z @ shift) + shift @ shift for Z in chunks]
        squared_norms = 1 + np.concatenate(norms)
        sample = slice(None, None, max(row_count // _SAMPLE_ROW_COUNT, 1))
        Z = scale_rows(sample)
        sample_fractions = fractions[sample] / fractions[sample].sum()
        vector = np.random.default_rng(0).normal(size=len(shift) + 1)
        for _ in range(_POWER_ITERATION_COUNT):
            vector /= np.linalg.norm(vector)
            outputs = sample_fractions * (Z @ vector[1:] + vector[0] - shift @ vector[1:])
            vector = np.r_[outputs.sum(), outputs @ Z - outputs.sum() * shift]
        curvature = max(float(np.linalg.norm(vector)), 1)
        # The row with the largest norm can be in any batch, and the sample may have missed it.
        if batch_size < row_count or len(sample_fractions) < row_count:
            curvature += (fractions * squared_norms).max() * row_count / min(batch_size, row_count)
        return curvature, float(fractions @ squared_norms)
