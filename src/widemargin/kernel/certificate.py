"""Convert a dual solution to binary models, with intercepts, duality gaps and KKT violations."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from widemargin.backends.protocols import Problems
from widemargin.core.arrays import (
    Array,
    Ragged,
    concatenate_ranges,
    get_segment_sizes,
    reduce_segments,
)
from widemargin.core.certificate import Certificate, get_worst_reason
from widemargin.kernel.duals import Dual
from widemargin.kernel.solver import Solution
from widemargin.kernel.working_set_selection import broadcast_to_variables

_BISECTION_STEPS = 16
_PER_MODEL_FIELDS = ("intercepts", "objectives", "duality_gaps", "violations", "steps", "reasons")


@dataclass(frozen=True)
class BinaryModels:
    """Fitted binary models: their support rows and coefficients, and one statistic of each type."""

    support: Ragged
    coefficients: Array
    intercepts: Array
    objectives: Array
    duality_gaps: Array
    violations: Array
    steps: Array
    reasons: Array
    method: str

    def take(self, models: slice | Array) -> BinaryModels:
        sizes = get_segment_sizes(self.support.offsets)[models]
        indices = concatenate_ranges(self.support.offsets[:-1][models], sizes)
        support = Ragged.from_sizes(self.support.values[indices], sizes)
        fields = {name: getattr(self, name)[models] for name in _PER_MODEL_FIELDS}
        return replace(self, support=support, coefficients=self.coefficients[indices], **fields)

    def build_certificate(self, *, is_convex: bool) -> Certificate:
        reason = get_worst_reason(self.reasons.tolist())
        return Certificate(
            converged=reason == "converged",
            objective=float(self.objectives.sum()),
            duality_gap=float(self.duality_gaps.sum()) if is_convex else None,
            kkt_violation=float(self.violations.max()),
            reason=reason,
            method=self.method,
        )


def _minimize_linearization(problems: Problems, derivatives: Array, epsilon: Array) -> Array:
    """Return the beta within the box that minimizes derivatives' beta + epsilon |beta|_1."""
    nonnegative = np.where(derivatives < -epsilon, problems.upper, 0)
    return np.where(derivatives > epsilon, problems.lower, nonnegative)


def _optimize_rho(
    problems: Problems, solution: Solution, epsilon: Array, is_interrupted: Array
) -> Solution:
    """Find the rho with minimum primal loss by bisection, for each problem that `is_interrupted`.

    Far from the optimum, the free variables give a poor estimate of the intercept.
    """
    state = solution.state
    beta, gradient, _ = solution.point
    needs_search = is_interrupted[:, None] & (state.min_right < state.max_left)
    low = np.where(needs_search, state.min_right, state.rho)
    high = np.where(needs_search, state.max_left, state.rho)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        derivatives = gradient - broadcast_to_variables(problems, middle)
        steps = _minimize_linearization(problems, derivatives, epsilon) - beta
        steps[np.isnan(derivatives)] = 0
        for group in range(problems.n_groups):
            group_steps = np.where(problems.groups == group, steps, 0)
            is_too_high = reduce_segments(np.add, group_steps, problems.offsets) > 0
            high[is_too_high, group] = middle[is_too_high, group]
            low[~is_too_high, group] = middle[~is_too_high, group]
    return replace(solution, state=state._replace(rho=(low + high) / 2))


def _bound_duality_gaps(
    problems: Problems, solution: Solution, rho: Array, epsilon: Array
) -> Array:
    """Return the maximum decrease of the linearized Lagrangian over the box, at multipliers `rho`.

    Each variable's term is convex in its gradient, so its maximum over the error interval is at an
    endpoint.
    """
    beta, gradient, errors = solution.point
    midpoints = gradient - broadcast_to_variables(problems, rho)
    derivatives = np.array([midpoints - errors, midpoints + errors])
    minimizers = _minimize_linearization(problems, derivatives, epsilon)
    with np.errstate(invalid="ignore"):  # An infinite error bound times a zero step.
        decreases = np.where(beta == minimizers, 0, derivatives * (beta - minimizers))
    decreases += epsilon * (np.abs(beta) - np.abs(minimizers))
    return np.maximum(reduce_segments(np.add, decreases.max(axis=0), problems.offsets), 0)


def _extract_support(problems: Problems, coefficients: Array) -> tuple[Ragged, Array]:
    """Return the support rows and their coefficients, summing adjacent variables of one row."""
    nonzero = np.flatnonzero(coefficients)
    support, coefficients = problems.variables.take(nonzero), coefficients[nonzero]
    is_duplicate = support.values[1:] == support.values[:-1]
    if not is_duplicate.any():
        return support, coefficients
    boundaries = support.offsets[(support.offsets > 0) & (support.offsets < len(nonzero))]
    is_duplicate[boundaries - 1] = False
    duplicates = np.flatnonzero(is_duplicate)
    coefficients[duplicates] += coefficients[duplicates + 1]
    coefficients[duplicates + 1] = 0
    nonzero = np.flatnonzero(coefficients)
    return support.take(nonzero), coefficients[nonzero]


def build_binary_models(dual: Dual, solution: Solution) -> BinaryModels:
    """Build the binary models, with every statistic in the scale of their decision functions."""
    problems = dual.problems
    sizes = get_segment_sizes(problems.offsets)
    epsilon = problems.epsilon.repeat(sizes)
    is_interrupted = (solution.reasons == "max_time") | (solution.reasons == "max_iter")
    if is_interrupted.any():
        solution = _optimize_rho(problems, solution, epsilon, is_interrupted)
    rho = dual.compute_rho(solution)
    scale = dual.compute_scale(solution)
    state = solution.state
    violations = np.maximum(state.max_left, rho) - np.minimum(state.min_right, rho)
    return BinaryModels(
        *_extract_support(problems, solution.point.beta / scale.repeat(sizes)),
        intercepts=-rho.sum(axis=1) / (problems.n_groups * scale),
        objectives=solution.objectives / scale**2,
        duality_gaps=_bound_duality_gaps(problems, solution, rho, epsilon) / scale**2,
        violations=violations.max(axis=1) / scale,
        steps=solution.steps,
        reasons=solution.reasons,
        method=solution.method,
    )


def concatenate_models(batches: list[BinaryModels]) -> BinaryModels:
    if len(batches) == 1:
        return batches[0]
    fields = {
        name: np.concatenate([getattr(batch, name) for batch in batches])
        for name in ("coefficients", *_PER_MODEL_FIELDS)
    }
    method = next((batch.method for batch in batches if batch.method != "smo"), "smo")
    return BinaryModels(
        Ragged.concatenate([batch.support for batch in batches]), method=method, **fields
    )
