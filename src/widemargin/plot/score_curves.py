"""ROC, precision-recall and calibration curves of a model, Predictions or an Evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from sklearn import metrics

from widemargin.core.arrays import Array
from widemargin.plot import style
from widemargin.plot.predictions import Predictions, to_predictions

_MAX_LABELED_CURVES = 6
_POINTS_PER_UNIT_LENGTH = 2000
_MIN_SCORE = -1e300  # Replaces the -inf of a class that is absent from a training fold.
_FIGURE_INCHES = (5.4, 5)
_REFERENCE_STYLE: style.Options = {"linestyle": ":", "color": style.GRAY, "zorder": 1}


class _Curve(NamedTuple):
    label: str
    x: Array
    y: Array
    area: float


def roc_curve(
    model: Any, X: Any = None, y: Any = None, *, label: str = "", ax: Axes | None = None
) -> Axes:
    """Plot the ROC curve of the second of two classes, or of each class against the rest."""

    def compute(is_positive: Array, scores: Array, weights: Array) -> tuple[Array, Array, float]:
        fpr, tpr, _ = metrics.roc_curve(is_positive, scores, sample_weight=weights)
        return fpr, tpr, metrics.auc(fpr, tpr)

    curves = _compute_curves(to_predictions(model, X, y, with_scores=True), compute, label)
    ax = style.ensure_axes(ax, _FIGURE_INCHES)
    _draw_curves(ax, curves, "AUC", "lower right", drawstyle="default")
    ax.plot([0, 1], [0, 1], gid="chance", **_REFERENCE_STYLE)
    ax.set(xlabel="false positive rate", ylabel="true positive rate")
    return ax


def precision_recall_curve(
    model: Any, X: Any = None, y: Any = None, *, label: str = "", ax: Axes | None = None
) -> Axes:
    """Plot precision against recall for the second of two classes, or for each class."""

    def compute(is_positive: Array, scores: Array, weights: Array) -> tuple[Array, Array, float]:
        area = metrics.average_precision_score(is_positive, scores, sample_weight=weights)
        precision, recall, _ = metrics.precision_recall_curve(
            is_positive, scores, sample_weight=weights
        )
        return recall, precision, area

    curves = _compute_curves(to_predictions(model, X, y, with_scores=True), compute, label)
    ax = style.ensure_axes(ax, _FIGURE_INCHES)
    _draw_curves(ax, curves, "AP", "best", drawstyle="steps-post")
    if len(curves) == 1:  # The chance level is the precision at full recall.
        ax.axhline(curves[0].y[0], gid="chance", **_REFERENCE_STYLE)
    ax.set(xlabel="recall", ylabel="precision")
    return ax


def calibration_curve(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    bins: int = 10,
    label: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Plot the observed frequency of a class against its predicted probability.

    With more than two classes, it uses each row's most probable class. Bins have equal weight.
    """
    predictions = to_predictions(model, X, y, with_scores=True)
    if predictions.probabilities is None:
        raise ValueError(
            "calibration_curve needs probabilities, and this model gives none. "
            "An SVC gives them with probability=True."
        )
    actual, scores, weights, classes = _get_labeled_scores(predictions, predictions.probabilities)
    is_binary = scores.shape[1] == 2
    positive = np.ones(len(actual), int) if is_binary else scores.argmax(axis=1)
    probabilities = scores[np.arange(len(actual)), positive]
    curve = _compute_calibration(actual == positive, probabilities, weights, bins)
    ax = style.ensure_axes(ax, _FIGURE_INCHES)
    index = _count_curves(ax)
    name = style.format_label(classes[1], 24) if is_binary else "the most probable class"
    options = style.get_line_style(index, has_marker=True)
    handles = ax.plot(*curve, label=_format_curve_label(label, name), gid="curve", **options)
    if index == 0:
        handles += ax.plot([0, 1], [0, 1], label="perfect", **_REFERENCE_STYLE)
    style.extend_legend(ax, handles, loc="upper left")
    ax.set(xlabel="predicted probability", ylabel="observed frequency", aspect="equal")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return ax


