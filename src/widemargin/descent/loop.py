"""The training loop on the host: run a chunk of steps, then check the stopping criteria."""

from __future__ import annotations

import time
import warnings
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from widemargin.core.arrays import Array
from widemargin.core.monitor import Monitor
from widemargin.descent import stopping
from widemargin.descent.data import BatchLoader, PyTree
from widemargin.descent.engine import Engine, cast_floats
from widemargin.descent.program import TrainState, get_trainable

_SECONDS_PER_CALL = 0.1  # Ctrl-C, `max_time` and progress are handled between device calls.
_EVALUATION_RTOL = 1e-6  # A reduction on an accelerator may not be deterministic.
_ADVICE = "Try a smaller learning rate, and standardize the inputs."


@dataclass
class TrainingLoop:
    """One run, resumed from `checkpoint` if that is not empty. Step numbers include earlier runs.

    `log` has a row (cost, accuracy) per step, and `validation_log` a row (step, cost, accuracy)
    per validation. The keys of `checkpoint` are part of the model file format.
    """

    engine: Engine
    checkpoint: dict[str, Any]
    seed: int
    last_step: int
    schedule: Callable[[Array], Array | float]
    tol: float | None
    snapshot_steps: list[int]  # Sorted.
    validation: BatchLoader | None
    validate_every: int
    patience: int | None

    def __post_init__(self) -> None:
        dtype = self.engine.loader.dtype
        self.state = self.engine.create_state(self.checkpoint.get("memory"))
        self._initial_arrays = cast_floats(self.checkpoint.get("start", self.state.arrays), dtype)
        self.best_arrays = cast_floats(self.checkpoint.get("best", []), dtype)
        self.log = self.checkpoint.get("record", np.empty((0, 2)))
        self.validation_log = self.checkpoint.get("checks", np.empty((0, 3)))
        self.step = len(self.log)
        self.snapshots: dict[int, PyTree] = {}
        self._get_max_initial_cost = cache(self._compute_max_initial_cost)
        self._best_cost = np.inf
        self._no_improvement_count = 0
        # Earlier validation costs are comparable only if the data and cost function are unchanged.
        if self.validation and self.best_arrays:
            cost = self.engine.evaluate(self.best_arrays, self.validation)[0]
            differences = np.nan_to_num(np.abs(self.validation_log[:, 1] - cost), nan=np.inf)
            if differences.min() <= _EVALUATION_RTOL * abs(cost):
                self._best_cost = cost
                self._no_improvement_count = len(differences) - 1 - int(differences.argmin())

    def get_checkpoint(self) -> dict[str, Any]:
        arrays = {"start": self._initial_arrays, "best": self.best_arrays}
        arrays = jax.device_get(arrays | {"memory": self.state.optimizer_state})
        return arrays | {"record": self.log, "checks": self.validation_log, "seed": self.seed}

    def get_history(self) -> dict[str, Array]:
        history = {"cost": self.log[:, 0].copy(), "accuracy": self.log[:, 1].copy()}
        if len(self.validation_log):
            steps, costs, accuracies = self.validation_log.T
            history["validation_step"] = steps.astype(int)
            history |= {"validation_cost": costs, "validation_accuracy": accuracies}
        return {k: v for k, v in history.items() if "accuracy" not in k or not np.isnan(v).all()}

    def run(self, monitor: Monitor) -> str | None:
        """Train. Return the reason for stopping early, or None on reaching `last_step`."""
        first_step = self.step
        chunk_size = 1
        reason = self._snapshot_and_validate()
        while not reason and self.step < self.last_step:
            start_time = time.monotonic()
            start = self.step
            has_converged = self._run_chunk(min(chunk_size, self._get_next_event_step() - start))
            steps_per_second = (self.step - start) / (time.monotonic() - start_time + 1e-6)
            max_size = min(16 * chunk_size, self.engine.max_steps)
            chunk_size = int(np.clip(steps_per_second * _SECONDS_PER_CALL, 1, max_size))
            monitor.report(self.step, "cost", self.log[start : self.step, 0].mean())
            reason = self._snapshot_and_validate() or ("tolerance" if has_converged else None)
            if not reason and self.step < self.last_step and monitor.get_remaining_seconds() <= 0:
                reason = "max_time"
        self.log = self.log[: self.step]  # Drop the spare capacity.
        if self.step > first_step:
            self._check_result(is_resumed=first_step > 0)
        return reason

    def _get_next_event_step(self) -> int:
        index = bisect(self.snapshot_steps, self.step)
        steps = [self.last_step, *self.snapshot_steps[index : index + 1]]
        if self.validation:
            steps.append(self.step + self.validate_every - self.step % self.validate_every)
        return min(steps)

    def _run_until(self, end: int) -> tuple[TrainState, Array]:
        rates = np.broadcast_to(self.schedule(np.arange(self.step, end)), end - self.step)
        return self.engine.run_steps(self.state, self.step, rates, self.seed)

    def _run_chunk(self, step_count: int) -> bool:
        """Take up to `step_count` steps, and return whether the cost has converged."""
        end = self.step + step_count
        if end > len(self.log):
            self.log = np.resize(self.log, (2 * end, 2))
        state, self.log[self.step : end] = self._run_until(end)
        loader = self.engine.loader
        converged_step = 0
        if self.tol:
            converged_step = stopping.find_convergence(
                self.log[:end, 0], self.step, loader.origin, loader.steps_per_epoch, self.tol
            )
        self._check_divergence(self.log[: converged_step or end, 0])
        if 0 < converged_step < end:  # Steps are deterministic, so a replay undoes the overshoot.
            state = self._run_until(converged_step)[0]
        self.state = state
        self.step = converged_step or end
        return converged_step > 0

    def _snapshot_and_validate(self) -> str | None:
        """Take a snapshot and validate, if due. Return "validation" to stop early."""
        index = bisect(self.snapshot_steps, self.step)
        if index and self.snapshot_steps[index - 1] == self.step:
            self.snapshots[self.step] = self.engine.to_variables(self.state.arrays)
        is_due = self.step % self.validate_every == 0
        if not self.validation or not is_due or self.step in self.validation_log[-1:, 0]:
            return None
        cost, accuracy = self.engine.evaluate(self.state.arrays, self.validation)
        if not np.isfinite(cost) and not self.validation.data.is_finite():
            raise ValueError("The validation data contains NaN or infinity.")
        self.validation_log = np.vstack([self.validation_log, (self.step, cost, accuracy)])
        self._no_improvement_count += 1
        if not np.isfinite(self._best_cost) or cost < self._best_cost:
            self.best_arrays = self.state.arrays
            self._best_cost = cost
            self._no_improvement_count = 0
        return "validation" if self._no_improvement_count >= (self.patience or np.inf) else None

    def _compute_max_initial_cost(self) -> float:
        """Return the initial variables' maximum cost over many batches, using steps of rate 0."""
        rates = np.zeros(min(self.engine.loader.steps_per_epoch, self.engine.max_steps))
        state = self.state._replace(arrays=self._initial_arrays)
        costs = self.engine.run_steps(state, self.engine.loader.origin, rates, self.seed)[1][:, 0]
        return float(np.abs(np.r_[self.log[0, 0], costs[np.isfinite(costs)]]).max())

    def _check_divergence(self, costs: Array, is_final: bool = False) -> None:
        steps = stopping.find_divergence(costs, self.step, self._get_max_initial_cost, is_final)
        if steps:
            step, confirmed_step = steps
            if np.isfinite(costs[step]):
                change = f"it rose from {costs[0]:.3g} at the start to {costs[confirmed_step]:.3g}"
                self._raise_divergence(step, f"The cost diverged at step {step}: {change}.")
            value = "NaN" if np.isnan(costs[step]) else costs[step]
            self._raise_divergence(step, f"The cost became {value} at step {step}.")

    def _raise_divergence(self, step: int, message: str) -> NoReturn:
        advice = _ADVICE
        if not self.engine.loader.data.is_finite():
            advice = "The data contains NaN or infinity: impute or drop those values."
        elif step == 0:
            advice = (
                "That is before any update, so a smaller learning rate will not help. Check the "
                "labels, the initial variables, and the model and cost, for example for log(0)."
            )
        raise stopping.DivergenceError(f"{message} {advice}", step)

    def _check_result(self, is_resumed: bool) -> None:
        costs = self.log[:, 0]
        self._check_divergence(costs, is_final=True)
        if not all(np.isfinite(a).all() for a in jax.device_get(get_trainable(self.state.arrays))):
            message = f"The variables became NaN or infinite at step {self.step}."
            self._raise_divergence(self.step, message)
        if not is_resumed and stopping.is_oscillating(costs, self._get_max_initial_cost):
            message = f"The final cost is far above the initial cost, {costs[0]:.3g}. {_ADVICE}"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
