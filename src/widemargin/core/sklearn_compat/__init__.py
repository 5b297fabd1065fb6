"""The adapter for scikit-learn's private APIs. No other module imports them.

They can change in any minor release, so pyproject.toml bounds scikit-learn from above. The search
APIs are in the `search` submodule, because `sklearn.model_selection` is slow to import.
"""

from __future__ import annotations

from sklearn.base import BaseEstimator
from sklearn.utils import _align_api_if_sparse as align_sparse_interface
from sklearn.utils import _safe_indexing as take_rows
from sklearn.utils._param_validation import (
    HasMethods,
    Hidden,
    Interval,
    StrOptions,
    validate_params,
)
from sklearn.utils.validation import _check_method_params as check_method_params
from sklearn.utils.validation import _check_sample_weight as check_sample_weight
from sklearn.utils.validation import _num_samples as count_samples

__all__ = [
    "HasMethods",
    "Hidden",
    "Interval",
    "StrOptions",
    "align_sparse_interface",
    "check_method_params",
    "check_sample_weight",
    "count_samples",
    "set_libsvm_state",
    "take_rows",
    "validate_estimator_params",
    "validate_params",
]


def validate_estimator_params(estimator: BaseEstimator) -> None:
    """Raise a ValueError if a parameter violates the estimator's `_parameter_constraints`."""
    estimator._validate_params()


def set_libsvm_state(estimator: BaseEstimator, *, X_fit: object, **state: object) -> None:
    """Set the private fitted attributes of an `sklearn.svm` estimator, named without `_`."""
    estimator._BaseLibSVM__Xfit = X_fit
    for name, value in state.items():
        setattr(estimator, f"_{name}", value)
