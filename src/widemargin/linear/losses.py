"""Losses, each a sum over rows of a convex function of that row's scores.

Scores and residuals (the loss's derivatives in the scores) have shape (rows, outputs). A nonsmooth
loss is minimized through its smoothed forms, by the augmented Lagrangian method.

Arrays may be NumPy's or tensors on a GPU, except for Crammer-Singer. The formulas for one row are
`helper` functions: compiled loops call them on scalars, and tensors go through their `py_func`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numba.extending import overload

from widemargin.core.arrays import Array, DeviceArray, compute_dot, get_namespace, round_up
from widemargin.runtime import simd
from widemargin.runtime.jit import INLINE_OPTIONS, jit, jit_inline

_EPSILON = float(np.finfo(np.float64).eps)
# By bytes per value. Smaller exponents would make subnormal numbers, which slow products.
_MIN_EXPONENTS = {4: -50.0, 8: -500.0}


def _clip(values: DeviceArray, lower: Any, upper: Any) -> DeviceArray:
    return values.clip(lower, upper)


@overload(_clip, jit_options=INLINE_OPTIONS, strict=False)
def _clip_scalar(values: Any, lower: Any, upper: Any) -> Callable[..., Any]:
    return lambda values, lower, upper: min(max(values, lower), upper)


class Derivatives(NamedTuple):
    """First derivatives, and second derivatives as in `Curvature`, for all rows."""

    residuals: Array
    weights: Array
    probabilities: Array | None = None


class Loss(ABC):
    """Subclasses are frozen dataclasses."""

    is_smooth = True

    @property
    def output_count(self) -> int:
        return 1

    @abstractmethod
    def compute_value(self, scores: Array) -> float: ...

    @abstractmethod
    def compute_conjugate(self, residuals: Array) -> float:
        """Return the maximum over scores of residuals . scores - loss(scores)."""

    @abstractmethod
    def compute_derivatives(self, scores: Array) -> Derivatives: ...

    def compute_gap(self, value: float, scores: Array, residuals: Array) -> float:
        """Return the Fenchel-Young gap plus a rounding allowance, given the loss `value`."""
        products = residuals * scores
        gap = value + self.compute_conjugate(residuals) - float(products.sum())
        return max(gap, 0.0) + _EPSILON * (4 * value + float(abs(products).sum()))

    def __sizeof__(self) -> int:
        """Return the size by which Dask decides what to spill to disk."""
        return sum(getattr(field, "nbytes", 0) for field in vars(self).values())

    def map_arrays(self, function: Callable[[DeviceArray], DeviceArray]) -> Self:
        """Return a copy with `function` applied to each per-row array."""
        arrays = {name: function(v) for name, v in vars(self).items() if getattr(v, "ndim", 0)}
        return replace(self, **arrays)  # type: ignore[type-var]

    def scale(self, factor: float) -> Self:
        """Return this loss multiplied by `factor`."""
        return replace(self, costs=factor * vars(self)["costs"])  # type: ignore[type-var]

    def smooth(self, multipliers: Array, rho: float) -> Self:
        """Return a smoothed loss. A smaller `rho` keeps its residuals closer to `multipliers`."""
        return self

    def compute_proximal_term(self, change: Array) -> float:
        """Return a smoothed loss's penalty on `change`, its residuals minus its multipliers."""
        raise NotImplementedError

    def assign_groups(self, residuals: Array) -> Array:
        """Return each row's group, such that scaling groups can make the residuals sum to zero."""
        return get_namespace(residuals).where(residuals[:, 0] > 0, 1, 0)

    def count_unseparated(self, scores: Array) -> int:
        """Count the rows whose loss would not vanish if `scores` were scaled up indefinitely."""
        return len(scores)


LossFactory = Callable[..., Loss]  # Takes per-row arrays, for all rows or for one shard.


@jit_inline
def _exp_in_place(values: Array) -> None:
    """Exponentiate a padded array of nonpositive values in place."""
    zero = simd.broadcast_medium(values, 0.0)
    for k in range(0, len(values), simd.count_lanes(zero)):
        simd.store(values, k, simd.exp2(simd.load(values, k, zero) * math.log2(math.e)))


@jit_inline
def _compute_logistic_derivatives(score: Any, exponential: Any, sign: Any, cost: Any) -> Any:
    """Return the first and second derivatives, given the `exponential` of -|score|."""
    larger = 1 / (1 + exponential)
    smaller = exponential * larger
    error_probability = smaller + (larger - smaller) * (sign * score < 0)
    return -sign * cost * error_probability, cost * smaller * larger


@jit
def _differentiate_logistic(
    scores: Array, signs: Array, costs: Array, residuals: Array, weights: Array
) -> None:
    for r in range(len(signs)):
        weights[r] = -abs(scores[r])
    _exp_in_place(weights)
    for r in range(len(signs)):
        residuals[r], weights[r] = _compute_logistic_derivatives(
            scores[r], weights[r], signs[r], costs[r]
        )


