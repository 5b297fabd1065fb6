"""Create an estimator from a model name and parameters."""

from collections.abc import Iterable, Mapping
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from widemargin.core.arrays import Array, Matrix
from widemargin.core.sklearn_compat import validate_estimator_params
from widemargin.workbench.settings import Settings

# Modules are imported on use, as descent needs an extra.
_CLASSIFIERS = {
    "svm": "classifiers:SVC",
    "linear-svm": "linear_svm:LinearSVC",
    "logistic": "logistic:LogisticRegression",
    "descent": "descent:DescentClassifier",
}
_REGRESSORS = {
    "svm": "regressors:SVR",
    "linear-svm": "linear_svm:LinearSVR",
    "descent": "descent:DescentRegressor",
}
_HIDDEN_PARAMETERS = ("break_ties", "probability", "random_state", "verbose", "n_jobs", "device")


def get_exact_model_names(is_classification: bool) -> list[str]:
    """Return the names of the exactly solved models for a task."""
    return ["svm", "linear-svm", "logistic"] if is_classification else ["svm", "linear-svm"]


def create_estimator(name: str, is_classification: bool, settings: Settings) -> BaseEstimator:
    class_paths = _CLASSIFIERS if is_classification else _REGRESSORS
    if name not in class_paths:
        raise ValueError(
            f"--model {name} predicts classes, but the target is continuous; "
            "use --model linear-svm, --task classification, or another --target"
        )
    estimator = resolve_name(f"widemargin.estimators.{class_paths[name]}")()
    if hasattr(estimator, "break_ties"):  # One pass then gives both labels and scores.
        estimator.break_ties = True
    if hasattr(estimator, "random_state"):
        estimator.random_state = settings.seed
    if hasattr(estimator, "device") and settings.cluster is None:
        estimator.device = settings.device
    return estimator


def has_parameters(estimator: BaseEstimator, names: Iterable[str]) -> bool:
    return set(names) <= vars(estimator).keys()


def configure_estimator(
    estimator: BaseEstimator, name: str, parameters: Mapping[str, Any]
) -> BaseEstimator:
    """Set `parameters` and validate them now, rather than during a search."""
    for parameter in parameters:
        if not has_parameters(estimator, [parameter]):
            flag = f"--{parameter.replace('_', '-')}"
            raise ValueError(f"{flag} does not apply to {name} here; remove it, or change --model")
    validate_estimator_params(estimator.set_params(**parameters))
    return estimator


def get_display_parameters(estimator: BaseEstimator | Baseline) -> dict[str, Any]:
    """Return the main parameters, and any other that differs from its default."""
    if isinstance(estimator, Baseline):
        return {}
    defaults = vars(type(estimator)())
    values = estimator.get_params(deep=False)
    main = {"kernel", "C", "optimizer", "steps"}
    if values.get("kernel") != "linear":
        main.add("gamma")
    names = [name for name in defaults if name in values and name not in _HIDDEN_PARAMETERS]
    return {name: values[name] for name in names if name in main or values[name] != defaults[name]}


class Baseline:
    """Predicts the mean, or the most frequent class with the class priors as probabilities."""

    def fit(self, X: Matrix, y: Array, sample_weight: Array) -> Self:
        self.is_regression = y.dtype.kind == "f"
        totals = y @ sample_weight if self.is_regression else np.bincount(y, sample_weight)
        self.constant = totals / sample_weight.sum()
        return self

    def predict(self, X: Matrix) -> Array:
        return np.full(X.shape[0], self.constant if self.is_regression else self.constant.argmax())

    def predict_proba(self, X: Matrix) -> Array:
        return np.tile(self.constant, (X.shape[0], 1))

    decision_function = predict_proba
