"""Find duplicate rows that chance does not explain.

Rows are compared on the model's inputs, by a 64-bit hash. A *pattern* is a distinct row. Among a
few discrete columns patterns repeat by chance, so the number of patterns that repeat is compared
with the number expected from each pattern's estimated probability. That estimate is the larger of
two: the product of its values' frequencies, and one from the patterns that differ from it in a
single column, which allows for correlated columns.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from widemargin.core.arrays import Array, split_rows, to_dense
from widemargin.io.dataset import Dataset
from widemargin.workbench.datasets.loading import clear_matrix_columns, resolve_columns
from widemargin.workbench.preprocessing.associations import pair_rows
from widemargin.workbench.preprocessing.encoders import Words
from widemargin.workbench.problem import Problem

# Fewer duplicates than these cannot change a score by much: iris has one pair.
_MIN_REPEATED_PATTERNS = 3
_MIN_ROW_FRACTION = 0.02
_MIN_CLASS_FRACTION = 0.1
_MIN_PATTERNS = 10  # Fewer patterns are the levels of a category.
# So are patterns with this many rows each, if no column has more than _MAX_LEVELS values.
_MIN_ROWS_PER_LEVEL = 12
_MAX_LEVELS = 50
_MIN_MISSING_SINGLETONS = 20
_MIN_EXCESS_RATIO = 1.5  # Of observed to expected repeated patterns.
_NEIGHBOR_FACTOR = 3  # A mode is this much more probable than its neighbors suggest.
_MIN_TARGET_AGREEMENT = 0.5  # Cohen's kappa. Rows whose targets differ are replicates, not copies.
_MAX_COLUMNS_TESTED = 256  # Wider rows are not equal by chance.
_MIN_CONTINUOUS_VALUES = 20
_MIN_CONTINUOUS_GAP_RATIO = 20
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _Inputs(NamedTuple):
    """The input columns. An integer is an index into the Dataset's matrix."""

    names: tuple[str, ...]
    excluded: frozenset[str]
    matrix_width: int

    @classmethod
    def from_problem(cls, problem: Problem) -> _Inputs:
        names = tuple(name for group in problem.groups for name in group.columns)
        excluded, width = set(), 0
        if any(not group.columns for group in problem.groups):
            data = problem.data
            excluded = {problem.target.name, *resolve_columns(data, problem.settings.drop)}
            excluded = {name for name in excluded if name in data.matrix_columns}
            width = len(data.matrix_columns)
        return cls(names, frozenset(excluded), width)

    def list_columns(self) -> list[str | int]:
        return [*range(self.matrix_width), *self.names]


def _to_bits(values: Array) -> Array:
    """Return float64 bit patterns, with a single one for zero and a single one for NaN."""
    numbers = np.add(values, 0.0, dtype=np.float64)
    if values.dtype.kind == "f":
        numbers[np.isnan(numbers)] = np.nan
    return numbers.view(np.uint64)


def _hash_bits(bits: Array, column_indices: Array | int) -> Array:
    """Hash each value with its column. Zero maps to zero, so sparse and dense rows agree."""
    salts = (2 * np.atleast_1d(column_indices).astype(np.uint64) + 1) * _MULTIPLIER
    hashes = (bits ^ (bits >> 32)) * salts
    hashes ^= hashes >> 29
    hashes *= _MULTIPLIER
    return hashes ^ (hashes >> 32)


def _read_bits(data: Dataset, column: str | int, inputs: _Inputs) -> Array:
    """Return 64 bits for each value: the float64 itself for a number, or else a hash."""
    if isinstance(column, int):
        matrix: Any = clear_matrix_columns(data, inputs.excluded).matrix
        values = matrix[:, [column]]
        return _to_bits(to_dense(values).ravel())
    values = data.table[column]
    if pd.api.types.is_datetime64_any_dtype(values):
        return _to_bits(values.to_numpy("M8[us]").view(np.int64))
    if pd.api.types.is_numeric_dtype(values):
        return _to_bits(values.to_numpy(np.float64, na_value=np.nan))
    codes, distinct = pd.factorize(values)
    texts = np.asarray(distinct.astype(str).str.strip(), object)
    # The top bits are cleared so that a hash is never the bit pattern of a NaN.
    return np.append(pd.util.hash_array(texts, categorize=False) >> 2, np.uint64(0))[codes]


