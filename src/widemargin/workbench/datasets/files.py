"""List the files of a directory, and read each with its Hive partition keys."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd

from widemargin.core.writing import AnyPath, check_not_input
from widemargin.io.dataset import Dataset, EmptyFileError, FileError, Layout, format_names
from widemargin.io.inference.header import normalize_column_name
from widemargin.io.reading import read, read_chunks
from widemargin.workbench.datasets.percentages import check_percentages, get_reader_options

_TABLE_NAME = re.compile(
    r"\.(csv|tsv|parquet|parq|pq|arff|xlsx?)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE
)
_HIDDEN_PREFIXES = (".", "_", "~$")  # For example Spark's _SUCCESS, and Excel's lock files.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class DataFile:
    """One file. `keys` has the partition columns in its path, as in year=2024/part-0.parquet."""

    path: Path
    keys: dict[str, str | None] = field(default_factory=dict)

    def read(self, like: Layout | None, options: dict[str, Any]) -> Dataset | None:
        """Return None if the file has no rows. `options` are those of `widemargin.read`."""
        with suppress(EmptyFileError):  # Writers also create a file for each empty partition.
            data = read(self.path, **self._build_read_options(like, **options))
            return self._add_partition_keys(check_percentages(data, like, options))
        return None

    def iter_chunks(self, like: Layout, options: dict[str, Any]) -> Iterator[Dataset]:
        with suppress(EmptyFileError):
            for data in read_chunks(self.path, **self._build_read_options(like, **options)):
                yield self._add_partition_keys(check_percentages(data, like, options))

    def _build_read_options(
        self, like: Layout | None, verbatim: Sequence[str] = (), **options: Any
    ) -> dict[str, Any]:
        if like and not like.has_header:  # Columns match by position, and keys are not in the file.
            indices = [k for k, name in enumerate(like.names) if name not in self.keys]
            names = tuple(like.names[k] for k in indices)
            types = tuple(like.types[k] for k in indices)
            like = replace(like, names=names, types=types)
        keys = set(map(normalize_column_name, self.keys))
        verbatim = [name for name in verbatim if normalize_column_name(name) not in keys]
        return {"like": like, "verbatim": verbatim, **get_reader_options(options)}

    def _add_partition_keys(self, data: Dataset) -> Dataset:
        """Prepend the partition keys, so that the default target is still the last column."""
        keys = {name: value for name, value in self.keys.items() if name not in data.names}
        if not keys or data.kind != "table":
            return data
        table = pd.concat([pd.DataFrame(keys, data.table.index, dtype="str"), data.table], axis=1)
        layout = data.layout
        new_names = [name for name in keys if name not in layout.names]
        types = (*["text"] * len(new_names), *layout.types)
        layout = replace(layout, names=(*new_names, *layout.names), types=types)
        return replace(data, table=table, names=(*keys, *data.names), layout=layout)


def is_directory(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()


def get_absolute_path(source: AnyPath) -> Path:
    """Return an absolute path, which has a name even for "." and is valid on a worker."""
    return Path(os.path.abspath(Path(source).expanduser()))


def _iter_entries(directory: Path) -> Iterator[Path]:
    def get_natural_key(path: Path) -> list[Any]:  # Sorts part.2 before part.10.
        tokens = re.split(r"(\d+)", path.name)
        return [[int(token) if k % 2 else token for k, token in enumerate(tokens)], path.name]

    for path in sorted(directory.iterdir(), key=get_natural_key):
        if "=" in path.name and path.is_dir():
            yield from _iter_entries(path)
        elif not path.name.startswith(_HIDDEN_PREFIXES):
            yield path


def _parse_partition_keys(relative_path: Path) -> dict[str, str | None]:
    pairs = (map(unquote, name.split("=", 1)) for name in relative_path.parts[:-1])
    return {name: None if value == _HIVE_NULL else value for name, value in pairs}


def list_data_files(source: AnyPath) -> tuple[list[DataFile], list[str]]:
    """Return a directory's files in natural order, or the single file, and notes."""
    if not (path := Path(source).expanduser()).is_dir():
        return [DataFile(path)], []
    entries = list(_iter_entries(path))
    files = [file for file in entries if not file.is_dir()]
    files = [file for file in files if _TABLE_NAME.search(file.name)] or files
    if not files:
        raise FileError(path, "the directory has no files; name a data file or a directory of them")
    skipped = [str(other.relative_to(path)) for other in sorted(set(entries).difference(files))]
    notes = []
    if skipped:
        notes.append(f"Not read in {get_absolute_path(path).name}: {format_names(skipped, 3)}.")
    return [DataFile(file, _parse_partition_keys(file.relative_to(path))) for file in files], notes


def protect_inputs(output: AnyPath, inputs: Iterable[AnyPath]) -> None:
    """Reject an `output` that is an input, or that would later be read as part of one."""
    target = Path(output).resolve()
    for source in inputs:
        files = [file.path for file in list_data_files(source)[0]]
        check_not_input(output, files)
        is_data_file = _TABLE_NAME.search(target.name) or not _TABLE_NAME.search(files[0].name)
        is_inside = is_directory(source) and get_absolute_path(source).resolve() == target.parent
        if is_inside and is_data_file:
            raise ValueError(f"{output}: it would join the input files; use another directory")
