"""Parse dates as Java's non-lenient SimpleDateFormat does in English, which ARFF specifies.

A pattern becomes one regular expression with a named group per field. The groups are then
combined with array arithmetic. A time with a zone becomes UTC.
"""

import re
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io.inference.dates import UNIT
from widemargin.io.strings import extract_groups, parse_floats

_TOKEN = re.compile(r"'((?:[^']|'')*)'|([A-Za-z])\2*|.", re.DOTALL)
_MONTHS = (
    "january february march april may june july august september october november december".split()
)
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()
# The valid range of each numeric pattern letter.
_RANGES = {
    "y": (0, 9999),
    "M": (1, 12),
    "d": (1, 31),
    "D": (1, 366),
    "H": (0, 23),
    "k": (1, 24),
    "K": (0, 11),
    "h": (1, 12),
    "m": (0, 59),
    "s": (0, 59),
    "S": (0, 10**9),
    "u": (1, 7),
}
_EQUIVALENT_LETTERS = {"L": "M", "Z": "z", "X": "z"}
# Hours east of UTC, by abbreviation and full name. IST is omitted: it names three zones.
_ZONES = {
    name.lower(): hours
    for hours, names in {
        -10: "HST,Hawaii Standard Time",
        -9: "AKST,Alaska Standard Time",
        -8: "PST,Pacific Standard Time,AKDT,Alaska Daylight Time",
        -7: "PDT,Pacific Daylight Time,MST,Mountain Standard Time",
        -6: "MDT,Mountain Daylight Time,CST,Central Standard Time",
        -5: "CDT,Central Daylight Time,EST,Eastern Standard Time",
        -4: "EDT,Eastern Daylight Time,AST,Atlantic Standard Time",
        -3: "ADT,Atlantic Daylight Time,BRT,ART",
        0: "Z,UTC,GMT,WET,Coordinated Universal Time,Greenwich Mean Time",
        1: "BST,British Summer Time,WEST,WAT,CET,Central European Standard Time",
        2: "CEST,Central European Summer Time,EET,Eastern European Standard Time,SAST",
        3: "EEST,Eastern European Summer Time,MSK,EAT",
        5: "PKT",
        5.5: "India Standard Time",
        7: "WIB,ICT",
        8: "HKT,SGT,AWST,China Standard Time",
        9: "JST,Japan Standard Time,KST,Korean Standard Time",
        9.5: "ACST",
        10: "AEST",
        10.5: "ACDT",
        11: "AEDT",
        12: "NZST",
        13: "NZDT",
    }.items()
    for name in names.split(",")
}
_OFFSET = r"(?:GMT|UTC)?([-+])(\d\d?):?(\d\d)?"


def _join_alternatives(names: list[str]) -> str:
    return "|".join(sorted(names, key=len, reverse=True))


_TEXT_FIELDS = {
    "M": _join_alternatives([*_MONTHS, *(name[:3] for name in _MONTHS)]),
    "E": _join_alternatives([*_WEEKDAYS, *(name[:3] for name in _WEEKDAYS)]),
    "a": "am|pm",
    "z": rf"(?:GMT|UTC)?[-+]\d\d?(?::?\d\d)?|{_join_alternatives(list(_ZONES))}",
}


def compile_pattern(pattern: str) -> str:
    """Return the regular expression for a SimpleDateFormat pattern, or raise ValueError."""
    tokens = list(_TOKEN.finditer(pattern))
    parts = ["^"]
    letters = set()
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token[2] is None:
            literal = token[0] if token[1] is None else token[1].replace("''", "'") or "'"
            parts.append("".join(rf"\x{{{ord(character):x}}}" for character in literal))
            continue
        letter = _EQUIVALENT_LETTERS.get(token[2], token[2])
        count = len(token[0])
        if letter not in _RANGES and letter not in _TEXT_FIELDS:
            raise ValueError(f"the letter {letter!r} is not supported")
        if letter in letters:
            raise ValueError("a field is repeated")
        letters.add(letter)
        if letter not in _RANGES or (letter == "M" and count >= 3):
            name, value = f"{letter}_text", f"(?i:{_TEXT_FIELDS[letter]})"
        else:
            # The count of letters limits the digits only when another field follows directly.
            is_adjacent = following is not None and following[2] is not None
            name = "y_short" if letter == "y" and count <= 2 else letter
            value = rf"\d{{1,{min(count, 9)}}}" if is_adjacent else r"\d+"
        parts.append(rf"[ \t]*(?P<{name}>{value})")
    return "".join(parts) + "(?P<rest>)"  # Java ignores the text after the last field.


