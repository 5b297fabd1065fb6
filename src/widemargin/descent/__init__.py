"""Gradient descent on a user-defined model and cost, with JAX autodiff and Optax optimizers."""

# ruff: noqa: E402
from widemargin.core.extras import require_extra

require_extra("descent", "Gradient descent", "jax", "optax")

from widemargin.descent.costs import cross_entropy, epsilon_insensitive, hinge, squared
from widemargin.descent.stopping import DivergenceError
from widemargin.descent.training import Evaluation, Training, evaluate, graph, train

__all__ = [
    "DivergenceError",
    "Evaluation",
    "Training",
    "cross_entropy",
    "epsilon_insensitive",
    "evaluate",
    "graph",
    "hinge",
    "squared",
    "train",
]
