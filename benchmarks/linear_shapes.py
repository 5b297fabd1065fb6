"""Every linear loss, penalty and kind of input, and extreme shapes, beside the fastest baseline.

    python benchmarks/linear_shapes.py [PATTERN ...]     the cases whose names contain one of these

The worst ratio counts the cases where the baseline takes more than 50 ms. A baseline is killed once
it has taken 1.5 times as long as we do, so "over 1.5" says no more than that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import benchdata
import numpy as np
import pandas as pd
from harness import measure_best_time, print_environment, print_header, print_row, print_target
from linear_baselines import (
    MAX_SUBOPTIMALITY,
    Problem,
    find_fastest_baseline,
    load_linear_modules,
    measure_our_fit,
    time_in_subprocess,
)
from scipy import sparse
from sklearn import datasets

_MIN_SECONDS, _TIMEOUT_FACTOR = 0.05, 1.5
Data = Callable[[], tuple[Any, np.ndarray]]


def use_public_rows(name: str, n_rows: int, convert: Callable[[Any], Any] = lambda X: X) -> Data:
    """The last training rows of a public set."""

    def load() -> tuple[Any, np.ndarray]:
        X, y, *_ = benchdata.load(name)
        return convert(X[-n_rows:]), y[-n_rows:]

    return load


def use_synthetic_classes(n_rows: int, n_columns: int, **options: Any) -> Data:
    options.setdefault("n_informative", min(n_columns - 2, 20))
    return partial(datasets.make_classification, n_rows, n_columns, random_state=0, **options)


def use_synthetic_regression(n_rows: int, n_columns: int) -> Data:
    def make() -> tuple[Any, np.ndarray]:
        X, y = datasets.make_regression(n_rows, n_columns, noise=50, random_state=0)
        return X, y / y.std()

    return make


def use_noise(n_rows: int, n_columns: int, n_classes: int = 2) -> Data:
    generator = np.random.default_rng(0)
    return lambda: (
        generator.normal(size=(n_rows, n_columns)),
        generator.integers(n_classes, size=n_rows),
    )


def use_topics(n_rows: int, n_columns: int, n_classes: int, n_words: int = 60) -> Data:
    """Documents of unit length whose words follow Zipf's law, some in their class's own order."""

    def make() -> tuple[Any, np.ndarray]:
        generator, shape = np.random.default_rng(0), (n_rows, n_words)
        y, ranks = generator.integers(n_classes, size=n_rows), n_columns ** generator.random(shape)
        words = (ranks.astype(int) + (generator.random(shape) < 0.1) * 97 * y[:, None]) * 7919
        coordinates = np.arange(n_rows).repeat(n_words), words.ravel() % n_columns
        X = sparse.csr_matrix((np.log1p(ranks).ravel(), coordinates), (n_rows, n_columns))
        return sparse.csr_matrix(sparse.diags(1 / sparse.linalg.norm(X, axis=1)) @ X), y

    return make


DIGITS, WINE = (partial(f, return_X_y=True) for f in (datasets.load_digits, datasets.load_wine))
LOGISTIC, SQUARED, HINGE, CRAMMER_SINGER = "logistic", "squared_hinge", "hinge", "crammer_singer"
SVR, SQUARED_SVR = "epsilon_insensitive", "squared_epsilon_insensitive"
L1, ELASTIC_NET, WEIGHTED = {"l1_ratio": 1.0}, {"l1_ratio": 0.5}, {"weights": True}
FITS: dict[str, tuple[Any, ...]] = {
    "logistic, float64 protein 100k": (use_public_rows("protein", 100_000, np.float64), LOGISTIC),
    "logistic, DataFrame flights 100k": (
        use_public_rows("flights", 100_000, pd.DataFrame),
        LOGISTIC,
    ),
    "logistic, weighted adult": (use_public_rows("adult", 30_000), LOGISTIC, WEIGHTED),
    "logistic, 1M x 10": (use_synthetic_classes(1_000_000, 10), LOGISTIC),
    "logistic, 1% positives 200k x 40": (
        use_synthetic_classes(200_000, 40, weights=[0.99]),
        LOGISTIC,
    ),
    "logistic, noise 20k x 500": (use_noise(20_000, 500), LOGISTIC),
    "logistic, wide 500 x 20k": (use_synthetic_classes(500, 20_000), LOGISTIC),
    "logistic, a million columns": (use_topics(50_000, 10**6, 2), LOGISTIC),
    "logistic, C 1e-4 synthetic 100k x 100": (
        use_synthetic_classes(100_000, 100),
        LOGISTIC,
        {"C": 1e-4},
    ),
    "logistic, C 1e4 imdb 10k": (use_public_rows("imdb", 10_000), LOGISTIC, {"C": 1e4}),
    "softmax, raw digits": (DIGITS, LOGISTIC),
    "softmax, shuttle": (use_public_rows("shuttle", 40_000), LOGISTIC),
    "softmax, fashion 3k": (use_public_rows("fashion", 3000), LOGISTIC),
    "softmax, 100 classes 10k x 50": (use_synthetic_classes(10_000, 50, n_classes=100), LOGISTIC),
    "softmax, noise 50k x 50": (use_noise(50_000, 50, 5), LOGISTIC),
    "softmax, wide 300 x 10k": (use_synthetic_classes(300, 10_000, n_classes=5), LOGISTIC),
    "softmax, 20 topics 10k": (use_topics(10_000, 30_000, 20), LOGISTIC),
    "L1 logistic, synthetic 20k x 300": (use_synthetic_classes(20_000, 300), LOGISTIC, L1),
    "L1 logistic, wide 500 x 10k": (use_synthetic_classes(500, 10_000), LOGISTIC, L1),
    "L1 logistic, a million columns": (use_topics(50_000, 10**6, 2), LOGISTIC, L1 | {"C": 10}),
    "L1 softmax, mnist 2k": (use_public_rows("mnist", 2000), LOGISTIC, L1 | {"C": 0.3}),
    "L1 softmax, 10 topics 5k": (use_topics(5000, 20_000, 10), LOGISTIC, L1),
    "elastic net, imdb 10k": (use_public_rows("imdb", 10_000), LOGISTIC, ELASTIC_NET),
    "elastic net, letter 8k": (use_public_rows("letter", 8000), LOGISTIC, ELASTIC_NET),
    "squared hinge, synthetic 200k x 50": (use_synthetic_classes(200_000, 50), SQUARED),
    "squared hinge, mnist 4k": (use_public_rows("mnist", 4000), SQUARED),
    "squared hinge, 100 classes 10k x 50": (
        use_synthetic_classes(10_000, 50, n_classes=100),
        SQUARED,
    ),
    "squared hinge, wide 500 x 20k": (use_synthetic_classes(500, 20_000), SQUARED),
    "squared hinge, 20 topics 10k": (use_topics(10_000, 30_000, 20), SQUARED),
    "squared hinge, a million columns": (use_topics(50_000, 10**6, 2), SQUARED),
    "squared hinge, C 1e3 imdb 10k": (use_public_rows("imdb", 10_000), SQUARED, {"C": 1e3}),
    "L1 squared hinge, imdb": (use_public_rows("imdb", 25_000), SQUARED, L1),
    "L1 squared hinge, 10 topics 5k": (use_topics(5000, 20_000, 10), SQUARED, L1),
    "L1 squared hinge, mnist 2k": (use_public_rows("mnist", 2000), SQUARED, L1 | {"C": 0.1}),
    "hinge, weighted protein 50k": (use_public_rows("protein", 50_000), HINGE, WEIGHTED),
    "hinge, sparse adult, C 0.01": (
        use_public_rows("adult", 30_000, sparse.csr_matrix),
        HINGE,
        {"C": 0.01},
    ),
    "hinge, C 1e-4 synthetic 200k x 50": (use_synthetic_classes(200_000, 50), HINGE, {"C": 1e-4}),
    "hinge, C 1e3 synthetic 5k x 30": (use_synthetic_classes(5000, 30), HINGE, {"C": 1e3}),
    "hinge, noise 10k x 100": (use_noise(10_000, 100), HINGE),
    "hinge, mnist 3k": (use_public_rows("mnist", 3000), HINGE),
    "hinge, wide 500 x 20k": (use_synthetic_classes(500, 20_000), HINGE),
    "hinge, 20 topics 10k": (use_topics(10_000, 30_000, 20), HINGE),
    "Crammer-Singer, raw wine": (WINE, CRAMMER_SINGER),
    "Crammer-Singer, raw digits": (DIGITS, CRAMMER_SINGER),
    "Crammer-Singer, letter 8k": (use_public_rows("letter", 8000), CRAMMER_SINGER),
    "Crammer-Singer, mnist 2k": (use_public_rows("mnist", 2000), CRAMMER_SINGER),
    "Crammer-Singer, wide 300 x 10k": (
        use_synthetic_classes(300, 10_000, n_classes=5),
        CRAMMER_SINGER,
    ),
    "Crammer-Singer, 20 topics 10k": (use_topics(10_000, 30_000, 20), CRAMMER_SINGER),
    "SVR, diamonds": (use_public_rows("diamonds", 40_000), SVR),
    "SVR, wide 500 x 10k": (use_synthetic_regression(500, 10_000), SVR),
    "SVR, imdb 10k": (use_public_rows("imdb", 10_000), SVR),
    "squared SVR, 100k x 100": (use_synthetic_regression(100_000, 100), SQUARED_SVR),
}
PREDICTIONS: dict[str, Data] = {
    "1M x 50": use_synthetic_classes(1_000_000, 50),
    "float32 mnist": use_public_rows("mnist", 60_000),
    "DataFrame flights": use_public_rows("flights", 250_000, pd.DataFrame),
    "100 classes 200k x 50": use_synthetic_classes(200_000, 50, n_classes=100),
    "20 topics 100k": use_topics(100_000, 30_000, 20),
}


def create_problem(name: str) -> Problem:
    data, loss, options = (*FITS[name], {})[:3]
    X, y = data()
    weights = np.random.default_rng(0).lognormal(size=len(y)) if "weights" in options else None
    return Problem(X, y, loss, **options | {"weights": weights})


def print_comparison(
    name: str, baseline: str, baseline_seconds: float, our_seconds: float, *other_cells: object
) -> float:
    """The ratio, or infinity where the baseline is under 50 ms."""
    has_timed_out = baseline == "none in time"
    ratio = (
        f"over {baseline_seconds / our_seconds:.2g}"
        if has_timed_out
        else baseline_seconds / our_seconds
    )
    print_row(
        name, baseline, "" if has_timed_out else baseline_seconds, our_seconds, ratio, *other_cells
    )
    return baseline_seconds / our_seconds if baseline_seconds >= _MIN_SECONDS else np.inf


def run_fit(name: str) -> float:
    model, seconds, optimum, suboptimality = measure_our_fit(problem := create_problem(name), 1e-6)
    timeout = max(_TIMEOUT_FACTOR * seconds, _MIN_SECONDS)
    baseline_seconds, baseline = find_fastest_baseline(problem, optimum, timeout, is_thorough=False)
    is_exact = suboptimality <= MAX_SUBOPTIMALITY and model.certificate_.converged
    return print_comparison(
        name, baseline, baseline_seconds, seconds, suboptimality if is_exact else "INEXACT"
    )


def run_predictions(name: str) -> list[float]:
    X, y = PREDICTIONS[name]()
    problem, ratios = Problem(X[:2000], y[:2000], LOGISTIC), []
    model = problem.fit(problem.create_estimator())
    for method in ("predict", "predict_proba"):
        baselines = []
        for baseline, library in load_linear_modules().items():
            fitted_models: list[Any] = []

            def call(
                fitted_models: Any = fitted_models, library: Any = library, method: str = method
            ) -> None:
                if (
                    not fitted_models
                ):  # Only the second call counts. Threads started here would not fork.
                    fitted_models.append(problem.fit(problem.create_estimator(library, max_iter=2)))
                getattr(fitted_models[0], method)(X)

            baselines.append((time_in_subprocess(call, 10.0)[0], baseline))
        our_seconds = measure_best_time(partial(getattr(model, method), X))
        ratios.append(print_comparison(f"{method}, {name}", *min(baselines)[::-1], our_seconds, ""))
    return ratios


def is_selected(name: str) -> bool:
    return any(pattern in name for pattern in sys.argv[1:] or [""])


def main() -> None:
    print_environment()
    print_header("Case", "Fastest baseline", "Baseline, s", "Ours, s", "Ratio", "Our excess")
    ratios = [run_fit(name) for name in FITS if is_selected(name)]
    for name in PREDICTIONS:
        ratios += run_predictions(name) if is_selected(f"predict, {name}") else []
    print()
    print_target("Worst case over 50 ms", min(ratios), minimum=1)


if __name__ == "__main__":
    main()
