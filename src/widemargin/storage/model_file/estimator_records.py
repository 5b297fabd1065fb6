"""The record types of the estimators, and the checks that make a loaded one safe to run."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.base import BaseEstimator, is_classifier

from widemargin.backends.protocols import KernelFunction
from widemargin.core.arrays import Array
from widemargin.core.certificate import Certificate
from widemargin.core.sklearn_compat import validate_estimator_params
from widemargin.estimators.classifiers import SVC, KernelClassifier, NuSVC
from widemargin.estimators.descent import DescentClassifier, DescentEstimator, DescentRegressor
from widemargin.estimators.inputs import MAX_COLUMNS
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.estimators.linear_base import LinearEstimator
from widemargin.estimators.linear_svm import LinearSVC, LinearSVR
from widemargin.estimators.logistic import DefaultC, LogisticRegression
from widemargin.estimators.one_class import OneClassSVM
from widemargin.estimators.regressors import SVR, NuSVR
from widemargin.estimators.user_kernels import SupportColumns
from widemargin.storage.model_file.checks import check_array, check_fields, check_indices, require
from widemargin.storage.model_file.records import (
    Field,
    FieldValues,
    RecordType,
    downcast_losslessly,
)

_MT19937_STATE_SIZE = 624
_Matrix = np.ndarray | sparse.csr_matrix | sparse.csr_array


# Components of estimators


def _define_sparse_record(name: str, cls: type[sparse.csr_array]) -> RecordType[sparse.csr_array]:
    def build(values: FieldValues) -> sparse.csr_array:
        """Check every index, as SciPy's compiled loops and ours do not."""
        shape, data, indices, indptr = (values[key] for key in fields)
        check_array("a sparse matrix", data, "f", indices.size)
        check_indices("a sparse matrix", indices, shape[1])
        check_array("a sparse matrix", indptr, "i", shape[0] + 1)
        is_sorted = indptr[0] == 0 and indptr[-1] == len(data) and (indptr[1:] >= indptr[:-1]).all()
        require(is_sorted, "a sparse matrix has rows out of order")
        matrix = cls((data, indices, indptr), shape=shape)
        require(matrix.has_canonical_format, "a sparse matrix has unsorted or duplicate entries")
        return matrix

    fields: dict[str, Field[sparse.csr_array]] = {
        "shape": Field(tuple[int, int], lambda matrix: matrix.shape),
        "data": Field(Array, lambda matrix: matrix.data),
        "indices": Field(Array, lambda matrix: matrix.indices),
        "indptr": Field(Array, lambda matrix: matrix.indptr),
    }
    return RecordType(name, cls, fields, build=build)


def _get_mt19937_state(rng: np.random.RandomState) -> tuple[Array, int, float | None]:
    """Return the generator's key, its position in the key, and its cached normal variate."""
    state: Any = rng.get_state(legacy=False)
    require(state["bit_generator"] == "MT19937", "random_state must be a seed or use MT19937")
    normal = state["gauss"] if state["has_gauss"] else None
    return state["state"]["key"], state["state"]["pos"], normal


def _build_random_state(values: FieldValues) -> np.random.RandomState:
    key, position, normal = values["key"], values["position"], values["normal"]
    check_array("random_state", key, "u", _MT19937_STATE_SIZE)
    require(0 <= position <= _MT19937_STATE_SIZE and key.any(), "random_state is invalid")
    rng = np.random.RandomState()
    rng.set_state(("MT19937", key, position, normal is not None, normal or 0.0))
    return rng


def _build_kernel_function(values: FieldValues) -> KernelFunction:
    gamma, degree, coef0 = values["gamma"], values["degree"], values["coef0"]
    is_valid = 0 <= gamma < np.inf and 0 <= degree < 2**63 and abs(coef0) < np.inf
    require(is_valid, "the kernel's gamma, degree or coef0 is out of range")
    return KernelFunction(values["name"], float(gamma), int(degree), float(coef0))


