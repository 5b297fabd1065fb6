"""The splitter behind every train/validation split and every subsample in the workbench.

`y` holds class indices (integers) or regression targets (floats). All row indices ascend.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from widemargin.core.arrays import Array
from widemargin.core.sampling import sample_stratified, shuffle_by_class

type Split = tuple[Array, Array]  # Training rows, validation rows.
type Strategy = Literal["shuffle", "group", "time", "group-time"]

MIN_CLASS_ROWS = 50  # Rows of each class in a sample that a model is trained on.
# StratifiedGroupKFold takes about 0.3 ms per group. Above this count, round-robin assignment
# balances the folds as well.
_MAX_GROUPS_FOR_GREEDY_ASSIGNMENT = 200


def rescale_sample_weights(y: Array, weights: Array, rows: Array) -> Array:
    """Return the weights of `rows`, rescaled so that each class keeps its overall fraction."""
    selected = weights[rows]
    if y.dtype.kind == "f" or len(rows) == len(y):
        return selected
    ratios = np.bincount(y, weights) / np.bincount(y[rows], selected)
    factors = ratios * selected.sum() / weights.sum()
    return selected if np.allclose(factors, 1, atol=0.05) else selected * factors[y[rows]]


def _assign_round_robin(order: Array, fold_count: int) -> Array:
    folds = np.empty(len(order), np.intp)
    folds[order] = np.arange(len(order)) % fold_count
    return folds


def _get_group_targets(y: Array, groups: Array) -> Array:
    """Return a target to stratify each group by: its rarest class, or zero for regression."""
    if y.dtype.kind == "f":
        return np.zeros(groups.max() + 1)
    order = np.lexsort((np.bincount(y)[y], groups))
    return y[order[groups[order].searchsorted(np.arange(groups.max() + 1))]]


def _assign_groups(y: Array, groups: Array, fold_count: int, seed: int) -> Array:
    """Return each row's fold. `groups` are consecutive integers from 0."""
    sizes = np.bincount(groups)
    if len(sizes) <= fold_count:
        return groups
    classes = np.zeros(len(y), np.intp) if y.dtype.kind == "f" else y
    class_sizes = np.bincount(classes)
    if (
        len(sizes) <= _MAX_GROUPS_FOR_GREEDY_ASSIGNMENT
        and class_sizes[class_sizes > 0].min() >= fold_count  # StratifiedGroupKFold requires it.
    ):
        from sklearn.model_selection import StratifiedGroupKFold

        # Its own shuffle is not needed: it breaks ties in the order of the group labels.
        labels = np.random.default_rng(seed).permutation(len(sizes))[groups]
        folds = np.empty(len(y), np.intp)
        splits = StratifiedGroupKFold(fold_count).split(y, classes, labels)
        for fold, (_, rows) in enumerate(splits):
            folds[rows] = fold
        return folds
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.lexsort((-sizes[order], _get_group_targets(y, groups)[order]))]
    return _assign_round_robin(order, fold_count)[groups]


def _snap_cutoffs(times: Array, ranks: Array) -> Array:
    """Return the distinct times at these `ranks`, each with at least one earlier row."""
    ordered = np.sort(times)
    second = ordered.searchsorted(ordered[0], side="right")
    return np.unique(ordered[np.maximum(ranks, second)]) if second < len(times) else times[:0]


