"""Build Datasets from chunks: name the columns, match them to a layout, and parse them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa

from widemargin.core.arrays import to_dense
from widemargin.io import matrices
from widemargin.io.chunks import Chunk, to_arrow_column
from widemargin.io.dataset import (
    Dataset,
    FileError,
    Layout,
    NumberedNames,
    format_names,
    resolve_column,
)
from widemargin.io.inference.column_types import ColumnParser, get_column_type
from widemargin.io.inference.header import make_names_unique, match_names
from widemargin.io.options import ColumnOptions
from widemargin.io.strings import is_blank, to_pandas_strings, to_strings

_MAX_BLOCKS = 90  # Above this, pandas warns of fragmentation unless the columns are consolidated.


def _create_frame(columns: dict[str, Any], n_rows: int) -> pd.DataFrame:
    floats = [name for name, values in columns.items() if values.dtype == np.float64]
    if len(floats) > _MAX_BLOCKS:  # One block is much faster than separate columns.
        block = pd.DataFrame(np.array([columns[k] for k in floats]).T, columns=floats, copy=False)
        others = {name: values for name, values in columns.items() if values.dtype != np.float64}
        frame = pd.concat([block, _create_frame(others, n_rows)], axis=1) if others else block
        return frame if [*floats, *others] == list(columns) else frame[list(columns)]
    # Arrow's memory is read-only, and a user may want to edit the frame.
    writable = {
        name: np.require(values, requirements="W") if isinstance(values, np.ndarray) else values
        for name, values in columns.items()
    }
    return pd.DataFrame(writable, index=pd.RangeIndex(n_rows), copy=len(writable) > _MAX_BLOCKS)


class DatasetBuilder:
    """Builds a Dataset from each chunk of one file."""

    def __init__(
        self, path: Path, like: Layout | None, options: ColumnOptions, notes: list[str]
    ) -> None:
        self._path, self._like, self._notes = path, like, notes
        self._options = options
        verbatim = options.verbatim
        self._verbatim = [verbatim] if isinstance(verbatim, str) else list(verbatim)
        self._parser = ColumnParser(path, like, notes)
        self._expected_types = dict(zip(like.names, like.types, strict=True)) if like else {}

    def build_dataset(self, chunk: Chunk) -> Dataset:
        like, names = self._like, chunk.names
        is_numbered = chunk.matrix is not None and not chunk.layout.names
        if is_numbered:
            chunk = matrices.align_numbered_columns(chunk, like, self._parser)
        elif chunk.layout.names:
            chunk, names = self._match_declared_names(chunk)
        else:
            chunk, names = self._match_header_names(chunk)
        verbatim = self._get_verbatim_columns(chunk, names) if self._verbatim else None
        if like and not is_numbered:
            chunk = matrices.align_named_columns(chunk, like, self._parser)
        columns = self._parser.parse_columns(
            chunk,
            self._expected_types if like else None,
            self._options.resolve_text_columns(names),
            self._options.resolve_lenient_columns(names),
        )
        layout = like or self._create_layout(chunk, names, columns)
        if isinstance(chunk.matrix_columns, NumberedNames):
            names = replace(chunk.matrix_columns, tail=tuple(columns))
        elif like and chunk.layout.kind == "sparse":  # Extra sparse columns are not kept.
            kept = {*columns, *chunk.matrix_columns}
            names = [name for name in names if name in kept]
        if self._parser.conventions.decimal == ",":
            self._notes.append(f"{self._path.name} is read with decimal commas.")
        return Dataset(
            self._path,
            layout.kind,
            _create_frame(columns, chunk.n_rows),
            names if isinstance(names, NumberedNames) else tuple(names),
            layout,
            matrix=chunk.matrix,
            matrix_columns=chunk.matrix_columns,
            image_shape=layout.image_shape or None,
            weights=chunk.weights,
            lines=chunk.lines,
            notes=tuple(dict.fromkeys(self._notes)),
            verbatim=verbatim,
            assumed_conventions=self._parser.conventions.get_assumed_fields(),
            columns_with_units=frozenset(self._parser.units),
            boolean_columns=frozenset(
                name
                for name, column in zip(chunk.names, chunk.columns, strict=True)
                if pa.types.is_boolean(column.type)
            ),
        )

    def _create_layout(self, chunk: Chunk, names: Sequence[str], columns: dict[str, Any]) -> Layout:
        types = (get_column_type(columns[name]) if name in columns else "number" for name in names)
        return replace(
            chunk.layout,
            names=tuple(names),
            types=tuple(types),
            decimal=self._parser.conventions.decimal,
            date_order=self._parser.conventions.date_order,
            keeps_na=tuple(self._parser.keeps_na),
            units=tuple(self._parser.units.items()),
        )

    def _match_declared_names(self, chunk: Chunk) -> tuple[Chunk, Sequence[str]]:
        """Return the chunk with its names matched to `like`, and all names in file order."""
        original_names = chunk.layout.names
        if not self._like or original_names == self._like.names:
            return chunk, original_names
        names = match_names(original_names, self._like.names)
        renamed = dict(zip(original_names, names, strict=True))
        table_names = [renamed[name] for name in chunk.names]
        matrix_names = tuple(renamed[name] for name in chunk.matrix_columns)
        return replace(chunk, names=table_names, matrix_columns=matrix_names), names

    def _match_header_names(self, chunk: Chunk) -> tuple[Chunk, Sequence[str]]:
        """Like `_match_declared_names`, for a header with blank, duplicate or absent names."""
        like, original_names = self._like, chunk.names
        if chunk.string_origin == "untyped":
            original_names = [normalize("NFC", name).replace("\n", " ") for name in original_names]
        names = make_names_unique(original_names)
        is_used = [
            bool(name) or not is_blank(column)
            for name, column in zip(original_names, chunk.columns, strict=True)
        ]
        if like and chunk.layout.has_header:
            names = match_names(names, like.names)
        elif like:
            names = self._match_by_position(like, names, is_used)
        self._check_formulas(chunk, names)
        kept = [k for k, name in enumerate(names) if is_used[k] or name in self._expected_types]
        names = [names[k] for k in kept]
        return replace(chunk, names=names, columns=[chunk.columns[k] for k in kept]), names

    def _check_formulas(self, chunk: Chunk, names: list[str]) -> None:
        """Raise FileError if a column that is needed has formulas without stored results."""
        if not chunk.uncomputed_formulas:
            return
        lenient_names = self._options.resolve_lenient_columns(names)
        problem = (
            "it has formulas with no stored results; open the workbook in a spreadsheet program, "
            "recalculate and save it"
        )
        for index, line in chunk.uncomputed_formulas.items():
            name = names[index]
            if name not in lenient_names and (not self._like or name in self._expected_types):
                raise FileError(self._path, problem, line, name)

    def _match_by_position(self, like: Layout, names: list[str], is_used: list[bool]) -> list[str]:
        """Name a headerless file's columns as in `like`. Only `optional_column` may be absent."""
        n_expected = len(like.names)
        optional = self._options.optional_column
        if optional in like.names and len(names) == n_expected - 1:
            names = [name for name in like.names if name != optional]
        elif like.has_header:
            names = [*like.names[: len(names)], *names[n_expected:]]
        has_extra = any(
            used and name not in self._expected_types
            for name, used in zip(names, is_used, strict=True)
        )
        if like.width or has_extra or len(names) < n_expected - 1:
            found = f"{len(names)} columns where training had {like.width + n_expected:,}"
            raise FileError(self._path, f"it has no header, and {found}; add a row of names")
        return names

    def _get_verbatim_columns(self, chunk: Chunk, names: Sequence[str]) -> pd.DataFrame:
        if isinstance(chunk.matrix_columns, NumberedNames):
            names = replace(chunk.matrix_columns, tail=tuple(chunk.names))
        table = dict(zip(chunk.names, chunk.columns, strict=True))
        kept = {}
        matches = match_names(self._verbatim, chunk.names)
        for requested, name in zip(self._verbatim, matches, strict=True):
            if name not in names:
                requested = name = resolve_column(names, requested) or requested
            if name in table:
                column = table[name]
            elif name in chunk.matrix_columns:
                values = chunk.matrix[:, [chunk.matrix_columns.index(name)]]
                column = to_arrow_column(to_dense(values)[:, 0])
            else:
                problem = f"it has no column {requested!r}; it has {format_names(chunk.names)}"
                raise FileError(self._path, problem)
            kept[requested] = to_pandas_strings(to_strings(column).fill_null(""))
        return _create_frame(kept, chunk.n_rows)
