"""Logistic and softmax regression."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import special

from widemargin.core.arrays import Array, split_rows
from widemargin.core.sklearn_compat import Hidden, Interval, StrOptions
from widemargin.estimators.base import C_RANGE, append_docstring, support_distributed_input
from widemargin.estimators.inputs import validate_classes, validate_weights
from widemargin.estimators.linear_base import (
    ABSENT_CLASS_INTERCEPT,
    SHARED_PARAMETERS,
    LinearClassifier,
    find_present_classes,
)
from widemargin.linear.losses import Logistic, Loss, Softmax
from widemargin.linear.penalties import Penalty
from widemargin.linear.trainer import Problem
from widemargin.runtime.thread_pool import get_thread_count, run_tasks

_SOLVERS = "auto lbfgs liblinear newton-cd newton-cd-gram newton-cg newton-cholesky sag saga"
_UNSET = Hidden(StrOptions({"deprecated"}))  # The default in scikit-learn's get_params().


class DefaultC(float):
    """The default C, marked by a type that survives `clone` and pickling."""


# scikit-learn requires a plain float in the signature, so `__init__` detects it by identity.
_DEFAULT_C = float("1")


def _create_binary_loss(labels: Array, costs: Array) -> Loss:
    return Logistic(2.0 * labels - 1, costs)


@append_docstring(SHARED_PARAMETERS)
class LogisticRegression(LinearClassifier):
    """Logistic or softmax regression, as in scikit-learn, with a certificate.

    It minimizes C * the summed log loss + l1_ratio * |w|_1 + (1 - l1_ratio) * |w|^2 / 2. The
    intercept is never penalized.

    Parameters
    ----------
    penalty : {'l2', 'l1', 'elasticnet'} or None, optional
        If given, it overrides `l1_ratio`, which only 'elasticnet' then reads.
    C : float, default=1.0
        The inverse strength of the penalty; infinity means none.
    alpha : float, default=1.0
        1 / C. Give one of the two.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty.
    class_weight : dict, 'balanced' or None, default=None
        Multiplies the sample weights of each class.
    warm_start : bool, default=False
        Whether to start from the coefficients of the last fit.
    solver, intercept_scaling
        Accepted for compatibility. `solver_` names the method that was really used.
    """

    _parameter_constraints = {
        **LinearClassifier._parameter_constraints,
        "penalty": [StrOptions({"l1", "l2", "elasticnet"}), None, _UNSET],
        "C": [*C_RANGE, _UNSET],
        "alpha": [Interval(Real, 0, None, closed="left")],
        "l1_ratio": [Interval(Real, 0, 1, closed="both"), None],
        "dual": ["boolean", _UNSET],
        "intercept_scaling": [Interval(Real, 0, None, closed="neither"), _UNSET],
        "solver": [StrOptions(set(_SOLVERS.split()))],
        "warm_start": ["boolean"],
    }

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = _DEFAULT_C,
        alpha: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        solver: str = "auto",
        warm_start: bool = False,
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
        self.C = DefaultC(C) if C is _DEFAULT_C else C
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.class_weight = class_weight
        self.solver = solver
        self.warm_start = warm_start
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.max_iter = max_iter
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.device = device
        self.verbose = verbose

    def resolve_regularization(self) -> tuple[float, float]:
        """Return C and `l1_ratio`, from whichever parameters were given."""
        C = 1.0 if isinstance(self.C, str) else float(self.C)
        if self.alpha != 1:
            if not isinstance(self.C, DefaultC | str):
                raise ValueError(
                    "You must set either 'alpha' or the deprecated 'C', but not both. "
                    f"Got alpha={self.alpha} and C={self.C}."
                )
            C = 1 / self.alpha if self.alpha else np.inf
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be specified when penalty is elasticnet.")
        l1_ratio = {"l1": 1.0, "l2": 0.0}.get(str(self.penalty), self.l1_ratio or 0.0)
        return np.inf if self.penalty is None else C, l1_ratio

    def _get_warm_start(self, feature_count: int, is_present: Array) -> tuple[Array, Array] | None:
        """Return the previous fit's coefficients and intercepts, if they can be reused."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        coef = self._dense_coef.astype(float)
        expected = (1 if len(is_present) == 2 else len(is_present), feature_count)
        if coef.shape != expected:
            raise ValueError(
                f"warm_start needs the same classes and columns as before: coef_ has shape "
                f"{coef.shape}, and this data needs {expected}."
            )
        intercepts = np.broadcast_to(self.intercept_ if self.fit_intercept else 0.0, len(coef))
        if not is_present.all() or intercepts.min() == ABSENT_CLASS_INTERCEPT:
            return None
        if (
            len(coef) > 1 and not self.resolve_regularization()[1]
        ):  # The solver keeps these sums at zero.
            coef = coef - coef.mean(axis=0)
        return coef, intercepts

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A sample weight of k is equivalent to k copies of the row."""
        with self._begin_fit() as monitor:
            C, l1_ratio = self.resolve_regularization()
            X = self._prepare_training_data(X)
            weights = validate_weights(sample_weight, X)
            classes, codes, class_weights = validate_classes(self, X, y, weights)
            # An infinite C means unit costs and a zero penalty.
            cost_scale, strength = (1.0, 0.0) if np.isinf(C) else (C, 1.0)
            costs = weights * class_weights[codes] * cost_scale
            is_present, labels = find_present_classes(codes, costs)
            class_count = int(is_present.sum())
            loss = partial(Softmax, class_count) if class_count > 2 else _create_binary_loss
            scaling = np.inf if self.fit_intercept else None
            l1, l2 = strength * l1_ratio, strength * (1 - l1_ratio)
            problem = Problem([loss], (labels, costs), Penalty.create(X.shape[1], l1, l2, scaling))
            start = self._get_warm_start(X.shape[1], is_present)
            coef, intercepts, step_count, certificate = self._train(X, problem, monitor, start)
            if class_count > 2:
                intercepts -= intercepts.mean()
            self._set_coefficients(coef, intercepts, is_present)
            self.classes_ = classes
            self.n_iter_ = np.array([step_count], np.int32)
            self.solver_ = certificate.method
            self._set_certificate(certificate)
        return self

    @support_distributed_input
    def predict_proba(self, X: Any) -> Array:
        """Return class probabilities, with a column for each of `classes_`."""
        scores = self._compute_scores(X)
        out = np.empty((len(scores), 2)) if scores.shape[1] == 1 else scores

        def convert_chunk(chunk: slice) -> None:
            if out is scores:
                out[chunk] = special.softmax(scores[chunk], axis=1)
            else:
                out[chunk, 0], out[chunk, 1] = special.expit([[-1], [1]] * scores[chunk, 0])

        run_tasks(
            convert_chunk, split_rows(len(out), out.shape[1], 2**16), get_thread_count(self.n_jobs)
        )
        return out

    @support_distributed_input
    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`, which is finite even where that underflows."""
        scores = self._compute_scores(X)
        scores = np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores
        return special.log_softmax(scores, axis=1)
