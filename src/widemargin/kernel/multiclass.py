"""One-vs-one classification: from classes to pairs, and from fitted pairs to LIBSVM's layout."""

from __future__ import annotations

from copy import copy

import numpy as np

from widemargin.core.arrays import (
    Array,
    Ragged,
    compute_offsets,
    concatenate_ranges,
    get_segment_sizes,
)
from widemargin.kernel.model import get_class_pairs

_CONSTANT_VOTE_SIGMOID = (30.0, 0.0)  # A slope and offset that make a vote of 1 nearly certain.


class ClassPairs:
    """The one-vs-one models over rows that are sorted by class.

    A pair with an empty class is not trained, and always votes for its other class. `classes` and
    `sizes` describe the trained pairs. The `expand_` methods add entries for the others.
    """

    def __init__(self, class_sizes: Array) -> None:
        self.class_sizes = class_sizes
        self._class_offsets = compute_offsets(class_sizes)
        first, second = get_class_pairs(len(class_sizes))
        has_rows = class_sizes > 0
        self._constant_votes = has_rows[first].astype(np.float64) - has_rows[second]
        self._trained_indices = np.flatnonzero(has_rows[first] & has_rows[second])
        self.classes = np.column_stack([first, second])[self._trained_indices]
        self.sizes = class_sizes[self.classes].sum(axis=1)

    def select(self, model_indices: Array) -> ClassPairs:
        """Return a subset of the pairs, to train separately."""
        subset = copy(self)
        subset.classes = self.classes[model_indices]
        subset.sizes = self.sizes[model_indices]
        return subset

    def get_rows(self, batch: slice) -> tuple[Ragged, Array]:
        """Return the rows of each model in `batch`, and their signs: +1 for the first class."""
        classes = self.classes[batch].ravel()
        sizes = self.class_sizes[classes]
        signs = (1.0 - 2 * (np.arange(len(classes)) % 2)).repeat(sizes)
        rows = concatenate_ranges(self._class_offsets[classes], sizes)
        return Ragged.from_sizes(rows, self.sizes[batch]), signs

    def to_libsvm_layout(self, supports: Ragged, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return `support`, `n_support`, and `dual_coef` with one row per opposing class."""
        rows = supports.values
        is_support = np.zeros(self._class_offsets[-1], bool)
        is_support[rows] = True
        first, second = self.classes.repeat(get_segment_sizes(supports.offsets), axis=0).T
        opponents = np.where(rows < self._class_offsets[second], second - 1, first)
        support = np.flatnonzero(is_support)
        dual_coef = np.zeros((len(self.class_sizes) - 1, len(support)))
        dual_coef[opponents, support.searchsorted(rows)] = coefficients
        return support, get_segment_sizes(support.searchsorted(self._class_offsets)), dual_coef

    def expand_intercepts(self, intercepts: Array) -> Array:
        return self._expand(intercepts, self._constant_votes.copy())

    def expand_steps(self, steps: Array) -> Array:
        return self._expand(steps, np.zeros(len(self._constant_votes), np.int64))

    def expand_sigmoids(self, sigmoids: Array) -> Array:
        defaults = np.tile(_CONSTANT_VOTE_SIGMOID, (len(self._constant_votes), 1))
        return self._expand(sigmoids, defaults)

    def _expand(self, values: Array, defaults: Array) -> Array:
        defaults[self._trained_indices] = values
        return defaults
