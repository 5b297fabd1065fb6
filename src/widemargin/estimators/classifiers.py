"""Kernel SVM classifiers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from widemargin.core.arrays import Array, Ragged
from widemargin.core.sklearn_compat import Hidden, StrOptions
from widemargin.estimators.base import C_RANGE, append_docstring, support_distributed_input
from widemargin.estimators.inputs import validate_classes
from widemargin.estimators.kernel_base import NU_RANGE, SHARED_PARAMETERS, KernelEstimator
from widemargin.kernel import duals
from widemargin.kernel.coupling import couple_probabilities
from widemargin.kernel.model import compute_ovr_scores
from widemargin.kernel.tasks import Task, TrainingResult
from widemargin.kernel.trainer import Trainer

_CLASSIFIER_PARAMETERS = """
    probability : bool, default=False
        Whether to calibrate `predict_proba`, on out-of-fold decision values.
    class_weight : dict, 'balanced' or None, default=None
        Multiplies the sample weights of each class.
    decision_function_shape : {'ovr', 'ovo'}, default='ovr'
        One column for each class, or one for each pair of classes.
    break_ties : bool, default=False
        Whether tied votes go to the largest decision value, instead of the first class.
    random_state : int, RandomState or None, default=None
        Seeds the folds for `probability`. The SVM itself is deterministic."""


def _check_probability(estimator: KernelClassifier) -> bool:
    if not estimator._has_probabilities():
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class KernelClassifier(ClassifierMixin, KernelEstimator):
    probability: bool | str
    decision_function_shape: str
    break_ties: bool
    random_state: Any

    _parameter_constraints = {
        **KernelEstimator._parameter_constraints,
        # scikit-learn's default, which arrives through its get_params(), means False.
        "probability": ["boolean", Hidden(StrOptions({"deprecated"}))],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "decision_function_shape": [StrOptions({"ovr", "ovo"})],
        "break_ties": ["boolean"],
        "random_state": ["random_state"],
    }

    def _check_feasible(self, class_totals: Array) -> None:
        """Raise a ValueError if the dual is infeasible for classes of these total weights."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one model per pair of classes. A weight of k is equivalent to k copies of a row."""
        return self._fit(X, y, sample_weight)

    def _create_task(self, X: Any, y: Any, sample_weights: Array) -> Task:
        self.classes_, codes, self.class_weight_ = validate_classes(self, X, y, sample_weights)
        weights = sample_weights * self.class_weight_[codes]
        self._check_feasible(np.bincount(codes, weights))
        return Task.from_classes(codes, weights)

    def _create_trainer(self) -> Trainer:
        trainer = super()._create_trainer()
        if not self._has_probabilities():
            return trainer
        return replace(
            trainer, calibration_class_weights=self.class_weight_, random_state=self.random_state
        )

    def _set_training_attributes(self, task: Task, result: TrainingResult) -> None:
        assert task.pairs
        self.n_iter_ = task.pairs.expand_steps(result.models.steps)
        self._is_present = task.pairs.class_sizes > 0
        self._sigmoids = np.empty((0, 2))
        if result.sigmoids is not None:
            self._sigmoids = task.pairs.expand_sigmoids(result.sigmoids)

    def _has_probabilities(self) -> bool:
        return self.probability != "deprecated" and bool(self.probability)

    def _compute_probabilities(self, decisions: Array) -> Array:
        return couple_probabilities(decisions, self._sigmoids, self._is_present)

    @available_if(_check_probability)
    @support_distributed_input
    def predict_proba(self, X: Any) -> Array:
        """Return one column per class. Near a boundary, it may disagree with `predict`."""
        X = self._validate_features(X, reset=False)
        if not len(self._sigmoids):
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._model.compute_decisions(X, self._backend, self._compute_probabilities)

    @available_if(_check_probability)
    @support_distributed_input
    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def _compute_scores_and_probabilities(self, X: Any) -> tuple[Array, Array]:
        """Return each class's score and probability, from one pass over the support vectors."""
        X = self._validate_features(X, reset=False)
        n_classes = len(self.classes_)

        def compute_both(decisions: Array) -> Array:
            is_binary = n_classes == 2
            scores = decisions * [0, -1] if is_binary else compute_ovr_scores(decisions, n_classes)
            return np.hstack([scores, self._compute_probabilities(decisions)])

        outputs = self._model.compute_decisions(X, self._backend, compute_both)
        return outputs[:, :n_classes], outputs[:, n_classes:]

    @property
    def probA_(self) -> Array:
        """As in LIBSVM, a pair's first class has the probability 1 / (1 + exp(A decision + B))."""
        return -self._sigmoids[:, 0]

    @property
    def probB_(self) -> Array:
        return -self._sigmoids[:, 1]

    @support_distributed_input
    def decision_function(self, X: Any) -> Array:
        """Return signed distances for two classes, and otherwise one column per class or pair."""
        X = self._validate_features(X, reset=False)
        n_classes = len(self.classes_)
        if n_classes == 2:
            return -self._model.compute_decisions(X, self._backend)[:, 0]
        if self.decision_function_shape == "ovo":
            return self._model.compute_decisions(X, self._backend)
        to_ovr = partial(compute_ovr_scores, n_classes=n_classes)
        return self._model.compute_decisions(X, self._backend, to_ovr)

    @support_distributed_input
    def predict(self, X: Any) -> Array:
        """Return the class with most one-vs-one votes."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        X = self._validate_features(X, reset=False)
        codes = self._model.predict_classes(X, self._backend, break_ties=self.break_ties)
        return self.classes_[codes]


@append_docstring(_CLASSIFIER_PARAMETERS + SHARED_PARAMETERS)
class SVC(KernelClassifier):
    """C-support vector classification, as in `sklearn.svm.SVC`, with a certificate.

    Parameters
    ----------
    C : float, default=1.0
        The penalty per unit of margin violation. Lower values regularize more.
    """

    _parameter_constraints = {**KernelClassifier._parameter_constraints, "C": C_RANGE}

    def __init__(
        self,
        *,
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
        probability: bool | str = False,
        class_weight: dict[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
    ) -> None:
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
        self.probability = probability
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state

    def _create_formulation(self) -> Callable[[Ragged, Array, Array], duals.Dual]:
        return duals.build_svc_dual


@append_docstring(_CLASSIFIER_PARAMETERS + SHARED_PARAMETERS)
class NuSVC(KernelClassifier):
    """Nu-support vector classification, as in `sklearn.svm.NuSVC`, with a certificate.

    Parameters
    ----------
    nu : float, default=0.5
        An upper bound on the fraction of margin violations, and a lower bound on the fraction of
        support vectors.
    """

    _parameter_constraints = {**KernelClassifier._parameter_constraints, "nu": NU_RANGE}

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
        probability: bool | str = False,
        class_weight: dict[Any, float] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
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
        self.probability = probability
        self.class_weight = class_weight
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state

    def _check_feasible(self, class_totals: Array) -> None:
        smallest = np.where(class_totals > 0, class_totals, np.inf).argmin()
        max_nu = 2 * class_totals[smallest] / (class_totals[smallest] + class_totals.max())
        if self.nu > max_nu * (1 + 1e-14):
            raise ValueError(
                f"specified nu is infeasible: class {self.classes_.tolist()[smallest]!r} is so "
                f"small that nu can be at most {max_nu:.4g}, but it is {self.nu}. Lower nu, "
                "or set class_weight='balanced'."
            )

    def _create_formulation(self) -> Callable[[Ragged, Array, Array], duals.Dual]:
        return partial(duals.build_nu_svc_dual, nu=self.nu)
