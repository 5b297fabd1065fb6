"""Fit the preprocessing and a model on the training rows only."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from widemargin.core.arrays import Array
from widemargin.core.certificate import Certificate
from widemargin.io.dataset import Dataset, format_names
from widemargin.workbench.datasets.loading import Source
from widemargin.workbench.effects import Effect, compute_effects
from widemargin.workbench.estimators import Baseline
from widemargin.workbench.model import Model
from widemargin.workbench.model_selection import Choice, select_model
from widemargin.workbench.outlier_handling import treat_outliers
from widemargin.workbench.preprocessing.encoders.numbers import compute_moments
from widemargin.workbench.preprocessing.target_types import Classes, Quantity
from widemargin.workbench.preprocessing.targets import drop_absent_classes
from widemargin.workbench.preprocessing.value_matching import format_value, match_values
from widemargin.workbench.problem import Problem, RowEncoder
from widemargin.workbench.problem_loading import open_problem
from widemargin.workbench.progress import Progress, create_subtask_progress, ignore_progress
from widemargin.workbench.settings import Settings
from widemargin.workbench.splitter import Splitting, rescale_sample_weights
from widemargin.workbench.validation.calibration import Calibration, fit_classifier

# An automatic kernel fit on more rows would take minutes.
MAX_KERNEL_ROWS = 2**16
MAX_DISTRIBUTED_KERNEL_ROWS = 2**18


@dataclass(frozen=True)
class Training:
    """A trained model and a record of its training.

    Attributes
    ----------
    model : Model
        What `widemargin.save` stores.
    data : Dataset
        All rows that were read; on a cluster, the sample on which the encoders were fitted.
    rows : ndarray
        The indices in `data` of the rows that were used.
    n_read, n_used : int
        How many rows were read, and how many the model was trained on.
    settings : Settings
        The options that were given.
    splitting : Splitting
        How rows are split for scoring, tuning and calibration, and why.
    choice : Choice
        The selected model, and the candidates of the search.
    effects : tuple of Effect
        For a linear model, the strongest first.
    seconds : float
        The time taken to encode, choose and fit.
    notes : tuple of str
        The decisions that were inferred from the data.
    """

    model: Model
    data: Dataset = field(repr=False)
    rows: Array = field(repr=False)
    n_read: int
    n_used: int
    settings: Settings
    splitting: Splitting
    choice: Choice
    effects: tuple[Effect, ...]
    seconds: float
    notes: tuple[str, ...]

    @property
    def n_inputs(self) -> int:
        """The number of input columns that the model reads."""
        count = len(self.model.columns) + len(self.data.matrix_columns)
        return count if self.model.target.name in self.data.table else count - 1

    @property
    def certificate(self) -> Certificate | None:
        """The optimality certificate; None for gradient descent, which has none."""
        return getattr(self.model.estimator, "certificate_", None)


def _compute_class_weights(problem: Problem) -> Array:
    """Return each row's factor from `class_weight`."""
    class_weight = problem.settings.class_weight
    labels = problem.labels
    if class_weight is None:
        return np.ones(len(problem))
    if not labels:
        raise ValueError("--class-weight needs classes, but the target is continuous")
    if isinstance(class_weight, str):
        if class_weight != "balanced":
            raise ValueError(f"class_weight must be 'balanced' or a mapping, not {class_weight!r}")
        totals = np.bincount(problem.y, problem.weights)
        return totals.sum() / np.count_nonzero(totals) / totals[problem.y]
    factors = np.ones(len(labels))
    indices = match_values([format_value(label) for label in class_weight], labels)
    for (label, weight), index in zip(class_weight.items(), indices, strict=True):
        if index < 0:
            raise ValueError(
                f"--class-weight names {label!r}; the classes are {format_names(labels)}"
            )
        if not 0 < weight < np.inf:
            raise ValueError(f"--class-weight must be above zero, but {label!r} has {weight}")
        factors[index] = weight
    return factors[problem.y]


