"""The fastest baseline that comes within 1e-4 of a linear model's optimum.

Each solver is given the loosest tolerance at which it gets that close, found by bisection,
and only that fit is timed. Every fit has a process of its own, so that a slow one can be stopped.
"""

from __future__ import annotations

import gc
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from harness import load_baseline_modules, measure_best_time
from scipy import sparse, special
from sklearn import svm
from sklearn.base import clone

import widemargin

MAX_SUBOPTIMALITY = 1e-4
_TOLERANCES = [3, 1, 0.3, 0.1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6, 1e-7, 1e-8]
_MAX_ITERATIONS = 10**6
# By the loss and l1_ratio: LIBLINEAR's solvers, primal before dual.
_LIBLINEAR = {
    ("logistic", 0): (0, 7),
    ("logistic", 1): (6,),
    ("squared_hinge", 0): (2, 1),
    ("squared_hinge", 1): (5,),
    ("hinge", 0): (3,),
    ("crammer_singer", 0): (4,),
    ("epsilon_insensitive", 0): (13,),
    ("squared_epsilon_insensitive", 0): (11, 12),
}
_MULTITHREADED_SOLVERS = (0, 1, 2, 3, 5, 6, 11)

Fit = Callable[[float], Any]  # From a tolerance to a fitted model.


@cache
def load_linear_modules() -> dict[str, Any]:
    modules = load_baseline_modules("linear_model")
    for name, module in list(modules.items()):
        try:
            module.LogisticRegression()
        except TypeError as error:  # intelex 2026.2 passes a parameter that scikit-learn removed.
            print(f"{name}'s LogisticRegression fails, so these ratios leave it out: {error}")
            del modules[name]
    return modules


@dataclass
class Problem:
    X: Any
    y: np.ndarray
    loss: str
    l1_ratio: float = 0.0
    C: float = 1.0
    weights: np.ndarray | None = None

    def create_estimator(self, library: Any = widemargin, **options: Any) -> Any:
        if self.loss == "logistic":
            return library.LogisticRegression(C=self.C, l1_ratio=self.l1_ratio, **options)
        if "epsilon" in self.loss:
            return library.LinearSVR(C=self.C, loss=self.loss, **options)
        loss_option = {"multi_class" if self.loss == "crammer_singer" else "loss": self.loss}
        penalty = "l1" if self.l1_ratio else "l2"
        return library.LinearSVC(C=self.C, penalty=penalty, **loss_option, **options)

    def fit(self, model: Any) -> Any:
        return model.fit(self.X, self.y, sample_weight=self.weights)

    @cached_property
    def classes(self) -> np.ndarray:
        return np.unique(self.y)

    @cached_property
    def _X_float64(self) -> Any:
        return self.X.astype(float) if sparse.issparse(self.X) else np.asarray(self.X, float)

    def _compute_losses(self, scores: np.ndarray) -> np.ndarray:
        power = 2 if "squared" in self.loss else 1
        if "epsilon" in self.loss:
            return np.abs(scores[:, 0] - self.y) ** power
        is_true_class = self.y[:, None] == self.classes
        if "hinge" in self.loss:
            signs = 2 * is_true_class[:, -scores.shape[1] :] - 1
            return (np.maximum(1 - signs * scores, 0) ** power).sum(axis=1)
        scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
        if self.loss == "logistic":
            return special.logsumexp(scores - scores[is_true_class][:, None], axis=1)
        return (scores + ~is_true_class).max(axis=1) - scores[is_true_class]

    def compute_objective(self, model: Any) -> float:
        """In float64. An SVM's intercept is penalized, and a logistic model's is not."""
        coef = np.atleast_2d(model.coef_)
        losses, penalized = (
            self._compute_losses(self._X_float64 @ coef.T + model.intercept_),
            coef.ravel(),
        )
        penalized = penalized if self.loss == "logistic" else np.append(penalized, model.intercept_)
        penalty = (
            self.l1_ratio * np.abs(penalized).sum() + (1 - self.l1_ratio) * np.sum(penalized**2) / 2
        )
        return self.C * np.sum(losses * (1 if self.weights is None else self.weights)) + penalty

    @cached_property
    def _liblinear_problem(self) -> Any:
        """Its own data structure is built beforehand, and not timed."""
        from liblinear import liblinear

        X = sparse.csr_matrix(self.X, dtype=float)
        return liblinear.problem(self.y.astype(float), X, bias=1)

    def _fit_liblinear(self, data: Any, solver: int, tol: float) -> Any:
        from liblinear import liblinearutil

        options = f"-s {solver} -B 1 -c {self.C} -p 0 -e {tol} -q"
        if solver in (0, 6):  # Logistic regression does not penalize the intercept.
            options += " -R"
        if solver in _MULTITHREADED_SOLVERS:
            options += f" -m {multiprocessing.cpu_count()}"
        model, is_regression = liblinearutil.train(data, options), solver > 10
        n_models = 1 if is_regression or len(self.classes) == 2 else len(self.classes)
        weights = np.ctypeslib.as_array(model.w, (self.X.shape[1] + 1, n_models)).T.copy()
        if not is_regression:
            labels = np.array(model.get_labels())
            weights = weights[labels.argsort()] if n_models > 1 else weights * -np.diff(labels)
        return SimpleNamespace(coef_=weights[:, :-1], intercept_=weights[:, -1])

    def _iter_estimators(self) -> Iterator[tuple[str, Any]]:
        if self.loss != "logistic":
            duals = (False, True) if "squared" in self.loss else (True,)
            for dual in duals[:1] if self.l1_ratio else duals:
                yield f"scikit-learn dual={dual}", self.create_estimator(svm, dual=dual)
            return
        for name, library in reversed(load_linear_modules().items()):
            is_l2 = self.l1_ratio == 0
            # intelex delegates every other case to scikit-learn.
            is_applicable = {"lbfgs": is_l2 and not sparse.issparse(self.X)}
            if name == "scikit-learn":
                is_applicable = {
                    "newton-cg": is_l2,
                    "lbfgs": is_l2,
                    "newton-cholesky": is_l2 and self.X.shape[1] < 500,
                    "saga": not is_l2,
                    "liblinear": len(self.classes) == 2 and self.l1_ratio in (0, 1),
                }
            solvers = [solver for solver in is_applicable if is_applicable[solver]]
            for solver in solvers:
                yield f"{name} {solver}", self.create_estimator(library, solver=solver)

    def iter_baselines(self, *, is_thorough: bool) -> Iterator[tuple[str, Fit]]:
        """Those that are usually fastest come first, to shorten the timeout of the others.

        A thorough list also has scikit-learn's copy of LIBLINEAR, and mostly-zero arrays as CSR.
        """
        is_softmax = self.loss == "logistic" and len(self.classes) > 2
        solvers = _LIBLINEAR.get((self.loss, self.l1_ratio), ())
        for solver in (solvers := () if is_softmax or self.weights is not None else solvers):
            yield (
                f"LIBLINEAR -s {solver}",
                partial(self._fit_liblinear, self._liblinear_problem, solver),
            )
        matrices = {"": self.X}
        if is_thorough and not sparse.issparse(self.X) and np.mean(self.X[:1000] != 0) < 0.15:
            matrices[", CSR"] = sparse.csr_matrix(self.X)
        for suffix, X in matrices.items():
            for name, model in self._iter_estimators():
                if is_thorough or not solvers or not ("dual" in name or "liblinear" in name):
                    yield name + suffix, partial(_fit_estimator, model, X, self.y, self.weights)


