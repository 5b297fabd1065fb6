"""Text, JSON and HTML reports of workbench results."""

import json
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from widemargin.report.layout import Page, render_text
from widemargin.report.plot_kinds import PLOT_KINDS as PLOT_KINDS
from widemargin.report.suffixes import check_html_suffix as check_html_suffix

if TYPE_CHECKING:
    from widemargin.report.gallery import pictures_of as pictures_of
    from widemargin.report.plot_file import write_plot as write_plot
    from widemargin.report.webpage import figures_html as figures_html
    from widemargin.report.webpage import html_of as html_of
    from widemargin.report.webpage import write_html as write_html

# The command imports this package even for --help, so everything that needs Matplotlib or the
# workbench is imported on first use.
_LAZY_EXPORT_MODULES = {
    "figures_html": "webpage",
    "html_of": "webpage",
    "pictures_of": "gallery",
    "write_html": "webpage",
    "write_plot": "plot_file",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)


def build_page(result: object) -> Page:
    """Return the report of a workbench result as blocks of tables and sentences."""
    from widemargin import workbench
    from widemargin.report import summaries, text

    builders: dict[type, Callable[..., Page]] = {
        workbench.Clusters: summaries.build_clusters_page,
        workbench.Comparison: text.build_comparison_page,
        workbench.Description: summaries.build_description_page,
        workbench.Evaluation: text.build_evaluation_page,
        workbench.Filling: text.build_filling_page,
        workbench.Outliers: summaries.build_outliers_page,
        workbench.Training: text.build_training_page,
    }
    return builders[type(result)](result)


def text_of(result: object) -> str:
    """Return the report that the command prints for a workbench result."""
    return render_text(build_page(result))


def json_of(result: object) -> str:
    """Return the report as strict JSON, with null for each undefined value."""
    from widemargin.report.records import to_json_value

    return json.dumps(to_json_value(result), indent=2, allow_nan=False)
