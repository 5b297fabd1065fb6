"""Runs a `Program` on the device, for the training loop on the host."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import DTypeLike

from widemargin.core.arrays import Array, split_rows
from widemargin.descent.data import BatchLoader, PyTree, gather_batch
from widemargin.descent.program import (
    OPTIMIZERS,
    Function,
    Leaves,
    Program,
    StaticTree,
    TrainState,
    get_trainable,
    is_trainable,
    jit_method,
)
from widemargin.descent.tracing import trace_program

_MAX_STEPS_PER_CALL = 512  # Enough to amortize the dispatch overhead.
_MAX_ROWS_PER_CALL = 2**16
EVALUATION_BATCH_SIZE = 1000  # Bounds the memory of a wide network's activations.


def cast_floats(arrays: Leaves, dtype: DTypeLike) -> Leaves:
    """Copy the floating-point `arrays` to `dtype`. A weak type would compile a second time."""
    return [np.array(array, dtype) if is_trainable(array) else array for array in arrays]


def _is_builtin(function: object) -> bool:
    if isinstance(function, partial):
        return all(map(_is_builtin, [function.func, *filter(callable, function.args)]))
    return function is None or str(getattr(function, "__module__", "")).startswith("widemargin.")


class Engine:
    """A `Program` bound to its data. `functions` is (model, cost, penalty, accuracy)."""

    def __init__(
        self,
        variables: PyTree,
        functions: tuple[Function, Function, Function | None, Function | str | None],
        loader: BatchLoader,
        optimizer: optax.GradientTransformation = OPTIMIZERS["sgd"],
    ) -> None:
        self.loader = loader
        # A Python number is trainable, except in a callable module, where it is a hyperparameter.
        variables = jax.tree.map(
            lambda x: np.float64(x) if type(x) in (int, float) else x, variables, is_leaf=callable
        )
        static_variables, self._original_arrays = StaticTree.partition(variables)
        self.arrays = cast_floats(self._original_arrays, loader.dtype)
        infers_accuracy = isinstance(functions[3], str)
        accuracy = None if infers_accuracy else functions[3]
        static, constants = StaticTree.partition((*functions[:3], accuracy))
        self._constants = cast_floats(constants, loader.dtype)
        self.program = Program(static_variables, static, optimizer, loader.is_full_batch)
        if not all(map(_is_builtin, functions)):  # Tracing would slow down every `partial_fit`.
            traced = self.trace(loader)
            self.program = traced if infers_accuracy else replace(traced, classes=())
        rows_per_step = 1 if loader.is_full_batch else loader.batch_size
        self.max_steps = min(max(_MAX_ROWS_PER_CALL // rows_per_step, 1), _MAX_STEPS_PER_CALL)

    def trace(self, loader: BatchLoader) -> Program:
        """Raise if the data of `loader` is incompatible with the model and cost."""
        return trace_program(self.program, self.arrays, self._constants, loader)

    def create_state(self, optimizer_state: Leaves | None) -> TrainState:
        """Return the initial state. The optimizer is initialized if `optimizer_state` is None."""
        if not get_trainable(self.arrays):
            raise ValueError("There is nothing to train: variables has no floating-point arrays.")
        initialize = jit_method(self.program, Program.init_optimizer)
        specs = jax.tree.leaves(jax.eval_shape(initialize, self.arrays))
        if optimizer_state is None and self.program.optimizer in OPTIMIZERS.values():
            optimizer_state = [np.zeros(spec.shape, spec.dtype) for spec in specs]  # No compiling.
        elif optimizer_state is None:
            optimizer_state = jax.tree.leaves(initialize(self.arrays))
        elif [spec.shape for spec in specs] != [array.shape for array in optimizer_state]:
            raise ValueError("Resuming needs the same type of optimizer as the previous run.")
        return TrainState(self.arrays, cast_floats(optimizer_state, self.loader.dtype))

    def run_steps(
        self, state: TrainState, first_step: int, rates: Array, seed: int
    ) -> tuple[TrainState, Array]:
        """Take one step per learning rate. Return the state, and each step's (cost, accuracy)."""
        count = len(rates)
        if count > 1 and not self.program.uses_device_loop:
            log = np.empty((count, 2))
            for i in range(count):
                state, log[[i]] = self.run_steps(state, first_step + i, rates[[i]], seed)
            return state, log
        rows = self.loader.get_rows(first_step, count)
        data = self.loader.get_device_data(rows)
        if not self.loader.is_full_batch:  # Pad to a fixed shape, to compile only once.
            rows = np.resize(rows, (self.max_steps, rows.shape[1]))
        rates = np.resize(rates.astype(self.loader.dtype), self.max_steps)
        schedule = rows, rates, np.array([seed, first_step, count], np.int32)
        run_steps = jit_method(self.program, Program.run_steps)
        state, device_log = run_steps(state, self._constants, data, schedule)
        return state, np.asarray(device_log.block_until_ready(), np.float64)[:count]

    def evaluate(self, arrays: Leaves, loader: BatchLoader) -> tuple[float, float]:
        """Return the cost, without the penalty, and the accuracy over all rows of `loader`."""
        evaluate_batch = jit_method(self.program, Program.evaluate)
        means = np.zeros(2)
        for chunk in split_rows(loader.data.row_count, 1, EVALUATION_BATCH_SIZE):
            rows = np.arange(chunk.start, chunk.stop, dtype=np.int32)
            data = loader.get_device_data(rows[None])
            metrics = evaluate_batch(arrays, self._constants, data, rows)
            means += np.array(metrics, float) * len(rows) / loader.data.row_count
        return float(means[0]), float(means[1])

    def to_variables(self, arrays: Leaves) -> PyTree:
        """Rebuild the user's pytree. A leaf is NumPy if it was, or is float64, which JAX rounds."""
        leaves = [
            jnp.asarray(new) if isinstance(old, jax.Array) and new.dtype != "f8" else np.array(new)
            for old, new in zip(self._original_arrays, arrays, strict=True)
        ]
        return self.program.variables.combine(leaves)

    def format_jaxpr(self, with_gradient: bool) -> str:
        program = self.program
        rows = self.loader.get_rows(0, 1)
        batch = gather_batch(self.loader.get_device_data(rows), rows[0], self.loader.is_full_batch)

        def compute_cost(params: Leaves, batch: PyTree) -> jax.Array:
            key = jax.random.key(0) if program.needs_key(self._constants) else None
            return program.compute_objective(params, self.arrays, self._constants, batch, key)[0]

        function = jax.value_and_grad(compute_cost) if with_gradient else compute_cost
        return str(jax.make_jaxpr(function)(get_trainable(self.arrays), batch))