@dataclass(frozen=True)
class Logistic(Loss):
    signs: Array
    costs: Array

    def compute_value(self, scores: Array) -> float:
        xp = get_namespace(scores)
        margins = self.signs * scores[:, 0]
        return compute_dot(self.costs, xp.log1p(xp.exp(-abs(margins))) - margins.clip(max=0))

    def compute_conjugate(self, residuals: Array) -> float:
        xp = get_namespace(residuals)
        p_error = (abs(residuals[:, 0]) / self.costs.clip(min=1e-300)).clip(max=1 - 1e-16)
        entropies = p_error * xp.log(p_error + 1e-300) + (1 - p_error) * xp.log1p(-p_error)
        return compute_dot(self.costs, entropies)

    def compute_derivatives(self, scores: Array) -> Derivatives:
        if (xp := get_namespace(scores)) is not np:
            terms = scores[:, 0], xp.exp(-abs(scores[:, 0])), self.signs, self.costs
            first, second = _compute_logistic_derivatives.py_func(*terms)
            return Derivatives(first[:, None], second)
        residuals = np.empty_like(scores)
        weights = np.zeros(round_up(len(scores), simd.PADDING))
        _differentiate_logistic(scores.ravel(), self.signs, self.costs, residuals.ravel(), weights)
        return Derivatives(residuals, weights[: len(scores)])

    def count_unseparated(self, scores: Array) -> int:
        return int(((self.signs * scores[:, 0] <= 0) & (self.costs > 0)).sum())


@jit
def _differentiate_softmax(
    scores: Array, labels: Array, costs: Array, residuals: Array, p: Array
) -> None:
    """`scores`, `residuals` and the probabilities `p` are flat, and `p` is padded."""
    class_count = len(scores) // len(labels)
    for start in range(0, len(scores), class_count):
        row = range(np.uint64(start), np.uint64(start + class_count))
        maximum = -np.inf
        for k in row:
            simd.disable_unrolling()
            maximum = scores[k] if scores[k] > maximum else maximum
        for k in row:
            simd.disable_unrolling()
            p[k] = scores[k] - maximum
    _exp_in_place(p)
    for r in range(len(labels)):
        row = range(np.uint64(r * class_count), np.uint64((r + 1) * class_count))
        true_index = np.uint64(r * class_count + labels[r])
        cost = costs[r]
        true_term = p[true_index]
        p[true_index] = even = odd = 0.0
        for k in row:  # The two accumulators alternate.
            simd.disable_unrolling()
            even, odd = odd, even + p[k]
        p[true_index] = true_term
        inverse = 1 / (true_term + even + odd)
        for k in row:
            simd.disable_unrolling()
            probability = p[k] * inverse
            p[k] = probability
            residuals[k] = cost * probability
        residuals[true_index] = -cost * (even + odd) * inverse  # p - 1 would cancel.


@dataclass(frozen=True)
class _Multiclass(Loss):
    class_count: int
    labels: Array
    costs: Array

    @property
    def output_count(self) -> int:
        return self.class_count

    @property
    def _true_index(self) -> tuple[Array, Array]:
        labels = self.labels
        return get_namespace(labels).arange(len(labels), device=labels.device), labels

    def assign_groups(self, residuals: Array) -> Array:
        return self.labels


