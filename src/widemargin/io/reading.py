"""Detect a file's format from its content, and read it whole or in chunks."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import pandas as pd

from widemargin.core.writing import AnyPath
from widemargin.io.assembly import DatasetBuilder
from widemargin.io.chunks import Chunk, concatenate_chunks
from widemargin.io.dataset import (
    NO_ROWS_MESSAGE,
    Dataset,
    EmptyFileError,
    FileError,
    Layout,
    TruncationError,
    UnclosedQuoteError,
)
from widemargin.io.empty_rows import restore_empty_rows
from widemargin.io.formats.arff import read_arff
from widemargin.io.formats.arff_header import is_arff
from widemargin.io.formats.dataframe import frame_to_chunk
from widemargin.io.formats.delimited import read_delimited, split_packed_column
from widemargin.io.formats.excel import is_excel, read_excel
from widemargin.io.formats.idx import is_idx, read_idx
from widemargin.io.formats.libsvm import is_libsvm, read_libsvm
from widemargin.io.formats.parquet import is_parquet, read_parquet
from widemargin.io.options import ColumnOptions, parse_separator, validate_encoding
from widemargin.io.source import Source

_MARKUP_START = re.compile(rb'\s*(?:\[?\s*\{\s*"|\{\\rtf|<(?:\?xml|!doctype|html))', re.IGNORECASE)
_UNSUPPORTED_FORMATS = {
    rb"\x93NUMPY": "a NumPy array (.npy)",
    rb"\x80[\x02-\x05][\x95c(\]}]": "a Python pickle",
    rb"\x89HDF\r\n": "an HDF5 file",
    rb"ARROW1\0\0": "an Arrow (Feather) file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"%PDF-\d": "a PDF document",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
    rb"\x08[\x01-\x1f]\x12[\x01-\x7f]": "an ONNX model",
}


@contextmanager
def _report_truncation(source: Source) -> Iterator[None]:
    """Name truncation as a cause of any error on a last line that has no line ending."""
    try:
        yield
    except TruncationError:
        raise
    except FileError as error:
        if error.line is None or error.line != source.unterminated_line:
            raise
        if isinstance(error, UnclosedQuoteError):
            problem = "a quote opens here and the file ends before it closes; it may be cut off"
        else:
            problem = f"{error.problem}. The file ends without a line ending, so it may be cut off"
        raise FileError(error.path, problem, error.line, error.column) from None


def _dispatch_reader(
    source: Source,
    labels: AnyPath | None,
    like: Layout | None,
    sheet: str | None,
    separator: str | None,
) -> Iterator[Chunk]:
    path, head = source.path, source.head
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, head):
            raise FileError(path, f"it is {description}; save the data as CSV or Parquet")
    if labels is not None and not is_idx(head):
        raise FileError(path, "only an IDX file takes a labels file")
    if sheet is not None and not is_excel(head):
        raise FileError(path, "only an Excel file has sheets")
    if is_idx(head):
        return read_idx(source, None if labels is None else Path(labels).expanduser())
    if is_excel(head):
        return split_packed_column(source, read_excel(source, like, sheet), like)
    if is_parquet(head):
        return read_parquet(source)
    blocks = source.iter_blocks()
    if (first := next(blocks, None)) is None:
        raise EmptyFileError(path, "the file is empty")
    blocks = chain([first], blocks)
    if is_arff(first.text) or re.search(r"(?i)\.arff(\.(gz|bz2|xz|zst))?$", path.name):
        return read_arff(source, blocks, like)
    if _MARKUP_START.match(first.text):
        raise FileError(
            path, "it holds JSON, XML, rich text or a web page, not a table; save it as CSV"
        )
    if is_libsvm(first.text):
        return read_libsvm(source, blocks)
    chunks = read_delimited(source, blocks, like, separator)
    return chunks if separator else split_packed_column(source, chunks, like)


def read(
    path: AnyPath,
    *,
    labels: AnyPath | None = None,
    like: Layout | None = None,
    verbatim: Sequence[str] = (),
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    text_columns: Sequence[str] = (),
    lenient_columns: Sequence[str] = (),
    strict_columns: Sequence[str] | None = None,
    keep_empty_rows: bool = False,
    optional_column: str | None = None,
) -> Dataset:
    """Read an ARFF, CSV, TSV, Excel, Parquet, LIBSVM or IDX file, compressed or not.

    Parameters
    ----------
    labels : an IDX file's labels file, if it is not in the images' directory.
    like : the `layout` of the training data. Columns are then matched by name and take its
        types. Absent ones stay absent, and extra ones are kept as text.
    verbatim : columns whose text, as written, is returned in `Dataset.verbatim`.
    sheet : the sheet of an Excel file. The default is the largest.
    separator : a text table's separator: one character, or tab, space, comma, semicolon or pipe.
    encoding : a text file's encoding. By default it and `separator` are detected.
    text_columns : columns to read as text, whatever their values.
    lenient_columns : columns that become text, instead of raising, if a value cannot be parsed.
    strict_columns : if given, every other column is lenient.
    keep_empty_rows : whether a row whose cells are all empty is kept, as missing values.
    optional_column : the column of `like` that a headerless file may lack. The default is the last.

    Columns are given by name or by number, counted from 1.

    Raises
    ------
    FileError : a ValueError with the line and column of the invalid value.
    """
    validate_encoding(encoding)
    separator = parse_separator(separator)
    options = ColumnOptions(
        verbatim, text_columns, lenient_columns, strict_columns, optional_column
    )
    source = Source(Path(path).expanduser(), encoding=encoding)
    with _report_truncation(source):
        chunks = _dispatch_reader(source, labels, like, sheet, separator)
        chunk = concatenate_chunks(
            source.path, restore_empty_rows(chunks) if keep_empty_rows else chunks
        )
        if not chunk.n_rows:
            raise EmptyFileError(source.path, NO_ROWS_MESSAGE)
        return DatasetBuilder(source.path, like, options, source.notes).build_dataset(chunk)


def read_chunks(
    path: AnyPath,
    *,
    like: Layout,
    labels: AnyPath | None = None,
    verbatim: Sequence[str] = (),
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    text_columns: Sequence[str] = (),
    lenient_columns: Sequence[str] = (),
    strict_columns: Sequence[str] | None = None,
    keep_empty_rows: bool = False,
    optional_column: str | None = None,
) -> Iterator[Dataset]:
    """Yield the rows that `read` returns, in Datasets of a few megabytes each.

    An error is raised only when its chunk is reached, so exhaust the iterator before using a
    result.
    """
    validate_encoding(encoding)
    separator = parse_separator(separator)
    options = ColumnOptions(
        verbatim, text_columns, lenient_columns, strict_columns, optional_column
    )
    source = Source(Path(path).expanduser(), is_streamed=True, encoding=encoding)
    builder = DatasetBuilder(source.path, like, options, source.notes)
    is_empty = True
    with _report_truncation(source):
        chunks = _dispatch_reader(source, labels, like, sheet, separator)
        for chunk in restore_empty_rows(chunks) if keep_empty_rows else chunks:
            if chunk.n_rows:
                is_empty = False
                yield builder.build_dataset(chunk)
    if is_empty:
        raise EmptyFileError(source.path, NO_ROWS_MESSAGE)


def from_frame(
    frame: pd.DataFrame,
    *,
    like: Layout | None = None,
    verbatim: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    lenient_columns: Sequence[str] = (),
    strict_columns: Sequence[str] | None = None,
) -> Dataset:
    """Convert `frame` to a Dataset, ignoring its index. The options are those of `read`."""
    path = Path("DataFrame")
    if frame.empty:
        raise EmptyFileError(path, NO_ROWS_MESSAGE)
    notes: list[str] = []
    options = ColumnOptions(verbatim, text_columns, lenient_columns, strict_columns)
    chunk = frame_to_chunk(path, frame, notes)
    # As in a sparse file, every numeric column goes into the matrix.
    if chunk.matrix is not None and not like:
        like = DatasetBuilder(path, None, options, []).build_dataset(chunk).layout
    return DatasetBuilder(path, like, options, notes).build_dataset(chunk)
