"""The report as a self-contained HTML page without scripts."""

from html import escape
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Any

from widemargin import report
from widemargin.core.writing import AnyPath, check_not_input, write_atomically
from widemargin.report.gallery import pictures_of
from widemargin.report.layout import Block, Field, Table, escape_control_characters
from widemargin.report.lazy_figure import LazyFigure
from widemargin.report.suffixes import check_html_suffix
from widemargin.workbench import Comparison, Evaluation, Filling

# Blocks all requests and scripts, whatever a column name or label contains.
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PAGE_TEMPLATE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<link rel="icon" href="data:,">
</head>
<body class="report">
<h1>{title}</h1>
{tables}
{plots}
</body>
</html>
"""


def _render_table(table: Table) -> str:
    title = f"<h3>{escape(table.title)}</h3>" if table.title else ""
    lines = [f'{title}<div class="wide"><table>']
    for row_index, row in enumerate(table.rows):
        tag = "th" if table.has_header and row_index == 0 else "td"
        cells = ""
        for index, cell in enumerate(row):
            attribute = ' class="left"' if index in table.left_columns else ""
            cells += f"<{tag}{attribute}>{escape(cell)}</{tag}>"
        lines.append(f"<tr>{cells}</tr>")
    return "\n".join([*lines, "</table></div>"])


def _render_field(field: Field) -> str:
    attribute = ' class="warning"' if field.title == "Warning" else ""
    sentences = "".join(f"<dd{attribute}>{escape(sentence)}</dd>" for sentence in field.sentences)
    return f"<dt{attribute}>{escape(field.title)}</dt>{sentences}"


def _render_section(block: Block) -> str:
    lines = []
    for element_type, group in groupby(block, type):
        elements: list[Any] = list(group)
        if element_type is Field:
            lines += ["<dl>", *map(_render_field, elements), "</dl>"]
        elif element_type is Table:
            lines += map(_render_table, elements)
        else:
            lines.append(f"<p>{'<br>'.join(map(escape, elements))}</p>")
    return "\n".join(["<section>", *lines, "</section>"])


def figures_html(result: object) -> str:
    """Return the tables and sentences of the text report as an escaped HTML fragment."""
    css = files(__package__).joinpath("webpage.css").read_text("utf-8")
    sections = map(_render_section, report.build_page(result))
    return "\n".join([f'<div class="report"><style>\n{css}</style>', *sections, "</div>"])


def _render_figure(figure: LazyFigure) -> str:
    title, caption = escape(figure.title), escape(figure.caption)
    try:
        image = f'<img alt="{title}" src="{figure.to_data_url()}">'
    except ValueError as error:  # For example, the ROC curve of a test set with one class.
        image = ""
        caption = escape(escape_control_characters(f"Not drawn: {error}"))
    figcaption = f"<figcaption><h3>{title}</h3>{caption}</figcaption>"
    return f'<figure id="{figure.kind}">{figcaption}{image}</figure>'


def _render_plots(result: object) -> str:
    figures = "\n".join(map(_render_figure, pictures_of(result)))
    if not figures:
        return ""
    title = "Plots"
    if isinstance(result, Comparison):
        name = f"the best model, {result.best}" if result.best else result.lowest_loss
        title = f"Plots of {name}"
    return f'<h2>{escape(title)}</h2>\n<div class="plots">\n{figures}\n</div>'


def _get_input_paths(result: Any) -> list[Path]:
    """Return the data files of `result`, the training file first."""
    if isinstance(result, Comparison):
        result = result.leading_evaluation
    elif isinstance(result, Filling):
        result = result.evaluation
    if isinstance(result, Evaluation):
        return [result.training.data.path, result.tested.path]
    return [result.data.path]


def html_of(result: object) -> str:
    """Return the HTML page for a workbench result, with its tables and plots."""
    title = escape(
        escape_control_characters(f"{type(result).__name__}: {_get_input_paths(result)[0].name}")
    )
    body = {"tables": figures_html(result), "plots": _render_plots(result)}
    return _PAGE_TEMPLATE.format(policy=_CONTENT_SECURITY_POLICY, title=title, **body)


def write_html(result: object, output: AnyPath) -> None:
    """Write the page atomically to `output`, which must end in .html and not be an input file."""
    check_not_input(output, _get_input_paths(result))
    check_html_suffix(output)
    page = html_of(result)
    with write_atomically(output) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
