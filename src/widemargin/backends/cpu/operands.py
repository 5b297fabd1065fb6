"""Select a storage format and an evaluator for a built-in kernel, from the shape of the data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from widemargin.backends.common.error_bounds import compute_value_bounds
from widemargin.backends.common.formulas import (
    DOT,
    EXTREME_EXPONENT,
    MANHATTAN,
    SAFE_EXPONENT,
    SQUARED,
    Formula,
    compute_magnitudes,
    get_formula,
    is_float32_safe,
    select_distance_measures,
)
from widemargin.backends.cpu.blocks import BlasEvaluator, DenseRows
from widemargin.backends.cpu.evaluator import Evaluator
from widemargin.backends.cpu.fused import FusedEvaluator
from widemargin.backends.cpu.packing import TERM_COST_NS, Layout, pack_rows
from widemargin.backends.cpu.quantized import (
    Quantization,
    QuantizedEvaluator,
    estimate_quantized_cost,
    infer_quantization,
    quantize_rows,
)
from widemargin.backends.protocols import KernelFunction, ValueBounds
from widemargin.core.arrays import Array, Matrix, get_segment_sizes, to_dense
from widemargin.runtime.memory import Scratch

_MIN_SAMPLE_ROWS = 32
_MAX_SAMPLE_ROWS = 512  # Enough to estimate a column's density and mean.
_TARGET_SAMPLE_VALUES = 2**19
_MAX_FLOAT64_COPY_ROWS = 512  # With so few rows, every product would convert all of them again.
_MAX_TINY_DATA_VALUES = 2**12  # Up to this size, the choice of format does not matter.


class Operand(NamedTuple):
    """Rows in the format and precision that an evaluator reads, with their error model."""

    rows: Any  # The format depends on the `Operands` that created them.
    magnitudes: Array
    compute_bounds: Callable[[], ValueBounds]


class Operands(ABC):
    """The rows X[order], which also determine the format of any rows evaluated against them."""

    cost: float  # Estimated nanoseconds per float32 value.

    def __init__(self, formula: Formula, X: Matrix, order: Array, n_threads: int) -> None:
        self._formula, self._X, self._order, self._n_threads = formula, X, order, n_threads
        self._cached_operands: dict[np.dtype, Operand] = {}
        self._scratch = Scratch()

    @abstractmethod
    def _convert(self, dtype: np.dtype, other: Matrix | None) -> Operand: ...

    @abstractmethod
    def _instantiate_evaluator(
        self, dtype: np.dtype, left: Operand, right: Operand
    ) -> Evaluator: ...

    def _select_rows(self, other: Matrix | None) -> tuple[Matrix, Array]:
        return (self._X, self._order) if other is None else (other, np.arange(other.shape[0]))

    def get_operand(self, dtype: DTypeLike, other: Matrix | None = None) -> Operand:
        """Convert `other`, by default X[order]. float32 may overflow; see `is_float32_safe`."""
        dtype = np.dtype(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            if other is not None:
                return self._convert(dtype, other)
            if dtype not in self._cached_operands:
                self._cached_operands[dtype] = self._convert(dtype, None)
        return self._cached_operands[dtype]

    def create_cross_evaluator(self, dtype: DTypeLike, left: Operand, right: Operand) -> Evaluator:
        evaluator = self._instantiate_evaluator(np.dtype(dtype), left, right)
        evaluator.magnitudes, evaluator.compute_bounds = left.magnitudes, left.compute_bounds
        evaluator.cost = self.cost * np.dtype(dtype).itemsize / 4
        return evaluator

    def is_float32_safe(self, row_magnitudes: Array) -> bool:
        return is_float32_safe(self._formula, row_magnitudes)

    def create_evaluator(self, dtype: DTypeLike, other: Matrix | None = None) -> Evaluator:
        """Return the kernel between `other`, by default X[order], and X[order]."""
        return self.create_cross_evaluator(
            dtype, self.get_operand(dtype, other), self.get_operand(dtype)
        )

    def create_float32_evaluator(self, other: Matrix | None = None) -> Evaluator | None:
        """Like `create_evaluator`, but return None where float32 is not safe."""
        right = self.get_operand(np.float32)
        if not self.is_float32_safe(right.magnitudes):
            return None
        left = self.get_operand(np.float32, other)
        is_safe = self.is_float32_safe(left.magnitudes)
        return self.create_cross_evaluator(np.float32, left, right) if is_safe else None


def _estimate_blas_cost(feature_count: int) -> float:
    return 0.8 + 0.023 * feature_count


class _BlasOperands(Operands):
    def __init__(
        self, formula: Formula, X: Matrix, order: Array, n_threads: int, sample: Matrix
    ) -> None:
        super().__init__(formula, X, order, n_threads)
        self.cost = _estimate_blas_cost(X.shape[1])
        self._center = np.zeros(X.shape[1])
        if formula.measure != DOT:
            self._center = np.asarray(sample.mean(axis=0, dtype=np.float64)).ravel()

    def has_extreme_norms(self) -> bool:
        exponent = -self._formula.slope * self.get_operand(np.float64).rows.norms.max()
        return self._formula.measure != DOT and exponent > EXTREME_EXPONENT

    def _convert(self, dtype: np.dtype, other: Matrix | None) -> Operand:
        X, order = self._select_rows(other)
        is_small = len(order) <= _MAX_FLOAT64_COPY_ROWS
        stores_copy = other is not None or dtype == np.float32 or is_small
        rows = DenseRows(X, order, self._center, dtype, self._n_threads, stores_copy=stores_copy)
        terms = X.shape[1], rows.norms, 0.0
        compute_bounds = partial(compute_value_bounds, self._formula, dtype.itemsize, *terms)
        return Operand(rows, compute_magnitudes(self._formula, *terms), compute_bounds)

    def _instantiate_evaluator(self, dtype: np.dtype, left: Operand, right: Operand) -> Evaluator:
        return BlasEvaluator(self._formula, left.rows, right.rows, self._scratch)


class _FusedOperands(Operands):
    def __init__(
        self, formula: Formula, X: Matrix, order: Array, n_threads: int, layout: Layout
    ) -> None:
        super().__init__(formula, X, order, n_threads)
        self._layout = layout
        self._power = 1 if formula.measure == MANHATTAN else 2
        self._packed, self._rare = pack_rows(X, order, self._layout, self._power, n_threads)
        if formula.measure != DOT and len(columns := self._find_extreme_columns()):
            density = layout.density.copy()
            density[columns] = 1.0
            self._layout = Layout(density)
            self._packed, self._rare = pack_rows(X, order, self._layout, self._power, n_threads)
        self.cost = self._layout.cost

        dense = self._packed.dense
        self._center = dense[:: -(-len(dense) // _MAX_SAMPLE_ROWS)].mean(axis=0, dtype=np.float64)
        self._measures = dict.fromkeys((4, 8), formula.measure)  # By itemsize.
        if formula.measure == SQUARED:
            exponents = -formula.slope * self._compute_norms(dense - self._center)
            self._measures = select_distance_measures(exponents)

    def _find_extreme_columns(self) -> Array:
        """Return the sparse columns whose large values need dense storage, as memory allows."""
        if -self._formula.slope * self._packed.norms.max() <= EXTREME_EXPONENT:
            return np.empty(0, np.int64)
        limits = [to_dense(limit).ravel() for limit in (self._X.max(axis=0), self._X.min(axis=0))]
        extremes = np.abs(limits).max(axis=0).astype(np.float64)
        exponents = -self._formula.slope * extremes**self._power
        exponents[self._layout.dense_columns] = 0
        columns = np.flatnonzero(exponents > SAFE_EXPONENT)
        max_count = max(self._X.size, 2**22) // len(self._order)
        return columns[np.argsort(-exponents[columns])][:max_count]

    def _compute_norms(self, dense: Array) -> Array:
        if self._power == 1:
            return np.abs(dense).sum(axis=1, dtype=np.float64)
        return np.einsum("ij,ij->i", dense, dense, dtype=np.float64)

    def _convert(self, dtype: np.dtype, other: Matrix | None) -> Operand:
        formula, packed, rare = self._formula, self._packed, self._rare
        if other is not None:
            order = np.arange(other.shape[0])
            packed, rare = pack_rows(other, order, self._layout, self._power, self._n_threads)
        measure = self._measures[dtype.itemsize]
        # Centering improves every distance, except direct differences of float64 values.
        is_centered = measure == SQUARED or (measure != DOT and dtype == np.float32)
        dense = packed.dense - self._center if is_centered else packed.dense
        dense = dense.astype(dtype, copy=False)
        norms, rounded_norms = packed.norms, np.zeros(1)
        if measure in (DOT, SQUARED):
            norms = norms + self._compute_norms(dense)
        elif is_centered:
            rounded_norms = self._compute_norms(dense)
        mean_terms = dense.shape[1] + (len(packed.values) + len(rare.values)) / len(dense)
        packed = packed._replace(
            dense=dense,
            values=packed.values.astype(dtype, copy=False),
            norms=np.zeros(len(dense), dtype) if measure == DOT else norms.astype(dtype),
        )
        rare = rare._replace(values=rare.values.astype(dtype, copy=False))

        def compute_bounds() -> ValueBounds:
            term_counts = get_segment_sizes(
                packed.indptr[:: packed.panel_count]
            ) + get_segment_sizes(rare.indptr)
            if measure == DOT and dtype == np.float64:
                term_counts = (
                    term_counts.max()
                )  # `LinearKernelProducts` sums over all of a row's nonzeros.
            term_counts += dense.shape[1]
            return compute_value_bounds(formula, dtype.itemsize, term_counts, norms, rounded_norms)

        row_magnitudes = compute_magnitudes(formula, mean_terms, norms, rounded_norms)
        return Operand((packed, rare), row_magnitudes, compute_bounds)

    def _instantiate_evaluator(self, dtype: np.dtype, left: Operand, right: Operand) -> Evaluator:
        formula = self._formula._replace(measure=self._measures[dtype.itemsize])
        return FusedEvaluator(formula, left.rows, right.rows, self._X.shape[1], self._scratch)


class _QuantizedOperands(Operands):
    """Uses uint8 rows for float32, and delegates float64 to the result of `create_fallback`."""

    def __init__(
        self,
        formula: Formula,
        X: Matrix,
        order: Array,
        n_threads: int,
        quantization: Quantization,
        create_fallback: Callable[[], Operands],
    ) -> None:
        super().__init__(formula, X, order, n_threads)
        self.cost = estimate_quantized_cost(X.shape[1])
        self._quantization = quantization
        self._get_fallback = cache(create_fallback)

    def _convert(self, dtype: np.dtype, other: Matrix | None) -> Operand:
        if dtype == np.float64:
            return self._get_fallback().get_operand(dtype, other)
        X, order = self._select_rows(other)
        rows = quantize_rows(X, order, self._quantization, self._n_threads)
        if rows is None:
            infinite = np.full(len(order), np.inf)
            return Operand(None, infinite, partial(ValueBounds, infinite, infinite))
        norms = rows.squares * self._quantization.step**2
        # The integer measure is exact, so the error of a distance does not depend on the norms.
        compute_bounds = partial(
            compute_value_bounds,
            self._formula,
            dtype.itemsize,
            term_counts=0,
            norms=norms if self._formula.measure == DOT else np.zeros(len(order)),
            rounded_norms=0.0,
            quantization_error=self._quantization.compute_max_error(X.shape[1]),
        )
        return Operand(rows, compute_magnitudes(self._formula, 1, norms, 0.0), compute_bounds)

    def create_cross_evaluator(self, dtype: DTypeLike, left: Operand, right: Operand) -> Evaluator:
        if np.dtype(dtype) == np.float64:
            return self._get_fallback().create_cross_evaluator(dtype, left, right)
        return super().create_cross_evaluator(dtype, left, right)

    def _instantiate_evaluator(self, dtype: np.dtype, left: Operand, right: Operand) -> Evaluator:
        formula = self._formula._replace(slope=self._formula.slope * self._quantization.step**2)
        return QuantizedEvaluator(formula, left.rows, right.rows, self._scratch)


def create_operands(function: KernelFunction, X: Matrix, order: Array, n_threads: int) -> Operands:
    """Choose the fastest accurate format for X[order].

    Wide dense data uses uint8 if it quantizes without loss, or else BLAS unless its norms are
    extreme. All other data uses the fused loop.
    """
    formula, feature_count = get_formula(function), X.shape[1]
    arguments = formula, X, order, n_threads
    if len(order) * feature_count <= _MAX_TINY_DATA_VALUES:
        return _FusedOperands(*arguments, Layout(np.ones(feature_count)))
    sample_size = _TARGET_SAMPLE_VALUES * X.shape[0] // max(X.size, 1)
    sample_size = min(max(sample_size, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    sample = X[order[:: -(-len(order) // sample_size)]]
    if sparse.issparse(sample):
        density = np.bincount(sample.indices, minlength=feature_count) / sample.shape[0]
    else:
        density = np.count_nonzero(sample, axis=0) / len(sample)
    uses_products = formula.measure != MANHATTAN

    def create_float_operands() -> Operands:
        layout = Layout(density)
        if uses_products and _estimate_blas_cost(feature_count) < layout.cost:
            operands = _BlasOperands(*arguments, sample)
            if not operands.has_extreme_norms():
                return operands
        return _FusedOperands(*arguments, layout)

    if uses_products and estimate_quantized_cost(feature_count) < TERM_COST_NS * density.sum():
        quantization = infer_quantization(to_dense(sample), formula)
        if quantization is not None:
            operands = _QuantizedOperands(*arguments, quantization, create_float_operands)
            if operands.get_operand(np.float32).rows is not None:
                return operands
    return create_float_operands()