class Softmax(_Multiclass):
    def evaluate_in_place(self, scores: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Return the loss as a scalar on the device, and the residuals, overwriting `scores`."""
        xp = get_namespace(scores)
        true_index = self._true_index
        scores -= xp.amax(scores, axis=1, keepdims=True)
        true_scores = scores[true_index]
        xp.exp(xp.clip(scores, _MIN_EXPONENTS[scores.itemsize], None, out=scores), out=scores)
        true_terms = scores[true_index]
        scores[true_index] = 0
        other_terms = scores.sum(axis=1)
        # Neither sum cancels for a row whose class is nearly certain.
        losses = xp.log1p(other_terms + (true_terms - 1)) - true_scores
        scores[true_index] = -other_terms
        scores *= (self.costs / (other_terms + true_terms))[:, None]
        return (self.costs * losses).sum(dtype=xp.float64), scores

    def compute_value(self, scores: Array) -> float:
        return float(self.evaluate_in_place(scores.copy())[0])

    def compute_conjugate(self, residuals: Array) -> float:
        xp = get_namespace(residuals)
        true_index = self._true_index
        probabilities = residuals / self.costs.clip(min=1e-300)[:, None]
        p_error = (-probabilities[true_index]).clip(max=1 - 1e-16)
        probabilities[true_index] = 0
        probabilities += 1e-300
        others = xp.einsum("ij,ij->i", probabilities, xp.log(probabilities))
        return compute_dot(self.costs, others + (1 - p_error) * xp.log1p(-p_error))

    def compute_derivatives(self, scores: Array) -> Derivatives:
        """Use a compiled loop, since NumPy is slow on short rows."""
        residuals = np.empty(scores.shape)
        p = np.zeros(round_up(scores.size, simd.PADDING))
        _differentiate_softmax(scores.ravel(), self.labels, self.costs, residuals.ravel(), p)
        return Derivatives(residuals, self.costs, p[: scores.size].reshape(scores.shape))

    def count_unseparated(self, scores: Array) -> int:
        top_counts = (scores >= scores[self._true_index][:, None]).sum(axis=1)
        return int(np.count_nonzero((top_counts > 1) & (self.costs > 0)))


@jit_inline
def project_onto_simplex(values: Array, start: int, stop: int) -> int:
    """Project `values[start:stop]` onto the unit simplex, and return the support size."""
    indices = range(np.uint64(start), np.uint64(stop))
    maximum = -np.inf
    for k in indices:
        maximum = values[k] if values[k] > maximum else maximum
    threshold = -1.0  # Relative to the maximum, so that large values keep their precision.
    previous_count = stop - start + 1
    while True:
        total = 0.0
        count = 0
        for k in indices:
            if values[k] - maximum > threshold:
                total += values[k] - maximum
                count += 1
        if count >= previous_count or not count:
            break
        threshold = (total - 1) / count
        previous_count = count
    for k in indices:
        values[k] = max(values[k] - maximum - threshold, 0.0)
    return count


@jit
def _differentiate_crammer_singer(
    scores: Array, labels: Array, costs: Array, center: Array, rho: float, out: tuple[Array, ...]
) -> None:
    """`out` holds the fields of `Derivatives`. All arrays are flat."""
    residuals, weights, p = out
    class_count = len(scores) // len(labels)
    for r in range(len(labels)):
        row = range(np.uint64(r * class_count), np.uint64((r + 1) * class_count))
        true_index = np.uint64(r * class_count + labels[r])
        for k in row:
            p[k] = rho * (scores[k] - scores[true_index] + 1) + center[k]
        p[true_index] = center[true_index]
        support_size = project_onto_simplex(p, r * class_count, (r + 1) * class_count)
        total = 0.0
        for k in row:
            residuals[k] = 0.0 if k == true_index else costs[r] * p[k]
            total += residuals[k]
            p[k] = 1 / support_size if p[k] else 0.0
        residuals[true_index] = -total
        weights[r] = rho * costs[r] * support_size


@dataclass(frozen=True)
class CrammerSinger(_Multiclass):
    """max(0, 1 + the highest score of another class - the true class's score)."""

    center: Array | None = None  # The multipliers of a smoothed loss, on the unit simplex.
    rho: float = np.inf
    is_smooth = False

    def compute_margin_violations(self, scores: Array) -> Array:
        violations = scores - scores[self._true_index][:, None] + 1
        violations[self._true_index] = 0
        return violations

    def to_simplex(self, residuals: Array) -> Array:
        """Convert each row's residuals to dual variables on the unit simplex."""
        duals = residuals / np.maximum(self.costs, 1e-300)[:, None]
        duals[self._true_index] += 1
        return np.maximum(duals, 0, out=duals)

    def compute_value(self, scores: Array) -> float:
        return float(self.costs @ self.compute_margin_violations(scores).max(axis=1))

    def compute_conjugate(self, residuals: Array) -> float:
        return float(residuals[self._true_index].sum())

    def smooth(self, multipliers: Array, rho: float) -> Self:
        return replace(self, center=self.to_simplex(multipliers), rho=rho)

    def compute_proximal_term(self, change: Array) -> float:
        squares = np.einsum("ij,ij->i", change, change)
        return float((squares / np.maximum(self.costs, 1e-300)).sum() / self.rho / 2)

    def compute_derivatives(self, scores: Array) -> Derivatives:
        assert self.center is not None, "only the smoothed loss is differentiable"
        result = np.empty(scores.shape), np.empty(len(scores)), np.empty(scores.shape)
        out = tuple(array.ravel() for array in result)
        args = self.labels, self.costs, self.center.ravel(), self.rho
        _differentiate_crammer_singer(scores.ravel(), *args, out)
        return Derivatives(*result)


def compute_target_scale(targets: Array) -> float:
    """Return the mean absolute deviation from the median, or a positive fallback."""
    return float(np.abs(targets - np.median(targets)).mean() or np.abs(targets).max() or 1.0)


@jit_inline
def _compute_box_derivatives(
    error: Any, lower: Any, upper: Any, quadratic: Any, epsilon: float
) -> Any:
    """Return the first and second derivatives in the score, given `error` = target - score."""
    inverse = 1 / quadratic
    beta = (error - _clip(error, -epsilon, epsilon)) * inverse
    is_interior = (beta > lower) & (beta < upper) & (abs(error) >= epsilon)
    return -_clip(beta, lower, upper), inverse * is_interior


@jit_inline
def _compute_piecewise_linear_loss(error: Any, lower: Any, upper: Any, epsilon: float) -> Any:
    excess = error - _clip(error, -epsilon, epsilon)
    return excess * (upper * (excess > 0) + lower * (excess < 0))


@jit
def _differentiate_box(
    scores: Array,
    targets: Array,
    lower: Array,
    upper: Array,
    quadratic: Array,
    epsilon: float,
    residuals: Array,
    weights: Array,
) -> None:
    for r in range(len(scores)):
        residuals[r], weights[r] = _compute_box_derivatives(
            targets[r] - scores[r], lower[r], upper[r], quadratic[r], epsilon
        )


@jit
def _sum_piecewise_linear_loss(
    scores: Array, targets: Array, lower: Array, upper: Array, epsilon: float
) -> float:
    total = 0.0
    for r in range(len(scores)):
        total += _compute_piecewise_linear_loss(targets[r] - scores[r], lower[r], upper[r], epsilon)
    return total


@dataclass(frozen=True)
class BoxConstrainedLoss(Loss):
    """The maximum of beta (target - score) - epsilon |beta| - quadratic beta^2 / 2 over beta in
    [`lower`, `upper`].

    This covers the hinge and epsilon-insensitive losses, plain or squared. beta is the row's dual
    coefficient, and its negated residual. `target_scale` is the size of a typical error.
    """

    targets: Array
    lower: Array
    upper: Array
    quadratic: Array
    epsilon: float = 0.0
    target_scale: float = 1.0
    is_smooth: bool = False

    @classmethod
    def create_epsilon_insensitive(
        cls, targets: Array, costs: Array, *, squared: bool, epsilon: float, target_scale: float
    ) -> Self:
        bounds = np.where(costs > 0, np.inf, 0.0) if squared else costs
        quadratic = 0.5 / np.where(costs > 0, costs, 1.0) if squared else np.zeros(len(costs))
        return cls(targets, -bounds, bounds, quadratic, epsilon, target_scale, squared)

    @classmethod
    def create_hinge(cls, signs: Array, costs: Array, *, squared: bool) -> Self:
        loss = cls.create_epsilon_insensitive(
            signs, costs, squared=squared, epsilon=0.0, target_scale=1.0
        )
        lower = np.where(signs < 0, loss.lower, 0.0)
        return replace(loss, lower=lower, upper=np.where(signs > 0, loss.upper, 0.0))

    def compute_value(self, scores: Array) -> float:
        if self.is_smooth:
            return float(self.quadratic @ self.compute_derivatives(scores).residuals[:, 0] ** 2 / 2)
        box = self.lower, self.upper, self.epsilon
        if get_namespace(scores) is not np:
            errors = self.targets - scores[:, 0]
            return float(_compute_piecewise_linear_loss.py_func(errors, *box).sum())
        return _sum_piecewise_linear_loss(scores.ravel(), self.targets, *box)

    def compute_conjugate(self, residuals: Array) -> float:
        duals = residuals[:, 0]
        quadratic = self.quadratic @ duals**2 / 2 if self.is_smooth else 0.0
        return float(duals @ self.targets + self.epsilon * abs(duals).sum() + quadratic)

    def scale(self, factor: float) -> Self:
        quadratic = self.quadratic / factor
        return replace(
            self, lower=factor * self.lower, upper=factor * self.upper, quadratic=quadratic
        )

    def smooth(self, multipliers: Array, rho: float) -> Self:
        if self.is_smooth:
            return self
        xp = get_namespace(self.upper)
        bounds = xp.maximum(self.upper, -self.lower)
        quadratic = self.target_scale / rho / xp.where(bounds > 0, bounds, 1.0)
        targets = self.targets - quadratic * multipliers[:, 0]
        return replace(self, targets=targets, quadratic=quadratic)

    def compute_proximal_term(self, change: Array) -> float:
        return float(self.quadratic @ change[:, 0] ** 2 / 2)

    def compute_derivatives(self, scores: Array) -> Derivatives:
        box = (self.lower, self.upper, self.quadratic, self.epsilon)
        if get_namespace(scores) is not np:
            first, second = _compute_box_derivatives.py_func(self.targets - scores[:, 0], *box)
            return Derivatives(first[:, None], second)
        residuals = np.empty_like(scores)
        weights = np.empty(len(scores))
        _differentiate_box(scores.ravel(), self.targets, *box, residuals.ravel(), weights)
        return Derivatives(residuals, weights)
