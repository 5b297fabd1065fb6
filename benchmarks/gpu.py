"""Check and time the GPU backend, against the CPU backend on all cores.

python benchmarks/gpu.py [CASE ...]      every case by default
python benchmarks/gpu.py --no-baselines  only the GPU; the largest CPU fits take minutes
python benchmarks/gpu.py --synthetic     seeded data of the same shapes: no data sets needed
TRITON_INTERPRET=1 python benchmarks/gpu.py --synthetic --rows 24     a dry run, without a GPU

It exits with 1 if a check fails. A missed target is only reported.
"""

from __future__ import annotations

import argparse
import os
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import combinations
from typing import Any, NamedTuple

# scikit-learn accepts tensors only if this is set before SciPy is imported.
os.environ["SCIPY_ARRAY_API"] = "1"

import benchdata
import judge
import numpy as np
from harness import measure_best_time, print_environment, print_header, print_row
from scipy import sparse

import widemargin
from widemargin.backends.selection import find_cuda_error, has_gpu

C_VALUES = np.geomspace(0.1, 100, 5)
GAMMA_FACTORS = np.array([0.25, 1, 4])
FOLD_COUNT = 5
SCORE_TOLERANCE = 0.002
OBJECTIVE_TOLERANCE = 1e-4
DECISION_TOLERANCE = 1e-8
MIN_SPEEDUP = 5
# Rows, numeric columns, one-hot groups of eight, and classes.
_SHAPES = {
    "mnist": (60_000, 784, 0, 10),
    "adult": (32_561, 9, 12, 2),
    "flights": (261_876, 9, 15, 2),
    "imdb": (25_000, 50_000, 0, 2),
}
_MILLION = 1_000_000

Split = tuple[Any, np.ndarray, Any]  # X_train, y_train, X_test


def make_synthetic_data(name: str, row_count: int | None) -> Split:
    """Generate seeded data with the shape of a public data set."""
    size, numeric_count, group_count, class_count = _SHAPES[name]
    size = row_count or size
    random = np.random.default_rng(0)
    total = size + size // 6 + 1
    if name == "imdb":
        columns = (numeric_count * random.random((total, 130)) ** 4).astype(int).ravel()
        entries = np.full(len(columns), 130**-0.5), (np.arange(total).repeat(130), columns)
        X = factors = sparse.csr_matrix(entries, (total, numeric_count), np.float32)
    else:
        factors = random.normal(size=(total, 9)).astype(np.float32)
        codes = np.eye(8, dtype=np.float32)[random.integers(0, 8, (total, group_count))]
        mixed = factors @ random.normal(0, 1 / 3, (9, numeric_count)).astype(np.float32)
        X = np.hstack([mixed, codes.reshape(total, -1)])
    scores = factors @ random.normal(size=(factors.shape[1], class_count))
    y = (scores / scores.std() + random.normal(0, 0.5 / class_count, scores.shape)).argmax(axis=1)
    return X[:size], y[:size], X[size:]


def make_tall_table(row_count: int) -> Split:
    """Generate 28 columns and noisy labels. About 20% of a million rows are support vectors."""
    random = np.random.default_rng(0)
    X = random.standard_normal((row_count, 28), np.float32)
    signal = X[:, :4].sum(axis=1) + X[:, 4] * X[:, 5] + np.sin(2 * X[:, 6])
    return X, (signal + random.normal(0, 0.2, row_count) > 0).astype(int), X[:1]


