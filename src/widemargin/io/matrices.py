"""Align the columns of a chunk's matrix with those of the training data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from widemargin.core.arrays import CsrMatrix, to_dense
from widemargin.io import limits
from widemargin.io.chunks import Chunk, to_arrow_column
from widemargin.io.dataset import FileError, Layout
from widemargin.io.inference.column_types import ColumnParser


def _has_serial_numbers(matrix: CsrMatrix) -> bool:
    """Whether every row of a CSR matrix starts with an entry at index 0."""
    return bool(np.diff(matrix.indptr).all() and not matrix.indices[matrix.indptr[:-1]].any())


def _is_precomputed_kernel(matrix: CsrMatrix) -> bool:
    """Whether the rows are in LIBSVM's precomputed format: 0:i, then K(i, j) at each index j.

    A zero-based file may also have a counter at index 0, so the rest must be symmetric.
    """
    if matrix.shape[0] < 2 or not _has_serial_numbers(matrix):
        return False
    serial_numbers = matrix.data[matrix.indptr[:-1]]
    if np.isnan(serial_numbers).all():  # Written as 0:?
        return True
    is_index = np.isin(serial_numbers, np.arange(1, matrix.shape[1])).all()
    if not is_index or len(np.unique(serial_numbers)) < len(serial_numbers):
        return False
    kernel = matrix[:, serial_numbers.astype(np.intp)]
    # The tolerance allows for values printed to six digits.
    return bool(
        kernel.diagonal().any() and abs(kernel - kernel.T).max() <= 1e-5 * abs(kernel).max()
    )


def align_numbered_columns(chunk: Chunk, like: Layout | None, parser: ColumnParser) -> Chunk:
    """Name the columns of a LIBSVM or IDX chunk, using the index base and width of `like`."""
    layout, path = chunk.layout, parser.path
    matrix: CsrMatrix = chunk.matrix  # Dense only for IDX, where it is passed through.
    if like and (like.kind != layout.kind or like.names[1:]):
        format_name = "a LIBSVM" if layout.kind == "sparse" else "an IDX"
        raise FileError(path, f"it is {format_name} file, but the training file was not")
    if like and like.image_shape != layout.image_shape:
        actual, expected = (" x ".join(map(str, item.image_shape)) for item in (layout, like))
        raise FileError(path, f"its images are {actual}, but in training they were {expected}")
    if layout.kind == "sparse":
        from scipy import sparse

        base = int(matrix.nnz > 0 and matrix.indices.min() > 0)
        if not like and _is_precomputed_kernel(matrix):
            base = 1
            parser.notes.append(
                f"{path.name} is a precomputed kernel matrix; its serial numbers are left out."
            )
        layout = like or replace(layout, base=base, width=matrix.shape[1] - base)
        values, offsets = matrix.data, matrix.indptr
        indices = matrix.indices - layout.base
        if (is_out_of_range := (indices < 0) | (indices >= layout.width)).any():
            if like:
                parser.notes.append(
                    f"Values in columns that training lacked are left out of {path.name}."
                )
            offsets = offsets - np.flatnonzero(is_out_of_range).searchsorted(offsets)
            values, indices = values[~is_out_of_range], indices[~is_out_of_range]
        dtype = np.int32 if len(values) < 2**31 else np.int64
        csr_arrays = (values, indices.astype(dtype, copy=False), offsets.astype(dtype, copy=False))
        matrix = sparse.csr_array(csr_arrays, (chunk.n_rows, layout.width))
    return replace(chunk, matrix=matrix, matrix_columns=layout.numbered_columns, layout=layout)


def align_named_columns(chunk: Chunk, like: Layout, parser: ColumnParser) -> Chunk:
    """Move each named column to the table or the matrix, whichever holds it in `like`."""
    if like.kind == "table" and chunk.matrix is None:
        return chunk
    table = dict(zip(chunk.names, chunk.columns, strict=True))
    positions = {name: k for k, name in enumerate(chunk.matrix_columns)}
    expected: Sequence[str] = like.numbered_columns
    missing_name = next((n for n in expected if n not in positions and n not in table), None)
    if missing_name:
        raise FileError(parser.path, f"it lacks the column {missing_name!r} of the training file")
    if like.kind == "sparse" and not like.width:
        numeric = (
            name for name, dtype in zip(like.names, like.types, strict=True) if dtype == "number"
        )
        expected = tuple(name for name in numeric if name in positions or name in table)
    if chunk.matrix is not None and expected == chunk.matrix_columns:
        return chunk

    to_table = sorted(
        set(like.names).intersection(positions).difference(expected), key=positions.__getitem__
    )
    if to_table:
        limits.check_count(parser.path, chunk.n_rows * len(to_table), limits.MAX_CELLS, "cells")
        dense = to_dense(chunk.matrix[:, [positions[name] for name in to_table]].T)
        table |= dict(zip(to_table, map(to_arrow_column, dense), strict=True))
    matrix = None
    if like.kind != "table":
        to_matrix = [name for name in expected if name not in positions]
        moved = replace(chunk, names=to_matrix, columns=[table.pop(name) for name in to_matrix])
        numbers = list(parser.parse_columns(moved, dict.fromkeys(to_matrix, "number")).values())
        matrix = np.array(numbers, np.float64).reshape(len(to_matrix), chunk.n_rows).T
        if like.kind == "sparse" or positions:
            from scipy import sparse

            blocks = [chunk.matrix] if positions else []
            blocks.append(sparse.csr_array(matrix))
            positions |= {name: k for k, name in enumerate(to_matrix, len(positions))}
            matrix = sparse.hstack(blocks, format="csr")[:, [positions[name] for name in expected]]
            matrix = matrix.sorted_indices() if like.kind == "sparse" else matrix.toarray()
    names, columns = list(table), list(table.values())
    return replace(chunk, names=names, columns=columns, matrix=matrix, matrix_columns=expected)
