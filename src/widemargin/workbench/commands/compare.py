"""Score several models on the same folds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from widemargin.workbench.commands.evaluate import Evaluation, run_validation
from widemargin.workbench.datasets.loading import AnyPath, Source
from widemargin.workbench.estimators import create_estimator, get_exact_model_names
from widemargin.workbench.problem_loading import open_problem
from widemargin.workbench.progress import Progress, create_subtask_progress, ignore_progress
from widemargin.workbench.settings import Settings
from widemargin.workbench.validation.plans import plan_validation
from widemargin.workbench.validation.significance import has_significant_lead


@dataclass(frozen=True)
class Comparison:
    """Each model's evaluation, by name, all on the same folds."""

    evaluations: dict[str, Evaluation]

    @cached_property
    def tied(self) -> tuple[str, ...]:
        """The models within sampling error of the lowest loss, in order of loss."""
        ranked = sorted(self.evaluations.items(), key=lambda item: item[1].loss)
        leader = ranked[0][1]
        return tuple(
            name
            for name, evaluation in ranked
            if not has_significant_lead(leader.held_out, evaluation.held_out, leader.sampling_units)
        )

    @property
    def lowest_loss(self) -> str:
        """The name of the model with the lowest loss, however small its lead."""
        return self.tied[0]

    @property
    def best(self) -> str | None:
        """The first of `tied` that beats the baseline by more than sampling error, if any."""
        return next((name for name in self.tied if self.evaluations[name].beats_baseline), None)

    @property
    def leading_evaluation(self) -> Evaluation:
        """The evaluation of `best`, or else of `lowest_loss`."""
        return self.evaluations[self.best or self.lowest_loss]

    @property
    def baseline(self) -> dict[str, float]:
        return self.leading_evaluation.baseline


def _create_model_settings(
    models: tuple[str, ...] | None, settings: Settings, is_classification: bool
) -> dict[str, Settings]:
    parameters = settings.parameters
    names = list(dict.fromkeys(models or [*get_exact_model_names(is_classification), "auto"]))
    by_model = {name: replace(settings, model=name) for name in names}  # type: ignore[arg-type]
    for name in set(names) - {"auto"}:
        accepted = vars(create_estimator(name, is_classification, by_model[name]))
        applicable = {key: value for key, value in parameters.items() if key in accepted}
        by_model[name] = replace(by_model[name], parameters=applicable)
    if unused := [k for k in parameters if not any(k in s.parameters for s in by_model.values())]:
        raise ValueError(f"none of these models has the parameter {unused[0]!r}")
    return by_model


def compare(
    data: Source,
    test: Source | None = None,
    *,
    models: tuple[str, ...] | None = None,
    folds: int | None = None,
    split: float | None = None,
    test_labels: AnyPath | None = None,
    test_sheet: str | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Comparison:
    """`evaluate` each of `models` on the same folds: by default, each exact model and "auto".

    Each parameter is passed to the models that accept it.
    """
    progress(0, "reading")
    settings = Settings.from_options(options)
    with open_problem(data, settings) as problem:
        plan = plan_validation(problem, test, test_labels, test_sheet, folds, split)
        by_model = _create_model_settings(models, settings, bool(problem.labels))
        evaluations = {}
        for index, name in enumerate(by_model):
            model_progress = create_subtask_progress(progress, index, len(by_model), name)
            evaluations[name] = run_validation(plan, by_model[name], model_progress)
        return Comparison(evaluations)
