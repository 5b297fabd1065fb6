"""Free text as TF-IDF in ONNX, with exactly the tokens of the `Words` encoder.

Standard ONNX cannot split a string into characters, so that step uses ONNX Runtime's Tokenizer.
The operator for lowercasing needs a locale that many servers lack, so each character is looked up
instead. A word is then an n-gram of character codes that starts and ends with a separator.
"""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from widemargin.storage.onnx.graph import Tensor
from widemargin.workbench.preprocessing.encoders import Words
from widemargin.workbench.preprocessing.encoders.words import NGRAM_PREFIX

_SEPARATOR = 0
_UNKNOWN_LETTER = 1
_MAX_WORD_LENGTH = 2_000  # The runtime recurses once for each letter, and can overflow its stack.
_CODE_POINT_STOP = 0x20000  # No later letter has a case or is composed by NFC.
_WORD_CHARACTER = r"[\pL\pN_]"  # Python's \w, in RE2's syntax.
_HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)
_ID_BASE = 2**15  # Four character ids, the longest canonical decomposition, fit in an int64.
# Two capitals have no single lowercase letter. The first becomes an i and a combining dot, which
# ends the word. The second becomes a final sigma at the end of a word.
_DOTTED_CAPITAL_I = ord("\u0130")
_CAPITAL_SIGMA = ord("\u03a3")
_SMALL_SIGMA = ord("\u03c3")
_FINAL_SIGMA = ord("\u03c2")


def compute_tfidf(texts: Tensor, encoder: Words) -> Tensor:
    """Return `encoder.encode` for a column of strings."""
    max_length = max(map(len, encoder.vocabulary))
    if max_length > _MAX_WORD_LENGTH:
        raise ValueError(
            f"Cannot export this model: {encoder.columns[0]!r} has a word of {max_length:,} "
            f"characters, and the limit for ONNX is {_MAX_WORD_LENGTH:,}. Remove it and retrain."
        )
    codes = _encode_characters(texts, encoder.vocabulary)
    counts = _count_terms(codes, encoder.vocabulary).astype(np.float64)
    values = (counts.apply("Min", 1.0) + counts.apply("Max", 1.0).apply("Log")) * encoder.idf[None]
    return values / values.apply("ReduceSumSquare", [1]).apply("Sqrt").apply("Max", 1e-300)


def _encode_characters(texts: Tensor, vocabulary: Sequence[str]) -> Tensor:
    """Return each text's lowercase code points, with a separator at each end."""
    graph = texts.graph
    graph.opsets |= {"": 20, "com.microsoft": 1}
    characters = texts.apply("StringConcat", np.array(" ", object)).apply(
        "Tokenizer", domain="com.microsoft", separators=[""], pad_value=" ", mark=0, mincharnum=1
    )
    characters = characters.reshape(0, -1)
    known_codes = _build_lowercase_table(set("".join(vocabulary)) - {NGRAM_PREFIX})
    is_in_word = characters.apply("RegexFullMatch", pattern=_WORD_CHARACTER)
    codes = is_in_word.select(characters.look_up(known_codes, _UNKNOWN_LETTER), _SEPARATOR)
    codes, is_absorbed = _compose_letters(characters, codes, known_codes)

    is_word_end = codes.apply("Pad", [0, -1, 0, 1]).apply("Equal", _SEPARATOR)
    sigmas = is_word_end.select(_FINAL_SIGMA, _SMALL_SIGMA)
    codes = codes.apply("Equal", _CAPITAL_SIGMA).select(sigmas, codes)

    is_dotted = codes.apply("Equal", _DOTTED_CAPITAL_I)
    widths = is_absorbed.select(0, is_dotted.astype(np.int64) + 1)
    indices = widths.apply("CumSum", 1, exclusive=1) + 1
    length = indices.apply("ReduceMax", keepdims=False) + np.ones(1, int)
    shape = graph.concatenate([codes.apply("Shape", end=1), length], axis=0)
    # An absorbed character has the next one's index, and adds zero to it.
    letters = is_absorbed.select(0, is_dotted.select(ord("i"), codes))
    separators = graph.apply("Expand", _SEPARATOR, shape)
    return separators.apply("ScatterElements", indices, letters, axis=1, reduction="add")


