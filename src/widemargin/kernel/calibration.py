"""Platt scaling (Platt, 1999): fit a sigmoid to each binary model's out-of-fold decision values.

A fold's model warm-starts from the full model, with the held-out rows' coefficients set to zero.
Those rows stay in the problem with zero weight, so its gradient gives their decision values. Rows
far beyond the margin are excluded: removing them does not change the full model, so it scores them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from widemargin.backends.protocols import Gram
from widemargin.core.arrays import Array, get_segment_sizes, reduce_segments
from widemargin.core.monitor import Monitor
from widemargin.kernel.dual_solver import solve_dual
from widemargin.kernel.duals import Dual
from widemargin.kernel.solver import KnownPoint, Solution
from widemargin.kernel.tasks import Samples, Task
from widemargin.kernel.warm_start import restore_feasibility
from widemargin.runtime.jit import jit, jit_inline

_FOLD_COUNT = 5
_FOLD_TOLERANCE = 0.2  # The folds' decision values only feed a sigmoid.
# The folds include rows up to this distance beyond the margin.
_BINARY_MAX_DISTANCE = 1.0
_MULTICLASS_MAX_DISTANCE = 0.3
# The bounds on how many such rows they include from each class.
_MIN_NEAR_ROWS = 20
_MAX_NEAR_ROWS = 1000
_EXTRA_NEAR_ROWS_PER_SUPPORT_VECTOR = 3

_MAX_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-6
_MIN_SLOPE = 1e-6  # For standardized scores. It keeps the probability increasing in the score.


def _assign_folds(codes: Array, random: np.random.RandomState) -> Array:
    """Return a random fold index for each row, stratified by class."""
    order = np.argsort(codes + random.random_sample(len(codes)))
    folds = np.empty(len(codes), np.intp)
    folds[order] = np.arange(len(codes)) % _FOLD_COUNT
    return folds


class Calibrator:
    """Fills `sigmoids` and `timed_out` for the models of `task`, one batch at a time."""

    def __init__(
        self,
        gram: Gram,
        task: Task,
        sample_weights: Array,
        create_dual: Callable[[Samples], Dual],
        random: np.random.RandomState,
        tol: float,
        max_iter: int,
        monitor: Monitor,
    ) -> None:
        self._gram = gram
        self._task = task
        self._sample_weights = sample_weights
        self._create_dual = create_dual
        self._limits = max(tol, _FOLD_TOLERANCE), max_iter, monitor
        self._folds = _assign_folds(task.labels, random)
        self._is_singleton = (np.bincount(task.labels) == 1)[task.labels]  # Never held out.
        # Platt's targets add one pseudo-count per class. One against every opposing class would
        # sum to underconfident probabilities.
        self._pseudo_count = 1 / (len(np.unique(task.labels)) - 1)
        self.sigmoids = np.zeros((len(task.sizes), 2))
        self.timed_out = np.zeros(len(task.sizes), bool)

    def _find_near_rows(self, offsets: Array, signs: Array, scores: Array, beta: Array) -> Array:
        """Return the indices of the variables that the folds' problems include."""
        max_distance = _BINARY_MAX_DISTANCE if len(self.sigmoids) == 1 else _MULTICLASS_MAX_DISTANCE
        sizes = get_segment_sizes(offsets)
        margins = signs * scores
        is_support = beta != 0
        is_near = is_support | (margins < 1 + max_distance)

        def count_per_model(mask: Array) -> Array:
            return reduce_segments(np.add, mask.astype(np.intp), offsets)

        near_counts = np.minimum(*(count_per_model(is_near & (signs == sign)) for sign in (1, -1)))
        is_near |= (near_counts < _MIN_NEAR_ROWS).repeat(sizes)
        # Against a tiny class, nearly all of a large class lies just beyond the margin.
        limits = _MAX_NEAR_ROWS + _EXTRA_NEAR_ROWS_PER_SUPPORT_VECTOR * count_per_model(is_support)
        for model in np.flatnonzero(sizes > limits):
            span = slice(offsets[model], offsets[model + 1])
            limit = limits[model]
            for sign in (1, -1):
                is_optional = is_near[span] & (signs[span] == sign) & ~is_support[span]
                optional = span.start + np.flatnonzero(is_optional)
                if len(optional) > limit:
                    is_near[optional[margins[optional].argpartition(limit)[limit:]]] = False
        return np.flatnonzero(is_near)

    def calibrate(self, batch: slice, dual: Dual, solution: Solution, time_fraction: float) -> None:
        """Fit the sigmoids of the models in `batch`, given the `solution` of their `dual`."""
        task = self._task
        assert task.pairs
        rows, signs = task.pairs.get_rows(batch)
        scores = np.nan_to_num(dual.compute_decisions(solution))
        near = self._find_near_rows(rows.offsets, signs, scores, solution.point.beta)
        near_rows = rows.take(near)
        gram_rows = near_rows._replace(values=task.gram_indices[near_rows.values])
        weights = task.weights[near_rows.values]
        is_singleton = self._is_singleton[near_rows.values]
        group_size = min(self._gram.get_max_batch_size(len(near)), _FOLD_COUNT)
        fold_groups = np.split(np.arange(_FOLD_COUNT), range(group_size, _FOLD_COUNT, group_size))
        self.timed_out[batch] = False

        def solve_folds(index: int) -> None:
            is_held_out = self._folds[near_rows.values] == fold_groups[index][:, None]
            fold_weights = np.where(is_held_out & ~is_singleton, 0.0, weights)
            samples = [Samples(gram_rows, signs[near], values) for values in fold_weights]
            dual = self._create_dual(Samples.concatenate(samples))
            known = KnownPoint(*(np.tile(values[near], len(samples)) for values in solution.point))
            dual = replace(dual, start=restore_feasibility(dual, known.beta), known=known)
            result = solve_dual(
                self._gram, dual, *self._limits, time_fraction, skip_certificate=True
            )
            decisions = np.nan_to_num(dual.compute_decisions(result)).reshape(is_held_out.shape)
            scores[near[is_held_out.nonzero()[1]]] = decisions[is_held_out]
            self.timed_out[batch] |= "max_time" in result.reasons

        self._gram.run_batches(solve_folds, len(fold_groups))
        row_weights = self._sample_weights[rows.values]
        sigmoids = self.sigmoids[batch]
        fit_sigmoids(rows.offsets, scores, signs, row_weights, self._pseudo_count, sigmoids)


