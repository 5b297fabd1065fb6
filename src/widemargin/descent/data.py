"""Validation of the training data, its transfer to the device, and mini-batch selection."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from widemargin.core.arrays import (
    Array,
    CsrMatrix,
    Matrix,
    compute_offsets,
    concatenate_ranges,
    to_dense,
)

type PyTree = Any

# float32 has seven digits, too few for a column that varies only after the third.
_MIN_RELATIVE_RANGE = 1e-3
_MAX_FLOAT32_MAGNITUDE = 1e15  # Its square and inverse square are near float32's limits.
# Arrays up to this size are padded to a power of two, so that similar shapes share compiled code.
_MAX_PADDED_SIZE = 2**20
_MAX_BLOCK_LENGTH = 16
_MIN_CAPACITY_STEP = 256
_XLA_ALIGNMENT_BYTES = 64

_get_initial_pid = cache(os.getpid)


def check_not_forked() -> None:
    """Raise in a forked child, which would deadlock on the JAX threads of its parent."""
    if _get_initial_pid() != os.getpid():
        raise RuntimeError(
            "Gradient descent cannot run in a process that was forked after JAX had started. Use "
            "threads, joblib's default backend, or multiprocessing.get_context('spawn')."
        )


def round_up_to_power_of_two(size: float) -> int:
    return 1 << max(int(size) - 1, 0).bit_length()


def _to_device(values: Array, float_dtype: DTypeLike, can_pad: bool = True) -> jax.Array:
    """Cast, pad and align in one copy, which XLA's CPU client then uses without copying again."""
    dtype = np.dtype(float_dtype) if values.dtype.kind == "f" else values.dtype
    dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    is_padded = can_pad and values.size <= _MAX_PADDED_SIZE
    shape = round_up_to_power_of_two(len(values)) if is_padded else len(values), *values.shape[1:]
    buffer = np.zeros(math.prod(shape) * dtype.itemsize + _XLA_ALIGNMENT_BYTES, np.uint8)
    aligned: Array = np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _XLA_ALIGNMENT_BYTES)
    aligned[: len(values)] = values
    return jax.device_put(aligned)


def _validate_array(values: object) -> Matrix:
    if sparse.issparse(values):
        return sparse.csr_array(values)
    array = np.asarray(values)
    if array.dtype == object:  # For example, from a DataFrame that mixes numbers and booleans.
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise ValueError(
            f"The data must be numeric arrays with one row per sample; got {array.dtype} of shape "
            f"{array.shape}. Encode labels first, with np.unique(labels, return_inverse=True)."
        )
    return array


def compute_column_ranges(values: Matrix) -> tuple[Array, Array]:
    """Return the minimum and maximum of each column."""
    values = values.tocsc() if sparse.issparse(values) else values
    bounds = values.min(axis=0), values.max(axis=0)
    low, high = (np.ravel(to_dense(b)).astype(float) for b in bounds)
    return low, high


def _needs_float64(values: Matrix) -> bool:
    if np.can_cast(values.dtype, np.float32) or not values.size:
        return False
    low, high = compute_column_ranges(values)
    magnitudes = np.maximum(high, -low)
    if values.dtype.kind != "f":
        return bool(magnitudes.max() > 2**24)
    with np.errstate(invalid="ignore"):
        loses_precision = (low < high) & (high - low < _MIN_RELATIVE_RANGE * magnitudes)
    underflows = 0 < magnitudes.max() < 1 / _MAX_FLOAT32_MAGNITUDE
    return bool(loses_precision.any() or underflows or magnitudes.max() > _MAX_FLOAT32_MAGNITUDE)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockedCSR:
    """A CSR matrix on the device, with each row zero-padded to fixed-length blocks of entries.

    Index computation dominates a sparse step, and costs the same for a block as for one entry.
    `offsets` is in blocks, and `capacity` is the maximum block count of a batch.
    """

    values: jax.Array
    columns: jax.Array
    offsets: jax.Array
    column_count: int = field(metadata={"static": True})
    capacity: int = field(metadata={"static": True})

    def __getitem__(self, rows: jax.Array) -> Matrix:
        from jax.experimental.sparse import BCOO  # A slow import that dense data does not need.

        ends = jnp.cumsum(self.offsets[rows + 1] - self.offsets[rows])
        slots = jnp.arange(self.capacity, dtype=ends.dtype)
        slot_rows = jnp.cumsum(jnp.zeros_like(slots).at[ends[:-1]].add(1, mode="drop"))
        blocks = slots + (self.offsets[rows + 1] - ends)[slot_rows]
        values = jnp.where((slots < ends[-1])[:, None], self.values.at[blocks].get(mode="clip"), 0)
        columns = self.columns.at[blocks].get(mode="clip")
        indices = jnp.stack(jnp.broadcast_arrays(slot_rows[:, None], columns), axis=-1)
        return BCOO((values.ravel(), indices.reshape(-1, 2)), shape=(len(rows), self.column_count))


