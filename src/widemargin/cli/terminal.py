"""The command's output on stderr: one-line errors and warnings, and the progress bar."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from typer.core import TyperGroup

from widemargin.core.progress import display_progress
from widemargin.report.layout import escape_control_characters, format_error

_LOG_INTERVAL_SECONDS = 5.0
_BAR_WIDTH = 20
_WARNING_KEY_LENGTH = 30  # Warnings that share this many leading characters are duplicates.
_INTERRUPTED_STATUS = 130


def print_message(label: str, message: object) -> None:
    """Print "label: message" on stderr, as one line without control characters."""
    print(
        f"{label}: {escape_control_characters(' '.join(str(message).splitlines()))}",
        file=sys.stderr,
    )


class ErrorReportingGroup(TyperGroup):
    """Reports every failure as one line on stderr and a nonzero exit status."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        shown_warnings: set[str] = set()

        def show_warning(message: object, *_: Any, **__: Any) -> None:
            key = str(message)[:_WARNING_KEY_LENGTH]
            if key not in shown_warnings:  # Each fold repeats its warnings.
                shown_warnings.add(key)
                print_message("warning", message)

        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            kwargs["standalone_mode"] = False
            try:
                status = super().main(*args, **kwargs)
            except Exception as error:
                if hasattr(error, "format_message"):  # A usage error, whose class is private.
                    print_message("error", f"{error.format_message().rstrip('.')} (see --help)")
                else:
                    print_message("error", format_error(error))
                status = getattr(error, "exit_code", 1)
                _flush_or_discard_stdout()
        if status == _INTERRUPTED_STATUS:
            print_message("error", "interrupted")
        sys.exit(status or 0)


def _flush_or_discard_stdout() -> None:
    """Keep Python's flush at exit from reporting a full disk a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def show_progress_bar(*, enabled: bool = True) -> Iterator[Callable[[float, str], None]]:
    """Yield a callback for the workbench's `progress` parameter, and display what it receives."""
    state = 0.0, "starting"

    def update(fraction: float, step: str) -> None:
        nonlocal state
        state = fraction, step

    def format_line(elapsed_seconds: float) -> str:
        fraction, step = state
        bar = "#" * round(_BAR_WIDTH * fraction)
        return f"[{bar:<{_BAR_WIDTH}}] {elapsed_seconds:.0f} s  {step}"

    display = display_progress(format_line, _LOG_INTERVAL_SECONDS, transient=True)
    with display if enabled else nullcontext():
        yield update
