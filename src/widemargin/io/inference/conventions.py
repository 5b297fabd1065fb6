"""Resolve ambiguous values such as 1,234 and 01/02/2024.

In order of precedence, the evidence is the column's own values, the other columns, the training
layout, and the default for the file's separator.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array
from widemargin.io.chunks import Chunk
from widemargin.io.dataset import Layout
from widemargin.io.inference import dates, numbers
from widemargin.io.strings import SAMPLE_SIZE, any_true, is_string, mask_numeric_na, trim_padding

_MAX_EVIDENCE_COLUMNS = 50
_DAY_ABOVE_12 = r"(1[3-9]|2\d|3[01])"
_UNAMBIGUOUS_DATES = {
    "dmy": rf"^\s*{_DAY_ABOVE_12}[-/.] ?\d\d?[-/.] ?\d{{4}}",
    "mdy": rf"^\s*\d\d?[-/.]{_DAY_ABOVE_12}[-/.]\d{{4}}",
}


class ParseResult(NamedTuple):
    values: Array  # NaN or NaT where parsing fails.
    note: str = ""  # An assumption to report. It completes "Column 'x' of FILE ...".
    ambiguous_index: int | None = None  # The index of a value that no evidence disambiguates.
    unit: str = ""


def _get_sole_item(candidates: set[str]) -> str:
    return candidates.pop() if len(candidates) == 1 else ""


def _get_string_columns(chunk: Chunk) -> list[pa.ChunkedArray]:
    return [column for column in chunk.columns[:_MAX_EVIDENCE_COLUMNS] if is_string(column)]


def _get_default_decimal_mark(separator: str, example: str, by_mark: dict[str, Array]) -> str:
    point, comma = by_mark["."], by_mark[","]
    grouped = np.fmax(point, comma)[point != comma]
    if separator == "," or ("." in example and separator != ";"):
        return "."
    # A format that pads 2.500 with zeros would also pad 850, so the mark groups thousands.
    if (grouped % 10 == 0).any() and ((point == comma) & (point != 0)).any():
        return "," if "." in example else "."
    return "." if "." in example and (grouped % 1000 != 0).all() else ""


def _infer_order_from_monthly_dates(by_order: dict[str, Array]) -> str:
    """Return the order that gives one day per month, not the first days of each January."""

    def is_monthly(timestamps: Array) -> bool:
        valid = pd.DatetimeIndex(timestamps).dropna()
        return valid.day.nunique() == 1 and valid.month.nunique() > 2 and valid.year.nunique() > 1

    return _get_sole_item({order for order, values in by_order.items() if is_monthly(values)})


class Conventions:
    """The decimal mark and date order of a file, which persist across its chunks."""

    def __init__(self, like: Layout) -> None:
        self._like = like
        self.decimal = self.date_order = ""
        # Of "decimal" and "date_order", those that a value in this file determined.
        self._determined_fields: set[str] = set()
        self._orders: dict[str, str] = {}

    def get_assumed_fields(self) -> frozenset[str]:
        fields = {name for name in ("decimal", "date_order") if getattr(self, name)}
        return frozenset(fields - self._determined_fields)

    def parse_numbers(self, chunk: Chunk, text: pa.Array) -> ParseResult:
        by_mark, unit = numbers.parse_formatted(text)
        notes = [f"is in {unit}"] if unit else []
        mark = determined_mark = numbers.infer_decimal_mark(by_mark)
        ambiguous_indices = np.flatnonzero((by_mark["."] != by_mark[","]) & ~np.isnan(by_mark["."]))
        if not mark and len(ambiguous_indices):
            example = text[ambiguous_indices[0]].as_py()
            mark = self.decimal or self._infer_mark_from_other_columns(chunk) or self._like.decimal
            mark = mark or _get_default_decimal_mark(chunk.separator, example, by_mark)
            if not mark:
                return ParseResult(by_mark["."], ambiguous_index=ambiguous_indices[0])
            if chunk.separator == ";" or "," in example or mark == ",":
                notes.append(f"has {example}, read as {by_mark[mark][ambiguous_indices[0]]:g}")
        values = by_mark[mark or "."]
        if not np.isnan(values).any():  # A column of IP addresses or lists is no evidence.
            self.decimal = self.decimal or mark
            if determined_mark:
                self._determined_fields.add("decimal")
        return ParseResult(values, " and ".join(notes), unit=unit)

    @staticmethod
    def _infer_mark_from_other_columns(chunk: Chunk) -> str:
        marks = set()
        for text in _get_string_columns(chunk):
            sample = mask_numeric_na(trim_padding(text[:SAMPLE_SIZE])).drop_null()
            by_mark = numbers.parse_formatted(sample.combine_chunks())[0]
            if (mark := numbers.infer_decimal_mark(by_mark)) and not np.isnan(by_mark[mark]).any():
                marks.add(mark)
        return _get_sole_item(marks)

    def parse_dates(self, chunk: Chunk, name: str, text: pa.Array) -> ParseResult:
        by_order = dates.parse_dates(text, dates.get_century_start(self._like))
        dmy, mdy = by_order["dmy"], by_order["mdy"]
        dmy_margin = np.isnat(mdy).sum() - np.isnat(dmy).sum()
        # The order of the column's earlier chunks takes precedence, so that a conflict raises.
        order = self._orders.get(name) or ("dmy" if dmy_margin > 0 else "mdy" if dmy_margin else "")
        note = ""
        if dmy_margin:
            self._determined_fields.add("date_order")
        if not order and len(ambiguous_indices := np.flatnonzero((dmy != mdy) & ~np.isnat(dmy))):
            example = text[ambiguous_indices[0]].as_py()
            default_order = "dmy" if "." in example[:3] or chunk.separator == ";" else "mdy"
            order = self._infer_order_from_other_columns(chunk) or self._like.date_order
            order = order or _infer_order_from_monthly_dates(by_order) or default_order
            note = f"has dates like {example}, read {dates.ORDERS[order]}; yyyy-mm-dd is safer"
        self._orders[name] = order
        self.date_order = self.date_order or order
        return ParseResult(by_order[order or "dmy"], note)

    @staticmethod
    def _infer_order_from_other_columns(chunk: Chunk) -> str:
        orders = {
            order
            for order, pattern in _UNAMBIGUOUS_DATES.items()
            for text in _get_string_columns(chunk)
            if any_true(pc.match_substring_regex(text, pattern))
        }
        return _get_sole_item(orders)
