"""Checks of the user's functions by abstract evaluation on one batch, before compilation."""

from __future__ import annotations

import zlib
from dataclasses import replace

import jax
import numpy as np

from widemargin.core.arrays import Array
from widemargin.descent.costs import cross_entropy, hinge
from widemargin.descent.data import BatchLoader, PyTree, gather_batch
from widemargin.descent.program import Function, Leaves, Program, get_trainable


def _infer_classes(outputs: PyTree, targets: PyTree) -> tuple[int, ...]:
    """Return the classes that `outputs` predict, or () if `targets` are not class labels."""
    if not isinstance(targets, np.ndarray) or not 1 <= getattr(outputs, "ndim", 0) <= 2:
        return ()
    width = outputs.size // len(outputs)
    if targets.size == len(targets):
        candidates = [tuple(range(width))] if width > 1 else [(0, 1), (-1, 1)]
        return next((classes for classes in candidates if np.isin(targets, classes).all()), ())
    is_binary = targets.shape[1:] == (width,) and np.isin(targets, (0, 1)).all()
    return tuple(range(width)) if is_binary and (targets.sum(axis=1) == 1).all() else ()


def _check_soft_labels(outputs: jax.Array, targets: Array) -> None:
    """Require one probability per output, for `targets` that are not class labels."""
    width = outputs.size // len(outputs)
    if targets.size != width * len(targets) or not 0 <= targets.min() <= targets.max() <= 1:
        raise ValueError(
            f"The model returns {width} score(s) per row, so the labels must be integers from 0 "
            f"to {max(width - 1, 1)}; got {targets.min()} to {targets.max()}."
        )


def _check_no_broadcast(cost: Function, outputs: PyTree, targets: PyTree) -> None:
    """Reject a `cost` that broadcasts (n, 1) with (n,): the mean of (n, n) would look valid."""
    shapes = getattr(outputs, "shape", ()), getattr(targets, "shape", ())
    size = shapes[0][0] if shapes[0] else 1
    if size > 1 and set(shapes) == {(size,), (size, 1)}:
        equations = jax.make_jaxpr(lambda *args: cost(*args))(outputs, targets).eqns
        results = (result.aval for equation in equations for result in equation.outvars)
        if any(getattr(result, "shape", None) == (size, size) for result in results):
            raise ValueError(
                f"The model's outputs have shape {shapes[0]} and the targets {shapes[1]}, so the "
                "cost broadcasts every output with every target. Give them the same shape."
            )


def trace_program(
    program: Program, arrays: Leaves, constants: Leaves, loader: BatchLoader
) -> Program:
    """Validate `program`, and return it with `classes`, `fingerprint` and `uses_device_loop` set.

    A function may read a global that has changed since compilation, as is common in a notebook.
    The fingerprint of its jaxpr then differs, which forces recompilation.
    """
    classes: tuple[int, ...] = ()

    def trace(arrays: Leaves, constants: Leaves, data: PyTree, rows: jax.Array) -> PyTree:
        nonlocal classes
        batch = gather_batch(data, rows[0], loader.is_full_batch)
        key = jax.random.key(0)
        cost = program.functions.combine(constants)[1]
        outputs = program.apply_model(program.variables.combine(arrays), constants, batch[0], key)
        _check_no_broadcast(cost, outputs, batch[1])
        classes = _infer_classes(outputs, loader.data.targets)
        if not classes and cost in (cross_entropy, hinge):
            _check_soft_labels(outputs, loader.data.targets)
        return program.compute_objective(get_trainable(arrays), arrays, constants, batch, key)

    rows = loader.get_rows(loader.origin, 1)
    try:
        jaxpr = jax.make_jaxpr(trace)(arrays, constants, loader.get_device_data(rows), rows)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "JAX traces the model and cost, so their arrays have no concrete values. Use "
            "jax.numpy instead of NumPy and math, and jax.numpy.where instead of `if`."
        ) from error
    text = str(jaxpr)
    fingerprint = zlib.crc32(text.encode())
    for value in jaxpr.consts:
        if not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            fingerprint = zlib.crc32(np.asarray(value).tobytes(), fingerprint)
    # Inside a loop, XLA's CPU code for the gradient of a convolution is many times slower.
    uses_loop = "conv_general_dilated" not in text or jax.default_backend() != "cpu"
    return replace(program, classes=classes, fingerprint=fingerprint, uses_device_loop=uses_loop)
