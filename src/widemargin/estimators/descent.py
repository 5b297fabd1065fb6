"""Linear models and multilayer perceptrons trained by gradient descent. Only fitting needs JAX."""

from __future__ import annotations

import warnings
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from widemargin.backends.dispatch import load_into_memory
from widemargin.core.arrays import Array, Matrix, split_rows
from widemargin.core.sklearn_compat import HasMethods, Interval, StrOptions
from widemargin.estimators.base import append_docstring
from widemargin.estimators.inputs import (
    validate_classes,
    validate_features,
    validate_targets,
    validate_weights,
    validate_y,
)
from widemargin.estimators.linear_base import ABSENT_CLASS_INTERCEPT

_LOSS_ALIASES = {
    "cross-entropy": "cross_entropy",
    "log_loss": "cross_entropy",
    "epsilon-insensitive": "epsilon_insensitive",
    "squared_error": "squared",
}

_SHARED_PARAMETERS = """
    hidden : tuple of int, default=()
        The widths of the hidden ReLU layers. If empty, the model is linear, initialized to zero.
    alpha : float, default=0.0
        L2 regularization: adds alpha / 2 * |w|^2 to the mean loss. For n rows, C = 1 / (alpha * n).
    optimizer : {'sgd', 'momentum', 'adam'} or an Optax optimizer, default='sgd'
        An Optax optimizer has its own learning rate, so `learning_rate` is ignored.
    learning_rate : float or 'auto', default='auto'
        A float is a constant learning rate. 'auto' optimizes the same objective in centered and
        scaled coordinates, with a decaying learning rate derived from the data.
    batch_size : int or None, default=200
        Rows per step. None means full-batch descent.
    steps : int, default=2000
        The number of steps in `fit`. `partial_fit` runs one epoch.
    tol : float or None, default=None
        Stop when the mean costs of two consecutive epochs differ by less than `tol`.
    max_time : float or None, default=None
        The time limit in seconds, after which the current model is kept.
    random_state : int, RandomState or None, default=0
        Seeds the weight initialization and the shuffling.
    verbose : int, default=0
        Whether to show live progress.

    Attributes
    ----------
    coefs_, intercepts_ : lists of arrays
        Each layer's weights, of shape (inputs, outputs), and intercepts.
    coef_, intercept_ : arrays
        For a linear model only, in the shapes that scikit-learn's linear models use.
    history_ : dict of arrays
        "cost", and for a classifier "accuracy", on each step's batch.
    n_iter_ : int
        The number of steps taken.
    stop_reason_ : {'steps', 'epochs', 'tolerance', 'max_time'}
    """


def _create_loss_constraint(*names: str) -> list[Any]:
    aliases = (alias for alias, name in _LOSS_ALIASES.items() if name in names)
    return [StrOptions({*names, *aliases}), callable]


