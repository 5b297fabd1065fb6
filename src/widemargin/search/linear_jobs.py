"""The linear fits of a search, which share each fold's design and warm-start along C."""

from __future__ import annotations

import time
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from widemargin.core.arrays import Array
from widemargin.linear.trainer import TrainingData
from widemargin.runtime.thread_pool import limit_blas_threads
from widemargin.search.fold_data import Fold, FoldData
from widemargin.search.paths import Job, RegularizationPath, SearchContext


def create_linear_jobs(
    table: FoldData, paths: list[RegularizationPath], recorder: SearchContext
) -> list[Job]:
    jobs = [
        partial(_fit_path, table, path, fold, recorder) for path in paths for fold in table.folds
    ]
    return [Job(job, table.n_bytes / len(jobs)) for job in jobs]


@limit_blas_threads()  # Set once for the whole path.
def _fit_path(
    table: FoldData, path: RegularizationPath, fold: Fold, recorder: SearchContext
) -> None:
    """Fit each C of `path`. A failed fit is not recorded, so scikit-learn's loop reports it."""
    data = TrainingData(table.X[fold.train], is_shared=len(path) > 1)
    X_test = table.X[fold.test]
    y = None if table.y is None else table.y[fold.train]

    def get_scoring_inputs(estimator: Any, rows: Array) -> tuple[Any, Any]:
        return estimator, X_test if rows is fold.test else data.X

    for index, candidate in path:
        if (seconds := recorder.get_remaining_seconds()) <= 0:
            return
        estimator = copy(candidate)
        start_time = time.perf_counter()
        estimator.n_jobs = recorder.n_threads
        estimator.n_features_in_ = table.X.shape[1]
        if seconds < (estimator.max_time or np.inf):
            estimator.max_time = seconds
        try:
            estimator.fit(data, y, fold.weights)
        except ValueError:
            continue
        if recorder.get_remaining_seconds() > 0:
            seconds = time.perf_counter() - start_time
            recorder.record_fit(
                index, table, fold, estimator, seconds, partial(get_scoring_inputs, estimator)
            )
