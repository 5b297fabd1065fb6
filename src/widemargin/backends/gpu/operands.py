"""Dense and sparse GPU layouts of a feature matrix, and the evaluators that read them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from widemargin.backends.common.callable_kernel import CallableKernel
from widemargin.backends.common.error_bounds import compute_matrix_bounds, compute_value_bounds
from widemargin.backends.common.formulas import (
    DIFFERENCES,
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
from widemargin.backends.gpu import split_float16, tiles
from widemargin.backends.gpu.device import ALIGNMENT, Device
from widemargin.backends.gpu.evaluators import (
    BlockEvaluator,
    ErrorModel,
    Evaluator,
    TiledEvaluator,
    TileOperands,
)
from widemargin.backends.protocols import KernelFunction
from widemargin.core.arrays import Array, CsrMatrix, Matrix, round_up

_MAX_SPARSE_DENSITY = 1 / 30  # A sparse multiply-add costs about as much as 30 dense ones.
_MAX_ALWAYS_DENSE_COLUMNS = 64
_BYTES_PER_DENSE_VALUE = 48  # Row-major and column-major in both precisions, plus temporaries.
_SPARSE_TILE = {"HEIGHT": 16, "WIDTH": 64}
_MAX_UNCOMPACTED_COLUMNS = 2**18  # Above this, all-zero columns are dropped from the panels.
_MAX_BLOCK_VALUES = 2**26
_MAX_HOST_BLOCK_VALUES = 2**22
_CALLABLE_BLOCK_SHAPE = (1024, 1024)


def _create_error_model(
    formula: Formula,
    itemsize: int,
    column_count: float,
    max_terms: int,
    norms: Array,
    rounded_norms: Array | float,
) -> ErrorModel:
    """Create the error model. `max_terms` is the worst-case number of roundings in a measure."""
    # The GPU sums sequentially, and its float32 exp and division are accurate to two ulps.
    with np.errstate(over="ignore", invalid="ignore"):
        typical = compute_magnitudes(formula, 2 * column_count + 64, norms, rounded_norms)
    operands = formula, itemsize, max_terms, norms, rounded_norms
    # Kernel values are multiplied by their weights and summed in float64.
    return ErrorModel(
        typical, cache(partial(compute_value_bounds, *operands, accumulation_depth=1))
    )


def _upload_parameters(gpu: Device, formula: Formula, scale: float = 1.0) -> Tensor:
    parameters = [formula.slope, formula.offset, formula.degree, 1 / scale]
    return gpu.upload(np.array(parameters, np.float64))[0]


def should_densify(X: Matrix, max_values: float) -> bool:
    """Return whether to store `X` as a dense matrix, if at most `max_values` values fit."""
    if not sparse.issparse(X):
        return True
    size = X.shape[0] * X.shape[1]
    is_narrow = X.shape[1] <= _MAX_ALWAYS_DENSE_COLUMNS
    return size <= max_values and (is_narrow or X.nnz > _MAX_SPARSE_DENSITY * size)


class _DenseRows(NamedTuple):
    """`values` are float64, float32, or split float16 times `scale`."""

    values: Tensor
    scale: float
    norms: Tensor
    errors: ErrorModel


class DenseOperands:
    """The rows X[order], as the sources of a built-in kernel."""

    def __init__(self, gpu: Device, formula: Formula, X: Matrix, order: Array) -> None:
        self._gpu, self._formula, self._column_count = gpu, formula, X.shape[1]
        rows = self._upload_padded(X).index_select(0, gpu.upload(order.astype(np.int64))[0])
        self._center = rows.mean(0)
        self._measures = dict.fromkeys((4, 8), formula.measure)
        if formula.measure == SQUARED:
            norms = gpu.download(self._compute_norms(rows - self._center))
            with np.errstate(over="ignore"):
                self._measures = select_distance_measures(-formula.slope * norms)
        self._sources = {
            dtype: self._convert_rows(rows, dtype) for dtype in (torch.float32, torch.float64)
        }

    def _upload_padded(self, X: Matrix) -> Tensor:
        width = round_up(X.shape[1], split_float16.CHUNK_WIDTH)
        self._gpu.require_memory(_BYTES_PER_DENSE_VALUE * X.shape[0] * width)
        return self._gpu.upload_rows(X, width)

    def _compute_norms(self, rows: Tensor) -> Tensor:
        rows = rows.double()
        return (rows.abs() if self._formula.measure == MANHATTAN else rows.square()).sum(1)

    def _convert_rows(self, rows: Tensor, dtype: torch.dtype) -> _DenseRows:
        measure, column_count = self._measures[dtype.itemsize], self._column_count
        # Centering reduces the error of distances, except for float64 differences.
        is_centered = measure == SQUARED or (measure != DOT and dtype == torch.float32)
        rows = (rows - self._center if is_centered else rows).to(dtype)
        norms = self._compute_norms(rows)
        host_norms = self._gpu.download(norms)
        scale, max_terms = 1.0, column_count
        if dtype == torch.float32 and measure < DIFFERENCES:
            rows, scale = split_float16.split_rows(rows, float(np.sqrt(host_norms.max())))
            host_norms = split_float16.inflate_norms(host_norms, column_count, scale)
            max_terms = split_float16.count_error_terms(column_count)
        zeros = np.zeros(len(host_norms))
        subtracted = host_norms if measure < DIFFERENCES else zeros
        rounded = host_norms if measure >= DIFFERENCES and is_centered else zeros
        errors = _create_error_model(
            self._formula, dtype.itemsize, column_count, max_terms, subtracted, rounded
        )
        return _DenseRows(rows, scale, norms.to(dtype), errors)

    @property
    def float32_errors(self) -> ErrorModel:
        return self._sources[torch.float32].errors

    def _create_evaluator(self, dtype: torch.dtype, targets: Matrix | None) -> Evaluator:
        source = target = self._sources[dtype]
        if targets is not None:
            target = self._convert_rows(self._upload_padded(targets), dtype)
        stride = round_up(len(target.values), ALIGNMENT)
        depth = source.values.shape[1]
        if target.values.dtype == torch.float16:
            depth //= 2
            target_data = target.values
        else:
            target_data = self._gpu.empty(depth, stride, dtype=dtype)
            target_data[:, : len(target.values)] = target.values.T
        parameters = _upload_parameters(self._gpu, self._formula, source.scale * target.scale)
        tensors = source.values, target_data, source.norms, target.norms, parameters
        operands = TileOperands(*tensors, depth, stride)
        measure = self._measures[dtype.itemsize]
        return TiledEvaluator(self._gpu, operands, measure, self._formula.outer, target.errors)

    def create_float64_evaluator(self, targets: Matrix | None = None) -> Evaluator:
        """Return an evaluator between these rows and `targets`, by default the same rows."""
        return self._create_evaluator(torch.float64, targets)

    def create_float32_evaluator(self, targets: Matrix | None = None) -> Evaluator | None:
        """Return a float32 evaluator, or None if it would overflow or underflow."""
        evaluator = self._create_evaluator(torch.float32, targets)
        row_magnitudes = self.float32_errors.magnitudes, evaluator.errors.magnitudes
        with np.errstate(over="ignore"):
            return evaluator if is_float32_safe(self._formula, *row_magnitudes) else None


class _SparseRows(NamedTuple):
    """Rows whose large-valued columns are stored densely. `norms` covers the sparse columns."""

    csr: CsrMatrix
    dense: Array
    norms: Array


class SparseOperands:
    """The sparse form of `DenseOperands`. It is memory-bound, so it has only float64."""

    def __init__(
        self, gpu: Device, formula: Formula, X: Matrix, order: Array, workspace_bytes: int
    ) -> None:
        self._gpu, self._formula = gpu, formula
        self._parameters = _upload_parameters(gpu, formula)
        self._power = 1 if formula.measure == MANHATTAN else 2
        X = sparse.csr_array(X[order], dtype=np.float64)
        self._dense_columns = self._find_dense_columns(X)
        is_compacted = X.shape[1] > _MAX_UNCOMPACTED_COLUMNS and X.nnz > 0
        self._nonzero_columns = np.unique(X.indices) if is_compacted else None
        self._sources = self._convert_rows(X)
        self._device_rows = self._upload_rows(self._sources)
        # A panel and a block each use half of the workspace.
        max_values = min(workspace_bytes // 16, _MAX_BLOCK_VALUES)
        tile_width = _SPARSE_TILE["WIDTH"]
        depth = len(self._dense_columns) + self._sources.csr.shape[1]
        width = min(max(max_values // depth // tile_width, 1), 32) * tile_width
        self._max_shape = width, max(max_values // width, tile_width)

    def _find_dense_columns(self, X: CsrMatrix) -> Array:
        """Return the columns whose values are too large to compute distances from norms."""
        with np.errstate(over="ignore"):
            exponents = X.copy()
            exponents.data = -self._formula.slope * np.abs(X.data) ** self._power
            if self._formula.measure == DOT or exponents.sum(axis=1).max() <= EXTREME_EXPONENT:
                return np.empty(0, np.int64)
        max_exponents = exponents.max(axis=0).toarray().ravel()
        columns = np.flatnonzero(max_exponents > SAFE_EXPONENT)
        max_count = max(X.nnz, 2**22) // X.shape[0]  # Bounds the memory of the dense copy.
        return columns[np.argsort(-max_exponents[columns])][:max_count]

    def _convert_rows(self, X: Matrix) -> _SparseRows:
        csr = sparse.csr_array(X, dtype=np.float64, copy=True)
        dense = np.empty((X.shape[0], 0))
        if len(self._dense_columns):
            dense = csr[:, self._dense_columns].toarray()
        csr.data[np.isin(csr.indices, self._dense_columns)] = 0.0
        norms = abs(csr).power(self._power).sum(axis=1)
        if self._nonzero_columns is not None:
            csr = csr[:, self._nonzero_columns]
        return _SparseRows(csr, dense, norms)

    def _upload_rows(self, rows: _SparseRows) -> list[Tensor]:
        """Upload the CSR arrays, the dense columns and the norms."""
        matrix = rows.csr
        arrays = [matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data]
        arrays += [rows.dense, rows.norms]
        self._gpu.require_memory(2 * sum(array.nbytes for array in arrays))
        return self._gpu.upload(*arrays)

    def _compute_block(self, target_rows: list[Tensor], sources: Tensor, targets: Tensor) -> Tensor:
        gpu, dense_count = self._gpu, len(self._dense_columns)
        *csr_arrays, dense_features, norms = self._device_rows
        width = round_up(len(sources), _SPARSE_TILE["WIDTH"])
        panel = gpu.zeros(dense_count + self._sources.csr.shape[1], width)
        gpu.launch(
            tiles.scatter_panel, len(sources), sources, *csr_arrays, panel[dense_count:], width
        )
        panel[:dense_count, : len(sources)] = dense_features[sources].T
        column_norms, out = gpu.zeros(width), gpu.empty(len(targets), width)
        column_norms[: len(sources)] = norms[sources]
        tile_row_count = math.ceil(len(targets) / _SPARSE_TILE["HEIGHT"])
        gpu.launch(
            tiles.compute_sparse_block, tile_row_count * width // _SPARSE_TILE["WIDTH"],
            targets, *target_rows, panel, column_norms, self._parameters, out,
            len(targets), width, dense_count,
            MEASURE=self._formula.measure, OUTER=self._formula.outer, **_SPARSE_TILE,
        )  # fmt: skip
        return out[:, : len(sources)].T

    def create_float64_evaluator(self, targets: Matrix | None = None) -> Evaluator:
        rows = self._sources if targets is None else self._convert_rows(targets)
        target_rows = self._device_rows if targets is None else self._upload_rows(rows)
        mean_terms = rows.csr.nnz / rows.csr.shape[0] + len(self._dense_columns)
        max_terms = int(np.diff(rows.csr.indptr).max()) + len(self._dense_columns)
        errors = _create_error_model(self._formula, 8, mean_terms, max_terms, rows.norms, 0.0)
        cost_ns = 0.01 + 0.003 * mean_terms
        compute = partial(self._compute_block, target_rows)
        return BlockEvaluator(
            self._gpu, compute, self._max_shape, errors, cost_ns, runs_on_host=False
        )


def create_operands(
    gpu: Device, function: KernelFunction, X: Matrix, order: Array, workspace_bytes: int
) -> DenseOperands | SparseOperands:
    """Upload X[order]. One call of an evaluator may allocate `workspace_bytes`."""
    if should_densify(X, gpu.get_memory_budget() / 2 / _BYTES_PER_DENSE_VALUE):
        return DenseOperands(gpu, get_formula(function), X, order)
    return SparseOperands(gpu, get_formula(function), X, order, workspace_bytes)


def create_callable_evaluator(
    gpu: Device, function: Callable[[Array, Array], Array], order: Array
) -> Evaluator:
    """Wrap a user's kernel function, which runs on the host and on one thread."""
    host = CallableKernel(function, order)

    def compute(sources: Array, targets: Array) -> Tensor:
        return gpu.upload(host.compute_block(sources, targets))[0].double()

    errors = ErrorModel(host.magnitudes, lambda: host.bounds)
    evaluator = BlockEvaluator(
        gpu, compute, _CALLABLE_BLOCK_SHAPE, errors, host.cost, runs_on_host=True
    )
    evaluator.is_thread_safe = False
    return evaluator


def create_precomputed_evaluator(gpu: Device, matrix: Array, order: Array) -> Evaluator:
    matrix = matrix.T if matrix.flags.f_contiguous else matrix

    def compute(sources: Array, targets: Array) -> Tensor:
        if 8 * len(targets) < len(matrix):
            return gpu.upload(matrix[np.ix_(order[sources], order[targets])])[0].double()
        # Uploading full rows is faster than indexing their columns on the host.
        rows, columns = gpu.upload(matrix[order[sources]], order[targets].astype(np.int64))
        return rows.index_select(1, columns).double()

    sizes = np.sqrt(np.abs(matrix.diagonal()[order], dtype=np.float64))
    max_shape = max(_MAX_HOST_BLOCK_VALUES // len(matrix), 1), len(matrix)
    errors = ErrorModel(sizes, cache(lambda: compute_matrix_bounds(matrix).take(order)))
    return BlockEvaluator(gpu, compute, max_shape, errors, 1.0, runs_on_host=True)
