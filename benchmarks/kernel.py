"""Kernel SVMs against the faster of scikit-learn and scikit-learn-intelex.

python benchmarks/kernel.py [CASE ...]     the ten headline cases by default
python benchmarks/kernel.py --unseen       other sets, sizes and values of C, not used for tuning
"""

from __future__ import annotations

import argparse
import multiprocessing
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import benchdata
import judge
import numpy as np
from harness import (
    load_baseline_modules,
    measure_best_time,
    print_environment,
    print_header,
    print_ratios,
    print_row,
)
from scipy import sparse

import widemargin
from widemargin.backends.cpu import smo
from widemargin.backends.cpu.blocks import BlasEvaluator
from widemargin.backends.cpu.fused import FusedEvaluator
from widemargin.backends.cpu.quantized import QuantizedEvaluator


class Case(NamedTuple):
    data: str
    C: float
    n_rows: int | None = None


HEADLINE = {
    "adult": Case("adult", 1),
    "adult-C100": Case("adult", 100),
    "letter": Case("letter", 10),
    "shuttle": Case("shuttle", 10),
    "california": Case("california", 10),
    "diamonds": Case("diamonds", 1),
    "flights": Case("flights", 1, 100_000),
    "mnist": Case("mnist", 10),
    "fashion": Case("fashion", 10),
    "imdb": Case("imdb", 1),
}
HELD_OUT = {
    "protein": Case("protein", 1),
    "protein-20k-C100": Case("protein", 100, 20_000),
    "adult-4k": Case("adult", 10, 4_000),
    "letter-4k": Case("letter", 1, 4_000),
    "california-4k": Case("california", 1, 4_000),
    "diamonds-8k-C10": Case("diamonds", 10, 8_000),
    "flights-10k-C10": Case("flights", 10, 10_000),
    "fashion-5k": Case("fashion", 1, 5_000),
    "imdb-5k-C10": Case("imdb", 10, 5_000),
}
_BASELINE_CACHE_MB = 4000


def compute_scale_gamma(X: Any) -> float:
    X = X.astype(np.float64)
    variance = X.multiply(X).mean() - X.mean() ** 2 if sparse.issparse(X) else X.var()
    return float(1 / (X.shape[1] * variance))


def load_case(case: Case) -> tuple[Any, np.ndarray, Any]:
    X, y, X_test, _ = benchdata.load(case.data)
    return X[: case.n_rows], y[: case.n_rows], X_test


