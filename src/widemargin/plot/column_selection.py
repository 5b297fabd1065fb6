"""The default choice of the columns to plot."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_selection import r_regression
from sklearn.metrics import mutual_info_score

from widemargin.core.arrays import Array
from widemargin.plot.model_adapter import EstimatorAdapter
from widemargin.plot.scales import MAX_CATEGORY_COUNT, Scale
from widemargin.plot.table_view import TableView, is_free_text, sample_rows

FLOP_BUDGET = 2e9  # For the predictions of one plot: a few hundredths of a second.
_MAX_PERMUTED_COLUMNS = 32
_MAX_PERMUTED_ROWS = 300
_MAX_CORRELATION_ROWS = 1000
_MAX_INFORMATION_COLUMNS = 60
_MAX_INFORMATION_ROWS = 5000


def is_plottable(view: TableView, index: int) -> bool:
    values = view.get_column(index)
    if is_free_text(values):
        return False
    scale = Scale.from_values(values)
    return not (scale.has_too_many_categories or scale.is_constant)


def select_by_mutual_information(view: TableView, codes: Array, count: int) -> list[int]:
    """Return the sorted indices of the `count` columns most informative about the class."""
    row_indices = sample_rows(len(view), _MAX_INFORMATION_ROWS, codes)
    sample, codes = view.take_rows(row_indices), codes[row_indices]
    classes = np.unique(codes)

    def compute_information(index: int) -> float:
        scale = Scale.from_values(sample.get_column(index))
        bins = scale.coordinates
        if not scale.is_categorical:
            bins = np.floor(10 * pd.Series(bins).rank(pct=True).to_numpy())
        bins = np.nan_to_num(bins, nan=-1).astype(int)
        # The Miller-Madow correction, without which columns with many values would win.
        bias = (len(np.unique(bins)) - 1) * (len(classes) - 1) / (2 * len(codes))
        return mutual_info_score(codes, bins) - bias

    ranked: Iterable[int] = range(view.column_count)
    if view.column_count > _MAX_INFORMATION_COLUMNS:
        ranked = _rank_by_correlation(sample, codes[:, None] == classes, _MAX_INFORMATION_COLUMNS)
    candidates = [index for index in ranked if is_plottable(view, index)]
    if len(candidates) > count and len(classes) > 1:
        candidates.sort(key=compute_information, reverse=True)
    return sorted(candidates[:count])


def select_by_permutation(
    adapter: EstimatorAdapter, view: TableView, count: int, excluded: set[int]
) -> list[int]:
    """Return the sorted indices of the `count` columns whose shuffling changes outputs most."""
    if view.column_count <= count and not excluded and not view.table.shape[1]:
        return list(range(view.column_count))

    ranked: Iterable[int] = range(view.column_count)
    if view.column_count > _MAX_PERMUTED_COLUMNS:
        sample = view.take_rows(sample_rows(len(view), _MAX_CORRELATION_ROWS))
        outputs = _compute_outputs(adapter, sample)
        ranked = _rank_by_correlation(sample, outputs, 4 * _MAX_PERMUTED_COLUMNS)
    plottable = (index for index in ranked if index not in excluded and is_plottable(view, index))
    candidates = list(islice(plottable, _MAX_PERMUTED_COLUMNS))
    if not candidates:
        raise ValueError(
            "No column can be an axis: that needs non-constant numbers, dates or up to "
            f"{MAX_CATEGORY_COUNT} categories. For text, largest_effects shows the top words."
        )
    if len(candidates) <= count:
        return sorted(candidates)

    affordable_rows = FLOP_BUDGET / adapter.estimate_flops_per_row(view) / len(candidates)
    sample_size = int(np.clip(affordable_rows, 40, _MAX_PERMUTED_ROWS))
    sample = view.take_rows(sample_rows(len(view), sample_size))
    # One batch holds the sample, then one copy per candidate with that column shuffled.
    batch_rows = np.tile(np.arange(len(sample)), (len(candidates) + 1, 1))
    permutation = np.random.default_rng(0).permutation(len(sample))
    columns = {}
    for copy_index, index in enumerate(candidates, 1):
        source_rows = batch_rows.copy()
        source_rows[copy_index] = permutation
        columns[index] = sample.get_column(index).array[source_rows.ravel()]
    batch = sample.take_rows(batch_rows.ravel()).replace_columns(columns)
    outputs = _compute_outputs(adapter, batch).reshape(len(batch_rows), -1)
    importances = np.abs(outputs[1:] - outputs[0]).mean(axis=1)
    return sorted(candidates[k] for k in np.argsort(-importances, kind="stable")[:count])


def find_borderline_row(adapter: EstimatorAdapter, view: TableView) -> int:
    """Return the index of the sampled row whose two highest scores are closest."""
    indices = sample_rows(len(view), _MAX_PERMUTED_ROWS)
    scores = _compute_outputs(adapter, view.take_rows(indices))
    margins = np.diff(np.sort(scores)[:, -2:]) if scores.shape[1] > 1 else np.abs(scores)
    return int(indices[margins.argmin()])


def _compute_outputs(adapter: EstimatorAdapter, view: TableView) -> Array:
    """Return a matrix of regression predictions, class scores or one-hot predicted classes."""
    if adapter.classes is None:
        return adapter.predict(view.data)[:, None]
    scores = adapter.predict_scores(view.data)
    if scores is None:
        scores = np.eye(len(adapter.classes))[adapter.predict_codes(view.data)]
    return scores.reshape(len(view), -1)


def _rank_by_correlation(view: TableView, outputs: Array, count: int) -> list[int]:
    """Return the `count` columns most correlated with an output, non-numeric columns first."""
    correlations = np.full(view.column_count, 2.0)
    matrix_indices = slice(view.table.shape[1], None)
    for indices, block in view.get_numeric_table_columns(), (matrix_indices, view.matrix):
        if block.shape[1]:
            block = block if sparse.issparse(block) else np.nan_to_num(block.astype(float))
            with np.errstate(invalid="ignore"):
                correlations[indices] = np.abs([r_regression(block, y) for y in outputs.T]).max(0)
    return np.argsort(-correlations, kind="stable")[:count].tolist()
