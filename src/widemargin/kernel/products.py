"""Float64 products of the kernel matrix with a weight vector, and their error bounds."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from widemargin.backends.protocols import Gram, Kernel, Problems
from widemargin.core.arrays import (
    Array,
    CsrMatrix,
    Matrix,
    Ragged,
    concatenate_ranges,
    get_segment_sizes,
    shuffle_segments,
    split_rows,
)
from widemargin.kernel.rounding_error import FLOAT64_ROUNDOFF, bound_product_errors
from widemargin.runtime.jit import jit, jit_inline

# Roundings besides the additions: one per product, and two from beta to a model's coefficient.
_EXTRA_DEPTH = 3
_KAHAN_DEPTH = 2
_MIN_BLOCK_SIZE = 8
# Blocks of the minimum size are slow, so they are used only above this multiple of `max_errors`.
_MIN_BLOCK_ERROR_FACTOR = 20
_ROWS_PER_CHUNK = 4096
_DEKKER_FACTOR = 2.0**27 + 1


class Product:
    """K @ weights for each problem. `support` has the variable indices of the rows in `sources`.

    A sum of n terms has n roundings in the worst case. If that could exceed `max_errors`, the terms
    are summed in blocks that are added by Kahan summation, which leaves the roundings of one block.
    """

    def __init__(self, exact: Kernel, variables: Ragged, weights: Array, max_errors: Array) -> None:
        self._exact = exact
        support = np.flatnonzero(weights)
        offsets = support.searchsorted(variables.offsets)
        # Rows sorted by class would produce large partial sums, and lose digits to cancellation.
        self.support = support[shuffle_segments(offsets)]
        self.sources = Ragged(variables.values[self.support], offsets)
        self.weights = weights[self.support]
        counts = get_segment_sizes(offsets)
        self._block_size = max(int(counts.max()), 1)
        self._depths = counts + _EXTRA_DEPTH
        root_size = max(math.isqrt(self._block_size), _MIN_BLOCK_SIZE)
        for block_size, factor in ((root_size, 1), (_MIN_BLOCK_SIZE, _MIN_BLOCK_ERROR_FACTOR)):
            if not self.may_exceed(factor * max_errors):
                break
            self._block_size = block_size
            self._depths = np.minimum(block_size + _KAHAN_DEPTH, counts) + _EXTRA_DEPTH

    def may_exceed(self, max_errors: Array) -> bool:
        """Return whether the error bound at any source exceeds its problem's `max_errors`."""
        limits = max_errors.repeat(get_segment_sizes(self.sources.offsets))
        return bool((self.bound_errors(self.sources) > limits).any())

    def bound_errors(self, targets: Ragged) -> Array:
        return bound_product_errors(self._exact, targets, self.sources, self.weights, self._depths)

    def multiply(self, targets: Ragged) -> Array:
        starts, counts = self.sources.offsets[:-1], get_segment_sizes(self.sources.offsets)
        if counts.max() <= self._block_size:
            return self._exact.multiply(targets, self.sources, self.weights, reuse=False)
        product, compensation = np.zeros((2, len(targets.values)))
        for first in range(0, counts.max(), self._block_size):
            block = concatenate_ranges(starts + first, np.clip(counts - first, 0, self._block_size))
            sources = self.sources.take(block)
            terms = self._exact.multiply(targets, sources, self.weights[block], reuse=False)
            terms -= compensation
            total = product + terms
            compensation = (total - product) - terms
            product = total
        return product


@jit_inline
def _split_significand(value: float) -> tuple[float, float]:
    """Split `value` into two halves whose pairwise products are exact in float64 (Dekker)."""
    scaled = _DEKKER_FACTOR * value
    high = scaled - (scaled - value)
    return high, value - high


