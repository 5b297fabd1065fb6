"""The estimators' model: a multilayer perceptron with ReLU activations.

Leading arguments are bound with `jax.tree_util.Partial`, so new values cause no recompilation.
"""

from __future__ import annotations

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from widemargin.core.arrays import Matrix
from widemargin.descent.program import Function
from widemargin.descent.scaling import Layers, Scaling

_MAX_WEIGHT_COUNT = 2**28  # With gradients and copies, these take over 10 GB.


def init_layers(widths: list[int], rng: np.random.RandomState) -> Layers:
    """Return zeros for a linear model, and Glorot uniform weights if there are hidden layers."""
    if (count := sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))) > _MAX_WEIGHT_COUNT:
        raise ValueError(
            f"Layers of widths {widths} have {count:,} weights; the limit is {_MAX_WEIGHT_COUNT:,}."
        )
    layers = []
    for shape in pairwise(widths):
        bound = np.sqrt(6 / sum(shape))
        weights = rng.uniform(-bound, bound, shape) if len(widths) > 2 else np.zeros(shape)
        layers.append((weights, np.zeros(shape[1])))
    return layers


def forward(scaling: Scaling | None, layers: Layers, X: Matrix) -> Array:
    (weights, intercepts), *rest = scaling.unscale_layers(layers) if scaling else layers
    values = X @ weights + intercepts
    for weights, intercepts in rest:
        values = jax.nn.relu(values) @ weights + intercepts
    return values[:, 0] if values.shape[1] == 1 else values


def compute_l2_penalty(scaling: Scaling | None, alpha: float, layers: Layers) -> Array | float:
    layers = scaling.unscale_layers(layers) if scaling else layers
    return alpha / 2 * sum(jnp.square(weights).sum() for weights, _ in layers)


def compute_scaled_loss(loss: Function, scale: float, outputs: Array, targets: Array) -> Array:
    return loss(outputs, targets) / scale


def is_correct(scores: Array, labels: Array) -> Array:
    return (scores > 0 if scores.ndim == 1 else scores.argmax(axis=1)) == labels
