"""GridSearchCV against scikit-learn's own search, which fits every candidate independently."""

import pickle

import numpy as np
import pandas as pd
import pytest
from datasets import make_features, make_labels
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn import config_context, model_selection
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import get_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GroupKFold, ShuffleSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from widemargin import (
    SVC,
    SVR,
    GridSearchCV,
    LinearSVC,
    LinearSVR,
    LogisticRegression,
    NuSVC,
    NuSVR,
    OneClassSVM,
)
from widemargin.search import runner

X = make_features(150)
BINARY_LABELS = make_labels(X, 2)
MULTICLASS_LABELS = make_labels(X, 4)
TARGETS = np.sin(X[:, 0]) + X[:, 1] / 2
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(X)).astype(float)
C_GRID = {"C": [10, 0.1, 1]}
TIGHT_TOL = {"tol": 1e-7}


@pytest.fixture
def require_shared_fits(monkeypatch):
    """Fail if a fit falls back to scikit-learn's independent fits."""
    monkeypatch.setattr(
        runner, "fit_and_score", lambda *_, **__: pytest.fail("A fit ran independently.")
    )


def assert_same_search(estimator, grid, X, y, *, fit=None, atol=1e-5, **options):
    options = {"cv": 3} | options
    search, reference = (
        cls(estimator, grid, **options).fit(X, y, **(fit or {}))
        for cls in (GridSearchCV, model_selection.GridSearchCV)
    )
    assert list(search.cv_results_) == list(reference.cv_results_)
    assert {k for k in vars(reference) if k[0] != "_"} == {k for k in vars(search) if k[0] != "_"}
    for key, expected in reference.cv_results_.items():
        if key.startswith(("split", "mean_t", "std_t")):
            np.testing.assert_allclose(search.cv_results_[key], expected, atol=atol, err_msg=key)
    assert search.cv_results_["params"] == reference.cv_results_["params"]
    return search, reference


