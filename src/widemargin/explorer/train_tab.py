"""The Train tab: choose a model and a test mode, and start or stop a run."""

from functools import partial
from typing import Any

from nicegui import events, ui

from widemargin.explorer import elements
from widemargin.explorer.elements import Box, Button, Card, Hint, create_options, rebuild_on
from widemargin.explorer.file_chooser import FileChooser, set_sheet_options
from widemargin.explorer.form import KERNELS, get_model_names, get_parameter_names
from widemargin.explorer.messages import FIELD_LABELS, MODEL_LABELS
from widemargin.explorer.results import add_result_list, add_results
from widemargin.explorer.session import Session
from widemargin.explorer.table import Table, UserFile
from widemargin.explorer.widgets import ErrorLabel, coalesce_calls
from widemargin.io.dataset import format_names
from widemargin.report.layout import truncate_text
from widemargin.workbench import Settings
from widemargin.workbench.datasets.loading import load_dataset

_MODEL_HINTS = {
    "auto": "Tries the exact models, and tunes the best.",
    "svm": "A support vector machine with a kernel, like Weka's SMO and SMOreg.",
    "linear-svm": "Suits text, and very many rows.",
    "logistic": "Like Weka's Logistic; softmax beyond two classes.",
    "descent": "A linear model or a neural network, like MultilayerPerceptron.",
}
_LAYER_WIDTHS = (32,), (256,), (64, 32), (256, 128)
_SELECT_OPTIONS: dict[str, dict] = {
    "kernel": create_options(KERNELS, "default"),
    "scale": create_options(["standard", "shared", "none"], "default"),
    "hidden": {"": "none"} | {widths: ", ".join(map(str, widths)) for widths in _LAYER_WIDTHS},
}
_PARAMETERS = "kernel C gamma degree epsilon l1_ratio hidden steps learning_rate".split()
_MODES = {"folds": "Cross-validation", "split": "Percentage split", "test": FIELD_LABELS["test"]}


def _add_field(name: str, placeholder: str | None = "default") -> ui.input | ui.select:
    if name in _SELECT_OPTIONS:
        return ui.select(_SELECT_OPTIONS[name], label=FIELD_LABELS[name])
    # A text field, because an HTML number field reads "0,5" as 5.
    field = ui.input(FIELD_LABELS[name], placeholder=placeholder)
    return field.props("stack-label autocomplete=off")


def _describe_inputs(table: Table) -> str:
    dropped = [truncate_text(name) for name in table.options["drop"]]
    inputs = f"every input but {format_names(dropped)}" if dropped else "every input"
    if len(table.inputs) <= len(dropped):
        inputs = format_names(truncate_text(column.name) for column in table.inputs) or "no input"
    target = table.description.target
    return (
        f"Predicts {truncate_text(target)!r} from {inputs}." if target else "No target is chosen."
    )


def _add_model_fields(session: Session) -> None:
    """Add fields that are updated in place, because rebuilding one would discard keystrokes."""

    def update_visibility() -> None:
        has_classes = session.table.has_classes
        names = get_parameter_names(form.model, form.parameters["kernel"], has_classes)
        for name, field in fields.items():
            field.set_visibility(name in names)
        parameter_box.set_visibility(bool(names))
        balance_checkbox.set_visibility(has_classes)

    def update_for_table() -> None:
        options = {name: MODEL_LABELS[name] for name in get_model_names(session.table.has_classes)}
        model_select.set_options(options, value=form.model)
        input_summary.set_text(_describe_inputs(session.table))
        update_visibility()

    form, fields = session.form, {}
    model_select = ui.select(dict(MODEL_LABELS), label="Model").bind_value(form, "model")
    Hint().bind_text_from(model_select, "value", _MODEL_HINTS.get)
    with Box("field-pairs") as parameter_box:
        for name in _PARAMETERS:
            form.parameters.setdefault(name, "")
            fields[name] = _add_field(name).bind_value(form.parameters, name)
    tune_checkbox = ui.checkbox(FIELD_LABELS["tune"])
    tune_checkbox.bind_value(form, "tune").bind_visibility_from(form, "can_tune")
    is_customized = bool(form.scale or form.is_balanced or form.seed not in ("", "0"))
    with ui.expansion("More options", value=is_customized):
        with Box("field-pairs"):
            for name in "scale", "seed":
                _add_field(name).bind_value(form, name)
        balance_checkbox = ui.checkbox(FIELD_LABELS["class_weight"]).bind_value(form, "is_balanced")
    input_summary = Hint().classes("input-summary")
    for select in model_select, fields["kernel"]:
        select.on_value_change(update_visibility)
    session.columns_changed.connect(model_select, update_for_table)
    update_for_table()


