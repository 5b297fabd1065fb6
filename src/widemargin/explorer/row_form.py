"""The Predict tab's form for one row, whose prediction is updated on each keystroke."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from nicegui import ui

from widemargin import workbench
from widemargin.explorer.elements import Box, Card, Hint, add_bars, add_notes
from widemargin.explorer.form import NUMBER_PATTERN
from widemargin.explorer.session import Session
from widemargin.explorer.widgets import ErrorLabel, coalesce_calls
from widemargin.io.dataset import FileError
from widemargin.io.inference.durations import HOURS_FIRST
from widemargin.io.inference.durations import UNITS as DURATION_UNITS
from widemargin.report.layout import escape_control_characters, format_number, truncate_text
from widemargin.workbench import Classes, Model, Predictions
from widemargin.workbench.preprocessing.encoders import Categories, Dates, Encoder, Numbers, Words

_MAX_FIELD_COUNT = 100
_MAX_LISTED_CLASSES = 6


def _get_default_text(encoder: Encoder, index: int, unit: str) -> str:
    """Return the typical value of the column at `index` in `encoder`."""
    if isinstance(encoder, Categories):
        return encoder.values[encoder.mode_index] if encoder.values else ""
    if isinstance(encoder, Words):
        return ""
    if isinstance(encoder, Dates):
        return str(np.datetime64(round(encoder.center), "D"))
    mean = encoder.fill[index] if isinstance(encoder, Numbers) else 0
    if unit in DURATION_UNITS:
        minutes, seconds = divmod(max(round(mean), 0), 60)
        prefix = f"{minutes // 60}:{minutes % 60:02}" if unit == HOURS_FIRST else minutes
        return f"{prefix}:{seconds:02}"
    return format_number(mean, 3).replace(",", "")


def _add_category_menu(field: ui.input, name: str, categories: Sequence[str]) -> None:
    """Add a menu to `field`. A select would replace an unknown category with a listed one."""

    def open_menu() -> None:
        with menu.clear():
            for category in categories:
                ui.menu_item(
                    escape_control_characters(category), partial(field.set_value, category)
                )
        menu.open()

    with field.add_slot("append"), ui.button(icon="arrow_drop_down", on_click=open_menu) as button:
        button.props("flat dense round size=sm").props["aria-label"] = f"Categories of {name}"
        menu = ui.menu().props("no-parent-event")


def _add_field(session: Session, name: str, unit: str, encoder: Encoder, index: int) -> ui.input:
    texts = session.prediction.field_texts  # These persist when the tab or the model changes.
    key = name, type(encoder)
    field = (ui.textarea if isinstance(encoder, Words) else ui.input)(
        label=truncate_text(name, 40) + (f" ({truncate_text(unit, 12)})" if unit else ""),
        value=texts.get(key, _get_default_text(encoder, index, unit)),
        on_change=lambda event: texts.update({key: event.value}),
    ).props("rows=3 autocomplete=off")
    if isinstance(encoder, Categories):
        _add_category_menu(field, truncate_text(name, 40), encoder.values)
    return field


def _to_numeric_cell(name: str, text: str, unit: str) -> float | str:
    """Convert a plain number with a decimal point, and leave other text to the file reader."""
    is_plain = NUMBER_PATTERN.fullmatch(text)
    if is_plain and unit in DURATION_UNITS:
        raise ValueError(f"{name}: {text!r} is not a time such as 18:55 or 2h 50m")
    if unit != "%":
        return float(text) if is_plain else text
    # Without its unit, 0.9 could also mean 90%. Four decimals cannot be a thousands group.
    text = np.format_float_positional(float(text), min_digits=4) if is_plain else text.strip()
    return f"{text}%" if text[-1].isdigit() else text


def predict_row(model: Model, texts: dict[str, str]) -> Predictions:
    types = dict(zip(model.layout.names, model.layout.types, strict=True))
    units = dict(model.layout.units or ())
    row: dict[str, float | str | None] = dict.fromkeys(texts)
    for name, text in texts.items():
        if text.strip():
            is_number = types[name] == "number"
            row[name] = _to_numeric_cell(name, text, units.get(name, "")) if is_number else text
    try:
        has_classes = isinstance(model.target, Classes)
        result = workbench.predict(model, pd.DataFrame([row]), probabilities=has_classes)
    except FileError as error:  # Omit the file name and row number, which mean nothing here.
        message = error.problem.removeprefix("in row 1, ")
        raise ValueError(f"{error.column}: {message}" if error.column else message) from None
    # Of the reader's notes, keep only those that say how an ambiguous value was parsed.
    notes = (note for note in result.notes if "DataFrame" not in note or " has " in note)
    return replace(result, notes=tuple(note.replace(" of DataFrame", "") for note in notes))


def _add_prediction(model: Model, result: Predictions) -> None:
    assert result.table is not None
    labels = model.target.labels if isinstance(model.target, Classes) else ()
    prediction, *probabilities = next(result.table.itertuples(index=False))
    Hint(f"Predicted {truncate_text(model.target.name)}")
    ui.label(truncate_text(prediction, 60) if labels else format_number(prediction, 5)).classes(
        "large-text"
    )
    ranking = sorted(zip(labels, probabilities, strict=True), key=lambda pair: -pair[1])
    add_bars((label, value, f"{value:.1%}") for label, value in ranking[:_MAX_LISTED_CLASSES])
    add_notes(result.notes)


def add_row_form(session: Session, model: Model) -> None:
    async def update_prediction() -> None:
        result = None
        with error_label.catch_errors():
            texts = {name: field.value or "" for name, field in fields.items()}
            result = await session.run_in_thread(predict_row, model, texts)
        if not output.is_deleted:
            with output.clear():
                if result is not None:
                    _add_prediction(model, result)

    with Card("Type a row"):
        if model.layout.kind != "table" or len(model.columns) > _MAX_FIELD_COUNT:
            Hint("This model has too many columns for a form. Predict a file instead.")
            return
        encoders = {n: (e, i) for e in model.features.encoders for i, n in enumerate(e.columns)}
        units = dict(model.layout.units or ())
        with Box("two-columns"):
            with Box("stack"):
                with Box("field-grid"):
                    fields = {
                        name: _add_field(session, name, units.get(name, ""), *encoders[name])
                        for name in model.layout.names
                        if name in encoders
                    }
                Hint("An empty field is a missing value.")
            with Box("stack"):
                error_label = ErrorLabel(session)
                output = Box("stack row-prediction")
    schedule_update = coalesce_calls(update_prediction)
    for field in fields.values():
        field.on_value_change(schedule_update)
    schedule_update()
