"""Linear models on Parquet files that are over three times the workers' combined memory limit.

    python benchmarks/dask_linear.py [--gigabytes G] [--local] [MODEL ...]

It starts a scheduler and two one-thread workers on loopback, and writes the files to a temporary
directory. The objective is then checked by a plain pass over the files.
"""

from __future__ import annotations

import argparse
import logging
import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from harness import print_environment, print_header, print_row, print_target

from widemargin import LinearSVC, LogisticRegression
from widemargin.backends.dask.shards import Shards

MODELS = {"logistic": LogisticRegression(), "squared_hinge": LinearSVC()}
_WORKERS, _WORKER_BYTES = 2, 6e8
_FILE_ROWS, _COLUMNS = 50_000, [f"x{k}" for k in range(50)]


def write_files(directory: Path, n_bytes: float) -> float:
    """Correlated columns of different scales, and a noisy label. Returns their size in bytes."""
    generator, width = np.random.default_rng(0), len(_COLUMNS)
    mixing = (np.eye(width) + generator.normal(size=(width, width)) / 5) * np.geomspace(
        1, 100, width
    )
    true_coef, n_files = (
        generator.normal(size=width) / 3,
        int(np.ceil(n_bytes / (8 * width * _FILE_ROWS))),
    )
    for k in range(n_files):
        latent = generator.uniform(-2, 2, size=(_FILE_ROWS, width))
        frame = pd.DataFrame(latent @ mixing + 5, columns=_COLUMNS)
        frame["label"] = latent @ true_coef + generator.logistic(size=_FILE_ROWS) > 1
        frame.to_parquet(directory / f"{k:04}.parquet", use_dictionary=False, compression=None)
    return 8.0 * width * _FILE_ROWS * n_files


def compute_objective(model: Any, directory: Path) -> float:
    total = np.sum(model.coef_**2) / 2
    for file in directory.glob("*.parquet"):
        frame = pd.read_parquet(file)
        scores = frame[_COLUMNS].to_numpy() @ model.coef_[0] + model.intercept_
        margins = np.where(frame.label, scores, -scores)
        is_svm = isinstance(model, LinearSVC)
        total += np.sum(np.maximum(1 - margins, 0) ** 2 if is_svm else np.logaddexp(0, -margins))
    return total + is_svm * model.intercept_[0] ** 2 / 2


@contextmanager
def record_rounds() -> Iterator[list[tuple[float, int]]]:
    """For each round of the solver: its seconds, and the bytes of one shard's result."""
    rounds, sum_partitions = [], Shards.sum_partitions

    def record_round(shards: Shards) -> list[Any]:
        start_time = time.perf_counter()
        result = sum_partitions(shards)
        rounds.append((time.perf_counter() - start_time, len(pickle.dumps(result))))
        return result

    with mock.patch.object(Shards, "sum_partitions", record_round):
        yield rounds


@contextmanager
def start_cluster(spill_directory: str) -> Iterator[Client]:
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    limits = {"threads_per_worker": 1, "memory_limit": _WORKER_BYTES}
    with (
        LocalCluster(
            n_workers=_WORKERS, local_directory=spill_directory, **options, **limits
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def time_fit(
    name: str, directory: Path, n_files: int | None = None
) -> tuple[Any, float, list[Any]]:
    frame = dd.read_parquet(sorted(directory.glob("*.parquet"))[:n_files])
    with record_rounds() as rounds:
        start_time = time.perf_counter()
        model = MODELS[name].fit(frame[_COLUMNS], frame.label)
    return model, time.perf_counter() - start_time, rounds


def time_empty_round(n_shards: int) -> float:
    """A round whose tasks have no work to do."""
    shards = Shards.from_values([[0]] * n_shards).persist()
    with record_rounds() as rounds:
        for _ in range(7):
            shards.map(list).sum_partitions()
    return median(seconds for seconds, _ in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--gigabytes", type=float, default=3 * _WORKERS * _WORKER_BYTES / 1e9)
    parser.add_argument("--local", action="store_true", help="use Dask's local scheduler")
    options = parser.parse_args()
    print_environment()
    with (
        tempfile.TemporaryDirectory() as name,
        nullcontext() if options.local else start_cluster(f"{name}/spill"),
    ):
        n_bytes = write_files(directory := Path(name), options.gigabytes * 1e9)
        n_files = len([*directory.glob("*.parquet")])
        print(f"{n_files * _FILE_ROWS:,} rows, {n_bytes / 1e9:.2f} GB, in {n_files} files\n")
        columns = ("Fit, s", "Steps", "Rounds", "In rounds, s", "Bytes a shard and round")
        print_header("Model", *columns, "Relative gap", "Objective's error")
        for model_name in options.models or MODELS:
            time_fit(model_name, directory, 4)  # So that compiling does not count.
            model, seconds, rounds = time_fit(model_name, directory)
            (times, sizes), certificate = zip(*rounds, strict=True), model.certificate_
            gap = certificate.duality_gap / certificate.objective
            error = abs(certificate.objective / compute_objective(model, directory) - 1)
            counts = int(np.max(model.n_iter_)), len(rounds), sum(times), sum(sizes) // len(sizes)
            print_row(model_name, seconds, *counts, gap, error)
        print()
        for n_shards in (2, 20, 200):
            print(f"- An empty round on {n_shards} shards: {time_empty_round(n_shards):.3f} s")
    if not options.local:
        print_target("Data over the workers' memory", n_bytes / _WORKERS / _WORKER_BYTES, minimum=3)


if __name__ == "__main__":
    main()