@jit
def _add_weighted_rows(
    indptr: Array, indices: Array, data: Array, weights: Array, sums: Array, corrections: Array
) -> None:
    """Add weights @ a CSR matrix to `sums` + `corrections`, by Ogita, Rump and Oishi's Dot2."""
    for row in range(len(weights)):
        weight_high, weight_low = _split_significand(weights[row])
        for entry in range(indptr[row], indptr[row + 1]):
            high, low = _split_significand(data[entry])
            term = weights[row] * data[entry]
            remainder = term - weight_high * high - weight_low * high - weight_high * low
            previous = sums[indices[entry]]
            total = sums[indices[entry]] = previous + term
            added = total - previous
            sum_error = (previous - (total - added)) + (term - added)
            corrections[indices[entry]] += sum_error + (weight_low * low - remainder)


class LinearProduct:
    """A `Product` for a linear kernel: X @ w, with w = X' weights summed in twice the precision.

    On unscaled columns, the terms of w cancel by more digits than a plain sum can certify.
    `rounded_weights` is, per source, |weight| if the fitted model rounds it, and otherwise zero.
    """

    def __init__(
        self,
        product: Product,
        get_rows: Callable[[Array], Matrix],
        row_norms: Array,
        rounded_weights: Array,
    ) -> None:
        self.support = product.support
        self.sources = product.sources
        self._get_rows = get_rows
        self._row_norms = row_norms
        self._coefficients: list[CsrMatrix] = []
        self._errors_per_norm = np.zeros(len(self.sources.offsets) - 1)
        column_count = get_rows(self.sources.values[:1]).shape[1]
        for p in range(len(self._errors_per_norm)):
            span = slice(*self.sources.offsets[p : p + 2])
            rows, weights = self.sources.values[span], product.weights[span]
            sums, corrections = np.zeros((2, column_count))
            for chunk in split_rows(len(rows), 1, _ROWS_PER_CHUNK):
                X = sparse.csr_array(get_rows(rows[chunk]), dtype=np.float64)
                structure = X.indptr.astype(np.int64), X.indices.astype(np.int64)
                _add_weighted_rows(*structure, X.data, weights[chunk], sums, corrections)
            coefficients = sums + corrections
            self._coefficients.append(sparse.csr_array(coefficients[None]))
            roundings = np.count_nonzero(coefficients) + 3
            weight_errors = 2 * len(rows) ** 2 * FLOAT64_ROUNDOFF * np.abs(weights)
            weight_errors += rounded_weights[span]
            self._errors_per_norm[p] = FLOAT64_ROUNDOFF * (
                roundings * np.linalg.norm(coefficients) + weight_errors @ row_norms[rows]
            )

    def bound_errors(self, targets: Ragged) -> Array:
        counts = get_segment_sizes(targets.offsets)
        return self._errors_per_norm.repeat(counts) * self._row_norms[targets.values]

    def multiply(self, targets: Ragged) -> Array:
        product = np.zeros(len(targets.values))
        for p, coefficients in enumerate(self._coefficients):
            span = slice(*targets.offsets[p : p + 2])
            rows = targets.values[span]
            for chunk in split_rows(len(rows), 1, _ROWS_PER_CHUNK):
                product[span][chunk] = self._get_rows(rows[chunk]) @ coefficients.toarray()[0]
        return product


def _find_rounded_variables(problems: Problems, beta: Array) -> Array:
    """Return the mask of variables whose conversion to model coefficients rounds them."""
    if problems.n_groups == 1:
        return np.zeros(len(beta), bool)
    if np.array_equal(problems.rows[::2], problems.rows[1::2]):  # NuSVR sums each row's pair.
        return (beta.reshape(-1, 2) != 0).all(axis=1).repeat(2)
    return np.ones(len(beta), bool)  # NuSVC divides by its margin.


def create_product(
    gram: Gram, problems: Problems, beta: Array, max_errors: Array
) -> Product | LinearProduct:
    """Return the fastest product with `beta` within `max_errors`, or else the most accurate."""
    product = Product(gram.exact, problems.variables, beta, max_errors)
    if not gram.get_linear_rows or not product.may_exceed(max_errors):
        return product
    is_rounded = _find_rounded_variables(problems, beta)
    rounded_weights = np.where(is_rounded, np.abs(beta), 0.0)[product.support]
    return LinearProduct(product, gram.get_linear_rows, gram.exact.bounds.sizes, rounded_weights)
