"""Degenerate, ill-conditioned and invalid inputs to the kernel estimators."""

import warnings
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from datasets import (
    CONTAINER_CONVERTERS,
    make_features,
    make_labels,
    make_one_hot,
    make_regression_targets,
    make_targets,
)
from kernel_cases import ESTIMATOR_CLASSES
from oracle import assert_optimal, to_dense
from scipy import sparse
from sklearn import svm
from sklearn.datasets import load_breast_cancer, make_blobs
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, SVR, NuSVC, NuSVR, OneClassSVM


def fit_recording_warnings(model, X, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, y)
    assert all(warning.category is ConvergenceWarning for warning in caught)
    return " ".join(str(warning.message) for warning in caught)


def compute_decisions(model, X):
    return getattr(model, "decision_function", model.predict)(X)


@pytest.mark.parametrize("gamma", ["scale", "auto", 1.0])
def test_two_rows_with_a_huge_shared_value_reach_the_closed_form_optimum(gamma):
    X, y = [[1.0, 100_003.0], [2.0, 100_003.0]], [0, 1]
    model = SVC(kernel="poly", degree=2, gamma=gamma)
    assert not fit_recording_warnings(model, X, y)
    assert model.predict(X).tolist() == y
    # Two rows have a closed-form optimum: alpha = min(C, 2 / their squared feature distance).
    exact_gamma = Fraction({"scale": 1 / (2 * np.var(X)), "auto": 0.5}.get(gamma, gamma))
    rows = np.array([[1, 100_003], [2, 100_003]], dtype=object)
    K = (exact_gamma * (rows @ rows.T)) ** 2
    alpha = min(1, 2 / (K[0, 0] + K[1, 1] - 2 * K[0, 1]))
    np.testing.assert_allclose(model.dual_coef_, [[-float(alpha), float(alpha)]], rtol=model.tol)
    assert model.n_iter_[0] < 1000


def test_nearly_equal_rows_with_opposite_labels_give_a_finite_nu_svc():
    X = np.array([[0.3, 1.1], [0.3, 1.1 + 1e-9], [2, 0.1], [-1, 0.4], [1.5, 2], [-0.7, -1]])
    model = NuSVC(kernel="poly", coef0=10, nu=0.29)
    fit_recording_warnings(model, X, [0, 1, 0, 1, 0, 1])
    assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.parametrize("C", [1, 100])
def test_unscaled_breast_cancer_with_a_linear_kernel(C):
    X, y = load_breast_cancer(return_X_y=True)
    model = SVC(kernel="linear", C=C).fit(X, y)
    assert_optimal(model, X, y)
    assert model.n_iter_[0] < 200_000  # LIBSVM takes millions.


@pytest.mark.parametrize("C", [1e3, 1e4, 1e5])
def test_overlapping_rows_with_small_gamma_and_huge_c(C):
    X = make_features(2500)
    y = make_labels(X, noise=1)
    assert_optimal(SVC(C=C, gamma=0.001).fit(X, y), X, y)


@pytest.mark.parametrize("gamma", ["scale", 1e-8, 0.5])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("estimator_class", [SVC, SVR, OneClassSVM])
def test_raw_timestamps_and_tiny_columns(estimator_class, kernel, gamma):
    X = make_features(800, 3)
    y = make_targets(estimator_class(), X)
    X = X * [1, 1e-6, 3] + [0, 5, 1.7e9]
    X[::2, 2] += 3e7
    model = estimator_class(kernel=kernel, gamma=gamma).fit(X, y)
    assert_optimal(model, X, y)


