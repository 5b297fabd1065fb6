"""Evaluate models in a child process, because only killing it interrupts compiled code."""

import multiprocessing
import os
import signal
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from widemargin.report.layout import format_error

if TYPE_CHECKING:
    from widemargin.io.dataset import Dataset
    from widemargin.workbench import Evaluation, Progress


def _replace_data(result: Evaluation, old: Any, new: Any) -> Evaluation:
    """Swap the dataset in `result`, so that it is not sent back to the server, which has it."""
    tested = new if result.tested is old else result.tested
    return replace(result, training=replace(result.training, data=new), tested=tested)


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _serve_requests(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the server kills this process.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from widemargin.workbench import evaluate  # A slow import, so it follows the setup above.

    def handle_request(data: Dataset, options: dict[str, Any]) -> Evaluation | str:
        try:
            with warnings.catch_warnings(record=True) as caught:
                result = evaluate(data, progress=lambda *step: pipe.send(step), **options)
        except Exception as error:
            return format_error(error)
        # Deduplicate by prefix, because each fold repeats a warning with different numbers.
        messages = {str(warning.message)[:30]: str(warning.message) for warning in caught}
        result = replace(result, warnings=(*result.warnings, *messages.values()))
        return _replace_data(result, data, None)

    with suppress(EOFError, ConnectionError):  # The server has exited.
        while True:
            pipe.send(handle_request(*pipe.recv()))


class Worker:
    """The child process. It starts immediately, so its imports finish before the first run."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=[child_pipe], daemon=True)
        self._process.start()
        child_pipe.close()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def evaluate(self, data: Dataset, options: dict[str, Any], progress: Progress) -> Evaluation:
        """Call `workbench.evaluate`. Raise ChildProcessError if the process exits."""
        try:
            self._pipe.send((data, options))
            while isinstance(response := self._pipe.recv(), tuple):
                progress(*response)
        except EOFError, OSError:
            raise ChildProcessError("training was terminated, perhaps for lack of memory") from None
        if isinstance(response, str):
            raise ValueError(response)
        return _replace_data(response, None, data)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
