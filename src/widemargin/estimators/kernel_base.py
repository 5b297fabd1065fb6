"""The base of the five kernel estimators: from parameters to a trainer, and back to attributes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse

from widemargin.backends.dispatch import check_training_support, to_host
from widemargin.backends.protocols import KernelFunction, KernelSource
from widemargin.core.arrays import Array, Ragged
from widemargin.core.sklearn_compat import (
    Interval,
    StrOptions,
    align_sparse_interface,
    count_samples,
)
from widemargin.estimators.base import CertifiedEstimator, compute_margin
from widemargin.estimators.inputs import validate_features, validate_weights
from widemargin.estimators.kernel_parameters import resolve_kernel
from widemargin.estimators.user_kernels import (
    CallableKernel,
    SupportColumns,
    is_positive_semidefinite,
)
from widemargin.kernel.duals import Dual
from widemargin.kernel.model import KernelModel, PrecomputedDecisionModel
from widemargin.kernel.tasks import Task, TrainingResult
from widemargin.kernel.trainer import Trainer

_BUILT_IN_KERNELS = {"linear", "poly", "rbf", "sigmoid", "laplacian"}

NU_RANGE = [Interval(Real, 0, 1, closed="right")]

SHARED_PARAMETERS = """
    kernel : {'rbf', 'linear', 'poly', 'sigmoid', 'laplacian', 'precomputed'} or callable, \
default='rbf'
        A callable takes two sets of rows and returns their kernel matrix.
    degree : int, default=3
        The degree of the 'poly' kernel.
    gamma : {'scale', 'auto'} or float, default='scale'
        'scale' is 1 / (n_features * X.var()), with rows weighted by `sample_weight`.
    coef0 : float, default=0.0
        The constant term of the 'poly' and 'sigmoid' kernels.
    shrinking : bool, default=True
        Accepted for compatibility. The solver decides when to shrink; the optimum is the same.
    tol : float, default=1e-3
        The largest KKT violation that counts as converged.
    cache_size : float or None, default=None
        Megabytes for kernel values. None is an eighth of the memory that the process may use.
    verbose : bool, default=False
        Whether to show live progress.
    max_iter : int, default=-1
        The maximum number of solver steps for each binary model; -1 sets no limit.
    max_time : float or None, default=None
        Seconds after which the best model so far is returned.
    n_jobs : int or None, default=None
        The number of threads. None uses all the cores available to the process.
    device : {'cpu', 'cuda', 'auto'}, default='cpu'
        Where to fit and predict. 'cuda' needs the `gpu` extra and a GPU;
        'auto' uses a GPU if there is one and the problem is large enough to benefit.

    Attributes
    ----------
    certificate_ : Certificate
        How close the fit is to its optimum, and why it stopped.
    margin_ : float or ndarray
        With the linear kernel, the width 2 / |w|; with more than two classes, one for each pair.

    The other attributes are those of scikit-learn's estimator of the same name.
    """


def _to_csr(matrix: Any) -> Any:
    """Return `matrix` as the CSR class that scikit-learn's `sparse_interface` option selects."""
    return align_sparse_interface(sparse.csr_array(matrix))