def _compute_cutoffs(times: Array, fold_count: int) -> Array:
    """Return the time at which each validation period starts. Equal times are never separated."""
    from sklearn.model_selection import TimeSeriesSplit

    fold_count = min(fold_count, len(times) - 1)
    if fold_count < 2:
        return _snap_cutoffs(times, np.array([len(times) // 2]))
    ranks = [rows[0] for _, rows in TimeSeriesSplit(fold_count).split(times)]
    return _snap_cutoffs(times, np.array(ranks))


def _to_splits(masks: list[tuple[Array, Array]]) -> list[Split]:
    return [(np.flatnonzero(a), np.flatnonzero(b)) for a, b in masks if a.any() and b.any()]


@dataclass(frozen=True)
class Splitting:
    """How rows are split for scoring, tuning and calibration, and why.

    Attributes
    ----------
    strategy : {'shuffle', 'group', 'time', 'group-time'}
        Whether groups stay together, and whether training precedes validation in time.
    group_columns : tuple of str
        The identifiers whose rows stay together.
    time_column : str or None
        The column that orders the rows.
    keeps_duplicates : bool
        Whether duplicate rows stay together.
    reason : str
        A description of the above, with the evidence or the flag behind it.
    """

    strategy: Strategy = "shuffle"
    group_columns: tuple[str, ...] = ()
    time_column: str | None = None
    keeps_duplicates: bool = False
    reason: str = ""


@dataclass(frozen=True)
class Splitter:
    """Splits rows so that no validation row leaks into training.

    Rows with equal `groups` are never on both sides of a split, and every training row precedes
    every validation row in `times`, where -inf is a missing time. With neither, splits are
    shuffled and stratified.
    """

    seed: int = 0
    groups: Array | None = None
    times: Array | None = None

    @property
    def strategy(self) -> Strategy:
        if self.times is None:
            return "shuffle" if self.groups is None else "group"
        return "time" if self.groups is None else "group-time"

    def take(self, rows: Array) -> Self:
        groups, times = (None if keys is None else keys[rows] for keys in (self.groups, self.times))
        return replace(self, groups=groups, times=times)

    def _encode_groups(self) -> Array:
        assert self.groups is not None
        return np.unique(self.groups, return_inverse=True)[1]

    def _compute_start_times(self) -> Array | None:
        """Return the time at which each row's group starts, or None for panel data.

        In a panel most groups are present from the start, so too few start in a later period.
        """
        assert self.times is not None
        if self.groups is None:
            return self.times
        groups = self._encode_groups()
        starts = np.full(groups.max() + 1, np.inf)
        np.minimum.at(starts, groups, self.times)
        return starts[groups] if np.mean(starts[groups] > np.median(self.times)) >= 0.25 else None

    def _split_forward(self, starts: Array, cutoffs: Array) -> list[Split]:
        """Validate each group in the period in which it starts."""
        periods = cutoffs.searchsorted(starts, side="right") - 1
        return _to_splits([(self.times < cutoff, periods == k) for k, cutoff in enumerate(cutoffs)])

    def split(self, y: Array, fold_count: int) -> list[Split]:
        """Return up to `fold_count` splits with disjoint, non-empty validation rows."""
        if self.times is not None and (starts := self._compute_start_times()) is not None:
            return self._split_forward(starts, _compute_cutoffs(starts, fold_count))
        if self.groups is None:
            folds = _assign_round_robin(shuffle_by_class(y, self.seed), fold_count)
        else:
            folds = _assign_groups(y, self._encode_groups(), fold_count, self.seed)
        if self.times is None:
            return _to_splits([(folds != k, folds == k) for k in range(folds.max() + 1)])
        # Panel data: train on the other groups' past, and validate on these groups' future.
        cutoffs = _compute_cutoffs(self.times, fold_count)
        if not len(cutoffs):
            return []
        indices = np.linspace(0, len(cutoffs) - 1, folds.max() + 1).round().astype(np.intp)
        pasts = enumerate(self.times < cutoff for cutoff in cutoffs[indices])
        return _to_splits([(past & (folds != k), ~past & (folds == k)) for k, past in pasts])

    def split_once(self, y: Array, train_fraction: float) -> list[Split]:
        """Return one split that trains on about `train_fraction`, or none if that is impossible."""
        size = max(round(train_fraction * len(y)), 2)
        if size >= len(y):
            return []
        if self.times is not None and (starts := self._compute_start_times()) is not None:
            return self._split_forward(starts, _snap_cutoffs(starts, np.array([size])))
        if self.groups is None:
            rows = sample_stratified(y, size, self.seed, min_class_rows=1)
            is_training = np.isin(np.arange(len(y)), rows)
        else:
            groups = self._encode_groups()
            targets = _get_group_targets(y, groups)
            count = min(max(round(train_fraction * len(targets)), 1), len(targets) - 1)
            selected = sample_stratified(targets, count, self.seed, min_class_rows=1)
            is_training = np.isin(groups, selected)
        if self.times is None:
            return _to_splits([(is_training, ~is_training)])
        pasts = (self.times < cutoff for cutoff in _snap_cutoffs(self.times, np.array([size])))
        return _to_splits([(past & is_training, ~past & ~is_training) for past in pasts])

    def split_inner(self, y: Array, fold_count: int) -> list[Split]:
        """Return splits for tuning and calibration, the largest training set first if timed.

        Every training set has every class: where one would lack a class, a row of that class and
        the rest of its group move into it.
        """
        if y.dtype.kind == "f":
            return self.split(y, fold_count)[:: 1 if self.times is None else -1]
        if self.strategy == "shuffle":
            is_single = np.bincount(y)[y] == 1
            singles, others = np.flatnonzero(is_single), np.flatnonzero(~is_single)
            splits = self.split(y[others], fold_count) if len(others) else []
            return [(np.union1d(others[a], singles), others[b]) for a, b in splits]
        order = np.arange(len(y)) if self.times is None else self.times.argsort(kind="stable")
        classes, first_indices = np.unique(y[order], return_index=True)
        groups = np.arange(len(y)) if self.groups is None else self.groups
        splits = []
        for training, validation in self.split(y, fold_count):
            added = order[first_indices[~np.isin(classes, y[training])]]
            moved = np.flatnonzero(np.isin(groups, groups[added]))
            if len(validation := np.setdiff1d(validation, moved, assume_unique=True)):
                splits.append((np.union1d(training, moved), validation))
        return splits[:: 1 if self.times is None else -1]

    def subsample(self, y: Array, size: int, min_class_rows: int = 0) -> tuple[Array, Self]:
        """Return a stratified sample of the rows, and the splitter for that sample."""
        rows = sample_stratified(y, size, self.seed, min_class_rows)
        return rows, self.take(rows)
