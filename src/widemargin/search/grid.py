"""Exhaustive grid search."""

from __future__ import annotations

from typing import Any, Self

from sklearn import model_selection

from widemargin.core.sklearn_compat.search import has_callbacks
from widemargin.search.base import BaseSharedSearchCV
from widemargin.search.paths import get_final_step, is_supported
from widemargin.search.runner import Runner


class GridSearchCV(BaseSharedSearchCV, model_selection.GridSearchCV):
    """`sklearn.model_selection.GridSearchCV`, with the same parameters and results, but faster.

    For widemargin's estimators, alone or at the end of a Pipeline, the fits share kernel values and
    transformed data, and each value of C warm-starts the next. Nothing leaks from a fold's test
    rows into its training. Any other estimator is searched by scikit-learn.

    Parameters
    ----------
    n_jobs : int or None, default=None
        The number of threads. None leaves it to the estimator, whose default is all cores.
    verbose : int, default=0
        Whether to show live progress.

    The other parameters, and the attributes, are scikit-learn's.
    """

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Score every candidate on every split, and refit the best on all rows."""
        if has_callbacks(self) or not is_supported(get_final_step(self.estimator)[1]):
            return model_selection.GridSearchCV.fit(self, X, y, **params)
        return super().fit(X, y, **params)

    def _evaluate_candidates(self, runner: Runner) -> dict[str, Any]:
        candidates = list(model_selection.ParameterGrid(self.param_grid))
        return self._create_cv_results(candidates, list(runner.run(candidates).values()))
