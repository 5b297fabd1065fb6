"""Time and peak memory at a base size and at ten times that. It needs Linux.

python benchmarks/growth.py           every case
python benchmarks/growth.py csv save  the cases whose names contain one of these patterns

Each measurement has a process of its own, which does the job once on a small input first.
"""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import benchdata
import numpy as np
import pyarrow as pa
import reading
from harness import print_environment, print_header, print_row, print_target

import widemargin as wm

Job = Callable[[], object]
_FACTOR = 10
_WARM_UP_DIVISOR = 100  # The first input is this many times smaller than the base size.
_SLACK = 1.5  # Caches and the allocator make even a linear job grow a little faster than its size.


class Case(NamedTuple):
    """`prepare` makes an input of some size in a directory, and gives the job that is measured."""

    prepare: Callable[[Path, int], Job]
    base_size: int
    unit: str = "rows"
    power: float = 1  # The job needs time in proportion to this power of the size.


def _prepare_read(make: Callable[[Path, int], Path]) -> Callable[[Path, int], Job]:
    return lambda directory, size: partial(wm.read, make(directory, size))


def _create_large_model(n_vectors: int) -> wm.SVC:
    """Noise makes every row a support vector. More are synthesized, to avoid a long fit."""
    rng = np.random.default_rng(0)
    model = wm.SVC(C=1e-3).fit(rng.normal(size=(20, 500)), np.arange(20) % 2)
    kernel_model, copies = model._model, max(n_vectors // len(model.support_), 1)
    coefficients = kernel_model.dual_coef.repeat(copies, axis=1)
    support = np.arange(coefficients.shape[1])
    layout = kernel_model.n_support * copies, coefficients, kernel_model.intercepts
    model._set_model(kernel_model.kernel, rng.normal(size=(len(support), 500)), support, *layout)
    return model


def _prepare_save(directory: Path, size: int) -> Job:
    return partial(wm.save, _create_large_model(size), directory / "model.wm")


def _prepare_load(directory: Path, size: int) -> Job:
    _prepare_save(directory, size)()
    return partial(wm.load, directory / "model.wm")


def _prepare_export(directory: Path, size: int) -> Job:
    return partial(wm.export_onnx, _create_large_model(size), directory / "model.onnx")


def _prepare_descent(directory: Path, size: int) -> Job:
    X = np.random.default_rng(0).standard_normal((size, 50), np.float32)
    return partial(wm.DescentClassifier(steps=size // 100).fit, X, X[:, 0] > 0)


def _prepare_kernel_svm(directory: Path, size: int) -> Job:
    X, y, _, _ = benchdata.load("flights")
    return partial(wm.SVC().fit, X[:size].copy(), y[:size].copy())


CASES = {
    "read CSV": Case(_prepare_read(reading.write_mixed_csv), 100_000),
    "read CSV, dates and decimal commas": Case(_prepare_read(reading.write_european_csv), 100_000),
    "read CSV, wide": Case(_prepare_read(reading.write_wide_csv), 2_000, "columns"),
    "read Excel": Case(_prepare_read(reading.write_workbook), 10_000),
    "read Parquet": Case(_prepare_read(reading.write_parquet), 100_000),
    "read ARFF": Case(_prepare_read(reading.write_numeric_arff), 200_000),
    "read ARFF, sparse": Case(_prepare_read(reading.write_sparse_arff), 100_000, "columns"),
    "read LIBSVM": Case(_prepare_read(reading.write_libsvm), 100_000, "columns"),
    "save a model": Case(_prepare_save, 10_000, "vectors"),
    "load a model": Case(_prepare_load, 10_000, "vectors"),
    "export a model to ONNX": Case(_prepare_export, 10_000, "vectors"),
    "fit by descent, two epochs": Case(_prepare_descent, 100_000),
    "fit a kernel SVM to flights": Case(_prepare_kernel_svm, 26_187, power=2),
}


def _read_status_megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure_case(name: str, size: int) -> tuple[float, float, float]:
    """The seconds, the megabytes that the job adds at its peak, and those of its files."""
    case = CASES[name]
    with tempfile.TemporaryDirectory() as directory:
        case.prepare(Path(directory), case.base_size // _WARM_UP_DIVISOR)()
        job = case.prepare(Path(directory), size)
        gc.collect()  # Memory that is free but still held would hide the job's.
        pa.default_memory_pool().release_unused()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, start_time = _read_status_megabytes("VmRSS"), time.perf_counter()
        job()
        seconds, memory = time.perf_counter() - start_time, _read_status_megabytes("VmHWM") - before
        return seconds, memory, sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6


def main(patterns: list[str]) -> None:
    names = [
        n
        for n in CASES
        if not patterns or any(pattern.lower() in n.lower() for pattern in patterns)
    ]
    if not names:
        sys.exit(f"No case matches; they are: {'; '.join(CASES)}")
    print_environment()
    print_header("Job", "Large size", "File, MB", "Seconds", "At a tenth", "Peak MB", "At a tenth")
    growth_factors, context = {}, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in names:
            case = CASES[name]
            base_size, large = pool.map(
                measure_case, [name] * 2, [case.base_size, _FACTOR * case.base_size]
            )
            size = f"{_FACTOR * case.base_size:,} {case.unit}"
            print_row(
                name,
                size,
                round(large[2]) or "",
                large[0],
                base_size[0],
                round(large[1]),
                round(base_size[1]),
            )
            growth_factors[name] = large[0] / base_size[0], large[1] / max(base_size[1], 1)
    print()
    for name, (seconds, memory) in growth_factors.items():
        print_target(f"{name}, time", seconds, maximum=round(_SLACK * _FACTOR ** CASES[name].power))
        print_target(f"{name}, memory", memory, maximum=_SLACK * _FACTOR)


if __name__ == "__main__":
    main(sys.argv[1:])
