"""The kernel estimators are drop-in replacements for scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
from datasets import FEATURE_GENERATORS, make_features, make_labels, make_targets
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import compute_kernel_matrix, evaluate_model, to_dense
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from widemargin import SVC, SVR, NuSVC, NuSVR, OneClassSVM

ESTIMATOR_CLASSES = [SVC, NuSVC, SVR, NuSVR, OneClassSVM]
# Weights count as copies of rows, and this check's class weights make the default nu infeasible.
INFEASIBLE_FOR_NU = {"check_class_weight_classifiers": "nu=0.5 is infeasible at these weights"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [estimator_class() for estimator_class in ESTIMATOR_CLASSES],
    expected_failed_checks=lambda model: INFEASIBLE_FOR_NU if isinstance(model, NuSVC) else {},
)
def test_estimator_checks(estimator, check):
    if "weight_equivalence" in check.func.__name__:
        estimator = clone(estimator).set_params(tol=1e-11)
        if isinstance(estimator, NuSVC):
            estimator.set_params(nu=0.3)  # The check's classes are too imbalanced for 0.5.
    check(estimator)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_parameters_and_defaults(estimator_class):
    actual, expected = (
        estimator_class().get_params(),
        getattr(svm, estimator_class.__name__)().get_params(),
    )
    assert set(actual) - set(expected) <= {"device", "max_time", "n_jobs", "probability"}
    assert {key for key in expected if actual[key] != expected[key]} <= {
        "cache_size",
        "probability",
    }


def compute_outputs(model, X):
    methods = ("predict", "decision_function", "score_samples")
    return {name: getattr(model, name)(X) for name in methods if hasattr(model, name)}


def assert_same_outputs(model, reference, X, atol):
    for name, expected in compute_outputs(reference, X).items():
        actual = getattr(model, name)(X)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, atol=atol, rtol=0)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize(
    ("estimator_class", "n_classes"),
    [(cls, 2) for cls in ESTIMATOR_CLASSES] + [(SVC, 4), (NuSVC, 3)],
)
def test_fitted_attributes_match_libsvm(estimator_class, n_classes, kernel, storage):
    X, X_test = make_features(120, 8) + 1, storage(make_features(50, 8, seed=5) + 1)
    y = make_targets(estimator_class(), X, n_classes)
    X = storage(X)
    options = {"kernel": kernel, "tol": 1e-9, "coef0": 1.0}
    if estimator_class is NuSVC:
        options["nu"] = 0.57  # If nu * n / 2 is an integer, LIBSVM keeps tiny coefficients.
    actual, expected = (
        cls(**options).fit(X, y)
        for cls in (estimator_class, getattr(svm, estimator_class.__name__))
    )
    exact_names = ["support_", "support_vectors_", "n_support_", "shape_fit_", "fit_status_"]
    approximate_names = [
        "dual_coef_",
        "intercept_",
        "coef_",
        "offset_",
        "classes_",
        "class_weight_",
    ]
    for name in exact_names + approximate_names:
        assert hasattr(actual, name) == hasattr(expected, name)
        if hasattr(expected, name):
            a, b = getattr(actual, name), getattr(expected, name)
            assert type(a) is type(b) and getattr(a, "dtype", 0) == getattr(b, "dtype", 0), name
            # LIBSVM keeps its kernel in float32.
            atol = 2e-3 * np.abs(to_dense(b)).max() if name in approximate_names else 0
            np.testing.assert_allclose(
                to_dense(a), to_dense(b), atol=atol, strict=True, err_msg=name
            )
    assert np.shape(actual.n_iter_) == np.shape(expected.n_iter_)
    assert_same_outputs(actual, expected, X_test, atol=2e-3)


@settings(max_examples=60)
@given(
    estimator_class=st.sampled_from(
        [SVC, SVR, NuSVR, OneClassSVM]
    ),  # NuSVC's objective has no fixed scale.
    kernel=st.sampled_from(["rbf", "linear", "poly"]),
    n_rows=st.sampled_from([12, 60, 450]),
    n_columns=st.sampled_from([1, 3, 40]),
    log_C=st.integers(-2, 1),
    is_rounded=st.booleans(),
    is_weighted=st.booleans(),
    seed=st.integers(0, 999),
)
def test_objective_is_no_worse_than_libsvm(
    estimator_class, kernel, n_rows, n_columns, log_C, is_rounded, is_weighted, seed
):
    X = make_features(n_rows, n_columns, seed) + 0.5
    X = X.round() if is_rounded else X
    options = {"kernel": kernel, "gamma": 0.5 / n_columns, "tol": 1e-6, "degree": 2}
    for name, value in {"nu": 0.7, "C": 10.0**log_C}.items():
        if name in estimator_class().get_params():
            options[name] = value
    y = make_targets(estimator_class(), X, 2, seed)
    weights = np.random.default_rng(seed).integers(1, 4, n_rows) if is_weighted else None
    classes = estimator_class, getattr(svm, estimator_class.__name__)
    actual, expected = (
        evaluate_model(cls(**options).fit(X, y, weights), X, y, weights) for cls in classes
    )
    assert actual.violation <= 2e-6
    assert actual.objective <= expected.objective + 1e-6 * (1 + abs(expected.objective))
    assert actual.objective == pytest.approx(expected.objective, rel=1e-3, abs=1e-3)


def compute_cubic_kernel(A, B):
    return compute_kernel_matrix("poly", A, B, 0.2, coef0=1)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    "kernel", ["rbf", "linear", "sigmoid", "laplacian", "precomputed", compute_cubic_kernel]
)
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_to_sklearn_and_pickle_predict_the_same(estimator_class, kernel, storage):
    X, X_test = make_features(90) + 1, make_features(40, seed=3) + 1
    y = make_targets(estimator_class(), X)
    if kernel == "precomputed":
        X, X_test = compute_cubic_kernel(X, X), compute_cubic_kernel(X_test, X)
    else:
        X, X_test = storage(X), storage(X_test)
    model = estimator_class(kernel=kernel, gamma=0.05).fit(X, y, sample_weight=np.arange(90) % 3)
    converted = model.to_sklearn()
    assert type(converted) is getattr(svm, estimator_class.__name__)
    assert b"widemargin" not in pickle.dumps(converted)
    np.testing.assert_array_equal(converted.support_, model.support_)
    assert_same_outputs(model, converted, X_test, atol=1e-9)
    assert_same_outputs(model, pickle.loads(pickle.dumps(model)), X_test, atol=0)


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("shape", FEATURE_GENERATORS)
def test_large_predictions_match_float64(shape, n_classes):
    X, X_test = FEATURE_GENERATORS[shape](1500), FEATURE_GENERATORS[shape](3000, seed=1)
    model = SVC(C=30, decision_function_shape="ovo").fit(X, make_labels(X, n_classes))
    X_sample = X_test[::30]
    assert_same_outputs(model, model.to_sklearn(), X_sample, atol=1e-9)
    assert_same_outputs(model, model.to_sklearn(), X_sample[:1], atol=1e-9)
    decisions = model.decision_function(X_test)
    np.testing.assert_allclose(decisions[::30], model.decision_function(X_sample), atol=1e-9)
    if n_classes == 2:
        expected = decisions > 0
    else:
        winners = np.where(decisions > 0, *np.triu_indices(n_classes, 1))
        expected = [np.bincount(row).argmax() for row in winners]
    np.testing.assert_array_equal(model.predict(X_test), expected)


def test_rows_within_float32_rounding_of_the_boundary_get_their_float64_label():
    X = make_features(3000, 2)
    model = SVC(C=100).fit(X, make_labels(X))
    low, high = X[model.decision_function(X) < 0][:1000], X[model.decision_function(X) > 0][:1000]
    for _ in range(28):
        middle = (low + high) / 2
        is_high = model.decision_function(middle)[:, None] > 0
        low, high = np.where(is_high, low, middle), np.where(is_high, middle, high)
    np.testing.assert_array_equal(model.predict(np.vstack([low, high])), np.repeat([0, 1], 1000))


def test_pipelines_and_data_frames():
    X = pd.DataFrame(make_features(100), columns=list("abcde"))
    y = np.array(["no", "yes"])[make_labels(X.to_numpy())]
    actual, expected = (make_pipeline(StandardScaler(), cls(tol=1e-6)) for cls in (SVC, svm.SVC))
    np.testing.assert_array_equal(cross_val_score(actual, X, y), cross_val_score(expected, X, y))
    model = SVC().fit(X, y)
    assert list(model.to_sklearn().feature_names_in_) == list("abcde")
    with pytest.raises(ValueError, match="feature names"):
        model.predict(X[list("edcba")])


def test_callable_kernel_accepts_arbitrary_objects():
    def count_common_letters(A, B):
        return np.array([[len(set(a) & set(b)) for b in B] for a in A])

    model = SVC(kernel=count_common_letters).fit(
        ["aa", "ab", "ba", "zz", "zy", "yz"], [0, 0, 0, 1, 1, 1]
    )
    assert model.predict(["abba", "zyz"]).tolist() == [0, 1]


def test_margin_is_the_distance_between_separable_classes():
    model = SVC(kernel="linear", C=np.inf, tol=1e-9).fit([[0, 0], [-1, 0], [3, 4]], [0, 0, 1])
    assert model.margin_ == pytest.approx(5)
    assert not hasattr(SVC().fit([[0], [1]], [0, 1]), "margin_")
