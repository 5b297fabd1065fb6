"""The application state. It is held by the server, so it survives a page reload."""

import asyncio
import os
import re
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from widemargin.explorer.boundary import BoundaryState
from widemargin.explorer.commands import Command
from widemargin.explorer.form import TrainForm, get_model_names
from widemargin.explorer.messages import translate_message
from widemargin.explorer.runs import Run, compute_digest
from widemargin.explorer.shells import detect_shell
from widemargin.explorer.table import FileSource, Table, UserFile
from widemargin.explorer.worker import Worker
from widemargin.report.layout import escape_control_characters, format_error
from widemargin.workbench import Model

if TYPE_CHECKING:
    from nicegui import ui

_MAX_UNDO_COUNT = 10  # A removed run keeps its data in memory.


class Signal:
    """A change notification for the elements of every open window."""

    def __init__(self) -> None:
        self._listeners: list[tuple[ui.element, Callable[[], object]]] = []

    def connect(self, owner: ui.element, callback: Callable[[], object]) -> None:
        """Call `callback` on each `emit`, until `owner` is deleted."""
        self._listeners = [pair for pair in self._listeners if not pair[0].is_deleted]
        self._listeners.append((owner, callback))

    def emit(self) -> None:
        for owner, callback in list(self._listeners):
            if not owner.is_deleted:
                callback()


@dataclass
class Job:
    """The progress of the current run."""

    start_time: float = field(default_factory=time.monotonic)
    fraction: float = 0.0
    step: str = "starting"

    @property
    def status(self) -> str:
        return f"{time.monotonic() - self.start_time:.0f} s, {self.step}"

    def set_progress(self, fraction: float, step: str) -> None:
        self.fraction, self.step = fraction, step


@dataclass
class PredictState:
    """The Predict tab's inputs. A `saved_model` takes precedence over the selected run."""

    saved_model: tuple[UserFile, Model] | None = None
    source: FileSource = field(default_factory=FileSource)
    kept_columns: list[str] = field(default_factory=list)
    with_probabilities: bool = True
    field_texts: dict[tuple[str, type], str] = field(default_factory=dict)


class Session:
    """The state that all windows share. The private `directory` holds uploads and downloads."""

    table: Table  # Unset until `has_table` is true.

    def __init__(self, directory: Path, device: str | None = None) -> None:
        self.directory = directory
        self.tab = "Data"
        self.results_tab = "Report"
        self.shell = detect_shell()
        self.source = FileSource()  # The last file chosen, even if it could not be read.
        self.has_table = False
        self.form = TrainForm()
        self.boundary = BoundaryState()
        self.prediction = PredictState()
        self.runs: list[Run] = []
        self.removed_runs: deque[Run] = deque(maxlen=_MAX_UNDO_COUNT)
        self.selected_run: Run | None = None
        self.job: Job | None = None
        self.job_error = ""
        self.is_job_stopped = False
        self.is_closed = False
        self.table_changed, self.columns_changed = Signal(), Signal()
        self.job_changed, self.runs_changed, self.prediction_changed = Signal(), Signal(), Signal()
        self.plot_lock = asyncio.Lock()
        self._table_lock = asyncio.Lock()
        self._device = device
        self._run_numbers = count(1)
        self._worker = Worker()
        self._executor = ThreadPoolExecutor()

    def close(self) -> None:
        self.is_closed = True
        self._worker.kill()
        self._executor.shutdown(cancel_futures=True)

    async def run_in_thread[T](self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return await asyncio.wrap_future(self._executor.submit(function, *args, **kwargs))

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    def format_error(self, error: Exception) -> str:
        """Return the message of `error`, with uploads' bare names and the fields' labels."""
        upload_prefix = re.escape(f"{self.directory}{os.sep}") + r"\w+" + re.escape(os.sep)
        message = re.sub(upload_prefix, "", " ".join(format_error(error).splitlines()))
        return escape_control_characters(translate_message(message))

    async def open_table(self, types: dict[str, str]) -> None:
        """Read `source` into `table`, which is unchanged if reading fails."""
        file, options = self.source.file, self.source.read_options
        async with self._table_lock:
            self.set_table(await self.run_in_thread(Table.read, file, types, **options))
            self.form.test_path, self.form.test_upload = "", None
            self.boundary = BoundaryState()
        self.table_changed.emit()

    async def revise_table(self, types: dict[str, str] | None = None, **choices: Any) -> None:
        """Apply `Table.revise`. The signal is emitted on failure too, to reset the controls."""
        try:
            async with self._table_lock:
                self.set_table(await self.run_in_thread(self.table.revise, types or {}, **choices))
                self.boundary.slice_point = None
        finally:
            self.columns_changed.emit()

    def set_table(self, table: Table) -> None:
        if self.form.model not in get_model_names(table.has_classes):
            self.form.model = "auto"
        self.table, self.has_table = table, True
        self.job_error = ""

    def select_inputs(self, selection: dict[str, bool]) -> None:
        self.table.selection.update(selection)
        self.columns_changed.emit()

    def select_run(self, run: Run | None) -> None:
        self.selected_run = run
        self.runs_changed.emit()

    def remove_run(self, run: Run) -> None:
        if run in self.runs:
            self.runs.remove(run)
            self.removed_runs.append(run)
            self.select_run(self.runs[-1] if self.runs else None)

    def restore_run(self, run: Run) -> None:
        if run in self.removed_runs:
            self.removed_runs.remove(run)
            self.runs = sorted([*self.runs, run], key=lambda other: other.number)
            self.select_run(run)

    async def start_job(self) -> None:
        if self.job is not None:
            return
        self.job, self.job_error, self.is_job_stopped = Job(), "", False
        self.job_changed.emit()
        try:
            self.runs.append(await self._evaluate_model(self.job))
        except Exception as error:
            self.job_error = self.format_error(error)
        else:
            self.select_run(self.runs[-1])
        finally:
            self.job = None
            self.job_changed.emit()

    def stop_job(self) -> None:
        if self.job is not None and not self.is_job_stopped:
            self.is_job_stopped = True
            self._worker.kill()
            self._worker = Worker()

    async def _evaluate_model(self, job: Job) -> Run:
        async with self._table_lock:  # Wait for any revision that the window already shows.
            table = self.table
        if self.is_job_stopped:
            raise InterruptedError
        table.require_inputs()
        train_options = table.options | self.form.get_model_options(table.has_classes)
        if self._device and self.form.model != "descent":
            train_options["device"] = self._device
        options = train_options | self.form.get_test_options()
        kwargs = options | ({"test": options["test"].path} if "test" in options else {})
        if not self._worker.is_alive:
            self._worker = Worker()
        result = await self.run_in_thread(
            self._worker.evaluate, table.data, kwargs, job.set_progress
        )
        data_digest = test_digest = await self.run_in_thread(compute_digest, table.data)
        if "test" in options:
            test_digest = await self.run_in_thread(compute_digest, result.tested)
        file_name = f"{table.file.path.name.partition('.')[0] or 'data'}.wm"
        output = UserFile(Path(file_name), file_name)
        commands = (
            Command(["evaluate", table.file], options, table.data.names),
            Command(["train", table.file], train_options | {"output": output}, table.data.names),
        )
        number = next(self._run_numbers)
        return Run(number, result, options, commands, output, data_digest, test_digest)