def _parse_text_field(letter: str, text: str) -> float:
    """Return a month's number, the hours that AM or PM adds, or a zone's offset in hours."""
    if letter == "M":
        return next(k for k, name in enumerate(_MONTHS, 1) if name.startswith(text.lower()))
    if letter == "a":
        return 12 if text.lower() == "pm" else 0
    if offset := re.fullmatch(_OFFSET, text.upper()):
        return (int(offset[2]) + int(offset[3] or 0) / 60) * (-1 if offset[1] == "-" else 1)
    return _ZONES[text.lower()]


def parse_dates(text: pa.Array, pattern: str, century_start: datetime) -> Array:
    """Return the timestamps, with NaT where `pattern` does not match or the date does not exist."""
    groups = extract_groups(text, compile_pattern(pattern))
    is_valid = groups["rest"].is_valid().to_numpy(zero_copy_only=False).copy()
    fields: dict[str, Array] = {}
    for name, values in groups.items():
        letter = name[0]
        if name in ("M_text", "a_text", "z_text"):
            encoded = values.dictionary_encode()
            parsed = [_parse_text_field(letter, value) for value in encoded.dictionary.to_pylist()]
            fields[letter] = np.append(parsed, 1)[encoded.indices.fill_null(-1).to_numpy()]
        elif letter in _RANGES:
            numbers = parse_floats(values)
            low, high = _RANGES[letter]
            is_valid &= (numbers >= low) & (numbers <= high)
            fields[letter] = np.where(is_valid, numbers, low)

    def get_field(letter: str, default: int) -> Array:
        return fields.get(letter, np.full(len(text), default))

    year = get_field("y", 1970)
    month, day = get_field("M", 1), get_field("d", 1)
    if "y_short" in groups:  # Only exactly two digits are an abbreviation.
        is_short = pc.binary_length(groups["y_short"]).fill_null(0).to_numpy() == 2
        full_year = year + century_start.year // 100 * 100
        is_early = full_year * 10_000 + month * 100 + day < int(f"{century_start:%Y%m%d}")
        year = np.where(is_short, full_year + 100 * is_early, year)
    is_ordinal = "D" in fields and "d" not in fields
    period = "datetime64[Y]" if is_ordinal else "datetime64[M]"
    n_periods = year - 1970 if is_ordinal else (year - 1970) * 12 + month - 1
    start = n_periods.astype(int).astype(period)
    day_offsets = (fields["D"] if is_ordinal else day) - 1
    days = start.astype("datetime64[D]") + day_offsets.astype("m8[D]")
    is_valid &= (days.astype(period) == start) & (year > 0)

    if "H" in fields or "k" in fields:
        hour = fields.get("H", get_field("k", 0)) % 24
    else:
        hour = fields.get("K", get_field("h", 0)) % 12 + get_field("a", 0)
    seconds = (hour - get_field("z", 0)) * 3600 + get_field("m", 0) * 60 + get_field("s", 0)
    if "S" in fields:  # Java counts milliseconds. More digits, which it rejects, are a fraction.
        digit_count = pc.binary_length(groups["S"]).fill_null(3).to_numpy()
        seconds = seconds + fields["S"] / 10.0 ** np.clip(digit_count, 3, 30)
    timestamps = days.astype(UNIT) + np.rint(seconds * 1e6).astype("m8[us]")
    return np.where(is_valid, timestamps, np.datetime64("NaT", "us"))
