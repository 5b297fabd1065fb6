"""Anomaly detection with a one-class SVM, on the same preprocessing as the models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array
from widemargin.core.certificate import Certificate
from widemargin.core.sampling import sample_stratified
from widemargin.estimators.one_class import OneClassSVM
from widemargin.io.dataset import Dataset
from widemargin.workbench.datasets.loading import Source
from widemargin.workbench.progress import Progress, ignore_progress
from widemargin.workbench.result_tables import build_result_table
from widemargin.workbench.settings import Settings
from widemargin.workbench.unsupervised import load_unlabeled

_MAX_FITTED_ROWS = 20_000  # A sample suffices to fit the boundary. All rows are scored.


@dataclass(frozen=True)
class Outliers:
    """`table` has each row's `outlier` (1 or 0) and `score`, from 0 (typical) to 1 (isolated).

    `worst` has the indices of the outliers, most anomalous first, and `columns` the inputs.
    """

    data: Dataset = field(repr=False)
    table: pd.DataFrame = field(repr=False)
    worst: Array
    columns: tuple[str, ...]
    certificate: Certificate
    notes: tuple[str, ...]


def outliers(
    data: Source,
    *,
    share: float = 0.05,
    keep: Sequence[str] = (),
    progress: Progress = ignore_progress,
    **options: Any,
) -> Outliers:
    """Flag the fraction `share` of the rows that a one-class SVM finds most anomalous.

    `options` are `gamma`, `device` and the fields of `Settings` that concern columns, where
    `target` names a column to exclude.
    """
    if not 0 < share < 1:
        raise ValueError(f"--share must lie between 0 and 1, such as 0.05, not {share:g}")
    progress(0, "reading")
    settings = Settings.from_options(options)
    inputs, _, X = load_unlabeled(data, keep, settings)
    progress(0.3, "training")
    rows = sample_stratified(inputs.weights, _MAX_FITTED_ROWS, settings.seed)
    # With a small nu, the boundary would extend to enclose the outliers themselves.
    svm = OneClassSVM(nu=0.5, device=settings.device).set_params(**settings.parameters)
    svm.fit(X[rows], sample_weight=inputs.weights[rows])
    progress(0.7, "scoring")
    density = svm.score_samples(X)
    self_contributions = np.ravel(svm.dual_coef_.sum(axis=0))
    # Exclude each support vector's contribution to its own score.
    density[rows[svm.support_]] -= self_contributions
    scores = (1 - density / max(density.max(), 1e-300)).clip(0, 1)
    worst = np.argsort(density, kind="stable")[: max(round(share * len(scores)), 1)]
    flags = np.isin(np.arange(len(scores)), worst).astype(np.int8)
    table = build_result_table(inputs.data, keep, {"outlier": flags, "score": scores}, inputs.rows)
    used = {name for group in inputs.groups for name in group.columns}
    columns = tuple(name for name in inputs.data.table.columns if name in used)
    return Outliers(inputs.data, table, worst, columns, svm.certificate_, inputs.notes)