def _compute_calibration(
    is_positive: Array, probabilities: Array, weights: Array, max_bin_count: int
) -> tuple[Array, Array]:
    """Return the mean probability and the fraction of positives in each nonempty quantile bin.

    scikit-learn's `calibration_curve` does not take sample weights.
    """
    if max_bin_count < 1:
        raise ValueError(f"bins must be at least 1, not {max_bin_count}.")
    row_count = max(np.count_nonzero(weights), weights.sum())
    bin_count = int(np.clip(row_count // 10, min(2, max_bin_count), max_bin_count))
    levels = np.arange(1, bin_count) / bin_count
    edges = np.quantile(probabilities, levels, weights=weights, method="inverted_cdf")
    bins = edges.searchsorted(probabilities)
    sums = np.array([np.bincount(bins, weights * v) for v in (1, probabilities, is_positive)])
    totals, predicted, observed = sums[:, sums[0] > 0]
    return predicted / totals, observed / totals


def _get_labeled_scores(
    predictions: Predictions, scores: Any
) -> tuple[Array, Array, Array, list[Any]]:
    """Return the labeled rows' class indices, scores per class and weights, and the classes."""
    actual, _, classes = predictions.coded()
    scores = np.maximum(np.asarray(scores, float).reshape(len(actual), -1), _MIN_SCORE)
    if scores.shape[1] == 1:
        scores = np.c_[1 - scores, scores]
    class_count = len(classes if predictions.classes is None else predictions.classes)
    if scores.shape[1] != class_count:
        raise ValueError(
            f"The scores are for {scores.shape[1]} classes, but there are {class_count}. "
            "Give classes= to name the class of each column."
        )
    is_known = (actual >= 0) & ~np.isnan(scores).any(axis=1)
    return actual[is_known], scores[is_known], predictions.counts[is_known], classes


def _compute_curves(
    predictions: Predictions,
    compute: Callable[[Array, Array, Array], tuple[Array, Array, float]],
    label: str,
) -> list[_Curve]:
    """Return the one-vs-rest curves, without the points that are too close to be visible."""
    ranking = predictions.scores if predictions.probabilities is None else predictions.probabilities
    if ranking is None:
        raise ValueError("This curve needs a classifier's scores or probabilities.")
    actual, scores, weights, classes = _get_labeled_scores(predictions, ranking)
    present = np.unique(actual[weights > 0])
    positives = np.intersect1d(present, [1] if scores.shape[1] == 2 else range(scores.shape[1]))
    if len(present) < 2 or not len(positives):
        raise ValueError("This curve needs rows of at least two of the model's classes.")
    names = style.format_unique_labels(classes)
    curves = []
    for code in positives:
        x, y, area = compute(actual == code, scores[:, code], weights)
        arc_length = np.cumsum(np.abs(np.diff(x)) + np.abs(np.diff(y)))
        is_visible_step = np.diff(np.floor(arc_length * _POINTS_PER_UNIT_LENGTH), prepend=-1) > 0
        is_kept = np.append(is_visible_step, True) | np.append(True, is_visible_step)
        curves.append(_Curve(_format_curve_label(label, names[code]), x[is_kept], y[is_kept], area))
    return curves


def _draw_curves(ax: Axes, curves: list[_Curve], metric: str, loc: str, drawstyle: str) -> None:
    """Draw the curves. If there are many, label those of smallest area and draw the rest gray."""
    others = []
    if len(curves) > _MAX_LABELED_CURVES + 1:
        ranked = sorted(curves, key=lambda curve: curve.area)
        curves, others = ranked[:_MAX_LABELED_CURVES], ranked[_MAX_LABELED_CURVES:]
    handles = []
    for index, curve in enumerate(curves, _count_curves(ax)):
        label = f"{curve.label} ({metric} {curve.area:.3f})"
        options = style.get_line_style(index)
        handles += ax.plot(curve.x, curve.y, label=label, gid="curve", ds=drawstyle, **options)
    gray: style.Options = {"color": style.GRAY, "linewidth": 0.6, "alpha": 0.6}
    for curve in others:
        ax.plot(curve.x, curve.y, zorder=1.5, ds=drawstyle, **gray)
    if others:
        label = f"{len(others)} others ({metric} {others[0].area:.3f} or more)"
        handles.append(Line2D([], [], label=label, **gray))
    ax.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), aspect="equal")
    style.extend_legend(ax, handles, loc=loc)


def _format_curve_label(prefix: str, class_name: str) -> str:
    return f"{style.format_label(prefix, 24)}: {class_name}" if prefix else class_name


def _count_curves(ax: Axes) -> int:
    return sum(line.get_gid() == "curve" for line in ax.lines)
