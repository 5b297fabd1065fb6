"""Array types, and utilities for ragged arrays: variable-length segments stored contiguously."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Array = NDArray[Any]
# Without duplicate entries.
type CsrMatrix = sparse.csr_array | sparse.csr_matrix
# Two-dimensional, in float32 or float64.
type Matrix = Array | CsrMatrix
# A NumPy array or a PyTorch tensor. PyTorch is optional, so its types cannot be named here.
DeviceArray = Any

_INVERSE_GOLDEN_RATIO = 0.6180339887498949


class Ragged(NamedTuple):
    """A ragged array, whose segment p is values[offsets[p] : offsets[p + 1]]."""

    values: Array
    offsets: Array

    @classmethod
    def from_single(cls, values: Array) -> Ragged:
        return cls(values, np.array([0, len(values)]))

    @classmethod
    def from_sizes(cls, values: Array, sizes: Array) -> Ragged:
        return cls(values, compute_offsets(sizes))

    @classmethod
    def concatenate(cls, arrays: list[Ragged]) -> Ragged:
        sizes = np.concatenate([get_segment_sizes(array.offsets) for array in arrays])
        return cls.from_sizes(np.concatenate([array.values for array in arrays]), sizes)

    def get_segment(self, index: int) -> Array:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def take(self, indices: Array) -> Ragged:
        """Return the values at the ascending flat `indices`, each in its original segment."""
        return Ragged(self.values[indices], indices.searchsorted(self.offsets))


def compute_offsets(sizes: Array) -> Array:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def get_segment_sizes(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def concatenate_ranges(starts: Array, sizes: Array) -> Array:
    """Return the concatenation of arange(start, start + size) over `starts` and `sizes`."""
    offsets = compute_offsets(sizes)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(sizes)


def reduce_segments(ufunc: np.ufunc, values: Array, offsets: Array) -> Array:
    """Reduce each segment of `values` with `ufunc`. An empty segment gives zero."""
    is_nonempty = offsets[1:] > offsets[:-1]
    if is_nonempty.all():
        return ufunc.reduceat(values, offsets[:-1])
    result = np.zeros((len(is_nonempty), *values.shape[1:]), values.dtype)
    result[is_nonempty] = ufunc.reduceat(values, offsets[:-1][is_nonempty])
    return result


def shuffle_segments(offsets: Array) -> Array:
    """Return flat indices that permute each segment in a fixed, quasi-random order."""
    segments = np.arange(len(offsets) - 1).repeat(get_segment_sizes(offsets))
    return np.argsort(segments + np.arange(len(segments)) * _INVERSE_GOLDEN_RATIO % 1)


def round_up[Size: (int, Array)](size: Size, multiple: int) -> Size:
    return -(-size // multiple) * multiple


def split_rows(row_count: int, row_size: float, chunk_size: int = 2**18) -> list[slice]:
    """Return row slices that each cover about `chunk_size` values, to keep temporaries small."""
    step = max(1, int(chunk_size / max(row_size, 1)))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def stack_rows(blocks: list[Matrix]) -> Matrix:
    """Stack `blocks` vertically. The result is sparse if any block is."""
    if any(map(sparse.issparse, blocks)):
        return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return blocks[0] if len(blocks) == 1 else np.vstack(blocks)


def to_dense(matrix: Matrix) -> Array:
    """Convert a sparse `matrix` to an array. A dense one is returned without a copy."""
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def is_tensor(data: object) -> bool:
    """Return whether `data` is a PyTorch tensor, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def get_namespace(array: DeviceArray) -> ModuleType:
    """Return the module whose functions accept `array`: `numpy` or `torch`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def compute_dot(first: DeviceArray, second: DeviceArray) -> float:
    """Return the sum of the elementwise products of two arrays of the same shape."""
    return float(first.ravel() @ second.ravel())


def is_dask(data: object) -> bool:
    """Return whether `data` is a Dask array, DataFrame or Series, without importing Dask."""
    return hasattr(data, "__dask_graph__")
