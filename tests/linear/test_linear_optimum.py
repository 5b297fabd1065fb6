"""Every loss, penalty and method reaches the optimum that a general conic solver finds."""

import tracemalloc

import judge
import numpy as np
import oracle
import pytest
from datasets import (
    make_features,
    make_labels,
    make_one_hot,
    make_regression_targets,
    make_targets,
    make_word_counts,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_cases import CASES, CRAMMER_SINGER, MODELS
from linear_oracle import assert_optimal
from scipy import linalg, sparse, special
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from widemargin import SVC, SVR, LinearSVC, LinearSVR, LogisticRegression, NuSVC, NuSVR, OneClassSVM
from widemargin.backends.cpu.design import create_design
from widemargin.backends.design import Curvature
from widemargin.linear.hessian import IncrementalGram
from widemargin.linear.losses import Softmax

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def make_unscaled(row_count):
    """Return standardized features, and a copy with extreme scales and offsets."""
    X = make_features(row_count, 6)
    return X, X * [1, 1e4, 1e-3, 1, 30, 1e6] + [0, 0, 0, 1e4, 100, 1.7e9]


@pytest.mark.parametrize("shape", ["narrow", "one_hot", "words", "few_rows", "unscaled"])
@pytest.mark.parametrize(("model", "class_count"), CASES, ids=str)
def test_every_loss_and_penalty(model, class_count, shape):
    factories = {
        "narrow": lambda: make_features(200),
        "one_hot": lambda: make_one_hot(500),
        "words": lambda: 4 * make_word_counts(60)[:, :400],
        "few_rows": lambda: make_features(25, 90) + 2,
    }
    clean, X = make_unscaled(200) if shape == "unscaled" else (factories[shape](),) * 2
    y, weights = make_targets(model, clean, class_count), np.arange(X.shape[0]) % 4 * 1.0
    assert_optimal(clone(model).fit(X, y, sample_weight=weights), X, y, weights)


@settings(max_examples=70)
@given(
    case=st.sampled_from(CASES),
    row_count=st.sampled_from([6, 30, 120]),
    column_count=st.integers(1, 12),
    log_C=st.integers(-3, 3),
    is_rounded=st.booleans(),
    is_sparse=st.booleans(),
    seed=st.integers(0, 999),
)
def test_random_problems(case, row_count, column_count, log_C, is_rounded, is_sparse, seed):
    model, X = (
        clone(case[0]).set_params(C=10.0**log_C),
        make_features(row_count, column_count, seed),
    )
    y = make_targets(model, X, case[1], seed)
    log_scales = np.random.default_rng(seed).integers(-2, 4, column_count)
    X = (X.round() if is_rounded else X) * 10.0**log_scales
    assert_optimal(model.fit(sparse.csr_matrix(X) if is_sparse else X, y), X, y)


@settings(max_examples=24)
@given(
    case=st.sampled_from(CASES),
    row_count=st.sampled_from([6, 21]),
    log_C=st.integers(-2, 2),
    convert=st.sampled_from([np.float64, np.float32, np.asfortranarray, sparse.csr_matrix]),
    is_correlated=st.booleans(),
    seed=st.integers(0, 999),
)
def test_random_wide_problems(case, row_count, log_C, convert, is_correlated, seed):
    model, X = (
        clone(case[0]).set_params(C=10.0**log_C),
        make_features(row_count, 301 + seed % 9, seed),
    )
    X = (X.cumsum(axis=1) + 20 if is_correlated else X).round(1).astype(np.float32).astype(float)
    X[0] = X[1]
    weights = np.where(np.arange(row_count) == 9, 0.0, 1.0)
    y = make_targets(model, X, case[1], seed)
    assert_optimal(model.fit(convert(X), y, weights), X, y, weights)


@pytest.mark.parametrize(
    ("X", "class_count", "method"),
    [
        (make_features(700, 110).cumsum(axis=1), 10, "newton-cg-blocks"),
        (make_features(6000, 12).cumsum(axis=1), 12, "newton-cg-cholesky"),
        (make_features(9000, 300), 2, "newton-cg"),
        (make_word_counts(3000), 4, "newton-cg"),
        (
            sparse.csr_matrix(make_features(100, 290).cumsum(1).cumsum(1) / 290),
            2,
            "newton-cg-woodbury",
        ),
        (make_features(100, 1500), 2, "dual-cd"),
        (make_features(100, 1500).cumsum(axis=1), 2, "newton-cholesky-rows"),
        (make_features(60, 400), 3, "newton-cholesky-rows"),
    ],
    ids=["blocks", "sampled", "binary", "diagonal", "woodbury", "dual", "rows", "softmax rows"],
)
def test_large_problems_match_scikit_learn_at_a_tight_tolerance(X, class_count, method):
    """The method follows from operation counts, which float32 rounding changes by a few.

    So each input must be far from the count at which the solver would choose another method.
    """
    y = make_labels(X, class_count)
    model = LogisticRegression().fit(X, y)
    solver = "newton-cholesky" if X.shape[1] < 200 else "newton-cg"
    reference = linear_model.LogisticRegression(solver=solver, tol=1e-9, max_iter=999)
    with threadpool_limits(1):  # Spinning BLAS threads are very slow beside other test processes.
        optimum, objective = (
            judge.compute_logistic_objective(m, X, y) for m in (reference.fit(X, y), model)
        )
    assert model.solver_.startswith(method)
    assert model.certificate_.objective == pytest.approx(objective, rel=1e-10)
    assert (
        -1e-6 * optimum
        <= objective - optimum
        <= model.certificate_.duality_gap + 1e-10
        <= 1e-4 * optimum
    )


@pytest.mark.parametrize("model", MODELS + CRAMMER_SINGER, ids=str)
def test_a_tight_tolerance_is_met(model):
    X = make_one_hot(300)
    y = make_targets(model, X)
    assert_optimal(clone(model).set_params(tol=1e-10).fit(X, y), X, y)


@pytest.mark.parametrize("class_count", [2, 3])
def test_the_gap_is_marked_as_an_estimate_without_a_penalty(class_count):
    X = np.hstack([make_one_hot(400), np.zeros((400, 1))])  # Collinear, and with an empty column.
    y = make_labels(X, class_count, noise=2)
    model = LogisticRegression(C=np.inf).fit(X, y)
    assert_optimal(model, X, y)
    assert model.certificate_.gap_is_estimate
    assert not LogisticRegression().fit(X, y).certificate_.gap_is_estimate


@pytest.mark.parametrize("class_count", [2, 3])
def test_separable_data_without_a_penalty_warns(class_count):
    X = make_features(90, 2)
    y = X[:, 0].argsort().argsort() * class_count // 90
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = LogisticRegression(penalty=None).fit(X, y)
    assert (model.certificate_.reason, model.score(X, y)) == ("separable", 1)


def test_one_scaled_and_one_shifted_column():
    X = make_features(100, 60)
    y = make_labels(X)
    X[:, 0] *= 10_000
    X[:, 1] += 10_000
    assert_optimal(LogisticRegression().fit(X, y), X, y)


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
@pytest.mark.parametrize("model", MODELS[:9], ids=str)
def test_unscaled_tables(model, load):
    X, y = load(return_X_y=True)
    assert_optimal(clone(model).fit(X, y), X, y)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
def test_the_linear_kernel_is_not_slowed_by_column_scales(estimator_class, storage):
    X = make_one_hot(1500)
    model = estimator_class(kernel="linear", **{"nu": 0.7} if estimator_class is NuSVC else {})
    y = make_targets(model, X)
    X[:, :2] = X[:, :2] * [2000, 30] + [5000, 100]
    oracle.assert_optimal(model.fit(storage(X), y), X, y)
    assert np.max(model.n_iter_) < 2000


def test_a_nearly_hard_margin_takes_few_steps():
    X = make_features(2000, 70) * np.geomspace(1, 1000, 70)
    y = make_labels(X / X.std(axis=0), noise=0)
    model = SVC(kernel="linear", C=100).fit(X, y)
    oracle.assert_optimal(model, X, y)
    assert model.n_iter_ < 150


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_an_unpenalized_intercept_gives_the_textbook_svm(task):
    X = make_features(150) + 3
    if task == "classification":
        y, models = make_labels(X), (LinearSVC(loss="hinge"), SVC(kernel="linear"))
    else:
        y, models = make_regression_targets(X) + 10, (LinearSVR(epsilon=0.1), SVR(kernel="linear"))
    primal = models[0].set_params(penalize_intercept=False, tol=1e-10).fit(X, y)
    dual = models[1].set_params(tol=1e-8).fit(X, y)
    assert primal.certificate_.objective == pytest.approx(-dual.certificate_.objective)
    assert primal.margin_ == pytest.approx(dual.margin_, rel=1e-4)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
def test_incremental_gram_is_within_ten_percent_in_every_direction(storage):
    rng = np.random.default_rng(0)
    X = make_features(6000, 30)
    X[:3, 0] *= 1e9  # When these rows become inactive, subtracting them would cancel every digit.
    gram = IncrementalGram(
        create_design(storage(X), has_intercept=False, centered=False, n_threads=1)
    )
    scale = np.ones(len(X))
    for start in range(0, 80, 10):
        scale = 3 * scale * rng.lognormal(0, 0.05, len(X))
        rows = np.arange(start, len(X))
        exact = X[rows].T * scale[rows] @ X[rows]
        ratios = linalg.eigvalsh(
            gram.compute(Curvature(rows, scale[rows], None), np.ones(30)), exact
        )
        assert 0.9 <= ratios.min() <= ratios.max() <= 1.1


def make_clusters(row_count, column_count, class_count):
    y = np.arange(row_count) % class_count
    return make_features(class_count, column_count, 1)[y] + 3 * make_features(
        row_count, column_count
    ), y


@pytest.mark.parametrize(
    "parameters", [{}, {"fit_intercept": False}, {"tol": 1e-12}, {"class_weight": {0: 30}}], ids=str
)
def test_softmax_with_many_classes_is_solved_in_float32_and_certified_in_float64(parameters):
    X, y = make_clusters(600, 70, 30)
    model = LogisticRegression(C=0.01, **parameters).fit(X, y)
    certificate, weights = model.certificate_, np.where(y, 1, 30 if model.class_weight else 1)
    assert (certificate.converged, certificate.method) == (True, "lbfgs")

    def compute_objective(fitted):
        losses = -fitted.predict_log_proba(X)[np.arange(len(y)), y]
        return 0.01 * weights @ losses + (fitted.coef_**2).sum() / 2

    reference = linear_model.LogisticRegression(alpha=100, solver="newton-cg", **parameters)
    with threadpool_limits(1):
        optimum = compute_objective(reference.set_params(tol=1e-10).fit(X, y))
    assert certificate.objective == pytest.approx(compute_objective(model), rel=1e-12)
    assert certificate.objective - certificate.duality_gap <= optimum * (1 + 1e-14)
    assert certificate.duality_gap <= model.tol * optimum


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_softmax_with_many_classes_tolerates_the_range_of_float32(scale):
    X, y = make_clusters(600, 70, 30)
    expected = LogisticRegression(C=0.01).fit(X, y).certificate_.objective / scale**2
    model = LogisticRegression(C=0.01 / scale**2).fit(X * scale, y)
    assert model.certificate_.converged
    assert model.certificate_.objective == pytest.approx(expected, rel=2e-4, abs=0)


def test_softmax_with_many_classes_holds_no_array_of_rows_times_classes(monkeypatch):
    monkeypatch.setattr("widemargin.backends.cpu.design._SCORE_BLOCK_VALUES", 2**14)
    X, y = make_clusters(12_000, 20, 100)
    model = LogisticRegression(C=0.001, n_jobs=1).fit(X[:400], y[:400])
    tracemalloc.start()
    try:
        model.fit(X, y)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * 12_000 * 100


def test_both_evaluations_of_softmax_agree():
    scores = make_features(50, 7) * np.geomspace(1e-3, 1e2, 50)[:, None]
    loss = Softmax(7, np.arange(50) % 7, np.arange(50) % 3 * 1.0)
    value, residuals = loss.evaluate_in_place(scores.copy())
    np.testing.assert_allclose(
        residuals, loss.compute_derivatives(scores).residuals, rtol=1e-12, atol=1e-100
    )
    log_probabilities = special.log_softmax(scores, axis=1)[np.arange(50), loss.labels]
    assert value == pytest.approx(-loss.costs @ log_probabilities, rel=1e-13)


def test_imbalanced_classes_need_few_lbfgs_steps():
    rng = np.random.default_rng(0)
    frequencies = np.arange(1.0, 41) ** -2
    y = np.r_[np.arange(40), rng.choice(40, 3000, p=frequencies / frequencies.sum())]
    X = (make_features(40, 64, 1)[y] / 2 + make_features(len(y), 64)) / np.sqrt(np.arange(1, 65))
    model = LogisticRegression().fit(X, y)
    assert (model.certificate_.converged, model.solver_) == (True, "lbfgs")
    assert model.n_iter_[0] <= 35


@pytest.mark.parametrize(("C", "max_step_count"), [(0.1, 25), (1, 20)])
def test_unscaled_images_with_many_classes_use_newton(C, max_step_count):
    """L-BFGS converges slowly here. It is abandoned at C=0.1, and not tried at C=1."""
    images, digits = load_digits(return_X_y=True)
    X = np.hstack([images, images[::-1]]) + make_features(len(images), 128)
    model = LogisticRegression(C=C).fit(X, 3 * digits + digits[::-1] % 3)
    assert model.certificate_.converged
    assert model.solver_.startswith("newton")
    assert model.n_iter_[0] <= max_step_count