def _hash_rows(data: Dataset, inputs: _Inputs) -> Array:
    """Return the sum of each row's column hashes, so that one column can be subtracted."""
    hashes = np.zeros(len(data), np.uint64)
    for index, name in enumerate(inputs.names, inputs.matrix_width):
        hashes += _hash_bits(_read_bits(data, name, inputs), index)
    if not inputs.matrix_width:
        return hashes
    matrix: Any = clear_matrix_columns(data, inputs.excluded).matrix
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix)
        sums = np.append(np.uint64(0), _hash_bits(_to_bits(matrix.data), matrix.indices).cumsum())
        return hashes + np.diff(sums[matrix.indptr])
    columns = np.arange(matrix.shape[1])
    for rows in split_rows(len(matrix), len(columns), 2**15):
        hashes[rows] += _hash_bits(_to_bits(matrix[rows]), columns).sum(axis=1)
    return hashes


def _is_continuous(bits: Array) -> bool:
    """Return whether the values are much finer than their spacing, so none repeat by chance."""
    values = np.unique(bits.view(np.float64))
    gaps = np.diff(values[np.isfinite(values)])
    return len(gaps) >= _MIN_CONTINUOUS_VALUES and bool(
        np.median(gaps) > _MIN_CONTINUOUS_GAP_RATIO * gaps.min()
    )


class _Chance(NamedTuple):
    """What chance predicts for each pattern.

    `copy_counts` is the expected number of other rows equal to it. `excess_neighbors` is whether
    some row differs from it in just one column, minus the probability of that under independence.
    `singleton_probabilities` is its probability of occurring only once, under independence.
    """

    copy_counts: Array
    excess_neighbors: Array
    singleton_probabilities: Array

    @classmethod
    def zero(cls, pattern_count: int) -> _Chance:
        return cls(np.zeros(pattern_count), np.zeros(pattern_count), np.ones(pattern_count))

    def is_exceeded(
        self, is_repeated: Array, counts: Array, subset: Array, min_fraction: float
    ) -> bool:
        """Return whether more of `subset` repeat than expected, over `min_fraction` of its rows."""
        is_repeated, counts = is_repeated[subset], counts[subset]
        probabilities = -np.expm1(-self.copy_counts[subset])
        observed, expected = is_repeated.sum(), probabilities.sum()
        # A table that was copied whole lacks the single rows that chance would leave.
        singleton_count = self.singleton_probabilities[subset].sum()
        if singleton_count >= max(_MIN_MISSING_SINGLETONS, 20 * np.sum(~is_repeated)):
            return True
        # Where rows cluster so tightly that near copies outnumber exact ones, those are natural.
        if observed < min(self.excess_neighbors[subset].sum(), len(counts) / 2):
            return False
        margin = max(2 * np.sqrt(expected), _MIN_REPEATED_PATTERNS - 0.5)
        return bool(
            observed >= _MIN_EXCESS_RATIO * expected + margin
            and counts @ (is_repeated - probabilities) >= min_fraction * counts.sum()
        )


class _Patterns:
    """The distinct rows of one or more problems with the same inputs, concatenated."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self._problems = problems
        self._inputs = _Inputs.from_problem(problems[0])
        self.codes, self._hashes = pd.factorize(self._map_rows(_hash_rows))
        self.counts = np.bincount(self.codes)

    def _map_rows(self, function: Callable[..., Array], *arguments: Any) -> Array:
        return np.concatenate(
            [p.map_rows(function, *arguments, self._inputs) for p in self._problems]
        )

    def _read_columns(self) -> Iterator[tuple[Array, bool]]:
        """Yield each column's bits for each pattern, and whether its values are near unique."""
        rows = np.empty(len(self.counts), np.intp)
        rows[self.codes] = np.arange(len(self.codes))
        groups = self._problems[0].groups
        layout = self._problems[0].data.layout
        categorical = {n for n, t in zip(layout.names, layout.types, strict=True) if t != "number"}
        texts = {name for group in groups if group.encoder is Words for name in group.columns}
        for column in self._inputs.list_columns():
            bits = self._map_rows(_read_bits, column)[rows]
            yield bits, column in texts or (column not in categorical and _is_continuous(bits))

    def estimate_chance(self) -> _Chance:
        counts = self.counts
        other_rows = len(self.codes) - 1
        if len(self._inputs.names) + self._inputs.matrix_width > _MAX_COLUMNS_TESTED:
            return _Chance.zero(len(counts))
        probabilities = np.ones(len(counts))
        is_discrete = True
        has_neighbor, is_block_set = np.zeros((2, len(counts)), bool)
        neighbors, odds, discrete_odds = np.zeros((3, len(counts)))
        for index, (bits, is_continuous) in enumerate(self._read_columns()):
            # A continuous value's own copies are no evidence that it is probable.
            matches = _sum_by_key(bits, counts) - (counts if is_continuous else 1)
            frequencies = np.maximum(matches / other_rows, 1e-9)
            is_set = bits.view(np.float64) == 1
            is_indicator = (is_set | (bits == 0)).all()
            if is_indicator and not (is_set & is_block_set).any() and not is_block_set.all():
                # It continues a one-hot block, so it is conditioned on the block's earlier columns.
                fraction = counts @ is_set / (counts @ ~is_block_set)
                probabilities *= np.select([is_block_set, is_set], [1, fraction], 1 - fraction)
                is_block_set |= is_set
            else:
                probabilities *= frequencies
                is_block_set = is_set & is_indicator
            column_neighbors = _sum_by_key(self._hashes - _hash_bits(bits, index), counts) - counts
            neighbors += column_neighbors
            odds += 1 / frequencies - 1
            is_discrete &= not is_continuous and len(pd.unique(bits)) <= _MAX_LEVELS
            if not is_continuous:
                has_neighbor |= column_neighbors > 0
                discrete_odds += 1 / frequencies - 1
        independent = other_rows * probabilities
        if is_discrete and np.median(counts) >= _MIN_ROWS_PER_LEVEL:
            independent = np.maximum(independent, counts)  # The patterns are a category's levels.
        local = _NEIGHBOR_FACTOR * neighbors / np.maximum(odds, 1e-9)
        excess_neighbors = has_neighbor + np.expm1(-independent * discrete_odds)
        singletons = 1 / special.exprel(independent)
        return _Chance(np.maximum(independent, local), excess_neighbors, singletons)


