"""Cell metadata that calamine does not expose: percent formats and uncomputed formulas."""

import posixpath
import re
import zipfile
from collections import defaultdict
from io import BytesIO, StringIO
from typing import NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat

type CellIndices = dict[int, set[int]]  # Column index -> row indices, both from 0.

_BUILTIN_PERCENT_FORMATS = {"9": "0%", "10": "0.00%"}
_FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_FORMULA_TAG = re.compile(rb"[<:]f[ >/]")
_REFERENCE = re.compile(r"([A-Za-z]+)(\d+)")


class CellMetadata(NamedTuple):
    percent_cells: CellIndices
    uncomputed_cells: CellIndices


def parse_column_letters(letters: bytes) -> int:
    """Return 1 for A and 27 for AA."""
    return sum((letter - 64) * 26**k for k, letter in enumerate(reversed(letters.upper())))


def _is_percent_format(format_code: str) -> bool:
    """A quoted or escaped % is a literal, which does not scale the value."""
    return "%" in _FORMAT_LITERAL.sub("", format_code)


def _find_percent_styles(archive: zipfile.ZipFile) -> set[str]:
    if "xl/styles.xml" not in archive.namelist():
        return set()
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    formats = _BUILTIN_PERCENT_FORMATS | {
        element.get("numFmtId", ""): element.get("formatCode", "")
        for element in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    return {
        str(index)
        for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        if _is_percent_format(formats.get(style.get("numFmtId", ""), ""))
    }


def _find_sheet_member(archive: zipfile.ZipFile, workbook: ElementTree.Element, name: str) -> str:
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    sheets = {sheet.get("name"): sheet for sheet in workbook.iterfind("{*}sheets/{*}sheet")}
    attributes = {key.rpartition("}")[2]: value for key, value in sheets[name].items()}
    member = posixpath.normpath(posixpath.join("/xl", targets[attributes["id"]])).lstrip("/")
    return {name.lower(): name for name in archive.namelist()}[member.lower()]


class _SheetScanner:
    """Collects metadata from the events of a streaming XML parser."""

    def __init__(self, percent_styles: set[str]) -> None:
        self.percent_cells: CellIndices = defaultdict(set)
        self.formula_results: dict[int, dict[int, str]] = defaultdict(dict)
        self._percent_styles = percent_styles
        self._row = self._column = -1
        self._tag = self._cell_type = ""
        self._has_formula = False

    def start_element(self, name: str, attributes: dict[str, str]) -> None:
        self._tag = tag = name.rpartition(":")[2]
        if tag == "c":
            if reference := _REFERENCE.fullmatch(attributes.get("r", "")):
                self._column = parse_column_letters(reference[1].encode()) - 1
                self._row = int(reference[2]) - 1
            else:
                self._column += 1
            self._cell_type = attributes.get("t", "")
            self._has_formula = False
            if attributes.get("s", "0") in self._percent_styles:
                self.percent_cells[self._column].add(self._row)
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 2)) - 1, -1
        elif tag == "f" and self._cell_type not in ("str", "inlineStr"):  # "" is a valid string.
            self._has_formula = True
            self.formula_results[self._column][self._row] = ""
        elif tag == "extLst":  # Its formulas belong to validation rules, and not to a cell.
            self._cell_type = "str"

    def add_text(self, text: str) -> None:
        if self._has_formula and self._tag == "v":
            self.formula_results[self._column][self._row] += text.strip()


def read_xlsx_metadata(content: bytes, sheet_name: str) -> CellMetadata:
    with zipfile.ZipFile(BytesIO(content)) as archive:
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        percent_styles = _find_percent_styles(archive)
        sheet_xml = archive.read(_find_sheet_member(archive, workbook, sheet_name))
    if not percent_styles and not _FORMULA_TAG.search(sheet_xml):
        return CellMetadata({}, {})
    scanner = _SheetScanner(percent_styles)
    parser = expat.ParserCreate()
    parser.StartElementHandler = scanner.start_element
    parser.CharacterDataHandler = scanner.add_text
    parser.ParseFile(BytesIO(sheet_xml))
    # XlsxWriter stores 0 for every formula, and asks the spreadsheet program to recalculate.
    is_stale = any(e.get("fullCalcOnLoad") in ("1", "true") for e in workbook.iterfind("{*}calcPr"))
    uncomputed_cells = {}
    for column, results in scanner.formula_results.items():
        are_placeholders = is_stale and set(results.values()) <= {"0", ""}
        if rows := {row for row, result in results.items() if are_placeholders or not result}:
            uncomputed_cells[column] = rows
    return CellMetadata(scanner.percent_cells, uncomputed_cells)


def read_xls_metadata(content: bytes, sheet_name: str) -> CellMetadata:
    """The binary format has no formula without a result field, so only formats are read."""
    import xlrd

    percent_cells: CellIndices = defaultdict(set)
    options = {"formatting_info": True, "on_demand": True, "ignore_workbook_corruption": True}
    with xlrd.open_workbook(file_contents=content, logfile=StringIO(), **options) as book:
        percent_styles = {
            index
            for index, style in enumerate(book.xf_list)
            if style.format_key in book.format_map
            and _is_percent_format(book.format_map[style.format_key].format_str or "")
        }
        if percent_styles:
            sheet = book.sheet_by_name(sheet_name)
            for row in range(sheet.nrows):
                for column in range(sheet.ncols):
                    if sheet.cell_xf_index(row, column) in percent_styles:
                        percent_cells[column].add(row)
    return CellMetadata(percent_cells, {})
