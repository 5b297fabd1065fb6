"""Encoding of numeric columns: standardized, on a shared scale, or sparse."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.core.arrays import Array, CsrMatrix, Matrix, to_dense
from widemargin.io.dataset import Dataset
from widemargin.workbench.preprocessing.encoders.cells import Cells
from widemargin.workbench.preprocessing.encoders.outliers import (
    MIN_ROWS,
    OutlierRule,
    get_tail_width,
    split_outliers,
)

_MIN_SPARSE_RATIO = 20  # Of a column's largest magnitude to its geometric mean.
_MAX_ZEROS_PER_VALUE = 10  # More would change no fence, and cost time in every row.


def compute_moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return each column's weighted mean and standard deviation (1 if constant), ignoring NaN."""
    is_missing = np.isnan(values)
    offsets = values.astype(np.float64)  # This copy is updated in place.
    totals = np.maximum(np.einsum("i,ij->j", weights, ~is_missing), 1e-300)
    offsets[is_missing] = 0
    mean = weights @ offsets / totals
    offsets -= mean
    offsets[is_missing] = 0
    deviation = np.sqrt(weights @ np.square(offsets, out=offsets) / totals)
    return mean, np.where(deviation > 1e-13 * np.abs(mean), deviation, 1.0)


@dataclass(frozen=True)
class Numbers:
    """(x - center) / scale, with `fill` for a missing x; then the 0/1 missing-value indicators.

    `indicator_columns` are the columns that had missing values in training. `outliers`
    clips x first, and its tail features come last. Empty `columns` means the Dataset's matrix,
    here and in `Pixels` and `SparseNumbers`.
    """

    columns: tuple[str, ...]
    fill: Array
    center: Array
    scale: Array
    indicator_columns: Array
    outliers: OutlierRule | None = None

    @staticmethod
    def parse(data: Dataset, columns: tuple[str, ...]) -> Cells:
        if columns:
            return Cells(data.table[list(columns)].to_numpy(np.float64, na_value=np.nan))
        matrix: Any = data.matrix
        return Cells(to_dense(matrix))

    @classmethod
    def fit(cls, columns: tuple[str, ...], cells: Cells, weights: Array, is_scaled: bool) -> Self:
        outliers = OutlierRule.fit(cells.values) if is_scaled else None
        mean, deviation = compute_moments(split_outliers(cells.values, outliers)[0], weights)
        indicator_columns = np.flatnonzero(np.isnan(cells.values).any(axis=0))
        if is_scaled:
            return cls(columns, mean, mean, deviation, indicator_columns, outliers)
        return cls(columns, mean, np.zeros_like(mean), np.ones_like(mean), indicator_columns)

    @property
    def width(self) -> int:
        return len(self.scale) + len(self.indicator_columns) + get_tail_width(self.outliers)

    def encode(self, cells: Cells) -> Matrix:
        is_missing = np.isnan(cells.values)
        values, tails = split_outliers(cells.values, self.outliers)
        values = np.where(is_missing, self.fill, values)
        values -= self.center
        values /= self.scale
        if self.width == len(self.scale):
            return values
        return np.hstack([values, is_missing[:, self.indicator_columns], tails])

    def count_outliers(self, cells: Cells) -> dict[str, int]:
        """Return the number of clipped values in each column that has any."""
        if self.outliers is None:
            return {}
        counts = self.outliers.find_outliers(cells.values).sum(axis=0).tolist()
        return {name: count for name, count in zip(self.columns, counts, strict=False) if count}

    def count_new_missing(self, cells: Cells) -> dict[str, int]:
        """Return the number of missing values in each column that had none in training."""
        counts = np.isnan(cells.values).sum(axis=0)
        counts[self.indicator_columns] = 0
        return {
            name: int(count) for name, count in zip(self.columns, counts, strict=False) if count
        }