def _sum_by_key(keys: Array, counts: Array) -> Array:
    codes = pd.factorize(keys)[0]
    return np.bincount(codes, counts)[codes]


def _compute_target_agreement(codes: Array, y: Array) -> float:
    """Return Cohen's kappa between the targets of rows with the same pattern."""
    targets = pd.factorize(y)[0]
    first, second = pair_rows(codes)
    observed = np.mean(targets[first] == targets[second])
    # Each pattern counts once, so that oversampling a class does not raise the chance agreement.
    fractions = np.bincount(np.delete(targets, second)) / (codes.max() + 1)
    chance = fractions @ fractions
    return float((observed - chance) / (1 - chance)) if chance < 1 else 1.0


def find_duplicate_groups(problem: Problem) -> Array | None:
    """Return a group for each row, shared by its copies; or None if repeats are few or chance."""
    patterns = _Patterns([problem])
    codes, counts = patterns.codes, patterns.counts
    is_repeated = counts > 1
    strata = [(np.arange(len(counts)), _MIN_ROW_FRACTION)]
    if len(counts) < _MIN_PATTERNS or is_repeated.sum() < _MIN_REPEATED_PATTERNS:
        return None
    if problem.labels:  # Oversampling a rare class duplicates few rows, but all of its recall.
        classes = np.empty(len(counts), np.intp)
        classes[codes] = problem.y
        members = np.split(classes.argsort(), np.bincount(classes).cumsum()[:-1])
        strata += [(member, _MIN_CLASS_FRACTION) for member in members]

    def is_exceeded(chance: _Chance) -> bool:
        return any(chance.is_exceeded(is_repeated, counts, *stratum) for stratum in strata)

    # The first two tests are cheap, and spare most tables the pass over every column.
    if not (
        is_exceeded(_Chance.zero(len(counts)))
        and _compute_target_agreement(codes, problem.y) >= _MIN_TARGET_AGREEMENT
        and is_exceeded(chance := patterns.estimate_chance())
    ):
        return None
    is_common = chance.copy_counts > np.maximum(counts / 2, 5)  # Such as a row of all zeros.
    return np.where(is_common[codes], len(counts) + np.arange(len(codes)), codes)


def count_training_rows(training: Problem, test: Problem) -> int:
    """Count the rows of `test` that repeat a training row; zero if they are few or chance."""
    patterns = _Patterns([training, test])
    y = np.append(training.y, test.y)
    size = len(patterns.counts)
    labeled_rows = np.split(patterns.codes + size * pd.factorize(y)[0], [len(training)])
    if np.array_equal(*map(np.sort, labeled_rows)):  # The same table, however few its patterns.
        return len(test)
    test_counts = np.bincount(patterns.codes[len(training) :], minlength=size)
    is_repeated = (test_counts > 0) & (test_counts < patterns.counts)
    count = int(test_counts[is_repeated].sum())

    def is_exceeded(chance: _Chance) -> bool:
        return chance.is_exceeded(is_repeated, test_counts, test_counts > 0, _MIN_ROW_FRACTION)

    is_overlap = (
        size >= _MIN_PATTERNS
        and is_exceeded(_Chance.zero(size))
        and _compute_target_agreement(patterns.codes, y) >= _MIN_TARGET_AGREEMENT
        and is_exceeded(patterns.estimate_chance())
    )
    return count if is_overlap else 0
