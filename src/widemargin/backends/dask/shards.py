"""Values that stay on the workers, one per block of rows.

Everything is a Dask task, run by the current Client or else by the local scheduler. No task mutates
its inputs, so the scheduler can rerun tasks to rebuild the values of a lost worker.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import dask
from dask.delayed import Delayed

from widemargin.backends.dask.compat import get_client
from widemargin.runtime.memory import get_usable_memory

_MAX_LOCAL_MEMORY_FRACTION = 0.25  # For one persisted value, without a Client.
_REDUCTION_FAN_IN = 16
# Dask warns about data embedded in a graph, but only there does data survive a lost worker.
_LARGE_GRAPH_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 PB"}


@dataclass(frozen=True)
class Shards:
    """One delayed value per partition."""

    partitions: list[Delayed]

    @classmethod
    def from_values(cls, values: Iterable[Any]) -> Shards:
        """Wrap `values` from the driver. They are embedded in tasks, so they outlive any worker."""
        return cls([_wrap_literal(value) for value in values])

    def __len__(self) -> int:
        return len(self.partitions)

    def map(self, function: Callable[..., Any], *args: Any) -> Shards:
        """Lazily apply function(value, *args) to each partition.

        A `Shards` argument supplies its matching partition. Other arguments are broadcast.
        """
        call = dask.delayed(function, pure=False)
        columns = [
            arg.partitions if isinstance(arg, Shards) else [_wrap_literal(arg)] * len(self)
            for arg in args
        ]
        return Shards([call(*row) for row in zip(self.partitions, *columns, strict=True)])

    def merge(self, function: Callable[..., Any], *args: Any) -> Shards:
        """Return one partition, function(*args, *values), without involving the driver."""
        return Shards(
            [dask.delayed(function, pure=False)(*map(_wrap_literal, args), *self.partitions)]
        )

    def take(self, indices: Iterable[int]) -> Shards:
        return Shards([self.partitions[index] for index in indices])

    def persist(self, n_bytes: float = 0) -> Shards:
        """Compute the values once, and keep them on the workers while the result is referenced.

        Workers spill to disk, but the local scheduler does not. There, values whose `n_bytes`
        exceed the memory budget are recomputed on each use.
        """
        if not get_client() and n_bytes > _MAX_LOCAL_MEMORY_FRACTION * get_usable_memory():
            return self
        with dask.config.set(_LARGE_GRAPH_CONFIG):
            return Shards(list(dask.persist(*self.partitions, optimize_graph=False)))

    def collect(self) -> list[Any]:
        with dask.config.set(_LARGE_GRAPH_CONFIG):
            return list(dask.compute(*self.partitions, optimize_graph=False))

    def sum_partitions(self) -> list[Any]:
        """Return the elementwise sum of the partitions, which are lists, in a fixed order."""
        partitions = self.partitions
        add = dask.delayed(_sum_lists, pure=False)
        while len(partitions) > _REDUCTION_FAN_IN:  # So that no process holds them all.
            starts = range(0, len(partitions), _REDUCTION_FAN_IN)
            partitions = [add(*partitions[start : start + _REDUCTION_FAN_IN]) for start in starts]
        return _sum_lists(*Shards(partitions).collect())


def _sum_lists(*lists: list[Any]) -> list[Any]:
    return [sum(rest, first) for first, *rest in zip(*lists, strict=True)]


def _wrap_literal(value: Any) -> Delayed:
    """Wrap `value` so that Dask neither hashes it nor traverses its tuples and lists."""
    return dask.delayed(value, pure=False, traverse=False)
