"""The commands: accuracy against Weka's, and time from start to exit against a script's.

Weka's figures are for version 3.9.7: the best of SMO, RBF SMO and Logistic at their defaults.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import benchdata
import numpy as np
import pandas as pd
import pyarrow.csv
from harness import print_environment, print_header, print_row
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.svm import SVC, SVR

from widemargin import workbench

WEKA_ACCURACY = {
    "iris": 96.0,
    "diabetes": 77.3,
    "credit-g": 75.2,
    "vote": 96.1,
    "labor": 93.0,
    "soybean": 93.9,
    "glass": 64.5,
    "ionosphere": 88.9,
    "breast-cancer": 70.3,
    "segment-challenge": 96.1,
}
OTHER_SETS = ("letter", "shuttle", "california", "diamonds", "imdb", "flights", "protein")
SAMPLE, C_VALUES = 1_000, [0.1, 1, 10, 100]
OURS, SCRIPT = ("-m", "widemargin"), (Path(__file__).with_name("workbench_baseline.py"),)
# The models that scikit-learn can train in reasonable time, by the number of rows.
MODELS_BY_ROW_COUNT = {
    1_000: ("auto", "svm", "linear-svm", "logistic", "descent"),
    10_000: ("svm",),
    300_000: ("linear-svm", "logistic"),
}
# A process's peak memory starts from its parent's, so a small parent starts each one.
LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - started, usage.ru_maxrss / 1024, file=sys.stderr)
sys.exit(status != 0)
"""


class Run(NamedTuple):
    output: str
    seconds: float
    megabytes: float


def run_command(*arguments: object, program: tuple[object, ...] = OURS) -> Run:
    command_line = [
        sys.executable,
        "-c",
        LAUNCHER,
        sys.executable,
        *map(str, (*program, *arguments)),
    ]
    process = subprocess.run(command_line, check=True, capture_output=True, text=True)
    return Run(process.stdout, *map(float, process.stderr.split()[-2:]))


def run_evaluate(*arguments: object) -> tuple[dict[str, Any], float]:
    output, seconds, _ = run_command("evaluate", *arguments, "--json")
    return json.loads(output), seconds


def evaluate_on_test_file(name: str, *flags: object) -> tuple[dict[str, Any], float]:
    benchdata.build(name)
    directory = benchdata.CACHE / "raw" / name
    files = "train.csv", "test.csv"
    if name == "mnist":
        files = "train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte.gz"
    return run_evaluate(directory / files[0], "--test", directory / files[1], *flags)


def print_target(name: str, value: float, target: str, is_met: bool) -> None:
    print(f"- {name}: {value:.4g} (target {target}: {'met' if is_met else 'MISSED'})", flush=True)


def report_accuracy(examples: Path, seed: int) -> None:
    print_header("ten-fold accuracy", "ours", "Weka", "lead", "seconds")
    leads = []
    for name, baseline in WEKA_ACCURACY.items():
        result, seconds = run_evaluate(examples / f"{name}.arff", "--seed", seed)
        leads.append((ours := 100 * result["metrics"]["accuracy"]) - baseline)
        print_row(name, ours, baseline, f"{leads[-1]:+.1f}", seconds)
    print()
    print_target("mean lead in points", mean(leads), "at least 1", mean(leads) >= 1)
    rmse = run_evaluate(examples / "cpu.with.vendor.arff", "--seed", seed)[0]["metrics"]["rmse"]
    print_target("cpu.with.vendor, RMSE", rmse, "under 64.2", rmse < 64.2)
    train, test = (examples / f"ReutersCorn-{split}.arff" for split in ("train", "test"))
    kappa = run_evaluate(train, "--test", test, "--seed", seed)[0]["metrics"]["kappa"]
    print_target("ReutersCorn, kappa", kappa, "over 0.754", kappa > 0.754)


