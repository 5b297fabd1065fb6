"""Tests of the descent estimators against the exact solvers and scikit-learn's checks."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from jax_fixtures import disabled_optimizations, persistent_compilation_cache  # noqa: F401
from scipy import sparse, special
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

from widemargin import SVC, SVR, DescentClassifier, DescentRegressor, LogisticRegression
from widemargin.descent import DivergenceError

rng = np.random.default_rng(0)
X = rng.normal(size=(256, 4))
targets = X @ [1.0, -2.0, 0.5, 0.0] + 0.3 + rng.normal(size=256)
labels = (targets > 0).astype(int)
multiclass_labels = np.digitize(targets, [-1, 1])
weights = np.arange(256) % 4
X_UNSCALED = X * [1e-3, 1, 1e4, 5] + [0, 1.7e9, -3e5, 0]


@parametrize_with_checks([DescentClassifier(steps=200), DescentRegressor(steps=200)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "exact_estimator", "y"),
    [
        (DescentClassifier(), LogisticRegression(C=0.1, tol=1e-10), labels),
        (DescentClassifier(), LogisticRegression(C=0.1, tol=1e-10), multiclass_labels),
        (DescentClassifier(loss="hinge"), SVC(kernel="linear", C=0.1, tol=1e-6), labels),
        (DescentRegressor(), Ridge(alpha=5), targets),
        (
            DescentRegressor(loss="epsilon-insensitive", epsilon=0.5),
            SVR(kernel="linear", C=0.1, epsilon=0.5, tol=1e-6),
            targets,
        ),
    ],
)
def test_each_loss_reaches_the_exact_optimum(estimator, exact_estimator, y):
    estimator.set_params(alpha=1 / (0.1 * weights.sum()), batch_size=None, steps=5000)
    X_shifted = X * [1, 0.2, 3, 1] + 2
    estimator.fit(X_shifted, y, weights)
    exact_estimator.fit(X_shifted, y, weights)
    np.testing.assert_allclose(estimator.coef_.ravel(), exact_estimator.coef_.ravel(), atol=3e-3)
    np.testing.assert_allclose(estimator.intercept_, exact_estimator.intercept_, atol=2e-2)


def test_constant_learning_rate_matches_numpy_across_fit_and_partial_fit():
    W, b = np.zeros((4, 3)), np.zeros(3)
    X_shifted = X + 1
    for _ in range(6):
        errors = (special.softmax(X_shifted @ W + b, axis=1) - np.eye(3)[multiclass_labels]) / len(
            X
        )
        W, b = W - 0.3 * (X_shifted.T @ errors + 0.01 * W), b - 0.3 * errors.sum(axis=0)
    model = DescentClassifier(alpha=0.01, learning_rate=0.3, batch_size=None, steps=4)
    model.fit(X_shifted, multiclass_labels).partial_fit(X_shifted, multiclass_labels).partial_fit(
        X_shifted, multiclass_labels
    )
    np.testing.assert_allclose(model.coefs_[0], W, atol=1e-12)
    np.testing.assert_allclose(
        model.predict_proba(X_shifted), special.softmax(X_shifted @ W + b, 1)
    )
    assert model.n_iter_ == len(model.history_["accuracy"]) == 6


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_defaults_handle_unscaled_features_and_targets(to_matrix):
    y = np.tile(1e9 + 5000 * targets, 70)
    model = DescentRegressor().fit(to_matrix(np.tile(X_UNSCALED, (70, 1))), y)
    expected = LinearRegression().fit(np.tile(X, (70, 1)), y).predict(X)
    np.testing.assert_allclose(model.predict(to_matrix(X_UNSCALED)), expected, atol=250, rtol=0)


def test_wide_sparse_data_is_not_densified():
    row_count, column_count = 100_000, 300_000  # 240 GB if it were dense.
    y = np.arange(row_count) % 2
    columns = np.c_[y, rng.integers(2, column_count, row_count)].ravel()
    X_sparse = sparse.csr_array(
        (np.ones(2 * row_count), columns, np.arange(0, 2 * row_count + 1, 2))
    )
    assert DescentClassifier(steps=20).fit(X_sparse, y).score(X_sparse, y) == 1


@pytest.mark.parametrize("optimizer", ["sgd", optax.adam(0.02)])
def test_hidden_layers_learn_circles_deterministically(optimizer):
    points, y = datasets.make_circles(150, noise=0.05, factor=0.5, random_state=0)
    options = {"hidden": (12, 8), "optimizer": optimizer, "steps": 600}
    first, same_seed, other_seed = (
        DescentClassifier(**options, random_state=seed).fit(points, y) for seed in (0, 0, 1)
    )
    assert first.score(points, y) == other_seed.score(points, y) == 1
    assert [layer.shape for layer in first.coefs_] == [(2, 12), (12, 8), (8, 1)]
    np.testing.assert_equal(first.coefs_, same_seed.coefs_)
    assert not np.allclose(first.coefs_[0], other_seed.coefs_[0])
    assert not hasattr(first, "coef_")


def test_custom_pinball_loss_estimates_quantile():
    def compute_pinball_loss(predictions, y):
        return (y - predictions) * (0.9 - (y < predictions))

    model = DescentRegressor(loss=compute_pinball_loss).fit(X, 1000 * targets)
    assert np.mean(1000 * targets < model.predict(X)) == pytest.approx(0.9, abs=0.02)


def test_partial_fit_on_uneven_chunks_compiles_once_and_respects_weights(caplog):
    model = DescentRegressor().partial_fit(X_UNSCALED[:1], targets[:1])
    with jax.log_compiles():
        for chunk_index in range(120):
            rows = rng.integers(256, size=rng.integers(20, 60))
            is_heavy = chunk_index % 2  # These chunks have targets shifted by 4, and weight 3.
            model.partial_fit(X_UNSCALED[rows], targets[rows] + 4 * is_heavy, 1 + 2 * is_heavy)
    assert "Compiling" not in caplog.text
    assert np.mean(model.predict(X_UNSCALED) - targets) == pytest.approx(3, abs=0.5)
    assert np.corrcoef(model.predict(X_UNSCALED), targets)[0, 1] > 0.9


def test_partial_fit_validates_classes():
    model = DescentClassifier()
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(X[:9], labels[:9])
    model.partial_fit(X[:1], ["b"], classes=["c", "b", "a"])
    assert model.predict(X[:1]).tolist() == ["b"]
    with pytest.raises(ValueError, match="label 'd'"):
        model.partial_fit(X[:1], ["d"])
    with pytest.raises(ValueError, match="not the same as before"):
        model.partial_fit(X[:1], ["a"], classes=["a", "b"])


def test_zero_weight_class_is_not_predicted_until_trained():
    model = DescentClassifier(steps=50).fit(
        X[:60], multiclass_labels[:60], multiclass_labels[:60] != 1
    )
    assert not model.predict_proba(100 * X)[:, 1].any()
    for _ in range(30):
        model.partial_fit(X[:60], multiclass_labels[:60])
    assert 1 in model.predict(X)


def test_failed_fit_raises_and_timed_out_fit_warns():
    model = DescentRegressor(steps=5).fit(X[:60], targets[:60])
    with pytest.raises(DivergenceError, match=r"at step \d+.*smaller learning rate"):
        model.set_params(learning_rate=5.0, steps=500).fit(X[:60], targets[:60])
    assert not hasattr(model, "coefs_")
    with pytest.warns(ConvergenceWarning, match="max_time"):
        DescentRegressor(steps=10**12, max_time=0.01).fit(X[:60], targets[:60])
    assert DescentRegressor(tol=1e-6).fit(X[:60], targets[:60]).stop_reason_ == "tolerance"
    for hidden, message in (((8, 0), "positive integers"), ((10**5, 10**5), "the limit is")):
        with pytest.raises(ValueError, match=message):
            DescentRegressor(hidden).fit(X, targets)


_SCRIPT_WITHOUT_JAX = """
import pickle, sys
sys.modules["jax"] = sys.modules["optax"] = None
model, X = pickle.load(sys.stdin.buffer)
print(model.predict(X).tolist())
model.fit(X, X[:, 0] > 0)
"""


def test_without_jax_predict_works_and_fit_names_the_extra():
    model = DescentClassifier(steps=50).fit(X[:60], multiclass_labels[:60])
    command = [sys.executable, "-c", _SCRIPT_WITHOUT_JAX]
    process = subprocess.run(command, input=pickle.dumps((model, X)), capture_output=True)
    assert process.stdout.decode().strip() == str(model.predict(X).tolist())
    assert 'pip install ".[descent]"' in process.stderr.decode().splitlines()[-1]
