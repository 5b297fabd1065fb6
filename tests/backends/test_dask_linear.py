"""Linear models on Dask collections reach the optimum that they reach in memory."""

import os
import pickle
import signal
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from datasets import make_features, make_labels, make_one_hot, make_targets, make_word_counts
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from widemargin import LinearSVC, LinearSVR, LogisticRegression
from widemargin.backends.cpu.backend import CpuBackend
from widemargin.backends.dask import design, shards
from widemargin.core.monitor import Monitor
from widemargin.estimators import base

SMOOTH = [
    LogisticRegression(),
    LogisticRegression(l1_ratio=1),
    LogisticRegression(l1_ratio=0.5, fit_intercept=False, class_weight="balanced"),
    LinearSVC(class_weight={1: 2.0}),
    LinearSVC(penalty="l1", penalize_intercept=False),
    LinearSVR(loss="squared_epsilon_insensitive", epsilon=0.1, penalize_intercept=False),
]
NONSMOOTH = [
    LinearSVC(loss="hinge", penalize_intercept=False),
    LinearSVC(multi_class="crammer_singer"),
    LinearSVR(epsilon=0.1),
]


def to_dask(X, sizes):
    return da.from_array(X, chunks=(tuple(sizes), -1), asarray=False)


def assert_same_optimum(model, X, y, dask_X, dask_y=None, weights=None, dask_weights=None):
    """Check that the Dask and in-memory objectives agree within their duality gaps."""
    targets = y if dask_y is None else dask_y, weights if dask_weights is None else dask_weights
    fitted, local = clone(model).fit(dask_X, *targets), clone(model).fit(X, y, weights)
    actual, expected = fitted.certificate_, local.certificate_
    assert actual.converged
    slack = 1e-9 * expected.objective
    excess = actual.objective - expected.objective
    assert -expected.duality_gap - slack <= excess <= actual.duality_gap + slack
    first, second = (getattr(m, "decision_function", m.predict)(X) for m in (fitted, local))
    assert np.abs(first - second).mean() <= 0.03 * np.abs(second).mean() + 1e-6
    return fitted


@pytest.mark.parametrize("model", SMOOTH + NONSMOOTH, ids=str)
def test_uneven_empty_and_one_class_shards(model):
    X = make_one_hot(300) + np.where(np.arange(34) == 0, 1000 if model.fit_intercept else 0, 0)
    y = make_targets(model, X)
    X, y, weights = X[y.argsort()], np.sort(y), np.arange(300) % 4 * 1.0
    dask_X, dask_y = to_dask(X, [60, 0, 1, 239]), da.from_array(y, chunks=170)
    with dask.config.set(scheduler="sync"):
        assert_same_optimum(model, X, y, dask_X, dask_y, weights, da.from_array(weights, 200))


@settings(max_examples=10)
@given(
    model=st.sampled_from(SMOOTH),
    cuts=st.lists(st.integers(0, 80), max_size=3),
    class_count=st.integers(2, 3),
    is_sparse=st.booleans(),
    seed=st.integers(0, 999),
)
def test_random_shards(model, cuts, class_count, is_sparse, seed):
    X = make_features(80, 4, seed).round(1)
    y = make_targets(model, X, class_count, seed)
    X = X * [1, 100, 1, 0.1] + [0, 0, 1e4, 0]
    X, sizes = sparse.csr_matrix(X) if is_sparse else X, np.diff([0, *sorted(cuts), 80])
    with dask.config.set(scheduler="sync"):
        assert_same_optimum(model, X, y, to_dask(X, sizes))


@pytest.mark.parametrize(
    ("X", "class_count", "method"),
    [
        (make_word_counts(400), 2, "newton-cg"),
        (make_features(900, 40) + 3, 30, "newton-cg-blocks"),
    ],
    ids=["sparse", "many classes"],
)
def test_too_many_coefficients_for_a_dense_hessian(X, class_count, method):
    with dask.config.set(scheduler="sync"):
        dask_X = to_dask(X, [100, X.shape[0] - 100])
        fitted = assert_same_optimum(LogisticRegression(), X, make_labels(X, class_count), dask_X)
    assert fitted.solver_ == method


def test_wide_softmax_on_blocks_with_different_centers():
    """Rows of negligible curvature make each block look up its row norms."""
    X = make_features(200, 110) + 50
    y, weights = make_labels(X, 3), np.arange(200) % 4 * 1.0
    with dask.config.set(scheduler="sync"):
        dask_X = to_dask(X, [90, 110])
        assert_same_optimum(LogisticRegression(C=0.01), X, y, dask_X, weights=weights)


