"""Stratified samples and their nested order."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from widemargin.core.sampling import order_stratified, sample_stratified

CLASS_SIZES = st.lists(st.integers(1, 60), min_size=1, max_size=5)


@settings(max_examples=40)
@given(CLASS_SIZES, st.integers(1, 50), st.integers(0, 9))
def test_sample_preserves_class_fractions(class_sizes, size, seed):
    y = np.arange(len(class_sizes)).repeat(class_sizes)
    rows = sample_stratified(y, size, seed)
    assert len(rows) == min(size, len(y))
    assert (np.diff(rows) > 0).all()
    expected = np.array(class_sizes) * len(rows) / len(y)
    assert (abs(np.bincount(y[rows], minlength=len(class_sizes)) - expected) <= 1).all()


@settings(max_examples=40)
@given(CLASS_SIZES, st.integers(0, 9))
def test_order_is_a_permutation_that_starts_with_every_class(class_sizes, seed):
    y = np.arange(len(class_sizes)).repeat(class_sizes)
    order = order_stratified(y, seed, min_class_rows=3)
    assert sorted(order) == list(range(len(y)))
    head = y[order[: np.minimum(class_sizes, 4).sum()]]
    assert (np.bincount(head) >= np.minimum(class_sizes, 3)).all()
