"""Limits, progress, interruption, concurrency and memory."""

import gc
import itertools
import multiprocessing
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
import threadpoolctl
from datasets import FEATURE_GENERATORS, make_features, make_labels, make_targets
from oracle import evaluate_model
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, SVR, GridSearchCV, NuSVC, OneClassSVM
from widemargin.backends.cpu.gram import CpuGram
from widemargin.core import monitor
from widemargin.kernel import trainer


@pytest.fixture
def fake_clock(monkeypatch):
    """Advance one second per reading, so that `max_time` is independent of the hardware."""
    clock = type("Clock", (), {"monotonic": staticmethod(itertools.count().__next__)})
    monkeypatch.setattr(monitor, "time", clock)


def test_max_iter_warns_and_reports_the_true_violation():
    X = make_features(900)
    y = make_labels(X, 3)
    with pytest.warns(ConvergenceWarning, match=r"KKT violation of .*max_iter=30") as caught:
        model = SVC(max_iter=30).fit(X, y)
    certificate = model.certificate_
    assert caught[0].filename == __file__
    assert (certificate.converged, certificate.reason, model.fit_status_) == (False, "max_iter", 1)
    assert model.n_iter_.tolist() == [30, 30, 30]
    assert (certificate.objective, certificate.kkt_violation) == pytest.approx(
        evaluate_model(model, X, y)
    )


@pytest.mark.parametrize("estimator_class", [SVC, SVR])
def test_larger_max_time_gives_a_lower_objective(fake_clock, estimator_class):
    X = make_features(6000)
    objectives = []
    y = make_targets(estimator_class(), X, 2)
    for max_time in (1e-9, 5):
        with pytest.warns(ConvergenceWarning, match="max_time"):
            model = estimator_class(C=100, max_time=max_time).fit(X, y)
        certificate, reference = model.certificate_, evaluate_model(model, X, y)
        assert certificate.reason == "max_time"
        assert certificate.kkt_violation == pytest.approx(reference.violation)
        assert abs(certificate.objective - reference.objective) < certificate.duality_gap / 100
        objectives.append(certificate.objective)
    assert objectives[1] < objectives[0] < 0


def test_max_time_is_shared_between_class_pairs(fake_clock):
    X = FEATURE_GENERATORS["wide"](1500)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = SVC(tol=1e-9, max_time=6).fit(X, make_labels(X, 5))
    assert (model.n_iter_ > 0).all()


