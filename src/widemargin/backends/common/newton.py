"""Newton steps on the free variables of a working set, for when SMO converges slowly.

With the other variables fixed, the problem is a quadratic with one equality constraint per group.
This is an active-set method: step toward the minimum, and when a variable reaches a bound, remove
it from the Cholesky factor and step again. A ridge at the level of rounding error regularizes a
singular block, so that along flat directions the step runs to the nearest bound, as in the simplex
method. Each step is an exact line search, so the objective never increases.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import blas, lapack

from widemargin.backends.protocols import Problems
from widemargin.core.arrays import Array
from widemargin.runtime.jit import jit

_RIDGES = (4.0, 64.0)  # In units of the block's rounding error. The second is a retry.
_CALL_OVERHEAD_NS = 4e4


def estimate_startup_cost(free_count: int) -> float:
    """Estimate the nanoseconds that it takes to extract and factorize the free block."""
    return 5 * _CALL_OVERHEAD_NS + 10.0 * free_count**2 + free_count**3 / 60


@jit
def _remove_variable(factor: Array, index: int) -> None:
    """Decouple the variable at `index` from an upper Cholesky factor by Givens rotations."""
    removed = factor[index]
    for r in range(index + 1, len(factor)):
        length = math.sqrt(factor[r, r] ** 2 + removed[r] ** 2)
        cosine, sine = factor[r, r] / length, removed[r] / length
        x, y = factor[r, r:], removed[r:]
        for k in range(len(x)):
            x[k], y[k] = cosine * x[k] + sine * y[k], cosine * y[k] - sine * x[k]
    for r in range(len(factor)):
        factor[r, index] = removed[r] = 0.0
    removed[index] = 1.0


def _factorize(block: Array, constraints: Array, roundoff: float) -> Array | None:
    """Return the upper Cholesky factor of `block`, or None if it is indefinite."""
    scale = np.abs(block.diagonal()).mean()
    # Curvature along the constraint normals changes no feasible step, and improves conditioning.
    augmented = block + (constraints.T * (scale / len(block))) @ constraints
    for ridge in _RIDGES:
        matrix = augmented.copy()
        matrix.flat[:: len(block) + 1] += ridge * roundoff * scale * math.sqrt(len(block))
        lower, info = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        if info == 0:
            return lower.T
    return None


def _compute_direction(factor: Array, constraints: Array, gradient: Array) -> Array:
    """Return the Newton direction subject to `constraints @ direction == 0`."""

    def solve(vector: Array) -> Array:
        return blas.dtrsv(factor.T, blas.dtrsv(factor.T, vector, lower=True), lower=True, trans=1)

    constraints = constraints[constraints.any(axis=1)]
    group_means = constraints @ gradient / constraints.sum(axis=1)
    direction = solve(group_means @ constraints - gradient * constraints.sum(axis=0))
    solutions = [solve(normal) for normal in constraints]
    for g, normal in enumerate(constraints):
        for vector in (direction, *solutions[g + 1 :]):
            vector -= solutions[g] * (normal @ vector / (normal @ solutions[g]))
    for normal in constraints:  # Project again, so that rounding does not change the group sums.
        direction -= normal * (normal @ direction / normal.sum())
    return direction


def find_free_variables(problem: Problems, beta: Array) -> Array:
    """Return the indices strictly inside their bounds and off the epsilon term's kink at zero."""
    is_free = (beta > problem.lower) & (beta < problem.upper)
    return np.flatnonzero(is_free & (beta != 0) if problem.epsilon[0] else is_free)


def refine_free_variables(
    problem: Problems, gram: Array, beta: Array, gradient: Array, budget_ns: float
) -> float:
    """Update one problem's `beta` and `gradient` in place. Return the estimated nanoseconds."""
    free = find_free_variables(problem, beta)
    block = gram[np.ix_(free, free)].astype(np.float64, copy=False)
    constraints = (problem.groups[free] == np.arange(problem.n_groups)[:, None]).astype(np.float64)
    spent_ns = estimate_startup_cost(len(free))
    factor = _factorize(block, constraints, np.finfo(gram.dtype).eps / 2)
    if factor is None:
        return spent_ns

    iterate, lower, upper = beta[free], problem.lower[free], problem.upper[free]
    free_gradient = gradient[free] + problem.epsilon[0] * np.sign(iterate)
    if problem.epsilon[0]:
        lower, upper = np.where(iterate > 0, 0, lower), np.where(iterate < 0, 0, upper)
    while constraints.sum() > problem.n_groups and spent_ns < budget_ns:
        spent_ns += _CALL_OVERHEAD_NS + 0.8 * len(free) ** 2
        direction = _compute_direction(factor, constraints, free_gradient)
        hessian_product = block @ direction
        descent, curvature = -free_gradient @ direction, direction @ hessian_product
        if not descent > 0:
            break
        limits = np.where(direction > 0, upper, lower)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            max_steps = np.where(direction != 0, (limits - iterate) / direction, np.inf)
            optimal_step = descent / curvature if curvature > 0 else np.inf
        blocking = int(max_steps.argmin())
        step = min(optimal_step, max_steps[blocking])
        if not np.isfinite(step):
            break
        iterate = np.clip(iterate + step * direction, lower, upper)
        free_gradient += step * hessian_product
        if optimal_step < max_steps[blocking]:
            break
        iterate[blocking] = limits[blocking]
        constraints[:, blocking] = 0.0
        _remove_variable(factor, blocking)

    gradient += (iterate - beta[free]) @ gram[free]
    beta[free] = iterate
    return spent_ns
