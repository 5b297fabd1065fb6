"""Tests of `tune`."""

import numpy as np
import pytest
from datasets import make_features, make_labels
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import make_circles
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widemargin
from widemargin import SVC, SVR, LinearSVC, LinearSVR, LogisticRegression, NuSVC, NuSVR, tune
from widemargin.search import tuning

X = make_features(200)
TARGETS = np.sin(2 * X[:, 0]) + X[:, 1] / 2


def make_rings(n_rows, seed=0):
    points, y = make_circles(n_rows, noise=0.05, factor=0.7, random_state=seed)
    return points, y ^ (np.sin(5 * points[:, 0]) > 0)


def test_tune_scores_as_well_as_a_full_grid():
    (X, y), test_data = make_rings(500), make_rings(3000, seed=1)
    values = {"C": np.logspace(-1, 3, 7), "gamma": np.logspace(-2, 2, 7)}
    grid = widemargin.GridSearchCV(SVC(), values).fit(X, y)
    assert (
        tune(SVC(), X, y).score(*test_data)
        > grid.score(*test_data) - 0.01
        > SVC().fit(X, y).score(*test_data)
    )


@pytest.mark.parametrize("model", [SVR(), SVR(kernel="laplacian"), NuSVR(), LinearSVR()])
def test_score_is_invariant_to_the_units_of_the_data(model):
    model = model.set_params(penalize_intercept=False) if isinstance(model, LinearSVR) else model
    original, rescaled = tune(model, X, TARGETS), tune(model, X * 1024 + 5e4, TARGETS * 64)
    assert rescaled.best_score_ == pytest.approx(original.best_score_, abs=0.005)
    assert original.best_score_ > cross_val_score(model, X, TARGETS).mean() - 0.02


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (SVC(kernel="poly", coef0=1), {"C", "gamma"}),
        (SVC(kernel="linear"), {"C"}),
        (SVC(kernel=rbf_kernel), {"C"}),
        (NuSVC(), {"nu", "gamma"}),
        (LinearSVC(), {"C"}),
        (LogisticRegression(alpha=2), {"alpha"}),
        (make_pipeline(StandardScaler(), SVC()), {"svc__C", "svc__gamma"}),
    ],
)
def test_best_score_matches_best_parameters(model, names):
    y, splits = make_labels(X, 2), [(np.arange(100), np.arange(100, 200))]
    search = tune(model, X, y, cv=splits, scoring="roc_auc")
    assert search.best_params_.keys() == names
    expected = cross_val_score(search.best_estimator_, X, y, cv=splits, scoring="roc_auc")
    assert search.best_score_ == pytest.approx(expected[0], abs=0.003)
    assert search.best_score_ == pytest.approx(np.nanmax(search.cv_results_["mean_test_score"]))


def test_large_data_is_sampled_by_class_and_refitted_on_all_rows(monkeypatch):
    monkeypatch.setattr(tuning, "_INITIAL_SAMPLE_ROWS", 200)
    monkeypatch.setattr(tuning, "_MAX_KERNEL_ROWS", 800)
    X, y = make_rings(1200)
    y[:6] = 2
    search = tune(SVC(), X, y, sample_weight=1 + y, groups=np.arange(len(y)) // 2)
    results = search.cv_results_
    assert sorted(set(results["n_rows"])) == [200, 800]
    assert results["n_rows"][search.best_index_] == 800
    assert np.isfinite(results["mean_test_score"]).all()
    assert search.best_estimator_.shape_fit_ == X.shape
    assert (
        clone(search).fit(X, y, sample_weight=1 + y, groups=np.arange(len(y)) // 2).best_params_
        == search.best_params_
    )


@pytest.mark.parametrize("model", [SVC(), LogisticRegression()])
def test_expired_timeout_still_gives_a_fitted_model(model):
    search = tune(model, X, make_labels(X, 2), max_time=1e-9)
    assert len(search.cv_results_["params"]) == 1
    assert search.best_estimator_.certificate_.converged
    assert search.best_estimator_.max_time is None


def test_few_rows_get_fewer_folds_or_a_clear_error():
    assert tune(SVR(), X[:5], TARGETS[:5]).n_splits_ == 2
    assert np.isfinite(tune(SVC(), X[:4], [0, 0, 0, 1]).best_score_)
    with pytest.raises(ValueError, match="too few rows"):
        tune(SVC(), X[:2], [0, 1])
    with pytest.raises(TypeError, match="one of widemargin's"):
        tune(svm.SVC(), X, make_labels(X, 2))


@pytest.mark.parametrize("cv", [None, [(np.arange(3, 600), np.arange(3))]])
def test_every_sample_has_rows_on_both_sides_of_every_split(cv, monkeypatch):
    monkeypatch.setattr(tuning, "_INITIAL_SAMPLE_ROWS", 100)
    X = make_features(600)
    model = LinearSVR(loss="squared_epsilon_insensitive")
    results = tune(model, X, np.sin(X[:, 0]), cv=cv, refit=False).cv_results_
    assert results["n_rows"].min() <= 160 and np.isfinite(results["mean_test_score"]).all()
