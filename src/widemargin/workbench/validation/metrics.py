"""Metrics of held-out predictions. A metric that is undefined for the given rows is NaN.

They are derived from one confusion matrix and one sort per class. `sklearn.metrics` validates and
sorts again for each metric, which measured almost three times slower in total.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from widemargin.core.arrays import Array

_MIN_PROBABILITY = 1e-15  # So that a class which training lacked has a finite log loss.
_MIN_ROWS_PER_PERIOD = 3  # Fewer rows have too little variance about their own mean.


@dataclass(frozen=True)
class HeldOut:
    """An entry for each scored row, from a model that was not trained on it.

    `rows` are ascending indices into the scored Dataset, and `folds` says which fit predicted each.
    For classification, `actual` and `predicted` are indices into the labels, and `scores` and
    `probabilities` have a column for each label; with two labels, the second column of `scores` is
    the decision function. A class that is absent from a fit has the score -inf.
    """

    rows: Array
    folds: Array
    weights: Array
    actual: Array
    predicted: Array
    scores: Array | None = None
    probabilities: Array | None = None

    @classmethod
    def concatenate(cls, folds: list[Self]) -> Self:
        if len(folds) == 1:
            return folds[0]
        order = np.concatenate([fold.rows for fold in folds]).argsort()
        names = [f.name for f in fields(cls) if getattr(folds[0], f.name) is not None]
        return cls(**{n: np.concatenate([getattr(p, n) for p in folds])[order] for n in names})

    def average(self, values: Array) -> float:
        return float(np.average(values, weights=self.weights))

    def compute_fold_means(self, values: Array) -> Array:
        totals = np.bincount(self.folds, self.weights * values)
        return totals / np.bincount(self.folds, self.weights)


@dataclass(frozen=True)
class ClassMetrics:
    """One-vs-rest metrics of a class. `count` is the total weight of its rows."""

    label: str
    count: float
    precision: float
    recall: float
    f1: float
    mcc: float
    roc_area: float
    pr_area: float


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else np.nan


def _compute_sample_std(values: Array) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else np.nan


def compute_confusion_matrix(held_out: HeldOut, class_count: int) -> Array:
    """Return the total weight for each actual (row) and predicted (column) class."""
    indices = held_out.actual * class_count + held_out.predicted
    matrix = np.bincount(indices, held_out.weights, class_count**2).reshape(class_count, -1)
    return matrix if np.any(matrix % 1) else matrix.astype(np.int64)


def compute_classification_metrics(held_out: HeldOut) -> dict[str, float]:
    assert held_out.probabilities is not None
    is_correct = held_out.actual == held_out.predicted
    confusion = compute_confusion_matrix(held_out, held_out.probabilities.shape[1])
    fractions = confusion / confusion.sum()
    actual = fractions.sum(axis=1)
    chance = actual @ fractions.sum(axis=0)
    likelihoods = held_out.probabilities[np.arange(len(is_correct)), held_out.actual]
    return {
        "accuracy": held_out.average(is_correct),
        "accuracy_std": _compute_sample_std(held_out.compute_fold_means(is_correct)),
        "balanced_accuracy": float(np.mean(fractions.diagonal()[actual > 0] / actual[actual > 0])),
        "kappa": _divide_or_nan(round(fractions.trace() - chance, 14) + 0.0, 1 - chance),
        "log_loss": held_out.average(-np.log(np.maximum(likelihoods, _MIN_PROBABILITY))),
    }


def _compute_curve_areas(
    is_member: Array, probabilities: Array, weights: Array
) -> tuple[float, float]:
    """Return the ROC AUC and the average precision. Tied probabilities form one threshold."""
    if is_member.all() or not is_member.any():
        return np.nan, np.nan
    order = np.argsort(-probabilities)
    is_threshold = np.append(np.diff(probabilities[order]) != 0, True)
    true_positives = np.cumsum((weights * is_member)[order])[is_threshold]
    positives = np.cumsum(weights[order])[is_threshold]
    false_positives = positives - true_positives
    recall = np.append(0, true_positives / true_positives[-1])
    roc_area = np.trapezoid(recall, np.append(0, false_positives / false_positives[-1]))
    return float(roc_area), float(np.diff(recall) @ (true_positives / positives))


def compute_class_metrics(held_out: HeldOut, labels: tuple[str, ...]) -> tuple[ClassMetrics, ...]:
    assert held_out.probabilities is not None
    confusion = compute_confusion_matrix(held_out, len(labels)).astype(np.float64)
    results = []
    total = confusion.sum()
    for k, label in enumerate(labels):
        correct, actual, predicted = confusion[k, k], confusion[k].sum(), confusion[:, k].sum()
        product = actual * predicted * (total - actual) * (total - predicted)
        is_member = held_out.actual == k
        areas = _compute_curve_areas(is_member, held_out.probabilities[:, k], held_out.weights)
        precision = _divide_or_nan(correct, predicted)
        recall = _divide_or_nan(correct, actual)
        f1 = _divide_or_nan(2 * correct, actual + predicted)
        mcc = _divide_or_nan(correct * total - actual * predicted, np.sqrt(max(product, 0)))
        results.append(ClassMetrics(label, float(actual), precision, recall, f1, mcc, *areas))
    return tuple(results)


def compute_regression_metrics(
    held_out: HeldOut, baseline: HeldOut, *, is_forward: bool = False
) -> dict[str, float]:
    """Return the regression metrics. Relative errors are against `baseline`, as in Weka.

    If `is_forward`, R2 and the correlation are about each fold's own mean. The variation between
    periods would otherwise be credited to a model that merely repeats the latest level.
    """
    errors = held_out.predicted - held_out.actual
    baseline_errors = baseline.predicted - held_out.actual
    actual, predicted = (v - held_out.average(v) for v in (held_out.actual, held_out.predicted))
    if is_forward and len(actual) >= _MIN_ROWS_PER_PERIOD * (held_out.folds.max() + 1):
        actual -= held_out.compute_fold_means(actual)[held_out.folds]
        predicted -= held_out.compute_fold_means(predicted)[held_out.folds]
    mae = held_out.average(abs(errors))
    mse = held_out.average(errors**2)
    variance = held_out.average(actual**2)
    is_constant = np.ptp(predicted) == 0
    deviations = 0.0 if is_constant else np.sqrt(variance) * np.sqrt(held_out.average(predicted**2))
    return {
        "correlation": _divide_or_nan(held_out.average(actual * predicted), deviations),
        "r2": 1 - _divide_or_nan(mse, variance),
        "mae": mae,
        "rmse": mse**0.5,
        "rmse_std": _compute_sample_std(np.sqrt(held_out.compute_fold_means(errors**2))),
        "relative_absolute_error": _divide_or_nan(mae, held_out.average(abs(baseline_errors))),
        "root_relative_squared_error": _divide_or_nan(mse, held_out.average(baseline_errors**2))
        ** 0.5,
    }
