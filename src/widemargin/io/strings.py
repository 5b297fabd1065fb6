"""Operations on Arrow string columns: trimming, missing-value markers and conversions."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

type ArrowArray = pa.Array | pa.ChunkedArray

SAMPLE_SIZE = 200  # The number of values that are tested before the whole column is.
BLANK_MARKERS = ("", "?")
# Missing in any column, unless it is a column of codes such as NA for Namibia.
NA_MARKERS = tuple("NA N/A n/a #N/A <NA> NaN nan NaT NULL null \\N".split())
# Missing in numeric and date columns, in any letter case. In a text column, None is a value.
NUMERIC_NA_MARKERS = (
    *BLANK_MARKERS,
    *map(str.lower, NA_MARKERS),
    *"none nil missing unknown n.a. n.a n.d. k.a. - -- --- \u2013 \u2014 . .. ... ?? ???".split(),
    *("0000-00-00", "0000-00-00 00:00:00"),  # MySQL's zero dates.
    # Spreadsheet error values, in English and other major Western languages.
    *"#div/0! #value! #ref! #name? #num! #null! #spill! #calc! #error!".split(),
    *"#nv #wert! #bezug! #zahl! #valeur! #nom? #nombre! #n/d #valor! #valore! #rif!".split(),
    *"#¡div/0! #¡valor! #¡ref! #¡num! #n/b #waarde! #deel/0!".split(),
)
PADDING = " \t\n\r\0\xa0\u200b\u202f\u3000\ufeff"
_UNNORMALIZED_CHARACTERS = r"[\xa0\x{300}-\x{36f}\x{1161}-\x{11c2}\x{3099}\x{309a}]"


def is_string(column: ArrowArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def any_true(mask: ArrowArray) -> bool:
    return bool(pc.any(mask).as_py())


def all_true(mask: ArrowArray) -> bool:
    """Whether no element of `mask` is false. Nulls are ignored."""
    return pc.all(mask).as_py() is not False


def all_match(text: ArrowArray, pattern: str) -> bool:
    parts = (text[:SAMPLE_SIZE], text)
    return all(all_true(pc.match_substring_regex(part, pattern)) for part in parts)


def trim_padding(text: ArrowArray) -> ArrowArray:
    return pc.utf8_trim(text, PADDING)


def unwrap_text_formulas(text: ArrowArray) -> ArrowArray:
    """Replace ="007" by 007. Exports write such formulas to preserve leading zeros."""
    if not any_true(pc.starts_with(text[:SAMPLE_SIZE], '="')):
        return text
    return pc.replace_substring_regex(text, '^="([^"]*)"$', r"\1")


def is_blank(column: ArrowArray) -> bool:
    parts = (column[:SAMPLE_SIZE], column)
    return is_string(column) and all(all_true(pc.equal(trim_padding(part), "")) for part in parts)


def normalize_unicode(text: ArrowArray) -> ArrowArray:
    """Replace no-break spaces, and normalize to NFC, since macOS writes decomposed accents."""
    if all_true(pc.string_is_ascii(text)):
        return text
    needs_normalization = pc.match_substring_regex(text, _UNNORMALIZED_CHARACTERS).fill_null(False)
    if not any_true(needs_normalization):
        return text
    normalized = pc.utf8_normalize(pc.if_else(needs_normalization, text, None), "NFC")
    return pc.coalesce(pc.replace_substring(normalized, "\xa0", " "), text)


def mask_values(text: ArrowArray, markers: tuple[str, ...]) -> ArrowArray:
    """Replace each value that is in `markers` by null."""
    return _mask(text, pc.is_in(text, pa.array(markers, text.type)))


def mask_numeric_na(text: ArrowArray) -> ArrowArray:
    """Replace `NUMERIC_NA_MARKERS`, in any letter case, by null."""
    return _mask(text, pc.is_in(pc.ascii_lower(text), pa.array(NUMERIC_NA_MARKERS, text.type)))


def _mask(text: ArrowArray, is_null: ArrowArray) -> ArrowArray:
    return pc.if_else(is_null, None, text) if any_true(is_null) else text


def to_strings(column: ArrowArray) -> ArrowArray:
    """Format a column of any type as a CSV file would store it."""
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False")
    text = column.cast(pa.large_string())
    if pa.types.is_timestamp(column.type):
        return pc.replace_substring_regex(text, r"( 00:00:00)?\.0+$", "")
    if pa.types.is_floating(column.type):  # Arrow writes 12345678901 with an exponent.
        is_integer = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**53))
        integers = pc.if_else(is_integer, column, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(pa.large_string()), text)
    return text


def extract_groups(text: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return each named group: null where `pattern` fails, and "" where the group is unused."""
    matches = pc.extract_regex(text.cast(pa.string()), pattern)
    return dict(zip((field.name for field in matches.type), matches.flatten(), strict=True))


def parse_floats(digits: pa.Array) -> np.ndarray:
    """Convert the output of `extract_groups`, with NaN for nulls and empty strings."""
    return mask_values(digits, ("",)).cast(pa.float64()).to_numpy(zero_copy_only=False)


def to_pandas_strings(text: pa.ChunkedArray) -> pd.api.extensions.ExtensionArray:
    return pd.array(text.cast(pa.large_string()), pd.StringDtype("pyarrow", np.nan))
