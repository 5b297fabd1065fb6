"""Detect a time series: a time column along which the target is autocorrelated.

Shuffled folds leak only through that autocorrelation, so a date without it changes nothing. A
date that neither orders the file nor lies on a regular grid may be an attribute, such as a date of
hire; a smooth trend along such a date is an ordinary effect, and is removed before the test.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array
from widemargin.io.inference.dates import MONTH, find_month
from widemargin.workbench.datasets.loading import TimeIndexedDataset
from widemargin.workbench.preprocessing.encoders import Categories
from widemargin.workbench.preprocessing.identifiers import IDENTIFIER_NAME, split_name
from widemargin.workbench.problem import Problem

_TIME_WORDS = frozenset(
    "timestamp ts datetime date time epoch year yr quarter month week day period t step".split()
)
# These may also name a measurement, so a smooth trend along them is an ordinary effect.
_ELAPSED_WORDS = frozenset(
    "years months weeks wk days hour hours hr minute minutes second seconds sec secs ms tick cycle "
    "frame iteration timestep elapsed doy day".split()
)
# As in day_of_year, hours_per_week and time_to_failure, which do not order the rows.
_DURATION_WORDS = frozenset("of per to since until duration age".split())
_BIRTH_NAME = re.compile(r"birth|born|(^|[\W_])d\.?o\.?b($|[\W_])", re.IGNORECASE)
_YEAR = r"(?:1[6-9]|2[01])\d\d"
# Such as 2024-Q1, 2020-01, 2020-W07, Q1 2024, 01/2020 and Jan-20.
_PERIOD = re.compile(
    rf"{_YEAR}[-/_ ]?[-/qmwh]\d\d?|(?:[qh]\d[-/ ]?|\d\d?[-/]){_YEAR}|{_YEAR}[-/ ]?{MONTH}"
    rf"|{MONTH}[-/ ']*(?:{_YEAR}|\d\d)|{_YEAR}-\d\d-\d\d(?:/[-\d]+)?",
    re.IGNORECASE,
)
# The ranges of years, YYYYMM, YYYYMMDD, and Unix times in seconds and in milliseconds.
_CALENDAR_RANGES = (1700, 2100), (190001, 210012), (19000101, 21001231), (1e9, 2e9), (1e12, 2e12)
_CALENDAR_UNITS = (  # With their lengths in days.
    {"year": 372, "month": 31, "day": 1},
    {"year": 372, "month": 31},
    {"year": 372, "quarter": 93},
    {"year": 371, "week": 7},
)
_SCREENING_ROWS = 50
_MAX_SCREENED_COLUMNS = 30
_MIN_TIMES = 20
_MIN_PANEL_TIMES = 5
_MIN_KNOWN_FRACTION = 0.9
_MIN_ORDERED_FRACTION = 0.9
_MIN_REGULAR_FRACTION = 0.7  # Business days have four gaps in five equal.
_MIN_Z_SCORE = 3.5  # One table in 4,000 passes by chance.
_MIN_AUTOCORRELATION = 0.1  # A weaker one leaks about 1% of the variance.
_SEGMENT_COUNT = 8
_IGNORED_SEGMENT_COUNT = 2
_MAX_ENTITY_COLUMNS = 5
_MAX_REGRESSORS = 20
_MAX_ROWS_REGRESSED = 50_000
type _TimeKind = Literal["date", "number", "elapsed"]


def _get_period_key(text: str) -> tuple[int, ...] | None:
    """Return a chronological sort key for a period, a month's name or a label such as "Week 7"."""
    numbers = [int(digits) for digits in re.findall(r"\d+", text)]
    if _PERIOD.fullmatch(text) or re.fullmatch(MONTH, text.lower()):
        if month := find_month(text):
            return *(y if y >= 100 else 1950 + (y - 50) % 100 for y in numbers), month
        return tuple(numbers if numbers[0] > numbers[-1] else numbers[::-1])
    return tuple(numbers) if re.match(r"\d{4}\D|[^\W\d]+[-_ ]?\d+$", text) else None


def parse_times(column: pd.Series) -> Array | None:
    """Return sortable floats, with -inf for a missing value; or None if `column` has no order."""
    if pd.api.types.is_datetime64_any_dtype(column):
        times = column.to_numpy("M8[us]").view(np.int64).astype(np.float64)
    elif pd.api.types.is_numeric_dtype(column):
        times = column.to_numpy(np.float64, na_value=np.nan)
    elif column.dtype == object:
        return None
    else:
        codes, texts = pd.factorize(column.astype("string").str.strip())
        keys = list(takewhile(bool, map(_get_period_key, texts)))
        if len(keys) < len(texts):
            return None
        ranks = {key: rank for rank, key in enumerate(sorted(set(filter(None, keys))))}
        times = np.array([*(ranks[key or ()] for key in keys), 0], np.float64)[codes]
    return np.where(column.isna(), -np.inf, times)


