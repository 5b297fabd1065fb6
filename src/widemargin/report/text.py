"""The reports of the supervised commands: train, evaluate, compare and fill."""

from collections import Counter

import numpy as np

from widemargin.core.certificate import Certificate
from widemargin.report.layout import (
    LINE_WIDTH,
    Block,
    Page,
    create_field,
    create_page,
    create_table,
    format_metric,
    format_number,
    truncate_text,
)
from widemargin.workbench import Classes, Comparison, Evaluation, Filling, Training
from widemargin.workbench.formatting import format_count

_MAX_CLASS_COUNT = 30  # With more classes, the tables list only the worst entries.
_WORST_ENTRY_COUNT = 10
_MAX_EFFECT_COUNT = 6


def _format_header(training: Training, notes: tuple[str, ...]) -> Block:
    target = training.model.target
    task = format_count(len(target.labels), "class") if isinstance(target, Classes) else "a number"
    rows = f"{format_count(training.n_read, 'row')} read, {training.n_used:,} used in training"
    inputs = format_count(training.n_inputs, "column")
    return (
        create_field("Data", f"{training.data.path.name}: {rows}")
        + create_field("Target", f"{truncate_text(target.name)!r} ({task}), from {inputs}")
        + create_field("Notes", *notes)
    )


def describe_model(training: Training) -> str:
    """Return the model's name and hyperparameters."""
    parameters = ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in training.choice.parameters.items()
    )
    return f"{training.choice.name} ({parameters})" if parameters else training.choice.name


def _format_model(training: Training) -> Block:
    lines = [f"{describe_model(training)}, trained in {training.seconds:.2f} s"]
    if candidates := training.choice.candidates:
        count, rows = (
            format_count(len(candidates), "candidate"),
            format_count(candidates[-1].n_rows, "row"),
        )
        lines.append(f"The best of {count}, tried on {rows} (--model changes it).")
    return create_field("Model", *lines)


def _format_splitting(training: Training) -> Block:
    return create_field("Folds", training.splitting.reason)


def _format_effects(training: Training) -> Block:
    effects = training.effects[:_MAX_EFFECT_COUNT]
    if not effects:
        return []
    output = repr(truncate_text(training.model.target.name))
    if effects[0].label is not None:
        output = "a class's " + ("log odds" if training.choice.name == "logistic" else "score")
    rows = []
    for effect in effects:
        size = ("+" if effect.size > 0 else "") + format_number(effect.size)
        label = "" if effect.label is None else f"for {truncate_text(effect.label)}"
        rows.append(
            (f"  {truncate_text(effect.column)}", truncate_text(effect.change, 44), size, label)
        )
    return create_table(rows, (0, 1, 3), title=f"Largest effects on {output}", has_header=False)


def format_certificate(worst: Certificate | None, fit_count: int = 1) -> Block:
    if worst is None:
        return []
    title = f"Certificate (the worst of {fit_count} fits)" if fit_count > 1 else "Certificate"
    status = "converged" if worst.converged else f"NOT converged ({worst.reason})"
    gap = "none (indefinite kernel)" if worst.duality_gap is None else f"{worst.duality_gap:.3g}"
    values = f"objective {worst.objective:.8g}, duality gap {gap}"
    return [f"{title}: {status}", f"  {values}, KKT violation {worst.kkt_violation:.3g}"]


def _format_metrics(result: Evaluation) -> Block:
    metrics, baseline = result.metrics, result.baseline
    if result.confusion is None:
        std = metrics["rmse_std"]
        spread = "" if np.isnan(std) else f" +/- {format_number(std, 3)} over folds"
        baseline_errors = (
            f"RMSE {format_number(baseline['rmse'])}, MAE {format_number(baseline['mae'])}"
        )
        lines = {
            "RMSE": format_number(metrics["rmse"]) + spread,
            "MAE": format_number(metrics["mae"]),
            "R2": f"{format_metric(metrics['r2'])}, "
            f"correlation {format_metric(metrics['correlation'])}",
            "Baseline": f"{baseline_errors}, from the mean",
            "Relative": "absolute error "
            f"{format_metric(metrics['relative_absolute_error'], '.1%')}, "
            f"root squared error {format_metric(metrics['root_relative_squared_error'], '.1%')}",
        }
    else:
        std = metrics["accuracy_std"]
        spread = "" if np.isnan(std) else f", +/- {std:.2%} over folds"
        correct, total = (
            format_number(result.confusion.trace()),
            format_number(result.confusion.sum()),
        )
        lines = {
            "Accuracy": f"{metrics['accuracy']:.2%} ({correct} of {total}){spread}",
            "Baseline": f"{baseline['accuracy']:.2%}, from the majority class",
            "Balanced": f"{metrics['balanced_accuracy']:.2%}, the mean of the classes' recalls",
            "Kappa": format_metric(metrics["kappa"]),
            "Log loss": f"{metrics['log_loss']:.3f}",
        }
        if not result.training.settings.class_weight:
            del lines["Balanced"]
    return [field for title, line in lines.items() for field in create_field(title, line)]


def _format_class_metrics(result: Evaluation) -> Block:
    classes = list(result.classes)
    header = ["Class", "Rows", "Precision", "Recall", "F", "MCC", "ROC area", "PR area"]
    if len(classes) > _MAX_CLASS_COUNT:
        classes = sorted(classes, key=lambda c: np.nan_to_num(c.f1))[:_WORST_ENTRY_COUNT]
        header[0] = "Weakest classes (--json has all)"
    rows = []
    for c in classes:
        scores = c.precision, c.recall, c.f1, c.mcc, c.roc_area, c.pr_area
        rows.append([truncate_text(c.label), format_number(c.count), *map(format_metric, scores)])
    return create_table([header, *rows]) if rows else []


