"""Train the binary models of a kernel SVM. The estimators and the searches both call this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from widemargin.backends.dispatch import DistributedBackend
from widemargin.backends.protocols import Backend, Gram, KernelFunction, KernelSource, Problems
from widemargin.core.arrays import Array, Ragged
from widemargin.core.monitor import Monitor
from widemargin.kernel.calibration import Calibrator
from widemargin.kernel.certificate import BinaryModels, build_binary_models, concatenate_models
from widemargin.kernel.dual_solver import solve_dual
from widemargin.kernel.duals import Dual
from widemargin.kernel.solver import KnownPoint, Solution
from widemargin.kernel.tasks import Samples, Task, TaskGroup, TrainingResult
from widemargin.kernel.tiling import plan_tiles, train_tiles
from widemargin.kernel.warm_start import warm_start_from_c

# For each batch of a task, by its first model: the last C, and the problems and solution there.
WarmStarts = dict[int, tuple[float, Problems, KnownPoint]]


@dataclass(frozen=True)
class Trainer:
    """An SVM formulation with its solver settings.

    `formulation` creates a dual from rows, their labels, and their weights times `C`. If
    `calibration_class_weights` holds the task's class weights, probabilities are calibrated too,
    on folds drawn from `random_state`.
    """

    formulation: Callable[[Ragged, Array, Array], Dual]
    C: float
    tol: float
    max_iter: int
    cache_size: float | None
    calibration_class_weights: Array | None = None
    random_state: Any = None

    def fit(
        self,
        backend: Backend | DistributedBackend,
        source: KernelSource,
        X: Any,
        task: Task,
        monitor: Monitor,
    ) -> TrainingResult:
        """Train `task` on the rows of `X`, which `backend` must be able to read."""
        if isinstance(backend, DistributedBackend) and (tiles := plan_tiles(backend, X, task)):
            assert isinstance(source, KernelFunction)
            trainer = replace(
                self,
                cache_size=self.cache_size or backend.worker_cache_size,
                random_state=check_random_state(self.random_state),
            )
            return train_tiles(trainer.fit, backend, source, X, task, tiles, monitor)
        gram = backend.create_gram(
            source, X, task.segments, self.cache_size, monitor.get_remaining_seconds()
        )
        return self.train(gram, task, monitor)

    def train(
        self,
        gram: Gram,
        task: Task | TaskGroup,
        monitor: Monitor,
        warm_starts: WarmStarts | None = None,
    ) -> TrainingResult:
        """Train `task` on an existing `gram`, in batches that divide the remaining time equally.

        Each batch starts from its entry in `warm_starts`, and replaces it if it converges.
        """
        calibrator = self._create_calibrator(gram, task, monitor)
        sizes = task.sizes
        batch_size = gram.get_max_batch_size(int(np.ceil(sizes.mean())))
        batches = [slice(start, start + batch_size) for start in range(0, len(sizes), batch_size)]
        models: dict[int, BinaryModels] = {}
        timed_out: dict[int, Array] = {}  # The coefficients to resume each batch from.

        def store_solution(index: int, dual: Dual, solution: Solution, fraction: float) -> None:
            models[index] = build_binary_models(dual, solution)
            if warm_starts is not None and (solution.reasons == "converged").all():
                warm_starts[batches[index].start] = self.C, dual.problems, solution.point
            if calibrator:  # Now, while the batch's kernel values are cached.
                calibrator.calibrate(batches[index], dual, solution, fraction)

        def train_batch(queue: list[int], position: int) -> None:
            index = queue[position]
            dual = self._create_batch_dual(task, batches[index], warm_starts)
            if index in models:
                if monitor.get_remaining_seconds() <= 0:
                    return
                dual = replace(dual, start=timed_out[index], known=None)
            if len(batches) > 1:
                monitor.stage = f"model {batches[index].start + 1} of {len(sizes)}"
            fraction = min(gram.max_concurrent_batches / (len(queue) - position), 1.0)
            with gram.open_batch():
                solution = solve_dual(gram, dual, self.tol, self.max_iter, monitor, fraction)
                if index not in models or not np.isnan(solution.point.gradient).any():
                    store_solution(index, dual, solution, fraction)
            if "max_time" in solution.reasons and len(batches) > 1:
                timed_out[index] = solution.point.beta
            else:
                timed_out.pop(index, None)

        # A batch that finishes leaves time unused, so those that timed out are resumed.
        queue = list(range(len(batches)))
        while queue:
            gram.run_batches(partial(train_batch, queue), len(queue))
            queue = sorted(timed_out) if len(timed_out) < len(queue) else []
        trained = concatenate_models([models[index] for index in range(len(batches))])
        if not calibrator:
            return TrainingResult(trained)
        reasons = np.where(calibrator.timed_out, "max_time", trained.reasons)
        return TrainingResult(replace(trained, reasons=reasons), calibrator.sigmoids)

    def _create_dual(self, samples: Samples) -> Dual:
        return self.formulation(samples.rows, samples.labels, self.C * samples.weights)

    def _create_batch_dual(
        self, task: Task | TaskGroup, batch: slice, warm_starts: WarmStarts | None
    ) -> Dual:
        dual = self._create_dual(task.get_samples(batch))
        if not warm_starts or batch.start not in warm_starts:
            return dual
        previous_C, problems, point = warm_starts.pop(batch.start)
        return (
            warm_start_from_c(dual, problems, point, self.C / previous_C)
            if np.isfinite(self.C)
            else dual
        )

    def _create_calibrator(
        self, gram: Gram, task: Task | TaskGroup, monitor: Monitor
    ) -> Calibrator | None:
        if self.calibration_class_weights is None:
            return None
        assert isinstance(task, Task)
        # Class weights shift the decision boundary, but probabilities follow the true frequencies.
        sample_weights = task.weights / self.calibration_class_weights[task.labels]
        random = check_random_state(self.random_state)
        return Calibrator(
            gram, task, sample_weights, self._create_dual, random, self.tol, self.max_iter, monitor
        )
