"""Choose the splitter for a problem, from its rows and from --group, --time and --shuffle."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from widemargin.core.arrays import Array
from widemargin.io.dataset import FileError, format_names
from widemargin.workbench.datasets.loading import resolve_column_name
from widemargin.workbench.formatting import format_count
from widemargin.workbench.preprocessing.associations import compute_intraclass_correlation
from widemargin.workbench.preprocessing.value_matching import factorize_as_text
from widemargin.workbench.problem import Problem
from widemargin.workbench.splitter import Splitter, Splitting
from widemargin.workbench.validation.duplicates import find_duplicate_groups
from widemargin.workbench.validation.entities import (
    find_identifier_inputs,
    find_near_duplicate_groups,
)
from widemargin.workbench.validation.time_series import find_time_column, parse_times

# Crossed identifiers, such as user and product, connect nearly all rows into one group.
_MAX_MERGED_FRACTION = 0.3


def _resolve_column(problem: Problem, name: str, flag: str) -> str:
    name = resolve_column_name(problem.data, name)
    if name == problem.target.name:
        raise FileError(problem.data.path, f"{flag} cannot name the target", column=name)
    if name not in problem.list_table_columns():
        message = f"{flag} cannot name a pixel or sparse column"
        raise FileError(problem.data.path, message, column=name)
    return name


def _read_groups(problem: Problem, name: str) -> Array:
    """Return consecutive group indices. A row with a missing identifier is its own group."""
    codes, spellings = factorize_as_text(problem.read_column(name))
    keys = np.unique([spelling.strip() for spelling in spellings], return_inverse=True)[1]
    keys = np.where(codes < 0, len(keys) + np.arange(len(codes)), np.append(keys, 0)[codes])
    return _renumber(keys)


def _renumber(keys: Array) -> Array:
    """Number the groups by first row, so that local and cluster runs get the same folds."""
    _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
    return first_rows.argsort().argsort()[codes]


def _merge_groups(first: Array | None, second: Array) -> Array | None:
    """Return the connected components of both groupings, or None if one would be too large."""
    if first is None:
        return _renumber(second)
    from scipy.sparse.csgraph import connected_components

    offset = first.max() + 1
    size = offset + second.max() + 1
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second + offset)), (size, size))
    merged = connected_components(graph, directed=False)[1][first]
    limit = max(_MAX_MERGED_FRACTION * len(first), int(np.bincount(first).max()))
    return _renumber(merged) if np.bincount(merged).max() <= limit else None


def _compute_leakage(groups: Array, y: Array) -> float:
    """Return the variance of the target that a row's group explains, per row that has a group."""
    pair_count = len(y) - int(groups.max()) - 1
    return compute_intraclass_correlation(groups, y) * pair_count / (len(y) - 1)


def _infer_groups(problem: Problem, identifiers: Sequence[str]) -> tuple[Array | None, list[str]]:
    """Merge the identifiers' groups while folds remain possible, the one that leaks most first."""
    candidates = {name: _read_groups(problem, name) for name in identifiers}
    # With one group for each class, a held-out group's class would never be trained on.
    min_count = max(len(problem.labels), 1) + 1
    names = [n for n, keys in candidates.items() if min_count <= keys.max() + 1 < len(problem)]
    groups, used = None, []
    for name in sorted(names, key=lambda name: -_compute_leakage(candidates[name], problem.y)):
        if (merged := _merge_groups(groups, candidates[name])) is not None:
            groups = merged
            used.append(name)
    return groups, used


def _read_times(problem: Problem, name: str) -> Array:
    times = parse_times(problem.read_column(name))
    if times is None:
        message = "--time needs dates or numbers, but this column holds text"
        raise FileError(problem.data.path, message, column=name)
    if len(np.unique(times[np.isfinite(times)])) < 2:
        raise FileError(problem.data.path, "--time needs at least two distinct times", column=name)
    return times


def _describe_groups(groups: Array, names: Sequence[str], cause: str) -> str:
    count = format_count(groups.max() + 1, "group")
    return f"Rows that share {format_names(names)} stay together ({count}), {cause}."


def _describe_duplicates(duplicates: Array, noun: str) -> str:
    count = format_count(int(np.sum(np.bincount(duplicates)[duplicates] > 1)), "row")
    return f"{noun} stay together ({count}), as chance does not explain them."


def choose_splitter[P: Problem](problem: P, identifiers: Sequence[str]) -> P:
    """Return `problem` with its splitter. `identifiers` are the columns that may group its rows."""
    settings = problem.settings
    if settings.shuffle:
        splitting = Splitting(reason="Rows are split at random, as --shuffle requests.")
        return replace(problem, splitter=Splitter(settings.seed), splitting=splitting)
    is_automatic = settings.group is None and settings.time is None
    groups, group_columns, reasons = None, list[str](), []
    if settings.group is not None:
        name = _resolve_column(problem, settings.group, "--group")
        groups, group_columns = _read_groups(problem, name), [name]
        if not groups.any():
            raise FileError(problem.data.path, "--group needs at least two groups", column=name)
    elif is_automatic:
        groups, group_columns = _infer_groups(problem, identifiers)
    if groups is not None:
        cause = "because that identifier repeats" if is_automatic else "as --group requests"
        reasons.append(_describe_groups(groups, group_columns, cause))

    keeps_duplicates = False
    if (duplicates := find_duplicate_groups(problem)) is not None:
        merged = _merge_groups(groups, duplicates)
        if merged is not None and (groups is None or merged.max() < groups.max()):
            groups, keeps_duplicates = merged, True
            reasons.append(_describe_duplicates(duplicates, "Duplicates"))

    time_column, times = None, None
    if settings.time is not None:
        time_column = _resolve_column(problem, settings.time, "--time")
        times = _read_times(problem, time_column)
    elif is_automatic:
        time_column, times = find_time_column(problem, groups) or (None, None)
    if times is not None:
        cause = "because the target is autocorrelated" if is_automatic else "as --time requests"
        reasons.append(f"Training rows precede validation rows in {time_column!r}, {cause}.")
        if missing_count := np.isinf(times).sum():
            reasons.append(f"{format_count(missing_count, 'row')} without a time only train.")

    if is_automatic and not reasons:  # The evidence from values alone is weaker, so it comes last.
        groups, group_columns = _infer_groups(problem, find_identifier_inputs(problem))
        if groups is not None:
            cause = "because each value fixes the target, as an identifier does"
            reasons.append(_describe_groups(groups, group_columns, cause))
        elif (duplicates := find_near_duplicate_groups(problem)) is not None:
            groups, keeps_duplicates = _renumber(duplicates), True
            reasons.append(_describe_duplicates(duplicates, "Near-duplicates"))

    if not reasons:
        reasons = [
            "Rows are split at random: no repeating identifier, duplication or time series was "
            "found (--group or --time names one)."
        ]
    elif is_automatic:
        reasons.append("Override with --group, --time or --shuffle.")
    splitter = Splitter(settings.seed, groups, times)
    columns = tuple(group_columns), time_column
    splitting = Splitting(splitter.strategy, *columns, keeps_duplicates, " ".join(reasons))
    return replace(problem, splitter=splitter, splitting=splitting)
