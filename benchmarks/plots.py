"""How long plots take from a fitted model to a PNG, and reports from an evaluation to a page."""

import io
from functools import partial

import benchdata
import pandas as pd
from harness import measure_best_time, print_environment, print_header, print_row
from matplotlib.figure import Figure
from sklearn import datasets

from widemargin import SVC, LogisticRegression, plot, report, workbench


def render_png(function, *arguments) -> None:
    figure = Figure(figsize=(7.2, 4.8), layout="constrained")
    function(*arguments, ax=figure.add_subplot())
    figure.savefig(io.BytesIO(), format="png")


def build_table(X, y) -> pd.DataFrame:
    return pd.DataFrame(X).add_prefix("x").assign(label=y)


def main() -> None:
    print_environment()
    moons = datasets.make_moons(300, noise=0.2, random_state=0)
    iris = datasets.load_iris(return_X_y=True)
    letter = benchdata.load("letter")[:2]
    large = datasets.make_classification(100_000, random_state=0)
    svm, logistic = SVC(C=10).fit(*letter), LogisticRegression().fit(*large)
    cases = [
        ("300 rows, 2 classes", plot.decision_regions, SVC().fit(*moons), *moons),
        ("iris", plot.decision_regions, SVC().fit(*iris), *iris),
        ("letter", plot.decision_regions, svm, *letter),
        ("letter", plot.confusion_matrix, svm, *letter),
        ("100,000 rows", plot.decision_regions, logistic, *large),
        ("100,000 rows", plot.roc_curve, logistic, *large),
        ("100,000 rows", plot.histograms, *large),
        ("100,000 rows", plot.scatter_matrix, *large),
    ]
    print_header("plot", "data", "seconds")
    for data, function, *arguments in cases:
        print_row(
            function.__name__, data, measure_best_time(partial(render_png, function, *arguments))
        )

    evaluations = {
        "iris": workbench.evaluate(build_table(*iris), model="svm", folds=2),
        "letter": workbench.evaluate(build_table(*letter), model="svm", C=10, folds=2),
        "100,000 rows": workbench.evaluate(build_table(*large), model="logistic", folds=2),
    }
    print()
    print_header("report", "plots", "seconds", "MB")
    for data, result in evaluations.items():
        size = len(report.html_of(result)) / 1e6
        seconds = measure_best_time(partial(report.html_of, result), repeats=2)
        print_row(data, len(report.pictures_of(result)), seconds, size)


if __name__ == "__main__":
    main()