def test_decision_signs_are_independent_of_row_order():
    X = make_features(200)
    names, order = np.array(["pear", "apple", "fig"]), np.random.default_rng(0).permutation(200)
    y = names[make_labels(X, 3)]
    first, second = SVC(tol=1e-9).fit(X, y), SVC(tol=1e-9).fit(X[order], y[order])
    assert first.classes_.tolist() == ["apple", "fig", "pear"]
    np.testing.assert_allclose(first.decision_function(X), second.decision_function(X), atol=1e-6)
    assert np.mean(first.classes_[first.decision_function(X).argmax(axis=1)] == y) > 0.7


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_integer_sample_weights_equal_repeated_rows(estimator_class, storage):
    X = make_features(120) * np.linspace(0.3, 3, 120)[:, None]
    y, weights = make_targets(estimator_class(), X), np.arange(120) // 10 % 4
    options = {"tol": 1e-10}
    if estimator_class in (SVC, NuSVC):
        options["class_weight"] = "balanced"
    repeated_rows = np.arange(120).repeat(weights)
    weighted = estimator_class(**options).fit(storage(X), y, sample_weight=weights)
    repeated = estimator_class(**options).fit(
        storage(X[repeated_rows]), y if y is None else y[repeated_rows]
    )
    np.testing.assert_allclose(
        compute_decisions(weighted, X), compute_decisions(repeated, X), atol=1e-6
    )
    np.testing.assert_array_equal(to_dense(weighted.support_vectors_), X[weighted.support_])
    assert set(weighted.support_) == set(repeated_rows[repeated.support_])


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
def test_class_weights_equal_repeated_rows(estimator_class):
    X = make_features(100)
    y = make_labels(X)
    repeated_rows = np.arange(100).repeat(1 + y)
    weighted = estimator_class(class_weight={1: 2}, gamma=0.2, tol=1e-10).fit(X, y)
    repeated = estimator_class(gamma=0.2, tol=1e-10).fit(X[repeated_rows], y[repeated_rows])
    np.testing.assert_allclose(
        compute_decisions(weighted, X), compute_decisions(repeated, X), atol=1e-6
    )


@pytest.mark.parametrize("zero_weight_classes", [[0], [2], [1, 3]])
@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
def test_zero_weight_class_keeps_its_column_and_is_never_predicted(
    estimator_class, zero_weight_classes
):
    X = make_features(160)
    y = make_labels(X, 4)
    has_weight = ~np.isin(y, zero_weight_classes)
    model = estimator_class(class_weight="balanced", tol=1e-8).fit(X, y, sample_weight=has_weight)
    expected = estimator_class(class_weight="balanced", tol=1e-8).fit(X[has_weight], y[has_weight])
    assert model.decision_function(X).shape == (160, 4)
    assert not np.isin(model.decision_function(X).argmax(axis=1), zero_weight_classes).any()
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    np.testing.assert_array_equal(model.to_sklearn().predict(X), expected.predict(X))


@pytest.mark.parametrize("nu", [1e-5, 0.01, 0.3])
@pytest.mark.parametrize("row_count", [200, 2000])
def test_one_class_has_at_most_nu_outliers(row_count, nu):
    X = make_features(row_count)
    model = OneClassSVM(nu=nu).fit(X)
    assert_optimal(model, X)
    assert np.mean(model.predict(X) == -1) <= nu <= len(model.support_) / row_count
    assert (model.predict(X + 10) == -1).all()


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize(
    "X", [np.zeros((8, 2)), np.full((8, 2), 3.0), make_features(4).repeat(2, 0)]
)
def test_constant_and_duplicate_rows_give_a_finite_model(X, estimator_class, kernel):
    model = estimator_class(kernel=kernel)
    message = fit_recording_warnings(model, X, np.arange(8) % 2)
    assert np.isfinite(compute_decisions(model, X)).all()
    # With identical classes, NuSVC has no margin to rescale by, so it warns.
    if estimator_class is NuSVC:
        assert "higher nu" in message
    else:
        assert not message


def test_class_with_a_single_row():
    X, y = make_features(30), np.r_[np.zeros(28), 1, 2]
    assert_optimal(SVC(C=100).fit(X, y), X, y)
    with pytest.raises(ValueError, match=r"class 1.0 is so small that nu can be at most 0.06897"):
        NuSVC().fit(X, y)


@pytest.mark.parametrize("nu", [1e-6, 1.0])
@pytest.mark.parametrize("estimator_class", [NuSVC, NuSVR, OneClassSVM])
def test_extreme_nu(estimator_class, nu):
    X = make_features(60)
    y = make_targets(estimator_class(), X, 2)
    assert_optimal(estimator_class(nu=nu).fit(X, y), X, y)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_no_support_vectors(kernel, storage):
    X = storage(make_features(20))
    model = SVR(kernel=kernel, epsilon=5).fit(X, np.linspace(2, 4, 20))
    assert model.dual_coef_.shape == (1, 0)
    np.testing.assert_allclose([model.predict(X), model.to_sklearn().predict(X)], 3)


