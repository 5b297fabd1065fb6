"""A classifier's decision regions, boundary, margins and support vectors."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from contourpy import contour_generator
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox
from matplotlib.typing import ColorType, LineStyleType
from scipy import ndimage

from widemargin.core.arrays import Array
from widemargin.plot import palette, points, style
from widemargin.plot.column_selection import FLOP_BUDGET, find_borderline_row
from widemargin.plot.model_adapter import (
    MARGIN_TOLERANCE,
    EstimatorAdapter,
    WorkbenchAdapter,
    adapt_model,
)
from widemargin.plot.scales import MAX_JITTERED_STEP_COUNT, Limits, Scale, is_within
from widemargin.plot.slices import FixedValues, Slice
from widemargin.plot.table_view import TableView, sample_rows
from widemargin.plot.targets import encode_labels

_MAX_POINT_COUNT = 2000
# Grid sizes count the nodes along one axis.
_MIN_GRID_SIZE = 48
_MAX_GRID_SIZE = 200
_MIN_REFINED_GRID_SIZE = 400
_MAX_CLASSES_WITH_MARGINS = 5
_REGION_ALPHA = 0.15

type _Surface = tuple[Array, ...]  # x, y and z, as `contourf` takes them.


def decision_regions(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    columns: Sequence[Hashable] | None = None,
    at: FixedValues = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the decision regions of a classifier or outlier detector, with the rows of X.

    With more than two columns, this is a slice through `columns`, by default the two with the
    highest permutation importance. Every other column is fixed at its value in `at`, or else at
    its median or mode. `at` may also be a row index. Limits already set on `ax` are kept.
    """
    adapter = adapt_model(model)
    classes = adapter.require_classes("decision_regions", "tube")
    view, target = adapter.split_view(X, y)
    plane = Slice.create(adapter, view, 2, columns, at)
    codes, labels = np.full(len(view), -1), list(classes)
    if target is not None:
        codes, labels = encode_labels(target, classes)
    elif adapter.is_outlier_detector:
        codes = adapter.predict_codes(view.data)
    names = style.format_unique_labels([*adapter.class_names, *labels[len(classes) :]])

    has_many_classes = len(classes) > len(palette.COLORS)
    ax = style.ensure_axes(ax, (8.8, 6.4) if has_many_classes else (7.2, 4.8))
    limits = plane.set_up_axes(ax, sample_rows(len(view), _MAX_POINT_COUNT, codes))
    scales = list(plane.scales)
    if len(scales) == 1:  # The unused y axis separates the classes.
        scales.append(Scale.from_values(pd.Series(np.array([*names, "no label"])[codes])))
        scales[1].label_axis(ax, 1)
        limits.append(ax.set_ylim(scales[1].limits))
    grid = _Grid.compute(adapter, plane, limits)
    if columns is None and at is None and view.column_count > 2 and not np.ptp(grid.codes):
        # Two of many columns often cannot change the class of the typical row.
        row = find_borderline_row(adapter, view)
        row_name = "a borderline row" if isinstance(adapter, WorkbenchAdapter) else ""
        plane = replace(plane, fixed_row=view.take_rows([row]), at=row, row_name=row_name)
        grid = _Grid.compute(adapter, plane, limits)
    grid.fill_regions(ax)
    if has_many_classes:  # Their colors are hard to distinguish.
        grid.label_regions(ax, names)
    lines = grid.draw_boundary(ax, "boundary", color=style.BLACK, linestyle="-")
    lines += _draw_margins(ax, adapter, plane, grid)

    # With only two columns, a point's exact position shows its predicted class: do not jitter.
    max_step_count = MAX_JITTERED_STEP_COUNT if view.column_count > 2 else 0
    xs, ys = (scale.jitter_coordinates(seed, max_step_count) for seed, scale in enumerate(scales))
    visible = np.flatnonzero(is_within(xs, limits[0]) & is_within(ys, limits[1]))
    shown = visible[sample_rows(len(visible), _MAX_POINT_COUNT, codes[visible])]
    class_names = names if (codes >= 0).any() else []
    handles: list[Artist] = [
        *points.draw_points(ax, xs[shown], ys[shown], codes[shown], class_names)
    ]
    for code in np.setdiff1d(grid.codes, codes[shown]):
        color = palette.get_color(code)
        handles.append(Patch(color=color, alpha=2 * _REGION_ALPHA, label=names[code]))
    is_support, label = _find_support_vectors(adapter, view, shown, codes[shown])
    circled = shown[is_support]
    lines += points.circle_points(ax, xs[circled], ys[circled], len(shown), label)
    note = points.format_sample_note(len(shown), len(view))
    style.extend_legend(ax, [*handles, *lines], points.format_legend_title(target, note))
    plane.annotate_axes(ax)
    return ax


