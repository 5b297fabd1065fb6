"""A finished run, and the text that distinguishes it from the others."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import joblib

from widemargin.explorer.commands import Command, format_value
from widemargin.explorer.table import READ_OPTIONS, UserFile
from widemargin.io.dataset import Dataset, format_names
from widemargin.report.layout import (
    escape_control_characters,
    format_metric,
    format_number,
    truncate_text,
)
from widemargin.report.text import describe_model
from widemargin.workbench import Evaluation
from widemargin.workbench.validation.significance import has_significant_lead

# The options that a model's name and parameters do not show.
_SETTING_TEMPLATES = {
    "sheet": "sheet {!r}",
    "separator": "separator {}",
    "encoding": "encoding {}",
    "task": "{}",
    "drop": "without {}",
    "use": "with {}",
    "categorical": "{} as categories",
    "text": "{} as free text",
    "class_weight": "{} classes",
    "scale": "scaling {}",
    "seed": "seed {}",
    "folds": "{} folds",
    "split": "split {}",
    "test": "tested on {}",
    "test_sheet": "test sheet {!r}",
    "group": "grouped by {!r}",
    "time": "ordered by {!r}",
    "shuffle": "shuffled",
}


def compute_digest(data: Dataset) -> str:
    return joblib.hash((data.table, data.matrix, data.weights))


@dataclass(frozen=True, eq=False)
class Run:
    """An evaluation, with the `commands` that evaluate and train the same model.

    `data_digest` and `test_digest` identify the contents of the training and the scored data.
    """

    number: int
    evaluation: Evaluation
    options: Mapping[str, Any]
    commands: tuple[Command, Command]
    model_file: UserFile
    data_digest: str
    test_digest: str
    image_urls: dict[str, str] = field(default_factory=dict, repr=False)  # A cache, by plot type.

    @property
    def file_name(self) -> str:
        return self.evaluation.training.data.path.name

    @property
    def model_name(self) -> str:
        training = self.evaluation.training
        prefix = "tuned " if training.settings.tune else ""
        if training.settings.model == "auto":
            prefix = "auto: "
        return prefix + describe_model(training)

    @property
    def title(self) -> str:
        return f"Run {self.number}: {self.model_name} on {truncate_text(self.file_name)}"

    @property
    def comparison_key(self) -> tuple[Any, ...]:
        """A key shared by runs that score the same target on the same rows and folds."""
        result = self.evaluation
        rows = joblib.hash((result.held_out.rows, result.held_out.folds))
        return self.test_digest, rows, result.model.target.name, bool(result.labels)

    def format_metrics(self) -> dict[str, str]:
        """Return the metrics by display name, with the primary one first."""
        metrics, baseline = self.evaluation.metrics, self.evaluation.baseline
        if self.evaluation.labels:
            return {
                "Accuracy": f"{metrics['accuracy']:.2%}",
                "Baseline accuracy": f"{baseline['accuracy']:.2%}",
                "Kappa": format_metric(metrics["kappa"]),
                "Log loss": format_metric(metrics["log_loss"]),
            }
        return {
            "RMSE": format_number(metrics["rmse"]),
            "Baseline RMSE": format_number(baseline["rmse"]),
            "MAE": format_number(metrics["mae"]),
            "R²": format_metric(metrics["r2"]),
        }

    def format_settings(self, runs: Sequence[Run]) -> list[str]:
        """Describe the options, and the data's version if `runs` read several under one name."""
        phrases = [f"target {truncate_text(self.evaluation.model.target.name)!r}"]
        for option, template in _SETTING_TEMPLATES.items():
            if value := self.options.get(option):
                phrase = template.format(_format_setting(option, value))
                phrases.append(escape_control_characters(phrase))
        siblings = [run for run in runs if run._source_key == self._source_key]
        versions = list(dict.fromkeys(run.data_digest for run in siblings))
        if len(versions) > 1 and self.data_digest in versions:
            phrases.append(f"version {versions.index(self.data_digest) + 1} of the data")
        return phrases

    def format_lead(self, runs: Sequence[Run]) -> str:
        """Compare this run with the baseline and with `runs`, which share its `comparison_key`."""
        if not self.evaluation.beats_baseline:
            return "no lead over the baseline"
        best, *others = sorted(runs, key=lambda run: run.evaluation.loss)
        if self is best:
            tied = [str(run.number) for run in others if not best._has_lead_over(run)]
            if tied:
                return f"within sampling error of run {', '.join(tied)}"
            return "best" if others else "beats the baseline"
        relation = "worse than" if best._has_lead_over(self) else "within sampling error of"
        return f"{relation} run {best.number}"

    def _has_lead_over(self, other: Run) -> bool:
        units = self.evaluation.sampling_units
        return has_significant_lead(self.evaluation.held_out, other.evaluation.held_out, units)

    @property
    def _source_key(self) -> tuple[Any, ...]:
        """A key shared by runs whose digests differ only if their files' contents do."""
        names = *READ_OPTIONS, "target", "categorical", "text"
        return self.file_name, *map(self.options.get, names)


def format_differences(runs: Sequence[Run]) -> dict[Run, str]:
    """Describe each run's file and settings, except those that all of `runs` share."""
    phrases = {run: [truncate_text(run.file_name), *run.format_settings(runs)] for run in runs}
    counts = Counter(phrase for run in runs for phrase in set(phrases[run]))
    return {run: ", ".join(p for p in phrases[run] if counts[p] < len(runs)) for run in runs}


def _format_setting(option: str, value: Any) -> str:
    if option == "test":
        return truncate_text(value.path.name)
    if option == "split":
        return f"{100 * value:g}%"
    if isinstance(value, list):
        return format_names(map(truncate_text, value), 12)
    return format_value(value)
