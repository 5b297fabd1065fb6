"""Extraction and encoding of the target."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array
from widemargin.io.dataset import Dataset
from widemargin.workbench.datasets.loading import clear_matrix_columns, load_dataset
from widemargin.workbench.preprocessing.targets import infer_target
from widemargin.workbench.settings import Settings


def split_target(X: Any, y: Any) -> tuple[Any, pd.Series | None]:
    """Return the inputs and the target. `y` is one value per row, a column name, or None."""
    if isinstance(X, str | os.PathLike):
        X = load_dataset(X)
    if y is None:
        return X, None
    if isinstance(y, str) and isinstance(X, Dataset):
        target, values, _ = infer_target(X, Settings(target=y))
        inputs = clear_matrix_columns(X, [target.name])
        inputs = replace(inputs, table=X.table.drop(columns=target.name, errors="ignore"))
        return inputs, decode_target(target.name, values, getattr(target, "labels", ()))
    if isinstance(y, str):
        if y not in getattr(X, "columns", ()):
            raise ValueError(f"X has no column {y!r} to use as the target.")
        return X.drop(columns=y), X[y].reset_index(drop=True)
    series = to_series(y)
    row_count = X.shape[0] if hasattr(X, "shape") else len(X)
    if len(series) != row_count:
        raise ValueError(f"X has {row_count:,} rows, but y has {len(series):,} values.")
    return X, series


def to_series(values: Any) -> pd.Series:
    if np.ndim(values) == 2:
        values = pd.DataFrame(values).squeeze(axis="columns")
    if np.ndim(values) != 1:
        raise ValueError(f"Expected one value for each row, but got the shape {np.shape(values)}.")
    return pd.Series(values).reset_index(drop=True)


def encode_labels(labels: pd.Series, classes: Iterable[Any] = ()) -> tuple[Array, list[Any]]:
    """Return each label's class index (-1 if missing), and `classes` plus any unseen labels."""
    known = pd.Index(list(classes), dtype=object)
    codes, uniques = pd.factorize(labels, sort=True)
    uniques = pd.Index(list(uniques), dtype=object)
    known = known.append(uniques[known.get_indexer(uniques) < 0])
    return np.append(known.get_indexer(uniques), -1)[codes], list(known)


def decode_target(name: str, values: Array, labels: Sequence[str]) -> pd.Series:
    """Convert workbench targets: numbers or indices into `labels`, with NaN where missing."""
    if not labels:
        series = pd.Series(values, name=name)
        series.attrs["is_regression"] = True  # Integer values alone could be class labels.
        return series
    codes = np.nan_to_num(values, nan=-1).astype(int)
    return pd.Series(pd.Categorical.from_codes(codes, labels), name=name)
