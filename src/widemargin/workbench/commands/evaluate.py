"""Score models on held-out rows.

All learning, from the encoders to the tuning, happens inside `fit`, which receives only the
training rows of a fold.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from widemargin.core.arrays import Array
from widemargin.core.certificate import Certificate
from widemargin.io.dataset import Dataset
from widemargin.workbench.commands.train import Training, fit_problem
from widemargin.workbench.datasets.loading import AnyPath, Source
from widemargin.workbench.estimators import Baseline
from widemargin.workbench.model import Model, Outputs, UnseenCounts, format_unseen_notes
from widemargin.workbench.outlier_handling import (
    find_erroneous_targets,
    replace_with_median,
)
from widemargin.workbench.preprocessing.target_types import Classes
from widemargin.workbench.problem import Problem
from widemargin.workbench.problem_loading import open_problem
from widemargin.workbench.progress import Progress, create_subtask_progress, ignore_progress
from widemargin.workbench.settings import Settings
from widemargin.workbench.splitter import Splitting
from widemargin.workbench.validation.metrics import (
    ClassMetrics,
    HeldOut,
    compute_class_metrics,
    compute_classification_metrics,
    compute_confusion_matrix,
    compute_regression_metrics,
)
from widemargin.workbench.validation.plans import ValidationPlan, plan_validation
from widemargin.workbench.validation.significance import assign_sampling_units, has_significant_lead

_MAX_BALANCED_FRACTION = 0.75  # A majority class with a larger fraction makes the data imbalanced.


@dataclass(frozen=True)
class Evaluation:
    """The performance of a model on held-out rows.

    Attributes
    ----------
    training : Training
        The model fitted on all training rows, with its effects and its search.
    tested : Dataset
        The data that `held_out.rows` index: the test file, or else the training file.
        On a cluster it has only the target's column.
    method : str
        A description of the validation method.
    labels : tuple of str
        The classes, with any that only the test file has last. Empty for regression.
    held_out : HeldOut
        Each scored row's prediction, scores and probabilities.
    sampling_units : ndarray or None
        The group or period of each scored row, for standard errors. None if rows are independent.
    metrics, baseline : dict
        The scores of the model, and of always predicting the most frequent class or the mean.
    beats_baseline : bool
        Whether the model's lead over the baseline exceeds sampling error.
    overlap_count : int
        How many rows of the test file repeat a training row, beyond chance.
    classes : tuple of ClassMetrics
        Empty for regression.
    confusion : ndarray or None
        A row for each actual class, and a column for each predicted one.
    certificates : tuple of Certificate
        One for each exact fit that was scored or kept.
    chosen : tuple of str
        The name of the model selected in each fold.
    notes, warnings : tuple of str
        The decisions that were inferred from the data, and the reasons to distrust the model.
    """

    training: Training
    tested: Dataset = field(repr=False)
    method: str
    labels: tuple[str, ...]
    held_out: HeldOut = field(repr=False)
    sampling_units: Array | None = field(repr=False)
    metrics: dict[str, float]
    baseline: dict[str, float]
    beats_baseline: bool
    overlap_count: int
    classes: tuple[ClassMetrics, ...]
    confusion: Array | None
    certificates: tuple[Certificate, ...]
    chosen: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def model(self) -> Model:
        return self.training.model

    @property
    def splitting(self) -> Splitting:
        """How the rows were split, and why."""
        return self.training.splitting

    @property
    def certificate(self) -> Certificate | None:
        """The worst of `certificates`."""
        return max(
            self.certificates, key=lambda c: (not c.converged, c.kkt_violation), default=None
        )

    @property
    def loss(self) -> float:
        """The error rate, or the RMSE for regression."""
        return _get_loss(self.metrics)


def _get_loss(metrics: dict[str, float]) -> float:
    return metrics["rmse"] if "rmse" in metrics else 1 - metrics["accuracy"]


def _create_held_out(model: Model, tested: Problem, outputs: Outputs, fold: int) -> HeldOut:
    # A fold's model may lack some of the classes.
    if isinstance(model.target, Classes) and model.target.labels != tested.labels:
        label_indices = {label: k for k, label in enumerate(tested.labels)}
        columns = np.array([label_indices[label] for label in model.target.labels])
        scores = np.full((len(tested), len(label_indices)), -np.inf)
        probabilities = np.zeros_like(scores)
        scores[:, columns], probabilities[:, columns] = outputs.scores, outputs.probabilities
        outputs = Outputs(columns[outputs.predicted], scores, probabilities)
    return HeldOut(tested.rows, np.full(len(tested), fold), tested.weights, tested.y, *outputs)


def _predict_baseline(plan: ValidationPlan) -> HeldOut:
    problem, tested = plan.problem, plan.tested
    # The model is trained without erroneous targets, so the baseline is too.
    y = replace_with_median(problem.y, find_erroneous_targets(problem))
    fold_results = []
    for fold, (training, rows) in enumerate(plan.splits):
        constant = Baseline().fit(None, y[training], problem.weights[training]).constant
        if tested.labels:
            priors = np.pad(constant, (0, len(tested.labels) - len(constant)))
            probabilities = np.broadcast_to(priors, (len(rows), len(priors)))
            outputs = Outputs(np.full(len(rows), priors.argmax()), probabilities=probabilities)
        else:
            outputs = Outputs(np.full(len(rows), constant))
        fields = tested.rows[rows], np.full(len(rows), fold), tested.weights[rows], tested.y[rows]
        fold_results.append(HeldOut(*fields, *outputs))
    return HeldOut.concatenate(fold_results)


def _format_baseline_warning(
    metrics: dict[str, float], baseline: dict[str, float], settings: Settings
) -> str:
    description = "the mean" if "rmse" in metrics else "the most frequent class"
    advice = " Is it the right --target?" if settings.target is None else ""
    if settings.class_weight:
        advice = " Class weights give up accuracy for recall: see the balanced accuracy."
    elif baseline.get("accuracy", 0) > _MAX_BALANCED_FRACTION:
        advice = " To find more of the rare classes, try --class-weight balanced."
    if _get_loss(metrics) < _get_loss(baseline) * (1 - 1e-9):
        description += ": its lead is within sampling error"
    return f"The model does not beat the baseline of always predicting {description}.{advice}"


def _get_sampling_units(plan: ValidationPlan) -> Array | None:
    """Return the independent unit of each scored row, in the order of `HeldOut.rows`."""
    rows = np.sort(np.concatenate([validation for _, validation in plan.splits]))
    return assign_sampling_units(plan.tested.splitter.take(rows))


def run_validation(plan: ValidationPlan, settings: Settings, progress: Progress) -> Evaluation:
    problem = replace(plan.problem, settings=settings)
    labels = plan.tested.labels
    fold_count = len(plan.splits)
    fit_count = fold_count + 1 if fold_count > 1 else 1
    fold_results, certificates, chosen = [], [], []
    for fold, (training_rows, test_rows) in enumerate(plan.splits):
        title = f"fold {fold + 1} of {fold_count}" if fold_count > 1 else ""
        fold_progress = create_subtask_progress(progress, fold, fit_count, title)
        training = fit_problem(
            problem.take(training_rows), fold_progress, with_effects=fold_count == 1
        )
        fold_progress(0.9, "scoring")
        tested = plan.tested.take(test_rows)
        outputs, unseen = tested.predict(training.model)
        fold_results.append(_create_held_out(training.model, tested, outputs, fold))
        certificates.append(training.certificate)
        chosen.append(training.choice.name)
    if fold_count > 1:
        final_progress = create_subtask_progress(progress, fold_count, fit_count, "all rows")
        training = fit_problem(problem, final_progress)
        unseen = UnseenCounts()
        certificates.append(training.certificate)

    held_out = HeldOut.concatenate(fold_results)
    baseline_held_out = _predict_baseline(plan)
    is_forward = plan.tested.splitter.times is not None
    metrics, baseline = (
        compute_classification_metrics(predictions)
        if labels
        else compute_regression_metrics(predictions, baseline_held_out, is_forward=is_forward)
        for predictions in (held_out, baseline_held_out)
    )
    warnings = plan.warnings
    units = _get_sampling_units(plan)
    beats_baseline = has_significant_lead(held_out, baseline_held_out, units)
    if not beats_baseline:
        warnings += (_format_baseline_warning(metrics, baseline, settings),)
    progress(1, "done")
    return Evaluation(
        training,
        plan.tested.data,
        plan.method,
        labels,
        held_out,
        units,
        metrics,
        baseline,
        beats_baseline,
        plan.overlap_count,
        compute_class_metrics(held_out, labels) if labels else (),
        compute_confusion_matrix(held_out, len(labels)) if labels else None,
        tuple(filter(None, certificates)),
        tuple(chosen),
        tuple(dict.fromkeys([*training.notes, *plan.notes, *format_unseen_notes(unseen)])),
        warnings,
    )


def evaluate(
    data: Source,
    test: Source | None = None,
    *,
    folds: int | None = None,
    split: float | None = None,
    test_labels: AnyPath | None = None,
    test_sheet: str | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Evaluation:
    """Score a model by 10-fold cross-validation, or by other folds, a split or a test file.

    Groups and duplicates stay in one fold, and a time series gets forward validation. The options
    `group`, `time` and `shuffle` override that.

    Parameters
    ----------
    data : path, Dataset or DataFrame
        The training rows. A path may name a directory.
    test : path, Dataset or DataFrame, optional
        Rows to score on. Columns match by name, and labels by value.
    folds : int, optional
        The number of folds.
    split : float, optional
        The fraction or percentage of the rows to train on; the rest are scored.
    test_labels, test_sheet : optional
        As `labels` and `sheet` in `Settings`, for the test file.
    progress : callable, optional
        Takes the completed fraction and the next step's name. If it raises, the work stops.
    **options
        The fields of `Settings` and the estimator's parameters, such as `model="svm", C=10`.
    """
    progress(0, "reading")
    settings = Settings.from_options(options)
    with open_problem(data, settings) as problem:
        plan = plan_validation(problem, test, test_labels, test_sheet, folds, split)
        return run_validation(plan, settings, progress)
