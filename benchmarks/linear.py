"""Linear models at our defaults, against the fastest baseline within 1e-4 of the optimum.

    python benchmarks/linear.py [CASE ...]     such as adult-hinge; all cases by default

linear_baselines.py says how the baselines are timed.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial

import benchdata
import judge
import numpy as np
from harness import (
    measure_best_time,
    print_environment,
    print_header,
    print_ratios,
    print_row,
    print_target,
)
from linear_baselines import MAX_SUBOPTIMALITY, Problem, find_fastest_baseline, measure_our_fit
from sklearn import datasets, svm

import widemargin

L2_CASES = [
    *(
        f"{data}-{loss}"
        for data in ("adult", "flights", "letter", "imdb")
        for loss in ("logistic", "squared_hinge", "hinge")
    ),
    "mnist-logistic",
]
L1_CASES = ["adult-l1", "imdb-l1"]
_TIMEOUT_SECONDS = 60.0
_MAX_SMO_STEPS = 10**7  # Or else scikit-learn could take hours on a raw table.


def run_case(case: str) -> float:
    data, loss = case.split("-")
    X, y, *_ = benchdata.load(data)
    problem = Problem(X, y, "logistic", 1.0) if loss == "l1" else Problem(X, y, loss)
    model, seconds, optimum, suboptimality = measure_our_fit(problem, 1e-8)
    baseline_seconds, baseline = find_fastest_baseline(
        problem, optimum, _TIMEOUT_SECONDS, is_thorough=True
    )
    verdict = (
        "exact"
        if suboptimality <= MAX_SUBOPTIMALITY and model.certificate_.converged
        else "INEXACT"
    )
    print_row(
        case,
        baseline,
        baseline_seconds,
        seconds,
        baseline_seconds / seconds,
        suboptimality,
        verdict,
        model.certificate_.method,
    )
    return baseline_seconds / seconds


def iter_raw_tables() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    import pandas as pd

    yield "breast cancer", *datasets.load_breast_cancer(return_X_y=True)
    yield "wine", *datasets.load_wine(return_X_y=True)
    for name, n_rows in (("flights", 200), ("protein", 2000), ("protein", 4000)):
        benchdata.build(name)
        frame = pd.read_csv(benchdata.CACHE / "raw" / name / "train.csv", nrows=n_rows)
        X = pd.get_dummies(frame.iloc[:, :-1]).to_numpy(float)
        yield f"{name}, {n_rows:,} rows", X, frame.iloc[:, -1].to_numpy()


def run_linear_kernel() -> None:
    print_header(
        "Raw table", "scikit-learn, s", "Our fit, s", "Ratio", "Its KKT / tol", "Our KKT / tol"
    )
    ratios = []
    for name, X, y in iter_raw_tables():
        options = {"kernel": "linear", "gamma": 1.0}
        models = [svm.SVC(max_iter=_MAX_SMO_STEPS, **options), widemargin.SVC(**options)]
        baseline_seconds, our_seconds = (
            measure_best_time(partial(model.fit, X, y)) for model in models
        )
        ratios.append(baseline_seconds / our_seconds)
        print_row(
            name,
            baseline_seconds,
            our_seconds,
            ratios[-1],
            *(judge.check_svc(m, X, y)[1] / m.tol for m in models),
        )
    print()
    print_target("Linear kernel, worst case", min(ratios), minimum=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=", ".join(L2_CASES + L1_CASES) + ", raw"
    )
    cases = parser.parse_args().cases or [*L2_CASES, *L1_CASES, "raw"]
    print_environment()
    print_header(
        "Case",
        "Fastest baseline",
        "Baseline, s",
        "Our fit, s",
        "Ratio",
        "Our excess",
        "Verdict",
        "Method",
    )
    ratios = {case: run_case(case) for case in cases if case != "raw"}
    print()
    if l2 := [ratios[case] for case in L2_CASES if case in ratios]:
        print_ratios("L2", l2, min_mean=3, min_worst=1.2)
    for case, minimum in {"mnist-logistic": 8, **dict.fromkeys(L1_CASES, 2)}.items():
        if case in ratios:
            print_target(case, ratios[case], minimum=minimum)
    if "raw" in cases:
        print()
        run_linear_kernel()


if __name__ == "__main__":
    main()
