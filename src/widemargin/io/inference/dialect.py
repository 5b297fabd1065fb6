"""Detect the separator, quote character and escape character of a delimited file."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

from widemargin.io.dataset import Layout
from widemargin.io.inference.header import is_number_or_date, is_text, normalize_column_name
from widemargin.io.inference.numbers import is_missing_marker, is_number

_NO_SEPARATOR = "\x1f"  # A character that does not occur in text, for one-column files.
EXCEL_HINT = re.compile(rb'"?sep=([\t -~])"?[;, ]*\n', re.IGNORECASE)
_SEPARATORS = "\t;|,"
_RARE_SEPARATORS = ":^~\uff0c\uff1b"
_SINGLE_QUOTED = re.compile(rf"""(?:^|[\n{_SEPARATORS}]) ?'[^\n]*' ?[\n{_SEPARATORS}]""")
_BACKSLASH_ESCAPE = re.compile(rf"""\\(?:"(?!")|['{_SEPARATORS}])""")
_QUOTED_VALUE = re.compile(r'(?<!\S)"[^"]*"(?!\S)')
# Artifacts of a wrong dialect. A comma or semicolon before a space is punctuation.
_ARTIFACT = re.compile(r"""^['"]|\\["']|\\$|[\t|]|[,;](?! )""")
_SPACE_GROUPED_NUMBER = re.compile(r" *[-+(]?\d{1,3}( \d{3})+([.,]\d*)?\)? *")
_SAMPLE_BYTES = 2**13


class Dialect(NamedTuple):
    separator: str
    quote: str | None = '"'
    escape: str | None = None
    # The indices of tab-separated fields that each hold several space-aligned columns.
    aligned_fields: tuple[int, ...] = ()

    def expand_fields(self, cells: list[str]) -> list[str]:
        if not self.aligned_fields:
            return cells
        return [
            value
            for index, cell in enumerate(cells)
            for value in (cell.split() if index in self.aligned_fields else [cell])
        ]

    def create_reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote,
            escapechar=self.escape,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )


