"""Scatter plots of rows."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from widemargin.core.arrays import Array
from widemargin.plot import palette, style


def get_marker_size(point_count: int) -> float:
    return float(np.clip(70 / np.sqrt(max(point_count, 1)), 3.2, 6))


def get_class_label(code: int, class_names: list[str]) -> str:
    """Return the legend label for a class index. The code -1 means an unlabeled row."""
    if code >= 0:
        return class_names[code]
    return "no label" if class_names else "rows"


def draw_points(
    ax: Axes, x: Array, y: Array, codes: Array, class_names: list[str], size: float | None = None
) -> list[Line2D]:
    """Draw each class in its own style, the rarest on top, and return the legend handles."""
    size = size or get_marker_size(len(x))
    handles = []
    for code, count in zip(*np.unique(codes, return_counts=True), strict=True):
        options: style.Options = {
            "label": get_class_label(code, class_names),
            "color": palette.get_color(code) if code >= 0 else style.GRAY,
            "marker": style.get_marker(max(code, 0)),
            "linestyle": "",
            "markeredgecolor": "white",
        }
        handles.append(Line2D([], [], markersize=7, markeredgewidth=0.4, **options))
        options |= {"markersize": size, "mew": size / 15, "zorder": 3 - count / (len(x) + 1)}
        ax.plot(x[codes == code], y[codes == code], gid="rows", **options)
    return handles


def circle_points(ax: Axes, x: Array, y: Array, total_count: int, label: str) -> list[Line2D]:
    """Circle some of the `total_count` drawn points, and return the legend handles."""
    options: style.Options = {"marker": "o", "fillstyle": "none", "color": style.BLACK, "ls": ""}
    handle = Line2D([], [], label=label, markersize=9, **options)
    # Many opaque circles would hide the points and the boundary.
    options |= {"mew": 0.9} if len(x) < 150 else {"mew": 0.5, "alpha": 0.5}
    size = 1.8 * get_marker_size(total_count)
    ax.plot(x, y, gid="support", label=label, markersize=size, zorder=3, **options)
    return [handle] if len(x) else []


def format_legend_title(target: pd.Series | None, note: str = "") -> str:
    """Join `note` and the target's name, without which labels such as 0 and 1 mean nothing."""
    name = "" if target is None or target.name is None else style.format_label(target.name, 24)
    return "\n".join(filter(None, (note, name)))


def format_sample_note(sample_size: int, row_count: int) -> str:
    return f"{sample_size:,} of {row_count:,} rows" if sample_size < row_count else ""