def _fit_estimator(model: Any, X: Any, y: Any, weights: Any, tol: float) -> Any:
    return (
        clone(model).set_params(tol=tol, max_iter=_MAX_ITERATIONS).fit(X, y, sample_weight=weights)
    )


def time_in_subprocess(
    call: Callable[[], Any], timeout: float, is_acceptable: Callable[[Any], bool] = lambda _: True
) -> tuple[float, bool]:
    """A call's seconds, infinite past `timeout`, and whether its result is acceptable."""

    def run_in_child() -> None:
        gc.freeze()  # Or each collection would copy the pages that the parent shares.
        results: list[Any] = []
        child_end.send(None)
        child_end.send(seconds := measure_best_time(lambda: results.append(call()), 1))
        is_accepted = is_acceptable(results.pop())
        child_end.send(
            (min(seconds, measure_best_time(call, 1)) if is_accepted else seconds, is_accepted)
        )

    context = multiprocessing.get_context("fork")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=run_in_child)
    process.start()
    child_end.close()
    try:
        parent_end.recv()
        # The first call in a new process also pays for its pages and threads.
        return (
            (parent_end.recv(), parent_end.recv())[1]
            if parent_end.poll(1.2 * timeout + 0.1)
            else (np.inf, False)
        )
    finally:
        process.kill()
        process.join()


def find_fastest_baseline(
    problem: Problem, optimum: float, timeout: float, *, is_thorough: bool
) -> tuple[float, str]:
    """Its seconds and name; `timeout`, if none converges in that time."""

    def is_close(model: Any) -> bool:
        return problem.compute_objective(model) <= optimum * (1 + MAX_SUBOPTIMALITY)

    best = timeout, "none in time"
    for name, fit in problem.iter_baselines(is_thorough=is_thorough):
        tolerances = _TOLERANCES
        while tolerances:
            tol = tolerances[middle := len(tolerances) // 2]
            seconds, has_converged = time_in_subprocess(partial(fit, tol), best[0], is_close)
            if has_converged:
                best = min(best, (seconds, f"{name}, tol {tol:g}"))
            elif best[0] < seconds < np.inf:
                break  # Slower than the best, and not converged.
            should_loosen = has_converged or seconds == np.inf
            tolerances = tolerances[:middle] if should_loosen else tolerances[middle + 1 :]
    return best


def measure_our_fit(problem: Problem, reference_tol: float) -> tuple[Any, float, float, float]:
    """At our defaults: the model, its seconds, the optimum, and the model's excess over that."""
    optimum = problem.compute_objective(problem.fit(problem.create_estimator(tol=reference_tol)))
    model = problem.create_estimator()
    seconds = measure_best_time(partial(problem.fit, model), 2)
    objective = problem.compute_objective(model)
    return model, seconds, min(optimum, objective), max(objective / optimum - 1, 0.0)
