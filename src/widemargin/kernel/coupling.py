"""Class probabilities from the sigmoids of one-vs-one decision values.

The pairs are coupled by the second method of Wu, Lin and Weng (2004).
"""

from __future__ import annotations

import numpy as np
from scipy.special import expit

from widemargin.core.arrays import Array
from widemargin.kernel.model import get_class_pairs

MIN_PROBABILITY = 1e-7  # For a pair, as in LIBSVM. It keeps the coupling matrix nonsingular.


def couple_probabilities(decisions: Array, sigmoids: Array, is_present: Array) -> Array:
    """Return one column per class. A class that had no weight in training gets zeros."""
    log_odds = decisions * sigmoids[:, 0] + sigmoids[:, 1]
    if len(is_present) == 2:
        return expit(np.hstack([log_odds, -log_odds]))
    first, second = get_class_pairs(len(is_present))
    pairwise = expit(log_odds[:, is_present[first] & is_present[second]])
    pairwise = pairwise.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)

    # With r_ij = P(i | i or j), minimize the sum of (r_ji p_i - r_ij p_j)^2 subject to sum(p) = 1.
    n_classes = int(is_present.sum())
    first, second = get_class_pairs(n_classes)
    r = np.zeros((len(pairwise), n_classes, n_classes))
    r[:, first, second] = pairwise
    r[:, second, first] = 1 - pairwise
    matrix = -r * r.swapaxes(1, 2)
    diagonal = np.arange(n_classes)
    matrix[:, diagonal, diagonal] = (r**2).sum(axis=1)
    p = np.linalg.solve(matrix + 1, np.ones((n_classes, 1)))[..., 0].clip(1e-300)
    probabilities = np.zeros((len(decisions), len(is_present)))
    probabilities[:, is_present] = p / p.sum(axis=1, keepdims=True)
    return probabilities
