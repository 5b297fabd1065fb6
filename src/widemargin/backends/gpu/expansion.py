"""Prediction on the GPU: weighted sums of kernel values between queries and support vectors."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch

from widemargin.backends.common.error_bounds import compute_product_bounds
from widemargin.backends.gpu.device import Device
from widemargin.backends.gpu.evaluators import Evaluator
from widemargin.backends.gpu.operands import DenseOperands, create_operands
from widemargin.backends.protocols import KernelFunction
from widemargin.core.arrays import Array, Matrix, Ragged, split_rows

_MAX_WORKSPACE_BYTES = 2**30
_BYTES_PER_BLOCK_VALUE = 12  # A float32 value and its float64 copy.
# With fewer kernel values, recomputing the uncertain signs costs more than float32 saves.
_MIN_FLOAT32_VALUES = 2**22


class GpuExpansion:
    """An `Expansion` whose support vectors stay on the GPU."""

    def __init__(
        self,
        gpu: Device,
        function: KernelFunction,
        support: Matrix,
        segments: Array,
        coefficients: Array,
    ) -> None:
        self._gpu, self._segments, self._coefficients = gpu, segments, coefficients
        self._sources = np.arange(support.shape[0])
        self._workspace = min(gpu.get_memory_budget() // 4, _MAX_WORKSPACE_BYTES)
        with gpu.activate():
            self._operands = create_operands(gpu, function, support, self._sources, self._workspace)
            (self._device_coefficients,) = gpu.upload(coefficients)

    def compute_products(self, X: Matrix, n_threads: int) -> Array:
        with self._gpu.activate():
            return self._multiply(self._operands.create_float64_evaluator(X), X.shape[0])

    def compute_float32_products(
        self, X: Matrix, n_threads: int
    ) -> tuple[Array, Array, Array] | None:
        operands = self._operands
        is_small = X.shape[0] * len(self._sources) < _MIN_FLOAT32_VALUES
        if is_small or not isinstance(operands, DenseOperands):
            return None
        with self._gpu.activate():
            if (evaluator := operands.create_float32_evaluator(X)) is None:
                return None
            bounds = evaluator.errors.get_bounds(), operands.float32_errors.get_bounds()
            factors = compute_product_bounds(*bounds, self._segments, self._coefficients)
            return None if factors is None else (self._multiply(evaluator, X.shape[0]), *factors)

    def _multiply(self, evaluator: Evaluator, row_count: int) -> Array:
        rows = np.arange(row_count)
        if self._coefficients.shape[1] == 1:
            lists = Ragged.from_single(rows), Ragged.from_single(self._sources)
            return evaluator.multiply_from_host(*lists, self._coefficients[:, 0])[:, None, None]

        results, weights = [], self._device_coefficients
        spans = [slice(*pair) for pair in pairwise(self._segments.tolist())]
        chunk_size = self._workspace // _BYTES_PER_BLOCK_VALUE
        for chunk in split_rows(row_count, len(self._sources), chunk_size):
            # PyTorch's settings can lower a float32 product to TF32, but never a float64 one.
            block = evaluator.compute_block(self._sources, rows[chunk])
            block = block[:, : chunk.stop - chunk.start].double()
            results.append(torch.stack([block[span].T @ weights[span] for span in spans], 1))
        return self._gpu.download(torch.cat(results))
