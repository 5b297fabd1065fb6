"""Report the training rows that have outliers, and replace erroneous regression targets."""

from dataclasses import replace
from functools import partial

import numpy as np

from widemargin.core.arrays import Array
from widemargin.io.dataset import format_names
from widemargin.workbench.formatting import format_count
from widemargin.workbench.model import Features
from widemargin.workbench.preprocessing.encoders import Cells, Dates, Numbers, SparseNumbers
from widemargin.workbench.preprocessing.encoders.outliers import (
    MIN_ROWS,
    OutlierRule,
    find_inlier_range,
    is_placeholder,
)
from widemargin.workbench.problem import Problem

_EXAMPLE_COUNT = 3
_TARGET_GAP = 20  # In inlier ranges. It is wider than for inputs, as these values are replaced.
_MAX_ISOLATED_TARGETS = 2
_MAX_ERROR_FRACTION = 0.02


def _find_cells(rule: OutlierRule, cells: Cells) -> tuple[Array, Array, Array]:
    """Return the row, column and value of each outlier."""
    rows, columns = rule.find_outliers(cells.values).nonzero()
    return rows, columns, cells.values[rows, columns]


def _describe_inputs(problem: Problem, features: Features) -> tuple[Array, list[str]]:
    """Return the indices of the rows that have an outlier among their numeric inputs, and notes."""
    outlier_rows = [np.empty(0, np.intp)]
    notes: list[str] = []
    other_names: list[str] = []
    for index, encoder in enumerate(features.encoders):
        names = encoder.columns or problem.data.matrix_columns
        match encoder:
            case Numbers(outliers=OutlierRule() as rule):
                rows, columns, values = problem.find_cells(index, partial(_find_cells, rule))
                outlier_rows.append(rows)
                cells = zip(problem.rows[rows[:_EXAMPLE_COUNT]], columns, values, strict=False)
                if examples := [f"{v:g} in {names[k]!r} (row {row + 1:,})" for row, k, v in cells]:
                    notes.append(
                        f"Clipped, with the excess as a separate feature: "
                        f"{format_count(len(rows), 'outlier')}; check {', '.join(examples)}."
                    )
            case Dates(outliers=OutlierRule()):
                other_names += names
            case SparseNumbers(outliers=OutlierRule() as rule):
                other_names += [
                    names[k] for k in encoder.used_columns[np.unique(rule.tail_columns)]
                ]
    if other_names:
        notes.append(
            "Clipped, with the excess as a separate feature: "
            f"outliers in {format_names(other_names)}."
        )
    return np.concatenate(outlier_rows), notes


def _find_target_errors(y: Array, input_outlier_rows: Array) -> tuple[Array, Array]:
    """Return the indices of the extreme targets, and of those that are errors, not a tail."""
    low, high = find_inlier_range(y, _TARGET_GAP, np.inf)
    extreme = np.flatnonzero((y < low) | (y > high))
    low, high = find_inlier_range(y, max_distance=np.inf)
    codes = [end for end in (y.min(), y.max()) if is_placeholder(end) and not low <= end <= high]
    coded = np.flatnonzero(np.isin(y, codes))
    others = np.setdiff1d(extreme, coded)
    if len(others) > _MAX_ISOLATED_TARGETS:  # Large inputs explain large targets.
        others = np.setdiff1d(others, input_outlier_rows)
        if len(others) > min(_MAX_ERROR_FRACTION * len(y), MIN_ROWS):
            others = others[:0]
    return np.union1d(extreme, coded), np.union1d(coded, others)


def format_targets(problem: Problem, rows: Array) -> str:
    examples = [f"{problem.y[k]:g} (row {problem.rows[k] + 1:,})" for k in rows[:_EXAMPLE_COUNT]]
    count = format_count(len(rows), "outlier")
    return f"{count} in {problem.target.name!r}; check {', '.join(examples)}"


def _has_checked_target(problem: Problem) -> bool:
    return not problem.labels and len(problem) >= MIN_ROWS and problem.settings.scale != "none"


def find_erroneous_targets(problem: Problem) -> Array:
    """Return the indices of the regression targets that `treat_outliers` would replace."""
    no_rows = np.empty(0, np.intp)
    if not _has_checked_target(problem) or not len(_find_target_errors(problem.y, no_rows)[0]):
        return no_rows
    features, _ = problem.draw_sample()[0].fit_features()
    return _find_target_errors(problem.y, _describe_inputs(problem, features)[0])[1]


def replace_with_median(y: Array, errors: Array) -> Array:
    """Return a copy of `y` with the median of the other values at the indices `errors`."""
    y = y.copy()
    y[errors] = np.median(np.delete(y, errors))
    return y


def treat_outliers(problem: Problem, features: Features) -> tuple[Problem, list[str]]:
    """Return `problem` with the median for each erroneous regression target, and notes.

    `features` holds the fitted encoders, which have clipped the inputs.
    """
    input_rows, notes = _describe_inputs(problem, features)
    if not _has_checked_target(problem):
        return problem, notes
    extreme, errors = _find_target_errors(problem.y, input_rows)
    if len(kept := np.setdiff1d(extreme, errors)):
        notes.append(f"Used as given: {format_targets(problem, kept)}.")
    if not len(errors):
        return problem, notes
    listing = format_targets(problem, errors)
    notes.append(f"Replaced by the median in training: {listing}.")
    return replace(problem, y=replace_with_median(problem.y, errors)), notes
