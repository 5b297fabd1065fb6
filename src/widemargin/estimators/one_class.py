"""The one-class SVM."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from widemargin.core.arrays import Array, Ragged
from widemargin.estimators.base import append_docstring, support_distributed_input
from widemargin.estimators.kernel_base import NU_RANGE, SHARED_PARAMETERS, KernelEstimator
from widemargin.kernel import duals
from widemargin.kernel.tasks import Task


def _create_dual(rows: Ragged, labels: Array, weights: Array, nu: float) -> duals.Dual:
    return duals.build_one_class_dual(rows, weights, nu)


@append_docstring(SHARED_PARAMETERS)
class OneClassSVM(OutlierMixin, KernelEstimator):
    """Anomaly detection, as in `sklearn.svm.OneClassSVM`, with a certificate.

    Parameters
    ----------
    nu : float, default=0.5
        An upper bound on the fraction of training rows that are outliers, and a lower bound on the
        fraction of support vectors.
    """

    _parameter_constraints = {**KernelEstimator._parameter_constraints, "nu": NU_RANGE}

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: str | Callable[[Any, Any], Any] = "rbf",
        degree: int = 3,
        gamma: str | float = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        n_jobs: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the boundary of the inliers. A weight of k is equivalent to k copies of a row."""
        return self._fit(X, y, sample_weight)

    def _create_task(self, X: Any, y: Any, sample_weights: Array) -> Task:
        return Task.from_targets(np.zeros(len(sample_weights)), sample_weights)

    def _create_formulation(self) -> Callable[[Ragged, Array, Array], duals.Dual]:
        return partial(_create_dual, nu=self.nu)

    @property
    def offset_(self) -> Array:
        return -self.intercept_

    @support_distributed_input
    def decision_function(self, X: Any) -> Array:
        """Return a score that is positive for an inlier and negative for an outlier."""
        X = self._validate_features(X, reset=False)
        return self._model.compute_decisions(X, self._backend)[:, 0]

    @support_distributed_input
    def score_samples(self, X: Any) -> Array:
        """Return the decision function without its offset."""
        return self.decision_function(X) + self.offset_

    @support_distributed_input
    def predict(self, X: Any) -> Array:
        """Return +1 for an inlier and -1 for an outlier."""
        X = self._validate_features(X, reset=False)
        return 1 - 2 * self._model.predict_classes(X, self._backend)
