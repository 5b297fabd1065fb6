"""The protocols that a backend implements, and the records that it exchanges with the solvers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from widemargin.backends.design import Design
from widemargin.core.arrays import Array, Matrix, Ragged

# Rounding errors rarely exceed this multiple of their estimate. Used only for stopping heuristics.
MAX_NOISE_FACTOR = 16.0


@dataclass(frozen=True)
class KernelFunction:
    """A built-in kernel: "linear", "poly", "sigmoid", "rbf" or "laplacian"."""

    name: str
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    @property
    def is_radial(self) -> bool:
        """Whether the kernel depends only on the difference between two rows."""
        return self.name in ("rbf", "laplacian")

    @property
    def is_definite(self) -> bool:
        """Whether every Gram matrix of this kernel is positive semidefinite."""
        if self.name == "poly":
            return self.coef0 >= 0 or self.degree <= 1
        return self.name != "sigmoid"


class Problems(NamedTuple):
    """A batch of quadratic programs over one kernel matrix K, concatenated. Each has the form

        minimize    beta' K[rows, rows] beta / 2 + linear' beta + epsilon |beta|_1
        subject to  lower <= beta <= upper,
                    the sum of beta over each group keeps its initial value.

    `offsets` delimits the problems, and `epsilon` has one entry per problem. The other arrays have
    one entry per variable. Several variables may refer to the same row.
    """

    offsets: Array
    rows: Array
    linear: Array
    lower: Array
    upper: Array
    groups: Array
    epsilon: Array
    n_groups: int

    @property
    def variables(self) -> Ragged:
        """The row of each variable, segmented by problem."""
        return Ragged(self.rows, self.offsets)

    def _select(self, variables: Array | slice, offsets: Array, epsilon: Array) -> Problems:
        columns = (self.rows, self.linear, self.lower, self.upper, self.groups)
        rows, linear, lower, upper, groups = (column[variables] for column in columns)
        return Problems(offsets, rows, linear, lower, upper, groups, epsilon, self.n_groups)

    def take(self, indices: Array) -> Problems:
        """Restrict the problems to the variables at the ascending `indices`."""
        return self._select(indices, indices.searchsorted(self.offsets), self.epsilon)

    def slice_problems(self, first: int, count: int = 1) -> Problems:
        """Return `count` consecutive problems, starting at index `first`."""
        offsets = self.offsets[first : first + count + 1]
        epsilon = self.epsilon[first : first + count]
        return self._select(slice(offsets[0], offsets[-1]), offsets - offsets[0], epsilon)


class ValueBounds(NamedTuple):
    """Worst-case bounds on kernel values, as two factors per row.

    |K[i, j]| <= sizes[i] * sizes[j], and the error of a computed K[i, j] is at most
    roundoff * errors[i] * errors[j]. The latter includes the rounding of the product with a weight
    and of any float32 additions in `Kernel.multiply`.
    """

    errors: Array
    sizes: Array

    def take(self, rows: Array) -> ValueBounds:
        return ValueBounds(self.errors[rows], self.sizes[rows])


class Kernel(Protocol):
    """The kernel matrix of the training rows, in one floating-point precision.

    The typical error of K[i, j] is `roundoff * magnitudes[i] * magnitudes[j]`. That estimate is
    used only for stopping heuristics. Certificates use `bounds`.
    """

    @property
    def roundoff(self) -> float: ...

    @property
    def magnitudes(self) -> Array: ...

    @property
    def bounds(self) -> ValueBounds:
        """Bounds on all values computed so far. The object is replaced only when they increase."""

    @property
    def cost(self) -> float:
        """The estimated nanoseconds to compute one uncached value."""

    @property
    def max_working_set_size(self) -> int: ...

    @property
    def max_trial_size(self) -> int:
        """The maximum variable count of a trial solve, or zero if trials are unsupported."""

    def multiply(
        self, targets: Ragged, sources: Ragged, weights: Array, *, reuse: bool = True
    ) -> Array:
        """Return K[targets, sources] @ weights in float64, concatenated over the segments.

        `reuse` is a hint to cache the rows of `sources`. If `targets` is the same object as
        `sources`, the backend may compute only one triangle of each block.
        """


class HostKernel(Kernel, Protocol):
    """A kernel that solves working sets in host memory. Compare `decomposition.DeviceKernel`."""

    def solve_subproblems(
        self,
        working: Problems,
        beta: Array,
        gradient: Array,
        tolerance: Array,
        max_steps: Array,
        is_whole: Array,
        *,
        is_trial: bool = False,
    ) -> Array:
        """Optimize `beta` in place to `tolerance`, and return the step count of each problem.

        It may return early to stay interruptible. With `is_trial`, it returns once SMO exceeds a
        small work budget. Where `is_whole`, K @ (the change in `beta`) is added to `gradient`, with
        the accuracy of `multiply`. Otherwise `gradient` is overwritten with scratch values.
        """


class Gram(Protocol):
    """The kernel matrix in float64 and, where that is faster, also in reduced precision."""

    @property
    def exact(self) -> Kernel: ...

    @property
    def approximate(self) -> Kernel | None: ...

    @property
    def primal_design_factory(self) -> Callable[[Array, Array | None], Design] | None:
        """A factory from row indices and an optional extra column to their design matrix.

        It is None unless the kernel is linear and the primal problem is the faster to solve.
        """

    @property
    def get_linear_rows(self) -> Callable[[Array], Matrix] | None:
        """For a linear kernel, a function from row indices to those rows of X in host memory."""

    def get_max_batch_size(self, size: int) -> int:
        """Return the maximum number of problems per batch, if each has `size` variables."""

    def run_batches(self, work: Callable[[int], None], n_batches: int) -> None:
        """Call `work` with each batch index. Calls start in order and may run concurrently."""

    @property
    def max_concurrent_batches(self) -> int: ...

    @property
    def caches_values(self) -> bool:
        """Whether kernel values are cached."""

    @property
    def has_spare_memory(self) -> bool:
        """Whether the memory budget allows a second Gram of this size at the same time."""

    @property
    def preferred_variable_count(self) -> int:
        """The number of variables that a search should batch together, even across values of C.

        It is zero if one problem saturates the backend, so that warm starts along C are faster.
        """

    def open_batch(self) -> AbstractContextManager[None]:
        """Return the context for solving one batch. Its exit releases per-batch resources."""


class Expansion(Protocol):
    """Weighted sums of kernel values between new rows and the support vectors.

    The support vectors are divided into segments, and each vector has a row of coefficients.
    """

    def compute_products(self, X: Matrix, n_threads: int) -> Array:
        """Return out[i, s] = K[X[i], segment s] @ coefficients[segment s], in float64."""

    def compute_float32_products(
        self, X: Matrix, n_threads: int
    ) -> tuple[Array, Array, Array] | None:
        """Return the same in float32, and two arrays whose outer product bounds the errors.

        Return None if float32 would be no faster, or could overflow.
        """


# A built-in kernel, a precomputed matrix, or a function of two arrays of row indices.
KernelSource = KernelFunction | Array | Callable[[Array, Array], Array]


class Backend(Protocol):
    """A factory for one device's operations. `n_threads` applies to work on the local CPU."""

    @property
    def n_threads(self) -> int: ...

    def create_gram(
        self,
        kernel: KernelSource,
        X: Matrix,
        order: Ragged,
        cache_size: float | None,
        seconds: float,
        *,
        is_shared: bool = False,
    ) -> Gram:
        """Create the Gram matrix of X[order.values], whose rows the solver indexes from zero.

        `order.offsets` delimits the segments that problems consist of, such as classes. `seconds`
        is the remaining time. `is_shared` means that many fits will use it, as in a search.
        """

    def create_design(self, X: Matrix, *, has_intercept: bool, centered: bool) -> Design:
        """Create a design matrix. Centering shifts the intercept, which must be unpenalized."""

    def create_expansion(
        self, function: KernelFunction, support: Matrix, segments: Array, coefficients: Array
    ) -> Expansion: ...

    def compute_scores(self, X: Matrix, coef: Array) -> Array:
        """Return X @ coef in float64."""
