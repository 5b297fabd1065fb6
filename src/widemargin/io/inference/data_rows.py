"""Drop the rows of a table that are not data: repeated headers, totals and footnotes."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io.chunks import Chunk, concatenate_chunks
from widemargin.io.dataset import FileError, TruncationError
from widemargin.io.inference import numbers
from widemargin.io.inference.header import is_number_or_date, is_text
from widemargin.io.source import Source
from widemargin.io.strings import any_true, trim_padding

_MAX_FOOTER_ROWS = 30
_MAX_SUMMED_COLUMNS = 30
_MAX_NAME_WORDS = 4  # A column with longer values is free text.
_MIN_SUMMED_ROWS = 5  # An unlabeled row can equal the sum of fewer rows by chance.
SUMMARY_HEADING = re.compile(
    r"(?i)((grand |sub)?total[es]?|sum(me|m?a)?|gesamt(summe|ergebnis)?|totaal|итого|всего|合[計计]"
    r"|总计|합계|average|avg|mean|mittelwert|moyenne|promedio|média)[:.]?"
)
_FOOTNOTE = re.compile(r"(?i)(sources?|notes?|quelle|fuente|fonte) ?:|\(\d+ rows?\b|©|\*+ ?\w")
_PHRASE = re.compile(r"[^\W\d]{2,}:? [^\W\d]{2}")  # Excludes a truncated date.


def create_ragged_row_error(path: Path, n_values: int, width: int, line: int) -> FileError:
    problem = f"the row has {n_values} values but the table has {width} columns"
    if n_values < width:
        return TruncationError(path, f"{problem}; it may be cut off", line)
    remedy = "quote a value that holds the separator, or give --separator if that was misdetected"
    return FileError(path, f"{problem}; {remedy}", line)


def _filter_rows(chunk: Chunk, mask: Array) -> Chunk:
    lines: Any = chunk.lines
    columns = [column.filter(mask) for column in chunk.columns]
    return replace(chunk, columns=columns, n_rows=int(mask.sum()), lines=lines[mask])


def _drop_repeated_headers(source: Source, chunk: Chunk) -> Chunk:
    """Drop the copies of the header that concatenated files and paginated reports contain."""
    is_header: Any = len(chunk.names) > 1 and chunk.layout.has_header
    for name, column in zip(chunk.names, chunk.columns, strict=True):
        is_header = pc.and_(is_header, pc.equal(trim_padding(column), name))
        if not any_true(is_header):
            return chunk
    source.notes.append(f"Rows of {source.path.name} that repeat its header are left out.")
    return _filter_rows(chunk, ~is_header.fill_null(False).to_numpy())


class _FooterDetector:
    """Finds the footer of a table. Sums can be verified only if `is_whole_table`."""

    def __init__(self, chunk: Chunk, is_whole_table: bool) -> None:
        self._chunk, self._is_whole_table = chunk, is_whole_table
        self._lines: Any = chunk.lines

    def _get_cells(self, row: int) -> list[str]:
        columns = self._chunk.columns[:_MAX_SUMMED_COLUMNS]
        return [(column[row].as_py() or "").strip() for column in columns]

    def find_first_row(self) -> int:
        """Return the index of the first footer row, or the row count if there is no footer."""
        n_rows = start = self._chunk.n_rows
        if len(self._chunk.columns) < 2:
            return n_rows
        # The footer starts at the topmost confirmed row among the trailing candidates.
        for row in range(n_rows - 1, max(n_rows - _MAX_FOOTER_ROWS, 0), -1):
            cells = self._get_cells(row)
            nonempty = [k for k, cell in enumerate(cells) if cell]
            if nonempty and SUMMARY_HEADING.fullmatch(cells[nonempty[0]]):
                is_confirmed = self._is_summary(row, nonempty)
            elif len(nonempty) == 1 and self._is_alone_in_first_column(row, nonempty[0]):
                is_confirmed = self._is_footnote(row, nonempty[0])
            else:
                is_sum = row + 1 == start and self._is_unlabeled_sum(row, cells, nonempty)
                return row if is_sum else start
            start = row if is_confirmed else start
        return start

    def _is_alone_in_first_column(self, row: int, column: int) -> bool:
        columns = self._chunk.columns
        is_first = not any(self._chunk.names[:column]) and not any(self._get_cells(0)[:column])
        is_alone = not any(other[row].as_py() for other in columns[_MAX_SUMMED_COLUMNS:])
        return is_first and is_alone and is_text(self._get_cells(row)[column])

    def _is_footnote(self, row: int, column: int) -> bool:
        """Whether the row's only cell is a footnote, and not free text without a label."""
        columns = self._chunk.columns
        text = self._get_cells(row)[column]
        is_separated = row > 1 and self._follows_blank(row) and not self._follows_blank(row - 1)
        is_marked = bool(_FOOTNOTE.match(text))
        above = [self._get_cells(k)[column] for k in (0, row - 1)]
        if all(map(is_number_or_date, above)):
            return is_separated or is_marked or bool(_PHRASE.match(text))
        is_free_text = any(len(cell.split()) > _MAX_NAME_WORDS for cell in above)
        if len(columns) - column > 2 and not is_free_text:
            return is_separated or is_marked
        return is_separated and is_marked

    def _follows_blank(self, row: int) -> bool:
        n_line_breaks = sum(cell.count("\n") for cell in self._get_cells(row - 1))
        return bool(self._lines[row] - self._lines[row - 1] > 1 + n_line_breaks)

    def _iter_parsed_values(self, row: int, column: int) -> Iterator[tuple[float, Array]]:
        """Yield the cell's value and the values above it, under each decimal mark."""
        text = trim_padding(self._chunk.columns[column][: row + 1]).combine_chunks()
        return ((values[-1], values[:-1]) for values in numbers.parse_formatted(text)[0].values())

    def _is_summary(self, row: int, nonempty: list[int]) -> bool:
        headings = trim_padding(self._chunk.columns[nonempty[0]])
        if pc.sum(pc.equal(headings, headings[row])).as_py() > 1:
            return False
        if not self._is_whole_table:
            return not any(is_text(self._get_cells(row)[column]) for column in nonempty[1:])

        def matches_statistic(statistic: Callable[[Array], Any], column: int) -> bool:
            """Compare with a tolerance, since spreadsheets export rounded values."""
            return any(
                value and np.isfinite(above).any() and np.isclose(statistic(above), value, 1e-3)
                for value, above in self._iter_parsed_values(row, column)
            )

        # One value often equals a mean by chance, so a majority must match.
        n_means = sum(matches_statistic(np.nanmean, column) for column in nonempty[1:])
        has_sum = any(matches_statistic(np.nansum, column) for column in nonempty[1:])
        return has_sum or 2 * n_means > len(nonempty) - 1

    def _is_unlabeled_sum(self, row: int, cells: list[str], nonempty: list[int]) -> bool:
        """Whether the row is an AutoSum: sums in some columns, and the others empty."""
        if not self._is_whole_table or row < _MIN_SUMMED_ROWS or not 0 < len(nonempty) < len(cells):
            return False
        return all(numbers.is_number(cells[column], with_unit=True) for column in nonempty) and all(
            any(
                np.isclose(np.nansum(above), value, rtol=1e-9)
                and (np.abs(above) > 0).sum() > 2
                and not (above >= value).any()
                for value, above in self._iter_parsed_values(row, column)
            )
            for column in nonempty
        )


