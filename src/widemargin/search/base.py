"""The base search: scikit-learn's interface and results, computed by a `Runner`."""

from __future__ import annotations

import time
from abc import abstractmethod
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.model_selection import check_cv
from sklearn.utils import Bunch, indexable

from widemargin.backends.dispatch import load_into_memory, to_host
from widemargin.core.arrays import Array, is_dask
from widemargin.core.monitor import Monitor
from widemargin.core.sklearn_compat import (
    check_method_params,
    count_samples,
    validate_estimator_params,
)
from widemargin.core.sklearn_compat import search as sklearn_search
from widemargin.search.runner import Runner, SplitResult
from widemargin.search.scoring import SplitScorer


class BaseSharedSearchCV(sklearn_search.BaseSearchCV):
    max_time: float | None = None

    @abstractmethod
    def _evaluate_candidates(self, runner: Runner) -> dict[str, Any]:
        """Evaluate the candidates and return `cv_results_`."""

    def _create_splits(self, X: Any, y: Any, params: dict[str, Any]) -> list[tuple[Array, Array]]:
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        rows = np.arange(count_samples(X))  # A split may also be a pair of masks or of lists.
        return [(rows[train], rows[test]) for train, test in splitter.split(X, y, **params)]

    def _get_metric_name(self) -> str | None:
        if self.scoring is not None:
            return self.scoring if isinstance(self.scoring, str) else None
        if is_classifier(self):
            return "accuracy"
        return "r2" if is_regressor(self) else None

    def _create_runner(
        self, cls: type[Runner], X: Any, y: Any, routed: Bunch, scorer: Any, monitor: Monitor
    ) -> Runner:
        splits = self._create_splits(X, y, routed.splitter.split)
        metric_name = self._get_metric_name()
        split_scorer = SplitScorer(scorer, metric_name, y, routed.scorer.score, self.error_score)
        return cls(self, X, y, splits, routed.estimator.fit, split_scorer, monitor)

    def _create_cv_results(
        self,
        candidates: list[dict[str, Any]],
        results: list[list[SplitResult]],
        **extra_columns: Any,
    ) -> dict[str, Any]:
        flat_results = [result for split_results in results for result in split_results]
        if not flat_results:
            raise ValueError("No fits were performed: there are no splits or no candidates.")
        return sklearn_search.format_results(self, candidates, flat_results, extra_columns)

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Score every candidate on every split, and refit the best on all rows."""
        validate_estimator_params(self)
        scorer = sklearn_search.create_scorer(self)
        runner_class = Runner
        X = X_refit = to_host(X)
        if is_dask(X):
            from widemargin.search.distributed import DistributedRunner, IndexableCollection

            runner_class = DistributedRunner
            X = IndexableCollection(X)
            X_refit = X.to_collection()
        X, y = indexable(X, load_into_memory(y))
        params = check_method_params(
            X, {key: load_into_memory(value) for key, value in params.items()}
        )
        routed = sklearn_search.route_fit_params(self, params)
        with Monitor(type(self).__name__, self.max_time, bool(self.verbose)) as monitor:
            runner = self._create_runner(runner_class, X, y, routed, scorer, monitor)
            self.n_splits_ = len(runner.splits)
            cv_results = self._evaluate_candidates(runner)
            del runner  # Free its buffers before the refit.
            if self.refit or not self.multimetric_:
                self._set_best_candidate(cv_results)
            if self.refit:
                monitor.stage = "refitting"
                start_time = time.perf_counter()
                self.best_estimator_ = self._refit_best_estimator(
                    X_refit, y, routed.estimator.fit, monitor
                )
                self.refit_time_ = time.perf_counter() - start_time
                if hasattr(self.best_estimator_, "feature_names_in_"):
                    self.feature_names_in_ = self.best_estimator_.feature_names_in_
        self.scorer_ = sklearn_search.unwrap_scorer(scorer)
        self.cv_results_ = cv_results
        return self

    def score(self, X: Any, y: Any = None, **params: Any) -> Any:
        """Return the best estimator's score under the search's `scoring`."""
        return super().score(X, load_into_memory(y), **params)

    def _set_best_candidate(self, cv_results: dict[str, Any]) -> None:
        metric = self.refit if self.multimetric_ else "score"
        self.best_index_ = sklearn_search.select_best_index(self, metric, cv_results)
        if not callable(self.refit):
            self.best_score_ = cv_results[f"mean_test_{metric}"][self.best_index_]
        self.best_params_ = cv_results["params"][self.best_index_]

    def _create_best_estimator(self) -> Any:
        return clone(self.estimator).set_params(**clone(self.best_params_, safe=False))

    def _refit_best_estimator(
        self, X: Any, y: Any, params: dict[str, Any], monitor: Monitor
    ) -> Any:
        return self._create_best_estimator().fit(X, y, **params)
