"""Match categories as the workbench does, by RE2 patterns: ONNX cannot normalize a string."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from widemargin.io.strings import PADDING
from widemargin.storage.onnx.graph import Tensor
from widemargin.workbench.preprocessing.value_matching import get_value_key

# RE2 logs an error when a pattern's DFA outgrows its memory budget, so alternations are split.
_MAX_PATTERN_LENGTH = 5_000
_FULL_WIDTH_OFFSET = 0xFEE0  # From printable ASCII.
_TYPOGRAPHIC_VARIANTS = {"'": "\u2018\u2019", '"': "\u201c\u201d", "-": "\u2013\u2014\u2212"}


def match_markers(strings: Tensor, markers: Iterable[str]) -> Tensor:
    """Return whether each string, without its padding, equals one of `markers`."""
    return _match_padded(strings, map(_escape, markers))


def find_categories(
    strings: Tensor,
    exact_indices: Mapping[str, int],
    values: Sequence[str],
    missing_markers: Iterable[str],
    missing_index: int,
) -> Tensor:
    """Return each string's index in `values`, or `missing_index`, or -1.

    Patterns are slow, so they see only the distinct strings that `exact_indices` lacks. Each
    pattern is an alternation that gives one bit of the 1-based position in a batch of values.
    """
    graph = strings.graph
    exact = strings.look_up(exact_indices, -1)
    is_exact = exact >= 0
    distinct, _, inverse = graph.add_node(
        "Unique", 3, is_exact.select(np.array("", object), strings)
    )
    indices = graph.add_constant(-1)
    for batch in _batch_patterns(_build_category_patterns(values)):
        position = graph.add_constant(0)
        for bit in (1 << shift for shift in range(len(batch).bit_length())):
            patterns = [pattern for k, pattern in enumerate(batch.values(), 1) if k & bit]
            position = position + _match_padded(distinct, patterns).astype(np.int64) * bit
        indices = indices.apply("Max", position.look_up(dict(enumerate(batch, 1)), -1))
    indices = match_markers(distinct, missing_markers).select(missing_index, indices)
    return is_exact.select(exact, indices.take(inverse, axis=0).reshape(-1, 1))


def _escape(text: str) -> str:
    return "".join(c if c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _match_padded(strings: Tensor, patterns: Iterable[str]) -> Tensor:
    """Return whether each string, without its padding, matches one of `patterns`."""
    strings.graph.opsets[""] = 20
    padding = rf"[\s\pZ{_escape(PADDING)}]*"
    return strings.apply("RegexFullMatch", pattern=f"{padding}(?:{'|'.join(patterns)}){padding}")


def _build_character_pattern(character: str) -> str:
    if character == " ":
        return r"[\s\pZ]+"
    variants = character + _TYPOGRAPHIC_VARIANTS.get(character, "")
    if "!" <= character <= "~":
        variants += chr(ord(character) + _FULL_WIDTH_OFFSET)
    pattern = f"[{_escape(variants)}]"
    decomposed = unicodedata.normalize("NFD", character)
    return pattern if decomposed == character else f"(?:{pattern}|{_escape(decomposed)})"


def _build_number_pattern(number: float) -> str:
    whole, _, fraction = np.format_float_positional(abs(number)).partition(".")
    sign = _build_character_pattern("-") if number < 0 else r"\+?"
    return f"{sign}0*{whole}" + (f"[.,]{fraction}0*" if fraction else "(?:[.,]0*)?")


def _build_category_patterns(values: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield (index, pattern) for the strings that the encoder maps to each of `values`.

    No string matches two patterns. Letter case counts only where it tells two values apart.
    """
    cased_keys = [get_value_key(value, keeps_case=True) for value in values]
    cased_counts = Counter(cased_keys)
    folded_counts = Counter(map(get_value_key, values))
    for index, (value, key) in enumerate(zip(values, cased_keys, strict=True)):
        number, word = key
        if cased_counts[key] > 1:
            continue
        if np.isfinite(number):
            yield index, _build_number_pattern(number)
        elif word:
            flags = "i" if folded_counts[get_value_key(value)] == 1 else ""
            period = r"\.?" if get_value_key(word, keeps_case=True) == key else r"\."
            yield index, f"(?{flags}:{''.join(map(_build_character_pattern, word))}){period}"


def _batch_patterns(patterns: Iterable[tuple[int, str]]) -> list[dict[int, str]]:
    batches: list[dict[int, str]] = []
    length = 0
    for index, pattern in patterns:
        if len(pattern) > _MAX_PATTERN_LENGTH:
            continue
        if not batches or length + len(pattern) > _MAX_PATTERN_LENGTH:
            batches.append({})
            length = 0
        batches[-1][index] = pattern
        length += len(pattern)
    return batches
