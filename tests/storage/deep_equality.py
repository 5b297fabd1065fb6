"""Compare fitted models recursively."""

import dataclasses

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator


def assert_identical(actual, expected, location="model"):
    """Assert that every attribute, including private ones, has the same type and value."""
    assert type(actual) is type(expected), location
    if sparse.issparse(actual):
        assert_identical(actual.toarray(), expected.toarray(), location)
    elif isinstance(actual, np.ndarray):
        np.testing.assert_array_equal(actual, expected, err_msg=location, strict=True)
    elif isinstance(actual, np.random.RandomState):
        assert_identical(actual.get_state(), expected.get_state(), location)
    elif dataclasses.is_dataclass(actual):
        for name in (field.name for field in dataclasses.fields(actual)):
            assert_identical(getattr(actual, name), getattr(expected, name), f"{location}.{name}")
    elif isinstance(actual, BaseEstimator):
        assert_identical(vars(actual), vars(expected), location)
    elif isinstance(actual, dict):
        assert actual.keys() == expected.keys(), location
        for key in actual:
            assert_identical(actual[key], expected[key], f"{location}.{key}")
    elif isinstance(actual, tuple | list):
        assert_identical(dict(enumerate(actual)), dict(enumerate(expected)), location)
    else:
        assert actual == expected or (actual != actual and expected != expected), location
