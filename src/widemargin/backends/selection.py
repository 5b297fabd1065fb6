"""Backend selection for the `device` parameter. PyTorch is imported only if a GPU is needed."""

from __future__ import annotations

import os
import shutil
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from widemargin.backends.cpu.backend import CpuBackend
from widemargin.backends.protocols import (
    Backend,
    Design,
    Expansion,
    Gram,
    KernelFunction,
    KernelSource,
)
from widemargin.core.arrays import Array, Matrix, Ragged
from widemargin.core.extras import require_extra

DEVICES = ("cpu", "cuda", "auto")

# The smallest jobs for which device="auto" selects the GPU. Below these, transfers dominate.
_MIN_FIT_OPERATIONS = 2e10
_MIN_PREDICTION_OPERATIONS = 5e9
_MIN_DESIGN_VALUES = 2**24
_MIN_DESIGN_COLUMNS = 100
_OUTER_FUNCTION_OPERATIONS = 100  # The cost of exp or tanh, in multiply-adds.
_FITS_PER_SEARCH = 10
_MIN_COMPUTE_CAPABILITY = (8, 0)  # Required by Triton.


def _find_missing_build_tool() -> str | None:
    """Check for what Triton needs to compile its launcher: $CC, gcc or clang, and Python.h."""
    if compiler := os.environ.get("CC"):
        if not shutil.which(compiler):
            return f"a C compiler, and CC={compiler!r} is not an executable. Correct or unset CC"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "a C compiler, and neither gcc nor clang is on PATH. Install one, or set CC"
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        return f"Python's C headers, and {header} does not exist. Install python3-dev or the like"
    return None


@cache
def find_cuda_error() -> str | None:
    """Return an error message if device="cuda" is unusable on this machine, otherwise None."""
    try:
        require_extra("gpu", "device='cuda'", "torch", "triton")
    except ImportError as error:
        return str(error)
    import torch

    from widemargin.backends.gpu.device import IS_INTERPRETED

    if IS_INTERPRETED:
        return None
    if not torch.cuda.is_available():
        cause = "Check the GPU, its driver and CUDA_VISIBLE_DEVICES"
        if not torch.backends.cuda.is_built():
            cause = f"This PyTorch ({torch.__version__}) was built without CUDA"
        return (
            f"device='cuda' needs a CUDA GPU, and none was found, though the 'gpu' extra is "
            f"installed. {cause}."
        )
    capability = torch.cuda.get_device_capability()
    if capability < _MIN_COMPUTE_CAPABILITY:
        return (
            "device='cuda' needs a GPU of compute capability {}.{} or later, as Triton does, and "
            "this {} has {}.{}. Use device='cpu'."
        ).format(*_MIN_COMPUTE_CAPABILITY, torch.cuda.get_device_name(), *capability)
    if tool := _find_missing_build_tool():
        return f"device='cuda' builds Triton's launcher, which needs {tool}."
    return None


def has_gpu() -> bool:
    """Return whether a usable GPU is present. Triton's interpreter does not count as one."""
    if find_cuda_error():
        return False
    from widemargin.backends.gpu.device import IS_INTERPRETED

    return not IS_INTERPRETED


def _estimate_operations_per_value(X: Matrix) -> float:
    return X.size / X.shape[0] + _OUTER_FUNCTION_OPERATIONS


def _run_on_best_device[Result](job: Callable[[str], Result], is_large: bool) -> Result:
    """Call `job("cuda")` if it is large and fits in a usable GPU, otherwise `job("cpu")`."""
    if is_large and has_gpu():
        with suppress(MemoryError):
            return job("cuda")
    return job("cpu")


