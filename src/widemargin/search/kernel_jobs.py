"""The kernel fits of a search. Folds are weights on one Gram matrix; each C warm-starts the next.

A backend that needs large batches trains several values of C at once instead.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from widemargin.backends.protocols import Gram, KernelFunction
from widemargin.core.arrays import Array, Ragged
from widemargin.core.monitor import Monitor
from widemargin.estimators.inputs import validate_weights
from widemargin.estimators.kernel_base import KernelEstimator, KernelFit
from widemargin.estimators.kernel_parameters import resolve_kernel
from widemargin.estimators.user_kernels import is_positive_semidefinite
from widemargin.kernel.gram_decisions import compute_gram_decisions
from widemargin.kernel.tasks import Task, TaskGroup, TrainingResult
from widemargin.kernel.trainer import WarmStarts
from widemargin.runtime.memory import get_cache_bytes
from widemargin.search.fold_data import Fold, FoldData
from widemargin.search.paths import Job, RegularizationPath, SearchContext

_MIN_VARIABLES_PER_JOB = 2**14  # Below this, the solver's fixed overhead dominates.
_WARM_START_BYTES_PER_VARIABLE = 64
_MAX_GRAM_DECISIONS = 2**22
_MODEL_SETUP_NS = 3e5  # To prepare a `KernelModel` for prediction.


@dataclass(frozen=True)
class _SharedKernel:
    """The Gram matrix of `data`. `gram_indices` maps rows of `data` to rows of `gram`."""

    data: FoldData
    source: KernelFunction | Array
    gram: Gram
    gram_indices: Array


def _get_fold_weights(data: FoldData, fold: Fold) -> Array:
    """Return a weight for each row of `data`, summed over repeats of the row in `fold.train`."""
    weights = None if fold.weights is None else validate_weights(fold.weights, fold.train)
    return np.bincount(fold.train, weights, data.X.shape[0]).astype(np.float64)


def _group_by_kernel(
    data: FoldData, paths: list[RegularizationPath]
) -> dict[KernelFunction | None, dict[int, list[Fold]]]:
    """Map each kernel (None if precomputed) and path index to the folds that use it."""
    groups: dict[KernelFunction | None, dict[int, list[Fold]]] = defaultdict(dict)
    is_square = isinstance(data.X, np.ndarray) and data.X.shape[0] == data.X.shape[1]
    for index, path in enumerate(paths):
        estimator = path[0].estimator
        if estimator.kernel == "precomputed" and not is_square:
            continue
        with suppress(ValueError):
            for fold in data.folds:
                if fold is data.folds[0] or estimator.gamma == "scale":
                    source = resolve_kernel(estimator, data.X, _get_fold_weights(data, fold))
                key = source if isinstance(source, KernelFunction) else None
                groups[key].setdefault(index, []).append(fold)
    return groups


def iter_kernel_jobs(
    data: FoldData, paths: list[RegularizationPath], context: SearchContext
) -> Iterator[list[Job]]:
    """Yield the jobs of one kernel at a time. With gamma="scale", each fold has its own kernel."""
    groups = _group_by_kernel(data, paths)
    row_count = data.X.shape[0]
    # A larger gamma takes longer, so starting with those balances the threads.
    for function in sorted(groups, key=lambda function: -function.gamma if function else 0):
        folds_by_path = groups[function]
        estimator = copy(paths[next(iter(folds_by_path))][0].estimator)
        # Order the rows as a fit to all of them would. No parameter may make that infeasible.
        estimator.class_weight = None
        estimator.nu = 0.0
        try:
            rows = KernelFit(estimator, data.X, data.y, np.ones(row_count)).task.segments
        except ValueError:
            continue
        source = function or data.X
        seconds = min(context.get_remaining_seconds(), estimator.max_time or np.inf)
        backend = context.get_backend(estimator.device)
        gram = backend.create_gram(
            source, data.X, rows, estimator.cache_size, seconds, is_shared=True
        )
        gram_indices = np.empty(row_count, np.intp)
        gram_indices[rows.values] = np.arange(row_count)
        kernel = _SharedKernel(data, source, gram, gram_indices)
        memory_budget = get_cache_bytes(estimator.cache_size)
        calls = [
            partial(_fit_path, kernel, paths[index], fold_group, context, memory_budget)
            for index, folds in folds_by_path.items()
            for fold_group in _group_folds(folds, paths[index], rows, gram, context)
        ]
        if gram.max_concurrent_batches < context.n_threads:
            calls = [partial(_run_sequentially, calls)]
        n_bytes = 2 * data.n_bytes if gram.has_spare_memory else np.inf
        yield [Job(call, n_bytes / len(calls)) for call in calls]
        del gram, kernel, calls  # Otherwise two kernel caches would be in memory at once.


def _run_sequentially(calls: list[partial[None]]) -> None:
    for call in calls:
        call()


def _needs_calibration(estimator: KernelEstimator, context: SearchContext) -> bool:
    return context.needs_probabilities and hasattr(estimator, "predict_proba")


def _can_group_fits(estimator: KernelEstimator, context: SearchContext) -> bool:
    """Return False if each fit needs its own timer or calibrator."""
    return estimator.max_time is None and not _needs_calibration(estimator, context)


def _group_folds(
    folds: list[Fold], path: RegularizationPath, rows: Ragged, gram: Gram, context: SearchContext
) -> list[list[Fold]]:
    group_count = len(folds)
    if _can_group_fits(path[0].estimator, context):
        variable_count = len(folds) * len(rows.values) * max(len(rows.offsets) - 2, 1)
        variables_per_group = max(gram.preferred_variable_count, _MIN_VARIABLES_PER_JOB)
        group_count = min(variable_count // variables_per_group + 1, len(folds))
    return [folds[start::group_count] for start in range(group_count)]


def _prepare_fits(
    kernel: _SharedKernel, template: KernelEstimator, folds: list[Fold], context: SearchContext
) -> list[tuple[Fold, KernelFit]]:
    """Skip folds with invalid data. The runner's independent fits then report the error."""
    data = kernel.data
    fits = []
    for fold in folds:
        estimator: Any = copy(template)
        estimator.n_features_in_ = data.X.shape[1]
        if hasattr(estimator, "probability"):
            estimator.probability = _needs_calibration(estimator, context)
            estimator.random_state = deepcopy(estimator.random_state)
        with suppress(ValueError):
            fit = KernelFit(estimator, data.X, data.y, _get_fold_weights(data, fold))
            fit.task = replace(fit.task, gram_indices=kernel.gram_indices[fit.task.row_indices])
            fits.append((fold, fit))
    return fits


