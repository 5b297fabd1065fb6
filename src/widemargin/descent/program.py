"""The pure functions that JAX traces, differentiates and compiles.

The objective of a batch is mean(weights * cost(model(variables, inputs), targets)), plus
penalty(variables). A step adds learning_rate * the optimizer's update to the variables. `arrays`
denotes the array leaves of the variables, and `trainable` the floating-point ones among them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from widemargin.descent.data import PyTree, gather_batch

Function = Callable[..., Any]
Leaves = list[Any]  # NumPy arrays, JAX arrays or tracers.
# Each has an all-zero initial state and a learning rate of 1. The updates are scaled afterwards,
# so that changing the learning rate causes no recompilation.
OPTIMIZERS = {"sgd": optax.sgd(1.0), "momentum": optax.sgd(1.0, 0.9), "adam": optax.adam(1.0)}
_MAX_NARROW_COLUMN_COUNT = 16


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.number)


def is_trainable(leaf: PyTree) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def get_trainable(arrays: Leaves) -> Leaves:
    return list(filter(is_trainable, arrays))


def _replace_trainable(arrays: Leaves, trainable: Leaves) -> Leaves:
    replacements = iter(trainable)
    return [next(replacements) if is_trainable(array) else array for array in arrays]


@dataclass(frozen=True)
class StaticTree:
    """The hashable part of a pytree: its structure and its non-array leaves, such as functions."""

    treedef: Any  # JAX's `PyTreeDef` is not valid in annotations.
    leaves: tuple[object, ...]  # None for each array.

    @classmethod
    def partition(cls, tree: PyTree) -> tuple[StaticTree, Leaves]:
        leaves, treedef = jax.tree.flatten(tree)
        static_leaves = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        return cls(treedef, static_leaves), list(filter(_is_array, leaves))

    def combine(self, arrays: Leaves) -> PyTree:
        remaining = iter(arrays)
        return self.treedef.unflatten(next(remaining) if x is None else x for x in self.leaves)


class TrainState(NamedTuple):
    arrays: Leaves
    optimizer_state: Leaves


def _fix_layout(gradient: Array) -> Array:
    """Return `gradient` unchanged, but stop XLA from swapping the operands of its matrix product.

    JAX forms the gradient of `x @ W` transposed. For a narrow W, the swapped product that avoids
    the transposition takes twice as long on a CPU.
    """
    if gradient.ndim == 2 and 1 < gradient.shape[1] <= min(_MAX_NARROW_COLUMN_COUNT, len(gradient)):
        return jax.lax.optimization_barrier(gradient.T).T
    return gradient


@dataclass(frozen=True)
class Program:
    """Everything that is fixed at compile time. Equal programs share compiled code.

    `functions` is (model, cost, penalty, accuracy). The `constants` of each method are the arrays
    bound to them with `jax.tree_util.Partial`, which can change without recompilation.
    """

    variables: StaticTree
    functions: StaticTree
    optimizer: optax.GradientTransformation
    is_full_batch: bool
    classes: tuple[int, ...] = ()  # The labels, if the accuracy is computed automatically.
    fingerprint: int = 0
    uses_device_loop: bool = True  # If False, `run_steps` takes exactly one step.

    def _is_correct(self, cost: Function, outputs: Array, targets: Array) -> Array:
        if outputs.size > len(outputs):
            is_one_hot = targets.shape == outputs.shape
            return outputs.argmax(1) == (targets.argmax(1) if is_one_hot else targets.ravel())

        # A single output may be a logit or a probability: predict the label with the lower cost.
        def compute_costs(label: int) -> Array:
            target = jnp.full_like(targets[:1], label)
            return jax.vmap(lambda output: jnp.sum(cost(output[None], target)))(outputs)

        negative, positive = self.classes
        return (compute_costs(positive) < compute_costs(negative)) == (targets.ravel() == positive)

    def needs_key(self, constants: Leaves) -> bool:
        """Return whether the model takes a PRNG key, for example for dropout."""
        try:
            return "key" in inspect.signature(self.functions.combine(constants)[0]).parameters
        except ValueError:  # A built-in function has no signature.
            return False

    def apply_model(self, variables: PyTree, constants: Leaves, X: PyTree, key: PyTree) -> PyTree:
        model = self.functions.combine(constants)[0]
        return model(variables, X, key=key) if self.needs_key(constants) else model(variables, X)

    def _compute_metrics(
        self, variables: PyTree, constants: Leaves, batch: PyTree, key: Array | None
    ) -> tuple[Array, Array | float]:
        """Return the batch's cost, without the penalty, and its accuracy or NaN."""
        _, cost, _, accuracy = self.functions.combine(constants)
        inputs, targets, weights = batch
        outputs = self.apply_model(variables, constants, inputs, key)

        def average(values: Array) -> Array:
            if weights is None:
                return jnp.mean(values)
            if jnp.shape(values)[:1] != weights.shape:
                raise ValueError("With weights, cost and accuracy must return one value per row.")
            return jnp.mean(weights * values.reshape(len(weights), -1).mean(axis=1))

        mean_cost = average(cost(outputs, targets))
        if self.classes:
            accuracy = partial(self._is_correct, cost)
        if not accuracy:
            return mean_cost, jnp.nan
        return mean_cost, average(accuracy(jax.lax.stop_gradient(outputs), targets))

    def compute_objective(
        self, trainable: Leaves, arrays: Leaves, constants: Leaves, batch: PyTree, key: Array | None
    ) -> tuple[Array, PyTree]:
        variables = self.variables.combine(_replace_trainable(arrays, trainable))
        value, accuracy = self._compute_metrics(variables, constants, batch, key)
        if penalty := self.functions.combine(constants)[2]:
            value += jnp.sum(penalty(variables))
        # Calling a Flax NNX module mutates its batch statistics and PRNG counters.
        return value, (accuracy, StaticTree.partition(variables)[1])

    def _to_params(self, trainable: Leaves, arrays: Leaves) -> PyTree:
        """Arrange `trainable` in the user's pytree structure, which Optax masks refer to."""
        leaves = jax.tree.leaves(self.variables.combine(arrays))
        values = iter(trainable)
        params = [next(values) if is_trainable(leaf) else None for leaf in leaves]
        return self.variables.treedef.unflatten(params)

    def init_optimizer(self, arrays: Leaves) -> optax.OptState:
        return self.optimizer.init(self._to_params(get_trainable(arrays), arrays))

    def _run_step(
        self, state: TrainState, constants: Leaves, batch: PyTree, key: Array | None, rate: Array
    ) -> tuple[TrainState, PyTree]:
        """Return the next state, and the batch's objective and accuracy before the update."""
        arrays, old_state = state
        trainable = get_trainable(arrays)
        objective = partial(
            self.compute_objective, arrays=arrays, constants=constants, batch=batch, key=key
        )
        (value, (accuracy, mutated)), grads = jax.value_and_grad(objective, has_aux=True)(trainable)
        gradient = self._to_params(list(map(_fix_layout, grads)), arrays)
        updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
            gradient,
            jax.tree.unflatten(jax.tree.structure(self.init_optimizer(arrays)), old_state),
            self._to_params(trainable, arrays),
            value=value,  # Optimizers with a line search, such as L-BFGS, need these three.
            grad=gradient,
            value_fn=lambda params: objective(jax.tree.leaves(params))[0],
        )
        pairs = zip(get_trainable(mutated), jax.tree.leaves(updates), strict=True)
        updated = [(array + rate * update).astype(array.dtype) for array, update in pairs]
        state = TrainState(_replace_trainable(mutated, updated), jax.tree.leaves(optimizer_state))
        return state, (value, accuracy)

    def run_steps(
        self, state: TrainState, constants: Leaves, data: PyTree, schedule: PyTree
    ) -> tuple[TrainState, Array]:
        """Return the state after the steps of `schedule`, and each step's (cost, accuracy)."""
        rows, rates, (seed, first_step, step_count) = schedule
        full_batch = gather_batch(data, rows[0], True) if self.is_full_batch else None
        needs_key = self.needs_key(constants)

        def run_body(i: int, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            state, log = carry
            batch = full_batch or gather_batch(data, rows[i], False)
            key = jax.random.fold_in(jax.random.key(seed), first_step + i) if needs_key else None
            state, metrics = self._run_step(state, constants, batch, key, rates[i])
            return state, log.at[i].set(jnp.array(metrics, log.dtype))

        carry = state, jnp.zeros((len(rates), 2), rates.dtype)
        if self.uses_device_loop:
            return jax.lax.fori_loop(0, step_count, run_body, carry)
        return run_body(0, carry)

    def evaluate(self, arrays: Leaves, constants: Leaves, data: PyTree, rows: Array) -> PyTree:
        batch = gather_batch(data, rows, False)
        return self._compute_metrics(self.variables.combine(arrays), constants, batch, None)


@lru_cache(maxsize=64)  # Bounded, because each entry keeps the user's functions alive.
def jit_method(program: Program, method: Function) -> Function:
    return jax.jit(partial(method, program))
