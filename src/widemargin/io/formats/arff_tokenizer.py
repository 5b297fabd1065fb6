"""A vectorized tokenizer for the data rows of an ARFF file.

It follows Weka's rules. Commas and whitespace both separate values. Either quote character encloses
a value, in which a backslash escapes. Outside quotes, % starts a comment.
"""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io.dataset import UnclosedQuoteError
from widemargin.io.formats.arff_header import QUOTED_PATTERN, UNCLOSED_QUOTE, unescape
from widemargin.io.source import Block

_SPAN = re.compile(rf"""{QUOTED_PATTERN}|%.*|['"]""".encode())
_NO_OFFSETS = np.empty(0, np.int64)


def _find_offsets(text: bytes, characters: bytes) -> Array:
    data = np.frombuffer(text, np.uint8)
    matches = [data == mark for mark in characters if mark in text]
    return np.flatnonzero(np.logical_or.reduce(matches)) if matches else _NO_OFFSETS


def _find_quote_spans(text: bytes, line_ends: Array) -> Array | None:
    """Return the start and end buffer of quoted values, or None if they need the regex scan."""
    first = re.search(rb"['\"]", text) if b"'" in text or b'"' in text else None
    quote = first[0] if first else b"'"
    if b"\\" in text:
        text = text.replace(b"\\\\", b"\\_").replace(b"\\" + quote, b"\\_")
    offsets = _find_offsets(text, quote)
    others = _find_offsets(text, b"'\"%\\".replace(quote, b""))
    if (offsets.searchsorted(line_ends) & 1).any() or not (offsets.searchsorted(others) & 1).all():
        return None
    offsets[1::2] += 1
    return offsets


class TokenizedBlock:
    """The value tokens of a block, and the positions of its braces and line ends."""

    def __init__(self, path: Path, block: Block) -> None:
        text = block.text
        self._data = data = np.frombuffer(text, np.uint8)
        line_ends = _find_offsets(text, b"\n")
        spans = _find_quote_spans(text, line_ends)
        if spans is None:
            spans = np.array([match.span() for match in _SPAN.finditer(text)], np.int64).ravel()
        quoted = spans.reshape(-1, 2)[data[spans[::2]] != ord("%")]
        if len(unclosed := quoted[quoted[:, 1] - quoted[:, 0] == 1]):
            raise UnclosedQuoteError(
                path, UNCLOSED_QUOTE, block.line + line_ends.searchsorted(unclosed[0, 0])
            )

        padded = np.zeros(len(data) + 1, bool)
        is_token = np.logical_and(data > ord(" "), data != ord(","), out=padded[1:])
        if len(spans):
            sizes = np.diff(spans, prepend=0, append=len(data))
            is_token &= (np.arange(len(sizes)) & 1 == 0).repeat(sizes)
        braces = _find_offsets(text, b"{}")
        braces = braces[is_token[braces]]
        is_token[braces] = False
        offsets = np.flatnonzero(is_token != padded[:-1])
        if len(quoted):
            offsets = np.concatenate([offsets, (quoted + np.array([1, -1])).ravel()])
            offsets.sort(kind="stable")  # A merge of two sorted runs.
        self._starts, self._ends = offsets[::2], offsets[1::2]
        # A zero-copy string array over the text, in which values and separators alternate.
        buffer = pa.py_buffer(np.append(offsets, len(data)).astype(np.int32))
        self._strings = pa.StringArray.from_buffers(len(offsets), buffer, pa.py_buffer(text))
        self._has_escapes, self._has_missing_values = b"\\" in text, b"?" in text

        # The number of values before each line end, and before each brace.
        self.line_ends = self._starts.searchsorted(line_ends)
        self.braces = self._starts.searchsorted(braces, "right")
        self.brace_lines = line_ends.searchsorted(braces)
        self.brace_opens = data[braces] == ord("{")

    def _are_quoted(self, indices: Array) -> Array:
        before, after = self._data[self._starts[indices] - 1], self._data[self._ends[indices]]
        return (before == after) & ((before == ord("'")) | (before == ord('"')))

    def get_values(self, indices: Array) -> pa.Array:
        """Return the values at `indices`, with null for an unquoted question mark."""
        is_missing = None
        if self._has_missing_values:
            starts = self._starts[indices]
            candidates = np.flatnonzero(self._data[starts] == ord("?"))
            is_alone = self._ends[indices[candidates]] == starts[candidates] + 1
            is_missing = np.zeros(len(indices), bool)
            is_missing[candidates] = is_alone & ~self._are_quoted(indices[candidates])
        values = self._strings.take(pa.array(2 * indices, mask=is_missing))
        if self._has_escapes:
            has_escape = pc.match_substring(values, "\\").fill_null(False)
            is_escaped = has_escape.to_numpy(zero_copy_only=False) & self._are_quoted(indices)
            encoded = values.filter(is_escaped).dictionary_encode()
            unescaped = pa.array(map(unescape, encoded.dictionary.to_pylist()), pa.string())
            values = pc.replace_with_mask(values, is_escaped, unescaped.take(encoded.indices))
        return values
