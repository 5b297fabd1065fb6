"""Kernel SVMs and searches on Dask reach the same optimum as in memory."""

import os
import signal
from copy import deepcopy

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from datasets import (
    FEATURE_GENERATORS,
    make_features,
    make_labels,
    make_near_duplicates,
    make_regression_targets,
    make_targets,
)
from oracle import assert_optimal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from widemargin import SVC, SVR, GridSearchCV, LogisticRegression, NuSVC, NuSVR, OneClassSVM, tune
from widemargin.backends.dask import backend
from widemargin.backends.dask.workers import WorkerPool
from widemargin.kernel import distributed_decomposition, tiling


@pytest.fixture
def default_row_order_options():
    """Start from Dask's defaults, and undo the changes that a reordered DataFrame causes."""
    with dask.config.set({"optimization.tune.active": True, "dataframe.shuffle.method": None}):
        yield


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """Make a small problem take many rounds, as a large one does."""
    monkeypatch.setattr(distributed_decomposition, "_VIOLATOR_COUNT_RANGE", (160, 160))


def to_uneven_chunks(X):
    """Return a Dask array with one empty block and one single-row block."""
    n_rows = X.shape[0]
    chunks = (n_rows // 2, 0, 1, n_rows - n_rows // 2 - 1), (X.shape[1],)
    return da.from_array(X, chunks=chunks, asarray=False)


def assert_same_optimum(model, X, y, weights=None):
    assert_optimal(model, X, y, weights)
    local = clone(model).fit(X, y, sample_weight=weights).certificate_
    assert model.certificate_.objective == pytest.approx(local.objective, rel=1e-4)


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
def test_every_estimator_with_single_class_blocks(cluster, estimator_class):
    X = make_features(700)
    model = estimator_class()
    y = make_targets(model, X, 2)
    if y is not None:
        X, y = X[y.argsort()], np.sort(y)
    weights = np.random.default_rng(0).integers(0, 3, len(X))
    model.fit(
        to_uneven_chunks(X), y if y is None else da.from_array(y, chunks=99), da.from_array(weights)
    )
    assert_same_optimum(model, X, y, weights)


@pytest.mark.parametrize(
    ("shape", "kernel", "tol"),
    [
        ("narrow", "linear", 1e-3),
        ("narrow", "rbf", 1e-8),
        ("one_hot", "laplacian", 1e-3),
        ("pixels", "poly", 1e-3),
        ("wide", "rbf", 1e-3),
        ("words", "rbf", 1e-3),
    ],
)
def test_every_storage_on_the_local_scheduler(shape, kernel, tol):
    X = FEATURE_GENERATORS[shape](700).astype(np.float32)
    y = make_labels(X, 3)
    model = SVC(kernel=kernel, tol=tol).fit(to_uneven_chunks(X), y)
    assert_same_optimum(model, X, y)
    assert sparse.issparse(model.support_vectors_) == sparse.issparse(X)


def test_blocks_with_distant_means_lose_no_precision():
    X = make_features(600)
    y = make_regression_targets(X)
    X[:, 0] += 1.7e9 + 1e6 * (np.arange(600) // 200)
    assert_same_optimum(SVR(gamma=0.2, tol=1e-6).fit(to_uneven_chunks(X), y), X, y)


def test_fit_survives_a_killed_worker(cluster, monkeypatch):
    exchange = distributed_decomposition.DistributedDecomposition._exchange
    rounds = []

    def exchange_and_kill(self, *args):
        rounds.append(exchange(self, *args))
        if len(rounds) == 4:
            os.kill(min(cluster.run(os.getpid).values()), signal.SIGKILL)
        return rounds[-1]

    monkeypatch.setattr(
        distributed_decomposition.DistributedDecomposition, "_exchange", exchange_and_kill
    )
    monkeypatch.setattr(distributed_decomposition, "_MAX_LINEAGE_ROUNDS", 5)
    X = make_features(1200)
    y = make_labels(X)
    assert_same_optimum(SVC().fit(to_uneven_chunks(X), y), X, y)
    assert len(rounds) > 7


@pytest.mark.parametrize("n_classes", [2, 7])  # A distributed Gram matrix, and tiles.
def test_a_dataframe_gives_the_same_probabilities(cluster, n_classes):
    frame = pd.DataFrame(make_features(420), columns=list("abcde"))
    y = pd.Series(make_labels(frame.to_numpy(), n_classes)).map("class {}".format)
    collection = dd.from_pandas(frame, npartitions=3)
    model = SVC(probability=True, random_state=0, tol=1e-6)
    local = clone(model).fit(frame, y)
    model.fit(collection, dd.from_pandas(y, npartitions=2))
    assert_optimal(model, frame.to_numpy(), y.to_numpy())
    assert model.feature_names_in_.tolist() == list("abcde")
    assert model.predict(collection).compute().tolist() == local.predict(frame).tolist()
    actual = model.predict_proba(collection).compute()
    np.testing.assert_allclose(actual, local.predict_proba(frame), atol=0.02)


def test_max_iter_and_max_time_return_a_usable_model():
    X = make_features(900)
    for limit in ({"max_iter": 50}, {"max_time": 1e-6}):
        with pytest.warns(ConvergenceWarning, match=next(iter(limit))):
            model = NuSVC(**limit).fit(to_uneven_chunks(X), make_labels(X))
        assert np.isfinite(model.decision_function(X)).all()


def test_invalid_input_errors_name_the_cause():
    X = make_features(100)
    y = make_labels(X)
    with pytest.raises(ValueError, match="built-in kernel"):
        SVC(kernel="precomputed").fit(to_uneven_chunks(X @ X.T), y)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        SVC().fit(to_uneven_chunks(X), y[1:])
    with pytest.raises(ValueError, match="4 features"):
        SVC().fit(X, y).predict(to_uneven_chunks(X[:, 1:]))
    X[77, 3] = np.nan
    with pytest.raises(ValueError, match=r"NaN in column 3 \(row 77\)"):
        SVC().fit(to_uneven_chunks(X), y)


def assert_same_search(search, X, y, collection):
    distributed = clone(search).fit(collection, da.from_array(y))
    local = search.fit(X, y)
    for key in ("split0_test_score", "split1_test_score", "mean_test_score"):
        np.testing.assert_allclose(distributed.cv_results_[key], local.cv_results_[key], atol=1e-4)
    assert distributed.best_params_ == local.best_params_


def test_search_runs_on_the_workers(cluster):
    frame = pd.DataFrame(make_features(300), columns=list("abcde"))
    model = make_pipeline(StandardScaler(), SVR(tol=1e-6))
    search = GridSearchCV(model, {"svr__C": [0.1, 1, 10], "svr__gamma": [0.05, 0.5]}, cv=3)
    assert_same_search(
        search, frame, make_regression_targets(frame.to_numpy()), dd.from_pandas(frame, 3)
    )


def test_search_warns_about_unconverged_fits_on_workers(cluster):
    X = make_features(200)
    with pytest.warns(ConvergenceWarning, match="4 fits"):
        GridSearchCV(SVC(max_iter=3), {"C": [1, 2]}, cv=2, refit=False).fit(
            to_uneven_chunks(X), make_labels(X)
        )


@pytest.mark.parametrize("is_frame", [False, True])
def test_search_on_data_larger_than_worker_memory(monkeypatch, is_frame):
    monkeypatch.setattr(WorkerPool, "max_task_bytes", 3000)
    X = make_features(150)
    cv = ShuffleSplit(2, test_size=0.3, random_state=0)
    search = GridSearchCV(SVR(tol=1e-6), {"C": [0.1, 10]}, cv=cv)
    collection = dd.from_pandas(pd.DataFrame(X), 3) if is_frame else to_uneven_chunks(X)
    assert_same_search(search, X, make_regression_targets(X), collection)


@pytest.mark.filterwarnings("ignore:widemargin set the Dask options")
@pytest.mark.usefixtures("default_row_order_options")
def test_search_and_score_align_labels_with_shuffled_rows(tmp_path):
    frame = pd.DataFrame(make_features(600, 4), columns=[*"abcd"]).assign(key=np.arange(600) % 9)
    dd.from_pandas(frame.assign(label=frame.a > 0), npartitions=6).to_parquet(tmp_path)
    rows = dd.read_parquet(tmp_path).shuffle("key")
    X, y = rows[[*"abcd"]], rows.label
    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": [1]}, cv=2).fit(X, y)
    assert search.best_score_ > 0.9
    assert search.score(frame[[*"abcd"]], frame.a > 0) > 0.95
    assert SVC().fit(X, y).score(X, y) > 0.95


REORDERINGS = {
    "shuffle": lambda rows: rows.shuffle("key"),
    "sort": lambda rows: rows.sort_values("key"),
    "set_index": lambda rows: rows.set_index("key"),
    "join": lambda rows: rows.merge(dd.from_dict({"key": range(9)}, npartitions=3), on="key"),
}


@pytest.mark.usefixtures("default_row_order_options")
@pytest.mark.parametrize("has_client", [False, True])
@pytest.mark.parametrize("reordering", REORDERINGS)
@pytest.mark.usefixtures("scheduler")  # Sorts this test with the others that start the cluster.
def test_external_metric_aligns_reordered_labels_with_predictions(
    request, tmp_path, reordering, has_client
):
    if has_client:
        request.getfixturevalue("cluster")
    frame = pd.DataFrame(make_features(300, 4), columns=[*"abcd"]).assign(key=np.arange(300) % 9)
    model = SVC().fit(frame[[*"abcd"]], frame.a > 0)
    frame["label"] = model.predict(frame[[*"abcd"]])
    dd.from_pandas(frame, npartitions=6).to_parquet(tmp_path)
    rows = REORDERINGS[reordering](dd.read_parquet(tmp_path))
    with pytest.warns(UserWarning, match="set the Dask options") as caught:
        predictions = [model.predict(rows[[*"abcd"]]) for _ in range(2)]
    assert sum("set the Dask options" in str(warning.message) for warning in caught) == 1
    assert accuracy_score(rows.label, predictions[0]) == 1


@pytest.mark.filterwarnings("error:widemargin set the Dask options")
@pytest.mark.usefixtures("default_row_order_options")
def test_filtered_and_persisted_frames_leave_the_dask_configuration_unchanged():
    frame = pd.DataFrame(make_features(100, 4), columns=[*"abcd"])
    model = SVC().fit(frame, frame.a > 0)
    rows = dd.from_pandas(frame, npartitions=3)
    collections = rows[rows.b > 0], rows.sort_values("b").persist()
    config = deepcopy(dask.config.config)
    for X in collections:
        assert model.predict(X).compute().tolist() == model.predict(X.compute()).tolist()
    assert dask.config.config == config


def test_unused_time_is_redistributed_between_tiles(monkeypatch):
    train_tile = tiling._train_tile
    timeouts = []

    def train_with_first_call_timing_out(X, tile, max_time, *args):
        timeouts.append(max_time)
        result = train_tile(X, tile, max_time, *args)
        if len(timeouts) == 1:
            result.models.reasons[:] = "max_time"
        return result

    monkeypatch.setattr(tiling, "_train_tile", train_with_first_call_timing_out)
    monkeypatch.setattr(backend, "get_worker_pool", lambda: WorkerPool([None], 1e9))
    X = make_features(200)
    y = make_labels(X, 4)
    with dask.config.set(scheduler="synchronous"):
        assert_optimal(SVC(max_time=3e6).fit(to_uneven_chunks(X), y), X, y)
    assert timeouts == pytest.approx([1e6, 1e6, 1e6, 3e6], rel=0.01)


@pytest.mark.parametrize("estimator_class", [SVC, SVR])
def test_certificate_is_valid_for_near_duplicates(estimator_class):
    X, y = make_near_duplicates(600)
    model = estimator_class(C=1e4, gamma=0.5).fit(to_uneven_chunks(X), y)
    assert_optimal(model, X, y)


def test_tune_samples_a_collection(cluster):
    X = make_features(2600)
    y = make_labels(X)
    actual, local = (
        tune(LogisticRegression(), data, y, refit=False) for data in (to_uneven_chunks(X), X)
    )
    assert actual.best_params_ == local.best_params_
