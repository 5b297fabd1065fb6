"""A fitted estimator together with the preprocessing that it needs to predict from a file."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse, special

from widemargin.core.arrays import Array, Matrix, split_rows
from widemargin.io.dataset import Dataset, Layout
from widemargin.workbench.datasets.loading import (
    Source,
    get_column_options,
    load_dataset,
    validate_inputs,
)
from widemargin.workbench.formatting import format_count
from widemargin.workbench.preprocessing.encoders import Categories, Cells, Encoder, Numbers
from widemargin.workbench.preprocessing.target_types import Classes, Quantity
from widemargin.workbench.settings import check_device

_CHUNK_VALUE_COUNT = 2**22
_SMALL_PERCENTAGE = 2  # In a column with a lower mean, 0.5 is likelier to be 0.5% than 50%.
# Row counts by column and category. None stands for a missing number, and `_OUTLIER` for a clipped
# one.
UnseenCounts = Counter[tuple[str, str | float | None]]
_OUTLIER = np.inf


@dataclass(frozen=True)
class Features:
    """The encoders, whose blocks are concatenated horizontally into the estimator's input."""

    encoders: tuple[Encoder, ...]
    is_sparse: bool

    def parse(self, data: Dataset) -> list[Cells]:
        return [encoder.parse(data, encoder.columns) for encoder in self.encoders]

    @property
    def width(self) -> int:
        return sum(encoder.width for encoder in self.encoders)

    def encode(self, cells: Sequence[Cells]) -> Matrix:
        pairs = zip(self.encoders, cells, strict=True)
        return self.stack([encoder.encode(block_cells) for encoder, block_cells in pairs])

    def iter_encoded_chunks(self, cells: Sequence[Cells]) -> Iterator[Matrix]:
        """Encode in chunks of rows, as dense one-hot features need much more memory than cells."""
        width = 1 if self.is_sparse else self.width
        for rows in split_rows(cells[0].values.shape[0], width, _CHUNK_VALUE_COUNT):
            yield self.encode([block_cells.take(rows) for block_cells in cells])

    def stack(self, blocks: list[Matrix]) -> Matrix:
        if self.is_sparse:
            return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
        if len(blocks) == 1 and not sparse.issparse(blocks[0]):
            return np.ascontiguousarray(blocks[0])
        offsets = np.cumsum([0, *(block.shape[1] for block in blocks)])
        X = np.zeros((blocks[0].shape[0], offsets[-1]), np.result_type(*(b.dtype for b in blocks)))
        for block, start, stop in zip(blocks, offsets, offsets[1:], strict=False):
            if sparse.issparse(block):  # Avoids a dense temporary copy.
                entries = block.tocoo()
                X[entries.row, start + entries.col] = entries.data
            else:
                X[:, start:stop] = block
        return X


class Outputs(NamedTuple):
    """`predicted` holds numbers or class indices. The others have a column for each class."""

    predicted: Array
    scores: Array | None = None
    probabilities: Array | None = None

    @classmethod
    def concatenate(cls, chunks: Sequence[Outputs]) -> Outputs:
        columns = zip(*chunks, strict=True)
        return cls(*(np.concatenate(arrays) for arrays in columns if arrays[0] is not None))


