"""A directory's table, with each file read and held by a worker."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
from dask.sizeof import sizeof

from widemargin.backends.dask.shards import Shards
from widemargin.core.arrays import Array, compute_offsets, split_rows
from widemargin.core.writing import AnyPath
from widemargin.io.dataset import Dataset, FileError, Layout
from widemargin.workbench.datasets.concatenation import (
    MultiFileDataset,
    concatenate_datasets,
    summarize_files,
    take_rows,
)
from widemargin.workbench.datasets.files import DataFile, get_absolute_path, list_data_files
from widemargin.workbench.datasets.loading import Source
from widemargin.workbench.datasets.row_counters import find_counter_columns, intersect_counters
from widemargin.workbench.datasets.schema import (
    get_schema,
    merge_schemas,
    read_schema,
    read_with_layout,
    resolve_column_numbers,
    try_read_file,
)
from widemargin.workbench.preprocessing.targets import get_column

_BLOCK_VALUE_COUNT = 2**23


@sizeof.register(Dataset)
def _get_byte_count(data: Dataset) -> int:
    """Tell Dask the size of a Dataset, so that a worker can spill it to disk."""
    return sizeof(data.table) + sizeof(data.matrix) + sizeof(data.lines)


class _FileSummary(NamedTuple):
    first_row: Dataset
    row_count: int
    byte_count: int
    counters: frozenset[str] | None


def _summarize_file(data: Dataset | None) -> _FileSummary | None:
    if data is None:
        return None
    first_row = take_rows(data, np.arange(1))
    counters = find_counter_columns(data.table)
    return _FileSummary(first_row, len(data), _get_byte_count(data), counters)


def check_file_exists(file: DataFile) -> DataFile:
    """Return `file` if it exists on the worker that runs this function."""
    if not file.path.exists():
        raise FileError(file.path, "a worker cannot find it; every machine needs it at this path")
    return file


def list_shared_files(source: object) -> tuple[list[DataFile], list[str]]:
    """Return `parts_of(source)` with absolute paths, for the workers to read."""
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a cluster reads files or directories, not a {type(source).__name__}")
    path = get_absolute_path(source)
    path.stat()  # Raises FileNotFoundError here rather than on a worker.
    return list_data_files(path)


def _select_column(data: Dataset, name: str) -> Dataset:
    return replace(data, table=get_column(data, name).to_frame(name), matrix=None, lines=None)


def _apply_to_rows(
    data: Dataset, rows: Array, function: Callable[..., Any], *arguments: Any
) -> Any:
    return function(take_rows(data, rows), *arguments)


@dataclass(frozen=True)
class ShardedTable:
    """`files` holds a Dataset for each non-empty file, and `offsets` delimits their rows.

    `head` is the first row, with the path, names, layout and notes of the whole table.
    """

    files: Shards
    offsets: Array
    head: MultiFileDataset
    byte_count: int

    @classmethod
    def read(cls, source: Source, like: Layout | None, options: dict[str, Any]) -> Self:
        """Read a directory as `read_directory` does, or a single file."""
        data_files, notes = list_shared_files(source)
        file_shards = Shards.from_values(data_files).map(check_file_exists)
        options = resolve_column_numbers(
            options, lambda unchecked: file_shards.map(read_schema, unchecked).collect()
        )
        initial_data = Shards.from_values([None] * len(data_files))
        layout = like
        if not like:
            initial_data = file_shards.map(try_read_file, options).persist()
            schemas = initial_data.map(get_schema).collect()
            layout = merge_schemas(schemas, options.get("lenient_columns", ()))
        files = file_shards.map(read_with_layout, initial_data, layout, options).persist()
        del initial_data  # Lets the workers release the files that were read again.
        file_summaries = files.map(_summarize_file).collect()
        summaries = {index: summary for index, summary in enumerate(file_summaries) if summary}
        path = get_absolute_path(cast(AnyPath, source))
        first_rows = [summary.first_row for summary in summaries.values()]
        names, all_notes = summarize_files(path, first_rows, like, notes)
        _, row_counts, byte_counts, counters = zip(*summaries.values(), strict=True)
        combined = concatenate_datasets(
            path, first_rows, names, notes=all_notes, counters=intersect_counters(counters)
        )
        head: Any = take_rows(combined, np.arange(1))
        return cls(
            files.take(summaries), compute_offsets(np.array(row_counts)), head, sum(byte_counts)
        )

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def transform(self, function: Callable[..., Dataset], *arguments: Any) -> Self:
        """Apply function(dataset, *arguments) to each file now, so that errors are raised here."""
        files = self.files.map(function, *arguments).persist()
        files.map(len).collect()
        return replace(self, files=files)

    def _concatenate(self, datasets: list[Dataset], names: Sequence[str]) -> MultiFileDataset:
        fields = {key: getattr(self.head, key) for key in ("names", "notes", "counters")}
        return concatenate_datasets(self.head.path, datasets, names, **fields)

    def fetch_column(self, name: str) -> MultiFileDataset:
        """Fetch one whole column, with the row weights, into this process."""
        return self._concatenate(self.files.map(_select_column, name).collect(), [name])

    def _iter_blocks(self, rows: Array, width: float) -> Iterator[tuple[int, Array]]:
        rows_by_file = np.split(rows, rows.searchsorted(self.offsets[1:-1]))
        for file_index, file_rows in enumerate(rows_by_file):
            for chunk in split_rows(len(file_rows), width, _BLOCK_VALUE_COUNT if width else 2**62):
                yield file_index, file_rows[chunk] - self.offsets[file_index]

    def map(
        self, rows: Array, width: float, function: Callable[..., Any], *arguments: Any
    ) -> tuple[Shards, list[int]]:
        """Apply function(dataset, *arguments) to blocks of `rows`; return the results and sizes.

        `rows` must ascend. `width` is the number of output values per row, or 0 for one block per
        file.
        """
        file_indices, blocks = zip(*self._iter_blocks(rows, width), strict=True)
        files = self.files.take(file_indices)
        results = files.map(_apply_to_rows, Shards.from_values(blocks), function, *arguments)
        return results, [len(block) for block in blocks]

    def __getitem__(self, rows: Array) -> MultiFileDataset:
        """Fetch the ascending `rows` into this process."""
        file_indices, blocks = zip(*self._iter_blocks(rows, 0), strict=True)
        datasets = (
            self.files.take(file_indices).map(take_rows, Shards.from_values(blocks)).collect()
        )
        return self._concatenate(datasets, list(self.head.table.columns))