@pytest.mark.parametrize("row_count", [60, 600])
@pytest.mark.parametrize("convert", CONTAINER_CONVERTERS)
def test_each_container_gives_the_same_model_and_is_not_modified(convert, row_count):
    X = make_one_hot(row_count).round()
    y = make_labels(X)
    converted = convert(X)
    model, expected = (SVC(tol=1e-8).fit(data, y) for data in (converted, X))
    np.testing.assert_allclose(
        model.decision_function(converted), expected.decision_function(X), atol=1e-6
    )
    np.testing.assert_array_equal(expected.predict(converted), model.predict(X))
    np.testing.assert_array_equal(to_dense(converted), X)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_invalid_value_error_names_the_column(estimator_class, value, storage):
    X = make_features(20)
    model = estimator_class().fit(X, y := make_labels(X))
    X[7, 3] = value
    for call in (lambda: model.predict(storage(X)), lambda: model.fit(storage(X), y)):
        with pytest.raises(ValueError, match=r"column 3 \(row 7\)"):
            call()


@pytest.mark.parametrize("row_count", [40, 600])
@pytest.mark.parametrize("gamma", ["scale", 1.0])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear", "poly", "sigmoid"])
def test_value_near_1e100_gives_the_optimum_or_names_its_column(kernel, gamma, row_count):
    X = pd.DataFrame(make_features(row_count, 3), columns=["a", "b", "c"])
    y = make_labels(X.to_numpy())
    X.loc[3, "b"] = 1e100
    try:
        model = SVC(kernel=kernel, gamma=gamma).fit(X, y)
    except ValueError as error:
        assert "1e+100 in column 'b'" in str(error)
    else:
        assert_optimal(model, X, y)


@pytest.mark.parametrize("break_ties", [False, True])
def test_tied_votes_follow_scikit_learn(break_ties):
    X, y = make_blobs(random_state=27)
    grid = np.stack(np.meshgrid(*np.linspace(X.min(0), X.max(0), 150).T), -1).reshape(-1, 2)
    options = {"kernel": "poly", "degree": 1, "gamma": 1, "tol": 1e-9, "break_ties": break_ties}
    model, expected = SVC(**options).fit(X, y), svm.SVC(**options).fit(X, y)
    is_tied = np.ptp(expected.decision_function(grid).round(), axis=1) == 0
    assert is_tied.sum() > 10
    np.testing.assert_array_equal(model.predict(grid)[is_tied], expected.predict(grid)[is_tied])


def test_hard_margin_on_overlapping_classes_warns():
    X = make_features(200, 2)
    with pytest.warns(ConvergenceWarning, match="lower C"):
        model = SVC(kernel="linear", C=np.inf).fit(X, make_labels(X, noise=2))
    assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        (SVC(C=-1), {}, "'C' parameter"),
        (SVC(kernel="gauss"), {}, "'kernel' parameter"),
        (SVC(n_jobs=0), {}, "'n_jobs' parameter"),
        (SVC(max_time=0), {}, "'max_time' parameter"),
        (NuSVR(nu=2), {}, "'nu' parameter"),
        (SVC(class_weight={0: -1}), {}, "class_weight must be"),
        (SVC(kernel="precomputed"), {}, "square matrix. Input is 10x5"),
        (SVC(kernel=lambda A, B: A), {}, r"returned shape \(10, 5\)"),
        (SVC(), {"y": np.ones(10)}, "got 1 class"),
        (SVC(), {"y": np.arange(9) % 2}, r"inconsistent numbers of samples: \[10, 9\]"),
        (SVC(), {"y": make_regression_targets(make_features(10))}, "continuous"),
        (SVC(), {"X": np.arange(10.0)}, "Expected 2D array"),
        (SVC(), {"sample_weight": np.arange(10) % 2}, "belong to the same class"),
        (SVR(), {"sample_weight": -np.ones(10)}, "zero or negative weights"),
        (SVR(), {"y": np.full(10, np.nan)}, "y contains NaN"),
    ],
)
def test_invalid_input_error_names_the_cause(model, overrides, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": make_features(10), "y": np.arange(10) % 2} | overrides)
