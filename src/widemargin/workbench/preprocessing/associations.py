"""Tests of how an input column relates to the target: restatement, sort order and trend."""

import numpy as np
import pandas as pd
from scipy import special

from widemargin.core.arrays import Array
from widemargin.workbench.preprocessing.value_matching import factorize_as_text, merge_spellings

_MIN_ROWS = 10  # With fewer rows, chance explains a one-to-one relation.
_SCREENING_ROWS = 64
_TREND_ROWS = 20_000
_MAX_MERGED_SPELLINGS = 2_000
_MAX_CONVERSION_ERROR = 1e-8  # 1 - r^2. Rounding stays below it, and measurement noise does not.
_MIN_PURITY = 0.9
# Polynomial degrees, each with the largest autocorrelation and variance fraction of its residuals.
# A higher degree absorbs more of a random walk, so its limits are lower.
_TREND_LIMITS = (3, 0.5, 1), (8, 0.2, 0.02)
_MAX_TREND_P_VALUE = 1e-3
# The mean of |a - b| / (a + b) over consecutive increments is 1/2 in a sorted random sample.
_MIN_SORTED_IRREGULARITY = 1 / 3


def encode_values(column: pd.Series) -> Array:
    """Return an integer code for each row, equal for equal values and -1 if missing."""
    # Only text has alternative spellings, and formatting every distinct date is slow.
    if pd.api.types.is_numeric_dtype(column) or column.dtype.kind in "mM":
        return pd.factorize(column)[0]
    codes, spellings = factorize_as_text(column)
    if len(spellings) > _MAX_MERGED_SPELLINGS:
        return codes
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    _, indices = merge_spellings(spellings, np.ones(len(spellings), int), is_declared)
    return np.append(indices, -1)[codes]


def pair_rows(groups: Array) -> tuple[Array, Array]:
    """Return the first and second row of each pair of consecutive rows within a group."""
    order = np.argsort(groups, kind="stable")
    is_pair = np.diff(groups[order]) == 0
    return order[:-1][is_pair], order[1:][is_pair]


def compute_gini_impurity(classes: Array) -> float:
    return float(1 - np.sum(np.square(np.bincount(classes) / len(classes))))


def compute_intraclass_correlation(groups: Array, y: Array) -> float:
    """Return the fraction of the variance of `y` that `groups` explain. Integers are classes."""
    first, second = pair_rows(groups)
    if y.dtype.kind == "f":
        within, total = np.mean((y[second] - y[first]) ** 2), float(2 * y.var())
    else:
        within, total = np.mean(y[second] != y[first]), compute_gini_impurity(y)
    return float(1 - within / total) if total else 0.0


def _is_bijection(first: Array, second: Array) -> bool:
    """Return whether two arrays of codes give the same partition, with enough repeated values."""
    value_count = len(pd.unique(first))
    if value_count < 2 or len(first) - value_count < max(_MIN_ROWS - 2, len(first) / 2):
        return False
    pair_count = len(pd.unique((first + 1) * (second.max() + 2) + second))
    return value_count == pair_count == len(pd.unique(second))


def _find_affine_columns(values: Array, y: Array) -> Array:
    """Return a mask of the columns of `values` that are an affine function of `y`, NaN aside."""
    is_known = np.isfinite(values) & np.isfinite(y)[:, None]
    counts = is_known.sum(axis=0)
    with np.errstate(all="ignore"):
        pair = [np.where(is_known, side, 0.0) for side in (values, y[:, None])]
        a, b = (np.where(is_known, side - side.sum(axis=0) / counts, 0.0) for side in pair)
        r_squared = (a * b).sum(axis=0) ** 2 / ((a * a).sum(axis=0) * (b * b).sum(axis=0))
    return (r_squared > 1 - _MAX_CONVERSION_ERROR) & (counts >= max(_MIN_ROWS, len(y) / 4))


def _find_conversions(table: pd.DataFrame, y: Array) -> Array:
    """Return a mask of the columns that are a unit conversion, log or exponential of `y`."""
    values = table.to_numpy(np.float64, na_value=np.nan)
    is_conversion = _find_affine_columns(values, y)
    with np.errstate(all="ignore"):
        for logarithm in (np.log, np.log1p):
            is_conversion |= _find_affine_columns(values, logarithm(y))
            is_conversion |= _find_affine_columns(logarithm(values), y)
    return is_conversion


def _screen_columns(table: pd.DataFrame, codes: Array) -> list[str]:
    """Return the columns that may be a function of the target, from a sample of row pairs."""
    pairs = pair_rows(codes)
    if not len(pairs[0]):
        return []
    step = len(pairs[0]) // _SCREENING_ROWS + 1
    first, second = (table.iloc[rows[::step]].select_dtypes("number") for rows in pairs)
    differences = first.to_numpy(np.float64) - second.to_numpy(np.float64)
    excluded = set(first.columns[(np.abs(differences) > 0).any(axis=0)])
    return [name for name in table.columns if name not in excluded]