@dataclass(frozen=True)
class Pixels:
    """x / scale in float32, with one scale for all columns. A missing x counts as zero."""

    columns: tuple[str, ...]
    scale: float
    width: int

    parse = staticmethod(Numbers.parse)

    @classmethod
    def fit(cls, columns: tuple[str, ...], cells: Cells, weights: Array, is_scaled: bool) -> Self:
        extremes = [
            ufunc.reduce(cells.values, axis=None, initial=0) for ufunc in (np.fmin, np.fmax)
        ]
        largest = max(abs(float(extreme)) for extreme in extremes)
        return cls(columns, largest if is_scaled and largest else 1.0, cells.values.shape[1])

    def encode(self, cells: Cells) -> Matrix:
        values = np.divide(cells.values, self.scale, dtype=np.float32, order="C")
        if cells.values.dtype.kind == "f":
            values[np.isnan(values)] = 0
        return values


def _fit_sparse_outliers(matrix: CsrMatrix, largest: Array) -> OutlierRule | None:
    """Return a rule for the columns of `matrix`, or None if no nonzero value is an outlier."""
    counts = np.bincount(matrix.indices, minlength=len(largest))
    logarithms = np.log(np.maximum(np.abs(matrix.data), 1e-300))
    typical = np.exp(np.bincount(matrix.indices, logarithms, len(largest)) / counts)
    is_suspect = (counts >= MIN_ROWS) & (largest > np.maximum(_MIN_SPARSE_RATIO * typical, 1))
    suspects = np.flatnonzero(is_suspect)
    by_column = matrix[:, suspects].tocsc()
    rules = {}
    for k, index in enumerate(suspects.tolist()):
        values = by_column.data[by_column.indptr[k] : by_column.indptr[k + 1]]
        zero_count = min(matrix.shape[0] - len(values), _MAX_ZEROS_PER_VALUE * len(values))
        rule = OutlierRule.fit(np.pad(values, (0, zero_count))[:, None])
        if rule and rule.tail_width:
            rules[index] = rule
    return OutlierRule.concatenate(rules, len(largest)) if rules else None


@dataclass(frozen=True)
class SparseNumbers:
    """x / scale for the `kept` columns, those with a value in training. A missing x is zero.

    `outliers` has an entry for each kept column. It clips x first, and its tail features come last.
    """

    columns: tuple[str, ...]
    used_columns: Array
    scale: Array
    outliers: OutlierRule | None = None

    @staticmethod
    def parse(data: Dataset, columns: tuple[str, ...]) -> Cells:
        matrix = sparse.csr_array(data.matrix, dtype=np.float64)
        if np.isnan(matrix.data).any():
            matrix.data = np.nan_to_num(matrix.data)
        return Cells(matrix)

    @classmethod
    def fit(cls, columns: tuple[str, ...], cells: Cells, weights: Array, is_scaled: bool) -> Self:
        indices, kept = pd.factorize(cells.values.indices, sort=True)
        scale = np.zeros(len(kept))
        np.maximum.at(scale, indices, np.abs(cells.values.data))
        if not is_scaled:
            return cls(columns, kept, np.ones(len(kept)))
        csr_arrays = cells.values.data, indices, cells.values.indptr
        matrix = sparse.csr_array(csr_arrays, shape=(cells.values.shape[0], len(kept)))
        if outliers := _fit_sparse_outliers(matrix, scale):
            clipped = outliers.tail_columns
            scale[clipped] = np.maximum(-outliers.minimum, outliers.maximum)[clipped]
        # Values in [-1, 1] are already scaled, possibly as TF-IDF, whose weights must be preserved.
        return cls(columns, kept, np.maximum(scale, 1), outliers)

    @property
    def width(self) -> int:
        return len(self.used_columns) + get_tail_width(self.outliers)

    def encode(self, cells: Cells) -> Matrix:
        matrix = cells.values
        indices = pd.Index(self.used_columns).get_indexer(matrix.indices)
        entries = np.flatnonzero(indices >= 0)
        columns = indices[entries]
        csr_arrays = matrix.data[entries], columns, entries.searchsorted(matrix.indptr)
        matrix = sparse.csr_array(csr_arrays, shape=(matrix.shape[0], len(self.used_columns)))
        tails = None
        if self.outliers:
            matrix, tails = self.outliers.split_sparse(matrix)
        matrix.data = matrix.data / self.scale[matrix.indices]
        return matrix if tails is None else sparse.hstack([matrix, tails], format="csr")
