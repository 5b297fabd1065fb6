"""Compile every variant of every kernel without a GPU, and print one line of JSON for argument.

Usage: compile_kernels.py FAMILY CAPABILITY

The backend runs on host tensors, with argument launch replaced by a compilation, so the variants
are exactly those that Triton specializes for the backend's arguments.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import torch
import triton
from scipy import sparse
from triton.backends.compiler import GPUTarget

from widemargin.backends.decomposition import RoundPlan
from widemargin.backends.gpu.device import COMPILER_OPTIONS, Device
from widemargin.backends.gpu.evaluators import TiledEvaluator
from widemargin.backends.gpu.operands import create_operands
from widemargin.backends.gpu.variables import Batch, GpuVariables
from widemargin.backends.gpu.working_sets import WARP_COUNTS
from widemargin.backends.protocols import KernelFunction, Problems
from widemargin.core.arrays import Ragged


class CompilingGpu(Device):
    def __init__(self):
        self.device = torch.device("cpu")
        self._is_cuda = False
        self.variants = {}

    def launch(self, kernel, program_count, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=(program_count,), **constants, **COMPILER_OPTIONS)
        dtypes = [argument.dtype for argument in arguments if isinstance(argument, torch.Tensor)]
        bits = 32 if torch.float32 in dtypes else 64
        self.variants[compiled.hash] = kernel.__name__, bits, constants, compiled


def launch_evaluator(evaluator, row_count):
    rows = Ragged.from_single(np.arange(row_count))
    evaluator.compute_block(rows.values)
    evaluator.compute_block(rows.values, rows.values)
    evaluator.multiply_from_host(rows, rows, np.ones(row_count))


def launch_tiles(gpu):
    """Triton specializes on sizes of 1 and on multiples of 16 by default, so cover both."""
    kernels = [KernelFunction(name, 0.01) for name in ("rbf", "laplacian", "poly", "sigmoid")]
    kernels += [KernelFunction("linear"), KernelFunction("rbf", 1e6)]
    for row_count, column_count in ((1, 1), (16, 16), (300, 100)):
        X = np.random.default_rng(0).random((row_count, column_count))
        wide = sparse.hstack([X, sparse.csr_array((row_count, 9000))], format="csr")
        for function, data in product(kernels, (X, wide)):
            operands = create_operands(gpu, function, data, np.arange(row_count), 2**24)
            launch_evaluator(operands.create_float64_evaluator(), row_count)
            if data is X and (evaluator := operands.create_float32_evaluator()):
                launch_evaluator(evaluator, row_count)
        for dtype in WARP_COUNTS:
            values = gpu.zeros(row_count, 304, dtype=dtype)
            launch_evaluator(TiledEvaluator.from_matrix(gpu, values, None), row_count)


def launch_rounds(gpu):
    for dtype, group_count in product(WARP_COUNTS, (1, 2)):
        evaluator = Mock(gpu=gpu, dtype=dtype, cost_ns=1, multiply=lambda *_: 0)
        evaluator.errors.magnitudes = np.zeros(1)
        for size in (1, 17, 32, *(size // 2 + 1 for size in WARP_COUNTS[dtype])):
            zeros, one = np.zeros(size), np.ones(1, np.int64)
            bounds = zeros, zeros + 1, zeros.astype(np.uint8), np.zeros(1), group_count
            problems = Problems(np.array([0, size]), np.arange(size), zeros, *bounds)
            batch = Batch(evaluator, 2**26, problems, Mock())
            plan = RoundPlan(size, False, one == 0, size * one, 0 * one, np.ones(1), one)
            GpuVariables.upload(batch, problems, zeros, zeros).run_round(None, plan)


def describe_variant(name, bits, constants, compiled):
    with tempfile.TemporaryDirectory() as directory:
        (binary := Path(directory, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    return {
        "name": name,
        "bits": bits,
        "constants": constants,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
        "has_tf32": ".tf32" in ptx,
        "has_float16_mma": bool(re.search(r"mma\S*\.f32\.f16\.f16", ptx)),
        # Triton may fold `total += dot(...)` into the tensor core's truncating accumulator.
        "starts_chunks_from_zero": bool(
            re.search(r"tt\.dot [^,]+, [^,]+, %cst", compiled.asm["ttir"])
        ),
        "has_vector_loads": "ld.global.v" in ptx,
    }


if __name__ == "__main__":
    family, capability = sys.argv[1:]
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    gpu = CompilingGpu()
    {"tiles": launch_tiles, "rounds": launch_rounds}[family](gpu)
    for variant in gpu.variants.values():
        print(json.dumps(describe_variant(*variant)))