def find_restatements(table: pd.DataFrame, target: pd.Series) -> list[str]:
    """Return the columns that map one to one onto `target`: recodings and unit conversions."""
    rows = np.flatnonzero(target.notna())
    rows = rows[:: len(rows) // (50 * _TREND_ROWS) + 1]
    if len(rows) < _MIN_ROWS:
        return []
    if len(rows) < len(target):
        table, target = table.iloc[rows], target.iloc[rows]
    target_codes, names = encode_values(target), set()
    for name in _screen_columns(table, target_codes):
        codes = encode_values(table[name])
        is_known = codes >= 0
        if _is_bijection(target_codes, codes) or (
            0.5 <= is_known.mean() < 1 and _is_bijection(target_codes[is_known], codes[is_known])
        ):
            names.add(name)
    if pd.api.types.is_numeric_dtype(target) and target_codes.max() + 1 >= _MIN_ROWS:
        y, step = target.to_numpy(np.float64), len(target) // _SCREENING_ROWS + 1
        sample = table.iloc[::step].select_dtypes("number")
        candidates = sample.columns[_find_conversions(sample, y[::step])]
        names.update(candidates[_find_conversions(table[candidates], y)])
    return [name for name in table.columns if name in names]


def is_constant_within(groups: pd.Series, target: pd.Series) -> bool:
    """Return whether rows in the same group share their `target` far more than by chance."""
    group_codes, codes = pd.factorize(groups)[0], encode_values(target)
    is_known = (group_codes >= 0) & (codes >= 0)
    group_codes, codes = group_codes[is_known], codes[is_known]
    first, second = pair_rows(group_codes)
    if len(first) < _MIN_ROWS:
        return False
    disagreement = np.mean(codes[first] != codes[second])
    return bool(disagreement < (1 - _MIN_PURITY) * compute_gini_impurity(codes))


def _is_sorted_sample(y: Array) -> bool:
    """Return whether `y` is monotonic with the irregular increments that sorting gives."""
    increments = np.diff(y) * np.sign(y[-1] - y[0])
    if (increments < 0).any():
        return False
    sums = increments[1:] + increments[:-1]
    ratios = np.divide(np.abs(np.diff(increments)), sums, out=np.ones(len(sums)), where=sums > 0)
    return bool(ratios.mean() > _MIN_SORTED_IRREGULARITY)


def compute_autocorrelation(values: Array) -> float:
    values = values - values.mean()
    return float(values[1:] @ values[:-1] / max(values @ values, 1e-300))


def _has_trend(x: Array, y: Array) -> bool:
    """Return whether `y` is a smooth function of ascending `x` plus noise, not a random walk."""
    if compute_autocorrelation(np.diff(y)) > 0.7:
        return True
    for degree, max_autocorrelation, max_unexplained in _TREND_LIMITS:
        if degree > 3 and len(y) < 6 * degree:
            break
        residuals = y - np.polynomial.Polynomial.fit(x, y, degree)(x)
        unexplained = residuals.var() / y.var()
        p_value = special.betainc((len(y) - degree - 1) / 2, degree / 2, min(unexplained, 1))
        is_noise = compute_autocorrelation(residuals) < max_autocorrelation
        is_explained = p_value < _MAX_TREND_P_VALUE and unexplained < max_unexplained
        if unexplained < _MAX_CONVERSION_ERROR or (is_explained and is_noise):
            return True
    return False


def depends_on_counter(counter: pd.Series, target: pd.Series) -> bool:
    """Return whether `target` varies with `counter` in a way that sorting does not explain."""
    rows = np.flatnonzero(counter.notna() & target.notna())
    rows = rows[:: len(rows) // _TREND_ROWS + 1]
    x, codes = counter.to_numpy(np.float64)[rows], encode_values(target.iloc[rows])
    if len(np.unique(x)) < _MIN_ROWS or (value_count := len(np.unique(codes))) < 2:
        return False
    order = np.argsort(x, kind="stable")
    # Two sorted tables, one appended to the other, have two runs of each class.
    run_count = 1 + min(np.count_nonzero(np.diff(each)) for each in (codes, codes[order]))
    if run_count <= min(2 * value_count, len(rows) / 3):
        return False
    if not pd.api.types.is_numeric_dtype(target):
        most_frequent = np.argsort(-np.bincount(codes))[:3]
        return any(_has_trend(x[order], (codes[order] == k).astype(float)) for k in most_frequent)
    y = target.to_numpy(np.float64)[rows][order]
    return bool(np.isfinite(y).all()) and not _is_sorted_sample(y) and _has_trend(x[order], y)
