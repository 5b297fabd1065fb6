"""The design matrix of a linear model on Dask workers, with one `CpuDesign` per block of rows.

Each block is centered on its own values as it is read, so no pass is needed to agree on a center.
Tasks see each block through a change of the intercept that gives all blocks a common center.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from widemargin.backends.cpu.design import CpuDesign, create_design
from widemargin.backends.dask.matrix import ShardedMatrix
from widemargin.backends.dask.shards import Shards
from widemargin.backends.design import Curvature, LinearOperator, RowCosts, sample_row_indices
from widemargin.core.arrays import Array, to_dense

_ROUND_TRIP_NS = 1e7
_TASK_OVERHEAD_NS = 2e6
_NETWORK_BYTE_NS = 2.0
_DISK_BYTE_NS = 0.5
_REFERENCE_OUTPUT_COUNT = 33  # Product costs are interpolated between one output and this many.


class _ShiftedDesign:
    """The products of `design` with `offset` added to each row, except in the column of ones."""

    def __init__(self, design: CpuDesign, offset: Array) -> None:
        self._design, self._offset, self.shape = design, np.append(offset, 0), design.shape
        # Row norms only weight a heuristic, for which the block's own center is adequate.
        self.get_squared_row_norms = design.get_squared_row_norms

    def _shift_coef(self, coef: Array) -> Array:
        return np.vstack([coef[:-1], coef[-1] + self._offset @ coef])

    def _shift_sums(self, sums: Array) -> Array:
        return sums + np.outer(self._offset, sums[-1])

    def multiply(self, coef: Array) -> Array:
        return self._design.multiply(self._shift_coef(coef))

    def multiply_transposed(self, values: Array, *, squared: bool = False) -> Array:
        sums = self._design.multiply_transposed(values)
        if not squared:
            return self._shift_sums(sums)
        squares = self._design.multiply_transposed(values, squared=True)
        return squares + self._offset[:, None] * (sums + self._shift_sums(sums))

    def create_hessian_operator(self, curvature: Curvature, **options: bool) -> LinearOperator:
        multiply = self._design.create_hessian_operator(curvature, **options)
        return lambda direction: self._shift_sums(multiply(self._shift_coef(direction)))

    def compute_gram(self, rows: Array, weights: Array) -> Array:
        return self._shift_sums(self._shift_sums(self._design.compute_gram(rows, weights)).T)

    def to_matrix(self, rows: Array) -> Array:
        return to_dense(self._design.to_matrix(rows)) + self._offset


class _BlockSummary(NamedTuple):
    row_count: int
    byte_count: int
    costs: Array  # Of a product with one output, of one with many, and of a Gram matrix.
    center: sparse.coo_array  # Sparse, because a wide design's center is all zeros.


def _summarize_block(design: CpuDesign) -> _BlockSummary:
    costs = [design.estimate_costs(1).product, *design.estimate_costs(_REFERENCE_OUTPUT_COUNT)]
    center = sparse.coo_array(design.center)
    return _BlockSummary(design.shape[0], design.__sizeof__(), np.array(costs), center)


def _call_with_center(
    design: CpuDesign, center: Array | float, function: Callable[..., Any], *args: Any
) -> Any:
    offset = design.center - center
    return function(_ShiftedDesign(design, offset) if offset.any() else design, *args)


def _take_rows(design: CpuDesign, rows: Array) -> Any:
    return design.take_rows(rows)


@dataclass(frozen=True)
class ShardedDesign:
    """Solvers send functions to the blocks with `map`, instead of calling products."""

    X: ShardedMatrix
    designs: Shards
    block_sizes: list[int]
    width: int
    center: Array
    byte_count: float
    mean_costs: Array
    is_distributed = True
    on_device = None

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.block_sizes), self.width

    @property
    def latency(self) -> float:
        """Nanoseconds for a round trip that does no work."""
        return _ROUND_TRIP_NS + _TASK_OVERHEAD_NS * len(self.block_sizes)

    def find_extremes(self) -> Array:
        rows = self.X.extremes
        return rows.data if sparse.issparse(rows) else rows

    def estimate_communication_cost(self, value_count: int) -> float:
        """Return nanoseconds to read every block and receive `value_count` values from each."""
        network_bytes = 8 * value_count * len(self.block_sizes)
        return self.latency + _DISK_BYTE_NS * self.byte_count + _NETWORK_BYTE_NS * network_bytes

    def estimate_costs(self, output_count: int) -> RowCosts:
        single, multiple, gram = self.mean_costs
        fraction = (output_count - 1) / (_REFERENCE_OUTPUT_COUNT - 1)
        return RowCosts(single + (multiple - single) * fraction, gram)

    def map(self, function: Callable[..., Any], *args: Any) -> Shards:
        """Call `function(design, *args)` for each block, as `Shards.map` does."""
        center = self.center if self.center.any() else 0.0
        return self.designs.map(_call_with_center, center, function, *args)

    def sample_rows(self, sample_size: int) -> tuple[ShardedDesign, Shards]:
        """Return the design of about `sample_size` rows, and their indices in each block."""
        fraction = sample_size / self.shape[0]
        sizes = [max(round(fraction * size), 1) for size in self.block_sizes]
        byte_count = fraction * self.byte_count
        rows = Shards.from_values(self.block_sizes).map(
            sample_row_indices, Shards.from_values(sizes)
        )
        designs = self.designs.map(_take_rows, rows).persist(byte_count)
        return replace(self, designs=designs, block_sizes=sizes, byte_count=byte_count), rows


def create_sharded_design(
    X: ShardedMatrix, *, has_intercept: bool, centered: bool
) -> ShardedDesign:
    """Implement `Backend.design`. `X` loses its blocks, so that workers do not hold both copies."""
    create = partial(create_design, has_intercept=has_intercept, centered=centered, n_threads=1)
    designs = X.blocks.map(create).persist(X.n_bytes)
    X.blocks.partitions.clear()
    sizes, byte_counts, costs, centers = zip(*designs.map(_summarize_block).collect(), strict=True)
    center = centers[np.argmax(sizes)].toarray()
    mean_costs = np.average(costs, axis=0, weights=sizes)
    width = len(center) + has_intercept
    return ShardedDesign(X, designs, list(sizes), width, center, sum(byte_counts), mean_costs)
