"""Small jobs against scikit-learn: an iris fit, a single row's prediction, and a whole process."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from functools import partial

import benchdata
from harness import measure_best_time, print_environment, print_target
from sklearn import datasets, svm

import widemargin

_PROGRAM = (
    "from sklearn.datasets import load_iris; from {} import SVC; "
    "SVC().fit(*load_iris(return_X_y=True))"
)


def time_process(module: str, repeats: int, **environment: str) -> float:
    command = [sys.executable, "-c", _PROGRAM.format(module)]
    run = partial(subprocess.run, command, check=True, env=os.environ | environment)
    return min(measure_best_time(run, 1) for _ in range(repeats))


def main() -> None:
    print_environment()
    iris = datasets.load_iris(return_X_y=True)
    our_seconds, baseline_seconds = (
        measure_best_time(partial(candidate.SVC().fit, *iris), 500)
        for candidate in (widemargin, svm)
    )
    print_target(f"iris fit, {our_seconds * 1e3:.2f} ms", our_seconds / baseline_seconds, maximum=2)

    for name in ("iris", "shuttle", "letter", "california", "adult", "mnist", "imdb"):
        X, y = iris if name == "iris" else (array[:20_000] for array in benchdata.load(name)[:2])
        model = (widemargin.SVR if y.dtype.kind == "f" else widemargin.SVC)().fit(X, y)
        models = (model, model.to_sklearn())
        our_seconds, baseline_seconds = (
            measure_best_time(partial(candidate.predict, X[:1]), 200) for candidate in models
        )
        print_target(
            f"one row of {name}, {our_seconds * 1e3:.2f} ms",
            our_seconds / baseline_seconds,
            maximum=1,
        )

    baseline_seconds = time_process("sklearn.svm", 5)
    with tempfile.TemporaryDirectory() as cache:
        cold_seconds = time_process("widemargin", 1, NUMBA_CACHE_DIR=cache)
        warm_seconds = time_process("widemargin", 5, NUMBA_CACHE_DIR=cache)
    print_target(
        f"whole process, {warm_seconds:.2f} s", warm_seconds / baseline_seconds, maximum=1.6
    )
    print_target(
        f"whole process with compilation, {cold_seconds:.1f} s",
        cold_seconds / baseline_seconds,
        maximum=8,
    )


if __name__ == "__main__":
    main()
