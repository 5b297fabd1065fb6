"""Infer each column's type (number, date, category or text) and parse its values."""

import re
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io import strings
from widemargin.io.chunks import Chunk, map_threaded
from widemargin.io.dataset import FileError, Layout
from widemargin.io.inference import dates, durations, numbers
from widemargin.io.inference.conventions import Conventions, ParseResult
from widemargin.io.inference.units import describe_unit_conflict
from widemargin.io.strings import BLANK_MARKERS, NA_MARKERS, SAMPLE_SIZE, all_match, any_true

_MAX_EXACT_INTEGER = 2**53  # float64 cannot represent every larger integer.
_MAX_INVALID_FRACTION = 0.05  # Up to this fraction, text in a numeric column counts as typos.
_MAX_CODE_COUNT = 10  # This few distinct integers may be codes, and text among them another code.
_AMBIGUOUS_THOUSANDS = r"^(\D*|-?\d+|-?[1-9]\d{0,2}\.\d{3})$"
_THREADING_THRESHOLD_ROWS = 10_000
_MIN_ROWS_PER_TIME_SLOT = 5
_VERSION = re.compile(r"\d{1,2}\.(\d|[12]\d)")
# Beside one of these names, NA is North America.
_REGION = (
    r"(?i)^(emea|apac|apj|latam|lac|amer|anz|mena|mea|dach|eu|europe|asia([- ]pacific)?|africa"
    r"|oceania|(latin|south) america)$"
)
# These are words and not codes, so NA beside them is a missing value.
_UPPERCASE_WORDS = r"^(YES|NO|TRUE|FALSE|MALE|HIGH|LOW|MED|GOOD|BAD|PASS|FAIL|POS|NEG|ON|OFF)$"


def get_column_type(values: Any) -> str:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return "category"
    return {"f": "number", "i": "number", "M": "date"}.get(values.dtype.kind, "text")


def _are_integers(values: Array) -> bool:
    return not any((np.floor(part) < part).any() for part in (values[:SAMPLE_SIZE], values))


def _to_integers(values: Array) -> Array:
    """Cast to int64, unless a value is missing or too large to be exact."""
    return values.astype(np.int64) if (np.abs(values) < _MAX_EXACT_INTEGER).all() else values


def _are_identifiers(text: Any, values: Array) -> bool:
    """Whether parsing `text` as numbers would lose a leading zero or a significant digit."""
    if (np.abs(values) >= _MAX_EXACT_INTEGER).any():
        return any_true(pc.match_substring_regex(text, r"^\d{16,}$"))
    is_padded = pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1))
    return any_true(is_padded) and any_true(pc.ascii_is_decimal(text.filter(is_padded)))


def _parse_unambiguous(text: pa.ChunkedArray, separator: str) -> Array | None:
    values = numbers.parse_plain(text)
    if values is None or separator == ",":
        return values
    # Where commas do not separate values, 25.000 may have a thousands mark.
    is_ambiguous = all_match(text, _AMBIGUOUS_THOUSANDS) and any_true(pc.match_substring(text, "."))
    return None if is_ambiguous else values