class KernelEstimator(CertifiedEstimator):
    kernel: str | Callable[[Any, Any], Any]
    degree: int
    gamma: str | float
    coef0: float
    cache_size: float | None
    fit_status_: int

    _parameter_constraints = {
        **CertifiedEstimator._parameter_constraints,
        "kernel": [StrOptions({*_BUILT_IN_KERNELS, "precomputed"}), callable],
        "degree": [Interval(Integral, 0, None, closed="left")],
        "gamma": [StrOptions({"scale", "auto"}), Interval(Real, 0, None, closed="left")],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "shrinking": ["boolean"],
        "cache_size": [Interval(Real, 0, None, closed="neither"), None],
        "max_iter": [Interval(Integral, -1, None, closed="left")],
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags

    def _validate_features(self, X: Any, *, reset: bool) -> Any:
        if not reset:
            self._require_fit()
            if isinstance(self._model, PrecomputedDecisionModel):
                return X
        elif callable(self.kernel) or self.kernel == "precomputed":
            check_training_support(X, self.device, self.kernel)
        if callable(self.kernel):  # It may take any objects as rows.
            X = to_host(X)
            return X.tocsr() if sparse.issparse(X) else X
        if self.kernel == "precomputed" and sparse.issparse(X):
            raise TypeError("Sparse precomputed kernels are not supported.")
        X = validate_features(self, X, reset=reset)
        if reset and self.kernel == "precomputed" and X.shape[0] != X.shape[1]:
            shape = f"{X.shape[0]}x{X.shape[1]}"
            raise ValueError(f"Precomputed matrix must be a square matrix. Input is {shape}.")
        return X

    @abstractmethod
    def _create_task(self, X: Any, y: Any, sample_weights: Array) -> Task: ...

    @abstractmethod
    def _create_formulation(self) -> Callable[[Ragged, Array, Array], Dual]: ...

    def _create_trainer(self) -> Trainer:
        C = getattr(self, "C", 1.0)
        return Trainer(self._create_formulation(), C, self.tol, self.max_iter, self.cache_size)

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        with self._begin_fit() as monitor:
            X = self._validate_features(X, reset=True)
            sample_weights = validate_weights(sample_weight, X)
            fit = KernelFit(self, X, y, sample_weights)
            source = resolve_kernel(self, X, sample_weights)
            result = fit.trainer.fit(self._select_backend(X), source, X, fit.task, monitor)
            fit.finish(source, X, result)
        return self

    def _set_training_attributes(self, task: Task, result: TrainingResult) -> None:
        """Set the fitted attributes that do not depend on the support vectors."""
        self.n_iter_: Any = int(result.models.steps[0])

    def _set_model(
        self,
        source: KernelSource,
        X: Any,
        support: Array,
        n_support: Array,
        dual_coef: Array,
        intercepts: Array,
    ) -> None:
        """Set the model and its fitted attributes from arrays in LIBSVM's layout."""
        self._gamma = 0.0
        self._sparse = False
        self._X_fit = None
        kernel: KernelFunction | SupportColumns
        vectors = np.empty((0, 0))
        if isinstance(source, KernelFunction):
            kernel = source
            vectors = X[support].astype(np.float64, copy=False)
            self._gamma = source.gamma
            self._sparse = sparse.issparse(vectors)
            vectors = _to_csr(vectors) if self._sparse else np.ascontiguousarray(vectors)
        elif callable(self.kernel):
            kernel = SupportColumns(support, CallableKernel(self.kernel, X))
            self._X_fit = X
        else:
            kernel = SupportColumns(support)
        self._model = KernelModel(kernel, vectors, n_support, dual_coef, intercepts)

        self.support_ = support.astype(np.int32)
        self.support_vectors_ = vectors
        self.n_support_ = n_support.astype(np.int32)
        self.shape_fit_ = X.shape if hasattr(X, "shape") else (count_samples(X),)
        self.intercept_ = self._sign * intercepts
        dual_coef = self._sign * dual_coef
        self.dual_coef_ = _to_csr(dual_coef) if self._sparse else dual_coef

    @property
    def _sign(self) -> int:
        """The factor from LIBSVM's signs to scikit-learn's, which differ for two classes."""
        return -1 if len(self._model.n_support) == 2 else 1

    def _get_primal_coef(self, attribute: str) -> Array:
        if self.kernel != "linear":
            raise AttributeError(f"{attribute} is only available when using a linear kernel")
        self._require_fit()
        return self._sign * self._model.weights

    @property
    def coef_(self) -> Any:
        weights = self._get_primal_coef("coef_")
        coef: Any = _to_csr(weights) if self._sparse else weights
        (coef.data if self._sparse else coef).flags.writeable = False
        return coef

    @property
    def margin_(self) -> Any:
        return compute_margin(self._get_primal_coef("margin_"))

    def to_sklearn(self) -> Any:
        """Return an equivalent fitted scikit-learn estimator, which runs without widemargin."""
        # Imported here because `sklearn.svm` is slow to import.
        from widemargin.estimators.to_sklearn import convert_kernel_estimator

        self._require_fit()
        return convert_kernel_estimator(self)


class KernelFit:
    """Translates an estimator and its data into a `task` and a `trainer`, and a result back.

    `fit` and the searches both use it. The methods set the estimator's fitted attributes.
    """

    def __init__(self, estimator: KernelEstimator, X: Any, y: Any, sample_weights: Array) -> None:
        self.estimator = estimator
        self.task = estimator._create_task(X, y, sample_weights)
        self.trainer = estimator._create_trainer()

    def finish(self, source: KernelSource, X: Any, result: TrainingResult) -> None:
        self.set_model(source, X, result)
        is_convex = is_positive_semidefinite(source, self.estimator.support_)
        self.set_certificate(result, is_convex=is_convex)

    def set_model(self, source: KernelSource, X: Any, result: TrainingResult) -> None:
        self.estimator._set_model(source, X, *self.task.to_libsvm_layout(result.models))
        self.estimator._set_training_attributes(self.task, result)

    def set_precomputed_model(self, result: TrainingResult) -> None:
        """Make the estimator's prediction methods take decision values in place of features."""
        pairs = self.task.pairs
        self.estimator._model = PrecomputedDecisionModel(len(pairs.class_sizes) if pairs else 1)
        self.estimator._set_training_attributes(self.task, result)

    def set_certificate(self, result: TrainingResult, *, is_convex: bool) -> None:
        certificate = result.models.build_certificate(is_convex=is_convex)
        self.estimator.fit_status_ = int(not certificate.converged)
        self.estimator._end_fit(certificate, f"a KKT violation of {certificate.kkt_violation:.3g}")
