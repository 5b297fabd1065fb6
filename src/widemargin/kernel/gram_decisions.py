"""Decision values at rows of a training Gram matrix, which reuse its cached kernel values."""

from __future__ import annotations

import numpy as np

from widemargin.backends.protocols import Gram
from widemargin.core.arrays import Array, Ragged, get_segment_sizes
from widemargin.kernel.certificate import BinaryModels
from widemargin.kernel.rounding_error import RoundingErrorTracker, bound_product_errors

_MIN_TOLERANCE_TO_ERROR_RATIO = 4.0


def compute_gram_decisions(gram: Gram, models: BinaryModels, rows: Array, tol: float) -> Array:
    """Return the decision values at `rows` of `gram`, with one column per binary model.

    Rounding errors are typically within `tol`. A float32 value is recomputed in float64 if its
    error bound does not determine its sign.
    """
    support = models.support
    coefficients = models.coefficients
    model_count = len(models.steps)
    kernel = gram.approximate or gram.exact
    tracker = RoundingErrorTracker(kernel, model_count)
    tracker.record_update(support, coefficients)
    if not (tracker.estimate_max_noise(rows) <= tol / _MIN_TOLERANCE_TO_ERROR_RATIO).all():
        kernel = gram.exact
    targets = Ragged(np.tile(rows, model_count), len(rows) * np.arange(model_count + 1))
    intercepts = models.intercepts.repeat(len(rows))
    with gram.open_batch():
        decisions = kernel.multiply(targets, support, coefficients) + intercepts
        if kernel is not gram.exact:
            term_counts = get_segment_sizes(support.offsets)
            errors = bound_product_errors(kernel, targets, support, coefficients, term_counts)
            if len(indices := np.flatnonzero(~(np.abs(decisions) > errors))):
                uncertain = targets.take(indices)
                products = gram.exact.multiply(uncertain, support, coefficients, reuse=False)
                decisions[indices] = products + intercepts[indices]
    return decisions.reshape(model_count, -1).T
