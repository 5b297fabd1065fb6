"""A regressor's prediction along one column, and its epsilon tube."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.typing import ColorType, LineStyleType

from widemargin.core.arrays import Array
from widemargin.plot import palette, points, style
from widemargin.plot.model_adapter import MARGIN_TOLERANCE, EstimatorAdapter, adapt_model
from widemargin.plot.scales import Scale, is_within
from widemargin.plot.slices import FixedValues, Slice
from widemargin.plot.table_view import TableView, sample_rows
from widemargin.workbench.model import Model

_MAX_POINT_COUNT = 2000
_GRID_SIZE = 600


def tube(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    column: Hashable | None = None,
    at: FixedValues = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a regressor's prediction and the rows, with an SVR's tube and support vectors.

    With several columns, this is a slice along `column`, as in `decision_regions`.
    """
    adapter = _adapt_regressor(model, "tube")
    view, target = adapter.split_view(X, y)
    if target is None:
        raise ValueError("tube needs the rows' actual values: give y.")
    line = Slice.create(adapter, view, 1, None if column is None else [column], at)
    y_scale = Scale.from_axis_values(target, "y" if target.name is None else str(target.name))
    if y_scale.is_categorical:
        raise ValueError("tube needs a numeric y, but it contains text or categories.")
    xs, ys = line.scales[0].jitter_coordinates(0), y_scale.coordinates

    ax = style.ensure_axes(ax)
    limits = line.set_up_axes(ax, sample_rows(len(view), _MAX_POINT_COUNT))[0]
    y_scale.label_axis(ax, 1)
    visible = np.flatnonzero(is_within(xs, limits) & ~np.isnan(ys))
    shown = visible[sample_rows(len(visible), _MAX_POINT_COUNT)]
    codes = np.zeros(len(shown), int)
    handles: list[Artist] = [*points.draw_points(ax, xs[shown], ys[shown], codes, ["rows"])]
    # The tube's width is constant in the estimator's units, but not always in the user's.
    grid = np.linspace(*limits, _GRID_SIZE)
    raw_curve = line.evaluate(partial(_predict_raw, adapter), grid)
    curve = adapter.inverse_transform_targets(raw_curve)
    handles += ax.plot(grid, curve, c=style.BLACK, label="prediction", gid="prediction", zorder=4)
    epsilon, is_support = _find_epsilon_and_support(adapter, view, shown, ys[shown])
    if epsilon:
        low = adapter.inverse_transform_targets(raw_curve - epsilon)
        high = adapter.inverse_transform_targets(raw_curve + epsilon)
        label = "tube"
        if np.allclose(high - low, high[0] - low[0], atol=0):
            label += f", ±{style.format_number(abs(high[0] - low[0]) / 2)}"
        options: style.Options = {"color": palette.get_color(1), "alpha": 0.3, "linewidth": 0}
        handles.append(ax.fill_between(grid, low, high, label=label, gid="tube", **options))
        ax.plot(grid, np.c_[low, high], "--", color=style.BLACK, linewidth=0.8, gid="margins")
    circled = shown[is_support]
    label = "support vectors" if adapter.is_kernel_machine else "on or outside the tube"
    handles += points.circle_points(ax, xs[circled], ys[circled], len(shown), label)
    style.extend_legend(ax, handles, points.format_sample_note(len(shown), len(view)))
    line.annotate_axes(ax)
    return ax


def prediction_curve(
    model: Any,
    X: Any,
    *,
    column: Hashable | None = None,
    at: FixedValues = None,
    label: str = "prediction",
    color: ColorType = "#D55E00",
    linestyle: LineStyleType = "-.",
    ax: Axes | None = None,
) -> Axes:
    """Plot only a regressor's prediction, as an overlay on another model's `tube`."""
    adapter = _adapt_regressor(model, "prediction_curve")
    view, _ = adapter.split_view(X, None)
    ax = style.ensure_axes(ax)
    if isinstance(model, Model):
        name = model.target.name
        ax.set_ylabel(style.format_label(name, 50), **style.get_text_options(name))
    line = Slice.create(adapter, view, 1, None if column is None else [column], at, ax)
    grid = np.linspace(*line.set_up_axes(ax)[0], _GRID_SIZE)
    curve = line.evaluate(adapter.predict, grid)
    options: style.Options = {"color": color, "ls": linestyle, "label": style.format_label(label)}
    style.extend_legend(ax, ax.plot(grid, curve, gid="prediction", zorder=5, **options))
    line.annotate_axes(ax)
    return ax


def _adapt_regressor(model: Any, plot_name: str) -> EstimatorAdapter:
    adapter = adapt_model(model)
    if adapter.classes is not None:
        raise ValueError(f"{plot_name} needs a regressor, not a classifier. Use decision_regions.")
    return adapter


def _predict_raw(adapter: EstimatorAdapter, X: Any) -> Array:
    """Predict in the units of the inner estimator."""
    return np.ravel(adapter.estimator.predict(adapter.transform(X)))


def _find_epsilon_and_support(
    adapter: EstimatorAdapter, view: TableView, indices: Array, actual: Array
) -> tuple[float, Array]:
    """Return epsilon in the estimator's units, and a support vector mask over `indices`."""
    if not len(indices) or not (adapter.is_kernel_machine or "epsilon" in adapter.loss):
        return 0, np.zeros(len(indices), bool)
    estimator = adapter.estimator
    predicted = _predict_raw(adapter, view.take_rows(indices).data)
    errors = np.abs(adapter.transform_targets(actual) - predicted)
    if not adapter.is_kernel_machine:
        is_outside = errors >= estimator.epsilon * (1 - MARGIN_TOLERANCE)
        return estimator.epsilon, is_outside & (estimator.epsilon > 0)
    is_support, is_training_set = adapter.find_support_vectors(view, indices)
    if hasattr(estimator, "nu"):  # A nu-SVR's epsilon is the smallest error of a support vector.
        is_support &= is_training_set
        return (errors[is_support].min() if is_support.any() else 0), is_support
    # Exclude rows inside the tube that only have the same inputs as a support vector.
    return estimator.epsilon, is_support & (errors >= estimator.epsilon - 2 * estimator.tol)
