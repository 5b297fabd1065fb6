"""Products with a linear kernel, computed from the rows without any kernel values."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import sparse

from widemargin.backends.cpu.design import CpuDesign, create_design
from widemargin.core.arrays import Array, Matrix, Ragged, get_segment_sizes

_CALL_COST_NS = 3e4
_ENTRY_COST_NS = 1.5


class LinearKernelProducts:
    def __init__(self, X: Matrix, order: Array, n_threads: int) -> None:
        self._source, self._order, self._n_threads = X, order, n_threads

    @cached_property
    def _X(self) -> Matrix:
        return self._source[self._order].astype(np.float64, copy=False)

    def is_faster(self, targets: Ragged, sources: Ragged, value_cost: float) -> bool:
        """Return whether `multiply` beats computing kernel values at `value_cost` ns each."""
        n_targets, n_sources = (
            get_segment_sizes(targets.offsets),
            get_segment_sizes(sources.offsets),
        )
        row_cost = _ENTRY_COST_NS * self._source.size / self._source.shape[0]
        costs = _CALL_COST_NS + row_cost * (n_targets + n_sources)
        return costs[n_targets * n_sources > 0].sum() < value_cost * (n_targets @ n_sources)

    def multiply(self, targets: Ragged, sources: Ragged, weights: Array) -> Array:
        """Implement `Kernel.multiply` as X[targets] @ (X[sources].T @ weights)."""
        out = np.zeros(len(targets.values))
        for p in np.flatnonzero(
            get_segment_sizes(sources.offsets) * get_segment_sizes(targets.offsets)
        ).tolist():
            coef = Ragged(weights, sources.offsets).get_segment(p) @ self._X[sources.get_segment(p)]
            rows = targets.get_segment(p)
            use_all_rows = (
                3 * len(rows) > self._X.shape[0]
            )  # Copying would cost more than it saves.
            scores = (self._X @ coef)[rows] if use_all_rows else self._X[rows] @ coef
            out[targets.offsets[p] : targets.offsets[p + 1]] = scores
        return out

    def create_design(self, rows: Array, column: Array | None) -> CpuDesign:
        """Return the centered design of `rows`, with `column` appended if it is given."""
        X = self._source[self._order[rows]].astype(np.float64, copy=False)
        if column is not None and sparse.issparse(X):
            X = sparse.hstack([X, sparse.csr_array(column[:, None])], format="csr")
        elif column is not None:
            X = np.column_stack([X, column])
        return create_design(X, has_intercept=True, centered=True, n_threads=self._n_threads)
