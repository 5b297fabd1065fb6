"""Plots for image data: a model's weights, and the images that it misclassifies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from widemargin.core.arrays import Array
from widemargin.plot import style
from widemargin.plot.model_adapter import adapt_model
from widemargin.plot.predictions import Predictions, to_predictions
from widemargin.plot.table_view import TableView, to_dense
from widemargin.plot.targets import split_target
from widemargin.workbench.commands.evaluate import Evaluation

_MAX_TILE_COUNT = 60


def weight_images(
    model: Any, *, shape: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each class's weights as an image, in red where positive and blue where negative.

    `model` is a linear model, a network (whose first layer is drawn), or an array with one row
    per class. `shape` is the images' height and width, if they are not square.
    """
    if hasattr(model, "predict"):
        adapter = adapt_model(model)
        weights = adapter.get_pixel_weights()
        shape = shape or adapter.image_shape
        names = [""]
        if adapter.has_hidden_layer:
            names = [f"unit {index}" for index in range(len(weights))]
        elif adapter.classes is not None:
            names = style.format_unique_labels(adapter.class_names, 14)
            names = [f"{names[1]} against {names[0]}"] if len(names) == 2 else names
    else:
        weights = np.atleast_2d(np.asarray(model, float))
        weights = weights.reshape(len(weights), -1)
        names = [str(index) for index in range(len(weights))]
    tiles = _reshape_images(weights[:_MAX_TILE_COUNT], shape)
    if tiles.ndim == 4:
        tiles = tiles.mean(axis=3)
    # Clip the color scale, since pixels that are almost always zero can have huge weights.
    limit = np.quantile(np.abs(tiles), 0.995) or np.abs(tiles).max() or 1
    ax = style.ensure_axes(ax, _compute_figure_size(len(tiles)))
    image = _draw_tiles(ax, tiles, names[: len(tiles)], cmap="RdBu_r", vmin=-limit, vmax=limit)
    style.add_colorbar(ax, image, "weight", extend="both")
    if len(tiles) < len(weights):
        style.set_title(ax, f"The first {len(tiles)} of {len(weights):,}")
    return ax


def misclassified(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    shape: Sequence[int] | None = None,
    top: int = 24,
    ax: Axes | None = None,
) -> Axes:
    """Plot the first `top` misclassified images of X, each captioned "actual → predicted".

    `model` may be Predictions for the rows of X, or an Evaluation, which needs no X.
    """
    if top < 1:
        raise ValueError(f"top must be at least 1, but it is {top}.")
    if isinstance(model, Evaluation):
        tested_view, _ = adapt_model(model.model).split_view(model.tested, None)
        X = tested_view.take_rows(model.held_out.rows).data
    elif isinstance(model, Predictions):
        X = split_target(X, y)[0]
    else:
        adapter = adapt_model(model)
        adapter.require_classes("misclassified", "predicted_against_actual")
        X, y = adapter.split_data(X, y)
    actual, predicted, classes = to_predictions(model, X, y, with_scores=False).coded()
    shape = shape or getattr(X, "image_shape", None)
    if getattr(X, "ndim", 0) > 2:
        shape = X.shape[1:]
        X = np.reshape(X, (len(X), -1))
    view = TableView.from_data(X)
    if len(view) != len(actual):
        raise ValueError(f"There are {len(view):,} images, but {len(actual):,} predictions.")
    errors = np.flatnonzero((actual != predicted) & (actual >= 0) & (predicted >= 0))
    shown = errors[: min(top, _MAX_TILE_COUNT)]
    view = view.take_rows(shown)
    pixels = to_dense(view.matrix) if view.matrix.shape[1] else view.table.to_numpy(float)
    tiles = _reshape_images(pixels, shape)

    ax = style.ensure_axes(ax, _compute_figure_size(max(len(tiles), 1)))
    ax.set_axis_off()
    title = f"{len(errors):,} of {(actual >= 0).sum():,} misclassified"
    if len(shown):
        names = style.format_unique_labels(classes, 12)
        captions = [f"{names[actual[row]]} → {names[predicted[row]]}" for row in shown]
        tiles -= np.nanmin(tiles)
        _draw_tiles(ax, tiles / (np.nanmax(tiles) or 1), captions, cmap="gray_r", vmin=0, vmax=1)
        title += f"; the first {len(shown)}" if len(shown) < len(errors) else ""
        title += " (actual → predicted)"
    style.set_title(ax, title)
    return ax


def _reshape_images(rows: Array, shape: Sequence[int] | None) -> Array:
    pixel_count = rows.shape[1]
    shape = tuple(shape or (math.isqrt(pixel_count),) * 2)
    if math.prod(shape) != pixel_count or len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
        raise ValueError(
            f"Rows of {pixel_count:,} values are not images of the shape {shape}. "
            "Give shape=(height, width), or (height, width, 3) for color."
        )
    return rows.astype(float).reshape(len(rows), *(shape if shape[2:] == (3,) else shape[:2]))


def _compute_grid_shape(tile_count: int) -> tuple[int, int]:
    """Return the rows and columns of a grid that is about twice as wide as tall."""
    column_count = math.ceil(tile_count / max(round(math.sqrt(tile_count / 2)), 1))
    return math.ceil(tile_count / column_count), column_count


def _compute_figure_size(tile_count: int) -> tuple[float, float]:
    row_count, column_count = _compute_grid_shape(tile_count)
    tile_inches = min(7.5 / column_count, 3.5)
    return tile_inches * column_count + 1, 1.3 * tile_inches * row_count + 0.5


def _draw_tiles(ax: Axes, tiles: Array, captions: Sequence[str], **options: Any) -> AxesImage:
    """Draw a grid of captioned images, each one data unit wide, and return the last image."""
    row_count, column_count = _compute_grid_shape(len(tiles))
    tile_height = tiles.shape[1] / tiles.shape[2]
    x_pitch, y_pitch = 1.08, tile_height + 0.3
    width, height = column_count * x_pitch, row_count * y_pitch
    tile_points = min(np.divide(style.get_size_in_points(ax), (width, height)))
    if 1.8 * tile_points < 7 * max(1, *map(len, captions)):  # Two lines allow a larger font.
        captions = [caption.replace(" → ", "\n→ ") for caption in captions]
    max_length = max(len(line) for caption in captions for line in caption.split("\n")) or 1
    line_count = captions[0].count("\n") + 1
    font_size = min(10, 1.8 * tile_points / max_length, 0.286 * tile_points / line_count)
    for index, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        left, top = index % column_count * x_pitch, index // column_count * y_pitch
        extent = (left, left + 1, top + tile_height, top)
        image = ax.imshow(tile, extent=extent, origin="upper", interpolation="nearest", **options)
        text_options = style.get_text_options(caption)
        ax.text(
            left + 0.5,
            top - 0.02,
            caption,
            ha="center",
            va="bottom",
            size=font_size,
            **text_options,
        )
    ax.set(xlim=(-0.04, width - 0.04), ylim=(height - 0.3, -0.3))
    ax.set_axis_off()
    return image
