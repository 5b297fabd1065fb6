"""Times of day and durations, such as 18:55, 6:59:38 and 2h 50m, as seconds."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io.strings import extract_groups, parse_floats

# The units that `Layout.units` records. They differ in what a two-field value such as 18:55 means.
HOURS_FIRST = "h:mm:ss"
MINUTES_FIRST = "m:ss"
UNITS = (HOURS_FIRST, MINUTES_FIRST)

_CLOCK = (
    r"(?i)^(?P<sign>[-+]?)(?:(?P<days>\d+) days?,? )?(?P<first>\d{1,5}):(?P<second>[0-5]\d)"
    r"(?::(?P<third>[0-5]\d))?(?P<fraction>[.,]\d+)?(?: ?(?P<half>[ap])\.? ?m\.?)?$"
)
_AMOUNT = r"\d+(?:\.\d+)?"
_FIELDS = {
    "days": ("d|days?", 86400),
    "hours": ("h|hrs?|hours?", 3600),
    "minutes": ("m|mins?|minutes?", 60),
    "seconds": ("s|secs?|seconds?", 1),
}
# The P and T are those of ISO 8601's PT2H50M.
_SUFFIXED = "(?i)^(?:PT)?{}$".format(
    "".join(
        rf"(?:(?P<{name}>{_AMOUNT}) ?(?:{suffix})[.,]? ?)?" for name, (suffix, _) in _FIELDS.items()
    )
)
_CLOCK_REGEX = re.compile(_CLOCK)
_SUFFIXED_REGEX = re.compile(_SUFFIXED)


def _list_suffixed_fields(cell: str) -> list[str]:
    match = _SUFFIXED_REGEX.match(cell)
    return [name for name, amount in match.groupdict().items() if amount] if match else []


def is_duration(cell: str) -> bool:
    return bool(_CLOCK_REGEX.match(cell) or _list_suffixed_fields(cell))


def requires_conversion(cells: Iterable[str]) -> bool:
    """Whether these durations are more than numbers with one unit, as 45 min and 5m are."""
    fields = set()
    for cell in cells:
        cell_fields = _list_suffixed_fields(cell)
        if len(cell_fields) != 1 or cell.startswith("PT"):
            return True
        fields.update(cell_fields)
    # Other mixtures may be codes, and 3m beside 10d means months.
    return len(fields) > 1 and ("hours" in fields or fields == {"minutes", "seconds"})


def parse_durations(text: pa.Array, unit: str = "") -> tuple[Array, str]:
    """Return seconds, with NaN where a value does not parse, and the unit that was applied.

    Without `unit`, two fields are hours and minutes, unless the column has race times: 1:23.4,
    or 59:38 beside 1:02:11.
    """
    groups = extract_groups(text, _CLOCK)
    days, first, second, third = (
        parse_floats(groups[name]) for name in ("days", "first", "second", "third")
    )
    fraction = parse_floats(pc.replace_substring(groups["fraction"], ",", "."))
    meridiem = pc.ascii_lower(groups["half"]).fill_null("")
    is_pm = np.asarray(pc.equal(meridiem, "p"))
    has_meridiem = np.asarray(pc.not_equal(meridiem, ""))
    has_two_fields = ~np.isnan(first) & np.isnan(third) & ~has_meridiem
    has_fraction = ~np.isnan(fraction)
    if not unit:
        is_race = (first[has_two_fields] > 24).any() and not np.isnan(third).all()
        unit = MINUTES_FIRST if is_race or has_fraction[has_two_fields].any() else HOURS_FIRST
    first = np.where(has_meridiem, np.where(first <= 12, first % 12 + 12 * is_pm, np.nan), first)
    seconds = np.where(
        has_two_fields & (has_fraction | (unit == MINUTES_FIRST)),
        60 * first + second,
        3600 * first + 60 * second + np.nan_to_num(third),
    )
    sign = np.where(pc.equal(groups["sign"], "-").fill_null(False), -1.0, 1.0)
    seconds += np.nan_to_num(fraction)
    # In Python's "-1 day, 23:00:00" the sign belongs to the days alone.
    seconds = np.where(np.isnan(days), sign * seconds, sign * 86400 * days + seconds)
    if (is_unparsed := np.isnan(seconds)).any():
        groups = extract_groups(text.filter(is_unparsed), _SUFFIXED)
        terms = np.array([parse_floats(groups[n]) * scale for n, (_, scale) in _FIELDS.items()])
        seconds[is_unparsed] = np.where(np.isnan(terms).all(axis=0), np.nan, np.nansum(terms, 0))
    return seconds, unit