def report_times(examples: Path) -> None:
    seconds = min(run_command("--help")[1] for _ in range(3))
    print_target("--help, seconds", seconds, "under 0.5", seconds < 0.5)
    seconds = min(run_evaluate(examples / "iris.arff")[1] for _ in range(3))
    print_target("iris, seconds", seconds, "3", seconds <= 3)
    result, seconds = evaluate_on_test_file("adult")
    percentage = 100 * result["metrics"]["accuracy"]
    print_target("Adult, accuracy", percentage, "over 84.8", percentage > 84.8)
    print_target("Adult, seconds", seconds, "30", seconds <= 30)
    result, seconds = evaluate_on_test_file("mnist", "--model", "svm", "--C", 10)
    percentage = 100 * result["metrics"]["accuracy"]
    print_target(
        "MNIST with --model svm --C 10, accuracy", percentage, "about 98.4", percentage >= 98.3
    )
    print(f"- MNIST, seconds: {result['model']['seconds']:.1f} to train, {seconds:.1f} in all")


def report_other_sets() -> None:
    print_header("on the test file", "rows", "model", "accuracy or R2", "seconds")
    for name in OTHER_SETS:
        result, seconds = evaluate_on_test_file(name)
        model, metrics = result["model"], result["metrics"]
        model_name = model["parameters"].get("kernel", model["name"])
        score = metrics.get("accuracy") or metrics["r2"]
        print_row(name, f"{result['rows']['used']:,}", model_name, f"{score:.4f}", seconds)


def compute_grid_search_score(
    result: workbench.Evaluation, train: pd.DataFrame, test: pd.DataFrame
) -> float:
    """Of scikit-learn's search over RBF and linear models, on the same encoded columns."""
    X, X_test = (result.model.transform(rows) for rows in (train, test))
    y, y_test = (rows.iloc[:, -1] for rows in (train, test))
    kernel, linear = SVC(), {"model": [LogisticRegression(max_iter=1000)], "model__C": C_VALUES}
    if not result.labels:
        kernel, linear = SVR(), {"model": [Ridge()], "model__alpha": C_VALUES}
        y, y_test = ((values - y.mean()) / y.std() for values in (y, y_test))
    grid = [{"model__C": C_VALUES, "model__gamma": [0.001, 0.01, 0.1, 1]}, linear]
    search = GridSearchCV(Pipeline([("model", kernel)]), grid, cv=KFold(5))
    return search.fit(X, y).score(X_test, y_test)


def compare_with_grid_search() -> None:
    print_header(f"trained on {SAMPLE:,} rows, accuracy or R2", "auto", "grid search")
    for name in ("adult", *(name for name in OTHER_SETS if name != "imdb")):
        benchdata.build(name)
        train, test = (
            pd.read_csv(benchdata.CACHE / "raw" / name / file).sample(size, random_state=0)
            for file, size in (("train.csv", SAMPLE), ("test.csv", 4 * SAMPLE))
        )
        result = workbench.evaluate(train, test)
        ours = result.metrics["accuracy" if result.labels else "r2"]
        print_row(name, f"{ours:.3f}", f"{compute_grid_search_score(result, train, test):.3f}")


def generate_table(
    n_rows: int,
    n_numbers: int = 12,
    class_fractions: tuple[float, ...] = (0.5, 0.3, 0.2),
    seed: int = 0,
) -> pd.DataFrame:
    """Numbers with a few missing values, three categorical columns, and a class."""
    generator, parameter_generator = np.random.default_rng(seed), np.random.default_rng(99)
    y = generator.choice(len(class_fractions), n_rows, p=class_fractions)
    centers = parameter_generator.normal(size=(len(class_fractions), n_numbers)) * min(
        0.6, 3 / n_numbers**0.5
    )
    numbers = centers[y] + generator.normal(size=(n_rows, n_numbers))
    numbers[:, 0] *= 1 + y % 3
    numbers[generator.random(n_rows) < 0.02, 1] = np.nan
    table = pd.DataFrame(
        (numbers * parameter_generator.uniform(1, 100, n_numbers)).round(3)
    ).add_prefix("x")
    category_codes = {f"kind{n}": (y + generator.geometric(2 / n, n_rows)) % n for n in (3, 8, 20)}
    category_codes["class"] = y
    names = np.array([f"c{k}" for k in range(max(len(class_fractions), 20))])
    return pd.concat(
        [table, pd.DataFrame({key: names[codes] for key, codes in category_codes.items()})], axis=1
    )