def _encode_target(problem: Problem, weights: Array) -> tuple[Classes | Quantity, Array]:
    """Return the target, and its values as consecutive class indices or standardized numbers."""
    if isinstance(target := problem.target, Classes):
        return drop_absent_classes(target, problem.y)
    center, scale = (float(moment[0]) for moment in compute_moments(problem.y[:, None], weights))
    return Quantity(target.name, center, scale), (problem.y - center) / scale


def _fit_chosen(
    choice: Choice, problem: Problem, encode_rows: RowEncoder, y: Array, weights: Array
) -> tuple[Calibration, list[str]]:
    """Fit the chosen estimator, and return its calibration and notes."""
    settings, splitter = problem.settings, problem.splitter
    rows = np.arange(len(y))
    notes = []
    max_rows = MAX_KERNEL_ROWS if settings.cluster is None else MAX_DISTRIBUTED_KERNEL_ROWS
    if settings.model == "auto" and choice.name == "svm" and len(y) > max_rows:
        rows, splitter = splitter.subsample(y, max_rows, max_rows // 100)
        y, weights = y[rows], rescale_sample_weights(y, weights, rows)
        notes.append(f"The SVM is fitted to a sample of {len(y):,} rows (--model svm uses all).")
    estimator = choice.estimator
    if not is_classifier(estimator):
        estimator.fit(encode_rows(rows), y, sample_weight=weights)
        return Calibration(), notes
    class_weights = np.ones(y.max() + 1)
    class_weights[y] = _compute_class_weights(problem)[rows]
    calibration = fit_classifier(
        estimator, lambda indices: encode_rows(rows[indices]), y, weights, class_weights, splitter
    )
    return calibration, notes


def fit_problem(problem: Problem, progress: Progress, *, with_effects: bool = True) -> Training:
    progress(0, "encoding")
    start_time = time.perf_counter()
    settings = problem.settings
    sample, sample_indices = problem.draw_sample()
    features, X = sample.fit_features()
    problem, outlier_notes = treat_outliers(problem, features)
    weights = problem.weights * _compute_class_weights(problem)
    target, y = _encode_target(problem, weights)
    if settings.is_tuned:  # Makes the search range of C independent of the scale of the weights.
        weights = weights / weights.mean()

    calibration, fit_notes = Calibration(), list[str]()
    if y.min() == y.max():  # A fold of a very small file may have a constant target.
        choice = Choice("baseline", Baseline().fit(X, y, weights))
    else:
        sample_weights = rescale_sample_weights(y, weights, sample_indices)
        search_progress = create_subtask_progress(progress, 0, 2)
        choice = select_model(
            X, y[sample_indices], sample_weights, sample.splitter, settings, search_progress
        )
        progress(0.5, "training")
        encode_rows = problem.create_row_encoder(features, X)
        calibration, fit_notes = _fit_chosen(choice, problem, encode_rows, y, weights)
    model = Model(problem.layout, target, features, choice.estimator, *calibration)
    return Training(
        model,
        sample.data,
        sample.rows,
        n_read=len(problem.data),
        n_used=len(problem),
        settings=settings,
        splitting=problem.splitting,
        choice=choice,
        seconds=time.perf_counter() - start_time,
        effects=compute_effects(model, X, sample.data) if with_effects else (),
        notes=(*sample.notes, *outlier_notes, *fit_notes),
    )


def train(data: Source, *, progress: Progress = ignore_progress, **options: Any) -> Training:
    """Train on every row that has a target. `.model` predicts, and can be saved.

    `data` is the path of a file or directory, a Dataset or a DataFrame. `options` are the fields of
    `Settings` and the estimator's parameters, such as `C=10`.
    """
    progress(0, "reading")
    settings = Settings.from_options(options)
    with open_problem(data, settings) as problem:
        return fit_problem(problem, progress)
