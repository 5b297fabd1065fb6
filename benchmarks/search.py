"""Searches and probabilities, against scikit-learn's searches over the fastest baseline.

python benchmarks/search.py [CASE ...]     such as grid-adult or tune-letter; all by default
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import benchdata
import numpy as np
from harness import (
    load_baseline_modules,
    measure_best_time,
    print_environment,
    print_header,
    print_row,
    print_target,
)
from kernel import compute_scale_gamma
from sklearn import linear_model, metrics, model_selection, svm

import widemargin

FOLDS, SCORE_TOLERANCE = 5, 0.002
C_VALUES, GAMMAS = np.geomspace(0.1, 100, 5), np.array([0.25, 1, 4])
LOGISTIC_C_VALUES = np.logspace(-4, 4, 10)  # LogisticRegressionCV's default.
GRID_ROWS = {"adult": 8000, "letter": None, "california": None}
TUNE_ROWS = {"adult": 8000, "letter": 8000, "california": 4000}
PROBABILITY = {
    "adult": (None, 1),
    "letter": (None, 10),
    "shuttle": (None, 10),
    "mnist": (10_000, 10),
}
LIBSVM_ROWS = 4000  # For its log loss: it would take minutes on all of them.


def load_rows(name: str, n_rows: int | None) -> tuple[Any, np.ndarray, Any, np.ndarray]:
    X, y, X_test, y_test = benchdata.load(name)
    return X[:n_rows], y[:n_rows], X_test, y_test


def create_model(module: Any, y: np.ndarray, **options: Any) -> Any:
    return (module.SVR if y.dtype.kind == "f" else module.SVC)(**options)


class Result(NamedTuple):
    seconds: float
    scores: np.ndarray

    def compute_distance(self, other: Result) -> float:
        return float(np.abs(self.scores - other.scores).max())


def time_search(search: Any, X: Any, y: np.ndarray, repeats: int = 3) -> Result:
    seconds = measure_best_time(partial(search.fit, X, y), repeats)
    if isinstance(search, linear_model.LogisticRegressionCV):
        return Result(seconds, search.scores_.mean(axis=0).ravel())
    return Result(seconds, search.cv_results_["mean_test_score"])


def select_kernel_baseline(X: Any, y: np.ndarray, grid: dict[str, Any]) -> tuple[str, Any]:
    """The faster baseline at the grid's center. scikit-learn gets a process for each core."""
    center = {name: np.median(values) for name, values in grid.items()}
    n_train, cores, entries = len(y) - len(y) // FOLDS, multiprocessing.cpu_count(), []
    for name, module in load_baseline_modules("svm").items():
        model, n_jobs = create_model(module, y, cache_size=4000), cores if module is svm else 1
        trial = create_model(module, y, cache_size=4000, **center)
        seconds = measure_best_time(
            lambda m=trial: m.fit(X[:n_train], y[:n_train]).predict(X[n_train:]), 2
        )
        search = model_selection.GridSearchCV(model, grid, cv=FOLDS, n_jobs=n_jobs)
        entries.append((seconds / n_jobs, name, search))
    return min(entries, key=lambda entry: entry[0])[1:]


def create_logistic_searches(solver: str, tol: float) -> dict[str, Any]:
    options = {"solver": solver, "tol": tol, "max_iter": 10_000}
    folds = {"cv": FOLDS, "n_jobs": multiprocessing.cpu_count(), "scoring": "accuracy"}
    return {
        "LogisticRegressionCV": linear_model.LogisticRegressionCV(
            Cs=LOGISTIC_C_VALUES, l1_ratios=(0,), use_legacy_attributes=False, **options, **folds
        ),
        "GridSearchCV": model_selection.GridSearchCV(
            linear_model.LogisticRegression(**options), {"C": LOGISTIC_C_VALUES}, **folds
        ),
    }


def print_comparison(case: str, ours: Result, name: str, baseline: Result, minimum: float) -> None:
    print_header("Case", "Fastest baseline", "Baseline, s", "Ours, s", "Largest score difference")
    print_row(case, name, baseline.seconds, ours.seconds, baseline.compute_distance(ours))
    print_target(case, baseline.seconds / ours.seconds, minimum=minimum)


