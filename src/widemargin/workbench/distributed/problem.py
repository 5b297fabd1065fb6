"""A problem whose rows stay on the workers of a cluster.

This process holds every row's target and weight, so classes and folds are based on all rows. Each
fit draws a sample of its training rows to fit the encoders and select the model. The workers then
encode all training rows for the estimator.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd

from widemargin.core.arrays import Array, Matrix, compute_offsets
from widemargin.core.writing import AnyPath
from widemargin.io.dataset import Dataset
from widemargin.workbench.datasets.concatenation import get_weights
from widemargin.workbench.datasets.loading import Source, validate_inputs
from widemargin.workbench.datasets.row_counters import MIN_UNIQUE_ROWS, is_row_counter
from widemargin.workbench.distributed.table import ShardedTable
from widemargin.workbench.formatting import format_count
from widemargin.workbench.model import Features, Model, Outputs, UnseenCounts
from widemargin.workbench.preprocessing.column_roles import ColumnGroup, group_columns, infer_roles
from widemargin.workbench.preprocessing.identifiers import find_group_columns
from widemargin.workbench.preprocessing.target_types import Classes
from widemargin.workbench.preprocessing.targets import (
    drop_absent_classes,
    infer_target,
    infer_target_name,
)
from widemargin.workbench.problem import (
    CellFinder,
    Inputs,
    Problem,
    RowEncoder,
    parse_training_cells,
)
from widemargin.workbench.settings import Settings
from widemargin.workbench.splitter import MIN_CLASS_ROWS, Splitter, rescale_sample_weights
from widemargin.workbench.validation.splitter_selection import choose_splitter

_MIN_SAMPLE_ROWS = 2_000
_MAX_SAMPLE_ROWS = 100_000
_SAMPLE_BUDGET_BYTES = 2**27


def _compute_sample_size(table: ShardedTable) -> int:
    budget_rows = _SAMPLE_BUDGET_BYTES * len(table) // table.byte_count
    return min(max(budget_rows, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)


def _encode_rows(data: Dataset, features: Features) -> Matrix:
    return features.encode(features.parse(data))


def _find_cells(data: Dataset, group: ColumnGroup, find: CellFinder) -> tuple[Array, ...]:
    return find(group.encoder.parse(data, group.columns))


def _predict_rows(data: Dataset, model: Model) -> tuple[Outputs, UnseenCounts]:
    cells = model.features.parse(data)
    return model.compute_outputs(cells), model.count_unseen(cells)


@dataclass(frozen=True)
class ShardedProblem(Problem):
    """`data` has only the target's column, and there are no `cells`."""

    table: ShardedTable

    def list_table_columns(self) -> list[str]:
        return list(self.table.head.table.columns)

    def read_column(self, name: str) -> pd.Series:
        return self.table.fetch_column(name).table[name].iloc[self.rows].reset_index(drop=True)

    def map_rows(self, function: Callable[..., Array], *arguments: Any) -> Array:
        return np.concatenate(self.table.files.map(function, *arguments).collect())[self.rows]

    def draw_sample(self) -> tuple[Problem, Array]:
        y = self.y
        if isinstance(self.target, Classes):
            _, y = drop_absent_classes(self.target, y)
        size = _compute_sample_size(self.table)
        indices, splitter = self.splitter.subsample(y, size, MIN_CLASS_ROWS)
        data = self.table[self.rows[indices]]
        note = "The cluster's workers hold the rows."
        if len(indices) < len(self):
            note += (
                f" The encoders and the choice of model learn from {len(indices):,} training rows"
                " drawn across the files; the classes come from all the rows."
            )
        cells = parse_training_cells(data, self.groups, self.settings, self.target.name)
        inputs = data, self.settings, self.groups, cells, np.arange(len(indices))
        weights = rescale_sample_weights(y, self.weights, indices)
        notes = (*self.notes, note)
        sample = Problem(*inputs, weights, notes, self.target, self.y[indices], splitter=splitter)
        return sample, indices

    def create_row_encoder(self, features: Features, encoded_sample: Matrix) -> RowEncoder:
        def encode_rows(indices: Array) -> da.Array:
            width = encoded_sample.size / encoded_sample.shape[0] + 1
            blocks, sizes = self.table.map(self.rows[indices], width, _encode_rows, features)
            pairs = zip(blocks.partitions, sizes, strict=True)
            meta = encoded_sample[:0]
            return da.concatenate(
                [da.from_delayed(b, (n, features.width), meta=meta) for b, n in pairs]
            )

        return encode_rows

    def find_cells(self, group_index: int, find: CellFinder) -> tuple[Array, ...]:
        results, sizes = self.table.map(self.rows, 0, _find_cells, self.groups[group_index], find)
        pairs = zip(results.collect(), compute_offsets(np.array(sizes)), strict=False)
        matches = [(offset + rows, *attributes) for (rows, *attributes), offset in pairs]
        return tuple(map(np.concatenate, zip(*matches, strict=True)))

    def predict(self, model: Model) -> tuple[Outputs, UnseenCounts]:
        results, _ = self.table.map(self.rows, 0, _predict_rows, model)
        outputs, unseen = zip(*results.collect(), strict=True)
        return Outputs.concatenate(outputs), sum(unseen, UnseenCounts())

    def load_test_data(self, source: Source, labels: AnyPath | None, sheet: str | None) -> Self:
        table = ShardedTable.read(source, self.layout, self._get_test_read_options(labels, sheet))
        table = table.transform(validate_inputs, self.layout, self.groups, self.target.name)
        data = table.fetch_column(self.target.name)
        rows, weights = np.arange(len(data)), get_weights(data)
        return replace(
            self, table=table, data=data, rows=rows, weights=weights, splitter=Splitter()
        )