CASES = {
    "binary": (
        SVC(**TIGHT_TOL),
        C_GRID | {"gamma": [0.05, "scale", "auto"]},
        BINARY_LABELS,
        "roc_auc",
    ),
    "multiclass": (
        SVC(**TIGHT_TOL),
        C_GRID | {"kernel": ["rbf", "linear", "poly"]},
        MULTICLASS_LABELS,
        None,
    ),
    "string labels": (
        SVC(**TIGHT_TOL),
        C_GRID,
        np.array(list("dcba"))[MULTICLASS_LABELS],
        "f1_macro",
    ),
    "balanced": (
        SVC(**TIGHT_TOL),
        C_GRID | {"class_weight": ["balanced", {0: 3}]},
        MULTICLASS_LABELS,
        None,
    ),
    "hard margin": (
        SVC(gamma=3, **TIGHT_TOL),
        {"C": [1e-3, 1e6, np.inf]},
        BINARY_LABELS,
        "roc_auc",
    ),
    "nu": (NuSVC(**TIGHT_TOL), {"nu": [0.3, 0.5], "gamma": [0.1, 1]}, BINARY_LABELS, "roc_auc"),
    "svr": (SVR(**TIGHT_TOL), C_GRID | {"epsilon": [0, 0.2]}, TARGETS, None),
    "nu svr": (NuSVR(gamma=0.2, **TIGHT_TOL), C_GRID, TARGETS, "neg_root_mean_squared_error"),
    "one class": (OneClassSVM(**TIGHT_TOL), {"gamma": [0.1, 1]}, 2 * BINARY_LABELS - 1, "roc_auc"),
    "logistic": (
        LogisticRegression(**TIGHT_TOL),
        C_GRID | {"l1_ratio": [0, 1]},
        BINARY_LABELS,
        "neg_log_loss",
    ),
    "softmax": (
        LogisticRegression(**TIGHT_TOL),
        {"alpha": [1, 0.1, 10]},
        MULTICLASS_LABELS,
        "neg_log_loss",
    ),
    "linear svc": (
        LinearSVC(tol=1e-10),
        C_GRID | {"loss": ["hinge", "squared_hinge"]},
        BINARY_LABELS,
        None,
    ),
    "one vs rest": (LinearSVC(tol=1e-10), C_GRID, MULTICLASS_LABELS, None),
    "linear svr": (LinearSVR(tol=1e-10), C_GRID, TARGETS, "neg_mean_squared_error"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("variant", ["estimator", "weighted", "pipeline"])
def test_results_match_sklearn(case, variant, require_shared_fits):
    estimator, grid, y, scoring = CASES[case]
    fit = {"sample_weight": WEIGHTS} if variant == "weighted" else {}
    if variant == "pipeline":
        estimator = Pipeline([("scale", StandardScaler()), ("pca", PCA(3)), ("last", estimator)])
        grid = {f"last__{name}": values for name, values in grid.items()}
    # Training rows on the margin tie, and rounding orders them, so their AUC is not comparable.
    options = {"scoring": scoring, "return_train_score": scoring != "roc_auc", "refit": False}
    assert_same_search(estimator, grid, X, y, fit=fit, atol=1e-4, **options)


@pytest.mark.parametrize(
    ("n_features", "cache_size", "n_classes"),
    [(5, None, 2), (5, None, 6), (300, None, 3), (300, 1, 3)],
)
def test_results_match_with_recomputed_stored_or_cached_kernel_values(
    n_features, cache_size, n_classes, require_shared_fits
):
    X = make_features(1000) @ np.random.default_rng(0).normal(
        size=(make_features(1).shape[1], n_features)
    )
    estimator = SVC(cache_size=cache_size)
    y = make_labels(make_features(1000), n_classes)
    grid = {"C": [0.3, 3], "gamma": [0.05 / n_features, 0.2 / n_features]}
    search, reference = assert_same_search(estimator, grid, X.astype(np.float32), y, atol=0.004)
    assert search.best_params_ == reference.best_params_


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(2, 4), st.sampled_from([1e-3, 1, 1e3]), st.booleans())
def test_splits_with_repeated_rows_and_missing_classes(seed, n_classes, scale, is_sparse):
    random = np.random.default_rng(seed)
    X, y = make_features(40, seed=seed) * scale, np.append(np.arange(39) % n_classes, 9)
    splits = [(random.integers(0, 40, 35), random.permutation(40)[:15]) for _ in range(3)]
    grid = {"C": 10 ** random.uniform(-1, 3, 3)}
    X = sparse.csr_array(X) if is_sparse else X
    assert_same_search(SVC(**TIGHT_TOL, break_ties=True), grid, X, y, cv=splits)


def test_the_best_candidate_is_refitted_on_all_rows(require_shared_fits):
    frame = pd.DataFrame(X).add_prefix("column ")
    search, reference = assert_same_search(
        SVC(**TIGHT_TOL), C_GRID, frame, pd.Series(MULTICLASS_LABELS).astype(str), verbose=0
    )
    assert (search.best_params_, search.best_index_) == (
        reference.best_params_,
        reference.best_index_,
    )
    assert list(search.feature_names_in_) == list(frame)
    restored = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(
        restored.decision_function(frame), reference.decision_function(frame)
    )


def test_groups_with_multiple_metrics_and_probabilities(require_shared_fits):
    estimator = SVC(probability=True, random_state=0, **TIGHT_TOL)
    groups = np.arange(len(X)) % 7
    options = {
        "scoring": ["accuracy", "neg_log_loss"],
        "refit": "neg_log_loss",
        "cv": GroupKFold(3),
    }
    search, _ = assert_same_search(
        estimator, C_GRID, X, MULTICLASS_LABELS, fit={"groups": groups}, atol=0.02, **options
    )
    assert search.predict_proba(X).shape == (len(X), 4)


def test_metadata_routing_of_sample_weight(require_shared_fits):
    with config_context(enable_metadata_routing=True):
        estimator = SVR(**TIGHT_TOL).set_fit_request(sample_weight=True)
        scorer = get_scorer("r2").set_score_request(sample_weight=False)
        assert_same_search(
            estimator, C_GRID, X, TARGETS, fit={"sample_weight": WEIGHTS}, scoring=scorer
        )


def test_a_precomputed_kernel_is_shared(require_shared_fits):
    assert_same_search(
        SVC(kernel="precomputed", **TIGHT_TOL),
        C_GRID,
        rbf_kernel(X),
        BINARY_LABELS,
        scoring="roc_auc",
    )


@pytest.mark.parametrize("final_step", [SVC(**TIGHT_TOL), LogisticRegression(**TIGHT_TOL)])
def test_custom_scorer_receives_a_fitted_pipeline_and_the_original_rows(
    final_step, require_shared_fits
):
    def scorer(model, rows, y):
        support = getattr(model[-1], "support_", np.zeros(1))
        return {
            "custom": model.decision_function(rows * 2).mean() + rows["x0"].sum(),
            "s": support.sum(),
        }

    frame = pd.DataFrame(X).add_prefix("x")
    pipeline = Pipeline([("a", StandardScaler()), ("b", final_step)])
    grid = {"b__C": [0.1, 1], "a__with_mean": [True, False]}
    assert_same_search(
        pipeline, grid, frame, BINARY_LABELS, scoring=scorer, refit="custom", atol=1e-4
    )


def test_test_rows_do_not_leak_into_training(require_shared_fits):
    noise, y = np.random.default_rng(0).normal(size=(60, 2000)), np.arange(60) % 2
    search = GridSearchCV(make_pipeline(SelectKBest(k=20), SVC()), {"svc__C": [1, 10]}).fit(
        noise, y
    )
    assert search.best_score_ < 0.7  # Selecting features on all rows would score about 1.

    X_outliers = X * np.where(np.arange(len(X)) < 140, 1, 100)[:, None]
    split = [(np.arange(100), np.arange(100, 140))]
    estimator = SVC(class_weight="balanced", **TIGHT_TOL)
    assert_same_search(
        estimator,
        C_GRID,
        X_outliers,
        np.where(np.arange(len(X)) < 140, BINARY_LABELS, 1),
        cv=split,
        scoring="roc_auc",
    )


def test_transformers_are_fitted_once_per_fold():
    sizes = []

    class CountingTransformer(TransformerMixin, BaseEstimator):
        def fit(self, X, y):
            sizes.append(len(X))
            self.is_fitted_ = True
            return self

        def transform(self, X):
            return X

    GridSearchCV(
        make_pipeline(CountingTransformer(), SVC()), {"svc__C": [1, 2], "svc__gamma": [1, 2]}
    ).fit(X, BINARY_LABELS)
    assert sizes == [120] * 5 + [150]


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (DecisionTreeClassifier(random_state=0), {"max_depth": [1, 3]}),
        (SVC(kernel=rbf_kernel, **TIGHT_TOL), C_GRID),
        (SVC(kernel="sigmoid", **TIGHT_TOL), {"C": [0.01, 0.1]}),
        (
            Pipeline([("scale", StandardScaler()), ("last", SVC())]),
            {
                "scale": ["passthrough", PCA(2)],
                "last": [LinearSVC(), DecisionTreeClassifier(max_depth=1)],
            },
        ),
    ],
)
def test_unsupported_candidates_are_fitted_independently(estimator, grid):
    assert_same_search(estimator, grid, X, BINARY_LABELS, cv=ShuffleSplit(2, random_state=0))


@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_failed_fits_are_reported_as_in_sklearn():
    with pytest.warns(FitFailedWarning, match="nu is infeasible"):
        search, _ = assert_same_search(NuSVC(**TIGHT_TOL), {"nu": [0.3, 1.0, -1]}, X, X[:, 0] > 0.3)
    assert search.best_params_ == {"nu": 0.3}
    with pytest.raises(ValueError, match="'C' parameter of SVC"):
        GridSearchCV(SVC(), {"C": [1, -1]}, error_score="raise").fit(X, BINARY_LABELS)
    with pytest.raises(ValueError, match="Invalid parameter 'D'"):
        GridSearchCV(SVC(), {"D": [1]}).fit(X, BINARY_LABELS)
    with pytest.raises(ValueError, match="contains NaN in column 0"):
        GridSearchCV(SVC(), C_GRID).fit(np.where(X > 2, np.nan, X), BINARY_LABELS)


def test_progress_counts_the_fits(capsys):
    GridSearchCV(SVC(), C_GRID, verbose=1).fit(X, BINARY_LABELS)
    assert "15 of 15 fits" in capsys.readouterr().err
