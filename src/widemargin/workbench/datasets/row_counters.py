"""Detect integer columns that only number the rows."""

from collections.abc import Iterable

import pandas as pd

MIN_UNIQUE_ROWS = 10  # Fewer rows may all differ by chance.
_MIN_ROWS_FOR_INEXACT_COUNTER = 100


def is_row_counter(values: pd.Series) -> bool:
    """Return whether the integer `values` number the rows, possibly shuffled or with gaps."""
    if len(values) < MIN_UNIQUE_ROWS or not values.is_unique:
        return False
    if 1500 < values.min() < values.max() < 2200:  # These are years.
        return False
    span = values.max() - values.min() + 1
    is_long = len(values) >= _MIN_ROWS_FOR_INEXACT_COUNTER
    if values.is_monotonic_increasing:
        return span <= len(values) * (1.1 if is_long else 1)
    return is_long and span == len(values)


def find_counter_columns(table: pd.DataFrame) -> frozenset[str] | None:
    """Return the columns that number one file's rows in order, or None if it has too few rows."""
    if len(table) < _MIN_ROWS_FOR_INEXACT_COUNTER:
        return None
    head = table.iloc[:MIN_UNIQUE_ROWS].select_dtypes("integer")
    increasing = head.columns[(head.diff().iloc[1:] > 0).all()]
    return frozenset(name for name in increasing if is_row_counter(table[name]))


def intersect_counters(file_counters: Iterable[frozenset[str] | None]) -> frozenset[str]:
    """Return the counters common to all files, whether they continue or restart in each."""
    known = [counters for counters in file_counters if counters is not None]
    return frozenset.intersection(*known) if known else frozenset()
