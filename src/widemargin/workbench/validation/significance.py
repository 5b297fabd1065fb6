"""Test whether one set of held-out predictions beats another by more than sampling error."""

import numpy as np
from scipy import special

from widemargin.core.arrays import Array
from widemargin.workbench.splitter import Splitter
from widemargin.workbench.validation.metrics import HeldOut

_CONFIDENCE = 0.975  # One-sided, so a 95% confidence interval of the lead excludes zero.
_TIME_BLOCK_COUNT = 20


def assign_sampling_units(splitter: Splitter) -> Array | None:
    """Return an independent unit for each row: its period or its group. None means the row."""
    if splitter.times is None:
        return splitter.groups
    ranks = np.sort(splitter.times).searchsorted(splitter.times)
    return ranks * _TIME_BLOCK_COUNT // len(ranks)


def _is_mean_positive(gains: Array, weights: Array, units: Array | None) -> bool:
    """Run a paired t-test, with a cluster-robust standard error if there are `units`."""
    weights = weights / min(weights.mean(), 1)  # A weight of k counts as k rows.
    mean = np.average(gains, weights=weights)
    if units is None:
        count, squares = float(weights.sum()), weights @ (gains - mean) ** 2
    else:
        totals = np.bincount(np.unique(units, return_inverse=True)[1], weights * (gains - mean))
        count, squares = len(totals), totals @ totals
    if count < 2:
        return False
    standard_error = np.sqrt(squares * count / (count - 1)) / weights.sum()
    return bool(mean > special.stdtrit(count - 1, _CONFIDENCE) * standard_error)


def has_significant_lead(model: HeldOut, rival: HeldOut, units: Array | None) -> bool:
    """Return whether `model` has a lower error than `rival`, beyond sampling error."""
    if model.probabilities is not None:
        gains = (model.predicted == model.actual).astype(float) - (rival.predicted == rival.actual)
        return _is_mean_positive(gains, model.weights, units)
    errors, rival_errors = (np.abs(each.predicted - each.actual) for each in (model, rival))
    if not model.average(errors**2) < model.average(rival_errors**2) * (1 - 1e-9):
        return False
    # One extreme target dominates the squared errors, so the absolute errors may confirm the lead.
    scale = max(errors.max(), rival_errors.max())
    return any(
        _is_mean_positive((rival_errors / scale) ** p - (errors / scale) ** p, model.weights, units)
        for p in (2, 1)
    )
