"""Gradient descent against a TensorFlow 1 session: the same weights, and the time of a step.
Then the estimators against scikit-learn's networks, with the same layers, batches and steps.

TensorFlow needs an older NumPy, so the first run installs it in an environment of its own,
.venv-tensorflow. Our time is that of the whole call, with its checks and its copy of the data.
--networks leaves TensorFlow out.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import venv
from functools import partial
from importlib.metadata import version
from pathlib import Path

import benchdata
import jax
import numpy as np
from harness import measure_best_time, print_environment, print_header, print_row, print_target
from sklearn.neural_network import MLPClassifier, MLPRegressor

from widemargin import DescentClassifier, DescentRegressor, descent

_ENVIRONMENT = Path(__file__).resolve().parents[1] / ".venv-tensorflow"
_REQUIREMENTS = ["tensorflow==2.22.*", "numpy<2.4"]
_MAX_WEIGHT_DIFFERENCE = 1e-3
_NETWORKS = {"adult": (), "letter": (100,), "diamonds": (64, 64), "fashion": (100,), "imdb": ()}
_BATCH, _STEPS = 200, 2000  # The estimators' defaults.


def set_up_tensorflow() -> Path:
    python = _ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not (marker := _ENVIRONMENT / "installed").exists():
        print(f"Installing TensorFlow in {_ENVIRONMENT}", file=sys.stderr)
        venv.create(_ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *_REQUIREMENTS], check=True)
        marker.touch()
    return python


def train_in_tensorflow(**problem: object) -> dict[str, np.ndarray]:
    script = Path(__file__).with_name("descent_tensorflow.py")
    with tempfile.TemporaryDirectory() as directory:
        problem_path, result = Path(directory, "problem.npz"), Path(directory, "result.npz")
        np.savez(problem_path, **problem)
        command = [set_up_tensorflow(), "-I", script, problem_path, result]
        if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(f"TensorFlow failed:\n{run.stderr}")
        with np.load(result) as arrays:
            return dict(arrays)


def compute_scores(variables, x):
    return x @ variables["W"] + variables["b"]


def compare_steps(name: str, X, y, *, rate: float, steps: int, size: int, tol: float) -> tuple:
    """Both take the rows in order, so `size` must divide their number."""
    batches = np.arange(len(y)).reshape(-1, size)
    baseline = train_in_tensorflow(X=X, y=y, batches=batches, rate=rate, steps=steps, tol=tol)
    initial_variables = {name: np.zeros_like(baseline[name]) for name in "Wb"}
    options = {"learning_rate": rate, "steps": steps, "batch_size": size, "tol": tol}
    train = partial(
        descent.train,
        initial_variables,
        compute_scores,
        descent.cross_entropy,
        (X, y),
        shuffle=False,
        **options,
    )
    first, later, ours = measure_best_time(train, 1), measure_best_time(train, 5), train()
    difference = max(float(np.abs(ours.variables[name] - baseline[name]).max()) for name in "Wb")
    step, baseline_step = later / ours.steps, float(baseline["seconds"] / baseline["steps"])
    times = step * 1e3, baseline_step * 1e3, first - later, float(baseline["setup"])
    print_row(name, ours.steps, baseline["steps"], difference, *times)
    return name, difference, baseline_step / step, baseline["version"]


def compare_with_tensorflow() -> None:
    set_up_tensorflow()
    jax.numpy.zeros(1)  # Starting the device is no part of compiling.
    print_header(
        *("Example", "Steps", "TensorFlow's", "Largest difference in a weight"),
        *("ms a step", "TensorFlow's", "Seconds to compile", "TensorFlow's"),
    )
    generator = np.random.default_rng(0)
    clouds = np.vstack([generator.normal(center, 1, (1000, 2)) for center in ((3, 2), (7, 6))])
    problems = [
        ("two clouds", np.float32(clouds), np.repeat([0, 1], 1000), 0.1, 2000, 2000, 1e-4),
        ("MNIST softmax", *benchdata.load("mnist")[:2], 0.5, 1000, 100, 0.0),
    ]
    results = [
        compare_steps(name, X, y, rate=rate, steps=steps, size=size, tol=tol)
        for name, X, y, rate, steps, size, tol in problems
    ]
    print(f"\nJAX {version('jax')}, TensorFlow {results[0][3]}\n")
    for name, difference, ratio, _ in results:
        verdict = "met" if difference <= _MAX_WEIGHT_DIFFERENCE else "MISSED"
        print(f"- {name}, weights: {difference:.1e} apart (target at most 1e-3: {verdict})")
        print_target(f"{name}, speed of a step", ratio, minimum=3)


def compare_networks(name: str, hidden: tuple[int, ...]) -> None:
    X, y, X_test, y_test = benchdata.load(name)[:4]
    is_regression, per_epoch = y.dtype.kind == "f", -(-len(y) // _BATCH)
    epochs = round(_STEPS / per_epoch)
    ours = (DescentRegressor if is_regression else DescentClassifier)(
        hidden, optimizer="adam", batch_size=_BATCH, steps=epochs * per_epoch
    )
    baseline = (MLPRegressor if is_regression else MLPClassifier)(
        hidden_layer_sizes=hidden,
        alpha=0,
        batch_size=_BATCH,
        max_iter=epochs,
        n_iter_no_change=epochs,
        random_state=0,
    )
    runs = (ours, 1), (ours, 2), (baseline, 2)
    times = [measure_best_time(partial(model.fit, X, y), repeats) for model, repeats in runs]
    print_row(name, hidden, *times, *(float(m.score(X_test, y_test)) for m in (ours, baseline)))


def compare_partial_fit() -> None:
    X = np.random.default_rng(0).random((_BATCH, 20))
    models = DescentClassifier((16,), optimizer="adam"), MLPClassifier(hidden_layer_sizes=(16,))
    calls = [
        partial(model.partial_fit, X, X[:, 0] > 0.5, classes=[False, True]) for model in models
    ]
    ours, baseline = (measure_best_time(call, 100) * 1e3 for call in calls)
    print(f"\nA partial_fit of {_BATCH} rows: {ours:.2f} ms, and scikit-learn's {baseline:.2f} ms")


def main() -> None:
    print_environment()
    if "--networks" not in sys.argv:
        compare_with_tensorflow()
        print()
    print_header(
        *("Set", "Hidden", "Seconds, first fit", "Later fits", "scikit-learn's"),
        *("Test score", "scikit-learn's"),
    )
    for name, hidden in _NETWORKS.items():
        compare_networks(name, hidden)
    compare_partial_fit()


if __name__ == "__main__":
    main()