def _infer_type(text: pa.ChunkedArray) -> str:
    """Infer the type from an evenly spaced sample, to avoid parsing a whole text column."""
    sample = text.take(np.arange(0, len(text), len(text) // SAMPLE_SIZE + 1)).drop_null()
    counts = pc.value_counts(strings.trim_padding(sample)).flatten()
    votes = {"number": 0, "date": 0, "text": 0}
    duration_counts = Counter[str]()
    for cell, count in zip(*(part.to_pylist() for part in counts), strict=True):
        if not numbers.is_missing_marker(cell):
            is_number = numbers.is_number(cell, with_unit=True)
            votes["date" if dates.is_date(cell) else "number" if is_number else "text"] += count
            if durations.is_duration(cell):
                duration_counts[cell] = count
    is_duration = 2 * duration_counts.total() > sum(votes.values())
    if is_duration and durations.requires_conversion(duration_counts):
        # A few recurring times are the slots of a schedule, which may be a target's classes.
        max_slots = min(_MAX_CODE_COUNT, duration_counts.total() // _MIN_ROWS_PER_TIME_SLOT)
        return "text" if len(duration_counts) <= max_slots else "duration"
    return max(votes, key=votes.__getitem__)


def _are_versions(text: pa.ChunkedArray) -> bool:
    """Whether the values are versions such as 3.1, 3.9 and 3.10, which numbers would merge."""
    # Arrow compiles a pattern at each call, which is too slow to do for every column.
    if not all(_VERSION.fullmatch(v) for v in text[:5].to_pylist() if v and v[-1].isdigit()):
        return False
    if len(distinct := pc.unique(text).drop_null()) > SAMPLE_SIZE:
        return False
    values = {value for value in distinct.to_pylist() if value[-1:].isdigit()}
    has_collision = any(value.endswith(("10", "20")) and value[:-1] in values for value in values)
    return has_collision and all(map(_VERSION.fullmatch, values))


def _is_na_a_code(masked: pa.ChunkedArray) -> bool:
    """Whether NA is a category like these other values, and not a missing value."""
    distinct = pc.unique(masked).drop_null()
    if not len(distinct):
        return False
    if 2 * pc.sum(pc.match_substring_regex(distinct, _REGION)).as_py() >= len(distinct):
        return True
    return all_match(distinct, "^[A-Z]{2,5}$") and not all_match(distinct, _UPPERCASE_WORDS)


def _clean_text(text: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Return the trimmed, normalized strings, and the same with nulls for missing values."""
    trimmed_text = strings.trim_padding(text)
    is_unchanged = pc.sum(pc.binary_length(trimmed_text)) == pc.sum(pc.binary_length(text))
    # Avoid holding a copy.
    text = strings.normalize_unicode(
        strings.unwrap_text_formulas(text if is_unchanged else trimmed_text)
    )
    return text, strings.mask_values(text, (*BLANK_MARKERS, *NA_MARKERS))


def _are_typos(distinct: pa.Array, valid: Array, n_valid: int, n_invalid: int) -> bool:
    """Whether the invalid values in a numeric or date column are typos, and not categories."""
    may_be_codes = valid.dtype.kind == "f" and _are_integers(valid)
    if n_valid < 3 or (may_be_codes and _are_identifiers(distinct, valid)):
        return False
    if all_match(distinct, r"^[\d.,]+ \D+$"):  # Such as 1 star and 2 stars, or 12 Oak Road.
        return False
    if may_be_codes and (
        len(valid) <= _MAX_CODE_COUNT or all_match(distinct, r"^[\w-]*\d[\w+-]*$")
    ):
        return n_invalid == 1
    return n_invalid <= max(1, _MAX_INVALID_FRACTION * n_valid)


class ColumnParser:
    """Parses the columns of one file, keeping its conventions and units across chunks."""

    def __init__(self, path: Path, like: Layout | None, notes: list[str]) -> None:
        self.path, self.notes = path, notes
        self.conventions = Conventions(like or Layout())
        self.keeps_na = dict.fromkeys(like.keeps_na if like else ())
        # None if there is no training layout, or if it predates units.
        self.training_units = None if not like or like.units is None else dict(like.units)
        self.units: dict[str, str] = {}

    def parse_columns(
        self,
        chunk: Chunk,
        expected_types: dict[str, str] | None,
        text_names: Set[str] = frozenset(),
        lenient_names: Set[str] = frozenset(),
    ) -> dict[str, Any]:
        """Return each column's parsed values. A column absent from `expected_types` stays verbatim.

        Types are inferred if `expected_types` is None. Columns in `text_names` are text. Those in
        `lenient_names` are text if parsing them fails.
        """
        columns = dict(zip(chunk.names, chunk.columns, strict=True))
        types = (expected_types or {}) | dict.fromkeys(text_names, "text")
        readers = [
            _ColumnReader(self, chunk, name, column, types.get(name), name in lenient_names)
            for name, column in columns.items()
            if expected_types is None or name in expected_types
        ]
        map_columns = map_threaded if chunk.n_rows > _THREADING_THRESHOLD_ROWS else map
        preprocessed = map_columns(_ColumnReader.preprocess, readers)
        parsed = {}
        for reader, inputs in zip(readers, preprocessed, strict=True):
            parsed[reader.name] = self._parse_column(reader, *inputs)
        for name in columns.keys() - parsed.keys():
            parsed[name] = strings.to_pandas_strings(strings.to_strings(columns[name]))
        return {name: parsed[name] for name in columns}

    def _parse_column(self, reader: _ColumnReader, floats: Array | None, cleaned_text: Any) -> Any:
        expected_type, column = reader.expected_type, reader.column
        if (values := self._convert_typed_column(reader.name, column, expected_type)) is not None:
            return values
        text = column if strings.is_string(column) else strings.to_strings(column)
        is_inferred = not expected_type and reader.has_untyped_strings
        if (is_inferred or expected_type in ("number", "date")) and not cleaned_text:
            try:
                if (values := reader.parse_numbers_or_dates(text, floats)) is not None:
                    return values
            except FileError:
                if not reader.is_lenient:
                    raise
            self.units.pop(reader.name, None)
        if reader.chunk.string_origin != "declared":
            text = reader.mask_missing_text(*(cleaned_text or _clean_text(text)))
        values = strings.to_pandas_strings(text)
        return pd.Categorical(values) if expected_type == "category" else values

    def _convert_typed_column(
        self, name: str, column: pa.ChunkedArray, expected_type: str | None
    ) -> Any:
        """Return the values if the format already stores them as `expected_type`, or else None."""
        arrow_type = column.type
        if pa.types.is_floating(arrow_type) and expected_type in (None, "number"):
            return column.to_numpy()
        if pa.types.is_timestamp(arrow_type) and expected_type in (None, "date"):
            return column.to_numpy().astype(dates.UNIT, copy=False)
        if pa.types.is_dictionary(arrow_type) and expected_type in (None, "category"):
            values = column.to_pandas().array
            if not set(NA_MARKERS).isdisjoint(values.categories.tolist()):
                self.keeps_na[name] = None
            return values
        is_coerced_boolean = pa.types.is_boolean(arrow_type) and expected_type == "number"
        is_integer = pa.types.is_integer(arrow_type) and expected_type in (None, "number")
        if is_integer or is_coerced_boolean:
            values = column.cast(pa.float64(), safe=False).to_numpy()
            if expected_type or not (np.abs(values) >= _MAX_EXACT_INTEGER).any():
                return _to_integers(values)
        return None


@dataclass(frozen=True)
class _ColumnReader:
    """Parses one column of one chunk."""

    parser: ColumnParser
    chunk: Chunk
    name: str
    column: pa.ChunkedArray
    expected_type: str | None
    is_lenient: bool

    @property
    def training_unit(self) -> str:
        return (self.parser.training_units or {}).get(self.name, "")

    @property
    def has_untyped_strings(self) -> bool:
        """Whether the column holds strings that may represent any type."""
        return strings.is_string(self.column) and self.chunk.string_origin != "declared"

    def preprocess(self) -> tuple[Array | None, Any]:
        """Return plain numbers or cleaned text. Thread-safe, as it uses no shared state."""
        if not self.has_untyped_strings:
            return None, None
        if self.expected_type in (None, "number"):
            floats = _parse_unambiguous(self.column, self.chunk.separator)
            if floats is not None:
                return floats, None
        is_text_column = (self.expected_type or _infer_type(self.column)) in ("text", "category")
        return None, _clean_text(self.column) if is_text_column else None

    def _create_error(self, problem: str, row: int | np.integer) -> FileError:
        if self.chunk.lines is None:
            location = f"in row {self.chunk.first_row + row + 1:,}"
            return FileError(self.parser.path, f"{location}, {problem}", None, self.name)
        return FileError(self.parser.path, problem, self.chunk.lines[row], self.name)

    def _add_note(self, note: str) -> None:
        self.parser.notes.append(f"Column {self.name!r} of {self.parser.path.name} {note}.")

    def mask_missing_text(self, text: pa.ChunkedArray, masked: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return `masked`, or, if NA is a category, `text` with only its blanks masked."""
        if self.name not in self.parser.keeps_na:
            if self.expected_type or not masked.null_count or not any_true(pc.equal(text, "NA")):
                return masked
            if not _is_na_a_code(masked):
                return masked
            self.parser.keeps_na[self.name] = None
            self._add_note("holds codes, so NA is read as one of them and not as missing")
        return strings.mask_values(text, BLANK_MARKERS)

    def parse_numbers_or_dates(self, text: pa.ChunkedArray, floats: Array | None) -> Array | None:
        """Return numbers or dates, or None if the column holds neither."""
        if floats is not None:
            # In a typed format, strings of digits are identifiers.
            is_digits = self.chunk.string_origin == "typed" and all_match(text, r"^\d+$")
            if is_digits and not self.expected_type:
                return None
            return self._refine_numeric_type(text, floats)
        if (column_type := self.expected_type or _infer_type(text)) == "text":
            return None
        if self.training_unit in durations.UNITS:
            column_type = "duration"
        text = strings.mask_numeric_na(strings.unwrap_text_formulas(strings.trim_padding(text)))
        if column_type == "date":
            return self._parse_distinct(text, column_type)
        values = _parse_unambiguous(text, self.chunk.separator)
        if values is None:
            values = self._parse_distinct(text, column_type)
        return None if values is None else self._refine_numeric_type(text, values)

    def _refine_numeric_type(self, text: pa.ChunkedArray, values: Array) -> Array | None:
        if self.training_unit == "%" and self.name not in self.parser.units:
            self._add_note("has no % sign, and is read in percent as in training: 12 is 12%")
        if not _are_integers(values):
            return None if not self.expected_type and _are_versions(text) else values
        if not self.expected_type and (np.isnan(values).all() or _are_identifiers(text, values)):
            return None
        return _to_integers(values)

    def _parse_distinct(self, text: pa.ChunkedArray, column_type: str) -> Array | None:
        """Parse each distinct value. Invalid values raise, or make the column text (None)."""
        encoded = text.cast(pa.large_string()).combine_chunks().dictionary_encode()
        distinct = encoded.dictionary
        codes = encoded.indices.fill_null(-1).to_numpy()
        result = self._parse_values(distinct, column_type)
        is_invalid = np.isnan(result.values)
        if is_invalid.any():
            is_invalid &= ~self._find_missing_markers(distinct, is_invalid, result.unit)
        if column_type == "number" and self.parser.training_units is not None:
            self._check_unit(distinct, codes, is_invalid, result.unit)
        rows = np.flatnonzero(np.append(is_invalid, False)[codes])
        if len(rows):
            example = distinct[codes[rows[0]]].as_py()[:40]
            if not self._are_placeholders(distinct.filter(is_invalid), len(rows), column_type):
                n_valid = (codes >= 0).sum() - len(rows)
                is_parsed = ~np.isnan(result.values)
                present = distinct.filter(is_parsed | is_invalid)
                if self.expected_type or (
                    column_type != "duration"
                    and _are_typos(present, result.values[is_parsed], n_valid, len(rows))
                ):
                    problem = self._describe_invalid_value(example, column_type, n_valid)
                    raise self._create_error(problem, rows[0])
                if n_valid > len(rows):
                    reason = f"it has values like {example!r} among its {column_type}s"
                    self._add_note(f"is read as text, since {reason}")
                return None
            self._add_note(f"has {example!r} among times, read as missing")
        if result.ambiguous_index is not None:
            problem = (
                f"{distinct[result.ambiguous_index].as_py()!r} could have a decimal mark or a "
                "thousands mark; save it as a plain number, like 1234 or 1.2340"
            )
            raise self._create_error(problem, np.argmax(codes == result.ambiguous_index))
        if result.note:
            self._add_note(result.note)
        if result.unit:
            self.parser.units[self.name] = result.unit
        missing = np.datetime64("NaT", "us") if column_type == "date" else np.nan
        return np.append(result.values, missing)[codes]

    def _describe_invalid_value(self, value: str, column_type: str, n_valid: int) -> str:
        others = "those in training" if self.expected_type else f"the {n_valid:,} others"
        is_serial_date = column_type == "date" and numbers.is_number(value)
        remedy = "format it as a date" if is_serial_date else "correct it or leave it empty"
        return f"{value!r} is not a {column_type} like {others}; {remedy}"

    def _find_missing_markers(self, distinct: pa.Array, is_invalid: Array, unit: str) -> Array:
        """Mark the unparsed values that mean "missing", such as ### and "null kW"."""
        is_marker = np.zeros(len(distinct), bool)
        unit = unit or self.training_unit
        invalid_values = distinct.filter(is_invalid).to_pylist()
        is_marker[is_invalid] = [numbers.is_missing_marker(value, unit) for value in invalid_values]
        return is_marker

    def _are_placeholders(self, invalid: pa.Array, row_count: int, column_type: str) -> bool:
        """Whether the `invalid` values are placeholders for a duration, such as DNF or TBD."""
        if column_type != "duration":
            return False
        is_rare = row_count <= max(1, _MAX_INVALID_FRACTION * len(self.column))
        return (is_rare or bool(self.expected_type)) and all_match(invalid, r"^\D*$")

    def _check_unit(self, distinct: pa.Array, codes: Array, is_invalid: Array, unit: str) -> None:
        """Raise FileError if the most frequent unit, or the first unparsed value's, is new."""
        first_indices = {unit: int(np.argmin(is_invalid))}
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            first_indices.setdefault(numbers.parse_formatted(distinct[index : index + 1])[1], index)
        for found_unit, index in first_indices.items():
            if problem := describe_unit_conflict(found_unit, self.training_unit):
                raise self._create_error(problem, np.argmax(codes == index))

    def _parse_values(self, distinct: pa.Array, column_type: str) -> ParseResult:
        if column_type == "date":
            return self.parser.conventions.parse_dates(self.chunk, self.name, distinct)
        if column_type == "duration":
            seconds, unit = durations.parse_durations(distinct, self.training_unit)
            return ParseResult(seconds, f"holds times ({unit}), read as seconds", unit=unit)
        return self.parser.conventions.parse_numbers(self.chunk, distinct)
