"""A fitted kernel model: its decision values and its votes, computed in bounded memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from widemargin.backends.cpu.expansion import compute_segment_products
from widemargin.backends.protocols import Backend, Expansion, KernelFunction
from widemargin.core.arrays import Array, Matrix, compute_offsets, split_rows
from widemargin.core.sklearn_compat import count_samples
from widemargin.runtime.jit import jit

_CHUNK_VALUES = 2**22
_USER_KERNEL_CHUNK_VALUES = 2**20


@cache
def get_class_pairs(n_classes: int) -> tuple[Array, Array]:
    """Return the first and second class of each one-vs-one model, in LIBSVM's order."""
    first, second = np.triu_indices(n_classes, 1)
    return first, second


@jit
def _add_pair_products(products: Array, intercepts: Array, out: Array) -> None:
    for row in range(len(out)):
        pair = 0
        for i in range(products.shape[1]):
            for j in range(i + 1, products.shape[1]):
                total = np.float64(products[row, i, j - 1]) + products[row, j, i]
                out[row, pair] = total + intercepts[pair]
                pair += 1


@jit
def _add_votes(
    decisions: Array, pair_errors: Array, row_errors: Array, threshold: float, out: Array
) -> None:
    n_classes = out.shape[2]
    for row in range(len(decisions)):
        pair = 0
        for i in range(n_classes):
            for j in range(i + 1, n_classes):
                value = decisions[row, pair]
                is_uncertain = not abs(value) >= row_errors[row] * pair_errors[pair]
                out[0, row, i] += (value > threshold) & (not is_uncertain)
                out[0, row, j] += (value <= threshold) & (not is_uncertain)
                out[1, row, i] += is_uncertain
                out[1, row, j] += is_uncertain
                out[2, row, i] += value
                out[2, row, j] -= value
                pair += 1


def _count_votes(
    decisions: Array,
    n_classes: int,
    errors: tuple[Array, Array] | None = None,
    threshold: float = 0.0,
) -> Array:
    """Return the certain votes, uncertain votes and summed decisions of each row and class.

    The outer product of the two `errors` arrays bounds the errors of `decisions`.
    """
    out = np.zeros((3, len(decisions), n_classes))
    row_errors, pair_errors = errors or (np.zeros(len(decisions)), np.zeros(decisions.shape[1]))
    _add_votes(np.ascontiguousarray(decisions), pair_errors, row_errors, threshold, out)
    return out


def compute_ovr_scores(decisions: Array, n_classes: int) -> Array:
    """Return scikit-learn's one-vs-rest scores: votes, plus under 1/3 for the summed decisions."""
    # In those scores, a decision value of zero votes for the first class.
    votes, _, sums = _count_votes(decisions, n_classes, threshold=-5e-324)
    return votes + sums / (3 * (np.abs(sums) + 1))


class UserKernel(Protocol):
    @property
    def values_per_row(self) -> int:
        """The number of kernel values that a call allocates for each row."""

    def __call__(self, rows: Any) -> Array:
        """Return the kernel matrix between `rows` and the support vectors."""