def _drop_footer(source: Source, chunk: Chunk, is_whole_table: bool) -> Chunk:
    lines: Any = chunk.lines
    if (start := _FooterDetector(chunk, is_whole_table).find_first_row()) == chunk.n_rows:
        return chunk
    location = f"The table in {source.path.name} ends above line {lines[start]}"
    source.notes.append(f"{location}; the totals or notes from there on are left out.")
    empty_lines = tuple(line for line in chunk.empty_lines if line < lines[start - 1])
    return replace(_filter_rows(chunk, np.arange(chunk.n_rows) < start), empty_lines=empty_lines)


def _check_row_widths(source: Source, chunk: Chunk) -> Chunk:
    """Raise FileError at the first short row, which the reader padded with nulls."""
    if (last := chunk.columns[-1]).null_count:
        lines: Any = chunk.lines
        line = lines[np.argmax(last.is_null())]
        raise create_ragged_row_error(source.path, 1, len(chunk.columns), line)
    return chunk


def select_data_rows(source: Source, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield `chunks` without their repeated headers and footer."""
    pending: list[Chunk] = []
    is_whole_table = True
    for chunk in chunks:
        pending.append(_drop_repeated_headers(source, chunk))
        # A short chunk may be the last, with a footer that starts in the previous chunk.
        n_retained = 2 if chunk.n_rows <= _MAX_FOOTER_ROWS else 1
        while len(pending) > n_retained:
            is_whole_table = False
            yield _check_row_widths(source, pending.pop(0))
    last = _drop_footer(source, concatenate_chunks(source.path, pending), is_whole_table)
    yield _check_row_widths(source, last)
