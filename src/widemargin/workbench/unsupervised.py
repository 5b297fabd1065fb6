"""Load and encode a table without a target."""

from collections.abc import Sequence
from dataclasses import replace

from widemargin.core.arrays import Matrix
from widemargin.io.dataset import LABEL_COLUMN, FileError
from widemargin.workbench.datasets.loading import Source, load_training_data, resolve_column_name
from widemargin.workbench.model import Features
from widemargin.workbench.problem import Inputs, build_inputs
from widemargin.workbench.settings import Settings


def load_unlabeled(
    source: Source, keep: Sequence[str], settings: Settings
) -> tuple[Inputs, Features, Matrix]:
    """Return the inputs, the fitted encoders and the encoded rows, excluding any label column."""
    data = load_training_data(source, settings, keep)
    if len(data) < 3:
        raise FileError(data.path, "at least three rows are needed")
    label_column = LABEL_COLUMN if data.layout.width and LABEL_COLUMN in data.table else None
    label_column = resolve_column_name(data, settings.target) if settings.target else label_column
    inputs = build_inputs(data, settings, label_column)
    if label_column is None and not data.layout.width:
        note = "No column is taken as a label (--target NAME sets one aside)."
        inputs = replace(inputs, notes=(note, *inputs.notes))
    return inputs, *inputs.fit_features()
