"""The GPU's memory, streams, transfers and kernel launches.

With TRITON_INTERPRET=1, tensors are in host memory and Triton interprets the kernels.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import triton
from scipy import sparse
from torch import Tensor

from widemargin.core.arrays import Array, Matrix, round_up, split_rows
from widemargin.runtime.memory import MEGABYTE, get_usable_memory

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
# Triton recompiles a kernel for a pointer or a stride that is not a multiple of this.
ALIGNMENT = 16
COMPILER_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that this default will change.
_DEFAULT_MEMORY_FRACTION = 0.6
_MAX_MEMORY_FRACTION = 0.85
_STAGING_BUFFER_VALUES = 2**22  # The host fills one buffer while the previous one is transferred.
_CUDA_ERROR_MEMORY_ALLOCATION = 2
_TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("float32", "float64", "int32", "int64", "uint8")
}
_launch_lock = threading.Lock()  # Neither Triton's compiler nor its interpreter is thread-safe.
_thread_streams = threading.local()


@contextmanager
def _translate_memory_errors() -> Iterator[None]:
    """Raise MemoryError if a tensor, or the CUDA context itself, cannot be allocated."""
    try:
        yield
    except RuntimeError as error:
        is_runtime_failure = getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION
        if not (is_runtime_failure or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise MemoryError(
            "The GPU ran out of memory. Free some of it, lower cache_size, or use device='cpu'."
        ) from error


class Device:
    """PyTorch's current CUDA device. Create and use tensors only inside `working`."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        if not IS_INTERPRETED:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._is_cuda = self.device.type == "cuda"

    def _get_stream(self) -> torch.cuda.Stream:
        """Return this thread's stream. Separate streams let batches run concurrently."""
        streams, key = vars(_thread_streams), str(self.device)
        if key not in streams:
            streams[key] = torch.cuda.Stream(self.device)
        return streams[key]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Use this thread's stream. It synchronizes on exit, so any thread may use the results."""
        with _translate_memory_errors():
            try:
                with torch.cuda.stream(self._get_stream()) if self._is_cuda else nullcontext():
                    yield
            finally:
                self.synchronize()

    def synchronize(self) -> None:
        if self._is_cuda:
            self._get_stream().synchronize()

    def get_free_bytes(self) -> float:
        """Return the free memory, including what PyTorch's allocator has cached."""
        if not self._is_cuda:
            return get_usable_memory() / 4
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        with _translate_memory_errors():
            return torch.cuda.mem_get_info(self.device)[0] + cached

    def require_memory(self, byte_count: float) -> None:
        """Raise MemoryError if fewer than `byte_count` bytes are free."""
        if byte_count > (free := self.get_free_bytes()):
            raise MemoryError(
                f"The GPU is too small for this job: the data needs {byte_count / MEGABYTE:,.0f} "
                f"MB, and {free / MEGABYTE:,.0f} MB are free. Use device='cpu' or device='auto'."
            )

    def get_memory_budget(self, cache_size: float | None = None) -> int:
        """Return a memory budget in bytes: `cache_size` megabytes, or a fraction of free memory."""
        free = self.get_free_bytes()
        if cache_size is None:
            return int(free * _DEFAULT_MEMORY_FRACTION)
        return int(min(cache_size * MEGABYTE, free * _MAX_MEMORY_FRACTION))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def upload(self, *arrays: Array) -> list[Tensor]:
        """Return contiguous, aligned device copies of `arrays`, made in one transfer."""
        spans, byte_count = [], 0
        for array in arrays:
            spans.append(slice(byte_count, byte_count + array.nbytes))
            byte_count += round_up(array.nbytes + 1, ALIGNMENT)
        staging = torch.empty(byte_count, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        host_bytes = staging.numpy()
        for array, span in zip(arrays, spans, strict=True):
            host_bytes[span].view(array.dtype).reshape(array.shape)[...] = array
        device_bytes = staging.to(self.device, non_blocking=True)
        return [
            device_bytes[span].view(_TORCH_DTYPES[array.dtype]).view(array.shape)
            for array, span in zip(arrays, spans, strict=True)
        ]

    def upload_rows(self, X: Matrix, width: int) -> Tensor:
        """Return `X` as a dense float64 matrix, zero-padded to `width` columns."""
        out = self.zeros(X.shape[0], width)
        for chunk in split_rows(X.shape[0], X.size / X.shape[0], _STAGING_BUFFER_VALUES):
            if sparse.issparse(X):
                indptr = X.indptr[chunk.start : chunk.stop + 1].astype(np.int64)
                entries = slice(indptr[0], indptr[-1])
                row_sizes = np.diff(indptr)
                starts, sizes, columns, values = self.upload(
                    width * np.arange(len(row_sizes)),
                    row_sizes,
                    X.indices[entries],
                    X.data[entries],
                )
                indices = torch.repeat_interleave(starts, sizes, output_size=len(values)) + columns
                out[chunk].view(-1).index_copy_(0, indices, values.double())
            else:
                out[chunk, : X.shape[1]] = self.upload(X[chunk])[0]
        return out

    def download(self, tensor: Tensor) -> Array:
        return self.download_all(tensor)[0]

    def download_all(self, *tensors: Tensor) -> list[Array]:
        """Return host copies of `tensors`, with one synchronization."""
        buffers = [
            torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self._is_cuda)
            for tensor in tensors
        ]
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self.synchronize()
        return [buffer.numpy().copy() for buffer in buffers]  # Release the pinned memory.

    def launch(
        self,
        kernel: triton.JITFunction,
        program_count: int,
        *arguments: object,
        **constants: object,
    ) -> None:
        # The kernels compute with infinities, about which the interpreter's NumPy would warn.
        with _launch_lock, np.errstate(all="ignore"):
            kernel[(program_count,)](*arguments, **constants, **COMPILER_OPTIONS)
