"""The tunable hyperparameters of an estimator, and their scales as derived from the data."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.metrics import pairwise_distances
from sklearn.utils.extmath import row_norms

from widemargin.core.arrays import Array, Matrix
from widemargin.estimators.logistic import LogisticRegression
from widemargin.search.hill_climbing import ParameterAxis

_SAMPLE_ROWS = 128


def _compute_positive_median(values: Array) -> float:
    """Return the median of the positive `values`, or 1 if there are none."""
    return float(np.median(values[values > 0])) if (values > 0).any() else 1.0


def _compute_median_distance(X: Matrix, metric: str) -> float:
    """Return the median distance between distinct rows of a sample of `X`."""
    rows = X[:: X.shape[0] // _SAMPLE_ROWS + 1].astype(np.float64)
    distances = pairwise_distances(rows if sparse.issparse(X) else rows - rows[0], metric=metric)
    # Rounding error gives equal rows a small positive distance.
    return _compute_positive_median(distances[distances > 1e-6 * distances.max()])


def _get_gamma_axis(kernel: str, X: Matrix) -> ParameterAxis:
    """Return an axis whose unit makes the kernel's argument about 1 for a typical pair of rows."""
    if kernel in ("rbf", "laplacian"):
        distance = _compute_median_distance(X, "euclidean" if kernel == "rbf" else "manhattan")
        unit = distance**-2 if kernel == "rbf" else 1 / distance
        return ParameterAxis("gamma", unit, (-4, -2, 0, 2, 4), (-10, 12))
    squared_norm = _compute_positive_median(row_norms(X.astype(np.float64), squared=True))
    return ParameterAxis("gamma", 1 / squared_norm, (-4, -2, 0), (-10, 4))


def _compute_kernel_scale(estimator: BaseEstimator, X: Matrix) -> float:
    """Return the scale of the kernel values, which is 1 if gamma normalizes them."""
    kernel = getattr(estimator, "kernel", "linear")
    if kernel == "linear":
        return _compute_median_distance(X, "euclidean") ** 2 / 2
    if callable(kernel):
        X = kernel(X[:_SAMPLE_ROWS], X[:_SAMPLE_ROWS])
    is_gram_matrix = callable(kernel) or kernel == "precomputed"
    return _compute_positive_median(X.diagonal()) if is_gram_matrix else 1.0


def get_parameter_axes(
    estimator: BaseEstimator, X: Matrix, y: Array | None, mean_weight: float
) -> list[ParameterAxis]:
    """Return the axes to tune. `X` is a sample of the inputs; `y` is None except in regression."""
    params = estimator.get_params()
    kernel = params.get("kernel", "linear")
    axes = []
    target_scale = 1.0
    if y is not None:
        target_scale = float(np.std(np.asarray(y, np.float64))) or 1.0
    if "C" in params:
        # A squared loss has the same units as the penalty.
        is_squared = "squared" in params.get("loss", "")
        loss_scale = 1.0 if is_squared else target_scale
        unit = loss_scale / _compute_kernel_scale(estimator, X) / mean_weight
        if isinstance(estimator, LogisticRegression):
            name, sign = ("alpha", -1) if estimator.alpha != 1 else ("C", 1)
            exponents = tuple(sign * exponent for exponent in range(-4, 13, 2))
            axes.append(ParameterAxis(name, unit**sign, exponents, (-24, 24)))
        else:
            exponents = tuple(range(-4, 9, 2)) if kernel == "linear" else (-2, 0, 2, 4, 6)
            limits = (-12, 16 if kernel == "linear" else 12)
            axes.append(ParameterAxis("C", unit, exponents, limits))
    elif "nu" in params:
        axes.append(ParameterAxis("nu", 0.75, (-4, -2, 0), (-8, 0)))
    if kernel in ("rbf", "laplacian", "poly", "sigmoid"):
        axes.append(_get_gamma_axis(kernel, X))
    if "epsilon" in params:
        axes.append(ParameterAxis("epsilon", target_scale / 8, (0,), (-8, 2)))
    return axes
