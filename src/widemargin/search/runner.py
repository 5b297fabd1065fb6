"""Fit and score candidates on every split, sharing computation where it cannot change results."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

from widemargin.backends.protocols import Backend
from widemargin.backends.selection import create_backend
from widemargin.core.arrays import Array
from widemargin.core.monitor import Monitor
from widemargin.core.sklearn_compat import check_method_params, take_rows
from widemargin.core.sklearn_compat.search import BaseSearchCV, fit_and_score, take_split
from widemargin.estimators.kernel_base import KernelEstimator
from widemargin.runtime.memory import get_cache_bytes
from widemargin.runtime.thread_pool import get_thread_count, run_tasks
from widemargin.search.fold_data import Fold, FoldData, prepare_fold_data, prepare_shared_data
from widemargin.search.kernel_jobs import iter_kernel_jobs
from widemargin.search.linear_jobs import create_linear_jobs
from widemargin.search.paths import (
    Job,
    PathGroup,
    RegularizationPath,
    get_final_step,
    group_into_paths,
)
from widemargin.search.scoring import SplitScorer

SplitResult = dict[str, Any]  # Of one candidate on one split, as `fit_and_score` returns it.

_MIN_ROWS_FOR_THREADS = 600  # Smaller fits are mostly Python code, which holds the GIL.
_QUEUE_MEMORY_FRACTION = 1 / 8  # Of the memory budget, for the data of queued jobs.


@dataclass
class Runner:
    """Implements `paths.SearchContext` for the estimator and the options of `search`."""

    search: BaseSearchCV
    X: Any
    y: Any
    splits: list[tuple[Array, Array]]
    fit_params: dict[str, Any]
    split_scorer: SplitScorer
    monitor: Monitor
    reserved_seconds: float = 0.0  # Reserved from the time of `monitor`, for later work.
    stop_reasons: list[str] = field(default_factory=list, init=False)  # Of the shared fits.
    _results: dict[tuple[int, int], SplitResult] = field(default_factory=dict, init=False)
    _backends: dict[str, Backend] = field(default_factory=dict, init=False)

    def run(
        self, candidates: list[dict[str, Any]], *, share_computation: bool = True
    ) -> dict[int, list[SplitResult]]:
        """Return each split's result, by index, for the `candidates` that finished in time."""
        self._results = {}
        self._fit_count = len(candidates) * len(self.splits)
        groups = group_into_paths(self.search.estimator, candidates) if share_computation else []
        if groups and self.fit_params.keys() <= {groups[0].prefix + "sample_weight"}:
            self._run_shared_fits(groups)
        self._run_remaining_fits(candidates)
        split_indices = range(len(self.splits))
        return {
            index: [self._results[index, split] for split in split_indices]
            for index in range(len(candidates))
            if all((index, split) in self._results for split in split_indices)
        }

    def load_features(self) -> Any:
        """Return `X` in this process's memory."""
        return self.X

    def restrict_to_rows(self, rows: Array) -> Runner:
        """Return a runner whose data and splits are restricted to the ascending `rows`."""

        def restrict(indices: Array) -> Array:
            return rows.searchsorted(indices[np.isin(indices, rows)])

        X, y = take_split(self.search.estimator, self.X, self.y, rows, rows)
        score_params = check_method_params(self.X, self.split_scorer.params, rows)
        return replace(
            self,
            X=X,
            y=y,
            splits=[(restrict(train), restrict(test)) for train, test in self.splits],
            fit_params=check_method_params(self.X, self.fit_params, rows),
            split_scorer=replace(self.split_scorer, y=y, params=score_params),
        )

    def _run_shared_fits(self, groups: list[PathGroup]) -> None:
        estimator = groups[0].paths[0][0].estimator
        self.n_threads = get_thread_count(self.search.n_jobs or estimator.n_jobs)
        max_bytes = _QUEUE_MEMORY_FRACTION * get_cache_bytes(getattr(estimator, "cache_size", None))
        queue: list[Job] = []
        for jobs in self._iter_jobs(groups):
            queue += jobs
            del jobs  # So that draining the queue frees their data.
            if sum(job.n_bytes for job in queue) > max_bytes:
                self._drain_queue(queue)
        self._drain_queue(queue)

    def _drain_queue(self, queue: list[Job]) -> None:
        is_small = len(self.splits[0][0]) < _MIN_ROWS_FOR_THREADS
        run_tasks(lambda job: job.run(), queue, 1 if is_small else self.n_threads)
        queue.clear()

    def _iter_jobs(self, groups: list[PathGroup]) -> Iterator[list[Job]]:
        for group in groups:
            shared_data = self._shared_data if group.preprocessor is None else None
            paths = [path for path in group.paths if _is_shareable(path, shared_data is not None)]
            if not paths:
                continue
            kernel_paths = [path for path in paths if _is_kernel_path(path)]
            linear_paths = [path for path in paths if not _is_kernel_path(path)]
            for data in [shared_data] if shared_data else self._iter_fold_data(group.preprocessor):
                yield create_linear_jobs(data, linear_paths, self)
                yield from iter_kernel_jobs(data, kernel_paths, self)

    @cached_property
    def _folds(self) -> list[Fold]:
        folds = []
        for index, (train, test) in enumerate(self.splits):
            weights = check_method_params(self.X, self.fit_params, train).values()
            folds.append(Fold(index, train, test, next(iter(weights), None)))
        return folds

    def _iter_fold_data(self, preprocessor: Pipeline | None) -> Iterator[FoldData]:
        """Skip folds with invalid data. `_run_remaining_fits` then reports the error."""
        for fold in self._folds:
            try:
                data = prepare_fold_data(preprocessor, self.X, self.y, fold)
            except Exception:  # The user's transformers may raise anything.
                continue
            yield data

    @cached_property
    def _shared_data(self) -> FoldData | None:
        """The data for all folds, if it is valid and every training set has every class."""
        if self.needs_full_estimators:
            return None
        try:
            data = prepare_shared_data(self.X, self.y, self._folds)
            if is_classifier(self.search.estimator):
                classes, codes = np.unique(np.ravel(self.y), return_inverse=True)
                for train, _ in self.splits:
                    if not np.bincount(codes[train], minlength=len(classes)).all():
                        return None
        except (ValueError, TypeError):
            return None
        return data

    def _run_remaining_fits(self, candidates: list[dict[str, Any]]) -> None:
        """Run the fits that have no result yet independently, as scikit-learn does."""
        search = self.search
        keys = product(range(len(candidates)), range(len(self.splits)))
        remaining = [key for key in keys if key not in self._results]
        if not remaining or self.get_remaining_seconds() <= 0:
            return
        fits = (
            delayed(fit_and_score)(
                clone(search.estimator),
                self.X,
                self.y,
                scorer=self.split_scorer.scorer,
                train=self.splits[split_index][0],
                test=self.splits[split_index][1],
                verbose=0,
                parameters=candidates[candidate_index],
                fit_params=self.fit_params,
                score_params=self.split_scorer.params,
                return_train_score=search.return_train_score,
                return_times=True,
                error_score=search.error_score,
            )
            for candidate_index, split_index in remaining
            if self.get_remaining_seconds() > 0
        )
        # joblib cannot start workers once the main thread has ended.
        n_jobs = search.n_jobs if threading.main_thread().is_alive() else 1
        parallel = Parallel(n_jobs, pre_dispatch=search.pre_dispatch, return_as="generator")
        for result, key in zip(parallel(fits), remaining, strict=False):
            self._store_result(key, result)

    def _store_result(self, key: tuple[int, int], result: SplitResult) -> None:
        self._results[key] = result
        self.monitor.status = f"{len(self._results):,} of {self._fit_count:,} fits"

    @property
    def needs_full_estimators(self) -> bool:
        return not self.split_scorer.reads_predictions_only

    @property
    def needs_probabilities(self) -> bool:
        return self.split_scorer.reads_probabilities

    def get_backend(self, device: str) -> Backend:
        """Return one backend per device, so that the search's kernels reuse its buffers."""
        if device not in self._backends:
            self._backends[device] = create_backend(device, self.n_threads)
        return self._backends[device]

    def get_remaining_seconds(self) -> float:
        return self.monitor.get_remaining_seconds() - self.reserved_seconds

    def record_fit(
        self,
        candidate_index: int,
        data: FoldData,
        fold: Fold,
        estimator: Any,
        fit_seconds: float,
        get_predictor: Callable[[Array], tuple[Any, Any]],
    ) -> None:
        def compute_score(data_rows: Array, original_rows: Array) -> Any:
            if self.needs_full_estimators:
                return self.split_scorer(estimator, take_rows(self.X, original_rows), original_rows)
            return self.split_scorer(*get_predictor(data_rows), original_rows)

        self.stop_reasons.append(estimator.certificate_.reason)
        if self.needs_full_estimators:
            estimator = self._restore_pipeline(data, estimator)
        train, test = self.splits[fold.split_index]
        start_time = time.perf_counter()
        result: SplitResult = {"fit_error": None, "fit_time": fit_seconds}
        result["test_scores"] = compute_score(fold.test, test)
        result["score_time"] = time.perf_counter() - start_time
        if self.search.return_train_score:
            result["train_scores"] = compute_score(fold.train, train)
        self._store_result((candidate_index, fold.split_index), result)

    def _restore_pipeline(self, data: FoldData, estimator: Any) -> Any:
        """Return the fitted estimator or pipeline that takes the search's original rows."""
        estimator.n_features_in_ = data.X.shape[1]
        if data.feature_names is not None:
            estimator.feature_names_in_ = data.feature_names
        prefix, _ = get_final_step(self.search.estimator)
        if not prefix:
            return estimator
        steps = data.preprocessor.steps if data.preprocessor else []
        return Pipeline([*steps, (prefix.removesuffix("__"), estimator)])


def _is_kernel_path(path: RegularizationPath) -> bool:
    return isinstance(path[0].estimator, KernelEstimator)


def _is_shareable(path: RegularizationPath, has_shared_data: bool) -> bool:
    """A callable kernel may learn from its input, so it must never see a fold's test rows."""
    kernel = getattr(path[0].estimator, "kernel", None)
    return not callable(kernel) and (kernel != "precomputed" or has_shared_data)