@jit_inline
def _compute_newton_step(
    x: Array, targets: Array, weights: Array, span: range, slope: float, offset: float
) -> tuple[float, float, float, float]:
    """Return the log loss's gradient (g, h) in (slope, offset), then the Newton step in each."""
    g = h = a = b = c = 0.0  # The Hessian is [[a, b], [b, c]].
    for i in span:
        probability = 1 / (1 + math.exp(-(slope * x[i] + offset)))
        residual = weights[i] * (probability - targets[i])
        curvature = weights[i] * (probability * (1 - probability) + 1e-12)
        g += residual * x[i]
        h += residual
        a += curvature * x[i] * x[i]
        b += curvature * x[i]
        c += curvature
    determinant = a * c - b * b
    return g, h, (b * h - c * g) / determinant, (b * g - a * h) / determinant


@jit
def fit_sigmoids(
    offsets: Array, x: Array, targets: Array, weights: Array, pseudo_count: float, out: Array
) -> None:
    """Write to `out`, for each segment, the slope and offset of the log odds of a positive sign.

    `x` holds the scores and `targets` the signs. Both are overwritten with scratch values.
    """
    for segment in range(len(out)):
        span = range(np.uint64(offsets[segment]), np.uint64(offsets[segment + 1]))
        positive = total = mean = std = target_sum = covariance = 0.0
        for i in span:
            positive += weights[i] if targets[i] > 0 else 0.0
            total += weights[i]
            mean += weights[i] * x[i]
        mean /= total
        # Platt's targets are inside (0, 1), so that a few separable rows give no certainty.
        high = 1 - pseudo_count / (positive + 2 * pseudo_count)
        low = pseudo_count / (total - positive + 2 * pseudo_count)
        for i in span:
            x[i] -= mean
            targets[i] = high if targets[i] > 0 else low
            std += weights[i] * x[i] ** 2
            target_sum += weights[i] * targets[i]
            covariance += weights[i] * targets[i] * x[i]
        std = math.sqrt(std / total)
        if std <= 1e-9 * abs(mean) + 1e-150:  # Constant scores carry no information.
            std = np.inf
            covariance = 0.0
        for i in span:
            x[i] /= std

        slope = slope_step = offset_step = decrement = 0.0
        offset = math.log(target_sum / (total - target_sum))
        # The loss is convex, so the optimal slope is positive only if the covariance is.
        for _ in range(_MAX_NEWTON_STEPS if covariance > 0 else 0):
            g, h, next_slope_step, next_offset_step = _compute_newton_step(
                x, targets, weights, span, slope + slope_step, offset + offset_step
            )
            if not g * slope_step + h * offset_step <= decrement / 10:  # Overshot: backtrack.
                slope_step /= 2
                offset_step /= 2
                decrement /= 2
                continue
            slope += slope_step
            offset += offset_step
            slope_step, offset_step = next_slope_step, next_offset_step
            decrement = -(g * slope_step + h * offset_step)
            if not decrement > _NEWTON_TOLERANCE * min(positive, total - positive, 1e3):
                break
        slope = max(slope, _MIN_SLOPE) / std
        out[segment, 0] = slope
        out[segment, 1] = offset - slope * mean
