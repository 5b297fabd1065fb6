"""A user-supplied kernel function, with error bounds that follow the values it returns."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from widemargin.backends.common.error_bounds import compute_diagonal_bounds, extend_bounds
from widemargin.core.arrays import Array

_DIAGONAL_BLOCK_SIZE = 64


class CallableKernel:
    """K[i, j] = function(order[i], order[j]). It must be called from one thread at a time."""

    cost = 50.0  # Nanoseconds per value. The true cost is unknown, so assume that caching pays.

    def __init__(self, function: Callable[[Array, Array], Array], order: Array) -> None:
        self._function = function
        self._order = order
        chunks = np.array_split(order, -(-len(order) // _DIAGONAL_BLOCK_SIZE))
        diagonal = np.concatenate([function(chunk, chunk).diagonal() for chunk in chunks])
        self.magnitudes = np.sqrt(np.abs(diagonal))
        self.bounds = compute_diagonal_bounds(diagonal)

    def compute_block(self, rows: Array, columns: Array) -> Array:
        """Return K[rows, columns], and extend `bounds`, which an indefinite kernel can exceed."""
        block = self._function(self._order[rows], self._order[columns])
        self.bounds = extend_bounds(self.bounds, rows, columns, block)
        return block
