"""Summarize each column's type, missing values and range, and the class balance."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.core.arrays import to_dense
from widemargin.io.dataset import Dataset, FileError
from widemargin.workbench.datasets.loading import Source, load_training_data
from widemargin.workbench.preprocessing.column_roles import UNUSED_ROLES, infer_roles
from widemargin.workbench.preprocessing.target_types import Classes
from widemargin.workbench.preprocessing.targets import infer_target, infer_target_name
from widemargin.workbench.preprocessing.value_matching import format_value
from widemargin.workbench.settings import Settings

_MAX_LISTED_MATRIX_COLUMNS = 50
_MAX_LISTED_VALUES = 10


@dataclass(frozen=True)
class Column:
    """`type` is "number", "category", "date" or "text", and `role` is how a model uses it.

    A role is "input", "target", or the reason for excluding the column: "identifier", "group",
    "restatement", "overflow", "constant" or "dropped". `type` is the type that the model sees.
    Numbers and dates have a range; other columns have the counts of their most frequent values.
    """

    name: str
    type: str
    role: str
    missing: int
    distinct: int | None
    minimum: float | str | None = None
    maximum: float | str | None = None
    mean: float | None = None
    commonest: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Description:
    """`classes` counts each class's rows. A wide matrix is one entry of `columns`."""

    data: Dataset = field(repr=False)
    columns: tuple[Column, ...]
    target: str | None
    classes: dict[str, int]
    notes: tuple[str, ...]


def _describe_column(name: str, column: pd.Series, role: str) -> Column:
    values = column.dropna()
    column_type = "text" if role in ("text", "identifier") else "category"
    public_role = role if role in ("target", "dropped", *UNUSED_ROLES) else "input"
    has_range = len(values) > 0 and role not in ("category", "code", "many", "text")
    common_fields = public_role, len(column) - len(values), int(values.nunique())
    if pd.api.types.is_datetime64_any_dtype(column) and has_range:
        first, last = (str(end).removesuffix(" 00:00:00") for end in (values.min(), values.max()))
        return Column(name, "date", *common_fields, first, last)
    if pd.api.types.is_numeric_dtype(column) and column.dtype != bool and has_range:
        low, high, mean = map(float, (values.min(), values.max(), values.mean()))
        return Column(name, "number", *common_fields, low, high, mean)
    counts = values.value_counts().head(_MAX_LISTED_VALUES)
    most_frequent = {format_value(value): int(count) for value, count in counts.items() if count}
    return Column(name, column_type, *common_fields, commonest=most_frequent)


def _describe_matrix(data: Dataset, target: str | None) -> list[Column]:
    matrix: Any = data.matrix
    names = data.matrix_columns
    if len(names) <= _MAX_LISTED_MATRIX_COLUMNS:
        table = pd.DataFrame(to_dense(matrix), None, names)
        return [_describe_column(n, table[n], "target" if n == target else "number") for n in names]
    values = matrix.data if sparse.issparse(matrix) else matrix
    size = matrix.shape[0] * len(names)
    missing = int(np.count_nonzero(values != values))
    initial = 0 if values.size < size else None  # A sparse matrix also holds zeros.
    low = float(np.fmin.reduce(values, axis=None, initial=initial))
    high = float(np.fmax.reduce(values, axis=None, initial=initial))
    mean = float(np.nansum(values, dtype=np.float64) / max(size - missing, 1))
    name = f"{names[0]} to {names[-1]} ({len(names):,} columns)"
    return [Column(name, "number", "input", missing, None, low, high, mean)]


def describe(data: Source, **options: Any) -> Description:
    """Summarize a path, Dataset or DataFrame. `options` are the fields of `Settings`."""
    settings = Settings.from_options(options)
    data = load_training_data(data, settings)
    is_unlabeled = data.layout.width > 0 and data.table.columns.empty
    name = None if is_unlabeled else infer_target_name(data, settings)[0]
    classes: dict[str, int] = {}
    try:
        target, y, notes = infer_target(data, settings)
    except FileError as error:  # The columns are still described.
        name, notes = None, [f"No target: {error.problem}."]
    else:
        if isinstance(target, Classes):
            counts = np.bincount(y[~np.isnan(y)].astype(np.intp))
            classes = dict(zip(target.labels, counts.tolist(), strict=True))
    roles = infer_roles(data, settings, name)
    roles |= {n: "dropped" for n in data.table.columns if n not in roles and n != name}
    columns = [] if data.matrix is None else _describe_matrix(data, name)
    for column in data.table.columns:
        columns.append(_describe_column(column, data.table[column], roles.get(column, "target")))
    return Description(data, tuple(columns), name, classes, (*notes, *data.notes))
