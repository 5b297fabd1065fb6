"""Convert a path, Dataset or DataFrame to a validated Dataset."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.core.arrays import Array
from widemargin.core.writing import AnyPath
from widemargin.io.dataset import Dataset, FileError, Layout, resolve_column
from widemargin.io.inference.header import match_names
from widemargin.io.inference.units import check_units
from widemargin.io.reading import from_frame, read
from widemargin.workbench.datasets.concatenation import MultiFileDataset, read_directory
from widemargin.workbench.datasets.files import is_directory
from widemargin.workbench.datasets.percentages import check_percentages, get_reader_options
from widemargin.workbench.formatting import format_columns, format_suggestion
from widemargin.workbench.settings import Settings, to_column_names

type Source = Dataset | pd.DataFrame | AnyPath

_TYPING_OPTIONS = "text_columns", "lenient_columns", "strict_columns"  # `from_frame` takes these.
_MAX_MAGNITUDE = 1e150  # The square of a larger one would overflow in scaling.


@dataclass(frozen=True, eq=False)
class _FilteredDataset(Dataset):
    """`row_indices` has each row's index among all the file's rows."""

    row_indices: Array = field(kw_only=True, repr=False)


@dataclass(frozen=True, eq=False)
class _FilteredMultiFileDataset(_FilteredDataset, MultiFileDataset):
    """A directory whose empty rows are left out."""


@dataclass(frozen=True, eq=False)
class TimeIndexedDataset(Dataset):
    """A DataFrame whose index holds times. They may order the folds, but are not an input."""

    times: Array = field(kw_only=True, repr=False)


def load_dataset(
    source: Source,
    like: Layout | None = None,
    labels: AnyPath | None = None,
    verbatim: Sequence[str] = (),
    sheet: str | None = None,
    **read_options: Any,
) -> Dataset:
    """Load `source` as a Dataset. `read_options` are passed to `widemargin.read`."""
    typing_options = {key: read_options[key] for key in _TYPING_OPTIONS if key in read_options}
    if isinstance(source, pd.DataFrame):
        data = from_frame(source, like=like, **typing_options)
    elif isinstance(source, str | os.PathLike):
        options = {
            "labels": labels,
            "verbatim": to_column_names(verbatim),
            "sheet": sheet,
            **read_options,
        }
        if is_directory(source):
            return read_directory(source, like, options)
        data = read(source, like=like, **get_reader_options(options))
    elif not isinstance(source, Dataset):
        type_name = type(source).__name__
        raise TypeError(f"data must be a path, a Dataset or a DataFrame, not a {type_name}")
    elif like is None or source.layout == like or source.kind == "images":
        return source
    else:
        data = _retype(source, like, read_options.get("optional_column"), typing_options)
    return check_percentages(data, like, read_options)


def _retype(
    data: Dataset, like: Layout, optional_column: str | None, typing_options: dict[str, Any]
) -> Dataset:
    """Convert a Dataset that was read without `like` to the names and types of `like`."""
    frame, new_names = data.frame, dict[str, str]()
    if data.kind == "table":
        new_names = dict(zip(data.names, _match_names(data, like, optional_column), strict=True))
        frame = frame.rename(columns=new_names)
    # The frame's numbers have lost their units, so the reader cannot compare them.
    units = {new_names.get(name, name): unit for name, unit in data.layout.units or ()}
    used = typing_options.get("strict_columns")
    used_units = tuple(pair for pair in units.items() if used is None or pair[0] in used)
    check_units(replace(data, layout=replace(data.layout, units=used_units)), like)
    preserved_fields: Any = {name: getattr(data, name) for name in ("path", "weights", "lines")}
    retyped = from_frame(frame, like=like, **typing_options)
    return replace(retyped, columns_with_units=frozenset(units), **preserved_fields)


def _match_names(data: Dataset, like: Layout, optional_column: str | None) -> list[str]:
    """Return each column's name in `like`. Without a header, columns match by position."""
    if not data.layout.has_header:
        for names in (list(like.names), [name for name in like.names if name != optional_column]):
            if len(names) == len(data.names):
                return names
    return match_names(data.names, like.names)


def get_column_options(
    layout: Layout, encoders: Sequence[Any], target: str, *, is_scored: bool
) -> dict[str, Any]:
    """Return reader options for new rows, under which an unused column raises no type error.

    `encoders` may also be column groups. Unless `is_scored`, rows need no target, and rows whose
    values are all missing are kept.
    """
    options: dict[str, Any] = {"optional_column": target, "keep_empty_rows": not is_scored}
    if layout.kind == "table":
        inputs = [name for encoder in encoders for name in encoder.columns]
        options["strict_columns"] = [*inputs, target] if is_scored else inputs
    return options