class DescentEstimator(BaseEstimator):
    hidden: Any
    loss: Any
    coefs_: list[Array]
    intercepts_: list[Array]

    _parameter_constraints: dict[str, list[Any]] = {
        "hidden": ["array-like", Interval(Integral, 1, None, closed="left")],
        "alpha": [Interval(Real, 0, None, closed="left")],
        "optimizer": [StrOptions({"sgd", "momentum", "adam"}), HasMethods(["init", "update"])],
        "learning_rate": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "batch_size": [Interval(Integral, 1, None, closed="left"), None],
        "steps": [Interval(Integral, 0, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left"), None],
        "max_time": [Interval(Real, 0, None, closed="right"), None],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }

    def __sklearn_is_fitted__(self) -> bool:
        return "coefs_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _get_loss(self) -> Any:
        return _LOSS_ALIASES.get(self.loss, self.loss) if isinstance(self.loss, str) else self.loss

    def _prepare_fit(self, X: Any, sample_weight: Any, is_partial: bool) -> tuple[Matrix, Array]:
        """Validate the parameters and inputs. `fit` discards the old model, even if it fails."""
        self._validate_params()
        widths = np.ravel(self.hidden)
        if widths.size and (widths.dtype.kind not in "iu" or widths.min() < 1):
            raise ValueError(f"hidden must contain positive integers; got {self.hidden!r}.")
        if not is_partial:
            for name in ("coefs_", "_progress"):
                self.__dict__.pop(name, None)
        X = validate_features(self, load_into_memory(X), reset=not self.__sklearn_is_fitted__())
        return X, validate_weights(sample_weight, X)

    def _train(
        self, data: tuple[Matrix, Array, Array], loss: Any, output_count: int, is_partial: bool
    ) -> None:
        from widemargin.descent.network_trainer import NetworkTrainer

        names = {field.name for field in fields(NetworkTrainer)}
        options = {name: value for name, value in vars(self).items() if name in names}
        options.update(title=type(self).__name__, loss=loss)
        if is_partial:
            options.update(steps=None, tol=None)
        initial: Any = [data[0].shape[1], *map(int, np.ravel(self.hidden)), output_count]
        if self.__sklearn_is_fitted__():  # A class that had zero weight may be present now.
            intercepts = [
                np.where(values == ABSENT_CLASS_INTERCEPT, 0, values) for values in self.intercepts_
            ]
            initial = list(zip(self.coefs_, intercepts, strict=True))
        run = NetworkTrainer(**options).fit(data, initial, vars(self).get("_progress", {}))
        self.coefs_, self.intercepts_ = map(list, zip(*run.variables, strict=True))
        self.history_ = run.history
        self.stop_reason_ = run.reason
        self.n_iter_ = run.steps
        self._progress = run.checkpoint
        if run.reason == "max_time":
            message = f"{options['title']} reached max_time={options['max_time']} after "
            message += f"{run.steps:,} steps. Increase max_time or decrease steps."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _get_linear_layer(self) -> tuple[Array, Array]:
        check_is_fitted(self)
        if len(self.coefs_) > 1:
            raise AttributeError("A model with hidden layers has coefs_ and intercepts_ only.")
        return self.coefs_[0], self.intercepts_[0]

    @property
    def intercept_(self) -> Array:
        return self._get_linear_layer()[1]

    def _compute_outputs(self, X: Any) -> Array:
        """Run the forward pass in float64. A single output is returned as a 1-D array."""
        if not self.__sklearn_is_fitted__():  # Building the tags would slow one-row predictions.
            check_is_fitted(self)
        X = validate_features(self, load_into_memory(X), reset=False)
        row_size = max(X.size / X.shape[0], *(len(values) for values in self.intercepts_))
        chunks = []
        for rows in split_rows(X.shape[0], row_size, 2**22 if sparse.issparse(X) else 2**18):
            values = X[rows] @ self.coefs_[0] + self.intercepts_[0]
            for weights, intercepts in zip(self.coefs_[1:], self.intercepts_[1:], strict=True):
                values = np.maximum(values, 0) @ weights + intercepts
            chunks.append(values)
        outputs = np.concatenate(chunks)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs


@append_docstring(_SHARED_PARAMETERS)
class DescentClassifier(ClassifierMixin, DescentEstimator):
    """A linear classifier or a multilayer perceptron, trained by gradient descent.

    It has one output for two classes, and otherwise one per class.

    Parameters
    ----------
    loss : {'cross_entropy', 'hinge', 'squared'} or callable, default='cross_entropy'
        Only 'cross_entropy' gives probabilities; the others are one-vs-rest. A callable maps a
        batch's scores and label indices in `classes_` to one loss per row, using jax.numpy.
    class_weight : dict, 'balanced' or None, default=None
        Multiplies the sample weights of each class.
    """

    classes_: Array

    _parameter_constraints = {
        **DescentEstimator._parameter_constraints,
        "loss": _create_loss_constraint("cross_entropy", "hinge", "squared"),
        "class_weight": [StrOptions({"balanced"}), dict, None],
    }

    def __init__(
        self,
        hidden: Any = (),
        *,
        loss: Any = "cross_entropy",
        alpha: float = 0.0,
        optimizer: Any = "sgd",
        learning_rate: float | str = "auto",
        batch_size: int | None = 200,
        steps: int = 2000,
        tol: float | None = None,
        class_weight: dict[Any, float] | str | None = None,
        max_time: float | None = None,
        random_state: Any = 0,
        verbose: bool | int = 0,
    ) -> None:
        self.hidden = hidden
        self.loss = loss
        self.alpha = alpha
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.steps = steps
        self.tol = tol
        self.class_weight = class_weight
        self.max_time = max_time
        self.random_state = random_state
        self.verbose = verbose

    def _fit(self, data: tuple[Matrix, Array, Array], classes: Array, is_partial: bool) -> None:
        loss = "squared_margins" if self._get_loss() == "squared" else self._get_loss()
        self._train(data, loss, len(classes) if len(classes) > 2 else 1, is_partial)
        self.classes_ = classes

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model. `sample_weight` multiplies each row's loss."""
        X, weights = self._prepare_fit(X, sample_weight, is_partial=False)
        classes, codes, class_weights = validate_classes(self, X, y, weights)
        weights = weights * class_weights[codes]
        self._fit((X, codes, weights), classes, is_partial=False)
        if len(absent := np.flatnonzero(np.bincount(codes, weights) == 0)):
            self.coefs_[-1][:, absent] = 0
            self.intercepts_[-1][absent] = ABSENT_CLASS_INTERCEPT
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Continue training for one epoch on X and y. The first call must list all `classes`."""
        X, weights = self._prepare_fit(X, sample_weight, is_partial=True)
        y = validate_y(self, X, y)
        check_classification_targets(y[:1] if y.dtype.kind in "biuU" else y)
        known = self.classes_ if self.__sklearn_is_fitted__() else np.unique(classes)
        if len(known) < 2:
            raise ValueError("classes must be passed on the first call to partial_fit: 2 or more.")
        if classes is not None and not np.array_equal(np.unique(classes), known):
            raise ValueError(f"classes={classes!r} is not the same as before: {known.tolist()}.")
        if unknown := y[~np.isin(y, known)].tolist():
            raise ValueError(f"y has the label {unknown[0]!r}, which is not in classes.")
        if self.class_weight == "balanced":
            raise ValueError(
                "partial_fit does not support class_weight='balanced', which needs all rows. Pass "
                "a dict, for example from sklearn.utils.class_weight.compute_class_weight."
            )
        codes = known.searchsorted(y)
        weights = weights * compute_class_weight(self.class_weight, classes=known, y=known)[codes]
        self._fit((X, codes, validate_weights(weights, X)), known, is_partial=True)
        return self

    @property
    def coef_(self) -> Array:
        return self._get_linear_layer()[0].T

    def decision_function(self, X: Any) -> Array:
        """Return the score of `classes_[1]` for two classes, and otherwise a column per class."""
        return self._compute_outputs(X)

    def _compute_logits(self, X: Any) -> Array:
        scores = self._compute_outputs(X)
        return np.column_stack([np.zeros_like(scores), scores]) if scores.ndim == 1 else scores

    def predict(self, X: Any) -> Array:
        """Return the class with the highest score for each row."""
        indices = self._compute_logits(X).argmax(axis=1)
        return self.classes_[indices]

    def _has_probabilities(self) -> bool:
        if self._get_loss() != "cross_entropy":
            raise AttributeError("Probabilities need loss='cross_entropy'.")
        return True

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """Return class probabilities, with one column for each of `classes_`."""
        return special.softmax(self._compute_logits(X), axis=1)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Array:
        """Return log probabilities, which stay finite where `predict_proba` underflows."""
        return special.log_softmax(self._compute_logits(X), axis=1)


@append_docstring(_SHARED_PARAMETERS)
class DescentRegressor(RegressorMixin, DescentEstimator):
    """A linear regressor or a multilayer perceptron, trained by gradient descent.

    Parameters
    ----------
    loss : {'squared', 'epsilon_insensitive'} or callable, default='squared'
        A callable maps a batch's predictions and targets to one loss per row, using jax.numpy.
    epsilon : float, default=0.1
        The largest residual that 'epsilon_insensitive' ignores, in the units of y.
    """

    _parameter_constraints = {
        **DescentEstimator._parameter_constraints,
        "loss": _create_loss_constraint("squared", "epsilon_insensitive"),
        "epsilon": [Interval(Real, 0, None, closed="left")],
    }

    def __init__(
        self,
        hidden: Any = (),
        *,
        loss: Any = "squared",
        epsilon: float = 0.1,
        alpha: float = 0.0,
        optimizer: Any = "sgd",
        learning_rate: float | str = "auto",
        batch_size: int | None = 200,
        steps: int = 2000,
        tol: float | None = None,
        max_time: float | None = None,
        random_state: Any = 0,
        verbose: bool | int = 0,
    ) -> None:
        self.hidden = hidden
        self.loss = loss
        self.epsilon = epsilon
        self.alpha = alpha
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.steps = steps
        self.tol = tol
        self.max_time = max_time
        self.random_state = random_state
        self.verbose = verbose

    def _fit(self, X: Any, y: Any, sample_weight: Any, is_partial: bool) -> Self:
        X, weights = self._prepare_fit(X, sample_weight, is_partial)
        self._train((X, validate_targets(self, X, y), weights), self._get_loss(), 1, is_partial)
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model. `sample_weight` multiplies each row's loss."""
        return self._fit(X, y, sample_weight, is_partial=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Continue training for one epoch on X and y."""
        return self._fit(X, y, sample_weight, is_partial=True)

    @property
    def coef_(self) -> Array:
        return self._get_linear_layer()[0][:, 0]

    def predict(self, X: Any) -> Array:
        """Return the predicted target for each row."""
        return self._compute_outputs(X)