def _sample_for_inference(table: ShardedTable, seed: int) -> Dataset:
    """Return a sample for inferring column roles. Row counters are detected on whole columns."""
    size = min(_compute_sample_size(table), len(table))
    rows = np.sort(np.random.default_rng(seed).choice(len(table), size, replace=False))
    data: Any = table[rows]
    integers = data.table.select_dtypes("integer")
    names = [name for name in integers if name not in data.counters]
    # The test of the first rows is a fast path for wide tables.
    unique = [n for n in names if integers[n][:MIN_UNIQUE_ROWS].is_unique and integers[n].is_unique]
    counters = {name for name in unique if is_row_counter(table.fetch_column(name).table[name])}
    return replace(data, counters=data.counters | counters)


def _find_group_columns(
    table: ShardedTable, sample: Dataset, targets: Dataset, settings: Settings
) -> list[str]:
    """An identifier that is unique in the sample may still repeat, so it is read in full."""
    (target,) = targets.table.columns
    names = find_group_columns(sample, settings, target)
    if len(sample) < len(table):
        roles = infer_roles(sample, replace(settings, drop=()), target)
        for name in [n for n, role in roles.items() if role == "identifier" and n not in names]:
            both = targets.table.join(table.fetch_column(name).table)
            names += find_group_columns(replace(targets, table=both), Settings(), target)
    return names


def build_sharded_problem(source: Source, settings: Settings) -> ShardedProblem:
    table = ShardedTable.read(source, None, settings.read_options)
    sample = _sample_for_inference(table, settings.seed)
    selection = infer_target_name(sample, settings)
    name = selection[0]
    data = table.fetch_column(name)
    inferred_target = infer_target(data, settings, selection)
    groups, notes = group_columns(sample, settings, name)
    if len(sample) < len(table):
        notes.insert(
            0, f"The notes on columns are from a sample of {format_count(len(sample), 'row')}."
        )
    table = table.transform(validate_inputs, data.layout, groups, name)
    rows = np.arange(len(data))
    inputs = Inputs(data, settings, groups, [], rows, get_weights(data), (*data.notes, *notes))
    problem = ShardedProblem.from_inputs(inputs, inferred_target, table=table)
    return choose_splitter(problem, _find_group_columns(table, sample, data, settings))
