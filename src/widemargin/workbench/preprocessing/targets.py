"""Select the target column, infer the task, and read the target values."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array
from widemargin.io.dataset import Dataset, FileError, format_names
from widemargin.workbench.datasets.loading import (
    create_row_error,
    resolve_column_name,
    resolve_columns,
)
from widemargin.workbench.datasets.row_counters import is_row_counter
from widemargin.workbench.formatting import format_count
from widemargin.workbench.preprocessing.column_roles import is_free_text
from widemargin.workbench.preprocessing.identifiers import (
    IDENTIFIER_NAME,
    is_overflow_column,
    is_unnamed,
)
from widemargin.workbench.preprocessing.target_types import Classes, Quantity
from widemargin.workbench.preprocessing.value_matching import (
    factorize_as_text,
    get_value_key,
    match_values,
    merge_spellings,
)
from widemargin.workbench.settings import Settings

MAX_CLASS_COUNT = 1_000
_MAX_SPELLING_COUNT = 20 * MAX_CLASS_COUNT
_SUGGESTION_SAMPLE_ROWS = 20_000
_SMALL_CLASS_COUNT = 20
_INVALID_NUMBER_REMEDY = "correct it, or mark it as missing with ?"
_CLASS_NAME = re.compile(r"(^|[\W_])(class|label|category|digit|type|cluster|group)$", re.I)
_MIN_NUMBERED_COLUMNS = 64  # More columns than this named pixel0, pixel1... are all inputs.
# The target, each row's value or class index (NaN if missing), and notes.
type InferredTarget = tuple[Classes | Quantity, Array, list[str]]


def _is_possible_target(name: str, column: pd.Series) -> bool:
    """Return whether `column` varies, and is numeric or has few enough labels to be classes."""
    values = column.dropna()
    value_count = values.nunique()
    if value_count < 2 or pd.api.types.is_datetime64_any_dtype(column):
        return False
    is_numeric = pd.api.types.is_numeric_dtype(column)
    return is_numeric or not _has_too_many_classes(value_count, len(values))


def _find_only_target(data: Dataset, last: str, excluded: set[str]) -> str | None:
    """Return the only possible target if `last` holds free text, names or dates, else None."""
    column = data.table[last]
    if pd.api.types.is_numeric_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return None
    is_possible = _is_possible_target(last, column)
    if column.nunique() < 2 or (is_possible and not is_free_text(last, column)):
        return None
    candidates = []
    for name, other in data.table.items():
        if name == last or name in excluded or IDENTIFIER_NAME.search(name):
            continue
        if is_unnamed(data, name) or not _is_possible_target(name, other):
            continue
        is_counter = pd.api.types.is_integer_dtype(other) and is_row_counter(other)
        if not is_counter and not is_free_text(name, other):
            candidates.append(name)
        if len(candidates) > 1:
            return None
    if not candidates or (is_possible and data.table[candidates[0]].nunique() >= column.nunique()):
        return None
    return candidates[0]


def infer_target_name(data: Dataset, settings: Settings) -> tuple[str, str]:
    """Return the target's name and a phrase on how it was chosen. `data` may be a sample."""
    if settings.target is not None:
        return resolve_column_name(data, settings.target), ""
    if data.layout.width and data.table.columns.empty:
        raise FileError(data.path, "it has no labels; name the file that holds them with --labels")
    split_columns = [name for name in (settings.group, settings.time) if name is not None]
    dropped = resolve_columns(data, (*settings.drop, *split_columns))
    stems = data.table.columns.astype(str).str.replace(r"\d+", "0", regex=True)
    if len(stems) > _MIN_NUMBERED_COLUMNS and stems[0] != stems[1] and stems[1:].nunique() == 1:
        return data.table.columns[0], ", the one column outside the numbered series"
    names = (data.names[k] for k in reversed(range(len(data.names))))
    usable = (name for name in names if name not in dropped and not is_overflow_column(data, name))
    if (name := next(usable, None)) is None:
        raise FileError(data.path, "--drop leaves no column")
    if data.matrix is None and (only_target := _find_only_target(data, name, dropped)):
        return only_target, ", the only column that can be one"
    return name, ", the last column" if not data.layout.width and name == data.names[-1] else ""


def get_column(data: Dataset, name: str) -> pd.Series:
    if name in data.table:
        return data.table[name]
    if name not in data.matrix_columns:
        raise FileError(data.path, f"it lacks the target column {name!r}, so nothing can be scored")
    return pd.Series(data.matrix[:, [data.matrix_columns.index(name)]].sum(axis=1).flat)  # type: ignore[index]


