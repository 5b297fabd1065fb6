"""Train on the rows that have a target, and predict the rows where it is missing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array
from widemargin.io.dataset import FileError
from widemargin.workbench.commands.evaluate import Evaluation, evaluate
from widemargin.workbench.commands.predict import predict_columns
from widemargin.workbench.datasets.loading import Source, load_training_data
from widemargin.workbench.model import format_unseen_notes
from widemargin.workbench.preprocessing.targets import get_column, infer_target_name
from widemargin.workbench.progress import Progress, ignore_progress
from widemargin.workbench.result_tables import build_result_table
from widemargin.workbench.settings import Settings

_MAX_COPIED_COLUMNS = 30
# With this many rows, three folds estimate the error well enough.
_MIN_ROWS_FOR_THREE_FOLDS = 5_000


@dataclass(frozen=True)
class Filling:
    """`table` has the rows that lacked a target, and `evaluation` the model's held-out scores."""

    table: pd.DataFrame
    evaluation: Evaluation
    notes: tuple[str, ...]

    @property
    def likely_error(self) -> float:
        """The RMSE on held-out rows, or the error rate for classification."""
        return self.evaluation.loss


def _round_to_error(predicted: Array, error: float) -> dict[str, Array]:
    """Return the prediction and `error`, both rounded to four significant digits of `error`."""
    digits = 3 - math.floor(math.log10(error)) if error else 12
    dtype = np.int64 if digits <= 0 and abs(predicted).max() + error < 1e18 else np.float64
    columns = {"prediction": predicted, "likely_error": np.full(len(predicted), error)}
    return {name: values.round(digits).astype(dtype) for name, values in columns.items()}


def fill(
    data: Source,
    *,
    probabilities: bool = False,
    keep: Sequence[str] = (),
    progress: Progress = ignore_progress,
    **options: Any,
) -> Filling:
    """Train on the rows that have a target, and predict those where it is missing.

    The table has each such row's 1-based number, its columns (or those to `keep`), its
    `prediction` and, for a numeric target, the `likely_error`. `options` are as in `evaluate`.
    """
    progress(0, "reading")
    settings = Settings.from_options(options)
    data = load_training_data(data, settings, keep)
    name, _ = infer_target_name(data, settings)
    if not len(rows := np.flatnonzero(get_column(data, name).isna())):
        problem = "no row lacks the target; mark some with ?, or give a model before the file"
        raise FileError(data.path, problem, column=name)
    folds = 3 if len(data) - len(rows) >= _MIN_ROWS_FOR_THREE_FOLDS else None
    evaluation = evaluate(data, folds=folds, progress=progress, **options)
    model = evaluation.model
    cells = [encoder_cells.take(rows) for encoder_cells in model.features.parse(data)]
    results = predict_columns(model, cells, probabilities)
    if not evaluation.labels:
        results = _round_to_error(results["prediction"], evaluation.loss)
    if not keep and len(data.table.columns) <= _MAX_COPIED_COLUMNS:
        keep = [column for column in data.table.columns if column != name]
    table = build_result_table(data, keep, results, rows)
    return Filling(
        table, evaluation, (*evaluation.notes, *format_unseen_notes(model.count_unseen(cells)))
    )
