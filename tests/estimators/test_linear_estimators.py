"""The linear estimators' interface: compatibility, weights, inputs and limits."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from datasets import (
    CONTAINER_CONVERTERS,
    make_features,
    make_labels,
    make_one_hot,
    make_targets,
    make_word_counts,
)
from linear_oracle import compute_objective, compute_optimum
from oracle import to_dense
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from widemargin import LinearSVC, LinearSVR, LogisticRegression

MODELS = [LogisticRegression(), LinearSVC(), LinearSVR()]
VARIANTS = [
    *MODELS,
    LogisticRegression(l1_ratio=0.7, C=0.3),
    LinearSVC(loss="hinge", intercept_scaling=3),
    LinearSVC(penalty="l1", fit_intercept=False),
    LinearSVC(multi_class="crammer_singer"),
    LinearSVR(loss="squared_epsilon_insensitive", fit_intercept=False),
]


def compute_scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def clone_with_tight_tol(model, **parameters):
    return clone(model).set_params(tol=1e-12, **parameters)


@parametrize_with_checks(MODELS)
def test_estimator_checks(estimator, check):
    check(
        clone_with_tight_tol(estimator)
        if "weight_equivalence" in check.func.__name__
        else estimator
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("model", VARIANTS, ids=str)
def test_scikit_learn_fits_the_same_model_and_accepts_the_export(model, class_count):
    X = make_features(120) + 0.5
    y, weights = make_targets(model, X, class_count), 1.0 + np.arange(120) % 3
    options = {"class_weight": {0: 2.0}} if hasattr(model, "class_weight") else {}
    if getattr(model, "multi_class", None) == "crammer_singer":
        options = {}  # scikit-learn's solver looks up the wrong rows' weights there.
        weights = None
    actual = clone_with_tight_tol(model, **options).fit(X, y, sample_weight=weights)
    exported = actual.to_sklearn()
    assert type(exported) is getattr(svm, type(model).__name__, linear_model.LogisticRegression)
    assert b"widemargin" not in pickle.dumps(exported)
    np.testing.assert_allclose(
        compute_scores(exported, X), compute_scores(actual, X), atol=1e-12, strict=True
    )
    with warnings.catch_warnings(action="error", category=FutureWarning):
        expected = (
            clone(exported).set_params(tol=1e-9, max_iter=100_000).fit(X, y, sample_weight=weights)
        )
    for name in ("coef_", "intercept_"):
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), atol=1e-3, strict=True
        )
    assert np.shape(actual.n_iter_) == np.shape(expected.n_iter_)
    if hasattr(actual, "predict_proba"):
        np.testing.assert_allclose(actual.predict_proba(X), exported.predict_proba(X), atol=1e-12)
        np.testing.assert_allclose(
            actual.predict_log_proba(X), exported.predict_log_proba(X), atol=1e-9
        )


@pytest.mark.parametrize(
    ("parameters", "equivalent"),
    [
        ({"alpha": 4.0}, {"C": 0.25}),
        ({"alpha": 0.0}, {"C": np.inf}),
        ({"penalty": None, "C": 3}, {"C": np.inf}),
        ({"penalty": "l1", "solver": "liblinear"}, {"l1_ratio": 1}),
        ({"penalty": "l2", "l1_ratio": None, "dual": True}, {}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3, "solver": "saga"}, {"l1_ratio": 0.3}),
        (linear_model.LogisticRegression().get_params(), {}),
    ],
)
def test_equivalent_penalty_parameters_give_the_same_model(parameters, equivalent):
    X = make_features(80)
    first, second = (
        LogisticRegression(**p).fit(X, make_labels(X, noise=2)) for p in (parameters, equivalent)
    )
    np.testing.assert_array_equal(first.coef_, second.coef_)
    assert first.solver_ == first.certificate_.method != parameters.get("solver")


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("class_count", [2, 3])
def test_a_warm_start_resumes_from_the_previous_fit(class_count, l1_ratio):
    X = make_one_hot(2000) + np.arange(34) * (np.arange(34) < 2)
    y, model = make_labels(X, class_count), LogisticRegression(warm_start=True, l1_ratio=l1_ratio)
    cold = model.fit(X, y).n_iter_[0], model.certificate_.objective
    assert model.fit(X, y).n_iter_[0] <= 1 < cold[0]
    assert model.certificate_.objective == pytest.approx(cold[1], rel=1e-4)
    with pytest.raises(ValueError, match="warm_start needs the same classes and columns"):
        model.fit(X[:, 1:], y)


@pytest.mark.parametrize("model", VARIANTS, ids=str)
def test_integer_weights_equal_repeated_rows(model):
    X = make_features(90)
    y, weights = make_targets(model, X), np.arange(90) // 7 % 4
    model = clone_with_tight_tol(
        model, **{"class_weight": "balanced"} if hasattr(model, "class_weight") else {}
    )
    copies = np.arange(90).repeat(weights)
    weighted, repeated = clone(model).fit(X, y, weights), model.fit(X[copies], y[copies])
    np.testing.assert_allclose(compute_scores(weighted, X), compute_scores(repeated, X), atol=1e-5)


@pytest.mark.parametrize("absent", [[0], [1, 3]])
@pytest.mark.parametrize("model", [m for m in VARIANTS if hasattr(m, "class_weight")], ids=str)
def test_a_class_without_weight_keeps_its_column_and_is_never_predicted(model, absent):
    X = make_features(160)
    y = make_labels(X, 4)
    is_present = ~np.isin(y, absent)
    weighted, subset = (
        clone_with_tight_tol(model).fit(X, y, is_present),
        clone_with_tight_tol(model).fit(X[is_present], y[is_present]),
    )
    np.testing.assert_array_equal(weighted.predict(100 * X), subset.predict(100 * X))
    assert weighted.decision_function(X).shape == (160, 4)
    if hasattr(model, "predict_proba"):
        present = np.delete(weighted.predict_proba(X), absent, axis=1)
        np.testing.assert_allclose(present, subset.predict_proba(X), atol=1e-8)


@pytest.mark.parametrize("convert", CONTAINER_CONVERTERS)
def test_any_storage_gives_the_same_model_and_is_not_modified(convert):
    X = make_one_hot(600).round()
    y, given = make_labels(X, 3), convert(X)
    model, clean = (clone_with_tight_tol(LogisticRegression()).fit(data, y) for data in (given, X))
    np.testing.assert_allclose(model.predict_proba(given), clean.predict_proba(X), atol=1e-6)
    np.testing.assert_array_equal(to_dense(given), X)


@pytest.mark.parametrize("model", VARIANTS, ids=str)
def test_a_million_sparse_columns_stay_sparse(model):
    X = sparse.hstack([make_word_counts(300), sparse.csr_matrix((300, 10**6))], format="csr")
    y = make_targets(model, X, 2)
    wide, narrow = (clone(model).fit(data, y) for data in (X, make_word_counts(300)))
    assert wide.certificate_.objective == pytest.approx(narrow.certificate_.objective, rel=2e-4)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("model", VARIANTS, ids=str)
def test_wide_uninformative_features(model, class_count):
    for X in np.zeros((6, 1100)), np.full((6, 1100), 3.0), make_features(6, 1100) / 1e9:
        fitted = clone(model).fit(X, np.arange(6) % class_count)
        assert np.ptp(compute_scores(fitted, X), axis=0).max() < 1e-6


@pytest.mark.parametrize(
    "X", [np.zeros((8, 2)), np.full((8, 2), 3.0), make_features(4).repeat(2, 0)]
)
@pytest.mark.parametrize("model", VARIANTS, ids=str)
def test_constant_and_duplicate_rows(model, X):
    y = np.arange(8) % 2
    assert np.isfinite(compute_scores(clone(model).fit(X, y), X)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e100])
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_an_invalid_value_is_reported_with_its_column(model, value):
    X = make_features(20)
    y, X[7, 3] = make_labels(X), value
    with pytest.raises(ValueError, match=r"column 3 \(row 7\)"):
        clone(model).fit(X, y)


@pytest.mark.parametrize("convert", [np.float32, np.asfortranarray, sparse.csr_matrix])
@pytest.mark.parametrize("class_count", [2, 3])
def test_many_rows_are_scored_and_checked_in_one_pass(class_count, convert):
    X = make_features(9001, 19).astype(np.float32).astype(float)
    model = LogisticRegression().fit(X[:200], make_labels(X[:200], class_count))
    model.coef_[:, 18] = 0
    np.testing.assert_allclose(model.predict_proba(convert(X)), model.to_sklearn().predict_proba(X))
    X[9000, 18] = np.nan
    with pytest.raises(ValueError, match=r"NaN in column 18 \(row 9000\)"):
        model.predict(convert(X))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression(C=2, alpha=2), "either 'alpha' or the deprecated 'C'"),
        (LogisticRegression(C=1.0, alpha=2), "either 'alpha' or the deprecated 'C'"),
        (LogisticRegression(alpha=2).set_params(C=1), "either 'alpha' or the deprecated 'C'"),
        (LogisticRegression(solver="magic"), "'solver' parameter"),
        (LogisticRegression(penalty="elasticnet", l1_ratio=None), "l1_ratio must be specified"),
        (LinearSVC(penalty="l1", loss="hinge"), "penalty='l1' and loss='hinge'"),
    ],
)
def test_invalid_parameters_are_rejected_with_the_cause(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(make_features(10), np.arange(10) % 2)


@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"max_time": 1e-9}])
@pytest.mark.parametrize("model", VARIANTS[:-1], ids=str)  # The last is solved in one step.
def test_an_unfinished_fit_warns_and_its_gap_is_still_a_bound(model, limit):
    X = make_features(150)
    y, weights = make_targets(model, X), np.ones(150)
    with pytest.warns(ConvergenceWarning, match=f"relative duality gap.*{next(iter(limit))}"):
        model = clone_with_tight_tol(model, **limit).fit(X, y)
    certificate = model.certificate_
    assert certificate.reason in limit
    assert certificate.objective == pytest.approx(compute_objective(model, X, y, weights))
    assert (
        0 < certificate.objective - compute_optimum(model, X, y, weights) <= certificate.duality_gap
    )


@pytest.mark.parametrize(
    "X", [make_one_hot(20_000), make_word_counts(3000)], ids=["narrow", "wide"]
)
@pytest.mark.parametrize("model", MODELS[:2], ids=str)
def test_fits_are_identical_for_any_thread_count(model, X):
    def fit(n_jobs):
        return clone(model).set_params(n_jobs=n_jobs).fit(X, make_labels(X, 3)).coef_.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fit, [1, 2, None])) == [fit(None)] * 3


def test_verbose_shows_the_gap(capsys):
    X = make_features(100)
    LogisticRegression(verbose=1).fit(X, make_labels(X))
    assert "steps  gap" in capsys.readouterr().err
