"""Histograms and scatter matrices of the input columns, by class."""

import math
import textwrap
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from widemargin.core.arrays import Array
from widemargin.io.dataset import Dataset
from widemargin.plot import palette, points, style
from widemargin.plot.column_selection import select_by_mutual_information
from widemargin.plot.scales import MAX_JITTERED_STEP_COUNT, Limits, Scale
from widemargin.plot.table_view import TableView, is_numeric, sample_rows
from widemargin.plot.targets import encode_labels, split_target
from widemargin.workbench.formatting import format_count

_MAX_POINT_COUNT = 1000
_MAX_BIN_COUNT = 30
_MAX_CLASS_COUNT = 200
_MAX_NUMERIC_CLASS_COUNT = 30
_HATCHES = ("", "////", "----", "\\\\\\\\", "xxxx")


def histograms(
    X: Any, y: Any = None, *, columns: Sequence[Hashable] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot histograms of `columns`, stacked by class; by default the 12 most informative.

    `y` holds the classes or names their column. A numeric target is binned into quartiles.
    """
    data = _prepare_data(X, y, columns, default_count=12, max_count=36)
    panel_count = len(data.scales)
    grid_columns = math.ceil(math.sqrt(panel_count))
    grid_rows = math.ceil(panel_count / grid_columns)
    ax = style.ensure_axes(ax, (max(2.5 * grid_columns, 5) + 1.6, max(2.4 * grid_rows, 4.2)))
    panels = [ax]
    if panel_count > 1:
        has_long_labels = any(scale.is_categorical or len(scale.name) > 20 for scale in data.scales)
        y_gap = 0.42 if has_long_labels else 0.3
        panels = _create_panels(ax, panel_count, grid_columns, 0.22, y_gap)
    for panel, scale in zip(panels, data.scales, strict=True):
        _draw_histogram(panel, scale, data)
        panel.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5], integer=True))
        if panel_count == 1:
            scale.label_axis(panel, 0)
        else:  # Use the name as the title, where long tick labels cannot displace it.
            _label_panel_axis(panel, scale, 0)
            name = panel.get_xlabel()
            panel.set_title(name, fontsize=8.5, pad=3, **style.get_text_options(name))
            panel.set_xlabel("")
    for panel in panels[::grid_columns]:
        panel.set_ylabel("rows", fontsize=9)
    if data.class_names:
        handles = [
            Patch(label=points.get_class_label(code, data.class_names), **_get_fill_style(code))
            for code in np.unique(data.codes)
        ]
        style.extend_legend(ax, handles, data.legend_title)
    style.set_title(ax, "; ".join(data.notes), pad=28 if panel_count > 1 else None)
    return ax


def scatter_matrix(
    X: Any, y: Any = None, *, columns: Sequence[Hashable] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each pair of `columns` by class; by default of the 5 most informative.

    `y` holds the classes or names their column. A numeric target is binned into quartiles.
    """
    data = _prepare_data(X, y, columns, default_count=5, max_count=10)
    scales, size = data.scales, len(data.scales)
    if size == 1:
        return histograms(X, y, columns=[scales[0].name], ax=ax)
    inches = float(np.clip(1.7 * size, 4.8, 12))
    ax = style.ensure_axes(ax, (inches + 1.6, inches))
    shown = sample_rows(len(data.codes), _MAX_POINT_COUNT, data.codes)
    coordinates = [
        scale.jitter_coordinates(seed, MAX_JITTERED_STEP_COUNT)[shown]
        for seed, scale in enumerate(scales)
    ]
    marker_size = max(0.65 * points.get_marker_size(len(shown)), 2.4)
    handles: Sequence[Artist] = []
    for index, panel in enumerate(_create_panels(ax, size * size, size, 0.05, 0.05)):
        row, column = divmod(index, size)
        if row == column:  # Rescale the counts to the y limits that the row of panels shares.
            _draw_histogram(panel, scales[row], data, scales[row].limits)
        else:
            xy = coordinates[column], coordinates[row]
            handles = points.draw_points(
                panel, *xy, data.codes[shown], data.class_names, marker_size
            )
        if row == size - 1:
            _label_panel_axis(panel, scales[column], 0)
        else:
            panel.set_xticks([])
        if column == 0:
            _label_panel_axis(panel, scales[row], 1)
        else:
            panel.set_yticks([])
        panel.set(xlim=scales[column].limits, ylim=scales[row].limits)
    if data.class_names:
        style.extend_legend(ax, handles, data.legend_title)
    notes = *data.notes, points.format_sample_note(len(shown), len(data.codes))
    style.set_title(ax, "; ".join(filter(None, notes)))
    return ax


class _PlotData(NamedTuple):
    scales: list[Scale]
    codes: Array
    weights: Array
    class_names: list[str]
    legend_title: str
    notes: list[str]


def _prepare_data(
    X: Any, y: Any, columns: Sequence[Hashable] | None, default_count: int, max_count: int
) -> _PlotData:
    X, target = split_target(X, y)
    view = TableView.from_data(X)
    codes, names = (np.full(len(view), -1), []) if target is None else _group_target(target)
    notes = []
    if columns is None:
        indices = select_by_mutual_information(view, codes, default_count)
        if len(indices) < view.column_count:
            criterion = " most informative" if names and len(indices) == default_count else ""
            notes.append(f"{len(indices)}{criterion} of {view.column_count:,} columns")
    else:
        indices = view.find_columns(columns)
    if not indices:
        raise ValueError("No column can be drawn: that needs numbers, dates or categories.")
    if len(indices) > max_count:
        raise ValueError(f"At most {max_count} columns fit in this plot, not {len(indices):,}.")
    scales = []
    outlier_count = 0
    for index in indices:
        scale = Scale.from_axis_values(view.get_column(index), view.get_name(index))
        scales.append(scale.mask_outliers())
        outlier_count += np.sum(np.isnan(scale.coordinates) != np.isnan(scales[-1].coordinates))
    if outlier_count:
        notes.append(f"{format_count(outlier_count, 'outlier')} omitted")
    weights = X.weights if isinstance(X, Dataset) and X.weights is not None else np.ones(len(view))
    return _PlotData(scales, codes, weights, names, points.format_legend_title(target), notes)


def _group_target(target: pd.Series) -> tuple[Array, list[str]]:
    """Return each row's group index, and the group names: classes, or else quartile ranges."""
    value_count = target.nunique()
    is_regression = target.attrs.get("is_regression")
    max_class_count = len(palette.COLORS) if is_regression else _MAX_NUMERIC_CLASS_COUNT
    if is_numeric(target) and (value_count > max_class_count or (target % 1 > 0).any()):
        codes, edges = pd.qcut(target, 4, labels=False, retbins=True, duplicates="drop")
        if len(edges) > 1:
            names = [f"{low} to {high}" for low, high in pairwise(map(style.format_number, edges))]
            return codes.fillna(-1).to_numpy(int), names
    if value_count > _MAX_CLASS_COUNT:
        raise ValueError(f"y has {value_count:,} distinct values, too many to draw as classes.")
    codes, classes = encode_labels(target)
    return codes, style.format_unique_labels(classes)


def _create_panels(
    ax: Axes, count: int, grid_columns: int, x_gap: float, y_gap: float
) -> list[Axes]:
    """Tile `ax` with insets in row-major order. The gaps are fractions of a grid cell."""
    ax.set_axis_off()
    x_pitch, y_pitch = 1 / (grid_columns - x_gap), 1 / (math.ceil(count / grid_columns) - y_gap)
    width, height = x_pitch * (1 - x_gap), y_pitch * (1 - y_gap)
    cells = (divmod(index, grid_columns) for index in range(count))
    return [ax.inset_axes((j * x_pitch, 1 - height - i * y_pitch, width, height)) for i, j in cells]


def _label_panel_axis(panel: Axes, scale: Scale, dimension: int) -> None:
    axis = (panel.xaxis, panel.yaxis)[dimension]
    length_points = style.get_size_in_points(panel)[dimension]
    is_integer = scale.step >= 1 and scale.step % 1 == 0
    max_tick_count = max(int(length_points / 30), 2)
    axis.set_major_locator(MaxNLocator(max_tick_count, steps=[1, 2, 5], integer=is_integer))
    panel.tick_params(labelsize=7.5)
    axis.get_offset_text().set_fontsize(7.5)
    scale.label_axis(panel, dimension, font_size=7.5, max_tick_length=12)
    width = max(int(length_points / 5.6), 8)
    # The tabs let a snake_case name wrap between its words.
    name = style.format_label(scale.name, int(1.6 * width)).replace("_", "_\t")
    label = textwrap.fill(name, width, expand_tabs=False, replace_whitespace=False)
    axis.set_label_text(label.replace("\t", ""), fontsize=8.5)


def _get_fill_style(code: int) -> style.Options:
    color = palette.get_color(code) if code >= 0 else style.GRAY
    hatch = _HATCHES[max(code, 0) % len(_HATCHES)]
    return {"facecolor": color, "hatch": hatch, "edgecolor": "#FFFFFF99", "linewidth": 0}


def _draw_histogram(
    panel: Axes, scale: Scale, data: _PlotData, y_limits: Limits | None = None
) -> None:
    is_known = ~np.isnan(scale.coordinates)
    values, codes = scale.coordinates[is_known], data.codes[is_known]
    edges = _compute_bin_edges(scale)
    classes = np.unique(codes)
    bins = [np.append(classes, classes[-1] + 1), edges]
    counts = np.histogram2d(codes, values, bins, weights=data.weights[is_known])[0]
    heights = np.vstack([np.zeros(len(edges) - 1), counts.cumsum(axis=0)])
    if y_limits is not None:
        heights = y_limits[0] + heights * 0.95 * (y_limits[1] - y_limits[0]) / heights.max()
    if scale.is_categorical:  # Separate the bars by empty bins.
        edges = np.ravel([edges[:-1] + 0.1, edges[1:] - 0.1], order="F")
        heights = np.insert(heights, range(1, heights.shape[1]), heights[0, 0], axis=1)
    for code, (bottom, top) in zip(classes, pairwise(heights), strict=True):
        panel.stairs(top, edges, baseline=bottom, fill=True, **_get_fill_style(code))
    panel.set_ylim(y_limits or (0, 1.05 * heights.max()))


def _compute_bin_edges(scale: Scale) -> Array:
    """For discrete values, every bin spans the same number of steps, to avoid aliasing."""
    low, high = np.nanmin(scale.coordinates), np.nanmax(scale.coordinates)
    bin_count = int(np.clip(1.3 * np.sqrt(len(scale.coordinates)), 6, _MAX_BIN_COUNT))
    if not scale.step:
        return np.histogram_bin_edges([low, high], bin_count)
    step_count = round((high - low) / scale.step) + 1
    width = 1 if scale.is_categorical else math.ceil(step_count / max(bin_count, 16))
    return low + scale.step * (width * np.arange(math.ceil(step_count / width) + 1) - 0.5)
