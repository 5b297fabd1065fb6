"""Uniform column access to arrays, sparse matrices, DataFrames and Datasets."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype
from scipy import sparse

from widemargin.core.arrays import Array
from widemargin.core.sampling import sample_stratified
from widemargin.io.dataset import Dataset, NumberedNames

type Block = Array | sparse.csr_array

_MEDIAN_SAMPLE_CELLS = 2_000_000
_MIN_MEDIAN_SAMPLE_ROWS = 2000


def is_numeric(values_or_dtype: Any) -> bool:
    return is_numeric_dtype(values_or_dtype) and not is_bool_dtype(values_or_dtype)


def is_free_text(values: pd.Series) -> bool:
    """Return whether most values are unique and have several words."""
    if values.dtype.kind != "O" or isinstance(values.dtype, pd.CategoricalDtype):
        return False
    head = values.dropna().head(200).astype(str)
    return bool(2 * head.nunique() > len(head) and head.str.count(" ").mean() >= 2)


def to_dense(block: Block) -> Array:
    return block if isinstance(block, np.ndarray) else block.toarray()


def sample_rows(row_count: int, size: int, classes: Array | None = None) -> Array:
    """Return a deterministic sample of about `size` row indices that covers all `classes`."""
    strata = np.zeros(row_count, np.intp) if classes is None else pd.factorize(classes)[0]
    min_class_rows = min(100, size // (2 * (int(strata.max(initial=0)) + 1)))
    return sample_stratified(strata, size, seed=0, min_class_rows=min_class_rows)


@dataclass(frozen=True)
class TableView:
    """The typed columns of `table`, then those of `matrix`. Column indices span both."""

    table: pd.DataFrame
    matrix: Block
    matrix_names: Sequence[str]
    # Converts `table` and `matrix` back to the type of the original input.
    assemble: Callable[[pd.DataFrame, Block], Any]

    @classmethod
    def from_data(cls, X: Any) -> TableView:
        if isinstance(X, Dataset):
            return cls._from_dataset(X)
        if isinstance(X, pd.Series):
            X = X.to_frame()
        if not isinstance(X, pd.DataFrame):
            X = sparse.csr_array(X) if sparse.issparse(X) else np.asarray(X)
        if X.ndim != 2 or not X.shape[0]:
            raise ValueError(f"X needs rows and columns, but its shape is {X.shape}.")
        if isinstance(X, pd.DataFrame):
            return cls(X, np.empty((len(X), 0)), (), lambda table, _: table)
        if X.dtype.kind in "OUS":
            typed = pd.DataFrame(X).infer_objects()
            return cls(typed, np.empty((len(X), 0)), (), lambda table, _: table.to_numpy())
        names = NumberedNames("x", range(X.shape[1]))
        return cls(pd.DataFrame(index=range(X.shape[0])), X, names, lambda _, matrix: matrix)

    @classmethod
    def _from_dataset(cls, data: Dataset) -> TableView:
        def assemble(table: pd.DataFrame, matrix: Block) -> Dataset:
            matrix = None if data.matrix is None else matrix
            return replace(data, table=table, matrix=matrix, weights=None, lines=None)

        matrix = np.empty((len(data), 0)) if data.matrix is None else data.matrix
        matrix = sparse.csr_array(matrix) if sparse.issparse(matrix) else matrix
        return cls(data.table, matrix, data.matrix_columns, assemble)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def column_count(self) -> int:
        return self.table.shape[1] + self.matrix.shape[1]

    @property
    def data(self) -> Any:
        return self.assemble(self.table, self.matrix)

    def get_name(self, index: int) -> str:
        if index < self.table.shape[1]:
            return str(self.table.columns[index])
        return self.matrix_names[index - self.table.shape[1]]

    def find_column(self, column: Hashable) -> int:
        """Return the index of a column that is given by name or by position."""
        labels = list(self.table.columns)
        if column in labels:
            return labels.index(column)
        count = self.column_count
        if isinstance(column, int | np.integer):
            if -count <= column < count:
                return int(column) % count
        elif column in self.matrix_names:
            return len(labels) + self.matrix_names.index(column)
        elif isinstance(column, str) and column in map(str, labels):
            return [str(label) for label in labels].index(column)
        names = ", ".join(repr(self.get_name(index)) for index in range(min(count, 12)))
        more = f" and {count - 12:,} more" if count > 12 else ""
        raise ValueError(f"There is no input column {column!r}. The columns are {names}{more}.")

    def find_columns(self, columns: Sequence[Hashable]) -> list[int]:
        return list(map(self.find_column, [columns] if isinstance(columns, str) else columns))

    def get_column(self, index: int) -> pd.Series:
        if index < self.table.shape[1]:
            return self.table.iloc[:, index].reset_index(drop=True)
        return pd.Series(to_dense(self.matrix[:, [index - self.table.shape[1]]])[:, 0], dtype=float)

    def get_numeric_table_columns(self) -> tuple[list[int], Array]:
        """Return the indices and the values of the numeric columns of `table`."""
        indices = [index for index, dtype in enumerate(self.table.dtypes) if is_numeric(dtype)]
        return indices, self.table.iloc[:, indices].to_numpy(float, na_value=np.nan)

    def take_rows(self, indices: Array | list[int]) -> TableView:
        table = self.table.iloc[indices].reset_index(drop=True)
        return replace(self, table=table, matrix=self.matrix[indices])

    def replace_columns(self, columns: Mapping[int, Any]) -> TableView:
        table = self.table.copy(deep=False)
        matrix = self.matrix.astype(np.float64)
        for index, values in columns.items():
            matrix_index = index - table.shape[1]
            if matrix_index < 0:
                dtype = table.iloc[:, index].dtype
                series = pd.Series(values, dtype=None if is_numeric(dtype) else dtype)
                table.isetitem(index, series.array)
            elif sparse.issparse(matrix):
                unit_row = sparse.eye_array(1, matrix.shape[1], k=matrix_index, format="csr")
                change = np.asarray(values, float) - self.get_column(index).to_numpy()
                matrix = matrix + sparse.csr_array(change[:, None]) @ unit_row
            else:
                matrix[:, matrix_index] = values
        return replace(self, table=table, matrix=matrix)

    def compute_typical_row(self) -> TableView:
        """Return one row with each column's median or mode, and empty free text."""
        sample_size = max(_MEDIAN_SAMPLE_CELLS // self.column_count, _MIN_MEDIAN_SAMPLE_ROWS)
        sample = self.take_rows(sample_rows(len(self), sample_size))
        if isinstance(sample.matrix, sparse.csr_array):
            # The median of a column that is mostly zero is zero.
            dense = np.flatnonzero(2 * np.bincount(sample.matrix.indices) >= len(sample))
            entries = _compute_medians(to_dense(sample.matrix[:, dense])), dense, [0, len(dense)]
            matrix = sparse.csr_array(entries, shape=(1, sample.matrix.shape[1]))
        else:
            matrix = _compute_medians(sample.matrix)[None]
        indices, values = sample.get_numeric_table_columns()
        medians = dict(zip(indices, _compute_medians(values)[:, None], strict=True))
        cells = {
            index: medians[index] if index in medians else _get_typical(sample.get_column(index))
            for index in range(sample.table.shape[1])
        }
        table = pd.DataFrame(cells, index=[0]).set_axis(self.table.columns, axis=1)
        return replace(self, table=table, matrix=matrix)


def _compute_medians(block: Array) -> Array:
    """Return the column medians. Integers may be category codes, so they get the low median."""
    ordered = np.sort(block.astype(float), axis=0)  # NaN sorts last.
    counts = (~np.isnan(ordered)).sum(axis=0)
    columns = np.arange(block.shape[1])
    low, high = ordered[(counts - 1) // 2, columns], ordered[counts // 2, columns]
    return np.where((ordered > np.floor(ordered)).any(axis=0), (low + high) / 2, low)


def _get_typical(values: pd.Series) -> pd.Series:
    """Return the median date, the empty string or the mode of a non-numeric column."""
    value = values.iloc[0]
    if is_datetime64_any_dtype(values):
        value = values.quantile(0.5, "lower")
    elif values.notna().any():
        value = "" if is_free_text(values) else values.value_counts(dropna=False).index[0]
    return pd.Series([value], dtype=values.dtype)
