"""The `Backend` implementation for local CPU cores."""

from __future__ import annotations

from functools import cached_property

from widemargin.backends.cpu.design import CpuDesign, create_design
from widemargin.backends.cpu.expansion import CpuExpansion
from widemargin.backends.cpu.gram import CpuGram
from widemargin.backends.cpu.scores import compute_scores
from widemargin.backends.protocols import KernelFunction, KernelSource
from widemargin.core.arrays import Array, Matrix, Ragged
from widemargin.runtime.memory import Scratch


class CpuBackend:
    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads

    @cached_property
    def _scratch(self) -> Scratch:
        """The buffers that all Grams of a hyperparameter search reuse."""
        return Scratch()

    def create_gram(
        self,
        kernel: KernelSource,
        X: Matrix,
        order: Ragged,
        cache_size: float | None,
        seconds: float,
        *,
        is_shared: bool = False,
    ) -> CpuGram:
        scratch = self._scratch if is_shared else None
        return CpuGram(kernel, X, order, cache_size, self.n_threads, seconds, scratch)

    def create_design(self, X: Matrix, *, has_intercept: bool, centered: bool) -> CpuDesign:
        return create_design(
            X, has_intercept=has_intercept, centered=centered, n_threads=self.n_threads
        )

    def create_expansion(
        self, function: KernelFunction, support: Matrix, segments: Array, coefficients: Array
    ) -> CpuExpansion:
        return CpuExpansion(function, support, segments, coefficients, self.n_threads)

    def compute_scores(self, X: Matrix, coef: Array) -> Array:
        return compute_scores(X, coef, self.n_threads)