def load_training_data(
    source: Source, settings: Settings, keep: Sequence[str] | None = None
) -> Dataset:
    """Read the training data into this process.

    Pass `keep`, the columns to copy, if the result has a row for each input row.
    """
    if settings.cluster is not None:
        raise ValueError("--cluster is for train, evaluate, compare, and predict with a model")
    data = load_dataset(source, verbatim=keep or (), **settings.read_options)
    fields = {name: getattr(data, name) for name in data.__dataclass_fields__}
    index = source.index if isinstance(source, pd.DataFrame) else None
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        return TimeIndexedDataset(**fields, times=np.where(index.isna(), -np.inf, index.asi8))
    if keep is not None and isinstance(data, MultiFileDataset) and is_directory(source):
        if data.line_keys is None:
            return data
        all_rows: Any = load_dataset(source, keep_empty_rows=True, **settings.read_options)
        row_indices = all_rows.line_keys.searchsorted(data.line_keys)
        return _FilteredMultiFileDataset(**fields, row_indices=row_indices)
    is_file = isinstance(source, str | os.PathLike) and Path(source).expanduser().is_file()
    if keep is None or data.lines is None or not is_file:  # A pipe cannot be read twice.
        return data
    if data.kind != "table" or (data.lines[0] <= 2 and (np.diff(data.lines) == 1).all()):
        return data  # No row was skipped.
    all_lines: Any = load_dataset(source, keep_empty_rows=True, **settings.read_options).lines
    if len(all_lines) == len(data):
        return data
    return _FilteredDataset(**fields, row_indices=all_lines.searchsorted(data.lines))


def get_row_numbers(data: Dataset, rows: Array) -> Array:
    """Return the 1-based numbers of `rows` in their file, counting empty rows."""
    return (data.row_indices[rows] if isinstance(data, _FilteredDataset) else rows) + 1


def create_row_error(data: Dataset, problem: str, row: int, column: str) -> FileError:
    if data.lines is None:
        return FileError(data.path, f"in row {row + 1:,}, {problem}", column=column)
    return FileError(data.path, problem, data.lines[row], column)


def resolve_column_name(data: Dataset, name: str | int) -> str:
    """Resolve a case-insensitive column name, or a 1-based column number."""
    name = str(name)
    if name in data.table:
        return name
    if (resolved := resolve_column(data.names, name)) is not None:
        return resolved
    suggestion = format_suggestion(name, data.names[:2000])
    raise FileError(data.path, f"it has no column {name!r}; {suggestion}")


def resolve_columns(data: Dataset, names: Iterable[str]) -> set[str]:
    """Apply `resolve_column_name` to `names`, each of which may be a comma-separated list."""
    lists = ([name] if name in data.names else str(name).split(",") for name in names)
    return {resolve_column_name(data, name) for items in lists for name in items}


def clear_matrix_columns(data: Dataset, names: Iterable[str | None]) -> Dataset:
    """Return `data` with zeros in those matrix columns that are in `names`."""
    cleared = [data.matrix_columns.index(name) for name in names if name and name not in data.table]
    if not cleared:
        return data
    matrix = sparse.csr_array(data.matrix, copy=True)
    matrix.data[np.isin(matrix.indices, cleared)] = 0
    matrix.eliminate_zeros()
    return replace(data, matrix=matrix)


def check_finite(data: Dataset, names: Sequence[str]) -> None:
    numbers = data.table[list(names)].select_dtypes("floating")
    if (is_huge := np.abs(numbers.to_numpy(np.float64)) > _MAX_MAGNITUDE).any():
        row, k = np.argwhere(is_huge)[0]
        problem = f"{numbers.iloc[row, k]} is too large; correct it, or mark it as missing with ?"
        raise create_row_error(data, problem, row, numbers.columns[k])


def _reject_absent_columns(data: Dataset, absent: list[str]) -> None:
    if absent:
        raise FileError(data.path, f"it lacks the {format_columns(absent)}, which the model needs")


def validate_inputs(data: Dataset, layout: Layout, encoders: Sequence[Any], target: str) -> Dataset:
    """Check that `data` has the finite inputs that `encoders` need, and align its matrix.

    `data` was read with `layout`. `encoders` may also be column groups.
    """
    names = [name for encoder in encoders for name in encoder.columns]
    _reject_absent_columns(data, [name for name in names if name not in data.table])
    check_finite(data, names)
    if layout.kind != "sparse" or layout.width:
        return data
    # A sparse ARFF file's numeric target is one of its matrix's columns, and may be absent.
    expected = pd.Index(layout.names)[np.array(layout.types) == "number"]
    indices = expected.get_indexer(list(data.matrix_columns))
    _reject_absent_columns(data, [name for name in expected.delete(indices) if name != target])
    if len(indices) == len(expected):
        return data
    matrix: Any = data.matrix
    csr_arrays = matrix.data, indices[matrix.indices], matrix.indptr
    return replace(data, matrix=sparse.csr_array(csr_arrays, shape=(len(data), len(expected))))