def _is_space_separated(lines: list[str]) -> bool:
    """Whether splitting at spaces gives mostly numbers, or a header above a numeric column."""
    rows = [line.split() for line in lines[len(lines) // 2 :]]
    if len(widths := set(map(len, rows))) > 1 or widths <= {0, 1}:
        return False
    counts = [sum(map(is_number, column)) for column in zip(*rows, strict=True)]
    line_widths = [len(line.split()) for line in lines]
    if lines[0].startswith('"') and line_widths[0] + 1 in widths:  # R's row names have no heading.
        line_widths[0] += 1
    has_names = len(rows) > 1 and set(line_widths) == widths
    return 2 * sum(counts) >= sum(map(len, rows)) or (has_names and len(rows) in counts)


def _find_rare_separator(lines: list[str]) -> str:
    """Return a rare separator that occurs equally often in the header and every line, or ""."""
    for char in _RARE_SEPARATORS:
        names = lines[0].split(char)
        is_consistent = all(line.count(char) == len(names) - 1 > 0 for line in lines)
        if (
            is_consistent
            and len(lines) > 2
            and all(re.match(r'\s*"?[^\W\d]', name) for name in names)
        ):
            return char
    return ""


def _score_dialect(dialect: Dialect, lines: list[str]) -> float:
    """Score how evenly `dialect` splits the lines, and how clean the resulting cells are."""
    try:
        rows = list(dialect.create_reader(lines))
    except csv.Error:
        return 0.0
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return 0.0
    width, row_count = widths.most_common(1)[0]
    table = [[cell.strip() for cell in row] for row in rows if len(row) == width]
    is_one_cell = row_count == len(rows) and not any(cell for row in table for cell in row[1:])
    if is_one_cell and not any(map(is_number, re.split(f"[{_SEPARATORS}]", table[0][0]))):
        return math.inf  # A spreadsheet put each line in one cell, which is split again later.
    cells = [cell for row in table for cell in row]
    # A number or date is better evidence than text, which any split leaves.
    quality = sum(
        1.0 if is_number_or_date(cell) else 0.0 if _ARTIFACT.search(cell) else 0.7 for cell in cells
    ) / len(cells)
    has_names = all(map(is_text, filter(None, table[0]))) and not any(
        char in cell for cell in table[0] for char in _SEPARATORS
    )
    try:  # The sample may end inside a quoted value, which is no evidence against the dialect.
        list(dialect.create_reader(lines, strict=True))
        is_well_quoted = True
    except csv.Error as error:
        is_well_quoted = "end of data" in str(error)
    return row_count / len(rows) * (1 + quality + 0.5 * has_names + 0.5 * is_well_quoted)


def _find_aligned_fields(dialect: Dialect, lines: list[str]) -> tuple[int, ...]:
    """Return the indices of the tab-separated fields that hold space-aligned numbers."""
    rows = list(dialect.create_reader(lines))
    data_rows = rows[len(rows) // 2 :]
    if len(set(map(len, data_rows))) != 1:
        return ()
    indices = []
    for index, cells in enumerate(zip(*data_rows, strict=True)):
        tokens = [cell.split() for cell in cells]
        if len(set(map(len, tokens))) > 1 or len(tokens[0]) < 2:
            continue
        are_numbers = all(is_number(t) or is_missing_marker(t) for row in tokens for t in row)
        # 1 234 is one number, and single spaces between digits may be a telephone number.
        is_aligned = any("  " in cell.strip() or "." in cell for cell in cells)
        if are_numbers and is_aligned and not all(map(_SPACE_GROUPED_NUMBER.fullmatch, cells)):
            indices.append(index)
    # A header that gives such a field one name makes it one column.
    expanded = dialect._replace(aligned_fields=tuple(indices))
    widths = {len(expanded.expand_fields(row)) for row in rows if len(row) == len(data_rows[0])}
    return tuple(indices) if len(widths) == 1 else ()


def _choose_dialect(separators: list[str], sample: str, lines: list[str]) -> Dialect:
    """Return the best-scoring dialect. Ties go to standard quoting and the earlier separator."""
    quotes = ['"', "'"] if _SINGLE_QUOTED.search(sample) else ['"']
    escapes = [None, "\\"] if _BACKSLASH_ESCAPE.search(sample) else [None]
    candidates = [
        Dialect(separator, quote, escape)
        for quote, escape, separator in product(quotes, escapes, separators)
        if separator not in (quote, escape)
    ]
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda dialect: _score_dialect(dialect, lines))


def detect_dialect(text: bytes, like: Layout | None, separator: str | None = None) -> Dialect:
    """Detect the dialect from the first lines of `text`. A given `separator` is kept."""
    if not separator and (hint := EXCEL_HINT.match(text)) and hint[1] != b'"':
        return Dialect(hint[1].decode())
    end = text.rfind(b"\n", 0, _SAMPLE_BYTES) + 1 or _SAMPLE_BYTES
    sample = text[:end].decode(errors="ignore").replace("\0", "")
    lines = [line for line in sample.split("\n") if line.strip()] or [""]
    if separator:
        return _choose_dialect([separator], sample, lines)
    known = set(map(normalize_column_name, like.names)) if like and like.has_header else set()
    second_row = re.split(f"[{_SEPARATORS}]", "".join(lines[1:2]))
    if normalize_column_name(lines[0].strip('"')) in known and known.isdisjoint(
        map(normalize_column_name, second_row)
    ):
        return Dialect(_NO_SEPARATOR)  # The header is one name, so commas are data.
    # A separator is in the first line, or else in most of those below a title.
    present = [
        char
        for char in _SEPARATORS
        if char in lines[0] or 2 * sum(char in line for line in lines) >= len(lines)
    ]
    unquoted_lines = [_QUOTED_VALUE.sub('"_"', line) for line in lines]
    is_space_separated = _is_space_separated(unquoted_lines)
    has_separator = any(char in line for char in present for line in unquoted_lines)
    if is_space_separated and not has_separator:
        return Dialect(_find_rare_separator(lines) or " ")
    if not present:
        present = [char for char in _SEPARATORS if '"' in sample and char in sample]
    if not present:
        return Dialect(_find_rare_separator(lines) or _NO_SEPARATOR)
    dialect = _choose_dialect(present, sample, lines)
    if dialect.separator == "\t":
        return dialect._replace(aligned_fields=_find_aligned_fields(dialect, lines))
    return dialect