@dataclass
class KernelModel:
    """A model in LIBSVM's layout and signs: a positive decision votes for a pair's first class.

    `n_support` counts the support vectors of each class. A regressor has a single count.
    """

    kernel: KernelFunction | UserKernel
    support_vectors: Matrix
    n_support: Array
    dual_coef: Array
    intercepts: Array

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _segment_offsets(self) -> Array:
        if len(self.n_support) > 2:
            return compute_offsets(self.n_support)
        return np.array([0, self.dual_coef.shape[1]])

    @cached_property
    def weights(self) -> Array:
        """For a linear kernel, the primal coefficients, with one row per binary model."""
        class_weights = [
            self.dual_coef[:, start:stop] @ self.support_vectors[start:stop]
            for start, stop in pairwise(self._segment_offsets)
        ]
        return self._sum_pairs(np.array(class_weights).transpose(2, 0, 1)).T

    def _get_expansion(self, backend: Backend) -> Expansion | None:
        """Return the cached expansion on `backend`, or None if prediction needs none."""
        kernel = self.kernel
        if not (isinstance(kernel, KernelFunction) and self.dual_coef.size):
            return None
        if kernel.name == "linear":
            return None
        expansions = vars(self).setdefault("_expansions", {})
        if type(backend) not in expansions:
            expansions[type(backend)] = backend.create_expansion(
                kernel, self.support_vectors, self._segment_offsets, self.dual_coef.T
            )
        return expansions[type(backend)]

    def _sum_pairs(self, products: Array, intercepts: Array | None = None) -> Array:
        """Return, for each pair, the sum of its two classes' `products` and its intercept."""
        if intercepts is None:
            intercepts = np.zeros(len(self.intercepts))
        if len(self._segment_offsets) == 2:
            return products[:, 0] + intercepts
        out = np.empty((len(products), len(intercepts)))
        _add_pair_products(np.ascontiguousarray(products), intercepts, out)
        return out

    def _compute_chunk_decisions(self, X: Any, backend: Backend) -> Array:
        if expansion := self._get_expansion(backend):
            products = expansion.compute_products(X, backend.n_threads)
        elif isinstance(self.kernel, KernelFunction):
            return backend.compute_scores(X, self.weights.T) + self.intercepts
        elif self.dual_coef.size:
            products = compute_segment_products(
                self.kernel(X), self._segment_offsets, self.dual_coef.T
            )
        else:
            return np.tile(self.intercepts, (count_samples(X), 1))
        return self._sum_pairs(products, self.intercepts)

    def _map_chunks(self, X: Any, compute: Callable[[Any], Array]) -> Array:
        row_count = X.shape[0] if hasattr(X, "shape") else len(X)  # Faster than `count_samples`.
        output_size = 4.0 * len(self.intercepts)
        if isinstance(self.kernel, KernelFunction):
            chunks = split_rows(row_count, output_size + X.size / row_count, _CHUNK_VALUES)
        else:
            row_size = output_size + self.kernel.values_per_row
            chunks = split_rows(row_count, row_size, _USER_KERNEL_CHUNK_VALUES)
        if len(chunks) == 1:
            return compute(X)
        return np.concatenate([compute(X[chunk]) for chunk in chunks])

    def compute_decisions(
        self, X: Any, backend: Backend, transform: Callable[[Array], Array] = np.asarray
    ) -> Array:
        """Return float64 decision values, one column per model, after a row-wise `transform`."""
        return self._map_chunks(
            X, lambda rows: transform(self._compute_chunk_decisions(rows, backend))
        )

    def predict_classes(self, X: Any, backend: Backend, *, break_ties: bool = False) -> Array:
        """Return the index of the class with most votes in float64.

        Rows are evaluated in float32 first, and again if rounding could change the result.
        """
        n_classes = max(len(self.n_support), 2)
        expansion = self._get_expansion(backend)

        def predict_in_float64(rows: Any) -> Array:
            decisions = self._compute_chunk_decisions(rows, backend)
            if n_classes == 2:
                return (decisions[:, 0] <= 0).astype(np.intp)
            if break_ties:
                return compute_ovr_scores(decisions, n_classes).argmax(axis=1)
            return _count_votes(decisions, n_classes)[0].argmax(axis=1)

        def predict_chunk(rows: Any) -> Array:
            approximate = (
                expansion.compute_float32_products(rows, backend.n_threads) if expansion else None
            )
            if approximate is None:
                return predict_in_float64(rows)
            products, row_errors, class_errors = approximate
            errors = row_errors, self._sum_pairs(class_errors[None])[0]
            decisions = self._sum_pairs(products, self.intercepts)
            certain, uncertain, _ = _count_votes(decisions, n_classes, errors)
            winners = certain.argmax(axis=1)
            can_win = certain + uncertain >= certain.max(axis=1, keepdims=True)
            if len(ambiguous := np.flatnonzero(can_win.sum(axis=1) > 1)):
                winners[ambiguous] = predict_in_float64(rows[ambiguous])
            return winners

        return self._map_chunks(X, predict_chunk)


class PrecomputedDecisionModel(KernelModel):
    """A model whose input is its own decision values, in place of rows of features."""

    def __init__(self, n_classes: int) -> None:
        empty = np.empty((0, 0))
        super().__init__(KernelFunction("linear"), empty, np.zeros(n_classes), empty, empty)

    def _compute_chunk_decisions(self, X: Any, backend: Backend) -> Array:
        return X
