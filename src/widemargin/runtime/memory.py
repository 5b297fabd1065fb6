"""The memory limit of this process, and reusable scratch buffers."""

from __future__ import annotations

import threading
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import DTypeLike

from widemargin.core.arrays import Array
from widemargin.runtime.simd import CACHE_LINE_BYTES

MEGABYTE = 2**20
_DEFAULT_CACHE_FRACTION = 1 / 8  # Leaves memory for the data and for a few concurrent fits.


def read_cgroup_limit(root: Path = Path("/")) -> float:
    """Return the lowest memory limit of this process's cgroups and their ancestors, in bytes."""
    limit = float("inf")
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        relative_path = Path(group.lstrip("/"))
        for directory in (relative_path, *relative_path.parents):
            file = root / "sys/fs/cgroup" / mount / directory / name
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limit = min(limit, int(text))
    return limit


@cache
def _get_total_memory() -> float:
    return min(psutil.virtual_memory().total, read_cgroup_limit())


def get_usable_memory() -> float:
    """Return the bytes that physical memory, cgroups and `ulimit -v` allow this process."""
    usable = _get_total_memory()
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            usable = min(usable, limit - process.memory_info().vms)
    return usable


def get_cache_bytes(cache_size: float | None) -> int:
    """Convert `cache_size` from megabytes to bytes. None selects the default budget."""
    if cache_size is None:
        return int(get_usable_memory() * _DEFAULT_CACHE_FRACTION)
    return int(cache_size * MEGABYTE)


@cache
def raise_mmap_threshold() -> None:
    """Make malloc reuse freed arrays of a few megabytes instead of mapping new pages each time.

    glibc raises its mmap threshold when a large block is freed; see mallopt(3). With other
    allocators this has no effect, and the block's pages are never touched.
    """
    np.empty(30 * MEGABYTE, np.uint8)


def allocate_aligned(size: int, dtype: DTypeLike) -> Array:
    """Allocate zeros that start on a cache line, so that no vector load spans two lines."""
    itemsize = np.dtype(dtype).itemsize
    buffer = np.zeros(size + CACHE_LINE_BYTES // itemsize, dtype)
    start = -buffer.__array_interface__["data"][0] % CACHE_LINE_BYTES // itemsize
    return buffer[start : start + size]


class Scratch(threading.local):
    """Named thread-local buffers, which start as zeros and keep their contents between uses.

    Reuse avoids page faults, which cost more than most of the arithmetic on a page.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, DTypeLike], Array] = {}

    def get(self, name: str, size: int, dtype: DTypeLike) -> Array:
        buffer = self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < size:
            headroom = 0 if buffer is None else size // 4  # Amortizes repeated growth.
            self._buffers[name, dtype] = buffer = allocate_aligned(size + headroom, dtype)
        return buffer[:size]
