"""Every kernel estimator, kernel, input type and extreme shape, beside the fastest baseline.

python benchmarks/kernel_shapes.py [PATTERN ...]     the cases whose names contain one of these

The worst ratio counts the cases where the baseline takes more than 50 ms.
"""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import benchdata
import numpy as np
import pandas as pd
from harness import (
    load_baseline_modules,
    measure_best_time,
    print_environment,
    print_header,
    print_row,
    print_target,
)
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

import widemargin

_MIN_SECONDS, _BASELINE_TIMEOUT, _TEST_ROWS = 0.05, 5.0, 5000
Data = tuple[Any, np.ndarray, Any]


class Case(NamedTuple):
    estimator_name: str
    data: Callable[[], Data]
    params: dict[str, Any] = {}
    is_weighted: bool = False


def use_public_rows(
    name: str, n_rows: int, convert: Callable[[Any], Any] = lambda X: X
) -> Callable[[], Data]:
    """The last training rows of a public set; the other benchmarks take the first."""

    def load() -> Data:
        X, y, X_test, _ = benchdata.load(name)
        return convert(X[-n_rows:]), y[-n_rows:], convert(X_test[:_TEST_ROWS])

    return load


def use_synthetic_classes(n_rows: int, n_columns: int, **options: Any) -> Callable[[], Data]:
    def make() -> Data:
        options.setdefault("n_informative", min(n_columns - 2, 20))
        X, y = make_classification(n_rows * 5 // 4, n_columns, random_state=0, **options)
        return X[:n_rows], y[:n_rows], X[n_rows:]

    return make


def use_noise(n_rows: int, n_columns: int, *, is_regression: bool = False) -> Callable[[], Data]:
    def make() -> Data:
        generator = np.random.default_rng(0)
        X, y = generator.normal(size=(n_rows * 5 // 4, n_columns)), generator.normal(size=n_rows)
        return X[:n_rows], y if is_regression else (y > 0).astype(int), X[n_rows:]

    return make


def load_hashed_text() -> Data:
    """Reviews with their words scattered over a million columns."""
    X, y, X_test = use_public_rows("imdb", 3000)()
    column_indices = np.random.default_rng(0).choice(2**20, X.shape[1], replace=False)
    projection = sparse.csr_matrix(
        (np.ones(len(column_indices), X.dtype), (range(len(column_indices)), column_indices))
    )
    return (X @ projection).sorted_indices(), y, (X_test[:1000] @ projection).sorted_indices()


def load_precomputed(data: Callable[[], Data]) -> Data:
    X, y, X_test = data()
    X, X_test = X.astype(np.float64), X_test[:2000].astype(np.float64)
    return rbf_kernel(X), y, rbf_kernel(X_test, X)


def load_two_valued_target() -> Data:
    X, y, X_test = use_public_rows("adult", 4000)()
    return X, y.astype(float), X_test


POLY, SIGMOID, PROBABILITY = {"kernel": "poly"}, {"kernel": "sigmoid"}, {"probability": True}
LINEAR, PRECOMPUTED = {"kernel": "linear"}, {"kernel": "precomputed"}
LAPLACIAN = {"kernel": "laplacian", "gamma": 0.1}
CASES = {
    "SVC, adult 2k": Case("SVC", use_public_rows("adult", 2000)),
    "SVC, mnist 1k": Case("SVC", use_public_rows("mnist", 1000)),
    "SVC, imdb 1k": Case("SVC", use_public_rows("imdb", 1000)),
    "SVR, california 2k": Case("SVR", use_public_rows("california", 2000)),
    "NuSVC, adult 10k": Case("NuSVC", use_public_rows("adult", 10_000), {"nu": 0.4}),
    "NuSVC, letter 8k": Case("NuSVC", use_public_rows("letter", 8000)),
    "NuSVC, mnist 4k": Case("NuSVC", use_public_rows("mnist", 4000), {"nu": 0.1}),
    "NuSVC, nu 1e-4, shuttle": Case("NuSVC", use_public_rows("shuttle", 10_000), {"nu": 1e-4}),
    "NuSVC, nu 0.02, synthetic 5k": Case("NuSVC", use_synthetic_classes(5000, 30), {"nu": 0.02}),
    "NuSVR, california 10k": Case("NuSVR", use_public_rows("california", 10_000)),
    "NuSVR, diamonds 3k": Case("NuSVR", use_public_rows("diamonds", 3000), {"C": 10}),
    "NuSVR, two values 4k": Case("NuSVR", load_two_valued_target),
    "SVR, epsilon 0, diamonds 5k": Case("SVR", use_public_rows("diamonds", 5000), {"epsilon": 0.0}),
    "OneClassSVM, shuttle 20k": Case("OneClassSVM", use_public_rows("shuttle", 20_000)),
    "OneClassSVM, nu 0.02, flights 20k": Case(
        "OneClassSVM", use_public_rows("flights", 20_000), {"nu": 0.02}
    ),
    "OneClassSVM, fashion 4k": Case("OneClassSVM", use_public_rows("fashion", 4000), {"nu": 0.1}),
    "poly, adult 10k": Case("SVC", use_public_rows("adult", 10_000), POLY),
    "poly, fashion 4k": Case("SVC", use_public_rows("fashion", 4000), POLY),
    "poly SVR, california 4k": Case(
        "SVR", use_public_rows("california", 4000), POLY | {"degree": 2}
    ),
    "sigmoid, adult 10k": Case("SVC", use_public_rows("adult", 10_000), SIGMOID),
    "sigmoid, letter 8k": Case("SVC", use_public_rows("letter", 8000), SIGMOID),
    "linear, adult 10k": Case("SVC", use_public_rows("adult", 10_000), LINEAR),
    "linear, letter 8k": Case("SVC", use_public_rows("letter", 8000), LINEAR),
    "linear, mnist 4k": Case("SVC", use_public_rows("mnist", 4000), LINEAR),
    "linear, imdb 4k": Case("SVC", use_public_rows("imdb", 4000), LINEAR),
    "laplacian, letter 4k": Case("SVC", use_public_rows("letter", 4000), LAPLACIAN),
    "callable, adult 4k": Case("SVC", use_public_rows("adult", 4000), {"kernel": rbf_kernel}),
    "precomputed, adult 6k": Case(
        "SVC", partial(load_precomputed, use_public_rows("adult", 6000)), PRECOMPUTED
    ),
    "precomputed, letter 6k": Case(
        "SVC", partial(load_precomputed, use_public_rows("letter", 6000)), PRECOMPUTED
    ),
    "weights, flights 10k": Case("SVC", use_public_rows("flights", 10_000), is_weighted=True),
    "sparse, adult 10k": Case("SVC", use_public_rows("adult", 10_000, sparse.csr_matrix)),
    "float64, protein 20k": Case("SVC", use_public_rows("protein", 20_000, np.float64)),
    "DataFrame, flights 10k": Case("SVC", use_public_rows("flights", 10_000, pd.DataFrame)),
    "probabilities, adult 5k": Case("SVC", use_public_rows("adult", 5000), PROBABILITY),
    "probabilities, letter 5k": Case("SVC", use_public_rows("letter", 5000), PROBABILITY),
    "100 classes, 6k": Case("SVC", use_synthetic_classes(6000, 40, n_classes=100)),
    "100 classes, probabilities, 2k": Case(
        "SVC", use_synthetic_classes(2000, 40, n_classes=100), PROBABILITY
    ),
    "1% positives, 30k": Case(
        "SVC", use_synthetic_classes(30_000, 20, weights=[0.99], flip_y=0.001)
    ),
    "noise, 8k x 20": Case("SVC", use_noise(8000, 20)),
    "noise, 4k x 300": Case("SVC", use_noise(4000, 300)),
    "noise SVR, 8k x 5": Case("SVR", use_noise(8000, 5, is_regression=True)),
    "wide, 200 x 50k": Case("SVC", use_synthetic_classes(200, 50_000)),
    "wide, 1k x 10k": Case("SVC", use_synthetic_classes(1000, 10_000)),
    "wide linear, 500 x 20k": Case("SVC", use_synthetic_classes(500, 20_000), LINEAR),
    "a million sparse columns, 3k": Case("SVC", load_hashed_text),
    "C 1e-4, adult 10k": Case("SVC", use_public_rows("adult", 10_000), {"C": 1e-4}),
    "C 1e5, adult 3k": Case("SVC", use_public_rows("adult", 3000), {"C": 1e5}),
    "C 1e4 SVR, california 2k": Case("SVR", use_public_rows("california", 2000), {"C": 1e4}),
    "gamma 1e-6, adult 10k": Case("SVC", use_public_rows("adult", 10_000), {"gamma": 1e-6}),
    "gamma 100, adult 8k": Case("SVC", use_public_rows("adult", 8000), {"gamma": 100}),
    "gamma 100, letter 5k": Case("SVC", use_public_rows("letter", 5000), {"gamma": 100}),
}


def report_times(model: Any, case: Case, data: Data, report: Callable[[float], object]) -> None:
    """Report once it is warm, then the seconds to fit, and to predict."""
    X, y, X_test = data
    weights = np.random.default_rng(0).lognormal(size=len(y)) if case.is_weighted else None
    method = "predict_proba" if case.params.get("probability") else "predict"
    report(0.0)
    for call in (lambda: model.fit(X, y, weights), lambda: getattr(model, method)(X_test)):
        first = measure_best_time(call, 1)
        report(min(first, measure_best_time(call, 2)) if first < 0.5 else first)


def _run_baseline(baseline: str, case: Case, data: Data, pipe: Any) -> None:
    params = case.params | {"cache_size": 4000}
    if params.get("kernel") == "laplacian":
        params["kernel"] = partial(laplacian_kernel, gamma=params["gamma"])
    report_times(getattr(BASELINES[baseline], case.estimator_name)(**params), case, data, pipe.send)


def time_baseline(baseline: str, case: Case, data: Data, timeout: float) -> list[float]:
    """In a process that is killed at `timeout`, which is then reported as its fit time."""
    context = multiprocessing.get_context("fork")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=_run_baseline, args=(baseline, case, data, child_end))
    process.start()
    child_end.close()  # So that a baseline which fails ends the wait.
    parent_end.recv()
    timings = [parent_end.recv() if parent_end.poll(max(timeout, 1.5)) else max(timeout, 1.5)]
    timings.append(
        parent_end.recv() if timings[0] < max(timeout, 1.5) and parent_end.poll(2) else np.inf
    )
    process.kill()
    process.join()
    return timings


def main() -> None:
    print_environment()
    print_header(
        "Case",
        "Baseline",
        "Baseline fit, s",
        "Our fit, s",
        "Ratio",
        "Baseline predict, s",
        "Ours, s",
        "Ratio",
    )
    ratios = []
    for name, case in CASES.items():
        if sys.argv[1:] and not any(pattern in name for pattern in sys.argv[1:]):
            continue
        data, model = case.data(), getattr(widemargin, case.estimator_name)(**case.params)
        ours: list[float] = []
        report_times(model, case, data, ours.append)
        if max(ours) >= 0.5:  # It may have been compiling.
            report_times(model, case, data, ours.append)
        fit, predict = ours[-2:]
        timings: dict[str, list[float]] = {}
        for baseline in (
            name for name in reversed(BASELINES) if hasattr(BASELINES[name], case.estimator_name)
        ):
            timeout = min((timing[0] for timing in timings.values()), default=_BASELINE_TIMEOUT)
            timings[baseline] = time_baseline(baseline, case, data, timeout)
        baseline = min(timings, key=lambda key: timings[key][0])
        theirs = np.min(list(timings.values()), axis=0).tolist()
        ratios += [a / b for a, b in zip(theirs, (fit, predict), strict=True) if a > _MIN_SECONDS]
        name += "" if model.certificate_.converged else f" ({model.certificate_.reason})"
        print_row(
            name, baseline, theirs[0], fit, theirs[0] / fit, theirs[1], predict, theirs[1] / predict
        )
    print()
    print_target("The worst ratio where a baseline takes over 50 ms", min(ratios), minimum=1)


BASELINES = load_baseline_modules("svm")
if __name__ == "__main__":
    main()
