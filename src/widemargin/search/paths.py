"""Group a search's candidates into regularization paths: fits that differ only in C."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from copy import copy
from typing import Any, NamedTuple, Protocol

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from widemargin.backends.protocols import Backend
from widemargin.core.arrays import Array
from widemargin.core.sklearn_compat import validate_estimator_params
from widemargin.estimators.classifiers import SVC, NuSVC
from widemargin.estimators.linear_svm import LinearSVC, LinearSVR
from widemargin.estimators.logistic import LogisticRegression
from widemargin.estimators.one_class import OneClassSVM
from widemargin.estimators.regressors import SVR, NuSVR
from widemargin.search.fold_data import Fold, FoldData

# Subclasses are excluded, since they may override `fit` or `predict`.
_SUPPORTED_CLASSES = (SVC, NuSVC, SVR, NuSVR, OneClassSVM, LogisticRegression, LinearSVC, LinearSVR)


class Candidate(NamedTuple):
    candidate_index: int
    estimator: Any  # The final step, with the candidate's parameters.


RegularizationPath = list[Candidate]


class PathGroup(NamedTuple):
    """Paths that share a `preprocessor`. `prefix` starts the final step's parameter names."""

    preprocessor: Pipeline | None
    prefix: str
    paths: list[RegularizationPath]


class Job(NamedTuple):
    """Work for one thread, which other threads may join, and the memory held until it is done."""

    run: Callable[[], None]
    n_bytes: float


class SearchContext(Protocol):
    """What a job needs from its search."""

    n_threads: int

    @property
    def needs_full_estimators(self) -> bool:
        """Whether the scorer may use more of an estimator than its prediction methods."""

    @property
    def needs_probabilities(self) -> bool: ...

    def get_backend(self, device: str) -> Backend: ...

    def get_remaining_seconds(self) -> float: ...

    def record_fit(
        self,
        candidate_index: int,
        data: FoldData,
        fold: Fold,
        estimator: Any,
        fit_seconds: float,
        get_predictor: Callable[[Array], tuple[Any, Any]],
    ) -> None:
        """Score a fit and store the result.

        Unless `needs_full_estimators`, `get_predictor` maps rows of `data` to the estimator and
        the input to score.
        """


def make_params_key(params: dict[str, Any]) -> tuple[Any, ...]:
    """Return a key that compares scalars by value, and other objects by identity."""
    scalar_types = (str, int, float, np.number, type(None))
    return tuple(
        (name, type(value), value if isinstance(value, scalar_types) else id(value))
        for name, value in sorted(params.items())
    )


def _get_C(candidate: Candidate) -> float:
    estimator = candidate.estimator
    if isinstance(estimator, LogisticRegression):
        return estimator.resolve_regularization()[0]
    return getattr(estimator, "C", 1.0)


def is_supported(estimator: Any) -> bool:
    """Return whether the fits of `estimator` can share computation."""
    return type(estimator) in _SUPPORTED_CLASSES


def get_final_step(estimator: Any) -> tuple[str, Any]:
    """Return the parameter prefix and the final step of a pipeline, or else "" and `estimator`."""
    if type(estimator) is Pipeline and estimator.steps:
        name, step = estimator.steps[-1]
        return f"{name}__", step
    return "", estimator


def _create_preprocessor(estimator: Any, params: dict[str, Any]) -> Pipeline | None:
    if type(estimator) is not Pipeline or len(estimator.steps) < 2:
        return None
    return clone(estimator[:-1]).set_params(**clone(params, safe=False))


def group_into_paths(estimator: Any, candidates: list[dict[str, Any]]) -> list[PathGroup]:
    """Group `candidates` by preprocessor and path, omitting unsupported and invalid ones."""
    prefix, default_step = get_final_step(estimator)
    preprocessors: dict[Hashable, Pipeline | None] = {}
    groups: dict[Hashable, dict[Hashable, RegularizationPath]] = defaultdict(
        lambda: defaultdict(list)
    )
    for index, params in enumerate(candidates):
        step_params = {k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)}
        other_params = {k: v for k, v in params.items() if not k.startswith(prefix)}
        step = other_params.pop(prefix.removesuffix("__"), default_step)
        if (
            not is_supported(step)
            or "steps" in other_params
            or step_params.keys() - vars(step).keys()
        ):
            continue
        candidate = Candidate(index, copy(step))
        vars(candidate.estimator).update(step_params, verbose=False)
        group_key = make_params_key(other_params)
        try:
            validate_estimator_params(candidate.estimator)
            _get_C(candidate)  # It rejects conflicting parameters.
            if group_key not in preprocessors:
                preprocessors[group_key] = _create_preprocessor(estimator, other_params)
        except ValueError:
            continue
        fixed_params = {k: v for k, v in step_params.items() if k not in ("C", "alpha")}
        groups[group_key][id(step), make_params_key(fixed_params)].append(candidate)
    return [
        PathGroup(preprocessors[key], prefix, [sorted(path, key=_get_C) for path in paths.values()])
        for key, paths in groups.items()
    ]