def _round_capacity(block_count: float) -> int:
    """Round up to share compiled code, but only slightly: step time is linear in the capacity."""
    upper_bound = round_up_to_power_of_two(block_count)
    step = max(upper_bound // 8, min(upper_bound, _MIN_CAPACITY_STEP))
    return step * max(math.ceil(block_count / step), 1)


def _choose_block_length(matrix: CsrMatrix) -> int:
    """Padding averages half a block per row, so this adds at most one eighth to the entries."""
    return round_up_to_power_of_two(min(matrix.nnz / matrix.shape[0] / 8, _MAX_BLOCK_LENGTH))


def _count_blocks(matrix: CsrMatrix, rows: Array) -> Array:
    return -((matrix.indptr[rows] - matrix.indptr[rows + 1]) // _choose_block_length(matrix))


def gather_batch(device_data: PyTree, rows: Array | jax.Array, is_full_batch: bool) -> PyTree:
    """Select `rows` from each array of `device_data`. This function can be traced."""
    return jax.tree.map(
        lambda leaf: leaf if is_full_batch and not isinstance(leaf, BlockedCSR) else leaf[rows],
        device_data,
        is_leaf=lambda leaf: isinstance(leaf, BlockedCSR),
    )


class HostData:
    """Validated `arrays` = (inputs, targets, weights). The weights are None or have mean 1."""

    def __init__(self, data: PyTree, name: str = "data") -> None:
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise ValueError(f"{name} must be (inputs, targets) or (inputs, targets, weights).")
        inputs, self.targets, weights = jax.tree.map(
            _validate_array, (*data, None)[:3], is_leaf=lambda node: isinstance(node, list)
        )
        counts = [array.shape[0] for array in jax.tree.leaves((inputs, self.targets, weights))]
        if len(set(counts)) != 1 or not counts[0]:
            raise ValueError(f"The arrays of {name} need the same nonzero row count; got {counts}.")
        if weights is not None:
            if weights.ndim != 1 or not (weights.min() >= 0 and 0 < weights.max() < np.inf):
                raise ValueError(f"{name} needs one finite, non-negative weight per row.")
            weights = weights / weights.max()
            weights /= weights.mean()
        self.row_count = counts[0]
        self.arrays = inputs, self.targets, weights

    def needs_float64(self) -> bool:
        return any(map(_needs_float64, jax.tree.leaves(self.arrays[:2])))

    def is_finite(self) -> bool:
        arrays = jax.tree.leaves(self.arrays)
        return all(np.isfinite(a.data if sparse.issparse(a) else a).all() for a in arrays)


@dataclass
class BatchLoader:
    """Selects each step's rows as a pure function of `seed` and the step number.

    Epochs are counted from step `origin`. Every epoch contains every row, and its last batch
    wraps around to keep `batch_size` constant. If `seed` is None, the rows are not shuffled.
    """

    data: HostData
    batch_size: int
    dtype: DTypeLike
    seed: int | None = None
    origin: int = 0

    def __post_init__(self) -> None:
        check_not_forked()
        self.batch_size = min(self.batch_size, self.data.row_count)
        self.is_full_batch = self.batch_size == self.data.row_count
        self.steps_per_epoch = math.ceil(self.data.row_count / self.batch_size)
        self._cached_epoch: tuple[int, Array] | None = None
        self._device_data = jax.tree.map(self._transfer, self.data.arrays)

    def _transfer(self, matrix: Matrix) -> jax.Array | BlockedCSR:
        if not sparse.issparse(matrix):
            return _to_device(matrix, self.dtype, can_pad=not self.is_full_batch)
        counts = _count_blocks(matrix, np.arange(matrix.shape[0]))
        offsets = compute_offsets(counts)
        block_length = _choose_block_length(matrix)
        positions = concatenate_ranges(block_length * offsets[:-1], np.diff(matrix.indptr))

        def to_blocks(entries: Array, dtype: DTypeLike) -> jax.Array:
            blocks = np.zeros((offsets[-1], block_length), dtype)
            blocks.reshape(-1)[positions] = entries[: matrix.nnz]
            return _to_device(blocks, self.dtype)

        # Few batches exceed four standard deviations; `get_device_data` grows for those that do.
        capacity = self.batch_size * counts.mean() + 4 * self.batch_size**0.5 * counts.std()
        return BlockedCSR(
            to_blocks(matrix.data, self.dtype),
            to_blocks(matrix.indices, matrix.indices.dtype),
            _to_device(offsets.astype(matrix.indptr.dtype), self.dtype),
            matrix.shape[1],
            _round_capacity(min(capacity, offsets[-1])),
        )

    def get_device_data(self, rows: Array) -> PyTree:
        """Return the device arrays, with capacity for `rows`, of shape (batches, batch size)."""

        def reserve_capacity(matrix: Matrix, leaf: PyTree) -> PyTree:
            if not isinstance(leaf, BlockedCSR):
                return leaf
            required = _round_capacity(_count_blocks(matrix, rows).sum(axis=1).max())
            return replace(leaf, capacity=max(leaf.capacity, required))

        self._device_data = jax.tree.map(reserve_capacity, self.data.arrays, self._device_data)
        return self._device_data

    def get_rows(self, first_step: int, step_count: int) -> Array:
        """Return row indices of shape (step_count, batch_size). A full batch is listed once."""
        row_count = self.data.row_count
        if self.is_full_batch:
            return np.arange(row_count, dtype=np.int32)[None]
        start = first_step - self.origin
        stop = start + step_count
        if self.seed is None:
            indices = np.arange(start * self.batch_size, stop * self.batch_size)
            return (indices % row_count).astype(np.int32).reshape(step_count, -1)
        chunks = []
        for epoch_start in range(start - start % self.steps_per_epoch, stop, self.steps_per_epoch):
            if not self._cached_epoch or self._cached_epoch[0] != epoch_start:
                rng = np.random.default_rng([self.seed, self.origin + epoch_start])
                order = rng.permutation(row_count).astype(np.int32)
                batches = np.resize(order, (self.steps_per_epoch, self.batch_size))
                self._cached_epoch = epoch_start, batches
            chunks.append(self._cached_epoch[1][max(start - epoch_start, 0) : stop - epoch_start])
        return np.concatenate(chunks)
