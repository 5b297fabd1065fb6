"""Controls that choose a file and its read options."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from nicegui import events, ui

from widemargin.explorer.access_control import MAX_UPLOAD_BYTES, UPLOAD_LIMIT, UPLOAD_SIZE_ERROR
from widemargin.explorer.elements import Box, create_options
from widemargin.explorer.messages import FIELD_LABELS
from widemargin.explorer.session import Session
from widemargin.explorer.table import READ_OPTIONS, FileSource, UserFile
from widemargin.explorer.widgets import ErrorLabel
from widemargin.report.layout import escape_control_characters

_SEPARATORS = {",": "comma", ";": "semicolon", "tab": "tab", "space": "space", "|": "pipe"}
_ENCODINGS = (
    "utf-8 utf-16 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 cp874 cp437 cp850 "
    "iso-8859-1 iso-8859-2 iso-8859-15 koi8-r mac-roman cp932 euc-jp gb18030 big5 cp949"
).split()
_REMOVE_FILES = "info => info.files.forEach(file => runMethod({id}, 'removeFile', [file]))"
_UPLOAD_BUTTON = """
<q-btn flat no-caps icon="upload_file" :loading="props.isUploading" @click="props.pickFiles">
    <div>Choose or drop {noun}<div class="hint">Up to {limit}</div></div>
    <q-uploader-add-trigger aria-label="Upload {noun}" />
</q-btn>"""


class FileChooser(Box):
    """A drop zone and a path field for `noun`. It shows any error that `on_file` raises."""

    def __init__(
        self, session: Session, noun: str, on_file: Callable[[UserFile], Awaitable[None]]
    ) -> None:
        super().__init__("file-chooser")
        self._session, self._on_file = session, on_file
        self._pending_count = 0
        with self:
            self._add_uploader(noun)
            self.path_field = ui.input(f"Or the path of {noun}")
            with self.path_field.on("keydown.enter", self._open_path, args=[]).add_slot("append"):
                ui.button("Open", on_click=self._open_path).props("flat dense")
            ui.linear_progress(show_value=False).props("indeterminate")
            self._error = ErrorLabel(session)

    def _add_uploader(self, noun: str) -> None:
        upload = ui.upload(multiple=True, auto_upload=True, max_total_size=MAX_UPLOAD_BYTES)
        upload.add_slot("header", _UPLOAD_BUTTON.format(noun=noun, limit=UPLOAD_LIMIT))
        upload.props("flat").on_multi_upload(lambda event: self.run_task(self._save_upload(event)))
        upload.on("failed", lambda: self._error.set_message("The upload failed. Try again."), [])
        upload.on("rejected", self._report_rejection, args=[["failedPropValidation"]])
        # The uploader rejects a file that is still in its list, and a reset aborts any request in
        # progress. So the browser itself clears the list, once the request has ended.
        for event in "uploaded", "failed":
            upload.on(event, js_handler=_REMOVE_FILES.format(id=upload.id))

    def _report_rejection(self, event: events.GenericEventArguments) -> None:
        if "duplicate" not in str(event.args):  # A duplicate is already being uploaded.
            self._error.set_message(UPLOAD_SIZE_ERROR)

    async def run_task(self, task: Awaitable[None]) -> None:
        """Show a progress bar until `task` ends, and then its error, if any."""
        self._pending_count += 1
        self.props("aria-busy=true")
        self._error.set_message("")
        with self._error.catch_errors():
            await task
        self._pending_count -= 1
        if not self.is_deleted and not self._pending_count:
            self.props("aria-busy=false")

    async def _save_upload(self, event: events.MultiUploadEventArguments) -> None:
        files = sorted(event.files, key=lambda file: file.size())  # Images come after their labels.
        if len(files) > 1 and not all("idx" in file.name.lower() for file in files):
            raise ValueError("Choose one file, or an IDX file of images with its labels file.")
        directory = self._session.create_directory()
        for file in files:
            await file.save(path := directory / escape_control_characters(file.name))
        self.path_field.set_value("")
        await self._on_file(UserFile(path, path.name))

    async def _open_path(self) -> None:
        if file := UserFile.parse(self.path_field.value or ""):
            await self.run_task(self._on_file(file))


class ReadOptionFields:
    """The sheet, separator and encoding of `source`. Each user edit calls `on_change`."""

    def __init__(self, session: Session, source: FileSource, on_change: Callable) -> None:
        self._session, self._source, self._on_change = session, source, on_change
        self._sheet_select = self._add_select("sheet", create_options(source.sheet_names))
        with Box("field-pairs"):
            self._add_select("separator", create_options([]) | _SEPARATORS)
            self._add_select("encoding", create_options(_ENCODINGS))
        self.update_sheets()

    def _add_select(self, name: str, options: dict[str, str]) -> ui.select:
        def set_option(event: events.ValueChangeEventArguments) -> object:
            if event.value is None or event.value == getattr(self._source, name):
                return None
            setattr(self._source, name, event.value)
            return self._on_change() if self._source.file else None

        select = ui.select(options, label=FIELD_LABELS[name])
        return select.bind_value_from(self._source, name).on_value_change(set_option)

    def update_sheets(self) -> None:
        if not self._sheet_select.is_deleted:
            set_sheet_options(self._sheet_select, self._source.sheet_names, self._source.sheet)

    async def set_file(self, file: UserFile, options: Mapping[str, str] | None = None) -> None:
        """Set the file. Without `options`, the current ones are reset if its name differs."""
        source = self._source
        source.sheet_names = await self._session.run_in_thread(file.read_sheet_names)
        if options is None:
            is_renamed = source.file is not None and source.file.path.name != file.path.name
            options = {} if is_renamed else source.read_options
        for name in READ_OPTIONS:
            setattr(source, name, options.get(name, ""))
        source.file = file
        if source.sheet not in source.sheet_names:
            source.sheet = ""
        self.update_sheets()


def set_sheet_options(select: ui.select, sheet_names: Sequence[str], value: str | None) -> None:
    select.set_options(create_options(sheet_names), value=value or "")
    select.set_visibility(len(sheet_names) > 1)
