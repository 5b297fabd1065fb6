"""Predict a file's rows with a trained model, in this process or on a cluster."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from widemargin.core.writing import AnyPath
from widemargin.io.dataset import NO_ROWS_MESSAGE, Dataset, EmptyFileError
from widemargin.workbench.datasets.concatenation import merge_notes
from widemargin.workbench.datasets.files import DataFile, is_directory, list_data_files
from widemargin.workbench.datasets.loading import Source, load_dataset, resolve_column_name
from widemargin.workbench.datasets.schema import is_positional
from widemargin.workbench.distributed.connection import connect_cluster
from widemargin.workbench.formatting import format_count
from widemargin.workbench.model import Model, UnseenCounts, format_unseen_notes
from widemargin.workbench.preprocessing.encoders import Cells
from widemargin.workbench.progress import Progress, ignore_progress
from widemargin.workbench.result_tables import Output, build_result_table, write_csv
from widemargin.workbench.settings import check_device, to_column_names

_FILES_PER_THREAD = 4  # Keeps the other threads busy while one reads a long file.


@dataclass(frozen=True)
class Predictions:
    """`table` has the kept columns and the results, or is None if it was written to an output."""

    table: pd.DataFrame | None = field(repr=False)
    n_rows: int
    notes: tuple[str, ...]


def predict_columns(model: Model, cells: list[Cells], with_probabilities: bool) -> dict[str, Any]:
    if not with_probabilities:
        return {"prediction": model.predict_parsed(cells)}
    model.check_has_probabilities()
    outputs: Any = model.compute_outputs(cells)
    pairs = zip(model.target.labels, outputs.probabilities.T, strict=True)  # type: ignore[union-attr]
    columns = {f"probability_{label}": values for label, values in pairs}
    return {"prediction": model.classes_[outputs.predicted], **columns}


class _Batch(NamedTuple):
    """The results for one chunk of a file."""

    table: pd.DataFrame
    notes: list[tuple[Path, str]]
    unseen: UnseenCounts


@dataclass(frozen=True)
class _Job:
    model: Model
    probabilities: bool
    keep: tuple[str, ...]
    read_options: dict[str, Any]

    def predict_chunk(self, data: Dataset) -> _Batch:
        cells = self.model.parse(data)
        notes = [(data.path, note) for note in data.notes]
        results = predict_columns(self.model, cells, self.probabilities)
        table = build_result_table(data, self.keep, results)
        return _Batch(table, notes, self.model.count_unseen(cells))

    def predict_file(self, file: DataFile) -> Iterator[_Batch]:
        options = {"verbatim": self.keep, **self.read_options}
        return map(self.predict_chunk, file.iter_chunks(self.model.layout, options))


def _resolve_kept_columns(job: _Job, directory: AnyPath) -> _Job:
    """Resolve column numbers in the first file, as other files may have another order."""
    if not any(map(is_positional, job.keep)):
        return job
    for file in list_data_files(directory)[0]:
        for data in file.iter_chunks(job.model.layout, job.read_options):
            return replace(job, keep=tuple(resolve_column_name(data, name) for name in job.keep))
    return job


def _predict_whole_file(file: DataFile, job: _Job) -> list[_Batch]:
    return list(job.predict_file(file))


def _predict_on_workers(job: _Job, data: Source, batch_file_count: int) -> Iterator[_Batch]:
    """Predict `batch_file_count` files at a time, which bounds the memory for results."""
    from widemargin.backends.dask.shards import Shards
    from widemargin.workbench.distributed.table import check_file_exists, list_shared_files

    data_files, _ = list_shared_files(data)
    for start in range(0, len(data_files), batch_file_count):
        files = Shards.from_values(data_files[start : start + batch_file_count]).map(
            check_file_exists
        )
        yield from chain.from_iterable(files.map(_predict_whole_file, job).collect())


@contextmanager
def _open_batches(job: _Job, data: Source, cluster: str | None) -> Iterator[Iterable[_Batch]]:
    if is_directory(data):
        job = _resolve_kept_columns(job, data)  # type: ignore[arg-type]
    if cluster is not None:
        with connect_cluster(cluster) as thread_count:
            yield _predict_on_workers(job, data, _FILES_PER_THREAD * thread_count)
    elif not isinstance(data, str | os.PathLike):
        yield [job.predict_chunk(load_dataset(data, job.model.layout, **job.read_options))]
    else:
        yield chain.from_iterable(map(job.predict_file, list_data_files(data)[0]))


def prepare_model(model: object, device: str | None, cluster: str | None = None) -> Model:
    """Check that `model` is a workbench Model, and return it on `device`."""
    if isinstance(model, str | os.PathLike | Dataset | pd.DataFrame):
        raise ValueError(
            f"model must be a Model, not a {type(model).__name__}: pass the result of "
            "widemargin.load, or the .model of train's result, before the data"
        )
    if not isinstance(model, Model):
        raise ValueError(
            f"this is a bare {type(model).__name__}, which does not know a file's columns; "
            "use a model from the train command"
        )
    if cluster is not None:
        check_device(device or "cpu", cluster)
        return model.on("cpu")
    return model if device is None else model.on(device)


def predict(
    model: Model,
    data: Source,
    output: Output | None = None,
    *,
    probabilities: bool = False,
    keep: Sequence[str | int] | str | int = (),
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
    cluster: str | None = None,
    progress: Progress = ignore_progress,
) -> Predictions:
    """Return a `prediction` for each row. Columns match by name, and the target may be absent.

    Parameters
    ----------
    model : Model
        From `train` or `widemargin.load`.
    data : path, Dataset or DataFrame
        The rows to predict. A directory's files are read in the order of their names.
    output : path or text stream, optional
        Where to write the results as CSV. A file of any length then needs bounded memory.
    probabilities : bool
        Whether to add a column for each class. The prediction is the same either way: the
        estimator's decision, which class weights can move off the most probable class.
    keep : names
        Columns to copy from the input, exactly as written. Column numbers are 1-based.
    sheet : str, optional
        The sheet of an Excel file.
    separator, encoding : str, optional
        A text file's field separator and character encoding. Both are inferred by default.
    device : {'cpu', 'cuda', 'auto'}, optional
        Where to predict. By default, where the model was trained or, once saved, on the CPU.
    cluster : str, optional
        The address of a Dask scheduler, whose workers then read and predict the files.
    progress : callable, optional
        As in `evaluate`. The completed fraction is unknown, and is reported as zero.
    """
    model = prepare_model(model, device, cluster)
    text_format = {"separator": separator, "encoding": encoding}
    read_options = {"sheet": sheet, **text_format, **model.get_read_options()}
    job = _Job(model, probabilities, to_column_names(keep), read_options)
    paths = [data] if isinstance(data, str | os.PathLike) else []
    notes: dict[tuple[Path, str], None] = {}
    unseen = UnseenCounts()

    def iter_tables(batches: Iterable[_Batch]) -> Iterator[pd.DataFrame]:
        row_count = 0
        for batch in batches:
            notes.update(dict.fromkeys(batch.notes))
            unseen.update(batch.unseen)
            row_count += len(batch.table)
            yield batch.table
            progress(0, f"{format_count(row_count, 'row')} predicted")
        if not row_count:
            raise EmptyFileError(str(data), NO_ROWS_MESSAGE)

    progress(0, "reading")
    with _open_batches(job, data, cluster) as batches:
        if output is None:
            table = pd.concat(iter_tables(batches), ignore_index=True)
            row_count = len(table)
        else:
            table, row_count = None, write_csv(iter_tables(batches), output, paths)
    skipped_file_notes = [note for path in paths for note in list_data_files(path)[1]]
    all_notes = (*skipped_file_notes, *merge_notes(notes), *format_unseen_notes(unseen))
    return Predictions(table, row_count, all_notes)
