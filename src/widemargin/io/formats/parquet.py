"""The reader of Parquet files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import compute_offsets
from widemargin.io import limits
from widemargin.io.chunks import Chunk
from widemargin.io.dataset import NO_ROWS_MESSAGE, EmptyFileError, FileError, Layout
from widemargin.io.formats.arrow_types import (
    NO_USABLE_COLUMNS,
    describe_omission,
    find_unsupported_content,
    simplify_column,
)
from widemargin.io.source import Source
from widemargin.io.strings import to_strings

_BATCH_CELLS = 2**20
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1") and not head[4:5].isalnum() and head[4:5] not in b",;\t\r\n "


def _count_leaves(data_type: pa.DataType) -> int:
    """Return the number of Parquet columns that store one Arrow field."""
    data_type = getattr(data_type, "storage_type", data_type)
    return sum(_count_leaves(data_type.field(k).type) for k in range(data_type.num_fields)) or 1


class _ParquetReader:
    """Reads the top-level fields of a Parquet file by index, since their names may repeat."""

    def __init__(self, source: Source) -> None:
        from pyarrow import parquet

        # Converting a period registers pandas's extension types. Otherwise they read as integers.
        pa.array(pd.array([], "period[M]"))
        self._source = source
        content = source.get_seekable()
        self._file_size = (
            content.stat().st_size if isinstance(content, Path) else content.getbuffer().nbytes
        )
        # In nanoseconds, the default for INT96, years past 2262 overflow.
        open_file = partial(parquet.ParquetFile, content, coerce_int96_timestamp_unit="us")
        file = open_file()
        self.schema, metadata = file.schema_arrow, file.metadata
        self._leaf_offsets = compute_offsets(np.array([_count_leaves(f.type) for f in self.schema]))
        self._row_groups = [metadata.row_group(k) for k in range(metadata.num_row_groups)]
        self.row_count = sum(group.num_rows for group in self._row_groups)
        byte_count = sum(group.total_byte_size for group in self._row_groups)
        cell_count = self.row_count * len(self.schema)
        limits.check_expansion(source.path, self._file_size, max(cell_count, byte_count))
        limits.check_count(source.path, len(self.schema), limits.MAX_DENSE_COLUMNS, "columns")
        if not source.is_streamed:
            limits.check_count(source.path, cell_count, limits.MAX_CELLS, "cells")
        # Strings stay encoded until their full size is known: one long value can fill every row.
        string_leaves = [
            int(self._leaf_offsets[index])
            for index, field in enumerate(self.schema)
            if not field.type.num_fields and re.match("(large_)?(string|binary)", str(field.type))
        ]
        self._reader = open_file(read_dictionary=string_leaves).reader

    def _iter_batches(self, indices: list[int]) -> Iterator[pa.RecordBatch]:
        leaves = [leaf for k in indices for leaf in range(*self._leaf_offsets[k : k + 2])]
        batch_size = max(_BATCH_CELLS // len(indices), 1000)
        row_groups = range(len(self._row_groups))
        yield from self._reader.iter_batches(batch_size, row_groups, column_indices=leaves)

    def select_fields(self) -> list[int]:
        """Return the indices of the fields that can be table columns, and note the others."""
        source = self._source
        indices = []
        for index, field in enumerate(self.schema):
            if _UNNAMED_INDEX.fullmatch(field.name):
                continue
            arrays = (batch.column(0) for batch in self._iter_batches([index]))
            if content := find_unsupported_content(field.type, arrays):
                source.notes.append(describe_omission(source.path, field.name, content))
            else:
                indices.append(index)
        return indices

    def iter_columns(self, indices: list[int]) -> Iterator[list[pa.ChunkedArray]]:
        """Yield the columns of each batch of rows."""
        path = self._source.path
        row_count = string_size = 0
        for batch in self._iter_batches(indices):
            batch.validate(full=True)
            row_count += batch.num_rows
            columns = []
            for index, array in zip(indices, batch.columns, strict=True):
                if pa.types.is_dictionary(array.type):
                    sizes = pc.binary_length(to_strings(array.dictionary)).take(array.indices)
                    string_size += pc.sum(sizes).as_py() or 0
                    limits.check_expansion(path, self._file_size, string_size // 8)
                    if not self._source.is_streamed:
                        limits.check_count(
                            path, string_size, limits.MAX_FILE_BYTES, "bytes or more"
                        )
                    if not pa.types.is_dictionary(self.schema.field(index).type):
                        array = to_strings(array.dictionary).take(array.indices)
                columns.append(pa.chunked_array([array]))
            yield columns
        if row_count != self.row_count:
            raise pa.ArrowInvalid("its rows are not as many as it states")


def _list_index_columns(schema: pa.Schema) -> list[Any]:
    with suppress(ValueError, TypeError, LookupError):  # Only pandas writes this metadata.
        return list(schema.pandas_metadata["index_columns"])
    return []


def read_parquet(source: Source) -> Iterator[Chunk]:
    path = source.path
    first_row = 0
    try:
        reader = _ParquetReader(source)
        if not reader.row_count or not len(reader.schema):
            raise EmptyFileError(path, NO_ROWS_MESSAGE)
        if not (indices := reader.select_fields()):
            raise FileError(path, NO_USABLE_COLUMNS)
        all_names, index_names = reader.schema.names, _list_index_columns(reader.schema)
        # pandas stores an index last, where it would be the default target. It goes first.
        order = sorted(range(len(indices)), key=lambda k: all_names[indices[k]] not in index_names)
        names = [all_names[indices[k]] for k in order]
        for batch in reader.iter_columns(indices):
            columns = [
                simplify_column(path, n, batch[k]) for n, k in zip(names, order, strict=True)
            ]
            yield Chunk(names, columns, len(batch[0]), Layout(), "typed", first_row=first_row)
            first_row += len(batch[0])
    except (pa.ArrowException, OSError, KeyError, UnicodeError) as error:
        problem = f"the Parquet data is cut off or corrupt ({str(error).splitlines()[0]})"
        raise FileError(path, problem) from error
