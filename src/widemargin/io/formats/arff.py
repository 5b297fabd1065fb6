"""The reader of Weka's ARFF format, with dense rows, sparse rows and instance weights."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.core.arrays import Array, CsrMatrix, compute_offsets, concatenate_ranges
from widemargin.io import limits
from widemargin.io.chunks import Chunk, map_threaded, to_arrow_column
from widemargin.io.dataset import FileError, Layout, TruncationError, format_names
from widemargin.io.formats import java_dates
from widemargin.io.formats.arff_header import Attribute, read_header
from widemargin.io.formats.arff_tokenizer import TokenizedBlock
from widemargin.io.inference import dates
from widemargin.io.source import Block, Source

_JAVA_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?[fd]?|nan|infinity)$"
_SPARSE_ROW = re.compile(rb"(?:[\s,]++|%.*+)*+(\{)?")
# Creates the error for a problem with the value at an index.
type ErrorFactory = Callable[[str, int], FileError]


def _find_first(is_invalid: Any) -> int:
    return int(np.argmax(is_invalid))


def _parse_numbers(text: pa.Array, create_error: ErrorFactory) -> Array:
    try:
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        text = pc.ascii_trim_whitespace(text)
    is_invalid = pc.invert(pc.match_substring_regex(text, _JAVA_NUMBER)).fill_null(False)
    if is_invalid.true_count:
        index = _find_first(is_invalid)
        problem = f"{text[index].as_py()[:40]!r} is not a number; write ? if it is missing"
        raise create_error(problem, index)
    return _parse_numbers(pc.ascii_rtrim(text, "fFdD"), create_error)


class _RowIndex:
    """The range of tokens, and the weight, of each row of a block."""

    def __init__(self, path: Path, block: Block, width: int) -> None:
        self.path = path
        self.tokens = tokens = TokenizedBlock(path, block)
        end = tokens.line_ends.copy()
        first = np.append(0, end)[:-1]
        is_sparse, has_weight = np.zeros((2, len(end)), bool)
        is_row = end > first
        if len(tokens.braces):
            self._read_braces(block, first, end, is_sparse, has_weight)
        rows = np.flatnonzero(is_row | is_sparse)
        self.lines, self.first, self.is_sparse = block.line + rows, first[rows], is_sparse[rows]
        self.sizes = (end - first - has_weight)[rows]
        self.weights = self._parse_weights(has_weight[rows]) if has_weight.any() else None
        if (is_invalid := ~self.is_sparse & (self.sizes != width)).any():
            index = _find_first(is_invalid)
            problem = f"the row has {self.sizes[index]} values but the header declares {width}"
            if self.sizes[index] < width:
                raise TruncationError(path, f"{problem}; it may be cut off", self.lines[index])
            remedy = "quote values that hold a space or comma"
            raise FileError(path, f"{problem}; {remedy}", self.lines[index])

    def _read_braces(
        self, block: Block, first: Array, end: Array, is_sparse: Array, has_weight: Array
    ) -> None:
        """Mark the sparse rows (braces that start a line) and weights (braces that end one)."""
        tokens = self.tokens
        lines = tokens.brace_lines
        is_invalid = tokens.brace_opens != (np.arange(len(lines)) % 2 == 0)
        is_invalid |= np.bincount(lines)[lines] % 2 == 1
        if not is_invalid.any():
            lines, opens, closes = lines[::2], tokens.braces[::2], tokens.braces[1::2]
            is_row = (opens == first[lines]) & (np.diff(lines, prepend=-1) > 0)
            is_sparse[lines[is_row]] = has_weight[lines[~is_row]] = True
            is_invalid = np.where(
                is_row,
                (closes + has_weight[lines] != end[lines]) | ((closes - opens) % 2 == 1),
                (closes != end[lines]) | (closes - opens != 1),
            )
        if is_invalid.any():
            problem = "expected a row as {index value, ...} or a weight as {2}; it may be cut off"
            raise TruncationError(self.path, problem, block.line + lines[_find_first(is_invalid)])

    def _parse_weights(self, has_weight: Array) -> Array:
        def create_error(problem: str, index: int) -> FileError:
            problem = "the row's weight must be a number, zero or more"
            return FileError(self.path, problem, self.lines[has_weight][index])

        text = self.tokens.get_values((self.first + self.sizes)[has_weight])
        values = _parse_numbers(text, create_error)
        if (is_invalid := ~np.isfinite(values) | (values < 0)).any():
            raise create_error("", _find_first(is_invalid))
        weights = np.ones(len(self.lines))
        weights[has_weight] = values
        return weights

    def get_entries(self, width: int) -> tuple[Array, Array, Array]:
        """Return the row, column and token index of each explicit value, in row-major order."""
        counts = np.where(self.is_sparse, self.sizes // 2, self.sizes)
        rows = np.arange(len(counts)).repeat(counts)
        columns = concatenate_ranges(np.zeros_like(counts), counts)
        is_sparse = self.is_sparse[rows]
        token_indices = self.first[rows] + np.where(is_sparse, 2 * columns + 1, columns)

        def create_error(problem: str, index: int) -> FileError:
            problem = f"the indices of a sparse row must rise, and lie from 0 to {width - 1:,}"
            return FileError(self.path, problem, self.lines[rows[is_sparse][index]])

        indices = _parse_numbers(self.tokens.get_values(token_indices[is_sparse] - 1), create_error)
        is_valid = (indices >= 0) & (indices < width) & (indices == np.floor(indices))
        is_valid[1:] &= (indices[1:] > indices[:-1]) | (columns[is_sparse][1:] == 0)
        if not is_valid.all():
            raise create_error("", _find_first(~is_valid))
        columns[is_sparse] = indices
        return rows, columns, token_indices


class _BlockParser:
    def __init__(
        self, path: Path, attributes: dict[str, Attribute], is_sparse: bool, century_start: datetime
    ) -> None:
        self._century_start = century_start
        self._path, self._attributes, self._is_sparse = path, list(attributes.values()), is_sparse
        names, types = tuple(attributes), tuple(attribute.type for attribute in self._attributes)
        self._layout = Layout("sparse" if is_sparse else "table", names, types)
        self._is_number = np.array([type_name == "number" for type_name in types])
        self._numeric = np.flatnonzero(self._is_number)
        self._nonnumeric: list[int] = np.flatnonzero(~self._is_number).tolist()
        self._matrix_indices = np.cumsum(self._is_number, dtype=np.int32) - 1
        self._labels = {
            index: pa.array(self._attributes[index].labels, pa.string())
            for index in self._nonnumeric
        }
        table_indices = self._nonnumeric if is_sparse else range(len(names))
        limits.check_count(
            path, len(table_indices), limits.MAX_DENSE_COLUMNS, "columns that are not sparse"
        )
        self._names = [names[index] for index in table_indices]
        self._matrix_columns = tuple(compress(names, self._is_number)) if is_sparse else ()

    def _make_error_factory(self, locate: Callable[[int], tuple[int, int]]) -> ErrorFactory:
        def create_error(problem: str, index: int) -> FileError:
            line, column = locate(index)
            return FileError(self._path, problem, line, self._layout.names[column])

        return create_error

    def _parse_column(
        self, index: int, text: pa.Array, lines: Array, rows: Array | None, n_rows: int
    ) -> pa.Array:
        """Parse a nonnumeric attribute. For sparse data, `rows` gives the row of each value."""
        attribute = self._attributes[index]
        create_error = self._make_error_factory(lambda row: (lines[row], index))
        default: int | str | None
        if attribute.type == "category":
            values = pc.index_in(text, self._labels[index])
            default = 0 if attribute.labels else None
            problem = f"is not among the labels declared: {format_names(attribute.labels)}"
        elif attribute.type == "date":
            encoded = text.dictionary_encode()
            timestamps = java_dates.parse_dates(
                encoded.dictionary, attribute.date_pattern, self._century_start
            )
            values = pa.array(timestamps, from_pandas=True).take(encoded.indices)
            default = 0
            problem = f"is not a date like {attribute.date_pattern}"
        else:
            values, default, problem = text, "", ""
        if values.null_count > text.null_count:
            row = _find_first(pc.and_(values.is_null(), text.is_valid()))
            raise create_error(f"{text[row].as_py()[:40]!r} {problem}", row)
        if rows is not None:  # An omitted sparse value is zero, which is the first label.
            take_indices = np.full(n_rows, len(rows))
            take_indices[rows] = np.arange(len(rows))
            values = pa.concat_arrays([values, pa.array([default], values.type)]).take(take_indices)
        if attribute.type == "category":
            codes = values.cast(pa.int8()) if len(attribute.labels) < 2**7 else values
            return pa.DictionaryArray.from_arrays(codes, self._labels[index], safe=False)
        return values

    def _parse_dense(self, rows: _RowIndex) -> dict[int, Any]:
        tokens, lines, n_rows = rows.tokens, rows.lines, len(rows.lines)
        width = len(self._numeric)
        create_error = self._make_error_factory(
            lambda index: (lines[index // width], self._numeric[index % width])
        )
        text = tokens.get_values((rows.first[:, None] + self._numeric).ravel())
        numbers = _parse_numbers(text, create_error)
        by_column = numbers.reshape(n_rows, width).T.copy()
        columns = dict(zip(self._numeric.tolist(), by_column, strict=True))
        for index in self._nonnumeric:
            text = tokens.get_values(rows.first + index)
            columns[index] = self._parse_column(index, text, lines, None, n_rows)
        return columns

    def _parse_sparse(self, rows: _RowIndex) -> tuple[dict[int, Any], CsrMatrix]:
        from scipy import sparse

        n_rows, width = len(rows.lines), len(self._attributes)
        limits.check_count(self._path, n_rows * len(self._names), limits.MAX_CELLS, "cells or more")
        row, column, token_indices = rows.get_entries(width)
        is_number = self._is_number[column]
        create_error = self._make_error_factory(
            lambda index: (rows.lines[row[is_number][index]], column[is_number][index])
        )
        values = _parse_numbers(rows.tokens.get_values(token_indices[is_number]), create_error)
        indices = self._matrix_indices[column[is_number]]
        offsets = compute_offsets(np.bincount(row[is_number], minlength=n_rows)).astype(np.int32)
        matrix = sparse.csr_array((values.copy(), indices, offsets), (n_rows, len(self._numeric)))
        matrix.eliminate_zeros()
        order = np.flatnonzero(~is_number)
        order = order[column[order].argsort(kind="stable")]
        text, row = rows.tokens.get_values(token_indices[order]), row[order]
        bounds = column[order].searchsorted(np.add.outer([0, 1], self._nonnumeric)).T
        columns = {}
        for index, (start, stop) in zip(self._nonnumeric, bounds, strict=True):
            lines = rows.lines[row[start:stop]]
            columns[index] = self._parse_column(
                index, text[start:stop], lines, row[start:stop], n_rows
            )
        return columns, matrix

    def parse_block(self, block: Block) -> Chunk:
        rows = _RowIndex(self._path, block, len(self._attributes))
        if self._is_sparse or rows.is_sparse.any():
            columns, matrix = self._parse_sparse(rows)
            if not self._is_sparse:
                columns |= dict(
                    zip(self._numeric.tolist(), matrix.T.toarray(order="C"), strict=True)
                )
        else:
            columns = self._parse_dense(rows)
        return Chunk(
            self._names,
            [to_arrow_column(columns[index]) for index in sorted(columns)],
            len(rows.lines),
            self._layout,
            "declared",
            matrix=matrix if self._is_sparse else None,
            matrix_columns=self._matrix_columns,
            weights=rows.weights,
            lines=rows.lines,
        )


def read_arff(source: Source, blocks: Iterator[Block], like: Layout | None) -> Iterator[Chunk]:
    """Yield the chunks of an ARFF file. Numbers form a sparse matrix if the first row is sparse."""
    attributes, first = read_header(source.path, blocks)
    while (row := _SPARSE_ROW.match(first.text)) and row.end() == len(first.text):
        if (next_block := next(blocks, None)) is None:
            break
        first = next_block
    parser = _BlockParser(
        source.path, attributes, bool(row and row[1]), dates.get_century_start(like)
    )
    return map_threaded(parser.parse_block, chain([first], blocks))
