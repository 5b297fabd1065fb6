"""Linear SVMs, with scikit-learn's objectives."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from widemargin.core.arrays import Array
from widemargin.core.sklearn_compat import Interval, StrOptions
from widemargin.estimators.base import append_docstring, compute_margin, support_distributed_input
from widemargin.estimators.inputs import validate_classes, validate_targets, validate_weights
from widemargin.estimators.linear_base import (
    SHARED_PARAMETERS,
    LinearClassifier,
    LinearEstimator,
    find_present_classes,
)
from widemargin.linear.losses import (
    BoxConstrainedLoss,
    CrammerSinger,
    Loss,
    LossFactory,
    compute_target_scale,
)
from widemargin.linear.penalties import Penalty
from widemargin.linear.trainer import Problem

_CONSTRAINTS = {"C": [Interval(Real, 0, None, closed="neither")], "penalize_intercept": ["boolean"]}


def _create_one_vs_rest_loss(
    class_index: int, codes: Array, positive_costs: Array, negative_costs: Array, *, squared: bool
) -> Loss:
    is_positive = codes == class_index
    costs = np.where(is_positive, positive_costs, negative_costs)
    return BoxConstrainedLoss.create_hinge(2.0 * is_positive - 1, costs, squared=squared)


class _LinearSvm(LinearEstimator):
    intercept_scaling: float
    penalize_intercept: bool

    def _create_penalty(self, feature_count: int, *, is_l1: bool = False) -> Penalty:
        scaling = self.intercept_scaling if self.penalize_intercept else np.inf
        return Penalty.create(
            feature_count, float(is_l1), float(not is_l1), scaling if self.fit_intercept else None
        )

    @property
    def margin_(self) -> Any:
        """The margin width 2 / |w|, with one value per class if there are more than two."""
        return compute_margin(self.coef_)


@append_docstring(SHARED_PARAMETERS)
class LinearSVC(_LinearSvm, LinearClassifier):
    """A linear SVM classifier, as in `sklearn.svm.LinearSVC`, with a certificate.

    It minimizes C * the summed loss + |w|^2 / 2, or + |w|_1.

    Parameters
    ----------
    penalty : {'l2', 'l1'}, default='l2'
        'l1' needs the squared hinge.
    loss : {'squared_hinge', 'hinge'}, default='squared_hinge'
        The cost of a margin violation.
    C : float, default=1.0
        The weight of the loss.
    multi_class : {'ovr', 'crammer_singer'}, default='ovr'
        One-vs-rest models, or one joint hinge loss with an L2 penalty.
    class_weight : dict, 'balanced' or None, default=None
        Multiplies C for each class; with one-vs-rest, only in that class's own model.
    intercept_scaling : float, default=1
        As in LIBLINEAR, the intercept is penalized as the weight of a column of this value.
    penalize_intercept : bool, default=True
        False gives the textbook SVM, whose intercept is not penalized.
    """

    _parameter_constraints = {
        **LinearClassifier._parameter_constraints,
        **_CONSTRAINTS,
        "penalty": [StrOptions({"l1", "l2"})],
        "loss": [StrOptions({"hinge", "squared_hinge"})],
        "multi_class": [StrOptions({"ovr", "crammer_singer"})],
    }

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        C: float = 1.0,
        dual: bool | str = "auto",
        multi_class: str = "ovr",
        class_weight: dict[Any, float] | str | None = None,
        penalize_intercept: bool = True,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        random_state: Any = None,
        max_iter: int = 10_000,
        max_time: float | None = None,
        n_jobs: int | None = None,
        device: str = "cpu",
        verbose: bool | int = 0,
    ) -> None:
        self.penalty = penalty
        self.loss = loss
        self.C = C
        self.dual = dual
        self.multi_class = multi_class
        self.class_weight = class_weight
        self.penalize_intercept = penalize_intercept
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.max_iter = max_iter
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A sample weight of k is equivalent to k copies of the row."""
        with self._begin_fit() as monitor:
            is_crammer_singer = self.multi_class == "crammer_singer"
            if self.penalty == "l1" and self.loss == "hinge" and not is_crammer_singer:
                raise ValueError(
                    "Unsupported set of arguments: The combination of penalty='l1' and "
                    "loss='hinge' is not supported. Use loss='squared_hinge'."
                )
            X = self._prepare_training_data(X)
            unweighted_costs = self.C * validate_weights(sample_weight, X)
            classes, codes, class_weights = validate_classes(self, X, y, unweighted_costs)
            costs = unweighted_costs * class_weights[codes]
            is_present, labels = find_present_classes(codes, costs)
            present = np.flatnonzero(is_present)
            is_binary = len(present) == 2
            is_squared = self.loss == "squared_hinge"
            losses: list[LossFactory] = [
                partial(_create_one_vs_rest_loss, k, squared=is_squared)
                for k in (present[1:] if is_binary else present)
            ]
            arrays: tuple[Array, ...] = (codes, costs, costs if is_binary else unweighted_costs)
            if is_crammer_singer:
                losses = [partial(CrammerSinger, len(present))]
                arrays = labels, costs
            penalty = self._create_penalty(
                X.shape[1], is_l1=self.penalty == "l1" and not is_crammer_singer
            )
            coef, intercepts, self.n_iter_, certificate = self._train(
                X, Problem(losses, arrays, penalty), monitor
            )
            if is_crammer_singer and is_binary:
                coef, intercepts = np.diff(coef, axis=0), np.diff(intercepts)
            self._set_coefficients(coef, intercepts, is_present)
            self.classes_ = classes
            if not self.fit_intercept and is_present.all():
                self.intercept_ = 0.0
            self._set_certificate(certificate)
        return self


