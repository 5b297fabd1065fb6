"""The Predict tab: predict one row or a whole file, with a run's model or a saved one."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from nicegui import events, ui

import widemargin
from widemargin import workbench
from widemargin.explorer import elements, widgets
from widemargin.explorer.commands import Command
from widemargin.explorer.elements import MAX_PREVIEW_ROWS, Box, Button, Card, Hint
from widemargin.explorer.file_chooser import FileChooser, ReadOptionFields
from widemargin.explorer.messages import FIELD_LABELS
from widemargin.explorer.row_form import add_row_form
from widemargin.explorer.runs import format_differences
from widemargin.explorer.session import Session
from widemargin.explorer.table import UserFile
from widemargin.io.dataset import Dataset
from widemargin.report.layout import truncate_text
from widemargin.workbench import Classes, Model, Predictions
from widemargin.workbench.datasets.files import list_data_files
from widemargin.workbench.formatting import format_count

_SAVED_MODEL_KEY = 0  # The model select's other keys are run numbers, which start at 1.


def _read_first_chunk(model: Model, file: UserFile, options: dict[str, Any]) -> Dataset | None:
    options = options | model.get_read_options()
    partitions, _ = list_data_files(file.path)
    chunks = (c for partition in partitions for c in partition.iter_chunks(model.layout, options))
    return next(chunks, None)


class _FilePredictor:
    """The card that predicts a file. It streams to a CSV file, so memory use is bounded."""

    def __init__(self, session: Session, model_file: UserFile, model: Model) -> None:
        self._session, self._state = session, session.prediction
        self._model_file, self._model = model_file, model
        self._has_classes = isinstance(model.target, Classes)
        self._schedule_prediction = widgets.coalesce_calls(self._predict_file)
        self._request_count = 0
        self.step = ""
        with Card("Predict a file"):
            with Box("two-columns"):
                FileChooser(session, "a file to predict", self._set_file)
                with Box("stack"):
                    self._add_option_fields(session)
            self._error = widgets.ErrorLabel(session)
            self._output = Box("stack file-predictions")
        session.prediction_changed.connect(self._output, self._request_prediction)
        self._request_prediction()

    def _add_option_fields(self, session: Session) -> None:
        self._fields = ReadOptionFields(
            session, self._state.source, session.prediction_changed.emit
        )
        self._keep_select = ui.select([], label=FIELD_LABELS["keep"], multiple=True)
        self._keep_select.props("use-chips").on_value_change(self._set_kept_columns)
        self._keep_select.set_visibility(False)
        if self._has_classes:
            checkbox = ui.checkbox("Add each class's probability")
            checkbox.bind_value(self._state, "with_probabilities")
            checkbox.on_value_change(self._request_prediction)
        Hint("Columns are matched by name. The target may be absent.")
        if session.has_table:
            Button("Predict the open file", "table_chart", self._use_open_file)

    def _set_kept_columns(self, event: events.ValueChangeEventArguments) -> None:
        if event.value != self._state.kept_columns:
            self._state.kept_columns = list(event.value)
            self._session.prediction_changed.emit()

    async def _set_file(self, file: UserFile, options: Mapping[str, str] | None = None) -> None:
        await self._fields.set_file(file, options)
        self._session.prediction_changed.emit()

    async def _use_open_file(self) -> None:
        await self._set_file(self._session.table.file, self._session.table.choices)

    def _request_prediction(self) -> None:
        """Remove the stale result, so that it cannot be downloaded, and schedule a new one."""
        self._request_count += 1
        if self._state.source.file is None or self._output.is_deleted:
            return
        self._error.set_message("")
        self._fields.update_sheets()
        with self._output.clear():
            ui.linear_progress(show_value=False).props("indeterminate")
            Hint().bind_text_from(self, "step")
        self._schedule_prediction()

    def _update_keep_select(self, names: list[str]) -> None:
        self._state.kept_columns = [name for name in self._state.kept_columns if name in names]
        self._keep_select.set_options(names, value=list(self._state.kept_columns))
        self._keep_select.set_visibility(bool(names))

    async def _predict_file(self) -> None:
        def is_stale() -> bool:
            is_closed = session.is_closed or self._output.is_deleted
            return is_closed or request_number != self._request_count

        def report_progress(fraction: float = 0.0, step: str = "reading") -> None:
            if is_stale():
                raise InterruptedError
            self.step = step

        session, state, request_number = self._session, self._state, self._request_count
        file, options = state.source.file, dict[str, Any](state.source.read_options)
        assert file is not None
        result = None
        with self._error.catch_errors(), suppress(InterruptedError):
            report_progress()
            chunk = await session.run_in_thread(_read_first_chunk, self._model, file, options)
            report_progress()
            self._update_keep_select([] if chunk is None else list(chunk.table.columns))
            options["probabilities"] = self._has_classes and state.with_probabilities
            options["keep"] = list(state.kept_columns)
            path = session.create_directory() / "predictions.csv"
            result = await session.run_in_thread(
                workbench.predict, self._model, file.path, path, progress=report_progress, **options
            )
        if not is_stale():
            with self._output.clear():
                if result is not None and chunk is not None:
                    self._add_result(file, result, path, len(options["keep"]))
                    arguments = "predict", self._model_file, file
                    command = Command(arguments, options | {"output": path.name}, chunk.names)
                    widgets.add_command_line(session, command)

    def _add_result(self, file: UserFile, result: Predictions, path: Path, kept_count: int) -> None:
        with Box("toolbar"):
            ui.label(
                f"{format_count(result.n_rows, 'row')} of {truncate_text(file.path.name)}"
            ).classes("name")
            write = partial(shutil.copyfile, path)
            action = partial(widgets.download_file, self._session, path.name, write)
            button = Button("Download the predictions", "download", action, is_primary=True)
            button.classes("align-right")
        elements.add_notes(result.notes)
        preview = pd.read_csv(path, nrows=MAX_PREVIEW_ROWS + 1, dtype=str, na_filter=False)
        for name in preview.columns[kept_count + int(self._has_classes) :]:
            values = preview[name].map(float)
            preview[name] = values.map("{:.4f}".format) if self._has_classes else values
        elements.add_preview(preview)
        with Box("toolbar"):
            Hint("Equivalent command:")
            widgets.add_shell_select(self._session)


class PredictTab:
    """The tab's model changes only when the user selects another, or its run is removed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._run, self._saved_model = session.selected_run, session.prediction.saved_model
        with Box("sidebar-layout"):
            with Card("Model"):
                self._select = ui.select({}, label="Model to predict with").classes("wrap-value")
                self._select.on_value_change(self._select_run)
                FileChooser(session, "a saved model", self._load_model)
            self._body = Box("stack")
        session.runs_changed.connect(self._body, self._handle_runs_change)
        self._show_model()

    @property
    def _model_key(self) -> int | None:
        if self._saved_model:
            return _SAVED_MODEL_KEY
        return self._run.number if self._run else None

    def _update_options(self) -> None:
        options = {}
        for run, differences in format_differences(self._session.runs).items():
            options[run.number] = f"{run.title}, {differences}" if differences else run.title
        if self._saved_model:
            options[_SAVED_MODEL_KEY] = (
                f"Saved model: {truncate_text(self._saved_model[0].path.name, 40)}"
            )
        self._select.set_options(options, value=self._model_key)
        self._select.set_visibility(bool(options))

    def _handle_runs_change(self) -> None:
        if self._saved_model or self._run in self._session.runs:
            self._update_options()
        else:
            self._run = self._session.selected_run
            self._show_model()

    def _select_run(self, event: events.ValueChangeEventArguments) -> None:
        if event.value not in (None, self._model_key):
            self._run = next(run for run in self._session.runs if run.number == event.value)
            self._saved_model = self._session.prediction.saved_model = None
            self._session.select_run(self._run)
            self._show_model()

    async def _load_model(self, file: UserFile) -> None:
        model = await self._session.run_in_thread(widemargin.load, file.path)
        if not isinstance(model, Model):
            raise ValueError(
                f"{file.path}: this is a bare estimator, without the preprocessing that a file "
                "needs; use a model from the Train tab or the train command"
            )
        self._saved_model = self._session.prediction.saved_model = file, model
        if not self._body.is_deleted:
            self._show_model()

    def _show_model(self) -> None:
        self._update_options()
        with self._body.clear():
            if self._saved_model:
                file, model = self._saved_model
            elif self._run:
                file, model = self._run.model_file, self._run.evaluation.model
            else:
                text = "Train a model first, or open a saved one."
                return elements.add_placeholder("online_prediction", text)
            add_row_form(self._session, model)
            _FilePredictor(self._session, file, model)
