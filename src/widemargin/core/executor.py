"""An executor that still accepts work after the main thread has ended.

`ThreadPoolExecutor` rejects all work from then on, although non-daemon threads and `atexit`
handlers may still fit and predict. Daemon threads run until those have finished.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any


def _run_task(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
            del future  # The traceback holds this frame, which would make a reference cycle.


class DaemonThreadExecutor(Executor):
    """Starts one daemon thread for each submitted task, up to `max_workers`.

    The caller must wait for its own futures, since interpreter exit does not.
    """

    def __init__(self, max_workers: int, thread_name: str = "widemargin") -> None:
        self._max_workers, self._thread_name = max_workers, thread_name
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def submit[**P, Result](
        self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
        task = partial(_run_task, future, partial(function, *args, **kwargs))
        if self._ensure_worker():
            self._tasks.put(task)
        else:
            task()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the threads after the queued tasks. `cancel_futures` is not supported."""
        with self._lock:
            threads, self._threads = self._threads, []
        for _ in threads:
            self._tasks.put(None)
        if wait:
            for thread in threads:
                thread.join()

    def _ensure_worker(self) -> bool:
        """Return whether a worker exists. The interpreter or a process limit can forbid one."""
        with self._lock:
            if len(self._threads) < self._max_workers:
                thread = threading.Thread(target=self._work, name=self._thread_name, daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    return bool(self._threads)
                self._threads.append(thread)
            return True

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # An idle thread must not keep the task's arrays alive.
