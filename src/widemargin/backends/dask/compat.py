"""The adapter for Dask's private APIs. No other module uses them.

They can change in any release, so pyproject.toml bounds Dask from above.
"""

from __future__ import annotations

from typing import Any

from dask.base import get_scheduler


def get_client() -> Any:
    """Return the distributed Client that runs tasks, or None for the local scheduler."""
    return getattr(get_scheduler(), "__self__", None)


def is_row_wise(frame: Any) -> bool:
    """Return whether the rows of `frame`, and their order, are independent of partitioning."""
    from dask.dataframe.dask_expr._expr import DropnaFrame, Elemwise, Filter
    from dask.dataframe.dask_expr.io import IO

    return all(isinstance(step, IO | Elemwise | Filter | DropnaFrame) for step in frame.expr.walk())


def is_partition_wise(frame: Any) -> bool:
    """Return whether `frame` is computed without moving rows between partitions."""
    from dask.dataframe.dask_expr._expr import Blockwise
    from dask.dataframe.dask_expr.io import IO

    return all(isinstance(step, IO | Blockwise) for step in frame.expr.walk())
