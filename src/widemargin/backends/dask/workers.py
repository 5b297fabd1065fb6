"""The threads and memory of the current Client's workers, or else of this machine."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import dask

from widemargin.backends.dask.compat import get_client
from widemargin.runtime.memory import get_usable_memory
from widemargin.runtime.thread_pool import get_thread_count


class WorkerPool(NamedTuple):
    """`addresses` has the worker address of each thread, or None on the local scheduler."""

    addresses: list[str | None]
    bytes_per_thread: float

    @property
    def is_local(self) -> bool:
        return self.addresses[0] is None

    @property
    def max_task_bytes(self) -> float:
        """The size limit for the rows of one task, which makes several copies of them."""
        return self.bytes_per_thread / 16

    @property
    def cache_bytes(self) -> float:
        return self.bytes_per_thread / 8

    def pin_to_thread(self, index: int) -> AbstractContextManager[object]:
        """Return a context whose tasks run on the worker of thread `index`, while it is alive."""
        if self.is_local:
            return nullcontext()
        address = self.addresses[index % len(self.addresses)]
        return dask.annotate(workers=address, allow_other_workers=True)


def get_worker_pool() -> WorkerPool:
    """Return the current workers, after waiting for the first if the cluster has none."""
    if not (client := get_client()):
        return WorkerPool(
            [None] * get_thread_count(None), get_usable_memory() / get_thread_count(None)
        )
    while not (workers := client.sync(client.scheduler.identity, n_workers=-1)["workers"]):
        client.wait_for_workers(1)
    threads = sorted(
        (index, address) for address, info in workers.items() for index in range(info["nthreads"])
    )
    bytes_per_thread = min(
        (info["memory_limit"] or get_usable_memory()) / info["nthreads"]
        for info in workers.values()
    )
    return WorkerPool([address for _, address in threads], bytes_per_thread)
