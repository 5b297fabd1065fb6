"""Page elements and actions that use the session."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from nicegui import background_tasks, ui

from widemargin.explorer.commands import Command
from widemargin.explorer.elements import Box
from widemargin.explorer.session import Session
from widemargin.explorer.shells import SHELLS


def coalesce_calls(function: Callable[[], Awaitable[None]]) -> Callable[[], None]:
    """Return a scheduler of `function`. Calls made while it runs cause one more run after it."""
    name = uuid4().hex
    return lambda: background_tasks.create_lazy(function(), name=name)


def add_shell_select(session: Session) -> None:
    select = ui.select(list(SHELLS), label="Shell")
    select.classes("shell-select align-right").bind_value(session, "shell")


def add_command_line(session: Session, command: Command) -> None:
    lines = {shell: command.format(shell) for shell in SHELLS}
    with Box("command"):
        ui.label().bind_text_from(session, "shell", lines.__getitem__)
        button = ui.button(icon="content_copy", on_click=lambda: ui.notify("Copied"))
        button.props('flat dense round size=sm aria-label="Copy the command"')
        # Some browsers allow clipboard access only inside the click handler.
        text = "event.currentTarget.previousElementSibling.textContent"
        button.on("click", js_handler=f"event => navigator.clipboard.writeText({text})")


class ErrorLabel(ui.label, default_classes="error-message", default_props="role=alert"):
    """An error message, hidden while it is empty."""

    def __init__(self, session: Session, message: str = "") -> None:
        super().__init__()
        self._session = session
        self.set_message(message)

    def set_message(self, message: str) -> None:
        if not self.is_deleted:
            self.set_text(message)
            self.set_visibility(bool(message))

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Show the exception that the block raises, or clear the message if it succeeds."""
        try:
            yield
        except Exception as error:
            self.set_message(self._session.format_error(error))
        else:
            self.set_message("")


class PlotView(Box):
    """A plot's image. The previous image stays until the next is ready, to avoid flicker."""

    def __init__(self, session: Session, classes: str = "") -> None:
        super().__init__(f"plot {classes}")
        self._session = session
        with self.props("aria-busy=true"):
            self._error = ErrorLabel(session)
            self._image = ui.element("img")
            ui.spinner(size="md")

    async def show_image(self, title: str, render_url: Callable[[], str]) -> bool:
        """Call `render_url` in a thread, and return whether its image is now on the page."""
        if self.is_deleted:
            return False
        self.props("aria-busy=true")
        url = ""
        async with self._session.plot_lock:
            if not self.is_deleted:  # The user may have left the tab during the wait.
                with self._error.catch_errors():
                    url = await self._session.run_in_thread(render_url)
        if self.is_deleted:
            return False
        self.props("aria-busy=false")
        self._image.props.update(src=url, alt=title)
        self._image.set_visibility(bool(url))
        return bool(url)


async def download_file(session: Session, name: str, write: Callable[[Path], object]) -> None:
    client = ui.context.client
    # NiceGUI derives a route from the file's name, so that name must hold no user text.
    path = session.create_directory() / f"download{Path(name).suffix}"
    try:
        await session.run_in_thread(write, path)
    except Exception as error:
        with client:
            ui.notify(session.format_error(error), type="negative", close_button=True, timeout=0)
    else:
        with client:
            ui.download.file(path, name)
