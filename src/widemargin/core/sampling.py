"""Stratified sampling of rows.

`y` holds class indices (integers) or regression targets (floats), which are not stratified.
"""

from __future__ import annotations

import numpy as np

from widemargin.core.arrays import Array


def shuffle_by_class(y: Array, seed: int) -> Array:
    """Return the row indices in random order, sorted by class if `y` holds classes."""
    order = np.random.default_rng(seed).permutation(len(y))
    return order if y.dtype.kind == "f" else order[y[order].argsort(kind="stable")]


def _rank_within_class(sorted_classes: Array) -> Array:
    return np.arange(len(sorted_classes)) - sorted_classes.searchsorted(sorted_classes)


def sample_stratified(y: Array, size: int, seed: int, min_class_rows: int = 0) -> Array:
    """Return `size` ascending row indices, or more if a class needs them for `min_class_rows`."""
    if size >= len(y):
        return np.arange(len(y))
    order = shuffle_by_class(y, seed)
    if y.dtype.kind == "f":
        return np.sort(order[:size])
    classes = y[order]
    class_count = y.max() + 1
    systematic_sample = classes[((np.arange(size) + 0.5) * len(y) / size).astype(np.intp)]
    # This bounds the size of the sample if there are many classes.
    min_class_rows = min(min_class_rows, max(size // class_count, 2))
    quotas = np.maximum(np.bincount(systematic_sample, minlength=class_count), min_class_rows)
    return np.sort(order[_rank_within_class(classes) < quotas[classes]])


def order_stratified(y: Array, seed: int, min_class_rows: int) -> Array:
    """Return a permutation of the rows whose prefixes are nested stratified samples.

    `y` must hold class indices. The permutation starts with `min_class_rows` rows of each class.
    """
    order = shuffle_by_class(y, seed)
    classes = y[order]
    excess_ranks = np.maximum(_rank_within_class(classes) - min_class_rows, 0)
    return order[(excess_ranks / np.bincount(y)[classes]).argsort(kind="stable")]
