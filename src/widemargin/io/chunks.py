"""Chunks of rows as a format reader yields them, before type inference and column matching."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from widemargin.core.arrays import Array, Matrix
from widemargin.core.executor import DaemonThreadExecutor
from widemargin.io import limits
from widemargin.io.dataset import Layout

_MAX_THREADS = 8  # With more, the thread that reads the file is the bottleneck.


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a file. `layout` holds the format's own metadata, such as image shape."""

    names: Sequence[str]  # One per column. A table's names may be blank or duplicated.
    columns: list[pa.ChunkedArray]
    n_rows: int
    layout: Layout
    # Strings from an "untyped" format may represent any type. A "typed" format also has numeric
    # columns. "declared" strings are text, whatever their content.
    string_origin: Literal["untyped", "typed", "declared"] = "untyped"
    separator: str = ","
    matrix: Matrix = None
    matrix_columns: Sequence[str] = ()
    weights: Array | None = None
    lines: Array | None = None
    first_row: int = 0  # The offset in the file, for formats without line numbers.
    # The line numbers of rows whose cells are all empty. They are not in `columns`.
    empty_lines: tuple[int, ...] = ()
    # Column index -> line number of its first spreadsheet formula that has no stored result.
    uncomputed_formulas: Mapping[int, int] = field(default_factory=dict)


def to_arrow_column(values: Any, type: pa.DataType | None = None) -> pa.ChunkedArray:
    array = pa.array(values, type, from_pandas=True)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def to_string_columns(cells: list[str], width: int) -> list[pa.ChunkedArray]:
    """Convert row-major `cells` to `width` string columns."""
    return [to_arrow_column(cells[index::width], pa.string()) for index in range(width)]


def map_threaded[Result](
    function: Callable[[Any], Result], items: Iterable[Any]
) -> Iterator[Result]:
    """Lazily map `function` over `items` in order, on a thread pool with bounded lookahead."""
    n_threads = min(pa.cpu_count(), _MAX_THREADS)
    with DaemonThreadExecutor(n_threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > n_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _stack_rows(matrices: list[Matrix]) -> Matrix:
    if isinstance(matrices[0], np.ndarray):
        return np.concatenate(matrices)
    from scipy import sparse

    width = max(matrix.shape[1] for matrix in matrices)
    for matrix in matrices:
        matrix.resize(matrix.shape[0], width)
    return sparse.vstack(matrices, format="csr")


def concatenate_chunks(path: Path, chunks: Iterable[Chunk]) -> Chunk:
    """Concatenate `chunks`, checking the cell limit as each one is read."""
    collected = []
    n_rows = 0
    for chunk in chunks:
        collected.append(chunk)
        n_rows += chunk.n_rows
        limits.check_count(path, n_rows * len(chunk.columns), limits.MAX_CELLS, "cells or more")
    first = collected[0]
    if len(collected) == 1:
        return first
    columns = [
        pa.chunked_array([array for part in parts for array in part.chunks], parts[0].type)
        for parts in zip(*(chunk.columns for chunk in collected), strict=True)
    ]
    fields: dict[str, Any] = {"columns": columns, "n_rows": n_rows}
    fields["empty_lines"] = tuple(line for chunk in collected for line in chunk.empty_lines)
    for name in ("matrix", "lines"):
        if getattr(first, name) is not None:
            fields[name] = _stack_rows([getattr(chunk, name) for chunk in collected])
    if any(chunk.weights is not None for chunk in collected):
        weights = [np.ones(c.n_rows) if c.weights is None else c.weights for c in collected]
        fields["weights"] = np.concatenate(weights)
    return replace(first, **fields)
