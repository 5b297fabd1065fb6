"""The markers, labels, legends and color bars that all plots share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox
from rich.cells import cell_len

from widemargin.plot.fonts import escape_missing_glyphs, get_font_families
from widemargin.plot.palette import get_color

type Options = dict[str, Any]  # Keyword arguments for Matplotlib.

BLACK = "#1A1A1A"
GRAY = "#8C8C8C"
_MARKERS = ("o", "^", "s", "D", "v", "P", "X", "<", ">")
_LINE_STYLES = ("-", "--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)))
_ZERO_WIDTH_JOINERS = "\u200c\u200d"  # Unprintable, but part of Persian and Indic spelling.
_MAX_INNER_LEGEND_ENTRIES = 8
_MAX_LEGEND_ENTRIES = 40
_LONG_LEGEND_LINE_POINTS = 9.8


def get_marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def get_line_style(index: int, *, has_marker: bool = False) -> Options:
    linestyle = _LINE_STYLES[index % len(_LINE_STYLES)]
    marker = get_marker(index) if has_marker else ""
    return {"color": get_color(index), "linestyle": linestyle, "marker": marker}


def get_text_options(*texts: str) -> Options:
    """Return the properties that render user text verbatim, without mathtext or TeX."""
    return {"parse_math": False, "usetex": False, "fontfamily": get_font_families("".join(texts))}


class AutoSizedFigure(Figure):
    """A figure that holds one plot and takes that plot's default size."""


def ensure_axes(ax: Axes | None, size: tuple[float, float] = (7.2, 4.8)) -> Axes:
    """Return `ax`, or if it is None the Axes of a new pyplot figure of `size` inches."""
    if ax is None:
        from matplotlib import pyplot  # The only use of pyplot's global state.

        return pyplot.figure(figsize=size, layout="constrained").add_subplot()
    if isinstance(ax.figure, AutoSizedFigure):
        ax.figure.set_size_inches(size)
    return ax


def get_size_in_points(ax: Axes) -> tuple[float, float]:
    return ax.bbox.width * 72 / ax.figure.dpi, ax.bbox.height * 72 / ax.figure.dpi


def format_number(value: float) -> str:
    """Format with four significant digits, or with all integer digits from 1e3 to 1e12."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def format_label(value: Any, max_length: int = 40) -> str:
    """Format on one line. Truncate in the middle, since long names often differ at the end."""
    if isinstance(value, float | np.floating) and value.is_integer() and np.abs(value) < 1e15:
        value = int(value)
    text = escape_missing_glyphs(" ".join(str(value).split()))
    if len(text) > max_length:
        tail_length = max_length // 3
        text = f"{text[: max_length - tail_length - 1]}…{text[-tail_length:]}"
    return "".join(c if c.isprintable() or c in _ZERO_WIDTH_JOINERS else "\ufffd" for c in text)


def format_unique_labels(values: Iterable[Any], max_length: int = 24) -> list[str]:
    """Format each value, and number the labels that collide after truncation."""
    labels = [format_label(value, max_length) for value in values]
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label} ({k + 1})" for k, label in enumerate(labels)]


def set_category_ticks(
    axis: Axis, labels: Sequence[str], length_points: float, font_size: float = 9
) -> None:
    """Put `labels` at 0, 1, ..., and shrink, rotate or skip them to fit in `length_points`."""
    spacing = length_points / max(len(labels), 1)
    font_size = max(min(font_size, 0.9 * spacing), 5)
    options: Options = {"fontsize": font_size, **get_text_options(*labels)}
    if isinstance(axis, XAxis) and 0.65 * font_size * max(map(cell_len, labels)) > spacing:
        angle = 40 if spacing > 2 * font_size else 90
        options |= {"rotation": angle, "rotation_mode": "anchor", "ha": "right"}
        options["va"] = "top" if angle < 90 else "center"
    step = int(np.ceil(0.8 * font_size / spacing))
    axis.set_ticks(range(0, len(labels), step), labels[::step], **options)


def extend_legend(
    ax: Axes, entries: Sequence[Artist], title: str = "", loc: str | None = None
) -> None:
    """Append `entries` to the legend. It lies beside the Axes if it is long or `loc` is None."""
    handles: list[Any] = list(entries)
    labels = [str(entry.get_label()) for entry in entries]
    previous = ax.get_legend()
    if previous is not None:
        handles = [*previous.legend_handles, *handles]
        labels = [*(text.get_text() for text in previous.get_texts()), *labels]
        title = title or previous.get_title().get_text()
    if not handles:
        return
    if len(handles) > _MAX_LEGEND_ENTRIES:
        omitted = slice(_MAX_LEGEND_ENTRIES - 4, -3)  # The last entries are lines, not classes.
        labels[omitted] = [f"and {len(labels[omitted])} more"]
        handles[omitted] = [Line2D([], [], linestyle="")]

    is_long = len(handles) > _MAX_INNER_LEGEND_ENTRIES
    is_too_tall = (len(handles) + 1) * _LONG_LEGEND_LINE_POINTS > get_size_in_points(ax)[1]
    is_outside = is_long or loc is None
    placement: Options = {"loc": loc, "framealpha": 0.85}
    if is_outside:
        placement = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # Matplotlib may drop a label that starts with an underscore, so the labels are set afterwards.
    legend = ax.legend(
        handles,
        ["-"] * len(handles),
        ncols=2 if is_long and is_too_tall else 1,
        fontsize=7.5 if is_long else 9,
        title=title or None,
        title_fontsize=8,
        alignment="left",
        labelspacing=0.3 if is_long else 0.5,
        columnspacing=0.8,
        handletextpad=0.5,
        **placement,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **get_text_options(label))
    legend.get_title().set(**get_text_options(title))
    if is_outside:
        _reserve_right_margin(ax, legend.get_window_extent().width / ax.figure.dpi)


@dataclass(frozen=True)
class _RightMarginLocator:
    """An axes locator that keeps `inches` free on the right, even if the Axes is moved later."""

    ax: Axes
    inches: float

    def __call__(self, ax: Any, renderer: object) -> Bbox:
        position = ax.get_position(original=True)
        fraction = self.inches * ax.figure.dpi / ax.figure.bbox.width / position.width
        return position.shrunk(max(1 - fraction, 0.4), 1)

    def get_subplotspec(self) -> SubplotSpec | None:  # Required by tight_layout.
        return self.ax.get_subplotspec()


def _reserve_right_margin(ax: Axes, inches: float) -> None:
    """Shrink `ax` for a legend or color bar, unless another locator or a layout engine owns it."""
    can_set_locator = isinstance(ax.get_axes_locator(), _RightMarginLocator | None)
    if can_set_locator and ax.figure.figure.get_layout_engine() is None:
        locator = _RightMarginLocator(ax, inches)
        ax.set_axes_locator(locator)
        ax.apply_aspect(locator(ax, None))


def set_title(ax: Axes, text: str, pad: float | None = None) -> None:
    ax.set_title(text, fontsize=9.5, pad=pad, **get_text_options(text))


def add_colorbar(ax: Axes, mappable: ScalarMappable, label: str, **options: Any) -> None:
    """Add a color bar as an inset of `ax`, so that `ax.clear()` removes it."""
    _reserve_right_margin(ax, 0.6)
    colorbar = ax.figure.colorbar(mappable, cax=ax.inset_axes((1.03, 0, 0.035, 1)), **options)
    colorbar.set_label(label, fontsize=9, **get_text_options(label))
    colorbar.ax.tick_params(labelsize=8)
