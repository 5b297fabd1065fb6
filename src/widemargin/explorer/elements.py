"""Stateless page elements. User text reaches the browser only as text or as property values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from nicegui import ui

from widemargin.explorer.messages import translate_note
from widemargin.explorer.session import Signal
from widemargin.report.layout import escape_control_characters, truncate_text
from widemargin.report.summaries import format_cell

# The second click of a double-click would act on whatever the first one put under the pointer.
SINGLE_CLICK_HANDLER = "event => event.detail > 1 || emit()"
MAX_PREVIEW_ROWS = 100
MAX_PREVIEW_COLUMNS = 50
_MAX_OPTIONS_WITHOUT_SEARCH = 20

for _field_type in ui.input, ui.textarea, ui.select:
    _field_type.default_props("outlined dense")
for _control_type in ui.checkbox, ui.radio, ui.slider, ui.expansion, ui.list:
    _control_type.default_props("dense")
# Quasar defers focus changes until a menu's transition ends, and then takes the focus from
# whichever field the user has started to type in.
for _menu_type in ui.select, ui.menu:
    _menu_type.default_props("transition-duration=0")
ui.toggle.default_props("no-caps unelevated dense")
ui.button.default_props("no-caps")
ui.tabs.default_props("no-caps")


class Box(ui.element):
    def __init__(self, classes: str = "") -> None:
        super().__init__()
        self.classes(classes)


class Card(ui.element, default_classes="card"):
    def __init__(self, title: str = "") -> None:
        super().__init__("section")
        if title:
            with self:
                Heading(title)


class Heading(ui.label, default_classes="title", default_props="role=heading aria-level=2"):
    """The title of a card."""


class Hint(ui.label, default_classes="hint"):
    """Secondary text."""


class Button(ui.button):
    def __init__(self, text: str, icon: str, action: Callable, *, is_primary: bool = False) -> None:
        super().__init__(text, icon=icon)
        self.props("unelevated" if is_primary else "outline")
        self.on("click", lambda: action(), js_handler=SINGLE_CLICK_HANDLER)


def rebuild_on(signal: Signal, build: Callable, *args: Any, classes: str = "stack") -> None:
    """Add a container that `build(*args)` fills now and each time that `signal` is emitted."""

    def rebuild() -> None:
        with container.clear():
            build(*args)

    container = Box(classes)
    signal.connect(container, rebuild)
    rebuild()


def create_options(names: Iterable[str], empty_label: str = "automatic") -> dict[str, str]:
    """Return a select's options: the empty value, and then `names`."""
    return {"": empty_label} | {name: name for name in names}


def add_column_select(options: list[str] | dict[str, str], label: str) -> ui.select:
    return ui.select(options, label=label, with_input=len(options) > _MAX_OPTIONS_WITHOUT_SEARCH)


def add_tabs(names: Iterable[str], value: str) -> ui.tabs:
    with ui.tabs().props("dense align=left") as tabs:
        for name in names:
            ui.tab(name)
    return tabs.set_value(value)


def add_placeholder(icon: str, text: str) -> None:
    with Card().classes("placeholder"):
        ui.icon(icon, size="56px")
        ui.label(text)


def add_notes(notes: Iterable[str]) -> None:
    for note in notes:
        Hint(escape_control_characters(translate_note(note)))


def add_metrics(metrics: Mapping[str, str]) -> None:
    with Box("metrics"):
        for name, value in metrics.items():
            with Box("metric"):
                Hint(name)
                ui.label(value).classes("large-text")


def add_bars(rows: Iterable[tuple[str, float, str]]) -> None:
    """Add a bar chart. Each row has a label, a length from 0 to 1, and a formatted value."""
    with Box("bars"):
        for label, length, value in rows:
            ui.label(truncate_text(label, 24))
            ui.linear_progress(float(length), show_value=False, size="8px").props("rounded")
            ui.label(value)


def create_row(index: int, cells: Sequence[str]) -> dict[str, Any]:
    """Return a table row. Fields are keyed by position, because a column can have any name."""
    return {"id": index} | {f"c{position}": cell for position, cell in enumerate(cells)}


def add_table(headers: Sequence[str], rows: Iterable[Sequence[str]], **options: Any) -> ui.table:
    columns = [
        {"name": f"c{position}", "field": f"c{position}", "label": header, "align": "left"}
        for position, header in enumerate(headers)
    ]
    table = ui.table(columns=columns, rows=[create_row(*row) for row in enumerate(rows)], **options)
    return table.props("flat dense bordered hide-selected-banner")


def add_preview(frame: pd.DataFrame) -> None:
    """Add a table of the first rows and columns of `frame`."""
    preview = frame.iloc[:MAX_PREVIEW_ROWS, :MAX_PREVIEW_COLUMNS]
    rows = [[format_cell(cell) for cell in row] for row in preview.itertuples(index=False)]
    add_table([truncate_text(name, 36) for name in preview.columns], rows, pagination=10)
    sizes = zip(preview.shape, frame.shape, ("rows", "columns"), strict=True)
    if limits := [f"{count} {noun}" for count, total, noun in sizes if count < total]:
        Hint(f"Only the first {' and '.join(limits)} are shown here.")
