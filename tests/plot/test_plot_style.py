"""Properties of all plots: literal text, thread safety, legends, fonts and colors."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import font_manager, mathtext, pyplot
from matplotlib.colors import to_rgba_array
from matplotlib.text import Text
from plot_helpers import (
    create_axes,
    get_legend_labels,
)
from scipy.spatial.distance import pdist

from widemargin import SVC, SVR, LogisticRegression, plot
from widemargin.plot import fonts, palette, style

NAMES = [r"$\bad{$", "_under", "a $ b $", "<b>"]
TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)), columns=NAMES)
LABELS = pd.Series(np.where(TABLE.sum(axis=1) + np.arange(60) % 3 > 1, *NAMES[:2]), name=NAMES[2])
TARGETS = TABLE.sum(axis=1).rename(NAMES[0])
SEARCH = {"params": [{"C": c, "gamma": g} for c in (1, 10) for g in NAMES[:2]]}
SEARCH["mean_test_score"] = [0.1, 0.2, 0.3, 0.4]


def fit_classifier():
    return LogisticRegression(C=0.1).fit(TABLE, LABELS)


PLOT_ARGUMENTS = {
    "decision_regions": lambda: (SVC().fit(TABLE, LABELS), TABLE, LABELS),
    "decision_boundary": lambda: (fit_classifier(), TABLE),
    "tube": lambda: (SVR().fit(TABLE, TARGETS), TABLE, TARGETS),
    "prediction_curve": lambda: (SVR().fit(TABLE, TARGETS), TABLE),
    "confusion_matrix": lambda: (fit_classifier(), TABLE, LABELS),
    "roc_curve": lambda: (fit_classifier(), TABLE, LABELS),
    "precision_recall_curve": lambda: (fit_classifier(), TABLE, LABELS),
    "calibration_curve": lambda: (fit_classifier(), TABLE, LABELS),
    "predicted_against_actual": lambda: (plot.Predictions(TARGETS, TARGETS / 2),),
    "search_map": lambda: (SEARCH,),
    "cost_curve": lambda: ([3, 2, 1],),
    "convergence_curve": lambda: ([300, 2, 1.001, 1],),
    "largest_effects": lambda: (fit_classifier(),),
    "weight_images": lambda: (fit_classifier(),),
    "misclassified": lambda: (fit_classifier(), TABLE[:20], LABELS[:20]),
    "histograms": lambda: (TABLE.iloc[:, :2], LABELS),
    "scatter_matrix": lambda: (TABLE.iloc[:, :2], LABELS),
}


@pytest.mark.parametrize("name", sorted(set(plot.__all__) - {"Predictions"}))
def test_text_is_literal_and_global_state_is_unchanged(name, monkeypatch):
    monkeypatch.setattr(mathtext.MathTextParser, "parse", None)
    monkeypatch.setattr(pyplot, "figure", None)
    original_rc_params, ax = dict(dict.items(matplotlib.rcParams)), create_axes()
    options = {"label": NAMES[0]} if name in ("cost_curve", "convergence_curve") else {}
    assert getattr(plot, name)(*PLOT_ARGUMENTS[name](), ax=ax, **options) is ax
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=30)
    texts = " ".join(text.get_text() for text in ax.figure.findobj(Text))
    assert NAMES[0] in texts or NAMES[1] in texts
    assert dict(dict.items(matplotlib.rcParams)) == original_rc_params
    assert ax.figure.axes == [ax]


def test_legend_keeps_a_leading_underscore():
    ax = plot.decision_regions(fit_classifier(), TABLE, LABELS, ax=create_axes())
    assert get_legend_labels(ax)[:2] == NAMES[:2]


def test_default_axes_belongs_to_a_pyplot_figure():
    ax = plot.cost_curve([2, 1])
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


def test_threads_render_identical_images():
    arguments = PLOT_ARGUMENTS["decision_regions"]()

    def render_pixels(_):
        ax, stream = create_axes(dpi=40), io.BytesIO()
        plot.decision_regions(*arguments, ax=ax).figure.savefig(stream, format="raw")
        return stream.getvalue()

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(render_pixels, range(3))) == {render_pixels(0)}


@pytest.mark.parametrize("layout", [None, "constrained", "tight, afterwards"])
def test_long_legend_fits_beside_the_axes(layout):
    labels = [f"a class with a name that never seems to end, {k % 26}" for k in range(60)]
    ax = create_axes(layout=layout if layout == "constrained" else None)
    plot.histograms(TABLE.iloc[:, :1], labels, ax=ax)
    if layout == "tight, afterwards":
        ax.figure.tight_layout()
    ax.figure.draw_without_rendering()
    box, figure_box = ax.get_legend().get_window_extent(), ax.figure.bbox
    assert len(set(get_legend_labels(ax))) == 26
    assert 0.3 * figure_box.width < ax.bbox.width < ax.bbox.x1 <= box.x0
    assert box.x1 <= figure_box.x1 and box.y0 >= 0


@pytest.fixture
def bundled_fonts(monkeypatch):
    """Use only Matplotlib's fonts. None has Devanagari, and STIX has the circled letters."""
    bundled = [f for f in font_manager.fontManager.ttflist if matplotlib.get_data_path() in f.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled)
    monkeypatch.setattr(fonts, "FontManager", lambda: font_manager.fontManager)
    for name in "_list_fallback_fonts", "_find_fallback_family":
        monkeypatch.setattr(fonts, name, cache(getattr(fonts, name).__wrapped__))


@pytest.mark.filterwarnings("error")
def test_fallback_font_renders_missing_glyphs(bundled_fonts):
    ax = plot.cost_curve([2, 1], label="Ⓐ", ax=create_axes())
    ax.figure.draw_without_rendering()  # Matplotlib warns of each missing glyph.
    assert get_legend_labels(ax) == ["Ⓐ"]


def test_characters_without_a_font_are_escaped(bundled_fonts):
    with pytest.warns(UserWarning, match="no installed font"):
        ax = plot.confusion_matrix(plot.Predictions(["क", "ख"], ["क", "ख"]), ax=create_axes())
    assert [text.get_text() for text in ax.get_xticklabels()] == [r"\u0915", r"\u0916"]


@pytest.mark.filterwarnings("ignore:Some names are drawn as escape sequences")
@settings(max_examples=50)
@given(st.lists(st.text(max_size=40), unique=True, max_size=8))
def test_truncated_labels_are_unique_and_printable(values):
    names = style.format_unique_labels([f"{'x' * 10}{value}{'x' * 10}" for value in values])
    assert len(set(names)) == len(values)
    assert all(
        name.translate({0x200C: "", 0x200D: ""}).isprintable() and len(name) <= 28 for name in names
    )


def test_class_colors_are_distinct():
    colors = to_rgba_array([palette.get_color(k) for k in range(64)])
    assert pdist(colors).min() > 0.1
