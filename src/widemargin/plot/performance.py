"""Plots of predicted against actual values. Each takes a model, Predictions or an Evaluation."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import AutoLocator, PercentFormatter
from sklearn import metrics

from widemargin.plot import palette, points, style
from widemargin.plot.predictions import to_predictions
from widemargin.plot.table_view import is_numeric, sample_rows
from widemargin.plot.targets import to_series

_MAX_CLASS_COUNT = 40
_MAX_POINT_COUNT = 5000
_LARGEST_ERROR_COUNT = 50  # These points are drawn in addition to the sample.


def confusion_matrix(model: Any, X: Any = None, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the counts of actual against predicted class, shaded by their fraction of each row."""
    predictions = to_predictions(model, X, y, with_scores=False)
    actual, predicted, classes = predictions.coded()
    if predictions.classes is None and any(isinstance(c, float) and c % 1 for c in classes):
        raise ValueError(
            "confusion_matrix needs classes, not regression targets. Use predicted_against_actual."
        )
    is_known = (actual >= 0) & (predicted >= 0)
    actual, predicted, weights = actual[is_known], predicted[is_known], predictions.counts[is_known]
    error_weights = np.tile(np.where(actual != predicted, weights, 0), 2)
    errors_by_class = np.bincount(np.r_[actual, predicted], error_weights, len(classes))
    kept = np.sort(np.argsort(-errors_by_class, kind="stable")[:_MAX_CLASS_COUNT])
    # The omitted classes share one extra index, so that they count in the row totals.
    index = np.full(len(classes), len(kept))
    index[kept] = range(len(kept))
    counts = metrics.confusion_matrix(
        index[actual], index[predicted], labels=range(len(kept) + 1), sample_weight=weights
    )
    totals = counts[:-1].sum(axis=1, keepdims=True)
    counts = counts[:-1, :-1]
    fractions = counts / np.where(totals > 0, totals, 1)

    inches = float(np.clip(2.5 + 0.25 * len(kept), 4.8, 11))
    ax = style.ensure_axes(ax, (inches + 1, inches))
    image = ax.imshow(fractions, "Blues", vmin=0, vmax=1, origin="upper", interpolation="nearest")
    names = style.format_unique_labels([classes[k] for k in kept])
    side_points = min(style.get_size_in_points(ax))
    side_points = max(side_points - 3 * max(map(len, names)), side_points / 2)
    style.add_colorbar(ax, image, "fraction of the actual class", format=PercentFormatter(1))
    for axis in (ax.xaxis, ax.yaxis):
        style.set_category_ticks(axis, names, side_points)
    cells = zip(*counts.nonzero(), strict=True)
    texts = {cell: style.format_number(counts[cell]).replace(",", "") for cell in cells}
    font_size = min(11, 1.45 * side_points / len(kept) / max([2, *map(len, texts.values())]))
    if font_size >= 3.5:
        options: style.Options = {"ha": "center", "va": "center", "in_layout": False}
        for (row, column), text in texts.items():
            color = "white" if fractions[row, column] > 0.55 else style.BLACK
            ax.text(column, row, text, color=color, fontsize=font_size, **options)
    # With a fixed aspect ratio, layout engines reserve too little space for the labels.
    ax.set(xlabel="predicted", ylabel="actual", aspect="auto")
    accuracy = metrics.accuracy_score(actual, predicted, sample_weight=weights)
    title = f"Accuracy {accuracy:.1%} on {len(actual):,} rows"
    if len(kept) < len(classes):
        title += f"; the {len(kept)} most confused of {len(classes):,} classes"
    style.set_title(ax, title)
    return ax


def predicted_against_actual(
    model: Any, X: Any = None, y: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Plot a regression's actual values against its predictions."""
    predictions = to_predictions(model, X, y, with_scores=False)
    columns = to_series(predictions.actual), to_series(predictions.predicted)
    if predictions.classes is not None or not all(map(is_numeric, columns)):
        raise ValueError("predicted_against_actual needs a regression. Use confusion_matrix.")
    actual, predicted = (values.to_numpy(float, na_value=np.nan) for values in columns)
    is_known = np.isfinite(actual) & np.isfinite(predicted)
    actual, predicted, weights = actual[is_known], predicted[is_known], predictions.counts[is_known]
    largest_errors = np.abs(actual - predicted).argsort()[-_LARGEST_ERROR_COUNT:]
    shown = np.union1d(sample_rows(len(actual), _MAX_POINT_COUNT), largest_errors)

    ax = style.ensure_axes(ax, (5.4, 5))
    area = points.get_marker_size(len(shown)) ** 2
    options = {"color": palette.get_color(0), "s": area, "linewidths": 0, "alpha": 0.6}
    display = metrics.PredictionErrorDisplay(y_true=actual[shown], y_pred=predicted[shown])
    display.plot(ax, kind="actual_vs_predicted", scatter_kwargs=options)
    name = "" if columns[0].name is None else f" {style.format_label(columns[0].name)}"
    for axis, prefix in (ax.xaxis, "predicted"), (ax.yaxis, "actual"):
        axis.set_major_locator(AutoLocator())
        axis.set_label_text(prefix + name, **style.get_text_options(name))
    rmse = metrics.root_mean_squared_error(actual, predicted, sample_weight=weights)
    title = f"RMSE {style.format_number(rmse)}"
    if note := points.format_sample_note(len(shown), len(actual)):
        title += f"; {note}, with the largest errors"
    style.set_title(ax, title)
    return ax