def _has_time_name(name: str) -> bool:
    words = set(split_name(name).split())
    return bool(words & _TIME_WORDS) and not words & _DURATION_WORDS


def _infer_time_kind(name: str, column: pd.Series) -> _TimeKind | None:
    """Classify a column that has neither the date type nor a time's name."""
    head = column.head(_SCREENING_ROWS).dropna()
    if head.empty:
        return None
    if not pd.api.types.is_numeric_dtype(column):
        return "elapsed" if all(_PERIOD.fullmatch(str(text).strip()) for text in head) else None
    is_calendar = any(column.dropna().between(*bounds).all() for bounds in _CALENDAR_RANGES)
    if is_calendar or _ELAPSED_WORDS.intersection(split_name(name).split()):
        # A table that is sorted by its target and then numbered is no time series.
        return None if IDENTIFIER_NAME.search(name) else "elapsed"
    return None


def _combine_calendar_columns(problem: Problem, names: list[str]) -> tuple[str, Array] | None:
    """Return the times of a `year` column with a `quarter`, `week`, or `month` and `day` column."""
    calendar = {name.lower(): name for name in names}
    units = next((units for units in _CALENDAR_UNITS if calendar.keys() >= units.keys()), {})
    days = np.zeros(len(problem))
    for unit, length in units.items():
        if (times := parse_times(problem.read_column(calendar[unit]))) is None:
            return None
        days += length * times
    return (", ".join(calendar[unit] for unit in units), days) if units else None


def _read_candidates(problem: Problem) -> Iterator[tuple[str, Array, _TimeKind]]:
    """Yield each possible time column's name, times and kind."""
    layout = problem.data.layout
    types = dict(zip(layout.names, layout.types, strict=True))
    names = [name for name in problem.list_table_columns() if name != problem.target.name]
    names = [name for name in names if not _BIRTH_NAME.search(name)]
    dates = [name for name in names if types.get(name) == "date"]
    numbers = [name for name in names if name not in dates and _has_time_name(name)]
    for name in dates:
        if (times := parse_times(problem.read_column(name))) is not None:
            yield name, times, "date"
    if isinstance(problem.data, TimeIndexedDataset):
        yield "index", problem.data.times[problem.rows], "date"
    if combined := _combine_calendar_columns(problem, numbers):
        yield *combined, "number"
    for name in numbers:
        if (times := parse_times(problem.read_column(name))) is not None:
            yield name, times, "number"
    for name in [n for n in names[:_MAX_SCREENED_COLUMNS] if n not in (*dates, *numbers)]:
        column = problem.read_column(name)
        if (kind := _infer_time_kind(name, column)) and (times := parse_times(column)) is not None:
            is_period = not pd.api.types.is_numeric_dtype(column)
            yield (
                name,
                times,
                "date" if is_period and _is_sorted(times[np.isfinite(times)]) else kind,
            )


def _is_sorted(times: Array) -> bool:
    """Return whether the file follows `times` up or down, possibly restarting for each entity."""
    steps = np.diff(times)
    rising = np.sum(steps > 0) / max(int(np.count_nonzero(steps)), 1)
    return bool(max(rising, 1 - rising) >= _MIN_ORDERED_FRACTION)


def _is_regular(times: Array) -> bool:
    """Return whether the times are evenly spaced, with the same number of rows at each."""
    distinct, counts = np.unique(times, return_counts=True)
    gaps = np.diff(distinct)
    is_even = np.isclose(gaps, np.median(gaps), rtol=0.11)  # Months differ by three days.
    is_typical = counts == np.median(counts)
    return bool(min(is_even.mean(), is_typical.mean()) >= _MIN_REGULAR_FRACTION)


def _average_by_key(keys: Array, values: Array) -> Array:
    """Return the mean of `values` for each distinct key, in the order of the keys."""
    codes = np.unique(keys, return_inverse=True)[1]
    return np.bincount(codes, values) / np.bincount(codes)


def _correlate(first: Array, second: Array) -> float:
    """Return the correlation of two centered arrays, or zero if either is only rounding error."""
    norm = np.sqrt((first @ first) * (second @ second))
    return float(first @ second / norm) if norm > 1e-18 * len(first) else 0.0


def _is_significant(autocorrelation: float, pair_count: int) -> bool:
    return autocorrelation > max(_MIN_AUTOCORRELATION, _MIN_Z_SCORE / np.sqrt(pair_count))


