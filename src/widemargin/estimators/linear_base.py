"""Base classes of the linear estimators: validation, delegation to the trainer, and prediction."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from widemargin.backends.dispatch import to_host
from widemargin.backends.selection import find_cuda_error, has_gpu
from widemargin.core.arrays import Array, Matrix, split_rows, to_dense
from widemargin.core.certificate import Certificate
from widemargin.core.monitor import Monitor
from widemargin.core.sklearn_compat import Interval, StrOptions, align_sparse_interface
from widemargin.estimators.base import CertifiedEstimator, support_distributed_input
from widemargin.estimators.inputs import (
    MAX_INPUT_VALUE,
    check_values,
    get_stored_values,
    is_dense_float_tensor,
    validate_features,
)
from widemargin.linear.solver import SolverSettings
from widemargin.linear.trainer import Problem, TrainingData, TrainingResult, train
from widemargin.runtime.thread_pool import get_thread_count, run_tasks

# The gap includes the squared gradient, whose rounding error would dominate for larger values.
_MAX_FEATURE_VALUE = 1e30
ABSENT_CLASS_INTERCEPT = (
    -1e30
)  # The intercept of a class with zero weight: finite, and below any real score.

SHARED_PARAMETERS = """
    tol : float, default=1e-4
        The maximum relative distance of the objective from its optimum.
    fit_intercept : bool, default=True
        Whether the model has an intercept.
    max_iter : int, default=10000
        The maximum number of solver steps.
    max_time : float or None, default=None
        Seconds after which the best model so far is returned.
    n_jobs : int or None, default=None
        The number of threads. None uses all the cores that the process is allowed.
    device : {'cpu', 'cuda', 'auto'}, default='cpu'
        Where to fit and predict. 'cuda' needs the `gpu` extra and a GPU;
        'auto' uses a GPU if there is one and the problem is large enough to benefit.
    verbose : int, default=0
        Whether to show live progress.
    dual, random_state
        Accepted for compatibility. The method depends on the data's shape, and is deterministic.

    Attributes
    ----------
    certificate_ : Certificate
        How close the fit is to its optimum, why it stopped, and the method that was used.

    The other attributes are those of scikit-learn's estimator of the same name.
    """


class LinearEstimator(CertifiedEstimator):
    fit_intercept: bool
    coef_: Any
    intercept_: Any

    _parameter_constraints = {
        **CertifiedEstimator._parameter_constraints,
        "tol": [Interval(Real, 0, None, closed="left")],
        "fit_intercept": ["boolean"],
        "intercept_scaling": [Interval(Real, 0, None, closed="neither")],
        "dual": ["boolean", StrOptions({"auto"})],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "random_state": ["random_state"],
    }

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in vars(self)  # Users also assign coefficients directly.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _prepare_training_data(self, X: Any) -> TrainingData:
        """Validate `X`, unless a search has already done so."""
        return (
            X if isinstance(X, TrainingData) else TrainingData(self._check_features(X, reset=True))
        )

    def _check_features(self, X: Any, *, reset: bool) -> Matrix:
        """Validate `X`. A tensor is not copied to the host if the GPU will read it."""
        if is_dense_float_tensor(X) and (
            not find_cuda_error()
            if self.device == "cuda"
            else self.device == "auto" and X.is_cuda and has_gpu()
        ):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_features(self, X, reset=reset, validate_values=False)

    def _train(
        self,
        data: TrainingData,
        problem: Problem,
        monitor: Monitor,
        warm_start: tuple[Array, Array] | None = None,
    ) -> TrainingResult:
        if data.design is None:
            has_intercept = bool(self.fit_intercept)
            design = self._select_backend(data.X).create_design(
                data.select_used_columns(),
                has_intercept=has_intercept,
                centered=has_intercept and bool(problem.penalty.is_unpenalized[-1]),
            )
            check_values(self, data.X, design.find_extremes(), _MAX_FEATURE_VALUE)
            data.design = design
        settings = SolverSettings(self.tol, self.max_iter, get_thread_count(self.n_jobs))
        return train(data, problem, settings, monitor, warm_start)

    def _set_certificate(self, certificate: Certificate) -> None:
        article = "an estimated" if certificate.gap_is_estimate else "a"
        gap = (certificate.duality_gap or 0) / (certificate.objective or 1)
        self._end_fit(certificate, f"{article} relative duality gap of {gap:.3g}")

    @property
    def _dense_coef(self) -> Array:
        return np.asarray(to_dense(self.coef_))

    def _compute_scores(self, X: Any) -> Array:
        """Return a column of scores for each row of `coef_`."""
        self._require_fit()
        X = self._check_features(X, reset=False)
        with np.errstate(invalid="ignore", over="ignore"):
            scores = self._select_backend(X).compute_scores(X, np.atleast_2d(self._dense_coef).T)
        # An invalid value propagates to its row's scores, so `X` needs no separate pass.
        if not np.abs(scores[:, 0]).max() <= _MAX_FEATURE_VALUE:
            check_values(self, X, get_stored_values(to_host(X)), MAX_INPUT_VALUE)
        scores += self.intercept_
        return scores

    def to_sklearn(self) -> Any:
        """Return an equivalent fitted scikit-learn estimator, which runs without widemargin."""
        from widemargin.estimators.to_sklearn import convert_linear_estimator

        self._require_fit()
        return convert_linear_estimator(self)


class LinearClassifier(ClassifierMixin, LinearEstimator):
    classes_: Array

    _parameter_constraints = {
        **LinearEstimator._parameter_constraints,
        "class_weight": [StrOptions({"balanced"}), dict, None],
    }

    def _set_coefficients(self, coef: Array, intercepts: Array, is_present: Array) -> None:
        """Set `coef_` and `intercept_`, adding a row for each class with zero weight."""
        if is_present.all():
            self.coef_, self.intercept_ = coef, intercepts
            return
        if len(coef) == 1:
            coef = np.vstack([-coef, coef]) / 2
            intercepts = np.hstack([-intercepts, intercepts]) / 2
        self.coef_ = np.zeros((len(is_present), coef.shape[1]))
        self.intercept_ = np.full(len(is_present), ABSENT_CLASS_INTERCEPT)
        self.coef_[is_present], self.intercept_[is_present] = coef, intercepts

    # Not from scikit-learn's mixin, whose module takes 0.1 s to import.
    def sparsify(self) -> Self:
        """Store `coef_` as a sparse matrix."""
        self._require_fit()
        self.coef_ = align_sparse_interface(sparse.csr_array(self.coef_))
        return self

    def densify(self) -> Self:
        """Store `coef_` as an array."""
        self._require_fit()
        self.coef_ = self._dense_coef
        return self

    @support_distributed_input
    def decision_function(self, X: Any) -> Array:
        """Return the second class's score if there are two, and otherwise a column per class."""
        scores = self._compute_scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @support_distributed_input
    def predict(self, X: Any) -> Array:
        """Return the class with the highest score."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return self.classes_[(scores > 0).astype(np.intp)]
        best = np.empty(len(scores), np.intp)
        chunks = split_rows(len(scores), scores.shape[1])
        n_threads = get_thread_count(self.n_jobs) if len(chunks) > 1 else 1
        run_tasks(lambda chunk: scores[chunk].argmax(axis=1, out=best[chunk]), chunks, n_threads)
        return self.classes_[best]


def find_present_classes(codes: Array, weights: Array) -> tuple[Array, Array]:
    """Return a mask of the classes with nonzero weight, and each row's index among them."""
    is_present = np.bincount(codes, weights) > 0
    return is_present, np.maximum(is_present.cumsum() - 1, 0)[codes]
