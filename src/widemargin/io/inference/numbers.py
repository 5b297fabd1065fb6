"""Parse formatted numbers: decimal marks, thousands separators, signs, currencies and units."""

import re
from contextlib import suppress
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io.strings import (
    BLANK_MARKERS,
    NUMERIC_NA_MARKERS,
    SAMPLE_SIZE,
    all_match,
    all_true,
    any_true,
    extract_groups,
    mask_values,
)

_COMMON_NA_MARKERS = (*BLANK_MARKERS, "NA")
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪]|Rs\.?|[Kk]r\.?|USD|EUR|GBP|INR|CHF|[円元원]"
# Any other unit needs a space before it, since 12a and 3rd are not measurements.
_ATTACHED_UNIT = "%|°[CF]?|[kmc]m|[km]g|m[lL]|lbs?|oz|kWh?|[KMGT]B|ms"
_FORMATTED_NUMBER = (
    rf"^(?P<sign>[-+(]?) ?(?P<before>{_CURRENCY})? ?(?P<inner>[-+(]?)"
    r"(?P<body>[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][-+]?\d+)?)(?P<after>[-)]?)"
    rf"(?: ?(?P<symbol>{_CURRENCY})|(?P<unit> ?(?:{_ATTACHED_UNIT})| [^\d\s()]{{1,8}}2?))?"
    r"(?P<close>\)?)$"
)
# Accounting formats write zero as a dash: "$ -" is 0 and "12,-" is 12.00.
_DASHED_ZERO = rf"^(?:({_CURRENCY}) *-|-( +(?:{_CURRENCY})))$"
_DASHED_CENTS = r"(\d[.,])--?( |$)"
_BARE_NUMBER = r"^-?\d[\d.,]*\d$|^-?\d$"
# A spreadsheet's ### for a narrow column, or a formatted null such as "null kW" or "$ NaN".
_NULL = "(?i:null|nan|n/a|none|undefined)"
_MISSING_NUMBER = re.compile(
    rf"#{{2,}}|{_NULL} ?(?:{_ATTACHED_UNIT}|{_CURRENCY})|(?:{_CURRENCY}) ?{_NULL}"
    r"|(?:null|NULL|nan|NaN) [^\d\s]{1,8}"
)
_NEGATIVE_SIGNS = ["-", "()"]
_HOMOGLYPHS = {"\u2212": "-", "\u2013": "-", "\u2019": "'"}


def _build_grammar(decimal_mark: str, group_separator: str) -> str:
    # Indian numbers have groups of two before the last: 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}([{group_separator}' ]\d{{3}})+"
    grouped += rf"|[1-9]\d?({group_separator}\d\d)+{group_separator}\d{{3}}"
    return rf"^((\d+|{grouped})({decimal_mark}\d*)?|{decimal_mark}\d+)([eE][-+]?\d+)?$"


_GRAMMARS = {".": _build_grammar(r"\.", ","), ",": _build_grammar(",", r"\.")}


def is_number(cell: str, *, with_unit: bool = False) -> bool:
    """Whether `cell` is a number under either decimal mark."""
    if not cell.isascii():
        cell = normalize("NFKC", cell).translate(str.maketrans(_HOMOGLYPHS))
    expanded = re.sub(_DASHED_CENTS, r"\g<1>00\2", cell) if "-" in cell else cell
    match = re.match(_FORMATTED_NUMBER, expanded)
    if not match:
        is_infinite = cell.lstrip("+-").lower() in ("inf", "infinity")
        return is_infinite or bool(re.match(_DASHED_ZERO, cell))
    return with_unit or (match["unit"] or "%").endswith("%")


def is_missing_marker(cell: str, unit: str = "") -> bool:
    """Whether `cell` means "missing" among numbers, bare or with the column's `unit`."""
    bare_cell = cell.removeprefix(unit).removesuffix(unit).strip() if unit else cell
    return bare_cell.lower() in NUMERIC_NA_MARKERS or bool(_MISSING_NUMBER.fullmatch(cell))


def parse_plain(text: pa.ChunkedArray) -> Array | None:
    """Parse `text` if every value is a float literal or missing. Otherwise return None."""
    for markers in ((), _COMMON_NA_MARKERS):
        with suppress(pa.ArrowInvalid):
            # A failing cast is slow, so a sample is tried first.
            for part in [text[:SAMPLE_SIZE], text] if len(text) > SAMPLE_SIZE else [text]:
                values = (mask_values(part, markers) if markers else part).cast(pa.float64())
            return values.to_numpy()
    return None


def _parse_with_each_mark(unsigned: pa.Array, sign_factors: Array) -> dict[str, Array]:
    by_mark = {}
    for mark, grammar in _GRAMMARS.items():
        digits = pc.if_else(pc.match_substring_regex(unsigned, grammar), unsigned, None)
        for group_separator in ",.' ".replace(mark, ""):
            digits = pc.replace_substring(digits, group_separator, "")
        values = pc.replace_substring(digits, ",", ".").cast(pa.float64())
        by_mark[mark] = sign_factors * values.to_numpy(zero_copy_only=False)
    return by_mark


def parse_formatted(text: pa.Array) -> tuple[dict[str, Array], str]:
    """Return the values under each decimal mark, with NaN where parsing fails, and the unit."""
    if all_match(text, _BARE_NUMBER):  # Fast path: no currency symbol or unit to remove.
        sign_factors = np.where(pc.starts_with(text, "-"), -1.0, 1.0)
        return _parse_with_each_mark(pc.ascii_ltrim(text, "-"), sign_factors), ""
    if not all_true(pc.string_is_ascii(text)):
        text = pc.utf8_normalize(text, "NFKC")  # Full-width digits and no-break spaces.
        for homoglyph, sign in _HOMOGLYPHS.items():
            text = pc.replace_substring(text, homoglyph, sign)
    if any_true(pc.match_substring_regex(text, "-( |$)")):
        text = pc.replace_substring_regex(text, _DASHED_ZERO, r"\10\2")
        text = pc.replace_substring_regex(text, _DASHED_CENTS, r"\100\2")
    groups = extract_groups(text, _FORMATTED_NUMBER)
    signs = pc.binary_join_element_wise(*map(groups.get, ("sign", "inner", "after", "close")), "")
    is_valid = pc.is_in(signs, pa.array(["", "+", *_NEGATIVE_SIGNS]))
    # The currency symbol is optional in each value, but the unit is not: "5 k" is not 5.
    currency = pc.binary_join_element_wise(groups["before"], groups["symbol"], "")
    unit = pc.utf8_trim_whitespace(groups["unit"])
    unit_label = ""
    for affixes in (pc.if_else(pc.equal(currency, ""), None, currency), unit):
        counts = pc.value_counts(affixes.drop_null())
        if len(counts):
            most_common = counts.field(0)[int(np.argmax(counts.field(1)))]
            is_valid = pc.and_(is_valid, pc.equal(affixes, most_common).fill_null(True))
            unit_label += most_common.as_py()
    sign_factors = np.where(pc.is_in(signs, pa.array(_NEGATIVE_SIGNS)), -1.0, 1.0)
    digits = pc.if_else(is_valid, groups["body"], None)
    return _parse_with_each_mark(digits, sign_factors), unit_label


def infer_decimal_mark(by_mark: dict[str, Array]) -> str:
    """Return the decimal mark under which more values parse, or "" for a tie."""
    n_point_failures, n_comma_failures = (np.isnan(by_mark[mark]).sum() for mark in ".,")
    if n_point_failures == n_comma_failures:
        return ""
    return "." if n_point_failures < n_comma_failures else ","
