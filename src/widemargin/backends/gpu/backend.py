"""The `Backend` for device="cuda"."""

from __future__ import annotations

from widemargin.backends.gpu.design import compute_scores, create_gpu_design
from widemargin.backends.gpu.device import Device
from widemargin.backends.gpu.expansion import GpuExpansion
from widemargin.backends.gpu.gram import GpuGram
from widemargin.backends.protocols import Design, KernelFunction, KernelSource
from widemargin.core.arrays import Array, Matrix, Ragged


class GpuBackend:
    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self._gpu = Device()

    def create_gram(
        self,
        kernel: KernelSource,
        X: Matrix,
        order: Ragged,
        cache_size: float | None,
        seconds: float,
        *,
        is_shared: bool = False,
    ) -> GpuGram:
        return GpuGram(self._gpu, kernel, X, order, cache_size, self.n_threads, seconds)

    def create_design(self, X: Matrix, *, has_intercept: bool, centered: bool) -> Design:
        return create_gpu_design(
            self._gpu, X, has_intercept=has_intercept, centered=centered, n_threads=self.n_threads
        )

    def create_expansion(
        self, function: KernelFunction, support: Matrix, segments: Array, coefficients: Array
    ) -> GpuExpansion:
        return GpuExpansion(self._gpu, function, support, segments, coefficients)

    def compute_scores(self, X: Matrix, coef: Array) -> Array:
        return compute_scores(self._gpu, X, coef)