@dataclass(frozen=True)
class Model:
    """Preprocessing and a fitted estimator. Its methods take a path, Dataset or DataFrame.

    Attributes
    ----------
    layout : Layout
        The training file's column names and types, with which new files are read.
    target : Classes or Quantity
        The column that is predicted.
    features : Features
        The fitted encoders.
    estimator : estimator
        A fitted widemargin estimator. A classifier's `classes_` are 0, 1, 2 and so on.
    sharpness : float or None
        If given, the probabilities are the softmax of the class scores times this, and not the
        estimator's own. With two classes, the scores are 0 and the decision.
    class_offsets : array or None
        With `sharpness`, one value for each class, added to the scaled scores before the softmax.
    """

    layout: Layout
    target: Classes | Quantity
    features: Features
    estimator: Any
    sharpness: float | None = None
    class_offsets: Array | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The named input columns. A matrix of pixels or sparse values is not included."""
        return tuple(name for encoder in self.features.encoders for name in encoder.columns)

    @property
    def classes_(self) -> Array:
        if not isinstance(self.target, Classes):
            raise AttributeError(f"this model predicts {self.target.name!r}, which has no classes")
        return self.target.values

    def on(self, device: str) -> Self:
        """Return this model with predictions computed on 'cpu', 'cuda' or 'auto'."""
        check_device(device, is_exact=hasattr(self.estimator, "device"))
        if not hasattr(self.estimator, "device"):
            return self
        return replace(self, estimator=copy(self.estimator).set_params(device=device))

    def get_read_options(self, *, is_scored: bool = False) -> dict[str, Any]:
        """Return the reader options for new rows, apart from `like`."""
        encoders = self.features.encoders
        options = get_column_options(self.layout, encoders, self.target.name, is_scored=is_scored)
        options["small_percentages"] = [
            name
            for encoder in encoders
            if isinstance(encoder, Numbers)
            for name, mean in zip(encoder.columns, encoder.fill, strict=False)
            if abs(mean) < _SMALL_PERCENTAGE
        ]
        return options

    def parse(self, data: Source) -> list[Cells]:
        """Return the cells of each encoder, with columns matched by name."""
        data = load_dataset(data, self.layout, **self.get_read_options())
        data = validate_inputs(data, self.layout, self.features.encoders, self.target.name)
        return self.features.parse(data)

    def count_unseen(self, cells: Sequence[Cells]) -> UnseenCounts:
        """Count the categories, missing values and outliers in `cells` that training lacked."""
        counts = UnseenCounts()
        for encoder, block_cells in zip(self.features.encoders, cells, strict=True):
            if isinstance(encoder, Numbers):
                for column, count in encoder.count_new_missing(block_cells).items():
                    counts[column, None] += count
                for column, count in encoder.count_outliers(block_cells).items():
                    counts[column, _OUTLIER] += count
            elif isinstance(encoder, Categories):
                for value, count in encoder.count_unseen(block_cells).items():
                    counts[encoder.columns[0], value] += count
        return counts

    def transform(self, data: Source) -> Matrix:
        """Return the estimator's input for the rows of `data`."""
        return self.features.encode(self.parse(data))

    def predict(self, data: Source) -> Array:
        """Return a label or a number for each row. A label is the estimator's own decision."""
        return self.predict_parsed(self.parse(data))

    def predict_proba(self, data: Source) -> Array:
        """Return the probabilities, with a column for each of `classes_`."""
        chunks = self.features.iter_encoded_chunks(self.parse(data))
        return np.vstack([self.predict_proba_transformed(X) for X in chunks])

    def predict_parsed(self, cells: Sequence[Cells]) -> Array:
        chunks = self.features.iter_encoded_chunks(cells)
        predicted = np.concatenate([self.predict_transformed(X) for X in chunks])
        return self.classes_[predicted] if isinstance(self.target, Classes) else predicted

    def compute_outputs(self, cells: Sequence[Cells]) -> Outputs:
        chunks = self.features.iter_encoded_chunks(cells)
        return Outputs.concatenate([self._compute_chunk_outputs(X) for X in chunks])

    def _compute_chunk_outputs(self, X: Matrix) -> Outputs:
        if isinstance(self.target, Quantity):
            return Outputs(self.predict_transformed(X))
        if self.sharpness is not None:
            scores = compute_class_scores(self.estimator, X)
            probabilities = self._calibrate_scores(scores, self.sharpness)
        elif hasattr(
            self.estimator, "_compute_scores_and_probabilities"
        ):  # The kernel is computed once.
            scores, probabilities = self.estimator._compute_scores_and_probabilities(X)
        else:
            scores, probabilities = (
                compute_class_scores(self.estimator, X),
                self.predict_proba_transformed(X),
            )
        return Outputs(self._select_classes(X, scores), scores, probabilities)

    def _select_classes(self, X: Matrix, scores: Array) -> Array:
        """Return `predicted(X)` from its class `scores`. Only ties call the estimator."""
        uses_votes = scores.shape[1] > 2 and not getattr(self.estimator, "break_ties", True)
        ranks = scores.round() if uses_votes else scores
        predicted = ranks.argmax(axis=1)
        if len(tied := np.flatnonzero((ranks == ranks.max(axis=1, keepdims=True)).sum(axis=1) > 1)):
            predicted[tied] = self.predict_transformed(X[tied])
        return predicted

    def predict_transformed(self, X: Matrix) -> Array:
        """Return numbers or class indices for the transformed rows `X`."""
        predicted = self.estimator.predict(X)
        if isinstance(self.target, Classes):
            return predicted
        return predicted * self.target.scale + self.target.centre

    def predict_proba_transformed(self, X: Matrix) -> Array:
        """Return the class probabilities for the transformed rows `X`."""
        self.check_has_probabilities()
        if self.sharpness is None:
            return self.estimator.predict_proba(X)
        return self._calibrate_scores(compute_class_scores(self.estimator, X), self.sharpness)

    def check_has_probabilities(self) -> None:
        if isinstance(self.target, Quantity):
            raise ValueError(
                f"this model predicts the number {self.target.name!r}, so it has no probabilities"
            )

    def _calibrate_scores(self, scores: Array, sharpness: float) -> Array:
        offsets = 0.0 if self.class_offsets is None else self.class_offsets
        return special.softmax(sharpness * scores + offsets, axis=1)


def compute_class_scores(estimator: Any, X: Matrix) -> Array:
    """Return a column of scores for each class, even if there are only two classes."""
    scores = np.asarray(estimator.decision_function(X))
    return np.column_stack([np.zeros(len(scores)), scores]) if scores.ndim == 1 else scores


def _format_counts(pairs: list[tuple[str, int]]) -> str:
    text = ", ".join(f"{name!r} ({format_count(count, 'row')})" for name, count in pairs[:4])
    if remaining := sum(count for _, count in pairs[4:]):
        text += f" and {len(pairs) - 4:,} more ({format_count(remaining, 'row')})"
    return text


def format_unseen_notes(unseen: UnseenCounts) -> list[str]:
    """Format the result of `Model.unseen` as notes."""
    categories, missing, outliers = defaultdict(list), [], []
    for (column, value), count in unseen.most_common():
        if value is None:
            missing.append((column, count))
        elif isinstance(value, float):
            outliers.append((column, count))
        else:
            categories[column].append((value, count))
    notes = [
        f"Categories of {column!r} not seen in training, so ignored: {_format_counts(pairs)}."
        for column, pairs in categories.items()
    ]
    if outliers:
        notes.append(f"Outliers are clipped to the training range in {_format_counts(outliers)}.")
    if missing:
        notes.append(f"The training mean replaces missing values in {_format_counts(missing)}.")
    return notes
