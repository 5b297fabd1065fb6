"""Timing, baseline libraries and result tables, shared by the benchmarks."""

from __future__ import annotations

import gc
import logging
import platform
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from statistics import geometric_mean
from typing import Any

import joblib

_REPEAT_BUDGET_SECONDS = 6.0  # The same for every library.


def measure_best_time(call: Callable[[], object], repeats: int = 3) -> float:
    times: list[float] = []
    while len(times) < repeats and sum(times) < _REPEAT_BUDGET_SECONDS:
        if repeats < 10:
            gc.collect()
        start_time = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call()
        times.append(time.perf_counter() - start_time)
    return min(times)


def load_baseline_modules(name: str) -> dict[str, Any]:
    """scikit-learn's module of this name and, where it is installed, intelex's."""
    modules = {"scikit-learn": import_module(f"sklearn.{name}")}
    try:
        modules["intelex"] = import_module(f"sklearnex.{name}")
        logging.getLogger("sklearnex").setLevel(logging.ERROR)
    except ImportError:
        print("scikit-learn-intelex is not installed, so these ratios leave it out.\n")
    return modules


def print_environment() -> None:
    versions = [f"Python {platform.python_version()}"]
    for name in ("numpy", "numba", "scikit-learn", "scikit-learn-intelex"):
        try:
            versions.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            continue
    print(f"{joblib.cpu_count()} {platform.machine()} cores; {', '.join(versions)}\n")


def print_header(*columns: str) -> None:
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    text = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(text) + " |", flush=True)


def print_target(name: str, value: float, *, minimum: float = 0, maximum: float = 0) -> None:
    is_met = value >= minimum if minimum else value <= maximum
    target = f"at least {minimum:g}x" if minimum else f"at most {maximum:g}x"
    print(f"- {name}: {value:.2f}x (target {target}: {'met' if is_met else 'MISSED'})", flush=True)


def print_ratios(name: str, ratios: list[float], min_mean: float, min_worst: float = 0) -> None:
    print_target(f"{name}, geometric mean", geometric_mean(ratios), minimum=min_mean)
    if min_worst:
        print_target(f"{name}, worst case", min(ratios), minimum=min_worst)