def run_grid(name: str) -> None:
    X, y, *_ = load_rows(name, GRID_ROWS[name])
    values = {"C": C_VALUES, "gamma": GAMMAS * compute_scale_gamma(X)}
    ours = widemargin.GridSearchCV(create_model(widemargin, y), values, cv=FOLDS)
    baseline, search = select_kernel_baseline(X, y, values)
    ours.fit(X[:2000], y[:2000])
    print_comparison(
        f"grid-{name}", time_search(ours, X, y), baseline, time_search(search, X, y), 10
    )


def run_logistic(name: str) -> None:
    """Tighten each solver's tolerance until its scores agree, or it is no longer the fastest."""
    X, y, *_ = load_rows(name, None)
    search = widemargin.GridSearchCV(
        widemargin.LogisticRegression(), {"C": LOGISTIC_C_VALUES}, cv=FOLDS
    )
    ours, best = (
        time_search(search.fit(X[:2000], y[:2000]), X, y),
        ("", Result(np.inf, np.zeros(1))),
    )
    solvers = ["newton-cg", "lbfgs", "liblinear"]
    if X.shape[1] < 500:
        solvers.insert(0, "newton-cholesky")
    for search_class, solver in product(("LogisticRegressionCV", "GridSearchCV"), solvers):
        for tol in 10.0 ** -np.arange(2, 10):
            baseline = time_search(create_logistic_searches(solver, tol)[search_class], X, y, 1)
            if baseline.seconds > 1.3 * best[1].seconds:
                break
            if baseline.compute_distance(ours) <= SCORE_TOLERANCE:
                baseline = time_search(create_logistic_searches(solver, tol)[search_class], X, y)
                if baseline.seconds < best[1].seconds:
                    best = f"{search_class}, {solver}, tol {tol:g}", baseline
                break
    print_comparison(f"logistic-{name}", ours, *best, 4)


def run_tune(name: str) -> None:
    """Both are scored on the set's test rows. The grid is searched by our own GridSearchCV."""
    X, y, X_test, y_test = load_rows(name, TUNE_ROWS[name])
    values = {
        "C": np.geomspace(0.1, 300, 10),
        "gamma": np.geomspace(0.03, 30, 10) * compute_scale_gamma(X),
    }
    widemargin.tune(create_model(widemargin, y), X[:500], y[:500])
    print_header("Case", "Search", "Seconds", "Test score")
    for label, search in {
        "10 x 10 grid": widemargin.GridSearchCV(create_model(widemargin, y), values, cv=FOLDS).fit,
        "tune": partial(widemargin.tune, create_model(widemargin, y)),
    }.items():
        start_time = time.perf_counter()
        fitted = search(X, y)
        seconds = time.perf_counter() - start_time
        print_row(f"tune-{name}", label, seconds, f"{fitted.score(X_test, y_test):.4f}")


def run_probability(name: str) -> None:
    n_rows, C = PROBABILITY[name]
    X, y, X_test, y_test = load_rows(name, n_rows)
    options = {"C": C, "probability": True, "random_state": 0}
    is_known, losses = np.isin(y_test, y[:LIBSVM_ROWS]) & (np.arange(len(y_test)) < 4000), []
    for module in (widemargin, svm):
        model = module.SVC(**options).fit(X[:LIBSVM_ROWS], y[:LIBSVM_ROWS])
        probabilities = model.predict_proba(X_test[is_known])
        losses.append(
            f"{metrics.log_loss(y_test[is_known], probabilities, labels=model.classes_):.4f}"
        )
    plain, calibrated = (
        measure_best_time(partial(model.fit, X, y))
        for model in (widemargin.SVC(C=C), widemargin.SVC(**options))
    )
    print_header("Case", "Plain fit, s", "With probabilities, s", "Our log loss", "LIBSVM's")
    print_row(f"probability-{name}", plain, calibrated, *losses)
    print_target(f"probability-{name}", calibrated / plain, maximum=2.5)


CASES: dict[str, Callable[[], None]] = {
    f"{run.__name__.removeprefix('run_')}-{name}": partial(run, name)
    for run, names in (
        (run_grid, GRID_ROWS),
        (run_logistic, ("adult", "imdb")),
        (run_tune, TUNE_ROWS),
        (run_probability, PROBABILITY),
    )
    for name in names
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    cases = parser.parse_args().cases or CASES
    print_environment()
    warnings.simplefilter("ignore", FutureWarning)
    for case in cases:
        CASES[case]()
        print()


if __name__ == "__main__":
    main()
