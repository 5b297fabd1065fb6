"""The reader of pandas DataFrames."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from widemargin.io.chunks import Chunk, to_arrow_column
from widemargin.io.dataset import FileError, Layout
from widemargin.io.formats.arrow_types import (
    NO_USABLE_COLUMNS,
    convert_to_strings,
    describe_omission,
    find_unsupported_content,
    simplify_column,
)
from widemargin.io.inference.header import make_names_unique


def _to_arrow(series: pd.Series) -> pa.ChunkedArray:
    with suppress(pa.ArrowException, OverflowError, TypeError):
        column = to_arrow_column(series.sparse.to_dense() if _is_sparse(series.dtype) else series)
        if not isinstance(getattr(column.type, "value_type", column.type), pa.ExtensionType):
            return column
    # Mixed numbers and text, or pandas periods and intervals.
    return convert_to_strings(series)


def _is_sparse(dtype: object) -> bool:
    return isinstance(dtype, pd.SparseDtype)


def frame_to_chunk(path: Path, frame: pd.DataFrame, notes: list[str]) -> Chunk:
    """Convert `frame` to a chunk. Sparse columns with a fill value of zero form the matrix."""
    names = make_names_unique([str(name) for name in frame.columns])
    frame = frame.set_axis(names, axis=1)
    in_matrix = np.array([_is_sparse(t) and t.fill_value == 0 for t in frame.dtypes], bool)
    table = frame.iloc[:, ~in_matrix] if in_matrix.any() else frame
    columns = {}
    omitted = set()
    for name, series in table.items():
        column = _to_arrow(series)
        if content := find_unsupported_content(column.type, column.chunks):
            notes.append(describe_omission(path, name, content))
            omitted.add(name)
        else:
            columns[name] = simplify_column(path, name, column)
    if len(omitted) == len(names):
        raise FileError(path, NO_USABLE_COLUMNS)
    if not in_matrix.any():
        return Chunk(list(columns), list(columns.values()), len(frame), Layout(), "typed")
    return Chunk(
        list(columns),
        list(columns.values()),
        len(frame),
        Layout("sparse", tuple(name for name in names if name not in omitted)),
        "typed",
        matrix=frame.iloc[:, in_matrix].sparse.to_coo().tocsr().astype(np.float64),
        matrix_columns=tuple(
            name for name, is_sparse in zip(names, in_matrix, strict=True) if is_sparse
        ),
    )
