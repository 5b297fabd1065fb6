"""The choices that every backend makes alike when it creates a Gram."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from widemargin.backends.protocols import KernelFunction, KernelSource
from widemargin.core.arrays import Array, Matrix, Ragged, get_segment_sizes

SMALL_PROBLEM_SIZE = 400  # Up to this many rows, float32 and caching save less than they cost.
MAX_PRIMAL_FEATURES = 1000  # Above this, a linear kernel's primal Hessian costs more than SMO.


def get_max_problem_size(order: Ragged) -> int:
    """Return the row count of the largest problem, which joins at most two segments of `order`."""
    return int(np.sort(get_segment_sizes(order.offsets))[-2:].sum())


def create_linear_row_getter(
    kernel: KernelSource, X: Matrix, order: Array
) -> Callable[[Array], Matrix] | None:
    """Return `Gram.get_linear_rows` for the rows X[order]."""
    if isinstance(kernel, KernelFunction) and kernel.name == "linear":
        return lambda rows: X[order[rows]]
    return None
