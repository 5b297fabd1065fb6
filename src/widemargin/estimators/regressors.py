"""Kernel SVM regressors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Self

from sklearn.base import RegressorMixin

from widemargin.core.arrays import Array, Ragged
from widemargin.core.sklearn_compat import Interval
from widemargin.estimators.base import C_RANGE, append_docstring, support_distributed_input
from widemargin.estimators.inputs import validate_targets
from widemargin.estimators.kernel_base import NU_RANGE, SHARED_PARAMETERS, KernelEstimator
from widemargin.kernel import duals
from widemargin.kernel.tasks import Task


class KernelRegressor(RegressorMixin, KernelEstimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A weight of k is equivalent to k copies of a row."""
        return self._fit(X, y, sample_weight)

    def _create_task(self, X: Any, y: Any, sample_weights: Array) -> Task:
        return Task.from_targets(validate_targets(self, X, y), sample_weights)

    @support_distributed_input
    def predict(self, X: Any) -> Array:
        X = self._validate_features(X, reset=False)
        return self._model.compute_decisions(X, self._backend)[:, 0]


@append_docstring(SHARED_PARAMETERS)
class SVR(KernelRegressor):
    """Epsilon-support vector regression, as in `sklearn.svm.SVR`, with a certificate.

    Parameters
    ----------
    C : float, default=1.0
        The penalty per unit of error outside the tube. Lower values regularize more.
    epsilon : float, default=0.1
        The half-width of the tube inside which errors are not penalized.
    """

    _parameter_constraints = {
        **KernelEstimator._parameter_constraints,
        "C": C_RANGE,
        "epsilon": [Interval(Real, 0, None, closed="left")],
    }

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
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
        self.C = C
        self.epsilon = epsilon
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

    def _create_formulation(self) -> Callable[[Ragged, Array, Array], duals.Dual]:
        return partial(duals.build_svr_dual, epsilon=self.epsilon)


@append_docstring(SHARED_PARAMETERS)
class NuSVR(KernelRegressor):
    """Nu-support vector regression, as in `sklearn.svm.NuSVR`, with a certificate.

    Parameters
    ----------
    nu : float, default=0.5
        An upper bound on the fraction of rows outside the tube, and a lower bound on the fraction
        of support vectors.
    C : float, default=1.0
        The penalty per unit of error outside the tube. Lower values regularize more.
    """

    _parameter_constraints = {
        **KernelEstimator._parameter_constraints,
        "C": [Interval(Real, 0, None, closed="neither")],
        "nu": NU_RANGE,
    }

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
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
        self.C = C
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

    def _create_formulation(self) -> Callable[[Ragged, Array, Array], duals.Dual]:
        return partial(duals.build_nu_svr_dual, nu=self.nu)
