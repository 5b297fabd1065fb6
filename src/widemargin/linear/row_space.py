"""A reduction of a dense design with far more columns than rows to its row space.

Under an L2 penalty, the optimal coefficients are a combination of the rows. With X X' = L L', the
design L has the same scores and penalty at v as X has at X' a, where L' a = v.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from widemargin.backends.cpu.design import DenseDesign
from widemargin.core.arrays import Array
from widemargin.linear.penalties import Penalty

_MAX_ROW_COUNT = 4096
_MIN_COLUMNS_PER_ROW = 3
_SECONDS_PER_GRAM_TERM = 2e-11


def is_reducible(design: DenseDesign, remaining_seconds: float) -> bool:
    """Return whether the reduction saves work, and takes under half of `remaining_seconds`."""
    row_count, width = design.shape
    is_wide = row_count <= min(width / _MIN_COLUMNS_PER_ROW, _MAX_ROW_COUNT)
    return is_wide and _SECONDS_PER_GRAM_TERM * row_count**2 * width < remaining_seconds / 2


class RowSpace:
    """`design` is the reduced design. It keeps the column of ones."""

    def __init__(self, full: DenseDesign) -> None:
        factor, pivots, self.rank, _ = linalg.lapack.dpstrf(full.compute_row_gram(), lower=True)
        factor = np.tril(factor)[:, : self.rank]
        self._pivots = pivots[: self.rank] - 1
        self._triangle = factor[: self.rank]
        self._feature_count = len(full.center)
        self.design = full.validate_values(factor[pivots.argsort()])

    def reduce_penalty(self, penalty: Penalty) -> Penalty:
        features = np.zeros(self.rank, np.intp)
        return penalty.take(np.r_[features, self._feature_count : len(penalty.l2)])

    def expand_coef(self, full: DenseDesign, coef: Array) -> Array:
        """Convert coefficients of the reduced design to those of `full`."""
        weights = np.zeros((full.shape[0], coef.shape[1]))
        reduced, intercept = coef[: self.rank], coef[self.rank :]
        weights[self._pivots] = linalg.solve_triangular(self._triangle, reduced, "T", lower=True)
        return np.vstack([full.multiply_transposed(weights)[: self._feature_count], intercept])
