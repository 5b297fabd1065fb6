"""Value formatting, and the report elements that the text and HTML renderers share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap
from textwrap import TextWrapper
from typing import Any

from rich.cells import cell_len

LINE_WIDTH = 100
_TITLE_WIDTH = 10


def escape_control_characters(text: str) -> str:
    """Escape line breaks and terminal control characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_error(error: BaseException) -> str:
    """Return the user-facing message for `error`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"there is not enough memory; try fewer rows or columns. {error}"
    if isinstance(error, ValueError | ImportError | OSError | ArithmeticError):
        return str(error)
    return f"an unexpected {type(error).__name__}: {error}"


def truncate_text(value: object, max_length: int = 28) -> str:
    """Return `value` as printable text, truncated in the middle to `max_length`."""
    text = escape_control_characters(str(value))
    if len(text) <= max_length:
        return text
    tail_length = max_length // 3
    return f"{text[: max_length - tail_length - 3]}...{text[-tail_length:]}"


def format_number(value: Any, digits: int = 4) -> str:
    """Format with `digits` significant digits, or with all integer digits if there are more."""
    if value is None or isinstance(value, str):
        return value or ""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def format_metric(value: float, format_spec: str = ".3f") -> str:
    return "-" if math.isnan(value) else format(value, format_spec)


@dataclass(frozen=True)
class Table:
    """Columns are right-aligned, except `left_columns`."""

    rows: list[list[str]]
    left_columns: tuple[int, ...]
    title: str
    has_header: bool

    def __str__(self) -> str:
        widths = [max(map(cell_len, column)) for column in zip(*self.rows, strict=True)]

        def pad_cell(index: int, cell: str) -> str:
            padding = " " * (widths[index] - cell_len(cell))
            return cell + padding if index in self.left_columns else padding + cell

        lines = ["  ".join(starmap(pad_cell, enumerate(row))).rstrip() for row in self.rows]
        return "\n".join([self.title, *lines] if self.title else lines)


@dataclass(frozen=True)
class Field:
    """An indented list of sentences, with the title beside the first."""

    title: str
    sentences: list[str]

    def __str__(self) -> str:
        wrapper = TextWrapper(
            LINE_WIDTH - _TITLE_WIDTH, subsequent_indent="  ", break_on_hyphens=False
        )
        lines = (line for sentence in self.sentences for line in wrapper.wrap(sentence))
        return self.title.ljust(_TITLE_WIDTH) + ("\n" + " " * _TITLE_WIDTH).join(lines)


type Block = list[Table | Field | str]
type Page = list[Block]


def create_table(
    rows: Iterable[Sequence[object]],
    left_columns: tuple[int, ...] = (0,),
    *,
    title: str = "",
    has_header: bool = True,
) -> Block:
    cells = [[escape_control_characters(str(cell)) for cell in row] for row in rows]
    return [Table(cells, left_columns, escape_control_characters(title), has_header)]


def create_field(title: str, *sentences: str) -> Block:
    return [Field(title, list(map(escape_control_characters, sentences)))] if sentences else []


def create_page(*blocks: Block) -> Page:
    return [
        [escape_control_characters(e) if isinstance(e, str) else e for e in block]
        for block in blocks
        if block
    ]


def render_text(page: Page) -> str:
    return "\n\n".join("\n".join(map(str, block)) for block in page)