def measure_model(model: Any, X: Any, y: np.ndarray, X_test: Any) -> tuple[float, float, float]:
    """Seconds to fit and to predict, and the judge's KKT violation over tol."""
    warm_up_rows = slice(None, None, max(1, len(y) // 3000))
    measure_best_time(lambda: model.fit(X[warm_up_rows], y[warm_up_rows]).predict(X_test), 1)
    fit = measure_best_time(lambda: model.fit(X, y))
    predict = measure_best_time(lambda: model.predict(X_test))
    violation = (judge.check_svr if y.dtype.kind == "f" else judge.check_svc)(model, X, y)[1]
    return fit, predict, violation / model.tol


def create_model(module: Any, case: Case, X: Any, y: np.ndarray, **options: Any) -> Any:
    model_class = module.SVR if y.dtype.kind == "f" else module.SVC
    return model_class(C=case.C, gamma=compute_scale_gamma(X), **options)


def _fit_scikit_learn(case: Case, start_event: Any) -> None:
    from sklearn import svm

    X, y, _ = load_case(case)
    model = create_model(svm, case, X, y, cache_size=_BASELINE_CACHE_MB)
    start_event.set()
    model.fit(X, y)


def scikit_learn_finishes_within(case: Case, seconds: float) -> bool:
    """It can take an hour, so it runs in a process that is killed after `seconds`."""
    context = multiprocessing.get_context("spawn")
    start_event = context.Event()
    process = context.Process(target=_fit_scikit_learn, args=(case, start_event))
    process.start()
    start_event.wait(120)
    process.join(seconds + 1)
    has_finished = not process.is_alive()
    process.kill()
    process.join()
    return has_finished


@contextmanager
def count_kernel_values() -> Iterator[list[int]]:
    """Count the kernel values that are computed: in blocks, and by SMO as it needs them."""
    counts: list[int] = []

    def wrap_evaluator(method: Any) -> Any:
        def count_values(self: Any, jobs: np.ndarray, *args: Any) -> None:
            counts.append(int((jobs[:, 1] - jobs[:, 0]) @ (jobs[:, 3] - jobs[:, 2])))
            method(self, jobs, *args)

        return count_values

    def optimize(problems: Any, first: int, last: int, *args: Any, run: Any = smo.optimize) -> None:
        progress, *_, lazy, _, space = args
        for p in np.flatnonzero(progress.is_unfinished[first:last]) + first:
            run(problems, p, p + 1, *args)
            size = problems.offsets[p + 1] - problems.offsets[p]
            counts.append(0 if lazy is None else size * (space.row_starts[:size] >= 0).sum())

    with ExitStack() as stack:
        stack.enter_context(patch.object(smo, "optimize", optimize))
        for model_class, name in product(
            (FusedEvaluator, BlasEvaluator, QuantizedEvaluator), ("fill", "accumulate")
        ):
            stack.enter_context(
                patch.object(model_class, name, wrap_evaluator(getattr(model_class, name)))
            )
        yield counts


def compute_floor_ratio(model: Any, X: Any, y: np.ndarray) -> float:
    """Kernel values computed, over one for each (support vector, row) pair of each binary model."""
    with count_kernel_values() as counts:
        model.fit(X, y)
    if y.dtype.kind == "f":
        return sum(counts) / (len(model.support_) * len(y))
    sizes, support_classes = np.bincount(y), y[model.support_]
    other_class, column = model.dual_coef_.nonzero()
    return (
        sum(counts)
        / (
            sizes[support_classes[column]]
            + sizes[other_class + (other_class >= support_classes[column])]
        ).sum()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(HEADLINE | HELD_OUT))
    parser.add_argument("--unseen", action="store_true")
    args = parser.parse_args()
    print_environment()
    baselines = load_baseline_modules("svm")
    print_header(
        "Case", "Baseline", "Baseline fit, s", "Our fit, s", "Ratio", "Predict ratio",
        "Baseline KKT / tol", "Our KKT / tol", "Verdict", "Floors",
    )  # fmt: skip
    fit_ratios, predict_ratios = [], []
    for name in args.cases or (HELD_OUT if args.unseen else HEADLINE):
        case = (HEADLINE | HELD_OUT)[name]
        X, y, X_test = load_case(case)
        model = create_model(widemargin, case, X, y)
        fit, predict, violation = measure_model(model, X, y, X_test)
        results: dict[str, tuple[float, float, float]] = {}
        for baseline, module in reversed(baselines.items()):
            if not results or scikit_learn_finishes_within(case, results["intelex"][0]):
                baseline_model = create_model(module, case, X, y, cache_size=_BASELINE_CACHE_MB)
                results[baseline] = measure_model(baseline_model, X, y, X_test)
        baseline = min(results, key=lambda key: results[key][0])
        fit_ratios.append(results[baseline][0] / fit)
        predict_ratios.append(min(result[1] for result in results.values()) / predict)
        verdict = "exact" if violation <= 2 and model.certificate_.converged else "INEXACT"
        print_row(
            name, baseline, results[baseline][0], fit, fit_ratios[-1], predict_ratios[-1],
            results[baseline][2], violation, verdict, compute_floor_ratio(model, X, y),
        )  # fmt: skip
    print()
    print_ratios("Fit", fit_ratios, min_mean=5, min_worst=2.5)
    print_ratios("Predict", predict_ratios, min_mean=2)


if __name__ == "__main__":
    main()
