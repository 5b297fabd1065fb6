"""The Hessian of the loss term, over coefficients in row-major order."""

from __future__ import annotations

from typing import Protocol, Self

import numpy as np

from widemargin.backends.design import Curvature, Design, LinearOperator, RowCosts
from widemargin.core.arrays import Array, split_rows, to_dense
from widemargin.runtime.thread_pool import run_tasks

# A multi-output Hessian this wide omits the rows below this fraction of the mean curvature.
_MIN_WIDTH_TO_OMIT_ROWS = 100
_MIN_RELATIVE_CURVATURE = 1e-3
_MAX_FLOAT32_WEIGHT = 1e20  # Beyond this or its inverse, products could overflow or underflow.

_MAX_WEIGHT_DRIFT = 0.1
_MAX_UPDATED_ROW_FRACTION = 0.6
_MAX_CANCELLATION = 1e8  # A diagonal entry that has shrunk by more has too few digits left.
_UPDATE_OVERHEAD_NS = 1e5
_UPDATE_OVERHEAD_PER_ROW_NS = 20.0


class LossHessian(Protocol):
    """A sum over the active rows, which are those with nonnegligible curvature.

    A `fraction` below 1 requests an estimate from that fraction of the active rows.
    """

    @property
    def local(self) -> LocalLossHessian | None:
        """This Hessian, if its rows are in this process."""

    def count_active_rows(self) -> int: ...

    def estimate_costs(self) -> RowCosts: ...

    def estimate_communication_cost(self, value_count: int) -> float:
        """Return the nanoseconds of overhead for a result of `value_count` values."""

    def multiply(self, direction: Array, *, use_float32: bool = False) -> Array: ...

    def compute_diagonal(self) -> Array: ...

    def compute_matrix(self, fraction: float, l2: Array | None = None) -> Array:
        """Return the dense matrix. Passing `l2` allows an `IncrementalGram` update."""

    def compute_class_blocks(self, fraction: float, n_threads: int = 1) -> Array:
        """Return the diagonal block of each class."""


def sample_proportionally(sizes: Array, fraction: float) -> tuple[Array, Array]:
    """Draw at most `fraction` of the indices in proportion to `sizes`, with importance weights."""
    probabilities = np.minimum(sizes * (fraction * len(sizes) / max(sizes.sum(), 1e-300)), 1.0)
    indices = np.flatnonzero(np.diff(np.floor(probabilities.cumsum()), prepend=0.0))
    return indices, 1 / probabilities[indices]


def compute_relative_squared_norms(design: Design) -> Array:
    """Return each row's squared norm divided by the lower quartile of the positive ones."""
    norms = design.get_squared_row_norms()
    positive = norms[norms > 0]
    quartile = len(positive) // 4
    return norms / np.partition(positive, quartile)[quartile] if len(positive) else norms


def compute_variances(probabilities: Array) -> Array:
    """Return p (1 - p), rounded up so that cancellation cannot make the Hessian indefinite."""
    return probabilities * (1 + 2 * np.finfo(np.float64).eps - probabilities)


