"""The protocols for a kernel whose rows are partitioned across workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from numpy.typing import DTypeLike

from widemargin.backends.protocols import Gram, Kernel
from widemargin.core.arrays import Array, Matrix, Ragged


class Sources(NamedTuple):
    """The source operand of a kernel product: segments of row indices into `X`, and weights."""

    X: Matrix
    lists: Ragged
    weights: Array


class Partition(Protocol):
    """A block of rows on one worker."""

    @property
    def X(self) -> Matrix: ...

    def multiply(self, dtype: DTypeLike, targets: Ragged, sources: Sources) -> Array:
        """Compute `Kernel.multiply`, where `targets` indexes this partition's rows."""


class RemoteValues(Protocol):
    """One value per partition, stored on the workers."""

    def map(self, function: Callable[..., Any], *args: Any) -> Self:
        """Apply function(value, *args) per partition. `RemoteValues` in `args` are zipped."""

    def persist(self) -> Self:
        """Compute the values once, and keep them in memory while the result is referenced."""

    def collect(self) -> list[Any]: ...


class PartitionLayout(Protocol):
    """The location of each row: row r has index `local_indices[r]` in one of `partitions`."""

    @property
    def partitions(self) -> RemoteValues: ...

    @property
    def local_indices(self) -> Array: ...

    @property
    def n_workers(self) -> int: ...

    @property
    def bytes_per_row(self) -> float: ...

    def split_by_partition(self, rows: Array) -> list[Array]:
        """Return, for each partition, the ascending indices into `rows` of the rows it stores."""

    def scatter(self, values: Iterable[Any]) -> RemoteValues:
        """Send one value to each partition."""


@runtime_checkable
class DistributedKernel(Kernel, Protocol):
    """A kernel whose gradient stays on the workers, while the driver solves subproblems."""

    @property
    def gram(self) -> PartitionLayout: ...

    @property
    def dtype(self) -> DTypeLike: ...

    def create_driver_gram(self, rows: Array, X: Matrix) -> tuple[Gram, Kernel]:
        """Create a driver-side Gram of the ascending `rows`, and its kernel in `dtype`."""
