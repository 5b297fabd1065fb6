"""Score fitted estimators on a split's rows, exactly as scikit-learn's search would."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import config_context, get_config

from widemargin.core.arrays import Array
from widemargin.core.sklearn_compat import check_method_params, take_rows
from widemargin.core.sklearn_compat.search import compute_score, get_response_methods


def _compute_accuracy(y: Array, predicted: Array, weights: Array | None) -> float:
    return float(np.average(y == predicted, weights=weights))


def _compute_mse(y: Array, predicted: Array | float, weights: Array | None) -> float:
    return float(np.average((y.astype(np.float64) - predicted) ** 2, weights=weights))


def _compute_r2(y: Array, predicted: Array, weights: Array | None) -> float:
    variance = _compute_mse(y, np.average(y.astype(np.float64), weights=weights), weights)
    return 1 - _compute_mse(y, predicted, weights) / variance if variance else np.nan


# scikit-learn's metrics spend longer validating their input than a small fit takes.
_FAST_METRICS: dict[str, Callable[[Array, Array, Array | None], float]] = {
    "accuracy": _compute_accuracy,
    "neg_mean_squared_error": lambda *args: -_compute_mse(*args),
    "neg_root_mean_squared_error": lambda *args: -(_compute_mse(*args) ** 0.5),
    "r2": _compute_r2,
}


@dataclass
class SplitScorer:
    """Applies `scorer` to subsets of the rows. `params` have an entry for each row of `y`."""

    scorer: Any
    metric_name: str | None
    y: Any
    params: dict[str, Any]
    error_score: float | str
    _config: dict[str, Any] = field(default_factory=get_config)  # Threads do not inherit it.
    # A user's scorer may not be thread-safe.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the lock."""
        state = self.scorer, self.metric_name, self.y, self.params, self.error_score, self._config
        return SplitScorer, state

    @cached_property
    def reads_predictions_only(self) -> bool:
        """False for a custom scorer, which may inspect the estimator or the original rows."""
        return get_response_methods(self.scorer) is not None

    @cached_property
    def reads_probabilities(self) -> bool:
        methods = get_response_methods(self.scorer)
        return methods is None or any("proba" in method for method in methods)

    @cached_property
    def _flat_y(self) -> Array:
        return np.ravel(self.y)

    def __call__(self, estimator: Any, X: Any, rows: Array) -> Any:
        """Return the score of `estimator` on `X`, which holds `rows` of the search's data."""
        params = check_method_params(self._flat_y, self.params, rows) if self.params else {}
        if self.metric_name in _FAST_METRICS and params.keys() <= {"sample_weight"}:
            weights = params.get("sample_weight")
            if weights is None or np.any(weights):
                metric = _FAST_METRICS[self.metric_name]
                score = metric(self._flat_y[rows], estimator.predict(X), weights)
                if not np.isnan(score):
                    return score
        y = None if self.y is None else take_rows(self.y, rows)
        with self._lock, config_context(**self._config):
            return compute_score(estimator, X, y, self.scorer, params, self.error_score)
