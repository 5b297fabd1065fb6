"""A thread pool that is safe under concurrent callers, fork and KeyboardInterrupt."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache

import joblib
from threadpoolctl import ThreadpoolController

from widemargin.core.executor import DaemonThreadExecutor


class _ProcessState:
    """State that all fits in a process share. A forked child resets it, as it has no threads."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pools: dict[int, DaemonThreadExecutor] = {}
        self.spare_pool = DaemonThreadExecutor(1, "widemargin")  # Replaces a blocked caller.
        self.blas_lock = threading.Lock()
        self.blas_executor = DaemonThreadExecutor(1, "widemargin-blas")
        self.blas_limit = ExitStack()
        self.blas_limit_count = 0


@dataclass
class _TaskGroup:
    """State that an outermost `run_tasks` call shares with the calls nested in its tasks."""

    errors: list[BaseException] = field(default_factory=list)
    is_caller_idle: bool = False


class _TaskCanceled(Exception):
    """Raised in a task whose group has failed or been interrupted."""


_is_blas_limited = ContextVar("is_blas_limited", default=False)
_current_group: ContextVar[_TaskGroup | None] = ContextVar("current_group", default=None)
_process = _ProcessState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.reset)


@cache
def _count_cores() -> int:
    return int(joblib.cpu_count())  # Respects CPU affinity and container quotas.


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def get_thread_count(n_jobs: int | None) -> int:
    """Convert `n_jobs` to a thread count. As in joblib, -1 is all cores and -2 all but one."""
    if n_jobs is None:
        limit = os.environ.get("OMP_NUM_THREADS", "")  # joblib sets this in its workers.
        return min(_count_cores(), int(limit)) if limit.isdigit() and int(limit) else _count_cores()
    return max(1, min(_count_cores(), n_jobs if n_jobs > 0 else _count_cores() + 1 + n_jobs))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, in this thread and in the workers of its `run_tasks` calls.

    OpenBLAS's limit is usually process-wide, and threadpoolctl lets only the thread that set it
    restore it. Fits overlap in any order, so a dedicated thread sets it for the first fit and
    restores it after the last. Other BLAS libraries have a per-thread limit.
    """
    if _is_blas_limited.get():
        yield
        return
    with _process.blas_lock:
        if not _process.blas_limit_count:
            _process.blas_executor.submit(_set_process_blas_limit).result()
        _process.blas_limit_count += 1
    token = _is_blas_limited.set(True)
    try:
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _is_blas_limited.reset(token)
        with _process.blas_lock:
            _process.blas_limit_count -= 1
            if not _process.blas_limit_count:
                _process.blas_executor.submit(_process.blas_limit.close).result()


def _set_process_blas_limit() -> None:
    _process.blas_limit.enter_context(_get_blas_controller().limit(limits=1))


def run_tasks[Task](work: Callable[[Task], object], tasks: Iterable[Task], n_threads: int) -> None:
    """Call `work` on every task. The caller runs tasks too, so a busy pool never blocks it.

    An exception or KeyboardInterrupt discards the queued tasks and waits for the running ones. A
    task should therefore be short, or call `run_tasks` often, which is a cancellation point.
    """
    parent = _current_group.get()
    if parent and parent.errors:
        raise _TaskCanceled
    queue = deque(tasks)
    if n_threads == 1 or len(queue) <= 1:
        for task in queue:
            work(task)
        return
    group = parent or _TaskGroup()

    def drain_queue(limits_blas: bool) -> None:
        token = _current_group.set(group)
        try:
            with limit_blas_threads() if limits_blas else nullcontext():
                while not group.errors:
                    try:
                        task = queue.popleft()
                    except IndexError:
                        return
                    work(task)
        except BaseException as error:
            group.errors.append(error)
        finally:
            _current_group.reset(token)

    # Nested calls share one pool, so together they never exceed `n_threads`.
    pools = [_get_pool(n_threads - 1)] * (n_threads - 1)
    if group.is_caller_idle:
        pools.insert(0, _process.spare_pool)
    futures: list[Future[None]] = []
    try:
        for pool in pools[: min(n_threads, len(queue)) - 1]:
            futures.append(pool.submit(drain_queue, _is_blas_limited.get()))
        drain_queue(limits_blas=False)
        if parent is None:
            group.is_caller_idle = True
        _cancel_or_wait(futures)
    except BaseException as error:
        group.errors.append(error)
        _cancel_or_wait(futures)
    if group.errors:
        first_error = group.errors[0]
        if parent is None:
            group.errors.clear()  # Their tracebacks keep this frame and the caller's arrays alive.
        raise first_error


def _get_pool(size: int) -> DaemonThreadExecutor:
    pool = _process.pools.get(size)
    return pool or _process.pools.setdefault(size, DaemonThreadExecutor(size, "widemargin"))


def _cancel_or_wait(futures: list[Future[None]]) -> None:
    for future in futures:
        if not future.cancel():
            future.result()