def _format_confusion_matrix(result: Evaluation) -> Block:
    counts = result.confusion
    if counts is None:
        return []
    names = [truncate_text(label) for label in result.labels]
    if len(names) > _MAX_CLASS_COUNT:
        errors = counts - np.diag(counts.diagonal())
        largest = np.argsort(-errors, axis=None, kind="stable")[:_WORST_ENTRY_COUNT]
        cells = zip(*np.unravel_index(largest, counts.shape), strict=True)
        pairs = [
            (format_number(counts[i, j]), f"{names[i]} as {names[j]}")
            for i, j in cells
            if errors[i, j]
        ]
        title = "Confusion matrix: the most frequent errors"
        return create_table(pairs, left_columns=(1,), title=title, has_header=False)
    header = names
    if sum(len(name) + 2 for name in names) > LINE_WIDTH - 30 and max(map(len, names)) > 3:
        header = [str(k + 1) for k in range(len(names))]  # The names do not fit in the header.
        counts_width = sum(max(len(format_number(count)), 2) + 2 for count in counts.max(axis=0))
        name_width = max(LINE_WIDTH - 3 - counts_width, 12)
        names = [f"{k:>2} {truncate_text(name, name_width)}" for k, name in enumerate(names, 1)]
    rows = [(name, *map(format_number, row)) for name, row in zip(names, counts, strict=True)]
    title = "Confusion matrix (rows: actual, columns: predicted)"
    return create_table([("", *header), *rows], title=title)


def build_evaluation_page(result: Evaluation) -> Page:
    training = result.training
    method = [f"{format_count(len(result.held_out.rows), 'row')} {result.method}"]
    if len(result.chosen) > 1 and training.choice.candidates:
        counts = ", ".join(f"{name} {n}" for name, n in Counter(result.chosen).most_common())
        method.append(f"Each fold chose and tuned its own model: {counts}.")
    return create_page(
        _format_header(training, result.notes)
        + _format_model(training)
        + create_field("Scored", *method)
        + _format_splitting(training),
        _format_metrics(result) + create_field("Warning", *result.warnings),
        _format_class_metrics(result),
        _format_confusion_matrix(result),
        _format_effects(training),
        format_certificate(result.certificate, len(result.certificates)),
    )


def build_training_page(training: Training) -> Page:
    header = _format_header(training, training.notes) + _format_model(training)
    if training.choice.candidates or training.splitting.strategy != "shuffle":
        header += _format_splitting(training)
    return create_page(header, _format_effects(training), format_certificate(training.certificate))


# The heading and format specifier of each metric. Those without a specifier have the target's unit.
_REGRESSION_COLUMNS = {
    "rmse": ("RMSE", ""),
    "rmse_std": ("+/-", ""),
    "mae": ("MAE", ""),
    "r2": ("R2", ".3f"),
    "correlation": ("Correlation", ".3f"),
}
_CLASSIFICATION_COLUMNS = {
    "accuracy": ("Accuracy", ".2%"),
    "accuracy_std": ("+/-", ".2%"),
    "kappa": ("Kappa", ".3f"),
    "log_loss": ("Log loss", ".3f"),
}


def build_comparison_page(result: Comparison) -> Page:
    best = result.leading_evaluation
    columns = _CLASSIFICATION_COLUMNS if best.labels else _REGRESSION_COLUMNS

    def format_cells(metrics: dict[str, float]) -> list[str]:
        specs = ((metrics[key], spec) for key, (_, spec) in columns.items())
        return [
            format_metric(value, spec) if spec else format_number(value) for value, spec in specs
        ]

    headings = [heading for heading, _ in columns.values()]
    rows = [["Model", *headings, ""], ["baseline", *format_cells(result.baseline), ""]]
    best_names = [name for name in result.tied if result.evaluations[name].beats_baseline]
    models = []
    for name, evaluation in result.evaluations.items():
        remark = "" if evaluation.beats_baseline else "no better than the baseline"
        if name in best_names:
            remark = "best" if len(best_names) == 1 else "tied for best"
        rows.append([name, *format_cells(evaluation.metrics), remark])
        models.append(
            ("auto chose " if name == "auto" else "") + describe_model(evaluation.training)
        )
    method = (
        f"{format_count(len(best.held_out.rows), 'row')} {best.method}, the same for every model"
    )
    return create_page(
        _format_header(best.training, best.notes)
        + create_field("Scored", method)
        + _format_splitting(best.training),
        create_table(rows, (0, len(columns) + 1)) + create_field("Warning", *best.warnings),
        create_field("Models", *models),
    )


def build_filling_page(result: Filling) -> Page:
    evaluation = result.evaluation
    error = f"about +/- {format_number(result.likely_error, 3)} (the RMSE {evaluation.method})"
    if evaluation.labels:
        error = f"{result.likely_error:.1%} of labeled rows are misclassified {evaluation.method}"
    return create_page(
        _format_header(evaluation.training, result.notes)
        + _format_model(evaluation.training)
        + _format_splitting(evaluation.training)
        + create_field("Filled", f"{format_count(len(result.table), 'row')}; likely error: {error}")
        + create_field("Warning", *evaluation.warnings)
    )
