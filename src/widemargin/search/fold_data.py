"""The input of a search's final estimators: validated once, or transformed once per fold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from widemargin.core.arrays import Array, Matrix, stack_rows
from widemargin.core.sklearn_compat import take_rows
from widemargin.estimators.inputs import validate_features


class Fold(NamedTuple):
    """A split's index, its rows of a `FoldData`, and the weights of its training rows."""

    split_index: int
    train: Array
    test: Array
    weights: Array | None


@dataclass(frozen=True)
class FoldData:
    """Validated features and labels, with the `folds` that use them.

    Data for a single fold holds its training rows and then its test rows, and `preprocessor` is
    that fold's fitted pipeline without the final step.
    """

    X: Matrix
    y: Array | None
    folds: list[Fold]
    preprocessor: Pipeline | None = None
    feature_names: Array | None = None

    @property
    def n_bytes(self) -> int:
        return 12 * self.X.size


def prepare_shared_data(X: Any, y: Any, folds: list[Fold]) -> FoldData:
    labels = None if y is None else np.asarray(y)
    return FoldData(validate_features(BaseEstimator(), X, reset=True), labels, folds)


def prepare_fold_data(preprocessor: Pipeline | None, X: Any, y: Any, fold: Fold) -> FoldData:
    """Fit `preprocessor` on the training rows, and transform all rows. No test label is kept."""
    X_train = take_rows(X, fold.train)
    X_test = take_rows(X, fold.test)
    y_train = None if y is None else take_rows(y, fold.train)
    if preprocessor is not None:
        preprocessor = clone(preprocessor)
        X_train = preprocessor.fit_transform(X_train, y_train)
        X_test = preprocessor.transform(X_test)
    validator = BaseEstimator()
    X_train = validate_features(validator, X_train, reset=True)
    X = stack_rows([X_train, validate_features(validator, X_test, reset=False)])
    rows = np.arange(X.shape[0])
    train_count = len(fold.train)
    labels = None if y is None else np.asarray(y_train)[np.where(rows < train_count, rows, 0)]
    fold = fold._replace(train=rows[:train_count], test=rows[train_count:])
    return FoldData(X, labels, [fold], preprocessor, getattr(validator, "feature_names_in_", None))
