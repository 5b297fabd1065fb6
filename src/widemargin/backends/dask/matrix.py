"""A matrix whose blocks of rows stay on the workers."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from operator import getitem
from typing import TYPE_CHECKING

import numpy as np

from widemargin.core.arrays import Array, Matrix, stack_rows

if TYPE_CHECKING:  # An isinstance check must not import Dask.
    from widemargin.backends.dask.shards import Shards


def group_indices(keys: Array, min_groups: int) -> list[Array]:
    """Return the ascending indices of the entries of `keys` that equal 0, 1, 2 and so on."""
    counts = np.bincount(keys, minlength=min_groups)
    return np.split(keys.argsort(kind="stable"), counts.cumsum()[:-1])


def _compress(values: Array) -> Array:
    values = values[:1] if (values == values[0]).all() else values
    return values.astype(np.min_scalar_type(values.max())) if values.dtype.kind == "i" else values


@dataclass(frozen=True)
class ShardedMatrix:
    """Nonempty `Matrix` blocks, delimited by the row `offsets`.

    `extremes` holds each block's rows with a NaN, the largest value and the largest norm, and
    `extreme_indices` their indices. So the driver can validate values without receiving them all.
    """

    blocks: Shards
    offsets: Array
    n_bytes: int
    extremes: Matrix
    extreme_indices: Array

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.offsets[-1]), self.extremes.shape[1]

    def split(self, values: Array) -> Shards:
        """Split `values`, which has one entry per row, to match the blocks."""
        return self.blocks.from_values(values[start:stop] for start, stop in pairwise(self.offsets))

    def split_compressed(self, values: Array) -> Shards:
        """Split floats or counts that many tasks will read, and send them once, compressed.

        A block may get a narrower integer type, or a single entry if its values are all equal.
        """
        blocks = (_compress(values[start:stop]) for start, stop in pairwise(self.offsets))
        return self.blocks.from_values(blocks).persist()

    def select_rows(self, rows: Array) -> tuple[Shards, Array]:
        """Return `rows` as one chunk per block, and each row's index in the stacked chunks."""
        block_indices = self.offsets.searchsorted(rows, side="right") - 1
        local_rows = rows - self.offsets[block_indices]
        groups = group_indices(block_indices, 1)
        used = [index for index, group in enumerate(groups) if len(group)] or [0]
        selections = self.blocks.from_values(local_rows[groups[index]] for index in used)
        return self.blocks.take(used).map(getitem, selections), np.concatenate(groups).argsort()

    def __getitem__(self, rows: Array) -> Matrix:
        """Bring `rows` to the driver."""
        chunks, order = self.select_rows(rows)
        return stack_rows(chunks.collect())[order]