def make_embeddings(row_count: int) -> Split:
    """Generate unit-norm rows of 512 columns with a decaying spectrum, in up to 1,000 clusters."""
    random, class_count = np.random.default_rng(0), min(1000, row_count // 8)
    y = np.arange(row_count) % class_count
    X = random.standard_normal((row_count, 512), np.float32)
    X += 0.5 * random.standard_normal((class_count, 512), np.float32)[y]
    X *= np.arange(1, 513, dtype=np.float32) ** -0.5
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    return X, y, X[:1]


@dataclass(frozen=True)
class Options:
    row_count: int | None
    is_synthetic: bool
    has_baselines: bool

    def load_data(self, name: str) -> Split:
        if generate := {"million": make_tall_table, "embeddings": make_embeddings}.get(name):
            return generate(self.row_count or _MILLION)
        if self.is_synthetic:
            return make_synthetic_data(name, self.row_count)
        X, y, X_test, _ = benchdata.load(name)
        return X[: self.row_count], y[: self.row_count], X_test[: self.row_count]


def compute_kkt_violation(model: Any, X: Any, y: np.ndarray) -> float:
    """Return the KKT violation of `judge.check_svc`, in PyTorch: the CPU takes minutes."""
    import torch

    if sparse.issparse(X):
        return judge.check_svc(model, X, y)[1]
    device = "cuda" if has_gpu() else "cpu"
    rows = torch.tensor(X, dtype=torch.float64, device=device)
    rows -= rows.mean(0)
    class_count = len(model.classes_)
    max_violation = 0.0
    orientation = -1 if class_count == 2 else 1
    coef = np.zeros((class_count - 1, len(y)))
    coef[:, model.support_] = orientation * model.dual_coef_
    pairs = combinations(range(class_count), 2)
    for (i, j), intercept in zip(pairs, orientation * model.intercept_, strict=True):
        indices = np.flatnonzero(np.isin(y, model.classes_[[i, j]]))
        sign = np.where(y[indices] == model.classes_[i], 1.0, -1.0)
        beta = np.where(sign > 0, coef[j - 1, indices], coef[i, indices])
        support, weights = rows[indices[beta != 0]], torch.tensor(beta[beta != 0], device=device)
        sums = [
            (-model.gamma * torch.cdist(chunk, support).square()).exp() @ weights
            for chunk in rows[indices].split(4096)
        ]
        residual, bound = torch.cat(sums).cpu().numpy() + intercept - sign, sign * model.C
        limits = np.minimum(bound, 0), np.maximum(bound, 0)
        max_violation = max(max_violation, judge.compute_violation(residual, beta, *limits))
    return max_violation


def compute_softmax_objective(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    """Return the primal objective in float64, in plain PyTorch."""
    import torch

    convert = partial(torch.as_tensor, device="cuda" if has_gpu() else "cpu")
    coef, intercept = convert(model.coef_).double(), convert(model.intercept_).double()
    loss = sum(
        torch.nn.functional.cross_entropy(
            rows.double() @ coef.T + intercept, labels, reduction="sum"
        )
        for rows, labels in zip(
            convert(X).split(2**15), convert(y).long().split(2**15), strict=True
        )
    )
    return float(model.C * loss + coef.square().sum() / 2)


class Result(NamedTuple):
    """Times are in seconds: the first GPU call, and otherwise the best of up to three calls."""

    first_seconds: float
    gpu_seconds: float
    cpu_seconds: float | None
    is_correct: bool
    details: str
    other_library: tuple[str, float] | None = None


def time_devices(
    on_gpu: Callable[[], object], on_cpu: Callable[[], object], options: Options
) -> tuple[float, float, float | None]:
    """Each call returns host arrays, so the GPU has finished when it does."""
    first_seconds, gpu_seconds = measure_best_time(on_gpu, 1), measure_best_time(on_gpu)
    return first_seconds, gpu_seconds, measure_best_time(on_cpu) if options.has_baselines else None


def compute_scale_gamma(X: Any) -> float:
    squares = X.multiply(X) if sparse.issparse(X) else X * X
    return 1 / (X.shape[1] * float(squares.mean(dtype=np.float64) - X.mean(dtype=np.float64) ** 2))


def run_fit(name: str, C: float, options: Options) -> Result:
    X, y, _ = options.load_data(name)
    parameters = {"C": C, "gamma": compute_scale_gamma(X)}
    gpu, cpu = (widemargin.SVC(**parameters, device=device) for device in ("cuda", "cpu"))
    if options.has_baselines:
        cpu.fit(X[:5000], y[:5000])  # Numba compiles here, and not in a timed call.
    times = time_devices(partial(gpu.fit, X, y), partial(cpu.fit, X, y), options)
    violation = compute_kkt_violation(gpu, X, y) / gpu.tol
    is_correct = gpu.certificate_.converged and violation <= 2
    details = f"{len(gpu.support_):,} support vectors, KKT / tol {violation:.2f}"
    other_library = None
    if options.has_baselines:
        difference = abs(gpu.certificate_.objective / cpu.certificate_.objective - 1)
        is_correct &= difference <= OBJECTIVE_TOLERANCE
        details += f", objectives {difference:.0e} apart"
        if find_spec("cuml") and not sparse.issparse(X):
            from cuml.svm import SVC

            cuml_model = SVC(**parameters, cache_size=16_000)
            other_library = "cuML", measure_best_time(partial(cuml_model.fit, X, y))
    return Result(*times, is_correct, details, other_library)


def run_search(options: Options) -> Result:
    X, y, _ = options.load_data("adult")
    grid = {"C": C_VALUES, "gamma": GAMMA_FACTORS * compute_scale_gamma(X)}
    gpu, cpu = (
        widemargin.GridSearchCV(widemargin.SVC(device=device), grid, cv=FOLD_COUNT)
        for device in ("cuda", "cpu")
    )
    times = time_devices(partial(gpu.fit, X, y), partial(cpu.fit, X, y), options)
    is_correct = gpu.best_estimator_.certificate_.converged
    details = f"best {gpu.best_score_:.4f}"
    if options.has_baselines:
        scores = [search.cv_results_["mean_test_score"] for search in (gpu, cpu)]
        difference = np.abs(scores[0] - scores[1]).max()
        is_correct &= difference <= SCORE_TOLERANCE
        details += f", scores {difference:.0e} apart"
    return Result(*times, is_correct, details)


def run_prediction(options: Options) -> Result:
    X, y, X_test = options.load_data("mnist")
    gpu = widemargin.SVC(C=10, decision_function_shape="ovo", device="cuda").fit(X, y)
    cpu = pickle.loads(pickle.dumps(gpu)).set_params(device="cpu")
    times = time_devices(partial(gpu.predict, X_test), partial(cpu.predict, X_test), options)
    difference = np.abs(gpu.decision_function(X_test) - cpu.decision_function(X_test)).max()
    is_correct = (
        difference <= DECISION_TOLERANCE and (gpu.predict(X_test) == cpu.predict(X_test)).all()
    )
    return Result(*times, is_correct, f"decisions {difference:.0e} apart")


def time_sklearn_on_tensors(
    X: np.ndarray, y: np.ndarray, C: float, target_objective: float
) -> tuple[float, float]:
    """Return scikit-learn's time and objective at the loosest `tol` that meets the target."""
    import sklearn
    import torch
    from sklearn.linear_model import LogisticRegression

    model, device = LogisticRegression(C=C, max_iter=1000), "cuda" if has_gpu() else "cpu"
    for tol in (1e-4, 1e-5, 1e-6, 1e-7, 1e-8):
        model.set_params(tol=tol)
        with sklearn.config_context(array_api_dispatch=True):
            seconds = measure_best_time(
                lambda: model.fit(*(torch.asarray(a, device=device) for a in (X, y)))
            )
        objective = compute_softmax_objective(model, X, y)
        if objective <= target_objective * (1 + OBJECTIVE_TOLERANCE):
            break
    return seconds, objective


def run_softmax(name: str, C: float, options: Options) -> Result:
    X, y, _ = options.load_data(name)
    gpu, cpu = (widemargin.LogisticRegression(C=C, device=device) for device in ("cuda", "cpu"))
    times = time_devices(partial(gpu.fit, X, y), partial(cpu.fit, X, y), options)
    objective = compute_softmax_objective(gpu, X, y)
    is_correct = gpu.certificate_.converged
    details = f"objective {objective:.7g}"
    if not options.has_baselines:
        return Result(*times, is_correct, details)
    difference = abs(objective / compute_softmax_objective(cpu, X, y) - 1)
    seconds, sklearn_objective = time_sklearn_on_tensors(X, y, C, objective)
    details += f", the CPU's {difference:.0e} apart, scikit-learn's {sklearn_objective:.7g}"
    is_correct &= difference <= OBJECTIVE_TOLERANCE
    return Result(*times, is_correct, details, ("scikit-learn", seconds))


class Case(NamedTuple):
    run: Callable[[Options], Result]
    max_seconds: float | None = None  # The target on one H100.


CASES = {
    "adult": Case(partial(run_fit, "adult", 1), 0.15),
    "mnist": Case(partial(run_fit, "mnist", 10), 0.3),
    "flights": Case(partial(run_fit, "flights", 1), 1.5),
    "million": Case(partial(run_fit, "million", 1), 10),
    "search": Case(run_search, 2),
    "softmax": Case(partial(run_softmax, "embeddings", 10), 10),
    "softmax-mnist": Case(partial(run_softmax, "mnist", 1)),
    "predict-mnist": Case(run_prediction),
    "imdb": Case(partial(run_fit, "imdb", 1)),
}


def format_targets(case: Case, result: Result) -> str:
    if not case.max_seconds:
        return "-"
    targets = {f"{case.max_seconds:g} s": result.gpu_seconds <= case.max_seconds}
    baselines = {"the CPU": result.cpu_seconds}
    if result.other_library and result.other_library[0] == "scikit-learn":
        baselines["scikit-learn"] = result.other_library[1]
    for name, seconds in baselines.items():
        if seconds:
            targets[f"{MIN_SPEEDUP}x {name}"] = seconds >= MIN_SPEEDUP * result.gpu_seconds
    return ", ".join(f"{name} {'met' if is_met else 'MISSED'}" for name, is_met in targets.items())


def run_cases(names: list[str], options: Options) -> bool:
    start_time = time.perf_counter()
    if missing := find_cuda_error():
        sys.exit(missing)
    import torch

    print_environment()
    device_name = torch.cuda.get_device_name() if has_gpu() else "Triton's interpreter"
    print(f"{device_name}; PyTorch {torch.__version__}, Triton {version('triton')}")
    print(f"Importing them and finding the GPU took {time.perf_counter() - start_time:.1f} s.\n")
    print_header(
        "Case", "First call, s", "GPU, s", "CPU, s", "Speedup", "Other library", "Targets", "Check",
    )  # fmt: skip
    has_targets = has_gpu() and not (options.is_synthetic or options.row_count)
    are_correct = True
    for name in names:
        result = CASES[name].run(options)
        are_correct &= bool(result.is_correct)
        print_row(
            name, result.first_seconds, result.gpu_seconds, result.cpu_seconds or "-",
            result.cpu_seconds / result.gpu_seconds if result.cpu_seconds else "-",
            "{} {:.3g} s".format(*result.other_library) if result.other_library else "-",
            format_targets(CASES[name], result) if has_targets else "-",
            f"{'correct' if result.is_correct else 'WRONG'}: {result.details}",
        )  # fmt: skip
    print("\nA first call compiles the kernels that are not yet in Triton's cache.")
    return are_correct


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rows", type=int, help="use only this many rows of each set")
    parser.add_argument("--synthetic", action="store_true", help="replace the public data sets")
    parser.add_argument("--no-baselines", action="store_true", help="time only the GPU")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    options = Options(args.rows, args.synthetic, not args.no_baselines)
    sys.exit(0 if run_cases(args.cases or list(CASES), options) else 1)


if __name__ == "__main__":
    main()
