"""Convert between Dask collections and blocks of rows, always in the same row order."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias
from scipy import sparse
from sklearn.utils.extmath import row_norms

from widemargin.backends.dask.compat import get_client, is_partition_wise, is_row_wise
from widemargin.backends.dask.matrix import ShardedMatrix
from widemargin.backends.dask.shards import Shards
from widemargin.core.arrays import Array, Matrix, compute_offsets, stack_rows
from widemargin.core.extrema import find_largest_entry


def _make_row_order_deterministic() -> None:
    """Make Dask return the rows of a sort, join or shuffle in one order from now on.

    By default, the optimizer partitions each column selection differently, and the local shuffle
    gives a new order every time. The user computes `y` separately, for example inside a metric,
    and pairs it with predictions by position. Only process-wide options reach that computation.
    """
    options: dict[str, object] = {"optimization.tune.active": False}
    if not get_client():
        options["dataframe.shuffle.method"] = "tasks"
    if any(dask.config.get(key, None) != value for key, value in options.items()):
        dask.config.set(options)
        warnings.warn(
            f"widemargin set the Dask options {options} for this process, because the row order "
            "of a sorted, joined or shuffled DataFrame otherwise differs between X and y. To "
            "avoid this, persist() the DataFrame first, or set these options yourself.",
            stacklevel=1,
        )


def _get_partitions(frame: Any) -> list[Delayed]:
    if not is_partition_wise(frame):
        _make_row_order_deterministic()
    partitions = frame.to_delayed(optimize_graph=is_row_wise(frame))
    # `from_delayed` leaves aliases with the wrong key, on which the array optimizer fails.
    tasks = {
        key: Alias(key, task.target) if isinstance(task, Alias) else task
        for key, task in partitions[0].dask.items()
    }
    layer = f"rows-{partitions[0].key[0]}"
    graph = HighLevelGraph.from_collections(layer, tasks)
    return [Delayed(partition.key, graph, layer=layer) for partition in partitions]


def get_row_blocks(data: Any) -> Shards:
    """Return a Dask array, DataFrame or Series as blocks of whole rows."""
    if isinstance(data, da.Array):
        whole_rows = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
        return Shards(list(whole_rows.to_delayed().ravel()))
    return Shards(_get_partitions(data))


def get_meta(data: Any) -> Any:
    """Return an empty in-memory object with the type and columns of a block of `data`."""
    if isinstance(data, da.Array):
        return da.utils.meta_from_array(data)
    from dask.dataframe.utils import make_meta

    return make_meta(data)


def to_dask_array(blocks: Shards, sizes: Any, row_shape: tuple[int, ...], meta: Any) -> da.Array:
    arrays = [
        da.from_delayed(block, (size, *row_shape), meta=meta)
        for block, size in zip(blocks.partitions, sizes, strict=True)
    ]
    return da.concatenate(arrays)


def _drop_index(block: Any) -> Any:
    return block if isinstance(block, np.ndarray) else block.reset_index(drop=True)


def gather_rows(data: Any) -> Any:
    """Bring `data` to the driver. `compute` would first join them on one worker."""
    blocks = get_row_blocks(data).map(_drop_index).collect()
    if isinstance(data, da.Array):
        return np.concatenate(blocks)
    return pd.concat([block for block in blocks if len(block)] or blocks, ignore_index=True)


def create_zero_row(X: Any) -> Any:
    """Return a row of zeros with the columns of `X`, to validate them without computing `X`."""
    if X.ndim != 2:
        raise ValueError(f"Expected a 2D Dask array or a DataFrame, but X is {X.ndim}D.")
    zeros = np.zeros((1, X.shape[1]))
    return zeros if isinstance(X, da.Array) else pd.DataFrame(zeros, columns=X.columns)


class _BlockSummary(NamedTuple):
    n_rows: int
    n_bytes: int
    extreme_indices: Array
    extremes: Matrix


def _validate_nonempty(block: Any, validate: Callable[[Any], Matrix]) -> Matrix | None:
    return validate(block) if block.shape[0] else None


def _summarize_block(block: Matrix | None) -> _BlockSummary | None:
    if block is None:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        rows = np.unique([find_largest_entry(block)[0], row_norms(block, squared=True).argmax()])
    n_bytes = block.data.nbytes + block.indices.nbytes if sparse.issparse(block) else block.nbytes
    return _BlockSummary(block.shape[0], n_bytes, rows, block[rows])


def to_sharded_matrix(X: Any, validate: Callable[[Any], Matrix]) -> ShardedMatrix:
    """Compute and `validate` each block of `X` on its worker, and drop empty blocks."""
    blocks = get_row_blocks(X).map(_validate_nonempty, validate).persist(np.inf)  # Of unknown size.
    summaries = blocks.map(_summarize_block).collect()
    nonempty = {index: summary for index, summary in enumerate(summaries) if summary}
    if not nonempty:
        raise ValueError("Found a Dask collection with 0 rows, while a minimum of 1 is required.")
    sizes, n_bytes, local_indices, extremes = zip(*nonempty.values(), strict=True)
    offsets = compute_offsets(np.array(sizes))
    indices = [start + local for start, local in zip(offsets[:-1], local_indices, strict=True)]
    blocks = blocks.take(nonempty).persist(sum(n_bytes))
    return ShardedMatrix(
        blocks, offsets, sum(n_bytes), stack_rows(list(extremes)), np.concatenate(indices)
    )


def _call_method(block: Any, estimator: Any, name: str, empty_result: Array) -> Array:
    return getattr(estimator, name)(block) if block.shape[0] else empty_result


def map_method(estimator: Any, name: str, X: Any) -> da.Array:
    """Return the results of the method `name` on each block of `X`, as a lazy Dask array."""
    empty_result = getattr(estimator, name)(create_zero_row(X))[:0]
    blocks = get_row_blocks(X)
    # The estimator may be refitted before the result is computed.
    results = blocks.map(_call_method, copy(estimator), name, empty_result)
    if isinstance(X, da.Array) and not np.isnan(X.shape[0]):
        sizes = X.chunks[0]
    else:  # Every metric needs the length of the result, which justifies a pass.
        sizes = [shape[0] for shape in blocks.map(np.shape).collect()]
    return to_dask_array(results, sizes, empty_result.shape[1:], empty_result)
