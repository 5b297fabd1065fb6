"""The Hessian of the penalized objective, and exact or approximate inverses of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from widemargin.backends.design import LinearOperator
from widemargin.core.arrays import Array, to_dense
from widemargin.linear.hessian import LocalLossHessian, LossHessian
from widemargin.linear.penalties import Penalty
from widemargin.runtime.thread_pool import run_tasks

_MAX_MATRIX_ORDER = 4096
_MAX_MULTI_OUTPUT_MATRIX_ORDER = 1024
_MAX_BLOCK_VALUES = 2**26  # Over the blocks of all classes.
_SAMPLE_ROWS_PER_COLUMN = 4
_MIN_SAMPLE_ROWS = 1500
_PRODUCTS_SAVED_IF_EXACT = 4  # Conjugate gradient iterations that an exact Hessian saves.
_NEGLIGIBLE_COST_NS = 5e5
_DIAGONAL_WEIGHT = 0.03  # A weight below 1 preserves the penalty's cluster of eigenvalues.


class PreconditionerOption(NamedTuple):
    name: str
    cost: float  # Nanoseconds for `build`.
    is_exact: bool
    build: Callable[[], LinearOperator]


def factorize(matrix: Array) -> LinearOperator:
    """Return the inverse by Cholesky with diagonal scaling. A singular `matrix` gets a ridge."""
    diagonal = matrix.diagonal()
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    for ridge in (1e-14, 1e-11, 1e-8, 1e-4, 1.0):
        scaled = matrix * scale * scale[:, None]
        np.fill_diagonal(scaled, 1 + ridge)
        factor, has_failed = lapack.dpotrf(scaled.T, lower=True, overwrite_a=True, clean=False)
        if not has_failed:
            break

    def solve(vector: Array) -> Array:
        x = blas.dtrsv(factor, vector.ravel() * scale, lower=True, overwrite_x=True)
        x = blas.dtrsv(factor, x, lower=True, trans=1, overwrite_x=True)
        return (x * scale).reshape(vector.shape)

    return solve


def _estimate_factorization_cost(order: int) -> float:
    return 5e4 + 6.0 * order**2 + order**3 / 90


def _complete_diagonal(matrix: Array, min_diagonal: Array | float, l2: Array) -> Array:
    """Restore the curvature of columns that a sample has missed, and add the penalty."""
    np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), min_diagonal) + l2)
    return matrix


class PenalizedHessian:
    """The Hessian of the loss plus the L2 penalty. Costs are in nanoseconds."""

    def __init__(
        self, loss: LossHessian, penalty: Penalty, output_count: int, n_threads: int
    ) -> None:
        self.loss, self.penalty = loss, penalty
        self._output_count, self._n_threads = output_count, n_threads
        self._width = len(penalty.l2)
        self._order = self._width * output_count
        self._row_count = loss.count_active_rows()
        self._row_costs = loss.estimate_costs()
        self.product_cost = 3e4 + 2 * self._row_count * self._row_costs.product + 8 * self._order
        self.product_cost += loss.estimate_communication_cost(self._order)

    def with_loss(self, loss: LossHessian) -> PenalizedHessian:
        return PenalizedHessian(loss, self.penalty, self._output_count, self._n_threads)

    def multiply(self, direction: Array, *, use_float32: bool) -> Array:
        return self.loss.multiply(direction, use_float32=use_float32) + self.penalty.l2 * direction

    def invert_diagonal(self) -> LinearOperator:
        diagonal = _DIAGONAL_WEIGHT * self.loss.compute_diagonal() + self.penalty.l2
        diagonal[diagonal <= 0] = 1.0
        return lambda vector: vector / diagonal

    def compute_matrix(self, sample_size: float = np.inf) -> Array:
        """Return the dense matrix, estimated from about `sample_size` rows if there are more."""
        class_count = self._output_count
        fraction = sample_size / self._row_count if sample_size < self._row_count else 1.0
        min_diagonal = self.loss.compute_diagonal().ravel() if fraction < 1 else -np.inf
        l2 = self.penalty.l2.repeat(class_count)
        out = _complete_diagonal(self.loss.compute_matrix(fraction, l2), min_diagonal, l2)
        if class_count > 1:
            # A common shift of all classes' scores is in the null space, so give it curvature.
            free = np.flatnonzero(self.penalty.is_unpenalized)
            curvature = out.diagonal().reshape(-1, class_count)[free].mean(axis=1) / class_count
            by_class = out.reshape(self._width, class_count, self._width, class_count)
            by_class[free, :, free, :] += curvature[:, None, None]
        return out

    def _invert_class_blocks(self, sample_size: int) -> LinearOperator:
        fraction = sample_size / max(self._row_count, 1)
        blocks = self.loss.compute_class_blocks(fraction, self._n_threads)
        diagonal = self.loss.compute_diagonal()
        l2 = self.penalty.l2[:, 0]
        inverses: dict[int, LinearOperator] = {}

        def invert_block(k: int) -> None:
            inverses[k] = factorize(_complete_diagonal(blocks[k], diagonal[:, k], l2))

        run_tasks(invert_block, range(self._output_count), self._n_threads)
        return lambda vector: np.column_stack([inverses[k](v) for k, v in enumerate(vector.T)])

    def _invert_by_woodbury(self, loss: LocalLossHessian) -> LinearOperator:
        """Factorize a matrix whose order is the active row count, instead of the column count."""
        rows, weights, _ = loss.curvature
        l2 = self.penalty.l2
        # The identity needs every coefficient penalized. Conjugate gradients correct the error.
        inverse_l2 = 1 / np.where(l2 > 0, l2, 1e-4 * (weights.sum() or 1.0))
        X = loss.design.to_matrix(rows)
        capacitance = to_dense((X * inverse_l2.T) @ X.T)
        capacitance.flat[:: len(capacitance) + 1] += 1 / weights
        solve = factorize(capacitance)
        return lambda vector: inverse_l2 * (vector - X.T @ solve(X @ (inverse_l2 * vector)))

    @property
    def _matrix_cost_per_row(self) -> float:
        order = self._order
        if self._output_count == 1:
            return self._row_costs.gram if order <= _MAX_MATRIX_ORDER else np.inf
        return order * (4 + order / 30) if order <= _MAX_MULTI_OUTPUT_MATRIX_ORDER else np.inf

    def _estimate_matrix_cost(self, row_count: int) -> float:
        cost = row_count * self._matrix_cost_per_row + _estimate_factorization_cost(self._order)
        return cost + self.loss.estimate_communication_cost(self._order**2)

    @property
    def exact_matrix_cost(self) -> float:
        """The cost to build and factorize the exact matrix, or infinity if it is too large."""
        return self._estimate_matrix_cost(max(self._row_count, 1))

    def list_options(self) -> list[PreconditionerOption]:
        """Return the factorizations that suit the problem's shape, best first."""
        width, row_count, class_count = self._width, self._row_count, self._output_count
        options = []
        if (row_cost := self._matrix_cost_per_row) < np.inf:
            size = max(_SAMPLE_ROWS_PER_COLUMN * self._order, _MIN_SAMPLE_ROWS)
            saving = max(_PRODUCTS_SAVED_IF_EXACT * self.product_cost, _NEGLIGIBLE_COST_NS)
            if is_exact := (row_count - size) * row_cost <= saving:
                size = row_count
            options.append(
                PreconditionerOption(
                    "cholesky" if is_exact else "cg-cholesky",
                    self._estimate_matrix_cost(size),
                    is_exact,
                    lambda: factorize(self.compute_matrix(size)),
                )
            )
        elif class_count > 1 and width <= min(_MAX_MATRIX_ORDER, _MAX_BLOCK_VALUES / self._order):
            # Few rows have much curvature in any one class, and importance sampling finds them.
            size = max(_SAMPLE_ROWS_PER_COLUMN * width, _MIN_SAMPLE_ROWS)
            size = min(size, 4 * row_count // class_count)
            cost = min(size, row_count) * self._row_costs.gram + _estimate_factorization_cost(width)
            cost = class_count * cost + self.loss.estimate_communication_cost(self._order * width)
            build = partial(self._invert_class_blocks, size)
            options.append(PreconditionerOption("cg-blocks", cost, False, build))
        has_few_rows = 0 < row_count < min(width / 2, _MAX_MATRIX_ORDER)
        if self.loss.local and class_count == 1 and has_few_rows and self.penalty.l2.any():
            cost = _NEGLIGIBLE_COST_NS + row_count**2 * self._row_costs.product / 4
            cost += _estimate_factorization_cost(row_count)
            rank = 0 if not options or 4 * cost < options[0].cost else 1
            build = partial(self._invert_by_woodbury, self.loss.local)
            options.insert(rank, PreconditionerOption("cg-woodbury", cost, False, build))
        return options
