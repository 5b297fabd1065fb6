"""Select rows of a Dataset, and concatenate the Datasets of a directory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array
from widemargin.core.writing import AnyPath
from widemargin.io.dataset import NO_ROWS_MESSAGE, Dataset, EmptyFileError, FileError, Layout
from widemargin.workbench.datasets.files import get_absolute_path, list_data_files
from widemargin.workbench.datasets.row_counters import find_counter_columns, intersect_counters
from widemargin.workbench.datasets.schema import (
    get_schema,
    merge_schemas,
    read_schema,
    read_with_layout,
    resolve_column_numbers,
    try_read_file,
)
from widemargin.workbench.formatting import format_columns, format_count

_MAX_LINES = np.int64(2**40)


@dataclass(frozen=True, eq=False)
class MultiFileDataset(Dataset):
    """Rows from several files. `counters` has the columns that only number the rows.

    `line_keys` ascend with each row's file and line, and are None if the files have no lines.
    """

    counters: frozenset[str] = frozenset()
    line_keys: Array | None = field(default=None, repr=False)


def get_weights(data: Dataset) -> Array:
    return np.ones(len(data)) if data.weights is None else data.weights


def take_rows(data: Dataset, rows: Array) -> Dataset:
    """Return a Dataset of the ascending `rows`."""
    if len(rows) == len(data):
        return data
    arrays = {name: getattr(data, name) for name in ("matrix", "weights", "lines")}
    selected = {name: values[rows] for name, values in arrays.items() if values is not None}
    table = data.table.iloc[rows].reset_index(drop=True)
    return replace(data, table=table, verbatim=None, **selected)


def _get_common_columns(datasets: Sequence[Dataset], like: Layout | None) -> list[str]:
    """Return the columns common to all files.

    A column that only some files have is a FileError, unless `like` lacks it.
    """
    first_paths = {name: data.path for data in datasets[::-1] for name in data.table.columns}
    expected = pd.Index([name for name in first_paths if not like or name in like.names])
    common = datasets[0].table.columns
    for data in datasets:
        if absent := expected.difference(data.table.columns, sort=False).tolist():
            columns = format_columns(absent)
            other = first_paths[absent[0]].name
            remedy = "give every file the same columns"
            raise FileError(data.path, f"it lacks the {columns} of {other}; {remedy}")
        common = common.intersection(data.table.columns, sort=False)
    return common.tolist()


def merge_notes(notes: Iterable[tuple[Path, str]]) -> list[str]:
    """Merge the notes that differ only in the name of their file."""
    by_template: dict[str, dict[Path, str]] = defaultdict(dict)
    for path, note in notes:
        by_template[note.replace(path.name, "")][path] = note
    return [
        f"{first} The same applies to {format_count(len(rest), 'other file')}." if rest else first
        for first, *rest in (by_path.values() for by_path in by_template.values())
    ]


def concatenate_datasets(
    path: Path, datasets: Sequence[Dataset], columns: Sequence[str], **overrides: Any
) -> MultiFileDataset:
    """Concatenate `columns` of Datasets that share a layout. `overrides` replaces fields."""
    fields: Any = {name: getattr(datasets[0], name) for name in Dataset.__dataclass_fields__}
    if len(datasets) > 1:
        tables = [data.table[columns] for data in datasets]
        fields["table"] = pd.concat(tables, ignore_index=True)
        if datasets[0].verbatim is not None:
            fields["verbatim"] = pd.concat([data.verbatim for data in datasets], ignore_index=True)
        if any(data.weights is not None for data in datasets):
            fields["weights"] = np.concatenate([get_weights(data) for data in datasets])
        fields["names"] = tuple(columns)
    return MultiFileDataset(**fields | {"path": path, "lines": None} | overrides)


def summarize_files(
    path: Path, datasets: Sequence[Dataset], like: Layout | None, notes: Sequence[str]
) -> tuple[list[str], tuple[str, ...]]:
    """Return a directory's columns and notes. The first row of each file is sufficient."""
    if not datasets:
        raise EmptyFileError(path, NO_ROWS_MESSAGE)
    if len(datasets) > 1 and any(data.kind != "table" for data in datasets):
        raise FileError(path, "only tables are joined, not sparse or IDX files; name one file")
    file_notes = merge_notes((data.path, note) for data in datasets for note in data.notes)
    if path.is_dir():
        count = format_count(len(datasets), "file")
        notes = [f"{path.name} is read as one table, from {count}.", *notes]
    indices = {name: index for index, name in enumerate(datasets[0].layout.names)}
    names = _get_common_columns(datasets, like)
    names.sort(key=lambda name: indices.get(name, len(indices)))
    return names, (*notes, *file_notes)


def _get_line_keys(datasets: Sequence[Dataset | None]) -> Array | None:
    if all(data is None or data.lines is None for data in datasets):
        return None
    return np.concatenate(
        [
            index * _MAX_LINES + (np.arange(len(data)) if data.lines is None else data.lines)
            for index, data in enumerate(datasets)
            if data is not None
        ]
    )


def read_directory(
    source: AnyPath, like: Layout | None, options: dict[str, Any]
) -> MultiFileDataset:
    """Read all files of a directory as one table. `options` are those of `widemargin.read`."""
    path = get_absolute_path(source)
    files, notes = list_data_files(source)
    options = resolve_column_numbers(
        options, lambda read_options: [read_schema(file, read_options) for file in files]
    )
    initial_data = [None if like else try_read_file(file, options) for file in files]
    lenient_columns = options.get("lenient_columns", ())
    layout = like or merge_schemas([get_schema(data) for data in initial_data], lenient_columns)
    pairs = zip(files, initial_data, strict=True)
    file_datasets = [read_with_layout(*pair, layout, options) for pair in pairs]
    datasets = list(filter(None, file_datasets))
    names, all_notes = summarize_files(path, datasets, like, notes)
    counters = intersect_counters(find_counter_columns(data.table) for data in datasets)
    fields = {"notes": all_notes, "counters": counters, "line_keys": _get_line_keys(file_datasets)}
    return concatenate_datasets(path, datasets, names, **fields)
