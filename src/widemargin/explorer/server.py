"""Start the server on the loopback interface, open the browser, and clean up at exit."""

import gc
import logging
import math
import secrets
import signal
import socket
import tempfile
import warnings
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from nicegui import binding, ui
from sklearn.exceptions import ConvergenceWarning
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from widemargin.core.writing import AnyPath
from widemargin.explorer import launch
from widemargin.explorer.access_control import AccessControlMiddleware
from widemargin.explorer.page import ICON, TITLE, build_page
from widemargin.explorer.session import Session
from widemargin.explorer.table import FileSource, Table, UserFile
from widemargin.workbench.settings import check_device

_RECONNECT_TIMEOUT_SECONDS = 60.0  # Training on every core can starve the browser.
_EXIT_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


async def _suppress_disconnects(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Call `app` without logging a traceback if the client disconnects during the request."""
    message_types = set()

    async def receive_and_record() -> Message:
        message = await receive()
        message_types.add(message["type"])
        return message

    try:
        await app(scope, receive_and_record, send)
    except Exception:
        if "http.disconnect" not in message_types:
            raise


def _create_app(session: Session, token: str) -> ASGIApp:
    ui.page("/")(lambda: build_page(session))
    binding.MAX_PROPAGATION_TIME = math.inf  # NiceGUI would log a warning under CPU load.
    app = FastAPI(openapi_url=None)
    ui.run_with(
        app,
        mount_path=f"/{token}",
        title=TITLE,
        favicon=ICON,
        language="en-US",
        reconnect_timeout=_RECONNECT_TIMEOUT_SECONDS,
        gzip_middleware_factory=None,
        tailwind=False,
        show_welcome_message=False,
    )
    return AccessControlMiddleware(partial(_suppress_disconnects, app), token)


def serve(path: AnyPath | None, port: int, open_browser: bool, device: str | None) -> None:
    check_device(device or "cpu")
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        tempfile.TemporaryDirectory(prefix="widemargin-") as directory,
        closing(Session(Path(directory), device)) as session,
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),  # The page shows it.
        ExitStack() as cleanup,
    ):
        if path is not None:
            file = UserFile.from_path(path)
            session.set_table(Table.read(file))
            session.source = FileSource(file, file.read_sheet_names())
        gc.freeze()  # Each plot triggers a collection, which can then skip the imported modules.
        token = secrets.token_hex(16)
        app = _create_app(session, token)
        config = uvicorn.Config(app, ws="wsproto", log_level="warning", timeout_graceful_shutdown=2)
        server = uvicorn.Server(config)
        for name in "nicegui", "uvicorn.error":  # They log the tasks that shutdown cancels.
            logging.getLogger(name).addFilter(lambda _: not server.should_exit)
        for signum in _EXIT_SIGNALS:  # The default handlers would exit without deleting uploads.
            cleanup.callback(signal.signal, signum, signal.signal(signum, server.handle_exit))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
        print(f"The Explorer is at {url}\nPress Ctrl-C to stop it.", flush=True)
        if open_browser:
            cleanup.enter_context(launch.open_browser(url, session.directory))
        server.run([listener])