def decision_boundary(
    model: Any,
    X: Any,
    *,
    columns: Sequence[Hashable] | None = None,
    at: FixedValues = None,
    label: str = "boundary",
    color: ColorType = "#D55E00",
    linestyle: LineStyleType = "-.",
    ax: Axes | None = None,
) -> Axes:
    """Plot only the decision boundary, as an overlay on another model's `decision_regions`."""
    adapter = adapt_model(model)
    adapter.require_classes("decision_boundary", "prediction_curve")
    view, _ = adapter.split_view(X, None)
    ax = style.ensure_axes(ax)
    plane = Slice.create(adapter, view, 2, columns, at, ax)
    grid = _Grid.compute(adapter, plane, [*plane.set_up_axes(ax), ax.get_ylim()][:2])
    lines = grid.draw_boundary(ax, style.format_label(label), color=color, linestyle=linestyle)
    style.extend_legend(ax, lines)
    plane.annotate_axes(ax)
    return ax


@dataclass(frozen=True)
class _Grid:
    """The predicted class indices on a square grid, and for two classes the decision scores."""

    limits: list[Limits]
    codes: Array
    scores: Array | None

    @classmethod
    def compute(cls, adapter: EstimatorAdapter, plane: Slice, limits: list[Limits]) -> _Grid:
        size = _choose_grid_size(adapter, plane)
        predict = partial(plane.evaluate, adapter.predict_codes)
        is_binary = len(adapter.class_names) == 2
        if is_binary and adapter.predict_scores(plane.fixed_row.data) is not None:
            scores = _evaluate_grid(partial(plane.evaluate, adapter.predict_scores), limits, size)
            codes = (scores > 0).astype(np.intp)
            # Check on a sample that the model's decision threshold is zero.
            nodes = np.unravel_index(sample_rows(scores.size, 400), scores.shape)
            if (predict(*_get_node_coordinates(limits, size, *nodes)) == codes[nodes]).all():
                return cls(limits, codes, scores)
        codes = _evaluate_grid(predict, limits, max(size * 3 // 4, _MIN_GRID_SIZE))
        while len(codes) < _MIN_REFINED_GRID_SIZE:
            codes = _refine_grid(codes, predict, limits)
        return cls(limits, codes, None)

    def compute_surfaces(self) -> dict[int, _Surface]:
        """Map each predicted class to a surface that is positive exactly in its region."""
        x, y = _get_grid_axes(self.limits, len(self.codes))
        surfaces: dict[int, _Surface] = {}
        for code, box in enumerate(ndimage.find_objects(self.codes + 1)):
            if box is not None and self.scores is not None:
                surfaces[code] = x, y, (2 * code - 1) * self.scores
            elif box is not None:
                box = tuple(slice(max(side.start - 3, 0), side.stop + 3) for side in box)
                # Smoothing removes the aliasing, and moves a contour by less than one cell.
                z = ndimage.uniform_filter((self.codes[box] == code) - 0.5, 3)
                surfaces[code] = x[box[1]], y[box[0]], z
        return surfaces

    def fill_regions(self, ax: Axes) -> None:
        for code, surface in self.compute_surfaces().items():
            colors = [to_rgba(palette.get_color(code), _REGION_ALPHA)]
            region = ax.contourf(*surface, [0, np.inf], algorithm="serial", colors=colors, zorder=0)
            region.set_gid(f"region {code}")

    def draw_boundary(self, ax: Axes, label: str, **options: Any) -> list[Line2D]:
        surfaces = list(self.compute_surfaces().values())
        width = 1.5 if len(surfaces) <= len(palette.COLORS) else 0.8
        if self.scores is not None:  # Both regions have the same contour.
            surfaces = surfaces[1:]
        return _draw_zero_contours(ax, surfaces, gid="boundary", label=label, lw=width, **options)

    def label_regions(self, ax: Axes, names: list[str]) -> None:
        """Label each region at its innermost point, unless that overlaps another label."""
        step = len(self.codes) // 100 + 1
        codes = self.codes[::step, ::step]
        is_interior = ndimage.minimum_filter(codes, 3) == ndimage.maximum_filter(codes, 3)
        depth = ndimage.distance_transform_edt(np.pad(is_interior, 1))[1:-1, 1:-1]
        present = np.unique(codes[depth > 0])
        nodes = dict(zip(present, ndimage.maximum_position(depth, codes, present), strict=True))
        occupied: list[Bbox] = []
        for code in sorted(nodes, key=lambda code: -depth[nodes[code]]):
            name = style.format_label(names[code], 12)
            half_size = np.divide((3 * len(name) + 4, 7), style.get_size_in_points(ax))
            center = np.array(nodes[code][::-1]) * step / len(self.codes)
            center = np.clip(center, half_size, 1 - half_size)
            box = Bbox([center - half_size, center + half_size])
            if not box.count_overlaps(occupied):
                occupied.append(box)
                frame = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": palette.get_color(code)}
                options = style.get_text_options(name)
                options.update(ha="center", va="center", size=8, bbox=frame, zorder=6)
                x, y = center
                ax.text(x, y, name, transform=ax.transAxes, **options)


def _choose_grid_size(adapter: EstimatorAdapter, plane: Slice) -> int:
    if any(scale.is_categorical for scale in plane.scales):
        return _MAX_GRID_SIZE  # Each category is evaluated only once.
    node_count = FLOP_BUDGET / adapter.estimate_flops_per_row(plane.view)
    return int(np.clip(np.sqrt(node_count), _MIN_GRID_SIZE, _MAX_GRID_SIZE))


def _get_grid_axes(limits: list[Limits], size: int) -> list[Array]:
    return [np.linspace(low, high, size) for low, high in limits]


def _get_node_coordinates(
    limits: list[Limits], size: int, rows: Array, columns: Array
) -> tuple[Array, Array]:
    x, y = _get_grid_axes(limits, size)
    return x[columns], y[rows]


def _evaluate_grid(function: Callable[..., Array], limits: list[Limits], size: int) -> Array:
    outputs = function(*_get_node_coordinates(limits, size, *np.divmod(np.arange(size**2), size)))
    return outputs.reshape(size, size, *outputs.shape[1:])


def _refine_grid(codes: Array, predict: Callable[..., Array], limits: list[Limits]) -> Array:
    """Halve the grid spacing. Predict only the new nodes of cells whose corners disagree."""
    refined = codes.repeat(2, axis=0).repeat(2, axis=1)[:-1, :-1]
    corners = np.array([codes[1:, 1:], codes[1:, :-1], codes[:-1, 1:], codes[:-1, :-1]])
    is_mixed_center = np.zeros(refined.shape, bool)
    is_mixed_center[1::2, 1::2] = np.ptp(corners, axis=0) > 0
    is_unknown = ndimage.maximum_filter(is_mixed_center, 3)
    is_unknown[::2, ::2] = False
    if is_unknown.any():
        coordinates = _get_node_coordinates(limits, len(refined), *is_unknown.nonzero())
        refined[is_unknown] = predict(*coordinates)
    return refined


def _draw_zero_contours(ax: Axes, surfaces: Iterable[_Surface], **options: Any) -> list[Line2D]:
    """Draw the zero contours of all `surfaces` as one line, with NaN between its segments."""
    segments = [
        np.vstack([np.asarray(segment), [np.nan, np.nan]])
        for surface in surfaces
        for segment in contour_generator(*surface).lines(0)
    ]
    return ax.plot(*np.concatenate(segments).T, zorder=4, **options) if segments else []


def _draw_margins(ax: Axes, adapter: EstimatorAdapter, plane: Slice, grid: _Grid) -> list[Line2D]:
    class_count = len(adapter.class_names)
    if not adapter.has_margins or class_count > _MAX_CLASSES_WITH_MARGINS:
        return []
    if all(scale.is_categorical for scale in plane.scales):
        return []  # Distances between categories have no meaning.
    if grid.scores is not None:
        heights = [grid.scores - 1, grid.scores + 1]
    elif class_count > 2 and adapter.is_kernel_machine:
        function = partial(plane.evaluate, adapter.compute_min_pairwise_margins)
        margins = _evaluate_grid(function, grid.limits, _choose_grid_size(adapter, plane))
        heights = list(np.moveaxis(margins - 1, -1, 0))
    else:
        return []
    surfaces = [(*_get_grid_axes(grid.limits, len(z)), z) for z in heights]
    options = {"color": style.BLACK, "linestyle": "--", "linewidth": 0.8}
    return _draw_zero_contours(ax, surfaces, gid="margins", label="margins", **options)


def _find_support_vectors(
    adapter: EstimatorAdapter, view: TableView, indices: Array, codes: Array
) -> tuple[Array, str]:
    """Return a mask over `indices` of the rows to circle, and their legend label."""
    if len(indices) and adapter.is_kernel_machine:
        return adapter.find_support_vectors(view, indices)[0], "support vectors"
    if len(indices) and adapter.has_margins and len(adapter.class_names) == 2:
        scores = adapter.predict_scores(view.take_rows(indices).data)
        is_inside = (2 * codes - 1) * scores <= 1 + MARGIN_TOLERANCE
        return is_inside & np.isin(codes, (0, 1)), "on or past the margin"
    return np.zeros(len(indices), bool), ""
