"""A learning problem: the usable rows of a Dataset, parsed once for all folds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.core.arrays import Array, Matrix
from widemargin.core.writing import AnyPath
from widemargin.io.dataset import Dataset, FileError, Layout, format_names
from widemargin.workbench.datasets.concatenation import get_weights
from widemargin.workbench.datasets.loading import (
    Source,
    check_finite,
    clear_matrix_columns,
    get_column_options,
    load_dataset,
    resolve_columns,
    validate_inputs,
)
from widemargin.workbench.formatting import format_count
from widemargin.workbench.model import Features, Model, Outputs, UnseenCounts
from widemargin.workbench.preprocessing.column_roles import ColumnGroup, group_columns
from widemargin.workbench.preprocessing.encoders import Cells
from widemargin.workbench.preprocessing.target_types import Classes, Quantity
from widemargin.workbench.preprocessing.targets import (
    InferredTarget,
    drop_absent_classes,
    infer_target,
)
from widemargin.workbench.settings import Settings
from widemargin.workbench.splitter import Splitter, Splitting

# Features stay sparse if they are wide with low density, or too large as a dense matrix.
_MAX_ALWAYS_DENSE_WIDTH = 256
_MAX_SPARSE_DENSITY = 0.1
_MAX_DENSE_VALUES = 2**26
# Maps ascending indices of a problem's rows to the estimator's input for them.
type RowEncoder = Callable[[Array], Matrix]
# Returns the row indices of matching cells, followed by other arrays with an entry for each.
type CellFinder = Callable[[Cells], tuple[Array, ...]]


@dataclass(frozen=True)
class Inputs:
    """Selected `rows` of a Dataset, with their `weights` and the `cells` of each of `groups`."""

    data: Dataset
    settings: Settings
    groups: list[ColumnGroup]
    cells: list[Cells]
    rows: Array
    weights: Array
    notes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Array) -> Self:
        if len(indices) == len(self):
            return self
        cells = [group_cells.take(indices) for group_cells in self.cells]
        return replace(self, cells=cells, rows=self.rows[indices], weights=self.weights[indices])

    def fit_features(self) -> tuple[Features, Matrix]:
        """Fit the encoders on these rows only, and return them with the encoded rows."""
        is_scaled = self.settings.scale != "none"
        pairs = list(zip(self.groups, self.cells, strict=True))
        encoders = [g.encoder.fit(g.columns, cells, self.weights, is_scaled) for g, cells in pairs]
        blocks = [e.encode(cells) for e, cells in zip(encoders, self.cells, strict=True)]
        width = sum(block.shape[1] for block in blocks)
        if not width:
            raise FileError(self.data.path, "the training rows have no word or value in common")
        density = sum(block.size for block in blocks) / (width * len(self))
        is_large = width * len(self) > _MAX_DENSE_VALUES and any(map(sparse.issparse, blocks))
        is_wide = width > _MAX_ALWAYS_DENSE_WIDTH
        is_sparse = (is_wide and density < _MAX_SPARSE_DENSITY) or (is_large and density < 0.5)
        features = Features(tuple(encoders), bool(is_sparse))
        return features, features.stack(blocks)


@dataclass(frozen=True)
class Problem(Inputs):
    """Inputs with a target. `y` holds each row's value or class index.

    `open_problem` chooses the `splitter`, which `splitting` describes.
    """

    target: Classes | Quantity
    y: Array
    splitter: Splitter = field(default=Splitter(), kw_only=True)
    splitting: Splitting = field(default=Splitting(), kw_only=True)

    @property
    def labels(self) -> tuple[str, ...]:
        """The class labels; empty for regression."""
        return self.target.labels if isinstance(self.target, Classes) else ()

    @property
    def layout(self) -> Layout:
        """The layout with unused columns as text, so that they cannot cause a type error later."""
        layout = self.data.layout
        used = {self.target.name, *(name for group in self.groups for name in group.columns)}
        used.update(() if layout.width else self.data.matrix_columns)
        pairs = zip(layout.names, layout.types, strict=True)
        types = (column_type if name in used else "text" for name, column_type in pairs)
        return replace(layout, types=tuple(types))

    def take(self, indices: Array) -> Self:
        splitter = self.splitter.take(indices)
        return replace(super().take(indices), y=self.y[indices], splitter=splitter)

    # `ShardedProblem` overrides the following methods.

    def list_table_columns(self) -> list[str]:
        """List the columns outside the matrix, whether or not they are inputs."""
        return list(self.data.table.columns)

    def read_column(self, name: str) -> pd.Series:
        """Return the values of one of `list_table_columns` in these rows."""
        return self.data.table[name].iloc[self.rows].reset_index(drop=True)

    def map_rows(self, function: Callable[..., Array], *arguments: Any) -> Array:
        """Return these rows of function(dataset, *arguments), which has a value for each row."""
        return function(self.data, *arguments)[self.rows]

    def draw_sample(self) -> tuple[Problem, Array]:
        """Return the sample for fitting the encoders and selecting the model, and its indices."""
        return self, np.arange(len(self))

    def create_row_encoder(self, features: Features, encoded_sample: Matrix) -> RowEncoder:
        """Return a RowEncoder. `encoded_sample` has the encoded rows of `draw_sample`."""
        return lambda rows: encoded_sample if len(rows) == len(self) else encoded_sample[rows]

    def find_cells(self, group_index: int, find: CellFinder) -> tuple[Array, ...]:
        """Apply `find` to the cells of one column group."""
        return find(self.cells[group_index])

    def predict(self, model: Model) -> tuple[Outputs, UnseenCounts]:
        return model.compute_outputs(self.cells), model.count_unseen(self.cells)

    def load_test_data(self, source: Source, labels: AnyPath | None, sheet: str | None) -> Self:
        """Return the same inputs for all rows of `source`. The caller must replace `y`."""
        data = load_dataset(source, self.layout, **self._get_test_read_options(labels, sheet))
        data = validate_inputs(data, self.layout, self.groups, self.target.name)
        cells = [group.encoder.parse(data, group.columns) for group in self.groups]
        rows, weights = np.arange(len(data)), get_weights(data)
        return replace(
            self, data=data, cells=cells, rows=rows, weights=weights, splitter=Splitter()
        )

    def _get_test_read_options(self, labels: AnyPath | None, sheet: str | None) -> dict[str, Any]:
        columns = get_column_options(self.layout, self.groups, self.target.name, is_scored=True)
        return self.settings.get_test_read_options(labels, sheet) | columns

    @classmethod
    def from_inputs(cls, inputs: Inputs, inferred_target: InferredTarget, **fields: Any) -> Self:
        """Build a problem from the rows that have a target and a positive weight."""
        target, y, target_notes = inferred_target
        data = inputs.data
        rows, row_notes = find_usable_rows(data, y)
        y = y[rows]
        notes = (*target_notes, *inputs.notes, *row_notes)
        if len(rows) < 2:
            raise FileError(data.path, "at least two rows with a target and some weight are needed")
        if isinstance(target, Classes):
            target, y = drop_absent_classes(target, y.astype(np.intp))
        if y.min() == y.max():
            only_value = format_names(target.labels) if isinstance(target, Classes) else f"{y[0]:g}"
            problem = f"every row has the target {only_value}; choose one that varies with --target"
            raise FileError(data.path, problem, column=target.name)
        fields["splitter"] = Splitter(inputs.settings.seed)
        return cls(**{**vars(inputs.take(rows)), "notes": notes}, target=target, y=y, **fields)


def parse_training_cells(
    data: Dataset, groups: list[ColumnGroup], settings: Settings, target: str | None
) -> list[Cells]:
    visible_data = clear_matrix_columns(data, {target, *resolve_columns(data, settings.drop)})
    return [group.encoder.parse(visible_data, group.columns) for group in groups]


def build_inputs(data: Dataset, settings: Settings, target: str | None) -> Inputs:
    """Return all rows of `data`, with every column but `target` as a possible input."""
    groups, notes = group_columns(data, settings, target)
    check_finite(data, [name for group in groups for name in group.columns])
    cells = parse_training_cells(data, groups, settings, target)
    rows = np.arange(len(data))
    return Inputs(data, settings, groups, cells, rows, get_weights(data), (*data.notes, *notes))


def find_usable_rows(data: Dataset, y: Array, noun: str = "row") -> tuple[Array, list[str]]:
    """Return the rows that have a target and a positive weight, and notes on the others."""
    exclusions = {"without a target": np.isnan(y), "of zero weight": get_weights(data) <= 0}
    notes = [
        f"Left out: {format_count(mask.sum(), noun)} {reason}."
        for reason, mask in exclusions.items()
        if mask.any()
    ]
    if data.weights is not None:
        notes.append(f"A {noun} of weight k counts as k rows, in training and in the scores.")
    return np.flatnonzero(~np.any(list(exclusions.values()), axis=0)), notes


def build_problem(data: Dataset, settings: Settings) -> Problem:
    inferred_target = infer_target(data, settings)
    inputs = build_inputs(data, settings, inferred_target[0].name)
    return Problem.from_inputs(inputs, inferred_target)