def _merge_tasks(tasks: list[Task]) -> tuple[Task | TaskGroup, list[slice]]:
    """Return one task to train, and the slice of its models that belongs to each of `tasks`."""
    if len(tasks) == 1:
        return tasks[0], [slice(0, len(tasks[0].sizes))]
    group = TaskGroup(tasks)
    return group, group.model_slices


def _fit_path(
    kernel: _SharedKernel,
    path: RegularizationPath,
    folds: list[Fold],
    context: SearchContext,
    memory_budget: int,
) -> None:
    """Train and score every candidate of `path` on `folds`."""
    template = path[0].estimator
    fits = _prepare_fits(kernel, template, folds, context)
    if not fits:
        return
    trainer = fits[0][1].trainer
    tasks = [fit.task for _, fit in fits]
    variable_count = sum(task.sizes.sum() for task in tasks)
    batch_size = 1  # The number of values of C to train at once.
    if _can_group_fits(template, context):
        batch_size = max(kernel.gram.preferred_variable_count // variable_count, 1)
    has_C = hasattr(template, "C")
    # A warm start must end where a cold one would: at the optimum of a convex problem.
    is_convex = is_positive_semidefinite(kernel.source, tasks[0].row_indices)
    warm_starts: WarmStarts | None = None
    if is_convex and template.max_iter < 0 and has_C and len(path) > 1 and batch_size == 1:
        n_bytes = _WARM_START_BYTES_PER_VARIABLE * variable_count * context.n_threads
        warm_starts = {} if n_bytes < memory_budget / 4 else None
    task, model_slices = _merge_tasks(tasks)

    for start in range(0, len(path), batch_size):
        remaining_seconds = context.get_remaining_seconds()
        if remaining_seconds <= 0:
            return
        candidates = path[start : start + batch_size]
        C_values = [getattr(candidate.estimator, "C", 1.0) for candidate in candidates]
        if batch_size > 1:  # C is a factor of the weights, so its values can share a batch.
            scaled = [replace(t, weights=C * t.weights) for C in C_values for t in tasks]
            task, model_slices = _merge_tasks(scaled)
        trainer = replace(trainer, C=C_values[0] if batch_size == 1 else 1.0)
        start_time = time.perf_counter()
        monitor = Monitor("", min(remaining_seconds, template.max_time or np.inf))
        models, sigmoids = trainer.train(kernel.gram, task, monitor, warm_starts)
        fit_seconds = (time.perf_counter() - start_time) / len(model_slices)

        trained = zip(product(candidates, fits), model_slices, strict=True)
        for ((index, candidate), (fold, fit)), model_slice in trained:
            result = TrainingResult(models.take(model_slice), sigmoids)
            if "max_time" in result.models.reasons and context.get_remaining_seconds() <= 0:
                continue
            if context.needs_full_estimators:  # The scorer may keep it, so it gets a copy.
                fit = copy(fit)
                fit.estimator = copy(fit.estimator)
                if has_C:
                    fit.estimator.C = candidate.C
                fit.finish(kernel.source, kernel.data.X[: len(fold.train)], result)
            else:
                fit.set_certificate(result, is_convex=is_convex)
            get_predictor = partial(_create_predictor, kernel, fit, result)
            context.record_fit(index, kernel.data, fold, fit.estimator, fit_seconds, get_predictor)


def _create_predictor(
    kernel: _SharedKernel, fit: KernelFit, result: TrainingResult, rows: Array
) -> tuple[KernelEstimator, Any]:
    """Return an estimator and its input for `rows`.

    The Gram matrix supplies the decision values, unless a full model is faster because many
    binary models share its support vectors.
    """
    gram = kernel.gram
    pairs = fit.task.pairs
    model_count = len(fit.task.sizes)
    cost_ns = len(result.models.coefficients) * len(rows) * (gram.approximate or gram.exact).cost
    is_gram_faster = cost_ns < _MODEL_SETUP_NS or model_count <= 3 or gram.caches_values
    has_all_classes = not pairs or pairs.class_sizes.all()
    if is_gram_faster and has_all_classes and len(rows) * model_count <= _MAX_GRAM_DECISIONS:
        fit.set_precomputed_model(result)
        gram_rows = kernel.gram_indices[rows]
        X = compute_gram_decisions(gram, result.models, gram_rows, fit.trainer.tol)
        return fit.estimator, X
    fit.set_model(kernel.source, kernel.data.X, result)
    return fit.estimator, kernel.data.X[rows]
