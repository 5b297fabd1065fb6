"""Validate features, targets and weights, with errors that name the cause."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, validate_data

from widemargin.backends.dispatch import (
    VALUES_PER_TASK,
    check_training_support,
    get_extreme_row_index,
    get_extreme_rows,
    load_features,
    load_into_memory,
    map_row_blocks,
    to_host,
)
from widemargin.core.arrays import Array, Matrix, get_namespace, is_tensor
from widemargin.core.extrema import find_largest_entry
from widemargin.core.sklearn_compat import check_sample_weight, count_samples
from widemargin.runtime.thread_pool import get_thread_count

# Squares of larger values, summed over rows and columns, could overflow float64.
MAX_INPUT_VALUE = 1e140
MAX_COLUMNS = 2**28


def is_dense_float_tensor(X: Any) -> bool:
    """Return whether `X` is a tensor that a GPU backend can read in place."""
    if not is_tensor(X):
        return False
    is_matrix = X.layout == get_namespace(X).strided and X.ndim == 2 and X.numel() > 0
    return is_matrix and X.is_floating_point() and X.itemsize >= 2


def _validate_matrix(estimator: BaseEstimator, X: Any, *, reset: bool) -> Matrix:
    X = validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
    if X.dtype not in ("f4", "f8"):
        X = X.astype(np.float32 if np.can_cast(X.dtype, np.float32) else np.float64)
    if X.shape[1] > MAX_COLUMNS:
        raise ValueError(f"X has {X.shape[1]:,} columns, and the limit is {MAX_COLUMNS:,}.")
    if sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _validate_block(block: Any) -> Matrix:
    return _validate_matrix(BaseEstimator(), to_host(block), reset=True)


def _is_ready_for_prediction(estimator: BaseEstimator, X: Any) -> bool:
    """Return whether `X` can skip `validate_data`, which takes longer than predicting one row."""
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in ("f4", "f8")):
        return False
    has_names = hasattr(estimator, "feature_names_in_")
    return not has_names and X.shape[1] == getattr(estimator, "n_features_in_", None)


def validate_features(
    estimator: BaseEstimator, X: Any, *, reset: bool, validate_values: bool = True
) -> Any:
    """Return `X` as a `Matrix`, or as a `ShardedMatrix` if it is distributed.

    `X` is never modified, and copied only if necessary. `with_values` enables `check_values`.
    """
    X = to_host(X)
    if reset:
        check_training_support(X, getattr(estimator, "device", "cpu"))
    if reset or not _is_ready_for_prediction(estimator, X):
        X = load_features(X, partial(_validate_matrix, estimator, reset=reset), _validate_block)
    if validate_values:
        check_values(estimator, X, get_stored_values(get_extreme_rows(X)), MAX_INPUT_VALUE)
    return X


def get_stored_values(X: Any) -> Array:
    """Return the stored values of the dense or sparse matrix `X`."""
    return X.data if sparse.issparse(X) else X


def check_values(estimator: BaseEstimator, X: Any, values: Array, limit: float) -> None:
    """Raise a ValueError unless `values`, which come from `X`, are finite and within `limit`."""
    if values.size > VALUES_PER_TASK:
        n_threads = get_thread_count(getattr(estimator, "n_jobs", None))
        values = map_row_blocks(lambda block: (block.min(), block.max()), values, n_threads)
    if not values.size or max(float(values.max()), -float(values.min())) <= limit:
        return
    value, location = describe_largest_entry(estimator, X)
    if np.isnan(value):
        raise ValueError(f"Input X contains NaN in {location}. Impute or drop missing values.")
    if np.isinf(value):
        raise ValueError(f"Input X contains infinity in {location}.")
    raise ValueError(
        f"Input X contains {value:.3g} in {location}; the limit is {limit:g}. Scale it."
    )


def describe_largest_entry(estimator: BaseEstimator, X: Any) -> tuple[float, str]:
    """Return the first NaN or else the value of largest magnitude, and its location as text."""
    extremes = get_extreme_rows(to_host(X))
    row, column = find_largest_entry(extremes)
    names = getattr(estimator, "feature_names_in_", None)
    name = column if names is None else repr(names[column])
    return float(extremes[row, column]), f"column {name} (row {get_extreme_row_index(X, row)})"


def validate_y(estimator: BaseEstimator, X: Any, y: Any) -> Array:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    y = load_into_memory(y)
    # scikit-learn's checks take longer than a small fit, so discrete 1-D arrays skip them.
    if not (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU"):
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
    if len(y) != count_samples(X):
        check_consistent_length(X, y)
    return y


def validate_targets(estimator: BaseEstimator, X: Any, y: Any) -> Array:
    """Return the regression targets `y` in float64."""
    y = validate_y(estimator, X, y).astype(np.float64)
    if not np.abs(y).max() <= MAX_INPUT_VALUE:
        raise ValueError(f"Input y contains {y[np.abs(y).argmax()]:.3g}, which cannot be fitted.")
    return y


def validate_weights(sample_weight: Any, X: Any) -> Array:
    """Return float64 weights. As in scikit-learn's SVMs, a negative weight counts as zero."""
    weights = check_sample_weight(
        load_into_memory(sample_weight), X, dtype=np.float64, allow_all_zero_weights=True
    )
    if sample_weight is None:
        return weights
    weights = np.maximum(weights, 0)
    if not weights.any():
        raise ValueError("Invalid input - all samples have zero or negative weights.")
    return weights


def _encode_labels(y: Array) -> tuple[Array, Array]:
    if y.dtype.kind in "iu" and 0 <= y.min() <= y.max() <= len(y):  # Faster than sorting.
        is_used = np.bincount(y.astype(np.intp, copy=False)) > 0
        return np.flatnonzero(is_used).astype(y.dtype), (is_used.cumsum() - 1)[y]
    classes, codes = np.unique(y, return_inverse=True)
    return classes, codes


def validate_classes(
    estimator: BaseEstimator, X: Any, y: Any, weights: Array
) -> tuple[Array, Array, Array]:
    """Return the sorted classes, each row's class index, and each class's weight."""
    y = validate_y(estimator, X, y)
    is_discrete = y.dtype.kind in "biuU"
    if not is_discrete:
        check_classification_targets(y)
    classes, codes = _encode_labels(y)
    if is_discrete and len(classes) > len(y) / 2:
        check_classification_targets(y)  # It warns that this looks like a regression target.
    if len(classes) < 2:
        raise ValueError(
            "The number of classes has to be greater than one; "
            f"got 1 class: {classes.tolist()[0]!r}."
        )
    totals = np.bincount(codes, weights)
    class_weights = np.ones(len(classes))
    if estimator.class_weight == "balanced":
        mean_total = totals.sum() / np.count_nonzero(totals)
        np.divide(mean_total, totals, out=class_weights, where=totals > 0)
    elif estimator.class_weight is not None:
        class_weights = compute_class_weight(estimator.class_weight, classes=classes, y=y)
        if not (np.isfinite(class_weights) & (class_weights >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative: {class_weights}.")
    if np.count_nonzero(totals * class_weights) < 2:
        raise ValueError(
            "Invalid input - all samples with positive weights belong to the same class."
        )
    return classes, codes, class_weights
