"""The design matrix of a linear model on the GPU.

A dense matrix keeps its original dtype, and a tensor on the GPU is never copied to the
host. Centered copies in float32 and float64 are made only if a solver asks for them.
"""

from __future__ import annotations

import threading
import warnings
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from widemargin.backends.cpu import csr
from widemargin.backends.cpu.design import (
    CpuDesign,
    SparseDesign,
    create_design,
    estimate_center,
)
from widemargin.backends.design import (
    BlockFunction,
    Curvature,
    Design,
    DeviceDesign,
    LinearOperator,
    RowCosts,
)
from widemargin.backends.gpu.device import Device
from widemargin.backends.gpu.operands import should_densify
from widemargin.core.arrays import Array, CsrMatrix, DeviceArray, Matrix, split_rows

_CHUNK_VALUES = 2**26  # In a temporary copy of rows.
_CENTER_SAMPLE_ROWS = 256
_UPLOAD_VALUES = 2**22  # In one transfer through pinned memory.
_DTYPES = {np.float32: torch.float32, np.float64: torch.float64}
_READ_COST_NS = 0.004  # Per stored value.
_TRANSFER_COST_NS = 2.0  # Per score.
_GRAM_TERM_COST_NS = 5e-5


def _upload_csr(gpu: Device, X: CsrMatrix) -> Tensor:
    index_dtype = np.int32 if max(X.nnz, *X.shape) < 2**31 else np.int64
    arrays = X.indptr.astype(index_dtype), X.indices.astype(index_dtype), X.data.astype(np.float64)
    indptr, indices, values = gpu.upload(*arrays)
    return _create_csr(indptr, indices, values, X.shape)


