"""Build tables with a result for each input row, and write them as CSV."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array, split_rows
from widemargin.core.suffixes import check_output_suffix
from widemargin.core.writing import AnyPath, write_atomically
from widemargin.io.chunks import to_arrow_column
from widemargin.io.dataset import Dataset
from widemargin.workbench.datasets.files import protect_inputs
from widemargin.workbench.datasets.loading import get_row_numbers, resolve_column_name
from widemargin.workbench.settings import to_column_names

type Output = AnyPath | TextIO

_TSV_SUFFIXES = ".tsv", ".tab"
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A sign on its own, or followed only by a number, is not a formula.
_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![+-]*$|[\d.,]*\d\.?(?:[eE][+-]?\d+)?%?\s*$))")
_PLAIN_TEXT = r'^[\pL\pN][^",\pC]*$'  # Text that needs no quoting or escaping.


def escape_cell(cell: str) -> str:
    """Escape spreadsheet formulas and terminal control characters in `cell`."""
    text = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], cell.replace("\r\n", "\n"))
    return f"'{text}" if _FORMULA.match(text) else text


def build_result_table(
    data: Dataset, keep: Sequence[str], results: dict[str, Any], rows: Array | None = None
) -> pd.DataFrame:
    """Return the columns in `keep`, as written in the file, followed by `results`.

    If `results` cover only `rows`, the first column has their 1-based numbers.
    """
    columns = {} if rows is None else {"row": get_row_numbers(data, rows)}
    for name in dict.fromkeys(resolve_column_name(data, name) for name in to_column_names(keep)):
        source = next(table for table in _iter_source_tables(data) if name in table)
        cells = source[name].array[slice(None) if rows is None else rows]
        if pd.api.types.is_float_dtype(cells):  # A missing value must not turn 33 into 33.0.
            cells = pd.Series(cells).convert_dtypes().array
        columns[f"{name} (input)" if name in results | columns else name] = cells
    return pd.DataFrame(columns | results)


def _iter_source_tables(data: Dataset) -> Iterator[pd.DataFrame]:
    if data.verbatim is not None:  # Its names are in the letter case that was requested.
        yield data.verbatim.rename(columns=lambda name: resolve_column_name(data, name))
    yield data.table
    yield data.frame  # Densifies the matrix, so it is evaluated last.


def _format_field(text: str) -> str:
    text = escape_cell(text)
    return '"' + text.replace('"', '""') + '"' if set(text) & set('",\t\n') else text


def _format_column(column: pd.Series) -> pa.Array:
    """Format `column` as CSV fields.

    `DataFrame.to_csv` is several times slower, and `pyarrow.csv` quotes every string.
    """
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiu":
        return pa.array(column.to_numpy(), from_pandas=True).cast(pa.string())
    codes, values = pd.factorize(column)
    texts = to_arrow_column(values.astype("str")).combine_chunks().cast(pa.string())
    needs_escaping = pc.invert(pc.match_substring_regex(texts, _PLAIN_TEXT))
    escaped = pa.array(map(_format_field, texts.filter(needs_escaping).to_pylist()), pa.string())
    texts = pc.replace_with_mask(texts, needs_escaping, escaped)
    return texts.take(pa.array(codes, mask=codes < 0))


def _format_rows(table: pd.DataFrame, separator: str) -> str:
    missing_field = '""' if table.shape[1] == 1 else ""  # Otherwise the row would be a blank line.
    columns = (_format_column(column).fill_null(missing_field) for _, column in table.items())
    return "\n".join(pc.binary_join_element_wise(*columns, separator).to_pylist()) + "\n"


@contextmanager
def _open_output(output: Output, inputs: Iterable[AnyPath]) -> Iterator[TextIO]:
    if not isinstance(output, str | os.PathLike):
        yield output
        return
    protect_inputs(output, inputs)
    check_output_suffix(output, "csv")
    with (
        write_atomically(output) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as stream,
    ):
        yield stream


def write_csv(
    tables: pd.DataFrame | Iterable[pd.DataFrame], output: Output, inputs: Iterable[AnyPath] = ()
) -> int:
    """Write a table, or an iterable of chunks, as CSV, and return the number of rows.

    A path is written atomically, and never over one of `inputs`. A cell that would run as a formula
    gets a leading apostrophe, and control characters are escaped. A path that ends in .tsv or .tab
    is tab-separated, and one with another format's suffix is a ValueError.
    """
    is_tsv = isinstance(output, str | os.PathLike) and Path(output).suffix.lower() in _TSV_SUFFIXES
    separator = "\t" if is_tsv else ","
    row_count = 0
    is_first = True
    with _open_output(output, inputs) as stream:
        for table in [tables] if isinstance(tables, pd.DataFrame) else tables:
            if is_first:
                header = separator.join(_format_field(str(name)) for name in table.columns)
                stream.write(header + "\n")
            for rows in split_rows(*table.shape):
                stream.write(_format_rows(table.iloc[rows], separator))
            row_count += len(table)
            is_first = False
    return row_count
