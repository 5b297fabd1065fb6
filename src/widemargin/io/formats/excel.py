"""The reader of Excel workbooks. Cells are formatted as CSV text, then parsed like it."""

import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal
from io import BytesIO
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

import numpy as np

from widemargin.io import limits
from widemargin.io.chunks import Chunk, to_string_columns
from widemargin.io.dataset import FileError, Layout, format_names
from widemargin.io.formats.excel_metadata import (
    CellIndices,
    CellMetadata,
    parse_column_letters,
    read_xls_metadata,
    read_xlsx_metadata,
)
from widemargin.io.inference import durations
from widemargin.io.inference.data_rows import SUMMARY_HEADING, select_data_rows
from widemargin.io.inference.header import SAMPLE_ROWS, Row, find_table_start
from widemargin.io.inference.numbers import is_number
from widemargin.io.source import BLOCK_BYTES, Source

_ZIP_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_NONEMPTY_CELL = re.compile(rb""" r=["']([A-Za-z]{1,9})(\d{1,12})[^>/]*>""")
_OVERLAP_BYTES = 100  # Scanned twice, so that no tag is split between two reads.
_SHARED_STRING_REFERENCE = re.compile(rb't="s"[^>]*><v>(\d+)<')


def is_excel(head: bytes) -> bool:
    return head.startswith((_ZIP_MAGIC, _XLS_MAGIC))


def _describe_archive(member_names: list[str]) -> str:
    """Return the error message for a ZIP file that is not an .xlsx workbook."""
    if "widemargin.json" in member_names:
        return "it is a widemargin model file, not data; give a data file here"
    if member_names and all(name.endswith(".npy") for name in member_names):
        return "it is a NumPy or SciPy archive (.npz); save the data as CSV, Parquet or LIBSVM"
    for member_name, description in {
        "xl/workbook.bin": "a binary workbook (.xlsb)",
        "content.xml": "an OpenDocument file",
        "word/document.xml": "a Word document",
    }.items():
        if member_name in member_names:
            return f"it is {description}; save the table as .xlsx or CSV"
    return f"it is a ZIP archive of {format_names(member_names, 3) or 'nothing'}; unpack it first"


def _check_size(path: Path, content: bytes) -> None:
    """Check the limits first: calamine allocates a sheet's bounding box and copies shared text."""
    with zipfile.ZipFile(BytesIO(content)) as archive:
        members = archive.infolist()
        if "xl/workbook.xml" not in archive.namelist():
            raise FileError(path, _describe_archive(archive.namelist()))
        size = sum(member.file_size for member in members)
        limits.check_expansion(path, len(content), size)
        limits.check_count(path, size, limits.MAX_FILE_BYTES, "bytes when unpacked")
        reference_counts = Counter[bytes]()
        shared_lengths = []
        for member in members:  # Reading a member also verifies its stated size.
            if member.filename.lower().endswith("sharedstrings.xml"):
                shared_lengths = [len(text) for text in archive.read(member).split(b"</si>")]
                continue
            n_rows = n_columns = 0
            buffer = b""
            with archive.open(member) as file:
                while data := file.read(BLOCK_BYTES):
                    buffer = buffer[-_OVERLAP_BYTES:] + data
                    if cells := _NONEMPTY_CELL.findall(buffer):
                        letters, rows = map(set, zip(*cells, strict=True))
                        n_rows = max(n_rows, *map(int, rows))
                        n_columns = max(n_columns, *map(parse_column_letters, letters))
                        reference_counts.update(_SHARED_STRING_REFERENCE.findall(buffer))
            limits.check_count(path, n_rows * n_columns, limits.MAX_SHEET_CELLS, "cells in a sheet")
    text_size = sum(
        shared_lengths[int(k)] * count
        for k, count in reference_counts.items()
        if int(k) < len(shared_lengths)
    )
    limits.check_expansion(path, len(content), text_size)


def _load_sheet(source: Source, sheet_name: str | None) -> tuple[list[list[Any]], CellMetadata]:
    """Return the cells and metadata of `sheet_name`, by default the largest visible sheet."""
    import python_calamine as calamine
    from xlrd import XLRDError
    from xlrd.compdoc import CompDocError

    path = source.path
    content = b"".join(source.iter_bytes())
    try:
        if content.startswith(_ZIP_MAGIC):
            _check_size(path, content)
        book = calamine.CalamineWorkbook.from_filelike(BytesIO(content))
        names = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            and (sheet_name or sheet.visible == calamine.SheetVisibleEnum.Visible)
        ]
        if not names or (sheet_name and sheet_name not in names):
            raise FileError(
                path, f"it has no sheet {sheet_name!r}; its sheets are {format_names(names)}"
            )
        sheets = (
            book.get_sheet_by_name(name, load_merged_cells=False)
            for name in names
            if sheet_name in (None, name)
        )
        sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
        if len(names) > 1 and not sheet_name:
            others = format_names([name for name in names if name != sheet.name])
            chosen = f"{path.name} is read from its largest sheet, {sheet.name!r}"
            source.notes.append(f"{chosen}, and not from {others}.")
        read_metadata = read_xlsx_metadata if content.startswith(_ZIP_MAGIC) else read_xls_metadata
        grid = sheet.to_python(skip_empty_area=False) if sheet.height else []
        return grid, read_metadata(content, sheet.name)
    except FileError:
        raise
    except (
        calamine.CalamineError,
        zipfile.BadZipFile,
        zlib.error,
        CompDocError,
        XLRDError,
        ExpatError,
        ParseError,
        EOFError,
        LookupError,
        RuntimeError,
        ValueError,
    ) as error:
        problem = f"the workbook is cut off, corrupt or locked with a password ({error})"
        raise FileError(path, problem) from error


