"""A search over a Dask collection.

If one worker can hold the rows, groups of fits run on the workers. Fits that share a kernel stay
together, and are split by fold only to keep every thread busy. Otherwise the fits run one at a
time, each on all workers.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.sizeof import sizeof
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from widemargin.backends.dask.collections import get_meta, get_row_blocks, to_dask_array
from widemargin.backends.dask.shards import Shards
from widemargin.backends.dask.workers import WorkerPool, get_worker_pool
from widemargin.core.arrays import Array, compute_offsets, stack_rows
from widemargin.core.monitor import Monitor
from widemargin.runtime.memory import MEGABYTE
from widemargin.search.paths import get_final_step, make_params_key
from widemargin.search.runner import Runner, SplitResult

# Candidates that differ only in these use the same kernel values.
_NON_KERNEL_PARAMETERS = ("C", "alpha", "nu", "epsilon", "class_weight", "tol")
_GROUPS_PER_THREAD = 2


def _measure_block(block: Any) -> tuple[int, int]:
    return block.shape[0], sizeof(block)


def _concatenate_blocks(*blocks: Any) -> Any:
    return pd.concat(blocks) if isinstance(blocks[0], pd.DataFrame) else stack_rows(list(blocks))


def _take_block_rows(block: Any, rows: Array) -> Any:
    return block.iloc[rows] if isinstance(block, pd.DataFrame) else block[rows]


class IndexableCollection:
    """A Dask collection with a fixed row order, from which scikit-learn can take rows."""

    def __init__(self, X: Any) -> None:
        self._block_meta = get_meta(X)
        self._blocks = get_row_blocks(X).persist(np.inf)
        self._sizes, n_bytes = np.array(self._blocks.map(_measure_block).collect()).T
        self.shape = int(self._sizes.sum()), X.shape[1]
        self.n_bytes = n_bytes.sum()

    def to_collection(self) -> Any:
        return self._create_collection(self._blocks, self._sizes.tolist())

    def __getitem__(self, key: tuple[Array, Any]) -> Any:
        """Return the ascending rows `key[0]` as a collection of the original type."""
        starts = compute_offsets(self._sizes)[:-1]
        groups = np.split(key[0], key[0].searchsorted(starts[1:]))
        local_rows = Shards.from_values(
            rows - start for rows, start in zip(groups, starts, strict=True)
        )
        blocks = self._blocks.map(_take_block_rows, local_rows)
        return self._create_collection(blocks, list(map(len, groups)))

    def _create_collection(self, blocks: Shards, sizes: list[int]) -> Any:
        if isinstance(self._block_meta, pd.DataFrame):
            return dd.from_delayed(blocks.partitions, self._block_meta, verify_meta=False)
        return to_dask_array(blocks, sizes, self.shape[1:], self._block_meta)

    def merge_blocks(self) -> Shards:
        """Return all rows as one partition."""
        return self._blocks.merge(_concatenate_blocks)


@dataclass(frozen=True)
class _FitGroup:
    candidates: dict[int, dict[str, Any]]
    split_indices: Array


def _run_group(
    group: _FitGroup, X: Any, runner: Runner, max_time: float
) -> tuple[dict[int, list[SplitResult]], list[str]]:
    splits = [runner.splits[index] for index in group.split_indices]
    runner = replace(
        runner, X=X, splits=splits, monitor=Monitor("", max_time), reserved_seconds=0.0
    )
    results = runner.run(list(group.candidates.values()))
    indices = list(group.candidates)
    return {indices[local]: value for local, value in results.items()}, runner.stop_reasons


@dataclass
class DistributedRunner(Runner):
    def __post_init__(self) -> None:
        if not isinstance(self.X, IndexableCollection):
            self.X = IndexableCollection(self.X)

    def load_features(self) -> Any:
        return self.X.merge_blocks().collect()[0]

    def run(
        self, candidates: list[dict[str, Any]], *, share_computation: bool = True
    ) -> dict[int, list[SplitResult]]:
        workers = get_worker_pool()
        if self.X.n_bytes > workers.max_task_bytes:
            splits = [(np.sort(train), np.sort(test)) for train, test in self.splits]
            runner = self._to_local_runner(search=self._clone_serial_search(), splits=splits)
            return runner.run(candidates, share_computation=False)
        if workers.is_local:
            return self._to_local_runner(X=self.load_features()).run(candidates)
        if not candidates or self.get_remaining_seconds() <= 0:
            return {}
        return self._run_on_workers(candidates, workers)

    def _to_local_runner(self, **changes: Any) -> Runner:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.init}
        return Runner(**values | changes)

    def _clone_serial_search(self) -> Any:
        search = clone(self.search)
        search.n_jobs = 1
        return search

    def _group_fits(self, candidates: list[dict[str, Any]], thread_count: int) -> list[_FitGroup]:
        prefix, _ = get_final_step(self.search.estimator)
        ignored = {prefix + name for name in _NON_KERNEL_PARAMETERS}
        by_kernel: dict[Hashable, dict[int, dict[str, Any]]] = defaultdict(dict)
        for index, params in enumerate(candidates):
            kernel_params = {name: value for name, value in params.items() if name not in ignored}
            by_kernel[make_params_key(kernel_params)][index] = params
        split_count = len(self.splits)
        groups_per_kernel = math.ceil(_GROUPS_PER_THREAD * thread_count / len(by_kernel))
        chunk_count = min(groups_per_kernel, split_count) if thread_count > 1 else 1
        chunks = np.array_split(np.arange(split_count), chunk_count)
        return [_FitGroup(*pair) for pair in product(by_kernel.values(), chunks)]

    def _create_worker_runner(self, workers: WorkerPool) -> Runner:
        """Return a runner without `X`, limited to one worker thread and its memory."""
        search = self._clone_serial_search()
        _, estimator = get_final_step(search.estimator)
        estimator.n_jobs = 1
        if getattr(estimator, "cache_size", 0) is None:
            estimator.cache_size = workers.cache_bytes / MEGABYTE
        return self._to_local_runner(search=search, X=None, monitor=None)

    def _run_on_workers(
        self, candidates: list[dict[str, Any]], workers: WorkerPool
    ) -> dict[int, list[SplitResult]]:
        thread_count = len(workers.addresses)
        groups = self._group_fits(candidates, thread_count)
        max_time = self.get_remaining_seconds() / math.ceil(len(groups) / thread_count)
        self.monitor.status = f"{len(candidates) * len(self.splits):,} fits on the workers"
        X = self.X.merge_blocks().take([0] * len(groups))
        outputs = Shards.from_values(groups).map(
            _run_group, X, self._create_worker_runner(workers), max_time
        )
        results: dict[int, list[SplitResult]] = defaultdict(list)
        reasons: Counter[str] = Counter()
        for group_results, stop_reasons in outputs.collect():
            reasons.update(reason for reason in stop_reasons if reason != "converged")
            for index, split_results in group_results.items():
                results[index] += split_results
        if reasons:  # The fits' own warnings went to the workers' logs.
            message = f"{reasons.total()} fits stopped before reaching tol: {', '.join(reasons)}."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return {
            index: split_results
            for index, split_results in sorted(results.items())
            if len(split_results) == len(self.splits)
        }
