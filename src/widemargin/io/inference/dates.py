"""Parse dates in common regional formats. Times with a time zone are converted to UTC."""

import re
import warnings
from contextlib import suppress
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io.dataset import Layout
from widemargin.io.strings import SAMPLE_SIZE, all_match

UNIT = "datetime64[us]"
ORDERS = {"dmy": "day first", "mdy": "month first"}
# Month name prefixes in English, German, French, Spanish, Portuguese, Italian and Dutch.
_MONTHS = (
    "jan|jän|ene|gen feb|fév|fev mar|mär|mrz|mrt|maa apr|avr|abr may|mai|mag|mei jun|juin|giu "
    "jul|juil|lug aug|aoû|ago sep|set oct|okt|ott|out nov dec|déc|dez|dic"
).split()
MONTH = rf"(?:{'|'.join(_MONTHS)})[a-zç]{{0,7}}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|er)?"
_YEAR_FIRST = rf"\d{{4}}(?:[-/.年년] ?\d\d?[-/.月월] ?|[- ]{MONTH}[- ])\d\d?[.日일]?"
# A short year needs slashes or padding, so that a version such as 1.2.10 is not a date.
_YEAR_LAST = r"\d\d?(?:[-/]|\. ?)\d\d?(?:[-/]|\. ?)\d{4}\.?|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
_SEPARATOR = r"(?:[-/ ]| of | de )?"
_NAMED_MONTH = (
    rf"(?:{_DAY}\.?{_SEPARATOR}{MONTH},?{_SEPARATOR}|{MONTH}[- ]{_DAY}(?:, ?|[- ]))"
    r"(?:\d{4}|\d\d)"
)
_AM_PM = r"(?: ?[ap]\.? ?m\.?)"
_CLOCK = rf"\d\d?(?:[:.]\d\d(?:[:.]\d\d(?:[.,]\d+)?)?{_AM_PM}?|{_AM_PM})"
_TIME = rf"{_CLOCK}(?: ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?))?"
_DATE = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<day>{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH})(?:(?:T|,? +| at )(?P<time>{_TIME}))?$"
)
_SPACED_DATE = rf"(?i)^\d\d?[-/.]\d\d?[-/.]\d{{4}} {_TIME}$"
_DIGITS = re.compile(r"\d+")
_CLOCK_REPLACEMENTS = {
    "^$": "00:00",
    r"^(\d+)\.(\d\d)\.": r"\1:\2:",
    r"^(\d+)\.": r"\1:",
    ",": ".",
    r"(?i)([ap])\.? ?m\.?": r"\1m",
}


def get_century_start(like: Layout | None) -> datetime:
    """Return the start of the 100 years that two-digit years fall in.

    As in Java's SimpleDateFormat it is 80 years ago. Model files without `units` keep POSIX's 1969.
    """
    if like and like.units is None:
        return datetime(1969, 1, 1)
    return (pd.Timestamp.now().normalize() - pd.DateOffset(years=80)).to_pydatetime()


def is_date(cell: str) -> bool:
    return bool(re.match(_DATE, cell))


def find_month(text: str) -> int | None:
    """Return the 1-based number of the first month that `text` names."""
    if name := re.search(MONTH, text.lower()):
        return next(k for k, prefixes in enumerate(_MONTHS, 1) if re.match(prefixes, name[0]))
    return None


def _parse_timestamps(text: pa.Array, format: str) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The caller reports unparsed values with their line.
        timestamps = pd.to_datetime(text.to_pandas(), format=format, utc=True, errors="coerce")
    return timestamps.dt.tz_localize(None).to_numpy(UNIT, copy=True)


def _parse_date(text: str, order: str, century_start: datetime) -> datetime | None:
    parts = _DIGITS.findall(text)
    is_year_first = len(parts[0]) == 4
    if len(parts) == 2 and (month_number := find_month(text)):
        month = str(month_number)
        day, year = parts[::-1] if is_year_first else parts
    elif is_year_first:
        year, month, day = parts
    else:
        day, month, year = parts if order == "dmy" else (parts[1], parts[0], parts[2])
    full_year = int(year)
    if len(year) != 4:
        full_year += century_start.year // 100 * 100
        if (full_year, int(month), int(day)) < century_start.timetuple()[:3]:
            full_year += 100
    with suppress(ValueError):
        return datetime(full_year, int(month), int(day))
    return None


def _split_date_and_time(text: pa.Array) -> list[pa.Array]:
    """Return the date and time strings, with nulls where `text` is not a date.

    Regex capture is slow, so a single separating space is split on directly.
    """
    if not all_match(text, _SPACED_DATE):
        return pc.extract_regex(text, _DATE).flatten()
    parts = pc.split_pattern(text, " ", max_splits=1)
    return [pc.list_element(parts, k) for k in range(2)]


def parse_dates(text: pa.Array, century_start: datetime) -> dict[str, Array]:
    """Return the timestamps under each day/month order, with NaT where parsing fails."""
    with suppress(pa.ArrowInvalid):
        text[:SAMPLE_SIZE].cast(pa.timestamp("us"))  # A failing cast is slow on a whole column.
        return dict.fromkeys(ORDERS, text.cast(pa.timestamp("us")).to_numpy())
    days, times = (part.dictionary_encode() for part in _split_date_and_time(text))
    # Each distinct date and time of day is parsed once; they are far fewer than timestamps.
    clock = times.dictionary.cast(pa.string())
    for pattern, replacement in _CLOCK_REPLACEMENTS.items():
        clock = pc.replace_substring_regex(clock, pattern, replacement)
    clock = pc.utf8_replace_slice(clock, 0, 0, "1970-01-01 ")
    since_midnight = _parse_timestamps(clock, "ISO8601")
    is_unparsed = np.isnat(since_midnight)
    since_midnight[is_unparsed] = _parse_timestamps(clock.filter(is_unparsed), "mixed")
    offsets = np.append(since_midnight - np.datetime64(0, "us"), np.timedelta64("NaT", "us"))
    offsets = offsets[times.indices.fill_null(-1).to_numpy()]
    by_order = {}
    for order in ORDERS:
        dates = [_parse_date(day, order, century_start) for day in days.dictionary.to_pylist()]
        midnights = np.array([*dates, None], UNIT)
        by_order[order] = midnights[days.indices.fill_null(-1).to_numpy()] + offsets
    return by_order