class AutoBackend:
    """The `Backend` for device="auto", which selects a device for each job."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self._cpu = CpuBackend(n_threads)

    def _get_backend(self, device: str) -> Backend:
        return self._cpu if device == "cpu" else create_backend(device, self.n_threads)

    def create_gram(
        self,
        kernel: KernelSource,
        X: Matrix,
        order: Ragged,
        cache_size: float | None,
        seconds: float,
        *,
        is_shared: bool = False,
    ) -> Gram:
        # Linear, precomputed and callable kernels are limited by the host.
        is_large = False
        if isinstance(kernel, KernelFunction) and kernel.name != "linear":
            operation_count = len(order.values) ** 2 * _estimate_operations_per_value(X)
            fit_count = _FITS_PER_SEARCH if is_shared else 1
            is_large = operation_count * fit_count >= _MIN_FIT_OPERATIONS

        def create_gram(device: str) -> Gram:
            backend = self._get_backend(device)
            return backend.create_gram(kernel, X, order, cache_size, seconds, is_shared=is_shared)

        def create_gram_with_fallback(device: str) -> Gram:
            if device == "cpu":
                return create_gram("cpu")
            return cast(Gram, _FallbackGram(create_gram("cuda"), cache(lambda: create_gram("cpu"))))

        return _run_on_best_device(create_gram_with_fallback, is_large)

    def create_design(self, X: Matrix, *, has_intercept: bool, centered: bool) -> Design:
        is_large = X.size >= _MIN_DESIGN_VALUES and X.shape[1] >= _MIN_DESIGN_COLUMNS
        return _run_on_best_device(
            lambda device: self._get_backend(device).create_design(
                X, has_intercept=has_intercept, centered=centered
            ),
            is_large and isinstance(X, np.ndarray),
        )

    def create_expansion(
        self, function: KernelFunction, support: Matrix, segments: Array, coefficients: Array
    ) -> Expansion:
        @cache
        def get_expansion(device: str) -> Expansion:
            return self._get_backend(device).create_expansion(
                function, support, segments, coefficients
            )

        operations_per_row = support.shape[0] * _estimate_operations_per_value(support)
        return _AutoExpansion(get_expansion, _MIN_PREDICTION_OPERATIONS / operations_per_row)

    def compute_scores(self, X: Matrix, coef: Array) -> Array:
        return self._cpu.compute_scores(X, coef)  # Uploading X would take longer than the product.


class _FallbackGram:
    """A proxy for a GPU `Gram` that reruns a batch on the CPU if the GPU runs out of memory."""

    def __init__(self, gpu_gram: Gram, get_cpu_gram: Callable[[], Gram]) -> None:
        self._gpu_gram = gpu_gram
        self._get_cpu_gram = get_cpu_gram
        self._cpu_lock = threading.Lock()  # A CPU Gram's cache may serve one batch at a time.
        self._cpu_thread_id: int | None = None

    def __getattr__(self, name: str) -> object:
        is_fallback = self._cpu_thread_id == threading.get_ident()
        return getattr(self._get_cpu_gram() if is_fallback else self._gpu_gram, name)

    def run_batches(self, work: Callable[[int], None], n_batches: int) -> None:
        def run_batch(index: int) -> None:
            with suppress(MemoryError):
                return work(index)
            with self._cpu_lock:
                self._cpu_thread_id = threading.get_ident()
                try:
                    return work(index)
                finally:
                    self._cpu_thread_id = None

        if self._cpu_thread_id == threading.get_ident():  # Nested batches stay on this thread.
            for index in range(n_batches):
                work(index)
        else:
            self._gpu_gram.run_batches(run_batch, n_batches)


class _AutoExpansion:
    """An `Expansion` that uses the GPU for calls with at least `min_gpu_rows` rows."""

    def __init__(self, get_expansion: Callable[[str], Expansion], min_gpu_rows: float) -> None:
        self._get_expansion = get_expansion
        self._min_gpu_rows = min_gpu_rows

    def compute_products(self, X: Matrix, n_threads: int) -> Array:
        return _run_on_best_device(
            lambda device: self._get_expansion(device).compute_products(X, n_threads),
            X.shape[0] >= self._min_gpu_rows,
        )

    def compute_float32_products(
        self, X: Matrix, n_threads: int
    ) -> tuple[Array, Array, Array] | None:
        return _run_on_best_device(
            lambda device: self._get_expansion(device).compute_float32_products(X, n_threads),
            X.shape[0] >= self._min_gpu_rows,
        )


def create_backend(device: str, n_threads: int) -> Backend:
    """Return the backend for `device`. Raise ValueError if it is "cuda" and that is unusable."""
    if device != "cuda":
        return AutoBackend(n_threads) if device == "auto" else CpuBackend(n_threads)
    if message := find_cuda_error():
        raise ValueError(message)
    from widemargin.backends.gpu.backend import GpuBackend

    return GpuBackend(n_threads)
