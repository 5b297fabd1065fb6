"""The base estimator: backend selection, the time limit, and the convergence warning."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import cache, wraps
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.extmath import row_norms

from widemargin.backends.dispatch import call_row_wise, load_into_memory, select_training_backend
from widemargin.backends.protocols import Backend
from widemargin.backends.selection import DEVICES, create_backend, find_cuda_error
from widemargin.core.arrays import Matrix, is_tensor
from widemargin.core.certificate import Certificate
from widemargin.core.monitor import Monitor
from widemargin.core.sklearn_compat import Interval, StrOptions, validate_estimator_params
from widemargin.runtime.thread_pool import get_thread_count

_ADVICE_BY_REASON = {
    "max_time": "max_time={max_time} was reached. Allow more time, or scale the columns.",
    "max_iter": "max_iter={max_iter} was reached. Raise it, or scale the columns.",
    "separable": (
        "the classes are separable, so without a penalty the coefficients have no optimum and "
        "grow without bound. Add a penalty, with a finite C."
    ),
    "stalled": (
        "the solver stopped making progress. Scale the columns, regularize more (a lower C or a "
        "higher nu), or set max_iter to allow more steps."
    ),
    "precision": (
        "float64 precision cannot resolve tol on this problem. Center and scale the columns, "
        "regularize more (a lower C or a higher nu), or raise tol."
    ),
}

C_RANGE = [Interval(Real, 0, None, closed="right")]


def append_docstring[Class: type](shared_parameters: str) -> Callable[[Class], Class]:
    """Return a decorator that appends `shared_parameters` to a class's docstring."""

    def decorate(cls: Class) -> Class:
        cls.__doc__ = (cls.__doc__ or "").rstrip() + shared_parameters
        return cls

    return decorate


def support_distributed_input[Method: Callable[..., Any]](method: Method) -> Method:
    """Let a row-wise `method` take distributed input, and return a lazy array for it."""

    @wraps(method)
    def wrapper(self: Any, X: Any) -> Any:
        return call_row_wise(method, self, X)

    return cast(Method, wrapper)


def _wrap_score(score: Callable[..., float]) -> Callable[..., float]:
    @wraps(score)
    def wrapper(self: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        return score(self, X, load_into_memory(y), load_into_memory(sample_weight))

    return wrapper


def _find_stacklevel() -> int:
    """Return the `stacklevel` that attributes a warning to the caller of this package."""
    level = 1
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].startswith("widemargin."):
        level += 1
        frame = frame.f_back
    return level


def compute_margin(weights: Matrix) -> Any:
    """Return 2 / |w| for each row w of `weights`, as a float if there is one row."""
    with np.errstate(divide="ignore"):
        widths = 2 / row_norms(weights.reshape(-1, weights.shape[-1]))
    return float(widths[0]) if len(widths) == 1 else widths


class CertifiedEstimator(BaseEstimator):
    tol: float
    max_iter: int
    max_time: float | None
    n_jobs: int | None
    device: str
    verbose: bool | int
    _is_unpickled = False  # True for a GPU fit, since this machine may have no GPU.

    _parameter_constraints: dict[str, list[Any]] = {
        "tol": [Interval(Real, 0, None, closed="neither")],
        "max_time": [Interval(Real, 0, None, closed="right"), None],
        "n_jobs": [
            Interval(Integral, 1, None, closed="left"),
            Interval(Integral, None, -1, closed="right"),
            None,
        ],
        "device": [StrOptions(set(DEVICES))],
        "verbose": ["verbose"],
    }

    def __init_subclass__(cls, **options: Any) -> None:
        # The `score` of scikit-learn's mixins cannot read labels on a GPU or a cluster.
        if getattr(cls, "score", None) in (ClassifierMixin.score, RegressorMixin.score):
            cls.score = _wrap_score(cls.score)
        super().__init_subclass__(**options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state.get("device") == "cuda" and self.__sklearn_is_fitted__():
            self._is_unpickled = True

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        # Cached, because inspecting the signature in every fit and clone slows small fits.
        return super()._get_param_names()

    def __sklearn_is_fitted__(self) -> bool:
        return "certificate_" in vars(self)

    def _require_fit(self) -> None:
        """A faster `check_is_fitted`, for the latency of single-row predictions."""
        if not self.__sklearn_is_fitted__():
            name = type(self).__name__
            raise NotFittedError(f"This {name} instance is not fitted yet. Call 'fit' first.")

    @property
    def _backend(self) -> Backend:
        device = self.device
        if device == "cuda" and self._is_unpickled and (cuda_error := find_cuda_error()):
            message = (
                f"This {type(self).__name__} was fitted elsewhere, and predicts on the CPU here. "
                f"Call set_params(device='cpu') to silence this warning.\n{cuda_error}"
            )
            warnings.warn(message, stacklevel=_find_stacklevel())
            device = "cpu"
        return create_backend(device, get_thread_count(self.n_jobs))

    def _select_backend(self, X: Any) -> Any:
        """Return the backend for the validated `X`, which is a tensor only if a GPU may read it."""
        if is_tensor(X):
            return create_backend("cuda", get_thread_count(self.n_jobs))
        return select_training_backend(X, self._backend, self.n_jobs)

    def _begin_fit(self) -> Monitor:
        """Validate the parameters, discard the previous fit, and start the timer."""
        validate_estimator_params(self)
        if self.device == "cuda":
            create_backend(self.device, 1)  # Without a GPU, raise before the previous fit is lost.
        self.__dict__.pop("certificate_", None)
        return Monitor(type(self).__name__, self.max_time, bool(self.verbose))

    def _end_fit(self, certificate: Certificate, residual: str) -> None:
        """Store `certificate`. Unless it converged, warn with the description `residual`."""
        self.certificate_ = certificate
        if not certificate.converged:
            advice = _ADVICE_BY_REASON[certificate.reason].format(**vars(self))
            message = f"{type(self).__name__} stopped with {residual} (tol={self.tol:g}): {advice}"
            warnings.warn(message, ConvergenceWarning, stacklevel=_find_stacklevel())
