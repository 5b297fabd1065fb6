"""Plan which rows to train on and which to score: by folds, by one split or on a test file."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from widemargin.io.dataset import FileError, format_names
from widemargin.workbench.datasets.loading import AnyPath, Source
from widemargin.workbench.formatting import format_count
from widemargin.workbench.outlier_handling import (
    find_erroneous_targets,
    format_targets,
)
from widemargin.workbench.preprocessing.target_types import Classes
from widemargin.workbench.preprocessing.targets import read_target
from widemargin.workbench.preprocessing.value_matching import factorize_as_text
from widemargin.workbench.problem import Problem, find_usable_rows
from widemargin.workbench.splitter import Split, Splitting
from widemargin.workbench.validation.duplicates import count_training_rows
from widemargin.workbench.validation.time_series import parse_times

DEFAULT_FOLD_COUNT = 10


class ValidationPlan(NamedTuple):
    """`splits` has the training rows of `problem` and the scored rows of `tested` for each fit."""

    problem: Problem
    tested: Problem
    splits: list[Split]
    method: str
    notes: list[str]
    warnings: tuple[str, ...] = ()
    overlap_count: int = 0


def _count_shared_groups(problem: Problem, tested: Problem, name: str) -> int:
    """Count the test rows whose identifier `name` also occurs in training."""
    if name not in tested.list_table_columns():
        return 0
    known = set(factorize_as_text(problem.read_column(name).dropna().astype(object))[1])
    codes, spellings = factorize_as_text(tested.read_column(name))
    return int(np.array([*(spelling in known for spelling in spellings), False])[codes].sum())


def _count_past_rows(problem: Problem, tested: Problem, name: str) -> int:
    """Count the test rows that are earlier in `name` than the last training row."""
    if not all(name in each.list_table_columns() for each in (problem, tested)):
        return 0
    times = parse_times(pd.concat([problem.read_column(name), tested.read_column(name)]))
    if times is None:  # A column that is not an input is read from a test file as text.
        return 0
    training_times, test_times = np.split(times, [len(problem)])
    return int(np.sum(np.isfinite(test_times) & (test_times < training_times.max())))


def _check_overlap(plan: ValidationPlan) -> ValidationPlan:
    """Report test rows that repeat training rows, share a training group or lie in the past."""
    problem, tested = plan.problem, plan.tested
    total = format_count(len(tested), "test row")
    if count := count_training_rows(problem, tested):
        extent = "a score" if count == len(tested) else "partly a score"
        warning = (
            f"This is {extent} on training rows, not on held-out rows: {count:,} of the {total} "
            "repeat a training row. Omit --test to cross-validate."
        )
        method = f"{plan.method}, of which {count:,} are training rows"
        return plan._replace(method=method, warnings=(warning,), overlap_count=count)
    for name in problem.splitting.group_columns:
        if count := _count_shared_groups(problem, tested, name):
            warning = (
                f"{count:,} of the {total} share their {name!r} with a training row, so the score "
                "may not hold for new ones."
            )
            return plan._replace(warnings=(warning,))
    time_column = problem.splitting.time_column
    if time_column and (count := _count_past_rows(problem, tested, time_column)):
        warning = (
            f"{count:,} of the {total} precede the last training row in {time_column!r}, so the "
            "score may not hold for the future."
        )
        return plan._replace(warnings=(warning,))
    return plan


def _describe_groups(splitting: Splitting) -> str:
    if splitting.group_columns:
        return f" grouped by {format_names(splitting.group_columns)}"
    return " with duplicates grouped" if splitting.keeps_duplicates else ""


def _build_split_error(problem: Problem) -> FileError:
    message = (
        "no row can be held out with groups kept together and time in order; "
        "change --group or --time, or use --shuffle"
    )
    return FileError(problem.data.path, message)


def _plan_test_file(problem: Problem, test_problem: Problem) -> ValidationPlan:
    data = test_problem.data
    y, classes, label_notes = read_target(data, problem.target)
    rows, row_notes = find_usable_rows(data, y, "test row")
    if not len(rows):
        raise FileError(data.path, "no row has a target to score; use the predict command instead")
    tested = replace(test_problem, y=y).take(rows)
    if isinstance(target := problem.target, Classes):
        target = replace(target, labels=tuple(classes))
        tested = replace(tested, target=target, y=tested.y.astype(np.intp))
    split = np.arange(len(problem)), np.arange(len(rows))
    notes = [*data.notes, *label_notes, *row_notes]
    return _check_overlap(ValidationPlan(problem, tested, [split], f"on {data.path.name}", notes))


def _plan_split(problem: Problem, split: float) -> ValidationPlan:
    fraction = split / 100 if split >= 1 else split
    if not 0 < fraction < 1 or split == 1:
        raise ValueError(f"--split is the fraction to train on, such as 0.66 or 66%, not {split:g}")
    splitting = problem.splitting
    if not (splits := problem.splitter.split_once(problem.y, fraction)):
        if splitting.strategy != "shuffle" and round(fraction * len(problem)) < len(problem):
            raise _build_split_error(problem)
        raise FileError(problem.data.path, f"--split {split:g} leaves no row to score; lower it")
    if splitting.strategy != "shuffle":  # Whole groups and periods only approximate it.
        fraction = round(len(splits[0][0]) / len(problem), 2)
    portion = f"{100 * fraction:.4g}%"
    if splitting.time_column is not None:
        portion = f"the first {portion} in {splitting.time_column!r}"
    method = f"held out, after training on {portion}"
    if groups := _describe_groups(splitting):
        method += f",{groups}"
    return ValidationPlan(problem, problem, splits, method, [])


def _plan_folds(problem: Problem, fold_count: int) -> ValidationPlan:
    if fold_count < 2:
        raise ValueError(f"--folds must be at least 2, not {fold_count}")
    splitting = problem.splitting
    notes = []
    if not (splits := problem.splitter.split(problem.y, fold_count)):
        raise _build_split_error(problem)
    if splitting.strategy != "shuffle":
        scheme = "cross-validation"
        if splitting.time_column is not None:
            scheme = f"forward validation on {splitting.time_column!r}"
        method = f"by {len(splits)}-fold {scheme}{_describe_groups(splitting)}"
        if len(splits) < fold_count:
            notes.append(f"The groups or times allow only {len(splits)} of the {fold_count} folds.")
        return ValidationPlan(problem, problem, splits, method, notes)
    method = f"by {'stratified ' if problem.labels else ''}{fold_count}-fold cross-validation"
    if len(problem) <= fold_count:
        method = "by leave-one-out cross-validation"
        if len(problem) < fold_count:
            notes.append(
                f"{len(problem)} rows cannot fill {fold_count} folds, so it is leave-one-out."
            )
    elif problem.labels and len(rare := np.flatnonzero(np.bincount(problem.y) < fold_count)):
        names = format_names((problem.labels[k] for k in rare), 3)
        notes.append(f"Classes with fewer rows than folds are in only some folds: {names}.")
    return ValidationPlan(problem, problem, splits, method, notes)


def _exclude_erroneous_targets(plan: ValidationPlan) -> ValidationPlan:
    """Do not score a target such as 999999, whose error would hide that of every other row."""
    scored = np.concatenate([rows for _, rows in plan.splits])
    errors = np.intersect1d(find_erroneous_targets(plan.tested), scored)
    if not 0 < len(errors) < len(scored):
        return plan
    splits = [(training, rows[~np.isin(rows, errors)]) for training, rows in plan.splits]
    warning = f"Left out of the scores: {format_targets(plan.tested, errors)}."
    return plan._replace(
        splits=[split for split in splits if len(split[1])], warnings=(*plan.warnings, warning)
    )


def plan_validation(
    problem: Problem,
    test: Source | None,
    test_labels: AnyPath | None,
    test_sheet: str | None,
    folds: int | None,
    split: float | None,
) -> ValidationPlan:
    if sum(option is not None for option in (test, folds, split)) > 1:
        raise ValueError("give only one of --test, --folds and --split")
    if test is not None:
        plan = _plan_test_file(problem, problem.load_test_data(test, test_labels, test_sheet))
    elif test_labels or test_sheet:
        raise ValueError(f"--test-{'labels' if test_labels else 'sheet'} needs --test")
    elif split is not None:
        plan = _plan_split(problem, split)
    else:
        plan = _plan_folds(problem, DEFAULT_FOLD_COUNT if folds is None else folds)
    return _exclude_erroneous_targets(plan)