def test_a_frame_of_unknown_sizes_on_a_cluster(cluster):
    frame = pd.DataFrame(make_features(600, 3), columns=[*"abc"]).assign(d=np.arange(600) // 200)
    frame["label"] = np.array([*"xyz"])[make_labels(frame.to_numpy(), 3)]
    lazy = dd.from_pandas(frame, npartitions=4)
    frame, lazy = frame[frame.d > 0], lazy[lazy.d > 0]
    X, dask_X = frame[[*"abcd"]], lazy[[*"abcd"]]
    model = assert_same_optimum(LogisticRegression(), X, frame.label, dask_X, lazy.label)
    assert model.feature_names_in_.tolist() == [*"abcd"]
    np.testing.assert_array_equal(model.predict(dask_X).compute(), model.predict(X))
    np.testing.assert_allclose(model.predict_proba(dask_X).compute(), model.predict_proba(X))
    assert model.score(dask_X, lazy.label) == model.score(X, frame.label)


@pytest.mark.parametrize(
    "reorder",
    [lambda f: f.sort_values("key"), lambda f: f.shuffle("key"), lambda f: f[f.key > 3]],
    ids=["sorted", "shuffled", "filtered"],
)
def test_labels_stay_with_their_rows(reorder, tmp_path):
    frame = pd.DataFrame(make_features(600, 4), columns=[*"abcd"]).assign(key=np.arange(600) % 9)
    dd.from_pandas(frame.assign(label=frame.a > 0), npartitions=6).to_parquet(tmp_path)
    lazy = reorder(dd.read_parquet(tmp_path))
    model = LogisticRegression().fit(lazy[[*"abcd"]], lazy.label)
    assert model.score(frame[[*"abcd"]], frame.a > 0) > 0.98


def test_a_frame_of_delayed_parts_is_predicted():
    frame = pd.DataFrame(make_features(30, 2))
    model, parts = LinearSVR().fit(frame, frame[0]), [dask.delayed(frame.copy)() for _ in "ab"]
    predicted = model.predict(dd.from_delayed(parts, frame[:0], verify_meta=False))
    np.testing.assert_allclose(predicted.compute(), np.tile(model.predict(frame), 2))


def test_a_fit_survives_a_killed_worker(cluster, monkeypatch):
    X, killed = make_features(2000, 8), []
    y = make_labels(X, 3, noise=0.1)

    def kill_worker(monitor, steps, *_):
        if steps == 2 and not killed:
            holder = max(cluster.has_what().items(), key=lambda item: len(item[1]))[0]
            killed.append(cluster.run(os.getpid, workers=[holder])[holder])
            os.kill(killed[0], signal.SIGTERM)

    monkeypatch.setattr(Monitor, "report", kill_worker)
    assert_same_optimum(LogisticRegression(), X, y, to_dask(X, [500] * 4))
    cluster.wait_for_workers(2)
    assert killed[0] not in cluster.run(os.getpid).values()


def test_round_trips_are_few_and_transfer_no_rows(monkeypatch):
    X, results, collect = make_features(40_000, 5), [], shards.Shards.collect

    def record_collect(self):
        results.append(collect(self))
        return results[-1]

    monkeypatch.setattr(shards.Shards, "collect", record_collect)
    model = LogisticRegression().fit(to_dask(X, [20_000] * 2), make_labels(X))
    assert len(results) <= 2 * model.n_iter_[0] + 4
    assert max(len(pickle.dumps(result)) for result in results) < 3000


def test_the_local_scheduler_stays_within_memory(monkeypatch):
    X = da.random.default_rng(0).normal(size=(120_000, 40), chunks=(6000, -1))
    with dask.config.set(scheduler="sync"):
        y = (X[:, 0] + np.arange(120_000) % 3 > 1).compute()
        monkeypatch.setattr(shards, "get_usable_memory", lambda: X.nbytes / 3)
        LogisticRegression().fit(X[:100], y[:100])  # Keeps compilation out of the peak.
        monkeypatch.setattr(design, "_ROUND_TRIP_NS", 0)  # Enables the subsampled warm start.
        monkeypatch.setattr(design, "_TASK_OVERHEAD_NS", 0)
        tracemalloc.start()
        model = LogisticRegression().fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert model.certificate_.converged
    assert model.n_iter_[0] <= 3
    assert peak < X.nbytes / 3


def test_separable_shards_without_a_penalty_warn():
    X = make_features(90, 2)
    with pytest.warns(ConvergenceWarning, match="separable"):
        LogisticRegression(penalty=None).fit(to_dask(X, [40, 50]), X[:, 0] > 0)


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (LinearSVC(device="cuda"), make_features(20), "workers' CPUs"),
        (
            LinearSVC(),
            np.where(np.arange(20)[:, None] == 13, np.nan, make_features(20)),
            r"row 13\)",
        ),
        (LogisticRegression(l1_ratio=1), make_features(20, 5000), "L1 penalty is limited"),
    ],
)
def test_unsupported_input_is_rejected_with_the_cause(model, X, message, monkeypatch):
    monkeypatch.setattr(base, "create_backend", lambda *_: CpuBackend(1))  # Simulates a GPU.
    with pytest.raises(ValueError, match=message):
        model.fit(to_dask(X, [10, 10]), np.arange(20) % 2)
