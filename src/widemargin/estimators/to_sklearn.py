"""Convert fitted estimators to scikit-learn estimators that make the same predictions."""

from __future__ import annotations

from copy import deepcopy
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.metrics.pairwise import laplacian_kernel

from widemargin.core.arrays import Array
from widemargin.core.sklearn_compat import set_libsvm_state

_KERNEL_ATTRIBUTES = (
    "classes_ class_weight_ dual_coef_ feature_names_in_ fit_status_ intercept_ n_features_in_ "
    "n_iter_ offset_ shape_fit_ support_ support_vectors_"
).split()
_LINEAR_ATTRIBUTES = "classes_ coef_ feature_names_in_ intercept_ n_features_in_ n_iter_".split()


def _copy_to_sklearn(
    estimator: Any, module: ModuleType, attributes: list[str], **overrides: Any
) -> Any:
    """Instantiate the class of the same name in `module`, with copies of `attributes`."""
    cls = next(cls for cls in type(estimator).__mro__ if cls.__module__.startswith("widemargin"))
    converted = getattr(module, cls.__name__)()
    params = estimator.get_params(deep=False) | overrides
    converted.set_params(**{key: params[key] for key in converted.get_params() if key in params})
    vars(converted).update(
        {key: deepcopy(getattr(estimator, key)) for key in attributes if hasattr(estimator, key)}
    )
    return converted


def _to_csr_with_explicit_zeros(dense: Array, csr_class: type) -> Any:
    """LIBSVM reads a sparse coefficient matrix as if every entry were stored."""
    n_rows, n_columns = dense.shape
    indptr = np.arange(n_rows + 1) * n_columns
    indices = np.tile(np.arange(n_columns), n_rows)
    return csr_class((dense.flatten(), indices, indptr), shape=dense.shape)


def _rebuild_training_rows(estimator: Any) -> Any:
    """Return a matrix of the training shape that is zero outside the support vectors."""
    n_support = len(estimator.support_)
    entries = np.ones(n_support), (estimator.support_, np.arange(n_support))
    selection = sparse.csr_matrix(entries, shape=(estimator.shape_fit_[0], n_support))
    return selection @ estimator.support_vectors_


def convert_kernel_estimator(estimator: Any) -> Any:
    model = estimator._model
    probA = getattr(estimator, "probA_", np.empty(0))
    has_probabilities = len(probA) > 0
    converted = _copy_to_sklearn(
        estimator,
        svm,
        _KERNEL_ATTRIBUTES,
        cache_size=estimator.cache_size or 200,
        probability=True if has_probabilities else "deprecated",
    )
    X_fit = estimator._X_fit
    dual_coef = model.dual_coef.copy()
    is_sparse = estimator._sparse
    if estimator.kernel == "laplacian":  # LIBSVM lacks it, so it becomes a callable.
        converted.kernel = partial(laplacian_kernel, gamma=estimator._gamma)
        converted.support_vectors_ = np.empty((0, 0))
        converted.dual_coef_ = estimator._sign * model.dual_coef
        X_fit = _rebuild_training_rows(estimator)
        is_sparse = False
    elif is_sparse:
        vectors = converted.support_vectors_
        vectors.indices, vectors.indptr = sparse.safely_cast_index_arrays(vectors)
        dual_coef = _to_csr_with_explicit_zeros(dual_coef, type(vectors))
    set_libsvm_state(
        converted,
        X_fit=X_fit,
        gamma=estimator._gamma,
        sparse=is_sparse,
        dual_coef_=dual_coef,
        intercept_=model.intercepts.copy(),
        # LIBSVM keeps two counts even for a model without classes.
        n_support=np.resize(estimator.n_support_, max(len(model.n_support), 2)),
        num_iter=np.atleast_1d(estimator.n_iter_),
        effective_probability=has_probabilities,
        probA=probA,
        probB=getattr(estimator, "probB_", np.empty(0)),
    )
    return converted


def convert_linear_estimator(estimator: Any) -> Any:
    if not hasattr(estimator, "solver"):
        # scikit-learn rejects tol=0, and some values of `dual` for some losses.
        tol = estimator.tol or 1e-15
        return _copy_to_sklearn(estimator, svm, _LINEAR_ATTRIBUTES, dual="auto", tol=tol)
    C, l1_ratio = estimator.resolve_regularization()
    solver = "saga" if l1_ratio else "lbfgs"
    converted = _copy_to_sklearn(estimator, linear_model, _LINEAR_ATTRIBUTES, solver=solver)
    # Reset the deprecated parameters, about which scikit-learn would warn.
    defaults = type(converted)().get_params()
    deprecated = ("penalty", "C", "dual", "intercept_scaling", "n_jobs")
    converted.set_params(**{name: defaults[name] for name in deprecated if name in defaults})
    strength = {"alpha": 1 / C} if "alpha" in defaults else {"C": C}
    return converted.set_params(l1_ratio=l1_ratio, **strength)
