"""Built-in cost functions. Each maps a batch's outputs and targets to one cost per row.

The classification costs take logits. One score per row requires labels 0 and 1 (or -1 and 1);
k scores per row require labels 0 to k - 1, or one-hot rows. Any other label has a cost of NaN.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax import Array


def _to_matrix(values: Array) -> Array:
    return jnp.reshape(values, (len(values), -1))


def _encode_one_hot(scores: Array, labels: Array) -> tuple[Array, Array]:
    """Return `scores` and `labels` as matrices of the same shape, with labels in [0, 1]."""
    scores, labels = _to_matrix(scores), _to_matrix(labels)
    if labels.shape == scores.shape:
        one_hot = labels.astype(scores.dtype)
        is_valid = jnp.abs(one_hot) <= 1
    elif labels.shape[1] == 1:
        one_hot = (labels == jnp.arange(scores.shape[1])).astype(scores.dtype)
        is_valid = (labels >= 0) & (labels < scores.shape[1])
    else:
        raise ValueError(f"Scores of shape {scores.shape} do not match labels of {labels.shape}.")
    return scores, jnp.where(is_valid, jnp.maximum(one_hot, 0), jnp.nan)


def cross_entropy(scores: Array, labels: Array) -> Array:
    """Return the log loss: sigmoid for one score per row, softmax for several."""
    scores, one_hot = _encode_one_hot(scores, labels)
    if scores.shape[1] == 1:
        return (jax.nn.softplus(scores) - one_hot * scores)[:, 0]
    return optax.softmax_cross_entropy(scores, one_hot)


def hinge(scores: Array, labels: Array) -> Array:
    """Return max(0, 1 - margin), summed one-vs-rest if there are several scores per row."""
    scores, one_hot = _encode_one_hot(scores, labels)
    return jax.nn.relu(1 - (2 * one_hot - 1) * scores).sum(axis=1)


def squared_margins(scores: Array, labels: Array) -> Array:
    """Return the squared error against +1 for the row's class and -1 for the other classes."""
    scores, one_hot = _encode_one_hot(scores, labels)
    return squared(scores, 2 * one_hot - 1)


def _compute_residuals(outputs: Array, targets: Array) -> Array:
    outputs, targets = _to_matrix(outputs), _to_matrix(targets)
    if outputs.shape != targets.shape:
        raise ValueError(f"Outputs have shape {outputs.shape}, but targets have {targets.shape}.")
    return outputs - targets


def squared(outputs: Array, targets: Array) -> Array:
    """Return (output - target)^2, summed over each row's outputs."""
    return jnp.square(_compute_residuals(outputs, targets)).sum(axis=1)


def epsilon_insensitive(outputs: Array, targets: Array, epsilon: float | Array = 0.1) -> Array:
    """Return max(0, |output - target| - epsilon), summed over each row's outputs."""
    return jax.nn.relu(jnp.abs(_compute_residuals(outputs, targets)) - epsilon).sum(axis=1)
