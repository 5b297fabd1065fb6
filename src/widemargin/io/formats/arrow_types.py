"""Reduce the Arrow types of Parquet files and DataFrames to those that the parser supports."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from widemargin.io.chunks import to_arrow_column
from widemargin.io.dataset import FileError
from widemargin.io.strings import is_string, to_strings

_PANDAS_TYPES = ("pandas.period", "pandas.interval")

NO_USABLE_COLUMNS = "it holds only lists, records or binary data; give each value its own column"


def find_unsupported_content(data_type: pa.DataType, arrays: Iterable[pa.Array]) -> str | None:
    """Describe a column that cannot be read. `arrays` is consumed only for a binary type."""
    if _is_nested(data_type):
        return "lists or records"
    if _is_binary(data_type) and not all(map(_is_utf8, arrays)):
        return "binary data"
    return None


def _is_nested(data_type: pa.DataType) -> bool:
    if getattr(data_type, "extension_name", "") in _PANDAS_TYPES:
        return False
    return pa.types.is_nested(getattr(data_type, "storage_type", data_type))


def _is_binary(data_type: pa.DataType) -> bool:
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    if getattr(value_type, "extension_name", "") == "arrow.uuid":
        return False
    return "binary" in str(getattr(value_type, "storage_type", value_type))


def _is_utf8(array: pa.Array) -> bool:
    values = array.dictionary if pa.types.is_dictionary(array.type) else array
    try:
        getattr(values, "storage", values).cast(pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def describe_omission(path: Path, name: str, content: str) -> str:
    return f"Column {name!r} of {path.name} holds {content}, and is left out."


def convert_to_strings(series: pd.Series) -> pa.ChunkedArray:
    pairs = zip(series, series.isna(), strict=True)
    values = [None if is_null else str(value) for value, is_null in pairs]
    return to_arrow_column(values, pa.large_string())


def simplify_column(path: Path, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column` to numbers, timestamps, booleans, strings or a dictionary of strings."""
    data_type = column.type
    if isinstance(data_type, pa.BaseExtensionType):
        if data_type.extension_name in _PANDAS_TYPES:
            return convert_to_strings(pd.Series(data_type.to_pandas_dtype().__from_arrow__(column)))
        if data_type.extension_name == "arrow.uuid":
            return convert_to_strings(pd.Series(column.to_pylist(), dtype=object))
        storage = pa.chunked_array(
            [chunk.storage for chunk in column.chunks], data_type.storage_type
        )
        return simplify_column(path, name, storage)
    if pa.types.is_dictionary(data_type):
        if pa.types.is_boolean(data_type.value_type):
            return column.cast(pa.bool_())
        chunks = [
            pa.DictionaryArray.from_arrays(c.indices, to_strings(c.dictionary).cast(pa.string()))
            for c in column.chunks
        ]
        return pa.chunked_array(chunks, pa.dictionary(data_type.index_type, pa.string()))
    if pa.types.is_date(data_type) or pa.types.is_timestamp(data_type):
        return column.cast(pa.timestamp("us"), safe=False)
    if pa.types.is_duration(data_type):
        return pc.divide(column.cast(pa.duration("us"), safe=False).cast(pa.int64()), 1e6)
    if pa.types.is_decimal(data_type) or pa.types.is_floating(data_type):
        return column.cast(pa.float64())
    if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type) or is_string(column):
        return column
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException as error:
        problem = f"its values, of type {data_type}, cannot be read"
        raise FileError(path, problem, column=name) from error
