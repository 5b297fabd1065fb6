"""Linear fits on badly scaled input, under a deadline, and in unusual process states."""

import itertools
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from datasets import make_features, make_labels, make_targets
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_cases import CASES
from linear_oracle import compute_objective
from scipy import sparse, special
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import widemargin
from widemargin import LinearSVC, LogisticRegression
from widemargin.core.executor import DaemonThreadExecutor
from widemargin.core.monitor import Monitor
from widemargin.linear.active_set import solve_active_set


def compute_kkt_violation(model, X, y):
    """Compute it for a logistic regression with C=1, from the public attributes."""
    scores = X @ model.coef_.T + model.intercept_
    probabilities = special.expit(scores) if scores.shape[1] == 1 else special.softmax(scores, 1)
    residuals = probabilities - (y[:, None] == model.classes_[-scores.shape[1] :])
    coef, l1 = model.coef_.T, model.l1_ratio
    gradient = X.T @ residuals + (1 - l1) * coef
    violations = np.where(coef, abs(gradient + l1 * np.sign(coef)), abs(gradient) - l1)
    return max(violations.max(), abs(residuals.sum(axis=0)).max())


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("shape", [(15, 150), (30, 1200)])
def test_rows_of_huge_norm_need_few_steps(shape, class_count, l1_ratio, storage):
    X = make_features(*shape)
    y = make_labels(X, class_count)
    X[:2] *= 1e6
    model = LogisticRegression(l1_ratio=l1_ratio, tol=1e-7, max_iter=60).fit(storage(X), y)
    assert model.certificate_.converged
    assert compute_kkt_violation(model, X, y) < 2e-3


@pytest.mark.parametrize("class_count", [4, 21])
def test_rows_of_huge_norm_do_not_stall_iterative_solvers(class_count):
    X = make_features(1100, 260)
    y = make_labels(X, class_count)
    X[:2] *= 1e6
    assert LogisticRegression(C=0.01, max_iter=150).fit(X, y).certificate_.converged


@given(seed=st.integers(0, 9999), row_count=st.integers(1, 40), log_scale=st.integers(0, 3))
def test_the_active_set_method_satisfies_the_kkt_conditions(seed, row_count, log_scale):
    rng, A = np.random.default_rng(seed), make_features(row_count, 25, seed)
    A[0] *= 10**log_scale
    matrix, l1 = A.T @ A + 1e-4 * np.eye(25), np.r_[np.full(24, 0.5), 0]
    linear_term = A.T @ rng.normal(size=row_count)
    coef = rng.normal(size=25) * (rng.random(25) < 0.5)
    solve_active_set(matrix, l1, coef, matrix @ coef + linear_term, lambda: False)
    gradient = matrix @ coef + linear_term
    assert np.where(coef, abs(gradient + l1 * np.sign(coef)), abs(gradient) - l1).max() < 1e-6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@settings(max_examples=40)
@given(
    case=st.sampled_from(CASES),
    distortion=st.sampled_from(["row scale", "weights", "class weight", "near duplicates"]),
    column_count=st.sampled_from([2, 8, 320]),
    seed=st.integers(0, 9999),
)
def test_no_certified_lower_bound_exceeds_an_attained_objective(
    case, distortion, column_count, seed
):
    model, class_count = case
    rng, X = np.random.default_rng(seed), make_features(24, column_count, seed)
    y, weights = make_targets(model, X, class_count, seed), np.ones(24)
    if distortion == "row scale":
        X[:2] *= 10.0 ** rng.integers(2, 7)
    elif distortion == "weights":
        weights = 10 ** rng.uniform(-6, 6, 24)
    elif distortion == "class weight":
        weights[y == y[0]] = 10.0 ** rng.choice([-8, 8])
    else:
        X[:18], weights = X[0] + 1e-7 * X[:18], 1000 * weights
    fits = [
        clone(model).set_params(tol=1e-9, max_iter=max_iter).fit(X, y, weights)
        for max_iter in (0, 3, 50)
    ]
    objectives = np.array([compute_objective(fit, X, y, weights) for fit in fits])
    lower_bounds = objectives - [fit.certificate_.duality_gap for fit in fits]
    assert lower_bounds.max() <= objectives.min() * (1 + 1e-7)


@pytest.mark.parametrize("shape", [(2000, 20), (100, 1500)], ids=["newton", "dual"])
def test_the_reported_kkt_violation_is_that_of_the_coefficients(shape):
    X = make_features(*shape)
    y = make_labels(X)
    model = LogisticRegression(tol=1e-2).fit(X, y)
    X -= X.mean(axis=0)  # The intercept's gradient adds to that of an uncentered column.
    model.intercept_ = model.intercept_ + make_features(*shape).mean(axis=0) @ model.coef_.T
    expected = compute_kkt_violation(model, X, y)
    assert model.certificate_.kkt_violation == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("loss", ["squared_hinge", "hinge"])
def test_classes_use_the_time_that_other_classes_leave(loss, monkeypatch):
    """The clock advances by one at each reading. The first classes are the slowest."""
    X = make_features(400, 12)
    y = np.arange(400) % 20
    X[:, :3] += 1e3 * (y[:, None] == np.arange(3))
    model, clock = LinearSVC(loss=loss, C=10, n_jobs=1), itertools.count()

    def fit_within(budget):
        nonlocal clock
        clock = itertools.count()
        monkeypatch.setattr(Monitor, "get_remaining_seconds", lambda _: budget - next(clock))
        return model.fit(X, y).certificate_

    fit_within(1e9)
    required = next(clock)
    assert fit_within(1.3 * required).converged
    with pytest.warns(ConvergenceWarning, match="max_time"):
        fit_within(0.7 * required)
    assert next(clock) >= 0.7 * required


def test_alpha_works_with_the_default_C_after_cloning_pickling_and_saving(tmp_path):
    X = make_features(40)
    y = make_labels(X)
    model, expected = LogisticRegression(alpha=2).fit(X, y), LogisticRegression(C=0.5).fit(X, y)
    widemargin.save(model, tmp_path / "model.wm")
    for other in (
        clone(model),
        pickle.loads(pickle.dumps(model)),
        widemargin.load(tmp_path / "model.wm"),
    ):
        assert other.C == 1
        np.testing.assert_array_equal(other.fit(X, y).coef_, expected.coef_)


LATE_FIT_SCRIPT = """
import atexit, threading
import numpy as np
from widemargin import SVC, LinearSVC
from widemargin.runtime import jit, thread_pool
thread_pool._count_cores = lambda: 2
assert jit.jit(lambda x: max(abs(x), 1.0))(-2.0) == 2  # It is never in the disk cache.
def fit_and_predict():
    X = np.random.default_rng(0).normal(size=(1500, 8))
    y = X[:, :3].argmax(axis=1)
    for model in LinearSVC(n_jobs=2), SVC(n_jobs=2):
        print(model.fit(X, y).score(X, y) > 0.9)
def wait_and_fit():
    threading.main_thread().join()
    fit_and_predict()
threading.Thread(target=wait_and_fit).start()
atexit.register(fit_and_predict)
"""


def test_fits_work_after_the_main_thread_ends_and_with_the_jit_disabled():
    result = subprocess.run(
        [sys.executable, "-c", LATE_FIT_SCRIPT],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.split() == ["True"] * 4, result.stderr


def test_the_executor_runs_tasks_inline_if_no_thread_can_start(monkeypatch):
    def reject_start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", reject_start)
    with DaemonThreadExecutor(2) as executor:
        assert list(executor.map(abs, [-1, -2, 3])) == [1, 2, 3]
        assert isinstance(executor.submit(int, "x").exception(), ValueError)
