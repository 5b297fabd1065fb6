"""Match labels and categories by value, regardless of how each file spells them."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array

# Codes of at most this length are case-sensitive, as in the genotypes AA, Aa and aa.
_MAX_CODE_LENGTH = 2
# Maps typographic quotes and dashes to ASCII.
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
# Without leading zeros, an exponent, or trailing zeros after a nonzero decimal.
_PLAIN_NUMBER = re.compile(r"[+-]?(0|[1-9]\d*)?(\.0*|,00?|[.,]\d*[1-9])?")
_CASE_INSENSITIVE_CODES = ({"y", "n"}, {"t", "f"}, {"m", "f"})


def format_value(value: Any) -> str:
    """Format a cell as text, writing an integral float without a decimal point."""
    is_integral = isinstance(value, float) and value.is_integer() and abs(value) < 1e16
    return str(int(value) if is_integral else value)


def factorize_as_text(column: pd.Series) -> tuple[Array, list[str]]:
    """Return each row's index into the distinct spellings (-1 if missing), and the spellings."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, values = column.cat.codes.to_numpy(np.intp), column.cat.categories
    else:
        codes, values = pd.factorize(column)
    return codes, [format_value(value) for value in values.tolist()]


def get_value_key(spelling: str, *, keeps_case: bool = False) -> tuple[float, str]:
    """Return a sortable key under which 1, 1.0 and +1 are equal, as are 'Yes' and ' yes.'."""
    word = " ".join(unicodedata.normalize("NFKC", spelling).translate(_ASCII_PUNCTUATION).split())
    try:
        number = math.inf if "_" in word else float(word.replace(",", "."))
    except ValueError:
        number = math.inf
    if abs(number) < 2**53:  # Longer codes would lose digits.
        return number, ""
    word = word.removesuffix(".") or word
    return math.inf, word if keeps_case else word.casefold()


def _get_strict_key(spelling: str, *, keeps_case: bool = False) -> tuple[float, str]:
    """Like `meaning`, but distinguish 3.10 from 3.1 and 07 from 7, as versions and codes do."""
    number, word = get_value_key(spelling, keeps_case=keeps_case)
    if number == math.inf:
        return number, word
    digits = unicodedata.normalize("NFKC", spelling).translate(_ASCII_PUNCTUATION).strip()
    return number, "" if _PLAIN_NUMBER.fullmatch(digits) else digits.removeprefix("+")


def merge_spellings(
    spellings: Sequence[str], counts: Array, is_declared: bool
) -> tuple[list[str], Array]:
    """Return the sorted values, each in its most frequent spelling, and each spelling's index.

    If `is_declared`, the values stay distinct and in order. A spelling with a zero count gets -1.
    """
    used: list[int] = np.flatnonzero(counts).tolist()
    indices = np.full(len(spellings), -1)
    if is_declared:
        indices[used] = np.arange(len(used))
        return [spellings[k] for k in used], indices
    used.sort(key=lambda k: -counts[k])
    keys = [_get_strict_key(spellings[k]) for k in used]
    words = {word if number == math.inf else "" for number, word in keys}
    if max(map(len, words), default=0) <= _MAX_CODE_LENGTH and words not in _CASE_INSENSITIVE_CODES:
        keys = [_get_strict_key(spellings[k], keeps_case=True) for k in used]
    names = {key: spellings[k] for key, k in zip(keys[::-1], used[::-1], strict=True)}
    ranks = {key: rank for rank, key in enumerate(sorted(names))}
    indices[used] = [ranks[key] for key in keys]
    return [names[key] for key in ranks], indices


def match_values(spellings: Sequence[str], values: Sequence[str]) -> Array:
    """Return each spelling's index in `values` by the strictest available match, or -1."""
    exact = {value: k for k, value in enumerate(values)}
    indices = np.array([exact.get(spelling, -1) for spelling in spellings], np.intp)
    for get_key, keeps_case in (
        (get_value_key, True),
        (get_value_key, False),
        (_get_strict_key, True),
    ):
        if unmatched := np.flatnonzero(indices < 0).tolist():
            keys: dict[tuple[float, str], int] = {}
            for k, value in enumerate(values):
                key = get_key(value, keeps_case=keeps_case)
                keys[key] = -1 if key in keys else k
            indices[unmatched] = [
                keys.get(get_key(spellings[k], keeps_case=keeps_case), -1) for k in unmatched
            ]
    return indices