def test_unused_time_is_redistributed_between_class_pairs(monkeypatch):
    """Only the pairs' work advances the clock, and it adds up to 99 of the 100 seconds."""
    solve_dual = trainer.solve_dual
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    seconds_needed = {(0, 1): 60.0, (0, 2): 38.0, (1, 2): 1.0}

    def solve_slowly(gram, dual, tol, max_iter, timer, fraction):
        pair = tuple(np.unique(dual.problems.rows // 30).tolist())
        seconds = min(seconds_needed[pair], fraction * timer.get_remaining_seconds())
        solution = solve_dual(gram, dual, tol, max_iter, timer, fraction)
        clock.now += seconds
        seconds_needed[pair] -= seconds
        if seconds_needed[pair]:
            solution.reasons[:] = "max_time"
        return solution

    monkeypatch.setattr(monitor, "time", clock)
    monkeypatch.setattr(trainer, "solve_dual", solve_slowly)
    monkeypatch.setattr(CpuGram, "get_max_batch_size", lambda self, size: 1)
    X = make_features(90)
    assert SVC(max_time=100, n_jobs=1).fit(X, make_labels(X, 3)).certificate_.converged
    assert clock.now == pytest.approx(99)


@pytest.mark.parametrize("estimator_class", [NuSVC, OneClassSVM])
def test_max_time_interrupts_the_initial_gradient(fake_clock, estimator_class):
    X = make_features(1000)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = estimator_class(max_time=5).fit(X, make_labels(X))
    assert np.isnan(model.certificate_.objective)
    assert np.isfinite(model.decision_function(X)).all()


def test_large_max_time_does_not_change_the_fit():
    X = make_features(1000)
    with_limit, without_limit = (
        SVC(max_time=limit).fit(X, make_labels(X, 3)) for limit in (1e6, None)
    )
    assert with_limit.certificate_ == without_limit.certificate_


@pytest.mark.parametrize("is_terminal", [False, True])
def test_verbose_shows_progress_on_stderr(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    X = make_features(600)
    SVC().fit(X, make_labels(X))
    assert capsys.readouterr() == ("", "")
    SVC(verbose=True).fit(X, make_labels(X))
    out, err = capsys.readouterr()
    assert not out and "steps  violation" in err
    assert ("\x1b[" in err) == is_terminal


LONG_FIT_SCRIPT = """
import numpy as np, widemargin
X = np.random.default_rng(0).normal(size=(300_000, 5))
y = np.arange(len(X)) % 2
splits = [(np.arange(size), np.arange(10)) for size in (1000, 250_000, 300_000)]
widemargin.SVC().fit(X[:2000], y[:2000])
for estimator in (
    widemargin.SVC(C=1e3, verbose=True),
    widemargin.GridSearchCV(widemargin.SVC(gamma=1), {"C": [1e-9, 1e3]}, cv=splits, verbose=1),
):
    try:
        estimator.fit(X, y)
    except KeyboardInterrupt:
        print(widemargin.SVC().fit(X[:2000], y[:2000]).certificate_.reason, flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_ends_a_long_fit_or_search_and_leaves_the_package_usable():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LONG_FIT_SCRIPT], **pipes) as child:
        try:
            for progress_text in ("violation", "of 6 fits"):
                assert any(progress_text in line for line in child.stderr)
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "converged\n"
        finally:
            child.kill()


def fit_coefficients(shape="wide", n_jobs=None):
    X = FEATURE_GENERATORS[shape](1200)
    return SVC(C=5, n_jobs=n_jobs).fit(X, make_labels(X, 3)).dual_coef_.sum(axis=0).tolist()


@pytest.mark.parametrize("shape", ["narrow", "wide", "words"])
def test_fits_are_deterministic_for_any_thread_count(shape):
    blas_before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fit_coefficients, [shape] * 4, [1, 2, None, -1]))
    assert results == [fit_coefficients(shape)] * 4
    assert threadpoolctl.threadpool_info() == blas_before


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*JAX:RuntimeWarning")
def test_fits_work_after_a_fork_and_under_joblib():
    expected = fit_coefficients()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(fit_coefficients).get(timeout=120) == expected
    assert (
        joblib.Parallel(2)(joblib.delayed(fit_coefficients)() for _ in range(2)) == [expected] * 2
    )


def measure_memory(call):
    """Return the bytes that `call` leaves allocated, and its peak."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", ["pixels", "wide"])
def test_peak_memory_is_the_cache_and_a_few_copies_of_the_input(shape, dtype):
    X = FEATURE_GENERATORS[shape](9000).astype(dtype)
    y = make_labels(X, noise=0.2)
    model = SVC(cache_size=20, n_jobs=2)
    model.fit(X[:1500], y[:1500])
    assert measure_memory(lambda: model.fit(X, y))[1] < (20 + 24) * 2**20 + 3 * X.nbytes


def test_search_peak_memory_is_that_of_one_fit():
    X = FEATURE_GENERATORS["wide"](5000).astype(np.float32)
    y = make_labels(X, noise=0.2)
    grid = {"C": [0.3, 1], "gamma": np.array([0.5, 1, 2]) / X.shape[1]}
    search = GridSearchCV(SVC(cache_size=20), grid, cv=3, n_jobs=2).fit(X[:1500], y[:1500])
    assert measure_memory(lambda: search.fit(X, y))[1] < (20 + 24) * 2**20 + 3 * X.nbytes


def test_searches_are_deterministic_for_any_thread_count():
    X = make_features(1000)

    def compute_scores(n_jobs):
        search = GridSearchCV(SVC(), {"C": [1, 10], "gamma": [0.1, 1]}, cv=3, scoring="roc_auc")
        return (
            search.set_params(n_jobs=n_jobs).fit(X, make_labels(X)).cv_results_["mean_test_score"]
        )

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(
            list(pool.map(compute_scores, [1, 2, None])), [compute_scores(None)] * 3
        )


def test_prediction_does_not_allocate_the_full_kernel_matrix():
    X, X_test = make_features(3000), make_features(100_000)
    model = SVC().fit(X, make_labels(X, 3, noise=3))
    model.predict(X_test[:2000])
    assert len(model.support_) * len(X_test) * 4 > 10**9
    assert measure_memory(lambda: model.predict(X_test))[1] < 64 * 2**20


def count_allocated_blocks(count):
    X = make_features(20)
    y = make_labels(X)
    for _ in range(count):
        SVC().fit(X, y).predict(X)
    gc.collect()
    sys._clear_internal_caches()  # They retain a blocks_before thousand names.
    return sys.getallocatedblocks()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_repeated_fits_do_not_leak_memory():
    """Run in a child process, where no other test's threads allocate memory."""
    count_allocated_blocks(1)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        blocks_before, blocks_after = (
            pool.apply(count_allocated_blocks, [count]) for count in (200, 2500)
        )
    assert abs(blocks_before - blocks_after) < 500


def test_intercept_of_an_unconverged_fit_minimizes_the_loss():
    X = make_features(2000)
    signs = np.where(make_labels(X, 4) == 0, 1, -1)
    with pytest.warns(ConvergenceWarning):
        scores = SVC(max_iter=40).fit(X, signs).decision_function(X)
    losses = [np.maximum(1 - signs * (scores + shift), 0).sum() for shift in (-0.02, 0, 0.02)]
    assert np.argmin(losses) == 1