COMPONENT_RECORDS: list[RecordType[Any]] = [
    _define_sparse_record("csr_matrix", sparse.csr_matrix),
    _define_sparse_record("csr_array", sparse.csr_array),
    RecordType[np.random.RandomState](
        "random_state",
        np.random.RandomState,
        {
            "key": Field(Array, lambda rng: _get_mt19937_state(rng)[0]),
            "position": Field(int, lambda rng: _get_mt19937_state(rng)[1]),
            "normal": Field(float | None, lambda rng: _get_mt19937_state(rng)[2]),
        },
        build=_build_random_state,
    ),
    RecordType[KernelFunction](
        "kernel",
        KernelFunction,
        {
            "name": Field(
                Literal["linear", "poly", "sigmoid", "rbf", "laplacian"], lambda kernel: kernel.name
            ),
            "gamma": Field(float, lambda kernel: kernel.gamma),
            "degree": Field(int, lambda kernel: kernel.degree),
            "coef0": Field(float, lambda kernel: kernel.coef0),
        },
        build=_build_kernel_function,
    ),
    RecordType[Certificate](
        "certificate",
        Certificate,
        {
            "converged": Field(bool, lambda certificate: certificate.converged),
            "objective": Field(float, lambda certificate: certificate.objective),
            "duality_gap": Field(float | None, lambda certificate: certificate.duality_gap),
            "kkt_violation": Field(float, lambda certificate: certificate.kkt_violation),
            "reason": Field(str, lambda certificate: certificate.reason),
            "method": Field(str, lambda certificate: certificate.method),
            "gap_is_estimate": Field(bool, lambda certificate: certificate.gap_is_estimate),
        },
    ),
]


# All estimators


def _define_estimator_record[T: BaseEstimator](
    name: str,
    cls: type[T],
    parameters: str,
    fitted_fields: Mapping[str, Field[Any]],
    restore: Callable[[T, FieldValues], None],
) -> RecordType[T]:
    """Define the record of an estimator, whose fitted state `restore` validates and sets.

    `parameters` lists constructor parameters, which are stored under their public names.
    """
    parameter_names = parameters.split()
    fields: dict[str, Field[T]] = {key: Field(Any, attrgetter(key)) for key in parameter_names}
    fields["n_features_in_"] = Field(int, lambda model: getattr(model, "n_features_in_", None))
    fields["feature_names_in_"] = _define_optional_field(Array, "feature_names_in_")
    if is_classifier(cls()):
        fields["classes_"] = Field(Array, lambda estimator: estimator.classes_)

    def build(values: FieldValues) -> T:
        estimator = cls(**{key: values[key] for key in parameter_names})
        validate_estimator_params(estimator)
        feature_count, feature_names = values["n_features_in_"], values["feature_names_in_"]
        require(0 < feature_count <= MAX_COLUMNS, "n_features_in_ is out of range")
        estimator.n_features_in_ = feature_count
        if feature_names is not None:
            check_array("feature_names_in_", feature_names, "O", feature_count)
            is_text = all(isinstance(feature_name, str) for feature_name in feature_names)
            require(is_text, "a feature name is not a string")
            estimator.feature_names_in_ = feature_names
        if is_classifier(estimator):
            classes = estimator.classes_ = values["classes_"]
            check_array("classes_", classes, "biufUSMmO", max(classes.size, 2))
        restore(estimator, values)
        return estimator

    return RecordType(name, cls, {**fields, **fitted_fields}, build=build)


def _define_optional_field(hint: Any, attribute: str) -> Field[Any]:
    """Define a field that is None if the estimator lacks `attribute`."""
    return Field(hint | None, lambda estimator: getattr(estimator, attribute, None))


def _check_matrix(name: str, matrix: Any, *shape: int) -> None:
    if sparse.issparse(matrix):
        require(matrix.shape == shape, f"{name} has shape {matrix.shape}, expected {shape}")
    else:
        check_array(name, matrix, "iuf", *shape)


# Kernel SVMs, in LIBSVM's layout and signs


def _get_fitted_kernel(svm: KernelEstimator) -> object:
    """Return None if precomputed. A callable is returned so that `serialize` rejects it."""
    kernel = svm._model.kernel
    if isinstance(kernel, SupportColumns):
        return kernel.callable_kernel.function if kernel.callable_kernel else None
    return kernel


def _get_support_vectors(svm: KernelEstimator) -> object:
    vectors = svm._model.support_vectors
    return vectors if sparse.issparse(vectors) else downcast_losslessly(vectors)


