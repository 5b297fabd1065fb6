"""Merge the column names and types of a directory's files into one layout.

Each file is first read on its own. A file whose inferred layout differs from the merged one, for
example because a column is empty or its date order is ambiguous, is read again with that layout.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from widemargin.io.dataset import Dataset, FileError, Layout, resolve_column
from widemargin.io.inference.header import match_names
from widemargin.workbench.datasets.files import DataFile

# A numeric or date column with at most this fraction of other types keeps its type.
_MAX_MISMATCH_FRACTION = 0.05
_COLUMN_NUMBER = re.compile(r"(^|,)\s*(\d+|first|last)\s*(,|$)", re.IGNORECASE)
_COLUMN_OPTIONS = "verbatim", "lenient_columns", "text_columns"


class FileSchema(NamedTuple):
    """The layout inferred from one file. `value_counts` has each column's non-missing count.

    `assumed_conventions` is as in `Dataset`.
    """

    layout: Layout
    n_rows: int
    value_counts: list[int]
    assumed_conventions: frozenset[str]


def try_read_file(file: DataFile, options: dict[str, Any]) -> Dataset | None:
    """Return None on a FileError, which is raised later unless the merged layout resolves it."""
    with suppress(FileError):
        return file.read(None, options)
    return None


def get_schema(data: Dataset | None) -> FileSchema | None:
    if data is None:
        return None
    counts = data.table.count().to_dict()
    value_counts = [counts.get(name, len(data)) for name in data.layout.names]
    return FileSchema(data.layout, len(data), value_counts, data.assumed_conventions)


def read_schema(file: DataFile, options: dict[str, Any]) -> FileSchema | None:
    return get_schema(try_read_file(file, options))


def is_positional(reference: str) -> bool:
    """Return whether `reference` may contain a column number."""
    return bool(_COLUMN_NUMBER.search(reference))


def _resolve_columns(names: Sequence[str], references: Sequence[str]) -> list[str]:
    """Resolve names, numbers and comma-separated lists. Unknown ones are reported later."""
    lists = ([text] if text in names else text.split(",") for text in references)
    return [resolve_column(names, item) or item for items in lists for item in items]


def resolve_column_numbers(
    options: dict[str, Any], read_schemas: Callable[[dict[str, Any]], Sequence[FileSchema | None]]
) -> dict[str, Any]:
    """Return `options` with each column number replaced by its name in the merged layout.

    A file may have its columns in another order, and lacks the partition keys. `read_schemas` makes
    a pass over the files, so it is called only if there is a column number.
    """
    references = {key: options[key] for key in _COLUMN_OPTIONS if options.get(key)}
    if not any(is_positional(reference) for items in references.values() for reference in items):
        return options
    unchecked = options | dict.fromkeys(references, ()) | {"strict_columns": ()}
    if (layout := merge_schemas(read_schemas(unchecked))) is None:
        return options
    return options | {key: _resolve_columns(layout.names, references[key]) for key in references}


def _merge_types(counts: Counter[str], is_lenient: bool) -> str:
    if len(counts) == 1:
        return next(iter(counts))
    if is_lenient:
        return "text"
    column_type = max(("number", "date"), key=counts.__getitem__)
    is_dominant = counts[column_type] >= (1 - _MAX_MISMATCH_FRACTION) * counts.total()
    return column_type if is_dominant else "text"


def _merge_convention(schemas: Sequence[FileSchema], name: str) -> str:
    """Return `name` from the longest file, preferring files where it was detected to assumed."""
    candidates = [schema for schema in schemas if getattr(schema.layout, name)] or schemas
    best = max(candidates, key=lambda s: (name not in s.assumed_conventions, s.n_rows))
    return getattr(best.layout, name)


def merge_schemas(
    file_schemas: Sequence[FileSchema | None], lenient_columns: Sequence[str] = ()
) -> Layout | None:
    """Return the merged layout, or None if no file could be read on its own.

    `lenient_columns` is as in `widemargin.read`.
    """
    schemas = [schema for schema in file_schemas if schema]
    if not schemas:
        return None
    row_counts = Counter[tuple[str, ...]]()
    for schema in schemas:
        row_counts[schema.layout.names] += schema.n_rows
    # If one file was split into several, only the first has the header.
    main_layout = max(
        (schema.layout for schema in schemas),
        key=lambda candidate: (candidate.has_header, row_counts[candidate.names]),
    )
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    units: dict[str, Counter[str]] = defaultdict(Counter)
    for layout, _, value_counts, _ in schemas:
        names = (
            match_names(layout.names, main_layout.names) if layout.has_header else main_layout.names
        )
        file_units = dict(layout.units or ())
        columns = zip(names, layout.names, layout.types, value_counts, strict=False)
        for name, file_column, column_type, count in columns:
            if count:
                counts[name][column_type] += count
                if file_column in file_units:
                    units[name][file_units[file_column]] += count
    lenient = set(_resolve_columns(main_layout.names, lenient_columns))
    types = dict(zip(main_layout.names, main_layout.types, strict=True))
    for name in types.keys() & counts.keys():
        is_mixed = name in lenient and len(units[name]) > 1
        types[name] = "text" if is_mixed else _merge_types(counts[name], name in lenient)
    unit_columns = [name for name in types if types[name] == "number" and units[name]]
    return replace(
        main_layout,
        types=tuple(types.values()),
        units=tuple((name, units[name].most_common(1)[0][0]) for name in unit_columns),
        decimal=_merge_convention(schemas, "decimal"),
        date_order=_merge_convention(schemas, "date_order"),
        keeps_na=tuple(dict.fromkeys(name for s in schemas for name in s.layout.keeps_na)),
    )


def read_with_layout(
    file: DataFile, initial_data: Dataset | None, layout: Layout | None, options: dict[str, Any]
) -> Dataset | None:
    """Return `initial_data` if it has `layout`, and otherwise read `file` with `layout`."""
    if initial_data and initial_data.layout == layout:
        return initial_data
    return file.read(layout, options)
