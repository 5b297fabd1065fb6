"""The `Dataset` that every reader returns, its `Layout`, and the readers' exceptions."""

from __future__ import annotations  # `inspect.signature` must not evaluate the lazy imports.

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import pandas as pd

    from widemargin.core.arrays import Array, Matrix

DatasetKind = Literal["table", "images", "sparse"]
LABEL_COLUMN = "label"  # The name of the only table column of an IDX or LIBSVM file.
NO_ROWS_MESSAGE = "it has no rows of data"


def format_names(names: Iterable[Any], max_count: int = 8) -> str:
    """Format a truncated, comma-separated list of `names` for a one-line message."""
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + suffix


class FileError(ValueError):
    """An invalid input file. The message gives the location, the cause and a remedy."""

    def __init__(
        self, path: Path | str, problem: str, line: int | None = None, column: str | None = None
    ) -> None:
        super().__init__(path, problem, line, column)
        self.path, self.problem, self.column = path, problem, column
        self.line = None if line is None else int(line)

    def __str__(self) -> str:
        line = "" if self.line is None else f", line {self.line}"
        column = "" if self.column is None else f", column {self.column!r}"
        return f"{self.path}{line}{column}: {self.problem}"


class UnclosedQuoteError(FileError):
    """A quoted value that starts on `line` and has no closing quote."""


class TruncationError(FileError):
    """An error whose message already names truncation as a possible cause."""


class EmptyFileError(FileError):
    """A file that has no bytes or no data rows."""


def resolve_column(names: Sequence[str], requested: str) -> str | None:
    """Return the column with this name in any letter case, or with this 1-based number.

    "first" and "last" count as numbers. Returns None if no single column matches.
    """
    if requested in names:
        return requested
    key = str(requested).strip().casefold()
    searched = names.tail if isinstance(names, NumberedNames) else names
    if len(matches := [name for name in searched if name.strip().casefold() == key]) == 1:
        return matches[0]
    number = {"first": "1", "last": str(len(names))}.get(key, key)
    return names[int(number) - 1] if number.isdecimal() and 1 <= int(number) <= len(names) else None


@dataclass(frozen=True)
class Layout:
    """The schema and parsing conventions with which later files are read. Model files store it."""

    kind: DatasetKind = "table"
    # The column names and their types: "number", "category", "date" or "text". In a sparse ARFF
    # file, the numeric columns form the matrix.
    names: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    has_header: bool = True
    # The defaults for ambiguous values such as 1,234 and 01/02/2024: "." or ",", and "dmy" or
    # "mdy". Empty if unknown.
    decimal: str = ""
    date_order: str = ""
    # The columns in which NA is a category, such as a country code, and not a missing value.
    keeps_na: tuple[str, ...] = ()
    # The first index and the count of the numbered columns of a LIBSVM or IDX file.
    base: int = 0
    width: int = 0
    image_shape: tuple[int, ...] = ()
    # (column name, unit) for each numeric column that has a unit. None in a model file that
    # predates this field: units are then unchecked, and a workbook's 90% is read as 0.9.
    units: tuple[tuple[str, str], ...] | None = ()

    @property
    def numbered_columns(self) -> NumberedNames:
        prefix = "pixel" if self.kind == "images" else ""
        return NumberedNames(prefix, range(self.base, self.base + self.width))


@dataclass(frozen=True)
class NumberedNames(Sequence[str]):
    """A lazy sequence of names such as pixel1, pixel2, ..., followed by those in `tail`."""

    prefix: str
    numbers: range
    tail: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.numbers) + len(self.tail)

    def __iter__(self) -> Iterator[str]:
        return chain((f"{self.prefix}{number}" for number in self.numbers), self.tail)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        if position < len(self.numbers):
            return f"{self.prefix}{self.numbers[position]}"
        return self.tail[position - len(self.numbers)]

    def __contains__(self, name: object) -> bool:
        digits = str(name).removeprefix(self.prefix)
        is_numbered = digits.isdecimal() and name == f"{self.prefix}{int(digits)}"
        return name in self.tail or (is_numbered and int(digits) in self.numbers)

    def index(self, name: Any, start: int = 0, stop: int | None = None) -> int:
        if name not in self:
            raise ValueError(f"{name!r} is not a column")
        if name in self.tail:
            return len(self.numbers) + self.tail.index(name)
        return self.numbers.index(int(name.removeprefix(self.prefix)))


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows of a file. `frame` is all of it as one DataFrame.

    `table` holds the ordinary columns: numbers, categories, dates and text. `matrix` holds the
    pixels of images or the numbers of a sparse file, under the names `matrix_columns`. `names`
    lists every column in the file's order, except that a LIBSVM file's label comes last.
    `lines` gives each row's line in the file, or its row in a sheet, counted from 1.
    `notes` states the assumptions made while reading, and `layout` is the `like=` for a later file.
    """

    path: Path
    kind: DatasetKind
    table: pd.DataFrame = field(repr=False)
    names: Sequence[str] = field(repr=False)
    layout: Layout = field(repr=False)
    matrix: Matrix | None = field(default=None, repr=False)
    matrix_columns: Sequence[str] = field(default=(), repr=False)
    image_shape: tuple[int, ...] | None = None
    weights: Array | None = field(default=None, repr=False)
    lines: Array | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()
    verbatim: pd.DataFrame | None = field(default=None, repr=False)
    # The `layout` fields, of "decimal" and "date_order", that no value in the file determined.
    assumed_conventions: frozenset[str] = field(default=frozenset(), repr=False)
    # The columns whose source type is boolean. `table` holds them as "True" and "False".
    boolean_columns: frozenset[str] = field(default=frozenset(), repr=False)
    # The columns whose cells show a unit. Under `like`, `layout.units` has those of training.
    columns_with_units: frozenset[str] = field(default=frozenset(), repr=False)

    def __len__(self) -> int:
        return len(self.table)

    def __bool__(self) -> bool:
        return True

    @cached_property
    def frame(self) -> pd.DataFrame:
        """Every column, in the order of `names`. A sparse matrix gives sparse columns."""
        import pandas as pd

        if self.matrix is None:
            return self.table
        create_frame = pd.DataFrame.sparse.from_spmatrix if self.kind == "sparse" else pd.DataFrame
        matrix_frame = create_frame(self.matrix, columns=list(self.matrix_columns))
        combined = pd.concat([matrix_frame, self.table], axis=1)
        names = list(self.names)
        return combined if names == list(combined.columns) else combined[names]