def _is_autocorrelated(times: Array, values: Array, *, ignores_trend: bool) -> bool:
    series = _average_by_key(times, values)
    if len(series) < _MIN_TIMES * (2 if ignores_trend else 1):
        return False
    if not ignores_trend:
        series -= series.mean()
        return _is_significant(_correlate(series[:-1], series[1:]), len(series) - 1)
    # A linear trend is removed from each segment. A step in the trend affects only one of them.
    autocorrelations = []
    for segment in np.array_split(series, _SEGMENT_COUNT):
        steps = np.arange(len(segment))
        residuals = segment - np.polyval(np.polyfit(steps, segment, 1), steps)
        autocorrelations.append(_correlate(residuals[:-1], residuals[1:]))
    kept = np.sort(autocorrelations)[:-_IGNORED_SEGMENT_COUNT]
    return _is_significant(kept.mean(), len(series))


def _is_autocorrelated_within(entities: Array, times: Array, values: Array) -> bool:
    """Test the successive rows of each entity, about that entity's mean."""
    entities = pd.factorize(entities)[0]
    order = np.lexsort((times, entities))
    residuals = (values - _average_by_key(entities, values)[entities])[order]
    is_pair = np.diff(entities[order]) == 0
    if not is_pair.any() or np.mean(np.diff(times[order])[is_pair] > 0) < _MIN_ORDERED_FRACTION:
        return False
    autocorrelation = _correlate(residuals[:-1][is_pair], residuals[1:][is_pair])
    return _is_significant(autocorrelation, is_pair.sum())


def _compute_percentiles(values: Array) -> Array:
    return pd.Series(values).rank(pct=True).to_numpy()


def _compute_signals(problem: Problem) -> Iterator[Array]:
    """Yield the series to test: the target, and then what the numeric inputs do not explain."""
    if problem.labels:
        most_frequent = np.argsort(-np.bincount(problem.y))[: min(len(problem.labels) - 1, 3)]
        yield from ((problem.y == index).astype(np.float64) for index in most_frequent)
        return
    yield _compute_percentiles(problem.y)
    layout = problem.data.layout
    inputs = {name for group in problem.groups for name in group.columns}
    pairs = zip(layout.names, layout.types, strict=True)
    numeric = [name for name, column_type in pairs if column_type == "number" and name in inputs]
    if names := numeric[:_MAX_REGRESSORS]:
        columns = (problem.read_column(name).astype(float) for name in names)
        X = np.column_stack([(column - column.mean()).fillna(0) for column in columns])
        X /= np.maximum(X.std(axis=0), 1e-150)
        y = problem.y - problem.y.mean()
        step = len(X) // _MAX_ROWS_REGRESSED + 1
        residuals = y - X @ np.linalg.lstsq(X[::step], y[::step])[0]
        if residuals.std() > 1e-3 * y.std():  # Otherwise they are rounding error.
            yield _compute_percentiles(residuals)


def _is_time_series(problem: Problem, times: Array, groups: Array | None, kind: _TimeKind) -> bool:
    is_date = kind == "date"
    is_known = np.isfinite(times)
    times = times[is_known]
    if is_known.mean() < _MIN_KNOWN_FRACTION or len(pd.unique(times)) < _MIN_PANEL_TIMES:
        return False
    is_sorted, is_regular = _is_sorted(times), _is_regular(times)
    if not (is_date or is_sorted or is_regular):
        return False
    ignores_trend = kind == "elapsed" or not (is_regular or (is_date and is_sorted))
    entities = [] if groups is None else [groups[is_known]]
    if not ignores_trend and len(pd.unique(times)) < len(times):
        names = [group.columns[0] for group in problem.groups if group.encoder is Categories]
        columns = map(problem.read_column, names[:_MAX_ENTITY_COLUMNS])
        entities += [pd.factorize(column)[0][is_known] for column in columns]
    for signal in _compute_signals(problem):
        series = times, signal[is_known]
        if any(_is_autocorrelated_within(keys, *series) for keys in entities):
            return True
        if groups is not None:  # A group counts once: its rows agree whether or not time matters.
            first_rows = np.unique(groups[is_known], return_index=True)[1]
            series = times[first_rows], _average_by_key(groups[is_known], series[1])
        if _is_autocorrelated(*series, ignores_trend=ignores_trend):
            return True
    return False


def find_time_column(problem: Problem, groups: Array | None) -> tuple[str, Array] | None:
    """Return the name and the times of the column that makes `problem` a time series, if any."""
    for name, times, kind in _read_candidates(problem):
        if _is_time_series(problem, times, groups, kind):
            return name, times
    return None
