"""Export of one plot of a saved model as an image file."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from widemargin.core.writing import AnyPath, write_atomically
from widemargin.io.dataset import Dataset, FileError
from widemargin.io.reading import from_frame
from widemargin.report.gallery import COLUMN_KINDS, SLICE_KINDS, Gallery
from widemargin.report.lazy_figure import LazyFigure
from widemargin.report.suffixes import get_image_format
from widemargin.workbench import Model
from widemargin.workbench.commands.predict import prepare_model
from widemargin.workbench.datasets.files import protect_inputs
from widemargin.workbench.datasets.loading import Source, load_dataset, resolve_column_name
from widemargin.workbench.model import format_unseen_notes
from widemargin.workbench.preprocessing.encoders import Categories
from widemargin.workbench.preprocessing.value_matching import format_value, match_values
from widemargin.workbench.settings import to_column_names


def write_plot(
    model: Model,
    data: Source,
    output: AnyPath,
    *,
    kind: str | None = None,
    columns: Sequence[str | int] = (),
    at: Sequence[str] = (),
    labels: AnyPath | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
) -> tuple[str, ...]:
    """Write one plot atomically, never over an input file, and return notes on the data.

    Parameters
    ----------
    model : Model
        From `train` or `widemargin.load`.
    data : path, Dataset or DataFrame
        The rows to draw. The target may be absent.
    output : path
        Its suffix gives the format: .png, .svg, .pdf or .jpg.
    kind : str, optional
        One of `PLOT_KINDS`. By default, the first that applies to the model.
    columns : sequence of str or int
        The axes of a slice, or the columns of the histograms or the scatter matrix.
    at : sequence of str
        The values, such as "floor=2", at which a slice fixes other columns.
    labels : path, optional
        An IDX file's labels file, if it is not found beside it.
    sheet, separator, encoding : str, optional
        As in `Settings`.
    device : {'cpu', 'cuda', 'auto'}, optional
        The device on which the model predicts.
    """
    model = prepare_model(model, device)
    image_format = get_image_format(output)
    options = model.get_read_options(is_scored=True)
    options |= {"sheet": sheet, "separator": separator, "encoding": encoding}
    rows = load_dataset(data, model.layout, labels, **options)
    protect_inputs(output, filter(None, (rows.path, labels)))
    notes = (*rows.notes, *format_unseen_notes(model.count_unseen(model.parse(rows))))

    names = [
        _resolve_input_column(model, rows, name)
        for text in to_column_names(columns)
        for name in ([text] if text in rows.names else text.split(","))
    ]
    fixed_values = dict(_parse_fixed_value(model, rows, text) for text in to_column_names(at))
    gallery = Gallery(model, rows, columns=names or None, at=fixed_values or None)
    image = _select_plot(gallery, kind).image(image_format)
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(image)
    return notes


def _resolve_input_column(model: Model, data: Dataset, text: str) -> str:
    name = resolve_column_name(data, text)
    if name == model.target.name or (name in data.table and name not in model.columns):
        raise ValueError(f"{name!r} is not one of the model's inputs; choose another column")
    return name


def _parse_fixed_value(model: Model, data: Dataset, text: str) -> tuple[str, object]:
    """Parse NAME=VALUE, where both may contain "=". VALUE has the format of the file's cells."""
    offsets = [offset for offset, character in enumerate(text) if character == "="]
    if not offsets:
        raise ValueError(f"--at takes a column and its value, as in floor=2, not {text!r}")
    offset = next((offset for offset in offsets if text[:offset] in data.names), offsets[0])
    name = _resolve_input_column(model, data, text[:offset])
    column_type = dict(zip(model.layout.names, model.layout.types, strict=True)).get(name, "number")
    layout = replace(model.layout, kind="table", names=(name,), types=(column_type,), width=0)
    try:
        parsed = from_frame(pd.DataFrame({name: [text[offset + 1 :].strip()]}), like=layout)
    except FileError as error:
        raise ValueError(f"--at {text}: {error.problem}") from None
    value = parsed.table[name].iloc[0]
    if any(isinstance(e, Categories) and name in e.columns for e in model.features.encoders):
        categories = data.table[name].dropna().unique()
        index = match_values(
            [format_value(value)], [format_value(category) for category in categories]
        )[0]
        value = categories[index] if index >= 0 else value
    return name, value


def _select_plot(gallery: Gallery, kind: str | None) -> LazyFigure:
    available = {entry.kind: entry for entry in gallery.list_available()}
    if kind is None:
        defaults = [] if gallery.columns or gallery.at else gallery.list_defaults()
        kind = defaults[0].kind if defaults else next(iter(available), "")
    selected = available.get(kind.strip().lower().replace("_", "-").replace(" ", "-"))
    if selected is None:
        message = f"there is no plot {kind!r}" if kind else "there is no plot"
        message += " for this model and this file"
        if not gallery.has_target:
            message += f", which has no values of {gallery.model.target.name!r}"
        if available:
            message += f"; --kind may be {', '.join(available)}"
        raise ValueError(message)
    if gallery.columns and selected.kind not in COLUMN_KINDS:
        raise ValueError(f"--columns does not apply to the plot {selected.kind!r}; remove it")
    if gallery.at and selected.kind not in SLICE_KINDS:
        raise ValueError(f"--at does not apply to the plot {selected.kind!r}; remove it")
    if selected.kind == "tube" and len(gallery.columns or ()) > 1:
        raise ValueError("a regression is drawn along one column; give just one with --columns")
    return selected
