"""The private APIs of scikit-learn's searches and scorers."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.metrics._scorer import _MultimetricScorer, _PassthroughScorer, _Scorer
from sklearn.model_selection import _validation
from sklearn.model_selection._search import BaseSearchCV
from sklearn.model_selection._validation import _fit_and_score as fit_and_score
from sklearn.model_selection._validation import _score as compute_score
from sklearn.utils import Bunch
from sklearn.utils.metaestimators import _safe_split as take_split

__all__ = ["BaseSearchCV", "compute_score", "fit_and_score", "take_split"]


def create_scorer(search: BaseSearchCV) -> Any:
    """Return one callable for `search.scoring`, which may name several metrics."""
    return search._get_scorers()[0]


def unwrap_scorer(scorer: Any) -> Any:
    """Return a multi-metric scorer as a dict of scorers, and any other unchanged."""
    return scorer._scorers if isinstance(scorer, _MultimetricScorer) else scorer


def get_response_methods(scorer: Any) -> list[str] | None:
    """Return the estimator method that each metric prefers, or None for a custom scorer."""
    scorers = scorer._scorers.values() if isinstance(scorer, _MultimetricScorer) else [scorer]
    if any(type(single) not in (_Scorer, _PassthroughScorer) for single in scorers):
        return None
    return [np.atleast_1d(getattr(single, "_response_method", "predict"))[0] for single in scorers]


def has_callbacks(search: BaseSearchCV) -> bool:
    return bool(getattr(search, "_skl_callbacks", None))


def route_fit_params(search: BaseSearchCV, params: dict[str, Any]) -> Bunch:
    """Route `params` to `estimator.fit`, `scorer.score` and `splitter.split`."""
    return search._get_routed_params_for_fit(params)


def format_results(
    search: BaseSearchCV,
    candidates: list[dict[str, Any]],
    results: list[dict[str, Any]],
    extra_columns: dict[str, Any],
) -> dict[str, Any]:
    """Report failed fits, set `multimetric_`, and return `cv_results_`."""
    _validation._warn_or_raise_about_fit_failures(results, search.error_score)
    if callable(search.scoring):
        _validation._insert_error_scores(results, search.error_score)
    search.multimetric_ = isinstance(results[0]["test_scores"], dict)
    if callable(search.scoring) and search.multimetric_:
        search._check_refit_for_multimetric(results[0]["test_scores"])
    return search._format_results(candidates, search.n_splits_, results, extra_columns)


def select_best_index(search: BaseSearchCV, metric: str, cv_results: dict[str, Any]) -> int:
    return search._select_best_index(search.refit, metric, cv_results)
