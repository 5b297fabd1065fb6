"""The design matrix of a linear model, as each backend presents it to the solvers.

`Design` has the products that Newton's method needs. Optional capabilities are properties, which
are None where a backend lacks them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from widemargin.core.arrays import Array, DeviceArray, Matrix

if TYPE_CHECKING:
    from widemargin.backends.cpu.csr import Csr
    from widemargin.backends.cpu.design import CpuDesign

LinearOperator = Callable[[Array], Array]
# Maps a range of rows and the design's block for it to scalars or arrays on the device.
BlockFunction = Callable[[slice, DeviceArray], tuple[Any, ...]]


class Curvature(NamedTuple):
    """A loss's second derivatives in the scores, for the `rows` where they are not negligible.

    For one output, a row's second derivative is its weight. For several, it is the matrix
    weight * (diag(p) - p p'), where p is the row's `probabilities`.
    """

    rows: Array
    weights: Array
    probabilities: Array | None = None


class RowCosts(NamedTuple):
    """Estimated nanoseconds per row in `Design.multiply` and in `Design.compute_gram`."""

    product: float
    gram: float


class Design(Protocol):
    """X - `center`, followed by a column of ones if the model has an intercept.

    Coefficients have shape (columns, outputs), and scores have shape (rows, outputs).
    """

    shape: tuple[int, int]
    center: Array
    is_sparse: bool = False
    is_distributed: bool = False

    @property
    def host(self) -> CpuDesign | None:
        """The design in host memory, for compiled loops over single rows."""
        return None

    @property
    def blocked(self) -> BlockedDesign | None:
        return None

    @property
    def on_device(self) -> DeviceDesign | None:
        return None

    def find_extremes(self) -> Array:
        """Return values that include the largest magnitude, or a non-finite value if X has one."""

    def get_squared_row_norms(self) -> Array: ...

    def estimate_costs(self, output_count: int) -> RowCosts: ...

    def multiply(self, coef: Array) -> Array:
        """Return X @ coef."""

    def multiply_transposed(self, values: Array, *, squared: bool = False) -> Array:
        """Return X.T @ values, or (X * X).T @ values if `squared`."""

    def create_hessian_operator(
        self, curvature: Curvature, *, use_float32: bool = False
    ) -> LinearOperator:
        """Return the map from a direction to X.T @ H @ X @ direction, where H is `curvature`."""

    def compute_gram(self, rows: Array, weights: Array) -> Array:
        """Return X[rows].T @ diag(weights) @ X[rows]."""

    def take_rows(self, rows: Array) -> Design: ...

    def to_matrix(self, rows: Array | None = None) -> Matrix:
        """Return `rows`, or all rows, in host memory."""

    def extract_columns(self, columns: Array) -> tuple[Csr, Array]:
        """Return a matrix whose rows include `columns` of X, and each column's row index in it."""


class BlockedDesign(Design, Protocol):
    """A design whose rows can be read in dense blocks on its own device."""

    @property
    def blocked(self) -> Self:
        return self

    def upload(self, array: Array) -> DeviceArray: ...

    def sum_over_blocks(
        self, compute: BlockFunction, output_count: int, dtype: type[np.floating]
    ) -> list[Array]:
        """Sum each result of `compute` over the blocks, in float64 and in a fixed order.

        A block is small enough for several temporaries of `output_count` values per row.
        """

    def sum_by_group(
        self, values: DeviceArray, groups: DeviceArray, group_count: int
    ) -> DeviceArray:
        """Return an array whose row g is the sum of the rows of `values` in group g."""


class DeviceDesign(BlockedDesign, Protocol):
    """A dense design on a GPU. `multiply_transposed` also accepts device arrays."""

    @property
    def on_device(self) -> Self:
        return self

    def use_device(self) -> AbstractContextManager[None]:
        """Return the context in which the calling thread may operate on device arrays."""

    def download(self, array: DeviceArray) -> Array: ...

    def multiply_on_device(self, coef: Array) -> DeviceArray: ...

    def take_rows(self, rows: Array) -> DeviceDesign: ...


def sample_row_indices(row_count: int, sample_size: int) -> Array:
    """Return a sorted uniform sample without replacement, from a fixed seed."""
    return np.sort(np.random.default_rng(0).choice(row_count, sample_size, False, shuffle=False))