def _format_duration(duration: timedelta) -> str:
    minutes, seconds = divmod(abs(duration.total_seconds()), 60)
    sign = "-" if duration < timedelta(0) else ""
    return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")


def _format_cell(cell: object, *, is_padded: bool, is_percent: bool = False) -> str:
    if not _is_numeric(cell):
        return str(cell)
    # Decimal shifts the point exactly, whereas 0.07 * 100 is 7.000000000000001.
    text = f"{Decimal(repr(cell)).scaleb(2):f}" if is_percent else repr(cell).removesuffix(".0")
    padding = "0" if is_padded and text[-4:-3] == "." else ""
    return text + padding + ("%" if is_percent else "")


def _is_numeric(cell: object) -> bool:
    return type(cell) in (float, int)


def _convert_durations(grid: list[list[Any]], like: Layout | None) -> None:
    """Replace each timedelta with h:mm:ss text, or with seconds if training had no such column."""
    has_training_times = not like or any(unit in durations.UNITS for _, unit in like.units or ())
    for row in grid:
        if timedelta in map(type, row):
            for index, cell in enumerate(row):
                if isinstance(cell, timedelta):
                    row[index] = (
                        _format_duration(cell) if has_training_times else cell.total_seconds()
                    )


def _select_percent_rows(values: dict[int, float], formatted_rows: set[int]) -> set[int]:
    """Return the rows of one column to write with %, given its numeric `values` by row.

    Formatting is often incomplete, so a column of one scale gets one spelling.
    """
    percent_rows = formatted_rows & values.keys()
    if 2 * len(percent_rows) >= len(values):
        return set(values)
    are_fractions = all(abs(value) <= 1 for row, value in values.items() if row not in percent_rows)
    return set() if are_fractions else percent_rows


def _find_uncomputed_totals(rows: list[Row], uncomputed_cells: CellIndices) -> set[int]:
    """Return the lines of the last rows, if they are totals whose formulas have no results."""
    lines = set()
    for line, cells in reversed(rows):
        formula_columns = {k for k, indices in uncomputed_cells.items() if line - 1 in indices}
        constants = [c.strip() for k, c in enumerate(cells) if c and k not in formula_columns]
        if not formula_columns or not all(map(SUMMARY_HEADING.fullmatch, constants)):
            break
        lines.add(line)
    return lines if len(lines) < len(rows) - 1 else set()


def read_excel(source: Source, like: Layout | None, sheet: str | None) -> Iterator[Chunk]:
    grid, metadata = _load_sheet(source, sheet)
    _convert_durations(grid, like)
    # In numbers stored as text, 1.625 may be thousands, so numeric cells are padded to 1.6250.
    texts = (cell for row in grid[:SAMPLE_ROWS] for cell in row if isinstance(cell, str))
    has_numeric_text = any(is_number(cell) and not cell.isdecimal() for cell in texts)
    formatted = ([_format_cell(cell, is_padded=has_numeric_text) for cell in row] for row in grid)
    rows = [(line, cells) for line, cells in enumerate(formatted, 1) if "".join(cells).strip()]
    if total_lines := _find_uncomputed_totals(rows, metadata.uncomputed_cells):
        rows = rows[: -len(total_lines)]
        source.notes.append(
            f"The totals on line {min(total_lines)} of {source.path.name} are left out."
        )
    start = find_table_start(source, rows[:SAMPLE_ROWS], like)
    rows = [(line, cells) for line, cells in rows if line >= start.line]
    width = len(start.names)
    if not like or like.units is not None:
        for column, formatted_rows in metadata.percent_cells.items():
            cells_by_row = {line - 1: cells for line, cells in rows if column < width}
            values = {k: grid[k][column] for k in cells_by_row if _is_numeric(grid[k][column])}
            for row in _select_percent_rows(values, formatted_rows):
                cells_by_row[row][column] = _format_cell(
                    values[row], is_padded=has_numeric_text, is_percent=True
                )
    lines = np.array([line for line, _ in rows], np.int64)
    end_line = lines[-1] if rows else math.inf
    uncomputed_formulas = {
        column: min(formula_lines)
        for column, indices in sorted(metadata.uncomputed_cells.items())
        if column < width
        and (formula_lines := [k + 1 for k in indices if start.line <= k + 1 <= end_line])
    }
    nonempty_lines = set(lines.tolist())
    first_line = start.line if start.has_header else min(nonempty_lines, default=0)
    chunk = Chunk(
        start.names,
        to_string_columns([cell for _, cells in rows for cell in cells], width),
        len(rows),
        Layout(has_header=start.has_header),
        separator="\t" if has_numeric_text else ",",
        lines=lines,
        empty_lines=tuple(
            line
            for line in range(first_line, max(nonempty_lines, default=0))
            if line not in nonempty_lines
        ),
        uncomputed_formulas=uncomputed_formulas,
    )
    return select_data_rows(source, [chunk])