def _build_lowercase_table(alphabet: set[str]) -> dict[str, int]:
    """Map each letter whose lowercase is in `alphabet` to the code point of that lowercase."""
    letters = itertools.chain(sorted(alphabet), map(chr, range(_CODE_POINT_STOP)))
    table = {letter: ord(letter.lower()) for letter in letters if letter.lower() in alphabet}
    return table | {chr(code): code for code in (_DOTTED_CAPITAL_I, _CAPITAL_SIGMA)}


@cache
def _get_composed_letters() -> tuple[str, ...]:
    """Return the letters that NFC composes from several characters, except Hangul syllables."""
    letters = filter(unicodedata.decomposition, map(chr, range(_CODE_POINT_STOP)))
    return tuple(
        letter
        for letter in letters
        if letter.isalpha()
        and unicodedata.is_normalized("NFC", letter)
        and not unicodedata.is_normalized("NFD", letter)
        and ord(letter) not in _HANGUL_SYLLABLES
    )


def _compose_letters(
    characters: Tensor, codes: Tensor, known_codes: Mapping[str, int]
) -> tuple[Tensor, Tensor]:
    """Compose decomposed letters, as NFC does. Both tensors are [row, character].

    Return `codes` with each such letter's code at its first character, and a mask of its other
    characters.
    """
    # A syllable outside the vocabulary decomposes into letters, so it splits no word.
    syllables = [letter for letter in known_codes if ord(letter) in _HANGUL_SYLLABLES]
    sequences = {
        unicodedata.normalize("NFD", letter): known_codes.get(letter, _UNKNOWN_LETTER)
        for letter in (*_get_composed_letters(), *syllables)
    }
    ids = {character: index for index, character in enumerate(sorted(set("".join(sequences))), 1)}
    tables_by_length: dict[int, dict[int, int]] = defaultdict(dict)
    for sequence, code in sequences.items():
        key = sum(ids[character] * _ID_BASE**offset for offset, character in enumerate(sequence))
        tables_by_length[len(sequence)][key] = code

    keys = character_ids = characters.look_up(ids, 0)
    is_absorbed = characters.graph.add_constant(False)
    for length in range(2, max(tables_by_length) + 1):  # A longer sequence overrides its prefix.
        keys = character_ids + keys.apply("Pad", [0, -1, 0, 1]) * _ID_BASE
        composed = keys.look_up(tables_by_length[length], -1)
        codes = (composed >= 0).select(composed, codes)
        for offset in range(1, length):
            is_covered = composed.apply("Pad", [0, offset, 0, 0], -1) >= 0
            is_absorbed = is_absorbed.apply("Or", is_covered.slice(0, -offset, axis=1))
    return codes, is_absorbed


def _count_terms(codes: Tensor, vocabulary: Sequence[str]) -> Tensor:
    ngrams = [
        [*map(ord, term[1:])]
        if term.startswith(NGRAM_PREFIX)
        else [_SEPARATOR, *map(ord, term), _SEPARATOR]
        for term in vocabulary
    ]
    # The operator requires its n-grams in order of length.
    order = sorted(range(len(ngrams)), key=lambda index: len(ngrams[index]))
    ngrams = [ngrams[index] for index in order]
    counts_by_length = np.bincount([len(ngram) for ngram in ngrams])
    return codes.apply(
        "TfIdfVectorizer",
        mode="TF",
        min_gram_length=len(ngrams[0]),
        max_gram_length=len(ngrams[-1]),
        max_skip_count=0,
        pool_int64s=list(itertools.chain.from_iterable(ngrams)),
        ngram_counts=(counts_by_length * np.arange(len(counts_by_length))).cumsum()[:-1].tolist(),
        ngram_indexes=order,
    )
