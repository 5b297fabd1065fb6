"""Actual and predicted values: the input of the performance plots."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array
from widemargin.io.dataset import Dataset
from widemargin.plot.model_adapter import adapt_model
from widemargin.plot.targets import decode_target, encode_labels, to_series
from widemargin.workbench.commands.evaluate import Evaluation


@dataclass(frozen=True)
class Predictions:
    """A model's predictions for some rows, such as the held-out rows of a cross-validation.

    It replaces `model, X, y` in the performance plots. `probabilities` and `scores` have one
    column for each of `classes` (by default the sorted labels); for two classes, the second
    class's column suffices. `weights` are sample weights.
    """

    actual: Any
    predicted: Any = None
    probabilities: Any = None
    scores: Any = None
    classes: Any = None
    weights: Any = None

    def __post_init__(self) -> None:
        for name in ("predicted", "probabilities", "scores", "weights"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.actual):
                raise ValueError(
                    f"There are {len(self.actual):,} actual values, but {name} has {len(values):,}."
                )
        if pd.isna(np.asarray(self.actual)).all():
            raise ValueError("No row has an actual value to compare the predictions with.")

    @classmethod
    def of(cls, model: Any, X: Any, y: Any = None, *, with_scores: bool = True) -> Predictions:
        """Predict once, for any number of plots."""
        adapter = adapt_model(model)
        X, actual = adapter.split_data(X, y)
        if actual is None:
            raise ValueError("This plot needs the rows' actual values: give y.")
        probabilities = scores = None
        if with_scores and adapter.classes is not None:
            probabilities = adapter.predict_proba(X)
            scores = adapter.predict_scores(X) if probabilities is None else None
        weights = X.weights if isinstance(X, Dataset) else None
        return cls(actual, adapter.predict(X), probabilities, scores, adapter.classes, weights)

    def coded(self) -> tuple[Array, Array, list[Any]]:
        """Return the actual and predicted class indices (-1 if missing), and the classes."""
        columns = [to_series(v) for v in (self.actual, self.predicted) if v is not None]
        known = () if self.classes is None else self.classes
        codes, classes = encode_labels(pd.concat(columns, ignore_index=True), known)
        return codes[: len(self.actual)], codes[len(self.actual) :], classes

    @property
    def counts(self) -> Array:
        """The sample weights, by default all ones."""
        if self.weights is None:
            return np.ones(len(self.actual))
        return np.asarray(self.weights, float)


def to_predictions(model: Any, X: Any, y: Any, *, with_scores: bool) -> Predictions:
    """Convert a plot's arguments: an Evaluation, Predictions, or a model with `X` and `y`."""
    if isinstance(model, Evaluation):
        held_out, labels = model.held_out, model.labels
        actual = decode_target(model.model.target.name, held_out.actual, labels)
        predicted = decode_target(model.model.target.name, held_out.predicted, labels)
        scores = held_out.probabilities, held_out.scores
        return Predictions(actual, predicted, *scores, labels or None, held_out.weights)
    if not isinstance(model, Predictions):
        if X is None or not hasattr(model, "predict"):
            raise TypeError("Give a fitted model with X and y, or Predictions(actual, predicted).")
        return Predictions.of(model, X, y, with_scores=with_scores)
    if not with_scores and model.predicted is None:
        raise ValueError("This plot needs predicted values, but these Predictions have none.")
    return model
