"""The reader of CSV, TSV and other delimited text.

Arrow parses each well-formed block. Python's csv module parses the others, such as those with a
space before a quote, and locates errors.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from widemargin.core.arrays import Array
from widemargin.io import limits
from widemargin.io.chunks import Chunk, map_threaded, to_string_columns
from widemargin.io.dataset import FileError, Layout, UnclosedQuoteError
from widemargin.io.inference.data_rows import create_ragged_row_error, select_data_rows
from widemargin.io.inference.dialect import EXCEL_HINT, Dialect, detect_dialect
from widemargin.io.inference.header import (
    SAMPLE_ROWS,
    Row,
    TableStart,
    find_table_start,
    is_comment,
)
from widemargin.io.inference.numbers import is_number
from widemargin.io.source import Block, Source
from widemargin.io.strings import is_blank, trim_padding

_SAMPLE_BYTES = 2**19
# Instrument exports may start with hundreds of comment lines. The last is kept, as it may be the
# header.
_LONG_PREAMBLE = re.compile(rb"(?:(?:#[ \t#].*|#?)\n(?=#[ \t#\n]|\n)){20,}+")
# Windows turns the csv module's line ending into two, unless the file is opened with newline="".
_DOUBLE_SPACED = re.compile(rb"(?:[^\n]++\n\n){2,}+(?:[^\n]++\n)?")
_UNCLOSED_QUOTE = "a quote opens here and is not closed; close it, or write it twice inside quotes"


class _ParsedBlock(NamedTuple):
    columns: list[pa.ChunkedArray]
    lines: Array  # The line number of each row.
    empty_lines: tuple[int, ...] = ()


class _OpenQuoteError(UnclosedQuoteError):
    """The block ends inside a quoted value, which the next block may close."""


def _iter_rows(path: Path, block: Block, dialect: Dialect) -> Iterator[Row]:
    """Yield each row of `block`. A blank line has no cells."""
    lines = list(StringIO(block.text.decode(), newline="\n"))
    if dialect.separator == " ":
        lines = [line.strip().replace("\t", " ") + "\n" for line in lines]
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_ROW_BYTES))
    reader = dialect.create_reader([*lines, "\n"])
    start = 0
    padding = re.compile(r"""(?<=['"]) +(?=[\n\t;|,])""")
    for cells in reader:
        end = reader.line_num
        if end > start + 1:
            if end > len(lines):
                raise _OpenQuoteError(path, _UNCLOSED_QUOTE, block.line + start)
            try:  # Two stray quotes would merge the rows between them into one value.
                unpadded = (padding.sub("", line) for line in lines[start:end])
                next(dialect.create_reader(unpadded, strict=True))
            except csv.Error:
                raise FileError(path, _UNCLOSED_QUOTE, block.line + start) from None
        if end <= len(lines):
            is_blank_line = len(cells) < 2 and not lines[start].strip()
            yield block.line + start, [] if is_blank_line else dialect.expand_fields(cells)
        start = end


def _collapse_tabs(cells: list[str], width: int) -> list[str]:
    """Drop the empty cells of a row that is too long only because of repeated tabs."""
    if len(cells) <= width:
        return cells
    nonempty = [cell for cell in cells if cell.strip()]
    return nonempty if len(nonempty) == width else cells


def _parse_with_csv(path: Path, block: Block, dialect: Dialect, start: TableStart) -> _ParsedBlock:
    """Parse any block. A line without a separator may be a footnote, so it is padded with nulls."""
    width = len(start.names)
    values: list[Any] = []
    lines = []
    cells: list[Any]
    empty_lines = []
    for line, cells in _iter_rows(path, block, dialect):
        if not "".join(cells).strip():
            if cells or width == 1:
                empty_lines.append(line)
            continue
        if len(cells) != width:
            if dialect.separator == "\t":
                cells = _collapse_tabs(cells, width)
            if is_comment(cells) and len(cells) == 1:
                continue
            is_short = len(cells) < start.min_width
            if (is_short and len(cells) > 1) or "".join(cells[width:]).strip():
                raise create_ragged_row_error(path, len(cells), width, line)
            cells = (cells + [None if is_short else ""] * width)[:width]
        values += cells
        lines.append(line)
    return _ParsedBlock(
        to_string_columns(values, width), np.array(lines, np.int64), tuple(empty_lines)
    )


def _are_quotes_paired(text: bytes, quote: str, separator: str) -> bool:
    """Whether all quotes pair up at field boundaries. Unlike a regex, NumPy releases the GIL."""
    data = np.frombuffer(text, np.uint8)
    is_boundary = np.zeros(256, bool)
    is_boundary[list(f"{quote}{separator}\n".encode())] = True
    offsets = np.flatnonzero(data == ord(quote))  # Offset -1 wraps to the final line feed.
    neighbors = np.r_[data[offsets[::2] - 1], data[offsets[1::2] + 1]]
    return len(offsets) % 2 == 0 and bool(is_boundary[neighbors].all())


def _has_regular_quotes(text: bytes, dialect: Dialect, *, may_span_lines: bool = True) -> bool:
    """Whether each quote wraps a whole value, or lies inside a word as in 5'10"."""
    if not dialect.quote or dialect.quote.encode() not in text:
        return True
    if may_span_lines and _are_quotes_paired(text, dialect.quote, dialect.separator):
        return True
    q, s = dialect.quote, re.escape(dialect.separator)
    inside = f"[^{q}]*+" if may_span_lines else rf"[^{q}\n]*+"
    quoted = rf"(?<![^{s}\n]){q}{inside}(?:{q}{q}{inside})*+{q}(?=[{s}\n])"
    pattern = rf"(?:[^{q}]*+(?:{quoted}|(?<=[^{s}\n ]){q}))*+[^{q}]*+"
    return bool(re.fullmatch(pattern.encode(), text))


def _adapt_dialect(dialect: Dialect, text: bytes, *, is_unterminated: bool = False) -> Dialect:
    """Disable quoting for a TSV block that has unescaped quotes and one row per line."""
    if dialect.separator != "\t" or _has_regular_quotes(text, dialect, may_span_lines=False):
        return dialect
    if is_unterminated:  # If only the last line breaks the quoting, the file is truncated.
        complete_lines = text[: text.rfind(b"\n", 0, -1) + 1]
        if b'"' in complete_lines and _has_regular_quotes(complete_lines, dialect):
            return dialect
    tab_counts = {line.count(b"\t") for line in text.split(b"\n") if line}
    is_unquoted = len(tab_counts) == 1 and 0 not in tab_counts and not dialect.escape
    return dialect._replace(quote=None) if is_unquoted else dialect


def _parse_with_arrow(block: Block, dialect: Dialect, width: int) -> _ParsedBlock | None:
    is_supported = dialect.separator.isascii() and dialect.separator != " " and not dialect.escape
    if not is_supported or dialect.aligned_fields or not _has_regular_quotes(block.text, dialect):
        return None
    types = dict.fromkeys(map(str, range(width)), pa.string())
    try:
        columns = arrow_csv.read_csv(
            pa.BufferReader(block.text),
            arrow_csv.ReadOptions(
                column_names=list(types), use_threads=False, block_size=len(block.text) + 1
            ),
            arrow_csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quote or False,
                ignore_empty_lines=False,
            ),
            arrow_csv.ConvertOptions(check_utf8=False, column_types=types),
        ).columns
    except pa.ArrowInvalid:
        return None
    lines = block.line + np.arange(len(columns[0]))
    if len(lines) < block.n_lines:
        line_breaks = sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
        lines += np.cumsum(line_breaks) - line_breaks
    is_empty = np.ones(len(lines), bool)
    for column in columns:
        is_empty &= pc.equal(trim_padding(column), "").to_numpy()
        if not is_empty.any():
            return _ParsedBlock(columns, lines)
    empty_lines = lines[is_empty].tolist()
    if width > 1:  # Arrow also gives a row of empty cells for a blank line, which is no row.
        raw_lines = block.text.split(b"\n")
        empty_lines = [line for line in empty_lines if raw_lines[line - block.line]]
    columns = [column.filter(~is_empty) for column in columns]
    return _ParsedBlock(columns, lines[~is_empty], tuple(empty_lines))


def _sample_rows(path: Path, block: Block, dialect: Dialect) -> list[Row]:
    head = block._replace(text=block.text[: block.text.find(b"\n", _SAMPLE_BYTES) + 1 or None])

    def iter_nonempty_rows(candidate: Dialect) -> Iterator[Row]:
        nonempty = (row for row in _iter_rows(path, head, candidate) if "".join(row[1]).strip())
        return islice(nonempty, SAMPLE_ROWS)

    rows: list[Row] = []
    with suppress(FileError):  # It is raised again when the rows are split.
        rows.extend(iter_nonempty_rows(_adapt_dialect(dialect, head.text)))
    rows = rows or list(iter_nonempty_rows(dialect._replace(quote=None)))
    if dialect.separator != "\t" or not rows:
        return rows
    # Repeated tabs add empty cells, so the most filled cells in a row give the table's width.
    width = max(len(cells) - cells.count("") for _, cells in rows)
    row_lengths = Counter(len(cells) for _, cells in rows)
    is_padded = row_lengths[width] > 1 or len(row_lengths) > 2
    return [(line, _collapse_tabs(cells, width)) for line, cells in rows] if is_padded else rows


def _parse_blocks(
    source: Source, blocks: Iterator[Block], dialect: Dialect, start: TableStart
) -> Iterator[_ParsedBlock]:
    path = source.path

    def try_arrow(block: Block) -> tuple[Block, Dialect, _ParsedBlock | None]:
        is_unterminated = block.line + block.n_lines - 1 == source.unterminated_line
        block_dialect = _adapt_dialect(dialect, block.text, is_unterminated=is_unterminated)
        return block, block_dialect, _parse_with_arrow(block, block_dialect, len(start.names))

    tail = None  # The start of a row whose quoted value continues in the next block.
    for block, block_dialect, parsed in map_threaded(try_arrow, blocks):
        if tail:
            block, block_dialect, parsed = try_arrow(Block(tail.text + block.text, tail.line))
            tail = None
        try:
            yield parsed or _parse_with_csv(path, block, block_dialect, start)
        except _OpenQuoteError as error:
            block, tail = block.split_at_line(error.line or 0)
            description = "bytes after a quote that is not closed"
            limits.check_count(path, len(tail.text), limits.MAX_ROW_BYTES, description, tail.line)
            yield _parse_with_csv(path, block, block_dialect, start)
    if tail:
        hint = ". The file ends inside it, so it may be cut off" if source.unterminated_line else ""
        is_last_line = tail.line == source.unterminated_line
        raise UnclosedQuoteError(
            path, _UNCLOSED_QUOTE if is_last_line else _UNCLOSED_QUOTE + hint, tail.line
        )


def _drop_trailing_blank_lines(blocks: Iterator[Block]) -> Iterator[Block]:
    """In a one-column table a blank line is an empty row, except at the end of the file."""
    previous = next(blocks)
    for block in blocks:
        yield previous
        previous = block
    text = previous.text.rstrip()
    yield previous._replace(text=text + b"\n" if text else text)


def read_delimited(
    source: Source, blocks: Iterator[Block], like: Layout | None, separator: str | None = None
) -> Iterator[Chunk]:
    block = next(blocks)
    if preamble := _LONG_PREAMBLE.match(block.text):
        block = block.split_at_line(block.line + preamble[0].count(b"\n"))[1]
    dialect = detect_dialect(block.text, like, separator)
    if EXCEL_HINT.match(block.text):
        block = block.split_at_line(block.line + 1)[1]
    start = find_table_start(source, _sample_rows(source.path, block, dialect), like)
    layout = Layout(has_header=start.has_header)
    is_double_spaced = _DOUBLE_SPACED.fullmatch(block.text) is not None
    blocks = chain([block.split_at_line(start.line)[1]], blocks)

    def create_chunk(parsed: _ParsedBlock) -> Chunk:
        return Chunk(
            start.names,
            parsed.columns,
            len(parsed.lines),
            layout,
            separator=dialect.separator,
            lines=parsed.lines,
            empty_lines=parsed.empty_lines,
        )

    if len(start.names) == 1:
        blocks = _drop_trailing_blank_lines(blocks)
    parsed_blocks = _parse_blocks(source, blocks, dialect, start)
    if is_double_spaced:
        parsed_blocks = (
            parsed._replace(
                empty_lines=tuple(n for n in parsed.empty_lines if (n - block.line) % 2 == 0)
            )
            for parsed in parsed_blocks
        )
    return select_data_rows(source, map(create_chunk, parsed_blocks))


def split_packed_column(
    source: Source, chunks: Iterator[Chunk], like: Layout | None
) -> Iterator[Chunk]:
    """Parse the first column again if a spreadsheet stored each whole line in one cell."""
    first = next(chunks)
    name = first.names[0]
    chunks = chain([first], chunks)
    if any(first.names[1:]) or (like and name in like.names) or not _is_packed(name, first):
        return chunks

    def to_block(chunk: Chunk) -> Block:
        lines: Any = chunk.lines
        # Rejoin the cells that were split off at the wrong separator.
        cells = zip(*(column.to_pylist() for column in chunk.columns), strict=True)
        rows = [chunk.separator.join(filter(None, row)) for row in cells]
        numbered = sorted([*zip(lines, rows, strict=True), *((n, '""') for n in chunk.empty_lines)])
        first_line = int(numbered[0][0])
        steps = np.diff([line for line, _ in numbered], append=numbered[-1][0] + 1)
        text = "".join(row + "\n" * step for (_, row), step in zip(numbered, steps, strict=True))
        if chunk is first:
            return Block(f"{name}\n{text}".encode(), first_line - 1)
        return Block(text.encode(), first_line)

    return read_delimited(source, (to_block(chunk) for chunk in chunks if chunk.n_rows), like)


def _is_packed(name: str, chunk: Chunk) -> bool:
    """Whether `name` and the first column are delimited rows, with a number or 3+ fields."""
    values = chunk.columns[0][:SAMPLE_ROWS].to_pylist()
    if not values or not all(is_blank(column[:SAMPLE_ROWS]) for column in chunk.columns[1:]):
        return False
    dialect = detect_dialect("\n".join([name, *values, ""]).encode(), None)
    with suppress(csv.Error):
        names, *rows = dialect.create_reader([name, *values])
        is_consistent = len(names) > 1 and all(len(row) == len(names) for row in rows)
        return (
            is_consistent
            and dialect.separator != " "
            and (len(names) > 2 or any(map(is_number, rows[0])))
        )
    return False