def _check_test_file(table: Table, file: UserFile, sheet: str | None) -> None:
    """Raise the reader's error, if any, parsing only the columns that a run would read."""
    layout, target = table.data.layout, table.description.target
    options = Settings.from_options(table.choices).get_test_read_options(None, sheet)
    if layout.kind == "table":
        options["strict_columns"] = [*filter(None, [target]), *(c.name for c in table.inputs)]
    load_dataset(file.path, layout, **options)


def _add_test_file_fields(session: Session) -> None:
    async def set_file(file: UserFile) -> None:
        # Set it before the check, or Start would silently fall back on the previous file.
        form.test_upload = None if form.test_path.strip() else file
        await update_sheets()
        sheet = form.test_sheets.get(file)
        await session.run_in_thread(_check_test_file, session.table, file, sheet)

    async def update_sheets() -> None:
        file = form.test_file
        names = await session.run_in_thread(file.read_sheet_names) if file else []
        if file == form.test_file and not sheet_select.is_deleted:
            set_sheet_options(sheet_select, names, form.test_sheets.get(file) if file else None)

    async def set_sheet(event: events.ValueChangeEventArguments) -> None:
        if (file := form.test_file) and (event.value or None) != form.test_sheets.get(file):
            form.test_sheets[file] = event.value or None
            await chooser.run_task(set_file(file))

    form = session.form
    chooser = FileChooser(session, "a test file", set_file)
    ui.label().classes("name").bind_text_from(
        form,
        "test_file",
        lambda file: f"Test set: {truncate_text(file.path.name, 40)}" if file else "",
    )
    sheet_select = ui.select([], label=FIELD_LABELS["test_sheet"], on_change=set_sheet)
    sheet_select.set_visibility(False)
    schedule_update = coalesce_calls(update_sheets)
    chooser.path_field.bind_value(form, "test_path").on_value_change(schedule_update)
    schedule_update()


def _add_fold_fields(session: Session) -> None:
    """Add the group column, the time column and shuffling, which excludes the other two."""

    def get_value(name: str) -> Any:
        return session.table.choices.get(name) or (False if name == "shuffle" else "")

    async def set_value(name: str, event: events.ValueChangeEventArguments) -> None:
        if event.value != get_value(name):
            cleared = {"group": None, "time": None} if name == "shuffle" else {"shuffle": None}
            with error_label.catch_errors():
                await session.revise_table(**cleared, **{name: event.value or None})

    def update_fields() -> None:
        for name, field in fields.items():
            field.set_value(get_value(name))

    options = create_options(session.table.data.table.columns)
    fields: dict[str, ui.select | ui.checkbox] = {}
    with Box("field-pairs"):
        for name in "group", "time":
            fields[name] = elements.add_column_select(options, FIELD_LABELS[name])
    fields["shuffle"] = ui.checkbox(FIELD_LABELS["shuffle"])
    Hint("Unless shuffled, a group stays in one fold, and a time series uses forward validation.")
    error_label = ErrorLabel(session)
    update_fields()
    for name, field in fields.items():
        field.on_value_change(partial(set_value, name))
    session.columns_changed.connect(error_label, update_fields)


def _add_test_options(session: Session) -> None:
    with Box("test-modes"):
        radio = ui.radio(_MODES).bind_value(session.form, "mode")
        for name in "folds", "split":
            field = _add_field(name, placeholder=None).bind_value(session.form, name)
            field.bind_visibility_from(radio, "value", value=name)
    with Box("stack").bind_visibility_from(radio, "value", value="test"):
        _add_test_file_fields(session)
    _add_fold_fields(session)


def _add_job_controls(session: Session) -> None:
    def show_status() -> None:
        start_button.set_enabled(session.job is None)
        stop_button.set_enabled(session.job is not None)
        if session.job:
            bar = ui.linear_progress(show_value=False, size="8px")
            bar.props("rounded animation-speed=200").bind_value_from(session.job, "fraction")
            Hint().props("role=status").bind_text_from(session.job, "status")
        elif session.is_job_stopped:
            Hint("Stopped.").props("role=status")
        elif session.job_error:
            ErrorLabel(session, session.job_error)

    with Box("field-pairs"):
        start_button = Button("Start", "play_arrow", session.start_job, is_primary=True)
        stop_button = Button("Stop", "stop", session.stop_job).props("color=negative")
    rebuild_on(session.job_changed, show_status)


def add_train_tab(session: Session) -> None:
    with Box("sidebar-layout"):
        with Box("stack"):
            with Card("Model"):
                _add_model_fields(session)
            with Card("Test options"):
                _add_test_options(session)
                _add_job_controls(session)
            rebuild_on(session.runs_changed, add_result_list, session)
        rebuild_on(session.runs_changed, add_results, session)
