"""Locate the header among the first rows of a file or sheet, and name the columns."""

from collections import Counter
from collections.abc import Sequence
from itertools import count, pairwise
from typing import NamedTuple
from unicodedata import normalize

from widemargin.io import limits
from widemargin.io.dataset import FileError, Layout
from widemargin.io.inference.dates import is_date
from widemargin.io.inference.numbers import is_missing_marker, is_number
from widemargin.io.source import Source
from widemargin.io.strings import PADDING

type Row = tuple[int, list[str]]  # The line number and the cells.
SAMPLE_ROWS = 100
_SAMPLE_VALUES = 20
_EDGE_COLUMNS = 30  # The columns examined at each end of a wide table.


class TableStart(NamedTuple):
    names: list[str]  # Blank where there is no header.
    has_header: bool
    line: int  # The first line below the title, header and units.
    min_width: int  # Later columns have no name and no values.


def normalize_column_name(name: str) -> str:
    return normalize("NFC", name).strip().casefold()


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(("#", "```"))


def is_number_or_date(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


def is_text(cell: str) -> bool:
    return not is_missing_marker(cell) and not is_number_or_date(cell)


def _select_edge_cells(cells: list[str]) -> list[str]:
    is_wide = len(cells) > 2 * _EDGE_COLUMNS
    return cells[:_EDGE_COLUMNS] + cells[-_EDGE_COLUMNS:] if is_wide else cells


def _has_number_or_date(cells: list[str]) -> bool:
    return any(map(is_number_or_date, _select_edge_cells(cells)))


def _count_nonempty(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _are_numbered_names(cells: list[str], is_last_new: bool, has_new_label: bool) -> bool:
    """Whether numeric `cells` are names: pandas's default 0, 1, 2, years or wavelengths."""
    nonempty = [cell for cell in cells if cell]
    if nonempty == [str(k) for k in range(len(nonempty))]:
        return len(nonempty) > 4 or (len(nonempty) > 1 and is_last_new)
    numbers = [float(cell) for cell in nonempty if cell.replace(".", "", 1).isdecimal()]
    steps = [b - a for a, b in pairwise(numbers)]
    if len(numbers) < max(2, len(nonempty) - 2) or min(steps) <= 0:
        return False
    are_years = numbers[0] > 1900 and max(steps) == 1
    return has_new_label or are_years if len(numbers) > 2 else has_new_label and are_years


def _is_header(first_row: list[str], later_rows: list[list[str]], like: Layout | None) -> bool:
    """Whether `first_row` differs in type from `later_rows`, or has the names in `like`."""
    cells = _select_edge_cells(first_row)
    has_number_or_date = _has_number_or_date(first_row)
    # Concatenated files repeat the header.
    below = [
        _select_edge_cells(row)
        for row in later_rows
        if len(row) == len(first_row) and (has_number_or_date or row != first_row)
    ]
    if like and like.has_header:
        known = set(map(normalize_column_name, like.names))
        if set(map(normalize_column_name, first_row)) >= known or any(
            normalize_column_name(c) in known and is_text(c) for c in cells
        ):
            return True
    if not below:
        return not has_number_or_date and (not like or like.has_header)
    n_recurring = n_new = n_text_over_numbers = 0
    for cell, column in zip(cells, zip(*below, strict=True), strict=True):
        values = [value for value in column if not is_missing_marker(value)]
        if is_text(cell) and cell in values:
            n_recurring += 1
        elif is_text(cell) and values:
            sample = values[:_SAMPLE_VALUES]
            n_text_over_numbers += 2 * sum(map(is_number_or_date, sample)) > len(sample)
            n_new += 2 * len(set(values)) <= len(values)
    if n_text_over_numbers:  # Text above numbers is a header, unless it is a typo in a data row.
        return not n_recurring or n_text_over_numbers > sum(map(is_number_or_date, cells))
    if like and not like.has_header:
        return False
    if not has_number_or_date:
        return n_recurring <= n_new and any(map(is_text, cells))
    is_last_new = all(row[-1] != cells[-1] for row in below)
    return not n_recurring and _are_numbered_names(first_row, is_last_new, n_new > 0)


def _is_units_row(first_row: list[str], later_rows: list[list[str]]) -> bool:
    """Whether `first_row` has only dashes, or text such as kg above numeric columns."""
    below = [row for row in later_rows[:_SAMPLE_VALUES] if len(row) == len(first_row)]
    nonempty = [(k, cell) for k, cell in enumerate(first_row) if cell]
    return len(first_row) > 1 and all(
        not cell.strip("-:")
        or (is_text(cell) and 2 * sum(is_number_or_date(row[k]) for row in below) > len(below) > 0)
        for k, cell in nonempty
    )


def _count_preamble_rows(rows: list[list[str]], width: int, like: Layout | None) -> int:
    """Return the number of title and comment rows above the table."""
    typical = sorted(map(_count_nonempty, rows))[2 * len(rows) // 3]
    is_full = [
        _count_nonempty(row) >= typical and (len(row) >= width - 1 or not is_comment(row))
        for row in rows
    ]
    first_full = is_full.index(True) if any(is_full) else 0
    are_names = all(map(is_text, filter(None, _select_edge_cells(rows[first_full]))))
    if are_names and any(map(_has_number_or_date, rows[first_full + 1 : first_full + 2])):
        return first_full  # The header, regardless of the rows above it.
    # A header may have a few blank names, and the first data row may have missing values.
    start = next(
        (k for k in range(first_full) if 2 * _count_nonempty(rows[k]) > typical), first_full
    )
    if _is_header(rows[start], rows[start + 1 :], like):
        return start
    is_data = [
        len(row) > 1 and not is_comment(row) and any(map(is_number, row)) for row in rows[:start]
    ]
    return [*is_data, True].index(True)


def find_table_start(source: Source, sample: list[Row], like: Layout | None) -> TableStart:
    """Find the column names and the first data line, given the first nonempty rows in `sample`."""
    if not sample:
        raise FileError(source.path, "it holds no table")
    rows = [[cell.strip(PADDING) for cell in cells] for _, cells in sample]
    file_name = source.path.name
    width = max(Counter(map(len, rows)).items(), key=lambda item: item[::-1])[0]
    limits.check_count(source.path, width, limits.MAX_DENSE_COLUMNS, "columns")
    start = _count_preamble_rows(rows, width, like)
    has_header = _is_header(rows[start], rows[start + 1 :], like)
    line = sample[start][0]
    data = rows[start + 1 :] if has_header else rows[start:]
    names = rows[start] if has_header else [""] * width
    if len(names) == width - 1 and len(data) > 1 and all(len(row) == width for row in data):
        # R writes no header for its row names. Other programs end each data row with a separator.
        names = ["", *names] if any(row[-1] for row in data) else [*names, ""]
    if start:
        source.notes.append(f"The table in {file_name} starts on line {line}, below a title.")
    edge_names = _select_edge_cells(names)
    if not has_header:
        source.notes.append(f"{file_name} has no header, so its columns go by position.")
    elif not like and 2 * sum(map(is_number, edge_names)) > len(edge_names):
        source.notes.append(f"The numbers on line {line} of {file_name} are taken as column names.")
    if has_header and len(data) > 2 and _is_units_row(data[0], data[1:]):
        source.notes.append(
            f"Line {sample[start + 1][0]} of {file_name} holds no data, and is left out."
        )
        data = data[1:]
    min_width = len(names)
    while min_width > 1 and not any(any(row[min_width - 1 :]) for row in [names, *data]):
        min_width -= 1
    if has_header:
        heading_line, heading_cells = sample[-len(data) - 1]
        first_line = heading_line + 1 + "".join(heading_cells).count("\n")
    else:
        first_line = line if start else 1
    return TableStart(names, has_header, first_line, min_width)


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Rename a blank third name to "column 3", and a second "x" to "x (2)"."""
    given = set(names)
    used = set()
    result = []
    suffixes = {name: count(2) for name in given}
    for position, name in enumerate(names, 1):
        unique = base = name or f"column {position}"
        while unique in used or (unique != name and unique in given):
            unique = f"{base} ({next(suffixes[name])})"
        used.add(unique)
        result.append(unique)
    return result


def match_names(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return `names`, spelled as in `known` where they differ only in case or outer spaces."""
    missing, extra = set(known).difference(names), set(names).difference(known)
    n_missing, n_extra = (
        Counter(map(normalize_column_name, missing)),
        Counter(map(normalize_column_name, extra)),
    )
    spelling = {
        key: name
        for name in missing
        if n_missing[key := normalize_column_name(name)] == 1 == n_extra[key]
    }
    return [
        spelling.get(normalize_column_name(name), name) if name in extra else name for name in names
    ]
