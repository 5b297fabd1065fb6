"""The Data tab: open a file, inspect its columns, and choose the target and the inputs."""

from typing import Any

from nicegui import ui

from widemargin.explorer import elements
from widemargin.explorer.column_list import ColumnList
from widemargin.explorer.elements import Box, Button, Card, Hint
from widemargin.explorer.file_chooser import FileChooser, ReadOptionFields
from widemargin.explorer.messages import FIELD_LABELS, TASK_LABELS
from widemargin.explorer.session import Session
from widemargin.explorer.table import UserFile
from widemargin.explorer.widgets import ErrorLabel
from widemargin.io.dataset import FileError
from widemargin.report.layout import truncate_text

_FORMATS = "ARFF, CSV, Excel, Parquet, LIBSVM or IDX."
_MAX_LISTED_CLASSES = 12


def _add_file_controls(session: Session) -> None:
    async def open_file(file: UserFile) -> None:
        await option_fields.set_file(file)
        await read_table({})

    async def read_table(types: dict[str, str]) -> None:
        retry_box.clear()
        try:
            await session.open_table(types)
        except FileError as error:
            # Types are set in the column list, which is not shown until the file has been read.
            if error.column is not None and error.column not in types and not retry_box.is_deleted:
                new_types = types | {error.column: "categorical"}
                with retry_box:
                    label = f"Read {truncate_text(error.column, 20)!r} as categories"
                    Button(label, "category", lambda: chooser.run_task(read_table(new_types)))
            raise

    chooser = FileChooser(session, "a data file", open_file)
    retry_box = Box("stack")
    option_fields = ReadOptionFields(
        session, session.source, lambda: chooser.run_task(read_table({}))
    )


def add_welcome_card(session: Session) -> None:
    with Card().classes("welcome"):
        ui.label("Open a data file").classes("large-text").props("role=heading aria-level=1")
        Hint(f"{_FORMATS} It stays on this computer.")
        _add_file_controls(session)


def _add_target_controls(session: Session) -> None:
    def get_target_and_task() -> tuple[str | None, str | None]:
        choices, target = session.table.choices, session.table.description.target
        task = "classification" if session.table.has_classes else "regression"
        return choices.get("target") or target, choices.get("task") or (task if target else None)

    async def revise_table(**choices: Any) -> None:
        if (select.value, toggle.value) != get_target_and_task():
            with error_label.catch_errors():
                await session.revise_table(**choices)

    def show_target() -> None:
        select.value, toggle.value = get_target_and_task()
        class_counts = session.table.description.classes
        max_count = max(class_counts.values(), default=1)
        listed = list(class_counts.items())[:_MAX_LISTED_CLASSES]
        elements.add_bars((label, count / max_count, f"{count:,}") for label, count in listed)
        if len(class_counts) > len(listed):
            Hint(f"and {len(class_counts) - len(listed):,} more")
        elements.add_notes(session.table.description.notes)

    target, task = get_target_and_task()
    names = list(dict.fromkeys([*session.table.data.table.columns, *filter(None, [target])]))
    select = elements.add_column_select(names, FIELD_LABELS["target"]).set_value(target)
    select.on_value_change(lambda event: revise_table(target=event.value, task=None))
    toggle = ui.toggle(TASK_LABELS, value=task).props("spread")
    toggle.on_value_change(lambda event: revise_table(task=event.value))
    error_label = ErrorLabel(session)
    elements.rebuild_on(session.columns_changed, show_target)


def add_data_tab(session: Session) -> None:
    with Box("sidebar-layout"):
        with Box("stack"):
            with Card("File"):
                _add_file_controls(session)
                Hint(_FORMATS)
            with Card("Target"):
                _add_target_controls(session)
        with Box("stack"):
            ColumnList(session)