def _create_csr(indptr: Tensor, indices: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.sparse_csr_tensor(
        indptr, indices, values, shape, device=values.device, check_invariants=False
    )


# PyTorch warns on its first CSR tensor. Warning filters are not thread-safe, so create one now.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _create_csr(torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1), (1, 1))


class _GpuProducts:
    """The products that dense and sparse designs share."""

    _gpu: Device
    shape: tuple[int, int]

    def _get_operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the matrix and its transpose, in `dtype` if supported and otherwise float64."""
        raise NotImplementedError

    def _multiply_squared_transposed(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def upload(self, array: DeviceArray) -> Tensor:
        if isinstance(array, Tensor):
            return array
        with self._gpu.activate():
            return self._gpu.upload(array)[0]

    def download(self, array: Tensor) -> Array:
        with self._gpu.activate():
            return self._gpu.download(array)

    def multiply_on_device(self, coef: Array) -> Tensor:
        with self._gpu.activate():
            return self._get_operands(torch.float64)[0].mm(self.upload(coef).double())

    def multiply(self, coef: Array) -> Array:
        return self.download(self.multiply_on_device(coef))

    def multiply_transposed(self, values: DeviceArray, *, squared: bool = False) -> Array:
        with self._gpu.activate():
            multiply = (
                self._multiply_squared_transposed
                if squared
                else self._get_operands(torch.float64)[1].mm
            )
            return self.download(multiply(self.upload(values).double()))

    def create_hessian_operator(
        self, curvature: Curvature, *, use_float32: bool = False
    ) -> LinearOperator:
        # A pass over all rows is faster than copying those with nonzero curvature.
        gpu = self._gpu
        with gpu.activate():
            matrix, transpose = self._get_operands(torch.float32 if use_float32 else torch.float64)
            rows = self.upload(curvature.rows.astype(np.int64))

            def scatter_rows(values: Array) -> Tensor:
                out = gpu.zeros(self.shape[0], values.shape[1], dtype=matrix.dtype)
                return out.index_copy_(0, rows, self.upload(values).to(matrix.dtype))

            weights = scatter_rows(curvature.weights[:, None])
            p = None if curvature.probabilities is None else scatter_rows(curvature.probabilities)

        def multiply_hessian(direction: Array) -> Array:
            with gpu.activate():
                scores = matrix.mm(self.upload(direction).to(matrix.dtype))
                if p is not None:
                    scores = p * (scores - (p * scores).sum(1, keepdim=True))
                product = self.download(transpose.mm(weights * scores).double())
            if use_float32 and not np.isfinite(product).all():  # float32 overflowed.
                return self.create_hessian_operator(curvature)(direction)
            return product

        return multiply_hessian


class GpuDenseDesign(_GpuProducts, DeviceDesign):
    """A dense design that never writes to `source`."""

    def __init__(
        self,
        gpu: Device,
        source: Tensor,
        center: Array,
        has_intercept: bool,
        *,
        is_centered: bool = False,
    ) -> None:
        """`is_centered` means that `center` has already been subtracted from `source`."""
        self._gpu, self.center, self._has_ones = gpu, center, has_intercept
        self.shape = len(source), len(center) + has_intercept
        self._source = source
        self._lock = threading.Lock()
        self._matrices: dict[torch.dtype, Tensor] = {}
        with gpu.activate():
            self._device_center = self.upload(np.zeros_like(center) if is_centered else center)
            self._extremes = self.download(torch.stack([source.amin(), source.amax()]).double())

    def find_extremes(self) -> Array:
        return self._extremes

    def use_device(self) -> AbstractContextManager[None]:
        return self._gpu.activate()

    def _get_rows(self, rows: slice | Tensor) -> Tensor:
        """Return centered float64 rows with the column of ones, possibly as a view."""
        source = self._source
        if (matrix := self._matrices.get(torch.float64)) is not None:
            return matrix[rows]
        source = source[rows]
        out = self._gpu.empty(len(source), self.shape[1])
        out[:, len(self.center) :] = 1
        out[:, : len(self.center)].copy_(source).sub_(self._device_center)
        return out

    def _get_matrix(self, dtype: torch.dtype) -> Tensor:
        with self._lock:
            if dtype not in self._matrices:
                with self._gpu.activate():  # Complete before another thread's stream reads it.
                    matrix = self._gpu.empty(*self.shape, dtype=dtype)
                    for chunk in split_rows(*self.shape, _CHUNK_VALUES):
                        matrix[chunk] = self._get_rows(chunk)
                self._matrices[dtype] = matrix
                if dtype == torch.float64:
                    self._source = matrix[:0]  # Frees an uploaded copy.
            return self._matrices[dtype]

    def _get_operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        matrix = self._get_matrix(dtype)
        return matrix, matrix.T

    def sum_over_blocks(
        self, compute: BlockFunction, output_count: int, dtype: type[np.floating]
    ) -> list[Array]:
        gpu = self._gpu
        totals: list[Tensor] = []
        with gpu.activate():
            copy = self._get_matrix(torch.float32) if dtype is np.float32 else None
            for rows in split_rows(self.shape[0], max(output_count, self.shape[1]), _CHUNK_VALUES):
                terms = compute(rows, self._get_rows(rows) if copy is None else copy[rows])
                totals = totals or [gpu.zeros(*getattr(term, "shape", ())) for term in terms]
                for total, term in zip(totals, terms, strict=True):
                    total.add_(term)
            return gpu.download_all(*totals)

    def sum_by_group(self, values: Tensor, groups: Tensor, group_count: int) -> Tensor:
        # Unlike `index_add_`, this adds in a fixed order on a GPU.
        out = self._gpu.zeros(group_count, values.shape[1], dtype=values.dtype)
        return out.index_put_((groups,), values, accumulate=True)

    def estimate_costs(self, output_count: int) -> RowCosts:
        width = self.shape[1]
        gram_cost = _TRANSFER_COST_NS + width * (3 * _READ_COST_NS + width * _GRAM_TERM_COST_NS)
        return RowCosts(_TRANSFER_COST_NS + width * _READ_COST_NS, gram_cost)

    @cached_property
    def _host_matrix(self) -> Array:
        chunks = split_rows(*self.shape, _UPLOAD_VALUES)
        with self._gpu.activate():
            return np.concatenate([self.download(self._get_rows(chunk)) for chunk in chunks])

    def to_matrix(self, rows: Array | None = None) -> Matrix:
        if rows is None:
            return self._host_matrix
        with self._gpu.activate():
            return self.download(self._get_rows(self.upload(rows.astype(np.int64))))

    def extract_columns(self, columns: Array) -> tuple[csr.Csr, Array]:
        return csr.from_columns(lambda unique: self._host_matrix[:, unique], columns)

    @cached_property
    def _squared_row_norms(self) -> Array:
        chunks = split_rows(*self.shape, _CHUNK_VALUES)
        with self._gpu.activate():
            return self.download(torch.cat([self._get_rows(c).square().sum(1) for c in chunks]))

    def get_squared_row_norms(self) -> Array:
        return self._squared_row_norms

    def take_rows(self, rows: Array) -> GpuDenseDesign:
        feature_count = len(self.center)
        with self._gpu.activate():
            centered = self._get_rows(self.upload(rows.astype(np.int64)))[:, :feature_count]
        return GpuDenseDesign(self._gpu, centered, self.center, self._has_ones, is_centered=True)

    def _multiply_squared_transposed(self, values: Tensor) -> Tensor:
        out = self._gpu.zeros(self.shape[1], values.shape[1])
        for chunk in split_rows(*self.shape, _CHUNK_VALUES):
            out.addmm_(self._get_rows(chunk).square().T, values[chunk])
        return out

    def compute_gram(self, rows: Array, weights: Array) -> Array:
        gpu = self._gpu
        width = self.shape[1]
        with gpu.activate():
            indices, roots = gpu.upload(rows.astype(np.int64), np.sqrt(weights, dtype=np.float64))
            out = gpu.zeros(width, width)
            for chunk in split_rows(len(rows), width, _CHUNK_VALUES):
                block = self._get_rows(indices[chunk]).mul_(roots[chunk, None])
                out.addmm_(block.T, block)
            return gpu.download(out)


class GpuSparseDesign(_GpuProducts, SparseDesign):
    """A sparse design whose products run on the GPU. Coordinate descent stays on the host."""

    def __init__(self, gpu: Device, host: CpuDesign, n_threads: int) -> None:
        super().__init__(host.to_csr(), host.center, host.has_intercept, n_threads)
        self._gpu = gpu
        X: CsrMatrix = host.to_matrix()
        with gpu.activate():
            self._operands = _upload_csr(gpu, X), _upload_csr(gpu, X.T.tocsr())

    def estimate_costs(self, output_count: int) -> RowCosts:
        product_cost = _TRANSFER_COST_NS + self._mean_row_size * 4 * _READ_COST_NS * output_count
        return super().estimate_costs(output_count)._replace(product=product_cost)

    def _get_operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self._operands

    def take_rows(self, rows: Array) -> GpuSparseDesign:
        return GpuSparseDesign(self._gpu, super().take_rows(rows), self._n_threads)

    def _multiply_squared_transposed(self, values: Tensor) -> Tensor:
        Xt = self._operands[1]
        squares = _create_csr(Xt.crow_indices(), Xt.col_indices(), Xt.values().square(), Xt.shape)
        return squares.mm(values)


def _move_to_device(gpu: Device, X: Tensor) -> Tensor:
    if X.is_cuda:  # The caller's stream may still be writing it, and ours would not wait.
        torch.cuda.current_stream(X.device).synchronize()
    with gpu.activate():
        return X.detach().to(gpu.device)


def _upload_dense(gpu: Device, X: Array) -> Tensor:
    with gpu.activate():
        out = gpu.empty(*X.shape, dtype=_DTYPES[X.dtype.type])
        for chunk in split_rows(len(X), X.shape[1], _UPLOAD_VALUES):
            out[chunk] = gpu.upload(X[chunk])[0]
    return out


def copy_design_to_gpu(gpu: Device, host: CpuDesign, n_threads: int) -> Design:
    """Copy `host` to the GPU."""
    if host.is_sparse and not should_densify(host.to_matrix(), gpu.get_memory_budget() / 16):
        return GpuSparseDesign(gpu, host, n_threads)
    row_count, width = host.shape
    if not host.is_sparse:
        gpu.require_memory(host.values.nbytes + 8 * row_count * width)
        return GpuDenseDesign(gpu, _upload_dense(gpu, host.values), host.center, host.has_intercept)
    with gpu.activate():
        source = gpu.upload_rows(host.to_matrix(), width)[:, : len(host.center)]
    return GpuDenseDesign(gpu, source, host.center, host.has_intercept, is_centered=True)


def create_gpu_design(
    gpu: Device, X: Matrix | Tensor, *, has_intercept: bool, centered: bool, n_threads: int
) -> Design:
    """Implement `Backend.design`. `X` may be a dense tensor."""
    if not isinstance(X, Tensor):
        host = create_design(X, has_intercept=has_intercept, centered=centered, n_threads=n_threads)
        return copy_design_to_gpu(gpu, host, n_threads)
    source = _move_to_device(gpu, X)
    center = np.zeros(X.shape[1])
    if centered:
        with gpu.activate(), np.errstate(invalid="ignore", over="ignore"):
            sample = source[:: -(-len(source) // _CENTER_SAMPLE_ROWS)].double()
            center = estimate_center(gpu.download(sample))
    return GpuDenseDesign(gpu, source, center, has_intercept)


def compute_scores(gpu: Device, X: Matrix | Tensor, coef: Array) -> Array:
    """Return X @ coef, computed one chunk of rows at a time."""
    results = []
    row_size = X.shape[1] if isinstance(X, Tensor) else X.size / X.shape[0]
    X = _move_to_device(gpu, X) if isinstance(X, Tensor) else X
    with gpu.activate():
        (device_coef,) = gpu.upload(coef.reshape(len(coef), -1).astype(np.float64))
        for chunk in split_rows(X.shape[0], row_size + device_coef.shape[1], _CHUNK_VALUES // 8):
            if isinstance(X, Tensor):
                rows = X[chunk].double()
            elif sparse.issparse(X):
                rows = _upload_csr(gpu, X[chunk])
            else:
                rows = gpu.upload(X[chunk])[0].double()
            results.append(gpu.download(rows.mm(device_coef)))
    return np.concatenate(results).reshape(X.shape[0], *coef.shape[1:])