def _restore_kernel_svm(svm: KernelEstimator, values: FieldValues) -> None:
    kernel, vectors = values["fitted_kernel"], values["support_vectors"]
    support, n_support = values["support"], values["n_support"]
    class_count = len(svm.classes_) if is_classifier(svm) else 1
    model_count = max(class_count * (class_count - 1) // 2, 1)
    row_count, feature_count = values["shape_fit_"]
    require(feature_count == svm.n_features_in_ and row_count < 2**31, "shape_fit_ is wrong")
    check_indices("support", support, row_count)
    check_array("n_support", n_support, "i", class_count)
    check_indices("n_support", n_support, support.size + 1)
    require(n_support.sum() == support.size, "n_support does not sum to the support vector count")
    check_array("dual_coef", values["dual_coef"], "f", max(class_count - 1, 1), support.size)
    check_array("intercepts", values["intercepts"], "f", model_count)
    if isinstance(svm, KernelClassifier):
        _restore_kernel_classifier(svm, values, model_count)

    coefficients = values["dual_coef"].astype(float), values["intercepts"].astype(float)
    layout = n_support.astype(np.int64), *coefficients
    if kernel is None:
        require(svm.kernel == "precomputed" and row_count == feature_count, "the kernel is missing")
        empty = np.empty((0, 0))  # The training kernel matrix, which prediction does not need.
        svm._set_model(empty, empty, support.astype(np.int64), *layout)
    else:
        _check_matrix("support_vectors", vectors, support.size, feature_count)
        if sparse.issparse(vectors):
            interface = "sparray" if isinstance(vectors, sparse.sparray) else "spmatrix"
            with config_context(sparse_interface=interface):
                svm._set_model(kernel, vectors, np.arange(support.size), *layout)
        else:  # `_set_model` copies the rows that it selects, which would double the memory.
            svm._set_model(kernel, vectors, np.arange(0), *layout)
            svm.support_vectors_ = np.ascontiguousarray(vectors, np.float64)
            svm._model.support_vectors = svm.support_vectors_
    svm.support_ = support.astype(np.int32)
    svm.shape_fit_ = values["shape_fit_"]
    svm.n_iter_ = values["n_iter_"]
    svm.certificate_ = values["certificate_"]
    svm.fit_status_ = int(not svm.certificate_.converged)


def _restore_kernel_classifier(svc: KernelClassifier, values: FieldValues, pair_count: int) -> None:
    svc.class_weight_ = values["class_weight_"]
    svc._sigmoids = values["sigmoids"]
    svc._is_present = values["has_weight"]
    check_array("class_weight_", svc.class_weight_, "f", len(svc.classes_))
    check_array("n_iter_", values["n_iter_"], "i", pair_count)
    check_array("sigmoids", svc._sigmoids, "f", pair_count if svc._sigmoids.size else 0, 2)
    check_array("has_weight", svc._is_present, "b", len(svc.classes_))
    require(svc._is_present.sum() >= 2, "has_weight leaves fewer than two classes")


_KERNEL_SVM_FIELDS: dict[str, Field[KernelEstimator]] = {
    "certificate_": Field(Certificate, lambda svm: svm.certificate_),
    "shape_fit_": Field(tuple[int, int], lambda svm: svm.shape_fit_),
    "n_iter_": Field(int, lambda svm: svm.n_iter_),
    "fitted_kernel": Field(KernelFunction | None, _get_fitted_kernel),
    "support_vectors": Field(_Matrix, _get_support_vectors),
    "support": Field(Array, lambda svm: svm.support_),
    "n_support": Field(Array, lambda svm: svm._model.n_support),
    "dual_coef": Field(Array, lambda svm: svm._model.dual_coef),
    "intercepts": Field(Array, lambda svm: svm._model.intercepts),
}
_KERNEL_CLASSIFIER_FIELDS: dict[str, Field[KernelClassifier]] = {
    "class_weight_": Field(Array, lambda svc: svc.class_weight_),
    "n_iter_": Field(Array, lambda svc: svc.n_iter_),
    "sigmoids": Field(Array, lambda svc: svc._sigmoids),
    "has_weight": Field(Array, lambda svc: svc._is_present),
}


def _define_kernel_record(name: str, cls: type[KernelEstimator], parameters: str) -> RecordType:
    parameters += " kernel degree gamma coef0 shrinking tol cache_size verbose max_iter max_time"
    parameters += " n_jobs"
    fields: dict[str, Field[Any]] = dict(_KERNEL_SVM_FIELDS)
    if issubclass(cls, KernelClassifier):
        parameters += " probability class_weight decision_function_shape break_ties random_state"
        fields |= _KERNEL_CLASSIFIER_FIELDS
    return _define_estimator_record(name, cls, parameters, fields, _restore_kernel_svm)


# Linear models


def _restore_linear_model(model: LinearEstimator, values: FieldValues) -> None:
    class_count = len(values.get("classes_", ()))
    output_count = class_count if class_count > 2 else 1
    model.coef_ = values["coef_"]
    model.intercept_ = values["intercept_"]
    shape = (output_count, model.n_features_in_) if class_count else (model.n_features_in_,)
    _check_matrix("coef_", model.coef_, *shape)
    intercept_count = output_count if np.ndim(model.intercept_) else 1  # 0.0 if none was fitted.
    check_array("intercept_", np.atleast_1d(model.intercept_), "iuf", intercept_count)
    # A model whose coefficients were assigned by the user lacks the rest.
    for attribute in "n_iter_", "certificate_", "solver_":
        if values.get(attribute) is not None:
            setattr(model, attribute, values[attribute])
    if isinstance(model, LogisticRegression) and model.C == 1:
        model.C = DefaultC(1.0)  # A file does not record whether C was passed.


_LINEAR_MODEL_FIELDS: dict[str, Field[LinearEstimator]] = {
    "n_features_in_": Field(int, lambda model: np.shape(model.coef_)[-1]),
    "coef_": Field(_Matrix, lambda model: model.coef_),
    "intercept_": Field(Array | float, lambda model: model.intercept_),
    "n_iter_": _define_optional_field(Array | int, "n_iter_"),
    "certificate_": _define_optional_field(Certificate, "certificate_"),
}


def _define_linear_record(name: str, cls: type[LinearEstimator], parameters: str) -> RecordType:
    parameters += " C dual tol fit_intercept intercept_scaling random_state max_iter max_time"
    parameters += " n_jobs verbose"
    fields = dict(_LINEAR_MODEL_FIELDS)
    if cls is LogisticRegression:
        fields["solver_"] = _define_optional_field(str, "solver_")
    return _define_estimator_record(name, cls, parameters, fields, _restore_linear_model)


# Networks

# The state from which `partial_fit` resumes. "memory" holds the optimizer's arrays, in Optax's
# order.
_TRAINING_STATE_HINTS = {
    **dict.fromkeys(("unit", "weight", "heaviest"), float),
    "rows": int,
    "moments": list[list[Array | float]],
    "checkpoint": dict,
}
_CHECKPOINT_HINTS = {
    **dict.fromkeys(("memory", "start", "best"), list[Array]),
    **dict.fromkeys(("record", "checks"), Array),
    **dict.fromkeys(("seed", "origin"), int),
    "dtype": Literal["float32", "float64"],
    "layout": list[int],
}


def _restore_network(network: DescentEstimator, values: FieldValues) -> None:
    network.coefs_ = values["coefs_"]
    network.intercepts_ = values["intercepts_"]
    network.history_ = values["history_"]
    network.n_iter_ = values["n_iter_"]
    network.stop_reason_ = values["stop_reason_"]
    require(0 < len(network.coefs_) == len(network.intercepts_), "a layer is incomplete")
    width = network.n_features_in_
    for weights, intercepts in zip(network.coefs_, network.intercepts_, strict=True):
        check_array("intercepts_", intercepts, "f", max(intercepts.size, 1))
        check_array("coefs_", weights, "f", width, intercepts.size)
        width = intercepts.size
    class_count = len(values.get("classes_", ()))
    require(width == (class_count if class_count > 2 else 1), "the last layer has the wrong width")
    if (state := values["progress"]) is not None:
        check_fields("progress", state, _TRAINING_STATE_HINTS)
        check_fields("checkpoint", state["checkpoint"], _CHECKPOINT_HINTS)
        network._progress = state


_NETWORK_FIELDS: dict[str, Field[DescentEstimator]] = {
    "coefs_": Field(list[Array], lambda network: network.coefs_),
    "intercepts_": Field(list[Array], lambda network: network.intercepts_),
    "history_": Field(dict, lambda network: network.history_),
    "n_iter_": Field(int, lambda network: network.n_iter_),
    "stop_reason_": Field(str, lambda network: network.stop_reason_),
    "progress": _define_optional_field(dict, "_progress"),  # None if the user assigned the layers.
}


def _define_network_record(name: str, cls: type[DescentEstimator], parameters: str) -> RecordType:
    parameters += " hidden loss alpha optimizer learning_rate batch_size steps tol max_time"
    parameters += " random_state verbose"
    return _define_estimator_record(name, cls, parameters, _NETWORK_FIELDS, _restore_network)


ESTIMATOR_RECORDS: list[RecordType[Any]] = [
    _define_kernel_record("SVC", SVC, "C"),
    _define_kernel_record("NuSVC", NuSVC, "nu"),
    _define_kernel_record("SVR", SVR, "C epsilon"),
    _define_kernel_record("NuSVR", NuSVR, "C nu"),
    _define_kernel_record("OneClassSVM", OneClassSVM, "nu"),
    _define_linear_record(
        "LogisticRegression",
        LogisticRegression,
        "penalty alpha l1_ratio class_weight solver warm_start",
    ),
    _define_linear_record(
        "LinearSVC", LinearSVC, "penalty loss multi_class class_weight penalize_intercept"
    ),
    _define_linear_record("LinearSVR", LinearSVR, "epsilon loss penalize_intercept"),
    _define_network_record("DescentClassifier", DescentClassifier, "class_weight"),
    _define_network_record("DescentRegressor", DescentRegressor, "epsilon"),
]