class IncrementalGram:
    """X' diag(h) X for a sequence of weights h, updated only for rows whose weight has drifted.

    Each weight stays within 10% of its true value, and so does the matrix in every direction.
    Newton's method needs no more steps with it than with the exact matrix.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self._weights: Array | None = None

    def compute(self, curvature: Curvature, l2: Array) -> Array:
        """Return a new matrix, to whose diagonal the caller will add `l2`."""
        design = self._design
        rows, weights, _ = curvature
        row_count = design.shape[0]
        overhead = _UPDATE_OVERHEAD_NS + _UPDATE_OVERHEAD_PER_ROW_NS * row_count
        if len(rows) * design.estimate_costs(1).gram < overhead:
            return design.compute_gram(rows, weights)
        all_weights = weights if len(rows) == row_count else np.bincount(rows, weights, row_count)
        if not self._try_update(all_weights, _MAX_UPDATED_ROW_FRACTION * len(rows), l2):
            self._weights = all_weights.copy()
            self._matrix = design.compute_gram(rows, weights)
            self._max_diagonal = self._matrix.diagonal().copy()
        return self._matrix.copy()

    def _try_update(self, weights: Array, max_row_count: float, l2: Array) -> bool:
        if self._weights is None:
            return False
        factor = weights.max() / self._weights.max()  # A new C scales every row's weight.
        self._weights *= factor
        change = weights - self._weights
        rows = np.flatnonzero(np.abs(change) > _MAX_WEIGHT_DRIFT * weights)
        if len(rows) > max_row_count:
            return False
        self._weights[rows] = weights[rows]
        change = change[rows]
        self._matrix *= factor
        self._matrix += self._design.compute_gram(rows[change > 0], change[change > 0])
        self._max_diagonal = np.maximum(factor * self._max_diagonal, self._matrix.diagonal())
        self._matrix -= self._design.compute_gram(rows[change < 0], -change[change < 0])
        return all(self._max_diagonal <= _MAX_CANCELLATION * (self._matrix.diagonal() + l2))


class LocalLossHessian:
    """A `LossHessian` whose rows are in this process."""

    def __init__(
        self, design: Design, curvature: Curvature, gram: IncrementalGram | None = None
    ) -> None:
        self.design, self.curvature, self._gram = design, curvature, gram
        probabilities = curvature.probabilities
        self._output_count = 1 if probabilities is None else probabilities.shape[1]
        self._operators: dict[bool, LinearOperator] = {}

    @classmethod
    def create(
        cls, design: Design, weights: Array, p: Array | None, gram: IncrementalGram | None
    ) -> Self:
        """Select the active rows, given the weights and class probabilities `p` of all rows."""
        traces = weights if p is None else weights * (1 - np.einsum("ij,ij->i", p, p))
        threshold = 0.0
        if p is not None and design.shape[1] > _MIN_WIDTH_TO_OMIT_ROWS:
            threshold = _MIN_RELATIVE_CURVATURE * traces.mean()
            if traces.min() <= threshold:  # A row's contribution grows with its squared norm.
                traces *= np.maximum(compute_relative_squared_norms(design), 1.0)
        rows = np.flatnonzero(traces > threshold)
        if len(rows) < len(weights):
            weights = weights[rows]
            p = None if p is None else p.take(rows, axis=0)
        return cls(design, Curvature(rows, weights, p), gram)

    @property
    def local(self) -> Self:
        return self

    def count_active_rows(self) -> int:
        return len(self.curvature.rows)

    def estimate_costs(self) -> RowCosts:
        return self.design.estimate_costs(self._output_count)

    def estimate_communication_cost(self, value_count: int) -> float:
        return 0.0

    def multiply(self, direction: Array, *, use_float32: bool = False) -> Array:
        if use_float32 not in self._operators:
            is_safe = use_float32 and self._has_float32_range()
            operator = self.design.create_hessian_operator(self.curvature, use_float32=is_safe)
            self._operators[use_float32] = operator
        return self._operators[use_float32](direction)

    def _has_float32_range(self) -> bool:
        max_weight = self.curvature.weights.max(initial=0.0)
        return 1 / _MAX_FLOAT32_WEIGHT < max_weight < _MAX_FLOAT32_WEIGHT

    def _compute_row_diagonals(self) -> Array:
        """Return the diagonal of each active row's second derivative in its scores."""
        _, weights, probabilities = self.curvature
        if probabilities is None:
            return weights[:, None]
        diagonals = 1 - probabilities
        diagonals *= probabilities
        diagonals *= weights[:, None]
        return diagonals

    def compute_diagonal(self) -> Array:
        values = active_values = self._compute_row_diagonals()
        if len(values) < self.design.shape[0]:
            values = np.zeros((self.design.shape[0], self._output_count))
            values[self.curvature.rows] = active_values
        return self.design.multiply_transposed(values, squared=True)

    def _estimate_gram(self, weights: Array, fraction: float) -> Array:
        indices, factors = sample_proportionally(weights, fraction)
        return self.design.compute_gram(self.curvature.rows[indices], weights[indices] * factors)

    def compute_matrix(self, fraction: float, l2: Array | None = None) -> Array:
        rows, weights, probabilities = self.curvature
        if probabilities is not None:
            return self._compute_multi_output_matrix(probabilities, fraction)
        if fraction < 1:
            return self._estimate_gram(weights, fraction)
        if self._gram and l2 is not None:
            return self._gram.compute(self.curvature, l2)
        return self.design.compute_gram(rows, weights)

    def _compute_multi_output_matrix(self, probabilities: Array, fraction: float) -> Array:
        rows, weights, _ = self.curvature
        if fraction < 1:
            sample, factors = sample_proportionally(self._compute_row_diagonals().sum(1), fraction)
            rows, probabilities = rows[sample], probabilities[sample]
            weights = weights[sample] * factors
        width, class_count = self.design.shape[1], self._output_count
        size = width * class_count
        out = np.zeros((size, size))
        blocks: Array = np.zeros((size, width))
        for chunk in split_rows(len(rows), size):
            X = to_dense(self.design.to_matrix(rows[chunk])) * np.sqrt(weights[chunk, None])
            p = probabilities[chunk, None, :]
            outer = (X[:, :, None] * p).reshape(-1, size)
            out -= outer.T @ outer
            blocks += (X[:, :, None] * compute_variances(p)).reshape(-1, size).T @ X
        classes = np.arange(class_count)
        blocks = blocks.reshape(width, class_count, width).swapaxes(0, 1)
        out.reshape(width, class_count, width, class_count)[:, classes, :, classes] = blocks
        return out

    def compute_class_blocks(self, fraction: float, n_threads: int = 1) -> Array:
        diagonals = self._compute_row_diagonals()
        width = self.design.shape[1]
        blocks = np.empty((self._output_count, width, width))

        def compute_block(k: int) -> None:
            blocks[k] = self._estimate_gram(diagonals[:, k], fraction)

        run_tasks(compute_block, range(self._output_count), n_threads)
        return blocks
