"""The open data file and the user's choices about its columns."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd
from matplotlib.axes import Axes
from python_calamine import CalamineError, CalamineWorkbook

from widemargin import workbench
from widemargin.core.writing import AnyPath
from widemargin.io.dataset import Dataset
from widemargin.plot.table_view import to_dense
from widemargin.workbench import Column, Description
from widemargin.workbench.datasets.loading import clear_matrix_columns

READ_OPTIONS = ("sheet", "separator", "encoding")
_TYPE_OPTIONS = ("use", "categorical", "text")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class UserFile(NamedTuple):
    """A file and the `argument` that names it in a command, which for an upload is its name."""

    path: Path
    argument: str

    @classmethod
    def from_path(cls, path: AnyPath) -> Self:
        path = Path(path).expanduser()
        return cls(path, str(path))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Parse a path field, or return None if it is empty. Windows quotes a copied path."""
        if not (text := text.strip().strip("\"'")):
            return None
        try:
            return cls.from_path(text)
        except RuntimeError:  # An unknown ~user, such as a partly typed one.
            return cls(Path(text), text)

    def read_sheet_names(self) -> list[str]:
        """Return the sheet names, or an empty list if this is not a readable workbook."""
        if self.path.suffix.lower() in _WORKBOOK_SUFFIXES:
            with suppress(CalamineError, OSError), CalamineWorkbook.from_path(self.path) as book:
                return book.sheet_names
        return []


@dataclass
class FileSource:
    """A file and its `READ_OPTIONS`. An empty option is inferred."""

    file: UserFile | None = None
    sheet_names: Sequence[str] = ()
    sheet: str = ""
    separator: str = ""
    encoding: str = ""

    @property
    def read_options(self) -> dict[str, str]:
        return {name: value for name in READ_OPTIONS if (value := getattr(self, name))}


@dataclass(frozen=True)
class Table:
    """A file as the workbench reads it with the user's choices.

    `choices` holds the single-valued workbench options, such as `sheet` and `target`.
    `types` maps a column to the option that overrides its type: "use", "categorical" or "text".
    `selection` maps each column that the user checked or unchecked to whether it is an input.
    """

    file: UserFile
    description: Description
    choices: Mapping[str, Any]
    types: Mapping[str, str]
    selection: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def read(cls, file: UserFile, types: Mapping[str, str] = {}, **choices: Any) -> Self:
        description = workbench.describe(file.path, **choices, **_group_by_type(types))
        return cls(file, description, choices, types)

    def revise(self, types: Mapping[str, str] = {}, **choices: Any) -> Table:
        """Read the file again with updated options, because they affect how cells are parsed."""
        choices = {**self.choices, **choices}
        types = {**self.types, **types}
        types.pop(choices.get("target") or "", None)
        return replace(self.read(self.file, types, **choices), selection=self.selection)

    @property
    def data(self) -> Dataset:
        return self.description.data

    @property
    def has_classes(self) -> bool:
        return bool(self.description.classes)

    @property
    def inputs(self) -> list[Column]:
        return [column for column in self.description.columns if self.is_input(column)]

    @property
    def options(self) -> dict[str, Any]:
        """The workbench options that reproduce the user's choices."""
        inputs, columns = self.inputs, self.description.columns
        options = _group_by_type({c.name: self.types.get(c.name, "") for c in inputs})
        options["use"] += [c.name for c in inputs if c.role != "input"]
        drop = [c.name for c in columns if c.role == "input" and not self.is_input(c)]
        # Dropping a column could change which one is inferred to be the target.
        target = self.choices.get("target") or (self.description.target if drop else None)
        return {**self.choices, "target": target, "drop": drop, **options}

    def can_select(self, column: Column) -> bool:
        # A wide matrix is listed as one synthetic column, whose `distinct` is None.
        return column.role not in ("target", "constant") and column.distinct is not None

    def is_input(self, column: Column) -> bool:
        default = column.role == "input"
        return self.selection.get(column.name, default) if self.can_select(column) else default

    def restrict_inputs(self, names: Collection[str]) -> Table:
        """Return a copy whose only inputs are `names`."""
        excluded = {column.name: False for column in self.inputs if column.name not in names}
        return replace(self, selection=self.selection | excluded)

    def require_inputs(self) -> None:
        if not self.inputs:
            raise ValueError("No column is an input. Select at least one on the Data tab.")

    def iter_axis_names(self, *, include_matrix: bool = True) -> Iterator[str]:
        """Yield the inputs that can be a plot's axis."""
        yield from (c.name for c in self.inputs if c.name in self.data.table and c.type != "text")
        if include_matrix:
            excluded = {self.description.target, *self.options["drop"]}
            yield from (name for name in self.data.matrix_columns if name not in excluded)

    def has_axis(self, name: str) -> bool:
        """Return whether `iter_axis_names` yields `name`, without scanning a wide matrix."""
        if name in self.data.table:
            return name in self.iter_axis_names(include_matrix=False)
        excluded = self.description.target, *self.options["drop"]
        return name in self.data.matrix_columns and name not in excluded

    def get_preview(self, row_count: int, column_count: int) -> pd.DataFrame:
        data = self.data
        if data.matrix is None:
            return data.table.iloc[:row_count, :column_count]
        block = to_dense(data.matrix[:row_count, :column_count])
        frame = pd.DataFrame(block, columns=data.matrix_columns[:column_count])
        return pd.concat([data.table.iloc[:row_count].reset_index(drop=True), frame], axis=1)

    def draw(self, plot: Callable[..., object], columns: list[str] | None, ax: Axes) -> None:
        """Plot `columns`, or else the inputs, by class and with the types that a model uses."""
        if not columns:
            self.require_inputs()
        target = self.description.target
        names = {target, *(columns or self.iter_axis_names(include_matrix=False))}
        data = clear_matrix_columns(self.data, [] if columns else self.options["drop"])
        table = data.table.loc[:, data.table.columns.isin(names)]
        categorical = [c.name for c in self.description.columns if c.type == "category"]
        table = table.astype(dict.fromkeys(table.columns.intersection(categorical), "category"))
        color_column = None if columns == [target] else target
        plot(replace(data, table=table), color_column, columns=columns, ax=ax)


def _group_by_type(types: Mapping[str, str]) -> dict[str, list[str]]:
    return {option: [name for name in types if types[name] == option] for option in _TYPE_OPTIONS}