@append_docstring(SHARED_PARAMETERS)
class LinearSVR(RegressorMixin, _LinearSvm):
    """Linear support vector regression, as in `sklearn.svm.LinearSVR`, with a certificate.

    It minimizes C * the summed loss + |w|^2 / 2.

    Parameters
    ----------
    epsilon : float, default=0.0
        The half-width of the tube inside which errors cost nothing.
    loss : {'epsilon_insensitive', 'squared_epsilon_insensitive'}, default='epsilon_insensitive'
        The cost of an error outside the tube.
    C : float, default=1.0
        The weight of the loss.
    intercept_scaling : float, default=1
        As in LIBLINEAR, the intercept is penalized as the weight of a column of this value.
    penalize_intercept : bool, default=True
        False gives the textbook SVM, whose intercept is not penalized.
    """

    _parameter_constraints = {
        **LinearEstimator._parameter_constraints,
        **_CONSTRAINTS,
        "epsilon": [Interval(Real, 0, None, closed="left")],
        "loss": [StrOptions({"epsilon_insensitive", "squared_epsilon_insensitive"})],
    }

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        dual: bool | str = "auto",
        penalize_intercept: bool = True,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        random_state: Any = None,
        max_iter: int = 10_000,
        max_time: float | None = None,
        n_jobs: int | None = None,
        device: str = "cpu",
        verbose: bool | int = 0,
    ) -> None:
        self.epsilon = epsilon
        self.C = C
        self.loss = loss
        self.dual = dual
        self.penalize_intercept = penalize_intercept
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.max_iter = max_iter
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A sample weight of k is equivalent to k copies of the row."""
        with self._begin_fit() as monitor:
            X = self._prepare_training_data(X)
            targets = validate_targets(self, X, y)
            costs = self.C * validate_weights(sample_weight, X)
            is_squared = self.loss == "squared_epsilon_insensitive"
            loss = partial(
                BoxConstrainedLoss.create_epsilon_insensitive,
                squared=is_squared,
                epsilon=float(self.epsilon),
                target_scale=1.0 if is_squared else compute_target_scale(targets),
            )
            problem = Problem([loss], (targets, costs), self._create_penalty(X.shape[1]))
            coef, intercepts, self.n_iter_, certificate = self._train(X, problem, monitor)
            self.coef_ = coef[0]
            self.intercept_ = intercepts if self.fit_intercept else 0.0
            self._set_certificate(certificate)
        return self

    @support_distributed_input
    def predict(self, X: Any) -> Array:
        return self._compute_scores(X)[:, 0]