def write_files(directory: Path, n_rows: int, **shape: Any) -> list[Path]:
    """A training and a test file, each of this many rows."""
    files = [directory / "train.csv", directory / "test.csv"]
    for seed, file in enumerate(files):
        pyarrow.csv.write_csv(
            pyarrow.table(generate_table(n_rows, seed=seed, **shape)),
            file,
            pyarrow.csv.WriteOptions(quoting_style="none"),
        )
    return files


def get_our_steps(model_name: str, train: Path, test: Path) -> dict[str, tuple[object, ...]]:
    model, output = train.with_name("model.wm"), train.with_name("out.csv")
    return {
        "train": ("train", train, "--model", model_name, "-o", model),
        "evaluate": ("evaluate", train, "--model", model_name, "--test", test),
        "predict": ("predict", model, test, "-o", output),
        "with probabilities": ("predict", model, test, "-o", output, "--probabilities"),
    }


def get_script_steps(model_name: str, train: Path, test: Path) -> dict[str, tuple[object, ...]]:
    model, output = train.with_name("model.joblib"), train.with_name("out.csv")
    steps: dict[str, tuple[object, ...]] = {
        "train": ("train", model_name, train, model),
        "evaluate": ("evaluate", model_name, train, test),
        "predict": ("predict", model, test, output),
    }
    if model_name != "auto":  # Its search over SVMs has no probabilities.
        steps["with probabilities"] = (*steps["predict"], "--probabilities")
    return steps


def compare_with_script(directory: Path, sizes: list[int]) -> None:
    print_header("seconds, ours / script", "rows", *get_our_steps("", directory, directory))
    for n_rows in sizes:
        files = write_files(directory, n_rows)
        for model_name in MODELS_BY_ROW_COUNT[n_rows]:
            cells, script = [], get_script_steps(model_name, *files)
            for step, arguments in get_our_steps(model_name, *files).items():
                ours = run_command(*arguments).seconds
                baseline = step in script and run_command(*script[step], program=SCRIPT).seconds
                cells.append(f"{ours:.2f} / " + (f"{baseline:.2f}" if baseline else "-"))
            print_row(model_name, f"{n_rows:,}", *cells)


def report_growth(directory: Path) -> None:
    shapes: dict[str, tuple[str, int, dict[str, Any]]] = {
        "100,000 rows": ("logistic", 100_000, {}),
        "1,000,000 rows": ("logistic", 1_000_000, {}),
        "1,000,000 rows, 1% positives": ("auto", 1_000_000, {"class_fractions": (0.99, 0.01)}),
        "20,000 rows, 100 classes": ("auto", 20_000, {"class_fractions": (0.01,) * 100}),
        "200 rows, 20,000 columns": ("auto", 200, {"n_numbers": 20_000}),
    }
    print_header("seconds (peak MB)", "model", *get_our_steps("", directory, directory))
    for name, (model_name, n_rows, shape) in shapes.items():
        steps = get_our_steps(model_name, *write_files(directory, n_rows, **shape))
        runs = [run_command(*arguments) for arguments in steps.values()]
        print_row(name, model_name, *(f"{run.seconds:.1f} ({run.megabytes:,.0f})" for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=["accuracy", "times", "others", "grid", "script", "growth"]
    )
    parser.add_argument(
        "--rows",
        type=int,
        nargs="+",
        choices=MODELS_BY_ROW_COUNT,
        default=list(MODELS_BY_ROW_COUNT),
        help="for script",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the folds, for accuracy")
    options, examples = parser.parse_args(), benchdata.unpack_weka_examples()
    print_environment()
    run_evaluate(examples / "iris.arff")  # Compiles.
    sections = {
        "accuracy": lambda: report_accuracy(examples, options.seed),
        "times": lambda: report_times(examples),
        "others": report_other_sets,
        "grid": compare_with_grid_search,
        "script": lambda: compare_with_script(Path(directory), options.rows),
        "growth": lambda: report_growth(Path(directory)),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name in [options.only] if options.only else sections:
            sections[name]()
            print()


if __name__ == "__main__":
    main()
