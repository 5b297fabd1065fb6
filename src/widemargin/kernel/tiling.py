"""Train many one-vs-one models on a cluster, as independent tiles.

A tile is the class pairs between two groups of classes. They share rows and kernel values, so one
worker trains them all. Few or very large pairs use a distributed Gram matrix instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from widemargin.backends.cpu.backend import CpuBackend
from widemargin.backends.dispatch import DistributedBackend
from widemargin.backends.protocols import Backend, KernelFunction
from widemargin.core.arrays import Array, Matrix
from widemargin.core.monitor import Monitor
from widemargin.kernel.certificate import concatenate_models
from widemargin.kernel.tasks import Task, TrainingResult

FitFunction = Callable[[Backend, KernelFunction, Matrix, Task, Monitor], TrainingResult]

_TILES_PER_THREAD = 3  # Tiles differ in size, so several per thread balance the load.


def plan_tiles(backend: DistributedBackend, X: Any, task: Task) -> list[Array]:
    """Return each tile's model indices, largest tile first, or [] if tiling does not pay."""
    pairs = task.pairs
    thread_count = backend.worker_thread_count
    max_rows = backend.get_max_task_rows(X)
    if not pairs or len(pairs.sizes) < 2 * thread_count or pairs.sizes.max() > max_rows:
        return []
    class_ranks = (-pairs.class_sizes).argsort(kind="stable").argsort()
    min_tile_count = min(_TILES_PER_THREAD * thread_count, len(pairs.sizes))
    for group_count in range(2, len(class_ranks) + 1):
        groups = class_ranks % group_count
        low, high = np.sort(groups[pairs.classes], axis=1).T
        keys, tile_indices = np.unique(low * group_count + high, return_inverse=True)
        largest_tile_rows = np.sort(np.bincount(groups, pairs.class_sizes))[-2:].sum()
        if len(keys) >= min_tile_count and largest_tile_rows <= max_rows:
            break
    tiles = [np.flatnonzero(tile_indices == index) for index in range(len(keys))]
    return sorted(tiles, key=lambda tile: -(pairs.sizes[tile] ** 2).sum())


def _find_tile_rows(task: Task, tile: Array) -> Array:
    assert task.pairs
    return np.flatnonzero(np.isin(task.labels, task.pairs.classes[tile]))


def _train_tile(
    X: Matrix, tile: Array, max_time: float, fit: FitFunction, function: KernelFunction, task: Task
) -> TrainingResult:
    """Train one tile on a worker. `X` holds only the rows of the tile's classes."""
    assert task.pairs
    rows = _find_tile_rows(task, tile)
    tile_task = replace(
        task,
        gram_indices=rows.searchsorted(task.gram_indices),
        pairs=task.pairs.select(tile),
        segments=task.segments.take(rows)._replace(values=np.arange(len(rows))),
    )
    fit = deepcopy(fit)  # With its random state, so that all tiles draw the same folds.
    models, sigmoids = fit(CpuBackend(1), function, X, tile_task, Monitor("", max_time))
    support = models.support._replace(values=rows[models.support.values])
    return TrainingResult(replace(models, support=support), sigmoids)


def train_tiles(
    fit: FitFunction,
    backend: DistributedBackend,
    function: KernelFunction,
    X: Any,
    task: Task,
    tiles: list[Array],
    monitor: Monitor,
) -> TrainingResult:
    """Call `fit` on the workers for each of `tiles`, and merge the results in model order."""
    monitor.status = f"{len(task.sizes):,} models on the workers"
    results: dict[int, TrainingResult] = {}
    pending = list(range(len(tiles)))
    previous_max_time = -np.inf
    # A tile that timed out restarts if the time that the others left gives it longer.
    while pending:
        max_time = monitor.get_remaining_seconds() / math.ceil(
            len(pending) / backend.worker_thread_count
        )
        if max_time <= previous_max_time:
            break
        jobs = [(task.row_indices[_find_tile_rows(task, tiles[k])], tiles[k]) for k in pending]
        trained = backend.map_row_subsets(_train_tile, X, jobs, max_time, fit, function, task)
        results.update(zip(pending, trained, strict=True))
        pending = [index for index in pending if "max_time" in results[index].models.reasons]
        previous_max_time = max(max_time, 0.0)
    models, sigmoids = zip(*results.values(), strict=True)
    order = np.concatenate(tiles).argsort()
    merged_sigmoids = None if sigmoids[0] is None else np.vstack(sigmoids)[order]
    return TrainingResult(concatenate_models(list(models)).take(order), merged_sigmoids)
