"""A plot that is drawn and rendered on demand."""

import base64
import io
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from widemargin.plot.style import AutoSizedFigure

type Inches = tuple[float, float] | None

_DPI = 130
_MAX_VECTOR_POINTS = 3000  # More points are rasterized, or an SVG would be large and slow to open.
# Keep SVG text as text, and make the output reproducible.
_SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "widemargin"}
_SVG_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_RC_PARAMS_LOCK = threading.Lock()  # All threads share Matplotlib's rcParams.


@dataclass(frozen=True)
class LazyFigure:
    """`draw(ax=...)` draws the plot on an Axes, or raises ValueError if the data is unsuitable."""

    kind: str
    title: str
    draw: Callable[..., object] = field(repr=False)
    caption: str = ""

    def image(self, form: str = "png", size: Inches = None) -> bytes:
        """Render as "png", "svg", "pdf" or "jpg". `size` defaults to the plot's own size."""
        is_svg = form == "svg"
        settings: Any = _SVG_SETTINGS if is_svg else {"svg.fonttype": "path"}
        stream = io.BytesIO()
        with _RC_PARAMS_LOCK, matplotlib.rc_context(settings), warnings.catch_warnings():
            if is_svg:  # The viewer supplies the glyphs.
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            figure = (Figure if size else AutoSizedFigure)(size, dpi=_DPI, layout="constrained")
            self.draw(ax=figure.add_subplot())
            scatters = [line for line in figure.findobj(Line2D) if line.get_gid() == "rows"]
            if sum(len(line.get_path()) for line in scatters) > _MAX_VECTOR_POINTS:
                for line in scatters:
                    line.set_rasterized(True)
            options: dict[str, Any] = {"metadata": _SVG_METADATA} if is_svg else {}
            figure.savefig(stream, format=form, dpi=_DPI, **options)
        return stream.getvalue()

    def to_data_url(self, size: Inches = None) -> str:
        """Render as an SVG data URL for an `<img>`, whose text uses the browser's fonts."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.image('svg', size)).decode()}"
