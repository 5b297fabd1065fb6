"""One-hot encoding of a categorical column."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array, Matrix
from widemargin.io.dataset import Dataset
from widemargin.workbench.preprocessing.encoders.cells import Cells
from widemargin.workbench.preprocessing.encoders.vocabulary import encode_one_hot, select_frequent
from widemargin.workbench.preprocessing.value_matching import (
    factorize_as_text,
    match_values,
    merge_spellings,
)

MAX_CATEGORY_COUNT = 2_000


@dataclass(frozen=True)
class Categories:
    """A 0/1 feature for each of `values` and, if `has_missing`, a last one for missing values.

    Any other value gives zeros. `aliases` pairs each alternative spelling seen in training with its
    value, and `usual` is the index of the most frequent value.
    """

    columns: tuple[str, ...]
    values: tuple[str, ...]
    aliases: tuple[tuple[str, str], ...]
    has_missing: bool
    mode_index: int

    @staticmethod
    def parse(data: Dataset, columns: tuple[str, ...]) -> Cells:
        column = data.table[columns[0]]
        return Cells(*factorize_as_text(column), isinstance(column.dtype, pd.CategoricalDtype))

    @classmethod
    def fit(cls, columns: tuple[str, ...], cells: Cells, weights: Array, is_scaled: bool) -> Self:
        codes = cells.values[cells.values >= 0]
        spelling_counts = np.bincount(codes, minlength=len(cells.names))
        names, indices = merge_spellings(cells.names, spelling_counts, cells.is_declared)
        counts = np.bincount(indices[codes], minlength=len(names))
        # Singletons are kept unless there are too many categories.
        row_count = len(codes) if len(names) > MAX_CATEGORY_COUNT else 0
        kept = select_frequent(counts, MAX_CATEGORY_COUNT, row_count)
        aliases = tuple(
            (cells.names[k], names[indices[k]])
            for k in np.flatnonzero(np.isin(indices, kept)).tolist()
            if cells.names[k] != names[indices[k]]
        )
        usual = int(counts[kept].argmax()) if len(kept) else 0
        has_missing = len(codes) < len(cells.values)
        return cls(columns, tuple(names[k] for k in kept), aliases, has_missing, usual)

    @property
    def width(self) -> int:
        return len(self.values) + self.has_missing

    def encode(self, cells: Cells) -> Matrix:
        missing = len(self.values) if self.has_missing else -1
        indices = np.append(match_values(cells.names, self.values), missing)[cells.values]
        return encode_one_hot(indices, self.width)

    def count_unseen(self, cells: Cells) -> dict[str, int]:
        """Return the row count of each value that has no feature."""
        counts = np.bincount(cells.values + 1, minlength=len(cells.names) + 1)[1:]
        unseen = np.flatnonzero((match_values(cells.names, self.values) < 0) & (counts > 0))
        return {cells.names[k]: int(counts[k]) for k in unseen.tolist()}
