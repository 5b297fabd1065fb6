"""The progress display of the estimators and of the command."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

_REFRESH_INTERVAL_SECONDS = 0.1


@contextmanager
def display_progress(
    format_line: Callable[[float], str], log_interval_seconds: float, *, transient: bool = False
) -> Iterator[None]:
    """Show `format_line(elapsed_seconds)` on stderr while the block runs.

    A terminal or notebook gets one line that is redrawn, and a log file gets a new line at each
    interval. A `transient` display writes nothing at the start or end, and erases its line.
    """
    from rich.console import Console  # Imported here to keep start-up fast.
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    is_live = sys.stderr.isatty() if transient else console.is_terminal or console.is_jupyter
    live = Live(console=console, auto_refresh=False, transient=transient, redirect_stdout=False)
    start_time = time.monotonic()
    finished = threading.Event()

    def show_line() -> None:
        line = Text(format_line(time.monotonic() - start_time))
        if is_live:
            live.update(line, refresh=True)
        else:
            console.print(line, soft_wrap=True)

    def show_periodically() -> None:
        while not finished.wait(_REFRESH_INTERVAL_SECONDS if is_live else log_interval_seconds):
            show_line()

    # A thread keeps the line current during long steps that report nothing.
    thread = threading.Thread(target=show_periodically, daemon=True)
    with live if is_live else nullcontext():
        if not transient:
            show_line()
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            if not transient:
                show_line()
