"""The reader of the LIBSVM format: on each line a label, then index:value pairs."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io import limits
from widemargin.io.chunks import Chunk, map_threaded, to_arrow_column
from widemargin.io.dataset import LABEL_COLUMN, FileError, Layout
from widemargin.io.source import Block, Source
from widemargin.io.strings import extract_groups, parse_floats

# An all-zero row has only a label, so such rows may precede the first pair.
_START = re.compile(
    rb"(?:[ \t]*+(?:[-+.\d?][-+.,\deE]*+)?[ \t]*+(?:#.*|`+)?\n)*+"
    rb"[ \t]*+(?:(?:[-+.,\d][-+.,\w]*+|[\w.]++|\?)[ \t]++)?"
    rb"(?:(?:qid|sid|cost):[-+.\d]|\d+:[-+.\w?]+(?:[ \t]+(?:\d+|qid|sid|cost):|[ \t]*[#\n]))"
)
_COMMENT = "#.*"
_ATTRIBUTE = r"\s(?:qid|sid|cost):\S+"  # SVMlight's query id, slack id and row weight.
_MULTILABEL = re.compile(r"[-+.\d]+(,[-+.\d]*)+(\s|$)")
_NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))"
_ROW = rf"^({_NUMBER}|\?)?((^|\s+)\d+:{_NUMBER})*$"
_SYNTAX_MESSAGE = "expected a number, then index:value pairs in rising order"


def is_libsvm(text: bytes) -> bool:
    return bool(_START.match(text))


def _parse_costs(path: Path, rows: pa.Array, first_line: int) -> Array:
    costs = extract_groups(rows, r"\scost:(?P<cost>\S+)")["cost"].fill_null("1")
    is_valid = pc.match_substring_regex(costs, r"^\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?$")
    if len(invalid := np.flatnonzero(pc.invert(is_valid))):
        raise FileError(path, "cost: must be a number, zero or more", first_line + invalid[0])
    return parse_floats(costs)


def _split_rows(path: Path, block: Block) -> tuple[pa.Array, Array, Array | None]:
    """Return the nonempty rows, each starting with a label, their line numbers and any weights."""
    rows = pc.split_pattern(pa.array([block.text], pa.large_string()), "\n").values
    if b"#" in block.text:
        rows = pc.replace_substring_regex(rows, _COMMENT, "")
    weights = _parse_costs(path, rows, block.line) if b"cost:" in block.text else None
    if b"id:" in block.text or weights is not None:
        rows = pc.replace_substring_regex(rows, _ATTRIBUTE, "")
    if b"0:?" in block.text:  # The serial number of a test row of a precomputed kernel.
        rows = pc.replace_substring_regex(rows, r"(^|\s)0:\?", r"\10:nan")
    rows = pc.ascii_trim_whitespace(rows)
    if len(invalid := np.flatnonzero(pc.invert(pc.match_substring_regex(rows, _ROW)))):
        multilabel = "it is a multilabel file, which is unsupported; give each row one label"
        problem = multilabel if _MULTILABEL.match(rows[invalid[0]].as_py()) else _SYNTAX_MESSAGE
        raise FileError(path, problem, block.line + invalid[0])
    nonempty = np.flatnonzero(pc.binary_length(rows))
    rows = pc.replace_substring_regex(rows.take(nonempty), r"^\?|^(\d+:)", r"nan \1")
    return rows, block.line + nonempty, None if weights is None else weights[nonempty]


def _parse_block(path: Path, block: Block) -> Chunk:
    from scipy import sparse

    rows, lines, weights = _split_rows(path, block)
    tokens = pc.ascii_split_whitespace(
        pc.ascii_rtrim_whitespace(pc.replace_substring(rows, ":", " "))
    )
    numbers = tokens.values.cast(pa.float64()).to_numpy()
    token_offsets = tokens.offsets.to_numpy()
    pairs = np.delete(numbers, token_offsets[:-1])
    offsets = (token_offsets - np.arange(len(token_offsets))) // 2
    indices = pairs[::2]
    entry_lines = lines.repeat(np.diff(offsets))
    if (is_unordered := (np.diff(indices) <= 0) & (np.diff(entry_lines) == 0)).any():
        raise FileError(path, _SYNTAX_MESSAGE, entry_lines[is_unordered.argmax()])
    if (max_index := indices.max(initial=0)) > limits.MAX_SPARSE_COLUMNS:
        problem = f"an index is past the limit of {limits.MAX_SPARSE_COLUMNS:,} columns"
        raise FileError(path, problem, entry_lines[indices.argmax()])
    csr_arrays = pairs[1::2].copy(), indices.astype(np.int32), offsets.astype(np.int32)
    matrix = sparse.csr_array(csr_arrays, (len(lines), int(max_index) + 1))
    labels = to_arrow_column(numbers[token_offsets[:-1]])
    return Chunk(
        [LABEL_COLUMN],
        [labels],
        len(lines),
        Layout("sparse"),
        matrix=matrix,
        weights=weights,
        lines=lines,
    )


def read_libsvm(source: Source, blocks: Iterator[Block]) -> Iterator[Chunk]:
    """Yield chunks whose matrix columns are the file's indices, whether zero- or one-based."""
    return map_threaded(partial(_parse_block, source.path), blocks)