def _is_class_column(name: str, values: Array) -> bool:
    """Return whether the numeric `values` are class labels rather than regression targets."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= 2:
        return len(values) > len(distinct)
    if np.any(distinct % 1) or len(values) < 2 * len(distinct):
        return False
    is_numbered = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    if _CLASS_NAME.search(name) and (is_numbered or len(distinct) <= _SMALL_CLASS_COUNT):
        return True
    # Counts and ages have rare values; numbered classes do not.
    if len(distinct) > _SMALL_CLASS_COUNT:
        return bool(is_numbered and counts.min() >= max(10, counts.max() / 2))
    is_compact = distinct[-1] - distinct[0] < 2 * len(distinct)
    if is_compact:
        return len(values) >= 3 * len(distinct)
    return len(distinct) <= 5 and len(values) >= 5 * len(distinct) ** 2


def _parse_numeric_target(data: Dataset, name: str, remedy: str) -> Array:
    column = get_column(data, name)
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        codes, spellings = factorize_as_text(column)
        values = np.array([*(get_value_key(spelling)[0] for spelling in spellings), np.nan])[codes]
    if len(invalid_rows := np.flatnonzero(np.isinf(values))):
        problem = f"{str(column.iloc[invalid_rows[0]])!r} is not a finite number; {remedy}"
        raise create_row_error(data, problem, invalid_rows[0], name)
    return values


def _create_target_error(data: Dataset, name: str, problem: str) -> FileError:
    """Return an error that suggests the columns that could hold classes."""
    sample = data.table.iloc[:: len(data) // _SUGGESTION_SAMPLE_ROWS + 1]
    counts = sample.drop(columns=name, errors="ignore").nunique()
    candidates = counts.index[counts.between(2, min(_SMALL_CLASS_COUNT, len(data) / 2))]
    examples = f", such as {format_names(candidates, 3)}" if len(candidates) else ""
    return FileError(data.path, f"{problem}; choose another with --target{examples}", column=name)


def _has_too_many_classes(class_count: int, row_count: int) -> bool:
    max_classes = min(MAX_CLASS_COUNT, max(_SMALL_CLASS_COUNT, row_count / 2))
    return class_count > max_classes or class_count == row_count > 2


def _check_classes(data: Dataset, name: str, labels: list[str], row_count: int) -> None:
    if _has_too_many_classes(len(labels), row_count):
        sample = labels[:: len(labels) // MAX_CLASS_COUNT + 1]
        # Mostly numbers: report the first value that is not one.
        if 2 * sum(not get_value_key(label)[1] for label in sample) > len(sample):
            _parse_numeric_target(data, name, _INVALID_NUMBER_REMEDY)
        is_over_limit = len(labels) > MAX_CLASS_COUNT
        limit = f"more than the {MAX_CLASS_COUNT:,} allowed" if is_over_limit else "too many"
        problem = f"the target takes {len(labels):,} values in {row_count:,} rows"
        raise _create_target_error(data, name, f"{problem}, {limit} for classes")


def infer_target(
    data: Dataset, settings: Settings, selection: tuple[str, str] | None = None
) -> InferredTarget:
    """Infer the target. Pass `selection` from `infer_target_name` if `data` has only it."""
    name, reason = selection or infer_target_name(data, settings)
    column, task = get_column(data, name), settings.task
    notes = []
    if settings.target is None:
        notes.append(f"The target is {name!r}{reason} (--target changes it).")
    if column.isna().all():
        raise _create_target_error(data, name, "no row has a target")
    if pd.api.types.is_datetime64_any_dtype(column):
        raise _create_target_error(data, name, "dates cannot be predicted")
    is_numeric = pd.api.types.is_numeric_dtype(column) and column.dtype != bool
    if is_numeric and task is None:
        is_classification = _is_class_column(name, column.dropna().to_numpy(np.float64))
        task = "classification" if is_classification else "regression"
        other_task = "regression" if is_classification else "classification"
        notes.append(f"The numeric target is used for {task} (--task {other_task} changes it).")
    if task == "regression":
        remedy = "correct it, or use --task classification"
        return Quantity(name), _parse_numeric_target(data, name, remedy), notes

    codes, spellings = factorize_as_text(column)
    counts = np.bincount(codes[codes >= 0], minlength=len(spellings))
    if np.count_nonzero(counts) > _MAX_SPELLING_COUNT:  # Fail before the slow matching by value.
        _check_classes(data, name, spellings, int(counts.sum()))
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    labels, indices = merge_spellings(spellings, counts, is_declared)
    _check_classes(data, name, labels, int(counts.sum()))
    notes += _format_respelling_notes(spellings, indices, labels)
    y = np.append(indices, np.nan)[codes]
    return Classes(name, tuple(labels), is_numeric, name in data.boolean_columns), y, notes


def drop_absent_classes(target: Classes, y: Array) -> tuple[Classes, Array]:
    """Remove the classes that have no rows, and renumber `y`."""
    is_present = np.bincount(y) > 0
    labels = tuple(target.labels[k] for k in np.flatnonzero(is_present))
    return replace(target, labels=labels), (is_present.cumsum() - 1)[y]


def _format_respelling_notes(spellings: list[str], indices: Array, labels: list[str]) -> list[str]:
    pairs = [(s, labels[k]) for s, k in zip(spellings, indices, strict=True) if k >= 0]
    changes = [f"{spelling!r} as {label!r}" for spelling, label in pairs if spelling != label]
    if not changes:
        return []
    suffix = ", and so on" if len(changes) > 4 else ""
    return [f"Labels are matched by value: {', '.join(changes[:4])}{suffix}."]


def read_target(data: Dataset, target: Classes | Quantity) -> tuple[Array, list[str], list[str]]:
    """Return a test file's targets as `infer_target` does, all labels (new last), and notes."""
    if isinstance(target, Quantity):
        return _parse_numeric_target(data, target.name, _INVALID_NUMBER_REMEDY), [], []
    codes, spellings = factorize_as_text(get_column(data, target.name))
    counts = np.bincount(codes[codes >= 0], minlength=len(spellings))
    indices = np.where(counts > 0, match_values(spellings, target.labels), -1)
    new_labels, new_indices = merge_spellings(spellings, counts * (indices < 0), False)
    if new_labels and (indices < 0).all():
        known = format_names(target.labels)
        problem = f"its labels, {format_names(new_labels)}, are none of those trained on: {known}"
        raise FileError(data.path, problem, column=target.name)
    labels = [*target.labels, *new_labels]
    unseen_count = int(counts[indices < 0].sum())
    indices = np.where(new_indices >= 0, new_indices + len(target.labels), indices)
    notes = _format_respelling_notes(spellings, indices, labels)
    if new_labels:
        rows = format_count(unseen_count, "test row")
        names = format_names(new_labels)
        notes.append(f"Training lacks the label of {rows}, which must be wrong: {names}.")
    return np.append(indices, np.nan)[codes], labels, notes
