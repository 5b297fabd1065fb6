"""Train one linear model for each of several losses on the same data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from scipy import sparse

from widemargin.backends.design import Design
from widemargin.core.arrays import Array, Matrix
from widemargin.core.certificate import Certificate, get_worst_reason
from widemargin.core.monitor import Monitor
from widemargin.linear.hessian import IncrementalGram
from widemargin.linear.losses import LossFactory
from widemargin.linear.objective import DeviceLossTerm, LocalLossTerm, LossTerm
from widemargin.linear.penalties import Penalty
from widemargin.linear.sharded import ShardedLossTerm
from widemargin.linear.solver import Iterate, Solution, Solver, SolverSettings
from widemargin.runtime.thread_pool import limit_blas_threads, run_tasks

if TYPE_CHECKING:
    from widemargin.backends.dask.design import ShardedDesign

_MAX_SERIAL_BLAS_VALUES = 2**13  # BLAS starts no threads below this, so it needs no limit.


class TrainingData:
    """Validated features. If `is_shared`, each fit reuses the last one's design and solution."""

    def __init__(self, X: Matrix, *, is_shared: bool = False) -> None:
        self.X, self.shape, self.is_shared = X, X.shape, is_shared
        self.design: Design | None = None  # Of `select_used_columns()`.
        self.grams: dict[int, IncrementalGram] = {}
        self.warm_starts: dict[int, Iterate | None] = {}
        self.used_columns: Array | None = None  # None means all.
        if sparse.issparse(X) and 0 < X.nnz < X.shape[1]:  # As after feature hashing.
            self.used_columns = np.unique(X.indices)

    def select_used_columns(self) -> Matrix:
        return self.X if self.used_columns is None else self.X[:, self.used_columns]


class Problem(NamedTuple):
    """One model for each of `losses`, which create a `Loss` from the per-row `arrays`."""

    losses: Sequence[LossFactory]
    arrays: tuple[Array, ...]
    penalty: Penalty


class TrainingResult(NamedTuple):
    coef: Array  # Of shape (outputs, features).
    intercepts: Array
    step_count: int  # The maximum over the models.
    certificate: Certificate


def _create_term_factory(
    data: TrainingData, design: Design, problem: Problem
) -> Callable[[int], LossTerm]:
    """Return the function from a model's index to its loss term at zero."""
    losses, arrays, _ = problem
    if design.is_distributed:
        sharded = cast("ShardedDesign", design)
        shards = [sharded.X.split_compressed(array) for array in arrays]
        first_row = [array[:1] for array in arrays]
        return lambda k: ShardedLossTerm.create(sharded, losses[k], shards, losses[k](*first_row))

    def create_term(k: int) -> LossTerm:
        gram = data.grams.setdefault(k, IncrementalGram(design)) if data.is_shared else None
        loss = losses[k](*arrays)
        term_class = (
            DeviceLossTerm if design.on_device and loss.output_count == 1 else LocalLossTerm
        )
        return term_class.create(design, loss, gram)

    return create_term


def _merge_resumed(previous: Solution, resumed: Solution) -> Solution:
    # Dual variables restart, so an interrupted fit can end above the previous objective.
    is_lower = resumed.optimality.objective <= previous.optimality.objective
    best = resumed if is_lower or resumed.reason == "converged" else previous
    step_count = previous.step_count + resumed.step_count
    iterate = Iterate(best.iterate.coef)
    return replace(best, iterate=iterate, step_count=step_count, reason=resumed.reason)


def _solve_all(
    data: TrainingData,
    design: Design,
    problem: Problem,
    settings: SolverSettings,
    monitor: Monitor,
    start: Iterate | None,
    concurrency: int,
) -> list[Solution]:
    """Give each model an equal fraction of `max_time`, and the remainder to the largest gaps."""
    create_term = _create_term_factory(data, design, problem)
    use_device = design.on_device.use_device if design.on_device else nullcontext
    model_count = len(problem.losses)
    solutions: dict[int, Solution] = {}

    def solve_model(k: int) -> None:
        time_fraction = min(concurrency / (model_count - k), 1.0)
        initial = data.warm_starts.pop(k, start)
        with use_device():
            term = create_term(k)
            solution = Solver(problem.penalty, settings, monitor, time_fraction).solve(
                term, initial
            )
            if data.is_shared and solution.reason == "converged":
                data.warm_starts[k] = solution.iterate.with_momentum(initial)
        # Keeping every model's predictor would take rows times classes values.
        solutions[k] = replace(solution, iterate=Iterate(solution.iterate.coef))

    def resume_model(k: int) -> None:
        if monitor.get_remaining_seconds() > 0:
            previous = solutions[k]
            remaining = replace(settings, max_iter=settings.max_iter - previous.step_count)
            solver = Solver(problem.penalty, remaining, monitor)
            with use_device():
                resumed = solver.solve(create_term(k), previous.iterate)
            solutions[k] = _merge_resumed(previous, resumed)

    run_tasks(solve_model, range(model_count), concurrency)
    unfinished = [k for k, solution in solutions.items() if solution.reason == "max_time"]
    unfinished.sort(key=lambda k: -solutions[k].optimality.gap)
    run_tasks(resume_model, unfinished, concurrency)
    return [solutions[k] for k in range(model_count)]


def train(
    data: TrainingData,
    problem: Problem,
    settings: SolverSettings,
    monitor: Monitor,
    warm_start: tuple[Array, Array] | None = None,
) -> TrainingResult:
    """Fit `problem` on `data.design`. `warm_start` holds coefficients and intercepts."""
    design = data.design
    assert design is not None
    columns: Array | slice = slice(None)
    if data.used_columns is not None:
        columns = data.used_columns
        penalized_rows = np.r_[columns, data.shape[1] : len(problem.penalty.l2)]
        problem = problem._replace(penalty=problem.penalty.take(penalized_rows))
    feature_count = len(design.center)
    start = None
    if warm_start is not None:
        coef = warm_start[0][:, columns]
        start = Iterate(
            np.vstack([coef.T, warm_start[1] + coef @ design.center])[: design.shape[1]]
        )

    value_count = np.inf if design.is_distributed or design.on_device else data.X.size
    is_small = max(value_count, feature_count**2) * len(problem.losses) < _MAX_SERIAL_BLAS_VALUES
    concurrency = 1 if is_small or design.is_distributed else settings.n_threads
    with nullcontext() if is_small else limit_blas_threads():
        solutions = _solve_all(data, design, problem, settings, monitor, start, concurrency)

    weights = np.hstack([solution.iterate.coef for solution in solutions])
    coef = np.zeros((weights.shape[1], data.shape[1]))
    coef[:, columns] = weights[:feature_count].T
    # einsum avoids BLAS, whose woken threads would spin on a core for the next 0.1 s.
    shifts = np.einsum("i,ij->j", design.center, weights[:feature_count])
    intercepts = weights[feature_count:].sum(axis=0) - shifts

    reason = get_worst_reason([solution.reason for solution in solutions])
    objectives, gaps, violations = zip(*(s.optimality for s in solutions), strict=True)
    slowest = max(solutions, key=lambda solution: solution.step_count)
    certificate = Certificate(
        converged=reason == "converged",
        objective=sum(objectives),
        duality_gap=sum(gaps),
        kkt_violation=max(violations),
        reason=reason,
        method=slowest.method,
        gap_is_estimate=problem.penalty.is_zero,
    )
    return TrainingResult(coef, intercepts, slowest.step_count, certificate)
